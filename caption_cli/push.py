"""`captioner push`: uploads a model folder to the Hub, and nothing that lies beside it."""

import argparse
import shlex
from pathlib import Path

from caption_cli.model_arguments import quiet_transformers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, type=Path, metavar="FOLDER", help="what `captioner train` wrote")
    parser.add_argument("--hub-model-id", metavar="USER/NAME", help="the repository (default: the folder's name)")
    parser.add_argument("--private", action="store_true", default=None, help="make a new repository private")
    parser.add_argument("--revision", metavar="BRANCH", help="the branch to push to, made if need be (default: main)")
    parser.add_argument("--commit-message", metavar="TEXT")


def run(args: argparse.Namespace) -> int:
    quiet_transformers()
    _require_token(None)
    repo_id = args.hub_model_id or args.model.resolve().name
    push_folder(args.model, repo_id, args.private, revision=args.revision, commit_message=args.commit_message)
    return 0


def check_can_push(repo_id: str, private: bool | None, token: str | None) -> None:
    """Makes the repository now, so that a missing or refused token does not come to light after training."""
    from huggingface_hub import create_repo

    _require_token(token)
    try:
        create_repo(repo_id, private=private, token=token, exist_ok=True)
    except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
        raise OSError(f"Cannot write to the repository {repo_id}: {error} Check its name and your token.") from error


def push_folder(
    folder: Path,
    repo_id: str,
    private: bool | None,
    token: str | None = None,
    revision: str | None = None,
    commit_message: str | None = None,
) -> None:
    from trainers.adapting import adapter_for

    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder. Give --model the folder that `captioner train` wrote.")
    model = adapter_for(folder, dtype="auto")
    try:
        commit = model.push(repo_id, private=private, token=token, revision=revision, commit_message=commit_message)
    except Exception as error:
        again = ["captioner", "push", "--model", str(folder), "--hub-model-id", repo_id]
        again += ["--private"] * bool(private) + (["--revision", revision] if revision else [])
        raise OSError(
            f"The upload failed: {error}\nThe model is safe in {folder}. To try again: {shlex.join(again)}"
        ) from error
    print(commit.commit_url)


def _require_token(token: str | None) -> None:
    from huggingface_hub import get_token

    if not (token or get_token()):
        raise ValueError("Pushing needs a Hugging Face token with write access. Run `hf auth login`, or set HF_TOKEN.")

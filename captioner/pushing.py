"""Uploads a model folder to the Hub, and nothing that lies beside it."""

import shlex
from pathlib import Path

from huggingface_hub import create_repo, get_token

from caption_common.messages import quiet_transformers
from trainers.adapting import adapter_for


def check_can_push(repo_id: str, private: bool | None, token: str | None) -> str:
    """Makes the repository now, so that a bad token does not come to light after training. Returns its whole id."""
    _require_token(token)
    try:
        return create_repo(repo_id, private=private, token=token, exist_ok=True).repo_id
    except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
        raise OSError(f"Cannot write to the repository {repo_id}: {error} Check its name and your token.") from error


@quiet_transformers()
def push_folder(
    folder: Path,
    repo_id: str,
    private: bool | None,
    token: str | None = None,
    revision: str | None = None,
    commit_message: str | None = None,
) -> str:
    """Returns the commit's address."""
    _require_token(token)
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder. Give --model the folder that `captioner train` wrote.")
    model = adapter_for(folder, dtype="auto")
    try:
        commit = model.push(repo_id, private=private, token=token, revision=revision, commit_message=commit_message)
    except Exception as error:
        again = ["captioner", "push", "--model", str(folder), "--hub-model-id", repo_id]
        again += ["--private"] if private else []
        again += ["--revision", revision] if revision else []
        raise OSError(
            f"The upload failed: {error}\nThe model is safe in {folder}. To try again: {shlex.join(again)}"
        ) from error
    return commit.commit_url


def _require_token(token: str | None) -> None:
    if not (token or get_token()):
        raise ValueError("Pushing needs a Hugging Face token with write access. Run `hf auth login`, or set HF_TOKEN.")

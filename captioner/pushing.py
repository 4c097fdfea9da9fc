"""Uploads a model folder to the Hub, and nothing that lies beside it."""

import logging
import shlex
from pathlib import Path

from caption_common.messages import quiet_transformers
from modeling_captioning.hub_upload import check_repository
from trainers.loading import as_captioner

logger = logging.getLogger(__name__)


def push_folder(
    folder: Path, repo_id: str, private: bool | None, revision: str | None = None, commit_message: str | None = None
) -> str:
    """`captioner push`. Returns the commit's address."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder. Give --model the folder that `captioner train` wrote.")
    repo_id, _ = check_repository(repo_id, private, token=None)
    say_what_goes_up(repo_id)
    return upload_model(folder, repo_id, private, None, revision, commit_message)


def say_what_goes_up(repo_id: str) -> None:
    logger.info(
        "Going up to %s: the weights, the vocabulary, the settings, example captions, the n-gram table (from which "
        "training phrases can be read back) and the fingerprints of the inputs (with which someone who holds a "
        "picture can tell that it was trained on). No picture does, nor its id, file name or link.",
        repo_id,
    )


@quiet_transformers()
def upload_model(
    folder: Path,
    repo_id: str,
    private: bool | None,
    token: str | None,
    revision: str | None,
    commit_message: str | None = None,
) -> str:
    """Returns the commit's address. A failure names the command with which to try again."""
    model = as_captioner(folder, dtype="auto")
    try:
        commit = model.push_to_hub(
            repo_id, private=private, token=token, revision=revision, commit_message=commit_message
        )
    except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
        again = ["captioner", "push", "--model", str(folder), "--hub-model-id", repo_id]
        again += ["--public"] if private is False else []
        again += ["--revision", revision] if revision else []
        raise OSError(
            f"The upload failed: {error}\nThe model is safe in {folder}. To try again: {shlex.join(again)}"
        ) from error
    return commit.commit_url

"""Uploads a model folder to the Hub in one commit."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelCard

# Stands in a card's usage snippet until the repository's name is known.
MODEL_PLACEHOLDER = "path/to/this/model"


def upload_saved(
    save: Callable[[str], Any],
    repo_id: str,
    *,
    commit_message: str | None = None,
    commit_description: str | None = None,
    private: bool | None = None,
    token: bool | str | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    tags: list[str] | None = None,
) -> Any:
    """Uploads what `save` writes into an empty folder, so nothing that lies beside a model can go with it."""
    api = HfApi(token=token)
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        _complete_card(Path(folder, "README.md"), repo_id, tags or [])
        open_branch(api, repo_id, revision)
        return api.upload_folder(
            repo_id=repo_id,
            folder_path=folder,
            commit_message=commit_message or "Upload captioner",
            commit_description=commit_description,
            revision=revision,
            create_pr=create_pr,
        )


def open_branch(api: HfApi, repo_id: str, revision: str | None) -> None:
    if revision and revision != "main" and not revision.startswith("refs/pr/"):
        api.create_branch(repo_id, branch=revision, exist_ok=True)


def _complete_card(path: Path, repo_id: str, tags: list[str]) -> None:
    if not path.exists():
        return
    text = path.read_text(encoding="utf-8")
    path.write_text(text.replace(f'"{MODEL_PLACEHOLDER}"', f'"{repo_id}"', 1), encoding="utf-8")
    if tags:
        card = ModelCard.load(path)
        card.data.tags = list(dict.fromkeys([*(card.data.tags or []), *tags]))
        card.save(path)

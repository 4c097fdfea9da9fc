"""Uploads a model folder to the Hub in one commit, which also deletes what is left of the model before it.

Only `private=False` lets anything become public.

Only the model's own files go up: no checkpoint, log or out-of-fold caption. Names of inputs in an older model's record
are taken out of the uploaded copy. One commit adds the new model and deletes what is left of the old one; other files
stay. What was pushed before stays in the repository's history. A push never changes a repository's visibility, and a
recipe cannot make a model public. None of this covers what you push through transformers itself.
"""

import json
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelCard, get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from .anonymous import card_without_names, state_without_names, without_names
from .model_folder import CARD_NAME, RECORD_NAME

# Stands in a card's usage snippet until the repository's name is known.
MODEL_PLACEHOLDER = "path/to/this/model"
STATE_NAME = "captioner_state.json"  # Of a checkpoint.

_MODEL_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", RECORD_NAME),
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "adapter_model.*"),
    *("pytorch_model*.bin", "pytorch_model.bin.index.json", "tf_model.h5", "flax_model.msgpack", "training_args.bin"),
    *("calibration.safetensors", "ngram_frequencies.safetensors", "seen_inputs.safetensors"),
    *("tag_dictionary.safetensors", "text_bridge.safetensors", "likely_words.safetensors"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("trained_weights.safetensors", "optimizer.pt", "scheduler.pt", "scaler.pt"),  # Of a checkpoint.
)
_MODEL_MODULE = re.compile(r"(modeling|configuration|processing|image_processing|tokenization)_\w+\.py")
_SIBLING_IMPORT = re.compile(r"^\s*from \.(\w+) import", re.MULTILINE)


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
    replaces_model: bool = True,
) -> Any:
    """Uploads what `save` writes into an empty folder, so nothing that lies beside a model can go with it."""
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        repo_id = open_repository(repo_id, private, token, create_pr)
        _complete_card(Path(folder, CARD_NAME), repo_id, tags or [])
        return commit_files(
            HfApi(token=token),
            repo_id,
            files_under(Path(folder)),
            [""] if replaces_model else [],
            revision,
            commit_message=commit_message or "Upload captioner",
            commit_description=commit_description,
            create_pr=create_pr,
        )


def files_under(folder: Path) -> dict[str, Path]:
    return {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}


def commit_files(
    api: HfApi, repo_id: str, files: dict[str, Path], model_places: Iterable[str], revision: str | None, **options: Any
) -> Any:
    """Every upload goes through here. `files` are by their paths in the repository, and stay as they are on disk.

    `model_places` are the folders in which they replace a model: "" for the top, or such as `xe/`.
    """
    additions = [CommitOperationAdd(path, _without_names(file)) for path, file in files.items()]
    open_branch(api, repo_id, revision)
    deletions = map(CommitOperationDelete, stale_files(api, repo_id, revision, set(files), model_places))
    return api.create_commit(repo_id, [*deletions, *additions], revision=revision, **options)


def _without_names(file: Path) -> Path | bytes:
    if file.name == CARD_NAME:
        record = file.with_name(RECORD_NAME)
        return card_without_names(file.read_bytes().decode(), _read_json(record) if record.exists() else None).encode()
    if clean := {RECORD_NAME: without_names, STATE_NAME: state_without_names}.get(file.name):
        return json.dumps(clean(_read_json(file)), indent=1).encode()
    return file


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"The model's {file.name} is damaged ({error}). Copy it again, or delete it.") from error


def _complete_card(path: Path, repo_id: str, tags: list[str]) -> None:
    if not path.exists():
        return
    text = path.read_text(encoding="utf-8")
    path.write_text(text.replace(f'"{MODEL_PLACEHOLDER}"', f'"{repo_id}"', 1), encoding="utf-8")
    if tags:
        card = ModelCard.load(path)
        card.data.tags = list(dict.fromkeys([*(card.data.tags or []), *tags]))
        card.save(path)


def open_repository(repo_id: str, private: bool | None, token: bool | str | None, create_pr: bool = False) -> str:
    """Checks the repository, and makes it if need be. Returns its whole id."""
    repo_id, found = check_repository(repo_id, private, token, create_pr)
    if found is None:
        with _explained(repo_id):
            HfApi(token=token).create_repo(repo_id, private=private is not False, exist_ok=True)
        # If someone has made it meanwhile, `create_repo` keeps quiet about its visibility and about our rights.
        repo_id, _ = check_repository(repo_id, private, token, create_pr)
    return repo_id


def check_repository(
    repo_id: str, private: bool | None, token: bool | str | None, create_pr: bool = False
) -> tuple[str, Any]:
    """Refuses a token that cannot write, and a visibility other than the one asked for. Changes nothing.

    Returns the repository's whole id, and its `ModelInfo` if it exists.
    """
    validate_repo_id(repo_id)
    if token is False or not ((isinstance(token, str) and token) or get_token()):
        raise ValueError("Pushing needs a Hugging Face token with write access. Run `hf auth login`, or set HF_TOKEN.")
    api, account = HfApi(token=token), None
    with _explained(repo_id):
        # The Hub rations `whoami`, so a push to an existing repository that is named in full does without it.
        if "/" not in repo_id:
            account = api.whoami()
            repo_id = f"{account['name']}/{repo_id}"
        try:
            found = api.model_info(repo_id)
        except RepositoryNotFoundError:
            if not _may_create(account or api.whoami(), repo_id.partition("/")[0]):
                raise PermissionError("the token has no write access there") from None
            return repo_id, None
        api.auth_check(found.id, write=not create_pr)
    if private is not False and not found.private:
        raise ValueError(
            f"{found.id} exists and is public, so nothing was sent. To let anyone read the model, add --public, or in "
            "Python private=False (hub_private_repo=False for a trainer). Or choose another name."
        )
    if private is False and found.private:
        raise ValueError(
            f"{found.id} exists and is private, so nothing was sent. Make it public in its settings on the Hub, which "
            "also publishes its history, or choose another name."
        )
    return found.id, found


def open_branch(api: HfApi, repo_id: str, revision: str | None) -> None:
    if revision and revision != "main" and not revision.startswith("refs/pr/"):
        api.create_branch(repo_id, branch=revision, exist_ok=True)


def _may_create(account: dict[str, Any], owner: str) -> bool:
    """False only where that is sure. The Hub has the last word when the repository is made."""
    access = (account.get("auth") or {}).get("accessToken") or {}
    if scopes := (access.get("fineGrained") or {}).get("scoped"):
        ours = (scope for scope in scopes if scope["entity"].get("name", owner).lower() == owner.lower())
        return any("write" in right for scope in ours for right in scope["permissions"])
    return access.get("role") != "read"


@contextmanager
def _explained(repo_id: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        is_refusal = isinstance(error, HfHubHTTPError | PermissionError)
        remedy = "Check its name, and that your token may write to it." if is_refusal else "Check the connection."
        raise OSError(f"Cannot write to the repository {repo_id}: {reason}. {remedy}") from error


def stale_files(api: HfApi, repo_id: str, revision: str | None, new: set[str], places: Iterable[str]) -> list[str]:
    """The model files that are not among the `new` paths, in the folders that get a new model.

    `places` are those folders, such as `xe/`, and "" for the top. Any file that is not a model's is the user's.
    """
    present, stale = api.list_repo_files(repo_id, revision=revision), []
    for place in places:
        old = {path.removeprefix(place) for path in present if path.startswith(place)}
        left = {name for name in old if place + name not in new}
        owned = {name for name in left if _is_model_file(name)}
        if RECORD_NAME in old:  # Then the card gives the old model's scores.
            owned.add(CARD_NAME)
        modules = {name for name in old if _MODEL_MODULE.fullmatch(name)}
        if modules and any(name.endswith(".py") and "/" not in name for name in left):
            owned |= _with_imports(api, repo_id, revision, place, modules) | {"requirements.txt"}
        stale += [place + name for name in sorted(left & owned)]
    return stale


def _is_model_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in _MODEL_FILES)


def _with_imports(api: HfApi, repo_id: str, revision: str | None, place: str, modules: set[str]) -> set[str]:
    """Only imports tell a model's code, whose names change between releases, from a script of the user's."""
    found, waiting = set(modules), list(modules)
    with tempfile.TemporaryDirectory() as folder:
        wanted, deeper = f"{place}*.py", f"{place}*/*"
        api.snapshot_download(
            repo_id, revision=revision, local_dir=folder, allow_patterns=wanted, ignore_patterns=deeper
        )
        while waiting:
            if (file := Path(folder, place, waiting.pop())).is_file():
                code = file.read_text(encoding="utf-8", errors="replace")
                imported = {f"{name}.py" for name in _SIBLING_IMPORT.findall(code)}
                waiting += imported - found
                found |= imported
    return found

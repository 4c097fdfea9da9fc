"""Fetches a file that a model may lack. That the Hub is out of reach never passes for the file's absence."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, hf_hub_download, model_info, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import validate_repo_id

# The models that this package starts from by itself. A change upstream must not alter a start.
PINNED_REVISIONS = {
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "d039ab0d4b9311b617e8ffec1d06c8464364aeb3",
}
_COMMIT = re.compile(r"[0-9a-f]{40}")


def pinned(source: str | Path, **hub_options: Any) -> dict[str, Any]:
    """The options with which to load `source`. Its `revision` is the one given, or else the pinned one, or None."""
    pin = None if Path(source).exists() else PINNED_REVISIONS.get(str(source))
    return hub_options | {"revision": hub_options.get("revision") or pin}


def optional_file(source: str | Path, name: str, subfolder: str | None = None, **hub_options: Any) -> Path | None:
    """A file of a folder or Hub repository, or None if it is known to have none.

    Raises FileNotFoundError if there is no such source, and ConnectionError if neither the Hub nor the cache can tell.
    """
    name = f"{subfolder}/{name}" if subfolder else name
    if Path(source).exists():
        return Path(source, name) if Path(source, name).is_file() else None
    try:
        validate_repo_id(repo_id := str(source))
    except HFValidationError:
        raise FileNotFoundError(f"{source} is neither a folder nor a Hub id.") from None
    revision, cache = pinned(source, **hub_options)["revision"], hub_options.get("cache_dir") or constants.HF_HUB_CACHE
    is_known, cached = _look_in_cache(repo_id, name, revision, cache)
    is_known = is_known and not hub_options.get("force_download")
    if is_known and _COMMIT.fullmatch(revision or ""):  # A commit never changes.
        return cached
    try:
        return _fetch(repo_id, name, revision, cache, hub_options)
    except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
        if is_known:
            return cached
        raise _explained(error, repo_id, name, revision) from error


def _fetch(repo_id: str, name: str, revision: str | None, cache: str | Path, options: dict[str, Any]) -> Path | None:
    if options.get("local_files_only") or constants.HF_HUB_OFFLINE:
        raise ConnectionError("offline mode is on")
    # Asked for the file itself, the client retries a dead connection at length, and takes a mirror's 404 for one.
    found = model_info(repo_id, revision=revision, token=options.get("token"), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    if name in (file.rfilename for file in found.siblings or ()):
        passed_on = {key: options[key] for key in ("token", "force_download") if key in options}
        return Path(hf_hub_download(repo_id, name, revision=revision, cache_dir=cache, **passed_on))
    if _COMMIT.fullmatch(found.sha or ""):
        # Noted where the client notes it, for when there is no connection.
        note = Path(cache, f"models--{repo_id.replace('/', '--')}", ".no_exist", str(found.sha), name)
        with suppress(OSError):  # A shared cache may be read-only.
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()
    return None


def _look_in_cache(repo_id: str, name: str, revision: str | None, cache: str | Path) -> tuple[bool, Path | None]:
    """Whether the cache knows if the file exists, and the file if it does."""
    found = try_to_load_from_cache(repo_id, name, cache_dir=cache, revision=revision)
    if found is not None:
        return True, Path(found) if isinstance(found, str) else None
    # `hf download` keeps the list of a repository's files. A saved model also runs on clients that have no such list.
    if hasattr(huggingface_hub, "get_cached_repo_tree"):
        with suppress(huggingface_hub.errors.CachedRepoTreeNotFoundError):
            listed = huggingface_hub.get_cached_repo_tree(repo_id, revision=revision, cache_dir=cache)
            return name not in (file.path for file in listed), None
    return False, None


def _explained(error: Exception, repo_id: str, name: str, revision: str | None) -> OSError:
    if isinstance(error, RevisionNotFoundError):
        return FileNotFoundError(f"{repo_id} has no revision {revision}.")
    if isinstance(error, RepositoryNotFoundError):
        return FileNotFoundError(
            f"{repo_id} is neither a folder nor a Hub repository that you can read. If it is private or gated, run "
            "`hf auth login`."
        )
    reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return ConnectionError(
        f"{repo_id} is not a folder, and its {name} is not in the cache and cannot be fetched ({reason:.200}). "
        "Run this once with a connection to the Hub."
    )

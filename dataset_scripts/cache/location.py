"""Where derived files are kept: never in a data folder, which may be shared or read-only."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_CACHE_DIR: ContextVar[str | None] = ContextVar("cache_dir", default=None)


def cache_root() -> Path:
    if chosen := given_cache_dir() or os.environ.get("CAPTIONER_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "captioner"


def given_cache_dir() -> str | None:
    """The `cache_dir` of the loader that is running, which also takes its downloads."""
    return _CACHE_DIR.get()


@contextmanager
def caching_in(folder: str | os.PathLike[str] | None) -> Iterator[None]:
    token = _CACHE_DIR.set(None if folder is None else str(Path(folder).expanduser()))
    try:
        yield
    finally:
        _CACHE_DIR.reset(token)

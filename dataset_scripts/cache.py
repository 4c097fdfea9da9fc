"""What is worked out from a file once, and kept. It is never kept in a data folder, which may be read-only."""

import hashlib
import logging
import os
import sqlite3
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Self

import xxhash

from caption_common.atomic import new_link, write_file
from caption_common.progress import progress_bar

logger = logging.getLogger(__name__)

_CACHE_DIR: ContextVar[str | None] = ContextVar("cache_dir", default=None)

_FORMAT_VERSION = 1
_WRITES_PER_COMMIT = 500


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


class Memory:
    """Remembers a fact about each of many keys, such as files or captions, for as long as its stamp stays the same.

    Processes may share it. If the cache is unusable, the work is only done again.
    """

    def __init__(self, fact: str) -> None:
        self._path = cache_root() / "files" / f"{fact}-v{_FORMAT_VERSION}.sqlite"
        self._unsaved: list[tuple[bytes, str, str]] = []
        self._database: sqlite3.Connection | None = None

    def __enter__(self) -> Self:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(self._path, timeout=60)
            self._database.execute("CREATE TABLE IF NOT EXISTS facts (path BLOB PRIMARY KEY, stamp TEXT, value TEXT)")
        except (sqlite3.Error, OSError) as error:
            self._give_up(error)
        return self

    def __exit__(self, *_: object) -> None:
        self._save()
        if self._database:
            self._database.close()

    def recall(self, key: str, stamp: str) -> str | None:
        if not self._database:
            return None
        try:
            query = "SELECT value FROM facts WHERE path = ? AND stamp = ?"
            found = self._database.execute(query, (os.fsencode(key), stamp)).fetchall()
        except sqlite3.Error as error:
            self._give_up(error)
            return None
        return found[0][0] if found else None

    def remember(self, key: str, stamp: str, value: str) -> None:
        self._unsaved.append((os.fsencode(key), stamp, value))
        if len(self._unsaved) >= _WRITES_PER_COMMIT:
            self._save()

    def _save(self) -> None:
        facts, self._unsaved = self._unsaved, []
        if self._database and facts:
            try:
                with self._database:
                    self._database.executemany("INSERT OR REPLACE INTO facts VALUES (?, ?, ?)", facts)
            except sqlite3.Error as error:
                self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        if self._database:
            self._database.close()
        self._database = None
        if getattr(error, "sqlite_errorname", None) in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
            with suppress(OSError):
                self._path.unlink(missing_ok=True)
                logger.info("%s was damaged, and will be made again.", self._path)
                return
        logger.warning(
            "%s cannot be used (%s), so its work is done again on every run. "
            "Delete it, or set CAPTIONER_CACHE to a folder that you can write to.",
            *(self._path, error),
        )


def folder_files(folder: str) -> list[Path]:
    return sorted(path for path in Path(folder).iterdir() if not path.name.startswith(".") and path.is_file())


def file_stamp(path: str) -> str:
    """Changes when the file, or any file in a folder of frames, does."""
    status = os.stat(path)  # noqa: PTH116 (building a Path costs more than the call)
    if not stat.S_ISDIR(status.st_mode):
        return f"{status.st_size}:{status.st_mtime_ns}"
    frames = [(frame.name, file_stamp(str(frame))) for frame in folder_files(path)]
    return xxhash.xxh3_128_hexdigest(ascii(frames).encode("ascii"))


def file_digests(paths: Sequence[str]) -> list[str]:
    """A hexadecimal digest for each path. A file is read again only once its size or modification time changes."""
    digests = []
    with Memory("digests") as memory:
        for path in progress_bar(paths, desc="Hashing files", unit="file", delay=2, leave=False, disable=None):
            stamp = file_stamp(path)
            if (digest := memory.recall(path, stamp)) is None:
                digest = content_digest(Path(path))
                memory.remember(path, stamp, digest)
            digests.append(digest)
    return digests


def contents_of(paths: Iterable[str]) -> dict[str, str]:
    """Leaves out what cannot be read, such as a broken link, or not twice, such as a pipe."""
    readable = [path for path in paths if os.access(path, os.R_OK) and (Path(path).is_file() or Path(path).is_dir())]
    return dict(zip(readable, file_digests(readable), strict=True)) if readable else {}


def content_digest(path: Path) -> str:
    if not path.is_dir():
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    # The names count, because they set the order of the frames.
    frames = (
        os.fsencode(frame.name) + b"\0" + content_digest(frame).encode("ascii") for frame in folder_files(str(path))
    )
    return xxhash.xxh3_128_hexdigest(b"".join(frames))


def embedded_file(content: bytes, suffix: str) -> Path:
    """Keeps what came inside another file under its digest. A copy that is missing or damaged is written again."""
    digest = xxhash.xxh3_128_hexdigest(content)
    path = cache_root().absolute() / "embedded" / digest[:2] / (digest + suffix)
    if not path.exists() or path.read_bytes() != content:
        write_file(path, content, durable=False)
    return path


def is_folder_of_views(file: str) -> bool:
    """By its name, since it may lie in any loader's `cache_dir`."""
    return Path(file).match("views/??/" + "[0-9a-f]" * 32)


def folder_of_views(files: list[str]) -> str:
    """Several pictures of one input, linked into a folder, where they are read as the frames of a clip."""
    digest = xxhash.xxh3_128_hexdigest(b"\0".join(map(os.fsencode, files)))
    folder = cache_root().absolute() / "views" / digest[:2] / digest
    folder.mkdir(parents=True, exist_ok=True)
    for number, file in enumerate(files, start=1):
        # The suffix only makes it count as a frame. Its content tells its format.
        new_link(folder / f"{number}-{Path(file).stem[-50:]}.png", file)
    return str(folder)

"""The one way to write a file that may hold a person's text.

`is_free` says which text may go. A `UserFile` makes sure that the text which was judged is still what is there.
"""

import os
import shutil
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Self

from filelock import FileLock, Timeout

from caption_common.atomic import new_file
from dataset_scripts.cache import file_stamp
from dataset_scripts.readers.marks import Mark, short_digest


def is_free(text: str, marks: Iterable[Mark] = (), wrote: Container[str] = ()) -> bool:
    """Whether it may be replaced unasked: it is blank, a model's by its mark, or one that the caller `wrote` itself."""
    return not text.strip() or text in wrote or any(mark.covers(text) for mark in marks)


class ChangedError(OSError):
    pass


class UserFile:
    """Use it in a `with` block, which refuses a second writer. People's editors take no lock, so each write also
    checks that the file still holds `content`: what was last read or written here.
    """

    def __init__(self, path: Path, remedy: str = "Try again.", follows_link: bool = True) -> None:
        self.path, self._remedy = path, remedy
        self._real = Path(os.path.realpath(path)) if follows_link else path
        self.content = bytearray()
        self._stamp: str | None = None
        # Beside the file, so that it also holds between users and machines. The system frees it if the process dies.
        lock_name = f".{short_digest(self._real.name.casefold())}.lock"
        self._lock = FileLock(self._real.with_name(lock_name), thread_local=False)

    def __enter__(self) -> Self:
        with self.explained():
            self._lock.acquire(blocking=False)
            try:
                self.read()
            except BaseException:
                self.__exit__()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # Windows refuses, and there the library removes it.
            Path(self._lock.lock_file).unlink()
        self._lock.release()

    def read(self) -> None:
        """Takes the file as it is now. One that does not exist is empty."""
        self._stamp, self.content = self._stamp_now(), bytearray(self._content_now())

    def replace(self, content: bytes) -> None:
        """A kill at any moment leaves the old content or the new."""
        with self.explained(), new_file(self._real, durable=False) as unfinished:
            with unfinished.open("wb") as stream:
                stream.write(content)
                _flush(stream)  # Before the check, so that no wait lies between that and the renaming.
            if self._real.exists():
                shutil.copymode(self._real, unfinished)
            self._require_unchanged()
        self._stamp, self.content = None, bytearray(content)

    def append(self, added: bytes, start: int | None = None, durable: bool = True) -> None:
        """Whatever lay from `start` on is dropped, such as the half of a line that a kill left."""
        start = len(self.content) if start is None else start
        with self.explained():
            if self._stamp is None or self._stamp != self._stamp_now():  # Reading it each time would be quadratic.
                self._require_unchanged()
            try:
                with self._real.open("ab") as stream:
                    if start < len(self.content):
                        stream.truncate(start)
                    stream.write(added)
                    if durable:
                        _flush(stream)
            except OSError:
                with suppress(OSError):  # A full disk may have taken a part, which is no one else's change.
                    self.read()
                raise
            self._stamp, self.content[start:] = self._stamp_now(), added

    def remove(self) -> None:
        with self.explained():
            self._require_unchanged()
            self._real.unlink(missing_ok=True)
        self._stamp, self.content = None, bytearray()

    def _content_now(self) -> bytes:
        return self._real.read_bytes() if self._real.is_file() else b""

    def _stamp_now(self) -> str | None:
        return file_stamp(str(self._real)) if self._real.is_file() else None

    def _require_unchanged(self) -> None:
        if self._content_now() != self.content:
            raise ChangedError(f"{self.path}: something else changed it meanwhile, and that is kept. {self._remedy}")

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except ChangedError:
            raise
        except Timeout:
            raise FileExistsError(
                f"{self.path}: another run is writing to it. Wait for that to end, or choose another --output."
            ) from None
        except OSError as error:
            raise OSError(f"{self.path}: it cannot be written ({error.strerror or error}). {self._remedy}") from error


def _flush(stream: IO[bytes]) -> None:
    stream.flush()
    os.fsync(stream.fileno())


def check_output_file(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder: name a file to write")
    if path.is_file() and not overwrite:
        raise FileExistsError(f"{path} exists: choose another name, or add --overwrite")
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not os.access(nearest, os.W_OK) or not (nearest == path or nearest.is_dir()):
        raise PermissionError(f"cannot write {path}, because {nearest} is read-only or no folder: choose another place")


def write_lines(path: Path, lines: Iterable[str], overwrite: bool) -> None:
    text = "".join(f"{line}\n" for line in lines)
    if path.exists() and not path.is_file():  # A pipe.
        path.write_bytes(text.encode())
        return
    with UserFile(path) as file:
        check_output_file(path, overwrite)  # Again, since it may have appeared during the run.
        file.replace(text.encode())

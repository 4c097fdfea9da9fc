"""The one Java process behind METEOR: started on first use, shared, and never trusted to answer."""

import atexit
import contextlib
import importlib.util
import logging
import math
import os
import queue
import shutil
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

COUNTS = 23

_logger = logging.getLogger(__name__)
_TIMEOUT_VARIABLE = "CAPTIONER_METEOR_TIMEOUT"
_DEFAULT_TIMEOUT = 90.0
# Under a German locale the jar cannot read its own numbers, and under a Turkish one it lower-cases differently.
_JAVA_OPTIONS = [
    "-Duser.language=en",
    "-Duser.country=US",
    "-Duser.language.format=en",
    "-Duser.country.format=US",
    "-Dfile.encoding=UTF-8",
]


class MeteorError(OSError):
    """METEOR is not installed, or Java failed."""


def why_unavailable() -> str | None:
    """The cause and its remedy, or None if METEOR can be started."""
    if _find_jar() is None:
        return "its jar is not installed; run `pip install pycocoevalcap==1.2`, which is the `meteor` extra"
    if _find_java() is None:
        return "there is no `java` on the PATH; install a Java runtime, such as the package default-jre-headless"
    return None


def require_meteor() -> None:
    if reason := why_unavailable():
        raise MeteorError(f"METEOR is unavailable: {reason}")


def alignment_counts(captions: Sequence[str], references: Sequence[Sequence[str]]) -> list[list[float]]:
    """The jar's counts for each tokenized caption against its references."""
    global _shared
    with _lock:
        if _shared is None or not _shared.is_usable():
            close()
            _shared = _Jar()
        try:
            return [_shared.counts(caption, group) for caption, group in zip(captions, references, strict=True)]
        except BaseException:
            # An answer may still be on its way, and would be taken for the next caption's.
            close()
            raise


@atexit.register
def close() -> None:
    """Ends the process and frees its gigabyte. The next use starts another."""
    global _shared
    with _lock:
        if _shared is not None:
            _shared.close()
        _shared = None


class _Jar:
    def __init__(self) -> None:
        require_meteor()
        self._timeout = _timeout()
        _logger.info("Starting Java for METEOR, which takes 10 s or more. Name the other metrics to skip it.")
        command = [str(_find_java()), "-Xmx2G", *_JAVA_OPTIONS, "-jar", str(_find_jar())]
        # Java lets this variable override the command line, so a locale in it must be overridden there.
        overrides = os.environ.get("_JAVA_OPTIONS")
        environment = {**os.environ, "_JAVA_OPTIONS": " ".join([overrides, *_JAVA_OPTIONS])} if overrides else None
        self._process = subprocess.Popen(
            [*command, "-", "-", "-stdio", "-l", "en", "-norm"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
        )
        self._owner = os.getpid()
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._complaints: deque[bytes] = deque(maxlen=6)
        # Every pipe has its own thread, because a write blocks as surely as a read when Java hangs.
        _in_background(self._write, self._process.stdin)
        _in_background(_read, self._process.stdout, self._answers.put)
        self._complaint_reader = _in_background(_read, self._process.stderr, self._complaints.append)

    def is_usable(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def counts(self, caption: str, references: Sequence[str]) -> list[float]:
        line = " ||| ".join(["SCORE", *map(_as_field, references), _as_field(caption)])
        self._requests.put(f"{line}\n".encode(errors="replace"))
        try:
            answer = self._answers.get(timeout=self._timeout)
        except queue.Empty:
            cause = f"gave no answer in {self._timeout:g} s (set {_TIMEOUT_VARIABLE} to wait longer)"
            raise self._failure(cause) from None
        if not answer:
            self._complaint_reader.join(1)
            raise self._failure("stopped")
        with contextlib.suppress(ValueError):
            if len(counts := [float(field) for field in answer.split()]) == COUNTS:
                return counts
        raise self._failure(f"answered {answer.decode(errors='replace').strip()!r:.200}")

    def close(self) -> None:
        # After a fork, the process belongs to the parent.
        if self._owner == os.getpid():
            self._process.kill()
            self._process.wait()
            self._requests.put(b"")

    def _write(self, pipe: IO[bytes]) -> None:
        # The reader reports a dead process.
        with contextlib.suppress(OSError), pipe:
            while request := self._requests.get():
                pipe.write(request)
                pipe.flush()

    def _failure(self, cause: str) -> MeteorError:
        said = " ".join(b" ".join(list(self._complaints)).decode(errors="replace").split())
        return MeteorError(
            f"METEOR's Java process {cause}{f', after saying {said!r:.400}' if said else ''}. "
            "Check that `java -version` works and that 2 GB of memory are free, or leave out the metric meteor"
        )


def _as_field(text: str) -> str:
    """A request is one line, with `|||` between its fields."""
    return " ".join(text.replace("|||", " ").splitlines())


def _read(pipe: IO[bytes], deliver: Callable[[bytes], None]) -> None:
    with pipe:
        for line in pipe:
            deliver(line)
    deliver(b"")


def _in_background(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _timeout() -> float:
    setting = os.environ.get(_TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT)
    with contextlib.suppress(ValueError):
        if 0 < float(setting) < math.inf:
            return min(float(setting), threading.TIMEOUT_MAX)
    raise MeteorError(f"{_TIMEOUT_VARIABLE} is {setting!r}: set it to a positive number of seconds")


def _find_jar() -> Path | None:
    package = importlib.util.find_spec("pycocoevalcap")
    folders = package.submodule_search_locations or [] if package else []
    return next(filter(Path.is_file, (Path(folder, "meteor", "meteor-1.5.jar") for folder in folders)), None)


def _find_java() -> str | None:
    return shutil.which("java")


_lock = threading.RLock()
_shared: _Jar | None = None

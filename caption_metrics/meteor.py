"""METEOR 1.5 (Denkowski and Lavie, 2014). The official jar aligns the words; the score follows from its counts.

Its one Java process is started on first use, shared, and never trusted to answer.
"""

import atexit
import contextlib
import importlib.util
import logging
import math
import os
import queue
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import IO

import numpy as np

from caption_metrics.ngrams import Tokens, starts_of
from caption_metrics.references import Batch

# The published parameters for English. The stages match exactly, by stem, by synonym and by paraphrase.
_ALPHA, _BETA, _GAMMA, _DELTA = 0.85, 0.2, 0.6, 0.75
_STAGE_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])
# The jar's counts, each for the caption and then the reference: words, function words, for each stage the content
# words and the function words matched, then the chunks (one number), and all words matched.
_WORDS, _FUNCTION_WORDS, _STAGES, _CHUNKS, _MATCHED = slice(0, 2), slice(2, 4), slice(4, 20), 20, slice(21, 23)
_COUNTS = 23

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


class Meteor:
    def statistics(self, batch: Batch) -> np.ndarray:
        """(captions, 23): the jar's counts against each caption's best reference."""
        references, firsts = _joined(batch.references.tokens), batch.references.firsts
        groups = [references[firsts[item] : firsts[item + 1]] for item in batch.items]
        counts = np.array(alignment_counts(_joined(batch.tokens), groups)).reshape(-1, _COUNTS)
        # A caption matched whole, in one chunk, is not fragmented, and adds no chunk to a corpus.
        whole = (counts[:, _MATCHED] == counts[:, _WORDS]).all(-1) & (counts[:, _CHUNKS] == 1)
        counts[whole, _CHUNKS] = 0
        return counts

    def aggregate(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        stages = totals[..., _STAGES].reshape(*totals.shape[:-1], len(_STAGE_WEIGHTS), 2, 2)
        matched = np.einsum("...skc,s,k->...c", stages, _STAGE_WEIGHTS, [_DELTA, 1 - _DELTA])
        function_words = totals[..., _FUNCTION_WORDS]
        lengths = _DELTA * (totals[..., _WORDS] - function_words) + (1 - _DELTA) * function_words
        precision, recall = np.moveaxis(_ratio(matched, lengths), -1, 0)
        mean = _ratio(precision * recall, _ALPHA * precision + (1 - _ALPHA) * recall)
        fragmentation = _ratio(totals[..., _CHUNKS], totals[..., _MATCHED].mean(-1))
        return {"meteor": mean * (1 - _GAMMA * fragmentation**_BETA)}


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return above / np.where(below == 0, 1, below)


def _joined(tokens: Tokens) -> Sequence[str]:
    words = [tokens.words[number] for number in tokens.ids.tolist()]
    starts = starts_of(tokens.lengths).tolist()
    return [" ".join(words[start:end]) for start, end in pairwise(starts)]


class MeteorError(OSError):
    """METEOR is not installed, or Java failed."""


def why_unavailable() -> str | None:
    """The cause and its remedy, or None if METEOR can be started."""
    if _find_jar() is None:
        return "its jar is not installed; run `pip install pycocoevalcap==1.2`, which is the `meteor` extra"
    if shutil.which("java") is None:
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
        command = [str(shutil.which("java")), "-Xmx2G", *_JAVA_OPTIONS, "-jar", str(_find_jar())]
        # Java lets this variable override the command line, so a locale in it must be overridden there.
        overrides = os.environ.get("_JAVA_OPTIONS")
        environment = {**os.environ, "_JAVA_OPTIONS": " ".join([overrides, *_JAVA_OPTIONS])} if overrides else None
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115 (a pipe would fill up, and stop Java)
        self._process = subprocess.Popen(
            [*command, "-", "-", "-stdio", "-l", "en", "-norm"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._complaints,
            env=environment,
        )
        self._owner = os.getpid()
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        # A thread uses the pipes, because a write blocks as surely as a read when Java hangs.
        threading.Thread(target=self._converse, args=(self._process.stdin, self._process.stdout), daemon=True).start()

    def is_usable(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def counts(self, caption: str, references: Sequence[str]) -> list[float]:
        # A request is one line, with `|||` between its fields.
        fields = [" ".join(text.replace("|||", " ").splitlines()) for text in ["SCORE", *references, caption]]
        self._requests.put(f"{' ||| '.join(fields)}\n".encode(errors="replace"))
        try:
            answer = self._answers.get(timeout=self._timeout)
        except queue.Empty:
            cause = f"gave no answer in {self._timeout:g} s (set {_TIMEOUT_VARIABLE} to wait longer)"
            raise self._failure(cause) from None
        if not answer:
            raise self._failure("stopped")
        with contextlib.suppress(ValueError):
            if len(counts := [float(field) for field in answer.split()]) == _COUNTS:
                return counts
        raise self._failure(f"answered {answer.decode(errors='replace').strip()!r:.200}")

    def close(self) -> None:
        # After a fork, the process belongs to the parent.
        if self._owner == os.getpid():
            self._process.kill()
            self._process.wait()
            self._requests.put(b"")
        self._complaints.close()

    def _converse(self, to_java: IO[bytes], from_java: IO[bytes]) -> None:
        with contextlib.suppress(OSError), from_java, to_java:
            while request := self._requests.get():
                to_java.write(request)
                to_java.flush()
                self._answers.put(from_java.readline())
        self._answers.put(b"")  # Java has stopped.

    def _failure(self, cause: str) -> MeteorError:
        self._complaints.seek(0)
        last_lines = b" ".join(self._complaints.readlines()[-6:])
        if said := " ".join(last_lines.decode(errors="replace").split()):
            cause += f", after saying {said!r:.400}"
        return MeteorError(
            f"METEOR's Java process {cause}. "
            "Check that `java -version` works and that 2 GB of memory are free, or leave out the metric meteor"
        )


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


_lock = threading.RLock()
_shared: _Jar | None = None

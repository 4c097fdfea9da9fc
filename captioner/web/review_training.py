"""Starts, watches and stops the training on a review's answers.

The training is this module, run as a process that outlives the page and its server. They speak through the files below.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from caption_common.atomic import holds_model, write_file
from caption_common.progress import current_display

if TYPE_CHECKING:  # It imports torch, and a training must hear of a stop before that is done.
    from captioner.web.review_answers import Answers

_JOB, _PROCESS, _STOP = "job.json", "process.json", "stop"
_PROGRESS, _OUTCOME, _LAST_MODEL, _LOG = "progress.txt", "outcome.json", "last_model.json", "training.log"
_OWN_CONSOLE = getattr(subprocess, "CREATE_NO_WINDOW", 0)  # On Windows, so that the review's Ctrl+C passes it by.


class Training:
    """All that it knows is on disk, so a later review of the same log takes a training up where it is.

    Args:
        keywords: Those of `captioner.train`, with the data's own sources as `data`.
        chosen_model: What the user asked to suggest captions, if anything. Only a model that was trained in a review
            with the same choice may take its place.
    """

    def __init__(self, answers: "Answers", keywords: dict[str, Any], chosen_model: Sequence[str] = ()) -> None:
        self._answers, self._keywords = answers, keywords
        self._chosen_model = list(map(_from_anywhere, chosen_model))
        self._folder, self._changing = answers.workplace, threading.Lock()
        self._child: subprocess.Popen | None = None

    def _read(self, name: str) -> dict[str, Any]:
        with suppress(FileNotFoundError):
            return json.loads((self._folder / name).read_bytes())
        return {}

    @property
    def is_running(self) -> bool:
        if self._child:
            self._child.poll()  # Or it would linger after its end.
        if known := self._read(_PROCESS):
            with suppress(psutil.Error):
                process = psutil.Process(known["id"])
                is_ours = str(self._folder) in process.cmdline()  # An id is given out again.
                return is_ours and process.status() != psutil.STATUS_ZOMBIE
        return False

    def status(self) -> dict[str, Any]:
        with self._changing:
            is_running, job, outcome = self.is_running, self._read(_JOB), self._read(_OUTCOME)
            if not job:
                return {"state": "none"}
            folder, progress = Path(job["output_dir"]), self._folder / _PROGRESS
            known = {"model": folder.name, "log": str(self._folder / _LOG), **outcome}
            if "verdict" in outcome:
                return known | {"state": "finished", "suggests": self.latest_model() == folder}
            if outcome:
                return known | {"state": "failed"}
            if not is_running:
                return known | {"state": "stopped"}
            line = progress.read_text("utf-8") if progress.exists() else "Starting"
            return known | {"state": "running", "progress": line}

    def latest_model(self) -> Path | None:
        """The folder that the suggestions should now come from."""
        job = self._read(_LAST_MODEL)
        if not job or (self._chosen_model and self._chosen_model != job.get("chosen_model")):
            return None
        folder = Path(job["output_dir"])
        return folder if holds_model(folder) else None

    def start(self, resume: bool) -> None:
        """It learns from the answers as they are now. A resumed one keeps those that it began with."""
        with self._changing:
            if self.is_running:
                raise ValueError("A training is running already.")
            for name in (_OUTCOME, _PROGRESS, _STOP):
                (self._folder / name).unlink(missing_ok=True)
            if not (resume and self._read(_JOB)):
                self._write_job()
            with (self._folder / _LOG).open("wb") as log:
                self._child = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(self._folder)],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    creationflags=_OWN_CONSOLE,
                )
            write_file(self._folder / _PROCESS, json.dumps({"id": self._child.pid}))

    def _write_job(self) -> None:
        data = list(map(_from_anywhere, self._keywords["data"]))
        if self._answers.entries:
            data.append(str(self._answers.copy_to(self._folder / self._answers.log.name)))
        output_dir = str(Path(free_folder()).absolute())
        job = self._keywords | {"data": data, "output_dir": output_dir, "chosen_model": self._chosen_model}
        if "init" in job:
            job["init"] = _from_anywhere(self._keywords["init"])
        write_file(self._folder / _JOB, json.dumps(job, default=str))

    def stop(self) -> None:
        write_file(self._folder / _STOP, "", durable=False)
        write_file(self._folder / _PROGRESS, "Stopping", durable=False)


def free_folder() -> str:
    names = chain(["my-captioner"], (f"my-captioner-{number}" for number in count(2)))
    return next(name for name in names if not Path(name).exists())


def _from_anywhere(name: str) -> str:
    """A later review may run in another folder. What is no path, such as a Hub id, stays as it is."""
    return os.path.abspath(name) if os.path.exists(name) else name  # noqa: PTH100, PTH110


def _run_job(folder: Path) -> None:
    threading.Thread(target=_keep_in_touch, args=(folder,), daemon=True).start()
    from captioner.training import train

    job = json.loads((folder / _JOB).read_bytes())
    try:
        result = train(**{name: value for name, value in job.items() if name != "chosen_model"})
        outcome = {"verdict": result["verdict"] if result else ""}
        write_file(folder / _LAST_MODEL, json.dumps(job))
    except (ValueError, OSError) as error:
        outcome = {"error": str(error)}
    write_file(folder / _OUTCOME, json.dumps(outcome))


def _keep_in_touch(folder: Path) -> None:
    while True:
        time.sleep(1)
        display = current_display()
        if (folder / _STOP).exists():
            # The trainers save a checkpoint first. On Windows, a signal from another process would kill at once.
            signal.raise_signal(signal.SIGTERM)
        elif display.part != "Starting":
            with suppress(OSError):  # Windows replaces no file while it is being read.
                write_file(folder / _PROGRESS, display.line(), durable=False)


if __name__ == "__main__":
    _run_job(Path(sys.argv[1]))

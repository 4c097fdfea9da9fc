"""Starts, watches and stops the training on a review's answers."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from caption_common.atomic import holds_model, write_file
from captioner.web import training_job
from captioner.web.review_answers import Answers
from captioner.web.training_job import JOB_NAME, OUTCOME_NAME, PROGRESS_NAME, STOP_NAME

_LAST_MODEL_NAME, _PROCESS_NAME, _LOG_NAME = "last_model.json", "process.json", "training.log"
_OWN_CONSOLE = getattr(subprocess, "CREATE_NO_WINDOW", 0)  # On Windows, so that the review's Ctrl+C passes it by.


class Training:
    """All that it knows is on disk, so a later review of the same log takes a training up where it is.

    Args:
        keywords: Those of `captioner.train`, with the data's own sources as `data`.
        free_folder: Gives a name for a new model's folder.
    """

    def __init__(self, answers: Answers, keywords: dict[str, Any], free_folder: Callable[[], str]) -> None:
        self._answers, self._keywords, self._free_folder = answers, keywords, free_folder
        self._folder, self._changing = answers.workplace, threading.RLock()
        self._child: subprocess.Popen | None = None

    def _read(self, name: str) -> dict[str, Any]:
        with suppress(FileNotFoundError):
            return json.loads((self._folder / name).read_bytes())
        return {}

    @property
    def is_running(self) -> bool:
        if self._child:
            self._child.poll()  # Or it would linger after its end.
        if known := self._read(_PROCESS_NAME):
            with suppress(psutil.Error):
                process = psutil.Process(known["id"])
                is_ours = str(self._folder) in process.cmdline()  # An id is given out again.
                return is_ours and process.status() != psutil.STATUS_ZOMBIE
        return False

    def status(self) -> dict[str, Any]:
        with self._changing:
            is_running, job, outcome = self.is_running, self._read(JOB_NAME), self._read(OUTCOME_NAME)
            if not job:
                return {"state": "none"}
            known = {"model": Path(job["output_dir"]).name, "log": str(self._folder / _LOG_NAME)}
            if "verdict" in outcome:
                return {"state": "finished", **known, **outcome}
            if outcome:
                return {"state": "failed", **known, **outcome}
            if not is_running:
                return {"state": "stopped", **known}
            progress = self._folder / PROGRESS_NAME
            return {
                "state": "running",
                **known,
                "progress": progress.read_text("utf-8") if progress.exists() else "Starting",
            }

    def latest_model(self) -> Path | None:
        with self._changing:
            job = self._read(JOB_NAME if "verdict" in self._read(OUTCOME_NAME) else _LAST_MODEL_NAME)
        return Path(job["output_dir"]) if job and holds_model(Path(job["output_dir"])) else None

    def start(self, resume: bool) -> None:
        """It learns from the answers as they are now. A resumed one keeps those that it began with."""
        with self._changing:
            if self.is_running:
                raise ValueError("A training is running already.")
            if model := self.latest_model():
                write_file(self._folder / _LAST_MODEL_NAME, json.dumps({"output_dir": str(model)}))
            for name in (OUTCOME_NAME, PROGRESS_NAME, STOP_NAME):
                (self._folder / name).unlink(missing_ok=True)
            if not (resume and self._read(JOB_NAME)):
                self._write_job()
            with (self._folder / _LOG_NAME).open("wb") as log:
                self._child = subprocess.Popen(
                    [sys.executable, "-P", "-m", training_job.__name__, str(self._folder)],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    creationflags=_OWN_CONSOLE,
                )
            write_file(self._folder / _PROCESS_NAME, json.dumps({"id": self._child.pid}))

    def _write_job(self) -> None:
        data = [os.path.abspath(one) if Path(one).exists() else one for one in self._keywords["data"]]  # noqa: PTH100
        if self._answers.entries:
            data.append(str(self._answers.copy_to(self._folder / self._answers.log.name)))
        job = self._keywords | {"data": data, "output_dir": str(Path(self._free_folder()).absolute())}
        write_file(self._folder / JOB_NAME, json.dumps(job, default=str))

    def stop(self) -> None:
        write_file(self._folder / STOP_NAME, "", durable=False)
        write_file(self._folder / PROGRESS_NAME, "Stopping", durable=False)

"""A study's folder: its plan, the inputs that it scores, each run's model and result, and the work that is left."""

import json
import logging
import os
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from caption_common.atomic import write_file
from captioner.studies.grid import Cell, fewest_first

logger = logging.getLogger(__name__)

STUDY_VERSION = 2  # Version 1 held a snapshot of all defaults, in place of its resolved settings.
PLAN_NAME = "study.json"
_RATE_STEP = 3.0
_PATIENCE_SECONDS = 1

Json = dict[str, Any]


@dataclass(frozen=True)
class Run:
    """A cell at a multiple of its objective's learning rate."""

    cell: Cell
    rate_factor: float = 1.0

    @property
    def name(self) -> str:
        return self.cell.name + (f"_rate-x{self.rate_factor:.3g}" if self.rate_factor != 1 else "")


class Job(NamedTuple):
    run: Run
    warm_up: Run | None
    is_scored: bool  # A trial is not.


class StudyFolder:
    """Several processes may work in it at once. With `read_only`, changes to the plan stay in memory."""

    def __init__(self, path: Path, read_only: bool = False) -> None:
        self.path, self.read_only = path, read_only
        self._draft: Json | None = None

    @property
    def exists(self) -> bool:
        return (self.path / PLAN_NAME).is_file()

    def plan(self) -> Json:
        plan = self._draft or _read(self.path / PLAN_NAME) or {}
        if plan.get("format_version") not in range(1, STUDY_VERSION + 1):
            raise ValueError(f"{self.path} holds a study of a newer version of captioner. Upgrade it.")
        return plan

    @contextmanager
    def editing_plan(self) -> Iterator[Json]:
        if self.read_only:
            self._draft = self.plan() if self.exists or self._draft else {"format_version": STUDY_VERSION}
            yield self._draft
            return
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / ".study.lock"):
            plan = self.plan() if self.exists else {"format_version": STUDY_VERSION}
            yield plan
            _write(self.path / PLAN_NAME, plan)

    def cells(self) -> list[Cell]:
        return [Cell.from_json(values) for values in self.plan()["cells"]]

    def add_cells(self, cells: list[Cell]) -> None:
        with self.editing_plan() as plan:
            known = [Cell.from_json(values) for values in plan.get("cells", [])]
            plan["cells"] = [asdict(cell) for cell in dict.fromkeys([*known, *cells])]
            tuning = plan["tuning"]
            tuning.setdefault("seed", cells[0].seed)
            tuning.setdefault("captions", min((cell.captions for cell in cells), key=fewest_first))

    def scored_inputs(self) -> Json:
        """The `ids`, `files` and `references` of the inputs that every cell captions."""
        return _read(self.path / "inputs.json") or {}

    def save_scored_inputs(self, inputs: Json) -> None:
        if not self.read_only:
            _write(self.path / "inputs.json", inputs)

    def trials(self, cell: Cell) -> list[Run]:
        """The runs that choose this cell's learning rate. Every objective gets as many."""
        tuning = self.plan()["tuning"]
        tuned = Cell(cell.objective, cell.captions if tuning["every_setting"] else tuning["captions"], tuning["seed"])
        powers = [(trial + 1) // 2 * (1 if trial % 2 else -1) for trial in range(tuning["trials"])]
        return [Run(tuned, _RATE_STEP**power) for power in powers]

    def run_of(self, cell: Cell) -> Run | None:
        """None until the cell's learning rate is chosen."""
        trials = self.trials(cell)
        factor = 1.0 if len(trials) == 1 else self.plan()["rate_factors"].get(trials[0].cell.name)
        return None if factor is None else Run(cell, factor)

    def model(self, run: Run) -> Path:
        return self._of(run) / "model"

    def result(self, run: Run) -> Json | None:
        """A trial's has no `captions`: only a cell is scored."""
        return _read(self._of(run) / "result.json")

    def failure(self, run: Run) -> str | None:
        return (_read(self._of(run) / "failure.json") or {}).get("error")

    def outcome(self, cell: Cell) -> Json | str | None:
        """The cell's result; or why it failed; or None if it is still to come."""
        run = self.run_of(cell)
        if run is None:
            errors = [self.failure(trial) for trial in self.trials(cell)]
            if all(errors):
                return f"Every learning rate failed. {errors[0]}"
            tuned = replace(self.trials(cell)[0].cell, objective="xe")
            return "Its XE warm-up failed." if cell.warm_up and isinstance(self.outcome(tuned), str) else None
        if "captions" in (result := self.result(run) or {}):
            return result
        if cell.warm_up and isinstance(self.outcome(cell.warm_up), str):
            return "Its XE warm-up failed."
        return self.failure(run)

    def work_through(self, cells: list[Cell], perform: Callable[[Job], Json]) -> None:
        """Tunes first, tries again what failed before, and leaves to other processes the runs that they have taken."""
        for cell in cells:
            chosen = self.run_of(cell)
            for run in [chosen] if chosen else self.trials(cell):
                (self._of(run) / "failure.json").unlink(missing_ok=True)
        while (done := sum(self.outcome(cell) is not None for cell in cells)) < len(cells):
            for job in (job for cell in cells for job in self._jobs_for(cell)):
                self._of(job.run).mkdir(parents=True, exist_ok=True)
                try:
                    lock = FileLock(self._of(job.run) / ".lock").acquire(blocking=False)
                except Timeout:
                    continue
                with lock:
                    if not self._is_settled(job):  # Another process may have finished it since we looked.
                        logger.info("\n== %s (%d of %d cells are done) ==", job.run.name, done, len(cells))
                        self._attempt(job, perform)
                break
            else:
                time.sleep(_PATIENCE_SECONDS)

    def _jobs_for(self, cell: Cell) -> Iterator[Job]:
        """What can be done now towards this cell."""
        if self.outcome(cell) is not None:
            return
        if self.run_of(cell) is None:
            trials = self.trials(cell)
            if unsettled := [run for run in trials if not self._is_settled(Job(run, None, False))]:
                yield from self._after_warm_up(unsettled, is_scored=False)
                return
            self._choose_rate(trials)
        if run := self.run_of(cell):
            yield from self._after_warm_up([run], is_scored=True)

    def _choose_rate(self, trials: list[Run]) -> None:
        if merits := {run: done.get("merit") or done["validation"] for run in trials if (done := self.result(run))}:
            best = max(merits, key=merits.__getitem__)
            with self.editing_plan() as plan:
                plan["rate_factors"].setdefault(best.cell.name, best.rate_factor)

    def _after_warm_up(self, runs: list[Run], is_scored: bool) -> Iterator[Job]:
        warm_up = runs[0].cell.warm_up
        if warm_up is None or isinstance(self.outcome(warm_up), dict):
            yield from (Job(run, self.run_of(warm_up) if warm_up else None, is_scored) for run in runs)
        else:
            yield from self._jobs_for(warm_up)

    def _is_settled(self, job: Job) -> bool:
        if self.failure(job.run) is not None:
            return True
        result = self.result(job.run)
        return result is not None and ("captions" in result or not job.is_scored)

    def _attempt(self, job: Job, perform: Callable[[Job], Json]) -> None:
        try:
            _write(self._of(job.run) / "result.json", perform(job))
        except Exception as error:  # Whatever one cell does, the others still run.
            reason = str(error) if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: {error}"
            logger.warning("%s failed: %s", job.run.name, reason)
            if os.environ.get("CAPTIONER_TRACEBACK"):
                traceback.print_exc()
            _write(self._of(job.run) / "failure.json", {"error": reason or type(error).__name__})

    def _of(self, run: Run) -> Path:
        return self.path / "cells" / run.name


def _read(path: Path) -> Json | None:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}). Copy it again, or delete it to have it made anew.") from error


def _write(path: Path, content: Json) -> None:
    write_file(path, json.dumps(content, indent=1))

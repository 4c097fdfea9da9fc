"""One line that says, all through a run, what it is doing and how long is left."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import auto, tqdm

_SECONDS_BETWEEN_LINES = 20  # Where stderr is a file, and cannot be drawn over.
_SETTLED_SHARE = 0.1  # Of all steps. Before that, their pace says less than the estimate.


class RunDisplay:
    """A run is a series of parts, such as folds. The bars of its loops report here, and are not drawn."""

    def __init__(self, verbose: bool) -> None:
        self.verbose, self.part = verbose, "Starting"
        self.bars: list[tqdm] = []
        self._began = time.monotonic()
        self._expected: float | None = None  # Seconds for the training, without reading its inputs.
        self._steps = self._steps_left = self._steps_timed = 0
        self._first_step: float | None = None

    def expect_seconds(self, seconds: float) -> None:
        self._expected = seconds

    def expect_steps(self, steps: int) -> None:
        self._steps = self._steps_left = steps

    def count_steps(self, steps: int, skipped: bool = False) -> None:
        self._steps_left = max(0, self._steps_left - steps)
        if not skipped:
            self._first_step = self._first_step or time.monotonic()
            self._steps_timed += steps

    def line(self) -> str:
        tasks = [f"{bar.desc} {bar.n:,} of {bar.total:,}" for bar in self.bars[-1:] if bar.total]
        times = [f"{tqdm.format_interval(time.monotonic() - self._began)} so far"]
        if left := self._seconds_left():
            times.append(f"{in_words(left)} left")
        elif tasks and (left := _seconds_to_end(self.bars[-1])):  # A teacher works before the run is planned.
            times.append(f"{in_words(left)} left of that")
        return f"{': '.join([self.part, *tasks])} ({', '.join(times)})"

    def _seconds_left(self) -> float | None:
        if self._first_step and self._steps_timed > _SETTLED_SHARE * self._steps:
            return self._steps_left * (time.monotonic() - self._first_step) / self._steps_timed
        if self._expected is None:
            return None
        if self._first_step or not self.bars:
            return self._expected
        reading = _seconds_to_end(self.bars[0])
        return None if reading is None else self._expected + reading


def _seconds_to_end(bar: tqdm) -> float | None:
    return (bar.total / bar.n - 1) * bar.format_dict["elapsed"] if bar.n and bar.total else None


_running: list[RunDisplay] = []


def current_display() -> RunDisplay:
    """Outside a run it is one that nobody sees."""
    return _running[-1] if _running else RunDisplay(verbose=True)


def progress_bar(*args: Any, **options: Any) -> tqdm:
    """As `tqdm`. During a run, it shows in the run's one line."""
    return _ReportingBar(*args, **options) if _running else auto.tqdm(*args, **options)


class _ReportingBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        self._bars = _running[-1].bars
        super().__init__(*args, **options | {"disable": False, "leave": False, "mininterval": 0, "gui": True})
        self._bars.append(self)

    def display(self, *_: Any, **__: Any) -> None:
        pass

    def clear(self, *_: Any, **__: Any) -> None:
        pass

    def close(self) -> None:
        self._bars[:] = [bar for bar in self._bars if bar is not self]
        super().close()


@contextmanager
def run_display(verbose: bool = False, draws: bool = True) -> Iterator[None]:
    """With `verbose`, trainers also print their logs. Unless it `draws`, a terminal gets lines as a file does."""
    display, stopped = RunDisplay(verbose), threading.Event()
    speaks = os.environ.get("RANK", "0") == "0"
    drawn = tqdm(bar_format="{desc}", leave=False, dynamic_ncols=True, disable=None if speaks and draws else True)

    def show() -> None:
        while speaks and not stopped.wait(_SECONDS_BETWEEN_LINES if drawn.disable else 1):
            if drawn.disable:
                print(display.line(), file=sys.stderr, flush=True)
            else:
                drawn.set_description_str(display.line())

    (thread := threading.Thread(target=show, daemon=True)).start()
    _running.append(display)
    try:
        yield
    finally:
        _running.pop()
        stopped.set()
        thread.join()
        drawn.close()


def in_words(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes < 2:
        return "about a minute" if minutes else "under a minute"
    return f"about {minutes} minutes" if minutes < 100 else f"about {minutes / 60:.0f} hours"

"""Lets concurrent requests share a batch."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

_PAUSE_SHARE, _LONGEST_PAUSE = 0.1, 0.25  # Of the last batch's time, and in seconds.


class _Entry(NamedTuple):
    one: Any
    options: dict[str, Any]
    alone: bool
    result: asyncio.Future


class Batcher:
    """An idle model starts on a request at once. A batch is what has arrived, with the same options, while one ran."""

    def __init__(self, work: Callable[..., list[Any]], size: int) -> None:
        self._work, self._size = work, size
        self._waiting: list[_Entry] = []
        self._thread = ThreadPoolExecutor(1)
        self._running: asyncio.Task | None = None
        self._arrived = asyncio.Event()

    async def __call__(self, one: Any, options: dict[str, Any] | None = None, alone: bool = False) -> Any:
        entry = _Entry(one, options or {}, alone, asyncio.get_running_loop().create_future())
        self._waiting.append(entry)
        self._arrived.set()
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._run_all())
        return await entry.result

    async def _run_all(self) -> None:
        while self._waiting:
            first = self._waiting[0]
            batch = [entry for entry in self._waiting if entry.options == first.options]
            batch = batch[: 1 if first.alone else self._size]
            taken = {entry.result for entry in batch}
            self._waiting = [entry for entry in self._waiting if entry.result not in taken]
            began = time.monotonic()
            await self._run(batch)
            await self._await_more(len(batch), min(_PAUSE_SHARE * (time.monotonic() - began), _LONGEST_PAUSE))

    async def _await_more(self, count: int, seconds: float) -> None:
        """Clients that were just answered send again. Without a pause, two groups of them would take turns."""
        expected = min(len(self._waiting) + count, self._size)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while len(self._waiting) < expected:
                    self._arrived.clear()
                    await self._arrived.wait()

    async def _run(self, batch: list[_Entry]) -> None:
        try:
            work = self._thread.submit(self._work, [entry.one for entry in batch], **batch[0].options)
            outcomes = await asyncio.wrap_future(work)
        except Exception as error:  # One input must not fail those that share its batch.
            if len(batch) > 1:
                for entry in batch:
                    await self._run([entry])
            elif not batch[0].result.done():
                batch[0].result.set_exception(error)
            return
        for entry, outcome in zip(batch, outcomes, strict=True):
            if not entry.result.done():
                entry.result.set_result(outcome)

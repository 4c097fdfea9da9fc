"""Lets concurrent requests share a batch."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any


class Batcher:
    """No request waits for others to come. A batch is whatever has arrived while the last one ran."""

    def __init__(self, work: Callable[[list[Any]], list[Any]], size: int) -> None:
        self._work, self._size = work, size
        self._waiting: list[tuple[Any, asyncio.Future]] = []
        self._thread = ThreadPoolExecutor(1)
        self._running: asyncio.Task | None = None

    async def __call__(self, one: Any) -> Any:
        result = asyncio.get_running_loop().create_future()
        self._waiting.append((one, result))
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._run_all())
        return await result

    async def _run_all(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting[: self._size], self._waiting[self._size :]
            await self._run(batch)

    async def _run(self, batch: list[tuple[Any, asyncio.Future]]) -> None:
        try:
            outcomes = await asyncio.wrap_future(self._thread.submit(self._work, [one for one, _ in batch]))
        except Exception as error:  # One input must not fail those that share its batch.
            if len(batch) > 1:
                for entry in batch:
                    await self._run([entry])
            elif not batch[0][1].done():
                batch[0][1].set_exception(error)
            return
        for (_, result), outcome in zip(batch, outcomes, strict=True):
            if not result.done():
                result.set_result(outcome)

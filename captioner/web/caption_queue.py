"""The way of an upload to its caption: through the limits, a reader's thread, and a batch that requests share."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from captioner.web import ServeOptions
from dataset_scripts.thumbnails import as_jpeg, small_frames
from modeling_captioning.devices import readers_for
from modeling_captioning.media import MediaError
from modeling_captioning.words import ContextError

_RETRY = {"Retry-After": "1"}
_UPLOAD_SECONDS = 60
_PAUSE_SHARE, _LONGEST_PAUSE = 0.1, 0.25  # Of the last batch's time, and in seconds.
_PREVIEW_SIDE = 480


class CaptionQueue:
    """A request takes a place only once it has arrived whole, so that stalled uploads keep nobody waiting."""

    def __init__(self, pipe: Any, args: ServeOptions) -> None:
        self.waiting, self.most_bytes = 0, round(args.max_megabytes * 1e6)
        self.too_large = f"The file is over the limit of {args.max_megabytes:g} MB. Scale it down."
        self._pipe, self._places, self._arriving_bytes = pipe, args.max_queue, 0
        self._batcher = Batcher(self._caption_batch, args.batch_size)
        # Few threads, since a decoded picture can take a gigabyte before it is scaled down.
        self._readers = ThreadPoolExecutor(readers_for(pipe.model.device))

    async def receive(self, request: Request, most_bytes: int) -> bytes:
        """Refuses as soon as a body is known to be too large. Uploads together may hold as much as a full queue."""
        self._require_place()
        if int(request.headers.get("content-length", 0)) > most_bytes:
            raise HTTPException(413, self.too_large)
        body = bytearray()
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._arriving_bytes += len(chunk)
                    if len(body) > most_bytes:
                        raise HTTPException(413, self.too_large)
                    if self._arriving_bytes > self._places * most_bytes:
                        raise HTTPException(503, "Too much is being uploaded at once. Try again soon.", _RETRY)
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(408, f"The upload did not finish within {_UPLOAD_SECONDS} seconds.") from None
        finally:
            self._arriving_bytes -= len(body)
        return bytes(body)

    async def caption(self, file: bytes, facts: Any, options: dict[str, Any]) -> list[dict[str, Any]]:
        if facts and not self._pipe.processor.context_columns:
            raise HTTPException(400, "This model was trained without facts, and reads none. Leave out the context.")
        with self._place():
            read = await self._in_reader(self._pipe.preprocess, {"file": file, "context": facts})
            return await self._batcher(read, options, alone="seed" in options)

    async def preview(self, file: bytes) -> bytes:
        with self._place():
            return await self._in_reader(lambda file: as_jpeg(small_frames(file, 1, _PREVIEW_SIDE)[0]), file)

    async def _in_reader(self, read: Any, source: Any) -> Any:
        try:
            return await asyncio.wrap_future(self._readers.submit(read, source))
        except MediaError as error:
            raise HTTPException(400, f"The file cannot be captioned: {error.reason}.") from None
        except ContextError as error:
            raise HTTPException(400, str(error)) from None

    def _require_place(self) -> None:
        if self.waiting >= self._places:
            raise HTTPException(503, f"{self.waiting} requests are waiting already. Try again soon.", _RETRY)

    @contextmanager
    def _place(self) -> Iterator[None]:
        self._require_place()
        self.waiting += 1
        try:
            yield
        finally:
            self.waiting -= 1

    def _caption_batch(self, read: list[Any], seed: int | None = None, **options: Any) -> list[Any]:
        with torch.random.fork_rng(enabled=seed is not None):
            if seed is not None:
                torch.manual_seed(seed)
            return self._pipe(read, batch_size=len(read), **options)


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

"""Chooses a device, and says how much memory and speed it has."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import Any

import psutil
import torch
from accelerate.utils import parse_flag_from_env

from .pipeline_captioning import ShortOfMemoryError, is_shortage, readers_for

FEATURES_ADVICE = "Free the device, or choose a smaller --backbone, --image-size or --num-frames."

_SIDE = 768
_SECONDS_MEASURED = 0.2


def best_device() -> torch.device:
    """Under a launcher, each process gets an accelerator of its own, unless it is `accelerate launch --cpu`."""
    if parse_flag_from_env("ACCELERATE_USE_CPU"):
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return torch.device(accelerator.type, int(os.environ.get("LOCAL_RANK", 0))) if accelerator else torch.device("cpu")


def describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        return f"the CPU, with {torch.get_num_threads()} thread(s)"
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def read_ahead(read: Callable[[Any], Any], sources: Iterable[Any], device: Any, ahead: int) -> Iterator[Future]:
    """Decodes the next inputs while the model works on those before them."""
    with ThreadPoolExecutor(readers_for(device)) as pool:
        started = (pool.submit(read, source) for source in sources)
        waiting = deque(islice(started, ahead))
        while waiting:
            waiting.extend(islice(started, 1))
            yield waiting.popleft()


@contextmanager
def advising(work: str, advice: str) -> Iterator[None]:
    """For work that a smaller batch would not help, such as holding the weights."""
    try:
        yield
    except RuntimeError as error:
        if is_shortage(error):
            raise ShortOfMemoryError(f"{work} ran out of memory. {advice}") from error
        raise


def memory_of(device: torch.device) -> int:
    """In bytes."""
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total


def measured_speed(device: torch.device) -> float:
    """Operations in a second, on products of matrices."""
    matrix, best, began = torch.ones(_SIDE, _SIDE, device=device), float("inf"), time.perf_counter()
    while (start := time.perf_counter()) - began < _SECONDS_MEASURED or best == float("inf"):
        float((matrix @ matrix)[0, 0])  # Reading a number waits for an accelerator.
        best = min(best, time.perf_counter() - start)
    return 2 * _SIDE**3 / best

"""What differs between a CPU and an accelerator."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch

_MOST_READERS = 8


def best_device() -> torch.device:
    """Under a launcher, each process gets an accelerator of its own."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return torch.device(accelerator.type, int(os.environ.get("LOCAL_RANK", 0))) if accelerator else torch.device("cpu")


def describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        return f"the CPU, with {torch.get_num_threads()} thread(s)"
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def readers_for(device: torch.device) -> int:
    """How many pictures to decode at once. An accelerator leaves all cores free, whatever torch was given."""
    if device.type == "cpu":
        return min(_MOST_READERS, torch.get_num_threads())
    return max(1, min(_MOST_READERS, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def read_ahead(read: Callable[[Any], Any], sources: Iterable[Any], device: Any, ahead: int) -> Iterator[Future]:
    """Decodes the next inputs while the model works on those before them."""
    with ThreadPoolExecutor(readers_for(device)) as pool:
        started = (pool.submit(read, source) for source in sources)
        waiting = deque(islice(started, ahead))
        while waiting:
            waiting.extend(islice(started, 1))
            yield waiting.popleft()


@contextmanager
def without_tf32() -> Iterator[None]:
    """cuDNN rounds float32 convolutions in a way that depends on the batch's size, by enough to change a caption."""
    cudnn: Any = torch.backends.cudnn
    usual, cudnn.conv.fp32_precision = cudnn.conv.fp32_precision, "ieee"
    try:
        yield
    finally:
        cudnn.conv.fp32_precision = usual


def wants_hub_kernels() -> bool:
    """By default transformers would download code for CUDA, and again at each switch between `train` and `eval`."""
    return os.environ.get("USE_HUB_KERNELS", "").upper() in ("1", "ON", "YES", "TRUE")

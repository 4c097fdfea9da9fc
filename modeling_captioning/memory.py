"""Goes on with smaller batches when a device runs out of memory."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
# MPS, cuBLAS, cuDNN and the CPU's allocator raise a plain RuntimeError. The last is MPS's for one tensor too large.
_SIGNS = ("out of memory", "ALLOC_FAILED", "can't allocate memory", "not enough memory", "Invalid buffer size")
FEATURES_ADVICE = "Free the device, or choose a smaller --backbone, --image-size or --num-frames."
CAPTIONING_ADVICE = "Free the device, use fewer --num-beams, or add --dtype bfloat16 or --device cpu."


class ShortOfMemoryError(torch.OutOfMemoryError, ValueError):
    """No smaller batch is left to try. The message says what else to change."""


def is_shortage(error: BaseException) -> bool:
    if isinstance(error, ShortOfMemoryError) or not isinstance(error, RuntimeError):
        return False
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in _SIGNS)


@contextmanager
def advising(work: str, advice: str) -> Iterator[None]:
    """For work that a smaller batch would not help, such as holding the weights."""
    try:
        yield
    except RuntimeError as error:
        if is_shortage(error):
            raise ShortOfMemoryError(f"{work} ran out of memory. {advice}") from error
        raise


class BatchLimit:
    """The most inputs that fit in memory at once, as far as is known."""

    def __init__(self, work: str, advice: str, size: int | None = None) -> None:
        self.work, self.advice, self.size = work, advice, size

    def lower(self, failed_size: int) -> None:
        """Call it after the `except` block: until then, the traceback holds the tensors."""
        gc.collect()
        if torch.accelerator.is_available():
            torch.accelerator.empty_cache()
        if failed_size <= 1:
            raise ShortOfMemoryError(f"{self.work} ran out of memory, even with one input at a time. {self.advice}")
        self.size = (failed_size + 1) // 2
        logger.warning(
            "%s ran out of memory with %d inputs at a time, and goes on with %d.", self.work, failed_size, self.size
        )

    def map(self, function: Callable[[Any], Result], inputs: Sequence[Any]) -> list[Result]:
        """What `function` gives for each part of `inputs`, in order."""
        results = []
        while inputs:
            part = inputs[: self.size]
            try:
                results.append(function(part))
                inputs = inputs[len(part) :]
                continue
            except RuntimeError as error:
                if not is_shortage(error):
                    raise
            self.lower(len(part))
        return results

"""Ragged data in flat NumPy arrays."""

import numpy as np

_SHARED_SLOT = -1
# Fibonacci hashing: 2**64 over the golden ratio.
_SCATTER = np.uint64(0x9E3779B97F4A7C15)


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Where each segment starts, and last where they all end: [2, 3] gives [0, 2, 5]."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=starts[1:])
    return starts


def owners_of(lengths: np.ndarray) -> np.ndarray:
    """The segment of each element: [2, 3] gives [0, 0, 1, 1, 1]."""
    return np.arange(len(lengths)).repeat(lengths)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Ranges end to end: starts [7, 0] with lengths [2, 3] give [7, 8, 0, 1, 2]."""
    offsets = starts_of(lengths)
    return (starts - offsets[:-1]).repeat(lengths) + np.arange(offsets[-1])


def is_first(values: np.ndarray) -> np.ndarray:
    """True where a run of equal values starts."""
    first = np.empty(len(values), bool)
    first[:1] = True
    np.not_equal(values[1:], values[:-1], out=first[1:])
    return first


def runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The start and length of each run of equal values."""
    starts = is_first(values).nonzero()[0]
    return starts, np.concatenate([starts[1:], [len(values)]]) - starts


def sorted_with_order(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A stable sort of non-negative int64 keys, and the position that each came from."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        order = keys.argsort(kind="stable")
        return keys[order], order
    # NumPy sorts values several times faster than it sorts indices, so the position rides in the low bits.
    packed = keys << bits
    packed |= np.arange(len(keys))
    packed.sort()
    return packed >> bits, packed & ((1 << bits) - 1)


class KeyFinder:
    """Finds int64 keys in an ascending array. A binary search waits on memory at each step; most keys skip it here."""

    def __init__(self, keys: np.ndarray) -> None:
        # `find` needs some key to compare with, and none that it is asked for is negative.
        self._keys = keys if len(keys) else np.array([-1])
        bits = (3 * len(self._keys)).bit_length()
        self._shift = np.uint64(64 - bits)
        self._places = np.zeros(1 << bits, np.int32)
        slots, places = self._slots(keys), np.arange(len(keys), dtype=np.int32)
        self._places[slots] = places
        self._places[slots[self._places[slots] != places]] = _SHARED_SLOT

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each key's place, and whether it is there."""
        places = self._places[self._slots(keys)]
        shared = (places == _SHARED_SLOT).nonzero()[0]
        places[shared] = self._keys.searchsorted(keys[shared])
        return places, self._keys.take(places, mode="clip") == keys

    def _slots(self, keys: np.ndarray) -> np.ndarray:
        return (keys.view(np.uint64) * _SCATTER >> self._shift).view(np.int64)

"""Bootstrap intervals and a paired randomisation test, both from per-item statistics."""

from collections.abc import Iterator, Sequence

import numpy as np

from caption_metrics.metrics import Aggregating

# Resamples times items held in memory at once.
_BLOCK_CELLS = 1 << 21
# Sums taken in another order differ in their last bits, and a tie must stay a tie.
_TIE = 1e-12


def check_resampling(confidence: float, resamples: int, seed: int) -> None:
    if not 0 < confidence < 1:
        raise ValueError(f"the confidence is {confidence}: give a share between 0 and 1, such as 0.95")
    if not 1 <= resamples <= 1_000_000:
        raise ValueError(f"the number of resamples is {resamples}: give one from 1 to 1,000,000, such as 1000")
    if seed < 0:
        raise ValueError(f"the seed is {seed}: give 0 or more")


def bootstrap(metric: Aggregating, statistics: np.ndarray, resamples: int, seed: int) -> dict[str, np.ndarray]:
    """Each score on resamples of the items. One seed draws the same items for every metric and system."""
    generator, items = np.random.default_rng(seed), len(statistics)
    totals = []
    for size in _blocks(resamples, items):
        draws = generator.integers(items, size=(size, items)) + items * np.arange(size)[:, None]
        totals.append(np.bincount(draws.ravel(), minlength=size * items).reshape(size, items) @ statistics)
    return metric.aggregate(np.concatenate(totals))


def percentile_interval(values: np.ndarray, confidence: float) -> list[float]:
    return np.quantile(values, [(1 - confidence) / 2, (1 + confidence) / 2]).tolist()


def interval_of_mean(values: Sequence[float] | np.ndarray) -> list[float]:
    """A 95% bootstrap interval, for a score that is a mean over items."""
    generator, items = np.random.default_rng(0), len(values)
    means = [generator.choice(values, (size, items)).mean(1) for size in _blocks(1000, items)]
    return percentile_interval(np.concatenate(means), 0.95)


def paired_p_values(
    metric: Aggregating, first: np.ndarray, second: np.ndarray, resamples: int, seed: int
) -> dict[str, float]:
    """How often swapping the two systems' captions, item by item at random, gives a gap as wide as the one seen."""
    generator, items, change = np.random.default_rng(seed), len(first), second - first
    swaps = (generator.integers(2, size=(size, items), dtype=np.uint8) @ change for size in _blocks(resamples, items))
    # Row 0 swaps nothing. Counting it among the resamples keeps the test valid, and p above 0.
    moved = np.concatenate([np.zeros_like(change[:1]), *swaps])
    firsts, seconds = metric.aggregate(first.sum(0) + moved), metric.aggregate(second.sum(0) - moved)
    gaps = {name: np.abs(firsts[name] - seconds[name]) for name in firsts}
    return {name: float(np.mean(gap >= gap[0] - _TIE)) for name, gap in gaps.items()}


def _blocks(resamples: int, items: int) -> Iterator[int]:
    size = max(1, _BLOCK_CELLS // items)
    return (min(size, resamples - start) for start in range(0, resamples, size))

"""Intervals and paired tests for scores that vary with both the seed and the inputs."""

from typing import NamedTuple

import numpy as np

_RESAMPLES, _CONFIDENCE = 2000, 0.95


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float
    p_value: float  # two-sided, of a mean of 0

    @property
    def is_clear(self) -> bool:
        return self.low > 0 or self.high < 0


def estimate(values: np.ndarray) -> Estimate:
    """Bootstraps the mean of `values` (seeds, inputs), drawing seeds and inputs anew in each resample.

    For a paired test, give the differences between two systems with the same seeds.
    """
    generator, (seeds, inputs) = np.random.default_rng(0), values.shape
    means = np.array(
        [
            values[generator.integers(seeds, size=seeds)].mean(0)[generator.integers(inputs, size=inputs)].mean()
            for _ in range(_RESAMPLES)
        ]
    )
    low, high = np.quantile(means, [(1 - _CONFIDENCE) / 2, (1 + _CONFIDENCE) / 2])
    rarer_side = min(np.sum(means <= 0), np.sum(means >= 0))
    return Estimate(float(values.mean()), float(low), float(high), min(1.0, 2 * (rarer_side + 1) / (_RESAMPLES + 1)))

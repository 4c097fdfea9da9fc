"""The metrics by name, and the two things that each provides."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from caption_metrics import bleu, cider, meteor, rouge
from caption_metrics.references import Batch


class Aggregating(Protocol):
    def aggregate(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        """Unscaled scores from (..., k) sums of statistics: of one caption, of a corpus or of each resample of it."""


class Metric(Aggregating, Protocol):
    def statistics(self, batch: Batch) -> np.ndarray:
        """(captions, k): numbers that add up over a corpus."""


METRICS: dict[str, Metric] = {"bleu": bleu, "rouge_l": rouge, "cider_d": cider, "meteor": meteor}
WITHOUT_JAVA = ("bleu", "rouge_l", "cider_d")


def split_names(names: str | Iterable[str]) -> list[str]:
    listed = ",".join([names] if isinstance(names, str) else map(str, names))
    return listed.lower().replace("-", "_").replace(",", " ").split()


class Mean:
    """A score that is worked out elsewhere for each item. Its statistics are that number and a 1."""

    def __init__(self, name: str) -> None:
        self.name = name

    def aggregate(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        return {self.name: totals[..., 0] / totals[..., 1]}


def parse_metrics(names: str | Iterable[str]) -> list[str]:
    """Known names in the order of reports. Each may also be a list with commas."""
    asked = split_names(names)
    if "image_match" in asked:
        raise ValueError("image_match needs the pictures: call captioner.image_match, or the command `captioner score`")
    unknown = [name for name in asked if name not in METRICS]
    if unknown or not asked:
        problem = f"unknown metric {unknown[0]!r}" if unknown else "no metric is named"
        raise ValueError(f"{problem}: choose from {', '.join(METRICS)} (bleu gives BLEU-1 to BLEU-4)")
    return [name for name in METRICS if name in asked]

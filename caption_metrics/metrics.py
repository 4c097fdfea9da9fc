"""The metrics by name, and the two things that each provides."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from caption_metrics import bleu, cider, meteor, rouge
from caption_metrics.references import Batch


class Metric(Protocol):
    def statistics(self, batch: Batch) -> np.ndarray:
        """(captions, k): numbers that add up over a corpus."""

    def aggregate(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        """Unscaled scores from (..., k) sums of statistics: of one caption, of a corpus or of each resample of it."""


METRICS: dict[str, Metric] = {"bleu": bleu, "rouge_l": rouge, "cider_d": cider, "meteor": meteor}
WITHOUT_JAVA = ("bleu", "rouge_l", "cider_d")


def parse_metrics(names: str | Iterable[str]) -> list[str]:
    """Known names in the order of reports. Each may also be a list with commas."""
    listed = ",".join([names] if isinstance(names, str) else map(str, names))
    asked = listed.lower().replace("-", "_").replace(",", " ").split()
    unknown = [name for name in asked if name not in METRICS]
    if unknown or not asked:
        problem = f"unknown metric {unknown[0]!r}" if unknown else "no metric is named"
        raise ValueError(f"{problem}: choose from {', '.join(METRICS)} (bleu gives BLEU-1 to BLEU-4)")
    return [name for name in METRICS if name in asked]

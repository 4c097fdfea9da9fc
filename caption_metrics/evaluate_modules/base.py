"""What the modules share. They import this file whole, because `evaluate` loads the first metric class it sees."""

from typing import Any

import datasets
import evaluate

from caption_metrics.scoring import score

_INPUTS = """
Args:
    predictions: One raw caption for each item.
    references: A list of raw captions for each item, or one caption for each.
    Further keywords go to `caption_metrics.score`, such as tokenizer, document_frequencies, per_item and intervals.
Returns:
    The scores times 100, as in papers, with `count` and `signature`.
"""


class CaptionMetric(evaluate.Metric):
    metric: str
    source: str

    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        return evaluate.MetricInfo(
            description=self.__doc__,
            citation=self.source,
            inputs_description=_INPUTS,
            features=[datasets.Features(predictions=text, references=kind) for kind in (datasets.List(text), text)],
        )

    def _compute(self, predictions: list[str], references: list[Any], **options: Any) -> dict[str, Any]:
        groups = [[group] if isinstance(group, str) else group for group in references]
        return score(predictions, groups, self.metric, **options)

"""The metrics as modules of Hugging Face `evaluate`. It is slow to import, so only `evaluate.load` comes here."""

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


class CaptionBleu(CaptionMetric):
    """BLEU-1 to BLEU-4 of captions, as pycocoevalcap computes it from raw text."""

    metric = "bleu"
    source = "Papineni et al., BLEU: a Method for Automatic Evaluation of Machine Translation, ACL 2002"


class RougeL(CaptionMetric):
    """ROUGE-L of captions, as pycocoevalcap computes it from raw text."""

    metric = "rouge_l"
    source = "Lin, ROUGE: A Package for Automatic Evaluation of Summaries, 2004"


class CiderD(CaptionMetric):
    """CIDEr-D of captions, as pycocoevalcap computes it from raw text."""

    metric = "cider_d"
    source = "Vedantam, Zitnick and Parikh, CIDEr: Consensus-based Image Description Evaluation, CVPR 2015"


class CaptionMeteor(CaptionMetric):
    """METEOR 1.5 of captions, as pycocoevalcap computes it from raw text."""

    metric = "meteor"
    source = "Denkowski and Lavie, Meteor Universal, WMT 2014"


MODULES = {module.metric: module for module in CaptionMetric.__subclasses__()}

from caption_metrics.evaluate_modules import base


class RougeL(base.CaptionMetric):
    """ROUGE-L of captions, as pycocoevalcap computes it from raw text."""

    metric = "rouge_l"
    source = "Lin, ROUGE: A Package for Automatic Evaluation of Summaries, 2004"

from caption_metrics.evaluate_modules import base


class CaptionBleu(base.CaptionMetric):
    """BLEU-1 to BLEU-4 of captions, as pycocoevalcap computes it from raw text."""

    metric = "bleu"
    source = "Papineni et al., BLEU: a Method for Automatic Evaluation of Machine Translation, ACL 2002"

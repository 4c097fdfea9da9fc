from caption_metrics.evaluate_modules import base


class CiderD(base.CaptionMetric):
    """CIDEr-D of captions, as pycocoevalcap computes it from raw text."""

    metric = "cider_d"
    source = "Vedantam, Zitnick and Parikh, CIDEr: Consensus-based Image Description Evaluation, CVPR 2015"

from caption_metrics.evaluate_modules import base


class CaptionMeteor(base.CaptionMetric):
    """METEOR 1.5 of captions, as pycocoevalcap computes it from raw text."""

    metric = "meteor"
    source = "Denkowski and Lavie, Meteor Universal, WMT 2014"

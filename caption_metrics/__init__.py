"""Caption scores equal to pycocoevalcap's, from raw text, with neither Java nor torch."""

from caption_metrics.facts import Facts
from caption_metrics.integrations import evaluate_module_path, make_compute_metrics
from caption_metrics.references import DocumentFrequencies
from caption_metrics.scoring import score
from caption_metrics.tokenizers import tokenize

__all__ = ["DocumentFrequencies", "Facts", "evaluate_module_path", "make_compute_metrics", "score", "tokenize"]

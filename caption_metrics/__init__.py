"""Caption scores equal to pycocoevalcap's, from raw text, with neither Java nor torch."""

from caption_metrics.document_frequencies import DocumentFrequencies
from caption_metrics.evaluate_modules import evaluate_module_path
from caption_metrics.facts import Facts
from caption_metrics.scoring import score
from caption_metrics.tokenizers import tokenize
from caption_metrics.trainer_metrics import make_compute_metrics

__all__ = ["DocumentFrequencies", "Facts", "evaluate_module_path", "make_compute_metrics", "score", "tokenize"]

"""Caption scores equal to pycocoevalcap's, from raw text, with neither Java nor torch."""

from caption_metrics.document_frequencies import DocumentFrequencies
from caption_metrics.scoring import score
from caption_metrics.tokenizers import tokenize

__all__ = ["DocumentFrequencies", "score", "tokenize"]

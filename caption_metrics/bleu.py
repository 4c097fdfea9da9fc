"""BLEU-1 to BLEU-4 (Papineni et al., ACL 2002)."""

import numpy as np

from caption_metrics.arrays import is_first
from caption_metrics.ngrams import ORDERS
from caption_metrics.references import Batch

# pycocoevalcap's only smoothing. It shows in the scores of single captions.
_ADDED_ABOVE, _ADDED_BELOW = 1e-15, 1e-9


def statistics(batch: Batch) -> np.ndarray:
    """(captions, 9): matched n-grams by order, all n-grams by order, and the closest reference's length."""
    overlap, size = batch.overlap, len(batch.items)
    starts = is_first(overlap.matched_entries).nonzero()[0]
    entries = overlap.matched_entries[starts]
    clipped = np.minimum(overlap.counts[entries], np.maximum.reduceat(overlap.matched_counts, starts))
    matched = np.bincount(overlap.captions[entries] * ORDERS + overlap.orders[entries], clipped, size * ORDERS)
    written = np.maximum(overlap.lengths[:, None] - np.arange(ORDERS), 0)

    captions, references, first_pairs = batch.pairs
    excess = batch.references.ngrams.lengths[references] - overlap.lengths[captions]
    # Twice the distance, plus 1 for a longer reference, so that a tie goes to the shorter.
    distance, longer = np.divmod(np.minimum.reduceat(2 * np.abs(excess) + (excess > 0), first_pairs), 2)
    closest = overlap.lengths + np.where(longer, distance, -distance)
    return np.column_stack([matched.reshape(size, ORDERS), written, closest]).astype(np.float64)


def aggregate(totals: np.ndarray) -> dict[str, np.ndarray]:
    matched, written, closest = totals[..., :ORDERS], totals[..., ORDERS:-1], totals[..., -1:]
    precisions = (matched + _ADDED_ABOVE) / (written + _ADDED_BELOW)
    length = written[..., :1]
    brevity = np.exp(np.minimum(0, 1 - (closest + _ADDED_BELOW) / (length + _ADDED_ABOVE)))
    scores = precisions.cumprod(-1) ** (1 / np.arange(1, ORDERS + 1)) * brevity
    return {f"bleu_{order + 1}": scores[..., order] for order in range(ORDERS)}

"""CIDEr-D (Vedantam, Zitnick and Parikh, CVPR 2015), which pycocoevalcap reports as "CIDEr"."""

import numpy as np

from caption_metrics.ngrams import ORDERS
from caption_metrics.references import Batch

_SIGMA = 6.0


def statistics(batch: Batch) -> np.ndarray:
    """(captions, 2): the caption's score, and 1."""
    overlap, index, size = batch.overlap, batch.references.ngrams, len(batch.items)
    cells = overlap.captions * ORDERS + overlap.orders
    norms = np.sqrt(np.bincount(cells, (overlap.counts * overlap.weights) ** 2, size * ORDERS))

    entries, references = overlap.matched_entries, overlap.matched_references
    captions = overlap.captions[entries]
    products = np.minimum(overlap.counts[entries], overlap.matched_counts) * overlap.matched_counts
    products = products * overlap.weights[entries] ** 2
    scales = norms[cells[entries]] * index.norms.take(references * ORDERS + overlap.orders[entries])
    # A norm of 0 means that every weight is 0, and so is the product.
    scales[scales == 0] = 1
    penalties = np.exp((overlap.lengths[captions] - index.lengths[references]) ** 2 / (-2 * _SIGMA**2))

    result = np.ones((size, 2))
    result[:, 0] = np.bincount(captions, products / scales * penalties, size)
    result[:, 0] *= 10 / ORDERS / index.per_item[batch.items]
    return result


def aggregate(totals: np.ndarray) -> dict[str, np.ndarray]:
    return {"cider_d": totals[..., 0] / totals[..., 1]}

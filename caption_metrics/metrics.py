"""The metrics by name, and those that need no Java."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from caption_metrics.meteor import Meteor
from caption_metrics.ngrams import ORDERS, is_first, owners_of, ranges, sorted_with_order, starts_of
from caption_metrics.references import Batch

# pycocoevalcap's only smoothing of BLEU. It shows in the scores of single captions.
_ADDED_ABOVE, _ADDED_BELOW = 1e-15, 1e-9
_CIDER_SIGMA = 6.0
_ROUGE_BETA = 1.2
_MACHINE_BITS = 64


class Aggregating(Protocol):
    def aggregate(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        """Unscaled scores from (..., k) sums of statistics: of one caption, of a corpus or of each resample of it."""


class Metric(Aggregating, Protocol):
    def statistics(self, batch: Batch) -> np.ndarray:
        """(captions, k): numbers that add up over a corpus."""


class Mean:
    """A score that is the mean over items. An item's statistics are its own score and a 1."""

    def __init__(self, name: str) -> None:
        self.name = name

    def aggregate(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        return {self.name: totals[..., 0] / totals[..., 1]}


class Bleu:
    """BLEU-1 to BLEU-4 (Papineni et al., ACL 2002)."""

    def statistics(self, batch: Batch) -> np.ndarray:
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

    def aggregate(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        matched, written, closest = totals[..., :ORDERS], totals[..., ORDERS:-1], totals[..., -1:]
        precisions = (matched + _ADDED_ABOVE) / (written + _ADDED_BELOW)
        length = written[..., :1]
        brevity = np.exp(np.minimum(0, 1 - (closest + _ADDED_BELOW) / (length + _ADDED_ABOVE)))
        scores = precisions.cumprod(-1) ** (1 / np.arange(1, ORDERS + 1)) * brevity
        return {f"bleu_{order + 1}": scores[..., order] for order in range(ORDERS)}


class CiderD(Mean):
    """CIDEr-D (Vedantam, Zitnick and Parikh, CVPR 2015), which pycocoevalcap reports as "CIDEr"."""

    def statistics(self, batch: Batch) -> np.ndarray:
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
        penalties = np.exp((overlap.lengths[captions] - index.lengths[references]) ** 2 / (-2 * _CIDER_SIGMA**2))

        result = np.ones((size, 2))
        result[:, 0] = np.bincount(captions, products / scales * penalties, size)
        result[:, 0] *= 10 / ORDERS / index.per_item[batch.items]
        return result


class RougeL(Mean):
    """ROUGE-L (Lin, 2004), with the best precision and the best recall taken separately over the references."""

    def statistics(self, batch: Batch) -> np.ndarray:
        captions, references, first_pairs = batch.pairs
        lengths = batch.tokens.lengths[captions]
        common = np.zeros(len(captions))
        # Python's unbounded integers take over, in the same code, for a caption that outgrows a machine word.
        is_long = lengths > _MACHINE_BITS
        for chosen, dtype in [((lengths > 0) & ~is_long, np.uint64), (is_long, object)]:
            if chosen.any():
                common[chosen] = _common_lengths(batch, captions[chosen], references[chosen], dtype)
        precision = np.maximum.reduceat(common / np.maximum(lengths, 1), first_pairs)
        recall = np.maximum.reduceat(common / np.maximum(batch.references.tokens.lengths[references], 1), first_pairs)

        result = np.ones((len(batch.items), 2))
        weight = _ROUGE_BETA**2
        result[:, 0] = (1 + weight) * precision * recall / np.where(recall > 0, recall + weight * precision, 1)
        return result


def _common_lengths(batch: Batch, captions: np.ndarray, references: np.ndarray, dtype: type) -> np.ndarray:
    """Longest common subsequences, by the bit-parallel recurrence (Crochemore et al., 2001), all pairs in step.

    A pair's state has a bit for each token of the caption; its zeros count the subsequence so far.
    """
    masks, sizes = _match_masks(batch, captions, references, dtype)
    longest_first = np.argsort(-sizes, kind="stable")
    starts = starts_of(sizes)[longest_first]
    running = len(sizes) - np.bincount(sizes).cumsum()
    states: np.ndarray = ~np.zeros(len(sizes), dtype)
    for step, count in enumerate(running[:-1].tolist()):
        state = states[:count]
        matched = state & masks[starts[:count] + step]
        states[:count] = (state + matched) | (state - matched)
    common = np.empty(len(sizes))
    common[longest_first] = np.bitwise_count(~states)
    return common


def _match_masks(
    batch: Batch, captions: np.ndarray, references: np.ndarray, dtype: type
) -> tuple[np.ndarray, np.ndarray]:
    """For each token of each pair's reference, a bit wherever the caption has that word. Also their lengths."""
    corpus, tokens = batch.references, batch.tokens
    width = len(corpus.vocabulary) + len(tokens.words)
    caption_at = owners_of(tokens.lengths)
    keys, ascending = sorted_with_order(caption_at * width + tokens.renumbered(corpus.vocabulary))
    positions = ascending - starts_of(tokens.lengths)[caption_at]
    starts = is_first(keys).nonzero()[0]
    keys, masks = keys[starts], np.bitwise_or.reduceat(np.ones(1, dtype) << positions.astype(dtype), starts)

    sizes = corpus.tokens.lengths[references]
    wanted = (captions * width).repeat(sizes) + corpus.tokens.ids[ranges(corpus.token_starts[references], sizes)]
    places = np.minimum(keys.searchsorted(wanted), len(keys) - 1)
    return np.where(keys[places] == wanted, masks[places], 0), sizes


METRICS: dict[str, Metric] = {
    "bleu": Bleu(),
    "rouge_l": RougeL("rouge_l"),
    "cider_d": CiderD("cider_d"),
    "meteor": Meteor(),
}
WITHOUT_JAVA = ("bleu", "rouge_l", "cider_d")


def split_names(names: str | Iterable[str]) -> list[str]:
    listed = ",".join([names] if isinstance(names, str) else map(str, names))
    return listed.lower().replace("-", "_").replace(",", " ").split()


def parse_metrics(names: str | Iterable[str]) -> list[str]:
    """Known names in the order of reports. Each may also be a list with commas."""
    asked = split_names(names)
    if "image_match" in asked:
        raise ValueError("image_match needs the pictures: call captioner.image_match, or the command `captioner score`")
    unknown = [name for name in asked if name not in METRICS]
    if unknown or not asked:
        problem = f"unknown metric {unknown[0]!r}" if unknown else "no metric is named"
        raise ValueError(f"{problem}: choose from {', '.join(METRICS)} (bleu gives BLEU-1 to BLEU-4)")
    return [name for name in METRICS if name in asked]

"""ROUGE-L (Lin, 2004), with the best precision and the best recall taken separately over the references."""

import numpy as np

from caption_metrics.arrays import is_first, owners_of, ranges, sorted_with_order, starts_of
from caption_metrics.references import Batch

_BETA = 1.2
_MACHINE_BITS = 64


def statistics(batch: Batch) -> np.ndarray:
    """(captions, 2): the caption's score, and 1."""
    captions, references, first_pairs = batch.pairs
    lengths = batch.tokens.lengths[captions]
    common = np.zeros(len(captions))
    # Python's unbounded integers take over, in the same code, for the rare caption that outgrows a machine word.
    for chosen, dtype in ((lengths > 0) & (lengths <= _MACHINE_BITS), np.uint64), (lengths > _MACHINE_BITS, object):
        if chosen.any():
            common[chosen] = _common_lengths(batch, captions[chosen], references[chosen], dtype)
    precision = np.maximum.reduceat(common / np.maximum(lengths, 1), first_pairs)
    recall = np.maximum.reduceat(common / np.maximum(batch.references.tokens.lengths[references], 1), first_pairs)

    result = np.ones((len(batch.items), 2))
    result[:, 0] = (1 + _BETA**2) * precision * recall / np.where(recall > 0, recall + _BETA**2 * precision, 1)
    return result


def aggregate(totals: np.ndarray) -> dict[str, np.ndarray]:
    return {"rouge_l": totals[..., 0] / totals[..., 1]}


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

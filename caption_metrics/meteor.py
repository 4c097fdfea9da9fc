"""METEOR 1.5 (Denkowski and Lavie, 2014). The official jar aligns the words; the score follows from its counts."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from caption_metrics.arrays import starts_of
from caption_metrics.meteor_process import COUNTS, alignment_counts
from caption_metrics.references import Batch
from caption_metrics.tokens import Tokens

# The published parameters for English. The stages match exactly, by stem, by synonym and by paraphrase.
_ALPHA, _BETA, _GAMMA, _DELTA = 0.85, 0.2, 0.6, 0.75
_STAGE_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])
# The jar's counts, each for the caption and then the reference: words, function words, for each stage the content
# words and the function words matched, then the chunks (one number), and all words matched.
_WORDS, _FUNCTION_WORDS, _STAGES, _CHUNKS, _MATCHED = slice(0, 2), slice(2, 4), slice(4, 20), 20, slice(21, 23)


def statistics(batch: Batch) -> np.ndarray:
    """(captions, 23): the jar's counts against each caption's best reference."""
    references, firsts = _joined(batch.references.tokens), batch.references.firsts
    groups = [references[firsts[item] : firsts[item + 1]] for item in batch.items]
    counts = np.array(alignment_counts(_joined(batch.tokens), groups)).reshape(-1, COUNTS)
    # A caption matched whole, in one chunk, is not fragmented, and adds no chunk to a corpus.
    whole = (counts[:, _MATCHED] == counts[:, _WORDS]).all(-1) & (counts[:, _CHUNKS] == 1)
    counts[whole, _CHUNKS] = 0
    return counts


def aggregate(totals: np.ndarray) -> dict[str, np.ndarray]:
    stages = totals[..., _STAGES].reshape(*totals.shape[:-1], len(_STAGE_WEIGHTS), 2, 2)
    matched = np.einsum("...skc,s,k->...c", stages, _STAGE_WEIGHTS, [_DELTA, 1 - _DELTA])
    function_words = totals[..., _FUNCTION_WORDS]
    lengths = _DELTA * (totals[..., _WORDS] - function_words) + (1 - _DELTA) * function_words
    precision, recall = np.moveaxis(_ratio(matched, lengths), -1, 0)
    mean = _ratio(precision * recall, _ALPHA * precision + (1 - _ALPHA) * recall)
    fragmentation = _ratio(totals[..., _CHUNKS], totals[..., _MATCHED].mean(-1))
    return {"meteor": mean * (1 - _GAMMA * fragmentation**_BETA)}


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return above / np.where(below == 0, 1, below)


def _joined(tokens: Tokens) -> Sequence[str]:
    words = [tokens.words[number] for number in tokens.ids.tolist()]
    starts = starts_of(tokens.lengths).tolist()
    return [" ".join(words[start:end]) for start, end in pairwise(starts)]

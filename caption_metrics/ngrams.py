"""Gives every n-gram of a corpus an integer, so that no two can collide."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from caption_metrics.arrays import KeyFinder, is_first, sorted_with_order
from caption_metrics.tokens import Tokens

ORDERS = 4
NO_NGRAM = -1
WORD_BITS = 32


class NgramTable:
    """Words are numbered first, then bigrams and so on.

    `keys[n - 2]` holds the n-grams in ascending order, each as the number of its first n - 1 words in the high bits
    and of its last word in the low ones.
    """

    def __init__(self, words: Sequence[str], keys: Sequence[np.ndarray]) -> None:
        self.vocabulary = {word: number for number, word in enumerate(words)}
        self.keys = list(keys)
        self.size = len(words) + sum(map(len, keys))

    @cached_property
    def _finders(self) -> list[KeyFinder]:
        return [KeyFinder(keys) for keys in self.keys]

    def numbers(self, tokens: Tokens) -> np.ndarray:
        """(ORDERS, tokens): the n-gram that starts at each token, or NO_NGRAM where the caption ends too soon.

        N-grams outside the table get numbers from `size` up, equal if and only if the n-grams are.
        """
        numbers = np.full((ORDERS, len(tokens.ids)), NO_NGRAM, np.int64)
        words = tokens.renumbered(self.vocabulary)
        offset = len(self.vocabulary)
        numbers[0] = np.where(words < offset, words, words + (self.size - offset))
        unused = self.size + len(tokens.words)
        room = _room(tokens)
        for order, finder in enumerate(self._finders, 1):
            starts = (room > order).nonzero()[0]
            keys = numbers[order - 1][starts] << WORD_BITS | words[order:][starts]
            ascending = keys.argsort()
            keys = keys[ascending]
            places, known = finder.find(keys)
            fresh = is_first(keys).cumsum() + (unused - 1)
            numbers[order][starts[ascending]] = np.where(known, places + offset, fresh)
            offset += len(self.keys[order - 1])
            unused += len(keys)
        return numbers


def index_ngrams(tokens: Tokens, documents: np.ndarray) -> tuple[NgramTable, np.ndarray, np.ndarray]:
    """A corpus's table, its `numbers`, and how many documents hold each n-gram. Captions' `documents` ascend."""
    numbers = np.full((ORDERS, len(tokens.ids)), NO_NGRAM, np.int32)
    document_at = documents.astype(np.int32).repeat(tokens.lengths)
    room = _room(tokens)
    width = max(1, len(tokens.words))
    tables, frequencies, size = [], [], 0
    for order in range(ORDERS):
        starts = (room > order).nonzero()[0]
        keys = tokens.ids[order:][starts].astype(np.int64)
        if order:
            keys += numbers[order - 1][starts] * np.int64(width)
        keys, ascending = sorted_with_order(keys)
        starts = starts[ascending]
        first = is_first(keys)
        ranks = first.cumsum(dtype=np.int32) - 1
        numbers[order][starts] = ranks + size
        frequencies.append(np.bincount(ranks[first | is_first(document_at[starts])]).astype(np.int32))
        prefixes, last_words = np.divmod(keys[first], width)
        tables.append(prefixes << WORD_BITS | last_words)
        size += len(prefixes)
    return NgramTable(tokens.words, tables[1:]), numbers, np.concatenate(frequencies)


def _room(tokens: Tokens) -> np.ndarray:
    """How many tokens are left in the caption at each token, itself included."""
    ends = tokens.lengths.cumsum(dtype=np.int32)
    return ends.repeat(tokens.lengths) - np.arange(len(tokens.ids), dtype=np.int32)

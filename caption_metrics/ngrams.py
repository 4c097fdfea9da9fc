"""Captions as flat NumPy arrays, in which each word and n-gram is an integer that no other shares."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np

ORDERS = 4
NO_NGRAM = -1
WORD_BITS = 32
# No tokenizer gives an empty token, so no caption can forge this one.
END_TOKEN = ""
_SHARED_SLOT = -1
# Fibonacci hashing: 2**64 over the golden ratio.
_SCATTER = np.uint64(0x9E3779B97F4A7C15)


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Where each segment starts, and last where they all end: [2, 3] gives [0, 2, 5]."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=starts[1:])
    return starts


def owners_of(lengths: np.ndarray) -> np.ndarray:
    """The segment of each element: [2, 3] gives [0, 0, 1, 1, 1]."""
    return np.arange(len(lengths)).repeat(lengths)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Ranges end to end: starts [7, 0] with lengths [2, 3] give [7, 8, 0, 1, 2]."""
    offsets = starts_of(lengths)
    return (starts - offsets[:-1]).repeat(lengths) + np.arange(offsets[-1])


def is_first(values: np.ndarray) -> np.ndarray:
    """True where a run of equal values starts."""
    first = np.empty(len(values), bool)
    first[:1] = True
    np.not_equal(values[1:], values[:-1], out=first[1:])
    return first


def runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The start and length of each run of equal values."""
    starts = is_first(values).nonzero()[0]
    return starts, np.concatenate([starts[1:], [len(values)]]) - starts


def sorted_with_order(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A stable sort of non-negative int64 keys, and the position that each came from."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        order = keys.argsort(kind="stable")
        return keys[order], order
    # NumPy sorts values several times faster than it sorts indices, so the position rides in the low bits.
    packed = keys << bits
    packed |= np.arange(len(keys))
    packed.sort()
    return packed >> bits, packed & ((1 << bits) - 1)


class KeyFinder:
    """Finds int64 keys in an ascending array. A binary search waits on memory at each step; most keys skip it here."""

    def __init__(self, keys: np.ndarray) -> None:
        # `find` needs some key to compare with, and none that it is asked for is negative.
        self._keys = keys if len(keys) else np.array([-1])
        bits = (3 * len(self._keys)).bit_length()
        self._shift = np.uint64(64 - bits)
        self._places = np.zeros(1 << bits, np.int32)
        slots, places = self._slots(keys), np.arange(len(keys), dtype=np.int32)
        self._places[slots] = places
        self._places[slots[self._places[slots] != places]] = _SHARED_SLOT

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each key's place, and whether it is there."""
        places = self._places[self._slots(keys)]
        shared = (places == _SHARED_SLOT).nonzero()[0]
        places[shared] = self._keys.searchsorted(keys[shared])
        return places, self._keys.take(places, mode="clip") == keys

    def _slots(self, keys: np.ndarray) -> np.ndarray:
        return (keys.view(np.uint64) * _SCATTER >> self._shift).view(np.int64)


@dataclass(frozen=True)
class Tokens:
    words: list[str]
    ids: np.ndarray  # (tokens,) positions in `words`, caption after caption
    lengths: np.ndarray  # (captions,)

    @classmethod
    def of(cls, captions: Iterable[list[str]], ended: Iterable[bool] | None = None) -> "Tokens":
        """Numbers the words. A caption that has `ended` gets the end token, unless it is empty: that must score 0."""
        if ended is not None:
            captions = (
                [*tokens, END_TOKEN] if end and tokens else tokens for tokens, end in zip(captions, ended, strict=False)
            )
        numbers: dict[str, int] = defaultdict(count().__next__)
        number_of = numbers.__getitem__
        ids: list[int] = []
        lengths = []
        for tokens in captions:
            ids += map(number_of, tokens)
            lengths.append(len(tokens))
        return cls(list(numbers), np.array(ids, np.int32), np.array(lengths, np.int64))

    def renumbered(self, vocabulary: Mapping[str, int]) -> np.ndarray:
        """`ids` in another vocabulary. Words that it lacks get distinct numbers past its end."""
        numbers = map(vocabulary.get, self.words, count(len(vocabulary)))
        return np.fromiter(numbers, np.int64, len(self.words))[self.ids]

    def split_at_inner_spaces(self) -> "Tokens":
        """The reference joins "1 1/2" with a no-break space: one token for its ROUGE-L, two for BLEU and CIDEr-D."""
        if "".join(self.words).isprintable():
            return self
        parts = Tokens.of(word.split() or [word] for word in self.words)
        sizes = parts.lengths[self.ids]
        ids = parts.ids[ranges(starts_of(parts.lengths)[self.ids], sizes)]
        return Tokens(parts.words, ids, np.diff(starts_of(sizes)[starts_of(self.lengths)]))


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

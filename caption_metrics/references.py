"""References prepared once, with their document frequencies, and a batch of captions set against them."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from caption_metrics.ngrams import (
    NO_NGRAM,
    ORDERS,
    NgramTable,
    Tokens,
    index_ngrams,
    owners_of,
    ranges,
    runs,
    sorted_with_order,
    starts_of,
)
from caption_metrics.tokenizers import check_tokenizer, flatten_references, resolve_tokenizer, split_captions

_FORMAT = "caption-document-frequencies"
_VERSION = "1"
# Indexing this many items at a time bounds memory, and keeps each sort within the processor's cache.
_BLOCK_ITEMS = 1024


class DocumentFrequencies:
    """A table to pass to `score`, so that CIDEr-D does not depend on which items are scored together.

    Example:
        >>> DocumentFrequencies.from_references(training_references).save("train.df")
        >>> score(predictions, references, "cider_d", document_frequencies="train.df")
    """

    def __init__(self, table: NgramTable, counts: np.ndarray, documents: int, tokenizer: str) -> None:
        self.table = table
        self.counts = counts
        self.documents = documents
        self.tokenizer = tokenizer

    @classmethod
    def from_references(cls, references: Sequence[Sequence[str]], tokenizer: str = "auto") -> "DocumentFrequencies":
        """Counts raw captions; each item's references together are one document."""
        captions, per_item = flatten_references(references)
        tokenizer = resolve_tokenizer(tokenizer, captions)
        tokens = Tokens.of(split_captions(captions, tokenizer)).split_at_inner_spaces()
        table, _, counts = index_ngrams(tokens, owners_of(per_item))
        return cls(table, counts, len(per_item), tokenizer)

    def weights(self, numbers: np.ndarray) -> np.ndarray:
        """The inverse document frequency of n-grams of `table`. An unseen one counts as seen once."""
        return self._weights.take(numbers, mode="clip")

    @cached_property
    def _weights(self) -> np.ndarray:
        return np.log(self.documents / np.append(self.counts, 1))

    @cached_property
    def fingerprint(self) -> str:
        """Names the table in a signature."""
        digest = hashlib.sha256(f"{self.documents} {self.tokenizer}".encode())
        for array in self._arrays().values():
            digest.update(array.tobytes())
        return digest.hexdigest()[:8]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file."""
        facts = {"format": _FORMAT, "version": _VERSION, "documents": str(self.documents), "tokenizer": self.tokenizer}
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(safetensors.numpy.save(self._arrays(), facts))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "DocumentFrequencies":
        if not Path(path).is_file():
            raise FileNotFoundError(f"{path}: no such file of document frequencies; check the path")
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                facts = file.metadata() or {}
                if facts.get("format") != _FORMAT:
                    raise ValueError("it holds something else")
                if facts["version"] != _VERSION:
                    raise ValueError(f"it has format version {facts['version']}, and this release reads {_VERSION}")
                words = json.loads(file.get_tensor("words").tobytes())
                keys = [file.get_tensor(f"{order}-grams") for order in range(2, ORDERS + 1)]
                counts = file.get_tensor("counts")
            loaded = cls(NgramTable(words, keys), counts, int(facts["documents"]), facts["tokenizer"])
            loaded._check()
        except (safetensors.SafetensorError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is not a usable table of document frequencies ({error}): write one with "
                "`captioner score --save-document-frequencies` or DocumentFrequencies.save"
            ) from error
        return loaded

    def _arrays(self) -> dict[str, np.ndarray]:
        words = np.frombuffer(json.dumps(list(self.table.vocabulary)).encode("ascii"), np.uint8)
        ngrams = {f"{order}-grams": keys for order, keys in enumerate(self.table.keys, 2)}
        return {"words": words, **ngrams, "counts": self.counts}

    def _check(self) -> None:
        check_tokenizer(self.tokenizer)
        in_order = all(
            keys.ndim == 1 and keys.dtype == np.int64 and (keys[1:] > keys[:-1]).all() for keys in self.table.keys
        )
        in_range = self.documents >= 1 and ((self.counts >= 1) & (self.counts <= self.documents)).all()
        if not (in_order and in_range and self.counts.shape == (self.table.size,)):
            raise ValueError("it is damaged")


class References:
    def __init__(
        self, tokens: Tokens, per_item: np.ndarray, tokenizer: str, frequencies: DocumentFrequencies | None = None
    ) -> None:
        self.tokens = tokens
        self.per_item = per_item  # (items,) how many references
        self.firsts = starts_of(per_item)  # (items + 1,) the item's first reference
        self.token_starts = starts_of(tokens.lengths)  # (references + 1,)
        self.vocabulary = {word: number for number, word in enumerate(tokens.words)}
        self.tokenizer = tokenizer
        self.stored_frequencies = frequencies

    @cached_property
    def ngrams(self) -> "NgramIndex":
        return NgramIndex(self)


class NgramIndex:
    """Every distinct (item, n-gram, reference), as one ascending integer, with the n-gram's count there.

    The integer is `first reference of the item * table size + n-gram * references of the item + which reference`.
    So an item's entries lie together in memory, and the references that hold one n-gram are one range.
    """

    def __init__(self, references: References) -> None:
        tokens = references.tokens.split_at_inner_spaces()
        self.per_item, self.firsts, self.lengths = references.per_item, references.firsts, tokens.lengths
        self.table, numbers, counts = index_ngrams(tokens, owners_of(self.per_item))
        own = DocumentFrequencies(self.table, counts, len(self.per_item), references.tokenizer)
        self.frequencies = references.stored_frequencies or own
        weights = self._weights_by_number(tokens, numbers)

        most = np.count_nonzero(numbers != NO_NGRAM)
        self.keys = np.empty(most, np.int64)
        self.counts = np.empty(most, np.min_scalar_type(self.lengths.max()))
        self.holders = np.empty(most, np.min_scalar_type(self.per_item.max()))  # how long the entry's range is
        self.norms = np.empty((len(self.lengths), ORDERS))  # of each reference's weighted n-gram vector
        token_starts, filled = starts_of(self.lengths), 0
        for start in range(0, len(self.per_item), _BLOCK_ITEMS):
            items = np.arange(start, min(start + _BLOCK_ITEMS, len(self.per_item)))
            block = slice(self.firsts[start], self.firsts[items[-1] + 1])
            block_numbers = numbers[:, token_starts[block.start] : token_starts[block.stop]]
            filled = self._add_block(items, block, block_numbers, weights, filled)
        self.keys, self.counts, self.holders = self.keys[:filled], self.counts[:filled], self.holders[:filled]

    def _weights_by_number(self, tokens: Tokens, numbers: np.ndarray) -> np.ndarray:
        if self.frequencies.table is self.table:
            return self.frequencies.weights(np.arange(self.table.size))
        weights, present = np.empty(self.table.size), numbers != NO_NGRAM
        weights[numbers[present]] = self.frequencies.weights(self.frequencies.table.numbers(tokens)[present])
        return weights

    def _add_block(self, items: np.ndarray, block: slice, numbers: np.ndarray, weights: np.ndarray, filled: int) -> int:
        """Writes the entries of some items, whose references are `block`, from `filled` on. Returns their end."""
        reference_at = owners_of(self.lengths[block])
        item_at = items.repeat(self.per_item[items])[reference_at]
        first_at = self.firsts[item_at] - block.start
        which_at = reference_at - first_at
        orders, positions = (numbers != NO_NGRAM).nonzero()
        keys = numbers * self.per_item[item_at] + (first_at * self.table.size + which_at)
        keys, ascending = sorted_with_order(keys[orders, positions])
        starts, counts = runs(keys)
        keys, orders, positions = keys[starts], orders[ascending[starts]], positions[ascending[starts]]

        entries = slice(filled, filled + len(keys))
        self.keys[entries] = keys + block.start * self.table.size
        self.counts[entries] = counts
        _, holders = runs(keys - which_at[positions])
        self.holders[entries] = holders.repeat(holders)
        squares = (counts * weights[numbers[orders, positions]]) ** 2
        sums = np.bincount(reference_at[positions] * ORDERS + orders, squares, self.norms[block].size)
        self.norms[block] = np.sqrt(sums).reshape(-1, ORDERS)
        return entries.stop


@dataclass(frozen=True)
class Overlap:
    """A batch's distinct (caption, n-gram) entries, and each match of one with a reference of the caption's item."""

    lengths: np.ndarray  # (captions,)
    captions: np.ndarray  # (entries,)
    orders: np.ndarray  # (entries,) 0 for unigrams
    counts: np.ndarray  # (entries,)
    weights: np.ndarray  # (entries,) inverse document frequency
    matched_entries: np.ndarray  # (matches,) ascending
    matched_references: np.ndarray  # (matches,)
    matched_counts: np.ndarray  # (matches,) in the reference


class Batch:
    """What metrics and rewards read: caption i is set against the references of `items[i]`."""

    def __init__(self, references: References, items: np.ndarray, tokens: Tokens) -> None:
        self.references = references
        self.items = items
        self.tokens = tokens

    @cached_property
    def pairs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The caption and the reference of every pair to compare, and each caption's first pair."""
        sizes = self.references.per_item[self.items]
        return owners_of(sizes), ranges(self.references.firsts[self.items], sizes), starts_of(sizes)[:-1]

    @cached_property
    def overlap(self) -> Overlap:
        index, tokens = self.references.ngrams, self.tokens.split_at_inner_spaces()
        numbers = index.table.numbers(tokens)
        caption_at = owners_of(tokens.lengths)
        places = (numbers.ravel() != NO_NGRAM).nonzero()[0]
        keys = numbers + caption_at * (int(numbers.max(initial=0)) + 1)
        keys, ascending = sorted_with_order(keys.take(places))
        starts, counts = runs(keys)
        places = places[ascending[starts]]
        orders, positions = np.divmod(places, max(1, len(caption_at)))
        captions, ngrams = caption_at[positions], numbers.take(places)
        stored = index.frequencies.table
        weights = index.frequencies.weights(ngrams if stored is index.table else stored.numbers(tokens).take(places))

        known = (ngrams < index.table.size).nonzero()[0]
        items = self.items[captions[known]]
        firsts, sizes = index.firsts[items], index.per_item[items]
        lowest = firsts * index.table.size + ngrams[known] * sizes
        begins = index.keys.searchsorted(lowest)
        which = index.keys.take(begins, mode="clip") - lowest
        found = np.where((which >= 0) & (which < sizes), index.holders.take(begins, mode="clip"), 0).astype(np.int64)
        rows = ranges(begins, found)
        references = index.keys[rows] + (firsts - lowest).repeat(found)
        matches = known.repeat(found), references, index.counts[rows].astype(np.int64)
        return Overlap(tokens.lengths, captions, orders, counts, weights, *matches)

"""Metrics as rewards for reinforcement learning: references prepared once, a batch scored at a time."""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np

from caption_metrics.facts import Facts
from caption_metrics.metrics import METRICS
from caption_metrics.ngrams import Tokens
from caption_metrics.references import Batch, References
from caption_metrics.tokenizers import as_typed, check_tokenizer, flatten_references, resolve_tokenizer, split_captions


class _Reading(NamedTuple):
    """How a reward cuts captions and references into tokens."""

    is_typed: bool = False  # Then case and marks count.
    counts_end: bool = True

    def tokens(self, captions: Sequence[str], ended: Iterable[bool], tokenizer: str) -> Tokens:
        if self.is_typed:
            captions, tokenizer = as_typed(captions), "whitespace"
        return Tokens.of(split_captions(captions, tokenizer, independent=True), ended if self.counts_end else None)


class _Term(NamedTuple):
    metric: str
    score: str  # One of the metric's.
    reading: _Reading = _Reading()


_TERMS = {
    "cider_d": _Term("cider_d", "cider_d"),
    "rouge_l": _Term("rouge_l", "rouge_l"),
    **{f"bleu_{order}": _Term("bleu", f"bleu_{order}") for order in (1, 2, 3, 4)},
    "typed_rouge_l": _Term("rouge_l", "rouge_l", _Reading(is_typed=True)),
    # As many papers have it. It pays for captions that stop in mid-phrase.
    "cider_d_without_end": _Term("cider_d", "cider_d", _Reading(counts_end=False)),
}
FACTS = "facts"  # The share of a row's facts that the caption has right.
_NAMES = (*_TERMS, FACTS)
_WEIGHTED_NAME = re.compile(r"(?:(?P<weight>(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)\s*\*\s*)?(?P<name>\w+)")


def parse_reward(spec: str) -> dict[str, float]:
    """The weight of each score in a reward such as "cider_d+0.5*bleu_4"."""
    weights: dict[str, float] = {}
    for term in str(spec).lower().split("+"):
        match = _WEIGHTED_NAME.fullmatch(term.strip())
        weight = float(match["weight"] or 1) if match else math.nan
        if not match or match["name"] not in _NAMES or not math.isfinite(weight):
            raise ValueError(
                f"cannot read {term.strip()!r} in the reward {spec!r}: use one of {', '.join(_NAMES)}, "
                "or a weighted sum such as cider_d+0.5*bleu_4"
            )
        weights[match["name"]] = weights.get(match["name"], 0.0) + weight
    if not any(weights.values()):
        raise ValueError(f"the reward {spec!r} is always 0: give a score a weight above 0")
    return weights


def require_facts(spec: str, has_facts: bool) -> None:
    if FACTS in parse_reward(spec) and not has_facts:
        raise ValueError(
            f"the reward {FACTS!r} needs a table with a column whose values the captions usually name, such as a "
            "colour, and this data has none: leave it out"
        )


def prepare_reward(
    spec: str, references: Sequence[Sequence[str]], tokenizer: str = "auto", facts: Facts | None = None
) -> "Reward":
    """A reward against the raw training captions of each input, which also give the document frequencies.

    Example:
        >>> reward = prepare_reward("cider_d+0.5*bleu_4", references)
        >>> reward(items=[0, 0], captions=["a dog runs", "a dog with a"], ended=[True, False])
    """
    require_facts(spec, bool(facts))
    reward = Reward(parse_reward(spec), references, tokenizer, facts)
    # Builds the indexes that these scores need now, so that the first training step does not.
    reward([0], [""], [True])
    return reward


class Reward:
    def __init__(
        self, weights: dict[str, float], references: Sequence[Sequence[str]], tokenizer: str, facts: Facts | None
    ) -> None:
        captions, per_item = flatten_references(references)
        self._weights, self._facts, self._inputs = weights, facts, len(per_item)
        self._tokenizer = resolve_tokenizer(tokenizer, captions)
        check_tokenizer(self._tokenizer)
        self._terms = {name: _TERMS[name] for name in weights if name != FACTS}
        self._references = {
            reading: References(reading.tokens(captions, repeat(True), self._tokenizer), per_item, self._tokenizer)
            for reading in {term.reading for term in self._terms.values()}
        }

    def __call__(self, items: Sequence[int], captions: Sequence[str], ended: Sequence[bool]) -> np.ndarray:
        """The unscaled reward of each raw caption, against the references of the input `items[i]`.

        References end with an end token, and so does a caption that has `ended`. Without it, a model learns to
        stop in mid-phrase, on n-grams such as "with a" that often match.
        """
        scores = self.each(items, captions, ended)
        return sum((weight * scores[name] for name, weight in self._weights.items()), np.zeros(len(items)))

    def each(self, items: Sequence[int], captions: Sequence[str], ended: Sequence[bool]) -> dict[str, np.ndarray]:
        """The terms of that sum by name, without their weights."""
        if not len(items) == len(captions) == len(ended):
            raise ValueError(f"got {len(items)} items, {len(captions)} captions and {len(ended)} ends: give one each")
        if not len(items):
            return dict.fromkeys(self._weights, np.zeros(0))
        indices, inputs = np.asarray(items, np.int64), self._inputs
        if indices.min() < 0 or indices.max() >= inputs:
            raise ValueError(f"items must be from 0 to {inputs - 1}, but run from {indices.min()} to {indices.max()}")

        batches = {
            reading: Batch(references, indices, reading.tokens(captions, ended, self._tokenizer))
            for reading, references in self._references.items()
        }
        found = {
            (metric, reading): METRICS[metric].aggregate(METRICS[metric].statistics(batches[reading]))
            for metric, reading in {(term.metric, term.reading) for term in self._terms.values()}
        }
        scores = {name: found[term.metric, term.reading][term.score] for name, term in self._terms.items()}
        if self._facts and FACTS in self._weights:
            scores[FACTS] = self._facts.shares_right(captions, items)
        return {name: scores[name] for name in self._weights}

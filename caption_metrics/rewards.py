"""Metrics as rewards for reinforcement learning: references prepared once, a batch scored at a time."""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import repeat

import numpy as np

from caption_metrics.facts import Facts
from caption_metrics.inputs import flatten_references
from caption_metrics.metrics import METRICS
from caption_metrics.references import Batch, References
from caption_metrics.tokenizers import as_typed, resolve_tokenizer, split_captions
from caption_metrics.tokens import Tokens

_TYPED = "typed_rouge_l"  # ROUGE-L that counts case and marks.
_WITHOUT_END = "cider_d_without_end"  # As many papers have it. It pays for captions that stop in mid-phrase.
FACTS = "facts"  # The share of a row's facts that the caption has right.
_METRIC_OF = {"cider_d": "cider_d", "rouge_l": "rouge_l"}
_METRIC_OF |= {f"bleu_{order}": "bleu" for order in (1, 2, 3, 4)}
_NAMES = (*_METRIC_OF, _TYPED, _WITHOUT_END, FACTS)
_TERM = re.compile(r"(?:(?P<weight>[\d.]+(?:e-?\d+)?)\s*\*\s*)?(?P<name>\w+)")


def parse_reward(spec: str) -> dict[str, float]:
    """The weight of each score in a reward such as "cider_d+0.5*bleu_4"."""
    weights: dict[str, float] = {}
    for term in str(spec).lower().split("+"):
        match = _TERM.fullmatch(term.strip())
        try:
            weight = float(match["weight"] or 1) if match else math.nan
        except ValueError:
            weight = math.nan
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
    """A reward against the raw training captions of each input, which also give the document frequencies."""
    require_facts(spec, bool(facts))
    weights = parse_reward(spec)
    captions, per_item = flatten_references(references)

    def prepared(texts: list[str], tokenizer: str, with_end: bool = True) -> References:
        return References(
            Tokens.of(split_captions(texts, tokenizer, independent=True), repeat(with_end)), per_item, tokenizer
        )

    tokenizer, others = resolve_tokenizer(tokenizer, captions), {}
    if _TYPED in weights:
        others[_TYPED] = prepared(as_typed(captions), "whitespace")
    if _WITHOUT_END in weights:
        others[_WITHOUT_END] = prepared(captions, tokenizer, with_end=False)
    reward = Reward(weights, prepared(captions, tokenizer), others, facts)
    # Builds the indexes that these scores need now, so that the first training step does not.
    reward([0], [""], [True])
    return reward


class Reward:
    def __init__(
        self, weights: dict[str, float], references: References, others: dict[str, References], facts: Facts | None
    ) -> None:
        """`others` has the references of each score that reads them in a way of its own."""
        self._weights = weights
        self._metrics = list(dict.fromkeys(_METRIC_OF[name] for name in weights if name in _METRIC_OF))
        self._references, self._others, self._facts = references, others, facts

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
        indices, inputs = np.asarray(items, np.int64), len(self._references.per_item)
        if indices.min() < 0 or indices.max() >= inputs:
            raise ValueError(f"items must be from 0 to {inputs - 1}, but run from {indices.min()} to {indices.max()}")

        def scores_of(
            metrics: list[str], references: References, texts: Sequence[str], ends: Iterable[bool] = ended
        ) -> dict[str, np.ndarray]:
            tokens = Tokens.of(split_captions(texts, references.tokenizer, independent=True), ends)
            batch = Batch(references, indices, tokens)
            found = (METRICS[name].aggregate(METRICS[name].statistics(batch)) for name in metrics)
            return {name: values for scores in found for name, values in scores.items()}

        scores = scores_of(self._metrics, self._references, captions)
        if _TYPED in self._others:
            scores[_TYPED] = scores_of(["rouge_l"], self._others[_TYPED], as_typed(captions))["rouge_l"]
        if _WITHOUT_END in self._others:
            scores[_WITHOUT_END] = scores_of(["cider_d"], self._others[_WITHOUT_END], captions, repeat(False))[
                "cider_d"
            ]
        if self._facts and FACTS in self._weights:
            scores[FACTS] = self._facts.shares_right(captions, items)
        return {name: scores[name] for name in self._weights}

"""What the folds of a stage have written, and what follows from that: how long to train, and how sure to be.

With no validation split and at most 500 inputs, a run has four folds. From 100 inputs on, a language model trains only
two of them, unless you give `--folds 4`. Steps are compared by CIDEr-D, plus a ROUGE-L that counts case and
punctuation, plus the percentage of facts that are right. The starting weights stay unless training beats them by a
standard error. The vocabulary and the n-gram table come from all inputs.

There is one fold, a hold-out of a tenth, for RL alone, with flags that change validation, with `--train-backbone`, and
if checkpoints go to the Hub. With folds, RL is dropped if it gains nothing, spoils a form, or makes captions more
alike.
"""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any, cast

import numpy as np
from datasets import Dataset

from caption_metrics import Facts
from caption_metrics.scoring import choose_tokenizer
from captioner.runs.plan import Plan
from captioner.runs.traits import follows_form, overlap_as_typed
from dataset_scripts.schema import facts_of
from trainers.validation import Validation

_FEWEST_TO_STOP = 25  # inputs


class FoldResults:
    """Each input's caption at each step, from the model of the fold that had not learnt from it.

    Attributes:
        last: The latest step that is still worth training a fold to.
        step: The one that `choose` has picked. At 0, the stage is dropped.
        discarded_for: What a higher score would have cost, if that is why RL is dropped.
    """

    def __init__(self, plan: Plan, steps: int, scoring_tokenizer: str) -> None:
        self.plan, self.scored, self.last, self.step = plan, cast(Dataset, plan.validation), steps, 0
        self.references = self.scored["captions"][:]
        self.facts = facts_of(self.scored, plan.data["train"])
        self.tokenizer = choose_tokenizer(scoring_tokenizer, list(chain(*self.references)))
        self.found: dict[int, Validation] = {}
        self.discarded_for = ""
        self._by_fold: list[dict[int, list[str]]] = []
        self._decoded: dict[int, Validation] = {}

    def add(self, captions: dict[Any, list[str]]) -> None:
        """Takes the next fold's, by step."""
        self._by_fold.append({int(step): texts for step, texts in captions.items()})

    def _merits(self) -> dict[int, np.ndarray]:
        """At each step up to the last, the merit of each input of the folds so far."""
        rows = sorted(chain(*self.plan.fold_rows[: len(self._by_fold)]))
        scored, merits = self.scored.select(rows), {}
        facts = facts_of(scored, self.plan.data["train"])
        self.found = {}
        for step in (step for step in self._by_fold[0] if step <= self.last):
            self.found[step] = Validation(self.in_order([fold[step] for fold in self._by_fold]))
            merits[step] = merits_of(self.found[step], scored["captions"][:], facts, self.tokenizer)
        return merits

    def drop_late_steps(self) -> None:
        """A pretrained model is slow to train, so its next folds leave out late steps that have clearly lost."""
        if sum(len(fold[0]) for fold in self._by_fold) >= _FEWEST_TO_STOP:
            merits = {step: own for step, own in self._merits().items() if step}
            best = max(merits.values(), key=np.mean)
            self.last = max(
                step for step, own in merits.items() if (best - own).mean() <= 2 * standard_error(best - own)
            )

    def drop_rl_if_it_loses(self) -> None:
        """After half of the folds, and by a standard error. A mere lack of gain is not enough: few inputs hide one."""
        if 2 * len(self._by_fold) >= len(self.plan.fold_rows):
            merits = self._merits()
            gains = merits[self.last] - merits[0]
            if gains.mean() + standard_error(gains) <= 0:
                self.last = 0

    def choose(self, is_first: bool, is_rl: bool) -> None:
        """A later stage goes on from weights that have already proved themselves, and risks little."""
        merits = self._merits()
        if is_rl and (merits[self.last] - merits[0]).mean() <= 0:
            return
        self.step = best_step(merits, standard_errors=1 if is_first else 0)
        if is_rl:
            self.discarded_for = harm_done(self.found[0].captions, self.found[self.step].captions, self.references)
            self.step = 0 if self.discarded_for else self.step

    def add_decoded(self, step: int, by_fold: list[list[str]]) -> None:
        """Steps are compared by greedy captions where those are far quicker. These are as the saved model decodes."""
        self._decoded[step] = self.scored_captions(self.in_order(by_fold))

    def at(self, step: int) -> Validation:
        return self._decoded.get(step) or self.found[step]

    def scored_captions(self, captions: list[str]) -> Validation:
        found = Validation(captions)
        found.score_captions(self.references, self.facts, self.tokenizer, None)
        return found

    def in_order(self, by_fold: list[list[Any]]) -> list[Any]:
        pairs = zip(chain(*self.plan.fold_rows[: len(by_fold)]), chain(*by_fold), strict=True)
        return [value for _, value in sorted(pairs)]


def merits_of(found: Validation, references: list[list[str]], facts: Facts, tokenizer: str) -> np.ndarray:
    """Also scores `found`. CIDEr-D gives no weight to what all captions say, which is their style. ROUGE-L does."""
    found.score_captions(references, facts, tokenizer, None)
    overlap = np.add(found.item_scores, overlap_as_typed(found.captions, references))
    return overlap + 100 * facts.shares_right(found.captions)


def standard_error(values: np.ndarray) -> float:
    return values.std(ddof=1) / math.sqrt(len(values))


def best_step(scores: dict[int, np.ndarray], standard_errors: int = 1) -> int:
    """The start stays unless training beats it by a standard error: the best of several noisy scores is lucky."""
    if not any(values.any() for values in scores.values()):
        return max(scores)  # No word was ever matched, so only the start is known to be of no use.
    best = max(scores, key=lambda step: (scores[step].mean(), -step))
    gains = scores[best] - scores[0]
    return best if gains.mean() > standard_errors * standard_error(gains) else 0


def harm_done(before: Sequence[str], after: Sequence[str], references: Sequence[Sequence[str]]) -> str:
    """What a higher score has cost, if anything."""

    def exact(captions: Sequence[str]) -> int:
        return sum(caption in own for caption, own in zip(captions, references, strict=True))

    if follows_form([own[0] for own in references]) and exact(after) < exact(before):
        return "fewer captions were exactly right"
    # Each input's part in the number of distinct captions, so that the fall has a standard error.
    counts = Counter(before), Counter(after)
    falls = np.array([1 / counts[0][old] - 1 / counts[1][new] for old, new in zip(before, after, strict=True)])
    # One standard error is enough: each fold's model has its own safe captions, so together they hide part of a fall.
    is_beyond_chance = falls.mean() > standard_error(falls) and len(counts[0]) - len(counts[1]) > 2
    return "more inputs got the same caption" if is_beyond_chance else ""

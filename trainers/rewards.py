"""Scores a step's captions, with metrics, with a user's functions, or with a weighted sum of both."""

import math
import pkgutil
import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset

from caption_metrics.rewards import FACTS, parse_reward, prepare_reward
from dataset_scripts.attributes import facts_of
from trainers.baselines import Baseline, Rewards
from trainers.reward_functions import RewardFunction, name_of, scorer_for

# Row numbers in the training set, captions, and whether each caption reached its end token; all of one length.
Reward = Callable[[Sequence[int], Sequence[str], Sequence[bool]], np.ndarray]

# Rewards that are functions of this package, and their import paths.
_NAMED = {"image_match": "trainers.image_match:image_match"}
_IMPORTED = re.compile(rf"(?:(?P<weight>-?\d*\.?\d+(?:e-?\d+)?)\s*\*\s*)?(?P<path>[\w.]+:[\w.]+|{'|'.join(_NAMED)})")


class RewardTerms(NamedTuple):
    metrics: str  # Such as "cider_d+0.5*bleu_4", or empty.
    functions: list[tuple[float, RewardFunction]]  # Each with its weight.


def split_reward(spec: str) -> RewardTerms:
    """Reads a sum of metrics and of import paths, `module:function`."""
    terms = [(term, _IMPORTED.fullmatch(term.strip())) for term in str(spec).split("+")]
    functions = [(float(match["weight"] or 1), _imported(match["path"])) for _, match in terms if match]
    metrics = "+".join(term for term, match in terms if not match)
    if metrics or not functions:
        parse_reward(metrics)
    return RewardTerms(metrics, functions)


def listed_rewards(reward_funcs: Any, weights: Sequence[float] | None) -> RewardTerms:
    """Reads TRL's `reward_funcs` and `reward_weights`. A text among them names a metric or an import path."""
    weighted = _with_weights(reward_funcs, weights)
    named = "+".join(_term(weight, one) for weight, one in weighted if isinstance(one, str))
    metrics, imported = split_reward(named) if named else RewardTerms("", [])
    return RewardTerms(metrics, imported + [(weight, one) for weight, one in weighted if callable(one)])


def reward_spec(reward_funcs: Any, weights: Sequence[float] | None) -> str:
    """The same as text, which a run can store."""
    weighted = _with_weights(reward_funcs, weights)
    return "+".join(_term(weight, one if isinstance(one, str) else import_path(one)) for weight, one in weighted)


def _with_weights(reward_funcs: Any, weights: Sequence[float] | None) -> list[tuple[float, Any]]:
    rewards = list(reward_funcs) if isinstance(reward_funcs, list | tuple) else [reward_funcs]
    is_reward = [callable(one) or (isinstance(one, str) and not {"+", "*"} & set(one)) for one in rewards]
    if not rewards or not all(is_reward) or any(isinstance(one, torch.nn.Module) for one in rewards):
        raise ValueError("reward_funcs takes functions, and single names such as cider_d. Wrap a model in a function.")
    weights = [1.0] * len(rewards) if weights is None else list(map(float, weights))
    if len(weights) != len(rewards) or not all(map(math.isfinite, weights)):
        raise ValueError(
            f"reward_weights is {weights}, but it must hold one number for each of {len(rewards)} rewards."
        )
    return list(zip(weights, rewards, strict=True))


def _term(weight: float, name: str) -> str:
    return name if weight == 1 else f"{np.format_float_positional(weight, trim='-')}*{name}"


class MixedReward:
    """A `Reward` that sums the terms.

    Attributes:
        latest: Each term's values in the last call, by name and in its own units. A metric's are those of a score.
    """

    def __init__(self, terms: RewardTerms, dataset: Dataset, tokenizer: str, is_shared: bool = False) -> None:
        self._references, self._is_shared = dataset["captions"][:], is_shared
        self._metric_weights = parse_reward(terms.metrics) if terms.metrics else {}
        if terms.metrics:
            facts = facts_of(dataset) if FACTS in self._metric_weights else None
            self._metrics = prepare_reward(terms.metrics, self._references, tokenizer, facts)
        self._functions: dict[str, tuple[float, Any]] = {}
        for number, (weight, function) in enumerate(terms.functions, start=1):
            name = name_of(function)
            if name in self._functions or name in self._metric_weights:  # As with two lambdas.
                name = f"{name}_{number}"
            self._functions[name] = weight, scorer_for(function, dataset)
        self.latest: dict[str, np.ndarray] = {}

    def __call__(self, rows: Sequence[int], captions: Sequence[str], ended: Sequence[bool]) -> np.ndarray:
        total, self.latest = np.zeros(len(captions)), {}
        scores = self._metrics.each(rows, captions, ended) if self._metric_weights else {}
        for name, weight in self._metric_weights.items():
            self.latest[name] = 100 * scores[name]
            total += weight * scores[name]
        for name, (weight, score) in self._functions.items():
            self.latest[name] = score(rows, captions)
            total += weight * np.nan_to_num(self.latest[name])
        return shared_among_inputs(total, rows, captions, self._references) if self._is_shared else total


def shared_among_inputs(
    rewards: np.ndarray, rows: Sequence[int], captions: Sequence[str], references: Sequence[Sequence[str]]
) -> np.ndarray:
    """A safe caption that fits many inputs earns less for each, unless it is the very one that a person wrote."""
    pairs = list(zip(rows, captions, strict=True))
    inputs = Counter(caption for _, caption in set(pairs))
    shares = rewards / [1 if text in references[row] else inputs[text] for row, text in pairs]
    return np.minimum(rewards, shares)  # A penalty is not shared, or it would pay to repeat a bad caption.


def score_rollouts(
    reward: Reward,
    baseline: Baseline,
    corpus: Sequence[str],
    rows: Sequence[int],
    decoded: list[list[str]],
    ended: list[list[bool]],
) -> Rewards:
    """Scores each row's decoded captions, and those that the baseline draws from the corpus, in one call."""
    draws = torch.randint(max(1, len(corpus)), (len(rows), baseline.corpus)).tolist()
    captions = [text for own, drawn in zip(decoded, draws, strict=True) for text in own + [corpus[i] for i in drawn]]
    flags = [flag for own in ended for flag in own + [True] * baseline.corpus]
    trained = len(decoded[0]) - baseline.further_samples - baseline.greedy
    kinds = [trained, baseline.further_samples, int(baseline.greedy), baseline.corpus]
    values = reward([row for row in rows for _ in range(sum(kinds))], captions, flags)
    return Rewards(*torch.as_tensor(values, dtype=torch.float32).view(len(rows), -1).split(kinds, dim=1))


def import_path(function: Callable[..., Any]) -> str:
    """A run is told from others by its settings, so they hold a function's name."""
    path = f"{function.__module__}:{getattr(function, '__qualname__', '<object>')}"
    if "<" in path:
        raise ValueError("A reward must be a named function at the top level of a module, script or notebook.")
    return path


def _imported(path: str) -> RewardFunction:
    sys.path.append(str(Path.cwd()))  # An installed command does not look there by itself.
    try:
        return pkgutil.resolve_name(_NAMED.get(path, path))
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"Cannot import the reward {path}: {error}. Name it as module:function.") from error
    finally:
        sys.path.pop()

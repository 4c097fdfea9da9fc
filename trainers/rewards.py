"""Scores a step's captions, with a metric or with a user's function."""

import pkgutil
import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from caption_metrics.rewards import FACTS, parse_reward, prepare_reward
from dataset_scripts.attributes import facts_of
from trainers.baselines import Baseline, Rewards

# Row numbers in the training set, captions, and whether each caption reached its end token; all of one length.
Reward = Callable[[Sequence[int], Sequence[str], Sequence[bool]], np.ndarray]
# Several captions for one input, its references and its row; returns a number for each caption.
RewardFunction = Callable[[list[str], list[str], dict[str, Any]], Sequence[float]]

# Rewards that are functions of this package, and their import paths.
_NAMED = {"image_match": "trainers.image_match:reward"}
_IMPORTED = re.compile(rf"(?:(?P<weight>\d*\.?\d+(?:e-?\d+)?)\s*\*\s*)?(?P<path>[\w.]+:[\w.]+|{'|'.join(_NAMED)})")


def score_rollouts(
    reward: Reward,
    baseline: Baseline,
    corpus: Sequence[str],
    rows: Sequence[int],
    decoded: list[list[str]],
    ended: list[list[bool]],
) -> Rewards:
    """Scores each row's decoded captions, and those that the baseline draws from the corpus, in one call."""
    draws = torch.randint(len(corpus), (len(rows), baseline.corpus)).tolist()
    captions = [text for own, drawn in zip(decoded, draws, strict=True) for text in own + [corpus[i] for i in drawn]]
    flags = [flag for own in ended for flag in own + [True] * baseline.corpus]
    trained = len(decoded[0]) - baseline.further_samples - baseline.greedy
    kinds = [trained, baseline.further_samples, int(baseline.greedy), baseline.corpus]
    values = reward([row for row in rows for _ in range(sum(kinds))], captions, flags)
    return Rewards(*torch.as_tensor(values, dtype=torch.float32).view(len(rows), -1).split(kinds, dim=1))


def reward_from_function(function: RewardFunction, dataset: Dataset) -> Reward:
    def reward(rows: Sequence[int], captions: Sequence[str], ended: Sequence[bool]) -> np.ndarray:
        rewards = np.empty(len(captions))
        for index in dict.fromkeys(rows):
            places = [place for place, other in enumerate(rows) if other == index]
            row = dataset[index]
            values = np.asarray(function([captions[place] for place in places], row["captions"], row), dtype=np.float64)
            if values.shape != (len(places),) or not np.isfinite(values).all():
                raise ValueError(
                    f"The reward function returned {values.tolist()} for the {len(places)} captions of {row['id']}. "
                    "It must return one finite number for each."
                )
            rewards[places] = values
        return rewards

    return reward


def split_reward(spec: str) -> tuple[str, list[tuple[float, RewardFunction]]]:
    """The terms that are metrics, and the weight and function of each that is an import path, `module:function`."""
    terms = {term: _IMPORTED.fullmatch(term.strip()) for term in str(spec).split("+")}
    functions = [(float(match["weight"] or 1), _imported(match["path"])) for match in terms.values() if match]
    metrics = "+".join(term for term in str(spec).split("+") if not terms[term])
    if metrics or not functions:
        parse_reward(metrics)
    return metrics, functions


def mixed_reward(spec: str, dataset: Dataset, tokenizer: str) -> Reward:
    metrics, functions = split_reward(spec)
    parts = [(weight, reward_from_function(function, dataset)) for weight, function in functions]
    if metrics:
        facts = facts_of(dataset) if FACTS in parse_reward(metrics) else None
        parts.append((1.0, prepare_reward(metrics, dataset["captions"][:], tokenizer, facts)))
    return lambda *batch: np.sum([weight * reward(*batch) for weight, reward in parts], axis=0)


def shared_among_inputs(reward: Reward, references: Sequence[Sequence[str]]) -> Reward:
    """A safe caption that fits many inputs earns less for each, unless it is the very one that a person wrote."""

    def shared(rows: Sequence[int], captions: Sequence[str], ended: Sequence[bool]) -> np.ndarray:
        pairs = list(zip(rows, captions, strict=True))
        inputs = Counter(caption for _, caption in set(pairs))
        return reward(rows, captions, ended) / [1 if text in references[row] else inputs[text] for row, text in pairs]

    return shared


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

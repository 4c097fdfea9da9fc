"""Scores a step's captions, with metrics, with a user's functions, or with a weighted sum of both."""

import inspect
import math
import pkgutil
import re
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from datasets import Dataset

from caption_metrics.rewards import FACTS, parse_reward, prepare_reward
from dataset_scripts.schema import facts_of
from modeling_captioning.decoding import Tensors
from modeling_captioning.modeling_base import Captioner
from trainers.baselines import Baseline, Rewards

# Row numbers in the training set, captions, and whether each caption reached its end token; all of one length.
Reward = Callable[[Sequence[int], Sequence[str], Sequence[bool]], np.ndarray]

# Rewards that are functions of this package, and their import paths.
_NAMED = {"image_match": "trainers.image_match:image_match"}
_IMPORTED = re.compile(rf"(?:(?P<weight>-?\d*\.?\d+(?:e-?\d+)?)\s*\*\s*)?(?P<path>[\w.]+:[\w.]+|{'|'.join(_NAMED)})")

RewardFunction = Callable[..., Any]
# Takes row numbers and as many captions. Gives a number for each, or NaN where the reward does not apply.
Scorer = Callable[[Sequence[int], Sequence[str]], np.ndarray]

_RECORDS = ("attributes", "context")  # `load_captions` keeps a table's own columns inside these.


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


def name_of(function: RewardFunction) -> str:
    function = getattr(function, "func", function)  # That of a `functools.partial`.
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def reads_references(function: RewardFunction) -> bool:
    """Whether it asks for people's captions."""
    parameters = _parameters(function)
    return "completions" not in parameters or "captions" in parameters


def scorer_for(function: RewardFunction, dataset: Dataset) -> Scorer:
    """One with a parameter `completions` is called as in TRL: once for a batch, with the data's columns as keywords.

    Any other is called once for each input, with `(captions, references, row)`.
    """
    return (_by_batch if "completions" in _parameters(function) else _by_input)(function, dataset)


def _parameters(function: RewardFunction) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _by_batch(function: RewardFunction, dataset: Dataset) -> Scorer:
    records = [name for name in _RECORDS if isinstance(dataset.features.get(name), dict)]
    record_of = {name: record for record in records for name in dataset.features[record]}
    record_of = {name: record for name, record in record_of.items() if name not in dataset.column_names}
    wanted = _wanted_columns(function, [*dataset.column_names, *record_of])
    table = dataset.select_columns(list({"id", *(record_of.get(name, name) for name in wanted)}))

    def score(rows: Sequence[int], captions: Sequence[str]) -> np.ndarray:
        distinct = list(dict.fromkeys(rows))  # A column of pictures is decoded once for each input.
        cells = dict(zip(distinct, (table[row] for row in distinct), strict=True))
        columns = {
            name: [cells[row][record_of[name]][name] if name in record_of else cells[row][name] for row in rows]
            for name in wanted
        }
        return _checked(function, function(completions=list(captions), **columns), len(captions), "a batch")

    return score


def _wanted_columns(function: RewardFunction, offered: list[str]) -> list[str]:
    parameters, offered = _parameters(function).values(), [name for name in offered if name != "completions"]
    for one in parameters:
        is_required = one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
        if is_required and one.name not in ("completions", *offered):
            raise ValueError(
                f"The reward {name_of(function)} needs {one.name!r}, but the data has only {', '.join(offered)}. Add "
                "that column with Dataset.add_column, or take the parameter out."
            )
    if any(one.kind is one.VAR_KEYWORD for one in parameters):
        return offered
    return [one.name for one in parameters if one.name in offered]


def _by_input(function: RewardFunction, dataset: Dataset) -> Scorer:
    try:
        inspect.signature(function).bind("captions", "references", "row")
    except TypeError:
        raise ValueError(
            f"The reward {name_of(function)} must take (completions, **columns), or (captions, references, row)."
        ) from None

    def score(rows: Sequence[int], captions: Sequence[str]) -> np.ndarray:
        rewards = np.empty(len(captions))
        for index in dict.fromkeys(rows):
            places, row = [place for place, other in enumerate(rows) if other == index], dataset[index]
            returned = function([captions[place] for place in places], row["captions"], row)
            rewards[places] = _checked(function, returned, len(places), row["id"])
        return rewards

    return score


def _checked(function: RewardFunction, returned: Any, count: int, source: str) -> np.ndarray:
    """As in TRL, None says that the reward does not apply to a caption. A NaN is a fault."""
    try:
        given = list(returned)
        values = np.array([np.nan if value is None else float(value) for value in given])
        is_valid = len(values) == count and np.isfinite(values).sum() == sum(value is not None for value in given)
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise ValueError(
            f"The reward function {name_of(function)} returned {returned!r:.200} for the {count} captions of {source}. "
            "It must return one finite number for each."
        )
    return values


@dataclass
class Rollouts:
    """Several captions for each input: as text to score, and as tokens to replay."""

    texts: list[list[str]]
    ended: list[list[bool]]
    tokens: Tensors

    @classmethod
    def drawn(cls, model: Captioner, inputs: Tensors, samples: int, greedy: bool) -> Self:
        found = model.roll_out(**inputs, samples=samples, greedy=greedy)
        written = model.as_captions(found, inputs)
        return cls(
            texts=[[caption.text for caption in captions] for captions in written],
            ended=[[caption.ended for caption in captions] for captions in written],
            tokens={"rollout": found.words} | ({} if found.tags is None else {"rollout_tags": found.tags}),
        )

    def first(self, count: int) -> Tensors:
        return {name: tensor[:, :count] for name, tensor in self.tokens.items()}

"""Calls a user's reward function. Its parameters say how.

One with a parameter `completions` is called as in TRL: once for a batch, with the data's columns as keywords.
Any other is called once for each input, with `(captions, references, row)`.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from datasets import Dataset

RewardFunction = Callable[..., Any]
# Takes row numbers and as many captions. Gives a number for each, or NaN where the reward does not apply.
Scorer = Callable[[Sequence[int], Sequence[str]], np.ndarray]

_RECORDS = ("attributes", "context")  # `load_captions` keeps a table's own columns inside these.


def name_of(function: RewardFunction) -> str:
    function = getattr(function, "func", function)  # That of a `functools.partial`.
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def reads_references(function: RewardFunction) -> bool:
    """Whether it asks for people's captions."""
    parameters = _parameters(function)
    return "completions" not in parameters or "captions" in parameters


def scorer_for(function: RewardFunction, dataset: Dataset) -> Scorer:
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

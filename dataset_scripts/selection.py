"""Seeded choices among captions and inputs: re-K, hold-outs and folds. Copies of a picture stay on one side."""

import hashlib
from collections.abc import Iterable
from itertools import chain
from typing import TypeVar

import numpy as np
from datasets import Dataset, DatasetDict, Value

from dataset_scripts.fingerprints import has_copy_in, joined, picture_numbers, prints_of
from dataset_scripts.schema import with_column

Data = TypeVar("Data", Dataset, DatasetDict)

_VALIDATION_SHARE, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 0.1, 2, 5000


def keep_captions(data: Data, per_input: int, seed: int = 42) -> Data:
    """Keeps `per_input` captions of each training input. Validation and test splits keep all of theirs.

    The choice depends on the seed, the input's id and its number of captions, never on their text, and a smaller
    choice is part of a larger one. Call this before anything is derived from the captions.

    Example:
        >>> data = keep_captions(load_captions("flickr8k"), 1, seed=7)
    """
    if not isinstance(per_input, int) or per_input < 1:
        raise ValueError(f"Cannot keep {per_input!r} captions per input: give a whole number of 1 or more.")
    if isinstance(data, DatasetDict):
        if "train" not in data:
            raise ValueError(f"Only training captions are withheld, but the splits are {', '.join(data)}.")
        return DatasetDict({**data, "train": keep_captions(data["train"], per_input, seed)})
    kept = []
    for name, captions in zip(data["id"][:], data["captions"][:], strict=True):
        order = sorted(range(len(captions)), key=lambda index: _lot(seed, f"{name}#{index}"))
        kept.append([captions[index] for index in sorted(order[:per_input])])
    return with_column(data, "captions", kept)


def hold_out(train: Dataset, seed: int) -> tuple[Dataset, Dataset]:
    return split_off(train, rows_to_hold_out(train, seed))


def rows_to_hold_out(train: Dataset, seed: int) -> list[int]:
    """About a tenth of the inputs, for a validation set. Inputs of one `group` stay together."""
    groups = groups_of(train)
    wanted = min(_MOST_HELD_OUT, max(_FEWEST_HELD_OUT, round(_VALIDATION_SHARE * len(train))))
    held: list[int] = []
    # The largest group always trains.
    largest = max(groups, key=lambda key: len(groups[key]), default="")
    for key in sorted(groups.keys() - {largest}, key=lambda key: _lot(seed, key)):
        if len(held) < wanted:
            held += groups[key]
    if len(held) < _FEWEST_HELD_OUT:
        raise ValueError(
            f"There is no validation split, and {len(train)} inputs in {len(groups)} group(s) are too few to hold "
            f"{_FEWEST_HELD_OUT} out. Add inputs with captions, or give a validation split."
        )
    return held


def folds_of(dataset: Dataset, seed: int, count: int) -> list[list[int]]:
    """The rows of each fold of a cross-validation. Inputs of one `group` stay together."""
    groups = groups_of(dataset)
    folds: list[list[int]] = [[] for _ in range(count)]
    for key in sorted(groups, key=lambda key: _lot(seed, key)):
        min(folds, key=len).extend(groups[key])
    return [sorted(fold) for fold in folds]


def groups_of(dataset: Dataset) -> dict[str, list[int]]:
    """The rows that must stay on one side of a split."""
    groups: dict[str, list[int]] = {}
    keys = dataset["group"][:] if "group" in dataset.column_names else dataset["id"][:]
    for row, (key, name) in enumerate(zip(keys, dataset["id"][:], strict=True)):
        groups.setdefault(key or name, []).append(row)
    return groups


def split_off(dataset: Dataset, rows: Iterable[int]) -> tuple[Dataset, Dataset]:
    """The other rows, and `rows`."""
    chosen = set(rows)
    return dataset.select(sorted(set(range(len(dataset))) - chosen)), dataset.select(sorted(chosen))


def keep_inputs(dataset: Dataset, count: int | None, seed: int) -> Dataset:
    """At most `count` inputs, chosen by the seed and their ids. A smaller choice is part of a larger one."""
    if count is None or count >= len(dataset):
        return dataset
    lots = [_lot(seed, f"input {name}") for name in dataset["id"][:]]
    return dataset.select(sorted(sorted(range(len(lots)), key=lots.__getitem__)[:count]))


def _lot(seed: int, name: str) -> bytes:
    """A random draw that is the same on every machine and in every version of Python and NumPy."""
    return hashlib.blake2b(f"{seed}/{name}".encode(errors="backslashreplace"), digest_size=8).digest()


def rows_where(rows: Dataset, is_kept: np.ndarray) -> Dataset:
    return rows if is_kept.all() else rows.select(np.flatnonzero(is_kept).tolist())


def without_copies_of(rows: Dataset, others: np.ndarray) -> Dataset:
    """`others` are fingerprints."""
    return rows_where(rows, ~has_copy_in(prints_of(rows), others)) if len(others) else rows


def with_copies_grouped(rows: Dataset) -> Dataset:
    """Copies share a `group`. One that adds no caption by a person goes, so that no picture counts twice."""
    pictures = picture_numbers(prints_of(rows))
    if len(set(pictures)) == len(rows):
        return rows
    ids = rows["id"][:]
    groups = rows["group"][:] if "group" in rows.column_names else ids
    first_of_group: dict[str, int] = {}
    same_group = [first_of_group.setdefault(group or ids[row], row) for row, group in enumerate(groups)]
    linked = joined(len(rows), chain(enumerate(pictures), enumerate(same_group)))

    by_people = rows["captions"][:]
    captions: dict[int, set[str]] = {}
    names: dict[int, str] = {}
    is_kept = np.zeros(len(rows), bool)
    # A person's caption comes first. Then the shortest name, since a copy's tends to be the longer one.
    for row in sorted(range(len(rows)), key=lambda row: (not by_people[row], len(ids[row]))):
        known = captions.get(pictures[row])
        is_kept[row] = known is None or not known.issuperset(by_people[row])
        captions.setdefault(pictures[row], set()).update(by_people[row])
        names.setdefault(linked[row], groups[row] or ids[row])
    return rows_where(with_column(rows, "group", [names[first] for first in linked], Value("string")), is_kept)

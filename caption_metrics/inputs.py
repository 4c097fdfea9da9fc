"""Checks the shape of what callers pass."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

Element = TypeVar("Element")


def as_list(values: Iterable[Element], name: str) -> list[Element]:
    """Refuses what would iterate as characters, as keys or in no order."""
    if isinstance(values, str | bytes | Mapping | set) or not hasattr(values, "__len__"):
        raise ValueError(f"{name} must be a list, not {type(values).__name__}")
    return list(values)


def flatten_references(references: Sequence[Sequence[str]]) -> tuple[list[str], np.ndarray]:
    """All references in one list, and how many each item has."""
    captions: list[str] = []
    per_item = []
    for index, group in enumerate(as_list(references, "references")):
        if not isinstance(group, list):
            group = as_list(group, f"references[{index}], the captions of one item,")
        if not group:
            raise ValueError(f"references[{index}] is empty: give every item a reference, or leave the item out")
        captions += group
        per_item.append(len(group))
    if not per_item:
        raise ValueError("there are no references: give at least one item")
    return captions, np.array(per_item, np.int64)

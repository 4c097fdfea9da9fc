"""The columns whose values captions usually name, such as a colour. Models are checked against them, and read none.

They are the column `attributes` of a data set, which holds a text under each one's name.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from caption_metrics.facts import Facts
from dataset_scripts.tables.table import cell_text

COLUMN = "attributes"
_LONGEST_VALUE = 200  # characters


def cells_of(row: Mapping[str, Any], columns: Iterable[str]) -> dict[str, str]:
    """The cells of a table's row that could be facts. The fields of a nested record count as columns."""
    cells: dict[str, str] = {}
    for column in columns:
        cell = row.get(column)
        if isinstance(cell, (int, float)):
            cell = cell_text(cell)
        if isinstance(cell, str) and 0 < len(cell) <= _LONGEST_VALUE:
            cells[column] = cell
        elif isinstance(cell, dict):
            cells |= cells_of(cell, cell)
    return cells


def by_column(rows: Sequence[Mapping[str, Any] | None], names: Iterable[str]) -> dict[str, list[str]]:
    return {name: [(row or {}).get(name) or "" for row in rows] for name in names}


def attribute_names(rows: Any) -> list[str]:
    fields = getattr(rows, "features", {}).get(COLUMN)
    if not isinstance(fields, dict):
        return []
    return [name for name, field in fields.items() if getattr(field, "dtype", None) == "string"]


def without_attributes(rows: Any) -> Any:
    return rows.remove_columns(COLUMN) if COLUMN in rows.column_names else rows


def facts_of(rows: Any, *other_splits: Any) -> Facts:
    """Of a data set's rows. A model that learnt from `other_splits` may write their values too."""
    if not (names := attribute_names(rows)):
        return Facts({})
    others = [cells for split in other_splits if attribute_names(split) for cells in split[COLUMN][:]]
    return Facts(by_column(rows[COLUMN][:], names), rows["captions"][:], by_column(others, names))

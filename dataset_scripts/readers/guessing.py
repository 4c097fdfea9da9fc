"""What guesses about a table's columns are made from. Where two readings are plausible, reading stops."""

import re
from collections.abc import Callable
from itertools import islice
from typing import Any

from dataset_scripts.tables.names import plain, some
from dataset_scripts.tables.table import Table

_SAMPLE_ROWS = 200


class NoCaptionsError(ValueError):
    """The table seems to be about something else."""


def only_one(table: Table, candidates: list[str], what: str, flag: str) -> str:
    if len(candidates) > 1:
        choices = " or ".join(map(repr, candidates[:10]))
        raise ValueError(f"{table.source}: the {what} could be in {choices}. Choose with {flag}. {listing(table)}")
    if not candidates:
        raise NoCaptionsError(f"{table.source}: found no column of {what}. Name it with {flag}. {listing(table)}")
    return candidates[0]


def listing(table: Table) -> str:
    return f"Its columns are: {some([repr(column) for column in table.columns], 40)}."


def matching(columns: list[str], pattern: re.Pattern[str]) -> list[str]:
    return [column for column in columns if pattern.fullmatch(plain(column))]


def sample(table: Table, column: str) -> list[Any]:
    filled = (cell for row in table.rows if (cell := row.get(column)) not in (None, "", []))
    return list(islice(filled, _SAMPLE_ROWS))


def mostly(table: Table, column: str, test: Callable[[Any], bool]) -> bool:
    cells = sample(table, column)
    return sum(map(test, cells)) > len(cells) / 2


def is_constant(table: Table, column: str, file_column: str | None) -> bool:
    """Whether several files all have the same in this column."""
    filled = (row for row in table.rows if row.get(column) not in (None, "", []))
    first, has_other_file = next(filled, {}), False
    for row in filled:
        if row[column] != first[column]:
            return False
        has_other_file |= file_column is None or row.get(file_column) != first.get(file_column)
    return has_other_file

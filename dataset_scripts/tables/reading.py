"""Any table (delimited text, a workbook, JSON, JSON Lines or Parquet) as rows of named cells."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from dataset_scripts.tables.arrow import read_parquet
from dataset_scripts.tables.grids import read_delimited, read_sheet
from dataset_scripts.tables.names import has_media_suffix, is_caption_column, is_input_column, split_named
from dataset_scripts.tables.table import Table, as_list, from_records
from dataset_scripts.tables.text_files import (
    is_json,
    is_json_lines,
    parse_json,
    parse_json_lines,
    read_bytes,
    read_text,
)


def read_table(
    path: str | os.PathLike[str], encoding: str | None = None, sheet: str | None = None, expected: Collection[str] = ()
) -> Table:
    """Tells the format by content. `expected` column names help to find a header under a title.

    The columns of a table without a header are named "1", "2" and so on.
    """
    path = Path(path)
    kind = binary_format(path)
    if kind == "Parquet":
        return read_parquet(path)
    if kind == "workbook":
        return read_sheet(path, sheet, expected)
    text = read_text(path, encoding)
    if is_json_lines(text):
        return from_records(str(path), "JSON Lines", parse_json_lines(text, path).items(), "line")
    if is_json(text):
        return from_json(str(path), parse_json(text, path))
    return read_delimited(text, str(path), expected)


def binary_format(path: Path) -> str | None:
    start = read_bytes(path, 262)
    if start[257:] == b"ustar":
        return "tar"
    return {b"PAR1": "Parquet", b"PK\3\4": "workbook", b"\xd0\xcf\x11\xe0": "workbook"}.get(start[:4])


def from_json(source: str, value: Any) -> Table:
    """A list of records, bare or under one key; one record; columns; or a mapping of id to captions or record."""
    return from_records(source, "JSON", enumerate(_records(value), start=1), "record")


def _records(value: Any) -> list[Any]:
    if not isinstance(value, dict):
        return as_list(value)
    captions = [cell for key, cell in value.items() if is_caption_column(key)] if len(value) < 200 else []
    cells = list(value.values())
    if captions and len(cells) > 1:
        if any(isinstance(cell, str) and has_media_suffix(cell) for cell in cells):
            return [value]
        if all(isinstance(cell, list) and len(cell) == len(cells[0]) for cell in cells):
            return [dict(zip(value, row, strict=True)) for row in zip(*cells, strict=True)]
        if all(isinstance(cell, dict) and cell.keys() == cells[0].keys() for cell in cells):
            return [{column: value[column][index] for column in value} for index in cells[0]]
    tables = [key for key, cell in value.items() if isinstance(cell, list) and cell and isinstance(cell[0], dict)]
    if any(value[key][0].keys() & {"role", "from"} for key in tables):  # One conversation.
        return [value]
    # Rows name their files; a list of captions in objects does not.
    if len(tables) == 1 and any(map(is_input_column, value[tables[0]][0])):
        return value[tables[0]]
    if tables and all(split_named(key) for key in tables):
        return [{"split": key, **row} if isinstance(row, dict) else row for key in tables for row in value[key]]
    if cells and all(split_named(key) and isinstance(cell, dict) for key, cell in value.items()):
        return [{"split": key, **row} for key, cell in value.items() for row in _by_id(cell)]
    return [value] if captions and len(cells) > 1 else _by_id(value)


def _by_id(value: dict) -> list[dict]:
    return [
        {"id": key, **cell} if isinstance(cell, dict) else {"id": key, "captions": cell} for key, cell in value.items()
    ]

"""Any table (delimited text, a workbook, JSON, JSON Lines or Parquet) as rows of named cells."""

import math
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dataset_scripts.delimited import parse_delimited
from dataset_scripts.headers import NumberedRows, check_width, name_cells
from dataset_scripts.names import CAPTION_COLUMN, FILE_COLUMN, ID_COLUMN, has_media_suffix, plain, split_named
from dataset_scripts.text_files import parse_json, parse_json_lines, read_text


@dataclass
class Table:
    """Cells of text files and workbooks are strings; JSON and Parquet keep their types. A row may lack a cell."""

    source: str
    format: str
    columns: list[str]
    rows: list[dict[str, Any]]
    places: list[int]
    unit: str = "row"
    class_names: dict[str, list[str]] = field(default_factory=dict)

    def where(self, index: int) -> str:
        return f"{self.source}, {self.unit} {self.places[index]}"


def read_table(
    path: str | os.PathLike[str], encoding: str | None = None, sheet: str | None = None, expected: Collection[str] = ()
) -> Table:
    """Tells the format by content. `expected` column names help to find a header under a title.

    The columns of a table without a header are named "1", "2" and so on.
    """
    path = Path(path)
    kind = binary_format(path)
    if kind == "Parquet":
        from dataset_scripts.arrow_tables import read_parquet

        return read_parquet(path)
    if kind == "workbook":
        from dataset_scripts.workbooks import read_sheet

        name, rows = read_sheet(path, sheet, expected)
        return _from_cells(f"{path}, sheet {name!r}", "workbook", "row", rows, expected)
    text = read_text(path, encoding)
    if is_json_lines(text):
        return from_records(str(path), "JSON Lines", parse_json_lines(text, path).items(), "line")
    if is_json(text):
        return from_json(str(path), parse_json(text, path))
    kind, rows = parse_delimited(text, str(path), expected)
    return _from_cells(str(path), kind, "line", rows, expected)


def binary_format(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(4)
    return {b"PAR1": "Parquet", b"PK\3\4": "workbook", b"\xd0\xcf\x11\xe0": "workbook"}.get(start)


def is_json(text: str) -> bool:
    """Also true of near misses, such as comments or single quotes, which are best explained as bad JSON."""
    return bool(re.match(r"""(?:\s|//.*|#.*)*+(\{\s*(["'}/]|$)|\[\s*([\[{"\]/]|$))""", text))


def is_json_lines(text: str) -> bool:
    return bool(re.match(r"\s*+\{[^\n]*\}[ \t]*+\n\s*+\{", text))


def cell_text(value: Any) -> str:
    """A single cell as text. Spreadsheets and data frames turn 42 into 42.0, and nothing into NaN."""
    if isinstance(value, str):
        return value.strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"expected one text or number, but found {value!r:.60}")
    return str(value)


def from_records(source: str, kind: str, records: Iterable[tuple[int, Any]], unit: str) -> Table:
    table = Table(source, kind, [], [], [], unit)
    columns: dict[str, Any] = {}
    for place, record in records:
        if not isinstance(record, dict):
            raise ValueError(
                f'{source}, {unit} {place}: expected an object such as {{"file_name": ..., "caption": ...}}, '
                f"but found {record!r:.60}."
            )
        columns.update(record)
        table.rows.append(record)
        table.places.append(place)
    if len(columns) > 1 and all(len(row) == 1 for row in table.rows) and all(map(has_media_suffix, columns)):
        table.rows = [{"id": name, "captions": cell} for row in table.rows for name, cell in row.items()]
        columns = {"id": None, "captions": None}
    check_width(len(columns), source)
    table.columns = list(columns)
    return table


def from_json(source: str, value: Any) -> Table:
    """A list of records, bare or under one key; one record; columns; or a mapping of id to captions or record."""
    return from_records(source, "JSON", enumerate(_records(value), start=1), "record")


def _records(value: Any) -> list[Any]:
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    captions = [cell for key, cell in value.items() if CAPTION_COLUMN.fullmatch(plain(key))] if len(value) < 200 else []
    cells = list(value.values())
    if captions and len(cells) > 1:
        if any(isinstance(cell, str) and has_media_suffix(cell) for cell in cells):
            return [value]
        if all(isinstance(cell, list) and len(cell) == len(cells[0]) for cell in cells):
            return [dict(zip(value, row, strict=True)) for row in zip(*cells, strict=True)]
        if all(isinstance(cell, dict) and cell.keys() == cells[0].keys() for cell in cells):
            return [{column: value[column][index] for column in value} for index in cells[0]]
    tables = [key for key, cell in value.items() if isinstance(cell, list) and cell and isinstance(cell[0], dict)]
    if len(tables) == 1 and _holds_rows(value[tables[0]]):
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


def _holds_rows(records: list[dict]) -> bool:
    """Rows name their files; a list of captions in objects does not."""
    return any(FILE_COLUMN.fullmatch(plain(key)) or ID_COLUMN.fullmatch(plain(key)) for key in records[0])


def _from_cells(source: str, kind: str, unit: str, rows: NumberedRows, expected: Collection[str]) -> Table:
    columns, records = name_cells(rows, f"{source}, {unit}", expected)
    return Table(source, kind, columns, list(records.values()), list(records), unit)

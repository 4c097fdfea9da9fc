"""A table whose column `features` holds its inputs: arrays, or the names of .npy or .npz files."""

import json
import logging
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from dataset_scripts.readers.columns import files_in
from dataset_scripts.readers.guessing import NoCaptionsError
from dataset_scripts.readers.items import ReadOptions
from dataset_scripts.readers.media_search import MediaSearch
from dataset_scripts.tables.names import plain
from dataset_scripts.tables.table import StoredArray, Table

logger = logging.getLogger(__name__)

_WRITTEN_NUMBERS = re.compile(r"\[[\s\[]*-?\d")
_ARRAY_FILE = re.compile(r"(?!\w+://).+\.np[yz]", re.IGNORECASE)


def with_feature_column(table: Table, options: ReadOptions, folder: Path) -> ReadOptions:
    """Makes such a column the file column, unless the table has pictures or other features are named."""
    wanted = {"features", plain(options.file_column or "features")}
    for column in [column for column in table.columns if plain(column) in wanted and _holds_features(table, column)]:
        if options.file_column is not None:
            is_used = plain(options.file_column) == plain(column)
        elif is_used := not options.features:
            is_used = not _has_pictures(table, column, options, folder)
            logger.info(
                "%s: the inputs are %s. --file-column names another column.",
                *(table.source, f"the features in column {column!r}" if is_used else f"its files, not its {column!r}"),
            )
        if is_used:
            _store_cells(table, column, Path(options.media or folder))
            options = replace(options, file_column=column)
        else:
            table.columns.remove(column)
    return options


def _holds_features(table: Table, column: str) -> bool:
    cell = next((row[column] for row in table.rows if row.get(column) not in (None, "", [])), None)
    if isinstance(cell, str):
        return bool(_WRITTEN_NUMBERS.match(cell) or _ARRAY_FILE.fullmatch(cell.strip()))
    is_list = isinstance(cell, list)
    while isinstance(cell, list) and cell:
        cell = cell[0]
    return isinstance(cell, StoredArray) or (is_list and isinstance(cell, int | float))


def _has_pictures(table: Table, feature_column: str, options: ReadOptions, folder: Path) -> bool:
    others = replace(table, columns=[column for column in table.columns if column != feature_column])
    search = MediaSearch(folder, Path(options.media) if options.media else None, folder)
    try:
        return any(os.path.exists(search.find(name, None)) for name in files_in(others)[:100])  # noqa: PTH110
    except NoCaptionsError:
        return False


def _store_cells(table: Table, column: str, folder: Path) -> None:
    for index, row in enumerate(table.rows):
        try:
            row[column] = _stored(row.get(column), folder)
        except ValueError as error:
            raise ValueError(f"{table.where(index)}: {error}.") from None


def _stored(cell: Any, folder: Path) -> StoredArray | None:
    from dataset_scripts.tables.arrays import stored_array

    if isinstance(cell, StoredArray) or cell in (None, ""):
        return cell or None
    if isinstance(cell, str) and _ARRAY_FILE.fullmatch(name := cell.strip()):
        return StoredArray(name[:-4], str((folder / name.replace("\\", "/")).absolute()))
    try:
        return stored_array(json.loads(cell) if isinstance(cell, str) else cell)
    except (json.JSONDecodeError, RecursionError):
        raise ValueError(f"{cell!r:.60} is no list of numbers; write it with json.dumps, or use Parquet") from None

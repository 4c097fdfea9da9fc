"""Decides which column of a table holds what."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from dataset_scripts.readers.items import ReadOptions
from dataset_scripts.tables.names import CAPTION_COLUMN, FILE_COLUMN, ID_COLUMN, is_media_name, plain, some, split_named
from dataset_scripts.tables.table import StoredArray, StoredMedia, Table

logger = logging.getLogger(__name__)

_SAMPLE_ROWS = 200
_MEDIA_ID = re.compile(r"(image|img|photo|video|clip)id")
_OWN_COLUMNS = {"id", "file", "captions"}


class NoCaptionsError(ValueError):
    """The table seems to be about something else."""


@dataclass
class Columns:
    file: str
    captions: list[str]
    id: str | None
    split: str | None
    group: str | None
    objects: str | None

    def by_role(self) -> dict[str, list[str]]:
        return {role: [names] if isinstance(names, str) else names for role, names in vars(self).items() if names}


def choose_columns(table: Table, options: ReadOptions) -> Columns:
    group = _named(table, options.group_column, "--group-column")
    objects = _named(table, options.objects_column, "--objects-column")
    split = _named(table, options.split_column, "--split-column")
    file = _named(table, options.file_column, "--file-column")
    captions = [found for name in options.caption_columns if (found := _named(table, name, "--caption-column"))]
    free = [column for column in table.columns if column not in (objects, split, file, *captions)]
    if options.split_column is None:
        split = _split_column(table, [column for column in free if column != group])
    if options.objects_column is None:
        objects = next((column for column in free if plain(column) in ("objects", "objectlabels")), None)
    file = file or _file_column(table, [column for column in free if column not in (split, objects)])
    free = [column for column in free if column not in (file, split, objects)]
    captions = captions or caption_columns(table, [column for column in free if column != group])
    id_column = None
    if _OWN_COLUMNS <= set(table.columns) <= _OWN_COLUMNS | {"objects", "group"} and table.format == "datasets":
        # Rows that load_captions gave come back unchanged.
        id_column, group = "id", group or ("group" if "group" in free and options.group_column is None else None)
    elif _holds_media(table, file):
        id_column = id_column_for(table, file, free)
    return Columns(file, captions, id_column, split, group, objects)


def id_column_for(table: Table, embedded: str, free: list[str]) -> str | None:
    """The column that names the inputs which another column holds."""
    names = [column for column in free if _is_plain(table, column)]
    found = _matching(names, FILE_COLUMN) + _matching(names, _MEDIA_ID)
    # A picture comes with a name, and an array does not.
    if _mostly(table, embedded, lambda cell: isinstance(cell, StoredArray)):
        found += _matching(names, ID_COLUMN)
    return next(iter(found), None)


def files_in(table: Table) -> list[str]:
    """For a table that need have no captions."""
    column = _file_column(table, table.columns)
    return [getattr(row.get(column), "path", None) or str(row.get(column)) for row in table.rows]


def _named(table: Table, name: str | None, flag: str) -> str | None:
    if name is None or name in table.columns:
        return name
    if name == "none" and flag not in ("--file-column", "--caption-column"):
        return None
    alike = [column for column in table.columns if plain(column) == plain(name)]
    if len(alike) != 1:
        raise NoCaptionsError(f"{table.source} has no column {name!r} for {flag}. {_listing(table)}")
    return alike[0]


def _file_column(table: Table, free: list[str]) -> str:
    with_files = [column for column in free if _mostly(table, column, _is_file_name)]
    named, ids = _matching(free, FILE_COLUMN), _matching(free, ID_COLUMN)
    embedded = [column for column in free if _holds_media(table, column)]
    tiers = (
        _matching(embedded, FILE_COLUMN),
        embedded,
        [column for column in named if column in with_files],
        [column for column in with_files if not _mostly(table, column, _is_link)] if not named else [],
        named,
        with_files,
        _matching(free, _MEDIA_ID),
        ids,
        ["1"] if "1" in free and "2" in table.columns else [],
    )
    return _only(table, next(filter(None, tiers), []), "file names", "--file-column")


def caption_columns(table: Table, free: list[str]) -> list[str]:
    named = _matching(free, CAPTION_COLUMN)
    named = [column for column in named if _sample(table, column)] or named
    # caption_1, caption_2 and so on are one family.
    if len({plain(column).rstrip("0123456789") for column in named}) == 1:
        return named
    if named:
        return [_only(table, named, "captions", "--caption-column")]
    worded = [column for column in free if _mostly(table, column, _is_phrase)]
    if len(free) == 1 and (free == ["2"] or any(map(_is_phrase, _sample(table, free[0])))):
        worded = free
    column = _only(table, worded, "captions", "--caption-column")
    logger.info("%s: taking the captions from column %r. --caption-column names another.", table.source, column)
    return [column]


def _split_column(table: Table, free: list[str]) -> str | None:
    named = [column for column in free if plain(column) in ("split", "splits", "datasplit", "splitname")]
    by_content = [
        column
        for column in free
        if not CAPTION_COLUMN.fullmatch(plain(column))
        and (cells := _sample(table, column))
        and all(isinstance(cell, str) and split_named(cell) for cell in cells)
        # A column of vehicles may say "train" throughout.
        and any(split_named(str(row.get(column))) in ("validation", "test") for row in table.rows)
    ]
    found = named or by_content
    return _only(table, found, "splits", "--split-column") if found else None


def _only(table: Table, candidates: list[str], what: str, flag: str) -> str:
    if len(candidates) > 1:
        choices = " or ".join(map(repr, candidates[:10]))
        raise ValueError(f"{table.source}: the {what} could be in {choices}. Choose with {flag}. {_listing(table)}")
    if not candidates:
        raise NoCaptionsError(f"{table.source}: found no column of {what}. Name it with {flag}. {_listing(table)}")
    return candidates[0]


def _listing(table: Table) -> str:
    return f"Its columns are: {some([repr(column) for column in table.columns], 40)}."


def _matching(columns: list[str], pattern: re.Pattern[str]) -> list[str]:
    return [column for column in columns if pattern.fullmatch(plain(column))]


def _sample(table: Table, column: str) -> list[Any]:
    filled = (cell for row in table.rows if (cell := row.get(column)) not in (None, "", []))
    return list(islice(filled, _SAMPLE_ROWS))


def _mostly(table: Table, column: str, test: Callable[[Any], bool]) -> bool:
    cells = _sample(table, column)
    return sum(map(test, cells)) > len(cells) / 2


def _holds_media(table: Table, column: str) -> bool:
    return _mostly(table, column, lambda cell: isinstance(cell, StoredMedia))


def _is_plain(table: Table, column: str) -> bool:
    return _mostly(table, column, lambda cell: isinstance(cell, str | int))


def _is_file_name(cell: Any) -> bool:
    return isinstance(cell, str) and is_media_name(cell.strip())


def _is_link(cell: Any) -> bool:
    return isinstance(cell, str) and "://" in cell


def _is_phrase(cell: Any) -> bool:
    """Words with a space between them, or text in a script that needs none."""
    text = cell[0] if isinstance(cell, list) else cell
    return isinstance(text, str) and bool(re.search(r"[^\W\d_][^\w\s]* +\S|[\u0e00-\u0eff\u3040-\u9fff]{2}", text))

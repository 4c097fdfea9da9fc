"""Decides which column of a table holds what."""

import re
from dataclasses import dataclass
from typing import Any

from dataset_scripts.readers.caption_columns import caption_columns
from dataset_scripts.readers.cells import unpacked
from dataset_scripts.readers.guessing import NoCaptionsError, listing, matching, mostly, only_one, sample
from dataset_scripts.readers.items import ReadOptions
from dataset_scripts.readers.segments import refuse_segments
from dataset_scripts.tables.names import CAPTION_COLUMN, FILE_COLUMN, ID_COLUMN, is_media_name, plain, split_named
from dataset_scripts.tables.table import StoredArray, StoredMedia, Table

_MEDIA_ID = re.compile(r"(image|img|photo|video|clip)id")
_OWN_COLUMNS = {"id", "file", "captions"}
_OWN_EXTRAS = {"objects", "group", "context", "attributes"}


@dataclass
class Columns:
    file: str
    captions: list[str]
    id: str | None
    split: str | None
    group: str | None
    objects: str | None
    context: dict[str, str]  # The column of each fact, by the name that the user gave it.

    def by_role(self) -> dict[str, list[str]]:
        roles = vars(self).items()
        return {role: [names] if isinstance(names, str) else list(names) for role, names in roles if names}


def choose_columns(table: Table, options: ReadOptions) -> Columns:
    group = _named(table, options.group_column, "--group-column")
    objects = _named(table, options.objects_column, "--objects-column")
    split = _named(table, options.split_column, "--split-column")
    file = _named(table, options.file_column, "--file-column")
    captions = [found for name in options.caption_columns if (found := _named(table, name, "--caption-column"))]
    is_own = _OWN_COLUMNS <= set(table.columns) <= _OWN_COLUMNS | _OWN_EXTRAS and table.format == "datasets"
    if is_own and isinstance(facts := table.rows[0].get("context"), dict):
        context, taken = {name: name for name in facts}, ["context"]
    else:
        context = {name: named_column(table, name, "--context-column") for name in options.context_columns}
        taken = list(context.values())
        if both := set(taken) & set(captions):
            raise ValueError(f"{min(both)!r} holds the captions, so it cannot be a --context-column too.")
    free = [column for column in table.columns if column not in (objects, split, file, *captions, *taken)]
    if options.split_column is None:
        split = _split_column(table, [column for column in free if column != group])
    if options.objects_column is None:
        objects = next((column for column in free if plain(column) in ("objects", "objectlabels")), None)
    file = file or _file_column(table, [column for column in free if column not in (split, objects)])
    free = [column for column in free if column not in (file, split, objects)]
    captions = captions or caption_columns(table, [column for column in free if column != group], file)
    refuse_segments(table, file)
    id_column = None
    if is_own:
        # Rows that load_captions gave come back unchanged.
        id_column, group = "id", group or ("group" if "group" in free and options.group_column is None else None)
    elif mostly(table, file, _is_several):
        names = [column for column in free if _is_plain(table, column)]
        ids = [name for name in matching(names, ID_COLUMN) if _names_one_input(table, name, file)]
        id_column = min(ids, default=None)
    elif _holds_media(table, file):
        id_column = id_column_for(table, file, free)
    return Columns(file, captions, id_column, split, group, objects, context)


def id_column_for(table: Table, embedded: str, free: list[str]) -> str | None:
    """The column that names the inputs which another column holds."""
    names = [column for column in free if _is_plain(table, column)]
    found = matching(names, FILE_COLUMN) + matching(names, _MEDIA_ID)
    # A picture comes with a name, and an array does not.
    if mostly(table, embedded, lambda cell: isinstance(cell, StoredArray)):
        found += matching(names, ID_COLUMN)
    return next(iter(found), None)


def files_in(table: Table) -> list[str]:
    """For a table that need have no captions."""
    column = _file_column(table, table.columns)
    return [getattr(row.get(column), "path", None) or str(row.get(column)) for row in table.rows]


def _named(table: Table, name: str | None, flag: str) -> str | None:
    is_off = name == "none" and name not in table.columns and flag not in ("--file-column", "--caption-column")
    return None if name is None or is_off else named_column(table, name, flag)


def named_column(table: Table, name: str, flag: str) -> str:
    alike = [name] if name in table.columns else [column for column in table.columns if plain(column) == plain(name)]
    if len(alike) != 1:
        raise NoCaptionsError(f"{table.source} has no column {name!r} for {flag}. {listing(table)}")
    return alike[0]


def _file_column(table: Table, free: list[str]) -> str:
    with_files = [column for column in free if mostly(table, column, _is_file_name)]
    named, ids = matching(free, FILE_COLUMN), matching(free, ID_COLUMN)
    embedded = [column for column in free if _holds_media(table, column)]
    tiers = (
        matching(embedded, FILE_COLUMN),
        embedded,
        [column for column in named if column in with_files],
        [column for column in with_files if not mostly(table, column, _is_link)] if not named else [],
        named,
        with_files,
        matching(free, _MEDIA_ID),
        ids,
        ["1"] if "1" in free and "2" in table.columns else [],
    )
    return only_one(table, next(filter(None, tiers), []), "file names", "--file-column")


def _split_column(table: Table, free: list[str]) -> str | None:
    named = [column for column in free if plain(column) in ("split", "splits", "datasplit", "splitname")]
    by_content = [
        column
        for column in free
        if not CAPTION_COLUMN.fullmatch(plain(column))
        and (cells := sample(table, column))
        and all(isinstance(cell, str) and split_named(cell) for cell in cells)
        # A column of vehicles may say "train" throughout.
        and any(split_named(str(row.get(column))) in ("validation", "test") for row in table.rows)
    ]
    found = named or by_content
    return only_one(table, found, "splits", "--split-column") if found else None


def _holds_media(table: Table, column: str) -> bool:
    return mostly(table, column, lambda cell: isinstance(_first(cell), StoredMedia))


def _is_plain(table: Table, column: str) -> bool:
    return mostly(table, column, lambda cell: isinstance(cell, str | int))


def _is_file_name(cell: Any) -> bool:
    return isinstance(name := _first(cell), str) and is_media_name(name.strip())


def _first(cell: Any) -> Any:
    cell = unpacked(cell)
    return cell[0] if isinstance(cell, list) and cell else cell


def _is_several(cell: Any) -> bool:
    return isinstance(cell := unpacked(cell), list) and len(cell) > 1


def _names_one_input(table: Table, column: str, file_column: str) -> bool:
    """An id that numbers rows would make each caption an input of its own."""
    pairs = {(str(row.get(column)), str(row.get(file_column))) for row in table.rows}
    return len(pairs) == len({name for name, _ in pairs}) == len({files for _, files in pairs})


def _is_link(cell: Any) -> bool:
    return isinstance(cell, str) and "://" in cell

"""A table's rows as items, whether its captions come a row each or as a list, and its inputs as files or features."""

import json
import logging
import os
import re
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dataset_scripts.readers.columns import (
    Columns,
    NoCaptionsError,
    choose_columns,
    files_in,
    in_one_language,
    language_column,
)
from dataset_scripts.readers.format import AnnotationFile, Format
from dataset_scripts.readers.items import Annotations, Item, ReadOptions
from dataset_scripts.readers.marks import Mark, TableMarks, mark_column, report_marked
from dataset_scripts.readers.media_search import MediaSearch
from dataset_scripts.readers.shops import with_first_pictures, with_plain_descriptions
from dataset_scripts.schema import ATTRIBUTES, MODEL_CAPTIONS, Locator, cells_of
from dataset_scripts.tables.arrow import stored_array
from dataset_scripts.tables.names import FILE_COLUMN, plain, some, without_caption_number
from dataset_scripts.tables.table import (
    StoredArray,
    StoredMedia,
    Table,
    as_list,
    captions_in,
    cell_text,
    checked_text,
    errors_at,
    from_records,
    objects_in,
    split_in,
    unpacked,
)

logger = logging.getLogger(__name__)

_WRITTEN_NUMBERS = re.compile(r"\[[\s\[]*-?\d")
_ARRAY_FILE = re.compile(r"(?!\w+://).+\.np[yz]", re.IGNORECASE)


class AnyTable(Format):
    name = "table"
    outranks_tables = False  # Only reading a table shows whether it holds captions.

    def recognises(self, file: AnnotationFile) -> bool:
        return True

    def read(self, file: AnnotationFile) -> Annotations:
        part = read_rows(file.table, file.options, file.path.parent)
        marks = TableMarks(file.path)
        report_marked(file.path, sum(item.set_apart(partial(marks.authors, item.file)) for item in part.items))
        return part


def read_rows(table: Table, options: ReadOptions, folder: Path) -> Annotations:
    if not table.rows:
        raise NoCaptionsError(f"{table.source} has no rows. It needs a file name and a caption in each.")
    _unify_keys(table)
    _repair_flickr30k(table)
    has_both_kinds = {"captions", MODEL_CAPTIONS} <= set(table.columns) and MODEL_CAPTIONS not in options.named_columns
    if has_both_kinds:
        table.columns.remove(MODEL_CAPTIONS)
    columns = choose_columns(table, with_feature_column(table, options, folder))
    roles = columns.by_role()
    if language := language_column(table):
        table = in_one_language(table, language, options.data_config, columns.file)
        if options.data_config:
            roles["language"] = [language]
    table = with_first_pictures(table, columns.file)
    table = with_plain_descriptions(table, columns.file, [*columns.captions, *columns.context.values()])

    items = _items_in(table, columns, has_both_kinds)
    unsplit = [item.id for item in items if not item.split]
    if 0 < len(unsplit) < len(items):
        logger.warning("%s: %d items have no split, and will train: %s.", table.source, len(unsplit), some(unsplit, 3))
    object_names = table.class_names.get(columns.objects or "", [])
    return Annotations(table.source, table.format, folder, items, roles, object_names, first_rows=table.rows[:100])


def _items_in(table: Table, columns: Columns, has_both_kinds: bool) -> list[Item]:
    marks, marked = mark_column(table), 0
    others = [name for name in table.columns if name not in (columns.file, *columns.captions, columns.split, marks)]
    if table.format == "datasets" and {"id", "file", "captions", ATTRIBUTES} <= set(table.columns):
        others = [ATTRIBUTES]  # Rows that load_captions gave come back unchanged.
    by_file: dict[tuple[str, str], list[Item]] = {}
    for index, row in enumerate(table.rows):
        try:
            item = item_in(row, columns)
            if item is None:
                continue
            if has_both_kinds:
                item.model_captions = captions_in(row.get(MODEL_CAPTIONS))
            if others:
                item.attributes = cells_of(row, others)
            if marks:
                marked += _set_marked_apart(item, row, columns, Mark.parse(row.get(marks)))
            _add(by_file.setdefault((item.id, item.file), []), item)
        except ValueError as error:
            raise ValueError(f"{table.where(index)}: {error}.") from None
    report_marked(table.source, marked)
    return [item for same_file in by_file.values() for item in same_file]


def read_samples(samples: list[dict], source: str, kind: str, options: ReadOptions, folder: Path) -> Annotations:
    """Each has its `media`, and may have the captions of a `txt` file and the content of a `json` file."""
    records = []
    for sample in samples:
        fields = sample.pop("json", {})
        if not isinstance(fields, dict):
            fields = {"captions": fields}
        records.append(fields | sample)
    table = from_records(source, kind, enumerate(records, start=1), "sample")
    table.columns = [name for name in table.columns if name == "media" or not FILE_COLUMN.fullmatch(plain(name))]
    captions = options.caption_column or ("txt" if "txt" in table.columns else None)
    return read_rows(table, replace(options, file_column="media", caption_column=captions), folder)


def _unify_keys(table: Table) -> None:
    """JSON records from two hands may spell one key in two ways, though never both in one record."""
    spellings: dict[str, list[str]] = {}
    for column in table.columns:
        spellings.setdefault(plain(column), []).append(column)
    for first, *others in spellings.values():
        if others and all(sum(name in row for name in (first, *others)) <= 1 for row in table.rows):
            table.rows = [{first if key in others else key: cell for key, cell in row.items()} for row in table.rows]
            table.columns = [column for column in table.columns if column not in others]


def _repair_flickr30k(table: Table) -> None:
    """One line of its results.csv lacks the separator between its number and its caption."""
    if table.columns == ["image_name", "comment_number", "comment"]:
        for row in table.rows:
            if len(row) == 2 and (match := re.fullmatch(r"\d+\s+(.+)", str(row.get("comment_number")))):
                row["comment"] = match[1]


def item_in(row: dict[str, Any], columns: Columns) -> Item | None:
    captions = [caption for column in columns.captions for caption in captions_in(row.get(column))]
    cell = unpacked(row.get(columns.file))
    views = [(name, file) for name, file in map(_name_and_file, as_list(cell)) if file]
    if not views:
        if captions:
            raise ValueError(f"the caption {captions[0]!r:.60} has no file in column {columns.file!r}; fill it in")
        return None
    name, file = " + ".join(name for name, _ in views), views[0][1]
    if columns.id:
        name = cell_text(row.get(columns.id)) or name
    if isinstance(cell, StoredArray):
        file = str(Locator(name, Path(file), is_own_file=True))
    item = Item(checked_text(name), checked_text(file), captions)
    if len(views) > 1:
        item.views = [checked_text(file) for _, file in views]
    if columns.split:
        item.split = split_in(row.get(columns.split))
    if columns.objects:
        item.objects = objects_in(row.get(columns.objects))
    if columns.group:
        item.group = checked_text(cell_text(row.get(columns.group))) or None
    if columns.context:
        item.context = _facts(row, columns.context)
    return item


def _facts(row: dict[str, Any], columns: dict[str, str]) -> dict[str, str]:
    if isinstance(row.get("context"), dict) and columns.keys() <= row["context"].keys():
        row = row["context"]
    cells = {name: as_list(row.get(column)) for name, column in columns.items()}
    return {name: checked_text(", ".join(map(cell_text, parts))) for name, parts in cells.items()}


def _set_marked_apart(item: Item, row: dict[str, Any], columns: Columns, mark: Mark | None) -> int:
    """Captions that a person wrote or changed stay. Returns how many are still the model's."""
    if mark is None:
        return 0
    # A chat model may write what reads as a list of captions.
    whole_cells = [cell for cell in map(row.get, columns.captions) if isinstance(cell, str) and mark.covers(cell)]
    unchanged = [caption for cell in whole_cells for caption in captions_in(cell)]
    count = item.set_apart(lambda caption: caption in unchanged or mark.covers(caption))
    # `caption` repeats the best of the candidates, unless a person has corrected it.
    if columns.captions == ["candidates"] and not mark.covers(best := cell_text(row.get("caption"))):
        item.captions += [caption for caption in captions_in(best) if caption not in item.captions]
    return count


def _name_and_file(cell: Any) -> tuple[str, str]:
    if isinstance(cell, StoredMedia):
        return cell.name, cell.path
    name = without_caption_number(cell_text(cell))
    return name, name


def _add(same_file: list[Item], item: Item) -> None:
    """A file has one item for each split that names it. A split, group or labels need be on one of its rows only."""
    alike = (other for other in same_file if other.context == item.context)  # Other facts make another input.
    known = next((other for other in alike if other.split == item.split or not (other.split and item.split)), None)
    if known is None:
        same_file.append(item)
        return
    if known.group and item.group and known.group != item.group:
        raise ValueError(f"{item.id} is in the groups {known.group!r} and {item.group!r}; give it one")
    known.absorb(item)
    if item.objects is not None:
        # Labels repeated beside each caption are the same instances.
        known.objects = list((Counter(known.objects) | Counter(item.objects)).elements())


def with_feature_column(table: Table, options: ReadOptions, folder: Path) -> ReadOptions:
    """A column `features` may hold the inputs: arrays, or the names of .npy or .npz files.

    It becomes the file column, unless the table has pictures or other features are named.
    """
    wanted = {"features", plain(options.file_column or "features")}
    for column in [column for column in table.columns if plain(column) in wanted and _holds_features(table, column)]:
        if not _is_input(table, column, options, folder):
            table.columns.remove(column)
            continue
        for index, row in enumerate(table.rows):
            with errors_at(table.where(index)):
                row[column] = _stored(row.get(column), Path(options.media or folder))
        options = replace(options, file_column=column)
    return options


def _is_input(table: Table, column: str, options: ReadOptions, folder: Path) -> bool:
    if options.file_column is not None:
        return plain(options.file_column) == plain(column)
    if options.features:
        return False
    has_pictures = _has_pictures(table, column, options, folder)
    inputs = f"its files, not its {column!r}" if has_pictures else f"the features in column {column!r}"
    logger.info("%s: the inputs are %s. --file-column names another column.", table.source, inputs)
    return not has_pictures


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
    search = MediaSearch(folder, options.media_folder, folder)
    try:
        return any(os.path.exists(search.find(name, None)) for name in files_in(others)[:100])  # noqa: PTH110
    except NoCaptionsError:
        return False


def _stored(cell: Any, folder: Path) -> StoredArray | None:
    if isinstance(cell, StoredArray) or cell in (None, ""):
        return cell or None
    if isinstance(cell, str) and _ARRAY_FILE.fullmatch(name := cell.strip()):
        return StoredArray(name[:-4], str((folder / name.replace("\\", "/")).absolute()))
    try:
        return stored_array(json.loads(cell) if isinstance(cell, str) else cell)
    except (json.JSONDecodeError, RecursionError):
        raise ValueError(f"{cell!r:.60} is no list of numbers; write it with json.dumps, or use Parquet") from None

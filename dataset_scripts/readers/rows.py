"""A table's rows as items, whether its captions come a row each or as a list."""

import logging
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from dataset_scripts.attributes import cells_of
from dataset_scripts.readers.cells import captions_in, objects_in, split_in, unpacked
from dataset_scripts.readers.columns import Columns, choose_columns
from dataset_scripts.readers.feature_column import with_feature_column
from dataset_scripts.readers.format import AnnotationFile, Format
from dataset_scripts.readers.guessing import NoCaptionsError
from dataset_scripts.readers.items import Item, Part, ReadOptions, attributes_of_both
from dataset_scripts.readers.languages import in_one_language, language_column
from dataset_scripts.readers.marks import Mark, mark_column, report_marked
from dataset_scripts.readers.shops import with_first_pictures, with_plain_descriptions
from dataset_scripts.readers.table_marks import set_marked_apart
from dataset_scripts.stored_features.locators import Locator
from dataset_scripts.tables.names import FILE_COLUMN, plain, some, without_caption_number
from dataset_scripts.tables.table import StoredArray, StoredMedia, Table, cell_text, checked_text, from_records

logger = logging.getLogger(__name__)


class AnyTable(Format):
    name = "table"
    outranks_tables = False  # Only reading a table shows whether it holds captions.

    def recognises(self, file: AnnotationFile) -> bool:
        return True

    def read(self, file: AnnotationFile) -> Part:
        part = read_rows(file.table, file.options, file.path.parent)
        set_marked_apart(file.path, part.items)
        return part


def read_rows(table: Table, options: ReadOptions, folder: Path) -> Part:
    if not table.rows:
        raise NoCaptionsError(f"{table.source} has no rows. It needs a file name and a caption in each.")
    _unify_keys(table)
    has_both_kinds = {"captions", "model_captions"} <= set(table.columns)
    has_both_kinds &= "model_captions" not in options.named_columns
    if has_both_kinds:
        table.columns = [column for column in table.columns if column != "model_captions"]
    columns = choose_columns(table, with_feature_column(table, options, folder))
    if language := language_column(table):
        table = in_one_language(table, language, options.data_config, columns.file)
    texts = [*columns.captions, *columns.context.values()]
    table = with_plain_descriptions(with_first_pictures(table, columns.file), columns.file, texts)
    marks, marked = mark_column(table), 0
    others = [name for name in table.columns if name not in (columns.file, *columns.captions, columns.split, marks)]
    if table.format == "datasets" and {"id", "file", "captions", "attributes"} <= set(table.columns):
        others = ["attributes"]  # Rows that load_captions gave come back unchanged.
    items: dict[tuple[str, str], list[Item]] = {}
    for index, row in enumerate(table.rows):
        try:
            if item := item_in(_repaired(row, table), columns):
                item.model_captions = captions_in(row.get("model_captions")) if has_both_kinds else ()
                item.attributes = cells_of(row, others) if others else None
                if marks and (mark := Mark.parse(row.get(marks))):
                    item.captions, by_model = _by_author(row, columns, mark)
                    item.model_captions = [*item.model_captions, *by_model]
                    marked += len(by_model)
                _add(items.setdefault((item.id, item.file), []), item)
        except ValueError as error:
            raise ValueError(f"{table.where(index)}: {error}.") from None
    report_marked(table.source, marked)
    found = [item for same_file in items.values() for item in same_file]
    unsplit = [item.id for item in found if not item.split]
    if 0 < len(unsplit) < len(found):
        logger.warning("%s: %d items have no split, and will train: %s.", table.source, len(unsplit), some(unsplit, 3))
    names = table.class_names.get(columns.objects or "", [])
    chosen = {"language": [language]} if language and options.data_config else {}
    return Part(
        table.source, table.format, folder, found, columns.by_role() | chosen, names, first_rows=table.rows[:100]
    )


def read_samples(samples: list[dict[str, Any]], source: str, kind: str, options: ReadOptions, folder: Path) -> Part:
    """Each has its `media`, and may have the captions of a `txt` file and the content of a `json` file."""
    records = [
        {**(fields if isinstance(fields := sample.get("json", {}), dict) else {"captions": fields})}
        | {name: sample[name] for name in ("media", "txt") if name in sample}
        for sample in samples
    ]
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


def _repaired(row: dict[str, Any], table: Table) -> dict[str, Any]:
    """One line of Flickr30k's results.csv lacks the separator between its number and its caption."""
    if len(row) == 2 and table.columns == ["image_name", "comment_number", "comment"]:
        match = re.fullmatch(r"\d+\s+(.+)", str(row.get("comment_number")))
        return {**row, "comment": match[1]} if match else row
    return row


def item_in(row: dict[str, Any], columns: Columns) -> Item | None:
    captions = [caption for column in columns.captions for caption in captions_in(row.get(column))]
    cell = unpacked(row.get(columns.file))
    views = [view for part in (cell if isinstance(cell, list) else [cell]) if (view := _name_and_file(part))[1]]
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
    is_nested = isinstance(row.get("context"), dict) and columns.keys() <= row["context"].keys()
    cells = {name: (row["context"] if is_nested else row).get(column) for name, column in columns.items()}
    lists = {name: cell if isinstance(cell, list) else [cell] for name, cell in cells.items()}
    return {name: checked_text(", ".join(map(cell_text, parts))) for name, parts in lists.items()}


def _by_author(row: dict[str, Any], columns: Columns, mark: Mark) -> tuple[list[str], list[str]]:
    """The row's captions that a person wrote or changed, and those that are still the model's."""
    by_person: list[str] = []
    by_model: list[str] = []
    for cell in map(row.get, columns.captions):
        # A chat model may write what reads as a list of captions.
        is_unchanged = isinstance(cell, str) and mark.covers(cell)
        for caption in captions_in(cell):
            (by_model if is_unchanged or mark.covers(caption) else by_person).append(caption)
    # `caption` repeats the best of the candidates, unless a person has corrected it.
    if columns.captions == ["candidates"] and not mark.covers(best := cell_text(row.get("caption"))):
        by_person += [caption for caption in captions_in(best) if caption not in by_person]
    return by_person, by_model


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
    known.captions += item.captions
    if item.model_captions:
        known.model_captions = [*known.model_captions, *item.model_captions]
    known.split, known.group = known.split or item.split, known.group or item.group
    known.attributes = attributes_of_both(known, item)
    if item.objects is not None:
        # Labels repeated beside each caption are the same instances.
        known.objects = list((Counter(known.objects) | Counter(item.objects)).elements())

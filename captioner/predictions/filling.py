"""A user's table, written again with its empty captions filled in.

Only a blank cell is filled: one that holds a formula or markup, or is merged with other rows, stays. `--resume` goes on
in the output and keeps your corrections there. A table in an old code page is never converted, and takes letters
outside ASCII only if `--encoding` names it. File names and facts that come from formulas must have been calculated and
saved by a spreadsheet. In LibreOffice, press Ctrl+Shift+F9 to calculate a filled workbook.

A shop would show the `'` that guards a formula. So in a table of WooCommerce or Shopify, such a leading sign is written
as HTML in a description, and after a space elsewhere. Shopify's rows for further pictures get only their alt text.
"""

import logging
import tempfile
import time
import zipfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from caption_metrics.facts import Facts, fact_columns
from captioner.predictions.user_files import UserFile, is_free
from dataset_scripts.readers.annotations import refuse_links_with_one_file
from dataset_scripts.readers.columns import Columns, choose_columns, matching, only_one
from dataset_scripts.readers.items import Item, ReadOptions
from dataset_scripts.readers.marks import Mark, TableMarks, add_table_marks, mark_column
from dataset_scripts.readers.media_search import MediaSearch
from dataset_scripts.readers.rows import item_in
from dataset_scripts.readers.shops import rows_without, shop_cell_writer, with_first_pictures, with_plain_descriptions
from dataset_scripts.schema import by_column, cells_of
from dataset_scripts.tables.editing import DelimitedEditor, Editor, WorkbookEditor
from dataset_scripts.tables.names import CAPTION_COLUMN, is_link, plain, some
from dataset_scripts.tables.reading import read_table
from dataset_scripts.tables.table import Table, captions_in, text_cell

logger = logging.getLogger(__name__)

_TEXT_SUFFIXES, _WORKBOOK_SUFFIXES = (".csv", ".tsv", ".tab", ".txt"), (".xlsx", ".xlsm")
_LEAST_SECONDS_BETWEEN_SAVES = 5


def require_fillable(source: Path, target: Path) -> None:
    kind = source.suffix.lower()
    if not source.is_file() or kind not in _TEXT_SUFFIXES + _WORKBOOK_SUFFIXES:
        raise ValueError(
            f"--data {source} is no CSV or XLSX file. Save the table as one, or name pictures without --data."
        )
    if target.suffix.lower() != kind:
        raise ValueError(f"{target}: the table keeps its format, so --output must be a file that ends in {kind}.")


class TableToFill:
    """`inputs` has a picture and its facts for each row that needs a caption, under the row's place.

    A resumed run fills in the output, so that corrections made there stay.
    """

    def __init__(self, source: Path, output: UserFile, options: ReadOptions, resume: bool, model: str) -> None:
        self._output, self._options, self._model = output, options, model
        is_resumed = resume and output.path.exists()
        self._path = output.path if is_resumed else source
        given = self._read(source)
        self._table = self._read(self._path) if is_resumed else given
        self._columns = _columns_to_fill(given, options)
        self._column = self._columns.captions[0]
        self._items = _items_in(self._table, self._columns)
        if is_resumed:
            self._require_resumable(given)

        self._editor = self._open_editor()
        guard = text_cell if isinstance(self._editor, DelimitedEditor) else str
        self._as_cell = shop_cell_writer(self._table, self._columns.file, self._column) or guard
        empty = self._rows_to_fill()
        self._require_safe_edit(set(empty))
        self.inputs: dict[str, dict[str, Any]] = {}
        self._rows: dict[str, list[int]] = defaultdict(list)
        self._find_inputs(empty, source.absolute().parent)

        self._captions: dict[int, str] = {}
        self._cells: dict[int, str] = {}  # The captions, as the table holds them.
        self._unsaved: list[tuple[str, Mark]] = []
        self._next_save = time.monotonic() + _LEAST_SECONDS_BETWEEN_SAVES
        advice = "" if empty or options.caption_column else " --caption-column names another."
        logger.info(
            "%s: column %r is empty in %d rows with a picture.%s", self._table.source, self._column, len(empty), advice
        )

    def _read(self, path: Path, encoding: str | None = None) -> Table:
        options = self._options
        return read_table(path, encoding or options.encoding, options.sheet, options.named_columns)

    def _require_resumable(self, source: Table) -> None:
        """The output may have gained rows and corrections, but must lack nothing that the source has."""
        output, marks = self._table, TableMarks(self._path)
        authors = {
            row: {model for caption in item.captions for model in marks.authors(item.file, caption)}
            for row, item in self._items.items()
        }

        def others(row: dict[str, Any]) -> frozenset[tuple[str, str]]:
            return frozenset((name, cell) for name, cell in row.items() if cell and name != self._column)

        places: dict[frozenset[tuple[str, str]], list[int]] = defaultdict(list)
        for index in reversed(range(len(output.rows))):
            places[others(output.rows[index])].append(index)
        for index, row in enumerate(source.rows):
            if output.columns != source.columns or not places[others(row)]:
                raise ValueError(
                    f"{self._path}: it cannot be resumed, as more than its captions differs from "
                    f"{source.where(index)}. Give it as --data, or choose another --output."
                )
            place = places[others(row)].pop()
            typed, kept = row.get(self._column), output.rows[place].get(self._column, "")
            if not typed or typed == kept:
                continue
            if is_free(kept) or authors.get(place):
                raise ValueError(
                    f"{source.where(index)} has a caption that {output.where(place)} lacks. Copy it there, and run "
                    "the command again."
                )
            logger.info("%s keeps its own caption, and not that of %s.", output.where(place), source.where(index))
        if any(models and self._model not in models for models in authors.values()):
            raise ValueError(
                f"{self._path}: it cannot be resumed, as another model or prompt wrote it. Give the same ones as "
                "then, or give it as --data with another --output."
            )

    def _open_editor(self) -> Editor:
        if self._table.format.endswith("-separated table"):
            return DelimitedEditor(self._path, self._table, self._column, self._options.encoding)
        needed = [self._columns.file, *self._columns.context.values()]
        try:
            return WorkbookEditor(self._path, self._table, self._column, needed)
        except (zipfile.BadZipFile, LookupError):
            raise ValueError(f"{self._path} is not what its name says. Save it as CSV or XLSX.") from None

    def _rows_to_fill(self) -> list[int]:
        """The cell itself must be blank. One that shows no words, such as a video in HTML, is still a person's."""
        table = self._table
        closed = self._editor.computed | rows_without(table, self._columns.file, self._column)
        blank = [row for row in self._items if is_free(table.rows[row].get(self._column, "")) and row not in closed]
        if merged := [str(table.places[row]) for row in blank if row in self._editor.merged]:
            logger.warning(
                "%s: rows %s get no caption, as their cell is merged with others. Unmerge those, and fill the table "
                "again.",
                *(table.source, some(merged, 10)),
            )
        return [row for row in blank if row not in self._editor.merged]

    def _require_safe_edit(self, empty: set[int]) -> None:
        """Before any work: with trial captions in it, the table must read back as it should."""
        text, table = 'a "trial", of; two', self._table
        found = []
        with tempfile.TemporaryDirectory() as folder, suppress(ValueError):
            trial = Path(folder, self._path.name)
            trial.write_bytes(self._editor.content_with(dict.fromkeys(empty, text)))
            found = self._read(trial, getattr(self._editor, "encoding", None)).rows
        expected = [row | {self._column: text} if index in empty else row for index, row in enumerate(table.rows)]
        if list(map(_filled_cells, found)) != list(map(_filled_cells, expected)):
            raise ValueError(
                f"{table.source} quotes or merges its cells in a way that is not safe to edit. Save it again."
            )

    def _find_inputs(self, rows: list[int], folder: Path) -> None:
        search = MediaSearch(folder, Path(self._options.media).absolute() if self._options.media else None, None)
        find = cache(lambda file: search.find(file, None))
        links = [item.file for item in self._items.values() if is_link(item.file)]
        refuse_links_with_one_file([Item(link, find(link), []) for link in links])
        names: dict[tuple[str, ...], str] = {}  # Rows with the same picture and facts share a caption.
        for row in rows:
            item = self._items[row]
            name = names.setdefault((item.file, *(item.context or {}).values()), f"{self._table.where(row)}, {item.id}")
            self.inputs[name] = {"file": find(item.file), "context": item.context}
            self._rows[name].append(row)

    def write(self, name: str, caption: str) -> None:
        cell = self._as_cell(caption)
        self._editor.require_writable(cell)
        mark = Mark.of(self._model, dict.fromkeys([caption, cell, *captions_in(caption)]))
        for row in self._rows[name]:
            self._captions[row], self._cells[row] = caption, cell
            self._unsaved.append((self._items[row].file, mark))
        if time.monotonic() > self._next_save:
            self.save()

    def save(self) -> None:
        """The marks come first, so that no kill leaves a caption without one."""
        began = time.monotonic()
        with self._output.explained():
            add_table_marks(self._output.path, self._unsaved)
        self._output.replace(self._editor.content_with(self._cells))
        self._unsaved, now = [], time.monotonic()
        self._next_save = now + max(_LEAST_SECONDS_BETWEEN_SAVES, 20 * (now - began))

    def report_contradictions(self, learnt_columns: Sequence[str]) -> None:
        """Counts the new captions that name another value of a column than their row has."""
        if not self._captions:
            return
        table, rows = self._table, list(self._captions)
        others = [name for name in table.columns if name not in (self._columns.file, self._column)]
        cells = [cells_of(row, others) for row in table.rows]
        given = [self._items[row].captions if row in self._items else [] for row in range(len(cells))]
        written = [[self._captions[row]] if row in self._captions else [] for row in range(len(cells))]
        names = fact_columns(cells, given, written)
        names += [name for name in others if name not in names and plain(name) in map(plain, learnt_columns)]
        found = zip(rows, Facts(by_column(cells, names)).wrong(list(self._captions.values()), rows), strict=True)
        if wrong := {row: findings for row, findings in found if findings}:
            counts = Counter(name for findings in wrong.values() for name in findings)
            name, finding = next(iter(wrong[min(wrong)].items()))
            logger.warning(
                "%s of the %s new captions contradict their own row (%s). The first is %s: it says %r, and its %s is "
                '%r. To correct them, give the filled table to `captioner review`, and choose "Against their row".',
                *(f"{len(wrong):,}", f"{len(rows):,}", ", ".join(f"{one}: {counts[one]:,}" for one in counts)),
                *(f"{table.unit} {table.places[min(wrong)]}", finding.others[0], name, finding.value),
            )


def _filled_cells(row: dict[str, Any]) -> dict[str, Any]:
    return {name: cell for name, cell in row.items() if cell}


def _columns_to_fill(table: Table, options: ReadOptions) -> Columns:
    """Of several columns that are named for captions, it is the one with gaps."""
    if not table.rows:
        raise ValueError(f"{table.source} has no rows. It needs a file name in each.")
    if mark_column(table):
        raise ValueError(
            f"{table.source} is a table that `captioner caption` wrote. Go on with --resume, without --data."
        )
    options = replace(options, split_column="none", objects_column="none")
    if not options.caption_column:
        facts = set(map(plain, options.context_columns))
        named = [column for column in matching(table.columns, CAPTION_COLUMN) if plain(column) not in facts]
        if named:
            file = choose_columns(table, replace(options, caption_column=tuple(named))).file
            gapped = [column for column in named if _has_gaps(table, file, column)]
            options = replace(options, caption_column=only_one(table, gapped or named[:1], "gaps", "--caption-column"))
        else:
            only_one(table, [], "captions to fill in", "--caption-column")
    return choose_columns(table, options)


def _has_gaps(table: Table, file_column: str, column: str) -> bool:
    blank = {index for index, row in enumerate(table.rows) if row.get(file_column) and not row.get(column)}
    return bool(blank - rows_without(table, file_column, column))


def _items_in(table: Table, columns: Columns) -> dict[int, Item]:
    texts = [*columns.captions, *columns.context.values()]
    table, items = with_plain_descriptions(with_first_pictures(table, columns.file), columns.file, texts), {}
    for index, row in enumerate(table.rows):
        try:
            if row.get(columns.file) and (item := item_in(row, columns)):
                items[index] = item
        except ValueError as error:
            raise ValueError(f"{table.where(index)}: {error}.") from None
    return items

"""Delimited text and the sheets of workbooks as grids of text, and where a grid's header is."""

import csv
import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from dataset_scripts.tables.names import (
    has_media_suffix,
    is_caption_column,
    is_input_column,
    is_media_name,
    plain,
    some,
)
from dataset_scripts.tables.table import MAX_CAPTION_CHARACTERS, Table, cell_text, check_width, unguarded

_SEPARATORS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "pipe"}

MAX_WORKBOOK_BYTES = 500_000_000
MAX_SHEET_CELLS = 20_000_000

_FILLED_CELL = re.compile(rb"""<(?:\w+:)?c\s[^<>]*?\br=["']([A-Z]{1,7})(\d{1,10})["'][^<>]*(?<!/)>""")

NumberedRows = list[tuple[int, list[str]]]

_ROWS_SEARCHED = 50


def read_delimited(text: str, source: str, expected: Collection[str]) -> Table:
    """Finds the separator, and whether quotes are syntax or text. A row's place is the line on which it starts."""
    if declared := re.match(r'"?sep=([\t,;|])"?[\t,;|]*(?=\n)', text, re.IGNORECASE):
        separator, text = declared[1], text[declared.end() :]
    else:
        separator = max(_SEPARATORS, key=lambda candidate: _fit(text[:100_000], candidate, expected))
    quote = "'" if re.match(rf"\s*'[^'\n]*' *{re.escape(separator)} *'", text) else '"'
    try:
        rows = _parse(text, source, separator, quotechar=quote)
        _refuse_swallowed_rows(rows, source, separator)
    except ValueError:
        # Tab- and pipe-separated files are often written with no quoting, and then a caption may start with a quote.
        if separator not in "\t|":
            raise
        rows = _parse(text, source, separator, quoting=csv.QUOTE_NONE)
        filled = [row for _, row in rows if any(row)]
        if any(len(row) < 2 for row in filled[_find_header(filled, expected)[0] :]):
            raise
    return _table_of(rows, source, f"{_SEPARATORS[separator]}-separated table", "line", expected)


def separator_of(format_name: str) -> str:
    return next(separator for separator, name in _SEPARATORS.items() if format_name.startswith(name))


def _fit(start: str, separator: str, expected: Collection[str]) -> tuple[float, ...]:
    """How much the text looks like a table with this separator: known headers, whole file names, even rows."""
    reader = csv.reader(io.StringIO(start), delimiter=separator, skipinitialspace=True)
    rows = [cells for row in islice(reader, 4 * _ROWS_SEARCHED) if any(cells := [cell.strip() for cell in row])]
    if not rows:
        return (0, 0, 0)
    first, known = _find_header(rows, expected)
    width = len(rows[first])
    if width < 2:
        return (0, 0, 0)
    return (known, sum(map(_names_media, rows)) / len(rows), sum(len(row) == width for row in rows) / len(rows))


def _parse(text: str, source: str, separator: str, **quoting: Any) -> NumberedRows:
    reader = csv.reader(_lines(text), delimiter=separator, skipinitialspace=True, strict=True, **quoting)
    rows = []
    line = 1
    try:
        for row in reader:
            rows.append((line, [unguarded(cell).strip() for cell in row]))
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise ValueError(
                f"{source}, line {line}: a cell is longer than {csv.field_size_limit():,} characters, and the limit "
                f"for a caption is {MAX_CAPTION_CHARACTERS:,}. Shorten it, or close the quote that opens it."
            ) from None
        raise _bad_quote(source, line) from None
    return rows


def _lines(text: str) -> Iterator[str]:
    # StringIO would hold a second copy at four bytes a character.
    return (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))


def _refuse_swallowed_rows(rows: NumberedRows, source: str, separator: str) -> None:
    """Two stray quotes make valid CSV in which the rows between them are one caption."""
    for line, row in rows:
        for cell in row:
            if "\n" in cell:
                later_lines = [part.split(separator) for part in cell.split("\n")[1:]]
                if any(len(parts) > 1 and has_media_suffix(parts[0].strip()) for parts in later_lines):
                    raise _bad_quote(source, line)


def _bad_quote(source: str, line: int) -> ValueError:
    return ValueError(
        f"{source}, line {line}: a quote opens a cell but does not close at its end. "
        'Put the whole cell in quotes and double those inside it: "a ""stop"" sign".'
    )


def read_sheet(path: Path, sheet: str | None, expected: Collection[str]) -> Table:
    """The sheet asked for, or the only one that holds captions."""
    try:
        _check_size(path)
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        if sheet is not None and sheet not in book.sheet_names:
            raise ValueError(f"{path} has no sheet {sheet!r}. Its sheets are: {some(book.sheet_names, 30)}.")
        visible = [entry.name for entry in book.sheets_metadata if entry.visible == SheetVisibleEnum.Visible]
        sheets = {name: _rows(book.get_sheet_by_name(name)) for name in (visible if sheet is None else [sheet])}
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(
            f"{path} cannot be read as a workbook ({error}). Unpack it if it is an archive; otherwise save it again."
        ) from None
    known = {name: _find_header([row for _, row in rows], expected)[1] for name, rows in sheets.items() if rows}
    best = [name for name in known if known[name] == max(known.values())]
    if not best:
        raise ValueError(f"{path} has no cells. It needs a column of file names and a column of captions.")
    if len(best) > 1:
        raise ValueError(
            f"{path} has several sheets that may hold the captions: {some(best, 30)}. Choose with --sheet."
        )
    table = _table_of(sheets[best[0]], f"{path}, sheet {best[0]!r}", "workbook", "row", expected)
    return replace(table, sheet=best[0])


def _check_size(path: Path) -> None:
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        parts = [entry for entry in archive.infolist() if entry.filename.endswith(".xml")]
        if sum(entry.file_size for entry in parts) > MAX_WORKBOOK_BYTES:
            raise ValueError(f"{path} unpacks to more than the limit of {MAX_WORKBOOK_BYTES:,} bytes. Save it as CSV.")
        for entry in parts:
            # A sheet is read as a full grid, so one stray cell far away could take all memory.
            height = width = 0
            for cell in _FILLED_CELL.finditer(archive.read(entry) if "worksheets/" in entry.filename else b""):
                height, width = max(height, int(cell[2])), max(width, column_number(cell[1]))
                if height * width > MAX_SHEET_CELLS:
                    raise ValueError(
                        f"{path}: with cell {(cell[1] + cell[2]).decode('ascii')}, a sheet spans more than the limit "
                        f"of {MAX_SHEET_CELLS:,} cells. Delete stray cells, or save it as CSV."
                    )


@cache
def column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))


def _rows(sheet: CalamineSheet) -> NumberedRows:
    grid = [[cell_text(cell) for cell in row] for row in sheet.to_python(skip_empty_area=False)]
    # A file name merged down beside its captions belongs to each of those rows.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in grid[top + 1 : bottom + 1]:
            if left < len(row) and any(row):
                row[left] = grid[top][left]
    return [(number, row) for number, row in enumerate(grid, start=1) if any(row)]


def _find_header(rows: Sequence[list[str]], expected: Collection[str]) -> tuple[int, int]:
    """Where the table starts, and how many kinds of known name (0 to 2) that row holds. No row may be blank."""
    rows = rows[:_ROWS_SEARCHED]
    wanted = {plain(name) for name in expected if not name.isdigit()}
    first_data = next((index for index, row in enumerate(rows) if _names_media(row)), len(rows))
    # A title may name one file.
    second_data = next((index for index in range(first_data + 1, len(rows)) if _names_media(rows[index])), len(rows))
    known = [0 if _names_media(row) else _known_names(row, wanted) for row in rows[:second_data]]
    if 2 in known:
        start = known.index(2)
        # A title such as "Images, captions" looks like a header too.
        while known[start + 1 : start + 2] == [2] and rows[start + 1] != rows[start]:
            start += 1
        return start, 2
    # A title fills fewer cells than the table under it.
    filled = [sum(map(bool, row)) for row in rows]
    usual = Counter(count for count in filled if count > 1).most_common(1)
    full = [index for index, count in enumerate(filled) if usual and count >= usual[0][0]]
    if first_data < len(rows):
        start = first_data - 1 if first_data - 1 in full and not _is_data(rows[first_data - 1]) else first_data
        start = next((index for index in full if index < start and known[index]), start)
        if start == first_data:
            start = min([start, *full])
    else:
        start = full[0] if full else 0
    return start, known[start] if start < len(known) else 0


def _known_names(row: list[str], wanted: set[str]) -> int:
    names = [plain(cell) for cell in row if 0 < len(cell) < 100]
    kinds = any(map(is_input_column, names)) + any(map(is_caption_column, names))
    return min(2, len(names), kinds + len(wanted.intersection(names)))


def _names_media(row: list[str]) -> bool:
    return sum(map(bool, row)) > 1 and any(map(is_media_name, row))


def _is_data(row: list[str]) -> bool:
    """Column names are neither files nor sentences after a number."""
    return any(map(is_media_name, row)) or (bool(re.search(r"\d", row[0])) and any(" " in cell for cell in row[1:]))


def _table_of(rows: NumberedRows, source: str, kind: str, unit: str, expected: Collection[str]) -> Table:
    """Names each row's cells by the header."""
    rows = [(place, row) for place, row in rows if any(row) and not _is_comment(row)]
    if not rows:
        return Table(source, kind, [], [], [], unit)
    start, known = _find_header([row for _, row in rows[:_ROWS_SEARCHED]], expected)
    header = rows[start][1]
    check_width(len(header), f"{source}, {unit} {rows[start][0]}")
    if not known and _is_data(header):
        columns = [str(number) for number in range(1, len(header) + 1)]
        body = rows[start:]
    else:
        columns = _distinct(header)
        # Joining two files repeats the header.
        body = [(place, row) for place, row in rows[start + 1 :] if row != header]
    for place, row in body:
        if any(row[len(columns) :]):
            raise ValueError(
                f"{source}, {unit} {place}: found {len(row)} cells in a table of {len(columns)} columns. "
                "Put double quotes around text that holds the separator, or name every column in the header."
            )
    records = [dict(zip(columns, row, strict=False)) for _, row in body]
    unnamed = [name for name, cell in zip(columns, header, strict=True) if not cell]
    empty = {name for name in unnamed if not any(record.get(name) for record in records)}
    positions = {name: position for position, name in enumerate(columns) if name not in empty}
    return Table(source, kind, list(positions), records, [place for place, _ in body], unit, positions=positions)


def _is_comment(row: list[str]) -> bool:
    return row[0].startswith("#") and not any(row[1:]) and not is_media_name(row[0])


def _distinct(header: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for position, cell in enumerate(header, start=1):
        name = cell or str(position)
        while name in names:
            name = f"{name}.{position}"
        names[name] = None
    return list(names)

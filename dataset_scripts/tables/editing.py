"""Puts text into cells of a CSV file or a workbook, and leaves all else in it as it was."""

import html
import io
import posixpath
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

from defusedxml import minidom

from dataset_scripts.tables.grids import column_number, separator_of
from dataset_scripts.tables.table import Table
from dataset_scripts.tables.text_files import encoding_of

_LINE = re.compile(r"[^\r\n]*(?:\r\r\n|\r\n|\r|\n|\Z)")
NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
# The name of a sheet's element may have a prefix.
_ELEMENT = r"<(?P<prefix>(?:\w+:)?){0}(?P<attributes>\s[^>]*?|)(?:/>|>(?P<inside>.*?)</(?P=prefix){0}\s*>)"
_BEFORE_CALCULATION = rb"(?s)\A.*</?((?:\w+:)?)(?:sheets|functionGroups|externalReferences|definedNames)\s*/?>"
_BOOK = "xl/workbook.xml"

Element = re.Match[bytes]


class Editor:
    """`table` is what was read from `path`. Texts go into its `column`, and are given by the row's index."""

    def __init__(self, path: Path, table: Table, column: str) -> None:
        self._content, self._table, self._position = path.read_bytes(), table, table.positions[column]
        # Rows whose cell must stay, though it may look empty.
        self.computed: set[int] = set()
        self.merged: set[int] = set()

    def require_writable(self, text: str) -> None:
        """Raises an error if the table cannot hold the text."""

    def content_with(self, texts: Mapping[int, str]) -> bytes:
        raise NotImplementedError


class DelimitedEditor(Editor):
    def __init__(self, path: Path, table: Table, column: str, encoding: str | None) -> None:
        super().__init__(path, table, column)
        self.encoding, self._separator = encoding_of(self._content, encoding), separator_of(table.format)
        self._is_guessed = not (encoding or self.encoding.startswith("utf"))
        if self._is_guessed and self._content.isascii():
            self.encoding, self._is_guessed = "utf-8", False
        self._text = self._content.decode(self.encoding)
        if not self.encoding.startswith("utf") and self._text.encode(self.encoding, "replace") != self._content:
            raise ValueError(f"{path} would not keep its bytes in {self.encoding}. Save it as UTF-8.")
        self._line_starts = [0, *accumulate(map(len, _LINE.findall(self._text)))]
        self._cell = re.compile(rf'\ufeff?( *"(?:[^"]|"")*+"|[^{re.escape(self._separator)}\r\n\x1a]*)')

    def require_writable(self, text: str) -> None:
        try:
            text.encode("ascii" if self._is_guessed else self.encoding)  # Code pages agree on no more than that.
        except UnicodeEncodeError as error:
            raise ValueError(
                f"{self._table.source} is not UTF-8, and a caption holds {text[error.start]!r}. Save the table as "
                "UTF-8, or name with --encoding the one that it is in, if that has this character."
            ) from None

    def content_with(self, texts: Mapping[int, str]) -> bytes:
        pieces, done = [], 0
        for row, cell in sorted(texts.items()):
            start, end, lacking = self._span(row)
            if re.search(r'["\r\n,;\t|]', cell) or '"' in self._text[start:end]:
                cell = '"' + cell.replace('"', '""') + '"'
            pieces += [self._text[done:start], self._separator * lacking, cell]
            done = end
        return "".join([*pieces, self._text[done:]]).encode(self.encoding)

    def _span(self, row: int) -> tuple[int, int, int]:
        """Where its cell starts and ends, and how many separators a short row lacks before it."""
        place = self._line_starts[self._table.places[row] - 1]
        for passed in range(self._position + 1):
            start, end = self._cell.match(self._text, place).span(1)  # type: ignore[union-attr]
            if passed < self._position and not self._text.startswith(self._separator, end):
                return end, end, self._position - passed
            place = end + 1
        return start, end, 0


class WorkbookEditor(Editor):
    """It splices cells into the sheet's XML. Libraries that load and save a workbook lose pictures and the values of
    formulas, and a tree of a large sheet takes gigabytes. The cells of the `needed` columns must have their values.
    """

    def __init__(self, path: Path, table: Table, column: str, needed: Iterable[str]) -> None:
        super().__init__(path, table, column)
        self._archive = zipfile.ZipFile(io.BytesIO(self._content))
        self._member = self._member_of(table.sheet)
        self._sheet = self._archive.read(self._member)
        self._column_style = self._style_of_column()
        self._slots: dict[int, tuple[int, int, str, str]] = {}  # A cell's start, end, prefix and style.
        indices = {place: index for index, place in enumerate(table.places)}
        needed_numbers = {table.positions[name] + 1 for name in needed}
        for place, row in _numbered(_elements("row", self._sheet)):
            cells = dict(_numbered(_elements("c", self._sheet, *row.span("inside"))))
            if unknown := [number for number in needed_numbers & cells.keys() if _lacks_value(cells[number])]:
                raise ValueError(
                    f"{table.source}: cell {_column_letters(unknown[0])}{place} is a formula that has never been "
                    "calculated. Open the workbook in a spreadsheet, and save it."
                )
            if place in indices:
                self._find_slot(indices[place], row, cells)
        self.merged = {indices[place] for place in self._merged_places() if place in indices}

    def _member_of(self, sheet: str | None) -> str:
        def entries(member: str, name: str) -> Any:
            return minidom.parseString(self._archive.read(member)).getElementsByTagNameNS("*", name)  # type: ignore[arg-type]

        entry = next(one for one in entries(_BOOK, "sheet") if one.getAttribute("name") == sheet)
        key = next(value for name, value in entry.attributes.items() if name.endswith(":id"))
        links = entries("xl/_rels/workbook.xml.rels", "Relationship")
        target = next(link.getAttribute("Target") for link in links if link.getAttribute("Id") == key)
        return posixpath.normpath(posixpath.join("/xl", target)).lstrip("/")

    def _style_of_column(self) -> str:
        for columns in _elements("col", self._sheet):
            if int(_attribute(columns, "min")) <= self._position + 1 <= int(_attribute(columns, "max")):
                return _attribute(columns, "style")
        return ""

    def _find_slot(self, index: int, row: Element, cells: dict[int, Element]) -> None:
        if cell := cells.get(self._position + 1):
            (start, end), style = cell.span(), _attribute(cell, "s")
            if _has_formula(cell[0]) or _attribute(cell, "t") == "e":  # An error, or a picture, reads as empty.
                self.computed.add(index)
        else:
            later = (cell.start() for number, cell in cells.items() if number > self._position)
            start = end = next(later, row.end("inside"))
            style = _attribute(row, "s") if _attribute(row, "customFormat") in ("1", "true") else self._column_style
        self._slots[index] = start, end, row["prefix"].decode(), style

    def _merged_places(self) -> Iterator[int]:
        """The rows whose cell is hidden by another, or shared with another row."""
        for merge in _elements("mergeCell", self._sheet):
            cells = re.findall(r"([A-Z]+)(\d+)", _attribute(merge, "ref"))
            corners = [(column_number(letters.encode()), int(row)) for letters, row in cells]
            (left, top), (right, bottom) = corners[0], corners[-1]
            if left <= self._position + 1 <= right and (left <= self._position or top < bottom):
                yield from range(top, min(bottom, self._table.places[-1]) + 1)

    def content_with(self, texts: Mapping[int, str]) -> bytes:
        pieces, done = [], 0
        for row, text in sorted(texts.items()):
            start, end, prefix, style = self._slots[row]
            reference = f"{_column_letters(self._position + 1)}{self._table.places[row]}"
            pieces += [self._sheet[done:start], _text_element(text, reference, prefix, style)]
            done = end
        parts = {name: self._archive.read(name) for name in self._archive.namelist() if name != self._member}
        parts[self._member] = b"".join([*pieces, self._sheet[done:]])
        if any(_has_formula(part) for name, part in parts.items() if "worksheets/" in name):
            parts[_BOOK] = _recalculating(parts[_BOOK])
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for entry in self._archive.infolist():
                info = zipfile.ZipInfo(entry.filename, entry.date_time)
                archive.writestr(info, parts[entry.filename], zipfile.ZIP_DEFLATED)
        return content.getvalue()


def _elements(name: str, xml: bytes, start: int = 0, end: int = sys.maxsize) -> Iterator[Element]:
    return re.compile(_ELEMENT.format(name).encode(), re.DOTALL).finditer(xml, start, end)


def _attribute(element: Element, name: str) -> str:
    found = re.search(rb"""\s%s\s*=\s*["']([^"']*)""" % name.encode(), element["attributes"])
    return found[1].decode() if found else ""


def _numbered(elements: Iterable[Element]) -> Iterator[tuple[int, Element]]:
    """Rows or cells. One with no reference follows the last."""
    number = 0
    for element in elements:
        reference = _attribute(element, "r") or str(number + 1)
        number = column_number(reference.rstrip("0123456789").encode()) or int(reference)
        yield number, element


def _has_formula(xml: bytes) -> bool:
    return bool(re.search(rb"<(\w+:)?f[\s/>]", xml))


def _lacks_value(cell: Element) -> bool:
    """A formula that gave an empty text has the type of one."""
    has_value = _attribute(cell, "t") == "str" or any(value["inside"] for value in _elements("v", cell[0]))
    return _has_formula(cell[0]) and not has_value


def _text_element(text: str, reference: str, prefix: str, style: str) -> bytes:
    """It is text, even if it looks like a formula or a number."""
    escaped = re.sub(r"_(?=x[0-9A-Fa-f]{4}_)", "_x005F_", html.escape(NOT_IN_XML.sub(" ", text), quote=False))
    inside = f'<{prefix}is><{prefix}t xml:space="preserve">{escaped}</{prefix}t></{prefix}is>'
    return f'<{prefix}c r="{reference}" s="{style or 0}" t="inlineStr">{inside}</{prefix}c>'.encode()


def _recalculating(book: bytes) -> bytes:
    """The stored values of formulas may rest on the empty cells, so the workbook asks to be calculated on opening."""
    settings = next(_elements("calcPr", book), None)
    if settings is None:
        return re.sub(_BEFORE_CALCULATION, rb'\g<0><\1calcPr fullCalcOnLoad="1"/>', book, count=1)
    if _attribute(settings, "fullCalcOnLoad") == "1":
        return book
    others = re.sub(rb"\sfullCalcOnLoad=\S+", b"", settings["attributes"]).rstrip()
    start, end = settings.span("attributes")
    return book[:start] + others + b' fullCalcOnLoad="1"' + book[end:]


def _column_letters(number: int) -> str:
    return _column_letters((number - 1) // 26) + chr(ord("A") + (number - 1) % 26) if number else ""

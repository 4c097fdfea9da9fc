"""Rows of named cells, whatever file they came from, and what a cell holds.

An error about one cell has no place. Its reader adds that, as `errors_at` does.
"""

import ast
import html
import json
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, Self

from dataset_scripts.tables.names import has_media_suffix, split_named

MAX_CAPTION_CHARACTERS = 10_000
MAX_COLUMNS = 1000
_SAMPLE_ROWS = 200

_QUOTED = re.compile(r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'""")
_TEXTS = rf"\s*+(?:(?:{_QUOTED.pattern})\s*+,?\s*+)*+"
# A tuple or a set needs a comma, since a caption may well be a quotation in brackets.
_WRITTEN_LIST = re.compile(
    rf"\[{_TEXTS}\]|[({{](?:{_QUOTED.pattern}),{_TEXTS}[)}}]|array\(\[{_TEXTS}\](?:,\s*dtype=object)?\)"
)
_PARSING_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_SPREADSHEET_ERROR = re.compile(
    r"#(N/A|NV|N/[BD]|Н/Д)|#[¡¿]?(DIV/0|ДЕЛ/0|NAME|NOM|NOME|NOMBRE|ИМЯ|VALUE|VALEUR|VALOR|VALORE|WERT|ЗНАЧ|REF|RIF|BEZUG"
    r"|ССЫЛКА|NUM|ZAHL|NULL|SPILL|CALC|ERROR|FIELD|BLOCKED|BUSY|UNKNOWN)[!?]|#GETTING_DATA|Err:\d{3}"
)
_CAPTION_KEYS = ("raw", "caption", "text", "sentence", "captions", "generated_text")
_OBJECT_KEYS = ("category", "categories", "category_name", "label", "labels", "name", "names", "class", "category_id")

# A spreadsheet runs a cell that starts with one of these as a formula.
_SIGNS = r"=+\-@＝＋－＠"
# Text that already looks guarded is guarded once more, so that reading it back is exact.
_FORMULA = rf"(?=['\s\"]*[{_SIGNS}])"
# Depending on its locale, a spreadsheet also starts a cell after these, quoted or not.
_CELL_BREAK = r"(?<=[;\t\r\n])"
_GUARD = re.compile(rf"(?:\A|{_CELL_BREAK})'{_FORMULA}")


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
    positions: dict[str, int] = field(default_factory=dict)  # Of the columns of a text file or a sheet, from 0.
    sheet: str | None = None

    def where(self, index: int) -> str:
        return f"{self.source}, {self.unit} {self.places[index]}"

    def only(self, indices: list[int]) -> Self:
        return replace(self, rows=[self.rows[i] for i in indices], places=[self.places[i] for i in indices])


@dataclass(frozen=True)
class StoredMedia:
    """A cell that held a picture or clip: the name that came with it, and where it is now."""

    name: str
    path: str


class StoredArray(StoredMedia):
    """A cell that held an input's features, or the name of a file of them."""


@contextmanager
def errors_at(place: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}.") from None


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


def as_list(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]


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


def check_width(columns: int, source: str) -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(f"{source}: {columns:,} columns are over the limit of {MAX_COLUMNS:,}. Remove unused ones.")


def sample(table: Table, column: str) -> list[Any]:
    filled = (cell for row in table.rows if (cell := row.get(column)) not in (None, "", []))
    return list(islice(filled, _SAMPLE_ROWS))


def mostly(table: Table, column: str, test: Callable[[Any], bool]) -> bool:
    cells = sample(table, column)
    return sum(map(test, cells)) > len(cells) / 2


def checked_caption(caption: str) -> str:
    if len(caption) > MAX_CAPTION_CHARACTERS:
        raise ValueError(
            f"a caption of {len(caption):,} characters is over the limit of {MAX_CAPTION_CHARACTERS:,}; shorten it"
        )
    return checked_text(caption)


def checked_text(text: str) -> str:
    if not text.isascii():
        try:
            text.encode("utf-8")
        except UnicodeEncodeError:
            raise ValueError(f"{text!r:.80} holds a broken Unicode character; remove it") from None
    return text


def captions_in(cell: Any) -> list[str]:
    """From text, a list, or objects such as Karpathy's sentences. Blank captions are dropped."""
    return _captions(unpacked(cell))


def unpacked(cell: Any) -> Any:
    """The list or the objects of captions that a program wrote into a cell of text; any other cell as it is."""
    if not isinstance(cell, str) or not cell.startswith(("[", "(", "{", "array(")):
        return cell
    if _WRITTEN_LIST.fullmatch(cell):
        return _written_list(cell)
    return _written_objects(cell)


def is_spreadsheet_error(text: str) -> bool:
    return text.startswith(("#", "Err:")) and bool(_SPREADSHEET_ERROR.fullmatch(text))


def is_phrase(cell: Any) -> bool:
    """Words with a space between them, or text in a script that needs none."""
    text = cell[0] if isinstance(cell, list) else cell
    return isinstance(text, str) and bool(re.search(r"[^\W\d_][^\w\s]* +\S|[\u0e00-\u0eff\u3040-\u9fff]{2}", text))


def _captions(cell: Any) -> list[str]:
    if isinstance(cell, list):
        if any(isinstance(part, list) for part in cell):
            raise ValueError(f"expected captions as text, but found lists within a list: {cell!r:.60}; join the words")
        return [caption for part in cell for caption in _captions(part)]
    if isinstance(cell, dict):
        if key := next((key for key in _CAPTION_KEYS if key in cell), None):
            return _captions(cell[key])
        if isinstance(cell.get("tokens"), list):
            return _captions(" ".join(map(cell_text, cell["tokens"])))
    if isinstance(cell, bool):
        raise ValueError(f"expected a caption, but found {cell}; write it as text")
    return [checked_caption(text)] if (text := cell_text(cell)) else []


def split_in(cell: Any) -> str | None:
    spelling = cell_text(cell)
    if spelling and not split_named(spelling):
        raise ValueError(
            f"{spelling!r:.60} is not a split; write train, validation or test, or in a table ignore the column "
            "with --split-column none"
        )
    return split_named(spelling)


def objects_in(cell: Any) -> list[str] | None:
    """A name for each instance. A null is not labelled; an empty text or list has no objects."""
    if cell is None or cell != cell:  # NaN
        return None
    if isinstance(cell, str) and _WRITTEN_LIST.fullmatch(cell):
        cell = _written_list(cell)
    if isinstance(cell, str):
        cell = re.split(r"[,;|\n]", cell.strip().strip("[]"))
    if isinstance(cell, dict):
        if key := next((key for key in _OBJECT_KEYS if key in cell), None):
            return objects_in(as_list(cell[key]))
        raise ValueError(f"expected object names, but found {cell!r:.60}; list them, or pass --objects-column none")
    names = []
    for part in as_list(cell):
        names += (objects_in(part) or []) if isinstance(part, dict) else [checked_text(cell_text(part))]
    return [name for name in names if name]


def _written_list(text: str) -> list[str] | str:
    """A list that JSON, Python or NumPy wrote into a cell of text: `["a", "b"]`, `['a', 'b']` or `['a' 'b']`."""
    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
        return [ast.literal_eval(quoted) for quoted in _QUOTED.findall(text)]
    return text


def _written_objects(text: str) -> list[dict] | str:
    """`{"text": ["a", "b"]}`, as Label Studio writes it, or a list of such. Other JSON may be meant as the caption."""
    if not re.match(r"""\[?\s*\{\s*["']""", text):
        return text
    for parse in (partial(json.loads, strict=False), ast.literal_eval):
        with suppress(*_PARSING_ERRORS), warnings.catch_warnings(action="ignore"):
            objects = as_list(parse(text.replace("\xa0", " ")))  # An editor may have put those in.
            if all(isinstance(one, dict) and one.keys() & _CAPTION_KEYS for one in objects):
                return objects
    return text


def text_cell(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running the cell as a formula. `unguarded` takes it off again."""
    return re.sub(rf"(?:\A|{_CELL_BREAK}){_FORMULA}", "'", text)


def html_cell(text: str) -> str:
    """For a program that would show the apostrophe, and puts the cell into a page: the signs become references."""
    return re.sub(
        rf"(?:\A|{_CELL_BREAK})['\s\"{_SIGNS}]+",
        lambda opening: re.sub(f"[{_SIGNS}]", lambda sign: f"&#{ord(sign[0])};", opening[0]),
        html.escape(text, quote=False),
    )


def spaced_cell(text: str) -> str:
    """For a program that would show the apostrophe, and takes plain text: a space stands in for it."""
    return re.sub(rf"(?:\A|{_CELL_BREAK})(?! ){_FORMULA}", " ", text)


def file_cell(file: str) -> str:
    """`./` keeps a spreadsheet from evaluating the name, and the path valid."""
    return re.sub(_CELL_BREAK + _FORMULA, "'", re.sub(rf"\A{_FORMULA}", "./", file))


def unguarded(cell: str) -> str:
    return _GUARD.sub("", cell) if "'" in cell else cell

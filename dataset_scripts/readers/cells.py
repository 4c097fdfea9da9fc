"""What a cell holds. These errors have no place; the reader adds it."""

import ast
import json
import re
import warnings
from contextlib import suppress
from functools import partial
from typing import Any

from dataset_scripts.tables.names import split_named
from dataset_scripts.tables.table import cell_text, checked_caption, checked_text

_QUOTED = re.compile(r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'""")
_TEXTS = rf"\s*+(?:(?:{_QUOTED.pattern})\s*+,?\s*+)*+"
# A tuple or a set needs a comma, since a caption may well be a quotation in brackets.
_WRITTEN_LIST = re.compile(
    rf"\[{_TEXTS}\]|[({{](?:{_QUOTED.pattern}),{_TEXTS}[)}}]|array\(\[{_TEXTS}\](?:,\s*dtype=object)?\)"
)
_SPREADSHEET_ERROR = re.compile(
    r"#(N/A|NV|N/[BD]|Н/Д)|#[¡¿]?(DIV/0|ДЕЛ/0|NAME|NOM|NOME|NOMBRE|ИМЯ|VALUE|VALEUR|VALOR|VALORE|WERT|ЗНАЧ|REF|RIF|BEZUG"
    r"|ССЫЛКА|NUM|ZAHL|NULL|SPILL|CALC|ERROR|FIELD|BLOCKED|BUSY|UNKNOWN)[!?]|#GETTING_DATA|Err:\d{3}"
)
_CAPTION_KEYS = ("raw", "caption", "text", "sentence", "captions", "generated_text")
_OBJECT_KEYS = ("category", "categories", "category_name", "label", "labels", "name", "names", "class", "category_id")


def captions_in(cell: Any) -> list[str]:
    """From text, a list, or objects such as Karpathy's sentences. Blank captions are dropped."""
    return _captions(unpacked(cell))


def unpacked(cell: Any) -> Any:
    """The list or the objects of captions that a program wrote into a cell of text; any other cell as it is."""
    if not isinstance(cell, str) or not cell.startswith(("[", "(", "{", "array(")):
        return cell
    listed = _written_list(cell)
    return (_written_objects(cell) or cell) if listed is None else listed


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
    if isinstance(cell, str):
        listed = _written_list(cell)
        cell = re.split(r"[,;|\n]", cell.strip().strip("[]")) if listed is None else listed
    if isinstance(cell, dict):
        if key := next((key for key in _OBJECT_KEYS if key in cell), None):
            return objects_in(cell[key] if isinstance(cell[key], list) else [cell[key]])
        raise ValueError(f"expected object names, but found {cell!r:.60}; list them, or pass --objects-column none")
    names = []
    for part in cell if isinstance(cell, list) else [cell]:
        names += (objects_in(part) or []) if isinstance(part, dict) else [checked_text(cell_text(part))]
    return [name for name in names if name]


def _written_list(text: str) -> list[str] | None:
    """A list that JSON, Python or NumPy wrote into a cell of text: `["a", "b"]`, `['a', 'b']` or `['a' 'b']`."""
    if not _WRITTEN_LIST.fullmatch(text):
        return None
    try:
        return json.loads(text)
    except ValueError:
        pass
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return [ast.literal_eval(quoted) for quoted in _QUOTED.findall(text)]
    except (ValueError, SyntaxError):
        return None


def _written_objects(text: str) -> list[dict] | None:
    """`{"text": ["a", "b"]}`, as Label Studio writes it, or a list of such. Other JSON may be meant as the caption."""
    if not re.match(r"""\[?\s*\{\s*["']""", text):
        return None
    text = text.replace("\xa0", " ")  # After an editor has been at it.
    for parse in (partial(json.loads, strict=False), ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            objects = value if isinstance(value := parse(text), list) else [value]
            if all(isinstance(one, dict) and one.keys() & _CAPTION_KEYS for one in objects):
                return objects
    return None

"""What a cell holds. These errors have no place; the reader adds it."""

import ast
import json
import re
import warnings
from typing import Any

from dataset_scripts.tables.names import split_named
from dataset_scripts.tables.table import cell_text, checked_caption, checked_text

_QUOTED = re.compile(r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'""")
_WRITTEN_LIST = re.compile(rf"\[\s*+(?:(?:{_QUOTED.pattern})\s*+,?\s*+)*+\]")
_CAPTION_KEYS = ("raw", "caption", "text", "sentence", "captions")
_OBJECT_KEYS = ("category", "categories", "category_name", "label", "labels", "name", "names", "class", "category_id")


def captions_in(cell: Any) -> list[str]:
    """From text, a list, or objects such as Karpathy's sentences. Blank captions are dropped."""
    if isinstance(cell, str) and (listed := _written_list(cell)) is not None:
        cell = listed
    return _captions(cell)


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
    if not (text.startswith("[") and _WRITTEN_LIST.fullmatch(text)):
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

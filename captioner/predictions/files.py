"""Files of predictions: one caption for each item."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from captioner.predictions.table_text import json_line
from dataset_scripts.tables.names import CAPTION_COLUMN, FILE_COLUMN, ID_COLUMN, plain, some
from dataset_scripts.tables.reading import read_table
from dataset_scripts.tables.table import Table, cell_text, checked_caption, checked_text

# `007` is a name and no number, and many JSON readers round integers of more than 15 digits.
_COCO_ID = re.compile(r"0|[1-9][0-9]{0,14}")

# Column names, the surest first. In COCO's files `id` numbers the caption; beside `prediction`, `caption` is the truth.
_ID_NAMES = (re.compile("(image|video)id"), FILE_COLUMN, ID_COLUMN, re.compile("1"))
_PREDICTION_NAME = re.compile("(pred|predicted|prediction|generated|hyp|hypothesis|output)(caption|text)?s?")
_CAPTION_NAMES = (_PREDICTION_NAME, re.compile("caption"), CAPTION_COLUMN, re.compile("2"))


def read_predictions(
    path: Path, id_column: str | None = None, caption_column: str | None = None, encoding: str | None = None
) -> list[tuple[str, str]]:
    """Ids and captions, from COCO results, JSON Lines, a mapping or a table. `encoding` is for text not in UTF-8."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file: name a JSON, JSON Lines or CSV file of ids and captions")
    expected = [name for name in (id_column, caption_column) if name] or ["prediction"]
    table = read_table(path, None if not encoding or _is_utf8(path) else encoding, expected=expected)
    if not table.rows:
        raise ValueError(f"{path} holds no predictions: it needs an id and a caption for each item")
    id_column = _find_column(table, id_column, _ID_NAMES, "ids", "--prediction-id-column")
    caption_column = _find_column(table, caption_column, _CAPTION_NAMES, "captions", "--prediction-column")
    predictions = []
    for index, row in enumerate(table.rows):
        try:
            predictions.append(_read_row(row, id_column, caption_column, table.format.startswith("JSON")))
        except ValueError as error:
            raise ValueError(f"{table.where(index)}: {error}") from None
    return predictions


def _is_utf8(path: Path) -> bool:
    data = path.read_bytes()
    return data.decode("utf-8", "replace").encode("utf-8") == data


def _find_column(table: Table, given: str | None, patterns: Sequence[re.Pattern[str]], role: str, flag: str) -> str:
    if given in table.columns:
        return str(given)
    if given:
        patterns = [re.compile(re.escape(plain(given)))]
    elif len(table.columns) > 2:
        # Positions tell the columns of a table without a header only if it has two.
        patterns = patterns[:-1]
    matches = ([name for name in table.columns if pattern.fullmatch(plain(name))] for pattern in patterns)
    found = next(filter(None, matches), [])
    if len(found) != 1:
        problem = f"there is no column {given!r}" if given else f"cannot tell which column holds the {role}"
        raise ValueError(f"{table.source}: {problem}. Name one of {some(table.columns, 20)} with {flag}.")
    return found[0]


def _read_row(row: dict[str, Any], id_column: str, caption_column: str, is_json: bool) -> tuple[str, str]:
    name = checked_text(cell_text(row.get(id_column)))
    if not name:
        raise ValueError(f"{id_column!r} is empty; give every prediction its item's id")
    if is_json and caption_column not in row:
        raise ValueError(f'{name} has no {caption_column!r}; write "" for an empty prediction')
    caption = row.get(caption_column)
    if isinstance(caption, list):
        if len(caption) != 1:
            raise ValueError(f"{name} has {len(caption)} captions; keep one prediction for each item")
        caption = caption[0]
    if isinstance(caption, dict):
        caption = caption.get("caption", caption.get("generated_text", caption))
    return name, checked_caption(cell_text(caption))


def check_predictions_path(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in (".json", ".jsonl"):
        raise ValueError(f"{path}: end the name with .json for COCO's results format, or .jsonl for JSON Lines")


def write_predictions(path: str | os.PathLike[str], ids: Sequence[str], captions: Sequence[str]) -> None:
    """Writes `{"image_id", "caption"}` records: to .json a list, as the COCO server takes it; to .jsonl, lines."""
    check_predictions_path(path)
    as_integers = all(_COCO_ID.fullmatch(str(name)) for name in ids)
    records = [
        {"image_id": int(name) if as_integers else name, "caption": caption}
        for name, caption in zip(ids, captions, strict=True)
    ]
    if Path(path).suffix.lower() == ".jsonl":
        write_json_lines(Path(path), records)
    else:
        # Escaped to ASCII, because pycocotools opens the file in the locale's encoding.
        _write(Path(path), json.dumps(records) + "\n")


def write_json_lines(path: Path, records: Iterable[dict[str, Any]]) -> None:
    _write(path, "".join(json_line(record) + "\n" for record in records))


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="\n")  # In place, since it may be a pipe.


def check_output_file(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder: name a file to write")
    if path.is_file() and not overwrite:
        raise FileExistsError(f"{path} exists: choose another name, or add --overwrite")
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not os.access(nearest, os.W_OK) or not (nearest == path or nearest.is_dir()):
        raise PermissionError(f"cannot write {path}, because {nearest} is read-only or no folder: choose another place")

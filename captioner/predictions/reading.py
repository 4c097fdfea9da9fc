"""Reads a file of predictions: one caption for each item."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dataset_scripts.readers.cells import captions_in, is_phrase, is_spreadsheet_error, unpacked
from dataset_scripts.readers.guessing import is_constant, matching, mostly
from dataset_scripts.tables.names import (
    ANSWER_COLUMN,
    ASIDE_COLUMN,
    CAPTION_COLUMN,
    FILE_COLUMN,
    ID_COLUMN,
    plain,
    some,
)
from dataset_scripts.tables.packed import read_bytes
from dataset_scripts.tables.reading import read_table
from dataset_scripts.tables.table import Table, cell_text, checked_caption, checked_text

logger = logging.getLogger(__name__)

# Column names, the surest first. In COCO's files `id` numbers the caption; beside `prediction`, `caption` is the truth.
_ID_NAMES = (re.compile("(image|video)id"), FILE_COLUMN, ID_COLUMN, re.compile("1"))
_PREDICTION_NAME = re.compile("(pred|predicted|prediction|generated|hyp|hypothesis|output)(caption|text)?s?")
_CAPTION_NAMES = (_PREDICTION_NAME, re.compile("caption"), ANSWER_COLUMN, CAPTION_COLUMN, re.compile("2"))
_TRUTH_NAME = re.compile(r"(gt|gold|true|truth|groundtruth|ref|reference|target|label|human)(caption|text)?s?\d*")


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
    is_guess = caption_column is None
    caption_column = _find_column(table, caption_column, _CAPTION_NAMES, "captions", "--prediction-column")
    if is_guess:
        _refuse_rivals(table, id_column, caption_column)
    logger.info("%s: predictions from column %r, ids from column %r.", table.source, caption_column, id_column)
    predictions = []
    for index, row in enumerate(table.rows):
        try:
            predictions.append(_read_row(row, id_column, caption_column, table.format.startswith("JSON")))
        except ValueError as error:
            raise ValueError(f"{table.where(index)}: {error}") from None
    if faulty := [name for name, caption in predictions if is_spreadsheet_error(caption)]:
        raise ValueError(f"{path}: the predictions for {some(faulty)} are spreadsheet errors. Correct or empty them.")
    return predictions


def _refuse_rivals(table: Table, id_column: str, chosen: str) -> None:
    """`caption` may hold the truth, and a column beside it the model's caption."""
    if matching([chosen], _PREDICTION_NAME) or _is_ours(table):
        return
    is_asked = is_constant(table, chosen, id_column) and matching([chosen], ASIDE_COLUMN)
    rivals = [
        column
        for column in table.columns
        if column not in (id_column, chosen)
        and mostly(table, column, is_phrase)
        and not any(matching([column], names) for names in (_TRUTH_NAME, ASIDE_COLUMN, FILE_COLUMN))
    ]
    if rivals or is_asked:
        choices = " or ".join(map(repr, [chosen, *rivals][:10])) if rivals else f"{chosen!r}, but it holds a prompt"
        raise ValueError(f"{table.source}: the predictions could be in {choices}. Choose with --prediction-column.")


def _is_ours(table: Table) -> bool:
    """`captioner caption --num-captions` puts the best caption first."""
    return table.columns[:2] == ["file", "caption"] and bool({"candidates", "score_2"} & set(table.columns))


def _is_utf8(path: Path) -> bool:
    data = read_bytes(path)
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
    caption = unpacked(row.get(caption_column))
    if isinstance(caption, list):
        if len(caption) != 1:
            raise ValueError(f"{name} has {len(caption)} captions; keep one prediction for each item")
        caption = caption[0]
    if isinstance(caption, dict):
        if len(captions := captions_in(caption)) > 1:
            raise ValueError(f"{name} has {len(captions)} captions; keep one prediction for each item")
        caption = "".join(captions)
    return name, checked_caption(cell_text(caption))

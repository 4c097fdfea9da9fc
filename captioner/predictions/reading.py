"""Files of predictions, which hold one caption for each item: writing them, reading them, and finding their items."""

import json
import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from captioner.predictions.user_files import write_lines
from dataset_scripts.readers.columns import ANSWER_COLUMN, ASIDE_COLUMN, is_constant, matching
from dataset_scripts.readers.items import Item
from dataset_scripts.tables.names import (
    CAPTION_COLUMN,
    FILE_COLUMN,
    ID_COLUMN,
    has_media_suffix,
    plain,
    some,
    without_media_suffix,
)
from dataset_scripts.tables.reading import read_table
from dataset_scripts.tables.table import (
    Table,
    captions_in,
    cell_text,
    checked_caption,
    checked_text,
    is_phrase,
    is_spreadsheet_error,
    mostly,
    unpacked,
)
from dataset_scripts.tables.text_files import json_line, read_bytes

logger = logging.getLogger(__name__)

# Column names, the surest first. In COCO's files `id` numbers the caption; beside `prediction`, `caption` is the truth.
_ID_NAMES = (re.compile("(image|video)id"), FILE_COLUMN, ID_COLUMN, re.compile("1"))
_PREDICTION_NAME = re.compile("(pred|predicted|prediction|generated|hyp|hypothesis|output)(caption|text)?s?")
_CAPTION_NAMES = (_PREDICTION_NAME, re.compile("caption"), ANSWER_COLUMN, CAPTION_COLUMN, re.compile("2"))
_TRUTH_NAME = re.compile(r"(gt|gold|true|truth|groundtruth|ref|reference|target|label|human)(caption|text)?s?\d*")
# `007` is a name and no number, and many JSON readers round integers of more than 15 digits.
_COCO_ID = re.compile(r"0|[1-9][0-9]{0,14}")
_COCO_FILE = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(\d{12})")
_NAMED = 3  # Of the items that an ambiguous id fits.


def check_predictions_path(path: Path) -> None:
    if path.suffix.lower() not in (".json", ".jsonl"):
        raise ValueError(f"{path}: end the name with .json for COCO's results format, or .jsonl for JSON Lines")


def write_predictions(path: str | Path, ids: Sequence[str], captions: Sequence[str], overwrite: bool = False) -> None:
    """Writes `{"image_id", "caption"}` records: to .json a list, as the COCO server takes it; to .jsonl, lines."""
    path = Path(path)
    check_predictions_path(path)
    as_integers = all(_COCO_ID.fullmatch(str(name)) for name in ids)
    records = [
        {"image_id": int(name) if as_integers else name, "caption": caption}
        for name, caption in zip(ids, captions, strict=True)
    ]
    if path.suffix.lower() == ".jsonl":
        write_lines(path, map(json_line, records), overwrite)
    else:
        # Escaped to ASCII, because pycocotools opens the file in the locale's encoding.
        write_lines(path, [json.dumps(records)], overwrite)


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


def match_predictions(
    predictions: Sequence[tuple[str, str]], items: Sequence[Item], source: Path, split: str | None = None
) -> dict[str, str]:
    """Each predicted item's caption, by the item's own id. A name that fits several items means the one in `split`."""
    groups = [[item for item in items if item.split == split], items] if split else [items]
    indexes = [_Index(group) for group in groups]
    captions: dict[str, str] = {}
    unknown, ambiguous, repeated = [], [], []
    for name, caption in predictions:
        found = next(filter(None, (index.find(name) for index in indexes)), [])
        if not found:
            unknown.append(name)
        elif len(found) > 1:
            ambiguous.append(f"{name} ({some([item.id for item in found])})")
        elif found[0].id in captions:
            repeated.append(name)
        else:
            captions[found[0].id] = caption
    examples = some([item.id for item in items[:2]])
    faults = [
        (unknown, "ids that the references lack", f"Remove them, or write ids as the references do ({examples})"),
        (ambiguous, "ids that fit several items", "Write them in full, or choose a --split"),
        (list(dict.fromkeys(repeated)), "repeated ids", "Keep one prediction for each item"),
    ]
    if messages := [f"{fault}: {some(names)}. {remedy}." for names, fault, remedy in faults if names]:
        raise ValueError(f"{source} has {' It has '.join(messages)}")
    return captions


class _Index:
    def __init__(self, items: Sequence[Item]) -> None:
        self._by_id = {item.id: item for item in items}
        self._namesakes: dict[str, _Namesakes] = {}

    def find(self, name: str) -> list[Item]:
        """Of a name that fits many items, only the first few."""
        if name in self._by_id:
            return [self._by_id[name]]
        stem = without_media_suffix(_parts(name)[-1])
        if stem not in self._namesakes:
            self._namesakes[stem] = _Namesakes(stem, self._by_stem.get(stem, []))
        if fitting := self._namesakes[stem].find(name):
            return fitting
        coco = _COCO_FILE.fullmatch(stem) if has_media_suffix(name) else None
        return [self._by_id[number]] if coco and (number := str(int(coco[1]))) in self._by_id else []

    @cached_property
    def _by_stem(self) -> dict[str, list[Item]]:
        by_stem = defaultdict(list)
        for item in self._by_id.values():
            for stem in {without_media_suffix(_parts(name)[-1]) for name in (item.id, item.file)}:
                by_stem[stem].append(item)
        return by_stem


class _Namesakes:
    """Items whose files share a name, as thousands may share `front.png`.

    Whatever both spell out must agree: `dogs/1.jpg` is neither `cats/1.jpg` nor `dogs/1.png`.
    """

    def __init__(self, stem: str, items: list[Item]) -> None:
        self._by_real_path: dict[str, list[Item]] = defaultdict(list)
        self._by_folders: dict[tuple[str, ...], list[Item]] = defaultdict(list)
        self._by_last_folders: dict[tuple[str, ...], list[Item]] = defaultdict(list)
        self._suffixes: set[str] = set()
        for item in items:
            if len(items) > 1:
                self._by_real_path[os.path.realpath(item.file)].append(item)
            self._suffixes.add(suffix := _suffix(item.id))
            for *folders, last in map(_parts, (item.id, item.file)):
                if without_media_suffix(last) == stem:
                    self._by_folders[suffix, *folders].append(item)
                    for start in range(len(folders) + 1):
                        self._by_last_folders[suffix, *folders[start:]].append(item)

    def find(self, name: str) -> list[Item]:
        if self._by_real_path and (same := self._by_real_path.get(os.path.realpath(name))):
            return same[:_NAMED]
        folders, groups = _parts(name)[:-1], []
        for suffix in sorted({_suffix(name), ""} if _suffix(name) else self._suffixes):
            groups.append(self._by_last_folders.get((suffix, *folders), []))
            groups += [self._by_folders.get((suffix, *folders[start:]), []) for start in range(len(folders) + 1)]
        # An item stands in a group twice at most: by its id, and by its file.
        return list({item.id: item for group in groups for item in group[: 2 * _NAMED]}.values())[:_NAMED]


def _parts(name: str) -> list[str]:
    parts = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
    return [part for part in parts if part not in ("", ".")] or [name]


def _suffix(name: str) -> str:
    return name.removeprefix(without_media_suffix(name)).lower()

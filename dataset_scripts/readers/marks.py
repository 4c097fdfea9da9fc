"""The mark that `captioner caption` stores with its captions. A caption is a model's while it matches its mark."""

import logging
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import xxhash

from dataset_scripts.readers.guessing import mostly
from dataset_scripts.tables.formulas import unguarded
from dataset_scripts.tables.table import Table, cell_text

logger = logging.getLogger(__name__)

MARK_VERSION = 1
MARK_COLUMN = "model_mark"
# It starts with a word, so that no spreadsheet takes it for a number, a date or a formula.
_MARK = re.compile(r"mark(\d{1,9})-([0-9a-f]{12})(.*)")
_STRAIGHT_QUOTES = str.maketrans("‘’“”", "''\"\"")


@dataclass(frozen=True)
class Mark:
    """Digests of a model, and of the captions that it wrote for one input."""

    model: str
    captions: tuple[str, ...]

    @classmethod
    def of(cls, model: str, captions: Iterable[str]) -> Self:
        return cls(model, tuple(map(caption_digest, captions)))

    @classmethod
    def parse(cls, cell: Any) -> Self | None:
        """None for an empty cell. Raises an error without a place; the reader adds it."""
        if not (text := cell_text(cell)):
            return None
        match = _MARK.fullmatch(text.lower())
        if match and int(match[1]) > MARK_VERSION:
            raise ValueError(f"its {MARK_COLUMN} is from a newer version of captioner, so upgrade that first")
        if not (match and re.fullmatch(r"(-[0-9a-f]{12})+", match[3])):
            raise ValueError(f"{text!r:.60} is no {MARK_COLUMN}; restore it, or empty it if a person wrote the caption")
        return cls(match[2], tuple(match[3].split("-")[1:]))

    def __str__(self) -> str:
        return "-".join([f"mark{MARK_VERSION}", self.model, *self.captions])

    def covers(self, caption: str) -> bool:
        return caption_digest(caption) in self.captions


def short_digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode("utf-8", "surrogatepass"))[:12]


def caption_digest(caption: str) -> str:
    """Blind to what editors and spreadsheets change unasked."""
    words = unguarded(caption.translate(_STRAIGHT_QUOTES).strip()).split()
    return short_digest(unicodedata.normalize("NFC", " ".join(words)))


def mark_column(table: Table) -> str | None:
    """Known by its cells too, since a header may be renamed or lost."""
    if MARK_COLUMN in table.columns:
        return MARK_COLUMN
    return next((column for column in table.columns if mostly(table, column, _is_mark)), None)


def _is_mark(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_MARK.match(cell.strip().lower()))


def report_marked(source: object, count: int) -> None:
    if count:
        logger.info(
            "%s: a model wrote %s of the captions. They can be learnt from, but are no references until a person "
            "changes them.",
            *(source, f"{count:,}"),
        )

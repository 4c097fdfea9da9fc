"""The mark that `captioner caption` stores with its captions. A caption is a model's while it matches its mark.

Our own tables have a column of marks. Those of text files lie in one hidden file in the folder, so that the text stays
plain. So do those of a user's table that was filled, since a shop would not import another column.

A mark holds its version, a digest of the weights and the prompt, and a digest of each caption. Changes to white space,
curled quotes and the Unicode normal form keep a caption the model's. To vouch for captions as they are, delete their
marks:

- In CSV and JSON, the mark is the column or key `model_mark`.
- For text files it is in `.model_marks.jsonl`, and for a filled table in `.table_marks.jsonl`, in the same folder. Such
  marks are lost if the hidden file is left behind, as by `cp photos/*` or a shop's own export.
- In XMP it is the field `ModelMark`, in the namespace `urn:captioner:xmp:1/`.

Plain lines on stdout, and the records that Python returns, have no mark.
"""

import json
import logging
import os
import re
import time
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import xxhash

from dataset_scripts.cache import contents_of
from dataset_scripts.tables.names import without_media_suffix
from dataset_scripts.tables.table import Table, cell_text, mostly, unguarded

logger = logging.getLogger(__name__)

MARK_VERSION = 1
MARK_COLUMN = "model_mark"
# It starts with a word, so that no spreadsheet takes it for a number, a date or a formula.
_MARK = re.compile(r"mark(\d{1,9})-([0-9a-f]{12})(.*)")
_STRAIGHT_QUOTES = str.maketrans("‘’“”", "''\"\"")

MARKS_NAME = ".model_marks.jsonl"

TABLE_MARKS_NAME = ".table_marks.jsonl"
_CLOCK_SLACK = 2  # seconds, to which some file systems round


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

    def is_mark(cell: Any) -> bool:
        return isinstance(cell, str) and bool(_MARK.match(cell.strip().lower()))

    return next((column for column in table.columns if mostly(table, column, is_mark)), None)


def report_marked(source: object, count: int) -> None:
    if count:
        logger.info(
            "%s: a model wrote %s of the captions. They can be learnt from, but are no references until a person "
            "changes them.",
            *(source, f"{count:,}"),
        )


def add_mark(sidecar: Path, media: Path, mark: Mark) -> None:
    """Earlier marks stay, since a run may be killed before it replaces the text that they cover."""
    entry = {"content": _contents({sidecar: media}).get(sidecar, ""), "name": _name(sidecar), MARK_COLUMN: str(mark)}
    _append_entries(sidecar.parent / MARKS_NAME, [entry])


def _append_entries(file: Path, entries: list[dict[str, Any]]) -> None:
    if not (line := b"".join(json.dumps(entry).encode() + b"\n" for entry in entries)):
        return
    with file.open("ab+") as stream:
        stream.seek(max(0, stream.seek(0, os.SEEK_END) - 1))
        stream.write(line if stream.read(1) in (b"", b"\n") else b"\n" + line)
        stream.flush()
        os.fsync(stream.fileno())


def marks_of(media_by_sidecar: Mapping[Path, Path]) -> dict[Path, list[Mark]]:
    """A picture's marks are found by its content, also in the folders above, from which it may have been sorted.

    Those of a picture that is no longer there go to the one with its name, which is most likely an edited copy.
    """
    homes = {sidecar: sidecar.parent.resolve() for sidecar in media_by_sidecar}
    folders = {folder for home in set(homes.values()) for folder in (home, *home.parents)}
    entries: list[Any] = [
        (folder, *entry)
        for folder in sorted(folders)
        for entry in _entries_in(folder / MARKS_NAME, content=str, name=str)
    ]
    if not entries:
        return {}
    contents = _contents(media_by_sidecar)
    present = set(contents.values())
    by_content: dict[str, list[Mark]] = defaultdict(list)
    by_name: dict[tuple[Path, str], list[Mark]] = defaultdict(list)
    for folder, mark, content, name in entries:
        if content in present:
            by_content[content].append(mark)
        else:
            by_name[folder, name].append(mark)
    return {
        sidecar: by_content[contents.get(sidecar, "")] + by_name[home, _name(sidecar)]
        for sidecar, home in homes.items()
    }


def _contents(media_by_sidecar: Mapping[Path, Path]) -> dict[Path, str]:
    files = {sidecar: str(media.absolute()) for sidecar, media in media_by_sidecar.items()}
    contents = contents_of(files.values())
    return {sidecar: contents[file] for sidecar, file in files.items() if file in contents}


def _name(sidecar: Path) -> str:
    return short_digest(without_media_suffix(sidecar.stem))


def _entries_in(file: Path, /, **kinds: type) -> Iterator[tuple[Any, ...]]:
    """Each line's mark, and then its fields of these names and types."""
    lines = file.read_text(encoding="utf-8-sig", errors="replace").split("\n") if file.is_file() else []
    for number, line in enumerate(map(str.strip, lines), start=1):
        # A run that was killed in mid-line had not yet written that line's captions.
        if not line or (line.startswith("{") and not line.endswith("}")):
            continue
        try:
            entry = json.loads(line)
            if mark := Mark.parse(entry[MARK_COLUMN]):
                yield mark, *(kind(entry[name]) for name, kind in kinds.items())
        except (json.JSONDecodeError, KeyError, TypeError, RecursionError):
            raise ValueError(f"{file}, line {number}: it is not a mark. Restore or delete that line.") from None
        except ValueError as error:
            raise ValueError(f"{file}, line {number}: {error}.") from None


def add_table_marks(table: Path, marks: Iterable[tuple[str, Mark]]) -> None:
    """Takes each row's file, as the table names it."""
    shared = {"table": short_digest(table.name), "time": int(time.time()) - _CLOCK_SLACK}
    entries = [{**shared, "file": short_digest(file), MARK_COLUMN: str(mark)} for file, mark in dict.fromkeys(marks)]
    _append_entries(table.with_name(TABLE_MARKS_NAME), entries)


class TableMarks:
    """They hold for any later table of the folder, which may be a copy."""

    def __init__(self, table: Path) -> None:
        self._models: dict[tuple[str, str], set[str]] = defaultdict(set)  # By the digests of a file and a caption.
        name, changed = short_digest(table.name), table.stat().st_mtime
        entries = _entries_in(table.with_name(TABLE_MARKS_NAME), table=str, file=str, time=int)
        for mark, written_to, file, when in entries:
            for caption in mark.captions if written_to == name or when <= changed else ():
                self._models[file, caption].add(mark.model)

    def authors(self, file: str, caption: str) -> set[str]:
        """The models that wrote this caption for this file. None did if it is a person's."""
        return self._models.get((short_digest(file), caption_digest(caption)), set()) if self._models else set()

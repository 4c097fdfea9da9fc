"""The marks of captions that were filled into a user's table. A shop would not import another column."""

import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from dataset_scripts.readers.items import Item
from dataset_scripts.readers.marks import MARK_COLUMN, Mark, caption_digest, report_marked, short_digest
from dataset_scripts.readers.sidecar_marks import append_entries, entries_in

TABLE_MARKS_NAME = ".table_marks.jsonl"
_CLOCK_SLACK = 2  # seconds, to which some file systems round


def add_table_marks(table: Path, marks: Iterable[tuple[str, Mark]]) -> None:
    """Takes each row's file, as the table names it."""
    shared = {"table": short_digest(table.name), "time": int(time.time()) - _CLOCK_SLACK}
    entries = [{**shared, "file": short_digest(file), MARK_COLUMN: str(mark)} for file, mark in dict.fromkeys(marks)]
    append_entries(table.with_name(TABLE_MARKS_NAME), entries)


class TableMarks:
    """They hold for any later table of the folder, which may be a copy."""

    def __init__(self, table: Path) -> None:
        self._models: dict[tuple[str, str], set[str]] = defaultdict(set)  # By the digests of a file and a caption.
        name, changed = short_digest(table.name), table.stat().st_mtime
        entries = entries_in(table.with_name(TABLE_MARKS_NAME), table=str, file=str, time=int)
        for mark, written_to, file, when in entries:
            for caption in mark.captions if written_to == name or when <= changed else ():
                self._models[file, caption].add(mark.model)

    def authors(self, file: str, caption: str) -> set[str]:
        """The models that wrote this caption for this file. None did if it is a person's."""
        return self._models.get((short_digest(file), caption_digest(caption)), set()) if self._models else set()


def set_marked_apart(table: Path, items: list[Item]) -> None:
    marks, count = TableMarks(table), 0
    for item in items:
        if by_model := [caption for caption in item.captions if marks.authors(item.file, caption)]:
            item.captions = [caption for caption in item.captions if not marks.authors(item.file, caption)]
            item.model_captions, count = [*item.model_captions, *by_model], count + len(by_model)
    report_marked(table, count)

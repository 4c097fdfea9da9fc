"""The caption log, which holds a review's answers or a model's captions. A file's last line replaces its others.

Each line is a JSON object with `caption_log` (the version), `file` (relative to the log), `id`, `split`, `revision`,
`captions`, `model_captions` and `withdrawn`. A file's last line replaces its earlier ones. `withdrawn` holds every
caption that you removed or corrected, so that none comes back from your table. By the digest in `content`, an answer
follows its picture through a new name. Other keys serve the review page's counts, undo and flags.
"""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from dataset_scripts.cache import contents_of
from dataset_scripts.readers.format import AnnotationFile, Format
from dataset_scripts.readers.items import Annotations, Item
from dataset_scripts.tables.names import SPLITS, some
from dataset_scripts.tables.table import checked_caption
from dataset_scripts.tables.text_files import decoded, json_line, parse_json, read_bytes

logger = logging.getLogger(__name__)

LOG_VERSION = 1
REVIEW_SUFFIX = ".review.jsonl"
_TEXTS = ("captions", "model_captions", "withdrawn")
_OPENING = '{"caption_log"'

Entry = dict[str, Any]


class CaptionLog(Format):
    name = "caption log"
    outranks_tables = False  # A log adds to a folder's captions, and must not be read in their place.

    def recognises(self, file: AnnotationFile) -> bool:
        is_new_review = not file.start.strip() and file.path.name.endswith(REVIEW_SUFFIX)
        return is_new_review or bool(re.match(r'\s*\{\s*"caption_log"\s*:', file.start))

    def items(self, file: AnnotationFile) -> Iterator[Item]:
        return _items(read_log(file.path))


def read_beside(log: Path, files: Callable[[], Iterable[str]]) -> Annotations:
    """A log of the `files` of other sources. If it fits none of them, its own are left to be reported as missing."""
    entries = read_log(log, files)
    present = {file: entry for file, entry in entries.items() if Path(file).exists()} or entries
    if gone := [file for file in entries if file not in present]:
        logger.warning("%s: left out %d pictures that are gone: %s.", log, len(gone), some(gone, 3))
    return Annotations(str(log), CaptionLog.name, log.parent, list(_items(present)))


def _items(entries: dict[str, Entry]) -> Iterator[Item]:
    for path, entry in entries.items():
        captions, by_model, withdrawn = (entry[name] for name in _TEXTS)
        if captions or by_model or withdrawn:
            name = entry.get("id") or entry["file"]
            yield Item(name, path, captions, entry.get("split"), model_captions=by_model, withdrawn=withdrawn)


def log_line(log: Path, file: str, **facts: Any) -> str:
    """The path is relative where it can be, so that the log and the pictures can move together."""
    folder = log.absolute().parent.resolve()
    if Path(file).is_absolute() and Path(file).drive == folder.drive:
        file = Path(os.path.relpath(file, folder)).as_posix()
    return json_line({"caption_log": LOG_VERSION, "file": file, **facts}) + "\n"


def read_log(log: Path, files: Callable[[], Iterable[str]] = tuple) -> dict[str, Entry]:
    """Each file's latest entry, by its absolute path.

    An entry whose picture is no longer at its path goes to the one of `files` with that content. Failing that it
    stays, since the picture has most likely been edited.
    """
    folder = log.absolute().parent.resolve()
    entries = [(os.path.normpath(folder / entry["file"]), entry) for entry in _entries(log)]
    now = contents_of({file for file, entry in entries if "content" in entry})
    moved = {entry["content"] for file, entry in entries if entry.get("content") not in (None, now.get(file))}
    homes = {content: file for file, content in contents_of(files()).items()} if moved else {}
    return {
        file if entry.get("content") == now.get(file) else homes.get(entry.get("content", ""), file): entry
        for file, entry in entries
    }


def _entries(log: Path) -> Iterator[Entry]:
    whole, newline, last = read_bytes(log).rpartition(b"\n")
    # Half a character would make all of the text pass for another encoding.
    content = whole if is_cut_short(last.decode(errors="replace")) and b"\0" not in whole else whole + newline + last
    for number, line in enumerate(decoded(content, log, None).split("\n"), start=1):
        if line.strip():
            value = parse_json(line, log, number)
            try:
                yield _checked(value)
            except ValueError as error:
                raise ValueError(f"{log}, line {number}: {error}. Mend or delete that line.") from None


def is_cut_short(last_line: str) -> bool:
    """A writer that was killed leaves half a line, which nobody was told was saved."""
    if not _OPENING.startswith(last_line[: len(_OPENING)]):
        return False
    try:
        json.loads(last_line)
    except (ValueError, RecursionError):
        return True
    return False


def _checked(entry: Any) -> Entry:
    if not isinstance(entry, dict) or not isinstance(entry.get("caption_log"), int):
        raise ValueError("it is not an entry of a caption log")
    if entry["caption_log"] > LOG_VERSION:
        raise ValueError("it is from a newer version of captioner, so upgrade that first")
    names = (entry.get("file"), entry.get("id", "none"), entry.get("content", "none"))
    if not all(isinstance(name, str) and name for name in names):
        raise ValueError("its file, id and content must be text")
    if entry.get("split") not in (None, *SPLITS):
        raise ValueError(f"its split must be one of {', '.join(SPLITS)}")
    for name in _TEXTS:
        texts = entry.get(name, [])
        if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
            raise ValueError(f"{name} must be a list of texts")
        entry[name] = [checked_caption(text) for text in texts if text.strip()]
    return entry

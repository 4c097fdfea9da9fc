"""The inputs under review and the answers so far. An answer is on disk before it counts."""

import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import xxhash

from caption_common.atomic import write_file
from captioner.predictions.outputs import sidecar_text
from captioner.predictions.user_files import UserFile
from dataset_scripts.cache import cache_root, contents_of
from dataset_scripts.readers.caption_log import REVIEW_SUFFIX, Entry, is_cut_short, log_line, read_log
from dataset_scripts.readers.items import Item
from dataset_scripts.readers.media_search import real_paths

_LASTING_NOTES = ("replaced_at", "origins")


class Caption(NamedTuple):
    text: str
    by_model: bool


class Change(NamedTuple):
    """With no captions, the input is skipped, or emptied if it had some."""

    item: int
    revision: int  # The one that the user saw.
    captions: Sequence[Caption]
    notes: Mapping[str, Any] = {}  # Stored with it.


class StaleAnswerError(ValueError):
    pass


def log_named_after(source: str) -> Path:
    return Path(Path(source).resolve().name + REVIEW_SUFFIX).absolute()


def usual_log(source: str, items: Sequence[Item]) -> Path:
    """It is named after the data. A folder that has been renamed keeps the log that it had."""
    log = log_named_after(source)
    for other in () if log.exists() else sorted(log.parent.glob(f"*{REVIEW_SUFFIX}")):
        with suppress(ValueError, OSError):
            if not all(map(os.path.exists, read_log(other))) and _entries_for(items, other)[0]:
                return other
    return log


def _entries_for(items: Sequence[Item], log: Path) -> tuple[dict[int, Entry], int]:
    """By each item's number; and how many fit none."""
    found = read_log(log, lambda: [item.file for item in items])
    saved = {os.path.realpath(file): entry for file, entry in found.items()}
    places = real_paths(item.file for item in items) if saved else []
    return {index: saved[place] for index, place in enumerate(places) if place in saved}, len(saved.keys() - places)


class Answers:
    """Use it in a `with` block, which keeps a second process from writing to the same log."""

    def __init__(self, items: Sequence[Item], log: Path) -> None:
        self.items, self.log = items, log
        self.entries: dict[int, Entry] = {}
        self.unmatched = 0  # Answers in the log whose pictures are not among the items.
        self._writing = threading.Lock()
        self.workplace = cache_root() / "reviews" / xxhash.xxh3_64_hexdigest(os.fsencode(log.resolve()))

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._file = stack.enter_context(UserFile(self.log, "Check it, and start the review again."))
            if b"\0" in self._file.content:
                raise ValueError(f"{self.log} is not a review in UTF-8. Save it as that, or choose another --output.")
            if self.log.exists():
                self.entries, self.unmatched = _entries_for(self.items, self.log)
            self._open = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def captions(self, index: int) -> list[Caption]:
        """As training will read them."""
        item, entry = self.items[index], self.entries.get(index, {})
        by_people = dict.fromkeys([*item.captions, *entry.get("captions", ())], False)
        by_model = {
            text: True for text in [*item.model_captions, *entry.get("model_captions", ())] if text not in by_people
        }
        withdrawn = entry.get("withdrawn", ())
        return [Caption(*caption) for caption in (by_people | by_model).items() if caption[0] not in withdrawn]

    def revision(self, index: int) -> int:
        return self.entries.get(index, {}).get("revision", 0)

    def is_checked(self, index: int) -> bool:
        """Whether a person has answered for it. A replacement in all captions looks at no picture."""
        return index in self.entries and not self.entries[index].get("unchecked")

    def origins(self, index: int) -> dict[str, str]:
        """For each caption that came from replacing, what it was at first."""
        return self.entries.get(index, {}).get("origins", {})

    def save_all(self, changes: Sequence[Change]) -> None:
        """All of them, or none if any is stale."""
        contents = contents_of(self.items[change.item].file for change in changes)
        new = {change.item: self._entry(change, contents.get(self.items[change.item].file)) for change in changes}
        with self._writing:
            if any(change.revision != self.revision(change.item) for change in changes):
                raise StaleAnswerError
            self._append(self._lines(self.log, new))
            # A copy, since other threads are reading the old one.
            self.entries = self.entries | new

    def _entry(self, change: Change, content: str | None) -> Entry:
        """It must hold whichever of the input's past captions the data has by then, since *Save as* writes there."""
        item, last = self.items[change.item], self.entries.get(change.item, {})
        texts = [caption.text for caption in change.captions]
        past = [text for name in ("captions", "model_captions", "withdrawn") for text in last.get(name, ())]
        untouched = set(item.captions).difference(past)
        new = [caption for caption in dict.fromkeys(change.captions) if caption.text not in untouched]
        in_text_files = [sidecar_text([caption.text]).strip() for caption in new]
        withdrawn = dict.fromkeys([*item.captions, *item.model_captions, *past, *in_text_files])
        entry = {
            "id": item.id,
            "split": item.split,
            "revision": change.revision + 1,
            "captions": [text for text, by_model in new if not by_model],
            "model_captions": [text for text, by_model in new if by_model],
            "withdrawn": [text for text in withdrawn if text not in texts],
        }
        if content:
            entry["content"] = content
        if self.captions(change.item) and not change.captions:
            entry["emptied"] = True
        return {**entry, **{name: last[name] for name in _LASTING_NOTES if name in last}, **change.notes}

    def _lines(self, log: Path, entries: Mapping[int, Entry]) -> bytes:
        lines = (
            log_line(
                log, self.items[index].file, **{key: entry[key] for key in entry if key not in ("file", "caption_log")}
            )
            for index, entry in entries.items()
        )
        return "".join(lines).encode()

    def copy_to(self, log: Path) -> Path:
        write_file(log, self._lines(log, self.entries))
        return log

    def _append(self, lines: bytes) -> None:
        end = self._file.content.rfind(b"\n") + 1
        if is_cut_short(self._file.content[end:].decode(errors="replace")):
            self._file.append(lines, start=end)
        else:
            self._file.append(b"\n" + lines)

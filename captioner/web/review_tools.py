"""The review page's tools for all captions at once: find and replace, and saving them as other programs read them."""

import csv
import io
import json
import re
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import xxhash
from fastapi import FastAPI, Response
from pydantic import BaseModel, Field

from caption_common.atomic import write_file
from captioner.predictions.outputs import XmpSidecars, is_described, sidecar_path, sidecar_text, write_sidecar
from captioner.web.review_answers import Answers, Caption, Change, StaleAnswerError
from dataset_scripts.cache import cache_root
from dataset_scripts.readers.caption_log import Entry
from dataset_scripts.readers.items import ReadOptions
from dataset_scripts.readers.marks import MARK_COLUMN, Mark, short_digest
from dataset_scripts.tables.table import checked_caption, file_cell, text_cell

_PREVIEWED = 50
_SOME_MODEL = short_digest("review")  # The log does not say which one wrote a caption.


class Replacement(BaseModel):
    find: str = Field(min_length=1, max_length=1000)
    replace: str = Field(max_length=1000)
    match_case: bool = True
    whole_words: bool = True

    def pattern(self) -> re.Pattern[str]:
        pattern = re.escape(self.find)
        if self.whole_words and re.match(r"\w", self.find):
            pattern = r"\b" + pattern
        if self.whole_words and re.search(r"\w\Z", self.find):
            pattern += r"\b"
        return re.compile(pattern, 0 if self.match_case else re.IGNORECASE)


def add_tools(app: FastAPI, answers: Answers, read_options: ReadOptions) -> None:
    @app.post("/api/replace/preview")
    def preview(asked: Replacement) -> dict[str, Any]:
        changes = _changes_of(answers, asked)
        shown = [
            {
                "id": answers.items[change.item].id,
                "before": [caption.text for caption in change.notes["before"] if caption not in change.captions],
                "after": [caption.text for caption in change.captions if caption not in change.notes["before"]],
            }
            for change in changes[:_PREVIEWED]
        ]
        return {"count": len(changes), "changes": shown, "digest": _digest_of(changes)}

    @app.post("/api/replace")
    def replace(asked: Replacement, previewed: str) -> dict[str, int]:
        """Makes exactly the changes of the preview with that digest, and so makes them once."""
        changes = _changes_of(answers, asked)
        if _digest_of(changes) != previewed:
            raise StaleAnswerError
        answers.save_all(changes)
        return {"count": len(changes)}

    @app.post("/api/replace/undo")
    def undo_replacing() -> dict[str, int]:
        return undo(answers)

    @app.get("/captions.csv")
    def table() -> Response:
        headers = {"Content-Disposition": 'attachment; filename="captions.csv"'}
        return Response(_as_table(answers), media_type="text/csv", headers=headers)

    @app.post("/api/save/{kind}")
    def save(kind: Literal["text", "xmp"], overwrite: bool = False) -> dict[str, int]:
        return _as_xmp(answers, overwrite) if kind == "xmp" else as_text_files(answers, overwrite, read_options)


def _changes_of(answers: Answers, asked: Replacement) -> list[Change]:
    """A model's caption stays a model's. The log keeps the old captions, so undoing outlives the server."""
    pattern, moment = asked.pattern(), time.time_ns() // 1000

    def replaced(text: str) -> str:
        new = pattern.sub(lambda _: asked.replace, text)
        if new == text:
            return text
        if not asked.replace:  # A word that is taken out leaves two spaces.
            new = re.sub(" +", " ", new)
        return checked_caption(new.strip())

    changes = []
    for index in range(len(answers.items)):
        revision, old = answers.revision(index), answers.captions(index)
        new = [Caption(replaced(text), by_model) for text, by_model in old]
        if new != old:
            known = answers.origins(index)
            origins = known | {now: known.get(then, then) for (then, _), (now, _) in zip(old, new, strict=True)}
            unchecked = not answers.is_checked(index)
            notes = {"replaced_at": moment, "before": old, "origins": origins, "unchecked": unchecked}
            changes.append(Change(index, revision, [caption for caption in new if caption.text], notes))
    return changes


def _digest_of(changes: list[Change]) -> str:
    return xxhash.xxh3_64_hexdigest(repr([(one.item, one.revision, one.captions) for one in changes]).encode())


def last_replaced(answers: Answers) -> tuple[dict[int, Entry], int]:
    """The entries of the last replacement that nobody has changed since, and how many others it had."""
    entries = answers.entries
    last = max((entry["replaced_at"] for entry in entries.values() if "replaced_at" in entry), default=0)
    replaced = {index: entry for index, entry in entries.items() if entry.get("replaced_at") == last}
    undoable = {index: entry for index, entry in replaced.items() if "before" in entry}
    return undoable, len(replaced) - len(undoable)


def undo(answers: Answers) -> dict[str, int]:
    undoable, kept = last_replaced(answers)
    if not undoable:
        raise ValueError("There is nothing to undo. Only the last replacement can be undone, and only once.")
    changes = [
        Change(index, one["revision"], list(map(Caption._make, one["before"])), {"unchecked": one.get("unchecked")})
        for index, one in undoable.items()
    ]
    answers.save_all(changes)
    return {"count": len(changes), "kept": kept}


def _as_table(answers: Answers) -> bytes:
    has_splits = len({item.split for item in answers.items}) > 1
    columns = ["file", "caption", "split", MARK_COLUMN] if has_splits else ["file", "caption", MARK_COLUMN]
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, extrasaction="ignore", quoting=csv.QUOTE_ALL)
    writer.writeheader()
    for index, item in enumerate(answers.items):
        for caption, by_model in answers.captions(index):
            row = {"file": file_cell(item.id), "caption": text_cell(caption), "split": item.split}
            writer.writerow(row | {MARK_COLUMN: str(Mark.of(_SOME_MODEL, [caption])) if by_model else ""})
    return text.getvalue().encode("utf-8-sig", "replace")


def as_text_files(answers: Answers, overwrite: bool, options: ReadOptions) -> Counter[str]:
    captioned = _captioned(answers)
    owners = Counter(sidecar_path(file, options.caption_extension) for file in captioned)

    def write(file: str, captions: list[Caption], wrote: list[str]) -> str | None:
        if owners[path := sidecar_path(file, options.caption_extension)] > 1:
            raise ValueError(f"{path} would be the text file of several pictures. Rename one of them.")
        captions = captions[:1] if options.text_files == "whole" else captions
        texts = [caption.text for caption in captions]
        if path.is_file() and path.read_text("utf-8", "replace").strip() == "\n".join(texts):
            return "".join(wrote)  # It is left alone, with its line breaks, and stays whose it was.
        by_model = [caption.text for caption in captions if caption.by_model]
        mark = Mark.of(_SOME_MODEL, by_model) if by_model else None
        return sidecar_text(texts) if write_sidecar(path, file, texts, mark, overwrite, wrote) else None

    return _for_each(captioned, write, answers.workplace / "text_files.json")


def _as_xmp(answers: Answers, overwrite: bool) -> Counter[str]:
    """A picture has one description, which is its first caption."""
    captioned = {file: captions for file, captions in _captioned(answers).items() if captions or is_described(file)}
    sidecars = XmpSidecars(list(captioned), overwrite)

    def write(file: str, captions: list[Caption], wrote: list[str]) -> str | None:
        text, by_model = captions[0] if captions else Caption("", False)
        return text if sidecars.describe(file, text, _SOME_MODEL if by_model else None, wrote) else None

    return _for_each(captioned, write, answers.workplace / "xmp_sidecars.json")


def _captioned(answers: Answers) -> dict[str, list[Caption]]:
    """With the pictures whose captions were all removed, since those may be in their files still."""
    found = {
        item.file: captions
        for index, item in enumerate(answers.items)
        if (captions := answers.captions(index)) or answers.entries.get(index, {}).get("withdrawn")
    }
    if any(Path(file).is_relative_to(cache_root()) for file in found):
        raise ValueError("These pictures lie inside a table or an archive, where no file can be put. Save a table.")
    return found


def _for_each(captioned: dict[str, list[Caption]], write: Callable[..., str | None], record: Path) -> Counter[str]:
    """`write` gives the text that it wrote, or None if it kept a person's. By the `record`, it knows its own again."""
    wrote = json.loads(record.read_bytes()) if record.exists() else {}
    counts: Counter[str] = Counter()
    try:
        for file, captions in captioned.items():
            text = write(file, captions, [wrote.get(file, "")])
            counts["kept" if text is None else "written"] += 1
            wrote[file] = text or ""
    finally:
        write_file(record, json.dumps(wrote))
    return counts

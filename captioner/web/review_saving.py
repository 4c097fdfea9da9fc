"""A review's captions in the forms that other programs read: a table, text files, or XMP sidecars."""

import csv
import io
import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from caption_common.atomic import write_file
from captioner.predictions.outputs import sidecar_path, sidecar_text, write_sidecar
from captioner.predictions.xmp_sidecars import XmpSidecars
from captioner.web.review_answers import Answers, Caption
from dataset_scripts.cache.location import cache_root
from dataset_scripts.readers.items import ReadOptions
from dataset_scripts.readers.marks import MARK_COLUMN, Mark, short_digest
from dataset_scripts.tables.formulas import file_cell, text_cell

_SOME_MODEL = short_digest("review")  # The log does not say which one wrote a caption.


def as_table(answers: Answers) -> bytes:
    has_splits = len({item.split for item in answers.items}) > 1
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL)
    writer.writerow(["file", "caption", *["split"] * has_splits, MARK_COLUMN])
    for index, item in enumerate(answers.items):
        for caption, by_model in answers.captions(index):
            mark = Mark.of(_SOME_MODEL, [caption]) if by_model else ""
            writer.writerow([file_cell(item.id), text_cell(caption), *[item.split] * has_splits, mark])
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


def as_xmp(answers: Answers, overwrite: bool) -> Counter[str]:
    """A picture has one description, which is its first caption."""
    is_described = XmpSidecars([], overwrite=False, adobe_names=False).has
    captioned = {file: captions for file, captions in _captioned(answers).items() if captions or is_described(file)}
    sidecars = XmpSidecars(list(captioned), overwrite, adobe_names=False)

    def write(file: str, captions: list[Caption], wrote: list[str]) -> str | None:
        text, by_model = captions[0] if captions else Caption("", False)
        return text if sidecars.write(file, text, _SOME_MODEL if by_model else None, wrote) else None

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

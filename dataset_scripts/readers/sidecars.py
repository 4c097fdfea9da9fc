"""A text file beside each picture or clip, with a caption on each line or one description; or a JSON file."""

import logging
import re
from collections.abc import Container, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dataset_scripts.readers.items import Annotations, Item, ReadOptions
from dataset_scripts.readers.marks import Mark, marks_of, report_marked
from dataset_scripts.readers.media_search import by_products, readable_name, visible_entries
from dataset_scripts.readers.photo_metadata import read_photo_metadata
from dataset_scripts.readers.rows import read_samples
from dataset_scripts.tables.names import has_media_suffix, some, split_among, split_named, without_media_suffix
from dataset_scripts.tables.table import StoredMedia, checked_caption, errors_at
from dataset_scripts.tables.text_files import parse_json, read_text

logger = logging.getLogger(__name__)

SIDECARS = "text file beside each media file"
_SUFFIXES = (".txt", ".TXT", ".caption")
_REMEDY = "Add --text-files whole to read each file as one caption, or --text-files lines."


class _Media(NamedTuple):
    """Paths are plain text, since a `Path` for each of 100,000 files takes seconds."""

    name: str  # Within the data's folder.
    path: str
    texts: list[Path]
    has_json: bool


def caption_file_names(name: str, extension: str | None = None) -> list[str]:
    """What the captions of the file `name` may be called. The first is the usual one."""
    if extension is not None and (not re.fullmatch(r"\.?\w+", extension) or has_media_suffix(f".{extension}")):
        raise ValueError(f"--caption-extension {extension!r} is no text file's. Give one such as .txt or .caption.")
    suffixes = ["." + extension.lstrip(".")] if extension else _SUFFIXES
    return list(dict.fromkeys(stem + suffix for stem in (without_media_suffix(name), name) for suffix in suffixes))


def caption_files(name: str, names: Container[str], extension: str | None = None) -> list[str]:
    """Those of `names` that caption the file `name`. `a.jpg.txt` wins over `a.txt`, which may be `a.png`'s."""
    found = [one for one in caption_file_names(name, extension) if one in names]
    return [one for one in found if name + Path(one).suffix not in set(found) - {one}]


def read_sidecars(folder: Path, options: ReadOptions) -> Annotations | None:
    """Text files, or else JSON files, or else the photos' metadata. None if there is none of those."""
    found = _media_in(folder, options.caption_extension, tells=True)
    if any(media.texts for media in found):
        return _read_text_sidecars(folder, found, options)
    if any(media.has_json for media in found):
        return _read_json_sidecars(folder, found, options)
    return read_photo_metadata(folder, _bare(found), options)


def _read_text_sidecars(folder: Path, found: list[_Media], options: ReadOptions) -> Annotations:
    items = _bare(found)
    owners: dict[Path, Item] = {}
    for media, item in zip(found, items, strict=True):
        text = _only_text(media.texts, options.encoding)
        if text and owners.setdefault(text, item) is not item:
            raise ValueError(f"{text} matches 2 files: {owners[text].file}, {item.file}. Rename or remove one.")
    marks = marks_of({text: Path(item.file) for text, item in owners.items()})
    spaced = []
    for text, item in owners.items():
        is_by_model = partial(_is_by_model, marks=marks.get(text, []))
        content = read_text(text, options.encoding).strip()
        lines = [content] if options.text_files == "whole" else content.split("\n")
        if options.text_files is None and len(lines) > 1 and not is_by_model(content):
            if _reads_as_one_description(lines):
                raise ValueError(f"{text} may be one description, and not a caption on each line. {_REMEDY}")
            if not all(map(str.strip, lines)):
                spaced.append(str(text))
        with errors_at(text):
            item.captions = [checked_caption(line.strip()) for line in lines if line.strip()]
        item.set_apart(is_by_model)
    report_marked(folder, sum(len(item.model_captions) for item in items))
    if spaced:
        logger.warning("Each paragraph of %s is read as a caption of its own. %s", some(spaced, 2), _REMEDY)
    return Annotations(str(folder), SIDECARS, folder, items)


def _only_text(texts: list[Path], encoding: str | None) -> Path | None:
    """Tags in `a.txt` and a sentence in `a.caption` are no two references."""
    if len(texts) > 1:
        by_content = {read_text(text, encoding).strip(): text for text in texts}
        texts = [text for content, text in by_content.items() if content]
    if len(texts) > 1:
        choices = " or ".join(text.suffix for text in texts)
        raise ValueError(f"{texts[0]} and {texts[1].name} caption one picture. Give --caption-extension {choices}.")
    return next(iter(texts), None)


def pictures_in(folder: Path) -> list[Item]:
    """Every picture and clip in a folder and below it, without captions."""
    return _bare(_media_in(folder))


def _bare(found: list[_Media]) -> list[Item]:
    return [Item(readable_name(media.name), media.path, [], split_among(media.name.split("/")[:-1])) for media in found]


def _media_in(folder: Path, extension: str | None = None, tells: bool = False) -> list[_Media]:
    found = list(_walk(folder, "", set(), extension))
    # A clip for which somebody has written `a.mov.txt` is meant.
    meant = {media.name for media in found if any(text.stem.lower().endswith(".mov") for text in media.texts)}
    passed_over = by_products(folder, [media.name for media in found if media.name not in meant], tells)
    return [media for media in found if media.name not in passed_over]


def _is_by_model(text: str, marks: list[Mark]) -> bool:
    """Whether it is one of a model's captions, or has nothing but those on its lines."""
    lines = [line for line in text.split("\n") if line.strip()]
    return any(mark.covers(text) or all(map(mark.covers, lines)) for mark in marks)


def _reads_as_one_description(lines: list[str]) -> bool:
    """It has a heading, paragraphs of several sentences, or a sentence that goes on in the next line."""
    text = "\n".join(line.strip() for line in lines)
    has_heading = re.search(r"(?m)^#{1,6} |^\*\*.+\*\*|:\n", text)
    has_sentences = re.search(r"\w{3}[.!?] +[A-Z]|。.", text)
    is_wrapped = text[0].isupper() and text.endswith((".", "!", "?")) and re.search(r"(?m)^.{50,}[\w,]\n[a-z]", text)
    return bool(has_heading or is_wrapped or (has_sentences and "\n\n" in text))


def _read_json_sidecars(folder: Path, found: list[_Media], options: ReadOptions) -> Annotations:
    samples = []
    for media in found:
        sample: dict[str, Any] = {"media": StoredMedia(readable_name(media.name), media.path)}
        if media.has_json and (path := Path(media.path).with_suffix(".json")).is_file():
            sample["json"] = parse_json(read_text(path, options.encoding), path)
        samples.append(sample)
    part = read_samples(samples, str(folder), "JSON file beside each media file", options, folder)
    for item in part.items:
        item.split = item.split or split_among(item.id.split("/")[:-1])
    return part


def _walk(folder: Path, within: str, seen: set[str], extension: str | None) -> Iterator[_Media]:
    entries = visible_entries(str(folder), seen)
    names = {entry.name for entry in entries}
    holds_others = not all(map(has_media_suffix, names))
    for entry in entries:
        texts = [folder / name for name in caption_files(entry.name, names, extension)] if holds_others else []
        media = _Media(within + entry.name, entry.path, texts, f"{entry.name.rpartition('.')[0]}.json" in names)
        if entry.is_dir():
            inside = list(_walk(Path(entry.path), f"{media.name}/", seen, extension))
            is_frames = texts and inside and not any(frame.texts for frame in inside)
            yield from [media] if is_frames and not is_collection(entry.name) else inside
        elif has_media_suffix(entry.name):
            yield media


def is_collection(name: str) -> bool:
    """`train.txt` beside `train/` lists its pictures; it is not a clip's caption."""
    return bool(split_named(name)) or name.lower() == "images"

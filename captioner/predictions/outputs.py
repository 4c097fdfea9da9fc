"""The outputs of `captioner caption` that are a file for each input: text, XMP, and a drawn explanation.

Files are UTF-8 without a byte-order mark; in Excel, open a CSV through Data > From Text/CSV. So that text in a CSV
cannot become a formula, a caption that starts with `=`, `+`, `-` or `@` gets `'` in front, which reading takes off
again.

One command at a time may write to an output. If you change that file during a run, your change stays and the run stops.
`--resume` matches rows by their paths, so use the same working folder. It stops if a caption that it would keep is from
other weights or another prompt, but never for one that a person wrote or corrected.

An XMP sidecar gets `dc:description` and, for up to 250 characters, the alt text. It keeps all else, and a new one
starts from the XMP inside the picture. The sidecars are checked with ExifTool, and have not been opened in photo
managers.
"""

import hashlib
import io
import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from captioner.predictions.bulk import identity
from captioner.predictions.user_files import UserFile, is_free
from dataset_scripts.readers.marks import MARK_COLUMN, Mark, add_mark, marks_of
from dataset_scripts.readers.photo_metadata import Metadata, Packet, metadata_of, read_packet, xmp_names
from dataset_scripts.readers.sidecars import caption_file_names
from dataset_scripts.tables.names import has_media_suffix
from dataset_scripts.tables.text_files import read_text
from modeling_captioning.media import is_url

_BLANK_BYTES = 16
_LONGEST_ALT_TEXT = 250  # The standard's limit.
_DESCRIPTIONS = ("description", "exif_description")
_TILE, _LABEL, _GAP, _COLUMNS, _OBJECTS_SHOWN = 200, 46, 10, 6, 5
_PICTURE, _WORD, _BAR, _ROW = 300, 150, 240, 33
# Pillow's own font has only Latin letters, so a system font with more is tried first.
_FONTS = ("NotoSansCJK-Regular.ttc", "DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf")

Record = dict[str, Any]  # "file" and "caption"; with --num-captions also "score" and "candidates".


class Written(NamedTuple):
    """What a model wrote for one input."""

    record: Record
    model: str  # Its digest.
    frames: Any = None  # What it read.
    details: Any = None  # The pipeline's result for the best caption.

    def texts(self) -> list[str]:
        return [candidate["caption"] for candidate in self.record.get("candidates", [self.record])]

    def mark(self) -> Mark:
        return Mark.of(self.model, self.texts())

    def marked(self) -> Record:
        return {**self.record, MARK_COLUMN: str(self.mark())}


class Output(ABC):
    """A place where captions go. Making one refuses, before any work, to overwrite unasked."""

    @abstractmethod
    def has(self, file: str) -> bool:
        """Whether it holds something for this input, and keeps that."""

    @abstractmethod
    def write(self, written: Written) -> None:
        """A `ValueError` fails only this input."""

    def authors(self) -> dict[frozenset[str], Path]:
        """For each set of models that may have written a kept caption, a file that holds one."""
        return {}


class FilePerInput(Output):
    def __init__(self, path_of: Callable[[str], Path], inputs: Sequence[str], resume: bool, overwrite: bool) -> None:
        self._path_of, self._inputs, self._resume, self._overwrite = path_of, inputs, resume, overwrite
        owners = dict.fromkeys(map(identity, inputs), "an input")
        existing = []
        for file in inputs:
            path = path_of(file)
            place = identity(str(path))
            if place in owners:
                raise ValueError(f"{file}: its output, {path}, is also {owners[place]}; rename one of them")
            owners[place] = f"the output for {file}"
            if not (resume or overwrite) and is_filled(path):
                existing.append(path)
        if existing:
            others = f", as do {len(existing) - 1} more" if len(existing) > 1 else ""
            raise ValueError(f"{existing[0]}: it exists{others}; add --resume to keep it, or --overwrite to replace it")

    def has(self, file: str) -> bool:
        return self._resume and is_filled(self._path_of(file))


def is_filled(path: Path) -> bool:
    """Labelling tools leave an empty text file beside each picture that has no caption yet."""
    with suppress(ValueError, OSError):
        if path.is_file() and path.stat().st_size < _BLANK_BYTES:
            return bool(read_text(path).strip())
    return os.path.lexists(path)


class TextFiles(FilePerInput):
    def write(self, written: Written) -> None:
        file = written.record["file"]
        path = self._path_of(file)
        if not write_sidecar(path, file, written.texts(), written.mark(), self._overwrite):
            raise ValueError(f"{path} appeared during the run and was kept; --overwrite replaces it")

    def authors(self) -> dict[frozenset[str], Path]:
        authors: dict[frozenset[str], Path] = {}
        kept = {self._path_of(file): Path(file) for file in self._inputs if self.has(file)}
        for sidecar, marks in marks_of(kept).items():
            with suppress(ValueError, OSError):  # What is not text, no model wrote.
                for line in read_text(sidecar).strip().split("\n") if marks else ():
                    if models := frozenset(mark.model for mark in marks if mark.covers(line)):
                        authors.setdefault(models, sidecar)
        return authors


def sidecar_path(file: str, extension: str | None) -> Path:
    """The caption file that it already has, of whatever kind, so that it never gets two."""
    if is_url(file):
        raise ValueError(f"{file}: no file can be written beside a URL; use --output instead of --sidecar")
    path = Path(file) if Path(file).name not in ("", "..") else Path(identity(file))
    is_named_by_stem = not (path.is_dir() or has_media_suffix(path.name))
    paths = [path.parent / name for name in caption_file_names(path.stem if is_named_by_stem else path.name, extension)]
    existing = [one for one in reversed(paths) if os.path.lexists(one)]  # `a.jpg.txt` wins, as it does in reading.
    return next(filter(is_filled, existing), (existing or paths)[0])


def sidecar_text(captions: Sequence[str]) -> str:
    return "".join(" ".join(caption.splitlines()) + "\n" for caption in captions)


def write_sidecar(
    path: Path, file: str, captions: Sequence[str], mark: Mark | None, overwrite: bool, wrote: Container[str] = ()
) -> bool:
    """False if a person's text is there, and stays. With no `captions`, the text file is removed."""
    with UserFile(path, follows_link=False) as sidecar:
        if not overwrite and is_filled(path):
            text, marks = sidecar.content.decode(errors="replace"), marks_of({path: Path(file)}).get(path, [])
            if not (text in wrote or all(is_free(line, marks) for line in text.split("\n"))):
                return False
        if mark:  # It is on disk before the text, so that no kill leaves a caption without one.
            with sidecar.explained():
                add_mark(path, Path(file), mark)
        if captions:
            sidecar.replace(sidecar_text(captions).encode())
        else:
            sidecar.remove()
    return True


class XmpSidecars(FilePerInput):
    """A picture that has a description keeps it, unless that is to be overwritten. The picture is never touched."""

    def __init__(self, inputs: list[str], overwrite: bool, adobe_names: bool = False) -> None:
        super().__init__(partial(_xmp_path, adobe_names), inputs, resume=not overwrite, overwrite=overwrite)

    def has(self, file: str) -> bool:
        return self._resume and is_described(file)

    def write(self, written: Written) -> None:
        self.describe(written.record["file"], written.record["caption"], written.model)

    def describe(self, file: str, caption: str, model: str | None, wrote: Container[str] = ()) -> bool:
        """False if a person's description is there, and stays. With no `model`, a person wrote the caption."""
        with UserFile(self._path_of(file)) as sidecar:
            found = _metadata(file)

            def may_replace(*fields: str) -> bool:
                return all(is_free(text, found.marks, wrote) for text in found.texts(*fields))

            if not (self._overwrite or may_replace(*_DESCRIPTIONS)):
                return False
            # Photo managers read a sidecar in place of the picture's own XMP, with its rating and keywords.
            packet = read_packet(sidecar.path) if sidecar.content.strip() else found.own_packet or Packet.parse(b"")
            packet.set_text("description", caption)
            if found.has_exif_description or packet.text("exif_description"):  # Immich would show that instead.
                packet.set_text("exif_description", caption)
            if len(caption) <= _LONGEST_ALT_TEXT and (self._overwrite or may_replace("alt_text")):
                packet.set_text("alt_text", caption)
            elif packet.text("alt_text") and may_replace("alt_text"):  # It would lose its mark.
                packet.set_text("alt_text", "")
            if model or packet.text("mark"):
                packet.set_text("mark", str(Mark.of(model, [caption])) if model else "")
            sidecar.replace(packet.to_bytes())
        return True


def _xmp_path(adobe_names: bool, file: str) -> Path:
    """The one that it has, so that it never gets two."""
    media = Path(file)
    if is_url(file) or media.is_dir():
        raise ValueError(f"{file}: only a file can have an XMP sidecar; use --output instead of --xmp")
    names, present = xmp_names(media.name), _Present(media.parent)
    usual = media.with_suffix(".xmp").name if adobe_names else names[0]
    return media.with_name(next((name for name in names if name in present), usual))


def is_described(file: str) -> bool:
    try:
        return not all(map(is_free, _metadata(file).texts(*_DESCRIPTIONS)))
    except ValueError:  # Writing names the fault, and the other files go on.
        return False


def _metadata(file: str) -> Metadata:
    return metadata_of(Path(file), _Present(Path(file).parent))


class _Present:
    """The names in a folder, as they are now: a person may describe a picture during the run."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __contains__(self, name: object) -> bool:
        return os.path.isfile(self._folder / str(name))  # noqa: PTH113 (raises for no name)


class Explanations(FilePerInput):
    """Draws why a model wrote a caption: its likely words, or where MLAIC looked for each word and what it found."""

    def write(self, written: Written) -> None:
        drawing = io.BytesIO()
        draw_explanation(written.frames, written.details).save(drawing, "PNG")
        with UserFile(self._path_of(written.record["file"]), follows_link=False) as explanation:
            if self._overwrite or not explanation.content.strip():
                explanation.replace(drawing.getvalue())


def explanation_path(folder: Path, file: str) -> Path:
    """The digest keeps files of one name apart, and gives the same name in every run."""
    whole = identity(file)
    stem = re.sub(r"[^\w-]+", "_", Path(whole).stem)[:40]
    return folder / f"{stem}-{hashlib.sha256(os.fsencode(whole)).hexdigest()[:12]}.png"


def draw_explanation(frames: Any, result: dict[str, Any]) -> Image.Image:
    picture = Image.fromarray(frames.pixels[len(frames.pixels) // 2])
    return _attention_sheet(picture, result) if "attention" in result else _words_sheet(picture, result)


def _words_sheet(picture: Image.Image, result: dict[str, Any]) -> Image.Image:
    """The picture, and beside it a bar for the probability of each likely word."""
    picture, words, top = _fitted(picture, _PICTURE), result["likely_words"], _GAP + 36
    left = 3 * _GAP + _PICTURE
    sheet = Image.new("RGB", (left + _WORD + _BAR + 60, top + _PICTURE + _GAP), "white")
    _write(sheet, (_GAP, _GAP), result["generated_text"], 20, "black", sheet.width - 2 * _GAP)
    sheet.paste(picture, (_GAP, top))
    _write(sheet, (left, top), "Likely words, and the chance that a caption has each", 15, "#444444", _WORD + _BAR + 50)
    for row, (word, chance) in enumerate(sorted(words.items(), key=lambda entry: -entry[1]), start=1):
        y, end = top + _ROW * row, left + _WORD + round(_BAR * chance)
        _write(sheet, (left, y), word, 18, "black", _WORD - _GAP)
        ImageDraw.Draw(sheet).rectangle((left + _WORD, y + 2, end, y + 20), fill="#3b6fb6")
        _write(sheet, (end + 6, y + 2), f"{chance:.0%}", 15, "#444444", 50)
    return sheet


def _fitted(picture: Image.Image, longest: int) -> Image.Image:
    return picture.resize([max(1, round(side * longest / max(picture.size))) for side in picture.size])


def _attention_sheet(picture: Image.Image, result: dict[str, Any]) -> Image.Image:
    picture = _fitted(picture, _TILE)
    tags = result.get("tags", [""] * len(result["tokens"]))
    tiles = [(picture, "", "")] + [
        (_lit(picture, weights), word, tag)
        for weights, word, tag in zip(result["attention"], result["tokens"], tags, strict=True)
    ]
    headings = [(result["generated_text"], 20, "black")]
    for title, key in (("Objects", "objects"), ("Likely words", "likely_words")):
        if named := [f"{name} {share:.0%}" for name, share in result.get(key, {}).items()]:
            headings.append((f"{title}: {', '.join(named[:_OBJECTS_SHOWN])}", 15, "#444444"))

    top, cell_width, cell_height = _GAP + 30 * len(headings), _TILE + _GAP, picture.height + _LABEL + _GAP
    width = _GAP + _COLUMNS * cell_width
    sheet = Image.new("RGB", (width, top + math.ceil(len(tiles) / _COLUMNS) * cell_height), "white")
    for line, (text, size, colour) in enumerate(headings):
        _write(sheet, (_GAP, _GAP + 30 * line), text, size, colour, width - 2 * _GAP)
    for index, (tile, word, tag) in enumerate(tiles):
        x, y = _GAP + index % _COLUMNS * cell_width, top + index // _COLUMNS * cell_height
        sheet.paste(tile, (x, y))
        _write(sheet, (x, y + picture.height + 3), word, 18, "black", _TILE)
        _write(sheet, (x, y + picture.height + 27), tag, 13, "#444444", _TILE)
    return sheet


def _lit(picture: Image.Image, weights: np.ndarray) -> Image.Image:
    """The picture, dimmed where the word's attention is low against its peak."""
    light = Image.fromarray(np.uint8(255 * weights / weights.max())).resize(picture.size, Image.Resampling.BICUBIC)
    dimmed = Image.blend(picture.convert("L").convert("RGB"), Image.new("RGB", picture.size, "#000020"), 0.75)
    return Image.composite(Image.blend(picture, Image.new("RGB", picture.size, "#ffd000"), 0.25), dimmed, light)


def _write(sheet: Image.Image, place: tuple[int, int], text: str, size: int, colour: str, width: int) -> None:
    text = " ".join(text.split())
    while size > 7 and _font(size).getlength(text) > width:
        size -= 1
    ImageDraw.Draw(sheet).text(place, text, fill=colour, font=_font(size))


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in _FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)

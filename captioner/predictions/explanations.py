"""Draws why a model wrote a caption: its likely words, or where MLAIC looked for each word and what it found."""

import math
from contextlib import suppress
from functools import cache
from typing import IO, Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_TILE, _LABEL, _GAP, _COLUMNS, _OBJECTS_SHOWN = 200, 46, 10, 6, 5
_PICTURE, _WORD, _BAR, _ROW = 300, 150, 240, 33
# Pillow's own font has only Latin letters, so a system font with more is tried first.
_FONTS = ("NotoSansCJK-Regular.ttc", "DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf")


def draw_explanation(pipe: Any, frames: Any, target: IO[bytes], **options: Any) -> None:
    result = pipe(frames, **dict.fromkeys(pipe.predictor.details, True), **options)[0]
    picture = Image.fromarray(frames.pixels[len(frames.pixels) // 2])
    sheet = _attention_sheet(picture, result) if "attention" in result else _words_sheet(picture, result)
    sheet.save(target, format="PNG")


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

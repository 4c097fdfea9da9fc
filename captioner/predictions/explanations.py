"""Draws where MLAIC looked for each word, with the word's supertag and the objects that it found."""

import math
from contextlib import suppress
from functools import cache
from typing import IO, Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_TILE, _LABEL, _GAP, _COLUMNS, _OBJECTS_SHOWN = 200, 46, 10, 6, 5
# Pillow's own font has only Latin letters, so a system font with more is tried first.
_FONTS = ("NotoSansCJK-Regular.ttc", "DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf")


def draw_explanation(pipe: Any, frames: Any, target: IO[bytes], **options: Any) -> None:
    result = pipe(frames, **dict.fromkeys(pipe.predictor.details, True), **options)[0]
    picture = Image.fromarray(frames.pixels[len(frames.pixels) // 2])
    picture = picture.resize([max(1, round(side * _TILE / max(picture.size))) for side in picture.size])
    tags = result.get("tags", [""] * len(result["tokens"]))
    tiles = [(picture, "", "")] + [
        (_lit(picture, weights), word, tag)
        for weights, word, tag in zip(result["attention"], result["tokens"], tags, strict=True)
    ]
    headings = [(result["generated_text"], 20, "black")]
    if objects := list(result.get("objects", {}).items())[:_OBJECTS_SHOWN]:
        headings.append(("Objects: " + ", ".join(f"{name} {share:.0%}" for name, share in objects), 15, "#444444"))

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
    sheet.save(target, format="PNG")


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

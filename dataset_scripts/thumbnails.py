"""Small copies of pictures and clips, for a page to show."""

import io
from typing import Any

from PIL import Image

from modeling_captioning.media import read_frames


def small_frames(source: Any, count: int, side: int) -> list[Image.Image]:
    """As `read_frames`, within a square of `side` pixels and without the file's metadata."""

    def shrink(frame: Image.Image) -> Image.Image:
        frame = frame.copy()
        frame.thumbnail((side, side))
        frame.info.clear()
        return frame

    return read_frames(source, count, shrink, least_side=side)


def as_jpeg(picture: Image.Image, quality: int = 82) -> bytes:
    picture.save(content := io.BytesIO(), "JPEG", quality=quality)
    return content.getvalue()

"""What the kinds of clip have in common, and those that need no video decoder."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from PIL import Image

from .media_images import as_shown, decoding
from .media_limits import Refusal, check_animation_size, check_frame_count, reason_of


class Clip(ABC):
    @abstractmethod
    def timeline(self) -> Sequence[int]:
        """When each frame appears and, last, when the clip ends; in any unit."""

    @abstractmethod
    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        """Decodes the frames at these rising indices, one at a time."""

    def check(self) -> None:
        for _ in self.frames(range(len(self.timeline()) - 1)):
            pass


def evenly_spaced(timeline: Sequence[int], count: int) -> list[int]:
    """Cuts the clip into `count` equal spans, and gives the frame on show in the middle of each."""
    start, length = timeline[0], timeline[-1] - timeline[0]
    return [bisect_right(timeline, start + (2 * span + 1) * length // (2 * count)) - 1 for span in range(count)]


def animation_timeline(delays: Iterable[float]) -> list[int]:
    """Browsers show a frame for 100 ms when it asks for 10 or fewer."""
    return [0, *accumulate(round(delay) if delay > 10 else 100 for delay in delays)]


class FrameSequence(Clip):
    """A list, an array or a folder of frames, each shown for the same time."""

    def __init__(self, items: Any, read_picture: Callable[[Any], Image.Image]) -> None:
        if len(items) == 0:
            raise Refusal("it holds no frames; a clip needs one picture at least")
        check_frame_count(len(items))
        self._items, self._read_picture = items, read_picture

    def timeline(self) -> Sequence[int]:
        return range(len(self._items) + 1)

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        for index in indices:
            item = self._items[index]
            try:
                yield self._read_picture(item)
            except (Refusal, OSError) as error:
                name = Path(item).name if isinstance(item, str | Path) else index
                raise Refusal(f"frame {name}: {reason_of(error)}") from error


class Animation(Clip):
    """An animated WebP, PNG or AVIF, or a GIF that the caller has opened with Pillow."""

    def __init__(self, picture: Image.Image) -> None:
        self._picture = picture
        with decoding():
            self._length: int = getattr(picture, "n_frames", 1)
        check_animation_size(*picture.size, self._length)
        # An APNG may begin with a stand-in for viewers that cannot animate.
        self._first = 1 if picture.info.get("default_image") else 0

    def timeline(self) -> Sequence[int]:
        indices = range(self._length - self._first)
        return animation_timeline(self._load(index).info.get("duration", 0) for index in indices)

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        with decoding():
            self._picture.seek(0)
        return (as_shown(self._load(index)) for index in indices)

    def _load(self, index: int) -> Image.Image:
        with decoding():
            self._picture.seek(self._first + index)
            self._picture.load()
        return self._picture


def is_animated(picture: Image.Image) -> bool:
    """The further pictures in a TIFF or a JPEG are pages, previews or depth maps, not frames."""
    with decoding():
        return picture.format in ("GIF", "PNG", "WEBP", "AVIF") and getattr(picture, "is_animated", False)


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `2.jpg` before `10.jpg`."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], name

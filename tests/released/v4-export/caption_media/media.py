"""The one way in for pictures and clips, so that training and captioning see the same pixels."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from .media_clips import Animation, Clip, FrameSequence, evenly_spaced, is_animated, natural_order
from .media_formats import gif_delays, is_gif, read_head, video_demuxer
from .media_images import as_shown, open_picture, picture_from_array
from .media_limits import Refusal, reason_of
from .media_streams import is_url, open_stream
from .media_videos import Video

# Suffixes only choose files from a folder.
PICTURE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".gif", ".webp", ".avif", ".tif", ".tiff", ".bmp", ".jp2"}
    | {".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif"}
)
MEDIA_SUFFIXES = PICTURE_SUFFIXES | (
    {".mp4", ".m4v", ".mov", ".3gp", ".avi", ".webm", ".mkv", ".mpg", ".mpeg", ".mts", ".m2ts", ".flv", ".wmv", ".ogv"}
)


class MediaError(ValueError):
    """A picture or a clip cannot be read. `reason` gives the cause and the remedy."""

    def __init__(self, file: str | os.PathLike[str], reason: str) -> None:
        super().__init__(os.fspath(file), reason)
        self.file, self.reason = os.fspath(file), reason

    def __str__(self) -> str:
        return f"{self.file}: {self.reason}"


def read_frames(
    source: Any, count: int, shrink: Callable[[Image.Image], Image.Image] | None = None, least_side: int | None = None
) -> list[Image.Image]:
    """Gives a still picture as one RGB frame, and a clip as `count` frames, evenly spaced in time.

    `source` is a path, an http(s) URL, bytes, a binary file, a PIL image, an array or a tensor, a folder or a list of
    frames, or a dict with `path` and `bytes`. `shrink` gets each distinct frame as soon as it is decoded.
    A large JPEG is decoded at a half, a quarter or an eighth of its size, if that leaves `least_side` pixels.
    """
    if count < 1:
        raise ValueError(f"the number of frames must be 1 or more, not {count}")
    shrink = shrink or (lambda frame: frame)
    with _naming(source), _open(source) as media:
        if not isinstance(media, Clip):
            if least_side and media is not source:
                media.draft(None, (least_side, least_side))
            return [shrink(as_shown(media))]
        indices = evenly_spaced(media.timeline(), count)
        distinct = sorted(set(indices))
        frames = dict(zip(distinct, map(shrink, _of_one_size(media.frames(distinct))), strict=True))
        return [frames[index] for index in indices]


def is_clip(source: Any) -> bool:
    with _naming(source), _open(source) as media:
        return isinstance(media, Clip)


def check_media(path: Any) -> None:
    """Raises `MediaError` if `read_frames` would, for any number of frames."""
    with _naming(path), _open(path) as media:
        if isinstance(media, Clip):
            media.check()
            return
        if media is not path:
            media.draft(None, (1, 1))  # A JPEG is still read to its end, at an eighth of the size.
        as_shown(media)


def frame_files(folder: Path) -> list[Path]:
    """The pictures directly in a folder, in natural order."""
    names = [file.name for file in folder.iterdir() if file.suffix.lower() in PICTURE_SUFFIXES]
    return [folder / name for name in sorted(names, key=natural_order) if not name.startswith(".")]


@contextmanager
def _open(source: Any) -> Iterator[Image.Image | Clip]:
    if isinstance(source, Mapping):
        source = _stored_media(source)
    if isinstance(source, Image.Image):
        with _keeping_place(source):
            yield Animation(source) if is_animated(source) else source
    elif isinstance(source, np.ndarray) or hasattr(source, "is_floating_point"):
        yield FrameSequence(source, _read_picture) if source.ndim == 4 else picture_from_array(source)
    elif isinstance(source, list | tuple):
        yield FrameSequence(source, _read_picture)
    elif isinstance(source, str | os.PathLike) and not is_url(source) and _as_path(source).is_dir():
        yield FrameSequence(frame_files(Path(source)), _read_picture)
    else:
        with open_stream(source) as stream:
            head = read_head(stream)
            if demuxer := video_demuxer(head):
                yield Video(stream, demuxer)
            elif is_gif(head) and len(gif_delays(stream, stop_at=2)) > 1:
                yield Video(stream, "gif")
            else:
                picture = open_picture(stream)
                yield Animation(picture) if is_animated(picture) else picture


def _stored_media(entry: Mapping[str, Any]) -> Any:
    if entry.get("bytes") is not None:
        return entry["bytes"]
    if not isinstance(entry.get("path"), str | os.PathLike):
        raise Refusal("it has neither `bytes` nor a `path`; give one of them")
    if is_url(entry["path"]):
        raise Refusal("a URL inside a data set's row is not fetched; download the file first")
    return entry["path"]


def _as_path(source: str | os.PathLike[str]) -> Path:
    # `Path("")` is the working folder.
    if not os.fspath(source) or "\0" in os.fspath(source):
        raise Refusal("it is not a valid path; check the file's name")
    return Path(source)


def _read_picture(source: Any) -> Image.Image:
    if isinstance(source, Image.Image):
        return as_shown(source)
    with _open(source) as media:
        if isinstance(media, Clip):
            raise Refusal("it is a clip itself; the frames of a clip must be still pictures")
        return as_shown(media)


def _of_one_size(frames: Iterator[Image.Image]) -> Iterator[Image.Image]:
    """Fits frames into the first one's size with black bars, as a player does when the size changes."""
    size = None
    for frame in frames:
        size = size or frame.size
        yield frame if frame.size == size else ImageOps.pad(frame, size)


@contextmanager
def _keeping_place(picture: Image.Image) -> Iterator[None]:
    place = picture.tell()
    try:
        yield
    finally:
        with suppress(EOFError, OSError, ValueError):
            picture.seek(place)


@contextmanager
def _naming(source: Any) -> Iterator[None]:
    try:
        yield
    except (Refusal, OSError) as error:
        raise MediaError(_name(source), reason_of(error)) from error


def _name(source: Any) -> str:
    if isinstance(source, Mapping):
        names = [source.get("path")]
    else:
        names = [source, getattr(source, "filename", None), getattr(source, "name", None)]
    paths = (os.fspath(name) for name in names if isinstance(name, str | os.PathLike) and name)
    return next(paths, f"<{type(source).__name__}>")

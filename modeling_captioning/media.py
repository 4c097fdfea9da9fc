"""The one way in for pictures, clips and stored features, so that training and captioning see the same numbers.

Pictures may be JPEG, PNG, WebP, AVIF, TIFF, BMP, PNM, JPEG 2000, GIF or, with the `heic` extra, HEIC. Clips may be
animations, folders of frames, MP4, MOV, 3GP, AVI, WebM, MKV, MPEG, FLV, WMV or Ogg. SVG and playlists are refused. An
array holds integers, or floats from 0 to 1, with frames as a fourth axis in front; in doubt, a tensor has its channels
first and an array last. The pipeline takes a list as a batch, so nest a list of frames.

The model sees what a viewer shows, as 8-bit sRGB, with orientation, pixel shape and any ICC profile applied. What is
transparent becomes white, or grey behind a white drawing. A large JPEG is decoded at a reduced size where that leaves
twice the model's pixels. HDR video is not tone-mapped, nor interlaced video deinterlaced. For n frames, a clip is cut
into n equal spans, and each gives the frame on show in its middle.

A picture may have 175 million pixels, a frame 40 million, a clip 250,000 frames, and an animation 10 billion pixels in
all. A download may take 1 GiB and 300 seconds. A file that cannot be read raises `MediaError`, a `ValueError` with a
`file` and a `reason`. A cut-off recording that stores no total length may be read as a shorter clip.
"""

import http.client
import io
import math
import os
import stat
import string
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from .media_clips import Animation, Clip, FrameSequence, Video, evenly_spaced, gif_delays, is_animated, natural_order
from .media_pictures import (
    DOWNLOAD_SECONDS,
    MAX_STREAM_BYTES,
    SILENCE_SECONDS,
    Refusal,
    as_shown,
    is_gif,
    open_picture,
    picture_from_array,
    read_head,
    reason_of,
    truncated,
    video_demuxer,
)

# Suffixes only choose files from a folder.
PICTURE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".gif", ".webp", ".avif", ".tif", ".tiff", ".bmp", ".jp2"}
    | {".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif"}
)
MEDIA_SUFFIXES = PICTURE_SUFFIXES | (
    {".mp4", ".m4v", ".mov", ".3gp", ".avi", ".webm", ".mkv", ".mpg", ".mpeg", ".mts", ".m2ts", ".flv", ".wmv", ".ogv"}
)


MAX_NUMBERS = 2**24  # in one input
FEATURE_NAMES = ("features", "feat", "feats", "feature", "x")
_NO_BACKBONE = (
    "this model was trained on stored features, and has no backbone to read a picture or clip; give features made as "
    "its training features were, as an array or a .npy file"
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
    elif isinstance(source, np.ndarray) or _is_tensor(source):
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


def _is_tensor(source: Any) -> bool:
    """An export reads media with this file, and has no torch."""
    return hasattr(source, "is_floating_point")


def is_url(source: object) -> bool:
    return isinstance(source, str) and source[:8].lower().startswith(("http://", "https://"))


@contextmanager
def open_stream(source: Any) -> Iterator[IO[bytes]]:
    if is_url(source):
        with _download(source) as stream:
            yield stream
    elif isinstance(source, str | os.PathLike):
        # Opening a pipe would wait for ever for its writer.
        if not stat.S_ISREG(Path(source).stat().st_mode):
            raise Refusal("it is not a regular file; save it to one first")
        with Path(source).open("rb") as stream:
            yield stream
    elif isinstance(source, bytes | bytearray | memoryview):
        yield io.BytesIO(source)
    elif not hasattr(source, "read"):
        raise Refusal("it is not media; give a path, a URL, bytes, a binary file, a PIL image, an array or frames")
    elif getattr(source, "closed", False):
        raise Refusal("the file is closed; keep it open, or give its path")
    elif not isinstance(source.read(0), bytes):
        raise Refusal("it was opened as text; open it with mode 'rb'")
    elif hasattr(source, "seekable") and source.seekable():
        position = source.tell()
        try:
            yield source
        finally:
            source.seek(position)
    else:
        with _spooled(source) as stream:
            yield stream


@contextmanager
def _download(url: str) -> Iterator[IO[bytes]]:
    deadline = time.monotonic() + DOWNLOAD_SECONDS
    try:
        with _request(url) as response:
            promised = response.length
            _check_length(promised or 0)
            with _spooled(response, deadline) as stream:
                if promised is not None and stream.tell() < promised:
                    raise truncated("download")
                yield stream
    except urllib.error.HTTPError as error:
        error.close()
        raise Refusal(f"the server answered {error.code} {error.reason}; check the address") from error
    except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
        cause = getattr(error, "reason", error)
        if isinstance(cause, TimeoutError):
            cause = f"the server was silent for the limit of {SILENCE_SECONDS:g} seconds"
        raise Refusal(f"the download failed ({cause}); check the address and try again") from error


def _request(url: str) -> http.client.HTTPResponse:
    # Unlike the default opener, this one has no handler for a redirect to another protocol.
    opener = urllib.request.OpenerDirector()
    for handler in (
        urllib.request.ProxyHandler,
        urllib.request.HTTPHandler,
        urllib.request.HTTPSHandler,
        urllib.request.HTTPRedirectHandler,
        urllib.request.HTTPErrorProcessor,
        urllib.request.HTTPDefaultErrorHandler,
        urllib.request.UnknownHandler,
    ):
        opener.add_handler(handler())
    try:
        parts = urllib.parse.urlsplit(url)
        path, query = (urllib.parse.quote(part, safe=string.punctuation) for part in (parts.path, parts.query))
        request = urllib.request.Request(parts._replace(path=path, query=query).geturl())
        request.add_header("User-Agent", "captioner")
        return opener.open(request, timeout=SILENCE_SECONDS)
    except ValueError as error:
        raise urllib.error.URLError(error) from error


@contextmanager
def _spooled(source: Any, deadline: float = float("inf")) -> Iterator[IO[bytes]]:
    # `read1` returns what has arrived, so a trickle of bytes cannot outlast the deadline.
    read = getattr(source, "read1", source.read)
    with tempfile.SpooledTemporaryFile(max_size=2**24) as stream:
        while chunk := read(2**16):
            _check_length(stream.tell() + len(chunk))
            if time.monotonic() > deadline:
                raise Refusal(f"the download took over the limit of {DOWNLOAD_SECONDS:g} seconds; save it to a file")
            stream.write(chunk)
        yield stream


def _check_length(length: int) -> None:
    if length > MAX_STREAM_BYTES:
        raise Refusal(f"it is over the limit of {MAX_STREAM_BYTES:,} bytes for a stream; save it to a file first")


def read_vectors(source: Any, width: int) -> np.ndarray:
    """An array, a tensor, a list of numbers, or a .npy or .npz file, as (regions, width)."""
    is_path = isinstance(source, str | os.PathLike)
    with naming(os.fspath(source) if is_path else f"<{type(source).__name__}>"):
        if is_path and Path(source).suffix.lower() in (".npy", ".npz"):
            source = read_array_file(Path(source))
        elif not (_is_tensor(source) or isinstance(source, np.ndarray | list | tuple)):
            raise Refusal(_NO_BACKBONE)
        else:
            source = source.detach().cpu().float().numpy() if _is_tensor(source) else np.asarray(source)
            if source.ndim > 2 and source.shape[-1] == width:
                raise Refusal("one input is (channels,) or (regions, channels); give several inputs as a list")
            if source.ndim > 2:
                raise Refusal(_NO_BACKBONE)
        vectors = as_vectors(source)
        if vectors.shape[1] != width:
            raise Refusal(f"its features are {vectors.shape[1]} wide, but this model reads {width}; check their source")
        return vectors


def as_vectors(stored: Any) -> np.ndarray:
    """One input's array, perhaps still on disk, as float32 (regions, channels). Final rows of zeros are padding."""
    _check_header(stored.shape, stored.dtype)
    with np.errstate(over="ignore"):
        array = np.asarray(stored).astype(np.float32)
    while array.ndim > 2 and len(array) == 1:
        array = array[0]
    if array.ndim == 3 and array.shape[0] != array.shape[1] == array.shape[2]:
        array = array.transpose(1, 2, 0)  # A square grid with the channels first.
    if array.ndim > 3 or (array.ndim == 3 and not array.shape[0] == array.shape[1] != array.shape[2]):
        raise Refusal(f"the shape {array.shape} does not show which axis is channels; save it as (regions, channels)")
    if not np.isfinite(array).all():
        raise Refusal("its features hold NaN or infinity; compute them again, and pad with zeros")
    vectors = array.reshape(-1, array.shape[-1])
    filled = np.flatnonzero(vectors.any(1))
    return vectors[: filled[-1] + 1 if len(filled) else 1]


def _check_header(shape: tuple[int, ...] | None, dtype: np.dtype) -> None:
    if dtype.kind not in "fiub":
        raise Refusal(f"its features are of type {dtype}, not numbers; save them as float32")
    if not shape or 0 in shape:
        raise Refusal(f"its features have the shape {shape}, which holds no vector; compute them again")
    if math.prod(shape) > MAX_NUMBERS:
        raise Refusal(f"its shape {shape} is over the limit of {MAX_NUMBERS:,} numbers for one input; keep fewer rows")


def read_array_file(path: Path) -> np.ndarray:
    """The array of a file that holds one input. An archive may hold others beside it, such as boxes."""
    if path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            return read_array(file)
    with zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        chosen = names if len(names) == 1 else [name for name in FEATURE_NAMES if name in names]
        if not chosen or "ids" in names:
            raise Refusal(f"it holds the arrays {names[:10]}, not one input's `features`; name it with --features")
        with archive.open(f"{chosen[0]}.npy") as file:
            return read_array(file)


def read_array(file: IO[bytes]) -> np.ndarray:
    shape, _, dtype = read_header(file)
    _check_header(shape, dtype)
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether it is in Fortran order, and the type of the .npy array that starts here."""
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read(file)
    if dtype.hasobject:
        raise Refusal(
            "it holds a pickled array of Python objects, which could run code when loaded; save features as numbers, "
            "padded with zeros or an array for each id, and ids with .astype(str)"
        )
    return shape, is_fortran, dtype


@contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except (Refusal, OSError) as error:
        raise MediaError(name, reason_of(error)) from error
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise MediaError(name, f"it cannot be read as an array of numbers ({error!s:.200}); save it again") from error

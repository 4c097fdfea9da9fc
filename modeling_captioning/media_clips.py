"""The kinds of clip: frames in a list or a folder, animations, and videos, which PyAV decodes."""

import io
import re
import struct
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from PIL import Image

from .media_pictures import (
    MAX_FRAME_PIXELS,
    Refusal,
    as_shown,
    check_animation_size,
    check_frame_count,
    check_frame_size,
    decoding,
    reason_of,
    truncated,
)

# Keyed by the signs of a display matrix's first four terms. Phones record sideways and store the turn.
_UPRIGHT_BY_MATRIX: dict[tuple[int, ...], Image.Transpose] = {
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
# The decoder's own limit catches a header that understates the size. It counts padding, hence the margin.
_DECODER_OPTIONS = {"max_pixels": str(MAX_FRAME_PIXELS * 11 // 10)}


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


@dataclass
class _Index:
    timeline: Sequence[int]
    # Where decoding can start, as (time, packet number). Empty if frames can only be found by counting them.
    keyframes: list[tuple[int, int]]


class Video(Clip):
    """Goes through the packets twice: once for their times, and once to decode those that the wanted frames need."""

    def __init__(self, stream: IO[bytes], demuxer: str) -> None:
        self._stream, self._demuxer = stream, demuxer

    def timeline(self) -> Sequence[int]:
        return self._index.timeline

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        done = 0
        try:
            for picture in self._pictures(indices, skip=True):
                yield picture
                done += 1
        except Refusal:
            if not self._index.keyframes:
                raise
            # A file may mark as a keyframe what is none. The last word goes to plain decoding, as in `check`.
            yield from self._pictures(indices[done:], skip=False)

    def check(self) -> None:
        indices = range(len(self.timeline()) - 1)
        with self._open() as track:
            for _ in self._decode(track, indices, skip=False):
                pass

    def _pictures(self, indices: Sequence[int], skip: bool) -> Iterator[Image.Image]:
        with self._open() as track, closing(self._decode(track, indices, skip)) as decoded:
            # Browsers ignore the pixel shape that a GIF declares.
            pixel_aspect = 1 if self._demuxer == "gif" else float(track.sample_aspect_ratio or 1)
            for position, frame in enumerate(decoded):
                if position == 0:
                    turn = _turn_upright(frame)
                picture = _to_picture(frame, pixel_aspect)
                yield picture if turn is None else picture.transpose(turn)

    @cached_property
    def _index(self) -> _Index:
        if self._demuxer == "gif":
            return _Index(animation_timeline(gif_delays(self._stream)), [])
        check_complete(self._stream, self._demuxer)
        times, keyframes, ending = array("q"), [], (-(2**63), 0)
        with self._open() as track:
            check_frame_count(track.frames if self._demuxer == "mov" else 0)
            for number, packet in enumerate(_packets(track)):
                check_frame_count(number + 1)
                time = packet.pts or 0
                if packet.is_keyframe:
                    keyframes.append((time, number))
                if not packet.is_discard:  # A trimmed video keeps frames that it does not show.
                    times.append(time)
                    ending = max(ending, (time, packet.duration or 0))
            # These store frames in the order of decoding, and not the time at which each is shown.
            reordered = self._demuxer in ("avi", "asf", "mpeg") and track.codec_context.has_b_frames
        if not times:
            raise Refusal("the video holds no frames; copy or download it again")
        starts = sorted(set(times))
        if len(starts) < len(times):
            return _Index(range(len(times) + 1), [])
        last_delay = ending[1] if ending[1] > 0 else (starts[-1] - starts[0]) // max(1, len(starts) - 1) or 1
        can_skip = not reordered and keyframes == sorted(keyframes)
        return _Index([*starts, starts[-1] + last_delay], keyframes if can_skip else [])

    def _decode(self, track: Any, indices: Sequence[int], skip: bool) -> Generator[Any, None, None]:
        """Yields the decoder's frame for each index. One that the decoder leaves out is filled by its neighbour."""
        timeline, keyframes = self._index.timeline, self._index.keyframes
        done, index, frame = 0, -1, None

        def needed_packets() -> Iterator[Any]:
            skipping = False
            for number, packet in enumerate(_packets(track)):
                keyframe = bisect_right(keyframes, timeline[indices[done]], key=lambda entry: entry[0]) - 1
                if skip and keyframe >= 0 and number < keyframes[keyframe][1]:
                    skipping = True
                    continue
                if skipping:
                    track.codec_context.flush_buffers()
                    skipping = False
                yield packet
            yield None

        for packet in needed_packets():
            for frame in track.codec_context.decode(packet):
                check_frame_size(frame.width, frame.height)
                index = bisect_left(timeline, frame.pts) if keyframes and frame.pts is not None else index + 1
                while indices[done] <= index:
                    yield frame
                    done += 1
                    if done == len(indices):
                        return
        if frame is None:
            raise Refusal("none of the video's frames can be decoded; copy or download it again")
        for _ in indices[done:]:
            yield frame

    @contextmanager
    def _open(self) -> Iterator[Any]:
        # Inside `try`, the import is not a requirement of saved models that only ever see pictures.
        try:
            import av
        except ImportError as error:
            raise Refusal("reading a clip needs PyAV; run `pip install av`") from error
        self._stream.seek(0)
        # Without a name or a protocol, FFmpeg can reach nothing but these bytes.
        nameless = SimpleNamespace(read=self._stream.read, seek=self._seek, tell=self._stream.tell)
        try:
            with av.open(
                nameless,
                "r",
                format=self._demuxer,
                options=dict(_DECODER_OPTIONS),
                container_options={"protocol_whitelist": "none"},
                metadata_errors="replace",
            ) as container:
                cover_art = av.stream.Disposition.attached_pic
                track = next((track for track in container.streams.video if not track.disposition & cover_art), None)
                if track is None:
                    raise Refusal("the file has no video track; give a picture or a clip")
                if track.codec_context is None:
                    raise Refusal("the video's codec is not supported; convert it to H.264 MP4")
                if track.codec_context.width == 0:  # All that is left of a size that the decoder has refused.
                    raise Refusal(
                        f"its frames are damaged, or over the limit of {MAX_FRAME_PIXELS:,} pixels; "
                        "copy it again or scale it down"
                    )
                check_frame_size(track.codec_context.width, track.codec_context.height)
                track.codec_context.options = dict(_DECODER_OPTIONS)
                yield track
        except av.FFmpegError as error:
            raise Refusal(f"the clip is damaged or truncated ({error.strerror}); copy or download it again") from error

    def _seek(self, offset: int, whence: int) -> int:
        """FFmpeg tries offsets that may not exist, and expects a status where Python raises."""
        try:
            return self._stream.seek(offset, whence)
        except (OSError, ValueError, OverflowError):
            return -1


def _packets(track: Any) -> Iterator[Any]:
    """The track's packets from its first keyframe on: a recording may begin with some that cannot be decoded."""
    started = False
    for packet in track.container.demux(track):
        if packet.is_corrupt:
            raise Refusal("the clip is damaged or truncated; copy or download it again")
        started = started or packet.is_keyframe
        if started and packet.size:
            yield packet


def _turn_upright(frame: Any) -> Image.Transpose | None:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    terms = struct.unpack_from("2i4x2i", bytes(matrix))
    return _UPRIGHT_BY_MATRIX.get(tuple(round(term / (max(map(abs, terms)) or 1)) for term in terms))


def _to_picture(frame: Any, pixel_aspect: float) -> Image.Image:
    has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    picture = Image.fromarray(frame.to_ndarray(format="rgba" if has_alpha else "rgb24", threads=1))
    if has_alpha:
        picture = as_shown(picture)
    if pixel_aspect != 1 and 0.25 <= pixel_aspect <= 4:
        picture = picture.resize((max(1, round(picture.width * pixel_aspect)), picture.height))
    return picture


def gif_delays(stream: IO[bytes], stop_at: int | None = None) -> list[int]:
    """Each frame's delay in milliseconds. Walks the blocks up to the end mark, decoding nothing."""

    def take(length: int) -> bytes:
        data = stream.read(length)
        if len(data) < length:
            raise truncated("GIF")
        return data

    def skip_palette(flags: int) -> None:
        take(6 << (flags & 7) if flags & 0x80 else 0)

    stream.seek(6)
    width, height, flags = struct.unpack("<HHBxx", take(7))
    skip_palette(flags)
    delays: list[int] = []
    delay = 0
    while len(delays) != stop_at and (mark := take(1)) != b";":
        if mark == b",":
            left, top, frame_width, frame_height, flags = struct.unpack("<HHHHB", take(9))
            skip_palette(flags)
            delays.append(delay)
            delay = 0
            check_animation_size(max(width, left + frame_width), max(height, top + frame_height), len(delays))
        elif mark != b"!":
            raise Refusal(f"the GIF is damaged after frame {len(delays)}; copy or download it again")
        label, length = take(2)  # In a frame, the first of these is the code size.
        if (mark, label, length) == (b"!", 0xF9, 4):
            hundredths, length = struct.unpack("<xHxB", take(5))
            delay = 10 * hundredths
        while length:
            length = take(length + 1)[-1]
    return delays


def check_complete(stream: IO[bytes], demuxer: str) -> None:
    """FFmpeg plays what it finds of a cut-off file without an error, so the lengths that it declares are checked."""
    part_length = {"mov": _box_length, "avi": _riff_length, "matroska": _element_length}.get(demuxer)
    if part_length is None:
        return
    position, end = 0, stream.seek(0, io.SEEK_END)
    while position < end:
        stream.seek(position)
        length = part_length(stream.read(16).ljust(16, b"\0"))
        if not length:
            return
        position += length
    if position > end:
        raise truncated("video")


# Each of these gives the length of the part that starts with `header`, or 0 if there is no telling.


def _box_length(header: bytes) -> int:
    length, kind, long_length = struct.unpack(">I4sQ", header)
    # Some phones append data of their own, which is no box.
    if kind not in b"ftyp moov mdat moof mfra free skip wide uuid meta sidx styp".split():
        return 0
    return long_length if length == 1 else length


def _riff_length(header: bytes) -> int:
    kind, length = struct.unpack_from("<4sI", header)
    return length + 8 if kind == b"RIFF" and length not in (0, 0xFFFFFFFF) else 0


def _element_length(header: bytes) -> int:
    name_bytes = 9 - header[0].bit_length()
    size_bytes = 9 - header[name_bytes].bit_length()
    if name_bytes > 4 or size_bytes > 8:
        return 0
    unknown = (1 << 7 * size_bytes) - 1
    size = int.from_bytes(header[name_bytes : name_bytes + size_bytes]) & unknown
    # A live recording leaves sizes unknown: step inside, to the parts that have one.
    return name_bytes + size_bytes + (0 if size == unknown else size)

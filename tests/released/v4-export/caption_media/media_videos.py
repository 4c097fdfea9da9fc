"""Reads videos and animated GIFs through PyAV."""

import struct
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import IO, Any

from PIL import Image

from .media_clips import Clip, animation_timeline
from .media_formats import check_complete, gif_delays
from .media_images import as_shown
from .media_limits import MAX_FRAME_PIXELS, Refusal, check_frame_count, check_frame_size

# Keyed by the signs of a display matrix's first four terms. Phones record sideways and store the turn.
_UPRIGHT: dict[tuple[int, ...], Image.Transpose] = {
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
    return _UPRIGHT.get(tuple(round(term / (max(map(abs, terms)) or 1)) for term in terms))


def _to_picture(frame: Any, pixel_aspect: float) -> Image.Image:
    has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    picture = Image.fromarray(frame.to_ndarray(format="rgba" if has_alpha else "rgb24", threads=1))
    if has_alpha:
        picture = as_shown(picture)
    if pixel_aspect != 1 and 0.25 <= pixel_aspect <= 4:
        picture = picture.resize((max(1, round(picture.width * pixel_aspect)), picture.height))
    return picture

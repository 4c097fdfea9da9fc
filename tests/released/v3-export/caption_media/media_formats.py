"""Tells a file's format from its bytes, and whether they are all there.

FFmpeg plays what it finds of a cut-off file without an error, so the lengths that a file declares are checked here.
"""

import io
import re
import struct
from typing import IO

from .media_limits import Refusal, check_animation_size, truncated

_PICTURE_BRANDS = rb"avif|avis|heic|heix|hevc|heim|heis|mif1|msf1"

# FFmpeg is always told which demuxer to use. Left to guess, it would also obey playlists, which name other files.
_DEMUXERS = {
    "mov": rb"....(?:ftyp(?!" + _PICTURE_BRANDS + rb")|moov|mdat|wide|free|skip)",
    "avi": rb"RIFF....AVI ",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "mpeg": rb"\x00\x00\x01\xba",
    "mpegts": rb"(?!GIF8)(?:(?:G.{187}){3}G|(?:....G.{187}){4})",
    "flv": rb"FLV\x01",
    "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "ogg": rb"OggS",
}
_PICTURE_MAGIC = rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II[*+]\x00|MM\x00[*+]|BM|P[1-6]\s|....ftypavi[fs]"
_HEIC = rb"....ftyp(?:hei|hev|m[is]f1)"
_MISTAKES = {
    rb"\Z": "the file is empty; copy or download it again",
    rb"version https://git-lfs": "it is a Git LFS pointer, not the media; run `git lfs pull`",
    _HEIC: "it is a damaged HEIC picture, or pillow-heif is missing; install captioner[heic], or convert it to JPEG",
    rb"\s*<(?:.*<)?svg": "SVG drawings are not supported; convert it to PNG",
    rb"#EXTM3U|ffconcat": "it is a playlist, and those are not followed; give the clip itself",
    _PICTURE_MAGIC: "the picture's header is damaged or truncated; copy or download it again",
}
_WEB_PAGE = rb"(?i)(?:\xef\xbb\xbf)?\s*<(?:!doctype html|html|head|body|!--|script|meta|title)"


def read_head(stream: IO[bytes]) -> bytes:
    stream.seek(0)
    head = stream.read(1024)
    stream.seek(0)
    return head


def is_gif(head: bytes) -> bool:
    return head.startswith((b"GIF87a", b"GIF89a"))


def is_heic(head: bytes) -> bool:
    return bool(re.match(_HEIC, head, re.DOTALL))


def video_demuxer(head: bytes) -> str | None:
    if re.match(_PICTURE_MAGIC, head, re.DOTALL):
        return None
    return next((name for name, magic in _DEMUXERS.items() if re.match(magic, head, re.DOTALL)), None)


def unrecognised(head: bytes) -> Refusal:
    if re.match(_WEB_PAGE, head):
        return Refusal("it is an HTML page, not a picture or a clip; download the media itself")
    reasons = (reason for magic, reason in _MISTAKES.items() if re.match(magic, head, re.DOTALL))
    return Refusal(next(reasons, "it is not a picture or a clip in a supported format; convert it to JPEG, PNG or MP4"))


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

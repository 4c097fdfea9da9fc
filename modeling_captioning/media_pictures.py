"""Tells a file's format from its bytes, and turns any picture into the RGB pixels that a viewer shows.

Each limit on size is checked before the memory or time is spent.
"""

import functools
import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFilter, UnidentifiedImageError

MAX_PICTURE_PIXELS = 175_000_000  # Just under the point where Pillow refuses a picture by itself.
MAX_FRAME_PIXELS = 40_000_000  # 8K video has 33 million, and a decoder holds several frames.
MAX_FRAMES = 250_000
MAX_ANIMATION_PIXELS = 10_000_000_000  # Each frame is drawn over the last, so none can be skipped.
MAX_STREAM_BYTES = 2**30
SILENCE_SECONDS = 30.0
DOWNLOAD_SECONDS = 300.0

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

# A closed list: some of Pillow's other readers start programs, as EPS does.
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "PPM", "JPEG2000", "AVIF", "HEIF")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PALE = 232  # Of 255. Anything lighter hardly shows against white.
_MOST_PALE_OUTLINE = 0.25
_GREY = (112, 112, 112)  # Both white and black show against it.


class Refusal(ValueError):
    """Why some media cannot be read. `media.py` adds the file's name."""


def reason_of(error: Refusal | OSError) -> str:
    if isinstance(error, Refusal):
        return str(error)
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return "the file does not exist; check the path"
    return f"it cannot be read ({error.strerror or error}); check the path and its permissions"


def truncated(kind: str) -> Refusal:
    return Refusal(f"the {kind} is truncated; copy or download it again")


def check_picture_size(width: int, height: int) -> None:
    _check_size("the picture is", width, height, MAX_PICTURE_PIXELS)


def check_frame_size(width: int, height: int) -> None:
    _check_size("its frames are", width, height, MAX_FRAME_PIXELS)


def check_frame_count(frames: int) -> None:
    if frames > MAX_FRAMES:
        raise Refusal(f"it has more frames than the limit of {MAX_FRAMES:,}; cut it into shorter clips")


def check_animation_size(width: int, height: int, frames: int) -> None:
    check_frame_size(width, height)
    check_frame_count(frames)
    if width * height * frames > MAX_ANIMATION_PIXELS:
        raise Refusal(
            f"its frames together have more pixels than the limit of {MAX_ANIMATION_PIXELS:,}; "
            "shorten it, scale it down or convert it to MP4"
        )


def _check_size(subject: str, width: int, height: int, limit: int) -> None:
    if width * height > limit:
        raise Refusal(f"{subject} {width}x{height}, over the limit of {limit:,} pixels; scale it down")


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


@contextmanager
def decoding() -> Iterator[None]:
    """Pillow reports a damaged file with exceptions of many kinds."""
    try:
        yield
    except Refusal:
        raise
    except Image.DecompressionBombError as error:
        limit = min(MAX_PICTURE_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PICTURE_PIXELS))
        raise Refusal(f"the picture is over the limit of {limit:,} pixels; scale it down") from error
    except MemoryError:
        raise
    except Exception as error:
        raise Refusal(f"the picture is damaged or truncated ({error}); copy or download it again") from error


def open_picture(stream: IO[bytes]) -> Image.Image:
    """Reads the header only."""
    head = read_head(stream)
    Image.init()
    if is_heic(head):
        _register_heic()
    with decoding():
        try:
            picture = Image.open(stream, formats=[name for name in _FORMATS if name in Image.OPEN])
        except UnidentifiedImageError:
            raise unrecognised(head) from None
    check_picture_size(*picture.size)
    return picture


@functools.cache
def _register_heic() -> None:
    try:
        import pillow_heif
    except ImportError:
        return
    pillow_heif.register_heif_opener()


def as_shown(picture: Image.Image) -> Image.Image:
    """A new picture: upright, 8-bit sRGB, on a backing where it was transparent, and without metadata."""
    check_picture_size(*picture.size)
    if 0 in picture.size:
        raise Refusal("the picture has no pixels; check how it was made")
    with decoding():
        picture.load()
        turn = _turn_upright(picture)
        profile = picture.info.get("icc_profile")
        if picture.mode in ("I", "F") or picture.mode.startswith("I;16"):
            picture = _in_eight_bits(picture)
        if picture.has_transparency_data:
            picture = picture.convert("LA" if picture.mode in ("L", "LA", "La") else "RGBA")
            shown = Image.new("RGB", picture.size, _backing(picture))
            shown.paste(_in_srgb(picture, profile), mask=picture.getchannel("A"))
        else:
            shown = _in_srgb(picture, profile)
    shown.info = {}
    return shown if turn is None else shown.transpose(turn)


def _backing(picture: Image.Image) -> str | tuple[int, int, int]:
    """White, unless much of the outline of what is drawn would vanish against that, as a white logo's does."""
    outline = np.asarray(picture.getchannel("A").filter(ImageFilter.FIND_EDGES))
    is_pale = np.asarray(picture.convert("L")) >= _PALE
    return _GREY if outline[is_pale].sum() > _MOST_PALE_OUTLINE * outline.sum() else "white"


def picture_from_array(array: Any) -> Image.Image:
    """Takes a NumPy array or a tensor: (height, width), or with 1, 3 or 4 channels first or last."""
    is_tensor = not isinstance(array, np.ndarray)
    shape = tuple(array.shape)
    channels_first, channels_last = (len(shape) == 3 and shape[axis] in (1, 3, 4) for axis in (0, -1))
    if 0 in shape or not (len(shape) == 2 or channels_first or channels_last):
        raise Refusal(
            f"the shape {shape} is not a picture's; give (height, width, 3) or (3, height, width), "
            "with frames as a first axis for a clip"
        )
    # Where the shape allows both, follow each library's custom.
    channels_first = channels_first and (is_tensor or not channels_last)
    height, width = shape[1:] if channels_first else shape[:2]
    check_picture_size(width, height)
    if is_tensor:
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    pixels = _as_bytes(np.moveaxis(array, 0, -1) if channels_first else array)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _as_bytes(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind == "u" and values.itemsize == 2:
        return (values >> 8).astype(np.uint8)
    if values.dtype.kind not in "fb":
        raise Refusal(f"the range of {values.dtype} pixels is unknown; convert them to uint8, or to floats from 0 to 1")
    low, high = float(values.min()), float(values.max())
    if not -1e-3 <= low <= high <= 1 + 1e-3:
        raise Refusal(f"its values run from {low:g} to {high:g}; give floats from 0 to 1, or uint8")
    return np.rint(values.astype(np.float32) * 255).astype(np.uint8)


def _in_eight_bits(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    values = np.asarray(picture)
    if picture.format == "PPM" and picture.mode == "I":
        values = values.astype(np.uint16)
    grey = _as_bytes(values)
    if "transparency" in picture.info:
        grey = np.dstack([grey, _as_bytes(values != picture.info["transparency"])])
    return Image.fromarray(grey)


def _turn_upright(picture: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, OSError, struct.error):
        return None  # Viewers show a picture whose metadata is damaged.


def _in_srgb(picture: Image.Image, profile: bytes | None) -> Image.Image:
    mode = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(picture.mode, "RGB")
    transform = _srgb_transform(profile, mode) if profile and isinstance(profile, bytes) else None
    return picture.convert("RGB") if transform is None else transform.apply(picture.convert(mode))


@functools.lru_cache(maxsize=8)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if (source.profile.profile_description or "").startswith("sRGB"):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None  # Viewers ignore a profile that is damaged, or meant for other channels.

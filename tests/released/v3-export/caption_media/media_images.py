"""Opens pictures, and turns any of them into the RGB pixels that a viewer shows."""

import functools
import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from .media_formats import is_heic, read_head, unrecognised
from .media_limits import MAX_PICTURE_PIXELS, Refusal, check_picture_size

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
    """A new picture: upright, 8-bit sRGB, white where it was transparent, and without metadata."""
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
            shown = Image.new("RGB", picture.size, "white")
            shown.paste(_in_srgb(picture, profile), mask=picture.getchannel("A"))
        else:
            shown = _in_srgb(picture, profile)
    shown.info = {}
    return shown if turn is None else shown.transpose(turn)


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
        grey[values == picture.info["transparency"]] = 255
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

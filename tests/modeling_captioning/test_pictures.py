import io
import os
import pickle
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageCms, ImageDraw

from modeling_captioning.media import MEDIA_SUFFIXES, MediaError, check_media, read_frames

FORMATS = ["JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "PPM", "JPEG2000", "AVIF"]


def saved(picture, kind="PNG", **options):
    stream = io.BytesIO()
    picture.save(stream, kind, **options)
    return stream.getvalue()


def pixels(source):
    (frame,) = read_frames(source, 8)
    assert frame.mode == "RGB"
    return np.asarray(frame).astype(int)


def distance(source, expected):
    expected = np.asarray(expected).astype(int)
    found = pixels(source)
    assert found.shape == expected.shape
    return np.abs(found - expected).mean()


@pytest.mark.parametrize("kind", FORMATS)
def test_the_format_is_told_by_content(kind, quadrants, tmp_path):
    path = tmp_path / "café [1].MP4"
    path.write_bytes(saved(quadrants, kind))
    check_media(path)
    assert len(read_frames(path, 2)) == 1
    assert distance(path, quadrants) < 5
    assert any(Image.registered_extensions().get(suffix) == kind for suffix in MEDIA_SUFFIXES)


@pytest.mark.parametrize(("mode", "kind"), [("P", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("RGBA", "WEBP")])
def test_colour_modes(mode, kind, quadrants):
    picture = quadrants.quantize(4) if mode == "P" else quadrants.convert(mode)
    assert distance(saved(picture, kind), quadrants) < 5


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        (np.array([[0, 90, 255]], np.uint8), "PNG", [0, 90, 255]),
        (np.array([[False, True]]), "PNG", [0, 255]),
        (np.array([[False, True]]), "TIFF", [0, 255]),
        *[(np.array([[0, 90 * 257, 65535]], np.uint16), kind, [0, 90, 255]) for kind in ("PNG", "TIFF", "PPM")],
        (np.array([[0, 90 * 257, 65535]], ">u2"), "TIFF", [0, 90, 255]),
        (np.array([[0, 0.2, 1]], np.float32), "TIFF", [0, 51, 255]),
    ],
)
def test_grey_at_any_depth(values, kind, expected):
    assert pixels(saved(Image.fromarray(values), kind)).tolist() == [[[level] * 3 for level in expected]]


def test_what_is_transparent_shows_white():
    colour = Image.fromarray(np.array([[[255, 0, 0, 0], [0, 0, 0, 128], [0, 0, 255, 255]]], np.uint8))
    assert pixels(saved(colour)).tolist() == [[[255, 255, 255], [127, 127, 127], [0, 0, 255]]]
    assert pixels(saved(colour.convert("LA")))[0, :2, 0].tolist() == [255, 127]
    for values in (np.array([[7, 0]], np.uint8), np.array([[7, 0]], np.uint16)):
        assert pixels(saved(Image.fromarray(values), transparency=7))[0, :, 0].tolist() == [255, 0]


def logo(ink, word="KIRA", badge=None):
    picture = Image.new("RGBA", (240, 80))
    draw = ImageDraw.Draw(picture)
    draw.text((90, 20), word, fill=ink, font_size=36)
    if badge:
        draw.ellipse((4, 4, 76, 76), fill=badge)
    return picture


@pytest.mark.parametrize("badge", [None, "black", "navy"])
@pytest.mark.parametrize("ink", ["white", "ivory", "black"])
def test_all_that_is_drawn_shows_against_its_backing(ink, badge):
    picture = logo(ink, badge=badge)
    is_drawn = np.asarray(picture.getchannel("A")) == 255
    for source in (saved(picture), saved(picture, "GIF"), saved(picture.convert("LA")), np.asarray(picture)):
        shown = pixels(source)
        assert np.abs(shown[is_drawn] - shown[0, 0]).max(1).min() > 90
        assert (shown[0, 0] == 255).all() == (ink == "black")


def test_white_inside_a_dark_outline_keeps_the_white_backing():
    product = Image.new("RGBA", (80, 80))
    ImageDraw.Draw(product).rectangle((10, 10, 70, 70), fill="white", outline="navy", width=2)
    assert pixels(saved(product))[0, 0].tolist() == [255, 255, 255]


def test_a_white_drawing_shows_in_sixteen_bits_and_in_a_clip():
    values = np.pad(np.full((4, 4), 65535, np.uint16), 4, constant_values=7)
    assert np.ptp(pixels(saved(Image.fromarray(values), transparency=7))) > 90
    clip = saved(logo("white"), "GIF", save_all=True, append_images=[logo("white", "VOLT")], disposal=2)
    assert all(np.ptp(np.asarray(frame)) > 90 for frame in read_frames(clip, 2))


def test_a_transparent_palette_entry_shows_white(gif):
    assert pixels(gif((2, 1), [{"rows": [[1, 2]], "transparent": 1}])).tolist() == [[[255, 255, 255], [0, 255, 0]]]


def test_a_colour_profile_is_applied_once(quadrants):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # The same space, but with the red and green primaries exchanged.
    swapped = profile.replace(b"rXYZ", b"????").replace(b"gXYZ", b"rXYZ").replace(b"????", b"gXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sGRB".encode("utf-16-be"))
    expected = np.asarray(quadrants)[..., [1, 0, 2]]
    assert distance(saved(quadrants, icc_profile=swapped), expected) < 1
    assert distance(read_frames(saved(quadrants, icc_profile=swapped), 1)[0], expected) < 1
    assert distance(saved(quadrants, icc_profile=profile), quadrants) == 0
    assert distance(saved(quadrants, icc_profile=b"damaged"), quadrants) == 0


STORED = {
    1: lambda upright: upright,
    2: np.fliplr,
    3: lambda upright: np.rot90(upright, 2),
    4: np.flipud,
    5: lambda upright: upright.swapaxes(0, 1),
    6: np.rot90,
    7: lambda upright: np.rot90(upright, 2).swapaxes(0, 1),
    8: lambda upright: np.rot90(upright, -1),
}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", STORED)
def test_a_photo_with_an_orientation_equals_its_upright_twin(kind, orientation, quadrants):
    exif = Image.Exif()
    exif[0x0112] = orientation
    photo = saved(Image.fromarray(STORED[orientation](np.asarray(quadrants))), kind, exif=exif)
    for source in (photo, Image.open(io.BytesIO(photo)), read_frames(photo, 1)[0]):
        assert distance(source, quadrants) < 5


def test_damaged_exif_does_not_hide_the_photo(quadrants):
    assert distance(saved(quadrants, "PNG", exif=b"Exif\0\0nonsense"), quadrants) == 0


@pytest.mark.parametrize("kind", ["TIFF", "MPO"])
def test_further_pages_are_not_frames(kind, quadrants):
    pages = saved(quadrants, kind, save_all=True, append_images=[Image.new("RGB", quadrants.size)])
    assert len(read_frames(pages, 2)) == 1
    assert distance(pages, quadrants) < 5


def test_every_form_of_a_picture_gives_the_same_pixels(quadrants, tmp_path):
    path = tmp_path / "picture.png"
    quadrants.save(path)
    data, array = path.read_bytes(), np.array(quadrants)
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    reading, writing = os.pipe()
    os.write(writing, data)
    os.close(writing)
    with path.open("rb") as file, os.fdopen(reading, "rb") as pipe, Image.open(path) as opened:
        sources = [path, str(path), data, bytearray(data), memoryview(data), io.BytesIO(data), file, file, pipe, opened]
        sources += [{"path": str(path), "bytes": None}, {"path": "gone.png", "bytes": data}]
        sources += [array, array / 255, (array / 255).astype(np.float16), array.transpose(2, 0, 1)]
        sources += [tensor, (tensor / 255).requires_grad_(), torch.from_numpy(array)]
        assert [distance(source, quadrants) for source in sources] == [0] * len(sources)
        assert file.tell() == 0
    assert distance((tensor / 255).bfloat16(), quadrants) <= 1


def test_the_callers_picture_is_not_handed_on(quadrants):
    read_frames(quadrants, 1, lambda frame: frame.thumbnail((4, 4)) or frame)
    assert quadrants.size == (64, 32)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.full((8, 8, 3), 200.0), "from 200 to 200"),
        (torch.full((3, 8, 8), -1.0), "from -1 to -1"),
        (np.full((8, 8, 3), np.nan), "nan"),
        (np.zeros((8, 8, 3), np.int64), "int64"),
        (np.zeros((8, 8, 7), np.uint8), "(8, 8, 7)"),
        (np.zeros((0, 8, 3), np.uint8), "shape"),
        (np.zeros((1, 2, 8, 8, 3), np.uint8), "shape"),
        (Image.new("RGB", (0, 0)), "no pixels"),
        (None, "not media"),
        (42, "not media"),
        ("", "not a valid path"),
        ("a\0.jpg", "not a valid path"),
        ("a" * 5000, "cannot be read"),
        ({"path": None, "bytes": None}, "neither"),
        (io.StringIO("text"), "'rb'"),
        (b"", "empty"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html><svg>", "HTML page"),
        (b'<?xml version="1.0"?>\n<svg>', "SVG"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "supported format"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else type(value).__name__,
)
def test_what_is_no_picture_is_refused_with_its_cause(source, cause, refusal):
    assert cause in refusal(source)


def test_a_closed_file_is_refused(refusal):
    stream = io.BytesIO(b"anything")
    stream.close()
    assert "closed" in refusal(stream)


def test_an_error_names_the_file_and_crosses_processes(tmp_path):
    with pytest.raises(MediaError) as caught:
        check_media(tmp_path / "gone.jpg")
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.file == str(tmp_path / "gone.jpg")
    assert str(error) == f"{error.file}: the file does not exist; check the path"


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_named_pipe_is_not_waited_for(tmp_path, refusal):
    os.mkfifo(tmp_path / "pipe.jpg")
    assert "regular file" in refusal(tmp_path / "pipe.jpg")


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("share", [0.3, 0.6, 0.9])
def test_truncated_pictures(kind, share, refusal):
    whole = saved(Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)), kind)
    assert "truncated" in refusal(whole[: int(len(whole) * share)])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_300, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side, quadrants, refusal):
    data = bytearray(saved(quadrants))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    assert "limit of 175,000,000 pixels" in refusal(data)


def test_an_error_in_shrink_is_not_blamed_on_the_file(quadrants):
    with pytest.raises(ZeroDivisionError):
        read_frames(saved(quadrants), 1, lambda frame: 1 / 0)


def test_heic_is_read_upright(tmp_path):
    picture = Image.new("RGB", (64, 32), "red")
    picture.paste("blue", (32, 0, 64, 32))
    exif = Image.Exif()
    exif[0x0112] = 6  # Shown after a quarter turn to the right.
    pillow_heif.from_pillow(picture).save(tmp_path / "photo.HEIC", exif=exif.tobytes(), quality=95)
    (frame,) = read_frames(tmp_path / "photo.HEIC", 1)
    assert frame.size == (32, 64)
    assert np.allclose([frame.getpixel((16, 8)), frame.getpixel((16, 56))], [(255, 0, 0), (0, 0, 255)], atol=12)

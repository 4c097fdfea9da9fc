import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from modeling_captioning.media import MediaError, check_media, read_frames


@pytest.fixture
def quadrants():
    """Red, green / blue, yellow: no turn or flip leaves it unchanged."""
    colours = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [220, 220, 30]]], dtype=np.uint8)
    return Image.fromarray(colours.repeat(16, axis=0).repeat(32, axis=1))


@pytest.fixture(scope="session")
def refusal():
    """Gives the reason why a source is refused, once reading and checking both refuse it."""

    def reason(source):
        with pytest.raises(MediaError):
            check_media(source)
        with pytest.raises(MediaError) as caught:
            read_frames(source, 4)
        return caught.value.reason

    return reason


@pytest.fixture(scope="session")
def numbered():
    """Frames that spell their number in black and white bars, which outlasts any codec."""

    def frames(count):
        bits = (np.arange(count)[:, None] >> np.arange(8) & 1).astype(np.uint8) * 255
        return list(bits[:, None, :, None].repeat(32, axis=1).repeat(8, axis=2).repeat(3, axis=3))

    return frames


@pytest.fixture(scope="session")
def numbers():
    return lambda frames: [
        sum(1 << bit for bit in range(8) if frame.getpixel((8 * bit + 4, 16))[1] > 127) for frame in frames
    ]


@pytest.fixture(scope="session")
def write_video():
    def write(path, frames, codec="libx264", times=None, options=None, muxer=None, prepare=None):
        with av.open(str(path), "w", container_options=muxer or {}) as container:
            track = container.add_stream(codec, rate=25, options=options or {})
            track.height, track.width = frames[0].shape[:2]
            track.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
            track.codec_context.thread_count = 1
            if prepare:
                prepare(track)
            for time, pixels in zip(times or range(len(frames)), frames, strict=True):
                frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
                frame.pts, frame.time_base = time, Fraction(1, 25)
                container.mux(track.encode(frame))
            container.mux(track.encode(None))
        return path

    return write


@pytest.fixture(scope="session")
def gif():
    """Writes a GIF from the specification, with the palette black, red, green, blue."""

    def frame_bytes(rows, left=0, top=0, delay=10, disposal=0, transparent=None):
        # With a clear code before each pixel, every code is three bits long.
        codes = [code for row in rows for index in row for code in (4, index)] + [5]
        data = sum(code << 3 * place for place, code in enumerate(codes)).to_bytes(len(codes) * 3 // 8 + 1, "little")
        flags = disposal << 2 | (transparent is not None)
        control = struct.pack("<3sBHBx", b"!\xf9\x04", flags, delay, transparent or 0)
        place = struct.pack("<c4Hx", b",", left, top, len(rows[0]), len(rows))
        return control + place + bytes([2, len(data)]) + data + b"\0"

    def build(size, frames, repeat=1):
        header = struct.pack("<6s2HBxx", b"GIF89a", *size, 0x81) + bytes([0, 0, 0, 255, 0, 0, 0, 255, 0, 0, 0, 255])
        return header + b"".join(frame_bytes(**frame) for frame in frames) * repeat + b";"

    return build

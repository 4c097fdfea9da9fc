import io
import random
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from modeling_captioning import media_pictures
from modeling_captioning.media import MediaError, check_media, read_frames

GROUPS = {"g": "12", "bf": "2", "x264-params": "b-adapt=0:scenecut=0"}
OPEN_GROUPS = {**GROUPS, "x264-params": "b-adapt=0:scenecut=0:open-gop=1"}
KINDS = [
    ("mp4", "libx264", GROUPS),
    ("mp4", "libx264", OPEN_GROUPS),
    ("mov", "libx265", {"g": "12", "x265-params": "log-level=none:pools=none"}),
    ("mp4", "mpeg4", {"g": "12", "bf": "2"}),
    ("avi", "libx264", GROUPS),
    ("avi", "mpeg4", {"g": "12", "bf": "2"}),
    ("avi", "mpeg4", {"g": "12"}),
    ("avi", "mjpeg", {}),
    ("webm", "libvpx", {"g": "12"}),
    ("webm", "libvpx-vp9", {"g": "12", "cpu-used": "8"}),
    ("mkv", "libx264", OPEN_GROUPS),
    ("mpg", "mpeg2video", {"g": "12", "bf": "2"}),
    ("ts", "libx264", GROUPS),
    ("m2ts", "libx264", GROUPS),
    ("flv", "libx264", GROUPS),
    ("wmv", "wmv2", {"g": "12"}),
    ("ogv", "libvpx", {"g": "12"}),
]


@pytest.mark.parametrize(("suffix", "codec", "options"), KINDS)
def test_the_right_frames_are_found(suffix, codec, options, write_video, numbered, numbers, tmp_path):
    path = write_video(tmp_path / f"clip.{suffix}", numbered(105), codec, options=options)
    path = path.rename(tmp_path / "concat:clip%d.jpg")
    check_media(path)
    assert len(read_frames(path, 2)) == 2
    for count in (1, 3, 5, 7, 21, 105, 210):
        assert numbers(read_frames(path, count)) == [int((span + 0.5) * 105 / count) for span in range(count)]
    assert numbers(read_frames(path.read_bytes(), 3)) == [17, 52, 87]


@pytest.mark.parametrize(("suffix", "codec"), [("mp4", "libx264"), ("webm", "libvpx"), ("avi", "mjpeg")])
def test_an_uneven_frame_rate_is_sampled_in_time(suffix, codec, write_video, numbered, numbers, tmp_path):
    times = [*range(10), *range(30, 40)]  # Frame 9 is on show for over half the clip.
    path = write_video(tmp_path / f"clip.{suffix}", numbered(20), codec, times, {"bf": "0"})
    assert numbers(read_frames(path, 8)) == [2, 7, 9, 9, 9, 9, 12, 17]


def test_frames_trimmed_by_an_edit_list_are_left_out(write_video, numbered, numbers, tmp_path):
    path = write_video(tmp_path / "clip.mp4", numbered(20), times=range(-5, 15), options=GROUPS)
    assert numbers(read_frames(path, 15)) == list(range(5, 20))


def test_a_video_of_one_frame_is_a_clip(write_video, numbered, numbers, tmp_path):
    assert numbers(read_frames(write_video(tmp_path / "clip.mp4", numbered(4)[3:]), 2)) == [3, 3]


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_phone_video_is_turned_upright(degrees, mirrored, write_video, quadrants, tmp_path):
    upright = np.asarray(quadrants)
    stored = np.ascontiguousarray(np.rot90(np.fliplr(upright) if mirrored else upright, -degrees // 90))
    path = write_video(
        tmp_path / "clip.mov", [stored] * 3, prepare=lambda track: track.set_display_rotation(degrees, hflip=mirrored)
    )
    assert all(np.abs(np.asarray(frame) - upright.astype(int)).mean() < 6 for frame in read_frames(path, 3))


def test_a_portrait_iphone_matrix_turns_clockwise(write_video, quadrants, tmp_path):
    data = write_video(tmp_path / "clip.mp4", [np.asarray(quadrants)] * 2).read_bytes()
    matrix = data.index(b"tkhd") + 44
    data = data[:matrix] + struct.pack(">9i", 0, 65536, 0, -65536, 0, 0, 32 << 16, 0, 1 << 30) + data[matrix + 36 :]
    assert np.abs(np.asarray(read_frames(data, 1)[0]) - np.rot90(quadrants, -1).astype(int)).mean() < 6


def test_wide_pixels_are_stretched(write_video, numbered, tmp_path):
    def widen(track):
        track.codec_context.sample_aspect_ratio = Fraction(3, 2)

    assert read_frames(write_video(tmp_path / "clip.mp4", numbered(2), prepare=widen), 1)[0].size == (96, 32)


def test_hd_colours_use_their_own_matrix(tmp_path):
    with av.open(str(tmp_path / "red.mp4"), "w") as container:
        track = container.add_stream("libx264", rate=25, width=32, height=32, options={"colorspace": "bt709"})
        track.pix_fmt = "yuv444p"
        planes = np.array([63, 102, 240], np.uint8)[:, None, None] * np.ones((32, 32), np.uint8)  # Red in BT.709.
        container.mux(track.encode(av.VideoFrame.from_ndarray(planes, format="yuv444p")) + track.encode(None))
    assert read_frames(tmp_path / "red.mp4", 1)[0].getpixel((16, 16)) == pytest.approx((255, 0, 0), abs=4)


@pytest.mark.parametrize(
    ("suffix", "codec", "muxer"),
    [
        ("mp4", "libx264", {}),
        ("mp4", "libx264", {"movflags": "faststart"}),
        ("mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
        ("avi", "mpeg4", {}),
        ("webm", "libvpx", {}),
        ("webm", "libvpx", {"live": "1"}),
    ],
)
def test_truncated_videos(suffix, codec, muxer, write_video, refusal, tmp_path):
    noise = list(np.random.default_rng(0).integers(0, 256, (20, 64, 64, 3), np.uint8))
    whole = write_video(tmp_path / f"clip.{suffix}", noise, codec, muxer=muxer).read_bytes()
    assert len(read_frames(whole, 4)) == 4
    for share in (0.2, 0.5, 0.8, 0.99):
        assert "truncated" in refusal(whole[: int(len(whole) * share)])


def test_data_that_a_phone_appends_is_ignored(write_video, numbered, numbers, tmp_path):
    data = write_video(tmp_path / "clip.mp4", numbered(3)).read_bytes()
    assert numbers(read_frames(data + b"\x7f\xff\xff\xffSEFH trailer of a phone", 3)) == [0, 1, 2]


def test_an_unfinished_download_padded_with_zeros_is_refused(write_video, numbered, refusal, tmp_path):
    data = write_video(tmp_path / "clip.mp4", numbered(100), muxer={"movflags": "faststart"}).read_bytes()
    assert "damaged" in refusal(data[:-1000] + bytes(1000))


def test_sound_alone_is_refused(tmp_path, refusal):
    with av.open(str(tmp_path / "sound.mp4"), "w") as container:
        track = container.add_stream("aac", rate=8000, layout="mono")
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), format="fltp", layout="mono")
        sound.sample_rate = 8000
        container.mux(track.encode(sound) + track.encode(None))
    assert "no video track" in refusal(tmp_path / "sound.mp4")


@pytest.mark.parametrize(("limit", "value"), [("MAX_FRAMES", 9), ("MAX_FRAME_PIXELS", 2047)])
@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_video_limits(limit, value, suffix, write_video, numbered, refusal, tmp_path, monkeypatch):
    path = write_video(tmp_path / f"clip.{suffix}", numbered(10))
    monkeypatch.setattr(media_pictures, limit, value + 1)
    check_media(path)
    monkeypatch.setattr(media_pictures, limit, value)
    assert f"limit of {value:,}" in refusal(path)


def test_a_header_that_claims_huge_frames_is_refused(write_video, numbered, refusal, tmp_path):
    data = write_video(tmp_path / "clip.avi", numbered(2), "ffv1").read_bytes()
    assert "limit of 40,000,000" in refusal(data.replace(struct.pack("<II", 64, 32), struct.pack("<II", 9000, 9000)))


def test_a_list_of_other_files_is_not_followed(write_video, numbered, refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video("other.mp4", numbered(3))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n", encoding="utf-8")
    with av.open("list.mp4") as left_to_guess:
        assert len(list(left_to_guess.decode(video=0))) == 3
    assert "playlist" in refusal("list.mp4")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damaged_files_are_read_or_refused_and_checking_misses_none(write_video, numbered, tmp_path):
    samples = [
        write_video(tmp_path / f"clip.{suffix}", numbered(6), codec).read_bytes()
        for suffix, codec in [("mp4", "libx264"), ("avi", "mpeg4"), ("webm", "libvpx")]
    ]
    first, *others = map(Image.fromarray, numbered(3))
    for kind, animated in [("GIF", True), ("PNG", True), ("WEBP", True), ("JPEG", False), ("TIFF", False)]:
        first.save(stream := io.BytesIO(), kind, **({"save_all": True, "append_images": others} if animated else {}))
        samples.append(stream.getvalue())

    def accepts(read, *arguments):
        try:
            read(*arguments)
        except MediaError:
            return False
        return True

    chance, outcomes = random.Random(0), set()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(media_pictures, "MAX_PICTURE_PIXELS", 10**6)  # A damaged size would slow the test down.
        patch.setattr(media_pictures, "MAX_FRAME_PIXELS", 10**6)
        for sample in samples * 40:
            damaged = bytearray(sample)
            for _ in range(chance.randint(1, 6)):
                damaged[chance.randrange(len(damaged))] = chance.choice([0, 255, chance.randrange(256)])
            outcomes.add((accepts(check_media, damaged), accepts(read_frames, damaged, 3)))
    assert (True, False) not in outcomes
    assert {(True, True), (False, False)} <= outcomes


def test_real_clips_equal_plain_decoding(real_data):
    for name in ("videos/Kqb-mmkEWqU_1_5.avi", "videos/klteYv1Uv9A_27_33.avi"):
        with av.open(real_data("msvd") / name) as container:
            every = list(container.decode(video=0))
        expected = [every[int((span + 0.5) * len(every) / 8)].to_image() for span in range(8)]
        assert read_frames(real_data("msvd") / name, 8) == expected


def test_a_real_gif_equals_pillows_reading(real_data):
    path = real_data("msvd") / "gifs" / "UXs3eq68ZjE_250_255.gif"
    with Image.open(path) as opened:
        assert read_frames(path, 8) == read_frames(opened, 8)

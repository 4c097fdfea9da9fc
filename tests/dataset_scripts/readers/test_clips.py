"""Clips that are not what they seem: stretches of a video, Live Photos, and links that name no file."""

import json
import logging

import pytest

from captioner.predictions.bulk import find_inputs
from dataset_scripts import load_captions


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.csv", "video,caption,start,end\nv,she chops,0,3.5\nv,she fries,3.5,9\n", "'start' and 'end'"),
        (
            "a.csv",
            "video,Start Time,stop_time,text\nv.mp4,0:00:01,0:00:03,she chops\nv.mp4,0:00:03,0:00:09,she fries\n",
            "'Start Time' and 'stop_time'",
        ),
        ("a.csv", "video,caption,begin,end\nv,she chops,5E-01,3e0\nv,she fries,3e0,9e0\n", "'begin' and 'end'"),
        ("a.csv", """video,timestamp,caption\nv,"[[0, 3], [3, 9]]","['she chops', 'she fries']"\n""", "'timestamp'"),
        ("a.json", {"v": {"timestamps": [[0, 3], [3, 9]], "sentences": ["she chops", "she fries"]}}, "'timestamps'"),
        (
            "a.json",
            [
                {"video": "v", "segment": [0, 3], "caption": "she chops"},
                {"video": "v", "segment": [3, 9], "caption": "she fries"},
            ],
            "'segment'",
        ),
    ],
)
def test_captions_of_stretches_of_one_video_are_refused(write, tmp_path, name, content, columns):
    write("v.mp4", b"a clip")
    for source in (write(name, content), tmp_path):
        with pytest.raises(ValueError, match=f"{columns}.*Cut each stretch"):
            load_captions(source)


@pytest.mark.parametrize(
    "table",
    [
        "file,caption,start,end\nv.mp4,she chops,2,9\nv.mp4,a cook at work,2,9\n",
        "file,caption,timestamp\nv.mp4,she chops,1700000000\nv.mp4,a cook at work,1700000050\n",
        "file,caption,start,end\nv.mp4,she chops,2024-01-05,2024-01-06\nv.mp4,a cook at work,2024-02-05,2024-02-06\n",
        "file,caption,start,end\nv.jpg,she chops,10,20\nv.jpg,a cook at work,30,40\n",
    ],
    ids=["where the clip was cut", "when it was written", "dates", "a picture"],
)
def test_other_times_are_no_stretches(write, table):
    assert load_captions(write("a.csv", table))["train"]["captions"][:] == [["she chops", "a cook at work"]]


def test_the_clip_of_a_live_photo_is_no_input(write, pictures, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    pictures("IMG_7.JPG", "trip/IMG_8.jpeg", "poster.jpg")
    for name in ("IMG_7.MOV", "trip/IMG_8.mov", "IMG_8.MOV", "poster.mp4"):
        write(name, b"a clip")
    found = find_inputs([str(tmp_path)], print, frames=False, recursive=True, leave_out=None)
    kept = {"IMG_7.JPG", "trip/IMG_8.jpeg", "IMG_8.MOV", "poster.jpg", "poster.mp4"}
    assert set(found) == {str(tmp_path / name) for name in kept} and "2 clips of Live Photos" in caplog.text
    named = [str(tmp_path / "IMG_7.MOV")]
    assert find_inputs(named, print, frames=False, recursive=True, leave_out=None) == named

    write("IMG_7.txt", "a beach")
    write("trip/IMG_8.mov.txt", "waves roll in")
    rows = {row["id"]: row["captions"] for row in load_captions(tmp_path)["train"]}
    assert rows == {name: [] for name in kept} | {"IMG_7.JPG": ["a beach"], "trip/IMG_8.mov": ["waves roll in"]}


def test_where_no_file_exists_the_column_whose_files_do_is_named(write, tmp_path):
    rows = [
        {"key": 41 + n, "shard": "00_09", "link": f"https://example.com/{n}/preview.mp4", "caption": f"a boat at {n}"}
        for n in range(3)
    ]
    write("clips.jsonl", "\n".join(map(json.dumps, rows)))
    clips = [str(write(f"videos/00_09/{name}.mp4", b"a clip")) for name in (42, 43)]
    with pytest.raises(ValueError, match=r"'link' are missing.*--file-column key\."):
        load_captions(tmp_path)
    assert load_captions(tmp_path, file_column="key")["train"]["file"][1:] == clips

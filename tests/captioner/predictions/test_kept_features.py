"""Captioning through the feature cache gives what the pipeline gives from pixels."""

import os
import shutil

import pytest
from PIL import Image

import captioner
from captioner.predictions import bulk
from modeling_captioning.modeling_base import Captioner


@pytest.fixture
def encoded(monkeypatch, tmp_path):
    """The size of each batch that a backbone reads, from an empty cache."""
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))
    sizes, encode = [], Captioner.encode
    monkeypatch.setattr(Captioner, "encode", lambda self, *args: sizes.append(len(args[0])) or encode(self, *args))
    return sizes


def captions_of(files, model):
    return [record["caption"] for record in captioner.caption(files, model=model)]


def test_each_picture_is_encoded_once_under_any_name(tiny_model_folder, shapes, encoded, tmp_path):
    files = shapes["test"]["file"][:]
    expected = [best["generated_text"] for (best,) in captioner.pipeline(tiny_model_folder)(files)]
    assert len(set(expected)) > 1
    encoded.clear()
    assert captions_of(files[:3], tiny_model_folder) == expected[:3]
    renamed = str(shutil.copyfile(files[0], tmp_path / "renamed.png"))
    assert captions_of([*files[::-1], renamed], tiny_model_folder) == [*expected[::-1], expected[0]]
    assert encoded == [3, 5]


def test_a_file_that_changes_but_keeps_its_size_and_time_is_encoded_again(tiny_model_folder, encoded, tmp_path):
    for colour in ("red", "blue"):
        Image.new("RGB", (32, 32), colour).save(file := tmp_path / "frame.bmp")
        os.utime(file, (0, 0))
        captions_of([file], tiny_model_folder)
    assert encoded == [1, 1]


@pytest.mark.parametrize("trouble", ["full", "unusable"])
def test_captioning_goes_on_without_the_cache(tiny_model_folder, shapes, encoded, tmp_path, monkeypatch, trouble):
    if trouble == "full":
        monkeypatch.setattr(bulk, "_MOST_BYTES", 0)
    else:
        (tmp_path / "cache").write_text("a file is in the way")
    files = shapes["test"]["file"][:2]
    assert captions_of(files, tiny_model_folder) == captions_of(files, tiny_model_folder)
    assert encoded == [2, 2]

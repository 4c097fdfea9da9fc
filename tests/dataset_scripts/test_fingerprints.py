import shutil

import numpy as np
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import captioner
from benchmarks.copies import page_of_text, product_shot
from dataset_scripts.fingerprints import (
    SeenInputs,
    Use,
    copies_in,
    fingerprints_of,
    has_copy_in,
    joined,
    picture_numbers,
)
from dataset_scripts.readers.folders import named_elsewhere
from dataset_scripts.selection import with_copies_grouped
from tests.modeling_captioning.test_pictures import logo


@pytest.fixture
def saved(tmp_path):
    def save(pictures, suffix="png", **options):
        files = [str(tmp_path / f"{len(list(tmp_path.iterdir()))}-{n}.{suffix}") for n in range(len(pictures))]
        for picture, file in zip(pictures, files, strict=True):
            picture.save(file, **options)
        return files

    return save


def scaled(pictures, factor):
    return [picture.resize([round(factor * side) for side in picture.size]) for picture in pictures]


@pytest.mark.parametrize(("factor", "suffix", "quality"), [(1, "jpg", 60), (0.5, "jpg", 75), (1.5, "webp", 80)])
def test_a_copy_matches_its_own_product_and_other_labels_do_not(saved, factor, suffix, quality):
    shots = [product_shot(brand, volume, 512) for brand in ("KIRA", "KORA") for volume in (300, 500, 750)]
    originals, copies = map(fingerprints_of, (saved(shots), saved(scaled(shots, factor), suffix, quality=quality)))
    assert picture_numbers(originals) == [*range(6)]
    for number, places in enumerate(copies_in(copies, originals)):
        assert number in places and {place // 3 for place in places} == {number // 3}  # Half size may blur a digit.


def test_pages_and_colours_are_told_apart(saved):
    shot = product_shot("KIRA", 500, 256)
    recoloured = Image.merge("RGB", [shot.split()[band] for band in (1, 0, 2)])
    plain = [Image.new("RGB", (40, 20), name) for name in ("red", "lime", "blue", "yellow", "black", "white", "grey")]
    files = saved([*map(page_of_text, range(4)), shot, recoloured, *plain])
    assert picture_numbers(fingerprints_of(files)) == [*range(13)]


def test_white_logos_differ_and_are_known_by_fingerprints_that_were_stored_when_they_looked_blank(saved):
    prints = fingerprints_of(saved([logo("white", word) for word in ("KIRA", "VOLT")]))
    assert picture_numbers(prints) == [0, 1]
    stored = fingerprints_of(saved([Image.new("RGB", logo("white").size, "white")])).copy()
    stored["digest"] = prints["digest"][0]
    assert has_copy_in(prints, stored).tolist() == [True, False]


def test_real_photos_match_their_copies_alone(real_data, saved):
    files = sorted(map(str, (real_data("ucm-captions") / "images").glob("17??.jpg")))  # All of them runways.
    copies = saved(scaled([Image.open(file) for file in files], 0.6), "jpg", quality=70)
    assert picture_numbers(fingerprints_of(files + copies)) == [*range(100)] * 2


def test_a_clip_matches_its_copy_but_not_its_reversal(shapes, tmp_path):
    frames = scaled([Image.open(file) for file in shapes["test"]["file"][:4]], 3)
    clips = {"a.gif": frames, "b.webp": scaled(frames, 0.75), "c.gif": frames[::-1]}
    for name, (first, *others) in clips.items():
        first.save(tmp_path / name, save_all=True, append_images=others, duration=100)
    assert picture_numbers(fingerprints_of([str(tmp_path / name) for name in clips])) == [0, 0, 2]


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), max_size=14))
def test_chains_of_pairs_are_the_closure_of_their_matrix(pairs):
    linked = np.eye(12, dtype=bool)
    for one, other in pairs:
        linked[one, other] = linked[other, one] = True
    assert joined(12, iter(pairs)) == np.linalg.matrix_power(linked, 12).argmax(1).tolist()


def test_copies_join_their_groups_and_no_caption_is_lost(shapes, tmp_path):
    first, second, third = shapes["test"]["file"][:3]
    copy = str(shutil.copy(first, tmp_path))
    rows = {
        "id": ["copy of a", "a", "b", "a again", "c"],
        "file": [copy, first, second, copy, third],
        "captions": [["one"], ["one"], ["two"], ["another"], ["three"]],
        "group": ["w", "x", "y", "y", "z"],
    }
    grouped = with_copies_grouped(Dataset.from_dict(rows))
    assert grouped["id"][:] == ["a", "b", "a again", "c"] and grouped["group"][:] == ["x", "x", "x", "z"]


def test_check_lists_a_resized_copy_in_another_split(shapes_folder, tmp_path):
    data = shutil.copytree(shapes_folder, tmp_path / "data")
    scaled([Image.open(data / "train-0003.png")], 2)[0].save(data / "test-0001.png")
    expected = {"train": [str(data / "train-0003.png")], "test": [str(data / "test-0001.png")]}
    assert captioner.check(data)["in_two_splits"] == [expected]


def test_the_list_keeps_each_inputs_highest_use(shapes):
    rows = shapes["test"]
    prints = fingerprints_of(rows["file"][:])
    seen = SeenInputs().after_training(rows.select(range(3))).with_more(prints[2:5], Use.VALIDATION)
    seen = SeenInputs.from_bytes(seen.to_bytes())
    assert seen.has_learnt(rows).tolist() == [True] * 3 + [False] * 5
    assert has_copy_in(prints, seen.used_for(Use.VALIDATION)).tolist() == [False] * 3 + [True] * 2 + [False] * 3
    with pytest.raises(ValueError, match="damaged"):
        SeenInputs.from_bytes(seen.to_bytes()[:-9])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("test.csv", 'image;caption\r\n"photos\\Café, 1.JPG";a dog'),
        ("test.txt", "Café, 1\n"),
        ("annotations/val.json", '{"images": [{"file_name": "Caf\\u00e9, 1.jpg"}]}'),
        ("held.jsonl", '{"image": "https://example.org/Caf%C3%A9%2C%201.jpg?sign=1"}'),
        ("photos/Café, 1.txt", "a dog"),
    ],
)
def test_other_annotations_speak_for_the_pictures_that_they_name(tmp_path, name, content):
    files = [str(tmp_path / "photos" / name) for name in ("Café, 1.jpg", "dog.jpg")]
    for folder in ("photos", "annotations"):
        (tmp_path / folder).mkdir()
    for file in files:
        Image.new("RGB", (8, 8)).save(file)
    (table := tmp_path / "train.csv").write_text("image,caption\ndog.jpg,\n")
    (tmp_path / name).write_text(content, encoding="utf-8")
    assert named_elsewhere(files, [table], tmp_path / "photos", [str(table)]) == {files[0]}

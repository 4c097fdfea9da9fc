import logging
import unicodedata
from pathlib import Path

import pytest

import dataset_scripts
from dataset_scripts import Format, Item, load_captions
from dataset_scripts.readers import registry
from dataset_scripts.readers.annotations import read_annotations


def files(source, **options):
    return [file for rows in load_captions(source, **options).values() for file in rows["file"]]


def test_every_export_exists():
    assert all(callable(getattr(dataset_scripts, name)) for name in dataset_scripts.__all__)


def test_a_users_format_may_spell_its_splits_as_tables_do(write, captions_of, monkeypatch):
    class Named(Format):
        name = "named splits"

        def recognises(self, file):
            return True

        def items(self, file):
            return [Item(split, f"{split}.jpg", ["a dog"], split) for split in file.text().split()]

    monkeypatch.setattr(registry, "FORMATS", [Named()])
    assert list(captions_of(write("t", "restval Val"))) == ["train", "validation"]
    with pytest.raises(ValueError, match="t: 'spare' is not a split"):
        captions_of(write("t", "spare"))


@pytest.mark.parametrize("mark", ["#0\t", "#0 ", "#zhc#0 ", "#enc#12\t"])
def test_token_files_are_told_by_content(write, captions_of, mark):
    path = write("t.csv", f'a.jpg{mark}狗, #1\na.jpg{mark}狗, #1\n\nmy b.jpg{mark}"Hi" he says\n')
    assert captions_of(path) == {"train": {"a.jpg": ["狗, #1", "狗, #1"], "my b.jpg": ['"Hi" he says']}}


def test_a_token_file_saved_by_a_spreadsheet(write, captions_of):
    path = write("t.txt", 'a.jpg#0\t"a ""stop"" sign"\r\na.jpg#1\t"red, white"\r\n'.encode("utf-16"))
    assert captions_of(path) == {"train": {"a.jpg": ['a "stop" sign', "red, white"]}}


def test_a_table_whose_caption_looks_like_a_token(write, captions_of):
    assert captions_of(write("t.txt", "text\timage\nC#1 key\ta.jpg\n")) == {"train": {"a.jpg": ["C#1 key"]}}


def test_a_broken_token_line_is_named(write):
    with pytest.raises(ValueError, match=r"t\.txt, line 2: expected name\.jpg#0"):
        read_annotations(write("t.txt", "a.jpg#0\tx\nb.jpg\ty\nc.jpg#0\tz\n"))


def test_flickr_folder(tmp_path, write, pictures, captions_of, caplog):
    caplog.set_level(logging.INFO, "dataset_scripts")
    paths = pictures("Flicker8k_Dataset/a.jpg", "Flicker8k_Dataset/b.jpg", "Flicker8k_Dataset/c.jpg")
    write("Flickr8k_text/Flickr8k.token.txt", "a.jpg#0\tdogs\nb.jpg#0\tcats\nc.jpg#0\tmen\nstray.jpg.1#0\tx\n")
    write("Flickr8k_text/Flickr8k.lemma.token.txt", "a.jpg#0\tdog\n")
    write("captions.txt", "image,caption\na.jpg,from the CSV\n")
    for split, name in (("train", "a.jpg"), ("dev", "b"), ("test", "c.jpg")):
        write(f"Flickr8k_text/Flickr_8k.{split}Images.txt", f"{name}\r\n")
    expected = {"train": {"a.jpg": ["dogs"]}, "validation": {"b.jpg": ["cats"]}, "test": {"c.jpg": ["men"]}}
    assert captions_of(tmp_path) == expected
    assert "left out 1 in no split list: stray.jpg.1" in caplog.text
    assert files(tmp_path) == paths


def test_real_flickr8k(real_data, captions_of):
    folder = real_data("flickr8k")
    data = load_captions(folder)
    assert data.num_rows == {"train": 6000, "validation": 1000, "test": 1000}
    assert set(data["test"]["id"]) == set((folder / "Flickr_8k.testImages.txt").read_text(encoding="utf-8").split())
    assert all(Path(file).is_file() for file in data["test"]["file"])
    assert "Hodosh" in data["train"].info.citation
    assert captions_of(folder / "captions.txt") == captions_of(folder)


@pytest.mark.parametrize(
    ("written", "stored"),
    [
        ("a.jpg", "a.jpg"),
        ("a.jpg", "images/a.jpg"),
        ("a.jpg", "Photos/cats/a.jpg"),
        ("a", "images/a.PNG"),
        ("007", "007.jpg"),
        ("1e5", "images/1e5.jpg"),
        ("v1.2", "v1.2.jpg"),
        ("A.JPG", "a.jpg"),
        ("./x/a.jpg", "x/a.jpg"),
        ("x\\y\\a.jpg", "x/y/a.jpg"),
        ("x/a", "x/a.jpg"),
        ("C:\\Users\\me\\images\\a.jpg", "images/a.jpg"),
        ("café.jpg", unicodedata.normalize("NFD", "café.jpg")),
        ("https://example.org/p/my%20a.jpg?w=3", "images/my a.jpg"),
    ],
)
def test_media_is_found_and_the_id_stays_as_written(tmp_path, write, pictures, written, stored):
    expected = pictures(stored)
    table = write("captions.csv", f"image,caption\n{written},a dog\n")
    for source in (table, tmp_path):
        assert load_captions(source)["train"].to_list() == [{"id": written, "file": expected[0], "captions": ["a dog"]}]


def test_accented_files_are_found_under_an_ascii_locale(write, pictures, picture_bytes, run_code):
    pictures("été/café.jpg")
    code = (
        "import sys; from dataset_scripts import load_captions; row = load_captions(sys.argv[1])['train'][0];"
        "print(ascii(row['id']), open(row['file'], 'rb').read().hex())"
    )
    table = write("t.csv", "image,caption\nété/café.jpg,x\n")
    printed = run_code(code, table, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert printed.split() == [ascii("été/café.jpg"), picture_bytes("été/café.jpg").hex()]


def test_media_option_and_relative_paths(tmp_path, write, pictures, monkeypatch):
    expected = pictures("elsewhere/a.jpg", "elsewhere/deep/b.jpg", "elsewhere/c.jpg")
    pictures("notes/a.jpg")
    write("notes/t.csv", "image,caption\na.jpg,x\nb,y\nimages/c.jpg,z\n")
    monkeypatch.chdir(tmp_path)
    assert files("notes/t.csv", media="elsewhere") == expected
    with pytest.raises(OSError, match="--media nowhere is not a folder"):
        load_captions("notes/t.csv", media="nowhere")


@pytest.mark.parametrize(
    ("written", "stored"),
    [("a", ("a.jpg", "a.png")), ("a", ("a.jpg", "images/a.png")), ("a.jpg", ("a.jpg", "images/a.jpg"))],
)
def test_two_files_for_one_id_stop_loading_but_not_scoring(write, pictures, captions_of, written, stored):
    pictures(*stored)
    table = write("t.csv", f"image,caption\n{written},x\n")
    with pytest.raises(ValueError, match=rf"matches 2 files.*{stored[0]}.*{stored[1]}"):
        load_captions(table)
    assert captions_of(table) == {"train": {written: ["x"]}}


def test_a_missing_file_keeps_its_path_and_borrows_no_namesake(tmp_path, write, pictures):
    pictures("cats/1.jpg", "1.jpg")
    (tmp_path / "cats" / "loop").symlink_to(tmp_path)
    write("t.csv", "image,caption\ndogs/1.jpg,x\n")
    assert files(tmp_path) == [str(tmp_path / "dogs" / "1.jpg")]


def test_one_file_written_in_two_ways_is_one_item(write, pictures, captions_of):
    pictures("x/a.jpg")
    assert captions_of(write("t.csv", "image,caption\nx/a.jpg,1\nx\\a,2\n")) == {"train": {"x/a.jpg": ["1", "2"]}}


def test_a_folder_of_frames_is_one_item(tmp_path, write, pictures):
    pictures("videos/1/1.jpg", "videos/1/2.jpg", "videos/2/1.jpg")
    write("t.csv", "video,caption\n1,x\nvideos/2,y\n")
    assert files(tmp_path) == [str(tmp_path / "videos" / name) for name in "12"]


def test_image_folder_with_metadata_in_each_split(tmp_path, write, pictures):
    expected = pictures("train/1.jpg", "val/1.jpg", "test/1.jpg")
    for split in ("train", "val", "test"):
        write(f"{split}/metadata.jsonl", {"file_name": "1.jpg", "text": split})
    data = load_captions(tmp_path)
    assert [rows[0]["id"] for rows in data.values()] == ["train/1.jpg", "validation/1.jpg", "1.jpg"]
    assert files(tmp_path) == expected


def test_image_folder_with_metadata_above_the_splits(tmp_path, write, pictures, captions_of):
    pictures("train/1.jpg", "test/1.jpg")
    write("metadata.csv", "file_name,text\ntrain/1.jpg,x\ntest/1.jpg,y\n")
    assert captions_of(tmp_path) == {"train": {"train/1.jpg": ["x"]}, "test": {"test/1.jpg": ["y"]}}


def test_a_table_for_each_split(tmp_path, write, pictures):
    expected = pictures("images/train/1.jpg", "images/test/1.jpg")
    write("train.csv", "image,caption\n1.jpg,x\n")
    write("test.csv", "image,caption\n1.jpg,y\n")
    assert files(tmp_path) == expected
    write("test.csv", "image,price\n1.jpg,3\n")
    with pytest.raises(ValueError, match=r"test\.csv: found no column of captions"):
        load_captions(tmp_path)


def test_split_lists_as_one_column_tables(tmp_path, write, captions_of):
    write("captions.csv", "image,caption\né.jpg,x\nb.jpg,y")
    write("train.csv", unicodedata.normalize("NFD", "image\né.jpg"))
    write("test.csv", 'image\n"b.jpg"')
    assert captions_of(tmp_path) == {"train": {"é.jpg": ["x"]}, "test": {"b.jpg": ["y"]}}


def test_an_empty_split_list_is_reported(write, captions_of, caplog):
    write("test.txt", "")
    assert captions_of(write("t.csv", "image,caption\na.jpg,x")) == {"train": {"a.jpg": ["x"]}}
    assert "test.txt is empty" in caplog.text


def test_other_files_in_a_folder_are_passed_over(tmp_path, write, captions_of):
    write("t.csv", "image,caption\na.jpg,x\n")
    write("settings.json", {"rate": 3, "owner": "shop"})
    write("notes.txt", 'Shot in May, mostly\n"Check, then, send\n')
    write("prices.csv", "sku,price\n1,3\n")
    write("~$t.xlsx", b"\0")
    assert captions_of(tmp_path) == {"train": {"a.jpg": ["x"]}}
    write("old.csv", "image,caption\na.jpg,y\n")
    with pytest.raises(ValueError, match=r"several annotation files: old\.csv, t\.csv"):
        load_captions(tmp_path)


def test_a_text_file_beside_each_picture(tmp_path, write, pictures, captions_of):
    pictures("train/a.jpg", "train/b.png", "train/c.jpg", "test/clip/1.jpg", "test/clip/2.jpg")
    write("train/a.txt", "one, two\r\n\r\nthree, four".encode("utf-16"))
    write("train/a.json", {"url": "http://127.0.0.1/a.jpg", "caption": "from the crawler"})
    write("train/b.png.txt", "café")
    write("test/clip.txt", "it moves")
    train = {"train/a.jpg": ["one, two", "three, four"], "train/b.png": ["café"], "train/c.jpg": []}
    assert captions_of(tmp_path) == {"train": train, "test": {"test/clip": ["it moves"]}}
    pictures("train/a.png")
    with pytest.raises(ValueError, match=r"a\.txt matches 2 files"):
        load_captions(tmp_path)


def test_objects_and_groups_from_columns(write):
    rows = [
        {"image": "a.jpg", "text": "x", "things": "dog; dog; traffic light", "shop": 7},
        {"image": "a.jpg", "text": "y", "things": ["dog", "dog", "traffic light"], "shop": None},
        {"image": "b.jpg", "text": "x", "things": "", "shop": "7"},
        {"image": "c.jpg", "text": "x", "things": None},
        {"image": "d.jpg", "text": "x", "things": {"category": ["cat"], "bbox": [[0, 0, 1, 1]]}},
    ]
    path = write("t.json", rows)
    train = load_captions(path, objects_column="things", group_column="shop")["train"]
    assert train.features["objects"].feature.names == ["cat", "dog", "traffic light"]
    assert train["objects"][:] == [[1, 1, 2], [], None, [0]]
    assert train["group"][:] == ["7", "7", "c.jpg", "d.jpg"]
    assert load_captions(path)["train"].column_names == ["id", "file", "captions"]


def test_sources_that_hold_no_annotations(tmp_path, pictures):
    with pytest.raises(FileNotFoundError, match="nowhere does not exist"):
        load_captions(tmp_path / "nowhere")
    with pytest.raises(ValueError, match="is a picture or clip, not annotations"):
        load_captions(pictures("a.jpg")[0])
    with pytest.raises(ValueError, match=r"holds no annotations.*--media"):
        load_captions(tmp_path)


def test_real_msvd(real_data):
    data = load_captions(real_data("msvd"))
    assert data.num_rows == {"train": 9, "test": 9}
    assert all(Path(row["file"]).is_file() and len(row["captions"]) > 20 for row in data["test"])

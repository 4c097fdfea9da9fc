"""Folders and tables as shops, photo libraries and other trainers leave them."""

import io
import logging
import tarfile
import zipfile
from pathlib import Path

import pytest

from dataset_scripts import load_captions
from dataset_scripts.tables import text_files


def contents(source, **options):
    """Each picture's bytes, with its captions."""
    return {Path(row["file"]).read_bytes(): row["captions"] for row in load_captions(source, **options)["train"]}


@pytest.fixture
def shard(write, picture_bytes):
    """Takes members as `name=text`. A picture's text decides its colour."""

    def pack(members):
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for name, text in (member.split("=") for member in members.split()):
                content, info = text.encode() if name.endswith("txt") else picture_bytes(text), tarfile.TarInfo(name)
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
        return write("shard.tar", buffer.getvalue())

    return pack


@pytest.mark.parametrize(
    "members",
    [
        "0.jpg=dog 0.txt=dog 1.jpg=cat 1.txt=cat 0.jpg=hen 0.txt=hen",
        "0.jpg=dog 0.txt=dog 1.jpg=cat 1.txt=cat 0.png=hen 0.txt=hen",
        "0.jpg=dog 0.txt=dog 0.jpg=cat 0.txt=cat 0.jpg=hen 0.txt=hen",
        "0.jpg=dog 1.txt=cat 2.jpg=hen 0.txt=dog 1.jpg=cat 2.txt=hen",
    ],
)
def test_each_picture_of_a_shard_keeps_its_own_caption(members, shard, picture_bytes):
    assert contents(shard(members)) == {picture_bytes(name): [name] for name in ("dog", "cat", "hen")}


def test_a_caption_that_two_pictures_of_a_shard_could_own_is_refused(shard):
    with pytest.raises(ValueError, match="named 0, and lie apart"):
        load_captions(shard("0.jpg=dog 1.jpg=cat 0.txt=dog 1.txt=cat 0.jpg=hen"))


def test_two_kinds_of_text_file_need_a_choice(write, pictures, captions_of, tmp_path):
    pictures("a.png", "b.png", "c.png")
    texts = {"a.txt": "dog, grass", "a.caption": "A dog.", "b.txt": "", "b.caption": "A cat.", "c.tags": "hen"}
    for name, text in texts.items():
        write(name, text)
    with pytest.raises(ValueError, match=r"--caption-extension \.txt or \.caption"):
        captions_of(tmp_path)
    sentences = {"train": {"a.png": ["A dog."], "b.png": ["A cat."], "c.png": []}}
    assert captions_of(tmp_path, caption_extension=".caption") == sentences
    assert captions_of(tmp_path, caption_extension="tags")["train"]["c.png"] == ["hen"]
    write("a.txt", "A dog.\n")
    assert captions_of(tmp_path) == sentences


def test_thumbnails_and_masks_are_no_pictures(write, pictures, captions_of, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    pictures("a.jpg", "a-masklabel.png", "@eaDir/a.jpg/SYNOPHOTO_THUMB_M.jpg", "#recycle/old.jpg", "ski_mask.png")
    write("a.txt", "A dog.")
    assert captions_of(tmp_path) == {"train": {"a.jpg": ["A dog."], "ski_mask.png": []}}
    assert "passed over 3" in caplog.text


def test_languages_are_mixed_only_when_asked(write, captions_of):
    rows = "image,Lang,caption\na.jpg,en,a dog\na.jpg,pt-BR,um cão\nb.jpg,en,a cat\n"
    table = write("captions.csv", rows)
    with pytest.raises(ValueError, match="--data-config one of en, pt-BR"):
        captions_of(table)
    with pytest.raises(ValueError, match="no captions in de"):
        captions_of(table, data_config="de")
    assert captions_of(table, data_config="pt_br") == {"train": {"a.jpg": ["um cão"]}}
    assert captions_of(table, data_config="all")["train"]["a.jpg"] == ["a dog", "um cão"]
    covers = write("covers.csv", rows.replace("a.jpg,pt", "c.jpg,pt"))
    assert len(captions_of(covers)["train"]) == 3


@pytest.mark.parametrize(
    "option",
    [
        {"data_config": "de"},
        {"sheet": "Sheet1"},
        {"chat_turns": "all"},
        {"text_files": "whole"},
        {"coco_year": 2017},
        {"caption_extension": ".txt"},
    ],
)
def test_an_option_for_another_format_is_refused(option, write):
    with pytest.raises(ValueError, match=f"--{next(iter(option)).replace('_', '-')} is for .* Leave it out"):
        load_captions(write("captions.csv", "image,caption\na.jpg,a dog\n"), **option)


def test_an_option_need_suit_only_one_of_several_sources(write, pictures, tmp_path):
    pictures("texts/a.png", "table/b.png")
    write("texts/a.txt", "A dog.\nIt runs."), write("table/captions.csv", "image,caption\nb.png,A cat.\n")
    found = contents([tmp_path / "texts", tmp_path / "table"], text_files="whole")
    assert sorted(found.values()) == [["A cat."], ["A dog.\nIt runs."]]


def test_shopify_links_may_end_in_a_query(write, pictures, picture_bytes, tmp_path):
    pictures("mug.jpg", "cup.jpg")
    write(
        "products_export.csv",
        "Handle,Title,Image Src,Image Alt Text,Variant Image\n"
        "mug,Tall Mug,https://shop.example/mug.jpg?v=17,A tall mug,https://shop.example/cup.jpg?v=3\n"
        "mug,,,,\ncup,Wide Cup,https://shop.example/cup.jpg?v=3,A wide cup,\n",
    )
    assert contents(tmp_path) == {picture_bytes("mug.jpg"): ["A tall mug"], picture_bytes("cup.jpg"): ["A wide cup"]}


def test_only_a_shops_table_loses_its_markup(write, pictures, picture_bytes):
    pictures("mug.jpg", "box.jpg")
    markup = r"<style>p{}</style><p>Tea &amp; <b>co</b>coa, < 3&nbsp;dl.</p>\n<ul><li>Tall</li><li>Red</li></ul>"
    links = "https://shop.example/wp-content/uploads/mug.jpg, https://shop.example/wp-content/uploads/box.jpg"
    shop = write("shop.csv", f'Bilder,Beschreibung\n"{links}","{markup}"\n')
    assert contents(shop) == {picture_bytes("mug.jpg"): ["Tea & cocoa, < 3 dl. Tall Red"]}
    assert contents(write("pages.csv", f'image,caption\nmug.jpg,"{markup}"\n')) == {picture_bytes("mug.jpg"): [markup]}


def test_an_image_folder_reads_as_datasets_reads_it(write, pictures, tmp_path, tmp_path_factory):
    from datasets import Image, load_dataset

    for folder in ("train", "train/day", "train/night/late", "test/day"):
        pictures(f"{folder}/0.png")
        write(f"{folder}/metadata.jsonl", {"file_name": "0.png", "text": f"Taken in {folder}."})
    theirs = load_dataset("imagefolder", data_dir=str(tmp_path), cache_dir=str(tmp_path_factory.mktemp("datasets")))
    expected = {
        split: {row["image"]["path"]: [row["text"]] for row in rows.cast_column("image", Image(decode=False))}
        for split, rows in theirs.items()
    }
    found = {split: {row["file"]: row["captions"] for row in rows} for split, rows in load_captions(tmp_path).items()}
    assert found == expected and len(found["train"]) == 3


def test_pictures_may_be_zipped_beside_their_table(write, picture_bytes, tmp_path, monkeypatch):
    write("metadata.csv", "file_name,text\na.png,A dog.\nimages/pets/b.png,A cat.\n")
    with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
        for name in ("a.png", "old/a.png", "pets/b.png", "../c.png"):
            archive.writestr(name, picture_bytes(name))
    assert contents(tmp_path) == {picture_bytes("a.png"): ["A dog."], picture_bytes("pets/b.png"): ["A cat."]}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["images.zip", "metadata.csv"]
    monkeypatch.setattr(text_files, "MAX_UNPACKED_BYTES", 10)
    with pytest.raises(ValueError, match="limit of 10 bytes"):
        load_captions(tmp_path)


@pytest.mark.parametrize("folder", ["/data/upload/3", "upload/3"])
def test_label_studios_name_for_an_upload_is_traced_back(folder, write, pictures):
    (file,) = pictures("IMG_0001 (1).jpg")
    table = write("export.csv", f"image,caption\n{folder}/0a1b2c3d-IMG_0001_1.jpg,A dog.\nIMG_0001_1.jpg,A cat.\n")
    upload, other = load_captions(table)["train"]["file"][:]
    assert upload == file and not Path(other).exists()

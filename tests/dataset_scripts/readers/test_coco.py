import json
from collections import Counter
from pathlib import Path

import pytest
from datasets import IterableDataset
from pycocotools.coco import COCO

from dataset_scripts import CocoKarpathyBuilder, load_captions, load_coco_karpathy
from dataset_scripts.readers.annotations import read_annotations


def name(number, folder="val2014"):
    return f"COCO_{folder}_{number:012}.jpg"


def karpathy(caption="a dog", **more):
    images = [(1, "train2014", "train"), (2, "val2014", "restval"), (3, "val2014", "val"), (4, "val2014", "test")]
    records = [
        {"filepath": folder, "filename": name(n, folder), "cocoid": n, "split": split, "sentences": [{"raw": caption}]}
        for n, folder, split in images
    ]
    return {"images": records, "dataset": "coco", **more}


def instances(labels, file_name=name):
    return {
        "images": [{"id": number, "file_name": file_name(number)} for number in labels],
        "annotations": [{"image_id": n, "category_id": c, "segmentation": [[1.5]]} for n in labels for c in labels[n]],
        "categories": [{"id": 18, "name": "dog"}, {"id": 1, "name": "person"}],
    }


@pytest.fixture
def coco(tmp_path, write):
    write("dataset_coco.json", karpathy())
    write("annotations/instances_train2014.json", instances({1: [18, 18, 1]}, lambda n: name(n, "train2014")))
    write("annotations/instances_val2014.json", instances({2: [], 3: [1], 4: [18]}))
    return tmp_path


def test_restval_trains_and_instances_keep_their_counts(coco):
    data = load_coco_karpathy(coco)
    assert data.num_rows == {"train": 2, "validation": 1, "test": 1}
    assert data["train"].features["objects"].feature.names == ["person", "dog"]
    assert data["train"].to_list() == [
        {
            "id": "1",
            "file": str(coco / "train2014" / name(1, "train2014")),
            "captions": ["a dog"],
            "objects": [1, 1, 0],
        },
        {"id": "2", "file": str(coco / "val2014" / name(2)), "captions": ["a dog"], "objects": []},
    ]
    assert data["test"].info.dataset_name == "MS COCO" and "Karpathy" in data["test"].info.citation


def test_the_other_files_of_karpathys_archive_do_not_matter(coco, write):
    write("dataset_flickr8k.json", karpathy("other", dataset="flickr8k"))
    assert load_coco_karpathy(coco)["test"][0]["captions"] == ["a dog"]


def test_streaming_gives_the_same_rows(coco):
    streamed, loaded = load_coco_karpathy(coco, streaming=True), load_coco_karpathy(coco)
    assert isinstance(streamed["train"], IterableDataset) and streamed["train"].features == loaded["train"].features
    assert {split: list(rows) for split, rows in streamed.items()} == {s: rows.to_list() for s, rows in loaded.items()}


def test_a_part_of_a_split_and_a_cache_dir(coco, tmp_path_factory):
    first, cache = load_coco_karpathy(coco)["train"][0], tmp_path_factory.mktemp("own-cache")
    assert load_coco_karpathy(coco, split="train[:1]", cache_dir=cache).to_list() == [first]
    assert next(iter(load_coco_karpathy(coco, split="train", cache_dir=cache, streaming=True))) == first
    with pytest.raises(ValueError, match="take"):
        load_coco_karpathy(coco, split="train[:1]", streaming=True)


def test_the_builders_cache_follows_the_file(coco, write, tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("builder"))
    for caption in ("a dog", "a cat"):
        write("dataset_coco.json", karpathy(caption))
        builder = CocoKarpathyBuilder(coco, cache_dir=cache)
        builder.download_and_prepare()
        assert builder.as_dataset()["test"][0]["captions"] == [caption]


def test_2017_instances_label_2014_pictures(coco, write):
    path = write("other.json", instances({1: [1], 2: [1], 3: [], 4: []}, lambda number: f"{number:012}.jpg"))
    assert load_captions(coco, instances=path)["train"]["objects"][:] == [[0], [0]]


def test_instances_label_a_table_by_file_name(write):
    path = write("labels.json", instances({9: [18]}, lambda _: "a.jpg"))
    assert load_captions(write("t.csv", "image,caption\nx/a.jpg,a dog"), instances=path)["train"][0]["objects"] == [1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (instances({7: [1]}), "does not match the captions: it lacks 2 of 2"),
        (instances({2: [1], 3: [], 4: []}), "lacks 1 of 4 images.*train2014_000000000001"),
        (instances({1: [], 2: [], 3: [], 4: []}, lambda number: f"cat{number}.jpg"), "does not match"),
        (instances({1: [5]}), "category 5"),
        ({"images": [], "annotations": []}, "not an instances file"),
        ({"annotations": [], "categories": [{"id": 1, "name": "x"}]}, "lacks 'images'"),
        ('{"images": [', "not valid JSON"),
    ],
)
def test_mismatched_instances(coco, write, content, message):
    with pytest.raises(ValueError, match=rf"other\.json.*{message}"):
        load_captions(coco, instances=write("other.json", content))


def test_missing_instances_are_an_error_only_when_asked_for(coco, caplog):
    (missing := coco / "annotations" / "instances_train2014.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"instances_train2014\.json: no such file"):
        load_captions(coco, instances=missing)
    assert load_captions(coco)["train"]["objects"][:] == [None, []]
    assert "instances_train2014.json is missing" in caplog.text


def test_mismatched_instances_beside_the_data(coco, write):
    write("annotations/instances_val2014.json", instances({2: []}))
    with pytest.raises(ValueError, match=r"instances_val2014\.json does not match.*--instances none"):
        load_captions(coco)
    assert "objects" not in load_captions(coco, instances="none")["train"].features
    assert read_annotations(coco).object_names == []


def test_official_files_with_the_test_servers(tmp_path, write, captions_of):
    def official(*numbers, **more):
        return {"images": [{"id": number, "file_name": f"{number}.jpg"} for number in numbers], **more}

    for year in (2014, 2017):
        write(
            f"annotations/captions_train{year}.json", official(1, annotations=[{"image_id": 1, "caption": f"{year}"}])
        )
    write("annotations/image_info_test2017.json", official(5, 6))
    write("annotations/image_info_test-dev2017.json", official(5))
    with pytest.raises(ValueError, match=r"2014 and 2017.*--coco-year"):
        load_coco_karpathy(tmp_path)
    assert captions_of(tmp_path, coco_year=2017) == {"train": {"1": ["2017"]}, "test": {"5": [], "6": []}}
    rows = load_coco_karpathy(tmp_path / "annotations" / "image_info_test-dev2017.json")["test"].to_list()
    assert rows == [{"id": "5", "file": str(tmp_path / "test2017" / "5.jpg"), "captions": []}]


def test_other_formats_are_refused(coco, write):
    with pytest.raises(ValueError, match="another format"):
        load_coco_karpathy(write("t.csv", "image,caption\na.jpg,x"))
    with pytest.raises(ValueError, match=r"holds no captions.*--instances"):
        load_captions(coco / "annotations" / "instances_val2014.json")


def test_real_2017_files_agree_with_pycocotools(real_data):
    folder = real_data("coco2017-tiny")
    data = load_coco_karpathy(folder)
    for split, release in (("train", "train2017"), ("validation", "val2017")):
        objects = COCO(folder / "annotations" / f"instances_{release}.json")
        captions = json.loads((folder / "annotations" / f"captions_{release}.json").read_bytes())["annotations"]
        names = data[split].features["objects"].feature.names
        assert [int(image_id) for image_id in data[split]["id"]] == list(objects.imgs)
        for row in data[split]:
            image_id = int(row["id"])
            assert Path(row["file"]).is_file()
            assert row["captions"] == [entry["caption"].strip() for entry in captions if entry["image_id"] == image_id]
            expected = Counter(objects.cats[entry["category_id"]]["name"] for entry in objects.imgToAnns[image_id])
            assert Counter(names[label] for label in row["objects"]) == expected


def test_real_karpathy_subset(real_data):
    data = load_coco_karpathy(real_data("coco-karpathy-1228"))
    assert data.num_rows == {"train": 931, "validation": 140, "test": 157}
    assert sum(labels == [] for rows in data.values() for labels in rows["objects"]) == 8


def test_the_complete_karpathy_split(real_data, write):
    images = [
        {"filename": file, "split": path.stem.removeprefix("coco_"), "sentences": []}
        for path in sorted((real_data("coco-text") / "karpathy_splits").iterdir())
        for file in path.read_text(encoding="utf-8").split()
    ]
    data = load_coco_karpathy(write("dataset_coco.json", json.dumps({"images": images})))
    assert data.num_rows == {"train": 113_287, "validation": 5000, "test": 5000}
    assert data["test"][0]["id"] == "391895"

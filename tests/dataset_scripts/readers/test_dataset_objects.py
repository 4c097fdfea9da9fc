import hashlib
import io
import json
import zipfile
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Features, List, Value
from PIL import Image

from dataset_scripts import load_captions
from dataset_scripts.cache import cache_root
from dataset_scripts.readers.hub import is_hub_id


@pytest.fixture
def embedded(picture_bytes):
    features = Features(
        image=datasets.Image(),
        text=Value("string"),
        objects={"category": List(ClassLabel(names=["zebra", "ant"])), "area": List(Value("int64"))},
    )
    rows = [("a", "one", [1, 1]), ("a", "two", [1, 1]), ("b", "three", [])]
    rows = [
        {
            "image": {"bytes": picture_bytes(name), "path": "x.png"},
            "text": text,
            "objects": {"category": labels, "area": labels},
        }
        for name, text, labels in rows
    ]
    return Dataset.from_list(rows, features=features)


@pytest.mark.parametrize("form", ["object", "parquet", "shards", "saved"])
def test_embedded_pictures_become_files(tmp_path, embedded, picture_bytes, form):
    if form == "parquet":
        embedded.to_parquet(tmp_path / "all.parquet")
    elif form == "shards":
        for index in range(3):
            embedded.shard(3, index).to_parquet(tmp_path / "data" / f"train-0000{index}-of-00003.parquet")
    elif form == "saved":
        embedded.save_to_disk(tmp_path)
    train = load_captions(embedded if form == "object" else tmp_path)["train"]
    assert [Path(file).read_bytes() for file in train["file"]] == [picture_bytes("a"), picture_bytes("b")]
    assert all(Path(file).is_relative_to(cache_root()) for file in train["file"])
    assert train["captions"][:] == [["one", "two"], ["three"]] and len(set(train["id"])) == 2
    assert train.features["objects"].feature.names == ["zebra", "ant"] and train["objects"][:] == [[1, 1], []]


def test_embedded_media_is_written_once(embedded):
    file = Path(load_captions(embedded)["train"][0]["file"])
    before = file.stat()
    load_captions(embedded)
    assert (file.stat().st_ino, file.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_pil_images_paths_and_clips(pictures):
    in_memory = Dataset.from_dict({"image": [Image.new("RGB", (3, 2))], "filename": ["007"], "caption": [["x"]]})
    on_disk = Dataset.from_dict({"image": pictures("a.png"), "caption": ["y"]})
    Image.new("P", (4, 4)).save(gif := io.BytesIO(), "GIF")
    clips = Dataset.from_dict({"video": [{"bytes": gif.getvalue(), "path": None}], "caption": ["z"]})
    data = load_captions(
        DatasetDict(
            train=in_memory,
            dev=on_disk.cast_column("image", datasets.Image()),
            test=clips.cast_column("video", datasets.Video()),
        )
    )
    with Image.open(data["train"][0]["file"]) as picture:
        assert (data["train"][0]["id"], picture.size) == ("007", (3, 2))
    assert data["validation"][0]["file"] == load_captions(on_disk)["train"][0]["file"] == on_disk[0]["image"]
    assert data["test"][0]["file"].endswith(".gif")


def test_a_selection_and_a_labelled_split_column():
    rows = Dataset.from_dict(
        {"image": ["a.jpg", "b.jpg", "c.jpg"], "text": list("xyz"), "split": ["val", "train", "test"]}
    )
    data = load_captions(DatasetDict(test=rows.class_encode_column("split").select([1, 0])))
    assert {split: rows["id"][:] for split, rows in data.items()} == {"train": ["b.jpg"], "validation": ["a.jpg"]}


def test_loaded_data_loads_unchanged(write):
    path = write("t.csv", "image,caption,split,objects,shop\na,x,train,dog,1\nb,y,test,cat,2\n")
    data = load_captions(path, group_column="shop")
    again = load_captions(data)
    assert [(rows.to_list(), rows.features) for rows in again.values()] == [
        (rows.to_list(), rows.features) for rows in data.values()
    ]
    assert again["train"].info.dataset_name == "t.csv"


def test_other_objects_are_refused(embedded):
    for source in (embedded.to_iterable_dataset(), [{"image": "a.jpg"}], None):
        with pytest.raises(ValueError, match="Cannot load captions from this"):
            load_captions(source)


def test_a_mistyped_path_is_no_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    assert is_hub_id("owner/photos-v1.2")
    assert not any(map(is_hub_id, ["data/flikr", "dta/captions.csv", "photos", "../photos", "/a/b", "a/b/c"]))


def hub(repositories):
    """The part of the Hub's API that downloading a data set uses."""
    commit = "a" * 40

    def respond(request):
        address = urlsplit(request.path)
        words = unquote(address.path).strip("/").split("/")
        words = words[2:] if words[0] == "api" else words[1:]
        files, action, rest = repositories.get("/".join(words[:2])), words[2:3], "/".join(words[4:])
        if files is None:
            return request.send(404, headers={"X-Error-Code": "RepoNotFound"})
        digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files]
        entries += [
            {"type": "directory", "path": name, "oid": commit} for name in {n.rpartition("/")[0] for n in files} if name
        ]
        if action == ["resolve"] and rest in files:
            first, _, last = request.headers.get("Range", "0-").removeprefix("bytes=").partition("-")
            content = files[rest][int(first) : int(last) + 1 if last else None]
            return request.send(200, content, {"ETag": f'"{digests[rest]}"', "X-Repo-Commit": commit})
        if action in ([], ["revision"]):
            siblings = [{"rfilename": name} for name in files]
            answer = {"id": "/".join(words[:2]), "sha": commit, "siblings": siblings, "cardData": {"license": "mit"}}
        elif action == ["paths-info"]:
            asked = parse_qs(request.rfile.read(int(request.headers["Content-Length"])).decode())["paths"]
            answer = [entry for entry in entries if entry["path"] in asked]
        elif action == ["tree"] and (not rest or any(name.startswith(rest + "/") for name in files)):
            deep = "recursive=true" in address.query.lower()
            folders = {entry["path"]: entry["path"].rpartition("/")[0] for entry in entries}
            answer = [
                e for e in entries if folders[e["path"]] == rest or (deep and folders[e["path"]].startswith(rest))
            ]
        else:
            return request.send(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return request.send(200, json.dumps(answer).encode(), {"Content-Type": "application/json"})

    return respond


LOAD_FROM_HUB = """
import json, pathlib, sys
import datasets
datasets.config.USE_PARQUET_EXPORT = False  # or it asks another host than the stand-in
from dataset_scripts import load_captions
for name in sys.argv[1:]:
    try:
        data = load_captions(name)
    except ValueError as error:
        print(json.dumps(str(error)))
        continue
    print(json.dumps({
        split: [[row["id"], row["captions"], pathlib.Path(row["file"]).read_bytes().hex()] for row in rows]
        for split, rows in data.items()
    } | {"credit": [data["train"].info.dataset_name, data["train"].info.license]}))
"""


def test_hub_data_sets(tmp_path, serve, run_code, embedded, picture_bytes):
    def parquet(rows):
        rows.to_parquet(buffer := io.BytesIO())
        return buffer.getvalue()

    def zipped(members):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        return buffer.getvalue()

    a, b = picture_bytes("a"), picture_bytes("b")
    repositories = {
        "shop/packed": {
            "README.md": b"Photos",
            "data/train-00000-of-00001.parquet": parquet(embedded.select([0, 1])),
            "data/test-00000-of-00001.parquet": parquet(embedded.select([2])),
        },
        "shop/loose": {"captions.csv": b"image;text\n007;one\n", "images/007.png": a},
        "shop/named": {"train.parquet": parquet(Dataset.from_dict({"image": ["b.png"], "text": ["two"]})), "b.png": b},
        "shop/zipped": {"captions.csv": b"image,text\na.png,one\n", "images.zip": zipped({"images/a.png": a})},
        "shop/archive": {"train.zip": zipped({"metadata.csv": b"file_name,text\nb.png,two\n", "b.png": b})},
    }
    environment = {
        "HF_ENDPOINT": serve(hub(repositories)),
        "HF_HOME": str(tmp_path),
        "HF_TOKEN": "dummy",
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    }
    printed = run_code(LOAD_FROM_HUB, *repositories, "shop/absent", **environment)
    packed, loose, named, beside_zip, within_zip, absent = map(json.loads, printed.splitlines())
    assert packed == {
        "train": [["train/x.png", ["one", "two"], a.hex()]],
        "test": [["x.png", ["three"], b.hex()]],
        "credit": ["shop/packed", "mit"],
    }
    assert loose["train"] == [["007", ["one"], a.hex()]]
    assert named["train"] == [["b.png", ["two"], b.hex()]]
    assert beside_zip == {"train": [["a.png", ["one"], a.hex()]], "credit": ["shop/zipped", "mit"]}
    assert within_zip["train"] == [["b.png", ["two"], b.hex()]]
    assert "shop/absent is not a file or folder here, and could not be loaded from the Hub" in absent

    offline = run_code(LOAD_FROM_HUB, "shop/packed", "shop/loose", **environment | {"HF_HUB_OFFLINE": "1"})
    assert [json.loads(line)["train"] for line in offline.splitlines()] == [packed["train"], loose["train"]]

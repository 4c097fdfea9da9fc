"""The keywords that the loaders share with `datasets.load_dataset`."""

import io
from pathlib import Path

import datasets
import pytest
from PIL import Image

from dataset_scripts import load_captions


@pytest.mark.parametrize(
    "split", ["test", "train[:32]", "train[-5:]", "train[10%:35%]", "train[:3]+test[2:]", "train[:999]", "all"]
)
def test_a_split_is_the_one_that_datasets_gives(shapes_folder, shapes, tmp_path, split):
    files = {name: str(tmp_path / f"{name}.parquet") for name in shapes}
    for name, rows in shapes.items():
        rows.to_parquet(files[name])
    expected = datasets.load_dataset("parquet", data_files=files, split=split, cache_dir=tmp_path / "cache")
    assert load_captions(shapes_folder, split=split).to_list() == expected.to_list()


def test_several_splits_and_wrong_keywords(shapes_folder):
    assert list(map(len, load_captions(shapes_folder, split=["train[:2]", datasets.Split.TEST]))) == [2, 8]
    for keywords, message in [
        ({"split": "dev"}, "Unknown split"),
        ({"split": "train[a]"}, "Unrecognized"),
        ({"streaming": True}, "needs no streaming"),
        ({"caption_colum": "text"}, "Did you mean --caption-column"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_captions(shapes_folder, **keywords)


def test_embedded_pictures_go_into_the_cache_dir(tmp_path):
    Image.new("RGB", (8, 8), "red").save(picture := io.BytesIO(), "PNG")
    rows = datasets.Dataset.from_dict({"image": [{"bytes": picture.getvalue(), "path": None}], "caption": ["red"]})
    there, usual = (load_captions(rows, cache_dir=folder)["train"][0]["file"] for folder in (tmp_path, None))
    assert Path(there).is_relative_to(tmp_path) and Path(there).is_file() and not Path(usual).is_relative_to(tmp_path)

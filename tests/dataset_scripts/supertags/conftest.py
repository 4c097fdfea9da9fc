import pytest
from datasets import Dataset

from dataset_scripts.supertags.captions import load_tagger


@pytest.fixture(scope="session")
def tagger():
    return load_tagger()


@pytest.fixture
def dataset_of():
    def build(*rows):
        names = [str(index) for index in range(len(rows))]
        return Dataset.from_dict({"id": names, "file": [f"{name}.jpg" for name in names], "captions": list(rows)})

    return build


@pytest.fixture
def write(tmp_path):
    def write_file(text, name="tags.txt", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write_file


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"

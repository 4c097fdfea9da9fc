import shutil

import numpy as np
import pytest
import torch

from dataset_scripts.feature_cache import FeatureStore, cached_features


@pytest.fixture
def extract(make_model, tmp_path, monkeypatch):
    """Gives the features of files, and how many of them the backbone had to read."""
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))

    def run(files, model=None, fail_after=None):
        model, read = model or make_model("lstm", ["a dog"]), []

        def count(_, inputs):
            if len(read) == fail_after:
                raise KeyboardInterrupt
            read.append(len(inputs[0]))

        with model.encoder.register_forward_pre_hook(count):
            return cached_features(files, model, model.processor)[range(len(files))], sum(read)

    return run


def test_features_are_computed_once_and_equal_those_from_pixels(extract, make_model, kind, shapes):
    model, files = make_model(kind, ["a dog"]), shapes["train"]["file"][:]
    (first, computed), (second, again) = extract(files, model), extract(files[::-1], model)
    assert (computed, again) == (48, 0)
    assert first.dtype == (torch.float32 if kind == "lstm" else torch.float16)
    assert second.flip(0).equal(first)
    torch.testing.assert_close(first, model.encode(**model.processor(files)))


def test_the_cache_is_keyed_on_content_weights_and_preprocessing(extract, make_model, shapes, tmp_path):
    files = shapes["train"]["file"][:3]
    extract(files[:2])
    moved = shutil.copy(files[0], tmp_path / "renamed.png")
    assert extract([str(moved)], make_model("lstm", ["other words"], seed=1))[1] == 0
    shutil.copy(files[2], moved)
    assert extract([str(moved)])[1] == 1
    assert extract(files, make_model("lstm", ["a dog"], processor_settings={"image_size": 32}))[1] == 3
    changed = make_model("lstm", ["a dog"])
    next(changed.encoder.parameters()).data[0] += 1
    assert extract(files, changed)[1] == 3


def test_extraction_goes_on_where_it_was_stopped(extract, shapes):
    files = shapes["train"]["file"][:]
    with pytest.raises(KeyboardInterrupt):
        extract(files, fail_after=1)
    assert extract(files)[1] == 48 - 32


def test_space_is_checked_before_extraction(extract, shapes, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(1000, 900, 100))
    with pytest.raises(OSError, match="CAPTIONER_CACHE"):
        extract(shapes["train"]["file"][:], fail_after=0)


def test_writers_share_a_store_and_torn_writes_are_ignored(tmp_path):
    one, other = (FeatureStore(tmp_path, (2,), np.float32) for _ in range(2))
    one.append(["a", "b"], np.array([[1, 2], [3, 4]]))
    (rows,), (keys,) = tmp_path.glob("*.rows"), tmp_path.glob("*.keys")
    other.append(["c"], np.array([[5, 6]]))
    rows.write_bytes(rows.read_bytes() + b"12345")
    keys.write_text(keys.read_text() + "d\t0\ne")
    store = FeatureStore(tmp_path, (2,), np.float32)
    assert store.read(["c", "a", "b"]).tolist() == [[5, 6], [1, 2], [3, 4]]
    assert "d" not in store and "e" not in store

"""A damaged file in the cache is made again. Any other is named, with what to do."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from captioner.predictions.pipelines import pipeline
from dataset_scripts.cache import embedded_file, file_digests
from dataset_scripts.feature_cache import FeatureStore


def test_a_feature_with_a_flipped_bit_counts_as_missing(tmp_path):
    rows = np.arange(6, dtype=np.float32).reshape(2, 3)
    FeatureStore(tmp_path, (3,), np.float32).append(["a", "b"], rows)
    (file,) = tmp_path.glob("*.rows")
    file.write_bytes(b"\1" + file.read_bytes()[1:])
    store = FeatureStore(tmp_path, (3,), np.float32)
    assert "a" not in store and "b" in store
    store.append(["a"], rows[:1])
    store.refresh()
    assert (store.read(["a", "b"]) == rows).all()


def test_a_feature_with_no_checksum_counts_as_missing(tmp_path):
    FeatureStore(tmp_path, (3,), np.float32).append(["a"], np.ones((1, 3)))
    next(tmp_path.glob("*.keys")).write_text("a\n")
    assert "a" not in FeatureStore(tmp_path, (3,), np.float32)


def test_embedded_media_is_written_again():
    embedded_file(b"a picture", ".png").write_bytes(b"a pic")
    assert embedded_file(b"a picture", ".png").read_bytes() == b"a picture"


def test_the_table_of_digests_is_made_again(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path))
    files = shapes["test"]["file"][:]
    digests = file_digests(files)
    (table,) = (path for path in tmp_path.rglob("*") if path.is_file())
    table.write_bytes(b"junk" * 1000)
    assert file_digests(files) == file_digests(files) == digests
    assert table.read_bytes().startswith(b"SQLite")


@pytest.mark.parametrize("name", ["optimizer.pt", "model.safetensors", "trainer_state.json"])
def test_a_damaged_checkpoint_is_named(make_model, make_trainer, shapes, tmp_path, name):
    def trainer():
        model = make_model("lstm", shapes["train"]["captions"])
        return make_trainer("xe", model, shapes["train"], output_dir=str(tmp_path), max_steps=1, save_strategy="steps")

    trainer().train()
    file = tmp_path / "checkpoint-1" / name
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(ValueError, match=f"checkpoint-1 is damaged: {name}.*delete that folder"):
        trainer().train(resume_from_checkpoint=True)


def test_another_models_tokenizer_of_the_same_size_is_refused(make_model, tmp_path):
    for name, caption in {"dogs": "a dog runs", "cats": "the cat sleeps"}.items():
        make_model("lstm", [caption]).save_pretrained(tmp_path / name)
    shutil.copy(Path(tmp_path, "cats/tokenizer.json"), tmp_path / "dogs")
    with pytest.raises(ValueError, match="tokenizer is not the one"):
        pipeline(tmp_path / "dogs")

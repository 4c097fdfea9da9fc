import json
import re
from pathlib import Path

import datasets
import numpy as np
import pytest

import captioner as package

ANIMALS = ["dog", "cat", "horse", "bird"]
SMALL = {"embedding_size": 16, "hidden_size": 16, "dropout": 0.0, "feature_dropout": 0.0}
QUICK = {"learning_rate": 0.02, "xe_epochs": 20, "rl_epochs": 1, "batch_size": 8, "eval_strategy": "steps"}


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    """Each input has one to four noisy regions, which all point to its animal."""
    folder, noise = tmp_path_factory.mktemp("zoo"), np.random.default_rng(0)
    splits = ["train"] * 32 + ["validation"] * 8 + ["test"] * 8
    rows = [{"id": f"v{n}", "caption": f"a {ANIMALS[n % 4]} is here", "split": split} for n, split in enumerate(splits)]
    (folder / "captions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arrays = {f"v{n}": np.eye(6)[n % 4] + noise.normal(0, 0.05, (noise.integers(1, 5), 6)) for n in range(len(rows))}
    np.savez(folder / "features.npz", **arrays)
    return {"data": folder / "captions.jsonl", "features": folder / "features.npz"}


def train(zoo, folder, model="lstm", **settings):
    sizes = SMALL | {"mlaic": {"attention_lstm_size": 16, "attention_size": 8}}.get(model, {})
    return package.train(**zoo, output_dir=folder, model=model, architecture=sizes, **QUICK | settings)


@pytest.fixture(scope="module")
def trained(zoo, tmp_path_factory):
    return train(zoo, tmp_path_factory.mktemp("zoo-model"))["model"]


@pytest.mark.parametrize("model", ["lstm", "mlaic", "transformer"])
def test_each_architecture_learns_from_features(zoo, tmp_path, model):
    train(zoo, tmp_path, model, dataloader_num_workers=2 if model == "lstm" else 0)
    assert package.evaluate(**zoo, model=tmp_path, metrics="bleu")["bleu_4"] == pytest.approx(100)
    card = (tmp_path / "README.md").read_text()
    assert "no backbone" in card and "resnet" not in card


def test_caption_takes_all_ids_or_some(captioner, zoo, trained, tmp_path):
    command = ["caption", "--model", trained, "--features", zoo["features"]]
    assert captioner(*command).out.splitlines() == [f"v{n}\ta {ANIMALS[n % 4]} is here" for n in range(48)]
    some = captioner(*command, "v41", "absent", "v2", "--output", tmp_path / "c.jsonl")
    assert some.status == 2 and "absent: the file has no features" in some.err
    assert "2 of 48" in captioner(*command, "--output", tmp_path / "c.jsonl", "--resume").err
    assert "--sidecar is for pictures" in captioner(*command, "--sidecar").err


def test_caption_takes_data_sets(zoo, trained):
    rows = package.load_captions(zoo["data"], features=zoo["features"])["test"]
    assert package.caption(rows, model=trained)[1] == {"file": "v41", "caption": "a cat is here"}
    table = datasets.Dataset.from_dict({"id": ["x"], "features": [np.eye(6)[2]]})
    assert package.caption(table, model=trained) == [{"file": "x", "caption": "a horse is here"}]


def test_the_cards_example_runs_without_the_package(trained, python, tmp_path):
    np.save(tmp_path / "features.npy", np.eye(6)[3])
    snippet = re.search(r"```python\n(.*?)```", Path(trained, "README.md").read_text(), re.DOTALL)[1]
    script = "import sys; sys.modules['modeling_captioning'] = None\n" + snippet.replace("path/to/this/model", trained)
    result = python("-c", script, cwd=tmp_path, HF_HOME=str(tmp_path))
    assert result.stdout == "a bird is here\n", result.stderr


def test_a_model_and_inputs_that_do_not_fit_are_named(captioner, zoo, trained, tiny_model_folder, shapes, tmp_path):
    data, features = ["--data", zoo["data"]], ["--features", zoo["features"]]
    np.savez(tmp_path / "narrow.npz", ids=[f"v{n}" for n in range(48)], features=np.ones((48, 2)))
    new = ["train", *data, "--output-dir", tmp_path / "new"]
    for words, message in [
        (["caption", "--model", trained, shapes["test"][0]["file"]], "no backbone"),
        (["evaluate", "--model", trained, *data], "with --features"),
        (["evaluate", "--model", trained, *data, "--features", tmp_path / "narrow.npz"], "2 wide"),
        (["evaluate", "--model", tiny_model_folder, *data, *features], "reads pictures"),
        (["caption", "--model", tiny_model_folder, *features], "reads pictures"),
        ([*new, *features, "--init", tiny_model_folder], "reads pictures"),
        ([*new, *features, "--backbone", "any"], "--backbone would have no effect"),
        ([*new, *features, "--model", "mlaic", "--objects", "detector"], "needs pictures"),
        ([*new, *features, "--media", tmp_path], "Give one of them"),
    ]:
        result = captioner(*words)
        assert result.status == 2 and message in result.err, words


def test_faults_stop_a_run_before_it_starts_unless_they_are_skipped(zoo, tmp_path):
    arrays = dict(np.load(zoo["features"])) | {"v1": np.full(6, np.nan), "v2": np.ones(7)}
    np.savez(tmp_path / "f.npz", **{name: array for name, array in arrays.items() if name != "v3"})
    faulty = zoo | {"features": tmp_path / "f.npz"}
    with pytest.raises(ValueError, match=r"(?s)v1@.*NaN.*v2@.*7 wide.*v3@.*no features"):
        train(faulty, tmp_path / "model")
    assert not (tmp_path / "model").exists()
    assert train(faulty, tmp_path / "model", skip_unusable=True, max_steps=1)["skipped"]["train"] == 3


def test_a_run_is_known_by_its_features_and_not_their_file(zoo, trained, tmp_path):
    arrays = dict(np.load(zoo["features"]))
    np.savez_compressed(tmp_path / "same.npz", **arrays)
    np.savez(tmp_path / "other.npz", **arrays | {"v0": np.ones(6)})
    assert train(zoo | {"features": tmp_path / "same.npz"}, trained)["model"] == trained
    with pytest.raises(FileExistsError, match="have changed"):
        train(zoo | {"features": tmp_path / "other.npz"}, trained)


@pytest.mark.parametrize("recipe", ["few-captions", "gpc-tgif", "mlaic-coco"])
def test_a_recipes_settings_for_pixels_are_left_out(zoo, tmp_path, recipe):
    package.train(**zoo, output_dir=tmp_path, recipe=recipe, max_steps=1, batch_size=2, eval_strategy="no")
    assert json.loads((tmp_path / "config.json").read_text())["stored_features"]


def test_a_study_and_its_report_need_no_pictures(zoo, short_timing, tmp_path):
    grid = {"captions": ["all"], "objectives": ["xe", "gpc"], "seeds": [1], "trials": 1, "noise_batches": 1}
    result = package.study(**zoo, output_dir=tmp_path, architecture=SMALL, **grid, **QUICK)
    assert len(result["table"]) == 2
    package.report(tmp_path)
    page = next(tmp_path.rglob("*.html")).read_text()
    assert "is here" in page and "cannot be read" not in page

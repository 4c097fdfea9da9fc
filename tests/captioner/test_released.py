"""What releases stored. tests/released/README.md says which wrote what."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from PIL import Image

import captioner
from captioner.runs.scored_inputs import OutOfFold
from dataset_scripts.fingerprints import fingerprints_of
from tests.paths import RELEASED
from trainers import arguments

START, DATA = RELEASED / "v2-start", {"data": RELEASED / "shapes", "split_column": "none"}


def record(folder):
    return json.loads((folder / "training_record.json").read_text())


@pytest.mark.parametrize(("name", "named"), [("v2-run", {}), ("v3-run", {"objective": "rloo"})])
def test_an_unfinished_run_ends_as_it_would_have(tmp_path, name, named):
    folder = shutil.copytree(RELEASED / name, tmp_path / "run")
    settings = named | {"max_steps": 6, "save_steps": 3, "rl_learning_rate": 0.01, "keep_best_model": False}
    assert list(captioner.train(**DATA, output_dir=folder, init=START, **settings)["validation"]) == ["rloo"]
    found, expected = map(safetensors.torch.load_file, (folder / "model.safetensors", RELEASED / "v2-end.safetensors"))
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=0)
    assert record(folder)["format_version"] == 2 and ".png" not in (folder / "training_record.json").read_text()


@pytest.mark.parametrize("name", ["v1-study", "v2-study"])
def test_a_study_gains_cells_with_the_settings_that_it_began_with(tmp_path, monkeypatch, name):
    monkeypatch.setitem(arguments._RL_DEFAULTS, "temperature", (2.0, 2.0, 2.0))
    settings = {"backbone": RELEASED / "backbone", "recipe": RELEASED / "v1-recipe.yaml", "max_steps": 6}
    grid = {"captions": ["all"], "objectives": ["xe", "scst"], "seeds": [1], "trials": 1, "noise_batches": 0}
    folder = shutil.copytree(RELEASED / name, tmp_path / "study")
    captioner.study(RELEASED / "shapes", folder, split="validation", **settings, **grid)
    assert record(folder / "cells/full_scst_seed-1/model")["stages"][-1]["settings"]["temperature"] == 0.4
    with pytest.raises(OSError, match="max_steps was 6 and is now 7"):
        captioner.study(RELEASED / "shapes", folder, split="validation", **settings | {"max_steps": 7}, **grid)


def test_its_model_is_scored_on_the_inputs_that_it_held_out(tmp_path):
    scores = captioner.evaluate(**DATA, model=START, metrics="cider_d", per_item=tmp_path / "items.jsonl")
    ids = [json.loads(line)["id"] for line in (tmp_path / "items.jsonl").read_text().splitlines()]
    assert sorted(ids) == sorted(record(START)["run"]["held_out"])
    assert scores["cider_d"] == pytest.approx(record(START)["stages"][0]["validation"]["metrics"]["cider_d"])
    assert captioner.report(START, **DATA, output_dir=tmp_path / "report", noise_batches=0).is_file()


def test_other_data_is_test_data_only_on_the_users_word(tmp_path):
    for name in ("a", "b"):
        shutil.copy(RELEASED / "shapes/train-0000.png", tmp_path / f"{name}.png")
        (tmp_path / f"{name}.txt").write_text(f"a shape called {name}")
    with pytest.raises(ValueError, match="keeps no full list"):
        captioner.evaluate(tmp_path, model=START)
    assert captioner.evaluate(tmp_path, model=START, split="test", metrics="rouge_l")["count"] == 2
    with pytest.raises(ValueError, match="it would forget"):
        captioner.train(tmp_path, tmp_path / "model", init=START)


def test_its_calibration_gives_the_same_figure_as_a_ranking():
    (found,) = captioner.caption(RELEASED / "shapes/train-0000.png", model=START, confidence=True)
    assert (found["confidence"], found["confidence_kind"]) == (pytest.approx(0.4462, abs=2e-3), "ranking")


def test_stored_fingerprints_still_know_their_pictures(tmp_path):
    scores = captioner.evaluate(**DATA, model=RELEASED / "v0.2-model", metrics="rouge_l")
    assert (scores["split"], scores["count"], scores["seen_inputs_left_out"]) == ("validation", 2, 8)
    row = captioner.load_captions(RELEASED / "shapes")["train"][3]
    Image.open(row["file"]).resize((100, 100)).save(copy := tmp_path / "copy.jpg")
    places, found = OutOfFold.load(RELEASED / "v1-out-of-fold").matched(fingerprints_of([str(copy)]))
    assert (places, found.captions, found.signals.agreement.tolist()) == ([0], row["captions"][:1], [4.0])


@pytest.mark.parametrize("name", ["v1-vlm", "v1-typed"])
def test_the_bare_commands_models_write_what_they_wrote(name):
    found = captioner.caption(sorted(RELEASED.glob("test-*.png")), model=RELEASED / name)
    assert [one["caption"] for one in found] == json.loads((RELEASED / "expected-0.2.json").read_text())[name]


def test_the_marks_of_a_filled_table_and_of_xmp_still_tell_a_models_captions():
    for source in (RELEASED / "v1-marked/table/filled.csv", RELEASED / "v1-marked/xmp"):
        (row,) = captioner.load_captions(source)["train"]
        assert (row["captions"], row["model_captions"]) == ([], ["a blue circle"])


def test_likely_words_are_what_they_were_and_steer_the_model_as_they_did():
    pipe, picture = captioner.pipeline(RELEASED / "v2-vlm"), RELEASED / "test-0000.png"
    words = pipe(picture, return_likely_words=True)[0]["likely_words"]
    assert list(words)[:2] == ["triangle", "green"] and words["triangle"] == pytest.approx(0.7887, abs=5e-3)
    tokens = pipe.model.generate(**pipe.processor(images=picture), num_beams=1, max_new_tokens=6)
    assert tokens[0].tolist() == [1, 207, 45, 45, 45, 225, 152]


@pytest.mark.parametrize("name", ["v1-facts", "v1-chat", "v1-transformer"])
def test_models_of_facts_and_of_transformers_write_what_they_wrote(name):
    pictures = sorted(RELEASED.glob("test-*.png"))
    inputs = [{"image": picture, "context": {"code": "Z7"}} for picture in pictures]
    found = captioner.pipeline(RELEASED / name)(inputs if name == "v1-facts" else pictures)
    expected = json.loads((RELEASED / "expected-922367a.json").read_text())[name]
    assert [captions[0]["generated_text"] for captions in found] == expected

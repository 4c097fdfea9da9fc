"""`--init` with a model of the user's own, and running a command again."""

import json
import os
import signal

import pytest

import captioner as api
from captioner.runs import folds, run
from captioner.runs.scored_inputs import OutOfFold
from tests.flags import resolved
from trainers import CaptionTrainer

QUICK = {"max_steps": 80, "learning_rate": 0.02}


def old_brand(text):
    return text.replace("circle", "RING")


def new_brand(text):
    return text.replace("square", "Box")


def record(folder):
    return json.loads((folder / "training_record.json").read_text())


@pytest.fixture
def first(trained_once, many_shapes, folder_of):
    """A model that knows one brand, its data, and data of another brand in which the first does not occur."""
    captions = [own[0] for own in many_shapes["train"]["captions"][:]]
    old, new = (
        [row for row, text in enumerate(captions) if has in text and lacks not in text][:24]
        for has, lacks in (("circle", "square"), ("square", "circle"))
    )
    old = folder_of("old", old, old_brand)
    return trained_once(old, **QUICK), old, folder_of("new", new, new_brand)


def test_with_its_old_data_it_learns_new_words_and_validates_on_the_new_inputs(first, many_shapes, tmp_path):
    model, old, new = first
    result = api.train([old, new], second := tmp_path / "second", init=model, **QUICK)
    assert list(result["validation"]) == ["xe"] and "on 24 inputs that the model had not learnt" in result["verdict"]
    named = [line.strip() for line in result["verdict"].splitlines() if line.endswith(".png")]
    assert len(named) == 3 and all((new / name).exists() for name in named)
    written = " ".join(one["caption"] for one in api.caption(many_shapes["test"], model=second)).split()
    assert {"RING", "Box"} <= set(written) and not {"ring", "box"} & set(written)

    third = api.train([old, new], tmp_path / "third", init=second, max_steps=2)
    assert "Nothing was validated" in third["verdict"]
    scores = api.evaluate(old, model=tmp_path / "third", whole_split=True, metrics="rouge_l")
    assert scores["seen_inputs_included"] == 24


def test_without_its_old_data_it_stops_unless_it_may_forget(first, tmp_path):
    model, old, new = first
    with pytest.raises(ValueError, match="learnt from 24 inputs, and this data lacks 24 of them"):
        api.train(new, tmp_path / "second", init=model)
    assert not (tmp_path / "second").exists()
    api.train(new, tmp_path / "second", init=model, forget=True, max_steps=4)
    api.train(new, tmp_path / "third", init=tmp_path / "second", max_steps=2)  # It does not ask again.
    with pytest.raises(ValueError, match="has learnt from all of"):
        api.evaluate(old, model=tmp_path / "third")


def test_rl_alone_keeps_the_case_of_old_words(first, tmp_path):
    model, old, new = first
    assert list(api.train(new, tmp_path / "rl", init=model, objective="scst", max_steps=1)["validation"]) == ["scst"]
    assert all("RING" in one["caption"] for one in api.caption(old, model=tmp_path / "rl"))


@pytest.mark.parametrize("kind", ["lstm", "mlaic", "transformer"])
def test_a_model_trained_from_nothing_learns_new_words_too(captioner, small, folder_of, tmp_path, kind):
    old, new = folder_of("old", range(30)), folder_of("new", range(30, 60), new_brand)
    captioner("train", "--data", old, *small(kind), "--objective", "xe", "--output-dir", tmp_path / "first")
    api.train([old, new], second := tmp_path / "second", init=tmp_path / "first", max_steps=2)
    assert [stage["objective"] for stage in record(second)["stages"]][:2] == ["xe", "xe"]
    assert "box" in api.pipeline(second).tokenizer.get_vocab()
    on_old = api.evaluate(old, model=second, metrics="rouge_l")
    assert (on_old["split"], on_old["count"]) == ("validation", 3)  # Those that the first run held out.


@pytest.mark.parametrize(
    ("flags", "stages"),
    [
        ({}, ["xe", "gpc"]),
        ({"rl_epochs": 2}, ["xe", "gpc"]),
        ({"objective": "gpc"}, ["gpc"]),
        ({"objective": "gpc", "xe_epochs": 1}, ["xe", "gpc"]),
        ({"xe_epochs": 0}, ["gpc"]),
    ],
)
def test_xe_comes_first_unless_rl_alone_is_asked_for(tiny_model_folder, flags, stages):
    assert resolved(init=tiny_model_folder, **flags).stages == stages


def test_naming_a_finished_model_elsewhere_points_to_init(first, tiny_model_folder, tmp_path):
    model, _, new = first
    for keywords in ({"output_dir": model}, {"output_dir": tiny_model_folder}, {"output_dir": "m", "model": model}):
        with pytest.raises((ValueError, OSError), match="name it with --init"):
            api.train(new, **keywords)


def test_no_step_is_repeated_after_ctrl_c_or_a_failed_save(bundle, folder_of, tmp_path, monkeypatch):
    data, settings = folder_of("photos", range(16), old_brand), {"max_steps": 4, "learning_rate": 0.02}
    (bare := folder_of("bare", range(16, 24))).joinpath("captions.jsonl").unlink()
    steps, labellings, stops = [], [], set()
    step, label = CaptionTrainer.training_step, run.label_surest

    def counted_step(*args, **kwargs):
        steps.append(1)
        if len(steps) in stops:
            os.kill(os.getpid(), signal.SIGINT)
        return step(*args, **kwargs)

    monkeypatch.setattr(CaptionTrainer, "training_step", counted_step)
    monkeypatch.setattr(run, "label_surest", lambda *args: labellings.append(1) or label(*args))
    monkeypatch.setattr(folds, "best_step", lambda *_, **__: 4)
    api.train([data, bare], tmp_path / "unbroken", **settings)
    assert (len(steps), len(labellings)) == (40, 5)

    stops.update(40 + count for count in (6, 8, 18, 31))  # Inside a fold, at its end, on all rows, in round two.
    for _ in stops:
        with pytest.raises(KeyboardInterrupt):
            api.train([data, bare], tmp_path / "broken", **settings)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk is full"):
        patch.setattr(OutOfFold, "save", lambda *_: os.stat(tmp_path / "no such file"))  # noqa: PTH116
        api.train([data, bare], tmp_path / "broken", **settings)
    api.train([data, bare], tmp_path / "broken", **settings)
    assert (len(steps), len(labellings)) == (80, 10)
    for name in ("model.safetensors", "out_of_fold.json", "calibration.safetensors", "seen_inputs.safetensors"):
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()

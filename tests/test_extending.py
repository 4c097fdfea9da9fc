"""Runs the examples of docs/python.md."""

import functools
import json
import re
import shutil
import sys
import types
from pathlib import Path

import pytest
import torch

import captioner as package
from dataset_scripts.readers.registry import FORMATS
from modeling_captioning import MlaicConfig, MlaicForConditionalGeneration, register_architecture
from modeling_captioning.loading import ARCHITECTURES
from tests.paths import ROOT

PAGE = ROOT / "docs/python.md"
ARCHITECTURE, FORMAT, REWARD = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1:]


@pytest.fixture
def run(shapes_folder, shapes, small, tmp_path, monkeypatch):
    """Runs an example as a script, beside the files that it names, with a small backbone."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(shapes_folder, "my-photos")
    shutil.copy(shapes["test"][0]["file"], "photo.jpg")
    _, recipe, _, backbone = small()
    monkeypatch.setitem(vars(package), "train", functools.partial(package.train, recipe=recipe, backbone=backbone))
    monkeypatch.setitem(sys.modules, "example", script := types.ModuleType("example"))
    architectures, formats = dict(ARCHITECTURES), list(FORMATS)
    yield lambda example: exec(example, vars(script))
    FORMATS[:] = formats
    for name in ARCHITECTURES.keys() - architectures.keys():
        del ARCHITECTURES[name]


def test_an_architecture_trains_saves_and_loads(run, capsys):
    run(ARCHITECTURE)
    assert "photo.jpg\ta " in capsys.readouterr().out
    assert type(package.pipeline("my-gru").model).__name__ == "GruCaptioner"
    card = Path("my-gru/README.md").read_text()
    assert "# GRU captioner" in card and "register_architecture" in card and "trust_remote_code" not in card
    del ARCHITECTURES["gru"]
    with pytest.raises(ValueError, match="register_architecture first"):
        package.pipeline("my-gru")


def test_a_subclass_of_one_of_ours_keeps_its_own_weights(run):
    class Config(MlaicConfig):
        model_type = "scaled-mlaic"

    class Scaled(MlaicForConditionalGeneration):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            self.gain = torch.nn.Parameter(torch.ones(()))

        def start(self, features):
            return super().start(features * self.gain)

    register_architecture("scaled", Scaled)
    package.train("my-photos", "scaled", model="scaled", max_steps=2, objective="xe", keep_best_model=False)
    model = package.pipeline("scaled").model
    assert type(model) is Scaled and 0 < abs(model.gain.item() - 1) < 0.1
    with pytest.raises(ValueError, match="model_type of its own"):
        register_architecture("twin", MlaicForConditionalGeneration)


def test_a_format_is_read_from_a_file_or_a_folder(run):
    Path("captions.arrows").write_text("photo.jpg => a dog\nphoto.jpg => a cat\n")
    run(FORMAT)
    expected = {"id": "photo.jpg", "file": str(Path("photo.jpg").absolute()), "captions": ["a dog", "a cat"]}
    assert list(package.load_captions("captions.arrows")["train"]) == [expected]
    assert package.check(".")["detected"]["format"] == "arrow lines"


def test_a_reward_is_a_function_or_an_import_path(run):
    def first_log(folder):
        stage = json.loads(Path(folder, "training_record.json").read_text())["stages"][-1]
        return next(entry for entry in stage["history"] if "reward" in entry)

    run(REWARD)
    assert first_log("brief")["rewards/brevity/mean"] == pytest.approx(-first_log("brief")["mean_length"], rel=0.05)
    Path("my_rewards.py").write_text("def flat(captions, references, row):\n    return [1.0] * len(captions)\n")
    package.train("my-photos", "flat", init="brief/xe", reward="2*my_rewards:flat+0.5*my_rewards:flat", backbone=None)
    assert first_log("flat")["reward"] == pytest.approx(2.5)

"""The Python calls."""

import dataclasses
import json
import shutil

import datasets
import pytest
import safetensors.torch
import torch
from PIL import Image

import captioner as package
from captioner.runs.settings import Settings
from modeling_captioning import LstmCaptionerConfig, LstmCaptionerForConditionalGeneration
from tests.paths import RELEASED
from trainers import arguments


def test_the_import_is_light(python):
    result = python("-c", "import captioner, sys; print(*sys.modules)")
    assert "captioner" in result.stdout.split() and not {"torch", "numpy", "datasets"} & set(result.stdout.split())


def test_a_call_and_its_command_give_the_same_bits_and_words(captioner, shapes_folder, shapes, small, tmp_path):
    _, recipe, _, backbone = small()
    flags = ["--seed", 3, "--m-l", 1, "--captions-per-image", 1, "--rl-learning-rate", "3e-3"]
    command = captioner("train", "--data", shapes_folder, "--output-dir", tmp_path / "command", *small(), *flags)
    weights = (tmp_path / "command/model.safetensors").read_bytes()
    settings = {"seed": 3, "m_l": 1, "captions_per_image": 1, "rl_learning_rate": 3e-3}
    for name, data in [("path", shapes_folder), ("objects", shapes)]:
        result = package.train(data=data, output_dir=tmp_path / name, recipe=recipe, backbone=backbone, **settings)
        assert f"{result!r}\n" == command.out and result["validation"].keys() == {"xe", "gpc"}
        assert (tmp_path / name / "model.safetensors").read_bytes() == weights


@pytest.mark.usefixtures("without_java")
def test_evaluate_and_check_return_what_their_commands_print(captioner, tiny_model_folder, shapes_folder, shapes):
    command = ["evaluate", "--model", tiny_model_folder, "--data", shapes_folder, "--metrics", "cider_d"]
    scores = package.evaluate(shapes_folder, model=tiny_model_folder, metrics=["cider_d"])
    assert scores == json.loads(captioner(*command, "--json").out) and f"{scores!r}\n" == captioner(*command).out
    assert package.evaluate(shapes["test"], model=tiny_model_folder)["cider_d"] == scores["cider_d"]
    assert package.check(shapes_folder) == json.loads(captioner("check", "--data", shapes_folder, "--json").out)


def test_caption_takes_paths_pictures_and_data_sets(tiny_model_folder, shapes):
    files = shapes["test"]["file"][:]
    expected = [result[0]["generated_text"] for result in package.pipeline(tiny_model_folder)(files)]
    embedded = datasets.Dataset.from_dict({"image": [Image.open(file).copy() for file in files]})
    for given in (files, shapes["test"], embedded, [Image.open(file).copy() for file in files]):
        assert [record["caption"] for record in package.caption(given, model=tiny_model_folder)] == expected
    with pytest.raises(ValueError, match="1 of the inputs failed") as failure:
        package.caption([files[0], "absent.jpg"], model=tiny_model_folder)
    assert repr(failure.value.result) == f"{files[0]}\t{expected[0]}"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"xe_epoch": 1}, "Did you mean --xe-epochs"),
        ({"captions_per_image": 1.5}, "not a whole number"),
        ({"skip_unusable": "no"}, "not true or false"),
        ({"objective": "ppo"}, "one of xe, rloo, scst, gpc"),
        ({"model": "gru"}, "lstm, mlaic, transformer"),
        ({"reward": lambda *_: 0}, "named function"),
    ],
)
def test_a_wrong_keyword_is_a_value_error(shapes_folder, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        package.train(shapes_folder, tmp_path / "model", **settings)
    assert not (tmp_path / "model").exists()


@pytest.mark.on_cpu
def test_an_unfinished_run_of_the_first_release_ends_as_it_would_have(tmp_path, monkeypatch):
    for table in (arguments._XE_DEFAULTS, arguments._RL_DEFAULTS):
        monkeypatch.setitem(table, "learning_rate", (0.3, 0.3, 0.3))
        monkeypatch.setitem(table, "label_smoothing_factor", (0.4, 0.4, 0.4))
    monkeypatch.setattr("captioner.runs.starts.base.start_file", None)  # A resumed run chooses no start.
    monkeypatch.setattr(LstmCaptionerForConditionalGeneration, "default_recipe", {"batch_size": 2})
    monkeypatch.setattr(LstmCaptionerForConditionalGeneration, "default_decoding", {"num_beams": 9})
    for owner, name, value in [(Settings, "objective", "scst"), (LstmCaptionerConfig, "dropout", 0.01)]:
        monkeypatch.setattr(next(entry for entry in dataclasses.fields(owner) if entry.name == name), "default", value)

    folder = shutil.copytree(RELEASED / "v1-run", tmp_path / "run")
    # As if a setting had been added since.
    saved = json.loads((folder / "checkpoints/run.json").read_text())
    del saved["settings"]["objects"]
    (folder / "checkpoints/run.json").write_text(json.dumps(saved))
    settings = {"backbone": RELEASED / "backbone", "recipe": RELEASED / "v1-recipe.yaml", "eval_strategy": "no"}
    result = package.train(RELEASED / "shapes", folder, **settings)

    assert result["decoding"] == "beam 3, length penalty 0.7"
    found, expected = map(safetensors.torch.load_file, (folder / "model.safetensors", RELEASED / "v1-end.safetensors"))
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=0)

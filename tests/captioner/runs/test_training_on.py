"""The bare command, and training on from the bundled model."""

import json

import numpy as np
import pytest
import torch
from datasets import DatasetDict

import captioner as package
from caption_common.options import flag, options_of
from captioner.runs.folds import best_step
from captioner.runs.settings import Settings
from dataset_scripts.readers.items import ReadOptions
from dataset_scripts.selection import folds_of, with_column
from modeling_captioning import LstmCaptionerForConditionalGeneration
from tests.flags import bundled_start, resolved
from tests.paths import PROGRAMS
from trainers.new_words import learn_new_words
from trainers.text_bridge import bridge_of

QUICK = ["--max-steps", 40, "--learning-rate", 0.02]


def record(folder):
    return json.loads((folder / "training_record.json").read_text())


def captions(model, rows):
    return [one["caption"] for one in package.caption(rows, model=model)]


def test_the_bare_command_learns_the_users_terms_from_all_inputs(bundle, captioner, own_data, many_shapes, tmp_path):
    data, model = own_data(lambda text: f"Photo: {text.replace('circle', 'RING')}!"), tmp_path / "model"
    result = captioner("train", "--data", data, "--output-dir", model, "--max-steps", 120, "--learning-rate", 0.02)
    assert result.status == 0, result.err
    for words in (
        "Starting from the bundled model",
        "by cross-validation on 48",
        " before, ",
        "cannot tell models apart",
    ):
        assert words in result.err
    assert result.err.count("before: ") == result.err.count("after:  ") == 3

    written = captions(model, many_shapes["validation"])
    assert all(text.startswith("Photo: ") and text.endswith("!") for text in written)
    assert "RING" in " ".join(written) and "circle" not in " ".join(written)
    assert isinstance(package.pipeline(model).model, LstmCaptionerForConditionalGeneration)
    assert "Training started from the bundled model" in (model / "README.md").read_text()
    assert record(model)["stages"][0]["data"]["inputs"] == package.evaluate(data, model=model)["count"] == 48
    assert package.report(model, data=data, noise_batches=0).is_file()


def test_training_that_does_harm_leaves_the_starts_captions(bundle, captioner, own_data, many_shapes, tmp_path):
    flags = ["--data", own_data(str), "--output-dir", tmp_path / "model", "--max-steps", 8, "--learning-rate", 30]
    assert "the starting weights are kept" in captioner("train", *flags).err
    assert captions(tmp_path / "model", many_shapes["validation"]) == captions(None, many_shapes["validation"])


def test_a_validation_split_is_used_and_rl_follows_if_asked_for(bundle, shapes, tmp_path):
    assert package.train(shapes, tmp_path / "xe", max_steps=4)["validation"].keys() == {"xe"}
    assert "folds" not in record(tmp_path / "xe")["stages"][0]["validation"] and not (tmp_path / "xe/xe").exists()
    assert package.train(shapes, tmp_path / "rl", max_steps=4, m_l=1)["validation"].keys() == {"xe", "gpc"}
    named = package.train(shapes, tmp_path / "named", max_steps=4, init="bundled")
    assert (tmp_path / "named/model.safetensors").read_bytes() == (tmp_path / "xe/model.safetensors").read_bytes()
    assert named["validation"].keys() == {"xe"}


def test_one_caption_for_all_is_pointed_out(bundle, own_data, tmp_path):
    result = package.train(
        own_data(lambda _: "a disc", 8), tmp_path / "model", caption_column="caption", max_steps=40, learning_rate=0.05
    )
    assert "% of the inputs got the same caption" in result["verdict"]


def test_the_choice_of_a_start(bundle, shapes):
    german = DatasetDict(train=with_column(shapes["train"], "captions", [["ein roter Kreis"] * 42] * 48))
    assert resolved(shapes, seed=1).init == "bundled"
    for settings in (resolved(german), resolved(shapes, tokenizer="subword")):
        assert "siglip2" in settings.backbone and settings.architecture["feature_skip"] and settings.stages == ["xe"]
    for flags in ({"backbone": "any"}, {"model": "lstm"}, {"recipe": "gpc-coco"}):
        assert resolved(shapes, **flags).init is None


@pytest.mark.parametrize(
    "flag", [{"min_count": 2}, {"image_size": 48}, {"resize": "longest_side"}, {"num_frames": 3}, {"train_inputs": 9}]
)
def test_a_flag_changes_only_what_it_names(bundle, shapes, flag):
    assert vars(resolved(shapes, **flag)) == vars(resolved(shapes)) | flag


def test_the_bundled_model_honours_settings_for_words_and_pixels(bundle, own_data, tmp_path):
    data = own_data(lambda text: text.replace("circle", "ring") + " box" * text.startswith("a red circle"), 24)
    (recipe := tmp_path / "recipe.yaml").write_text("image_size: 48")
    package.train(data, tmp_path / "model", recipe=recipe, min_count=9, num_frames=2, max_steps=4, save_steps=2)
    processor = package.pipeline(tmp_path / "model").processor
    assert (processor.image_size, processor.num_frames) == (48, 2)
    assert [len(tokens) for tokens in processor.token_ids(["ring", "box"])] == [1, 4]  # The rarer is spelt.
    assert record(tmp_path / "model")["stages"][0]["validation"]["folds"] == 4


def test_the_help_states_the_bare_commands_defaults(captioner):
    text = " ".join(captioner("train", "--help").out.split())
    assert "(default: lstm)" not in text and "(default: gpc)" not in text and "SmolVLM" in text


def test_the_help_is_short_and_help_all_has_every_flag(captioner):
    short, whole = (captioner("train", word).out for word in ("--help", "--help-all"))
    assert len(short.splitlines()) < 60 and "--help-all" in short and "--tag-file" not in short
    assert all(flag(name) in whole for name in options_of(Settings, ReadOptions))


def test_a_new_word_starts_as_the_word_nearest_in_the_text_tower(bundle, monkeypatch):
    adapter = bundled_start()
    model, bridge, known = adapter, bridge_of(adapter), adapter.processor.tokenizer.get_vocab()
    before = model.word_head.weight.detach().clone()
    like_red = bridge.centre + bridge.directions[known["red"]]
    monkeypatch.setattr("trainers.new_words.word_vectors", lambda _, words: like_red[None])
    learn_new_words(model, "any", [["a crimson circle"]], 2)
    assert adapter.processor.tokenizer.get_vocab() == known
    learn_new_words(model, "any", [["a crimson circle"]], None)
    assert adapter.processor.tokenizer.get_vocab() == known | {"crimson": len(known)}
    assert torch.equal(model.word_head.weight[:-1], before)
    assert torch.cdist(model.word_head.weight[-1:], before).argmin() == known["red"]


@pytest.mark.parametrize(("gains", "step"), [([9, -8, 9, -8], 0), ([3, 2, 3, 2], 10), ([0, 0, 0, 0], 0)])
def test_only_a_clear_gain_leaves_the_start(gains, step):
    start = np.array([50.0, 60, 70, 80])
    assert best_step({0: start, 10: start + gains, 20: start - 1}) == step


def test_folds_share_out_all_rows_and_keep_groups_whole(shapes):
    folds = folds_of(with_column(shapes["train"], "group", [str(row // 3) for row in range(48)]), seed=1, count=4)
    assert sorted(row for fold in folds for row in fold) == list(range(48))
    assert [len({row // 3 for row in fold}) for fold in folds] == [4] * 4


def test_two_processes_learn_new_words_and_cross_validate(python, bundle_folder, siglip, own_data, tmp_path):
    data, script = (
        own_data(lambda text: text.replace("circle", "ring")),
        PROGRAMS / "with_bundle.py",
    )
    (tmp_path / "texts.txt").write_text("a disc\na box\n")
    flags = ["--data", data, "--texts", tmp_path / "texts.txt", "--output-dir", tmp_path / "model", *QUICK]
    result = python(script, bundle_folder, "train", *flags, processes=2, cwd=siglip.parent)
    assert result.returncode == 0, result.stderr
    stage = record(tmp_path / "model")["stages"][-1]
    assert stage["processes"] == 2 and stage["validation"]["step"] > 0

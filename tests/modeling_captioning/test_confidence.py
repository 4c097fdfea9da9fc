import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from captioner.predictions.pipelines import pipeline
from modeling_captioning.confidence import Calibration, Signals, Spread
from trainers.calibration import calibration_for


def test_the_calibration_finds_the_true_chances():
    torch.manual_seed(0)
    agreement, ones = torch.randn(20000), torch.ones(20000)
    chance = (0.8 * agreement - 0.5).sigmoid()
    signals, is_good = Signals(agreement, ones, ones), torch.bernoulli(chance).bool()
    fitted = calibration_for(Spread.of(torch.randn(9, 8)), signals, is_good)
    torch.testing.assert_close(Calibration.from_bytes(fitted.to_bytes()).confidence(signals), chance, atol=0.02, rtol=0)


@pytest.mark.parametrize("is_good", [[False] * 6, [True] * 6, [True] * 3 + [False] * 3])
def test_few_or_contrary_outcomes_never_turn_the_ranking_round(is_good):
    signals = Signals(torch.linspace(-2, 1, 6), torch.ones(6), torch.ones(6))
    confidence = calibration_for(Spread.of(torch.randn(9, 8)), signals, torch.tensor(is_good)).confidence(signals)
    assert (confidence.diff() > 0).all() and confidence[0] > 0 and confidence[-1] < 1


@pytest.mark.parametrize("count", [2, 10, 30])
def test_few_validation_inputs_do_not_make_ordinary_pictures_unusual(count):
    torch.manual_seed(0)
    spread, marked_down = Spread.of(torch.randn(9, 8)), []
    for _ in range(40):
        fitted_on, new = (Signals(torch.zeros(size), *(0.3 * torch.randn(2, size)).exp()) for size in (count, 200))
        calibration = calibration_for(spread, fitted_on, torch.rand(count) >= 0.5)
        confidence = calibration.confidence(new)
        marked_down.append((confidence < confidence.max()).float().mean())
    assert np.mean(marked_down) < 0.08 and calibration.kind == "ranking"


def test_a_picture_unlike_any_in_training_gets_a_low_confidence(tiny_model_folder, shapes):
    pipe = pipeline(tiny_model_folder)
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    strange = [Image.fromarray(noise), Image.new("RGB", (64, 64), "magenta")]
    usual, odd = (
        [own[0]["confidence"] for own in pipe(pictures, return_confidence=True)]
        for pictures in (shapes["test"]["file"][:], strange)
    )
    assert 0 <= max(odd) <= 0.4 < np.median(usual) <= max(usual) <= 1
    assert pipe(shapes["test"][3]["file"], return_confidence=True)[0]["confidence"] == pytest.approx(usual[3], abs=1e-4)


def test_the_command_writes_the_confidence_everywhere(captioner, tiny_model_folder, shapes, tmp_path):
    command = ("caption", "--model", tiny_model_folder, shapes["test"][0]["file"])
    record = json.loads(captioner(*command, "--confidence", "--json", "--output", tmp_path / "out.csv").out)
    assert captioner(*command, "--confidence").out == "{file}\t{caption}\t{confidence:.4f}\n".format(**record)
    header, row = (tmp_path / "out.csv").read_text().splitlines()
    assert header == "file,caption,confidence,confidence_kind,model_mark"
    assert float(row.split(",")[-3]) == record["confidence"] and record["confidence_kind"] == "ranking"
    assert "cannot be resumed" in captioner(*command, "--output", tmp_path / "out.csv", "--resume").err
    several = json.loads(captioner(*command, "--confidence", "--json", "--num-captions", 2).out)
    assert [set(one) for one in several["candidates"]] == [{"caption", "score", "confidence", "confidence_kind"}] * 2


def test_a_model_with_no_calibration_is_told_how_to_get_one(captioner, tiny_model_folder, shapes_folder, tmp_path):
    folder = shutil.copytree(tiny_model_folder, tmp_path / "model")
    (folder / "calibration.safetensors").unlink()
    command = ("caption", "--confidence", "--json", shapes_folder, "--model")
    uncalibrated = captioner(*command, folder)
    assert "--calibrate" in uncalibrated.err and uncalibrated.status == 0
    assert captioner("evaluate", "--model", folder, "--data", shapes_folder, "--calibrate").status == 0
    now, before = (
        [json.loads(line)["confidence"] for line in captioner(*command, model).out.splitlines()]
        for model in (folder, tiny_model_folder)
    )
    assert now == pytest.approx(before, abs=1e-3)


def test_training_without_validation_drops_the_old_calibration(tiny_model_folder, shapes, tmp_path):
    from trainers import CaptionTrainer, CaptionTrainingArguments

    folder = shutil.copytree(tiny_model_folder, tmp_path / "model")
    args = CaptionTrainingArguments(str(folder), max_steps=1, save_strategy="no")
    trainer = CaptionTrainer(folder, args, train_dataset=shapes["train"])
    trainer.train()
    trainer.save_model()
    assert pipeline(folder).model.calibration() is None

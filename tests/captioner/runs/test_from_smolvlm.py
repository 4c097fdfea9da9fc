"""Runs that start from SmolVLM, and asking it with no training."""

import json
import os
import signal

import pytest
import torch

import captioner as api
from captioner.runs import folds, validation_inputs
from captioner.runs.starts import stock
from modeling_captioning.confidence import USUAL_SLOPE
from tests.flags import resolved
from tests.paths import PROGRAMS
from trainers import CaptionTrainer

FORM = "zq7x_style, (No. 500) ^_^"
ONE_CAPTION = ["--caption-column", "caption", "--learning-rate", 0.02]
QUICK = {"max_steps": 4, "folds": 2, "learning_rate": 0.02}


def record(folder):
    return json.loads((folder / "training_record.json").read_text())


def test_the_bare_command_learns_a_form_to_the_letter(smolvlm, captioner, folder_of, shapes, tmp_path):
    data, model = folder_of("photos", range(12), lambda _: FORM), tmp_path / "model"
    result = captioner("train", "--data", data, "--output-dir", model, *ONE_CAPTION, "--max-steps", 40)
    assert result.status == 0, result.err
    assert result.err.startswith("Starting from SmolVLM") and "loss" not in result.err
    assert "100% of the model's captions equal yours" in result.err and "by cross-validation on 12" in result.err
    assert result.err.count(f"yours:  {FORM}") == result.err.count(f"after:  {FORM}") == 3
    assert {one["caption"] for one in api.caption(shapes["test"], model=model, confidence=True)} == {FORM}
    given = {"data": data, "caption_column": "caption"}
    assert api.evaluate(**given, model=model, metrics="rouge_l")["diagnostics"]["exact_match"] == 100
    # Twelve inputs give only a ranking, so nothing was sampled to fit its curve.
    assert api.pipeline(model).model.calibration().line.tolist() == [USUAL_SLOPE, 0]
    api.evaluate(**given, model=model, calibrate=True)
    assert all(0 < one["confidence"] <= 1 for one in api.caption(shapes["test"], model=model, confidence=True))
    card = (model / "README.md").read_text()
    assert "It started from smolvlm" in card and "The start" in card and "bundled" not in card
    assert "starting from smolvlm" in api.report(model, **given, noise_batches=0).read_text()


def test_two_of_the_four_folds_are_enough_for_many_inputs(smolvlm, folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr(validation_inputs, "FEW_INPUTS", 8)
    data, trained, train = folder_of("photos", range(16)), [], CaptionTrainer.train

    def noting(self, *args, **kwargs):
        trained.append([set(rows["id"][:]) if rows else set() for rows in (self.train_dataset, self.eval_dataset)])
        return train(self, *args, **kwargs)

    monkeypatch.setattr(CaptionTrainer, "train", noting)
    monkeypatch.setattr(folds, "best_step", lambda *_, **__: 1)
    api.train(data, tmp_path / "model", model="vlm", max_steps=1, max_caption_length=3)
    (first, first_out), (second, second_out), (final, _) = trained
    assert first | first_out == second | second_out == final and len(final) == 16
    assert (len(first), len(second), len(first_out | second_out)) == (12, 12, 8)
    scores = api.evaluate(data, model=tmp_path / "model", metrics="rouge_l")
    assert (scores["split"], scores["count"], scores["seen_inputs_left_out"]) == ("out-of-fold", 8, 8)


def test_it_goes_on_with_rl_and_takes_uncaptioned_pictures(smolvlm, captioner, folder_of, tmp_path):
    data = folder_of("photos", range(12))
    (bare := folder_of("bare", range(12, 18))).joinpath("captions.jsonl").unlink()
    api.train(
        [data, bare], first := tmp_path / "first", model="vlm", uncaptioned=6, prompt="Name it.", lora_rank=2, **QUICK
    )
    assert record(first)["stages"][1]["data"]["labelled_by"] == "the model itself"
    assert (record(first)["model"]["prompt"], record(first)["model"]["lora_rank"]) == ("Name it.", 2)
    flags = ["--data", data, "--init", first, "--output-dir", tmp_path / "second", "--max-steps", 2]
    assert "brings its own" in captioner("train", *flags, "--prompt", "Other.").err
    result = captioner("train", *flags, "--objective", "gpc", "--verbose")
    assert result.status == 0 and "GPC step 2/2" in result.err and "reward" in result.err, result.err


def test_a_stopped_run_ends_with_the_same_weights(smolvlm, folder_of, tmp_path, monkeypatch):
    data, steps, step = folder_of("photos", range(12)), [], CaptionTrainer.training_step

    def counted_step(*args, **kwargs):
        steps.append(1)
        if len(steps) in (12 + 2, 12 + 10):
            os.kill(os.getpid(), signal.SIGINT)
        return step(*args, **kwargs)

    monkeypatch.setattr(CaptionTrainer, "training_step", counted_step)
    monkeypatch.setattr(folds, "best_step", lambda *_, **__: 4)
    api.train(data, tmp_path / "unbroken", model="vlm", **QUICK)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            api.train(data, tmp_path / "broken", model="vlm", **QUICK)
    api.train(data, tmp_path / "broken", model="vlm", **QUICK)
    assert len(steps) == 24
    assert (tmp_path / "broken/model.safetensors").read_bytes() == (
        tmp_path / "unbroken/model.safetensors"
    ).read_bytes()


def test_two_processes_cross_validate_it(smolvlm, bundle_folder, siglip, python, folder_of, tmp_path):
    flags = ["--data", folder_of("photos", range(16), lambda _: FORM), "--model", "vlm", "--backbone", smolvlm]
    flags += ["--output-dir", tmp_path / "model", "--max-steps", 12, "--folds", 2, *ONE_CAPTION]
    result = python(PROGRAMS / "with_bundle.py", bundle_folder, "train", *flags, processes=2, cwd=siglip.parent)
    assert result.returncode == 0, result.stderr
    stage = record(tmp_path / "model")["stages"][-1]
    assert stage["processes"] == 2 and stage["validation"]["step"] > 0


@pytest.mark.on_cpu
def test_long_descriptions_stay_whole_and_are_trained_on_in_parts(smolvlm, folder_of, tmp_path, monkeypatch):
    data, sizes, loss = (
        folder_of("photos", range(8), lambda text: ". ".join([text] * 12)),
        [],
        CaptionTrainer._batch_loss,
    )
    monkeypatch.setattr(CaptionTrainer, "_batch_loss", lambda *args: sizes.append(len(args[2]["rows"])) or loss(*args))
    api.train(data, tmp_path / "model", model="vlm", max_steps=1, eval_strategy="no")
    processor = api.pipeline(tmp_path / "model").processor
    labels = processor.labels([own[0] for own in api.load_captions(data)["train"]["captions"][:]])
    assert all(tokens[-1] == processor.tokenizer.eos_token_id for tokens in labels)
    assert len(sizes) > 1 and max(sizes) * max(map(len, labels)) <= 610


@pytest.mark.on_cpu
def test_a_prompt_alone_asks_it(smolvlm, captioner, shapes):
    file = shapes["test"][0]["file"]
    short = ["--max-new-tokens", 6, file]
    asked, named = (captioner("caption", "--prompt", "Read it", *more, *short) for more in ([], ["--model", smolvlm]))
    assert asked.status == 0 and asked.out == named.out != captioner("caption", "--detailed", *short).out
    assert "Give one of them" in captioner("caption", "--detailed", "--prompt", "Read it", file).err
    pipe = api.pipeline(prompt="Read it")
    assert pipe.model.dtype == torch.float32 and not pipe.processor.published.image_processor.do_image_splitting
    assert pipe.model.generation_config.max_new_tokens > 100
    assert api.pipeline(smolvlm, image_processor={"resample": 3}).processor.published.image_processor.do_image_splitting


@pytest.mark.parametrize(
    ("whole", "rest"),
    [
        ('It is red. It says "Stop."', " It is 12.5 m away, and"),
        ("There are two things:\n1. A red circle.", "\n2. A blue"),
        ("It is a table.\n| 20 | 10 |", "\n\n**Summary:**\nThe rows"),
        ("图中有一个圆。", "它是"),
        ("A single sentence that goes on and", ""),
    ],
)
def test_an_answer_that_is_cut_ends_on_a_whole_sentence_and_is_counted(
    captioner, smolvlm, shapes, monkeypatch, whole, rest
):
    monkeypatch.setattr("trainers.stock.prompts.Prompter.texts", lambda _, tokens: [whole + rest] * len(tokens))
    result = captioner("caption", "--detailed", "--json", "--max-new-tokens", 2, shapes["test"][0]["file"])
    assert json.loads(result.out)["caption"] == whole and "1 of 1 captions are cut short" in result.err


@pytest.mark.parametrize(
    ("bytes_for_a_weight", "expected"),
    [(40, (None, None)), (10, (8, None)), (5, (8, "bfloat16"))],
)
@pytest.mark.on_cpu
def test_another_chat_model_gets_what_fits_the_machine(smolvlm, monkeypatch, bytes_for_a_weight, expected):
    weights = api.pipeline(smolvlm).model.num_parameters()
    monkeypatch.setattr(stock, "memory_of", lambda _: bytes_for_a_weight * weights)
    settings = resolved(init=smolvlm)
    assert (settings.lora_rank, settings.frozen_weights) == expected
    assert settings.image_processor == {"do_image_splitting": False}

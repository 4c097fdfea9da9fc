import copy

import pytest
import torch
from transformers import Trainer

from caption_metrics import DocumentFrequencies, make_compute_metrics, score
from captioner.predictions.pipelines import pipeline
from dataset_scripts.selection import with_column
from trainers import CaptionTrainer
from trainers.validation import mean_average_precision

NO_DROPOUT = {"dropout": 0.0, "feature_dropout": 0.0, "embedding_dropout": 0.0}


def test_it_learns_a_few_captions_by_heart(make_model, make_trainer, kind, labelled):
    data = labelled["train"].select([0, 2, 4, 6])
    model = make_model(kind, data["captions"], hidden_size=48, **NO_DROPOUT)
    trainer = make_trainer("xe", model, data, learning_rate=0.03, max_steps=150, label_smoothing_factor=0.0)
    assert isinstance(trainer, Trainer)
    trainer.train()
    assert [[result[0]["generated_text"]] for result in pipeline(model)(data["file"][:])] == data["captions"][:]
    if kind == "mlaic":
        assert trainer.evaluate(data)["eval_tag_accuracy"] == 100
        assert pipeline(model)(data[0], return_tags=True)[0]["tags"][:3] == ["NP/N", "N/N", "N"]


def test_accumulation_and_grouping_equal_one_large_batch(make_model, make_trainer, kind, labelled):
    start, found = make_model(kind, labelled["train"]["captions"], **NO_DROPOUT), []
    for batch, parts, group in [(72, 1, 1), (20, 4, 1), (48, 1, 2), (10, 5, 2)]:
        model = copy.deepcopy(start)
        arguments = {
            "per_device_train_batch_size": batch,
            "gradient_accumulation_steps": parts,
            "captions_per_example": group,
        }
        make_trainer(
            "xe", model, labelled["train"], optim="sgd", learning_rate=0.1, max_grad_norm=0, max_steps=2, **arguments
        ).train()
        found.append(model.cpu().state_dict())
    assert not found[0]["word_head.weight"].allclose(start.word_head.weight, atol=1e-3)
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("objective", ["xe", "scst", "gpc"])
def test_any_number_of_captions_is_used_whole(make_model, make_trainer, shapes, objective, caplog):
    captions = [[f"a w{index}" for index in range(count)] for count in (0, 1, 5, 50)]
    data = with_column(shapes["train"].select(range(4)), "captions", captions)
    trainer = make_trainer(
        objective, make_model("lstm", captions), data, data, num_train_epochs=1, per_device_train_batch_size=2
    )
    assert trainer.train().global_step == (28 if objective == "xe" else 2)
    assert "1 of the 4 training inputs have no caption" in caplog.text
    assert trainer.predict(data.select([1, 2, 3])).label_ids == captions[1:]


def test_cached_features_and_raw_files_give_the_same_captions(make_model, make_trainer, kind, labelled):
    model = make_model(kind, labelled["train"]["captions"], **NO_DROPOUT)
    trainer = make_trainer("xe", model, labelled["train"], learning_rate=0.03, max_steps=40)
    trainer.train()
    cached = trainer.predict(labelled["validation"]).predictions
    assert len(set(cached)) > 3
    assert cached == [result[0]["generated_text"] for result in pipeline(model)(labelled["validation"])]


def test_a_run_that_collapses_ends_with_the_model_of_step_0(tiny_model_folder, make_trainer, shapes):
    extras = {"reward": lambda captions, *_: [caption.endswith(" a") - len(caption) / 9 for caption in captions]}
    trainer = make_trainer(
        "scst", tiny_model_folder, shapes["train"], shapes["validation"], extras, learning_rate=0.5, num_train_epochs=4
    )
    before = copy.deepcopy(trainer.model.state_dict())
    trainer.train()
    scores = [entry["eval_cider_d"] for entry in trainer.state.log_history if "eval_cider_d" in entry]
    assert len(scores) == 5 and max(scores[1:]) < scores[0]
    torch.testing.assert_close(trainer.model.state_dict(), before, atol=0, rtol=0)
    assert [stage["objective"] for stage in trainer.record["stages"]] == ["xe", "scst"]
    assert trainer.record["stages"][1]["validation"]["step"] == 0


@pytest.mark.parametrize(("inputs", "kept"), [(49, 2), (50, 0)])
def test_few_inputs_borrow_document_frequencies_and_a_tie_keeps_the_later(
    tiny_model_folder, make_trainer, shapes, inputs, kept
):
    validation = shapes["validation"].select([row % 21 for row in range(inputs)])
    trainer = make_trainer("xe", tiny_model_folder, shapes["train"], validation, learning_rate=0.0, max_steps=2)
    trainer.train()
    best = trainer.record["stages"][-1]["validation"]
    frequencies = DocumentFrequencies.from_references(shapes["train"]["captions"][:]) if inputs < 50 else None
    expected = score(
        trainer.predict(validation).predictions, validation["captions"][:], "cider_d", document_frequencies=frequencies
    )
    assert (best["step"], best["metrics"]["cider_d"]) == (kept, pytest.approx(expected["cider_d"]))


@pytest.mark.parametrize("objective", ["xe", "gpc"])
def test_a_trainable_backbone_has_its_own_rate_and_no_cache(
    make_model, make_trainer, kind, labelled, objective, tmp_path, monkeypatch
):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path))
    model = make_model(kind, labelled["train"]["captions"], train_backbone=True)
    before = copy.deepcopy(model.state_dict())
    rates = {"learning_rate": 1e-2, "backbone_learning_rate": 1e-4, "weight_decay": 0.0}
    make_trainer(objective, model, labelled["train"], max_steps=1, activation_checkpointing=True, **rates).train()
    moved = {name: (weight.cpu() - before[name]).abs().max().item() for name, weight in model.named_parameters()}
    # Adam's first step is as long as its learning rate.
    assert max(step for name, step in moved.items() if name.startswith("encoder.")) == pytest.approx(1e-4, rel=0.01)
    assert moved["word_head.weight"] == pytest.approx(1e-2, rel=0.01)
    assert not (tmp_path / "features").exists()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_log_probabilities_stay_float32_under_autocast(make_model, kind, dtype, random_features):
    model = make_model(kind, ["a red circle"])
    features = random_features(model, 3)
    with torch.autocast("cpu", dtype):
        words, tags, drawn = model.roll_out(features=features, samples=2, greedy=False)
        output = model(features=features, rollout=words, rollout_tags=tags, labels=torch.tensor([[4, 2]] * 3))
    (output.loss + output.log_probs.sum()).backward()
    assert {drawn.dtype, output.log_probs.dtype, output.loss.dtype} == {torch.float32}
    torch.testing.assert_close(output.log_probs, drawn, atol=0.02, rtol=0)
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.grad is not None)


def test_features_are_standardised_with_training_statistics(make_model, make_trainer, shapes):
    model = make_model("lstm", shapes["train"]["captions"])
    make_trainer("xe", model, shapes["train"], max_steps=1).train()
    features = model.standardizer(model.encode(**model.processor(shapes["train"]["file"][:]).to(model.device)))
    assert features.mean(0).abs().max() < 1e-4
    assert features.square().mean().item() == pytest.approx(1, abs=1e-3)


def test_mean_average_precision_on_a_worked_example():
    scores = torch.tensor([[0.9, 0.5, 0], [0.8, 0.5, 0], [0.7, 0.5, 0], [0.1, 0.5, 0]])
    present = torch.tensor([[1, 0, 0], [0, 1, 0], [1, 0, 0], [0, 0, 0]]).bool()
    assert mean_average_precision(scores, present) == pytest.approx(100 * ((1 + 2 / 3) / 2 + 1 / 4) / 2)


def test_a_further_metric_can_pick_the_model(tiny_model_folder, make_trainer, shapes):
    extras = {"compute_metrics": make_compute_metrics(None, metrics=["bleu"])}
    trainer = make_trainer(
        "xe",
        tiny_model_folder,
        shapes["train"],
        shapes["validation"],
        extras,
        max_steps=1,
        metric_for_best_model="bleu_1",
    )
    trainer.train()
    expected = score(trainer.predict(shapes["validation"]).predictions, shapes["validation"]["captions"][:], "bleu")
    assert trainer.record["stages"][-1]["validation"]["metrics"]["bleu_1"] == expected["bleu_1"]


def test_wrong_inputs_are_refused(tiny_model_folder, make_trainer, shapes, tmp_path):
    with pytest.raises(ValueError, match="takes CaptionTrainingArguments"):
        CaptionTrainer(tiny_model_folder, {"output_dir": tmp_path}, train_dataset=shapes["train"])
    with pytest.raises(ValueError, match="one split"):
        make_trainer("xe", tiny_model_folder, shapes)
    with pytest.raises(ValueError, match="Cannot use this Linear"):
        make_trainer("xe", torch.nn.Linear(1, 1), shapes["train"])

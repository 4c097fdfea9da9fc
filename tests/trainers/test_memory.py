"""A device that runs out of memory above some batch size."""

import pytest
import torch

from captioner.predictions.pipelines import pipeline
from dataset_scripts.feature_cache import cached_features
from modeling_captioning import LstmCaptionerForConditionalGeneration as Lstm
from trainers import CaptionTrainer, GPCTrainer, StockCaptioner

NO_DROPOUT = {"dropout": 0.0, "feature_dropout": 0.0, "embedding_dropout": 0.0}


def run_out(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.fixture
def fits(monkeypatch):
    """Lets a method take only so many inputs."""

    def limit(owner, method, most):
        real = getattr(owner, method)

        def limited(self, *args, **kwargs):
            given = args[0] if args else kwargs
            count = len(given.get("features", given.get("pixel_values")) if isinstance(given, dict) else given)
            return run_out() if count > most else real(self, *args, **kwargs)

        monkeypatch.setattr(owner, method, limited)

    return limit


def test_features_are_the_same(make_model, shapes, fits, tmp_path, monkeypatch, caplog):
    model, files = make_model("lstm", ["a dog"]), shapes["train"]["file"][:]
    whole = cached_features(files, model, model.processor)[range(48)]
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path))
    fits(Lstm, "encode", 5)
    torch.testing.assert_close(cached_features(files, model, model.processor)[range(48)], whole)
    assert "ran out of memory with 8 inputs at a time, and goes on with 4" in caplog.text


def test_captions_and_scores_are_the_same(captioner, tiny_model_folder, shapes, shapes_folder, fits):
    files = shapes["test"]["file"][:]
    evaluate = ["evaluate", "--model", tiny_model_folder, "--data", shapes_folder, "--metrics", "cider_d"]
    captions, scores = pipeline(tiny_model_folder)(files), captioner(*evaluate).out
    fits(Lstm, "write", 3)
    assert pipeline(tiny_model_folder)(files) == captions
    result = captioner(*evaluate)
    assert result.out == scores and "goes on with 2" in result.err


def test_a_mac_that_refuses_one_large_tensor_gets_half_the_batch(captioner, smolvlm, shapes, monkeypatch):
    command = ["caption", "--detailed", "--max-new-tokens", 2, *shapes["test"]["file"][:]]
    whole, real = captioner(*command).out, StockCaptioner.write

    def as_on_mps(self, inputs, **options):
        if len(inputs["input_ids"]) > 4:
            raise RuntimeError("Invalid buffer size: 25.50 GiB")  # The words of torch's MPS allocator.
        return real(self, inputs, **options)

    monkeypatch.setattr(StockCaptioner, "write", as_on_mps)
    result = captioner(*command)
    assert (result.status, result.out) == (0, whole) and "goes on with 4" in result.err


def test_a_model_of_transformers_captions_the_same(captioner, stock_folder, shapes, fits):
    command = ["caption", "--model", stock_folder("git"), "--max-new-tokens", 4, *shapes["test"]["file"][:]]
    whole = captioner(*command).out
    fits(StockCaptioner, "write", 3)
    assert captioner(*command).out == whole


@pytest.mark.parametrize("trainer_class", [CaptionTrainer, GPCTrainer])
@pytest.mark.parametrize("failing_pass", [1, 2])
@pytest.mark.on_cpu
def test_the_update_is_the_same_though_a_backward_pass_broke_off(
    make_model, shapes, tmp_path, trainer_class, failing_pass
):
    """The second pass of a step fails when the first has left its gradients."""
    settings = {"max_steps": 2, "per_device_train_batch_size": 7, "gradient_accumulation_steps": 2, "optim": "sgd"}
    settings |= {"learning_rate": 0.1, "warmup_steps": 0, "save_strategy": "no"}
    weights, passes = [], []

    def fail_once(_):
        passes.append(None)
        if len(passes) == failing_pass:
            run_out()

    for is_short in (False, True):
        model = make_model("lstm", shapes["train"]["captions"], **NO_DROPOUT)
        if is_short:
            model.word_embedding.weight.register_hook(fail_once)
        trainer = trainer_class(
            model, trainer_class.arguments_class(str(tmp_path), **settings), train_dataset=shapes["train"]
        )
        if trainer_class is GPCTrainer:
            # Parts draw other random numbers, so here the samples and the rewards are fixed.
            trainer.captioner.roll_out = lambda real=model.roll_out, **given: real(
                **given | {"samples": 0, "greedy": True}
            )
            trainer.baseline = type(
                "One",
                (),
                {"further_samples": 0, "greedy": True, "advantages": staticmethod(lambda rewards: rewards.samples)},
            )
            trainer._score = lambda rows, *_: type("Fixed", (), {"samples": torch.tensor(rows)[:, None] / 48})
        trainer.train()
        weights.append(model.state_dict())
    assert trainer._limit.size == 4
    assert not weights[0]["word_head.bias"].equal(make_model("lstm", shapes["train"]["captions"]).word_head.bias)
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize(("method", "advice"), [("encode", "--image-size"), ("forward", "--bf16"), ("write", "beams")])
def test_at_one_input_there_is_advice(captioner, small, shapes_folder, fits, tmp_path, monkeypatch, method, advice):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))
    fits(Lstm, method, 0)
    flags = ["--data", shapes_folder, "--output-dir", tmp_path / "model", "--eval-on-start", method == "write"]
    result = captioner("train", *small(), *flags)
    assert result.status == 2 and "even with one input at a time" in result.err and advice in result.err

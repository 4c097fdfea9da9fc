"""The accelerator paths: on a GPU, and on a device that computes on the CPU but raises where CUDA, or MPS, would."""

import json
import shutil
import sys

import pytest
import torch
from torch.utils import backend_registration

from captioner.predictions.pipelines import pipeline
from tests.paths import PROGRAMS
from trainers import StockCaptioner

pytestmark = pytest.mark.on_cpu  # This process is what the accelerator's are compared with.
on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
simulated = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="needs a torch that takes a device written in Python",
)


@pytest.fixture
def on_device(python, siglip, tmp_path):
    def run(commands, like=None):
        words = json.dumps([list(map(str, command)) for command in commands])
        environment = {"SIM_LIKE": like} if like else {}
        environment |= {"CAPTIONER_CACHE": str(tmp_path / "cache"), "WORD_TOWER": siglip.name}
        ran = python(PROGRAMS / "on_device.py", words, cwd=siglip.parent, ACCELERATE_USE_CPU="false", **environment)
        assert ran.returncode == 0, ran.stderr
        results = json.loads(ran.stdout)
        for command, result in zip(commands, results, strict=True):
            assert result["status"] == 0, f"{command}\n{result['err']}"
            assert f"Using {'sim' if like else 'cuda'}" in result["err"] and result["work"], command
        return results

    return run


@pytest.mark.parametrize(
    "like",
    [pytest.param("cuda", marks=simulated), pytest.param("mps", marks=simulated), pytest.param(None, marks=on_a_gpu)],
)
def test_every_architecture_trains_with_every_objective(
    on_device, captioner, small, stock_folder, tiny_model_folder, shapes_folder, shapes, tmp_path, like
):
    starts = {kind: small(kind) for kind in ("lstm", "transformer")}
    starts["mlaic"] = [*small("mlaic"), "--objects", "nouns"]
    starts["vlm"] = ["--model", "vlm", "--backbone", stock_folder("smolvlm"), "--batch-size", 2]
    starts["stock"] = ["--init", stock_folder("chat"), "--lora-rank", 2, "--xe-epochs", 1, "--batch-size", 2]
    starts["stock without words"] = [*starts["stock"], "--no-likely-words"]
    ways = [["--objective", "gpc", "--bf16"], ["--objective", "scst", "--kl-weight", 0.1]]
    ways = ways if like != "mps" else [["--baseline", "leave-one-out", "--dataloader-num-workers", 0]]
    brief = ["--data", shapes_folder, "--max-steps", 1, "--train-inputs", 4, "--validation-inputs", 2]
    brief += ["--max-caption-length", 4, "--eval-on-start", False]
    trainings = [
        ["train", *brief, *start, *way, "--output-dir", tmp_path / f"{kind}-{number}"]
        for kind, start in starts.items()
        for number, way in enumerate(ways)
        if not (number and kind.startswith("stock"))
    ]
    files = shapes["test"]["file"][:]
    uses = [
        ["caption", "--model", tmp_path / "mlaic-0", "--explain", tmp_path / "why", files[0]],
        ["caption", "--model", tmp_path / "stock-0", files[0]],
        ["caption", "--model", tmp_path / "vlm-0", "--confidence", *files[:2]],
        ["evaluate", "--model", tmp_path / "transformer-0", "--data", shapes_folder, "--metrics", "cider_d"],
        ["caption", "--model", tiny_model_folder, "--consensus-samples", 4, *files],
    ]
    results = on_device(trainings + uses, like)
    assert results[-1]["out"] == captioner(*uses[-1]).out
    if sys.platform == "linux" and like != "mps":  # Workers decode pixels, and only pixels.
        assert results[0]["workers"] == 0 and results[len(trainings) - 1]["workers"] > 0


@on_a_gpu
def test_a_gpu_writes_what_a_cpu_does_in_batches_of_any_size(on_device, captioner, tiny_model_folder, shapes, tmp_path):
    command = ["caption", "--model", tiny_model_folder, "--confidence", *shapes["train"]["file"][:]]

    def read(output):
        rows = [line.split("\t") for line in output.splitlines()]
        return [row[:2] for row in rows], [float(row[2]) for row in rows]

    captions, confidences = read(captioner(*command).out)
    for size in (1, 48):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        (result,) = on_device([[*command, "--batch-size", size]])
        assert read(result["out"]) == (captions, pytest.approx(confidences, abs=2e-3))


def test_a_backbone_on_an_accelerator_reads_without_tf32_and_leaves_the_setting_as_it_was(make_model):
    encoder, seen = make_model("lstm", ["a dog"]).eval().encoder.to("meta"), []
    encoder.backbone.register_forward_pre_hook(lambda *_: seen.append(torch.backends.cudnn.conv.fp32_precision))
    encoder(torch.zeros(1, 3, 24, 24, device="meta"))
    assert seen == ["ieee"] and torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("asked", [False, True])
def test_kernels_come_from_the_hub_only_if_asked_for(tiny_model_folder, stock_folder, monkeypatch, asked):
    from transformers import PreTrainedModel

    stock, requests = stock_folder("git"), []
    monkeypatch.setenv("USE_HUB_KERNELS", "YES") if asked else monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _, wanted, *a, **k: requests.append(wanted))
    pipeline(tiny_model_folder)
    StockCaptioner(stock)
    assert requests == [asked, asked]

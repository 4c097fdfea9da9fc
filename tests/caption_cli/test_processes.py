"""What needs processes of its own: several ranks, and being killed."""

import json
import signal

import pytest
import safetensors.torch
import torch

from dataset_scripts import load_captions
from tests.paths import PROGRAMS
from trainers import CaptionTrainer, CaptionTrainingArguments

KINDS = ["lstm", "mlaic", "transformer"]
NO_DROPOUT = {"dropout": 0.0, "feature_dropout": 0.0, "embedding_dropout": 0.0}


@pytest.fixture(scope="module")
def two_ranks(python, make_model, shapes, shapes_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for kind in KINDS:
        make_model(kind, shapes["train"]["captions"], **NO_DROPOUT).save_pretrained(folder / kind)
    result = python(
        PROGRAMS / "on_two_ranks.py", shapes_folder, folder, processes=2, CAPTIONER_CACHE=str(folder / "cache")
    )
    assert result.returncode == 0, result.stderr
    reports = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]
    assert [report["world_size"] for report in reports] == [2, 2]
    return folder, reports


@pytest.mark.parametrize("kind", KINDS)
def test_two_ranks_update_and_score_as_one_process_does(two_ranks, kind, shapes_folder, tmp_path):
    (folder, reports), data = two_ranks, load_captions(shapes_folder)
    args = CaptionTrainingArguments(
        str(tmp_path), optim="sgd", learning_rate=0.3, warmup_steps=0, max_steps=4, per_device_train_batch_size=24
    )
    trainer = CaptionTrainer(folder / kind, args, train_dataset=data["train"])
    trainer.train()
    trainer.save_model()
    alone, shared = (
        safetensors.torch.load_file(path / "model.safetensors") for path in (tmp_path, folder / f"{kind}-xe")
    )
    torch.testing.assert_close(shared, alone, atol=1e-4, rtol=1e-4)
    expected = CaptionTrainer(folder / f"{kind}-xe", args, train_dataset=data["train"]).predict(data["validation"])
    for report in reports:
        assert report[kind]["predictions"] == expected.predictions and len(expected.predictions) == 21
        assert report[kind]["cider_d"] == expected.metrics["test_cider_d"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("objective", ["scst", "gpc"])
def test_rl_ranks_draw_different_samples_and_keep_equal_weights(two_ranks, kind, objective):
    first, second = (report[kind][objective] for report in two_ranks[1])
    assert first["samples"] != second["samples"]
    assert first["weights"] == second["weights"] != first["weights_before"]


def test_features_are_split_over_the_ranks(two_ranks):
    for store in (two_ranks[0] / "cache/features").iterdir():
        counts = [len(keys.read_text().splitlines()) for keys in store.glob("*.keys")]
        assert sorted(counts) == [16, 21, 32]


def test_the_command_runs_under_accelerate_launch(python, shapes_folder, small, tmp_path):
    flags = ["--data", shapes_folder, "--output-dir", tmp_path, *small("mlaic"), "--objects", "nouns"]
    result = python("-m", "caption_cli", "train", *flags, "--bf16", "--gradient-accumulation-steps", 2, processes=2)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("decoding:") == 1
    stages = json.loads((tmp_path / "training_record.json").read_text())["stages"]
    assert [(stage["processes"], stage["settings"]["batch_size"]) for stage in stages] == [(2, 16), (2, 16)]


@pytest.mark.on_cpu
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(
    python, captioner, shapes_folder, small, tmp_path
):
    command = ["train", "--data", shapes_folder, *small(), "--save-steps", 2, "--keep-best-model", "false"]
    # Each is a function, and the call of it in that attempt at which the process dies.
    moments = [
        ("dataset_scripts.feature_cache.FeatureStore.append", 2),
        ("trainers.cross_entropy.CaptionTrainer._batch_loss", 6),
        ("torch.save", 3),  # In the middle of a checkpoint of XE.
        ("shutil.rmtree", 5),  # While an old checkpoint is removed.
        ("trainers.policy_gradient.SCSTTrainer._score", 4),
        ("torch.save", 2),  # In the middle of a checkpoint of GPC.
        ("pathlib.Path.replace", 9),  # While the final files move in.
    ]
    killed = [PROGRAMS / "killed.py", json.dumps(moments)]
    broken = python(*killed, *command, "--output-dir", tmp_path / "broken", CAPTIONER_CACHE=str(tmp_path / "cache"))
    unbroken = captioner(*command, "--output-dir", tmp_path / "unbroken")
    assert json.loads(broken.stdout.splitlines()[-1]) == [-signal.SIGKILL] * len(moments) + [0], broken.stderr
    assert unbroken.status == 0, unbroken.err
    assert "Resuming from" in broken.stderr
    for file in ("model.safetensors", "xe/model.safetensors"):
        assert (tmp_path / "broken" / file).read_bytes() == (tmp_path / "unbroken" / file).read_bytes()
    assert {path.name for path in (tmp_path / "broken").iterdir()} == {
        path.name for path in (tmp_path / "unbroken").iterdir()
    }


def test_a_users_own_trainers_module_is_named(python, tmp_path):
    (tmp_path / "trainers.py").write_text("raise SystemExit('must not run')")
    result = python("-m", "caption_cli", "train", "--data", "x", "--output-dir", "y", cwd=tmp_path)
    assert result.returncode == 2 and "trainers.py hides" in result.stderr


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"], ["caption", "--help"], ["evaluate", "--help"]])
def test_help_imports_nothing_heavy(python, words):
    result = python("-X", "importtime", "-m", "caption_cli", *words)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "argparse" in imported
    assert not imported & {"torch", "transformers", "datasets"}


def test_two_processes_resume_one_output(tiny_model_folder, shapes, python, captioner, tmp_path):
    files, output = shapes["test"]["file"][:], tmp_path / "captions.csv"
    (broken := tmp_path / "broken.png").write_text("no picture")
    command = ["caption", "--model", tiny_model_folder, "--batch-size", 2, "--output"]
    captioner(*command, tmp_path / "alone.csv", *files)
    captioner(*command, output, *files[:3])
    result = python("-m", "caption_cli", *command, output, "--resume", *files[:4], broken, *files[4:], processes=2)
    assert result.returncode and "1 of the inputs failed" in result.stderr and "broken.png" in result.stderr
    assert sorted(output.read_text().splitlines()) == sorted((tmp_path / "alone.csv").read_text().splitlines())

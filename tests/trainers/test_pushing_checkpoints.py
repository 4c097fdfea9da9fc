import json
import re
import shutil
import threading

import pytest
import safetensors.torch
import torch
from transformers import TrainerCallback

from captioner.predictions.pipelines import pipeline
from tests.paths import RELEASED
from trainers import CaptionTrainer, CaptionTrainingArguments

KILLED_AFTER_A_PUSH = """
import os, sys
from caption_cli.main import main
from trainers.hub_checkpoints import HubCheckpoints

push = HubCheckpoints.push

def push_and_die(self, adapter, checkpoint, **options):
    push(self, adapter, checkpoint, **options)
    if checkpoint.match("gpc/checkpoint-2"):
        self.wait()
        os._exit(9)

HubCheckpoints.push = push_and_die
main(sys.argv[1:])
"""


class CrashAfterStep2(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 2:
            raise SystemError


@pytest.fixture
def make_trainer(hub, tiny_model_folder, shapes, tmp_path):
    def make(folder, callbacks=None, **settings):
        settings = {"push_to_hub": True, "hub_model_id": "user/run", "max_steps": 3, "save_steps": 1, **settings}
        args = CaptionTrainingArguments(str(tmp_path / folder), **settings)
        return CaptionTrainer(tiny_model_folder, args, train_dataset=shapes["train"], callbacks=callbacks)

    return make


def folders_in(hub):
    return {name.rpartition("/")[0] for name in hub.files("user/run")}


@pytest.mark.parametrize(
    ("strategy", "pushed"),
    [
        ("end", set()),
        ("every_save", {""}),
        ("checkpoint", {"", "last-checkpoint"}),
        ("all_checkpoints", {"", "checkpoint-1", "checkpoint-2"}),
    ],
)
def test_each_strategy_pushes_what_trainer_would(hub, make_trainer, shapes, strategy, pushed):
    crashed = make_trainer("first", [CrashAfterStep2()], hub_strategy=strategy)
    with pytest.raises(SystemError):
        crashed.train()
    assert folders_in(hub) == pushed
    if pushed:
        torch.testing.assert_close(
            pipeline("user/run").model.state_dict(), crashed.model.state_dict(), check_device=False
        )
    if pushed - {""}:
        resumed, unbroken = make_trainer("second", hub_strategy=strategy), make_trainer("third", push_to_hub=False)
        resumed.train(resume_from_checkpoint=True)
        unbroken.train()
        torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


def test_a_push_during_training_replaces_the_model_and_the_checkpoint(hub, make_trainer):
    stale = ["adapter_config.json", "training_record.json", "last-checkpoint/adapter_config.json"]
    kept = ["LICENSE", "checkpoint-9/config.json"]
    hub.add("user/run", dict.fromkeys([*stale, *kept], b"{}"), private=True)
    with pytest.raises(SystemError):
        make_trainer("first", [CrashAfterStep2()], hub_strategy="checkpoint").train()
    assert hub.files("user/run").keys() & {*stale, *kept} == set(kept)
    assert make_trainer("second", hub_strategy="checkpoint").train(resume_from_checkpoint=True).global_step == 3


def test_the_checkpoints_and_stage_models_of_a_released_run_go_up_without_names(hub, make_trainer, tmp_path):
    stage = shutil.copytree(RELEASED / "v1-lstm", tmp_path / "xe")
    examples = {"examples": [{"id": "patients/1.png", "caption": "a scan"}]}
    state = json.dumps({"best": examples | {"start": examples}})
    (checkpoint := tmp_path / "checkpoint-1").mkdir()
    (checkpoint / "captioner_state.json").write_text(state)
    trainer = make_trainer("run", hub_strategy="checkpoint")
    trainer.hub.stage_models = [stage]
    trainer.hub.push(trainer.captioner, checkpoint, is_last_step=False)
    trainer.hub.wait()
    for name in ("last-checkpoint/captioner_state.json", "xe/training_record.json", "xe/README.md"):
        assert not re.search(rb"\.png|shapes", hub.files("user/run")[name]), name
    assert (checkpoint / "captioner_state.json").read_text() == state and ".png" in (stage / "README.md").read_text()


def test_a_private_run_sends_nothing_once_its_repository_is_public(hub, make_trainer):
    trainer = make_trainer("run", hub_strategy="checkpoint")
    hub.repos["user/run"]["private"] = False
    with pytest.raises(ValueError, match="is public, so nothing was sent"):
        trainer.train()
    assert not hub.commits and not hub.blobs


def test_training_does_not_wait_for_a_slow_upload(make_trainer):
    begun, trained, uploaded = threading.Event(), threading.Event(), []

    class Watch(TrainerCallback):
        def on_save(self, *_, **__):
            begun.wait(60)

        def on_train_end(self, *_, **__):
            assert not uploaded
            trained.set()

    trainer = make_trainer("run", [Watch()], hub_strategy="checkpoint")
    trainer.hub._upload = lambda _, step: (begun.set(), trained.wait(60), uploaded.append(step))
    trainer.train()
    assert uploaded == [1, 3]


@pytest.mark.parametrize("settings", [{"hub_strategy": "all_checkpoints"}, {"hub_always_push": True}])
def test_where_no_upload_may_be_skipped_training_waits_and_copies_do_not_pile_up(make_trainer, tmp_path, settings):
    trainer, copies, may_go = make_trainer("run", max_steps=5, **settings), {}, threading.Semaphore(0)
    submit = trainer.hub._uploader.submit

    def upload(copy, step):
        may_go.acquire(timeout=60)
        copies[step] = len(list((tmp_path / "run").glob(".push-*")))
        shutil.rmtree(copy)

    def submit_the_slowest_upload(_, *arguments):
        """It ends only when training waits for it."""
        future = submit(upload, *arguments)
        result = future.result
        future.result = lambda: (may_go.release(5 if arguments[1] == 5 else 1), result())
        return future

    trainer.hub._uploader.submit = submit_the_slowest_upload
    trainer.train()
    assert list(copies) == [1, 2, 3, 4, 5] and max(copies.values()) == 2


def test_a_failed_upload_never_stops_training(hub, make_trainer, tmp_path, caplog):
    class Mend(TrainerCallback):
        def on_train_end(self, *_, **__):
            trainer.hub.wait()
            hub.refuses_commits = False

    trainer, hub.refuses_commits = make_trainer("run", [Mend()], hub_strategy="all_checkpoints"), True
    assert trainer.train().global_step == 3
    assert caplog.text.count("could not be pushed, and training goes on") == 3
    assert folders_in(hub) == {""} and not list((tmp_path / "run").glob(".*"))


@pytest.mark.on_cpu
def test_a_killed_command_resumes_from_the_hub_alone(hub, captioner, python, small, shapes_folder, tmp_path):
    flags = ["train", *small(), "--data", shapes_folder, "--max-steps", 4, "--save-steps", 2, "--kl-weight", 0.1]
    pushing = ["--push-to-hub", "--hub-model-id", "run", "--hub-strategy", "all_checkpoints"]
    pushing += ["--hub-token", "hf_stand_in"]
    killed = python("-c", KILLED_AFTER_A_PUSH, *flags, *pushing, "--output-dir", tmp_path / "first")
    assert killed.returncode == 9, killed.stderr
    shutil.rmtree(tmp_path / "first")
    assert folders_in(hub) == {"", "xe", "xe/checkpoint-2", "xe/checkpoint-4", "checkpoint-2"}
    for name, content in hub.files("user/run").items():
        assert not name.endswith((".png", ".bin"))
        assert b"hf_stand_in" not in content and str(tmp_path.parent).encode() not in content, name
        assert not name.endswith((".json", ".md")) or not re.search(rb"\.png|shapes", content), name

    other = captioner(*flags, *pushing, "--output-dir", tmp_path / "second", "--seed", 1)
    assert other.status == 2 and "holds the checkpoints of another run" in other.err
    resumed = captioner(*flags, *pushing, "--output-dir", tmp_path / "second")
    assert resumed.status == 0 and "Fetching checkpoint-2" in resumed.err and "XE keeps" not in resumed.err
    assert captioner(*flags, "--output-dir", tmp_path / "unbroken").status == 0
    torch.testing.assert_close(
        safetensors.torch.load(hub.files("user/run")["model.safetensors"]),
        safetensors.torch.load_file(tmp_path / "unbroken/model.safetensors"),
        rtol=0,
        atol=0,
    )
    assert len(json.loads(hub.files("user/run")["training_record.json"])["stages"]) == 2
    # That run is finished, so the repository is free for another.
    assert "XE keeps" in captioner(*flags, *pushing, "--output-dir", tmp_path / "third", "--seed", 1).err


def test_a_pointer_of_version_1_is_read_and_a_strange_one_is_refused(hub, make_trainer):
    checkpoints, pointer = make_trainer("run").hub, {"format_version": 1, "path": "checkpoint-2", "step": 2}
    hub.files("user/run")["latest_checkpoint.json"] = json.dumps(pointer | {"is_last_step": False}).encode()
    assert checkpoints.latest().items() >= pointer.items()
    for change in ({"format_version": 2}, {"path": "../checkpoint-2"}):
        hub.files("user/run")["latest_checkpoint.json"] = json.dumps(pointer | change).encode()
        with pytest.raises(ValueError, match="damaged or of a newer format"):
            checkpoints.latest()


def test_a_run_that_a_release_pushed_resumes_from_the_hub_alone(hub, captioner, tmp_path):
    checkpoint = RELEASED / "v2-run/checkpoints/rloo/checkpoint-3"
    files = {f"last-checkpoint/{file.name}": file.read_bytes() for file in checkpoint.iterdir()}
    files["latest_checkpoint.json"] = (RELEASED / "v1-latest_checkpoint.json").read_bytes()
    hub.add("user/run", files, private=True)
    flags = ["--data", RELEASED / "shapes", "--split-column", "none", "--init", RELEASED / "v2-start"]
    flags += ["--max-steps", 6, "--save-steps", 3, "--rl-learning-rate", 0.01, "--no-keep-best-model"]
    flags += ["--push-to-hub", "--hub-model-id", "user/run", "--hub-strategy", "checkpoint"]
    result = captioner("train", *flags, "--output-dir", tmp_path / "run")
    assert result.status == 0 and "Fetching last-checkpoint" in result.err and "step 2/6" not in result.err, result.err
    weights = map(safetensors.torch.load_file, (tmp_path / "run/model.safetensors", RELEASED / "v2-end.safetensors"))
    torch.testing.assert_close(*weights, atol=5e-4, rtol=0)

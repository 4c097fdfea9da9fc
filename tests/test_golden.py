"""What each kind of model writes, and what a step of each objective gives, is frozen in golden.json.

A change to that file needs its reason in the commit. To write it again, run this file with WRITE_GOLDEN=1 and `-n 0`.
"""

import json
import os

import pytest

import captioner
from dataset_scripts.selection import with_column
from tests.paths import RELEASED, ROOT

GOLDEN = ROOT / "tests" / "golden.json"
MODELS = ["v1-lstm", "v1-mlaic", "v1-transformer", "v1-typed", "v1-vlm", "v2-vlm", "v1-facts", "v1-chat"]
FACTS = {"code": "K21"}


def captions_of(name):
    pipe, pictures = captioner.pipeline(RELEASED / name, device="cpu"), sorted(RELEASED.glob("test-*.png"))
    if name == "v1-facts":
        pictures = [{"image": picture, "context": FACTS} for picture in pictures]
    ways = {"greedy": {"num_beams": 1}, "beams": {"num_beams": 3, "consensus_samples": 0}}
    if name not in ("v1-lstm", "v1-mlaic"):  # They have no n-gram table.
        ways["consensus"] = {"num_beams": 3, "consensus_samples": 4, "return_confidence": True}
    return {
        way: [captions[0] for captions in pipe(pictures, return_scores=True, max_new_tokens=16, **options)]
        for way, options in ways.items()
    }


def steps_of(name, trainer_class, folder, **settings):
    rows = captioner.load_captions(RELEASED / "shapes")["train"]
    if name == "v1-facts":
        rows = with_column(rows, "context", [FACTS] * len(rows))
    args = trainer_class.arguments_class(
        str(folder), max_steps=2, logging_steps=1, eval_strategy="no", save_strategy="no", use_cpu=True, **settings
    )
    trainer = trainer_class(str(RELEASED / name), args, train_dataset=rows)
    trainer.train()
    shown = ("loss", "grad_norm", "reward", "baseline", "entropy")
    return [{key: log[key] for key in shown if key in log} for log in trainer.state.log_history[:2]]


def flattened(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, part in parts for name, leaf in flattened(part, f"{path}/{key}").items()}


@pytest.mark.parametrize("name", MODELS)
def test_captions_losses_and_a_step_of_rl_are_what_they_were(name, tmp_path):
    found = {
        "captions": captions_of(name),
        "xe": steps_of(name, captioner.CaptionTrainer, tmp_path / "xe", warmup_steps=0),
        "gpc": steps_of(name, captioner.GPCTrainer, tmp_path / "gpc", warmup_steps=0, num_samples=2),
    }
    golden = json.loads(GOLDEN.read_bytes())
    if os.environ.get("WRITE_GOLDEN"):
        GOLDEN.write_text(json.dumps(golden | {name: found}, indent=1) + "\n")
    assert flattened(found) == {
        path: value if isinstance(value, str) else pytest.approx(value, rel=2e-3, abs=1e-3)
        for path, value in flattened(golden[name]).items()
    }

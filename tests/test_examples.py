"""Runs the scripts of examples/ in miniature."""

import importlib
import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

import captioner as api
from captioner.studies import experiment
from tests.paths import ROOT

EXAMPLES = ROOT / "examples"
SMALL = ["--image-size", 24, "--max-steps", 2, "--batch-size", 4, "--min-count", 1, "--gpus", 0]


@pytest.fixture
def example(captioner, capsys, monkeypatch, tmp_path):
    """Runs a script, and the commands that it starts, in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(experiment, "_MOST_STEPS", dict.fromkeys(experiment._MOST_STEPS, 3))

    def run(name, *words):
        printed = []

        def command(*words, gpus=0):
            printed.append(capsys.readouterr().out)
            result = captioner(*words)
            assert result.status == 0, result.err
            return result.out

        monkeypatch.setattr(importlib.import_module("paper_row"), "captioner", command)
        monkeypatch.setattr(sys, "argv", [name, *map(str, words), "--output-dir", "model"])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return "".join([*printed, capsys.readouterr().out])

    return run


def stages():
    return json.loads(Path("model/training_record.json").read_text())["stages"]


def papers_figures(printed):
    assert " in one process" in printed.splitlines()[0]
    return re.findall(r"^(\w+): CIDEr-D \d+\.\d\. The paper has (\S+)\.$", printed, re.MULTILINE)


def test_a_row_of_gpcs_table_1(example, shapes_folder, tiny_backbone):
    printed = example("gpc_table_1.py", shapes_folder, "--backbone", tiny_backbone, *SMALL)
    assert papers_figures(printed) == [("XE", "84.7"), ("GPC", "96.2")]
    xe, gpc = stages()
    assert xe["data"]["captions"] == 48 and xe["settings"]["label_smoothing_factor"] == 0
    assert (gpc["settings"]["temperature"], gpc["settings"]["learning_rate"]) == (1, 1e-5)


def test_a_row_of_mlaics_ablation(example, shapes, tiny_backbone, tmp_path):
    rows = [
        {"file": row["file"], "captions": row["captions"], "split": split, "objects": row["captions"][0].split()[-1:]}
        for split in shapes
        for row in shapes[split].select(range(8))
    ]
    (tmp_path / "coco.jsonl").write_text("\n".join(map(json.dumps, rows)))
    printed = example("mlaic_ablation.py", "coco.jsonl", "--without", "syntax", "--backbone", tiny_backbone, *SMALL)
    assert papers_figures(printed) == [("XE", "109.2"), ("SCST", "118.5")]
    config = json.loads((tmp_path / "model/config.json").read_text())
    assert config["object_names"] and not config["tag_names"] and config["attention_lstm_size"] == 1000


def test_a_row_for_tgif_whose_links_are_partly_dead(example, shapes, tiny_backbone, tmp_path):
    (splits := tmp_path / "tgif/splits").mkdir(parents=True)
    links = [f"https://gifs.test/{number}.gif" for number in range(16)]
    rows = shapes["train"].select(range(16))
    for number, row in enumerate(rows.select(range(1, 15)), start=1):
        picture = Image.open(row["file"])
        picture.save(splits.parent / f"{number}.gif", save_all=True, append_images=[picture.rotate(90)])
    table = "".join(f"{link}\t{row['captions'][0]}\n" for link, row in zip(links, rows, strict=True))
    (splits.parent / "tgif-v1.0.tsv").write_text(table)
    for name, part in {"val": links[8:12], "test": links[12:]}.items():
        (splits / f"{name}.txt").write_text("\n".join(part))
    printed = example("gpc_tgif.py", "tgif", "--objective", "xe", "--backbone", tiny_backbone, *SMALL)
    assert papers_figures(printed) == [("XE", "45.6")] and stages()[0]["data"]["inputs"] == 7


def test_the_estimate_alone_trains_nothing(python, shapes_folder, tiny_backbone, tmp_path):
    words = [shapes_folder, "--backbone", tiny_backbone, *SMALL[:-1], 8, "--output-dir", "model", "--estimate"]
    done = python(EXAMPLES / "gpc_table_1.py", *words, cwd=tmp_path)
    assert done.returncode == 0 and "8 GPUs share" in done.stdout and not list(tmp_path.iterdir()), done.stderr


def test_an_own_loop_learns_in_two_processes(python, shapes_folder, shapes, tiny_backbone, tmp_path):
    words = [shapes_folder, "--backbone", tiny_backbone, "--xe-epochs", 8, "--output-dir", tmp_path / "model"]
    done = python(EXAMPLES / "own_training_loop.py", *words, processes=2, ACCELERATE_USE_CPU="true")
    losses = [float(loss) for loss in re.findall(r"xe_loss (\S+)", done.stdout)]
    assert done.returncode == 0 and losses[-1] < losses[0] * 0.7 and "scst_loss" in done.stdout, done.stderr
    assert api.caption(shapes["test"][0]["file"], model=tmp_path / "model")[0]["caption"].startswith("a ")


def test_an_own_reward_needs_no_captions(example, tiny_model_folder, shapes, tmp_path):
    (tmp_path / "bare").mkdir()
    for file in shapes["test"]["file"][:]:
        shutil.copy(file, tmp_path / "bare")
    assert example("own_reward.py", tiny_model_folder, "bare", "--steps", 3).count(".png\ta ") == 5
    assert {"rewards/names_a_colour/mean", "rewards/length/mean", "kl"} <= stages()[-1]["history"][0].keys()

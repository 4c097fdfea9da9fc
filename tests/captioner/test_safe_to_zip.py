"""A model folder holds no picture and no name of the user's files, whatever made it and whatever has read it since."""

import csv
import json

import pytest
from PIL import Image

import captioner as api
from model_cards.exports import SourceCard
from tests.paths import RELEASED

SECRETS = ("Okonkwo", "ward-seven", "intake-notes")


@pytest.fixture(scope="module")
def photos(shapes, tmp_path_factory):
    """Twelve with captions, and four without."""
    (folder := tmp_path_factory.mktemp("home") / "ward-seven").mkdir()
    rows = []
    for number, row in enumerate(shapes["train"].select(range(16))):
        name = f"Okonkwo-{number}.{'jpg' if number % 2 else 'png'}"
        Image.open(row["file"]).save(folder / name)
        rows.append((name, row["captions"][0]))
    with (folder / "intake-notes.csv").open("w", newline="") as table:
        csv.writer(table).writerows([("file", "caption"), *rows[:12]])
    return folder


@pytest.mark.parametrize("kind", ["self-labelled in folds", "taught", "mlaic with RL and logs", "smolvlm", "stock"])
def test_no_byte_of_a_model_folder_is_a_picture_or_a_file_name(
    captioner, bundle, small, stock_folder, tiny_model_folder, photos, private_things_in, tmp_path, kind
):
    flags, special_file = {
        "self-labelled in folds": (["--init", "bundled", "--folds", 2], "out_of_fold.json"),
        "taught": ([*small(), "--objective", "xe", "--teacher", tiny_model_folder], "seen_inputs.safetensors"),
        "mlaic with RL and logs": ([*small("mlaic"), "--uncaptioned", 0, "--report-to", "tensorboard"], "logs"),
        "smolvlm": (["--model", "vlm", "--backbone", stock_folder("smolvlm"), "--folds", 1], "seen_inputs.safetensors"),
        "stock": (["--init", stock_folder("git"), "--objective", "xe", "--folds", 1], "seen_inputs.safetensors"),
    }[kind]
    model = tmp_path / "model"
    trained = captioner("train", "--data", photos, "--output-dir", model, "--max-steps", 1, *flags)
    assert trained.status == 0, trained.err
    page = api.report(model, photos, noise_batches=0)
    assert private_things_in(model, [*SECRETS, photos.parent]) == []

    assert page == tmp_path / "model-report/report.html" and private_things_in(page.parent, SECRETS)
    assert (model / special_file).exists()
    assert f"`{special_file}" in (model / "README.md").read_text().partition("## What it holds of the data")[2]


def test_a_report_never_goes_into_a_model_folder(captioner, tiny_model_folder, tmp_path, monkeypatch):
    for folder in (tmp_path / "model", tmp_path / "model/xe"):
        folder.mkdir()
        (folder / "training_record.json").write_bytes((tiny_model_folder / "training_record.json").read_bytes())
    monkeypatch.chdir(tmp_path / "model")
    refused = captioner("report", ".", "--output-dir", "pages")
    assert refused.status == 2 and "--output-dir" in refused.err
    assert api.report("xe") == tmp_path / "model-xe-report/report.html"


def test_the_card_of_an_export_loses_the_names_in_a_released_one():
    record = json.loads((RELEASED / "v1-lstm/training_record.json").read_bytes())
    example = record["stages"][-1]["validation"]["examples"][0]
    card = SourceCard.of(api.pipeline(RELEASED / "v1-lstm").model).for_export("onnx", None, "How to use it")
    assert example["caption"] in card and example["id"] not in card

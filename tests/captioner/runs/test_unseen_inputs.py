"""A score is of the model that was named, on pictures that it has not learnt from."""

import csv
import html
import json
import shutil

import pytest
from PIL import Image

import captioner as api
from caption_metrics import score
from captioner.runs.stage import Stage
from dataset_scripts.readers.caption_log import log_line
from dataset_scripts.readers.format import _OFFICIAL_SIZES
from trainers.loading import as_captioner
from trainers.preparing import seen_by

QUICK = {"max_steps": 24, "learning_rate": 0.02}


def ring(text):
    return text.replace("circle", "ring")


def record(folder):
    return json.loads((folder / "training_record.json").read_text())


def validation(folder):
    return record(folder)["stages"][-1]["validation"]


def page(folder, *data, **options):
    return html.unescape(api.report(folder, *data, **options).read_text())


def add_copies(source, target, count, resized=False, reword=str):
    rows = [json.loads(line) for line in (source / "captions.jsonl").read_text().splitlines()[:count]]
    with (target / "captions.jsonl").open("a") as table:
        for row in rows:
            name = f"copy of {row['file']}" + ".jpg" * resized
            if resized:
                Image.open(source / row["file"]).resize((128, 128)).save(target / name, quality=85)
            else:
                shutil.copy(source / row["file"], target / name)
            print(json.dumps({"file": name, "caption": reword(row["caption"])}), file=table)
    return target


@pytest.fixture
def trained(trained_once, folder_of):
    """A cross-validated model, and its 24 pictures."""
    data = folder_of("photos", range(24), ring)
    return trained_once(data, **QUICK), data


def test_copies_change_neither_the_score_nor_the_weights(trained, folder_of, tmp_path):
    model, data = trained
    doubled = add_copies(data, folder_of("doubled", range(24), ring), 24)
    add_copies(data, doubled, 24, resized=True)
    api.train(doubled, other := tmp_path / "other", **QUICK)
    assert validation(other) == validation(model)
    assert (other / "model.safetensors").read_bytes() == (model / "model.safetensors").read_bytes()


def test_copies_with_captions_of_their_own_share_a_fold(bundle, folder_of, tmp_path, monkeypatch):
    data, rounds = folder_of("photos", range(12)), []
    add_copies(data, data, 12, resized=True, reword=str.upper)
    monkeypatch.setattr(Stage, "_fold_folder", lambda own, _: rounds.append(own) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        api.train(data, tmp_path / "model")
    for fold in rounds[0].folds:
        names = {name.removeprefix("copy of ").removesuffix(".jpg") for name in fold.validation["id"]}
        assert (len(fold.validation), len(names)) == (6, 3)


def test_a_cross_validated_model_is_itself_scored_on_new_pictures(trained, folder_of):
    model, data = trained
    test = folder_of("new", range(20), ring, "test")
    rows = api.load_captions(test)["train"]
    captions = [one["caption"] for one in api.caption(rows, model=model)]
    expected = score(captions, rows["captions"][:], "cider_d")["cider_d"]
    scores = api.evaluate(add_copies(data, test, 5, resized=True), model=model, metrics="cider_d")
    assert (scores["split"], scores["count"], scores["seen_inputs_left_out"]) == ("test", 20, 5)
    assert scores["cider_d"] == pytest.approx(expected) and not (model / "xe").exists()
    whole = api.evaluate(test, model=model, metrics="cider_d", whole_split=True)
    assert (whole["count"], whole["seen_inputs_included"]) == (25, 5)

    before = score([one["caption"] for one in api.caption(rows)], rows["captions"][:], "cider_d")["cider_d"]
    text = page(model, test, noise_batches=0)
    assert f"On 20 test inputs, CIDEr-D is {before:.1f} (" in text and f"before training and {expected:.1f} (" in text
    assert f"That is {expected - before:+.1f} CIDEr-D (" in text and "5 more inputs were left out" in text


def test_its_training_data_gets_the_out_of_fold_captions(trained):
    model, data = trained
    scores, recorded = api.evaluate(data, model=model, metrics="cider_d"), validation(model)
    assert (scores["split"], scores["count"]) == ("out-of-fold", 24)
    assert scores["cider_d"] == pytest.approx(recorded["metrics"]["cider_d"])
    text = page(model, data)
    assert f"out of fold by a model that had not learnt from it, CIDEr-D is {recorded['before']['cider_d']:.1f}" in text
    assert f"before training and {scores['cider_d']:.1f}" in text
    assert api.evaluate(data, model=model, metrics="cider_d", split="train")["seen_inputs_included"] == 24
    with pytest.raises(ValueError, match="--num-beams would have no effect"):
        api.evaluate(data, model=model, num_beams=1)
    (model / "out_of_fold.json").unlink()  # As on the Hub.
    with pytest.raises(ValueError, match="has learnt from all of"):
        api.evaluate(data, model=model)


def test_calibrating_changes_the_named_model(trained, folder_of):
    model, data = trained
    fitted = (model / "calibration.safetensors").read_bytes()
    (model / "calibration.safetensors").unlink()
    assert api.evaluate(data, model=model, calibrate=True, metrics="cider_d")["confidence_kind"] == "ranking"
    assert (model / "calibration.safetensors").read_bytes() == fitted

    new = folder_of("new", range(60, 280), ring)
    assert api.evaluate(new, model=model, calibrate=True, metrics="cider_d")["confidence_kind"] == "probability"
    rows = api.load_captions(folder_of("test", range(300, 450), ring))["train"]
    found = api.caption(rows, model=model, confidence=True)
    cider = score([one["caption"] for one in found], rows["captions"][:], "cider_d", per_item=True)["per_item"]
    good = sum(value >= 50 for value in cider["cider_d"])
    assert {one["confidence_kind"] for one in found} == {"probability"}
    assert sum(one["confidence"] for one in found) / 150 == pytest.approx(good / 150, abs=0.1)


@pytest.fixture
def leaky_shapes(shapes_folder, tmp_path):
    """Three test pictures and two validation pictures are training pictures too."""
    data = shutil.copytree(shapes_folder, tmp_path / "leaky")
    for number, name in enumerate(["test-0000", "test-0001", "test-0002", "validation-0000", "validation-0001"]):
        Image.open(data / f"train-000{number}.png").resize((96, 96)).save(data / f"{name}.png")
    return data


def test_copies_leave_the_validation_and_test_splits(captioner, small, leaky_shapes, tmp_path):
    flags = ["--data", leaky_shapes, "--output-dir", model := tmp_path / "model", *small(), "--objective", "xe"]
    assert "2 of the 21 validation inputs" in captioner("train", *flags).err and validation(model)["inputs"] == 19
    result = captioner("evaluate", "--model", model, "--data", leaky_shapes, "--json", "--metrics", "cider_d")
    assert [json.loads(result.out)[name] for name in ("count", "seen_inputs_left_out")] == [5, 3]
    assert "3 of the 8 test inputs" in result.err


def test_an_official_split_stays_whole(tiny_model_folder, leaky_shapes, monkeypatch):
    monkeypatch.setitem(_OFFICIAL_SIZES, "leaky", (8,))
    scores = api.evaluate(leaky_shapes, model=tiny_model_folder, metrics="cider_d")
    assert (scores["count"], scores["seen_inputs_included"]) == (8, 3) and "seen inputs included: 3" in str(scores)


def test_a_study_scores_no_copy(captioner, small, leaky_shapes, tmp_path):
    grid = ["--captions", "all", "--objectives", "xe", "--seeds", 1, "--trials", 1, "--noise-batches", 0]
    result = captioner("study", "--data", leaky_shapes, "--output-dir", tmp_path / "study", *small(), *grid)
    assert "seen inputs left out: 3" in result.out, result.err
    assert len(json.loads((tmp_path / "study/inputs.json").read_text())["ids"]) == 5


def test_pictures_of_a_table_beside_the_data_are_never_self_labelled(bundle, many_shapes, tmp_path):
    (images := tmp_path / "images").mkdir()
    rows = [(f"{row['id']}", ring(row["captions"][0])) for row in many_shapes["train"].select(range(44))]
    for file in many_shapes["train"]["file"][:44]:
        shutil.copy(file, images)
    shutil.copy(images / rows[20][0], images / "unnamed copy of a test picture.png")
    for name, part in {"train.csv": rows[:16], "test.csv": rows[16:32], "later.bak": rows[32:]}.items():
        with (tmp_path / name).open("w", newline="") as table:
            csv.writer(table).writerows([("image", "caption"), *part])
    api.train(tmp_path / "train.csv", model := tmp_path / "model", media=images, max_steps=4)
    labelled = set(api.load_captions(model.with_name(f"{model.name}-labels") / "model_labelled.jsonl")["train"]["id"])
    assert labelled and labelled <= {name for name, _ in rows[32:]}
    assert api.evaluate(tmp_path / "test.csv", media=images, model=model, metrics="cider_d")["count"] == 16


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_self_labelling_round_counts_only_if_it_is_kept(bundle, folder_of, tmp_path, monkeypatch, is_kept):
    steps = iter([4, 4 * is_kept])
    monkeypatch.setattr("captioner.runs.folds.best_step", lambda *_, **__: next(steps))
    data, bare = folder_of("photos", range(16), ring), folder_of("bare", range(16, 26), ring)
    for picture in bare.glob("*.png"):
        shutil.copy(picture, data)
    verdict = api.train(data, model := tmp_path / "model", max_steps=4)["verdict"]
    scores = api.evaluate(bare, model=model, metrics="rouge_l", whole_split=True)
    assert scores["seen_inputs_included"] == 9 * is_kept
    card, text = (model / "README.md").read_text(), page(model)
    assert ("trained with XE and then XE with model-labelled" in card) == ("25 training inputs" in card) == is_kept
    assert ("discarded" in card) == ("discarded" in verdict) == ("discarded" in text) == (not is_kept)
    assert f"This run learnt from {25 if is_kept else 16} inputs" in text and "kept those weights" not in text


def test_a_report_passes_over_pictures_that_only_a_model_captioned(small, captioner, folder_of, tmp_path):
    data, bare = folder_of("photos", range(20)), folder_of("bare", range(20, 24))
    log = tmp_path / "photos.review.jsonl"
    log.write_text("".join(log_line(log, str(file), model_captions=["a ring"]) for file in bare.glob("*.png")))
    sources = ["--data", data, "--data", log]
    assert captioner("train", *sources, *small(), "--output-dir", tmp_path / "model").status == 0
    result = captioner("report", tmp_path / "model", *sources, "--noise-batches", 1)
    assert result.status == 0 and (tmp_path / "model-report/rewards.png").is_file(), result.err


def test_a_models_own_captions_are_never_scored_against(trained, folder_of, tmp_path):
    model, _ = trained
    (new := folder_of("new", range(12), split="test")).joinpath("captions.jsonl").unlink()
    api.caption(new, model=model, sidecar=True)
    with pytest.raises(ValueError, match="A model's captions are no references"):
        api.evaluate(new, model=model)
    assert "Nothing was validated" in api.train(new, tmp_path / "again", max_steps=2)["verdict"]
    assert "model-index" not in (tmp_path / "again/README.md").read_text()


def test_the_model_folder_names_no_input_and_states_its_terms(trained):
    model, _ = trained
    assert not any(b"train-00" in file.read_bytes() for file in model.iterdir())
    assert record(model)["stages"][0]["data"]["name"] is None
    assert "CC BY 4.0" in (model / "README.md").read_text() and len(seen_by(as_captioner(model)).prints) >= 24

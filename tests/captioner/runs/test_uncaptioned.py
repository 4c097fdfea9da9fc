import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch

import captioner as api
from caption_metrics import score
from captioner.runs.uncaptioned import most_agreeing, save_labels, teacher_captions
from dataset_scripts.readers.caption_log import log_line
from dataset_scripts.schema import model_captions
from trainers import RLOOTrainer, RLOOTrainingArguments
from trainers.self_labelling import Lenders, label_surest


@pytest.fixture
def photos(many_shapes, tmp_path):
    """A folder of pictures, of which a table lists the first few."""

    def make(captioned, bare):
        folder, rows = tmp_path / "photos", many_shapes["train"].select(range(captioned + bare))
        folder.mkdir()
        names = [Path(shutil.copy(file, folder)).name for file in rows["file"][:]]
        lines = [f"{name},{own[0]}" for name, own in zip(names[:captioned], rows["captions"][:], strict=False)]
        if captioned:
            (folder / "captions.csv").write_text("\n".join(["file,caption", *lines]))
        return folder, names

    return make


def stages(folder):
    return json.loads((folder / "training_record.json").read_text())["stages"]


def test_no_fold_is_taught_by_a_model_that_has_seen_it(bundle, photos, tmp_path, monkeypatch):
    from captioner.runs import run, stage

    (folder, names), events = photos(24, 16), []
    (folder / "broken.png").write_text("not a picture")
    label, use = run.label_surest, stage.Stage._use_model_of
    monkeypatch.setattr(run, "label_surest", lambda *args: (events.append("label"), label(*args))[1])
    monkeypatch.setattr(
        stage.Stage, "_use_model_of", lambda own, fold, step: (events.append(fold), use(own, fold, step))
    )
    result = api.train(folder, tmp_path / "model", max_steps=4)
    assert events[:9] == ["label", 0, "label", 1, "label", 2, "label", 3, "label"]
    first, second = stages(tmp_path / "model")
    labelled = second["data"]["model_labelled"]
    assert second["data"]["inputs"] == 24 + 14 and 14 < labelled <= 3 * 14
    assert second["validation"]["inputs"] == 24
    assert second["validation"]["before"]["cider_d"] == pytest.approx(first["validation"]["metrics"]["cider_d"])
    assert "with model-labelled captions" in result["verdict"]
    assert f"{labelled} of the captions are model-labelled" in (tmp_path / "model" / "README.md").read_text()
    labels = api.load_captions(tmp_path / "model-labels" / "model_labelled.jsonl")["train"]
    assert set(labels["id"]) < set(names[24:]) and not any(labels["captions"]) and all(model_captions(labels))
    assert "confidence" in api.caption(folder / names[0], model=tmp_path / "model", confidence=True)[0]


def test_chosen_samples_are_truer_than_the_models_own_captions(bundle, many_shapes):
    adapter, train = api.pipeline().model, many_shapes["train"]
    captioned, bare = train.select(range(60)), train.select(range(60, 120))
    rows, chosen = label_surest(adapter, bare, captioned)
    inputs = bare.select(rows)
    assert label_surest(adapter, bare, captioned)[1] == chosen
    assert len(inputs) == 54 and all(1 <= len(set(own)) == len(own) <= 3 for own in chosen)
    plain = [own["caption"] for own in api.caption(inputs)]
    first, before = (
        score(texts, inputs["captions"][:], "cider_d")["cider_d"] for texts in ([own[0] for own in chosen], plain)
    )
    assert first > before


def test_a_teacher_that_does_harm_is_not_learnt_from(tiny_model_folder, shapes, many_shapes, make_model, tmp_path):
    make_model("lstm", ["a circle a square a triangle"], seed=3).save_pretrained(tmp_path / "teacher")
    settings = {"init": tiny_model_folder, "objective": "xe", "learning_rate": 0.05, "xe_epochs": 2}
    lone = shutil.copytree(
        Path(many_shapes["train"][0]["file"]).parent, tmp_path / "bare", ignore=shutil.ignore_patterns("*.jsonl")
    )
    api.train([shapes, lone], tmp_path / "model", teacher=tmp_path / "teacher", uncaptioned=200, **settings)
    first, second = stages(tmp_path / "model")[-2:]
    assert second["data"]["labelled_by"] == "teacher" and second["validation"]["step"] == 0
    kept = api.evaluate(shapes, model=tmp_path / "model", split="validation", metrics="cider_d")["cider_d"]
    assert kept == pytest.approx(first["validation"]["metrics"]["cider_d"])


def test_smolvlm_teaches_by_samples_unless_its_decoding_is_set(make_vlm, shapes, tmp_path):
    make_vlm().save_pretrained(tmp_path)
    files = shapes["test"]["file"][:2]
    sampled = teacher_captions(files, str(tmp_path), None, 0)
    assert (
        all(1 < len(set(own)) <= 12 for own in sampled)
        and teacher_captions(files[::-1], str(tmp_path), None, 0) == sampled[::-1]
    )
    best = [[record["caption"].strip()] for record in api.caption(files, model=tmp_path)]
    assert teacher_captions(files, str(tmp_path), {"num_beams": 1}, 0) == best


def test_a_teachers_samples_follow_the_seed_wherever_it_was_stopped(
    captioner, small, make_model, photos, tmp_path, monkeypatch
):
    from modeling_captioning.pipeline_captioning import CaptioningPipeline

    make_model("lstm", ["a red circle above a blue square"]).save_pretrained(tmp_path / "teacher")
    flags = ["--data", photos(0, 10)[0], *small(), "--min-count", 1, "--max-steps", 1]
    flags += ["--teacher", tmp_path / "teacher", "--teacher-options", "{do_sample: true, batch_size: 2}"]

    def labels(name, seed, cache):
        monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / cache))
        captioner("train", *flags, "--seed", seed, "--output-dir", tmp_path / name)
        logs = list(tmp_path.glob(f"{name}*/model_labelled.jsonl"))
        return logs and model_captions(api.load_captions(logs[0])["train"])

    unbroken = labels("unbroken", 1, "one cache")
    assert len(set(map(tuple, unbroken))) > 5 and labels("other", 2, "one cache") != unbroken
    forward, calls = CaptioningPipeline._forward, itertools.count()

    def fail_once(*arguments, **options):
        if next(calls) == 3:
            raise OSError("The power has failed.")
        return forward(*arguments, **options)

    monkeypatch.setattr(CaptioningPipeline, "_forward", fail_once)
    assert not labels("resumed", 1, "another cache")
    assert labels("resumed", 1, "another cache") == unbroken


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--prompt", "Say"], "--prompt would have no effect"), (["--folds", 3], "--folds"), ([], "not a vision model")],
)
def test_a_run_is_refused_before_its_teacher_begins(captioner, small, stock_folder, photos, tmp_path, flags, cause):
    (tmp_path / "text-model").mkdir()
    (tmp_path / "text-model/config.json").write_text('{"model_type": "bert"}')
    start = small() if flags else ["--backbone", tmp_path / "text-model"]
    command = ["train", "--data", photos(0, 4)[0], "--output-dir", tmp_path / "model", "--teacher", stock_folder("git")]
    result = captioner(*command, *start, *flags)
    assert result.status == 2 and cause in result.err and "have no caption" not in result.err


def test_a_list_of_labels_that_somebody_has_corrected_is_kept(shapes, tmp_path):
    rows = shapes["test"].add_column("model_captions", [["a guess"]] * len(shapes["test"]))
    log = tmp_path / "model-labels/model_labelled.jsonl"
    for _ in range(2):
        save_labels(tmp_path / "model", rows, "teacher")
    assert list(log.parent.iterdir()) == [log]
    log.write_text(corrected := log.read_text().replace("a guess", "my words"))
    save_labels(tmp_path / "model", rows, "teacher")
    assert log.read_text() == corrected and "a guess" in log.with_name("model_labelled-2.jsonl").read_text()


def test_the_samples_kept_are_those_that_the_scorer_finds_most_like_the_rest():
    samples = [
        ["a cat sleeps on a sofa", "a brown dog runs on grass", "a brown dog runs", "a dog runs on the grass"],
        ["two men ski", "a man ties a boat", "two men ski down a hill", "two men walk down a hill in the snow"],
        ["a child on a swing", "a girl in pink on a swing", "a girl on a swing", "a red car"],
    ]
    by_place = [
        score(list(own), samples, "cider_d", per_item=True)["per_item"]["cider_d"] for own in zip(*samples, strict=True)
    ]
    expected = [
        [text for _, text in sorted(zip(scores, own, strict=True), reverse=True)[:2]]
        for scores, own in zip(zip(*by_place, strict=True), samples, strict=True)
    ]
    assert most_agreeing(samples, 2) == expected
    assert most_agreeing([[], ["..."], ["a dog", "?"]], 1) == [[], ["..."], ["a dog"]]


def test_a_teacher_alone_trains_a_model_on_bare_pictures(
    captioner, small, tiny_model_folder, photos, tmp_path, monkeypatch
):
    folder, _ = photos(0, 24)
    (folder / "broken.png").write_bytes(b"not a picture")
    command = ("train", "--data", folder, *small(), "--teacher", tiny_model_folder, "--min-count", 1)
    result = captioner(*command, "--output-dir", tmp_path / "model")
    assert result.status == 0 and "nothing is validated" in result.err, result.err
    assert "no captions for" not in result.err and "--data CAPTIONED-PICTURES" in result.err
    (stage,) = stages(tmp_path / "model")
    assert stage["data"]["model_labelled"] == stage["data"]["captions"] == 24 and not stage["validation"]
    labels = api.load_captions(tmp_path / "model-labels" / "model_labelled.jsonl")["train"]
    assert model_captions(labels) == [[own["caption"]] for own in api.caption(labels, model=tiny_model_folder)]
    assert (
        "no captions to score"
        in captioner(
            "evaluate",
            "--model",
            tmp_path / "model",
            "--data",
            tmp_path / "model-labels" / "model_labelled.jsonl",
            "--split",
            "train",
        ).err
    )
    assert "references" in captioner(*command, "--objective", "scst", "--output-dir", tmp_path / "rl").err
    monkeypatch.setattr("modeling_captioning.pipeline_captioning.CaptioningPipeline._forward", None)
    assert captioner(*command, "--output-dir", tmp_path / "again").status == 0  # Its captions were cached.


@pytest.mark.parametrize("kind", ["lstm", "mlaic"])
def test_accepted_suggestions_are_learnt_but_never_scored_against(captioner, small, photos, tmp_path, kind):
    (folder, names), log = photos(20, 10), tmp_path / "photos.review.jsonl"
    log.write_text(
        "".join(log_line(log, str(folder / name), model_captions=["a zebra crossing"]) for name in names[15:])
    )
    flags = ("--data", folder, "--data", log, *small(kind), "--output-dir", tmp_path / "model")
    result = captioner("train", *flags)
    assert result.status == 0, result.err
    xe, rl = stages(tmp_path / "model")
    held_out = json.loads((tmp_path / "model" / "training_record.json").read_text())["run"]["held_out"]
    assert held_out == 2 and xe["data"]["inputs"] == 28 and xe["data"]["model_labelled"] >= 13
    assert rl["data"]["captions"] == 18 and "model_labelled" not in rl["data"]
    assert "zebra" in api.pipeline(tmp_path / "model").tokenizer.get_vocab()


def test_a_reward_never_sees_a_models_caption(tiny_model_folder, shapes, tmp_path):
    seen = set()

    def reward(captions, references, row):
        seen.update(references)
        return [0.0] * len(captions)

    rows = shapes["test"].add_column("model_captions", [["a guess"]] * len(shapes["test"]))
    args = RLOOTrainingArguments(str(tmp_path), max_steps=1, save_strategy="no")
    RLOOTrainer(tiny_model_folder, args, train_dataset=rows, reward=reward).train()
    assert seen == {text for own in rows["captions"] for text in own}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--teacher", "bundled"], "no usable picture without a caption"),
        (["--teacher", "bundled", "--uncaptioned", 0], "nothing to label"),
        (["--teacher-options", "{num_beams: 1}"], "needs --teacher"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(captioner, small, shapes_folder, tmp_path, flags, cause):
    result = captioner("train", "--data", shapes_folder, *small(), *flags, "--output-dir", tmp_path / "model")
    assert result.status == 2 and cause in result.err


def test_labels_borrow_the_nearest_captions_of_their_class_or_else_lend_it_their_name():
    labels = [frozenset([name]) for name in ("forest", "forest", "tennis court", "beach")]
    captions = [["A dense forest ."], ["A dense forest with a path ."], ["Two Tennis courts ."], ["Waves on sand ."]]
    lenders, near_second = Lenders(labels, captions, torch.eye(4)), torch.tensor([0.1, 1, 0, 0])
    assert lenders.captions_for(labels[0], near_second) == [*captions[1], *captions[0]]
    assert lenders.captions_for(frozenset(["overpass"]), near_second)[:2] == ["Two overpass .", "A dense overpass ."]
    assert lenders.captions_for(frozenset(), near_second) == []
    unlike = [["one by a lake"], ["it sleeps"], ["asleep at home"], ["running fast"]]
    assert Lenders([frozenset(["dog"])] * 4, unlike, torch.eye(4)).captions_for(frozenset(["dog"]), near_second) == []


def test_class_folders_caption_their_bare_pictures(bundle, many_shapes, tmp_path):
    captions = {}
    for number, file in enumerate(many_shapes["train"]["file"][:24]):
        kind = ["disc", "box", "crimson_ring"][number % (2 if number < 12 else 3)]
        (tmp_path / "photos" / kind).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, tmp_path / "photos" / kind / f"{number}.png")
        captions |= {f"{kind}/{number}.png": f"a {kind} above"} if number < 12 else {}
    (tmp_path / "photos/captions.json").write_text(json.dumps(captions))
    api.train(tmp_path / "photos", tmp_path / "model", class_folders=True, max_steps=2, folds=2)
    labelled = api.load_captions(tmp_path / "model-labels/model_labelled.jsonl")["train"]
    assert len(labelled) == 12 and "borrowing" in stages(tmp_path / "model")[1]["data"]["labelled_by"]
    for row in labelled:
        assert set(row["model_captions"]) == {f"a {Path(row['file']).parent.name.replace('_', ' ')} above"}

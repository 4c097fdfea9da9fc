import json
import shlex
import shutil

import pytest
from filelock import FileLock
from PIL import Image

from captioner.predictions.pipelines import pipeline
from captioner.runs.settings import RECIPES
from captioner.runs.user_settings import read_flags
from dataset_scripts import keep_captions, load_captions
from dataset_scripts.selection import hold_out
from tests.flags import overridden, resolved


def record(folder):
    return json.loads((folder / "training_record.json").read_text())


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def train(captioner, shapes_folder, small, tmp_path):
    def run(*flags, data=shapes_folder, output=tmp_path / "model", kind="lstm"):
        return captioner("train", "--data", data, "--output-dir", output, *overridden(small(kind), flags))

    return run


def test_it_runs_xe_then_gpc_into_a_folder_that_outlives_its_data(train, captioner, edited_shapes, shapes, tmp_path):
    data = edited_shapes(lambda row: row)
    result = train("--report_to", "tensorboard", "--m_l=1", "--seed", 7, "--verbose", data=data)
    assert result.status == 0, result.err
    assert [line.split()[0] for line in result.out.splitlines()[:4]] == ["validation", "XE", "GPC", "decoding:"]
    assert "GPC step 0/6" in result.err
    assert all(list((tmp_path / "model/logs" / stage).glob("events.*")) for stage in ("xe", "gpc"))
    shutil.rmtree(tmp_path / "model/logs")
    xe, gpc = record(tmp_path / "model")["stages"]
    assert (xe["steps"], gpc["steps"], gpc["settings"]["m_l"], xe["settings"]["seed"]) == (12, 6, 1, 7)
    for name, content in contents(tmp_path / "model").items():
        assert name.suffix in (".json", ".py", ".md", ".safetensors")
        assert str(tmp_path.parent).encode() not in content

    evaluated = json.loads(
        captioner(
            "evaluate",
            "--model",
            tmp_path / "model",
            "--data",
            data,
            "--json",
            "--metrics",
            "cider_d",
            "--write-predictions",
            tmp_path / "p.jsonl",
        ).out
    )
    scored = json.loads(
        captioner(
            "score", "--predictions", tmp_path / "p.jsonl", "--references", data, "--json", "--metrics", "cider_d"
        ).out
    )
    assert (evaluated["split"], evaluated["count"], evaluated["cider_d"]) == ("test", 8, scored["cider_d"])
    shutil.rmtree(data)
    moved = (tmp_path / "model").rename(tmp_path / "moved")
    lines = captioner("caption", "--model", moved, "--json", *shapes["test"]["file"][:]).out.splitlines()
    written = (tmp_path / "p.jsonl").read_text().splitlines()
    assert [json.loads(line)["caption"] for line in lines] == [json.loads(line)["caption"] for line in written]


def test_init_refuses_another_backbone_but_not_its_own(
    captioner, tiny_model_folder, tiny_backbone, shapes_folder, tmp_path
):
    flags = ["--data", shapes_folder, "--init", tiny_model_folder, "--output-dir", tmp_path, "--max-steps", 1]
    assert "brings its own backbone" in captioner("train", *flags, "--backbone", "some/other").err
    result = captioner(
        "train",
        *flags,
        "--backbone",
        tiny_backbone,
        "--learning-rate",
        1,
        "--dataloader-num-workers",
        1,
        "--objective",
        "rloo",
    )
    assert result.status == 0 and "RL takes --rl-learning-rate" in result.err


def test_rl_needs_only_a_model_and_data(captioner, tiny_model_folder, edited_shapes, tmp_path):
    data = edited_shapes(lambda row: row | {"captions": [f"{text} indeed" for text in row["captions"]]})
    result = captioner(
        "train",
        "--data",
        data,
        "--init",
        tiny_model_folder,
        "--objective",
        "scst",
        "--output-dir",
        tmp_path / "rl",
        "--max-steps",
        2,
        "--verbose",
    )
    assert result.status == 0, result.err
    assert "XE step" not in result.err and "SCST step 0" in result.err
    assert pipeline(tmp_path / "rl").tokenizer.get_vocab() == pipeline(tiny_model_folder).tokenizer.get_vocab()


@pytest.mark.parametrize(("kind", "flags"), [("lstm", []), ("mlaic", ["--objects", "nouns"])])
def test_a_withheld_caption_changes_nothing(train, shapes, edited_shapes, tmp_path, kind, flags):
    kept = {row["id"]: row["captions"] for row in keep_captions(shapes["train"], 1)}

    def spoil(row):
        allowed = kept.get(row["file_name"], row["captions"])
        return row | {"captions": [text if text in allowed else "a zebra " * 30 for text in row["captions"]]}

    for name, edit in [("plain", lambda row: row), ("spoilt", spoil)]:
        data = edited_shapes(edit, f"{name}/shapes")
        result = train(
            "--captions-per-image",
            1,
            "--keep-best-model",
            "false",
            *flags,
            data=data,
            output=tmp_path / name / "model",
            kind=kind,
        )
        assert result.status == 0, result.err
    assert sum("zebra" in "".join(row) for row in load_captions(data)["train"]["captions"]) == 48
    for file in ("model.safetensors", "tokenizer.json", "processor_config.json", "config.json", "README.md"):
        assert (tmp_path / "plain/model" / file).read_bytes() == (tmp_path / "spoilt/model" / file).read_bytes()


def test_without_splits_inputs_are_held_out_and_only_those_are_evaluated(
    train, captioner, edited_shapes, tiny_model_folder, tmp_path
):
    data = edited_shapes(lambda row: {"file_name": row["file_name"], "captions": row["captions"]})
    assert "8 inputs are held out" in train("--objective", "xe", data=data).err
    captioner(
        "train",
        "--data",
        data,
        "--init",
        tmp_path / "model",
        "--output-dir",
        tmp_path / "rl",
        "--seed",
        1,
        "--max-steps",
        1,
    )
    expected = hold_out(load_captions(data)["train"], seed=42)[1]["id"][:]
    for model in (tmp_path / "model", tmp_path / "rl"):
        captioner(
            "evaluate", "--model", model, "--data", data, "--metrics", "bleu", "--per-item", model / "items.jsonl"
        )
        assert [json.loads(line)["id"] for line in (model / "items.jsonl").read_text().splitlines()] == expected
    scored = captioner(
        "evaluate", "--model", tiny_model_folder, "--data", data, "--split", "validation", "--json", "--metrics", "bleu"
    )
    assert json.loads(scored.out)["count"] == 21


def test_a_finished_run_is_left_alone_and_another_is_refused(train, edited_shapes, tmp_path):
    train("--objective", "xe")
    before = contents(tmp_path / "model")
    again = train("--objective", "xe", "--logging-steps", 1)
    assert again.status == 0 and "finished" in again.err
    other = train("--objective", "xe", "--learning-rate", 0.5)
    assert other.status == 2 and "xe.learning_rate was 0.01 and is now 0.5" in other.err
    assert "objective was given and now is not" in train().err
    assert "model was lstm and is now mlaic" in train("--objective", "xe", "--model", "mlaic").err
    changed = train("--objective", "xe", data=edited_shapes(lambda row: row | {"captions": row["captions"][:1]}))
    assert changed.status == 2 and "the train captions have changed" in changed.err
    assert contents(tmp_path / "model") == before


def test_an_occupied_folder_is_refused(train, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/thesis.tex").write_text("mine")
    for output, message in [(tmp_path / "model", "holds thesis.tex"), (tmp_path / "model/thesis.tex", "is a file")]:
        result = train(output=output)
        assert result.status == 2 and message in result.err
    assert list(contents(tmp_path / "model").values()) == [b"mine"]


def test_two_runs_cannot_share_a_folder(train, tmp_path):
    (tmp_path / "model/checkpoints").mkdir(parents=True)
    with FileLock(tmp_path / "model/checkpoints/run.lock"):
        result = train()
    assert result.status == 2 and "Another run" in result.err


def test_a_run_that_failed_before_saving_does_not_bar_the_corrected_one(train):
    failed = train("--objective", "xe", "--learning-rate", 1e38, "--max-grad-norm", 0, "--report-to", "tensorboard")
    assert failed.status == 2 and "not finite" in failed.err
    assert train("--objective", "xe").status == 0


def test_unusable_files_are_all_named_and_skipped_only_on_request(train, captioner, edited_shapes, tmp_path):
    data = edited_shapes(lambda row: row)
    (data / "train-0001.png").write_text("<html>")
    (data / "test-0002.png").unlink()
    result = train(data=data)
    assert result.status == 2 and "train-0001.png" in result.err and "test-0002.png" in result.err
    assert not (tmp_path / "model").exists()
    assert "skipped: 1 in train, 1 in test" in train("--skip-unusable", "--objective", "xe", data=data).out
    scores = json.loads(
        captioner(
            "evaluate", "--model", tmp_path / "model", "--data", data, "--skip-unusable", "--json", "--metrics", "bleu"
        ).out
    )
    assert (scores["count"], scores["skipped"]) == (7, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "/no/such/data"], "/no/such/data"),
        (["--backbone", "/no/such/backbone"], "/no/such/backbone"),
        (["--init", "/no/such/model"], "/no/such/model"),
        (["--recipe", "fancy"], "no recipe fancy"),
        (["--captions-per-image", "0"], "1 or more"),
        (["--m-h", "2"], "0 or 1"),
        (["--objective", "rloo", "--num-samples", "1"], "choose --objective gpc or scst"),
        (["--folds", "3"], "no validation split"),
        (["--objective", "scst", "--m-l", "1"], "needs --objective gpc"),
        (["--xe-epochs", "0"], "cannot start from random"),
        (["--learning-rat", "1"], "Did you mean --learning-rate?"),
        (["--learning-rate", "-1"], "0 or more"),
        (["--gradient-accumulation-steps", "3"], "--batch-size that 3 divides"),
        (["--tag-file", "tags.txt"], "needs --model mlaic"),
        (["--model", "mlaic", "--tag-file", "/no/tags.txt"], "/no/tags.txt"),
        (["--model", "mlaic", "--objects", "labels"], "no object labels"),
        (["--model", "mlaic", "--instances", "/no/instances.json"], "instances"),
        (["--min-count", "9999"], "Lower min_count"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(train, tmp_path, flags, message):
    result = train(*flags)
    assert (result.status, result.out) == (2, "")
    assert message in result.err
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("xe_epoch: 3", "Did you mean --xe-epochs"),
        ("xe_epochs: many", "not a number"),
        ("objective:", "has no value"),
        ("version: 2", "Upgrade"),
        ("- a list", "must hold settings"),
        ("a: [", "not valid YAML"),
        ("xe: {tokenizer: word}", "top level"),
        ("architecture: {hiden_size: 3}", "Did you mean 'hidden_size'"),
        ("architecture: {hidden_size: big}", "hidden_size"),
        ("decoding: {num_beam: 3}", "does not support num_beam"),
    ],
)
def test_a_faulty_recipe_is_refused(train, tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    result = train("--recipe", tmp_path / "recipe.yaml")
    assert result.status == 2 and message in result.err


def test_flags_win_over_the_recipe_and_reach_the_right_stage():
    flags = read_flags(["--learning-rate", "0.1", "--per-device-train-batch-size", "3", "--bf16"])
    settings = resolved(recipe="gpc-coco", **flags)
    assert (settings.xe["learning_rate"], settings.rl["learning_rate"], settings.image_size) == (0.1, 1e-5, 450)
    for stage in (settings.xe, settings.rl):
        assert stage["bf16"] and stage["per_device_train_batch_size"] == 3 and "batch_size" not in stage


@pytest.mark.parametrize("name", [*RECIPES, "lstm", "mlaic", "transformer"])
def test_every_recipe_runs(captioner, shapes_folder, tiny_backbone, tmp_path, name):
    flags = ["--recipe", name, "--backbone", tiny_backbone, "--image-size", 32, "--max-steps", 1, "--batch-size", 2]
    result = captioner(
        "train",
        "--data",
        shapes_folder,
        "--output-dir",
        tmp_path,
        *flags,
        "--eval-strategy",
        "no",
        "--save-strategy",
        "no",
    )
    assert result.status == 0, result.err
    assert [stage["steps"] for stage in record(tmp_path)["stages"]] == [1] * len(
        resolved(recipe=name, backbone="any").stages
    )


@pytest.mark.parametrize(
    ("flags", "tasks", "notice"),
    [
        ([], {"tags"}, "no object labels, so that task is off"),
        (["--objects", "nouns", "--tokenizer", "subword"], {"tags", "objects"}, "model-labelled"),
        (["--objects", "nouns", "--no-syntax"], {"objects"}, "backbone stays frozen"),
    ],
)
@pytest.mark.on_cpu
def test_mlaic_says_which_tasks_it_learns(train, captioner, shapes_folder, shapes, tmp_path, flags, tasks, notice):
    result = train("--objective", "scst", *flags, kind="mlaic")
    assert result.status == 0 and notice in result.err
    assert record(tmp_path / "model")["run"].keys() & {"tags", "objects"} == tasks
    if "objects" in tasks:
        assert {"circle", "square", "triangle"} <= set(pipeline(tmp_path / "model").model.config.object_names)
    scores = json.loads(
        captioner("evaluate", "--model", tmp_path / "model", "--data", shapes_folder, "--json", "--metrics", "bleu").out
    )
    assert ("tag_accuracy" in scores) == ("tags" in tasks)
    assert (
        captioner(
            "caption", "--model", tmp_path / "model", "--explain", tmp_path / "why", shapes["test"][0]["file"]
        ).status
        == 0
    )
    assert [path.read_bytes()[:4] for path in (tmp_path / "why").iterdir()] == [b"\x89PNG"]


def test_other_languages_are_trained_on_and_written_back(train, captioner, edited_shapes, shapes, tmp_path):
    data = edited_shapes(
        lambda row: row | {"captions": ["一个红色的圆。" if "red" in row["captions"][0] else "两个图形。"]}
    )
    assert train("--xe-epochs", 30, "--eval-strategy", "steps", "--eval-steps", 90, data=data).status == 0
    assert pipeline(tmp_path / "model")(shapes["test"][0])[0]["generated_text"] in ("一个红色的圆", "两个图形")
    assert record(tmp_path / "model")["stages"][0]["validation"]["metrics"]["cider_d"] > 0


def test_clips_are_trained_on_and_captioned(train, captioner, shapes, tmp_path):
    folder = tmp_path / "clips"
    folder.mkdir()
    for row in shapes["test"]:
        first = Image.open(row["file"])
        first.save(
            folder / f"{row['id'][:-4]}.gif", save_all=True, append_images=[first.rotate(turn) for turn in (5, 10)]
        )
        (folder / f"{row['id'][:-4]}.txt").write_text(row["captions"][0])
    assert train("--num-frames", 3, data=folder).status == 0
    evaluated = tmp_path / "held-out.jsonl"
    captioner("evaluate", "--model", tmp_path / "model", "--data", folder, "--metrics", "bleu", "--per-item", evaluated)
    rows = [json.loads(line) for line in evaluated.read_text().splitlines()]
    assert len(rows) == 2
    for row in rows:
        assert pipeline(tmp_path / "model")(folder / row["id"]) == [{"generated_text": row["caption"]}]


def test_a_split_without_captions_gives_predictions_for_the_server(
    captioner, tiny_model_folder, edited_shapes, tmp_path
):
    data = edited_shapes(lambda row: row | {"captions": []} if row["split"] == "test" else row)
    flags = ["evaluate", "--model", tiny_model_folder, "--data", data, "--split", "test"]
    assert "--write-predictions" in captioner(*flags).err
    assert captioner(*flags, "--write-predictions", tmp_path / "results.json").status == 0
    assert [list(entry) for entry in json.loads((tmp_path / "results.json").read_text())] == [
        ["image_id", "caption"]
    ] * 8
    assert "exists" in captioner(*flags, "--write-predictions", tmp_path / "results.json").err


@pytest.mark.parametrize("flags", [[], ["--captions-per-image", 1, "--train-inputs", 30, "--seed", 3]])
def test_train_and_evaluate_give_one_score_on_few_inputs(train, captioner, shapes_folder, tmp_path, flags):
    trained = train("--objective", "xe", "--xe-epochs", 12, *flags)
    command = ["evaluate", "--model", tmp_path / "model", "--data", shapes_folder, "--split", "validation"]
    evaluated = captioner(*command, "--metrics", "cider_d", "--json")
    expected = record(tmp_path / "model")["stages"][0]["validation"]["metrics"]["cider_d"]
    assert expected > 0 and json.loads(evaluated.out)["cider_d"] == pytest.approx(expected, abs=0.01)
    assert "of the training captions" in trained.out and "of the training captions" in evaluated.out


def test_init_shows_its_own_stages_and_a_command_that_works(captioner, tiny_model_folder, shapes_folder, tmp_path):
    table = shutil.copy(shapes_folder / "metadata.jsonl", tmp_path / "my captions.jsonl")
    flags = ["--data", table, "--media", shapes_folder, "--init", tiny_model_folder, "--max-steps", 1]
    result = captioner("train", *flags, "--objective", "scst", "--output-dir", tmp_path / "model")
    assert [line.split()[0] for line in result.out.splitlines()[:3]] == ["validation", "SCST", "decoding:"]
    assert captioner(*shlex.split(result.err.splitlines()[-1])[1:], "--metrics", "bleu").status == 0


@pytest.mark.parametrize(
    "text", ["decoding: {num_beams: five}", "architecture: {hidden_size: big}", "xe: {warmup_steps: soon}", "rl: 3"]
)
def test_a_wrong_type_in_a_recipe_is_refused_before_the_data_is_read(captioner, tmp_path, text):
    (tmp_path / "r.yaml").write_text(text)
    result = captioner("train", "--data", "absent", "--recipe", tmp_path / "r.yaml", "--output-dir", tmp_path / "m")
    assert result.status == 2 and "absent" not in result.err and not (tmp_path / "m").exists()


def test_it_trains_on_two_views_of_each_input(train, captioner, edited_shapes, tmp_path):
    data = edited_shapes(lambda row: row | {"file_name": [row["file_name"]] * 2})
    assert train("--objective", "xe", data=data).status == 0
    flags = ["--model", tmp_path / "model", "--data", data, "--write-predictions", tmp_path / "p.json"]
    scoring = ["--metrics", "rouge_l", "--json"]
    evaluated = json.loads(captioner("evaluate", *flags, *scoring).out)
    scored = json.loads(captioner("score", "--predictions", tmp_path / "p.json", "--references", data, *scoring).out)
    assert (evaluated["count"], evaluated["rouge_l"]) == (8, scored["rouge_l"])


def test_rl_says_when_the_length_penalty_leaves_no_reward(train, edited_shapes):
    data = edited_shapes(lambda row: row | {"captions": [" ".join(row["captions"] * 15)]})
    assert "--reward rouge_l" in train("--max-steps", 1, data=data).err


def test_mlaics_skip_and_consensus_yield_to_a_saved_model_the_paper_and_the_user(make_model, tmp_path):
    make_model("mlaic", ["a dog"]).save_pretrained(tmp_path)
    new, saved = resolved(model="mlaic"), resolved(init=tmp_path)
    assert new.architecture["feature_skip"] and new.architecture["repeat_bias"]
    assert saved.architecture == saved.decoding == {}
    paper = resolved(recipe="mlaic-coco")
    assert (paper.architecture["feature_skip"], paper.architecture["feature_scale"]) == (False, 1)
    assert "consensus_samples" not in paper.decoding
    assert resolved(model="mlaic", decoding={"num_beams": 1}).decoding == {"num_beams": 1, "length_penalty": 0.7}


@pytest.mark.parametrize("kind", ["mlaic", "transformer"])
def test_the_grid_is_the_backbones_own(captioner, shapes_folder, small, tmp_path, kind):
    flags = ["--data", shapes_folder, "--output-dir", tmp_path, "--objective", "xe", "--max-steps", 1]
    assert captioner("train", *flags, *small(kind)).status == 0
    assert json.loads((tmp_path / "config.json").read_text())["grid_size"] == 3  # 24 pixels, at a stride of 8

"""What `captioner caption` writes is read back as a model's, and is resumed only by that model."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch

import captioner as api
from dataset_scripts import load_captions

OUTPUTS = {"p": "--sidecar", "o.csv": "--output=o.csv", "o.jsonl": "--output=o.jsonl"}


@pytest.fixture
def caption(captioner, tiny_model_folder, shapes, tmp_path, monkeypatch):
    """Runs the command in a folder that has three pictures in `p`."""
    monkeypatch.chdir(tmp_path)
    Path("p").mkdir()
    for name, file in zip("abc", shapes["test"]["file"][:], strict=False):
        shutil.copy(file, f"p/{name}.png")

    def run(*words, model=tiny_model_folder, status=0):
        result = captioner("caption", "--model", model, *words)
        assert result.status == status, result.err
        return result

    return run


@pytest.fixture
def other_model(tiny_model_folder, tmp_path):
    weights = shutil.copytree(tiny_model_folder, tmp_path / "other") / "model.safetensors"
    tensors = safetensors.torch.load(weights.read_bytes())
    next(tensor for tensor in tensors.values() if tensor.ndim == 2)[0, 0] += 0.01
    safetensors.torch.save_file(tensors, weights, {"format": "pt"})
    return weights.parent


def counts(source, **options):
    """For each picture, how many captions are a person's and how many a model's."""
    rows = load_captions(source, **options)["train"]
    return [(len(row["captions"]), len(row.get("model_captions", []))) for row in rows]


def correct(source):
    """Changes the first caption of the first picture."""
    file = Path("p/a.txt" if source == "p" else source)
    start = {"p": "", "o.csv": '.png","', "o.jsonl": '"caption": "'}[source]
    file.write_text(file.read_text().replace(start, start + "in truth ", 1))


def files():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


@pytest.mark.parametrize("source", OUTPUTS)
@pytest.mark.parametrize(("flags", "count"), [([], 1), (["--num-captions=3", "--confidence"], 3)])
def test_captions_are_the_models_until_a_person_changes_them(source, flags, count, caption):
    caption("p", OUTPUTS[source], *flags)
    assert counts(source) == [(0, count)] * 3
    correct(source)
    # JSON Lines holds the best of several captions twice.
    left = count if source == "o.jsonl" and flags else count - 1
    assert counts(source) == [(1, left), (0, count), (0, count)]
    assert load_captions(source)["train"][0]["captions"][0].startswith("in truth")


def test_printed_json_is_marked_and_returned_records_are_not(caption, tiny_model_folder):
    Path("printed.jsonl").write_text(printed := caption("p", "--json").out)
    assert counts("printed.jsonl") == [(0, 1)] * 3
    records = api.caption("p", model=tiny_model_folder, json=True)
    assert f"{records!r}\n" == printed and set(records[0]) == {"file", "caption"}


@pytest.mark.parametrize("source", OUTPUTS)
def test_no_command_scores_against_them(source, caption, captioner, tiny_model_folder, small):
    Path("printed.jsonl").write_text(caption("p", OUTPUTS[source], "--json").out)
    for words in (
        ["evaluate", "--model", tiny_model_folder, "--data", source, "--split", "train"],
        ["score", "--predictions", "printed.jsonl", "--references", source],
    ):
        result = captioner(*words)
        assert result.status == 2 and result.err.count("a model wrote 3 of the captions") == 1, result.err
    trained = captioner("train", "--data", source, "--output-dir", "model", *small(), "--objective", "xe")
    assert trained.status == 0 and "(3 model-labelled)" in trained.err and "nothing is validated" in trained.err


@pytest.mark.parametrize("source", ["o.csv", "o.jsonl"])
def test_a_marked_table_is_still_predictions(source, caption, captioner):
    printed = caption("p", "--json", "--confidence", OUTPUTS[source]).out.splitlines()
    Path("truth.json").write_text(json.dumps({one["file"]: one["caption"] for one in map(json.loads, printed)}))
    result = captioner("score", "--predictions", source, "--references", "truth.json", "--metrics=rouge_l", "--json")
    assert json.loads(result.out)["rouge_l"] == 100


def test_a_table_survives_sorting_and_a_workbook(caption):
    import openpyxl

    caption("p", "--output=o.csv")
    correct("o.csv")
    header, *rows = csv.reader(Path("o.csv").read_text().splitlines())
    book = openpyxl.Workbook()
    for row in (header, *reversed(rows)):
        book.active.append(row[::-1])
    book.save("sorted.xlsx")
    assert counts("sorted.xlsx") == [(0, 1), (0, 1), (1, 0)]


def test_sidecars_stay_plain_and_their_marks_travel_with_the_folder(caption, tmp_path):
    lines = caption("p/a.png", "--num-captions=2").out.splitlines()
    caption(tmp_path / "p", "--sidecar", "--num-captions=2")
    assert Path("p/a.txt").read_text().splitlines() == [line.split("\t")[1] for line in lines]
    (hidden,) = Path("p").glob(".*")
    assert not {"/", "."} & set(hidden.read_text())
    shutil.copytree("p", "copy")
    correct("p")
    assert counts("copy") == [(0, 2)] * 3
    assert counts("p", text_files="whole") == [(1, 0), (0, 1), (0, 1)]


def test_a_folder_of_frames_has_a_mark_too(caption):
    Path("clips").mkdir()
    caption(Path("p").rename("clips/one"), "--frames", "--sidecar")
    assert counts("clips") == [(0, 1)]


def test_no_sidecar_is_written_before_its_mark(caption):
    Path("p/.model_marks.jsonl").mkdir()
    assert "cannot be written" in caption("p", "--sidecar", status=2).err
    assert not list(Path("p").glob("*.txt"))


def test_marks_cut_at_any_point_are_resumed(caption):
    caption("p/a.png", "--sidecar")
    marks = Path("p/.model_marks.jsonl")
    line = marks.read_bytes()
    for length in (1, 40, len(line) - 2, len(line) - 1):
        marks.write_bytes(line + line[:length])
        caption("p", "--sidecar", "--resume")
        assert counts("p") == [(0, 1)] * 3
        Path("p/b.txt").unlink()
        Path("p/c.txt").unlink()


@pytest.mark.parametrize("source", OUTPUTS)
def test_only_the_same_weights_resume(source, caption, other_model, tiny_model_folder):
    caption("p/a.png", OUTPUTS[source])
    before = files()
    for inputs in ("p", "p/a.png"):
        result = caption(inputs, OUTPUTS[source], "--resume", "--json", model=other_model, status=2)
        assert "another model or prompt wrote it" in result.err and not result.out and files() == before
    moved = shutil.copytree(tiny_model_folder, "moved")
    Path("moved/calibration.safetensors").unlink()
    assert "1 of 3" in caption("p", OUTPUTS[source], "--resume", "--dtype=bfloat16", model=moved).err
    assert counts(source) == [(0, 1)] * 3


@pytest.mark.parametrize("source", OUTPUTS)
def test_what_a_person_corrected_or_a_run_replaced_does_not_block(source, caption, other_model):
    caption("p/a.png", OUTPUTS[source])
    correct(source)
    caption("p", OUTPUTS[source], "--resume", model=other_model)
    assert counts(source) == [(1, 0), (0, 1), (0, 1)]
    caption("p", OUTPUTS[source], "--overwrite")
    assert "3 of 3" in caption("p", OUTPUTS[source], "--resume").err


def test_another_prompt_is_another_model(caption, stock_folder):
    flags, model = ["--output=o.csv", "--max-new-tokens=2"], stock_folder("chat")
    caption("p/a.png", *flags, model=model)
    assert "another model or prompt" in caption("p", *flags, "--resume", "--prompt=Why?", model=model, status=2).err
    caption("p", *flags, "--resume", "--prompt=Describe this picture in one short sentence.", model=model)


def test_a_hub_id_resumes_what_its_folder_began(caption, tiny_model_folder, python, tmp_path):
    caption("p/a.png", "--output=o.csv")
    cached, commit = tmp_path / "hub/models--owner--name", "0" * 40
    shutil.copytree(tiny_model_folder, cached / "snapshots" / commit)
    (absent := cached / ".no_exist" / commit).mkdir(parents=True)  # As a download notes what a model lacks.
    for name in ("text_bridge.safetensors", "tag_dictionary.safetensors"):
        (absent / name).touch()
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    words = ["-m", "caption_cli", "caption", "p", "--model=owner/name", "--output=o.csv", "--resume"]
    result = python(*words, HF_HUB_CACHE=str(cached.parent))
    assert result.returncode == 0 and "1 of 3" in result.stderr, result.stderr


@pytest.mark.parametrize(
    ("source", "flags", "content"),
    [
        ("o.csv", [], 'file,caption\n"p/a.png","an old,\none"\n"p/b.p'),
        ("o.csv", ["--confidence"], 'file,caption,confidence\n"p/a.png","an old,\none",0.5\n'),
        ("o.jsonl", [], '{"file": "p/a.png", "caption": "an old,\\none"}\n'),
    ],
)
def test_a_table_from_before_the_marks_resumes_with_them(source, flags, content, caption):
    Path(source).write_text(content)
    Path(source).chmod(0o600)
    mode = Path(source).stat().st_mode
    caption("p/a.png", "p/b.png", OUTPUTS[source], "--resume", *flags)
    caption("p", OUTPUTS[source], "--resume", *flags)
    assert counts(source) == [(1, 0), (0, 1), (0, 1)] and Path(source).stat().st_mode == mode
    assert load_captions(source)["train"][0]["captions"] == ["an old,\none"]
    if source == "o.csv":
        assert len({len(row) for row in csv.reader(Path(source).read_text().splitlines(keepends=True))}) == 1


@pytest.mark.parametrize("kind", ["probability", "ranking"])
def test_the_kind_of_confidence_is_said_and_stored(kind, caption, monkeypatch):
    monkeypatch.setattr("modeling_captioning.confidence.Calibration.kind", property(lambda self: kind))
    result = caption("p/a.png", "--confidence", "--num-captions=2", "--json", "--output=o.csv")
    record, (row,) = json.loads(result.out), csv.DictReader(Path("o.csv").read_text().splitlines())
    assert {one["confidence_kind"] for one in (record, *record["candidates"], row)} == {kind}
    assert f"The confidence is a {kind}" in result.err and ("--calibrate" in result.err) == (kind == "ranking")

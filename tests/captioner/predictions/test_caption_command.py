"""The command's own work, with a stand-in model that names a picture's colour. The last tests use a real one."""

import csv
import errno
import io
import json
import os
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import ANY

import pytest
import torch
from PIL import Image

from caption_cli.main import main
from captioner import captioning
from modeling_captioning.media import read_frames

COLOURS = {(255, 0, 0): "red", (0, 255, 0): "lime", (0, 0, 255): "blue"}


class ColourNamer:
    def __init__(self):
        self.model = SimpleNamespace(
            description=dict,
            files={},
            decoding=lambda: {"num_beams": 1},
            device=torch.device("cpu"),
            details=[],
            has_frozen_features=False,
        )
        self.processor = SimpleNamespace(context_columns=None, feature_size=None, prompt=None)
        self.batches, self.seen, self.most_alive, self.wording, self.stop_after = [], [], 0, "{}", None

    def preprocess(self, file):
        frames = read_frames(file["file"] if isinstance(file, dict) else file, 2)
        self.seen.append(weakref.ref(frames[0]))
        self.most_alive = max(self.most_alive, sum(frame() is not None for frame in self.seen))
        return frames

    def __call__(self, inputs, num_return_sequences=1, **options):
        if len(self.batches) == self.stop_after:
            raise KeyboardInterrupt
        self.batches.append(len(inputs))
        names = [" then ".join(COLOURS[frame.getpixel((0, 0))] for frame in frames) for frames in inputs]
        ranks = range(num_return_sequences)
        return [
            [{"generated_text": self.wording.format(name) + "!" * rank, "score": -0.5 - rank} for rank in ranks]
            for name in names
        ]


def paint(name, colour="red"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8), colour).save(name, "PNG")


def text(name):
    return Path(name).read_bytes().decode("utf-8", "surrogateescape")


def rows(name, **dialect):
    return list(csv.reader(io.StringIO(text(name), newline=""), **dialect))


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, colour in {"p/2.png": "red", "p/10.JPG": "lime", "p/sub/é.png": "blue", "p/.hidden/x.png": "red"}.items():
        paint(name, colour)
    Path("p/notes.md").touch()
    Path("p/._2.png").touch()


@pytest.fixture
def pipe(photos, monkeypatch):
    namer = ColourNamer()
    monkeypatch.setattr(captioning, "load_pipeline", lambda args: namer)
    return namer


@pytest.fixture
def run(capsys):
    def command(*words, status=0):
        capsys.readouterr()
        assert main(["caption", *map(str, words)]) == status
        return capsys.readouterr()

    return command


def test_folders_are_walked_in_natural_order_and_each_file_once(pipe, run):
    Path("p/sub/loop").symlink_to(Path("p").resolve())
    result = run("p", "./p/sub/../2.png", "--batch-size", 2)
    assert result.out == "p/2.png\tred\np/10.JPG\tlime\np/sub/é.png\tblue\n"
    assert "3/3" in result.err
    assert pipe.batches == [2, 1]
    assert run("p", "--no-subfolders").out == "p/2.png\tred\np/10.JPG\tlime\n"


def test_a_folder_of_frames_is_one_clip(pipe, run):
    record = json.loads(run("p", "--frames", "--json", "--sidecar").out)
    assert record == {"file": "p", "caption": "red then lime", "model_mark": ANY}
    assert text("p.txt") == "red then lime\n"


def test_bad_inputs_are_named_and_the_rest_captioned(pipe, run):
    Path("p/3.gif").write_bytes(b"<html>")
    Path("empty").mkdir()
    result = run("gone.jpg", "p", "empty", "--json", "--batch-size", 3, status=2)
    assert [json.loads(line)["caption"] for line in result.out.splitlines()] == ["red", "lime", "blue"]
    for message in ("gone.jpg: the file does not", "p/3.gif: it is an HTML", "empty: the folder holds no", "3 of the"):
        assert message in result.err
    assert pipe.batches == [3]


def test_decoded_files_do_not_pile_up(pipe, run):
    for number in range(60):
        paint(f"many/{number}.png")
    assert len(run("many", "--batch-size", 4).out.splitlines()) == 60
    assert pipe.most_alive <= 13  # The last batch, this one, and those that are read ahead.


def test_the_best_captions_in_each_format(pipe, run):
    ranked = [{"caption": "red", "score": -0.5}, {"caption": "red!", "score": -1.5}]
    assert run("p/2.png", "--num-captions", 2).out == "p/2.png\tred\t-0.5000\np/2.png\tred!\t-1.5000\n"
    assert run("p/2.png", "--num-captions", 2, "--output", "new/o.jsonl", "--sidecar").out == ""
    record = json.loads(text("new/o.jsonl"))
    assert record == {"file": "p/2.png", **ranked[0], "candidates": ranked, "model_mark": ANY}
    assert text("p/2.txt") == "red\nred!\n"
    run("p/2.png", "--num-captions", 2, "--output", "o.csv")
    header = "file,caption,score,caption_2,score_2,model_mark"
    assert text("o.csv") == f'{header}\n"p/2.png","red",-0.5,"red!",-1.5,"{record["model_mark"]}"\n'


@pytest.mark.parametrize("wording", ["={}", "+{}", "-{}", "@{}", "\t={}", " ={}", "＝{}", "a;={}", "a\n={}", 'a;"={}'])
def test_csv_text_cannot_become_a_formula(wording, pipe, run):
    pipe.wording = wording
    paint("=1+1.png")
    paint("a;=2.png")
    run("=1+1.png", "a;=2.png", "--output", "o.csv")
    assert Path(rows("o.csv")[1][0]).is_file()
    assert rows("o.csv")[1][1].replace("'", "") == wording.format("red")
    for delimiter in ",;\t":
        assert not any(
            cell.strip().startswith(tuple("=+-@＝")) for row in rows("o.csv", delimiter=delimiter) for cell in row
        )
    assert "2 of 2 files are done" in run("=1+1.png", "a;=2.png", "--output", "o.csv", "--resume").err


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
def test_odd_names_and_captions_keep_one_line_a_file(pipe, run):
    name = os.fsdecode(b"caf\xe9\n\x1b[0m.png")
    paint(name)
    pipe.wording = "红\u2028{}\n"
    assert run(name).out == "caf\\udce9\\n\\x1b[0m.png\t红\\u2028red\\n\n"
    (line,) = run(name, "--json").out.splitlines()
    assert json.loads(line) == {"file": name, "caption": "红\u2028red\n", "model_mark": ANY}
    for output in ("o.csv", "o.jsonl"):
        run(name, "--output", output)
        assert "1 of 1" in run(name, "--output", output, "--resume").err


def test_json_stays_valid_on_an_ascii_terminal(pipe, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert main(["caption", "p/sub", "--json"]) == 0
    assert json.loads(sys.stdout.buffer.getvalue())["file"] == "p/sub/é.png"


@pytest.mark.parametrize(("flags", "target"), [("--output=o.csv", "o.csv"), ("--sidecar", "p/10.txt")])
def test_nothing_is_overwritten_unasked(flags, target, pipe, run):
    Path(target).write_bytes(b"mine")
    assert f"{target}: it exists" in run("p", flags, status=2).err
    assert (text(target), pipe.batches) == ("mine", [])
    run("p", flags, "--overwrite")
    assert "lime" in text(target)
    assert "mine" not in text(target)


def test_a_run_that_cannot_start_keeps_the_old_table(photos, run):
    Path("o.csv").write_bytes(b"mine")
    run("p", "--model", "./p/sub", "--output=o.csv", "--overwrite", status=2)
    assert text("o.csv") == "mine"


def test_resuming_keeps_existing_sidecars(pipe, run):
    Path("p/10.txt").write_bytes(b"mine")
    run("p", "--sidecar", "--resume")
    assert [text(f"p/{name}.txt") for name in ("2", "10", "sub/é")] == ["red\n", "mine", "blue\n"]
    assert pipe.batches == [2]


def test_any_kind_of_caption_file_is_an_existing_one_and_an_empty_one_is_filled(pipe, run):
    mine = {"p/2.caption": "mine", "p/10.JPG.txt": "mine too"}
    for name, content in (mine | {"p/sub/é.caption": "\ufeff\r\n"}).items():
        Path(name).write_text(content, encoding="utf-8")
    assert "it exists, as do 1 more" in run("p", "--sidecar", status=2).err
    run("p", "--sidecar", "--resume")
    assert [text(name) for name in (*mine, "p/sub/é.caption")] == ["mine", "mine too", "blue\n"]
    assert list(Path("p").rglob("*.txt")) == [Path("p/10.JPG.txt")]
    run("p", "--sidecar", "--caption-extension", ".tags")
    assert (text("p/2.tags"), text("p/2.caption")) == ("red\n", "mine")
    assert "no text file's" in run("p", "--sidecar", "--caption-extension", ".png", "--overwrite", status=2).err


def test_thumbnails_and_masks_get_no_caption_unless_they_are_named(pipe, run):
    paint("p/@eaDir/2.png/SYNOPHOTO_THUMB_M.png"), paint("p/2-masklabel.png")
    result = run("p")
    assert len(result.out.splitlines()) == 3 and "passed over 2" in result.err
    assert len(run("p/@eaDir", "p/2-masklabel.png").out.splitlines()) == 2


def test_a_full_disk_names_the_table_and_the_way_on(pipe, run, monkeypatch):
    opened = Path.open

    def full(path, mode="r", *args, **options):
        if mode == "ab" and path.exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        return opened(path, mode, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", full)
        message = run("p", "--output", "o.jsonl", status=2).err
    assert "o.jsonl: it cannot be written (No space" in message and "--resume" in message
    run("p", "--output", "o.jsonl", "--resume")
    assert [json.loads(line)["caption"] for line in text("o.jsonl").splitlines()] == ["red", "lime", "blue"]


def test_sidecars_that_would_collide_are_refused(pipe, run):
    paint("p/2.gif")
    assert "is also the output for p/2.gif" in run("p", "--sidecar", "--overwrite", status=2).err
    paint("picture.txt")
    assert "is also an input" in run("picture.txt", "--sidecar", "--overwrite", status=2).err
    assert "beside a URL" in run("http://", "--sidecar", status=2).err
    assert pipe.batches == []


def test_an_interrupted_run_resumes_under_another_spelling(pipe, run):
    pipe.stop_after = 1
    run("p", "--output=o.jsonl", "--batch-size=2", status=130)
    pipe.stop_after = None
    run(Path("p").resolve(), "--output=o.jsonl", "--resume")
    assert [json.loads(line)["caption"] for line in text("o.jsonl").splitlines()] == ["red", "lime", "blue"]
    assert pipe.batches == [2, 1]


@pytest.mark.parametrize("output", ["o.jsonl", "o.csv"])
@pytest.mark.parametrize("flags", [[], ["--num-captions=1"]])
def test_a_table_cut_at_any_byte_resumes_to_the_same_table(output, flags, pipe, run):
    pipe.wording = "红,\n{}"
    files = ["p/2.png", "p/sub/é.png", "--output", output, *flags]
    run(*files)
    whole = Path(output).read_bytes()
    for length in range(len(whole)):
        Path(output).write_bytes(whole[:length])
        run(*files, "--resume")
        assert Path(output).read_bytes().rstrip() == whole.rstrip(), whole[:length]


def test_a_table_that_a_spreadsheet_saved_again_resumes(pipe, run):
    Path("o.csv").write_bytes(b"\xef\xbb\xbffile,caption\r\n\r\np/2.png,corrected")
    run("p", "--no-subfolders", "--output=o.csv", "--resume")
    assert rows("o.csv")[2:] == [["p/2.png", "corrected", ""], ["p/10.JPG", "lime", ANY]]


@pytest.mark.parametrize(
    ("output", "content"),
    [
        ("o.csv", "name,price\n"),
        ("o.csv", 'file,caption\n"a.png","open\n"b.png","shut"\n'),
        ("o.csv", "file,caption\na.png,b,c\n"),
        ("o.jsonl", "my notes"),
        ("o.jsonl", '{"file": "a", "caption": "b"}\r' * 2),
        ("o.jsonl", '{"id": 1}\n'),
        ("o.jsonl", '{"file": "a", "caption": "b", "candidates": []}\n'),
    ],
)
def test_another_table_is_not_resumed(output, content, pipe, run):
    Path(output).write_bytes(content.encode("utf-8"))
    assert "cannot be resumed" in run("p", "--output", output, "--resume", status=2).err
    assert text(output) == content


@pytest.mark.parametrize(
    "flag", ["--resume", "--num-captions=0", "--num-captions=3", "--output=o.xlsx", "--batch-size=0"]
)
def test_impossible_flags(flag, photos, run):
    assert flag.partition("=")[0] in run("p", flag, "--num-beams=2", status=2).err


def test_explanations_get_names_of_their_own(pipe, run, monkeypatch):
    assert "this model has neither" in run("p", "--explain", "p/maps", status=2).err
    pipe.model.details = ["return_attention"]
    monkeypatch.setattr("captioner.predictions.outputs.draw_explanation", lambda frames, result: frames[0])
    paint("p/sub/2.png", "blue")
    run("p", "--explain", "p/maps")
    drawn = sorted(Path("p/maps").glob("2-*.png"))
    assert {COLOURS[Image.open(file).getpixel((0, 0))] for file in drawn} == {"red", "blue"}
    assert "it exists" in run("p", "--explain", "p/maps", status=2).err
    drawn[0].unlink()
    assert "3 of 4" in run("p", "--explain", "p/maps", "--resume").err
    assert len(list(Path("p/maps").iterdir())) == 4


def test_an_explanation_is_of_the_caption_that_was_sampled(photos, run, make_model, monkeypatch):
    make_model("mlaic", ["a red kite", "two dogs in the park"]).save_pretrained("model")
    drawn = []

    def draw(frames, result):
        drawn.append(result["generated_text"])
        return Image.new("RGB", (1, 1))

    monkeypatch.setattr("captioner.predictions.outputs.draw_explanation", draw)
    lines = run("p", "--model", "model", "--do-sample", "--explain", "maps", "--json").out.splitlines()
    assert drawn == [json.loads(line)["caption"] for line in lines] and len(set(drawn)) > 1


def test_a_real_model_gives_the_pipelines_captions(photos, run, tiny_model_folder, gif, write_video, numbered):
    from captioner.predictions.pipelines import pipeline

    Path("p/clip.gif").write_bytes(gif((1, 1), [{"rows": [[1]]}, {"rows": [[3]]}]))
    write_video("p/clip.mp4", numbered(9))
    records = [json.loads(line) for line in run("p", "--model", tiny_model_folder, "--json").out.splitlines()]
    pipe = pipeline(tiny_model_folder)
    assert len(records) == 5
    assert all(record["caption"] == pipe(record["file"])[0]["generated_text"] for record in records)


def test_a_real_model_widens_its_beam_for_more_captions(photos, run, tiny_model_folder):
    record = json.loads(run("p/2.png", "--model", tiny_model_folder, "--json", "--num-captions=6").out)
    scores = [candidate["score"] for candidate in record["candidates"]]
    assert len({candidate["caption"] for candidate in record["candidates"]}) == 6
    assert scores == sorted(scores, reverse=True)

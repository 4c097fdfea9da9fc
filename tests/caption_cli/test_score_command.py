import json
import subprocess
import sys

import pytest

from caption_cli.main import main
from caption_metrics import score
from captioner.predictions.reading import read_predictions, write_predictions

METRICS = ["bleu", "rouge_l", "cider_d"]
# Reports heavy imports, and any file opened for writing, as a read-only install would refuse it.
WATCHED_RUN = """
import os, sys
written = []
WRITING = os.O_WRONLY | os.O_RDWR
sys.addaudithook(lambda event, args: event == "open" and args[2] & WRITING and written.append(args[0]))
from caption_cli.main import main
status = main(sys.argv[1:])
print(status, written, [name for name in ("torch", "transformers", "datasets", "evaluate") if name in sys.modules])
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, corpus, without_java):
    monkeypatch.chdir(tmp_path)
    write("refs.json", dict(zip(["42", "7", "100"], corpus[1], strict=True)))
    write_predictions("p.json", ["42", "7", "100"], corpus[0])
    return tmp_path


@pytest.fixture
def run(capsys):
    def run(*flags, predictions="p.json", references="refs.json", status=0):
        """What it prints as JSON and its notices; or, for a failure, its message."""
        inputs = ["--predictions", predictions] if predictions else []
        actual = main(["score", *inputs, "--references", references, "--json", *flags])
        out, err = capsys.readouterr()
        assert actual == status, err
        return err if status else (json.loads(out), err)

    return run


def write(name, content, encoding="utf-8"):
    with open(name, "w", encoding=encoding, newline="") as file:  # noqa: PTH123
        file.write(content if isinstance(content, str) else json.dumps(content))
    return name


def records(*names):
    return write("p.json", [{"image_id": name, "caption": "a dog"} for name in names])


def split_references(**splits):
    rows = [
        {"file_name": name, "caption": f"a dog {number}", "split": split}
        for split, names in splits.items()
        for number, name in enumerate(names)
    ]
    write("refs.json", rows)


LAYOUTS = {
    "COCO results": '[{{"id": 1, "image_id": 100, "caption": "{2}"}}, {{"id": 2, "image_id": "42", "caption": "{0}"}},'
    ' {{"id": 3, "image_id": 7.0, "caption": "{1}"}}]',
    "mapping": '{{"42": "{0}", "7": ["{1}"], "100": [{{"caption": "{2}"}}]}}',
    "captioner caption": '{{"file": "x/COCO_val2014_000000000042.jpg", "caption": "{0}"}}\n'
    '{{"file": "000000000007.jpg", "caption": "{1}"}}\n{{"file": "x/100.jpg", "caption": "{2}"}}\n',
    "CSV": "Image ID;Caption\r\n42;{0}\r\n\r\n7;{1}\r\n100;{2}\r\n",
    "TSV with no header": "42\t{0}\n7\t{1}\n100\t{2}\n",
    "truth beside the prediction": "id,caption,prediction\n42,x,{0}\n7,y,{1}\n100,z,{2}\n",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_gives_the_same_scores(run, corpus, layout, encoding):
    result, notices = run(predictions=write("p.txt", layout.format(*corpus[0]), encoding))
    assert result.pop("diagnostics")["distinct"] == 100
    assert result == score(*corpus, METRICS)
    assert "METEOR is left out" in notices


def test_the_published_scores(run, real_data):
    data = real_data("metric-checks")
    predictions, references = data / "captions_val2014_fakecap_results.json", data / "fakecap_raw_references.json"
    result, _ = run(predictions=str(predictions), references=str(references))
    assert (round(result["cider_d"], 1), round(result["bleu_4"], 1), result["count"]) == (60.0, 19.1, 1000)


def test_it_imports_nothing_heavy_and_writes_nothing():
    command = [sys.executable, "-B", "-c", WATCHED_RUN, "score", "--predictions", "p.json", "--references", "refs.json"]
    lines = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout.splitlines()
    assert lines[0].startswith("BLEU-1")
    assert lines[-1] == "0 [] []"


def test_a_subset_is_scored_with_its_count_and_the_rest_named(run):
    result, notices = run(predictions=records(42, 100))
    assert (result["count"], result["missing_predictions"]) == (2, 1)
    assert "2 of 3 items. These have no prediction: 7." in notices


def test_unknown_and_repeated_ids_are_named_together(run):
    message = run(predictions=records(42, "42", 5, "007"), status=2)
    assert "p.json has ids that the references lack: 5, 007." in message
    assert "repeated ids: 42." in message


def test_an_empty_prediction_scores_zero(run):
    result, notices = run(predictions=write("p.csv", "id,caption\n42,\n7,\n"))
    assert (result["cider_d"], result["bleu_1"], result["count"]) == (0, 0, 2)
    assert "empty, and score 0: 42, 7" in notices


def test_paths_find_their_items_but_never_a_namesake(run):
    split_references(test=["cats/1.jpg", "dogs/1.jpg", "café.jpg", "2.jpg"])
    assert run(predictions=records("/mnt/cats/1.jpg", "dogs\\1.jpg", "new/cafe\u0301.jpg", "2"))[0]["count"] == 4
    assert "fit several items: 1.jpg (cats/1.jpg, dogs/1.jpg)" in run(predictions=records("1.jpg"), status=2)
    assert "lack: birds/1.jpg, 2.png." in run(predictions=records("birds/1.jpg", "2.png"), status=2)


def test_splits(run):
    split_references(train=["a.jpg", "b.jpg"], val=["c.jpg", "d.jpg"], test=["e.jpg"])
    write("p.json", {"c.jpg": "a dog 0", "d.jpg": "a cat", "e.jpg": "a dog"})
    result, notices = run("--split", "val")
    assert (result["count"], result["diagnostics"]["copied"]) == (2, 50)
    assert "outside the split validation are left out: 1" in notices
    assert "span the splits validation and test" in run()[1]
    assert "no item with captions in the split train" in run("--split", "train", status=2)
    assert "choose from train, validation, test" in run("--split", "later", status=2)


def test_one_image_alone_scores_with_stored_frequencies(run):
    records(42)
    result, notices = run()
    assert result["cider_d"] == 0
    assert "--document-frequencies" in notices
    assert run("--save-document-frequencies", "df", predictions=None)[0]["count"] == 3
    assert run("--document-frequencies", "df")[0]["cider_d"] > 0
    assert "--overwrite" in run("--save-document-frequencies", "df", predictions=None, status=2)


def test_a_paired_test(run, corpus, capsys):
    write_predictions("b.jsonl", ["100", "7", "42"], corpus[0])
    expected = score(*corpus, METRICS, baseline=corpus[0][::-1], intervals=True)
    result, _ = run("--baseline", "b.jsonl", "--intervals")
    assert (result["comparison"], result["intervals"]) == (expected["comparison"], expected["intervals"])
    main(["score", "--predictions", "p.json", "--references", "refs.json", "--baseline", "b.jsonl"])
    assert f"{expected['comparison']['cider_d']['difference']:+.1f}" in capsys.readouterr().out.splitlines()[6]
    assert "b.json lacks 7, 100" in run("--baseline", write("b.json", {"42": "a"}), status=2)


def test_per_item_scores_never_replace_a_file_unasked(run, corpus, folder):
    run("--per-item", "out/items.jsonl", "--metrics", "cider_d")
    rows = [json.loads(line) for line in (folder / "out/items.jsonl").read_text(encoding="utf-8").splitlines()]
    scores = score(*corpus, "cider_d", per_item=True)["per_item"]["cider_d"]
    assert [tuple(row.values()) for row in rows] == list(zip(["42", "7", "100"], corpus[0], scores, strict=True))
    assert "--overwrite" in run("--per-item", "out/items.jsonl", status=2)
    assert run("--per-item", "out/items.jsonl", "--overwrite")[0]["count"] == 3
    assert "also an input" in run("--per-item", "refs.json", "--overwrite", status=2)
    assert "cannot write" in run("--per-item", "p.json/items.jsonl", status=2)


def test_the_tokenizer_follows_the_script_and_encoding_spares_utf8(run):
    write("refs.csv", "file,caption\na.jpg,一只狗在跑\nb.jpg,两只猫\n", "gb18030")
    write("p.csv", "file,caption\na.jpg,一只狗在跑\nb.jpg,两只猫\n")
    result, _ = run("--encoding", "gb18030", predictions="p.csv", references="refs.csv")
    assert result["rouge_l"] == 100
    assert "tokenizer:characters" in result["signature"]


def test_columns_can_be_named(run):
    write("p.csv", "nr,greedy,beam\n42,a dog,a cat\n7,two cats,no\n")
    assert "nr, greedy, beam with --prediction-id-column" in run(predictions="p.csv", status=2)
    flags = "--prediction-id-column", "nr", "--prediction-column"
    greedy, beam = (run(*flags, column, predictions="p.csv")[0]["rouge_l"] for column in ("greedy", "beam"))
    assert greedy > beam


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[]", "holds no predictions"),
        ('[{"image_id": 42, "caption": "a"', "not valid JSON"),
        ('[{"image_id": 42, "caption": ["a", "b"]}]', "record 1: 42 has 2 captions"),
        ('[{"image_id": 42, "caption": "a"}, {"image_id": 7}]', "record 2: 7 has no 'caption'"),
        ('[{"image_id": null, "caption": "a"}]', "'image_id' is empty"),
        (json.dumps([{"image_id": 42, "caption": "a" * 10_001}]), "limit of 10,000"),
    ],
    ids=range(6),
)
def test_bad_predictions_are_refused(run, content, message):
    error = run(predictions=write("p.json", content), status=2)
    assert "p.json" in error
    assert message in error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--metrics", "meteor"], "METEOR is unavailable"),
        (["--metrics", "spice"], "unknown metric"),
        (["--confidence", "95"], "0.95"),
        (["--document-frequencies", "absent"], "absent: no such file"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_read(run, flags, message):
    assert message in run(*flags, references="./absent.json", status=2)


@pytest.mark.parametrize("name", ["out.json", "out.jsonl"])
@pytest.mark.parametrize("ids", [["42", "7"], ["007", "7"], ["é.jpg", "1e5"]])
def test_written_predictions_read_back(folder, name, ids):
    captions = ['a "dog"\u2028runs\nfast', "狗"]
    write_predictions(name, ids, captions)
    assert read_predictions(folder / name) == list(zip(ids, captions, strict=True))


def test_the_coco_tools_accept_written_predictions():
    coco = pytest.importorskip("pycocotools.coco").COCO()
    coco.dataset = {"info": {}, "images": [{"id": number} for number in (42, 7, 100)]}
    coco.createIndex()
    assert coco.loadRes("p.json").imgToAnns[7][0]["caption"] == "Two cats sleep on a bed"

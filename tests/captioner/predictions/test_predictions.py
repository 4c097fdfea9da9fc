"""`score` reads the model's captions and no others, and whatever the commands write is read back."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from captioner.predictions.outputs import Written
from captioner.predictions.reading import read_predictions, write_predictions
from captioner.predictions.tables import open_table
from captioner.predictions.user_files import UserFile
from dataset_scripts.readers.annotations import read_annotations
from dataset_scripts.tables.table import text_cell, unguarded

TRUE = {"a.jpg": "a dog runs on grass", "b.jpg": "two cats sleep in bed"}
GENERATED = {"a.jpg": "a dog sits on sand", "b.jpg": "two cats play in snow"}  # Three of five words: ROUGE-L 60.


@pytest.fixture
def score(captioner, tmp_path):
    def run(columns, *flags, references=TRUE):
        rows = [{"image": name, **{column: cells[name] for column, cells in columns.items()}} for name in references]
        (tmp_path / "p.json").write_text(json.dumps(rows))
        (tmp_path / "r.json").write_text(json.dumps(references))
        files = ["--predictions", tmp_path / "p.json", "--references", tmp_path / "r.json"]
        result = captioner("score", *files, "--metrics", "rouge_l", "--json", *flags)
        result.rouge_l = None if result.status else json.loads(result.out)["rouge_l"]
        return result

    return run


@pytest.mark.parametrize("name", ["blip_caption", "model", "response"])
def test_a_column_beside_caption_may_be_the_models(score, name):
    columns = {"caption": TRUE, name: GENERATED}
    refused = score(columns)
    assert refused.status == 2 and "Choose with --prediction-column" in refused.err
    assert score(columns, "--prediction-column", name).rouge_l == pytest.approx(60)


@pytest.mark.parametrize(
    "columns",
    [
        {"caption": TRUE, "prediction": GENERATED},
        {"ground_truth": TRUE, "caption": GENERATED},
        {"text": dict.fromkeys(TRUE, "Describe this image."), "output": GENERATED},
    ],
)
def test_it_says_which_columns_it_read(score, columns):
    result = score(columns)
    assert result.rouge_l == pytest.approx(60)
    assert f"predictions from column {list(columns)[1]!r}" in result.err and "references from column" in result.err


def test_predictions_that_equal_the_references_are_questioned(score):
    assert "2 of 2 predictions are the same as one of their references" in score({"caption": TRUE}).err
    assert "the same as" not in score({"caption": GENERATED}).err


@pytest.mark.parametrize("flags", [[], ["--language", "tr"], ["--language", "tr", "--scoring-tokenizer", "words"]])
def test_turkish_case(score, flags):
    references = {"a.jpg": "Irmak kıyısında İKİ kız", "b.jpg": "İstanbul'da ILIK bir yağmur"}
    lower = {"a.jpg": "ırmak kıyısında iki kız", "b.jpg": "istanbul'da ılık bir yağmur"}
    assert score({"caption": lower}, *flags, references=references).rouge_l == pytest.approx(100)


def test_a_turkish_model_writes_turkish_lower_case(make_model):
    processor = make_model("lstm", ["Irmak kıyısında İki kız"]).processor
    assert {"ırmak", "iki"} <= processor.tokenizer.get_vocab().keys()


def test_a_chinese_caption_among_english_ones_is_cut_into_characters(score):
    english = {f"{number}.jpg": f"a dog runs on the grass near house {number}" for number in range(9)}
    result = score({"caption": english | {"z.jpg": "一只猫在跑"}}, references=english | {"z.jpg": "一只狗在跑"})
    assert result.rouge_l == pytest.approx((9 * 100 + 80) / 10)


PIECES = ["a dog", "two", " ", "=", "+", "-", "@", "'", '"', ",", ";", "\t", "\n", "é", "狗", "007", "NA", "#"]
CAPTIONS = st.lists(st.sampled_from(PIECES), max_size=5).map(lambda pieces: ("".join(pieces) + " runs").strip())
FILES = st.lists(st.sampled_from(["a.jpg", "b c.png", "x/é.jpg", "007.jpg", "a,b.jpg"]), min_size=1, unique=True)


@given(FILES, st.data(), st.sampled_from(["csv", "jsonl"]), st.sampled_from([None, 1, 3]))
def test_a_table_of_captions_is_read_back_as_predictions_and_as_data(tmp_path_factory, files, data, kind, count):
    captions = st.lists(CAPTIONS, min_size=count or 1, max_size=count or 1)
    written = {file: [f"{text} {file[0]}" for text in data.draw(captions)] for file in files}
    path = tmp_path_factory.mktemp("tables") / f"captions.{kind}"
    table = open_table(UserFile(path), count, confidence=False, resume=False)
    for file, texts in written.items():
        candidates = [{"caption": text, "score": -1.5} for text in texts]
        record = {**candidates[0], "candidates": candidates} if count else {"caption": texts[0]}
        table.write(Written({"file": file, **record}, model="0" * 12))
    assert read_predictions(path) == [(file, texts[0]) for file, texts in written.items()]
    assert {item.id: item.model_captions for item in read_annotations(path).splits["train"]} == written


@given(st.text("'\"\t; =a", max_size=8))
@example("a;\t=b")
def test_the_guard_against_formulas_comes_off_exactly(text):
    assert unguarded(text_cell(text)) == text


@given(st.dictionaries(st.sampled_from(["42", "007", "a.jpg", "=1.jpg"]), CAPTIONS, min_size=1), st.booleans())
def test_written_predictions_are_read_back(tmp_path_factory, written, in_lines):
    path = tmp_path_factory.mktemp("predictions") / ("p.jsonl" if in_lines else "p.json")
    write_predictions(path, list(written), list(written.values()))
    assert read_predictions(path) == list(written.items())


def test_scores_of_each_item_are_read_back_as_predictions(score, tmp_path):
    score({"caption": GENERATED}, "--per-item", tmp_path / "items.jsonl")
    assert read_predictions(tmp_path / "items.jsonl") == list(GENERATED.items())


def test_files_that_share_a_name_are_told_apart_by_their_folders(captioner, tmp_path):
    references = {f"case{number}/front.png": f"scan {number} is clear" for number in range(200)}
    (tmp_path / "r.json").write_text(json.dumps(references))
    write_predictions(tmp_path / "p.json", [f"/mnt/scans/{name}" for name in references], list(references.values()))
    files = ["--predictions", tmp_path / "p.json", "--references", tmp_path / "r.json"]
    assert json.loads(captioner("score", *files, "--metrics", "rouge_l", "--json").out)["rouge_l"] == 100

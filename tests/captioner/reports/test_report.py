import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from caption_metrics import score
from captioner.reports.answers import answers
from captioner.reports.charts import _kept_epoch
from captioner.reports.findings import Findings, estimate
from captioner.reports.page import _worst_and_best
from captioner.reports.tables import shown
from captioner.studies.folder import StudyFolder
from captioner.studies.grid import Cell
from tests.paths import RELEASED


@pytest.fixture(scope="module")
def report(finished_study, tmp_path_factory):
    from caption_cli.main import main

    folder = tmp_path_factory.mktemp("report")
    assert main(["report", str(finished_study), "--output-dir", str(folder)]) == 0
    return folder


def rows_of(path):
    return list(csv.DictReader(path.open(encoding="utf-8", newline="")))


def test_the_page_alone_shows_everything_and_text_stays_text(report, browser, hostile, tmp_path):
    browser.get(shutil.copy(report / "report.html", tmp_path / "alone.html").as_uri())

    def texts(selector):
        return [element.get_property("textContent") for element in browser.find_elements("css selector", selector)]

    assert browser.title == "Captioning report: <i>shapes"
    assert texts("h1 + #answer p")[0].startswith("Going from 1 caption per input to 2 buys")
    assert texts("#decoding") == ["beam 3, length penalty 0.7"]
    assert hostile in texts(".reference") and all(name.startswith('="><u>') for name in texts(".id"))
    label, caption = (browser.find_element("css selector", name).rect for name in (".by span", ".caption"))
    assert label["y"] + label["height"] <= caption["y"] + 1
    assert not texts("script, u, i, link, iframe") and {"Best", "Worst"} <= set(texts("h3"))
    pictures = browser.find_elements("css selector", "img")
    assert len(texts("img.chart")) == 4 and len(pictures) >= 12
    assert all(picture.get_property("naturalWidth") for picture in pictures)
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert not browser.get_log("browser")
    browser.set_window_size(500, 800)
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_the_tables_hold_the_scorers_figures(report, finished_study):
    folder = StudyFolder(finished_study)
    references, table = folder.scored_inputs()["references"], rows_of(report / "scores.csv")
    assert len(table) == 6

    def mean(objective, captions, name):
        found = [
            score(folder.outcome(Cell(objective, captions, seed))["captions"], references, ["bleu", "cider_d"])
            for seed in (1, 2)
        ]
        return np.mean([scores[name] for scores in found])

    for row in table:
        objective, captions = row["Objective"].lower(), {"1 caption": 1, "all captions": None}[row["Captions"]]
        cider = mean(objective, captions, "cider_d")
        assert float(row["CIDEr-D, low"]) <= float(row["CIDEr-D"]) == pytest.approx(cider)
        assert float(row["BLEU-4"]) == pytest.approx(mean(objective, captions, "bleu_4"))
        assert float(row["Against XE"] or 0) == pytest.approx(cider - mean("xe", captions, "cider_d"), abs=1e-9)
    assert all(row["Input"].startswith("'=") for row in rows_of(report / "captions.csv"))
    assert {file.stem for file in report.glob("*.png") if Image.open(file).width > 600} == {
        *("scores", "rewards", "variance", "curves")
    }


def test_intervals_follow_both_kinds_of_noise():
    generator = np.random.default_rng(0)
    by_input, by_seed = generator.normal(size=(1, 400)), generator.normal(size=(40, 1))
    for values, error in [(by_input, by_input.std() / 20), (by_seed + 0 * by_input, by_seed.std() / 40**0.5)]:
        found = estimate(values)
        assert found.high - found.low == pytest.approx(2 * 1.96 * error, rel=0.07)
    shifted = by_input - by_input.mean() + 1.96 * by_input.std() / 20
    assert estimate(shifted).p_value == pytest.approx(0.05, abs=0.015) and estimate(np.zeros((2, 9))).p_value == 1


def test_the_answer_is_what_the_scores_say():
    references = [[f"thing{row} on the mat{row}"] for row in range(30)]

    def result(right, per_input, validation):
        captions = [own[0] if row < right else "nothing" for row, own in enumerate(references)]
        return {
            "captions": captions,
            "validation": validation,
            "inputs": 10,
            "training_captions": 10 * per_input,
            "step": 0,
        }

    outcomes = {
        Cell("xe", 1, 1): result(6, 1, 2.0),
        Cell("gpc", 1, 1): result(7, 1, 1.0),
        Cell("xe", None, 1): result(24, 5, 1.0),
        Cell("xe", None, 2): "failed",
    }
    first, second, scope, same = answers(Findings("data", "test", "ptb", {"references": references}, outcomes))
    assert first.startswith("Going from 1 caption per input to 5 buys +600.0") and "+150.0 for each added" in first
    assert first.endswith("This rests on 30 test inputs and 1 seed, which is too little to rely on.")
    assert "GPC does not clearly differ from XE: +33.3" in second
    assert "holds for 10 training inputs" in scope and "GPC never beat its start, so it is the same model" in same


def test_one_input_is_singular():
    result = {"captions": ["a dog"], "validation": 1.0, "inputs": 1, "training_captions": 1, "step": 1}
    text = " ".join(answers(Findings("data", "test", "ptb", {"references": [["a dog"]]}, {Cell("xe", 1, 1): result})))
    assert "1 test input and" in text and "1 training input." in text


def test_small_numbers_have_no_exponent():
    assert shown(2.1234e-05, "Learning rate") == shown(2.1234e-05, "Gradient's variance") == "0.0000212"
    assert shown(2.1234e-05, "BLEU-4") == "0.0"


def test_a_perfect_caption_is_never_among_the_worst():
    references, scores = [["A dog."], ["A cat."], ["A cow."], ["A hen."]], np.array([500.0, 400.0, 0.0, 450.0])
    found = _worst_and_best(scores, ["a dog", "a cat", "a pig", "a hen"], references)
    assert found == {"Worst": [2], "Best": [0, 3]}
    assert _worst_and_best(scores, ["a dog", "a cat", "a cow", "a hen"], references)["Worst"] == []


def test_a_single_run_with_and_without_its_data(captioner, shapes_folder, small, tmp_path):
    data, run = shutil.copytree(shapes_folder, tmp_path / "data"), tmp_path / "run"
    captioner("train", "--data", data, "--output-dir", run, *small(), "--baseline", "leave-one-out")
    assert captioner("report", run).out == f"{tmp_path / 'run-report/report.html'}\n"
    assert [row["Stage"] for row in rows_of(tmp_path / "run-report/stages.csv")] == ["XE", "Leave-one-out"]
    page = (tmp_path / "run-report/report.html").read_text()
    assert "This run learnt from 48 inputs" in page and "Every cell" not in page
    assert [file.name for file in (tmp_path / "run-report").glob("*.png")] == ["curves.png"]

    result = captioner("report", run, "--data", data, "--noise-batches", 1)
    assert result.status == 0, result.err
    evaluated = captioner("evaluate", "--model", run, "--data", data, "--json", "--metrics", "cider_d").out
    assert float(rows_of(tmp_path / "run-report/scores.csv")[1]["CIDEr-D"]) == pytest.approx(
        json.loads(evaluated)["cider_d"]
    )
    assert len(list((tmp_path / "run-report").glob("*.png"))) == 4


def test_a_study_that_has_moved_without_its_pictures_still_reports(captioner, finished_study, tmp_path):
    moved = shutil.copytree(finished_study, tmp_path / "moved", ignore=shutil.ignore_patterns("model"))
    (moved / "inputs.json").write_text((moved / "inputs.json").read_text().replace("<i>shapes", "gone"))
    assert captioner("report", moved).status == 0
    assert "The file cannot be read" in (moved / "report/report.html").read_text()


def test_what_is_no_study_or_no_report_is_refused(captioner, finished_study, tmp_path):
    assert "neither a study nor a finished run" in captioner("report", tmp_path).err
    (tmp_path / "scores.csv").write_text("mine")
    assert "not a report" in captioner("report", finished_study, "--output-dir", tmp_path).err
    assert (tmp_path / "scores.csv").read_text() == "mine"
    (tmp_path / "study.json").write_text('{"format_version": 99}')
    assert "Upgrade" in captioner("report", tmp_path).err


def test_a_study_of_format_1_still_opens(captioner, tmp_path):
    assert captioner("report", RELEASED / "v1-study-0.1", "--output-dir", tmp_path).status == 0
    assert [round(float(row["CIDEr-D"]), 1) for row in rows_of(tmp_path / "scores.csv")] == [33.2, 38.1, 128.0, 128.0]
    assert len(list(tmp_path.glob("*.png"))) == 4


def test_rls_curve_starts_where_xe_was_best():
    assert _kept_epoch({"curves": {"eval_cider_d": [[0, 1.0], [1, 9.0], [4, 2.0]]}, "step": 10, "steps": 40}) == 1

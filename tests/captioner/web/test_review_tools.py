"""The review page's training, grid, find and replace, and saving."""

import os
import random
import shutil
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

import captioner
from captioner.web.review_advisor import Advisor
from captioner.web.review_answers import Answers, Caption, Change
from captioner.web.review_tools import as_text_files, undo
from captioner.web.review_training import Training
from captioner.web.reviewing import _inputs, review_app
from dataset_scripts.readers.items import ReadOptions
from tests.paths import ROOT


def press(browser, selector):
    browser.find_element("css selector", selector).click()


def text_of(browser, name):
    return browser.find_element("id", name).text


def captions(review, name):
    return review.answers.captions(review.index[name])


def test_the_grid_is_least_sure_first_and_saves_who_wrote_what(
    review, review_photos, tiny_model_folder, browser, wait_for
):
    wait_for(lambda: review("GET", "/api/grid").json["ready"] == 5)
    names = ["<u>c.png", "d.png", "e.png", "f.png", "clip.gif"]
    found = captioner.pipeline(tiny_model_folder)([str(review_photos / name) for name in names], return_confidence=True)
    best = {name: own[0] for name, own in zip(names, found, strict=True)}

    def open_grid():
        browser.get(review.url)
        wait_for(lambda: text_of(browser, "advice"))
        press(browser, "[value=grid]")
        return wait_for(lambda: browser.find_elements("css selector", "#cells li"))

    cells = open_grid()
    shown = [cell.find_element("tag name", "label").text for cell in cells]
    sureness = [round(best[name]["confidence"], 4) for name in shown]
    assert sorted(shown) == sorted(names) and sureness == sorted(sureness)
    cells[0].find_element("tag name", "textarea").send_keys(", in the sun")
    cells = open_grid()  # What was typed is still there.
    cells[1].find_element("tag name", "input").click()
    press(browser, "#accept")
    wait_for(lambda: text_of(browser, "message") == "Saved 5 answers.")
    texts = [best[name]["generated_text"] for name in shown]
    expected = [[(f"{texts[0]}, in the sun", False)], [], *([(text, True)] for text in texts[2:])]
    assert [captions(review, name) for name in shown] == expected


def test_replacing_is_previewed_and_can_be_undone_even_after_a_restart(review, browser, wait_for):
    review.answers.save_all([Change(review.index["d.png"], 0, [Caption("one stone", True)])])
    before = {name: captions(review, name) for name in review.index}
    browser.get(review.url)
    press(browser, "[value=replace]")
    browser.find_element("id", "replacement").send_keys(r"<i>\1")
    browser.find_element("id", "find").send_keys("one")
    wait_for(lambda: "2 pictures" in text_of(browser, "matches") and r"<i>\1 stone" in text_of(browser, "changes"))
    assert captions(review, "d.png") == before["d.png"]
    press(browser, "#replace-all")
    wait_for(browser.find_element("id", "undo").is_displayed)
    assert captions(review, "d.png") == [(r"<i>\1 stone", True)] and captions(review, "a.png")[1] == (
        r"a fine <i>\1",
        False,
    )

    shutil.copyfile(review.log, later := review.log.with_name("later.review.jsonl"))
    with Answers(review.answers.items, later) as answers:
        assert undo(answers) == {"count": 2, "kept": 0}
        assert {name: answers.captions(index) for name, index in review.index.items()} == before
    review.answers.save_all([Change(review.index["d.png"], 2, [Caption("changed since", False)])])
    press(browser, "#undo")
    wait_for(
        lambda: (
            text_of(browser, "message")
            == "Restored the captions of 1 picture. 1 picture had been changed since, and stayed so."
        )
    )
    assert (captions(review, "a.png"), captions(review, "d.png")) == (before["a.png"], [("changed since", False)])


@pytest.mark.parametrize("kind", ["table", "text", "xmp"])
def test_what_is_saved_reads_back_with_its_authors(kind, review, review_photos):
    answered = {"d.png": Caption("=mine, ü", False), "e.png": Caption("a model's", True)}
    review.answers.save_all([Change(review.index[name], 0, [caption]) for name, caption in answered.items()])
    (review_photos / "captions.csv").unlink()
    if kind == "table":
        (review_photos / "captions.csv").write_bytes(review("GET", "/captions.csv").content)
    else:
        assert review("POST", f"/api/save/{kind}").json == {"written": 4}
        changed = review_photos / ("b.txt" if kind == "text" else "b.png.xmp")
        changed.write_text(changed.read_text().replace("a box", "a crate"))
        assert review("POST", f"/api/save/{kind}").json == {"written": 3, "kept": 1}
        assert review("POST", f"/api/save/{kind}?overwrite=true").json == {"written": 4}
        assert review("POST", f"/api/save/{kind}", Origin="http://other.example").status == 403
    rows = {
        row["id"]: (row["captions"], row["model_captions"]) for row in captioner.load_captions(review_photos)["train"]
    }
    assert [rows[name] for name in ("b.png", *answered)] == [(["a box"], []), (["=mine, ü"], []), ([], ["a model's"])]


@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_answers_text_files_and_restarts_leaves_the_last_answers(seed, review_photos, tmp_path):
    (review_photos / "captions.csv").unlink()
    (review_photos / "a.txt").write_text("one\n")
    chance, log, left = random.Random(seed), tmp_path / "x.review.jsonl", {"a.png": {"one"}, "b.png": set()}
    for _ in range(8):
        with Answers(_inputs([str(review_photos)], {}), log) as answers:
            numbers = {item.id: index for index, item in enumerate(answers.items)}
            assert {name: {text for text, _ in answers.captions(numbers[name])} for name in left} == left
            for name in chance.choices([*left, None], k=5):
                if name is None:
                    as_text_files(answers, chance.random() < 0.5, ReadOptions())
                    continue
                texts = chance.sample(["one", "two", "three"], chance.randrange(3))
                captions = [Caption(text, by_model=text == "three") for text in texts]
                answers.save_all([Change(numbers[name], answers.revision(numbers[name]), captions)])
                left[name] = set(texts)


def test_a_description_keeps_its_paragraphs(review_photos, tmp_path):
    (review_photos / "captions.csv").unlink()
    (review_photos / "a.txt").write_text(description := "A kite.\n\nIt is red.\n")
    with Answers(_inputs([str(review_photos)], {"text_files": "whole"}), tmp_path / "x.review.jsonl") as answers:
        as_text_files(answers, True, ReadOptions(text_files="whole"))
    assert (review_photos / "a.txt").read_text() == description


# Python runs this as it starts. It holds the training at its third step, until that has been told to stop.
HOLDS_A_STEP = """
import itertools, pathlib, signal, time
from torch.optim.optimizer import register_optimizer_step_post_hook

def hold(*_, steps=itertools.count(1)):
    if next(steps) == 3:
        pathlib.Path("held").touch()
        deadline = time.monotonic() + 60
        while not signal.getsignal(signal.SIGTERM).__self__.received and time.monotonic() < deadline:
            time.sleep(0.05)

register_optimizer_step_post_hook(hold)
"""


@pytest.mark.usefixtures("quick_polling")
def test_training_can_be_stopped_outlives_the_server_and_gives_the_suggestions(
    shapes, tiny_model_folder, tiny_backbone, run_app, browser, tmp_path, monkeypatch, wait_for
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "site").mkdir()
    (hook := tmp_path / "site" / "sitecustomize.py").write_text(HOLDS_A_STEP)
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}{os.pathsep}{hook.parent}")
    # As on Windows, where a signal from another process cannot be handled.
    monkeypatch.setattr(psutil.Process, "send_signal", lambda process, _: process.kill())
    (photos := tmp_path / "photos").mkdir()
    for number, file in enumerate(shapes["train"]["file"][:18]):
        shutil.copyfile(file, photos / f"holiday-{number}.png")
    settings = {
        "data": ["photos"],
        "backbone": tiny_backbone,
        "objective": "xe",
        "max_steps": 30,
        "learning_rate": 0.03,
    }
    settings |= {"architecture": {"embedding_size": 12, "hidden_size": 16}}

    def files_that_name_a_picture():
        files = filter(Path.is_file, (tmp_path / "my-captioner").rglob("*"))
        names = (b"holiday-", b"\x89PNG", b"JFIF", b"base64,", b".review.jsonl", os.fsencode(tmp_path))
        return [(file.name, name) for file in files for name in names if name in file.read_bytes()]

    def open_review(stack):
        answers = stack.enter_context(Answers(_inputs(["photos"], {}), tmp_path / "photos.review.jsonl"))
        training = Training(answers, settings)
        advisor = stack.enter_context(Advisor(answers, captioner.pipeline(tiny_model_folder), {}, training))
        stack.callback((ask := run_app(review_app(answers, advisor, str, training, ReadOptions()))).stop)
        browser.get(ask.url)
        return answers

    with ExitStack() as stack:
        answers = open_review(stack)
        wait_for(lambda: "You have 0" in text_of(browser, "advice"))
        assert not browser.find_element("id", "train").is_enabled()
        answers.save_all([Change(index, 0, [Caption("my own words", False)]) for index in range(12)])
        wait_for(browser.find_element("id", "train").is_enabled)
        press(browser, "#train")
        wait_for(lambda: "Training my-captioner" in text_of(browser, "advice") and (tmp_path / "held").exists(), 180)
        press(browser, "#stop")
        wait_for(lambda: "stopped before" in text_of(browser, "advice"))
        assert [one.name for one in tmp_path.glob("my-captioner/checkpoints/*/checkpoint-*")] == ["checkpoint-3"]
        assert not files_that_name_a_picture()
        hook.unlink()
        press(browser, "#resume")
        wait_for(lambda: "Training my" in text_of(browser, "advice"))
    with ExitStack() as stack:
        log = open_review(stack).workplace / "training.log"
        wait_for(lambda: text_of(browser, "advice") == "The suggestions come from my-captioner.", 180)
        assert "checkpoint-3" in log.read_text() and not files_that_name_a_picture()
        assert "learnt from nothing" in text_of(browser, "headline")
        wait_for(lambda: text_of(browser, "suggestions").startswith("my own words"))
        press(browser, "#suggestions button")
        press(browser, "#save")
        wait_for(lambda: "You took 1 of 1 unchanged" in text_of(browser, "advice"))

import io
import os
import shlex
import shutil
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import pytest
import torch
from PIL import Image

import captioner as api
from captioner.web.review_advisor import teaching_order
from captioner.web.review_answers import Answers, Caption, Change, usual_log
from captioner.web.reviewing import _inputs
from dataset_scripts import load_captions
from tests.paths import ROOT


@pytest.fixture
def photos(review_photos):
    return review_photos


def test_the_order_gives_each_kind_its_turn_and_puts_known_kinds_last():
    torch.manual_seed(0)
    kinds = torch.tensor([0] * 5 + [1] * 12 + [2] * 8 + [3] * 10)
    vectors = torch.eye(16)[kinds] + 0.05 * torch.randn(35, 16)
    order = teaching_order(vectors, torch.eye(16)[[3]])
    assert sorted(order) == list(range(35)) and kinds[order[:3]].tolist() == [1, 2, 0]


def test_the_first_choices_cover_nearly_as_much_as_the_best_of_all():
    vectors = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
    unit = torch.nn.functional.normalize(vectors - vectors.mean(0))
    covered = {
        chosen: (unit[list(chosen)] @ unit.T).amax(0).clamp(min=0).sum() for chosen in combinations(range(12), 3)
    }
    assert covered[tuple(sorted(teaching_order(vectors, vectors[:0])[:3]))] >= 0.9 * max(covered.values())


def test_only_the_data_sets_pictures_are_served_and_only_to_its_own_page(review):
    assert Image.open(io.BytesIO(review("GET", f"/media/{review.index['clip.gif']}").content)).n_frames > 1
    private = review("GET", f"/media/{review.index['private.png']}")
    assert private.status == 422 and b"secret" not in private.content
    assert {review("GET", path).status for path in ("/media/99", "/media/-1", "/media/..%2Fcaptions.csv")} == {404}
    for headers in ({"Host": "other.example"}, {"Origin": "null"}, {"Sec_Fetch_Site": "cross-site"}):
        assert review("GET", "/media/0", **headers).status == 403
    assert review("GET", "/", Host=f"localhost:{review.port}").status == 200 and not review.log.exists()


def test_a_second_tab_cannot_overwrite_an_answer_unseen(review):
    answer = {"id": "d.png", "revision": 0, "captions": [["the first", False]]}
    path = f"/api/items/{review.index['d.png']}"
    assert review("PUT", path, answer).json["revision"] == 1
    for change, status in [({}, 409), ({"revision": 1, "id": "e.png"}, 409), ({"captions": [["x" * 10**5, 0]]}, 400)]:
        assert review("PUT", path, answer | change).status == status
    assert len(review.log.read_text().splitlines()) == 1
    assert [own["id"] for own in review("GET", "/api/items?search=FIRST+the").json["items"]] == ["d.png"]
    with pytest.raises(FileExistsError, match="another run is writing"), Answers([], review.log):
        pass


def test_half_a_line_from_a_kill_loses_nothing_else(photos, tmp_path):
    items, log = _inputs([str(photos)], {}), tmp_path / "x.review.jsonl"
    for index, text in enumerate(["the first", "the second"], start=2):
        with Answers(items, log) as answers:
            answers.save_all([Change(index, 0, [Caption(text, False)])])
        log.write_bytes(log.read_bytes() + b'{"caption_log": 1, "fi')
    assert load_captions(log)["train"]["captions"][:] == [["the first"], ["the second"]]
    with pytest.raises(ValueError, match="line 1"), Answers(items, photos / "captions.csv"):
        pass


def test_a_log_that_is_edited_during_the_review_is_not_written_over(review):
    answer = {"id": "d.png", "revision": 0, "captions": [["the first", False]]}
    review("PUT", path := f"/api/items/{review.index['d.png']}", answer)
    review.log.write_text(edited := review.log.read_text().replace("the first", "mended in an editor"))
    refusal = review("PUT", path, answer | {"revision": 1})
    assert refusal.status == 507 and "start the review again" in refusal.json["detail"]
    assert review.log.read_text() == edited


def answered(folder, log, **captions):
    with Answers(items := _inputs([str(folder)], {}), log) as answers:
        for index, item in enumerate(items):
            if text := captions.get(Path(item.id).stem):
                answers.save_all([Change(index, answers.revision(index), [Caption(text, False)])])
        return {items[index].id: answers.captions(index)[-1].text for index in answers.entries}, answers.unmatched


def test_the_log_is_readable_and_half_a_character_spoils_nothing(photos, tmp_path):
    log, text = tmp_path / "x.review.jsonl", "قطة 🐈"
    answered(photos, log, d=text)
    line = log.read_bytes()
    log.write_bytes(line + line[: line.index("🐈".encode()) + 2])
    assert answered(photos, log, e="another") == ({"d.png": text, "e.png": "another"}, 0)


def test_answers_follow_their_pictures_through_new_names(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = usual_log(str(photos), [])
    answered(photos, log, d="of d", e="of e", f="of f")
    moved = photos.rename(tmp_path / "holiday")
    for old, new in ["dx", "ed", "xe"]:
        (moved / f"{old}.png").rename(moved / f"{new}.png")
    (moved / "f.png").unlink()
    assert usual_log(str(moved), _inputs([str(moved)], {})) == log
    assert answered(moved, log, d="of e, again") == ({"d.png": "of e, again", "e.png": "of d"}, 1)
    assert usual_log(str(moved), _inputs([str(moved)], {})) == log
    for sources in ([moved, log], [log, moved]):
        found = {Path(row["file"]).name: row["captions"] for row in load_captions(sources)["train"]}
        assert (found["d.png"], found["e.png"]) == (["of e, again"], ["of d"]) and "f.png" not in found


def test_an_edited_picture_keeps_its_answer(photos, tmp_path):
    answered(photos, log := tmp_path / "x.review.jsonl", d="of d")
    Image.open(photos / "d.png").rotate(90).save(photos / "d.png")
    assert answered(photos, log) == ({"d.png": "of d"}, 0)


def test_a_picture_whose_only_caption_is_removed_is_to_do_until_it_is_skipped(review):
    for revision, kind in enumerate(["to_do", "skipped"]):
        review("PUT", f"/api/items/{review.index['b.png']}", {"id": "b.png", "revision": revision, "captions": []})
        lists = {name: review("GET", f"/api/items?filter={name}").json["items"] for name in ("to_do", "skipped")}
        assert [name for name, items in lists.items() if "b.png" in [own["id"] for own in items]] == [kind]


def test_a_whole_review_from_the_keyboard(review, photos, browser, wait_for):
    from selenium.webdriver import Keys

    def text(selector):
        return browser.find_element("css selector", selector).get_property("textContent")

    def press(*keys, until):
        browser.switch_to.active_element.send_keys(*keys)
        wait_for(until)

    def answer(*keys):
        name = text("#name")
        wait_for(lambda: "Looking" not in text("#suggestions"))
        press(*keys, until=lambda: text("#name") != name)
        return name

    before = {file: file.read_bytes() for file in photos.iterdir()}
    browser.get(review.url)
    wait_for(lambda: browser.find_elements("css selector", "#suggestions button, #suggestions .alarm"))
    accepted, typed = answer(Keys.DOWN, Keys.ENTER), answer("a typed one", Keys.ENTER)
    edited, skipped = answer(Keys.DOWN, " today", Keys.ENTER), answer(Keys.ALT, Keys.DOWN)
    press(Keys.ALT, Keys.UP, until=lambda: text("#name") == skipped)
    press(Keys.ALT, Keys.UP, until=lambda: text("#name") == edited)
    press("a second one", until=lambda: True)
    browser.refresh()
    wait_for(lambda: browser.find_element("id", "new").get_property("value") == "a second one")
    press(Keys.SHIFT, Keys.ENTER, until=lambda: "typed 3, accepted 1 and skipped 1" in text("#counts"))

    press(Keys.CONTROL, "k", until=lambda: True)
    press(Keys.SHIFT, Keys.TAB, until=lambda: True)
    press(Keys.DOWN, until=lambda: text("#name") == "a.png")
    assert "May not fit" in text("#captions li") and not browser.find_elements("css selector", "u, #captions img")
    press(Keys.ENTER, until=lambda: True)
    for keys in [(Keys.SHIFT, Keys.TAB), (Keys.SHIFT, Keys.TAB), (Keys.CONTROL, "a")]:
        press(*keys, until=lambda: True)
    press(
        "a mended one",
        Keys.ENTER,
        until=lambda: "Nothing is left" in text("#empty") and "Saved a.png" in text("#message"),
    )

    rows = {row["id"]: row for row in load_captions([photos, review.log])["train"]}
    assert rows["a.png"]["captions"] == ["a fine one", "a mended one"] and rows[typed]["captions"] == ["a typed one"]
    assert rows[accepted]["model_captions"] and not rows[accepted]["captions"] and skipped not in rows
    assert rows[edited]["captions"][0].endswith(" today") and not rows[edited]["model_captions"]
    assert {file: file.read_bytes() for file in photos.iterdir()} == before
    browser.set_window_size(360, 700)
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_a_suggestion_has_a_percentage_only_for_a_probability(confidence_kind, review, browser, wait_for):
    index = review.index["d.png"]
    suggestions = review("GET", f"/api/items/{index}/suggestions").json
    assert {one["confidence_kind"] for one in suggestions} == {
        "probability" if confidence_kind == "probability" else None
    }
    browser.get(f"{review.url}#item={index}")
    shown = wait_for(lambda: browser.find_elements("css selector", "#suggestions button"))
    chances = [f"{one['confidence']:.0%} sure" if confidence_kind == "probability" else "" for one in suggestions]
    expected = [one["text"] + chance for one, chance in zip(suggestions, chances, strict=True)]
    assert [button.get_property("textContent") for button in shown] == expected


def test_from_bare_photos_to_a_model_through_a_kill(
    small, captioner, shapes, tiny_model_folder, client, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my photos").mkdir()
    truth = {Path(shutil.copy(row["file"], "my photos")).name: row["captions"][0] for row in shapes["validation"]}
    command = [sys.executable, "-m", "caption_cli", "review", "--data", "my photos", "--model", tiny_model_folder]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([*command, "--port", "0"], env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            ask = client(int(server.stdout.readline().strip("/\n").rpartition(":")[2]))
            for _ in range(12):
                own = ask("GET", "/api/items?filter=to_do").json["items"][0]
                answer = {"id": own["id"], "revision": 0, "captions": [[truth[own["id"]], False]]}
                assert ask("PUT", f"/api/items/{own['index']}", answer).status == 200
            training = ask("GET", "/api/status").json["command"]
        finally:
            server.kill()
    assert "--init" not in training  # The command's own start is as good as any model of ours.
    result = captioner(*shlex.split(training)[1:], *small(), "--objective", "xe")
    assert result.status == 0 and "with 10 captions; validating on 2" in result.err, result.err
    assert "After XE, 9 inputs that have no caption" in result.err
    assert captioner("caption", "--model", "my-captioner", "my photos").out.count("\n") == 21


def test_bad_data_is_refused_before_the_model_is_loaded(captioner, tiny_model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("captioner.web.reviewing.load_pipeline", lambda args: pytest.fail("It was loaded."))
    result = captioner("review", "--data", tmp_path / "missing.csv", "--model", tiny_model_folder)
    assert result.status == 2 and "missing.csv" in result.err


def test_an_answer_that_is_malformed_or_huge_is_refused(review):
    for captions, status in [("no list", 422), ([["\ud800"]], 422), ([["word " * 100, False]] * 3000, 413)]:
        assert review("PUT", "/api/items/0", {"id": "a.png", "revision": 0, "captions": captions}).status == status
    assert not review.log.exists()


def test_a_chat_model_suggests_is_trained_and_goes_on(
    captioner, stock_folder, shapes, run_app, wait_for, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    chat_model = stock_folder("chat")
    Path("photos").mkdir()
    for file in shapes["train"]["file"][:12]:
        shutil.copy(file, "photos")

    def review(use_the_page, prompt="what is it"):
        monkeypatch.setattr("captioner.web.reviewing.run_until_stopped", lambda app, _: use_the_page(run_app(app)))
        flags = ["--model", chat_model, "--prompt", prompt, "--port", 0]
        result = captioner("review", "--data", "photos", *flags, "--max-new-tokens", 6)
        assert result.status == 0, result.err
        return result.err

    def status(ask):
        return ask("GET", "/api/status").json

    def suggesters(ask):
        return {one["model"] for one in ask("GET", "/api/items/11/suggestions").json}

    def answer_and_train(ask):
        wait_for(lambda: status(ask)["progress"]["ranked"] == 12 and ask("GET", "/api/grid").json["ready"] == 12)
        assert suggesters(ask) == {None}
        for index in range(10):
            answer = ask("GET", f"/api/items/{index}").json | {"captions": [["a red circle", False]]}
            assert ask("PUT", f"/api/items/{index}", answer).status == 200
        assert ask("POST", "/api/training/start").status == 200
        wait_for(lambda: status(ask)["training"]["state"] != "running", 180)
        assert status(ask)["training"]["state"] == "finished"
        goes_on_with_the_trained_model(ask)

    def goes_on_with_the_trained_model(ask):
        wait_for(lambda: status(ask)["model"] == "my-captioner")
        assert suggesters(ask) == {"my-captioner"} and not status(ask)["notices"]

    def keeps_the_model_that_was_asked_for(ask):
        wait_for(lambda: status(ask)["progress"]["ranked"])
        assert suggesters(ask) == {None} and not status(ask)["training"]["suggests"]

    assert f"--init={chat_model} --forget '--prompt=what is it'" in review(answer_and_train)
    trained, start = api.pipeline("my-captioner"), api.pipeline(chat_model)
    assert type(trained.model) is type(start.model) and trained.processor.prompt == "what is it"
    review(goes_on_with_the_trained_model)
    review(keeps_the_model_that_was_asked_for, prompt="another request")

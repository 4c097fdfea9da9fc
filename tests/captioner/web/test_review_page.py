"""In a browser: the page neither loses a word nor gives one to the wrong picture or author."""

import shutil
import threading

import pytest
from selenium.webdriver import ActionChains, Keys

from captioner.web.review_answers import Answers, Caption, Change
from captioner.web.reviewing import _inputs
from dataset_scripts import load_captions

BOX, OLD = "#new", "#captions textarea"
FIELDS = """[...document.querySelectorAll("#cells > li")]
  .filter((cell) => cell.querySelector("label").textContent.trim() === arguments[0])
  .flatMap((cell) => [...cell.querySelectorAll("textarea")])"""


class Page:
    def __init__(self, review, browser, wait_for):
        self.review, self.browser, self.wait_for = review, browser, wait_for

    def open(self, name, place=""):
        self.browser.get("about:blank")
        self.browser.get(f"{self.review.url}#item={self.review.index[name]}{place}")
        self.wait_for(lambda: self.text("#name") == name and self.all("#suggestions button"))

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def text(self, selector):
        return self.browser.execute_script("return document.querySelector(arguments[0]).textContent", selector)

    def values(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((field) => field.value)"
        return self.browser.execute_script(script, selector)

    def press(self, *keys, until=None):
        self.browser.switch_to.active_element.send_keys(*keys)
        if until:
            self.wait_for(lambda: until in self.text("#message"))

    def switch(self, view):
        self.all(f"[value={view}]")[0].click()

    def open_grid(self):
        self.wait_for(lambda: self.review("GET", "/api/grid").json["is_working"] is False)
        self.open("d.png")
        self.switch("grid")
        self.wait_for(lambda: self.all("#cells li"))

    def cell(self, name):
        """The texts in the grid's cell for that picture."""
        return self.browser.execute_script(f"return {FIELDS}.map((field) => field.value)", name)

    def correct(self, name, text):
        self.browser.execute_script(f"return {FIELDS}.at(-1)", name).send_keys(Keys.CONTROL, "a", Keys.NULL, text)

    def click(self, selector, until):
        self.all(selector)[0].click()
        self.wait_for(lambda: until in self.text("#message"))

    def preview(self, find, replacement):
        self.switch("replace")
        for selector, text in [("#replacement", replacement), ("#find", find)]:
            self.all(selector)[0].send_keys(Keys.CONTROL, "a", Keys.NULL, text)
        self.wait_for(lambda: self.all("#replace-all:enabled") and replacement in self.text("#changes"))

    def saved(self, name):
        return self.review.answers.captions(self.review.index[name])


@pytest.fixture
def page(review, browser, wait_for):
    return Page(review, browser, wait_for)


@pytest.fixture
def gate(review, monkeypatch):
    """Saving waits until this is set."""
    is_open, save = threading.Event(), review.answers.save_all
    monkeypatch.setattr(review.answers, "save_all", lambda *answer: is_open.wait(60) and save(*answer))
    yield is_open
    is_open.set()


def test_a_correction_outlasts_two_conflicts_with_its_warning_in_view(page, review, browser):
    index, others = review.index["b.png"], [Caption(f"caption {number}", False) for number in range(9)]
    review.answers.save_all([Change(index, 0, [*others, Caption("a box", False)])])
    browser.set_window_size(1366, 650)
    page.open("b.png")
    page.all(OLD)[-1].send_keys(" mended")
    for revision, kept in enumerate([others, others[:-1]], start=1):
        review.answers.save_all([Change(index, revision, [*kept, Caption(f"change {revision}", False)])])
        page.press(Keys.ENTER)
        page.wait_for(lambda revision=revision: f"change {revision}" in page.values(OLD))
        assert "Not saved" in page.text("#message")
        assert browser.switch_to.active_element.get_property("value") == "caption 8 mended"
        place = browser.execute_script("return document.querySelector('#message').getBoundingClientRect()")
        assert 0 <= place["top"] < place["bottom"] <= browser.execute_script("return innerHeight")
    page.press(Keys.ENTER, until="Saved b.png")
    assert [text for text, _ in page.saved("b.png")][-2:] == ["change 2", "caption 8 mended"]


def test_every_field_has_a_draft_until_it_is_saved(page, browser):
    page.open("b.png")
    page.press("another")
    page.all(OLD)[0].send_keys(" of tea")
    page.press(Keys.ALT, Keys.DOWN, until="kept, but not saved")
    browser.switch_to.new_window("tab")
    page.open("b.png")
    assert page.values(f"{OLD}, {BOX}") == ["a box of tea", "another"] and "not saved" in page.text("#captions")
    page.press(Keys.ENTER, until="Saved b.png")
    page.open("b.png")
    assert page.values(f"{OLD}, {BOX}") == ["a box of tea", "another", ""] and "not saved" not in page.text("#captions")


def test_a_suggestion_never_takes_ones_own_words_for_good_nor_their_credit(page):
    page.open("d.png")
    suggestion = page.text("#suggestions button span")
    page.press("my words", Keys.UP, Keys.DOWN, Keys.DOWN)
    assert page.values(BOX) == ["my words"]
    page.all("#suggestions button")[0].click()
    assert page.values(BOX) == [suggestion]
    page.press(Keys.CONTROL, "z")
    assert page.values(BOX) == ["my words"]
    page.press(Keys.CONTROL, "a")
    page.press(Keys.BACKSPACE, suggestion, Keys.ENTER, until="Saved d.png")
    assert page.saved("d.png") == [(suggestion, False)]


@pytest.mark.usefixtures("quick_polling")
def test_a_doubtful_list_fills_while_it_is_shown_and_a_new_caption_replaces_the_wrong_one(page, review, browser):
    found, review.advisor.doubtful = review.advisor.doubtful, {}
    review.advisor.progress["checked"] = 0
    browser.get(f"{review.url}#filter=doubtful")
    page.wait_for(lambda: "still being checked" in page.text("#empty"))
    review.advisor.doubtful = found
    page.wait_for(lambda: page.text("#name") == "a.png")
    page.all(BOX)[0].send_keys("the right one")
    page.press(Keys.ENTER, until="Saved a.png")
    assert page.saved("a.png") == [("a fine one", False), ("the right one", False)]


def test_what_is_typed_during_a_save_goes_to_the_next_picture(page, gate):
    page.open("d.png")
    page.press("the first", Keys.ENTER, "the sec", until="Saving d.png")
    gate.set()
    page.wait_for(lambda: page.text("#name") != "d.png")
    following = page.text("#name")
    page.press("ond", Keys.ENTER, until=f"Saved {following}")
    assert (page.saved("d.png"), page.saved(following)) == ([("the first", False)], [("the second", False)])


def test_a_stalled_server_gives_a_warning_and_the_text_back(page, gate, browser):
    page.open("d.png")
    browser.execute_script("const real = AbortSignal.timeout; AbortSignal.timeout = () => real.call(AbortSignal, 500)")
    page.press("a caption", Keys.ENTER, until="Not saved")
    assert page.values(BOX) == ["a caption"]


def test_a_failed_step_onwards_does_not_deny_the_save(page, browser):
    page.open("d.png")
    browser.execute_script("const real = fetch; fetch = (to, how) => (how.body ? real(to, how) : Promise.reject())")
    page.press("a caption", Keys.ENTER, until="Saved d.png. The next picture cannot be shown")
    assert page.values(f"{OLD}, {BOX}") == ["a caption", ""]


def test_the_header_searches_captions_from_any_list_and_skips_nothing(page, review):
    page.open("d.png")
    page.all("#search")[0].send_keys("box")
    page.wait_for(lambda: page.text("#name") == "b.png")
    page.open("d.png")
    page.all("#filter")[0].send_keys(Keys.ALT, Keys.DOWN)
    assert not page.text("#message") and not review.log.exists()


def test_cells_that_are_corrected_in_two_tabs_show_both_texts_and_the_second_save_works(page, browser):
    names, first = ["d.png", "e.png"], browser.current_window_handle
    page.open_grid()
    browser.switch_to.new_window("tab")
    second = browser.current_window_handle
    page.open_grid()
    for tab, word in [(second, "mine"), (first, "theirs")]:
        browser.switch_to.window(tab)
        for name in names:
            page.correct(name, f"{word} of {name}")
    page.click("#accept", until="Saved 5 answers")
    others = page.saved("f.png")
    browser.switch_to.window(second)
    page.click("#accept", until="Not saved")
    assert all(name in page.text("#message") for name in names)
    both = [[f"theirs of {name}", f"mine of {name}"] for name in names]
    assert [page.cell(name) for name in names] == both and not page.cell("f.png")
    page.click("#accept", until="Saved 2 answers")
    assert [page.saved(name) for name in names] == [[(text, False) for text in texts] for texts in both]
    assert page.saved("f.png") == others


def test_the_grid_and_one_at_a_time_share_one_draft(page):
    page.open_grid()
    page.correct("d.png", "from the grid")
    page.switch("single")
    page.wait_for(lambda: page.values(BOX) == ["from the grid"], seconds=10)
    page.all(BOX)[0].send_keys(", and more")
    page.switch("grid")
    page.wait_for(lambda: page.cell("d.png") == ["from the grid, and more"])
    page.switch("single")
    page.wait_for(lambda: page.browser.switch_to.active_element.get_attribute("id") == "new")
    page.press(Keys.ENTER, until="Saved d.png")
    page.switch("grid")
    page.wait_for(lambda: not page.cell("d.png"))
    page.click("#accept", until="Saved 4 answers")
    assert page.saved("d.png") == [("from the grid, and more", False)]


def test_a_cell_with_unsaved_words_comes_back_after_another_tab_has_answered(page, review):
    page.open_grid()
    page.correct("e.png", "mine")
    review.answers.save_all([Change(review.index["e.png"], 0, [Caption("theirs", False)])])
    page.open_grid()
    assert page.cell("e.png") == ["theirs", "mine"]
    page.all("#cells textarea")[0].send_keys(Keys.CONTROL, "a", Keys.NULL, Keys.BACKSPACE)
    page.click("#accept", until="Saved 5 answers")
    assert page.saved("e.png") == [("mine", False)]


def test_replacing_and_undoing_leave_the_flags(page, review):
    def flagged():
        page.browser.get("about:blank")
        page.browser.get(f"{review.url}#filter=doubtful")
        page.wait_for(lambda: page.text("#name") or page.text("#empty"))
        rows = page.all("#captions li")
        return [value for value, row in zip(page.values(OLD), rows, strict=True) if "May not fit" in row.text]

    (wrong,) = flagged()
    for find, replacement in [("one", "thing"), ("thing", "object")]:
        page.preview(find, replacement)
        page.click("#replace-all", until="Changed")
        assert flagged() == [wrong.removesuffix("one") + replacement]
    page.switch("replace")
    page.click("#undo", until="Restored")
    assert flagged() == [wrong.removesuffix("one") + "thing"]


def test_a_replacement_is_made_once_and_only_as_it_was_previewed(page, review, browser):
    page.open("b.png")
    page.preview("box", "red box")
    # The pause lets the first click's work end.
    ActionChains(browser).click(page.all("#replace-all")[0]).pause(0.4).click().pause(0.3).perform()
    page.wait_for(lambda: "Changed" in page.text("#message"))
    assert page.saved("b.png") == [("a red box", False)]

    page.preview("box", "big box")
    review.answers.save_all([Change(review.index["d.png"], 0, [Caption("a big box", False)])])
    page.click("#replace-all", until="Another tab has saved")
    page.wait_for(lambda: "2 pictures" in page.text("#matches"))
    assert page.saved("b.png") + page.saved("d.png") == [("a red box", False), ("a big box", False)]


def test_a_second_undo_does_not_take_back_a_part_of_an_earlier_replacement(page, review):
    page.open("b.png")
    for find, replacement, count in [("a", "the", "2 pictures"), ("box", "crate", "1 picture")]:
        page.preview(find, replacement)
        page.click("#replace-all", until=f"Changed the captions of {count}")
    page.wait_for(page.all("#undo")[0].is_displayed)
    page.click("#undo", until="Restored the captions of 1 picture.")
    again = review("POST", "/api/replace/undo")  # As from a second tab.
    assert again.status == 400 and "nothing to undo" in again.json["detail"]
    assert [page.saved("a.png")[1].text, page.saved("b.png")[0].text] == ["the fine one", "the box"]
    page.wait_for(lambda: not page.all("#undo")[0].is_displayed())


@pytest.mark.parametrize(("button", "suffix"), [("#save-text", ".txt"), ("#save-xmp", ".png.xmp")])
def test_captions_are_as_they_were_left_after_writing_files_and_a_restart(button, suffix, page, review, review_photos):
    (review_photos / "captions.csv").unlink()
    first = {"d.png": "a misteak", "e.png": "to be removed", "f.png": "two\nlines"}
    review.answers.save_all([Change(review.index[name], 0, [Caption(text, False)]) for name, text in first.items()])
    page.open("d.png")
    page.switch("saving")
    page.click(button, until="Wrote")
    for name, keys in [("d.png", "no mistake"), ("e.png", Keys.BACKSPACE)]:
        page.open(name)
        page.all(OLD)[0].send_keys(Keys.CONTROL, "a", Keys.NULL, keys)
        page.press(Keys.ENTER, until=f"Saved {name}")

    left = {"d.png": ["no mistake"], "e.png": [], "f.png": ["two\nlines"]}
    shutil.copyfile(review.log, later := review.log.with_name("later.review.jsonl"))
    with Answers(_inputs([str(review_photos)], {}), later) as restarted:
        shown = {item.id: [text for text, _ in restarted.captions(at)] for at, item in enumerate(restarted.items)}
    trained_on = {row["id"]: row["captions"] for row in load_captions([review_photos, later])["train"]}
    assert {name: shown[name] for name in left} == {name: trained_on.get(name, []) for name in left} == left

    # The page brings its own files up to date, and leaves one that a person has changed.
    changed = review_photos / f"b{suffix}"
    changed.write_text(changed.read_text().replace("a box", "typed in an editor"))
    page.switch("saving")
    page.click(button, until="1 picture had a person's text")
    in_files = {row["id"]: row["captions"] for row in load_captions(review_photos)["train"]}
    assert [in_files.get(name, []) for name in ("b.png", "d.png", "e.png")] == [
        ["typed in an editor"],
        ["no mistake"],
        [],
    ]


class TestWithColumnsOfFacts:
    @pytest.fixture
    def review_photos(self, review_photos):
        rows = ["file,caption,colour", "a.png,a red box,Red", "b.png,a blue box,Blue", "d.png,,Green"]
        (review_photos / "captions.csv").write_text("\n".join(rows))
        return review_photos

    def test_a_list_holds_the_captions_that_contradict_their_row(self, page, review):
        def listed():
            return [one["id"] for one in review("GET", "/api/items?filter=contradicting").json["items"]]

        assert listed() == []
        review.answers.save_all([Change(review.index["d.png"], 0, [Caption("a red ring", True)])])
        assert listed() == ["d.png"]
        page.open("d.png", "&filter=contradicting")
        assert page.text("[value=contradicting]") == "Against their row (1)"
        assert "Its row says colour: Green. A new caption replaces it." in page.text("#captions")
        page.press("a green ring", Keys.ENTER, until="Saved d.png")
        assert (page.saved("d.png"), listed()) == ([Caption("a green ring", False)], [])

import pytest

from caption_common import progress
from caption_common.progress import current_display, in_words, progress_bar, run_display


def test_a_run_speaks_through_one_line_while_nothing_else_does(capsys, monkeypatch, wait_for):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0.01)
    with run_display():
        current_display().part = "Fold 1"
        with progress_bar(total=1200, desc="Looking") as bar:
            bar.update(5)
            wait_for(lambda: "Fold 1: Looking 5 of 1,200 (" in capsys.readouterr().err)
        assert list(progress_bar(range(3))) == [0, 1, 2] and current_display().line().startswith("Fold 1 (")
    assert "it/s" not in capsys.readouterr().err


def test_the_time_left_goes_from_the_estimate_to_the_pace(monkeypatch):
    monkeypatch.setattr(progress.time, "monotonic", lambda: now)
    now = 1
    display = progress.RunDisplay(verbose=False)
    display.expect_seconds(600)
    display.expect_steps(100)
    display.count_steps(20, skipped=True)
    assert display.line() == "Starting (00:00 so far, about 10 minutes left)"
    display.count_steps(20)
    now = 61
    assert display.line() == "Starting (01:00 so far, about 3 minutes left)"


def test_before_the_run_is_planned_a_long_task_gives_its_own_time():
    with run_display(), progress_bar(total=100, desc="Captioning") as bar:
        bar.start_t -= 120
        bar.update(20)
        assert current_display().line().endswith("about 8 minutes left of that)")


@pytest.mark.parametrize(
    ("seconds", "words"), [(20, "under a minute"), (80, "about a minute"), (9000, "about 2 hours")]
)
def test_times_in_words(seconds, words):
    assert in_words(seconds) == words

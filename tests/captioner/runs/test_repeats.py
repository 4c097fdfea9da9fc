"""The ban on repeats that a run gives its model."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import captioner
from captioner.runs.wording import ban_repeats, longest_repeat
from trainers.loading import as_captioner


@given(st.text("abc", max_size=20))
def test_the_longest_repeat_is_that_of_an_exhaustive_search(text):
    runs = [(start, text[start:end]) for start in range(len(text)) for end in range(start, len(text) + 1)]
    assert longest_repeat(text) == max((len(run) for start, run in runs if run in text[start + 1 :]), default=0)


@pytest.mark.parametrize(("count", "length"), [(3, 10), (3, 40), (4001, 10)])
def test_the_ban_allows_the_one_caption_that_repeats_most(make_model, count, length):
    captions = [" ".join(f"w{row % 7}x{place}" for place in range(length)) for row in range(count)]
    captions[-1] += " " + " ".join(captions[-1].split()[:9])
    adapter = as_captioner(make_model("lstm", captions), None)
    ban_repeats(adapter, captions)
    assert adapter.decoding()["no_repeat_ngram_size"] == 10


def test_the_model_keeps_it_unless_the_user_names_one(smolvlm, folder_of, tmp_path):
    data, quick = folder_of("photos", range(8), lambda _: "a red circle"), {"model": "vlm", "max_steps": 1, "folds": 1}
    for size, decoding in [(6, {}), (0, {"no_repeat_ngram_size": 0})]:
        captioner.train(data, tmp_path / str(size), decoding=decoding, **quick)
        assert captioner.pipeline(tmp_path / str(size)).model.decoding()["no_repeat_ngram_size"] == size

import json
import math
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caption_metrics import references as references_module
from caption_metrics import score, tokenize
from caption_metrics.diagnostics import diagnose
from caption_metrics.ngrams import KeyFinder, sorted_with_order

METRICS = ("bleu", "rouge_l", "cider_d")
SCORES = ("bleu_1", "bleu_2", "bleu_3", "bleu_4", "rouge_l", "cider_d")


def captions(words, fewest, most):
    return st.lists(st.sampled_from(words), min_size=fewest, max_size=most).map(" ".join)


def corpora(words, fewest, most):
    # An empty prediction and an empty reference are equal for the reference's ROUGE-L, so references get a word.
    references = st.lists(captions(words, fewest, most).map("dog {}".format), min_size=1, max_size=5)
    return st.lists(st.tuples(captions([*words, "new", "odd"], fewest, most), references), min_size=1, max_size=6)


def regrouped(tokenizer, references):
    flat = iter(tokenizer([caption for group in references for caption in group]))
    return [list(islice(flat, len(group))) for group in references]


def assert_equal_to_reference(predictions, references, tokenizer, reference_scores):
    corpus, items = reference_scores(tokenizer(predictions), regrouped(tokenizer, references))
    result = score(predictions, references, METRICS, per_item=True)
    for name in SCORES:
        assert result[name] == pytest.approx(corpus[name], abs=1e-8)
        assert result["per_item"][name] == pytest.approx(items[name], abs=1e-8)


def test_the_published_scores_without_java(published, without_java):
    result = score(*published)
    assert [round(result[name], 1) for name in SCORES] == [57.9, 40.4, 27.9, 19.1, 39.6, 60.0]
    assert set(result) == {*SCORES, "count", "signature"}
    assert result["count"] == 1000


def test_real_captions_equal_the_reference_from_raw_text(published, reference_tokens, reference_scores):
    assert_equal_to_reference(*published, reference_tokens, reference_scores)


@given(items=corpora(["a", "dog", "Dog's", "runs.", "(on)", "3 1/2", ",", "can't"], 0, 9))
def test_random_corpora_equal_the_reference(items, reference_scores):
    assert_equal_to_reference(*zip(*items, strict=True), tokenize, reference_scores)


@pytest.mark.parametrize("length", [63, 64, 65, 300])
def test_long_captions_equal_the_reference(length, reference_scores):
    rng = np.random.default_rng(length)
    texts = [" ".join(rng.choice(["aa", "bb", "cc"], size)) for size in (length, length, 70, 5)]
    predictions = [texts[0], texts[3], "aa " * length]
    assert_equal_to_reference(predictions, [texts[1:], texts[:2], [predictions[2]]], tokenize, reference_scores)


def test_blocks_of_any_size_give_the_same_scores(corpus, monkeypatch):
    whole = score(*corpus, METRICS, per_item=True)
    monkeypatch.setattr(references_module, "_BLOCK_ITEMS", 2)
    assert score(*corpus, METRICS, per_item=True) == whole


@pytest.mark.parametrize("scale", [1, 2**59])
def test_sorting_is_stable_whether_or_not_positions_fit_in_the_keys(scale):
    keys, order = sorted_with_order(np.array([7, 2, 7, 0, 2]) * scale)
    assert (keys // scale).tolist() == [0, 2, 2, 7, 7]
    assert order.tolist() == [3, 1, 4, 0, 2]


@pytest.mark.parametrize("size", [0, 1, 5000])
def test_finding_keys_by_hash_equals_a_binary_search(size):
    pool = np.random.default_rng(0).integers(2**62, size=10_000)
    keys = np.sort(pool[:size])
    places, found = KeyFinder(keys).find(pool)
    assert found.tolist() == np.isin(pool, keys).tolist()
    assert places[found].tolist() == keys.searchsorted(pool[found]).tolist()


def test_a_worked_example():
    result = score(["big dog", "cat"], [["big dog runs"], ["bird"]], METRICS, per_item=True)["per_item"]
    assert result["bleu_2"][0] == pytest.approx(100 * math.exp(1 - 3 / 2))
    assert result["rouge_l"][0] == pytest.approx(100 * 2.44 * (2 / 3) / (2 / 3 + 1.44))
    cosines = 2 / math.sqrt(2 * 3) + 1 / math.sqrt(1 * 2)
    assert result["cider_d"] == pytest.approx([1000 * cosines / 4 * math.exp(-1 / 72), 0])


@pytest.mark.parametrize("intruder", ["\n", "\r", "\r\n", "\v", "\f", "\x85", "\u2028", "\u2029"])
def test_a_line_break_shifts_no_caption(corpus, intruder):
    predictions, references = corpus
    broken = [caption.replace(" ", intruder, 1) for caption in predictions]
    broken_references = [[caption.replace(" ", intruder, 1) for caption in group] for group in references]
    assert score(broken, broken_references, METRICS, per_item=True) == score(*corpus, METRICS, per_item=True)


def test_bars_change_only_their_own_item(corpus):
    predictions, references = corpus
    barred = score(["a ||| dog", *predictions[1:]], references, METRICS, per_item=True)["per_item"]
    plain = score(*corpus, METRICS, per_item=True)["per_item"]
    assert all(barred[name][1:] == plain[name][1:] for name in SCORES)


@pytest.mark.parametrize("reference", ["a dog", "..."])
@pytest.mark.parametrize("end_token", [False, True])
def test_an_empty_prediction_scores_zero(reference, end_token):
    result = score(["", "?"], [[reference], [reference]], METRICS, end_token=end_token)
    assert [result[name] for name in SCORES] == [0] * 6


def test_the_signature_says_how_scores_were_made(corpus):
    predictions, references = corpus
    assert score(*corpus, "bleu")["signature"] == "version:1|tokenizer:ptb|references:2|df:scored-set|end-token:no"
    other = score(predictions, [["a"], *references[1:]], "bleu", tokenizer="words", end_token=True, intervals=True)
    assert other["signature"] == (
        "version:1|tokenizer:words|references:1-2|df:scored-set|end-token:yes|confidence:0.95|resamples:1000|seed:0"
    )


def test_chinese_gets_a_warning_or_its_own_tokenizer(caplog):
    inputs = ["一只狗在跑", "两只猫"], [["一只狗在草地上跑"], ["两只猫在睡觉"]], "rouge_l"
    assert score(*inputs, tokenizer="ptb")["rouge_l"] == 0
    assert "'characters'" in caplog.text
    chosen = score(*inputs)
    assert chosen["rouge_l"] > 60
    assert "tokenizer:characters" in chosen["signature"]


def test_decomposed_accents_get_a_warning_or_a_tokenizer_that_joins_them(caplog):
    inputs = ["cafe\u0301"], [["café"]], "rouge_l"
    assert score(*inputs, tokenizer="words")["rouge_l"] == 100
    assert not caplog.text
    assert score(*inputs)["rouge_l"] == 0
    assert "NFC" in caplog.text


def test_arrays_and_tuples_are_taken_and_results_are_json(corpus):
    predictions, references = corpus
    options = {"per_item": True, "intervals": True, "baseline": predictions[::-1]}
    result = score(np.array(predictions), np.array(references), METRICS, **options)
    assert json.loads(json.dumps(result, allow_nan=False)) == score(tuple(predictions), references, METRICS, **options)


@pytest.mark.parametrize(
    ("predictions", "references", "options", "message"),
    [
        (["a"], [["a"], ["b"]], {}, "1 captions.*2 items"),
        (["a", "b"], ["a", "b"], {}, r"references\[0\].*must be a list"),
        (["a", "b"], [["a"], []], {}, r"references\[1\] is empty"),
        ("ab", [["a"], ["b"]], {}, "predictions must be a list"),
        ({"1": "a"}, [["a"]], {}, "not dict"),
        ([None], [["a"]], {}, "must be text"),
        (["a"], [[3]], {}, "must be text"),
        ([], [], {}, "no references"),
        (["a"], [["a"]], {"metrics": ["spice"]}, "unknown metric 'spice'"),
        (["a"], [["a"]], {"metrics": []}, "no metric"),
        (["a"], [["a"]], {"metrics": "meteor", "end_token": True}, "end token"),
        (["a"], [["a"]], {"baseline": []}, "baseline has 0"),
        (["a"], [["a"]], {"confidence": 95}, "between 0 and 1"),
        (["a"], [["a"]], {"resamples": 0}, "resamples"),
    ],
)
def test_refusals(predictions, references, options, message):
    with pytest.raises(ValueError, match=message):
        score(predictions, references, **{"metrics": METRICS} | options)


def test_diagnostics():
    written = ["A dog runs.", "a dog runs", "a man with a", "a cat lying down", ""]
    assert diagnose(written) == {"mean_length": 2.8, "distinct": 80, "dangling": 20}
    assert diagnose(written, ["A DOG runs!", "a man"])["copied"] == 40
    assert diagnose(written, [["A DOG runs!"], ["a man", "a cat lying down"]])["copied"] == 60
    assert diagnose([], []) == {"mean_length": 0, "distinct": 0, "dangling": 0, "copied": 0}

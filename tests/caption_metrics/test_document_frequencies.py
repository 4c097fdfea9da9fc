import pickle

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from caption_metrics import DocumentFrequencies, score
from caption_metrics import references as references_module
from tests.paths import RELEASED


def groups(words):
    caption = st.lists(st.sampled_from(words), min_size=1, max_size=7).map(" ".join)
    return st.lists(st.lists(caption, min_size=2, max_size=4), min_size=2, max_size=5)


def test_one_item_alone_is_explained_and_scores_with_a_stored_table(corpus, tmp_path, caplog):
    predictions, references = corpus
    assert score(predictions[:1], references[:1], "cider_d")["cider_d"] == 0
    assert "one item alone" in caplog.text
    caplog.clear()

    DocumentFrequencies.from_references(references).save(tmp_path / "table")
    alone = score(predictions[:1], references[:1], "cider_d", document_frequencies=tmp_path / "table")
    together = score(*corpus, "cider_d", per_item=True)["per_item"]["cider_d"]
    assert alone["cider_d"] == pytest.approx(together[0])
    assert alone["cider_d"] > 100
    assert "df:stored-3-" in alone["signature"]
    assert not caplog.text


@given(training=groups(["a", "b", "c"]), scored=groups(["b", "c", "d", "e"]))
def test_a_table_of_other_captions_equals_the_reference_with_those_frequencies(training, scored):
    scorer = pytest.importorskip("pycocoevalcap.cider.cider_scorer").CiderScorer()
    # The reference takes its frequencies and its number of documents from `crefs`, and scores as many as `ctest` has.
    for group in training:
        scorer += ("", group)
    scorer.compute_doc_freq()
    table = DocumentFrequencies.from_references(training)
    result = score(
        [g[0] for g in scored], [g[1:] for g in scored], "cider_d", document_frequencies=table, per_item=True
    )
    for group, ours in zip(scored, result["per_item"]["cider_d"], strict=True):
        single = type(scorer)(group[0], group[1:])
        scorer.ctest, scorer.crefs[0] = single.ctest, single.crefs[0]
        assert ours == pytest.approx(100 * scorer.compute_cider()[0], abs=1e-8)


def test_a_table_keeps_its_tokenizer_and_fingerprint(tmp_path):
    table = DocumentFrequencies.from_references([["一只狗"], ["两只猫"]], "characters")
    table.save(tmp_path / "table")
    loaded = DocumentFrequencies.load(tmp_path / "table")
    assert loaded.fingerprint == table.fingerprint
    assert loaded.fingerprint != DocumentFrequencies.from_references([["一只狗"], ["两条鱼"]], "characters").fingerprint
    assert score(["狗"], [["狗"]], "cider_d", document_frequencies=loaded)["cider_d"] == 250
    with pytest.raises(ValueError, match="'characters', not 'ptb'"):
        score(["狗"], [["狗"]], "cider_d", tokenizer="ptb", document_frequencies=loaded)


@pytest.mark.parametrize("content", [b"", pickle.dumps({"a": 1}), safetensors.numpy.save({"weight": np.zeros(2)})])
def test_other_files_are_refused(tmp_path, content):
    (tmp_path / "table").write_bytes(content)
    with pytest.raises(ValueError, match="table is not a usable table"):
        DocumentFrequencies.load(tmp_path / "table")


def test_a_later_version_and_a_damaged_table_are_refused(corpus, tmp_path, monkeypatch):
    table = DocumentFrequencies.from_references(corpus[1])
    with monkeypatch.context() as patch:
        patch.setattr(references_module, "_VERSION", "2")
        table.save(tmp_path / "later")
    with pytest.raises(ValueError, match="format version 2"):
        DocumentFrequencies.load(tmp_path / "later")
    table.counts = table.counts[1:]
    table.save(tmp_path / "damaged")
    with pytest.raises(ValueError, match="is damaged"):
        DocumentFrequencies.load(tmp_path / "damaged")


def test_a_released_file_opens():
    released = DocumentFrequencies.load(RELEASED / "v1-frequencies.safetensors")
    counted = DocumentFrequencies.from_references([["a dog runs", "a dog sleeps"], ["a cat sleeps"], ["two birds fly"]])
    found, expected = (
        score(["a dog sleeps"], [["a dog runs"]], ["cider_d"], document_frequencies=own) for own in (released, counted)
    )
    assert found == expected and found["cider_d"] > 0

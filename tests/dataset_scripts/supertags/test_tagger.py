import json
import logging
import random

import pytest
import torch
from safetensors.torch import save_file

from dataset_scripts.supertags import add_supertags
from dataset_scripts.supertags import captions as tagging
from dataset_scripts.supertags.parses import is_category, read_parses
from dataset_scripts.supertags.tagger import Supertagger, as_caption, read_weights, score_tagger
from modeling_captioning.words import split_words
from scripts.supertagger.train import write_weights

TABLE_6 = {
    "a giraffe is standing in the dirt of a fence": (
        r"NP/N N (S[dcl]\NP)/(S[ng]\NP) (S[ng]\NP)/PP PP/NP NP/N N/PP PP/NP NP/N N"
    ),
    "a suitcase filled with lots of items on a bed": (
        r"NP/N N (S[pss]\NP)/PP PP/NP N/PP PP/NP N ((S\NP)\(S\NP))/NP NP/N N"
    ),
}


@pytest.mark.parametrize("caption", TABLE_6)
def test_the_mlaic_papers_examples(caption, tagger):
    assert tagger.tag([caption.split()]) == [TABLE_6[caption].split()]


def test_the_same_word_is_a_noun_or_a_verb_by_its_place(tagger):
    verbless, finite = tagger.tag([split_words("two old swings in a garden"), split_words("a girl swings a racket")])
    assert verbless == ["N/N", "N/N", "N", r"(N\N)/NP", "NP/N", "N"]
    assert finite == ["NP/N", "N", r"(S[dcl]\NP)/NP", "NP/N", "N"]


def test_accuracy_on_gold_sentences(tagger, real_data):
    assert score_tagger(tagger.tag, read_parses(real_data("ccg-pmb") / "dev.stagged").parses)["accuracy"] >= 92


def test_the_bundled_file_is_small_and_has_only_real_categories(tagger):
    assert tagging.WEIGHTS.stat().st_size < 10_000_000
    assert all(map(is_category, tagger.tags))


def test_a_captions_tags_do_not_depend_on_its_company(tagger):
    # Word salad is full of near ties.
    rng, words = random.Random(0), " ".join(TABLE_6).split()
    sentences = [rng.choices(words, k=rng.randint(4, 7)) for _ in range(40)]
    assert tagger.tag(sentences) == [tagger.tag([sentence])[0] for sentence in sentences]


def test_every_word_gets_one_tag_whatever_the_caption(dataset_of, caplog):
    captions = [
        "",
        "?!",
        "a red kite " * 100,
        "z" * 500 + " qxzqxzqxzqxz " * 60,
        "a naïve café",
        "一只狗",
        "Собака бежит",
    ]
    with caplog.at_level(logging.WARNING):
        tagged, record = add_supertags(dataset_of(captions))
    tags = tagged[0]["tags"]
    assert [len(own) for own in tags] == [len(split_words(caption)) for caption in captions]
    assert tags[4:] == [["NP/N", "N/N", "N"], [""] * 3, [""] * 2]
    assert (record["source"], record["captions_tagged"], record["captions_masked"]) == ("bundled tagger", 3, 4)
    assert "2 of 7 captions get no supertags" in caplog.text


def test_tagging_again_replaces_the_column_and_keeps_the_others(dataset_of):
    once, _ = add_supertags(dataset_of(["a dog"], []))
    twice, _ = add_supertags(once)
    assert twice.to_dict() == {**dataset_of(["a dog"], []).to_dict(), "tags": [[["NP/N", "N"]], []]}


def test_a_data_set_without_rows(dataset_of):
    tagged, record = add_supertags(dataset_of(["a dog"]).select([]))
    assert (tagged.column_names[-1], len(tagged), record["captions_tagged"]) == ("tags", 0, 0)


def test_a_subset_of_cached_captions_needs_no_model(dataset_of, empty_cache, monkeypatch):
    first, _ = add_supertags(dataset_of(["a dog", "two red kites"]))
    monkeypatch.delattr(tagging, "load_tagger")
    assert add_supertags(dataset_of(["Two red kites."]))[0][0]["tags"] == first[0]["tags"][1:]


def test_other_weights_do_not_use_the_cache(dataset_of, empty_cache, monkeypatch):
    add_supertags(dataset_of(["a dog"]))
    monkeypatch.setattr(tagging, "weights_fingerprint", lambda: "other")
    add_supertags(dataset_of(["a dog"]))
    assert len(list(empty_cache.rglob("*.sqlite"))) == 2


@pytest.mark.parametrize("fault", ["damaged", "blocked"])
def test_an_unusable_cache_costs_only_a_warning(fault, dataset_of, empty_cache, caplog):
    if fault == "damaged":
        add_supertags(dataset_of(["a dog"]))
        next(empty_cache.rglob("*.sqlite")).write_bytes(b"not a database" * 100)
    else:
        empty_cache.write_bytes(b"a file where the folder should be")
    assert add_supertags(dataset_of(["a dog"]))[0][0]["tags"] == [["NP/N", "N"]]
    assert caplog.text.count("done again on every run") == (fault != "damaged")


def test_loading_leaves_the_random_stream_alone():
    before = torch.get_rng_state()
    Supertagger.load(tagging.WEIGHTS)
    assert torch.equal(torch.get_rng_state(), before)


def test_gold_tokens_count_once_and_punctuation_never(write):
    gold = read_parses(write(r"The||NP/N bus~stop||N ,||, Ann||N 's||NP\NP kind~of||S/S .||.")).parses
    assert as_caption(gold[0]) == [
        *[("the", "NP/N"), ("bus", "N/N"), ("stop", "N"), ("ann", "N")],
        *[("'s", r"NP\NP"), ("kind", ""), ("of", "S/S")],
    ]
    guesses = ["NP/N", "wrong", "N", "wrong", r"NP\NP", "S/S", "wrong"]
    assert score_tagger(lambda sentences: [guesses], gold) == {"accuracy": 60.0, "tokens": 5}


# The least mean squared error of a uniform quantizer on a unit normal (Max, 1960).
@pytest.mark.parametrize(("bits", "least_error"), [(2, 0.1188), (3, 0.03744), (5, 0.00349)])
def test_stored_weights_are_as_close_as_their_bits_allow(bits, least_error, tmp_path):
    matrix = torch.randn(13, 2000, generator=torch.Generator().manual_seed(0))
    write_weights(tmp_path / "w", {"matrix": matrix, "bias": torch.tensor([0.5, -2])}, {"matrix": bits}, {"a": 1})
    weights, about = read_weights(tmp_path / "w")
    assert (weights["matrix"] - matrix).square().mean().item() == pytest.approx(least_error, rel=0.12)
    assert (weights["bias"].tolist(), about) == ([0.5, -2], {"a": 1, "version": 1})


def test_weights_of_another_version_or_kind_are_refused(tmp_path):
    save_file({}, tmp_path / "newer", {"captioner-supertagger": json.dumps({"version": 2})})
    save_file({"x": torch.zeros(1)}, tmp_path / "other")
    (tmp_path / "cut").write_bytes(tagging.WEIGHTS.read_bytes()[:1000])
    for name, cause in [("newer", "format version 2"), ("other", "not a supertagger"), ("cut", "is damaged")]:
        with pytest.raises(ValueError, match=cause):
            read_weights(tmp_path / name)

"""Which start the bare command picks, and what it says of that."""

import logging
import random
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset, DatasetDict

from captioner.runs import run
from captioner.runs.traits import follows_form, holds_codes, overlap_as_typed
from modeling_captioning import bundled
from tests.flags import resolved

WORDS = random.Random(0).sample(sorted(word for word in bundled.bundled_words() if word.isalpha()), 400)
VARIED = [" ".join(WORDS[start : start + 8]) for start in range(0, 400, 8)]
MANY_VARIED = [" ".join(random.Random(row).sample(WORDS, 8)) for row in range(6000)]
CATALOGUE = [f"KIRA {word} (red), {len(word)}0 ml - pack of 1" for word in WORDS[:50]]
TITLES = [caption.title() for caption in VARIED[:7]]
FOREIGN = [" ".join(word[::-1] + "ko" for word in caption.split()) for caption in VARIED]


@pytest.fixture
def data_of(shapes):
    def make(captions, count=50, file=shapes["train"][0]["file"]):
        rows = [
            {"id": str(row), "file": str(file), "captions": [captions[row % len(captions)]]} for row in range(count)
        ]
        return DatasetDict(train=Dataset.from_list(rows))

    return make


@pytest.mark.parametrize(
    ("captions", "count", "start", "reason"),
    [
        (VARIED, 50, "vlm", "varied"),
        (CATALOGUE, 50, "vlm", "follow a form"),
        (VARIED[:7], 50, "bundled", "repeat each other"),
        (FOREIGN, 50, "bundled", "not English"),
        ([f"{text} 500 ml" for text in FOREIGN], 50, "vlm", "names and numbers"),
        (TITLES, 50, "vlm", "names and numbers"),
        (MANY_VARIED, 6000, "bundled", "can teach a small model"),
        (CATALOGUE, 6000, "vlm", "follow a form"),
    ],
)
@pytest.mark.parametrize("threads", [1, 64])
def test_the_captions_pick_the_start(data_of, caplog, monkeypatch, captions, count, start, reason, threads):
    monkeypatch.setattr("torch.get_num_threads", lambda: threads)
    with caplog.at_level(logging.INFO):
        settings = resolved(data_of(captions, count))
    assert (settings.init or settings.model, settings.stages) == (
        start,
        ["xe", *["gpc"] * (captions is MANY_VARIED)],
    )
    other = "--model vlm" if start == "bundled" else "--init bundled"
    assert reason in caplog.text and "should take" in caplog.text and other in caplog.text


def test_clips_with_set_captions_keep_the_start_that_sees_motion(data_of, shapes, tmp_path, caplog):
    from PIL import Image

    first, second = (Image.open(row["file"]) for row in shapes["train"].select([0, 1]))
    first.save(tmp_path / "clip.gif", save_all=True, append_images=[second])
    caplog.set_level("INFO")
    assert resolved(data_of(VARIED, file=tmp_path / "clip.gif")).model == "vlm" and "what moves" not in caplog.text
    assert resolved(data_of(TITLES, file=tmp_path / "clip.gif")).motion and "what moves" in caplog.text
    assert resolved(data_of(VARIED, file=tmp_path / "clip.gif"), motion=True).init == "bundled"


@pytest.mark.parametrize(("model", "gigabytes", "moves"), [("vlm", 4, True), ("vlm", 8, False), ("lstm", 4, False)])
def test_a_small_gpu_changes_the_device_and_not_the_start(monkeypatch, model, gigabytes, moves):
    monkeypatch.setattr(run, "PartialState", lambda: SimpleNamespace(device=torch.device("cuda"), num_processes=1))
    monkeypatch.setattr(run, "memory_of", lambda _: gigabytes * 2**30)
    on_cpu = {"use_cpu": True}
    assert run._cpu_if_gpu_is_too_small({"model": model}) == ({"xe": on_cpu, "rl": on_cpu} if moves else {})


def test_a_student_is_small_whatever_its_captions(data_of):
    assert resolved(data_of(VARIED), teacher="slow").init == "bundled"
    assert resolved(data_of(VARIED), teacher="slow", model="vlm").model == "vlm"


def test_a_student_of_bare_pictures_searches_more_widely_unless_told_how(data_of):
    captioned = data_of(VARIED)
    bare = type(captioned)(uncaptioned=captioned["train"])
    assert resolved(bare, teacher="slow").decoding["num_beams"] == 24
    assert resolved(bare, teacher="slow", decoding={"num_beams": 1}).decoding == {"num_beams": 1}
    assert not resolved(captioned, teacher="slow").decoding


def test_each_start_has_settings_for_its_kind_of_captions(data_of):
    assert resolved(data_of(CATALOGUE)).xe["learning_rate"] > resolved(data_of(VARIED)).xe["learning_rate"]
    assert resolved(data_of(FOREIGN)).architecture["dropout"] > 0.5
    assert not resolved(data_of(VARIED), init="bundled").architecture
    assert resolved(data_of(FOREIGN, 2001)).init is None


@pytest.mark.parametrize("flag", [{"min_count": 2}, {"keep_style": False}, {"resize": "square"}])
def test_a_flag_for_the_other_start_is_refused_with_its_name(data_of, flag):
    with pytest.raises(ValueError, match="needs --init bundled"):
        resolved(data_of(VARIED), **flag)
    assert vars(resolved(data_of(VARIED), init="bundled", **flag)).items() >= flag.items()


def test_the_traits_of_captions():
    assert follows_form(CATALOGUE) and holds_codes(CATALOGUE)
    assert not follows_form([f"A {text} ." for text in VARIED]) and not holds_codes(VARIED)
    assert follows_form([f"ohwx style, {text}, on film" for text in VARIED])
    # One of four tokens differs, in its case alone.
    assert overlap_as_typed(["a (Dog)"], [["a (dog)"]]) == pytest.approx([75])


@pytest.mark.parametrize(
    "sentence", ["A {} {}.", "A {} sleeps in the {}.", "The {} is on the {}.", "Ein {} {}.", "A dog and a {} {}."]
)
def test_a_few_plain_sentences_are_prose(data_of, sentence):
    captions = [sentence.format(*WORDS[row::6]) for row in range(6)]
    rates = [resolved(data_of(texts, 6), model="vlm").xe["learning_rate"] for texts in (captions, VARIED, CATALOGUE)]
    assert rates[0] == rates[1] < rates[2]


def test_titles_are_first_validated_later_than_prose(data_of):
    prose, titles = (resolved(data_of(texts), model="vlm").xe["eval_steps"] for texts in (VARIED, TITLES))
    assert titles == pytest.approx(2 * prose)


def test_an_architecture_that_the_start_cannot_take_is_refused(data_of):
    assert resolved(data_of(VARIED), init="bundled", architecture={"hidden_size": 384, "dropout": 0.4}).architecture
    with pytest.raises(ValueError, match="hidden_size cannot be 64"):
        resolved(data_of(VARIED), init="bundled", architecture={"hidden_size": 64})


def test_mlaic_learns_no_english_supertags_of_another_language(data_of):
    chosen = [resolved(data_of(captions), model="mlaic").syntax for captions in (VARIED, FOREIGN)]
    assert chosen == [None, False] and resolved(data_of(FOREIGN), model="mlaic", syntax=True).syntax


def test_rl_follows_from_the_bundled_model_with_enough_prose(data_of):
    settings = resolved(data_of(FOREIGN, 100))
    assert settings.stages == ["xe", "gpc"] and settings.folds is None and settings.rl["share_reward"]
    for data, flags in [
        (data_of(FOREIGN, 99), {}),
        (data_of(FOREIGN, 100), {"train_inputs": 50}),
        (data_of(FOREIGN, 100), {"objective": "xe"}),
        (data_of(CATALOGUE, 100), {"init": "bundled"}),
        (data_of(VARIED, 100), {"model": "vlm"}),
    ]:
        assert resolved(data, **flags).stages == ["xe"]

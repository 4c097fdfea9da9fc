"""The classifier of likely words, against refitting without each input, and on data whose answer is known."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from modeling_captioning import CaptioningProcessor
from modeling_captioning.likely_words import PROMPT_TOKENS, LikelyWords
from trainers import word_classifier
from trainers.likely_words import Example, Telling, WordLessons

COLOURS = ("red", "green", "blue", "grey")


def test_the_left_out_predictions_are_those_of_a_fit_without_the_input():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(12, 5, generator=generator, dtype=torch.float64)
    is_known = torch.ones(12, 3, dtype=torch.bool)
    is_known[8:, 1:] = False
    shares = torch.rand(12, 3, generator=generator, dtype=torch.float64) * is_known
    found = word_classifier._regress(x, shares, is_known)
    with_constant = np.pad(x.numpy(), [(0, 0), (0, 1)], constant_values=10)
    for row, word in np.ndindex(12, 3):
        others = [other for other in range(12) if other != row and is_known[other, word]]
        # Ridge regression is least squares with a row of the identity for each weight.
        design, wanted = np.vstack([with_constant[others], np.eye(6)]), np.append(shares[others, word], np.zeros(6))
        weight = np.linalg.lstsq(design, wanted)[0]
        assert found.left_out[row, word].item() == pytest.approx(with_constant[row] @ weight, abs=1e-8)


def pictures(colours, seed=0):
    """Features whose first channels are the colour."""
    noise = 0.25 * torch.randn(len(colours), 16, generator=torch.Generator().manual_seed(seed))
    return 1 + noise + functional.one_hot(torch.tensor(list(map(COLOURS.index, colours))), 16)


def fitted(captions, pooled, labelled=None, vectors=None):
    examples = [Example([caption], {}) for caption in captions]
    lessons = WordLessons.of(examples, None, labelled or {}, Telling(in_prompt=True, gate_weight=0.5))
    lessons.vectors |= vectors or {}
    processor = CaptioningProcessor.for_features(16, [*captions, *COLOURS], tokenizer="subword", min_count=1)
    return *lessons.fit(list(map(str, range(len(captions)))), pooled, examples, processor), processor


def likeliest(words, colours):
    return [next(iter(named)) for named in words.named(pictures(colours, seed=1))]


@pytest.mark.parametrize(
    ("form", "names"),
    [
        ("A {} boot.", ("Red", "Green", "Blue")),
        ("一只{}鞋", "红绿蓝"),
        ("{} ботинок", ("Красный", "Зелёный", "Синий")),
    ],
)
def test_it_names_words_as_they_were_typed_in_any_script(form, names):
    words, _, _ = fitted([form.format(name) for name in names] * 8, pictures(COLOURS[:3] * 8))
    assert likeliest(LikelyWords.from_bytes(words.to_bytes()), COLOURS[:3]) == list(names)


def test_a_training_input_is_not_told_its_own_caption():
    """The features say nothing, and are wide enough for the regression to learn every caption by heart."""
    pooled = torch.randn(40, 400, generator=torch.Generator().manual_seed(0))
    words, left_out, _ = fitted([f"a {colour} boot" for colour in COLOURS] * 10, pooled)
    own = torch.tensor([words.words.index(colour) for colour in COLOURS] * 10)
    assert (left_out.argmax(1) == own).float().mean() < 0.5


def test_labels_teach_a_word_that_no_caption_has_and_say_nothing_of_other_words():
    captions, colours = ["a red boot", "a green boot"] * 6, COLOURS * 10
    labels = zip(pictures(colours, seed=2), (Example([], {"colour": colour}) for colour in colours), strict=True)
    labelled = {f"bare-{row}": pair for row, pair in enumerate(labels)}
    words, left_out, _ = fitted(captions, pictures(COLOURS[:2] * 6), labelled)
    assert likeliest(words, COLOURS) == list(COLOURS) and len(left_out) == len(captions)
    assert words.frequency[words.words.index("boot")] > 0.9


def test_the_text_tower_finds_a_word_that_one_caption_has():
    colours = [*COLOURS[:3] * 8, "grey"]
    vectors = dict(zip(("red", "green", "blue", "grey", "a", "boot"), torch.eye(16), strict=False))
    captions, grey = [f"a {colour} boot" for colour in colours], pictures(["grey"] * 20, seed=1)
    chances = []
    for known in (None, vectors):
        words, _, _ = fitted(captions, pictures(colours), vectors=known)
        chances.append(words.logits(grey)[:, words.words.index("grey")].sigmoid().mean())
    assert chances[1] > chances[0]


def test_the_prompt_lists_the_likeliest_words_first_and_always_has_one_length():
    words, _, processor = fitted([f"a {colour} boot" for colour in COLOURS] * 6, pictures(COLOURS * 6))
    prompts = words.prompt(words.evidence(pictures(COLOURS, seed=1)))
    assert prompts.shape == (4, PROMPT_TOKENS)
    assert [text.split(",")[0] for text in processor.texts(prompts)] == list(COLOURS)


@pytest.mark.parametrize("captions", [["boot"], ["a boot", "a boot"], ["a boot", "red shoes"]])
def test_one_or_two_inputs_give_finite_numbers(captions):
    words, left_out, _ = fitted(captions, torch.ones(len(captions), 16))
    assert words.gate(pictures(COLOURS)).isfinite().all() and left_out.isfinite().all()

from collections import Counter
from itertools import pairwise

import pytest
import torch
from transformers import GenerationConfig, LogitsProcessorList, PrefixConstrainedLogitsProcessor

from modeling_captioning.decoding import best_tokens, draw_tokens

STEPS = 4


@pytest.fixture
def model(make_model, kind):
    model = make_model(kind, ["red square circle"])
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if not name.startswith("encoder."):
                weight *= 3
    model.generation_config = GenerationConfig(max_new_tokens=STEPS)
    return model


def written(model, sequence):
    return tuple(token for token in sequence.tolist() if token not in model.config.banned_token_ids)


@pytest.mark.parametrize("penalty", [-0.5, 0.0, 0.7, 2.0])
@torch.no_grad()
def test_a_wide_beam_finds_what_an_exhaustive_search_finds(model, penalty, random_features, enumerate_captions):
    features = random_features(model, 3)
    found = model.generate(
        features=features, num_beams=110, num_return_sequences=6, length_penalty=penalty, return_dict_in_generate=True
    )
    for item, feature in enumerate(features):
        everything = enumerate_captions(model, feature, STEPS)
        best = sorted(((float(score) / len(w) ** penalty, w, tags) for w, tags, score in everything), reverse=True)
        for rank, (score, words, tags) in enumerate(best[:6]):
            row = 6 * item + rank
            assert written(model, found.sequences[row]) == words
            assert found.sequences_scores[row] == pytest.approx(score, abs=1e-4)
            if tags:
                assert tuple(found.tags[row, : len(tags)].tolist()) == tags


@pytest.mark.parametrize("beams", [2, 3])
@torch.no_grad()
def test_a_narrow_beam_equals_a_textbook_one(model, beams, random_features, enumerate_captions):
    features, end = random_features(model, 6), model.config.eos_token_id
    found = model.generate(features=features, num_beams=beams, length_penalty=0.5)
    for feature, sequence in zip(features, found, strict=True):
        alive, ended = [()], []
        for length in range(1, STEPS + 1):
            options = [(float(s), w) for w, _, s in enumerate_captions(model, feature, length) if len(w) == length]
            ranked = sorted((option for option in options if option[1][:-1] in alive), reverse=True)
            ended += [(s / length**0.5, w) for s, w in ranked[:beams] if w[-1] == end or length == STEPS]
            alive = [w for _, w in ranked if w[-1] != end][:beams]
        assert written(model, sequence) == max(ended)[1]


@torch.no_grad()
def test_greedy_decoding_takes_the_likeliest_word_at_each_step(model, random_features, enumerate_captions):
    features = random_features(model, 4)
    for feature, sequence in zip(features, model.generate(features=features), strict=True):
        words = ()
        while len(words) < STEPS and model.config.eos_token_id not in words:
            options = enumerate_captions(model, feature, len(words) + 1)
            words = max((float(score), found) for found, _, score in options if found[:-1] == words)[1]
        assert written(model, sequence) == words


@torch.no_grad()
def test_samples_follow_the_models_distribution(model, random_features, enumerate_captions):
    feature, draws = random_features(model, 1), 20000
    exact = {words: float(score.exp()) for words, _, score in enumerate_captions(model, feature[0], STEPS)}
    assert sum(exact.values()) == pytest.approx(1, abs=1e-5)
    torch.manual_seed(0)
    seen = Counter(
        written(model, row) for row in model.generate(features=feature, do_sample=True, num_return_sequences=draws)
    )
    assert seen.keys() <= exact.keys()
    for words, chance in exact.items():
        assert abs(seen[words] - draws * chance) < 4.5 * (draws * chance) ** 0.5 + 2


def test_a_replayed_sample_has_the_log_probability_it_was_drawn_with(wide_model, kind, random_features):
    model = wide_model(kind).train()  # Dropout is on, and must touch neither the sample nor its replay.
    features = random_features(model, 5)
    words, tags, scores = model.roll_out(features=features, samples=7, greedy=True)
    assert len(set((words != model.config.pad_token_id).sum(-1).flatten().tolist())) > 2
    torch.testing.assert_close(
        model(features=features, rollout=words, rollout_tags=tags).log_probs, scores, atol=2e-4, rtol=0
    )
    greedy = model.generate(features=features, num_beams=1, min_new_tokens=0)
    assert [written(model, row) for row in words[:, -1]] == [written(model, row) for row in greedy]
    assert model.output_dropout.training


@pytest.mark.parametrize("options", [{"num_beams": 1}, {"num_beams": 4}])
def test_a_caption_does_not_depend_on_its_batch(wide_model, kind, options, random_features):
    model = wide_model(kind)
    features = random_features(model, 7)
    alone = [written(model, model.generate(features=feature[None], **options)[0]) for feature in features]
    assert [written(model, row) for row in model.generate(features=features, **options)] == alone


def test_sampling_is_not_cut_to_the_top_fifty(make_model, random_features):
    model = make_model("lstm", [f"w{index}" for index in range(300)])
    torch.manual_seed(0)
    first_words = model.generate(features=random_features(model, 1), do_sample=True, num_return_sequences=2000)[:, 1]
    assert len(set(first_words.tolist())) > 250
    few = model.generate(features=random_features(model, 1), do_sample=True, top_k=3, num_return_sequences=200)[:, 1]
    assert len(set(few.tolist())) == 3


def test_it_decodes_when_no_beam_ends(model, random_features):
    with torch.no_grad():
        model.word_head.bias[model.config.eos_token_id] = -100
    assert [len(written(model, row)) for row in model.generate(features=random_features(model, 2), num_beams=3)] == [
        4,
        4,
    ]


def test_it_decodes_with_more_beams_than_captions(make_model, random_features):
    model = make_model("lstm", ["dog"])
    found = model.generate(
        features=random_features(model, 1), num_beams=9, num_return_sequences=9, return_dict_in_generate=True
    )
    assert sorted(written(model, row) for row in found.sequences[:2]) == [(4, 2), (4, 4)]
    assert found.sequences_scores[2:].isneginf().all()


@pytest.mark.parametrize("beams", [1, 3])
def test_constraints_hold(model, beams, random_features):
    options = {"no_repeat_ngram_size": 1, "min_new_tokens": 2, "suppress_tokens": [4], "num_beams": beams}
    for row in model.generate(features=random_features(model, 5), **options):
        assert sorted(written(model, row)) == [2, 5, 6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty_alpha": 0.5}, "does not support penalty_alpha"),
        ({"num_beams": "five"}, "must be a whole number"),
        ({"length_penalty": [1]}, "must be a number"),
        ({"non_final_tokens": "the"}, "must be a list of token ids"),
        ({"generation_config": GenerationConfig(sequence_bias=[[[4], 1.0]])}, "not support sequence_bias"),
        ({"bad_words_ids": [4]}, "a list of lists of token ids"),
        ({"num_beams": 0}, "num_beams is 0"),
        ({"do_sample": True, "temperature": 0}, "temperature is 0"),
        ({"do_sample": True, "num_beams": 2}, "either samples or searches"),
        ({"num_return_sequences": 2}, "at least as many beams"),
        ({"input_ids": torch.tensor([[1, 4]])}, "takes no prompt"),
    ],
)
def test_what_cannot_be_honoured_is_refused(model, options, message, random_features):
    with pytest.raises(ValueError, match=message):
        model.generate(features=random_features(model, 1), **options)


@pytest.mark.parametrize("width", [5, 1280, 1283, 1343])
def test_searching_by_blocks_equals_topk(width):
    scores = torch.randn(40, width, generator=torch.Generator().manual_seed(width))
    scores[0, -1] = scores[1, 0] = 9
    for count in (1, 5):
        torch.testing.assert_close(best_tokens(scores, count), tuple(scores.topk(count)))


def test_drawing_by_blocks_gives_each_token_its_share():
    probabilities = torch.zeros(150)
    probabilities[[3, 63, 64, 149]] = torch.tensor([0.1, 0.3, 0.4, 0.2])
    # An even grid of uniforms, which includes 0.
    uniforms = torch.cartesian_prod(torch.arange(100) / 100, torch.arange(100) / 100)
    shares = draw_tokens(probabilities.expand(len(uniforms), -1), uniforms).bincount(minlength=150) / len(uniforms)
    torch.testing.assert_close(shares, probabilities, atol=0.011, rtol=0)
    assert (shares > 0).equal(probabilities > 0)


@pytest.mark.parametrize("beams", [1, 110])
@torch.no_grad()
def test_bad_words_and_stopping_criteria_give_the_best_that_they_allow(
    model, beams, random_features, enumerate_captions
):
    features = random_features(model, 3)
    usual = [written(model, one) for one in model.generate(features=features, num_beams=beams, min_new_tokens=3)]
    pair, last = list(usual[0][:2]), usual[1][0]
    options = {"bad_words_ids": [pair], "stopping_criteria": [lambda tokens, _: tokens[:, -1] == last]}
    found = model.generate(features=features, num_beams=beams, length_penalty=2.0, **options)
    for feature, sequence in zip(features, found, strict=True):
        caption = written(model, sequence)
        assert tuple(pair) not in pairwise(caption) and last not in caption[:-1]
        if beams > 1:
            allowed = {
                words: float(score) / len(words) ** 2
                for steps in range(1, STEPS + 1)
                for words, _, score in enumerate_captions(model, feature, steps)
                if tuple(pair) not in pairwise(words) and last not in words[:-1]
                if len(words) == STEPS or words[-1] in (last, model.config.eos_token_id)
            }
            assert caption == max(allowed, key=allowed.get)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True}])
def test_a_logits_processor_knows_each_input_by_its_row(model, options, random_features):
    end, words = model.config.eos_token_id, model.processor.token_ids(["red square circle"])[0]
    wanted = [(words[0], end), (*words, end), (words[2], words[1], end)]

    def allowed(item, tokens):
        return [wanted[item][min(len(tokens), len(wanted[item])) - 1]]

    forcing = LogitsProcessorList([PrefixConstrainedLogitsProcessor(allowed, options.get("num_beams", 1))])
    found = model.generate(features=random_features(model, 3), logits_processor=forcing, **options)
    assert [written(model, sequence) for sequence in found] == wanted

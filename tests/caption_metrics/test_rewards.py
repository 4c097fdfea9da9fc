import pytest
from hypothesis import given
from hypothesis import strategies as st

from caption_metrics import score
from caption_metrics.rewards import parse_reward, prepare_reward


def captions(words):
    return st.lists(st.sampled_from(words), min_size=1, max_size=8).map(" ".join)


@given(
    references=st.lists(st.lists(captions(["a", "b", "c"]), min_size=1, max_size=6), min_size=1, max_size=4),
    batch=st.lists(st.tuples(st.integers(0, 3), captions(["a", "b", "c", "x", "y"]), st.booleans()), min_size=1),
    name=st.sampled_from(["cider_d", "rouge_l", "bleu_1", "bleu_4"]),
)
def test_rewards_equal_the_reference_given_an_end_token(references, batch, name, reference_scores):
    batch = [(item % len(references), caption, ended) for item, caption, ended in batch]
    rewards = prepare_reward(name, references)(*zip(*batch, strict=True))
    closed = [[f"{caption} END" for caption in group] for group in references]
    for (item, caption, ended), reward in zip(batch, rewards, strict=True):
        _, expected = reference_scores([caption + " END" * ended] * len(closed), closed)
        assert 100 * reward == pytest.approx(expected[name][item], abs=1e-8)


def test_a_mix_is_the_weighted_sum_and_unscaled(corpus):
    predictions, references = corpus
    parts = score(*corpus, ["bleu", "cider_d"], end_token=True, per_item=True)["per_item"]
    expected = [(cider + 0.5 * bleu) / 100 for cider, bleu in zip(parts["cider_d"], parts["bleu_4"], strict=True)]
    assert prepare_reward("cider_d + 0.5*bleu_4", references)(range(3), predictions, [True] * 3) == pytest.approx(
        expected
    )


def test_a_finished_caption_earns_more_and_an_empty_one_nothing(corpus):
    reward = prepare_reward("cider_d+rouge_l+bleu_4", corpus[1])
    finished, cut, empty = reward([0, 0, 0], ["a dog on the grass", "a dog on the grass", ""], [True, False, True])
    assert finished > cut > empty == 0
    assert reward([], [], []).shape == (0,)


def test_a_reward_does_not_depend_on_the_rest_of_the_batch():
    reward = prepare_reward("cider_d", [["Gate B."], ["A plane"]])
    alone = reward([0], ["gate B."], [True])[0]
    assert alone > 0
    assert reward([0, 1], ["gate B.", "A plane"], [True, True])[0] == alone


def test_fifty_references_beside_one():
    reward = prepare_reward("cider_d", [["red dog runs fast"] * 50, ["blue cat sits still"]])
    assert reward([1, 0, 0], ["blue cat sits still", "red dog runs fast", "blue"], [True] * 3) == pytest.approx(
        [10, 10, 0]
    )


def test_reading_a_spec():
    assert parse_reward("CIDEr_D + 1e-1 * bleu_4+.5*bleu_4") == {"cider_d": 1, "bleu_4": 0.6}


@pytest.mark.parametrize("spec", ["", "meteor", "bleu", "cider_d+", "1.2.3*rouge_l", "0*cider_d", "1e999*cider_d"])
def test_bad_specs_are_refused(spec):
    with pytest.raises(ValueError, match="reward"):
        parse_reward(spec)


@pytest.mark.parametrize(("items", "message"), [([-1], "from 0 to 2"), ([3], "from 0 to 2"), ([0, 1], "2 items")])
def test_bad_batches_are_refused(corpus, items, message):
    with pytest.raises(ValueError, match=message):
        prepare_reward("cider_d", corpus[1])(items, ["a dog"], [True])


def test_without_its_end_the_reward_is_the_published_score(corpus):
    captions, references = corpus[:2]
    expected = score(captions, references, "cider_d", per_item=True)["per_item"]["cider_d"]
    reward = prepare_reward("cider_d_without_end", references)
    for ended in (True, False):
        assert 100 * reward(range(len(captions)), captions, [ended] * len(captions)) == pytest.approx(expected)


def test_typed_rouge_counts_case_and_marks_and_long_captions():
    texts = ["KIRA mug (red)", "kira mug red"]
    reward = prepare_reward("typed_rouge_l", [texts[:1]])([0, 0], texts, [True, True])
    precision, recall = 3 / 4, 3 / 6  # Of "mug", "red" and the end.
    assert reward.tolist() == pytest.approx([1, 2.44 * precision * recall / (recall + 1.44 * precision)])

    words = [f"w{number}" for number in range(80)]
    parts, references = [" ".join(words[:count]) for count in (20, 40)], [[" ".join(words)], ["other words"]]
    assert prepare_reward("cider_d", references)([0, 0], parts, [True, True]).max() < 1e-6
    shorter, longer = prepare_reward("cider_d+typed_rouge_l", references)([0, 0], parts, [True, True])
    assert longer > shorter + 0.2

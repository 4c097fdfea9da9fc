"""The further baselines, the KL penalty, and the measurements of their variance."""

import itertools
import math

import pytest
import torch

from caption_metrics.rewards import prepare_reward
from dataset_scripts.selection import with_column
from trainers import GPCTrainingArguments, LeaveOneOut, NoBaseline, SCSTTrainingArguments
from trainers.baselines import Rewards, SharedSamples
from trainers.loading import as_captioner
from trainers.rewards import Rollouts
from trainers.rows import Rows
from trainers.variance import measure_variance

REWARDS = {"": 0.1, "red": 0.9, "circle": 0.3, "red circle": 2.0, "circle red": 0.0}


def table_reward(captions, references, row):
    return [REWARDS.get(text, 0.5) for text in captions]


def gradient(model, value):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(value, weights, retain_graph=True)])


@pytest.fixture
def seven_captions(make_model):
    return make_model("lstm", ["red circle"], processor_settings={"max_caption_length": 1})


def test_a_worked_example():
    rewards = Rewards(torch.tensor([[1.0, 2.0, 6.0]]), *[torch.zeros(1, 0)] * 3)
    assert LeaveOneOut().advantages(rewards).tolist() == [[-3.0, -1.5, 4.5]]
    assert NoBaseline().advantages(rewards).tolist() == [[1.0, 2.0, 6.0]]


def test_gpc_with_several_samples_has_the_mean_baseline_of_every_choice_of_further_ones(
    make_trainer, seven_captions, shapes
):
    baseline = make_trainer("gpc", seven_captions, shapes["train"], num_samples=4).baseline
    assert baseline == SharedSamples(corpus=2, further_samples=0, greedy=True, sample_weight=2)
    samples, greedy, corpus = [1.0, 2.0, 6.0, 0.5], 3.0, [0.0, 0.25]
    found = baseline.advantages(Rewards(*map(torch.tensor, ([samples], [[]], [[greedy]], [corpus]))))
    for place, own in enumerate(samples):
        pairs = itertools.combinations(samples[:place] + samples[place + 1 :], 2)
        expected = own - sum(sum([*corpus, *pair, greedy]) / 5 for pair in pairs) / 3  # Eq. 11
        assert found[0, place] == pytest.approx(expected)


@pytest.mark.parametrize(
    "arguments",
    [{"baseline": "none"}, {"baseline": "leave-one-out", "num_samples": 2}, {"baseline": "none", "kl_weight": 0.7}],
    ids=str,
)
@pytest.mark.on_cpu
def test_the_expected_update_is_the_exact_gradient(
    monkeypatch, seven_captions, make_trainer, shapes, enumerate_captions, arguments
):
    model = seven_captions
    trainer = make_trainer("scst", model, shapes["train"].select([0]), extras={"reward": table_reward}, **arguments)
    batch = trainer._training_examples()[0]
    model.config.logit_temperature = trainer.args.temperature
    with torch.no_grad():
        at_start = [log_prob for *_, log_prob in enumerate_captions(model, batch["inputs"]["features"][0], 2)]
        model.word_head.bias += torch.linspace(-2, 2, len(model.word_head.bias))
    captions = enumerate_captions(model, batch["inputs"]["features"][0], 2)
    texts = {words: trainer.captioner.processor.decode(list(words)) for words, _, _ in captions}
    objective = sum(
        now.exp() * (REWARDS.get(texts[words], 0.5) - arguments.get("kl_weight", 0) * (now - then))
        for (words, _, now), then in zip(captions, at_start, strict=True)
    )
    expected = 0
    for drawn in itertools.product(captions, repeat=arguments.get("num_samples", 1)):
        tokens = {"rollout": torch.tensor([[(*words, 0)[:2] for words, _, _ in drawn]])}
        rollouts = Rollouts([[texts[words] for words, _, _ in drawn]], [[True] * len(drawn)], tokens)
        monkeypatch.setattr(Rollouts, "drawn", lambda *_, rollouts=rollouts: rollouts)
        chance = math.prod(log_prob.exp().item() for *_, log_prob in drawn)
        expected += chance * gradient(model, -trainer.compute_loss(model, batch))
    torch.testing.assert_close(expected, gradient(model, objective), atol=1e-5, rtol=1e-4)


def test_impossible_baselines_are_refused():
    for arguments, settings in [
        (SCSTTrainingArguments, {"baseline": "leave-one-out", "num_samples": 1}),
        (SCSTTrainingArguments, {"baseline": "mean"}),
        (SCSTTrainingArguments, {"kl_weight": -1}),
        (GPCTrainingArguments, {"baseline": "none"}),
    ]:
        with pytest.raises(ValueError, match="but it must be"):
            arguments("unused", **settings)


def test_measured_variances_are_the_exact_ones(seven_captions, shapes, enumerate_captions):
    model, adapter = seven_captions, as_captioner(seven_captions)
    own = ["red circle", "red"]
    # Only the first 300 rows have two references, and all show one picture.
    data = with_column(shapes["train"].select([0] * 600), "captions", [own] * 300 + [["blue"]] * 300)
    rows = Rows(data, adapter)
    torch.manual_seed(0)
    found = measure_variance(rows, rows, 6, 100, "cider_d", "ptb")

    captions = enumerate_captions(model, rows.inputs([0])["features"][0], 2)
    texts = [adapter.processor.decode(list(words)) for words, _, _ in captions]
    ended = [2 in words for words, _, _ in captions]
    greedy = Rollouts.drawn(adapter, rows.inputs([0]), 0, True)
    uniforms = torch.tensor([log_prob.exp().item() for *_, log_prob in captions])
    scores = torch.stack([gradient(model, log_prob) for *_, log_prob in captions])
    reward = prepare_reward("cider_d", rows.captions)
    for name, has_baseline in [("no-baseline", False), ("scst", True)]:
        exact = 0
        for row in (0, 300):
            advantages = reward([row] * 7, texts, ended) - has_baseline * reward([row], *greedy.texts, *greedy.ended)
            updates = torch.tensor(advantages).float()[:, None] * scores
            exact += float(uniforms @ (updates - uniforms @ updates).square().sum(1)) / 2 / 6
        assert found["variance"][name]["gradient"] == pytest.approx(exact, rel=0.25)

    alone = prepare_reward("cider_d", [[caption] for row in rows.captions for caption in row])
    against_each = torch.tensor(alone([0, 1], greedy.texts[0] * 2, greedy.ended[0] * 2))
    assert found["variance"]["scst"]["baseline"] == pytest.approx(float(against_each.var()))
    assert found["variance"]["no-baseline"]["baseline"] == 0
    mean = float(uniforms @ torch.tensor(reward([0] * 7, texts, ended) + reward([300] * 7, texts, ended)).float()) / 2
    assert found["rewards"]["samples"]["mean"] == pytest.approx(mean, rel=0.1)
    assert all(sum(kind["shares"]) == pytest.approx(1) for kind in found["rewards"].values())

import copy
import itertools
import math

import pytest
import torch

from caption_metrics import score
from captioner.predictions.pipelines import pipeline
from dataset_scripts.selection import with_column
from trainers import Baseline, GPCTrainingArguments
from trainers.baselines import Rewards
from trainers.rewards import Rollouts


def flat_gradient(model, value):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(value, weights, retain_graph=True, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


def table_reward(captions, references, row):
    return [
        {"": 0.1, "red": 0.9, "circle": 0.3, "red circle": 2.0, "circle red": 0.0}.get(text, 0.5) for text in captions
    ]


@pytest.fixture
def tiny_problem(make_model, make_trainer, kind, shapes, enumerate_captions):
    """One input, two words and two steps: seven captions. Gives a trainer, and the exact gradient of its objective."""

    def make(objective, **arguments):
        model = make_model(kind, ["red circle"], processor_settings={"max_caption_length": 1}).train()
        data = with_column(shapes["train"].select([0]), "captions", [["red circle", "circle"]])
        trainer = make_trainer(
            objective, model, data, extras={"reward": table_reward}, supervised_weight=0.0, **arguments
        )
        batch = trainer._training_examples()[0]
        with model.without_dropout():
            captions = enumerate_captions(model, batch["inputs"]["features"][0], 2, trainer.args.temperature)
        texts = [trainer.captioner.processor.decode(list(words)) for words, _, _ in captions]
        expected_reward = sum(p.exp() * r for (*_, p), r in zip(captions, table_reward(texts, [], {}), strict=True))
        return trainer, batch, list(zip(texts, captions, strict=True)), flat_gradient(model, expected_reward)

    return make


@pytest.mark.parametrize("temperature", [1.0, 0.4])
@pytest.mark.parametrize(("objective", "arguments"), [("scst", {}), ("gpc", {"m_l": 2, "m_m": 1, "m_h": 1})])
@pytest.mark.on_cpu
def test_the_expected_update_is_the_gradient_of_the_expected_reward(
    tiny_problem, monkeypatch, objective, arguments, temperature
):
    trainer, batch, captions, exact = tiny_problem(objective, temperature=temperature, **arguments)
    assert len(captions) == 7
    samples, expected = 1 + arguments.get("m_m", 0), 0
    # Every outcome of sampling, weighted by its chance. Any fixed caption can stand for the greedy one.
    for drawn in itertools.product(captions, repeat=samples):
        texts, outcomes = zip(*drawn, captions[3], strict=True)
        tokens = {"rollout": torch.tensor([[(*words, 0)[:2] for words, _, _ in outcomes]])}
        if outcomes[0][1]:
            tokens["rollout_tags"] = torch.tensor([[(*tags, 0)[:2] for _, tags, _ in outcomes]])
        rollouts = Rollouts([list(texts)], [[True] * len(texts)], tokens)
        monkeypatch.setattr(Rollouts, "drawn", lambda *_, rollouts=rollouts: rollouts)
        torch.manual_seed(0)
        chance = math.prod(log_prob.exp().item() for _, _, log_prob in outcomes[:-1])
        expected += chance * flat_gradient(trainer.model, -trainer.compute_loss(trainer.model, batch))
    assert exact.norm() > 0.1
    torch.testing.assert_close(expected, exact, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("objective", "temperature"), [("scst", 1.0), ("gpc", 0.4)])
@pytest.mark.on_cpu
def test_real_samples_average_to_that_gradient(tiny_problem, objective, temperature):
    trainer, _, _, exact = tiny_problem(objective, temperature=temperature)
    torch.manual_seed(0)
    batch = trainer._training_examples().__getitems__([0] * 8000)
    estimate = flat_gradient(trainer.model, -trainer.compute_loss(trainer.model, batch))
    assert (estimate - exact).norm() < 0.1 * exact.norm()


@pytest.mark.on_cpu
def test_a_worked_example_of_equation_13(tiny_problem, monkeypatch):
    trainer, batch, captions, _ = tiny_problem("gpc", m_l=1, m_m=2, m_h=1)
    trainer._training_captions = ["circle"]
    words, tags, log_prob = dict(captions)["red circle"]
    tokens = {"rollout": torch.tensor([[words]])} | ({"rollout_tags": torch.tensor([[tags]])} if tags else {})
    rollouts = Rollouts([["red circle", "", "circle red", "red"]], [[True] * 4], tokens)
    monkeypatch.setattr(Rollouts, "drawn", lambda *_: rollouts)
    # The sample earns 2.0; the training caption 0.3, the further samples 0.1 and 0.0, and the greedy caption 0.9.
    advantage = 2.0 - (0.3 + 0.1 + 0.0 + 0.9) / 4
    assert trainer.compute_loss(trainer.model, batch).item() == pytest.approx(-advantage * log_prob.item(), rel=1e-5)


def test_equation_16_mixes_in_the_supervised_loss(make_model, make_trainer, labelled):
    data = labelled["train"].select([0, 2])  # One caption each.
    model = make_model("mlaic", data["captions"], dropout=0.0, feature_dropout=0.0, embedding_dropout=0.0)
    losses = {}
    for weight in (None, 0.0):
        trainer = make_trainer("scst", model, data, supervised_weight=weight, label_smoothing_factor=0.0)
        batch = trainer._training_examples().__getitems__([0, 1])
        torch.manual_seed(0)
        losses[weight] = trainer.compute_loss(model, batch).item()
    targets = trainer._prepare_inputs(trainer._training_rows.targets([0, 1], [[0], [0]]))
    supervised = model(**batch["inputs"], **targets).loss.item()
    assert losses[0.0] != 0
    assert losses[None] == pytest.approx(0.005 * supervised + 0.995 * losses[0.0], rel=1e-5)


def test_gpc_at_0_0_1_is_scst(make_model, make_trainer, kind, labelled):
    start, found = make_model(kind, labelled["train"]["captions"]), []
    for objective, arguments in [("scst", {}), ("gpc", {"m_l": 0, "m_m": 0, "m_h": 1}), ("gpc", {})]:
        model = copy.deepcopy(start)
        make_trainer(objective, model, labelled["train"], max_steps=3, **arguments).train()
        found.append(model.word_head.weight.cpu())
    assert found[0].equal(found[1])
    assert not found[0].equal(found[2]) and not found[0].equal(start.word_head.weight)


@pytest.mark.parametrize(("m_l", "m_m", "m_h"), [(3, 0, 0), (0, 2, 0), (1, 0, 1), (4, 3, 1)])
def test_each_input_is_compared_with_the_captions_asked_for(tiny_model_folder, make_trainer, shapes, m_l, m_m, m_h):
    data = with_column(shapes["train"].select(range(4)), "captions", [[f"OWN {index}"] for index in range(4)])
    calls = []

    def reward(captions, references, row):
        calls.append((captions, references, row))
        return [len(caption) for caption in captions]

    make_trainer(
        "gpc", tiny_model_folder, data, extras={"reward": reward}, m_l=m_l, m_m=m_m, m_h=m_h, max_steps=1
    ).train()
    assert sorted(row["id"] for _, _, row in calls) == data["id"][:]
    for captions, references, row in calls:
        assert references == row["captions"]
        assert (len(captions), sum(text.startswith("OWN") for text in captions)) == (1 + m_l + m_m + m_h, m_l)


def test_the_reward_is_unscaled_cider_d_of_the_training_set_with_the_end_token(tiny_model_folder, make_trainer, shapes):
    references = shapes["train"]["captions"][:]
    captions = [row[0].replace("red", "blue") for row in references]
    trainer = make_trainer("scst", tiny_model_folder, shapes["train"])
    rewards = trainer._score(range(48), [[text, text] for text in captions], [[True, False]] * 48)
    ended = [[f"{text} eos" for text in row] for row in references]
    for found, texts in [(rewards.samples, [f"{text} eos" for text in captions]), (rewards.greedy, captions)]:
        assert 100 * found.mean().item() == pytest.approx(score(texts, ended, "cider_d")["cider_d"], rel=1e-5)


@pytest.mark.parametrize("objective", ["scst", "gpc"])
def test_rl_from_a_folder_raises_a_reward_and_logs_its_course(tiny_model_folder, make_trainer, shapes, objective):
    def reward(captions, references, row):
        return [caption.count("above") for caption in captions]

    trainer = make_trainer(
        objective,
        tiny_model_folder,
        shapes["train"],
        shapes["validation"],
        {"reward": reward},
        learning_rate=0.03,
        max_steps=30,
        logging_steps=5,
        eval_strategy="steps",
        eval_steps=30,
    )
    trainer.train()
    logs = [entry for entry in trainer.state.log_history if "reward" in entry]
    assert logs[-1]["reward"] > logs[0]["reward"] + 3
    assert logs[0]["advantage"] == pytest.approx(logs[0]["reward"] - logs[0]["baseline"], abs=1e-3)
    assert logs[0].keys() >= {"entropy", "distinct", "dangling"}
    assert trainer.state.log_history[0]["step"] == 0 and trainer.state.log_history[0]["eval_cider_d"] > 0


def test_a_users_baseline_decides_the_advantages(tiny_model_folder, make_trainer, shapes):
    class Indifferent(Baseline):
        def advantages(self, rewards):
            assert (rewards.samples.shape[1], rewards.further_samples.shape[1]) == (3, 2)
            return torch.zeros_like(rewards.samples)

    extras = {"baseline": Indifferent(further_samples=2)}
    trainer = make_trainer("scst", tiny_model_folder, shapes["train"], extras=extras, num_samples=3, max_steps=2)
    before = trainer.model.word_head.weight.clone()
    trainer.train()
    assert trainer.model.word_head.weight.equal(before)


def test_a_reward_that_is_not_a_number_for_each_caption_is_refused(tiny_model_folder, make_trainer, shapes):
    trainer = make_trainer("scst", tiny_model_folder, shapes["train"], extras={"reward": lambda *_: [1.0]})
    with pytest.raises(ValueError, match="one finite number for each"):
        trainer.train()


def test_a_baseline_needs_something_to_compare_with():
    with pytest.raises(ValueError, match="no caption to compare with"):
        Baseline().advantages(Rewards(torch.ones(2, 1), *torch.ones(3, 2, 0)))


@pytest.mark.parametrize(
    "arguments",
    [
        {"m_h": 2},
        {"m_l": -1},
        {"m_l": 0, "m_m": 0, "m_h": 0},
        {"num_samples": 0},
        {"learning_rate": -1},
        {"reward": "spice"},
    ],
)
def test_impossible_settings_are_refused_at_construction(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        GPCTrainingArguments(**arguments)


@pytest.mark.parametrize(("keep_best_model", "saved"), [(False, 0.4), (True, 1.0)])
def test_the_saved_model_scores_at_the_temperature_of_the_weights_that_were_kept(
    make_trainer, tiny_model_folder, shapes, tmp_path, keep_best_model, saved
):
    """A huge rate wrecks the model, so the best one is the start."""
    settings = {"temperature": 0.4, "learning_rate": 3.0, "max_steps": 2, "keep_best_model": keep_best_model}
    trainer = make_trainer("scst", tiny_model_folder, shapes["train"], shapes["validation"], **settings)
    trainer.train()
    trainer.save_model(tmp_path)
    pipe = pipeline(tmp_path)
    assert pipe.model.config.logit_temperature == saved
    inputs = pipe.processor(shapes["test"]["file"][:])
    written = pipe.model.generate(**inputs, num_beams=1, min_new_tokens=0, return_dict_in_generate=True)
    with torch.no_grad():
        replayed = (
            trainer.model(**inputs, rollout=written.sequences[:, None, 1:].to(trainer.model.device))
            .log_probs[:, 0]
            .cpu()
        )
    torch.testing.assert_close(written.sequences_scores, replayed, atol=1e-3, rtol=1e-3)

"""Measures, at one model, the rewards that RL sees and the noise that each baseline leaves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from caption_metrics.rewards import prepare_reward
from modeling_captioning.modeling_base import Captioner
from trainers.arguments import LEAVE_ONE_OUT_SAMPLES
from trainers.baselines import NAMED_BASELINES, Baseline, Rewards
from trainers.rewards import Reward, Rollouts, score_rollouts
from trainers.rows import Rows

# The paper's bounds between low, medium and high rewards.
REWARD_BOUNDS = (0.2, 0.7)
# Each with the number of samples that it trains on. All are given the same draws.
_COMPARED: dict[str, tuple[Baseline, int]] = {
    "no-baseline": (NAMED_BASELINES["none"], 1),
    "scst": (Baseline(greedy=True), 1),
    "gpc": (Baseline(corpus=2, further_samples=2, greedy=True), 1),
    "leave-one-out": (NAMED_BASELINES["leave-one-out"], LEAVE_ONE_OUT_SAMPLES),
}
_DRAWN = Baseline(corpus=2, greedy=True)


def measure_variance(
    train: Rows, validation: Rows, batch_size: int, batches: int, reward: str, tokenizer: str
) -> dict[str, Any]:
    """Uses up to `batches` batches of each split, and the global random state.

    Returns:
        `rewards`: for corpus, sampled and greedy captions, their mean and their shares of low, medium and high.
        `variance`: for each baseline, that of the `advantage` over training inputs; that of the `baseline` over which
        one of a validation input's references is used, which is the paper's noise; and that of a batch's `gradient`
        over draws, summed over the weights.
    """
    model = train.model
    corpus = [caption for captions in train.captions for caption in captions]
    score = prepare_reward(reward, train.captions, tokenizer)
    drawn: list[Rewards] = []
    gaps: dict[str, list[float]] = {name: [] for name in _COMPARED}
    for rows in _some_batches(range(len(train)), batch_size, batches):
        inputs = send_to_device(train.inputs(rows), model.device)
        pair = [Rollouts.drawn(model, inputs, LEAVE_ONE_OUT_SAMPLES, True) for _ in range(2)]
        drawn += [score_rollouts(score, _DRAWN, corpus, rows, draw.texts, draw.ended) for draw in pair]
        for name in _COMPARED:
            gaps[name].append(_gradient_gap(model, inputs, name, pair, drawn[-2:]))

    rewards = Rewards(*map(torch.cat, zip(*drawn, strict=True)))
    noise = _reference_noise(validation, corpus, batch_size, batches, reward, tokenizer)
    return {
        "inputs": len(rewards.samples) // 2,
        "batch_size": min(batch_size, len(train)),
        "rewards": {kind: _distribution(getattr(rewards, kind)) for kind in ("corpus", "samples", "greedy")},
        "variance": {
            name: {
                "advantage": float(_advantages(name, rewards).var()),
                "baseline": noise.get(name),
                "gradient": float(np.mean(gaps[name])) / 2,
            }
            for name in _COMPARED
        },
    }


def _some_batches(rows: Sequence[int], batch_size: int, batches: int) -> list[list[int]]:
    order = torch.tensor(rows)[torch.randperm(len(rows))].split(batch_size)
    return [batch.tolist() for batch in order[:batches] if len(batch) == len(order[0])]


def _advantages(name: str, drawn: Rewards) -> Tensor:
    baseline, trained = _COMPARED[name]
    return baseline.advantages(
        Rewards(
            drawn.samples[:, :trained],
            drawn.samples[:, trained : trained + baseline.further_samples],
            drawn.greedy[:, : int(baseline.greedy)],
            drawn.corpus[:, : baseline.corpus],
        )
    )


def _gradient_gap(model: Captioner, inputs: Any, name: str, pair: list[Rollouts], rewards: list[Rewards]) -> float:
    """The squared distance between two draws' gradients, whose mean is twice the variance."""
    was_training = model.training
    model.train()  # cuDNN cannot differentiate an LSTM otherwise. Replay has no dropout.
    weights = nn.ParameterList(weight for weight in model.parameters() if weight.requires_grad)
    weights.zero_grad()
    for sign, draw, scored in zip((1, -1), pair, rewards, strict=True):
        log_probs = model(**inputs, **draw.first(_COMPARED[name][1])).log_probs
        (sign * _advantages(name, scored).to(log_probs) * log_probs).mean().backward()
    gap = sum(float(weight.grad.square().sum()) for weight in weights if weight.grad is not None)
    weights.zero_grad()
    model.train(was_training)
    return gap


def _reference_noise(
    split: Rows, corpus: list[str], batch_size: int, batches: int, reward: str, tokenizer: str
) -> dict[str, float]:
    """Scores the same captions against each of an input's references alone. Empty if no input has two."""
    several = [row for row, captions in enumerate(split.captions) if len(captions) > 1]
    if not several:
        return {}
    score: Reward = prepare_reward(reward, [[caption] for texts in split.captions for caption in texts], tokenizer)
    firsts = np.cumsum([0, *map(len, split.captions)]).tolist()
    found: dict[str, list[float]] = {name: [] for name in _COMPARED}
    for rows in _some_batches(several, batch_size, batches):
        inputs = send_to_device(split.inputs(rows), split.model.device)
        draw = Rollouts.drawn(split.model, inputs, LEAVE_ONE_OUT_SAMPLES, True)
        for row, texts, ended in zip(rows, draw.texts, draw.ended, strict=True):
            others = [corpus[index] for index in torch.randint(len(corpus), (_DRAWN.corpus,)).tolist()]
            captions, flags = texts + others, ended + [True] * len(others)
            references = range(firsts[row], firsts[row + 1])
            items = [reference for reference in references for _ in captions]
            values = torch.as_tensor(score(items, captions * len(references), flags * len(references)))
            rewards = Rewards(*values.view(len(references), -1).split([LEAVE_ONE_OUT_SAMPLES, 0, 1, len(others)], 1))
            for name in _COMPARED:
                found[name].append(float((rewards.samples[:, 0] - _advantages(name, rewards)[:, 0]).var()))
    return {name: float(np.mean(variances)) for name, variances in found.items()}


def _distribution(rewards: Tensor) -> dict[str, Any]:
    groups = torch.bucketize(rewards.flatten().contiguous(), torch.tensor(REWARD_BOUNDS), right=True)
    return {"mean": float(rewards.mean()), "shares": (groups.bincount(minlength=3) / len(groups)).tolist()}

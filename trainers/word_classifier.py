"""Fits the classifier of likely words. It takes a second, so each fold has its own.

A word's logit is a fitted sum of three things: how near the input lies to the word in SigLIP's space, a ridge
regression on the input's feature, and the word's frequency. Each is linear in the feature, and so is their sum.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from modeling_captioning.likely_words import directions_from

_RIDGE = 1.0  # As much as one input, since directions have length 1.
_CONSTANT = 10.0  # A channel so large that the intercept is hardly shrunk.
_MOST_BLENDED = 500  # inputs. Four numbers need no more.
_BY_FREQUENCY_ALONE = (0.0, 0.0, 1.0, 0.0)


class Classifier(NamedTuple):
    centre: Tensor  # (channels,)
    weight: Tensor  # (words, channels)
    bias: Tensor  # (words,)
    frequency: Tensor  # (words,)
    # (inputs, words): each training input's evidence, as if it had been left out. With the evidence of the fit
    # itself, which knows the caption, a decoder would learn to trust it blindly.
    left_out_evidence: Tensor


class Regression(NamedTuple):
    weight: Tensor  # (words, channels + 1), of which the last is the intercept
    left_out: Tensor  # (inputs, words)


def fit_classifier(pooled: Tensor, shares: Tensor, is_known: Tensor, word_vectors: Tensor | None) -> Classifier:
    """
    Args:
        pooled: (inputs, channels).
        shares: (inputs, words), the share of each input's captions that have the word.
        is_known: (inputs, words). Of an input with labels and no caption, only the labels' words are known.
        word_vectors: (words, channels), if the backbone has a text tower.
    """
    centre = functional.normalize(pooled.double()).mean(0)
    x, shares = directions_from(centre, pooled.double()), shares.double() * is_known
    regression = _regress(x, shares, is_known)
    near = _zero_shot_weight(x, word_vectors, shares.shape[1])  # (words, channels)

    counts, known = shares.sum(0), is_known.sum(0)
    frequency = _never_certain(counts, known)
    counts_elsewhere = counts - shares
    frequency_elsewhere = _never_certain(counts_elsewhere, known - is_known.long())
    signals = [
        x @ near.T,
        (regression.left_out - frequency_elsewhere) / _deviation(frequency_elsewhere),
        frequency_elsewhere.logit(),
        torch.ones(()).expand_as(shares),
    ]
    # A word that no other input has is only listed because this one has it, which would give the answer away.
    blend = _logistic_regression(signals, shares, is_known & (counts_elsewhere > 1e-6))

    of_nearness, of_regression, of_frequency, offset = blend
    scale = of_regression / _deviation(frequency)
    weight = of_nearness * near + scale[:, None] * regression.weight[:, :-1]
    bias = scale * (regression.weight[:, -1] - frequency) + of_frequency * frequency.logit() + offset
    left_out = sum(factor * signal for factor, signal in zip(blend, signals, strict=True))
    evidence = torch.sigmoid(left_out) - frequency_elsewhere  # type: ignore[arg-type]
    return Classifier(*(part.float() for part in (centre, weight, bias, frequency, evidence)))


def _regress(x: Tensor, shares: Tensor, is_known: Tensor) -> Regression:
    """Ridge regression. Words that are known for the same inputs are solved together."""
    x = functional.pad(x, (0, 1), value=_CONSTANT)
    weight, left_out = x.new_zeros(shares.shape[1], x.shape[1]), torch.zeros_like(shares)
    patterns, pattern_of_word = is_known.unique(dim=1, return_inverse=True)
    for number, rows in enumerate(patterns.T):
        words, own = pattern_of_word == number, x * rows[:, None]
        solver = torch.linalg.solve(own.T @ own + _RIDGE * torch.eye(x.shape[1]), own.T)  # (channels, inputs)
        weight[words] = (solver @ shares[:, words]).T
        leverage = (own * solver.T).sum(1, keepdim=True)
        left_out[:, words] = (x @ weight[words].T - leverage * shares[:, words]) / (1 - leverage)
    weight[:, -1] *= _CONSTANT
    return Regression(weight, left_out)


def _zero_shot_weight(x: Tensor, word_vectors: Tensor | None, words: int) -> Tensor:
    """Scaled so that the training inputs' scores have a deviation of 1."""
    if word_vectors is None:
        return x.new_zeros(words, x.shape[1])
    # What all the words share says only which language and subject they are of.
    directions = functional.normalize(word_vectors.double() - word_vectors.mean(0))
    return directions / (x @ directions.T).std(correction=0).clamp(min=1e-3)


def _never_certain(counts: Tensor, inputs: Tensor) -> Tensor:
    """A frequency that stays half an input away from 0 and from 1."""
    inputs = inputs.clamp(min=1)
    return counts.clamp(min=0.5).minimum(inputs - 0.5) / inputs


def _deviation(frequency: Tensor) -> Tensor:
    return (frequency * (1 - frequency)).sqrt()


@torch.enable_grad()
def _logistic_regression(signals: list[Tensor], shares: Tensor, is_used: Tensor) -> Tensor:
    """A factor for each signal. With very few inputs, the result stays near the words' frequencies."""
    rows = slice(None, None, 1 + len(shares) // _MOST_BLENDED)
    cells = torch.stack([signal[rows][is_used[rows]] for signal in signals], 1)
    targets, prior = shares[rows][is_used[rows]], torch.tensor(_BY_FREQUENCY_ALONE, dtype=torch.float64)
    blend = prior.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([blend], max_iter=50, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = functional.binary_cross_entropy_with_logits(cells @ blend, targets, reduction="sum")
        loss = loss + (blend - prior).square().sum() / 2
        loss.backward()
        return loss

    optimizer.step(closure)
    return blend.detach()

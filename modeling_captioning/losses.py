"""The supervised losses, and the log-probabilities that RL differentiates."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional


def target_log_probs(logits: Tensor, targets: Tensor, smoothing: float, allowed: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and the mean entropy, which has no gradient.

    Smoothing gives a share of each target to the `allowed` tokens, in equal parts.
    """
    return _TargetLogProbs.apply(logits, targets[:, None], smoothing, allowed / allowed.sum())


class _TargetLogProbs(torch.autograd.Function):
    """Spares the passes over (tokens, vocabulary) that autograd would spend on `gather`, smoothing and entropy."""

    @staticmethod
    def forward(
        context: Any, logits: Tensor, targets: Tensor, smoothing: float, spread: Tensor
    ) -> tuple[Tensor, Tensor]:
        with torch.autocast(logits.device.type, enabled=False):
            probabilities = logits.softmax(-1)
            # The likeliest token gives the normaliser, which spares a second exponential of every logit.
            normaliser = logits.amax(-1) - probabilities.amax(-1).log()
            chosen = logits.gather(1, targets)[:, 0]
            if smoothing:
                chosen = (1 - smoothing) * chosen + smoothing * (logits @ spread.to(logits))
            chosen = chosen - normaliser
            entropy = normaliser.mean() - torch.dot(probabilities.flatten(), logits.flatten()) / len(logits)
        context.save_for_backward(probabilities, targets, spread)
        context.smoothing = smoothing
        context.mark_non_differentiable(entropy)
        return chosen, entropy

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        probabilities, targets, spread = context.saved_tensors
        gradient, smoothing = gradient[:, None], context.smoothing
        result = (probabilities - smoothing * spread).mul_(-gradient) if smoothing else probabilities * -gradient
        return result.scatter_add_(1, targets, (1 - smoothing) * gradient), None, None, None


def object_margin_loss(logits: Tensor, counts: Tensor) -> Tensor:
    """MLAIC's Eq. 11, per image: each present category must outscore each absent one by 1.

    A present category weighs its share of the image's instances, so an image without objects adds nothing.
    """
    shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
    shortfall = functional.relu(1 - logits[:, :, None] + logits[:, None, :])  # (images, present, absent)
    return (shortfall * shares[:, :, None] * (counts == 0)[:, None, :]).sum((1, 2))

"""The supervised losses."""

from torch import Tensor
from torch.nn import functional


def smoothed_nll(log_probs: Tensor, targets: Tensor, smoothing: float, allowed: Tensor) -> Tensor:
    """Per token. Smoothing spreads its share over the `allowed` tokens only."""
    loss = -log_probs.gather(1, targets[:, None])[:, 0]
    if smoothing:
        spread = -(log_probs * allowed).sum(-1) / allowed.sum()
        loss = (1 - smoothing) * loss + smoothing * spread
    return loss


def object_margin_loss(logits: Tensor, counts: Tensor) -> Tensor:
    """MLAIC's Eq. 11, per image: each present category must outscore each absent one by 1.

    A present category weighs its share of the image's instances, so an image without objects adds nothing.
    """
    shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
    shortfall = functional.relu(1 - logits[:, :, None] + logits[:, None, :])  # (images, present, absent)
    return (shortfall * shares[:, :, None] * (counts == 0)[:, None, :]).sum((1, 2))

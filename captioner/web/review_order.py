"""Which pictures' captions would teach the most."""

import torch
from torch import Tensor
from torch.nn import functional


def teaching_order(candidates: Tensor, captioned: Tensor) -> list[int]:
    """Ranks feature vectors by greedy facility location.

    Each next one is most like the most candidates that no captioned picture is like yet. So typical pictures come
    first, and each kind gets its turn. Those that the model is least sure of would be the odd ones, which teach little.
    """
    centre = candidates.mean(0)
    own, others = functional.normalize(candidates - centre), functional.normalize(captioned - centre)
    likeness = own @ own.T
    covered = functional.pad(own @ others.T, (0, 1)).amax(1)
    order: list[int] = []
    for _ in range(len(own)):
        gains = (likeness - covered).clamp_(min=0).sum(1)
        gains[order] = -1
        order.append(int(gains.argmax()))
        covered = torch.maximum(covered, likeness[order[-1]])
    return order

"""Remembers the weights that validated best."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn


@dataclass
class BestModel:
    """`summary` holds the step, its scores and some of its captions; `weights` all that training can change."""

    value: float | None = None
    summary: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)

    def is_beaten_by(self, value: float, ties_too: bool) -> bool:
        return self.value is None or value > self.value or (ties_too and value == self.value)

    def replace(self, value: float, summary: dict[str, Any], model: nn.Module | None) -> None:
        self.value, self.summary = value, summary
        if model is not None:
            frozen = {
                name for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad
            }
            self.weights = {
                name: tensor.to("cpu", copy=True).contiguous()
                for name, tensor in model.state_dict().items()
                if name not in frozen
            }

    def restore(self, model: nn.Module) -> None:
        model.load_state_dict(self.weights, strict=False)

"""Linear layers that suit a CPU. On other devices, and under autocast, they are `functional.linear`."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

# torch multiplies float32 matrices with MKL, which runs at half the speed of oneDNN on AMD processors.
_HAS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    and all(hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight"))
)
_FEWEST_WEIGHTS = 2**16
_USUAL_ROWS = 64


def suits_onednn(weight: Tensor, fewest_weights: int = _FEWEST_WEIGHTS) -> bool:
    return bool(
        _HAS_ONEDNN
        and weight.is_cpu
        and weight.dtype == torch.float32
        and weight.numel() >= fewest_weights
        and torch.backends.mkldnn.enabled
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
    )


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not suits_onednn(weight):
        return functional.linear(inputs, weight, bias)
    if inputs.ndim == 2:
        return _Linear.apply(inputs, weight, bias)
    return _Linear.apply(inputs.flatten(0, -2), weight, bias).unflatten(0, inputs.shape[:-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        for_inputs, for_weight, for_bias = context.needs_input_grad
        return (
            _product(gradient, weight.T) if for_inputs else None,
            _product(gradient.T, inputs.T) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )


class LoopLinear:
    """A linear layer for one run of a loop, during which its weight does not change.

    The weight is laid out for oneDNN once. Its gradient is one large product after the loop, where autograd would
    write and add a whole weight matrix for each step.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.weight, self.bias = weight, bias
        self._is_fast = suits_onednn(weight)
        self._packed: Tensor | None = None
        self._steps: list[tuple[Tensor, Tensor]] = []
        self._ticket: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        if not self._is_fast:
            return functional.linear(inputs, self.weight, self.bias)
        if self._packed is None:
            self._packed = torch.ops.mkldnn._reorder_linear_weight(self.weight.detach(), _USUAL_ROWS)
        if not torch.is_grad_enabled():
            return _product(inputs, self._packed, self.bias)
        if self._ticket is None:
            self._ticket = _AfterTheLoop.apply(self.weight, self._steps)
        return _LoopStep.apply(inputs, self._ticket, self.bias, self.weight.detach(), self._packed, self._steps)


class StepLinear(LoopLinear):
    """A layer that decoding applies at each step, and teacher forcing, which needs gradients, once for all steps."""

    def __call__(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias) if torch.is_grad_enabled() else super().__call__(inputs)


class _LoopStep(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, inputs: Tensor, ticket: Tensor, bias: Tensor | None, weight: Tensor, packed: Tensor, steps: list
    ) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.steps = steps
        return _product(inputs, packed, bias)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        for_inputs, for_weight, for_bias = context.needs_input_grad[:3]
        if for_weight:
            context.steps.append((inputs.detach(), gradient))
        return (
            _product(gradient, weight.T) if for_inputs else None,
            gradient.new_zeros(()) if for_weight else None,
            gradient.sum(0) if for_bias else None,
            *(None, None, None),
        )


class _AfterTheLoop(torch.autograd.Function):
    """Every step takes this function's result as an input, so autograd runs its backward after all of theirs."""

    @staticmethod
    def forward(context: Any, weight: Tensor, steps: list) -> Tensor:
        context.steps = steps
        return weight.new_zeros(())

    @staticmethod
    @once_differentiable
    def backward(context: Any, _: Tensor) -> tuple[Tensor, None]:
        inputs, gradients = (torch.cat(parts) for parts in zip(*context.steps, strict=True))
        context.steps.clear()
        return _product(gradients.T, inputs.T), None

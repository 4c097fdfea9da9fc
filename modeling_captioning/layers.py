"""Layers that compute what torch's do, faster on a CPU. On other devices they are torch's.

torch multiplies float32 matrices with MKL, which has half the speed of oneDNN on AMD processors with AVX-512. So this
file, and no other, calls torch's private oneDNN operators. They may change in any release, and are checked before use.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

logger = logging.getLogger(__name__)

_USUAL_ROWS = 64
_KERNELS_KEPT = "128"

FEWEST_WEIGHTS = 2**16  # In a smaller layer, the call costs more than oneDNN saves.
_LOOP_LAYERS: ContextVar[dict[int, "PackedLinear"] | None] = ContextVar("loop_layers", default=None)


def suits(weight: Tensor) -> bool:
    return bool(
        weight.is_cpu
        and weight.dtype == torch.float32
        and torch.backends.mkldnn.enabled
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
        and is_usable()
    )


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` without autograd. The weight may be packed."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` without autograd."""
    return onednn_linear(left, right.T) if is_always_faster() else left @ right


def is_always_faster() -> bool:
    """Without AVX-512, oneDNN gains nothing on large matrices, and less on small ones than laying them out costs it."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def pack(weight: Tensor) -> Tensor:
    """Lays a linear layer's weight out for oneDNN, which would otherwise do so at each call."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _USUAL_ROWS)


class RoundedLinear:
    """Frozen linear layers side by side, as one product in bfloat16. The tanh GELU after it costs no further pass."""

    def __init__(self, *layers: nn.Linear, with_gelu: bool = False) -> None:
        self.packed = pack(torch.cat([layer.weight.bfloat16() for layer in layers]))
        self.bias, self.with_gelu = torch.cat([layer.bias for layer in layers]).bfloat16(), with_gelu

    def __call__(self, inputs: Tensor) -> Tensor:
        after: Any = ("gelu", [], "tanh") if self.with_gelu else ("none", [], "")
        return torch.ops.mkldnn._linear_pointwise(inputs.bfloat16(), self.packed, self.bias, *after)


class PackedConvolution(nn.Module):
    """A frozen `nn.Conv2d`, and the ReLU after it if there is one."""

    def __init__(self, layer: nn.Conv2d, relu: bool) -> None:
        super().__init__()
        self.geometry = (list(layer.padding), list(layer.stride), list(layer.dilation), layer.groups)
        self.layer, self.activation = layer, "relu" if relu else "none"
        self.packed: Tensor | None = None

    def forward(self, pixels: Tensor) -> Tensor:
        operators = torch.ops.mkldnn
        if self.packed is None:
            self.packed = operators._reorder_convolution_weight(self.layer.weight, *self.geometry, list(pixels.shape))
        return operators._convolution_pointwise(
            pixels, self.packed, self.layer.bias, *self.geometry, self.activation, [], ""
        )


@cache
def is_usable() -> bool:
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    try:
        compare_with_plain_torch()
    except Exception as error:  # A private operator may be gone, take other arguments or give other numbers.
        logger.warning("oneDNN's operators have changed in this torch, so slower ones are used (%.200s).", error)
        return False
    return True


@torch.no_grad()
def compare_with_plain_torch() -> None:
    # On a random stream of its own: the check must not change what a seeded run draws.
    with torch.random.fork_rng([]), torch.device("cpu"):
        layer, convolution = nn.Linear(24, 16, dtype=torch.float32), nn.Conv2d(3, 4, 3, 2, 1, dtype=torch.float32)
        rows, pixels = torch.randn(5, 24, dtype=torch.float32), torch.randn(2, 3, 8, 8, dtype=torch.float32)
    pairs = [
        (onednn_linear(rows, layer.weight, layer.bias), layer(rows)),
        (onednn_linear(rows, pack(layer.weight), layer.bias), layer(rows)),
        (
            onednn_linear(rows.T, rows.T),
            functional.linear(rows.T, rows.T),
        ),  # Gradients are products of transposed matrices.
        (PackedConvolution(convolution, relu=True)(pixels), convolution(pixels).relu()),
    ]
    if not all(fast.shape == plain.shape and fast.allclose(plain, atol=1e-4) for fast, plain in pairs):
        raise ValueError("their results differ")


def limit_kernel_cache() -> None:
    """oneDNN compiles a kernel for each shape of product, and by default keeps 1,024 in each of two caches.

    Captions give new shapes at almost every step, so a run would grow by about a gigabyte. The limits are read at the
    first product, and a user's own win.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, _KERNELS_KEPT)


class Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.numel() < FEWEST_WEIGHTS or not suits(weight):
        return functional.linear(inputs, weight, bias)
    if inputs.ndim != 2:
        return linear(inputs.flatten(0, -2), weight, bias).unflatten(0, inputs.shape[:-1])
    layers = _LOOP_LAYERS.get()
    if layers is None:
        return _Product.apply(inputs, weight, bias)
    if id(weight) not in layers:
        layers[id(weight)] = PackedLinear(weight)
    return layers[id(weight)](inputs, bias)


def large_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For the rows (tokens, channels) of a model that is too large to keep a packed copy of."""
    if suits(weight) and is_always_faster():
        return _Product.apply(inputs, weight, bias)
    return functional.linear(inputs, weight, bias)


@contextmanager
def loop_over_steps() -> Iterator[None]:
    """Marks a loop that applies the same weights at every step, so that each is packed only once."""
    token = _LOOP_LAYERS.set({})
    try:
        yield
    finally:
        _LOOP_LAYERS.reset(token)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        return onednn_linear(inputs, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        for_inputs, for_weight, for_bias = context.needs_input_grad
        return (
            product(gradient, weight) if for_inputs else None,
            product(gradient.T, inputs) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )


class PackedLinear:
    """Applies a weight that does not change between calls.

    Its gradient is one large product after the last call, where autograd would add a whole matrix for each.
    """

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.packed = weight, pack(weight)
        self._steps: list[tuple[Tensor, Tensor]] = []  # Each call's inputs and gradient.
        self._placeholder: Tensor | None = None

    def __call__(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        if not torch.is_grad_enabled():
            return onednn_linear(inputs, self.packed, bias)
        if self._placeholder is None:
            self._placeholder = _DeferredWeightGradient.apply(self.weight, self._steps)
        return _PackedProduct.apply(inputs, self._placeholder, bias, self.weight.detach(), self.packed, self._steps)


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, inputs: Tensor, _: Tensor, bias: Tensor | None, weight: Tensor, packed: Tensor, steps: list
    ) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.steps = steps
        return onednn_linear(inputs, packed, bias)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        for_inputs, for_weight, for_bias = context.needs_input_grad[:3]
        if for_weight:
            context.steps.append((inputs.detach(), gradient))
        return (
            product(gradient, weight) if for_inputs else None,
            gradient.new_zeros(()) if for_weight else None,
            gradient.sum(0) if for_bias else None,
            *(None, None, None),
        )


class _DeferredWeightGradient(torch.autograd.Function):
    """Gives a placeholder that every step takes as an input, so autograd runs this backward after all of theirs."""

    @staticmethod
    def forward(context: Any, weight: Tensor, steps: list) -> Tensor:
        context.steps = steps
        return weight.new_zeros(())

    @staticmethod
    @once_differentiable
    def backward(context: Any, _: Tensor) -> tuple[Tensor, None]:
        inputs, gradients = (torch.cat(parts) for parts in zip(*context.steps, strict=True))
        context.steps.clear()
        return product(gradients.T, inputs), None


class LSTMCell(nn.LSTMCell):
    def forward(  # type: ignore[override]
        self, inputs: Tensor, state: tuple[Tensor, Tensor], further_gates: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """As in torch. `further_gates` is the share of an input whose weights lie elsewhere."""
        hidden, cell = state
        gates = linear(inputs, self.weight_ih, self.bias_ih)
        if further_gates is not None:
            gates = gates + further_gates
        return lstm_update(gates + linear(hidden, self.weight_hh, self.bias_hh), cell)


def lstm_update(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """The next hidden and cell state, from gates in the order of `nn.LSTM`."""
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    cell = torch.addcmul(forget_gate.sigmoid() * cell, input_gate.sigmoid(), _tanh(candidate))
    return output_gate.sigmoid() * _tanh(cell), cell


def _tanh(values: Tensor) -> Tensor:
    if values.is_cpu and values.dtype == torch.float32:
        return 2 * (2 * values).sigmoid() - 1  # Several times faster there than torch's own.
    return values.tanh()


class Dropout(nn.Dropout):
    def forward(self, values: Tensor) -> Tensor:
        if not (self.training and self.p and values.is_cpu):
            return super().forward(values)
        # On a CPU, uniform numbers take a quarter of the time of Bernoulli draws.
        return values * torch.rand(values.shape).ge_(self.p).div_(1 - self.p).to(values.dtype)


def at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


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


class Packing:
    """Only attention needs captions side by side. The other layers work on a list of tokens, with no padding."""

    def __init__(self, captions: int, steps: int, places: Tensor) -> None:
        self.shape, self.places = (captions, steps), places  # Each token's place in (captions * steps).
        self.caption_of_token = places // steps
        self.step_of_token = places - self.caption_of_token * steps  # ONNX export has no `%` for a free size.
        self.is_full = places.shape[0] == captions * steps

    def pad(self, tokens: Tensor) -> Tensor:
        """(tokens, ...) to (captions, steps, ...)."""
        if not self.is_full:
            blank = tokens.new_zeros(self.shape[0] * self.shape[1], *tokens.shape[1:])
            tokens = blank.index_copy(0, self.places, tokens)
        return tokens.unflatten(0, self.shape)

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1) if self.is_full else padded.flatten(0, 1).index_select(0, self.places)

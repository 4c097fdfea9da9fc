"""Additive attention scores, w . tanh(key + query), for each caption and each cell of its input's grid."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_NUMBERS_IN_CACHE = 2**18


def attention_scores(keys: Tensor, queries: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    """Keys (inputs, cells, size) and queries (captions, size) to (captions, cells), up to a constant.

    `inputs` says which keys each query meets.
    """
    if (
        keys.is_cpu
        and keys.dtype == queries.dtype == weight.dtype == torch.float32
        and not torch.compiler.is_compiling()
    ):
        return _ScoresInChunks.apply(keys, queries, inputs, weight)
    return (keys.index_select(0, inputs) + queries[:, None]).tanh() @ weight


class _ScoresInChunks(torch.autograd.Function):
    """Works on a few captions at a time, which fit a CPU's cache, and computes them again for the gradient.

    It uses tanh(x) = 2 sigmoid(2x) - 1, since torch's sigmoid is several times faster there.
    """

    @staticmethod
    def forward(context: Any, keys: Tensor, queries: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(keys, queries, inputs, weight)
        return torch.cat([active @ weight for _, active in _activations(keys, queries, inputs)]).mul_(2)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        keys, queries, inputs, weight = context.saved_tensors
        for_keys, for_queries, for_weight = map(torch.zeros_like, (keys, queries, weight))
        for rows, active in _activations(keys, queries, inputs):
            for_weight += gradient[rows].flatten() @ active.flatten(0, 1)
            slope = active.addcmul_(active, active, value=-1).mul_(gradient[rows, :, None])
            for_queries[rows] = slope.sum(1)
            for_keys.index_add_(0, inputs[rows], slope)
        return for_keys.mul_(4 * weight), for_queries.mul_(4 * weight), None, for_weight.mul_(2)


def _activations(keys: Tensor, queries: Tensor, inputs: Tensor) -> Iterator[tuple[slice, Tensor]]:
    count, doubled = max(1, _NUMBERS_IN_CACHE // keys[0].numel()), 2 * queries[:, None]
    buffer = keys.new_empty(count, *keys.shape[1:])
    for start in range(0, len(queries), count):
        rows = slice(start, start + count)
        chosen = torch.index_select(keys, 0, inputs[rows], out=buffer[: len(queries[rows])])
        yield rows, torch.add(doubled[rows], chosen, alpha=2, out=chosen).sigmoid_()

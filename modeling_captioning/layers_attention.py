"""Additive attention scores, w . tanh(key + query), for each caption and each cell of its input's grid."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_FEWEST_NUMBERS = 2**12  # In a smaller grid, a call for each caption costs more than it saves.
# Within this, a key whose exponential leaves the range of float32 saturates the tanh anyway.
_LARGEST_QUERY = 32


def attention_scores(keys: Tensor, queries: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    """Keys (inputs, cells, size) and queries (captions, size) to (captions, cells), up to a constant.

    `inputs` says which keys each query meets.
    """
    if (
        keys.is_cpu
        and keys.dtype == queries.dtype == weight.dtype == torch.float32
        and not torch.compiler.is_compiling()
        and keys[0].numel() >= _FEWEST_NUMBERS
        and queries.abs().max() < _LARGEST_QUERY
    ):
        return _ScoresByCaption.apply(keys, queries, inputs, weight)
    return (keys.index_select(0, inputs) + queries[:, None]).tanh() @ weight


class _ScoresByCaption(torch.autograd.Function):
    """Works on one caption at a time, which fits a CPU's cache, and computes it again for the gradient.

    tanh(k + q) = 2 / (1 + exp(-2k) exp(-2q)) - 1, so a pair of a key and a query needs no exponential of its own.
    """

    @staticmethod
    def forward(context: Any, keys: Tensor, queries: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
        keys, queries = (part.mul(-2 / math.log(2)).exp2_() for part in (keys, queries))  # Quicker than `exp`.
        context.save_for_backward(keys, queries, inputs, weight)
        return torch.stack([active @ weight for _, active in _sigmoids(keys, queries, inputs)]).mul_(2)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        keys, queries, inputs, weight = context.saved_tensors
        for_keys, for_queries, for_weight = map(torch.zeros_like, (keys, queries, weight))
        for (row, active), own, for_query in zip(_sigmoids(keys, queries, inputs), gradient, for_queries, strict=True):
            for_weight.addmv_(active.T, own)
            slope = active.addcmul_(active, active, value=-1)
            for_query.addmv_(slope.T, own)
            for_keys[row].addcmul_(slope, own[:, None])
        return for_keys.mul_(4 * weight), for_queries.mul_(4 * weight), None, for_weight.mul_(2)


def _sigmoids(key_factors: Tensor, query_factors: Tensor, inputs: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each caption's input, and its sigmoid(2k + 2q) in a buffer that the next one overwrites."""
    buffer, ones = torch.empty_like(key_factors[0]), torch.ones_like(query_factors[0])
    for row, query in zip(inputs.tolist(), query_factors, strict=True):
        yield row, torch.addcmul(ones, key_factors[row], query, out=buffer).reciprocal_()

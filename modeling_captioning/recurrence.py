"""Pieces of the recurrent decoders."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def lstm_update(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """The next hidden and cell state, from gates in the order of `nn.LSTM`."""
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = torch.addcmul(keep.sigmoid() * cell, admit.sigmoid(), _tanh(candidate))
    return emit.sigmoid() * _tanh(cell), cell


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


class ReadingOrder:
    """Lines captions up longest first, so that a step works on the first rows and never on padding.

    `present` is (captions, steps), and true up to each caption's end.
    """

    def __init__(self, present: Tensor) -> None:
        self.captions = present.sum(1).argsort(descending=True, stable=True)
        self.counts = [count for count in present.sum(0).tolist() if count]
        width = present.shape[1]
        self._places = torch.cat([self.captions[:count] * width + step for step, count in enumerate(self.counts)])

    def by_step(self, values: Tensor) -> Tensor:
        """The present entries of (captions, steps): all of the first step, then all of the second, and so on."""
        return values.flatten()[self._places]

    def by_caption(self, steps: Sequence[Tensor]) -> Tensor:
        """Joins the results of the steps, in the order that indexing with `present` gives."""
        return torch.cat(list(steps)).index_select(0, self._places.argsort())

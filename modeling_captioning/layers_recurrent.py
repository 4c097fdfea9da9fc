"""Pieces of the recurrent decoders."""

import torch
from torch import Tensor, nn

from .layers_linear import linear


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

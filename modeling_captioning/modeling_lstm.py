"""The captioner of "Language Resource Efficient Learning for Captioning" (Chen et al., 2021)."""

from dataclasses import replace

from torch import Tensor, nn
from transformers import GenerationMixin

from .configuration_captioning import LstmCaptionerConfig
from .decoder_state import DecoderState
from .linear_layers import LoopLinear, linear
from .modeling_base import Captioner, Readout
from .recurrence import ReadingOrder, lstm_update


class LstmCaptionerForConditionalGeneration(Captioner, GenerationMixin):
    """One pooled feature, through one linear layer, starts the state of an LSTM."""

    config: LstmCaptionerConfig
    config_class = LstmCaptionerConfig

    def __init__(self, config: LstmCaptionerConfig) -> None:
        super().__init__(config)
        self.projection = nn.Linear(config.feature_size, config.hidden_size)
        self.lstm = nn.LSTM(config.embedding_size, config.hidden_size, batch_first=True)
        self.post_init()

    def start(self, features: Tensor) -> DecoderState:
        features = self.feature_dropout(self.standardizer(features))
        cell = linear(features, self.projection.weight, self.projection.bias).to(features.dtype)
        layers = {
            "input": LoopLinear(self.lstm.weight_ih_l0, self.lstm.bias_ih_l0 + self.lstm.bias_hh_l0),
            "recurrent": LoopLinear(self.lstm.weight_hh_l0),
        }
        return self._first_state(layers, context=(), memory=(cell.tanh(), cell))

    def advance(self, state: DecoderState, words: Tensor, tags: Tensor | None) -> tuple[Readout, DecoderState]:
        hidden, cell = state.memory
        hidden, cell = lstm_update(state.layers["input"](self._embed(words)) + state.layers["recurrent"](hidden), cell)
        return (hidden,), replace(state, memory=(hidden, cell))

    def unroll(self, state: DecoderState, words: Tensor, tags: Tensor | None, present: Tensor) -> Readout:
        """Faster than a loop over `advance`: only the recurrent weights have to wait for the step before."""
        if not words.is_cpu:
            outputs, _ = self.lstm(self._embed(words), tuple(part[None] for part in state.memory))
            return (outputs[present],)
        order, layer = ReadingOrder(present), state.layers["input"]
        hidden, cell = state.keep(order.captions).memory
        steps = []
        for gates in linear(self._embed(order.by_step(words)), layer.weight, layer.bias).split(order.counts):
            hidden, cell = lstm_update(gates + state.layers["recurrent"](hidden[: len(gates)]), cell[: len(gates)])
            steps.append(hidden)
        return (order.by_caption(steps),)

    def _embed(self, words: Tensor) -> Tensor:
        return self.embedding_dropout(self.word_embedding(words))

"""The captioner of "Language Resource Efficient Learning for Captioning" (Chen et al., 2021)."""

from dataclasses import replace

from torch import Tensor, nn
from transformers import GenerationMixin

from .configuration_captioning import LstmCaptionerConfig
from .decoder_state import DecoderState, Readout
from .linear_layers import LoopLinear, StepLinear, linear
from .modeling_base import Captioner
from .recurrence import lstm_update


class LstmCaptionerForConditionalGeneration(Captioner, GenerationMixin):
    """One pooled feature, through one linear layer, starts the state of an LSTM."""

    config: LstmCaptionerConfig
    config_class = LstmCaptionerConfig

    def __init__(self, config: LstmCaptionerConfig) -> None:
        super().__init__(config)
        self.projection = nn.Linear(config.feature_size, config.hidden_size)
        self.lstm = nn.LSTM(config.embedding_size, config.hidden_size, batch_first=True)
        if config.feature_skip:
            self.skip = nn.Linear(config.hidden_size, config.hidden_size)
        self.post_init()

    def start(self, features: Tensor) -> DecoderState:
        features = self.feature_dropout(self.standardizer(features) * self.config.feature_scale)
        cell = linear(features, self.projection.weight, self.projection.bias).to(features.dtype)
        weight_ih, weight_hh, bias_ih, bias_hh = self.lstm.parameters()
        layers = {"input": StepLinear(weight_ih, bias_ih + bias_hh), "recurrent": LoopLinear(weight_hh)}
        hidden = cell.tanh()
        return self._first_state(layers, (self.skip(hidden),) if self.config.feature_skip else (), (hidden, cell))

    def feed(self, state: DecoderState, words: Tensor, tags: Tensor | None) -> Tensor:
        return state.layers["input"](self.embed_words(words))

    def advance(self, state: DecoderState, fed: Tensor) -> tuple[Readout, DecoderState]:
        hidden, cell = state.memory
        hidden, cell = lstm_update(fed + state.layers["recurrent"](hidden), cell)
        output = hidden + state.context[0][state.inputs] if state.context else hidden
        return (output,), replace(state, memory=(hidden, cell))

    def unroll(self, state: DecoderState, words: Tensor, tags: Tensor, present: Tensor) -> Readout:
        # A CPU gains most from skipping the padding, and an accelerator from a single call.
        return (
            super().unroll(state, words, tags, present) if words.is_cpu else self._unroll_at_once(state, words, present)
        )

    def _unroll_at_once(self, state: DecoderState, words: Tensor, present: Tensor) -> Readout:
        outputs, _ = self.lstm(self.embed_words(words), tuple(part[None] for part in state.memory))
        outputs = outputs + state.context[0][state.inputs, None] if state.context else outputs
        return (outputs[present],)

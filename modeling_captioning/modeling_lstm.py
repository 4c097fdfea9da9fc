"""The captioner of "Language Resource Efficient Learning for Captioning" (Chen et al., 2021)."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import GenerationMixin

from .configuration_captioning import LstmCaptionerConfig
from .decoder_state import DecoderState
from .modeling_base import Captioner, Readout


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
        cell = self.projection(self.feature_dropout(self.standardizer(features))).to(self.projection.weight.dtype)
        return DecoderState.first(context=(), memory=(cell.tanh(), cell))

    def advance(self, state: DecoderState, words: Tensor, tags: Tensor | None) -> tuple[Readout, DecoderState]:
        embedded = self.embedding_dropout(self.word_embedding(words))
        hidden, cell = torch.lstm_cell(embedded, state.memory, *self.lstm.all_weights[0])
        return (hidden,), replace(state, memory=(hidden, cell))

    def unroll(self, state: DecoderState, words: Tensor, tags: Tensor | None, present: Tensor) -> Readout:
        """All steps in one call, which the LSTM kernels of oneDNN and cuDNN serve."""
        hidden, cell = state.memory
        outputs, _ = self.lstm(self.embedding_dropout(self.word_embedding(words)), (hidden[None], cell[None]))
        return (outputs[present],)

"""MLAIC: "A Multi-task Learning Approach for Image Captioning" (Zhao et al., 2018)."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationMixin

from .attention import attention_scores
from .configuration_captioning import MlaicConfig
from .decoder_state import DecoderState, Readout
from .linear_layers import LoopLinear, linear
from .losses import object_margin_loss
from .modeling_base import Captioner
from .object_task import ObjectClassifier, ObjectGate
from .processing_captioning import IGNORED, CaptioningProcessor
from .recurrence import at_least_float32, lstm_update
from .teacher_forcing import is_present, read_captions


class MlaicForConditionalGeneration(Captioner, GenerationMixin):
    """A top-down attention captioner that also learns to name objects and to tag its words.

    A state's context is the grid, its attention keys, the mean feature's share of the attention LSTM's gates, and
    the object logits. Its memory is the hidden and the cell state of each LSTM.
    """

    config: MlaicConfig
    config_class = MlaicConfig

    def __init__(self, config: MlaicConfig) -> None:
        super().__init__(config)
        tag_size = config.tag_embedding_size if config.tag_names else 0
        self.attention_lstm = nn.LSTMCell(
            config.hidden_size + config.embedding_size + tag_size, config.attention_lstm_size
        )
        # Eq. 2 feeds the same mean feature at every step, so its weights stand apart and are applied once.
        self.mean_to_gates = nn.Linear(config.feature_size, 4 * config.attention_lstm_size, bias=False)
        self.attention_key = nn.Linear(config.feature_size, config.attention_size)
        self.attention_query = nn.Linear(config.attention_lstm_size, config.attention_size, bias=False)
        self.attention_score = nn.Linear(config.attention_size, 1, bias=False)
        self.language_lstm = nn.LSTMCell(config.feature_size + config.attention_lstm_size, config.hidden_size)
        if config.tag_names:
            # The last row stands for no tag: at the start, and where a parse is masked.
            self.tag_embedding = nn.Embedding(len(config.tag_names) + 1, tag_size)
            self.tag_head = nn.Linear(config.hidden_size, len(config.tag_names))
        if config.object_names:
            self.object_classifier = ObjectClassifier(config.feature_size, len(config.object_names))
        if config.object_names and config.object_words:
            self.object_gate = ObjectGate(config.hidden_size, len(config.object_names), config.object_words)
        self.post_init()

    @classmethod
    def from_backbone(
        cls,
        backbone: str | Path,
        processor: CaptioningProcessor,
        object_names: Sequence[str] | None = None,
        **settings: Any,
    ) -> Self:
        """As for the LSTM captioner. `object_names` and `tag_names` switch the two extra tasks on."""
        if object_names:
            spellings = processor.token_ids([name.replace("_", " ") for name in object_names])
            unknown = processor.tokenizer.unk_token_id
            pairs = [[index, token] for index, tokens in enumerate(spellings) for token in tokens if token != unknown]
            settings.update(object_names=list(object_names), object_words=pairs)
        model = super().from_backbone(backbone, processor, **settings)
        model.generation_config.num_beams = 5
        return model

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, ObjectGate):
            module.reset_parameters()

    def start(self, features: Tensor) -> DecoderState:
        grid = self.standardizer(features)
        mean = self.feature_dropout(grid.mean(1))
        keys = linear(grid, self.attention_key.weight, self.attention_key.bias)
        context = [grid, keys, linear(mean, self.mean_to_gates.weight)]
        if self.config.object_names:
            context.append(self.object_classifier(mean))
        layers = {"query": LoopLinear(self.attention_query.weight)}
        memory: list[Tensor] = []
        for name, lstm in (("attention", self.attention_lstm), ("language", self.language_lstm)):
            layers[f"{name}_input"] = LoopLinear(lstm.weight_ih, lstm.bias_ih)
            layers[f"{name}_recurrent"] = LoopLinear(lstm.weight_hh, lstm.bias_hh)
            memory += [grid.new_zeros(len(grid), lstm.hidden_size)] * 2
        return self._first_state(layers, tuple(context), tuple(memory))

    def feed(self, state: DecoderState, words: Tensor, tags: Tensor | None) -> Tensor:
        if not self.config.tag_names:
            return self.embed_words(words)
        no_tag = len(self.config.tag_names)
        tags = torch.full_like(words, no_tag) if tags is None else tags.where(tags != IGNORED, no_tag)
        return torch.cat([self.embed_words(words), self.embedding_dropout(self.tag_embedding(tags))], 1)

    def advance(self, state: DecoderState, fed: Tensor) -> tuple[Readout, DecoderState]:
        """The readout is the language state, the attention weights and, with a gate, its logits."""
        _, _, mean_gates, *object_logits = state.context
        attention_hidden, attention_cell, last_language_hidden, language_cell = state.memory
        layers, inputs = state.layers, state.inputs

        gates = layers["attention_input"](torch.cat([last_language_hidden, fed], 1)) + mean_gates.index_select(
            0, inputs
        )  # Eq. 2
        gates = gates + layers["attention_recurrent"](attention_hidden)
        attention_hidden, attention_cell = lstm_update(gates, attention_cell)  # Eq. 3

        attended, weights = self._attend(state, attention_hidden)
        gates = layers["language_input"](torch.cat([self.feature_dropout(attended), attention_hidden], 1))  # Eq. 6
        gates = gates + layers["language_recurrent"](last_language_hidden)
        language_hidden, language_cell = lstm_update(gates, language_cell)  # Eq. 7

        readout: Readout = (language_hidden, weights)
        if hasattr(self, "object_gate"):
            readout += (self.object_gate(last_language_hidden, object_logits[0][inputs]),)
        return readout, replace(state, memory=(attention_hidden, attention_cell, language_hidden, language_cell))

    def _attend(self, state: DecoderState, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Eq. 4 and 5."""
        grid, keys = state.context[:2]
        queries = state.layers["query"](hidden)
        weights = attention_scores(keys, queries, state.inputs, self.attention_score.weight[0]).softmax(-1)
        # Each input's captions are laid side by side, so that its grid is read in place, not copied for each.
        by_slot = weights.new_zeros(len(grid) * state.width, grid.shape[1]).index_copy(0, state.slots, weights)
        attended = by_slot.view(len(grid), state.width, -1) @ grid
        return attended.flatten(0, 1).index_select(0, state.slots), weights

    def read_out(self, state: DecoderState, readout: Readout) -> tuple[Tensor, Tensor | None]:
        """Eq. 8 to 10."""
        word_logits, _ = super().read_out(state, readout)
        if hasattr(self, "object_gate"):
            word_logits = self.object_gate.add_mass(word_logits, readout[2])
        tag_logits = at_least_float32(self.tag_head(self.output_dropout(readout[0]))) if self.config.tag_names else None
        return word_logits, tag_logits

    def supervise(
        self,
        state: DecoderState,
        readout: Readout,
        labels: Tensor,
        tags: Tensor | None,
        objects: Tensor | None,
        smoothing: float,
    ) -> dict[str, Tensor]:
        """Eq. 11 to 13. An image's object loss counts once for each of its captions, as if they came apart."""
        config, present = self.config, is_present(self, labels)
        word_logits, tag_logits = self.read_out(state, readout)
        captions = present[..., 0].sum(1)
        results = {"word_loss": self._word_loss(word_logits, labels[present], smoothing) / captions.sum()}
        loss = config.word_weight * results["word_loss"]
        if tag_logits is not None:
            tags = torch.full_like(labels, IGNORED) if tags is None else tags
            results["tag_loss"] = functional.cross_entropy(tag_logits, tags[present], reduction="sum") / captions.sum()
            results["predicted_tags"] = torch.full_like(labels, IGNORED).masked_scatter(present, tag_logits.argmax(-1))
            loss = loss + config.tag_weight * results["tag_loss"]
        if config.object_names:
            results["object_logits"] = logits = at_least_float32(state.context[3])
            objects = torch.zeros_like(logits) if objects is None else objects
            results["object_loss"] = (object_margin_loss(logits, objects) * captions).sum() / captions.sum()
            loss = loss + config.object_weight * results["object_loss"]
        return {"loss": loss, **results}

    @torch.no_grad()
    def explain(self, features: Tensor, words: Tensor, tags: Tensor | None) -> dict[str, Tensor]:
        """For captions (inputs, captions, steps): `attention` (..., rows, columns) and `object_probabilities`."""
        with self.without_dropout():
            state = self.start(features)
            (readout,) = read_captions(self, state, (words, tags))
        side = self.config.grid_size
        attention = torch.zeros(*words.shape, side, side, device=words.device)
        attention[is_present(self, words)] = readout[1].float().view(-1, side, side)
        if not self.config.object_names:
            return {"attention": attention}
        return {"attention": attention, "object_probabilities": self.object_classifier.probabilities(state.context[3])}

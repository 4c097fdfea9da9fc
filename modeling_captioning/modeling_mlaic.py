"""MLAIC: "A Multi-task Learning Approach for Image Captioning" (Zhao et al., 2018)."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationMixin

from .configuration_captioning import MlaicConfig
from .decoder_state import DecoderState
from .losses import object_margin_loss
from .modeling_base import Captioner, Readout
from .object_task import ObjectClassifier, ObjectGate
from .processing_captioning import IGNORED, CaptioningProcessor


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
        context = [grid, self.attention_key(grid), self.mean_to_gates(mean)]
        if self.config.object_names:
            context.append(self.object_classifier(mean))
        attention, language = (
            grid.new_zeros(len(grid), size) for size in (self.config.attention_lstm_size, self.config.hidden_size)
        )
        return DecoderState.first(tuple(context), (attention, attention, language, language))

    def advance(self, state: DecoderState, words: Tensor, tags: Tensor | None) -> tuple[Readout, DecoderState]:
        """The readout is the language state, the attention weights and, with a gate, its logits."""
        _, _, mean_gates, *object_logits = state.context
        attention_hidden, attention_cell, last_language_hidden, language_cell = state.memory
        inputs = state.inputs

        fed = [last_language_hidden, self.embedding_dropout(self.word_embedding(words))]
        if self.config.tag_names:
            no_tag = len(self.config.tag_names)
            tags = torch.full_like(words, no_tag) if tags is None else tags.where(tags != IGNORED, no_tag)
            fed.append(self.embedding_dropout(self.tag_embedding(tags)))
        attention_hidden, attention_cell = _lstm_step(  # Eq. 2 and 3
            self.attention_lstm, torch.cat(fed, 1), attention_hidden, attention_cell, mean_gates[inputs]
        )
        attended, weights = self._attend(state, attention_hidden)
        language_hidden, language_cell = _lstm_step(  # Eq. 6 and 7
            self.language_lstm,
            torch.cat([self.feature_dropout(attended), attention_hidden], 1),
            last_language_hidden,
            language_cell,
        )
        readout: Readout = (language_hidden, weights)
        if hasattr(self, "object_gate"):
            readout += (self.object_gate(last_language_hidden, object_logits[0][inputs]),)
        return readout, replace(state, memory=(attention_hidden, attention_cell, language_hidden, language_cell))

    def _attend(self, state: DecoderState, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Eq. 4 and 5."""
        grid, keys = state.context[:2]
        scores = self.attention_score((keys[state.inputs] + self.attention_query(hidden)[:, None]).tanh())
        weights = scores[..., 0].softmax(-1)
        # Each input's captions are laid side by side, so that its grid is read in place, not copied for each.
        by_slot = weights.new_zeros(len(grid) * state.width, grid.shape[1]).index_copy(0, state.slots, weights)
        attended = by_slot.view(len(grid), state.width, -1) @ grid
        return attended.flatten(0, 1)[state.slots], weights

    def read_out(self, readout: Readout) -> tuple[Tensor, Tensor | None]:
        """Eq. 8 to 10."""
        word_logits, _ = super().read_out(readout)
        if hasattr(self, "object_gate"):
            word_logits = self.object_gate.add_mass(word_logits, readout[2])
        tag_logits = self.tag_head(self.output_dropout(readout[0])).float() if self.config.tag_names else None
        return word_logits, tag_logits

    def supervise(
        self, state: DecoderState, labels: Tensor, tags: Tensor | None, objects: Tensor | None, smoothing: float
    ) -> dict[str, Tensor]:
        """Eq. 11 to 13. An image's object loss counts once for each of its captions, as if they came apart."""
        config = self.config
        readout, present = self._read(state, labels, tags)
        word_logits, tag_logits = self.read_out(readout)
        captions = present[..., 0].sum(1)
        results = {"word_loss": self._word_loss(word_logits, labels[present], smoothing) / captions.sum()}
        loss = config.word_weight * results["word_loss"]
        if tag_logits is not None:
            tags = torch.full_like(labels, IGNORED) if tags is None else tags
            results["tag_loss"] = functional.cross_entropy(tag_logits, tags[present], reduction="sum") / captions.sum()
            results["predicted_tags"] = torch.full_like(labels, IGNORED).masked_scatter(present, tag_logits.argmax(-1))
            loss = loss + config.tag_weight * results["tag_loss"]
        if config.object_names:
            results["object_logits"] = logits = state.context[3].float()
            objects = torch.zeros_like(logits) if objects is None else objects
            results["object_loss"] = (object_margin_loss(logits, objects) * captions).sum() / captions.sum()
            loss = loss + config.object_weight * results["object_loss"]
        return {"loss": loss, **results}

    @torch.no_grad()
    def explain(self, features: Tensor, words: Tensor, tags: Tensor | None) -> dict[str, Tensor]:
        """For captions (inputs, captions, steps): `attention` (..., rows, columns) and `object_probabilities`."""
        with self.without_dropout():
            state = self.start(features)
            readout, present = self._read(state, words, tags)
        side = self.config.grid_size
        attention = torch.zeros(*words.shape, side, side, device=words.device)
        attention[present] = readout[1].float().view(-1, side, side)
        if not self.config.object_names:
            return {"attention": attention}
        return {"attention": attention, "object_probabilities": self.object_classifier.probabilities(state.context[3])}


def _lstm_step(
    layer: nn.LSTMCell, inputs: Tensor, hidden: Tensor, cell: Tensor, extra_gates: Tensor | float = 0.0
) -> tuple[Tensor, Tensor]:
    gates = functional.linear(inputs, layer.weight_ih, layer.bias_ih) + extra_gates
    admit, keep, candidate, emit = (gates + functional.linear(hidden, layer.weight_hh, layer.bias_hh)).chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell

"""A transformer decoder (Vaswani et al., 2017) that attends to a grid, or to regions or frames."""

from .configuration_captioning import OLDEST_TRANSFORMERS  # noqa: F401

# isort: split
# isort: split
from typing import Any, ClassVar

import torch
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import GenerationMixin

from .configuration_captioning import CaptionerConfig
from .decoding import DecoderState, Tensors
from .layers import Dropout, Linear, Packing
from .modeling_base import Captioner
from .vision import masked_mean


@strict
class TransformerCaptionerConfig(CaptionerConfig):
    """A transformer decoder with layer normalisation before each block. See `CaptionerConfig` for the rest.

    Args:
        feed_forward_size: Units of each layer's feed-forward block.
        grid_size: Cells along each side of the grid.
        residual_dropout: Dropout on what each block adds to its input.

    Example:
        >>> TransformerCaptionerConfig(num_layers=3, num_heads=4)
    """

    model_type = "transformer-captioner"

    embedding_size: int = 256
    hidden_size: int = 256
    num_layers: int = 2
    num_heads: int = 8
    feed_forward_size: int = 1024
    grid_size: int = 14
    feature_dropout: float | int = 0.3
    embedding_dropout: float | int = 0.1
    residual_dropout: float | int = 0.1
    dropout: float | int = 0.2

    def _refuse_impossible_values(self) -> None:
        super()._refuse_impossible_values()
        if self.num_layers < 1:
            raise ValueError(f"num_layers is {self.num_layers}, but it must be 1 or more.")
        if self.num_heads < 1 or self.hidden_size % self.num_heads:
            raise ValueError(f"num_heads is {self.num_heads}, but it must divide hidden_size, {self.hidden_size}.")


class DecoderLayer(nn.Module):
    def __init__(self, config: TransformerCaptionerConfig) -> None:
        super().__init__()
        size, self.heads = config.hidden_size, config.num_heads
        self.self_norm, self.cross_norm, self.feed_forward_norm = (nn.LayerNorm(size) for _ in range(3))
        self.self_query, self.self_key_value = Linear(size, size), Linear(size, 2 * size)
        self.cross_query, self.cross_key_value = Linear(size, size), Linear(size, 2 * size)
        self.self_output, self.cross_output = Linear(size, size), Linear(size, size)
        self.expand, self.contract = Linear(size, config.feed_forward_size), Linear(config.feed_forward_size, size)
        self.dropout = Dropout(config.residual_dropout)

    def forward(self, x: Tensor, packing: Packing, state: DecoderState, name: str) -> tuple[Tensor, Tensor]:
        """Takes and returns (tokens, hidden), and also returns the keys and values of all the words so far."""
        past, regions = state.memory[name], state.context[name]

        # Each word attends to itself and to those before it.
        normed = self.self_norm(x)
        words = packing.pad(self.self_key_value(normed))
        words = torch.cat([past.to(words.dtype), words], 1)  # (captions, steps so far, 2 * hidden)
        # A lone new word may see all that came before.
        attended = self.attend(packing.pad(self.self_query(normed)), words, is_causal=packing.shape[1] > 1)
        x = x + self.dropout(self.self_output(packing.pack(attended)))

        # It attends to the regions, whose keys and values all captions of an input share.
        queries = state.group_by_input(packing.pad(self.cross_query(self.cross_norm(x))))
        attended = self.attend(queries.flatten(1, 2), regions, state.context.get("mask"))
        attended = state.ungroup(attended.reshape(queries.shape))  # (captions, steps, hidden)
        x = x + self.dropout(self.cross_output(packing.pack(attended)))

        x = x + self.dropout(self.contract(self.expand(self.feed_forward_norm(x)).relu()))
        return x, words

    def attend(
        self, queries: Tensor, key_values: Tensor, mask: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        """softmax(Q K^T / sqrt(d)) V for each head: (batch, queries, hidden) and (batch, keys, 2 * hidden)."""
        parts = (queries, *key_values.chunk(2, -1))
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)  # (batch, heads, length, d)
        mask = None if mask is None else mask[:, None, None]
        return scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal).transpose(1, 2).flatten(2)


def sinusoids(positions: Tensor, size: int) -> Tensor:
    """(tokens,) to (tokens, size). Nothing is learnt, so captions may be of any length."""
    angles = positions[:, None] * 10000 ** -(torch.arange(0, size, 2, device=positions.device) / size)
    return torch.cat([angles.sin(), angles.cos()], 1)[:, :size]


class TransformerCaptionerForConditionalGeneration(Captioner, GenerationMixin):
    """The context holds each layer's keys and values of the regions, and the memory those of the words so far.

    Example:
        >>> processor = CaptioningProcessor.from_backbone("microsoft/resnet-50", captions)
        >>> TransformerCaptionerForConditionalGeneration.from_backbone("microsoft/resnet-50", processor, num_layers=3)
    """

    config: TransformerCaptionerConfig
    config_class = TransformerCaptionerConfig
    card_title = "Transformer captioner"
    card_summary = "A transformer decoder attends to the input's features and writes the caption."
    default_recipe: ClassVar[dict[str, Any]] = {
        "xe": {"learning_rate": 1e-3, "warmup_steps": 0.05, "batch_size": 16, "captions_per_example": 5},
        "rl": {"learning_rate": 5e-5, "batch_size": 32},
    }

    def __init__(self, config: TransformerCaptionerConfig) -> None:
        super().__init__(config)
        size = config.hidden_size
        self.region_projection, self.region_norm = Linear(config.feature_size, size), nn.LayerNorm(size)
        self.summary = Linear(config.feature_size, size)
        self.word_projection = nn.Identity() if config.embedding_size == size else Linear(config.embedding_size, size)
        self.layers: Any = nn.ModuleDict({f"layer_{index}": DecoderLayer(config) for index in range(config.num_layers)})
        self.final_norm = nn.LayerNorm(size)
        self.post_init()

    def start(self, features: Tensor, mask: Tensor | None = None) -> DecoderState:
        features = self.standardizer(features)  # (inputs, regions, channels)
        # A channel is dropped in all regions at once, or attention would average the noise away.
        features = features * self.feature_dropout(torch.ones_like(features[:, :1]))
        regions = self.region_norm(self.region_projection(features))  # (inputs, regions, hidden)
        context = {name: layer.cross_key_value(regions) for name, layer in self.layers.items()}
        # Attention takes many captions to learn where to look, so each word is also given the mean feature.
        context["summary"] = self.summary(masked_mean(features, mask))  # (inputs, hidden)
        if mask is not None:
            context["mask"] = mask
        no_words = regions.new_zeros(len(regions), 0, 2 * self.config.hidden_size)
        return self.first_state(context, dict.fromkeys(self.layers, no_words))

    def feed(self, words: Tensor, tags: Tensor | None) -> Tensor:
        return self.word_projection(self.embed_words(words))  # (tokens, hidden)

    def advance(self, state: DecoderState, fed: Tensor) -> tuple[Tensors, DecoderState]:
        rows = fed.shape[0]  # Not `len`, which would fix the number in an export.
        return self._decode(state, fed, Packing(rows, 1, torch.arange(rows, device=fed.device)))

    def unroll(self, state: DecoderState, words: Tensor, tags: Tensor, present: Tensor) -> Tensors:
        packing = Packing(len(words), words.shape[1], present.flatten().nonzero()[:, 0])
        return self._decode(state, self.feed(packing.pack(words), None), packing)[0]

    def _decode(self, state: DecoderState, fed: Tensor, packing: Packing) -> tuple[Tensors, DecoderState]:
        words_before = state.memory["layer_0"].shape[1]
        positions = sinusoids(words_before + packing.step_of_token, self.config.hidden_size).to(fed.dtype)
        x = fed + positions + state.per_caption("summary").index_select(0, packing.caption_of_token)
        cache = {}
        for name, layer in self.layers.items():
            x, cache[name] = layer(x, packing, state, name)
        return {"hidden": self.final_norm(x)}, state.remember(**cache)

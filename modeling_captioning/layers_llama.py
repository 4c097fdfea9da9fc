"""A frozen Llama layer, with LoRA adapters that act only on the tokens of a caption.

That is Activated LoRA (Greenewald et al., 2025). The keys and values of the picture and the prompt do not depend on
the adapters, so they are computed once, and serve every caption and every step of training.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .decoding_state import DecoderState
from .layers_linear import large_linear
from .packing import Packing

LORA_SCALE = 2  # alpha / rank

Rotation = tuple[Tensor, Tensor]  # The cosines and sines of each token's position, (tokens, 1, head size).


class AdaptedLinear(nn.Module):
    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.lora_a, self.lora_b = nn.Parameter(torch.empty(rank, inputs)), nn.Parameter(torch.empty(outputs, rank))

    def multiply_in(self, dtype: torch.dtype) -> None:
        """The published weights have 16 bits, so holding them in those loses nothing. Any others stay as they are."""
        if self.weight.dtype != dtype:
            converted = self.weight.data.to(dtype)
            if torch.equal(converted.float(), self.weight.float()):
                self.weight.data = converted

    def forward(self, x: Tensor, adapted: bool) -> Tensor:
        if self.weight.dtype == self.lora_a.dtype:
            frozen = large_linear(x, self.weight)
        else:
            frozen = functional.linear(x.to(self.weight.dtype), self.weight).to(x.dtype)
        return frozen.addmm(x @ self.lora_a.T, self.lora_b.T, alpha=LORA_SCALE) if adapted else frozen


class LlamaLayer(nn.Module):
    """Takes and returns (tokens, hidden). Keys and values go together, as (rows, 2, key heads, length, head size)."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        size, rank, self.head_size = config.hidden_size, config.lora_rank, config.head_size
        queries, keys = config.num_heads * config.head_size, config.num_key_value_heads * config.head_size
        self.input_layernorm = nn.RMSNorm(size, config.norm_epsilon)
        self.q_proj, self.o_proj = AdaptedLinear(size, queries, rank), AdaptedLinear(queries, size, rank)
        self.k_proj, self.v_proj = AdaptedLinear(size, keys, rank), AdaptedLinear(size, keys, rank)
        self.post_attention_layernorm = nn.RMSNorm(size, config.norm_epsilon)
        self.gate_proj = AdaptedLinear(size, config.feed_forward_size, rank)
        self.up_proj = AdaptedLinear(size, config.feed_forward_size, rank)
        self.down_proj = AdaptedLinear(config.feed_forward_size, size, rank)

    def read_prefix(
        self, x: Tensor, packing: Packing, rotation: Rotation, earlier: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The picture and the prompt go through the layer as it was published. Also returns their keys and values.

        `earlier` holds the keys and values of a first part that has been read already.
        """
        queries, key_values = self._project(x, packing, rotation, adapted=False)
        seen, visible = key_values, None
        if earlier is not None:
            seen = torch.cat([earlier.to(key_values.dtype), key_values], 3)
            visible = torch.ones(queries.shape[1], seen.shape[3], dtype=torch.bool, device=x.device)
            visible = visible.tril(earlier.shape[3])
        keys, values = seen.repeat_interleave(queries.shape[2] // seen.shape[2], 2).unbind(1)
        attended = functional.scaled_dot_product_attention(
            queries.transpose(1, 2), keys, values, visible, is_causal=earlier is None
        )
        return self._finish(x, packing.pack(attended.transpose(1, 2).flatten(2)), adapted=False), key_values

    def forward(
        self, x: Tensor, packing: Packing, rotation: Rotation, state: DecoderState, name: str
    ) -> tuple[Tensor, Tensor]:
        """For tokens of captions. Also returns the keys and values of all their tokens so far."""
        queries, key_values = self._project(x, packing, rotation, adapted=True)
        key_values = torch.cat([state.memory[name].to(key_values.dtype), key_values], 3)
        attended = _attend(queries * self.head_size**-0.5, state.context[name], key_values, state)
        return self._finish(x, packing.pack(attended), adapted=True), key_values

    def _project(self, x: Tensor, packing: Packing, rotation: Rotation, adapted: bool) -> tuple[Tensor, Tensor]:
        """The queries are (rows, steps, heads, head size)."""
        normed = self.input_layernorm(x)
        queries, keys, values = (
            layer(normed, adapted).unflatten(1, (-1, self.head_size))
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        key_values = torch.stack([_rotated(keys, rotation), values], 1)
        return packing.pad(_rotated(queries, rotation)), packing.pad(key_values).movedim(1, 3)

    def _finish(self, x: Tensor, attended: Tensor, adapted: bool) -> Tensor:
        x = x + self.o_proj(attended, adapted)
        normed = self.post_attention_layernorm(x)
        gated = functional.silu(self.gate_proj(normed, adapted)) * self.up_proj(normed, adapted)
        return x + self.down_proj(gated, adapted)


def _attend(queries: Tensor, prefix: Tensor, caption: Tensor, state: DecoderState) -> Tensor:
    """One softmax over an input's prefix, which its captions share and never copy, and a caption's tokens so far."""
    steps, key_heads = queries.shape[1], prefix.shape[2]
    # (captions, key heads, steps, query heads of a key head, head size)
    queries = queries.unflatten(2, (key_heads, -1)).transpose(1, 2)
    to_prefix = state.ungroup(torch.einsum("iwhsgd,ihpd->iwhsgp", state.group_by_input(queries), prefix[:, 0]))
    if "padding" in state.context:
        to_prefix = to_prefix.masked_fill(state.per_caption("padding")[:, None, None, None], -torch.inf)
    to_caption = torch.einsum("chsgd,chtd->chsgt", queries, caption[:, 0])
    if steps > 1:  # A lone new token may see all that came before.
        is_later = torch.ones(steps, steps, dtype=torch.bool, device=queries.device).triu(1)
        to_caption = to_caption.masked_fill(is_later[:, None], -torch.inf)
    weights = torch.cat([to_prefix, to_caption], -1).softmax(-1)
    on_prefix, on_caption = weights[..., : prefix.shape[3]], weights[..., prefix.shape[3] :]
    attended = state.ungroup(torch.einsum("iwhsgp,ihpd->iwhsgd", state.group_by_input(on_prefix), prefix[:, 1]))
    attended = attended + torch.einsum("chsgt,chtd->chsgd", on_caption, caption[:, 1])
    return attended.transpose(1, 2).flatten(2)  # (captions, steps, hidden)


def rotation_at(positions: Tensor, head_size: int, base: float) -> Rotation:
    """Rotary positions (Su et al., 2021)."""
    frequencies = base ** -(torch.arange(0, head_size, 2, device=positions.device) / head_size)
    angles = (positions[:, None] * frequencies).repeat(1, 2)[:, None]
    return angles.cos(), angles.sin()


def _rotated(heads: Tensor, rotation: Rotation) -> Tensor:
    (cosines, sines), (first, second) = rotation, heads.chunk(2, -1)
    return (heads * cosines + torch.cat([-second, first], -1) * sines).to(heads.dtype)

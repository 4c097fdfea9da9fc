"""A frozen SigLIP tower that multiplies in bfloat16, for CPUs that have instructions for it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_outputs import BaseModelOutputWithPooling

from .onednn import is_always_faster


def has_bfloat16() -> bool:
    """Other CPUs emulate it, several times more slowly than they multiply in float32."""
    asks = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
    return bool(asks and asks() and is_always_faster())


class RoundedTower(nn.Module):
    """The sums between layers and the norms stay in float32, where rounding would add up."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.embeddings, self.final_norm = backbone.embeddings, backbone.post_layernorm
        self.layers = [_RoundedLayer(layer) for layer in backbone.encoder.layers]
        self.head = getattr(backbone, "head", None)

    def forward(self, pixels: Tensor, **options: Any) -> BaseModelOutputWithPooling:
        """For one picture."""
        x = self.embeddings(pixels, **options)[0].contiguous()
        for layer in self.layers:
            x = layer(x)
        patches = self.final_norm(x)[None]
        return BaseModelOutputWithPooling(last_hidden_state=patches, pooler_output=self.head and self.head(patches))


class _RoundedLayer:
    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.norms, self.activation = (layer.layer_norm1, layer.layer_norm2), mlp.activation_fn
        self.heads, self.scale = attention.num_heads, attention.scale
        self.into_attention = _rounded(attention.q_proj, attention.k_proj, attention.v_proj)
        self.out_of_attention, self.up, self.down = _rounded(attention.out_proj), _rounded(mlp.fc1), _rounded(mlp.fc2)

    def __call__(self, x: Tensor) -> Tensor:
        projected = functional.linear(self.norms[0](x).bfloat16(), *self.into_attention)
        x = x + functional.linear(self._attend(projected), *self.out_of_attention)
        hidden = self.activation(functional.linear(self.norms[1](x).bfloat16(), *self.up))
        return x + functional.linear(hidden, *self.down)

    def _attend(self, projected: Tensor) -> Tensor:
        """torch's fused attention is no faster in bfloat16 than in float32, and this is twice as fast."""
        queries, keys, values = projected.unflatten(1, (3, self.heads, -1)).permute(1, 2, 0, 3).contiguous()
        heads = zip(queries * self.scale, keys, values, strict=True)
        return torch.cat([(query @ key.T).softmax(-1) @ value for query, key, value in heads], 1)


def _rounded(*layers: nn.Linear) -> tuple[Tensor, Tensor]:
    weight, bias = torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers])
    return weight.bfloat16(), bias.bfloat16()

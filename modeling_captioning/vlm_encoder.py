"""What SmolVLM sees of an input: the tokens of one frame, and for its likely words a pooled feature of all frames."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from .layers_linear import FEWEST_WEIGHTS
from .layers_siglip import RoundedTower, has_bfloat16
from .onednn import is_always_faster
from .vision import VisionEncoder


class SiglipEncoder(VisionEncoder):
    """A SigLIP tower on the fastest path that the device has."""

    def run_by_picture(self, pictures: Tensor, output: str) -> Tensor:
        """One picture's activations already fill a CPU's cache."""
        parts = pictures.split(1) if pictures.is_cpu else [pictures]
        return torch.cat([self.run_backbone(part[:, None])[output] for part in parts])

    def _fastest_backbone(self, pixels: Tensor) -> nn.Module:
        return super()._fastest_backbone(pixels) if is_always_faster() else self.backbone

    def rounds_products(self) -> bool:
        is_large = self.backbone.config.hidden_size**2 >= FEWEST_WEIGHTS
        return is_large and not self.is_exact and has_bfloat16() and self._is_frozen_on_cpu()

    def _frozen_copy(self) -> nn.Module:
        return RoundedTower(self.backbone) if self.rounds_products() else super()._frozen_copy()


class WordTower(SiglipEncoder):
    """Reads the frames that the other tower is given, at its own size. Both scale pixels from -1 to 1."""

    def __init__(self, backbone: PreTrainedModel) -> None:
        super().__init__(backbone, "pooler")

    def _encode(self, clips: Tensor) -> Tensor:
        side = self.backbone.config.image_size
        frames = functional.interpolate(clips.flatten(0, 1).float(), (side, side), mode="bicubic", antialias=True)
        pooled = self.run_by_picture(frames.to(clips.dtype), "pooler_output")
        return pooled.unflatten(0, clips.shape[:2]).mean(1)  # (inputs, channels)


class PictureTokens(SiglipEncoder):
    """Joins each square of the tower's patches into one token of the language model."""

    grid_size: int
    word_tower: WordTower | None

    def __init__(self, backbone: PreTrainedModel, config: Any) -> None:
        super().__init__(backbone, config.pooling, config.grid_size)
        self.merged = config.patches_per_token
        self.projection = nn.Linear(backbone.config.hidden_size * self.merged**2, config.hidden_size, bias=False)
        self.register_module("word_tower", None)

    def _encode(self, clips: Tensor) -> Tensor:
        side = self.grid_size * self.merged * self.backbone.config.patch_size
        if clips.shape[2:] != (3, side, side):
            raise ValueError(f"This model reads squares of {side} pixels. Leave out --image-size and --resize.")
        tokens = self.tokens_of(clips[:, clips.shape[1] // 2])
        if self.word_tower is None:
            return tokens
        self.word_tower.is_exact = self.is_exact
        pooled = self.word_tower(clips)
        dealt_out = functional.pad(pooled, (0, -pooled.shape[1] % tokens.shape[1])).unflatten(1, (tokens.shape[1], -1))
        return torch.cat([tokens, dealt_out], 2)

    def tokens_of(self, pictures: Tensor) -> Tensor:
        patches = self.run_by_picture(pictures, "last_hidden_state")
        squares = patches.unflatten(1, (self.grid_size, self.merged, self.grid_size, self.merged)).transpose(2, 3)
        return self.projection(squares.flatten(3).flatten(1, 2))  # (inputs, tokens, hidden)

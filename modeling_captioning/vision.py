"""Turns pixels into the features that a decoder reads."""

import inspect
import math
from contextlib import nullcontext
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from .backbones import clip_length
from .devices import without_tf32
from .frozen_backbone import frozen_copy, weights_stamp
from .motion import FLOW_SIZE, close_ups, describe_flow
from .onednn import suits

# A CPU is fastest on a few pictures at a time, whose activations stay in its cache.
_CPU_CHUNK, _CHECKPOINT_CHUNK = 4, 2
_I3D_STRIDE = 32
# Kept outside the encoders, which would otherwise save, copy and move them.
_FROZEN: WeakKeyDictionary[nn.Module, tuple[list, nn.Module]] = WeakKeyDictionary()


class VisionEncoder(nn.Module):
    """A backbone that gives one vector per input, or a grid of them if `grid_size` is set.

    The backbone always runs in evaluation mode, so an input's features depend neither on its batch nor on dropout.
    """

    def __init__(
        self, backbone: PreTrainedModel, pooling: str, grid_size: int | None = None, pool_stages: bool = False
    ) -> None:
        super().__init__()
        self.backbone = backbone.eval()
        self.pooling = pooling
        self.grid_size = grid_size
        self.pool_stages = pool_stages
        self.sees_motion = self.recompute_activations = self.is_exact = False
        accepted = inspect.signature(backbone.forward).parameters
        # The first lets a ViT read pictures of another size; the second spares V-JEPA 2 its predictor.
        self._options = {name: True for name in ("interpolate_pos_encoding", "skip_predictor") if name in accepted}

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def forward(self, pixel_values: Tensor, image_sizes: Tensor | None = None) -> Tensor:
        """Pictures (batch, 3, H, W) or clips (batch, frames, 3, H, W) to (batch, channels) or (batch, cells, channels).

        `image_sizes` (batch, 2) gives the height and width of inputs that are padded at the bottom and the right.
        """
        clips = (pixel_values if pixel_values.ndim == 5 else pixel_values[:, None]).to(self.backbone.dtype)
        if image_sizes is None:
            return self._encode_in_chunks(clips)
        rows_by_size: dict[tuple[int, int], list[int]] = {}
        for row, (height, width) in enumerate(image_sizes.tolist()):
            rows_by_size.setdefault((height, width), []).append(row)
        parts = [self._encode_in_chunks(clips[rows, ..., :h, :w]) for (h, w), rows in rows_by_size.items()]
        order = torch.tensor([row for rows in rows_by_size.values() for row in rows])
        return torch.cat(parts)[order.argsort()]

    def _encode_in_chunks(self, clips: Tensor) -> Tensor:
        if self.recompute_activations and torch.is_grad_enabled():
            chunks = clips.split(_CHECKPOINT_CHUNK)
            return torch.cat([checkpoint(self._encode, chunk, use_reentrant=False) for chunk in chunks])
        if clips.device.type != "cpu":
            return self._encode(clips)
        return torch.cat([self._encode(chunk) for chunk in clips.split(max(1, _CPU_CHUNK // clips.shape[1]))])

    def _encode(self, clips: Tensor) -> Tensor:
        output = self.run_backbone(clips)
        if self.grid_size is None:
            features = torch.cat(self.pooled_parts(output), 1)
        else:
            grid = _pooled_to(self.feature_map(output, clips), self.grid_size)
            features = grid.flatten(2).transpose(1, 2)
        frames = features.unflatten(0, (len(clips), -1))  # An image backbone gave one result for each frame.
        return torch.cat([frames.mean(1), self._motion(clips, frames)], 1) if self.sees_motion else frames.mean(1)

    def _motion(self, clips: Tensor, frames: Tensor) -> Tensor:
        """A close-up of what moves less the mean frame, the clip's end less its start, and the flow."""
        if not (half := frames.shape[1] // 2):
            return frames.new_zeros(frames.shape[0], 2 * frames.shape[2] + FLOW_SIZE)
        close_up = torch.cat(self.pooled_parts(self.run_backbone(close_ups(clips)[:, None])), 1)
        trend = frames[:, -half:].mean(1) - frames[:, :half].mean(1)
        return torch.cat([close_up - frames.mean(1), trend, describe_flow(clips)], 1)

    def run_backbone(self, clips: Tensor) -> Any:
        if frames := clip_length(self.backbone.config):
            pixels = clips.expand(-1, frames, -1, -1, -1) if clips.shape[1] == 1 else clips
        else:
            pixels = clips.flatten(0, 1).contiguous(memory_format=torch.channels_last)
        stages = {"output_hidden_states": True} if self.pool_stages else {}
        with nullcontext() if pixels.is_cpu or self.training else without_tf32():
            return self._fastest_backbone(pixels)(pixels, **self._options, **stages)

    def rounds_products(self) -> bool:
        """Whether the backbone multiplies in fewer bits than its weights have. `is_exact` forbids that."""
        return False

    def _fastest_backbone(self, pixels: Tensor) -> nn.Module:
        if pixels.requires_grad or not self._is_frozen_on_cpu():
            return self.backbone
        stamp = [weights_stamp(self.backbone), self.rounds_products()]
        if self not in _FROZEN or _FROZEN[self][0] != stamp:
            _FROZEN[self] = (stamp, self._frozen_copy())
        return _FROZEN[self][1]

    def drop_fast_copies(self) -> None:
        """Frees their memory. They are made again if they are needed."""
        for encoder in self.modules():
            _FROZEN.pop(encoder, None)

    def _is_frozen_on_cpu(self) -> bool:
        weights = list(self.backbone.parameters())
        return suits(weights[0]) and not any(weight.requires_grad for weight in weights)

    def _frozen_copy(self) -> nn.Module:
        return frozen_copy(self.backbone)

    def pooled_parts(self, output: Any) -> list[Tensor]:
        """The pooled output; with `pool_stages`, after the mean activations at each quarter of the backbone's depth."""
        layers = output.hidden_states if self.pool_stages else ()
        depths = sorted({(len(layers) - 1) * quarter // 4 for quarter in (1, 2, 3)}) if layers else []
        means = [layers[depth].mean((2, 3) if layers[depth].ndim == 4 else 1) for depth in depths]
        return [*means, self._pooled(output)]

    def _pooled(self, output: Any) -> Tensor:
        if self.pooling == "pooler":
            return output.pooler_output.flatten(1)
        hidden = output.last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if self.pooling == "first" else hidden.mean(1)

    def feature_map(self, output: Any, clips: Tensor) -> Tensor:
        """The backbone's last layer as (batch, channels, rows, columns), averaged over time."""
        hidden = output.last_hidden_state
        if hidden.ndim == 4:
            return hidden
        rows, columns = self._patch_grid(*clips.shape[-2:])
        moments = hidden.shape[1] // (rows * columns) if clip_length(self.backbone.config) else 1
        # Class and register tokens come before the patches.
        patches = hidden[:, -moments * rows * columns :]
        return patches.unflatten(1, (moments, rows, columns)).mean(1).permute(0, 3, 1, 2)

    def _patch_grid(self, height: int, width: int) -> tuple[int, int]:
        config = self.backbone.config
        if config.model_type == "i3d":
            return math.ceil(height / _I3D_STRIDE), math.ceil(width / _I3D_STRIDE)
        patch = config.patch_size if isinstance(config.patch_size, int) else config.patch_size[0]
        if hasattr(config, "depths"):  # Swin and its kin halve the grid between stages.
            patch *= 2 ** (len(config.depths) - 1)
            return math.ceil(height / patch), math.ceil(width / patch)
        return height // patch, width // patch


class NoBackbone(nn.Module):
    """The encoder of a model that reads stored features."""

    def forward(self, *_: Any) -> Tensor:
        raise ValueError("This model was trained on stored features, and has no backbone for pixels. Pass features.")


@torch.no_grad()
def probe_backbone(
    backbone: PreTrainedModel, lacks_pooler: bool, image_size: int, frames: int, grid: bool, pool_stages: bool
) -> dict[str, Any]:
    """Runs a backbone once, and returns the settings of `CaptionerConfig` that describe its output."""
    has_stages = backbone.config.model_type != "i3d"
    encoder = VisionEncoder(backbone, "mean", pool_stages=pool_stages and has_stages and not grid)
    clips = torch.zeros(1, frames if clip_length(backbone.config) else 1, 3, image_size, image_size)
    try:
        output = encoder.run_backbone(clips)
        if grid:
            channels, rows = encoder.feature_map(output, clips).shape[1:3]
            return {"feature_size": channels, "grid_size": min(rows, 14), "pooling": "mean"}
        if lacks_pooler:
            encoder.pooling = "first"
        elif getattr(output, "pooler_output", None) is not None:
            encoder.pooling = "pooler"
        sizes = [part.shape[1] for part in encoder.pooled_parts(output)]
        return {"feature_size": sum(sizes), "pooling": encoder.pooling, "stage_sizes": sizes if sizes[1:] else None}
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"The {backbone.config.model_type} backbone cannot read {clips.shape[1]} frame(s) of {image_size} pixels a "
            f"side: {error}. Choose another image size, number of frames or backbone."
        ) from error


class Standardizer(nn.Module):
    """Centres features and brings them to unit scale, with statistics of the training set."""

    mean: Tensor
    scale: Tensor
    is_fitted: Tensor

    def __init__(self, channels: int, stage_sizes: list[int] | None = None) -> None:
        super().__init__()
        self.stage_sizes = stage_sizes
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("scale", torch.ones(channels if stage_sizes else ()))
        self.register_buffer("is_fitted", torch.tensor(False))

    def fit(self, features: Tensor) -> None:
        features = features.flatten(0, -2).float()
        # One scale for all of a stage's channels: a channel that rarely fires would otherwise be blown up.
        stages = features.var(0, correction=0).split(self.stage_sizes or features.shape[1])
        scale = torch.cat([stage.mean().sqrt().expand_as(stage) for stage in stages])
        scale = scale.where(scale > 0, 1)
        self.mean.copy_(features.mean(0))
        self.scale.copy_(scale if self.stage_sizes else scale[0])
        self.is_fitted.fill_(True)

    def forward(self, features: Tensor) -> Tensor:
        return features.to(self.mean.dtype, copy=True).sub_(self.mean).div_(self.scale)


def masked_mean(features: Tensor, mask: Tensor | None) -> Tensor:
    """(inputs, regions, channels) to (inputs, channels), over the regions that `mask` keeps."""
    if mask is None:
        return features.mean(1)
    return features.masked_fill(~mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True)


def _pooled_to(grid: Tensor, side: int) -> Tensor:
    if grid.device.type == "mps" and any(size % side for size in grid.shape[-2:]):  # MPS refuses such sizes.
        return functional.adaptive_avg_pool2d(grid.cpu(), side).to(grid.device)
    return functional.adaptive_avg_pool2d(grid, side)

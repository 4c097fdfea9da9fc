"""Turns pixels into the features that a decoder reads."""

import copy
import inspect
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval
from torch.utils.checkpoint import checkpoint
from transformers import MODEL_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from .configuration_captioning import I3DConfig
from .layers import FEWEST_WEIGHTS, PackedConvolution, PackedLinear, RoundedLinear, is_always_faster, suits
from .modeling_i3d import I3DModel

# A CPU is fastest on a few pictures at a time, whose activations stay in its cache.
_CPU_CHUNK, _CHECKPOINT_CHUNK = 4, 2
_I3D_STRIDE = 32
# Kept outside the encoders, which would otherwise save, copy and move them.
_FROZEN: WeakKeyDictionary[nn.Module, tuple[list, nn.Module]] = WeakKeyDictionary()

IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class VisionEncoder(nn.Module):
    """A backbone that gives one vector per input, or a grid of them if `grid_size` is set.

    The backbone always runs in evaluation mode, so an input's features depend neither on its batch nor on dropout.
    """

    sees_motion = False
    reads_middle_frame = False

    def __init__(
        self, backbone: PreTrainedModel, pooling: str, grid_size: int | None = None, pool_stages: bool = False
    ) -> None:
        super().__init__()
        self.backbone = backbone.eval()
        self.pooling = pooling
        self.grid_size = grid_size
        self.pool_stages = pool_stages
        self.recompute_activations = self.is_exact = False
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
        return self.join_frames(clips, features.unflatten(0, (len(clips), -1)))

    def join_frames(self, clips: Tensor, frames: Tensor) -> Tensor:
        """An image backbone gives one result for each frame: (inputs, frames, ...) to (inputs, ...)."""
        return frames.mean(1)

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

    sees_motion = False

    def forward(self, *_: Any) -> Tensor:
        raise ValueError("This model was trained on stored features, and has no backbone for pixels. Pass features.")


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


def build_backbone(config: PreTrainedConfig, with_pooler: bool) -> PreTrainedModel:
    """A backbone whose weights are still to be loaded."""
    model_class = backbone_class(config)
    optional_pooler = "add_pooling_layer" in inspect.signature(model_class.__init__).parameters
    return model_class(config, **({"add_pooling_layer": with_pooler} if optional_pooler else {}))


def backbone_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    if config.model_type == I3DConfig.model_type:
        return I3DModel
    if type(config) not in MODEL_MAPPING:
        raise ValueError(f"transformers cannot build a {config.model_type} model alone. Choose another backbone.")
    found = MODEL_MAPPING[type(config)]
    return found[0] if isinstance(found, tuple | list) else found


def clip_length(config: PreTrainedConfig) -> int | None:
    """The frames that a video backbone takes at once; None for an image backbone."""
    return getattr(config, "num_frames", None) or getattr(config, "frames_per_clip", None)


@contextmanager
def without_tf32() -> Iterator[None]:
    """cuDNN rounds float32 convolutions in a way that depends on the batch's size, by enough to change a caption."""
    cudnn: Any = torch.backends.cudnn
    usual, cudnn.conv.fp32_precision = cudnn.conv.fp32_precision, "ieee"
    try:
        yield
    finally:
        cudnn.conv.fp32_precision = usual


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
    """Gives the pooled feature that tells the likely words. It takes frames of any size, scaled from -1 to 1."""

    def __init__(self, backbone: PreTrainedModel) -> None:
        super().__init__(backbone, "pooler")

    def _encode(self, clips: Tensor) -> Tensor:
        side = self.backbone.config.image_size
        frames = functional.interpolate(clips.flatten(0, 1).float(), (side, side), mode="bicubic", antialias=True)
        pooled = self.run_by_picture(frames.to(clips.dtype), "pooler_output")
        return pooled.unflatten(0, clips.shape[:2]).mean(1)  # (inputs, channels)


def weights_stamp(module: nn.Module) -> list[tuple[int, int]]:
    """Changes when a weight is changed in place, replaced or moved."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    return [(tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version) for tensor in tensors]


@torch.no_grad()
def frozen_copy(backbone: PreTrainedModel) -> nn.Module:
    """Folds each batch norm into its convolution, and lays weights out for oneDNN once, not at each call."""
    shared = {id(tensor): tensor for tensor in itertools.chain(backbone.parameters(), backbone.buffers())}
    frozen = copy.deepcopy(backbone, shared)
    for module in list(frozen.modules()):
        convolution, norm = getattr(module, "convolution", None), getattr(module, "normalization", None)
        if isinstance(convolution, nn.Conv2d | nn.Conv3d) and isinstance(norm, nn.BatchNorm2d | nn.BatchNorm3d):
            fused = fuse_conv_bn_eval(convolution, norm)
            module.convolution, module.normalization = fused, nn.Identity()
            if isinstance(fused, nn.Conv2d) and fused.padding_mode == "zeros" and not isinstance(fused.padding, str):
                relu = isinstance(getattr(module, "activation", None), nn.ReLU)
                module.convolution = PackedConvolution(fused, relu)
                if relu:
                    module.activation = nn.Identity()
        elif type(module) is nn.Linear and module.weight.numel() >= FEWEST_WEIGHTS:
            module.forward = partial(PackedLinear(module.weight), bias=module.bias)  # type: ignore[method-assign]
        elif isinstance(module, nn.ReLU):
            module.inplace = frozen.config.model_type == "resnet"
    return frozen


def has_bfloat16() -> bool:
    """Other CPUs emulate it, several times more slowly than they multiply in float32."""
    asks = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
    return bool(asks and asks() and is_always_faster())


class RoundedTower(nn.Module):
    """A frozen SigLIP tower that multiplies in bfloat16, for CPUs that have instructions for it.

    The sums between layers and the norms stay in float32, where rounding would add up.
    """

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.embeddings, self.final_norm = backbone.embeddings, backbone.post_layernorm
        self.layers = [_RoundedLayer(layer, backbone.config.hidden_act) for layer in backbone.encoder.layers]
        self.head = getattr(backbone, "head", None)

    def forward(self, pixels: Tensor, **options: Any) -> BaseModelOutputWithPooling:
        """For one picture."""
        x = self.embeddings(pixels, **options)[0].contiguous()
        for layer in self.layers:
            x = layer(x)
        patches = self.final_norm(x)[None]
        return BaseModelOutputWithPooling(last_hidden_state=patches, pooler_output=self.head and self.head(patches))


class _RoundedLayer:
    def __init__(self, layer: Any, activation: str) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.norms = (layer.layer_norm1, layer.layer_norm2)
        self.heads, self.scale = attention.num_heads, attention.scale
        self.into_attention = RoundedLinear(attention.q_proj, attention.k_proj, attention.v_proj)
        self.out_of_attention, self.down = RoundedLinear(attention.out_proj), RoundedLinear(mlp.fc2)
        self.up = RoundedLinear(mlp.fc1, with_gelu=activation == "gelu_pytorch_tanh")
        self.activation = nn.Identity() if self.up.with_gelu else mlp.activation_fn

    def __call__(self, x: Tensor) -> Tensor:
        x = x + self.out_of_attention(self._attend(self.into_attention(self.norms[0](x))))
        return x + self.down(self.activation(self.up(self.norms[1](x))))

    def _attend(self, projected: Tensor) -> Tensor:
        """torch's fused attention is no faster in bfloat16 than in float32, and this is twice as fast."""
        queries, keys, values = projected.unflatten(1, (3, self.heads, -1)).permute(1, 2, 0, 3).contiguous()
        heads = zip(queries * self.scale, keys, values, strict=True)
        return torch.cat([(query @ key.T).softmax(-1) @ value for query, key, value in heads], 1)

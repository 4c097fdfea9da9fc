"""I3D: Inception-v1 inflated to three dimensions (Carreira and Zisserman, "Quo Vadis, Action Recognition?", 2017)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.utils import ModelOutput

from .configuration_captioning import I3DConfig

Triple = tuple[int, int, int]  # Frames, height, width.

# A block's channels: its 1x1x1 branch; the two layers of each 3x3x3 branch; its pooled branch.
_BLOCKS = {
    "3b": (64, 96, 128, 16, 32, 32),
    "3c": (128, 128, 192, 32, 96, 64),
    "4b": (192, 96, 208, 16, 48, 64),
    "4c": (160, 112, 224, 24, 64, 64),
    "4d": (128, 128, 256, 24, 64, 64),
    "4e": (112, 144, 288, 32, 64, 64),
    "4f": (256, 160, 320, 32, 128, 128),
    "5b": (256, 160, 320, 32, 128, 128),
    "5c": (384, 192, 384, 48, 128, 128),
}
# The kernel and stride of the max-pool in front of a stage's first block.
_POOLS: dict[str, tuple[Triple, Triple]] = {
    "3b": ((1, 3, 3), (1, 2, 2)),
    "4b": ((3, 3, 3), (2, 2, 2)),
    "5b": ((2, 2, 2), (2, 2, 2)),
}


@dataclass
class I3DOutput(ModelOutput):
    last_hidden_state: torch.Tensor | None = None  # (batch, positions, hidden): by time, then row, then column
    pooler_output: torch.Tensor | None = None  # (batch, hidden): the mean over positions
    logits: torch.Tensor | None = None  # (batch, classes), if the classifier was kept


class I3DModel(PreTrainedModel):
    config_class = I3DConfig
    base_model_prefix = "i3d"
    main_input_name = "pixel_values"
    input_modalities = ("video",)

    def __init__(self, config: I3DConfig) -> None:
        super().__init__(config)

        def scaled(*widths: int) -> list[int]:
            return [width * config.hidden_size // 1024 for width in widths]

        narrow, channels = scaled(64, 192)
        self.stem = nn.ModuleList([_Unit(3, narrow, 7, stride=2), _Unit(narrow, narrow, 1), _Unit(narrow, channels, 3)])
        self.blocks = nn.ModuleDict()
        for name, widths in _BLOCKS.items():
            block = self.blocks[name] = _Block(channels, scaled(*widths))
            channels = block.channels
        self.classifier = nn.Linear(channels, config.num_classes) if config.num_classes else None
        self.post_init()

    @classmethod
    def from_pretrained(cls, folder: Any, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        """As usual, except that missing weights are an error: transformers would fill them at random."""
        model, info = super().from_pretrained(folder, *args, output_loading_info=True, **kwargs)
        if missing := sorted(key for key in info["missing_keys"] if not key.startswith("classifier.")):
            raise ValueError(
                f"{folder}: {len(missing)} of I3D's weights are missing, such as {missing[0]}; "
                "make the folder again with `captioner convert-i3d`"
            )
        return (model, info) if output_loading_info else model

    def forward(self, pixel_values: torch.Tensor, return_dict: bool = True) -> I3DOutput | tuple[torch.Tensor, ...]:
        """`pixel_values` is (batch, frames, 3, height, width), RGB from -1 to 1, of any size."""
        if pixel_values.ndim != 5 or pixel_values.shape[2] != 3:
            raise ValueError(f"I3D takes (batch, frames, 3, height, width), not {tuple(pixel_values.shape)}")
        hidden = self.stem[0](pixel_values.to(self.dtype).transpose(1, 2))
        hidden = self.stem[2](self.stem[1](_max_pool(hidden, (1, 3, 3), (1, 2, 2))))
        for name, block in self.blocks.items():
            hidden = block(_max_pool(hidden, *_POOLS[name]) if name in _POOLS else hidden)
        positions = hidden.flatten(2).transpose(1, 2)
        pooled = positions.mean(dim=1)
        output = I3DOutput(positions, pooled, None if self.classifier is None else self.classifier(pooled))
        return output if return_dict else output.to_tuple()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, nn.Conv3d):
            init.kaiming_normal_(module.weight, nonlinearity="relu")


class _Unit(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        # Without a stride the padding is even, and the convolution adds it without a copy.
        self.convolution = nn.Conv3d(inputs, outputs, kernel, stride, kernel // 2 if stride == 1 else 0, bias=False)
        self.normalization = nn.BatchNorm3d(outputs, eps=1e-3, momentum=0.01)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if self.convolution.stride != (1, 1, 1):
            hidden = _pad_same(hidden, self.convolution.kernel_size, self.convolution.stride)
        return self.normalization(self.convolution(hidden)).relu_()


class _Block(nn.Module):
    def __init__(self, inputs: int, widths: list[int]) -> None:
        super().__init__()
        point, wide_in, wide, narrow_in, narrow, pooled = widths
        self.point = _Unit(inputs, point, 1)
        self.wide = nn.Sequential(_Unit(inputs, wide_in, 1), _Unit(wide_in, wide, 3))
        self.narrow = nn.Sequential(_Unit(inputs, narrow_in, 1), _Unit(narrow_in, narrow, 3))
        self.pooled = _Unit(inputs, pooled, 1)
        self.channels = point + wide + narrow + pooled

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        pooled = self.pooled(_max_pool(hidden, (3, 3, 3), (1, 1, 1)))
        return torch.cat([self.point(hidden), self.wide(hidden), self.narrow(hidden), pooled], dim=1)


def _max_pool(hidden: torch.Tensor, kernel: Triple, stride: Triple) -> torch.Tensor:
    hidden = hidden.contiguous(memory_format=torch.channels_last_3d)  # Pooling is vectorised over channels.
    # Zeros are neutral as padding, because every pool follows a ReLU.
    return functional.max_pool3d(_pad_same(hidden, kernel, stride), kernel, stride)


def _pad_same(hidden: torch.Tensor, kernel: tuple[int, ...], stride: tuple[int, ...]) -> torch.Tensor:
    """TensorFlow's "SAME", which the weights were trained with: ceil(size / stride) outputs, the odd pad last."""
    padding: list[int] = []
    for size, window, step in zip(hidden.shape[2:], kernel, stride, strict=True):
        total = max(0, (size - 1) // step * step + window - size)
        padding = [total // 2, total - total // 2, *padding]
    return functional.pad(hidden, padding)

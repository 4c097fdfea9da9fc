"""A copy of a backbone that computes the same features faster on a CPU, and cannot be trained."""

import copy
import itertools

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from transformers import PreTrainedModel

from .linear_layers import LoopLinear, suits_onednn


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
            if isinstance(fused, nn.Conv2d) and _PackedConvolution.suits(fused):
                relu = isinstance(getattr(module, "activation", None), nn.ReLU)
                module.convolution = _PackedConvolution(fused, relu)
                if relu:
                    module.activation = nn.Identity()
        elif type(module) is nn.Linear and suits_onednn(module.weight):
            module.forward = LoopLinear(module.weight, module.bias)  # type: ignore[method-assign,assignment]
        elif isinstance(module, nn.ReLU):
            module.inplace = frozen.config.model_type == "resnet"
    return frozen


class _PackedConvolution(nn.Module):
    def __init__(self, layer: nn.Conv2d, relu: bool) -> None:
        super().__init__()
        self.geometry = (list(layer.padding), list(layer.stride), list(layer.dilation), layer.groups)
        self.layer, self.activation = layer, "relu" if relu else "none"
        self.packed: Tensor | None = None

    @staticmethod
    def suits(layer: nn.Conv2d) -> bool:
        usual_padding = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
        return (
            usual_padding
            and suits_onednn(layer.weight, fewest_weights=0)
            and hasattr(torch.ops.mkldnn, "_convolution_pointwise")
        )

    def forward(self, pixels: Tensor) -> Tensor:
        if self.packed is None:
            self.packed = torch.ops.mkldnn._reorder_convolution_weight(
                self.layer.weight, *self.geometry, list(pixels.shape)
            )
        return torch.ops.mkldnn._convolution_pointwise(
            pixels, self.packed, self.layer.bias, *self.geometry, self.activation, [], ""
        )

"""A copy of a backbone that computes the same features faster on a CPU, and cannot be trained."""

import copy
import itertools
from functools import partial

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval
from transformers import PreTrainedModel

from .layers_linear import FEWEST_WEIGHTS, PackedLinear
from .onednn import PackedConvolution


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

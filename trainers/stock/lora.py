"""LoRA through peft."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

# Other subclasses of Linear are not called, but read for their weight.
_ADAPTED_LAYERS = ("Linear", "Conv1D", "Linear4bit", "Linear8bitLt")


def add_lora(model: PreTrainedModel, rank: int, frozen: nn.Module | None, revision: str | None) -> Any:
    """Adapts every linear layer outside `frozen`, but not the output layer. The model is changed in place."""
    import peft  # It takes a second, and few runs need it.

    spared = {model.get_output_embeddings(), *(frozen.modules() if frozen else ())}
    embeddings = {id(part.weight) for part in model.modules() if isinstance(part, nn.Embedding)}
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    layers = {
        name: part
        for name, part in model.named_modules()
        if type(part).__name__ in _ADAPTED_LAYERS
        and part not in spared
        and id(part.weight) not in embeddings
        and not (isinstance(part, nn.Linear) and part.out_features == vocabulary)
    }
    transposed = any(isinstance(part, Conv1D) for part in layers.values())
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=list(layers), fan_in_fan_out=transposed)
    return peft.get_peft_model(model, config, revision=revision)


@torch.no_grad()
def merged_lora(adapted: Any) -> PreTrainedModel:
    """The model with its adapters folded in. It shares all other weights with `adapted`, which stays as it is."""
    base = adapted.get_base_model()
    changed = {id(part.base_layer.weight) for part in base.modules() if hasattr(part, "base_layer")}
    shared: dict[int, Any] = {id(weight): weight for weight in base.parameters() if id(weight) not in changed}
    trained: list[Tensor] = [weight for weight in base.parameters() if weight.requires_grad]
    # Nor are the attributes copied that accelerate and this package have put on the model.
    shared |= {id(value): value for name, value in vars(base).items() if name.endswith(("forward", "_captioner"))}
    try:
        return copy.deepcopy(adapted, shared).merge_and_unload()
    finally:
        for weight in trained:
            weight.requires_grad_(True)

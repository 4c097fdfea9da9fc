"""Loads a model of transformers and its processor as suits the machine, with or without LoRA. Runs none of its code."""

import copy
import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    BitsAndBytesConfig,
    GenerationConfig,
    PreTrainedModel,
)
from transformers.pytorch_utils import Conv1D
from transformers.utils import is_bitsandbytes_available

from model_cards.usage import FOUR_BITS
from modeling_captioning.devices import memory_of
from modeling_captioning.model_folder import (
    CALIBRATION_NAME,
    NGRAMS_NAME,
    RECORD_NAME,
    optional_file,
    pinned,
    quiet_loading,
    read_with_description,
    wants_hub_kernels,
)
from modeling_captioning.pipeline_captioning import is_shortage

logger = logging.getLogger(__name__)

USABLE_SHARE = 0.5  # Of a device's memory, for weights. The rest is for activations, and for other programs.
_TILING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
_MOST_PIXELS = 512 * 512

# Other subclasses of Linear are not called, but read for their weight.
_ADAPTED_LAYERS = ("Linear", "Conv1D", "Linear4bit", "Linear8bitLt")


@dataclass
class ProcessorPair:
    """A `VisionEncoderDecoderModel` has these two and no processor."""

    image_processor: Any
    tokenizer: Any

    def save_pretrained(self, folder: str | Path) -> None:
        self.image_processor.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


def load_stock_model(
    source: str | Path, dtype: Any, frozen_weights: str | None, attn_implementation: str | None, **hub_options: Any
) -> Any:
    """Gives a `PeftModel` for a folder that holds only an adapter."""
    options = {"dtype": dtype, "attn_implementation": attn_implementation}
    options |= _precision(frozen_weights) if frozen_weights else {}
    adapter_config = optional_file(source, "adapter_config.json", **hub_options)
    if adapter_config is None:
        return _load_whole(source, **options, **hub_options)
    import peft

    settings = json.loads(adapter_config.read_text(encoding="utf-8"))
    if settings.get("alora_invocation_tokens"):
        raise ValueError(
            f"{source} holds Activated LoRA, which only peft runs. Name the model that it was exported from."
        )
    base = _load_whole(settings["base_model_name_or_path"], **options, revision=settings.get("revision"))
    if optional_file(source, "generation_config.json", **hub_options):
        base.generation_config = GenerationConfig.from_pretrained(source, **hub_options)
    # Given a Hub id, peft needs a connection even for weights that are in the cache.
    if weights := optional_file(source, "adapter_model.safetensors", **hub_options):
        return peft.PeftModel.from_pretrained(base, str(weights.parent), is_trainable=True, torch_device="cpu")
    return peft.PeftModel.from_pretrained(base, str(source), is_trainable=True, torch_device="cpu", **hub_options)


def _precision(frozen_weights: str) -> dict[str, Any]:
    if frozen_weights in ("float32", "bfloat16"):
        return {"dtype": getattr(torch, frozen_weights)}
    if frozen_weights != "4bit":
        raise ValueError(f"frozen_weights is {frozen_weights!r}, but it must be float32, bfloat16 or 4bit.")
    if not is_bitsandbytes_available():
        raise ValueError(
            "Weights in 4 bits need bitsandbytes: `pip install bitsandbytes`, or the package's 4bit extra."
        )
    return {"dtype": torch.bfloat16, "quantization_config": BitsAndBytesConfig(**FOUR_BITS)}


def _load_whole(source: str | Path, **options: Any) -> Any:
    # An adapter names its base by this, and must find it from any folder.
    source = str(Path(source).resolve()) if Path(source).exists() else str(source)
    try:
        with quiet_loading():
            model, report = AutoModelForImageTextToText.from_pretrained(
                source,
                trust_remote_code=False,
                weights_only=True,
                use_kernels=wants_hub_kernels(),
                output_loading_info=True,
                **pinned(source, **options),
            )
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        if is_shortage(error):
            raise
        raise ValueError(f"Cannot load the model {source}: {_first_line(error)}") from error
    for layer in model.modules():
        # With these instructions, bitsandbytes repacks a layer at its first use for a kernel that has no gradient.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    if missing := report["missing_keys"]:
        raise ValueError(
            f"{source} lacks {len(missing)} of a captioner's weights, such as {min(missing)}, so they would be random. "
            "Choose a checkpoint that was saved as a captioner."
        )
    return model


def load_processor(source: str | Path, **hub_options: Any) -> Any:
    options = pinned(source, trust_remote_code=False, **hub_options)
    try:
        with quiet_loading():
            try:
                processor = AutoProcessor.from_pretrained(source, **options)
            except (OSError, ValueError) as error:
                if _lacks_library(error) or optional_file(source, "chat_template.jinja", **hub_options):
                    raise  # Without its processor, a chat model could not be asked.
                processor = None
            if not (hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")):
                processor = ProcessorPair(
                    AutoImageProcessor.from_pretrained(source, **options),
                    AutoTokenizer.from_pretrained(source, **options),
                )
    except (OSError, ValueError, TypeError, ImportError) as error:
        require_processor_libraries(error, source)
        raise ValueError(
            f"Cannot load the processor of {source or 'the model'}: {_first_line(error)} Save its image processor and "
            "tokenizer beside its weights, or pass them."
        ) from error
    return processor


def require_processor_libraries(error: Exception, source: str | Path) -> None:
    """Explains the error if it says that one is missing."""
    if library := _lacks_library(error):
        raise ValueError(
            f"The processor of {source} needs {library}. Install the package's vlm extra, or run `pip install "
            "torch torchvision num2words`. torchvision must be built for that torch, so get both from one index."
        ) from error


def _lacks_library(error: Exception) -> str | None:
    return next((name for name in ("torchvision", "num2words") if name in str(error).lower()), None)


def change_image_processor(processor: Any, settings: dict[str, Any]) -> None:
    old = processor.image_processor
    if unknown := [name for name in settings if not hasattr(old, name)]:
        raise ValueError(f"its image processor has no setting {unknown[0]}")
    processor.image_processor = type(old).from_dict({**old.to_dict(), **settings})


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def read_description(source: str | Path, **hub_options: Any) -> dict[str, bytes]:
    """The files that this package has saved beside a model's own."""
    try:
        files = read_with_description(source, **hub_options) if source else {}
    except FileNotFoundError:  # A model in memory may name a folder that has gone.
        return {}
    files = files if RECORD_NAME in files else {}  # The card is someone else's.
    for name in (NGRAMS_NAME, CALIBRATION_NAME) if source else ():
        with suppress(ConnectionError):  # A model that was saved without them must open offline too.
            if path := optional_file(source, name, **hub_options):
                files[name] = path.read_bytes()
    return files


def is_as_published(source: str | Path, **hub_options: Any) -> bool:
    """Whether it is a whole model that this package has not trained."""
    has_adapters = optional_file(source, "adapter_config.json", **hub_options)
    return not has_adapters and RECORD_NAME not in read_description(source, **hub_options)


def lighter_pictures(source: str | Path, device: torch.device, **hub_options: Any) -> dict[str, Any] | None:
    """Settings of the image processor. A CPU takes seconds for each tile, and a picture may become 17."""
    if device.type != "cpu":
        return None
    pixels = load_processor(source, **hub_options).image_processor
    changes: dict[str, Any] = {name: False for name in _TILING if getattr(pixels, name, False)}
    if hasattr(pixels, "merge_size") and pixels.size["longest_edge"] > _MOST_PIXELS:  # Qwen-VL counts pixels there.
        changes["size"] = {"shortest_edge": pixels.size["shortest_edge"], "longest_edge": _MOST_PIXELS}
    if changes:
        logger.info("On a CPU, each picture is read whole and small. --image-processor changes that.")
    return changes or None


def fastest_dtype(source: str | Path, device: torch.device, **hub_options: Any) -> Any:
    """Most CPUs are several times slower in bfloat16."""
    fits = device.type == "cpu" and 4 * count_weights(source, **hub_options) < USABLE_SHARE * memory_of(device)
    return torch.float32 if fits else "auto"


def count_weights(source: str | Path, **hub_options: Any) -> int:
    with quiet_loading(), torch.device("meta"):
        config = AutoConfig.from_pretrained(source, trust_remote_code=False, **pinned(source, **hub_options))
        return AutoModelForImageTextToText.from_config(config).num_parameters()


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

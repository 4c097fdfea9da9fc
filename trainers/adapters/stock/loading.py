"""Loads a model of transformers and its processor, without running code that was saved with them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    AutoImageProcessor,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    BitsAndBytesConfig,
    GenerationConfig,
)
from transformers.utils import is_bitsandbytes_available

from model_cards.stock_usage import FOUR_BITS
from modeling_captioning.backbones import quiet_loading
from modeling_captioning.devices import wants_hub_kernels
from modeling_captioning.hub_download import optional_file, pinned
from modeling_captioning.memory import is_shortage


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
        return peft.PeftModel.from_pretrained(base, str(weights.parent), is_trainable=True)
    return peft.PeftModel.from_pretrained(base, str(source), is_trainable=True, **hub_options)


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
                if _lacks_library(error):
                    raise
                processor = None
            if not (hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")):
                processor = ProcessorPair(
                    AutoImageProcessor.from_pretrained(source, **options),
                    AutoTokenizer.from_pretrained(source, **options),
                )
    except (OSError, ValueError, TypeError, ImportError) as error:
        if library := _lacks_library(error):
            raise ValueError(
                f"The processor of {source} needs {library}. Install the package's vlm extra, or run `pip install "
                "torch torchvision num2words`. torchvision must be built for that torch, so get both from one index."
            ) from error
        raise ValueError(
            f"Cannot load the processor of {source or 'the model'}: {_first_line(error)} Save its image processor and "
            "tokenizer beside its weights, or pass them."
        ) from error
    return processor


def _lacks_library(error: Exception) -> str | None:
    return next((name for name in ("torchvision", "num2words") if name in str(error).lower()), None)


def change_image_processor(processor: Any, settings: dict[str, Any]) -> None:
    old = processor.image_processor
    if unknown := [name for name in settings if not hasattr(old, name)]:
        raise ValueError(f"its image processor has no setting {unknown[0]}")
    processor.image_processor = type(old).from_dict({**old.to_dict(), **settings})


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]

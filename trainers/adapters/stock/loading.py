"""Loads a model of transformers and its processor, without running code that was saved with them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer, GenerationConfig

from modeling_captioning.backbones import optional_file, quiet_loading
from trainers.adapters.stock.lora import require_peft


@dataclass
class ProcessorPair:
    """A `VisionEncoderDecoderModel` has these two and no processor."""

    image_processor: Any
    tokenizer: Any

    def save_pretrained(self, folder: str | Path) -> None:
        self.image_processor.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


def load_stock_model(source: str | Path, dtype: Any, **hub_options: Any) -> Any:
    """Gives a `PeftModel` for a folder that holds only an adapter."""
    adapter_config = optional_file(source, "adapter_config.json", **hub_options)
    if adapter_config is None:
        return _load_whole(source, dtype, **hub_options)
    peft, settings = require_peft(), json.loads(adapter_config.read_text(encoding="utf-8"))
    base = _load_whole(settings["base_model_name_or_path"], dtype, revision=settings.get("revision"))
    if optional_file(source, "generation_config.json", **hub_options):
        base.generation_config = GenerationConfig.from_pretrained(source, **hub_options)
    return peft.PeftModel.from_pretrained(base, str(source), is_trainable=True, **hub_options)


def _load_whole(source: str | Path, dtype: Any, **hub_options: Any) -> Any:
    # An adapter names its base by this, and must find it from any folder.
    source = str(Path(source).resolve()) if Path(source).exists() else str(source)
    try:
        with quiet_loading():
            model, report = AutoModelForImageTextToText.from_pretrained(
                source, dtype=dtype, trust_remote_code=False, weights_only=True, output_loading_info=True, **hub_options
            )
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        raise ValueError(f"Cannot load the model {source}: {_first_line(error)}") from error
    if missing := report["missing_keys"]:
        raise ValueError(
            f"{source} lacks {len(missing)} of a captioner's weights, such as {min(missing)}, so they would be random. "
            "Choose a checkpoint that was saved as a captioner."
        )
    return model


def load_processor(source: str | Path, **hub_options: Any) -> Any:
    options = {"trust_remote_code": False, **hub_options}
    try:
        with quiet_loading():
            try:
                processor = AutoProcessor.from_pretrained(source, **options)
            except (OSError, ValueError):
                processor = None
            if not (hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")):
                processor = ProcessorPair(
                    AutoImageProcessor.from_pretrained(source, **options),
                    AutoTokenizer.from_pretrained(source, **options),
                )
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise ValueError(
            f"Cannot load the processor of {source or 'the model'}: {_first_line(error)} Save its image processor and "
            "tokenizer beside its weights, or pass them."
        ) from error
    return processor


def change_image_processor(processor: Any, settings: dict[str, Any]) -> None:
    old = processor.image_processor
    if unknown := [name for name in settings if not hasattr(old, name)]:
        raise ValueError(f"its image processor has no setting {unknown[0]}")
    processor.image_processor = type(old).from_dict({**old.to_dict(), **settings})


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]

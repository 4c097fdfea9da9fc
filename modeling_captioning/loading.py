"""Registers the models with transformers, and loads a model or a pipeline by name."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText, AutoProcessor, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.pipelines import PIPELINE_REGISTRY

from .backbones import optional_file
from .bundled import load_bundled
from .configuration_i3d import I3DConfig
from .modeling_base import Captioner
from .modeling_i3d import I3DModel
from .modeling_lstm import LstmCaptionerForConditionalGeneration
from .modeling_mlaic import MlaicForConditionalGeneration
from .pipeline_captioning import CaptioningPipeline
from .processing_captioning import CaptioningProcessor

TASK = "image-captioning"
_MODELS = {
    model.config_class.model_type: model
    for model in (LstmCaptionerForConditionalGeneration, MlaicForConditionalGeneration)
}


def register() -> None:
    AutoConfig.register(I3DConfig.model_type, I3DConfig, exist_ok=True)
    AutoModel.register(I3DConfig, I3DModel, exist_ok=True)
    for model_type, model in _MODELS.items():
        AutoConfig.register(model_type, model.config_class, exist_ok=True)
        AutoModel.register(model.config_class, model, exist_ok=True)
        AutoModelForImageTextToText.register(model.config_class, model, exist_ok=True)
        AutoProcessor.register(model.config_class, CaptioningProcessor, exist_ok=True)
    PIPELINE_REGISTRY.register_pipeline(
        TASK, pipeline_class=CaptioningPipeline, pt_model=AutoModelForImageTextToText, type="multimodal"
    )


def is_stock(source: str | Path, **hub_options: Any) -> bool:
    """Whether a folder or Hub id holds a captioner of transformers itself, or LoRA adapters for one."""
    try:
        if optional_file(source, "adapter_config.json", **hub_options):
            return True
        model_type = PreTrainedConfig.get_config_dict(source, **hub_options)[0].get("model_type")
    except (OSError, ValueError):
        return False
    return model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and model_type not in _MODELS


def read_config(source: str | Path, **hub_options: Any) -> dict[str, Any]:
    """The settings of one of our models."""
    remedy = "Give the Hub id of a captioner, or a folder that `captioner train` has finished."
    if Path(source).exists() and not Path(source, hub_options.get("subfolder", ""), "config.json").is_file():
        raise ValueError(f"{source} is not a model folder: it has no config.json. {remedy}")
    try:
        config = PreTrainedConfig.get_config_dict(source, **hub_options)[0]
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot load the model {source}: {str(error).splitlines()[0]} {remedy}") from error
    if (model_type := config.get("model_type")) not in _MODELS:
        if model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
            raise ValueError(f"{source} holds a {model_type} model. Load it with transformers, as its card shows.")
        raise ValueError(
            f"{source} holds a model of type {model_type!r}, which is not one of ours, nor one that "
            f"AutoModelForImageTextToText loads without remote code. {remedy}"
        )
    return config


def load_model(source: str | Path, dtype: Any = "auto", **hub_options: Any) -> Captioner:
    """Loads a folder or Hub id with the installed classes; the code saved with the model is never run."""
    model_type = read_config(source, **hub_options)["model_type"]
    try:
        return _MODELS[model_type].from_pretrained(source, dtype=dtype, **hub_options)
    except StrictDataclassError as error:
        raise ValueError(f"The config.json of {source} is not valid: {error}") from error


def pipeline(
    model: str | Path | Captioner | None = None,
    *,
    processor: CaptioningProcessor | None = None,
    dtype: Any = None,
    revision: str | None = None,
    token: str | bool | None = None,
    **options: Any,
) -> CaptioningPipeline:
    """A pipeline for a model, a model folder or a Hub id; by default, for the model that comes with the package.

    `options` are `device`, `batch_size` and defaults for each call, such as `num_beams`.
    """
    if model is None:
        dtype = torch.float32 if dtype in (None, "auto") else dtype
        model = load_bundled().to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    elif isinstance(model, str | Path):
        model = load_model(model, dtype or "auto", revision=revision, token=token)
    elif dtype is not None:
        raise ValueError("dtype applies when a model is loaded. For a model in memory, call model.to(dtype).")
    return CaptioningPipeline(model, processor, task=TASK, **options)

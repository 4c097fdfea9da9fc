"""Loads a model or a pipeline by name."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.pipelines import PIPELINE_REGISTRY

from .architectures import ARCHITECTURES, architecture_of
from .bundled import load_bundled
from .configuration_i3d import I3DConfig
from .ensemble import Ensemble, EnsemblePredictor
from .hub_download import optional_file, pinned
from .modeling_base import Captioner
from .modeling_i3d import I3DModel
from .pipeline_captioning import TASK, CaptioningPipeline
from .processing_captioning import CaptioningProcessor

AutoConfig.register(I3DConfig.model_type, I3DConfig, exist_ok=True)
AutoModel.register(I3DConfig, I3DModel, exist_ok=True)
PIPELINE_REGISTRY.register_pipeline(
    TASK, pipeline_class=CaptioningPipeline, pt_model=AutoModelForImageTextToText, type="multimodal"
)

Source = str | Path | Captioner | None


def is_stock(source: str | Path, **hub_options: Any) -> bool:
    """Whether a folder or Hub id holds a captioner of transformers itself, or LoRA adapters for one."""
    try:
        if _holds_adapters(source, **hub_options):
            return True
        model_type = PreTrainedConfig.get_config_dict(source, **pinned(source, **hub_options))[0].get("model_type")
    except ConnectionError:
        raise
    except (OSError, ValueError):  # `read_config` says what is wrong with it.
        return False
    return model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and not architecture_of(model_type)


def is_ours(source: Any, **hub_options: Any) -> bool:
    """Whether a model, folder or Hub id is one for `pipeline` to load, or to say what is wrong with."""
    if isinstance(source, str | Path):
        return not is_stock(source, **hub_options)
    return source is None or hasattr(source, "fitting_processor")  # Remote code has classes of its own.


def _holds_adapters(source: str | Path, **hub_options: Any) -> bool:
    try:
        return optional_file(source, "adapter_config.json", **hub_options) is not None
    except ConnectionError:
        # Our own models have none, so loading one has not asked for them.
        config = optional_file(source, "config.json", **hub_options)
        if config and architecture_of(json.loads(config.read_bytes()).get("model_type")):
            return False
        raise


def read_config(source: str | Path, **hub_options: Any) -> tuple[str, dict[str, Any]]:
    """The architecture and the settings of one of our models."""
    remedy = "Give the Hub id of a captioner, or a folder that `captioner train` has finished."
    if Path(source).exists() and not Path(source, hub_options.get("subfolder", ""), "config.json").is_file():
        raise ValueError(f"{source} is not a model folder: it has no config.json. {remedy}")
    try:
        config = PreTrainedConfig.get_config_dict(source, **pinned(source, **hub_options))[0]
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot load the model {source}: {str(error).splitlines()[0]} {remedy}") from error
    model_type = config.get("model_type")
    if architecture := architecture_of(model_type):
        return architecture, config
    if model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        raise ValueError(f"{source} holds a {model_type} model. Load it with captioner.pipeline, or with transformers.")
    raise ValueError(
        f"{source} holds a model of type {model_type!r}, which is not one of ours, nor one that "
        f"AutoModelForImageTextToText loads without remote code. {remedy} For an architecture of your own, call "
        "register_architecture first."
    )


def load_model(source: str | Path, dtype: Any = "auto", **hub_options: Any) -> Captioner:
    """Loads a folder or Hub id with the installed classes; the code saved with the model is never run."""
    architecture, _ = read_config(source, **hub_options)
    try:
        return ARCHITECTURES[architecture].from_pretrained(source, dtype=dtype, **hub_options)
    except StrictDataclassError as error:
        raise ValueError(f"The config.json of {source} is not valid: {error}") from error


def pipeline(
    model: Source | Sequence[Source] = None,
    *,
    processor: CaptioningProcessor | None = None,
    dtype: Any = None,
    revision: str | None = None,
    token: str | bool | None = None,
    **options: Any,
) -> CaptioningPipeline:
    """A pipeline for a model, a model folder or a Hub id; by default, for the model that comes with the package.

    A list of models is an ensemble. `options` are `device`, `batch_size` and defaults for each call, such as
    `num_beams`.
    """
    sources: Any = model if isinstance(model, list | tuple) else [model]
    models = [_loaded(source, dtype, revision, token) for source in sources]
    if len(models) == 1:
        return CaptioningPipeline(models[0], processor, task=TASK, **options)
    if processor is not None:
        raise ValueError("Each model of an ensemble uses its own processor. Leave out `processor`.")
    return CaptioningPipeline(models[0], predictor=EnsemblePredictor(Ensemble(models)), task=TASK, **options)


def _loaded(model: Source, dtype: Any, revision: str | None, token: str | bool | None) -> Captioner:
    if model is None:
        dtype = torch.float32 if dtype in (None, "auto") else dtype
        return load_bundled().to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    if isinstance(model, str | Path):
        loaded = load_model(model, dtype or "auto", revision=revision, token=token)
        loaded.encoder.is_exact = dtype in ("float32", torch.float32)
        return loaded
    if dtype is not None:
        raise ValueError("dtype applies when a model is loaded. For a model in memory, call model.to(dtype).")
    return model

"""The registry of architectures, and the loading of a model by its name."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText, AutoProcessor, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.pipelines import PIPELINE_REGISTRY

from .configuration_captioning import I3DConfig
from .model_folder import TASK, optional_file, pinned
from .modeling_base import Captioner
from .modeling_i3d import I3DModel
from .pipeline_captioning import CaptioningPipeline
from .processing_captioning import CaptioningProcessor

ARCHITECTURES: dict[str, type[Captioner]] = {}

AutoConfig.register(I3DConfig.model_type, I3DConfig, exist_ok=True)
AutoModel.register(I3DConfig, I3DModel, exist_ok=True)
PIPELINE_REGISTRY.register_pipeline(
    TASK, pipeline_class=CaptioningPipeline, pt_model=AutoModelForImageTextToText, type="multimodal"
)


def register_architecture(name: str, model_class: type[Captioner]) -> None:
    """Makes `model=name` train this `Captioner`, and its folders load in this process."""
    if not (isinstance(model_class, type) and issubclass(model_class, Captioner)):
        raise ValueError(f"{model_class!r} is not a subclass of captioner.Captioner.")
    config_class = model_class.config_class
    # A notebook may run its cell again, so only our own names are taken for good.
    if name == "stock" or (name in ARCHITECTURES and ARCHITECTURES[name].__module__.startswith(f"{__package__}.")):
        raise ValueError(f"The name {name!r} is taken. Choose another.")
    if not config_class.model_type or architecture_of(config_class.model_type) not in (None, name):
        raise ValueError(
            f"{model_class.__name__} needs a config_class with a model_type of its own, by which its folders are told "
            f"from others. Subclass {config_class.__name__}, and set model_type in it."
        )
    ARCHITECTURES[name] = model_class
    AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
    AutoModel.register(config_class, model_class, exist_ok=True)
    AutoModelForImageTextToText.register(config_class, model_class, exist_ok=True)
    AutoProcessor.register(config_class, CaptioningProcessor, exist_ok=True)


def architecture_of(model_type: str | None) -> str | None:
    """The registered name for the `model_type` of a config."""
    return next((name for name, model in ARCHITECTURES.items() if model.config_class.model_type == model_type), None)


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

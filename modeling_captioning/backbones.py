"""Builds and loads vision backbones, and finds out how each wants its pixels."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import logging as transformers_logging

from .configuration_i3d import I3DConfig
from .devices import wants_hub_kernels
from .hub_download import optional_file
from .modeling_i3d import I3DModel

IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]

BUNDLED_BACKBONE = "google/siglip2-base-patch16-224"
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_BUNDLED_FILES = ("config.json", "preprocessor_config.json", *TOKENIZER_FILES, "model.safetensors")


def backbone_source(name: str | Path, *needed: str) -> str | Path:
    """Where a backbone loads from. The bundled one is downloaded whole, so that any later use works offline.

    Without a connection, its config and the `needed` files are enough.
    """
    if str(name) != BUNDLED_BACKBONE or Path(name).exists():
        return name
    folder = name
    for file in _BUNDLED_FILES:
        try:
            path = optional_file(name, file)
        except ConnectionError:
            if file in ("config.json", *needed):
                raise
        else:
            if path is None:
                raise FileNotFoundError(f"{name} has no {file} at its pinned revision.")
            folder = path.parent
    return folder


def build_backbone(config: PreTrainedConfig, with_pooler: bool) -> PreTrainedModel:
    """A backbone whose weights are still to be loaded."""
    model_class = _backbone_class(config)
    optional_pooler = "add_pooling_layer" in inspect.signature(model_class.__init__).parameters
    return model_class(config, **({"add_pooling_layer": with_pooler} if optional_pooler else {}))


def load_backbone(name: str | Path) -> tuple[PreTrainedModel, bool]:
    """Returns the pretrained backbone, and whether its checkpoint lacked the pooler, as classifiers' do."""
    config, source = read_backbone_config(name), backbone_source(name, "model.safetensors")
    with quiet_loading():
        backbone, report = _backbone_class(config).from_pretrained(
            source, config=config, dtype=torch.float32, use_kernels=wants_hub_kernels(), output_loading_info=True
        )
    missing = sorted(key for key in report["missing_keys"] if not key.startswith("pooler."))
    if missing:
        raise ValueError(
            f"The backbone {name} lacks {len(missing)} of its weights, such as {missing[0]}, so its features would "
            "be random. Choose a complete checkpoint."
        )
    return backbone, bool(report["missing_keys"])


def read_backbone_config(name: str | Path) -> PreTrainedConfig:
    """The configuration of a vision model, or of the vision tower of a model such as SigLIP."""
    source = backbone_source(name)
    try:
        with quiet_loading():
            config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot load the backbone {name}: {str(error).splitlines()[0]} Give the Hub id or the folder of a "
            "transformers vision model, such as microsoft/resnet-50."
        ) from error
    config = getattr(config, "vision_config", None) or config
    if not _backbone_class(config).main_input_name.startswith("pixel_values"):
        raise ValueError(f"{name} is not a vision model. Choose a backbone such as microsoft/resnet-50.")
    return config


def _backbone_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    if config.model_type == I3DConfig.model_type:
        return I3DModel
    if type(config) not in MODEL_MAPPING:
        raise ValueError(f"transformers cannot build a {config.model_type} model alone. Choose another backbone.")
    found = MODEL_MAPPING[type(config)]
    return found[0] if isinstance(found, tuple | list) else found


def clip_length(config: PreTrainedConfig) -> int | None:
    """The frames that a video backbone takes at once; None for an image backbone."""
    return getattr(config, "num_frames", None) or getattr(config, "frames_per_clip", None)


def preprocessing_of(name: str | Path) -> dict[str, Any]:
    """The processor settings that suit a backbone.

    Its own processor is not used: most crop the picture, and many need torchvision.
    """
    config = read_backbone_config(name)
    saved = _saved_preprocessing(name)
    size = saved.get("crop_size") or saved.get("size") or getattr(config, "image_size", None) or 224
    settings = {
        "image_size": _side(size),
        "resize": "longest_side" if isinstance(size, dict) and set(size) == {"longest_edge"} else "square",
        "image_mean": saved.get("image_mean") or IMAGENET_MEAN,
        "image_std": saved.get("image_std") or IMAGENET_STD,
    }
    if saved.get("do_normalize") is False:
        settings.update(image_mean=[0.0] * 3, image_std=[1.0] * 3)
    if frames := clip_length(config):
        settings["num_frames"] = frames
    return settings


def _saved_preprocessing(name: str | Path) -> dict[str, Any]:
    source = backbone_source(name, "preprocessor_config.json")
    for file in ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"):
        if path := optional_file(source, file):
            saved = json.loads(path.read_text(encoding="utf-8"))
            return saved.get("image_processor", saved)
    return {}


def _side(size: int | list[int] | dict[str, int]) -> int:
    if isinstance(size, dict):
        return size.get("height") or size.get("shortest_edge") or size["longest_edge"]
    return size if isinstance(size, int) else size[0]


def portable_name(source: str | Path) -> str:
    """A Hub id as it is, and a local path without the folders above it."""
    return Path(source).resolve().name if Path(source).exists() else str(source)


@contextmanager
def quiet_loading() -> Iterator[None]:
    """Hides the table of unused weights, such as a backbone's classifier; callers check the missing ones."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)

"""Loads pretrained vision backbones, and finds out what each gives and how it wants its pixels."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from .model_folder import optional_file, pinned, quiet_loading, wants_hub_kernels
from .vision import IMAGENET_MEAN, IMAGENET_STD, VisionEncoder, WordTower, backbone_class, clip_length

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


def load_backbone(name: str | Path) -> tuple[PreTrainedModel, bool]:
    """Returns the pretrained backbone, and whether its checkpoint lacked the pooler, as classifiers' do."""
    config, source = read_backbone_config(name), backbone_source(name, "model.safetensors")
    with quiet_loading():
        backbone, report = backbone_class(config).from_pretrained(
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
    if not backbone_class(config).main_input_name.startswith("pixel_values"):
        raise ValueError(f"{name} is not a vision model. Choose a backbone such as microsoft/resnet-50.")
    return config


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


@torch.no_grad()
def probe_backbone(
    backbone: PreTrainedModel, lacks_pooler: bool, image_size: int, frames: int, grid: bool, pool_stages: bool
) -> dict[str, Any]:
    """Runs a backbone once, and returns the settings of `CaptionerConfig` that describe its output."""
    has_stages = backbone.config.model_type != "i3d"
    encoder = VisionEncoder(backbone, "mean", pool_stages=pool_stages and has_stages and not grid)
    clips = torch.zeros(1, frames if clip_length(backbone.config) else 1, 3, image_size, image_size)
    try:
        output = encoder.run_backbone(clips)
        if grid:
            channels, rows = encoder.feature_map(output, clips).shape[1:3]
            return {"feature_size": channels, "grid_size": min(rows, 14), "pooling": "mean"}
        if lacks_pooler:
            encoder.pooling = "first"
        elif getattr(output, "pooler_output", None) is not None:
            encoder.pooling = "pooler"
        sizes = [part.shape[1] for part in encoder.pooled_parts(output)]
        return {"feature_size": sum(sizes), "pooling": encoder.pooling, "stage_sizes": sizes if sizes[1:] else None}
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"The {backbone.config.model_type} backbone cannot read {clips.shape[1]} frame(s) of {image_size} pixels a "
            f"side: {error}. Choose another image size, number of frames or backbone."
        ) from error


def load_word_tower(name: str | Path) -> WordTower:
    """Its weights are rounded to 16 bits, in which a model stores them."""
    return WordTower(load_backbone(name)[0].requires_grad_(False).bfloat16().float())


def on_backbone(model_class: Any, name: str | Path, processor: Any, settings: dict[str, Any]) -> Any:
    """An untrained captioner. It is built as `from_pretrained` will build it, so that both have the same weights."""
    vision, lacks_pooler = load_backbone(name)
    grid, pool_stages = hasattr(model_class.config_class, "grid_size"), settings.pop("pool_stages", False)
    found = probe_backbone(vision, lacks_pooler, processor.image_size, processor.num_frames, grid, pool_stages)
    found |= {"vision_config": vision.config, "backbone_name": portable_name(name)}
    found["backbone_revision"] = pinned(name)["revision"]
    model = model_class._untrained(processor, found | settings)
    kept = model.encoder.backbone.state_dict()
    model.encoder.backbone.load_state_dict({key: weight for key, weight in vision.state_dict().items() if key in kept})
    return model

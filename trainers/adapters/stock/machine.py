"""Defaults for a published model of transformers, which is usually set up for a large GPU."""

import logging
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from modeling_captioning.backbones import quiet_loading
from modeling_captioning.devices import best_device
from modeling_captioning.hub_download import optional_file, pinned
from modeling_captioning.model_folder import RECORD_NAME
from trainers.adapters.stock.folder import read_description
from trainers.adapters.stock.loading import load_processor
from trainers.machine import memory_of

logger = logging.getLogger(__name__)

_USABLE_SHARE = 0.5  # Of a device's memory, for weights. The rest is for activations, and for other programs.
_TRAINING_BYTES = 16  # A weight, its gradient and Adam's two moments.
_TILING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
_MOST_PIXELS = 512 * 512
USUAL_LORA_RANK = 8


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
    fits = device.type == "cpu" and 4 * _count_weights(source, **hub_options) < _USABLE_SHARE * memory_of(device)
    return torch.float32 if fits else "auto"


def training_defaults(source: str | Path, given: dict[str, Any]) -> dict[str, Any]:
    """Settings of a run. Adapters and coarser weights are used only where the whole model would not fit."""
    if not is_as_published(source):
        return {}
    device, count = best_device(), _count_weights(source)
    usable = _USABLE_SHARE * memory_of(device)
    settings: dict[str, Any] = {"image_processor": given.get("image_processor") or lighter_pictures(source, device)}
    if _TRAINING_BYTES * count < usable or "lora_rank" in given:
        return settings
    logger.info("Training all of %s would not fit in memory, so LoRA adapters are trained.", source)
    return settings | {"lora_rank": USUAL_LORA_RANK} | ({} if 4 * count < usable else {"frozen_weights": "bfloat16"})


def _count_weights(source: str | Path, **hub_options: Any) -> int:
    with quiet_loading(), torch.device("meta"):
        config = AutoConfig.from_pretrained(source, trust_remote_code=False, **pinned(source, **hub_options))
        return AutoModelForImageTextToText.from_config(config).num_parameters()

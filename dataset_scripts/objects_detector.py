"""Labels pictures with a transformers object detector, once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoImageProcessor, AutoModelForObjectDetection, ResNetConfig

from caption_common.progress import progress_bar
from dataset_scripts.cache.feature_store import FeatureStore
from dataset_scripts.cache.features import weights_digest
from dataset_scripts.cache.file_digests import file_digests
from dataset_scripts.cache.location import cache_root
from modeling_captioning.backbones import quiet_loading
from modeling_captioning.devices import best_device, wants_hub_kernels
from modeling_captioning.media import read_frames

DEFAULT_DETECTOR = "facebook/detr-resnet-50"
# Raise the version when these change. Labels need no exact boxes, so pictures are smaller than in detection.
_CACHE_VERSION, _LEAST_CONFIDENCE, _SIZE = 2, 0.8, {"shortest_edge": 480, "longest_edge": 800}
_TIMM_RESNET_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}


def detect_objects(files: Sequence[str], detector: str) -> list[list[str]]:
    """The category of each instance in each picture, or in the middle frame of each clip."""
    model, processor = _load(detector)
    names = [model.config.id2label.get(index, "N/A") for index in range(max(model.config.id2label) + 1)]
    folder = cache_root() / "objects" / f"v{_CACHE_VERSION}-{weights_digest(model)}"
    store, digests = FeatureStore(folder, (len(names),), np.float32), file_digests(files)
    missing = {digest: file for digest, file in zip(digests, files, strict=True) if digest not in store}
    store.require_space(len(missing))
    for digest, file in progress_bar(
        missing.items(), desc="Detecting objects", unit="file", disable=not missing, mininterval=1
    ):
        labels = _detect(model, processor, read_frames(file, 1)[0])
        store.append([digest], np.bincount(labels, minlength=len(names))[None])
    store.refresh()
    counts = store.read(digests).astype(int)
    return [[name for name in np.repeat(names, row).tolist() if name != "N/A"] for row in counts]


@torch.no_grad()
def _detect(model: Any, processor: Any, picture: Image.Image) -> list[int]:
    size = {"size": _SIZE} if dict(processor.size).get("shortest_edge", 0) > _SIZE["shortest_edge"] else {}
    output = model(**processor(images=picture, return_tensors="pt", **size).to(model.device))
    return processor.post_process_object_detection(output, threshold=_LEAST_CONFIDENCE)[0]["labels"].tolist()


def _load(detector: str) -> tuple[Any, Any]:
    try:
        with quiet_loading():
            config = AutoConfig.from_pretrained(detector, trust_remote_code=False)
            options = _without_timm(config)
            model, report = AutoModelForObjectDetection.from_pretrained(
                detector, config=config, use_kernels=wants_hub_kernels(), output_loading_info=True, **options
            )
            processor = AutoImageProcessor.from_pretrained(detector)
    except (ImportError, OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ValueError(
            f"Cannot load the detector {detector}: {reason} Choose another --detector, or --objects nouns."
        ) from error
    if report["missing_keys"]:
        raise ValueError(
            f"The detector {detector} lacks weights, such as {min(report['missing_keys'])}. Choose another."
        )
    return model.to(best_device()), processor


def _without_timm(config: Any) -> dict[str, Any]:
    """DETR names timm's ResNet. The one in transformers computes the same, from weights under other names."""
    backbone = getattr(config, "backbone_config", None)
    depths = _TIMM_RESNET_DEPTHS.get(getattr(backbone, "backbone", ""))
    if config.model_type != "detr" or depths is None or getattr(config, "dilation", False):
        return {}
    config.backbone_config = ResNetConfig(depths=depths, out_features=["stage4"])
    old, new = r"conv_encoder\.model\.", "model."
    parts = {"conv": "convolution", "bn": "normalization"}
    renames = {rf"{old}{part}1\.": f"{new}embedder.embedder.{name}." for part, name in parts.items()}
    for stage, depth in enumerate(depths):
        for block in range(depth):
            there, here = rf"{old}layer{stage + 1}\.{block}\.", f"{new}encoder.stages.{stage}.layers.{block}."
            for index, (part, name) in enumerate(parts.items()):
                renames[rf"{there}downsample\.{index}\."] = f"{here}shortcut.{name}."
                renames.update({rf"{there}{part}{unit + 1}\.": f"{here}layer.{unit}.{name}." for unit in range(3)})
    return {"key_mapping": renames}

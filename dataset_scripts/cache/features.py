"""Computes a frozen backbone's features once, and keeps them."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from accelerate import PartialState
from torch import Tensor

from caption_common.progress import progress_bar
from dataset_scripts.cache.feature_store import FeatureStore
from dataset_scripts.cache.file_digests import file_digests
from dataset_scripts.cache.location import cache_root
from modeling_captioning.devices import read_ahead
from modeling_captioning.memory import FEATURES_ADVICE, BatchLimit
from modeling_captioning.modeling_base import Captioner
from modeling_captioning.processing_captioning import CaptioningProcessor

# Raise this whenever the same file, weights and settings come to give other features.
_CACHE_VERSION = 3
_FILES_IN_BATCH = 32
_FRAMES_IN_BATCH = 256
# A CPU takes seconds for each, and progress is shown and kept batch by batch.
_LARGE_SIDE, _LARGE_FILES_IN_BATCH = 512, 4
_CONFIG_KEYS_WITHOUT_EFFECT = {"architectures", "dtype", "id2label", "label2id", "transformers_version"}


@dataclass
class CachedFeatures:
    store: FeatureStore
    digests: list[str]

    def __getitem__(self, rows: Sequence[int]) -> Tensor:
        return torch.from_numpy(self.store.read([self.digests[row] for row in rows]))


def has_lasting_features(model: Any) -> bool:
    """Whether its features of a file are those that training keeps, and will stay so."""
    if not isinstance(model, Captioner):
        return False
    return not (model.config.train_backbone or model.config.stored_features) and model.dtype == torch.float32


def feature_store(model: Captioner, processor: CaptioningProcessor) -> FeatureStore:
    encoder, channels, side = model.encoder, model.config.encoded_size, model.encoder.grid_size
    layout = ((side * side, channels), np.float16) if side else ((channels,), np.float32)
    settings = [encoder.pooling, side, processor.pixel_settings(), *(["stages"] if encoder.pool_stages else [])]
    settings += ["motion"] * encoder.sees_motion + ["bfloat16"] * encoder.rounds_products()
    return FeatureStore(features_folder(encoder.backbone, encoder, settings), *layout)


def cached_features(
    files: Sequence[str],
    model: Captioner,
    processor: CaptioningProcessor,
    processes: PartialState | None = None,
    store: FeatureStore | None = None,
) -> CachedFeatures:
    """The features of `files`, computing those that the cache lacks. All of `processes` must call this together.

    A caller that comes often, with a few files, keeps the model's `store`.
    """
    is_few = store is not None and len(files) <= _FILES_IN_BATCH
    store, digests = feature_store(model, processor) if store is None else store, file_digests(files)
    missing = list({digest: file for digest, file in zip(digests, files, strict=True) if digest not in store}.items())
    # A run that is killed and started again forms the same batches, and so gets the same bits.
    size = max(1, min(_FILES_IN_BATCH, _FRAMES_IN_BATCH // processor.num_frames))
    if model.device.type == "cpu" and processor.image_size >= _LARGE_SIDE:
        size = min(size, _LARGE_FILES_IN_BATCH)
    batches = [dict(missing[start : start + size]) for start in range(0, len(missing), size)]
    if missing:
        store.require_space(len(missing))

    if processes is not None and processes.num_processes > 1:
        processes.wait_for_everyone()  # All must see what is missing before any adds to it.
        share = batches[processes.process_index :: processes.num_processes]
        _compute(share, store, model, processor, quiet=not processes.is_main_process)
        processes.wait_for_everyone()
        store.refresh()
        # Machines that share no disk each need every feature.
        batches = [batch for batch in batches if any(digest not in store for digest in batch)]
    if batches:
        _compute(batches, store, model, processor, quiet=is_few)
    return CachedFeatures(store, digests)


def _compute(
    batches: list[dict[str, str]],
    store: FeatureStore,
    model: Captioner,
    processor: CaptioningProcessor,
    quiet: bool = False,
) -> None:
    total, interval = sum(map(len, batches)), 1 if sys.stderr.isatty() else 30
    limit = BatchLimit("Computing features", FEATURES_ADVICE)
    files = [file for batch in batches for file in batch.values()]
    reading = read_ahead(processor.read, files, model.device, ahead=max(map(len, batches), default=1))

    with progress_bar(
        total=total, desc="Looking at inputs", unit="file", disable=quiet or not total, mininterval=interval
    ) as progress:
        for batch in batches:
            read = [next(reading).result() for _ in batch]
            store.append(list(batch), encoded(read, model, processor, limit))
            progress.update(len(batch))


@torch.no_grad()
def encoded(read: list[Any], model: Captioner, processor: CaptioningProcessor, limit: BatchLimit) -> np.ndarray:
    def encode(part: list[Any]) -> Tensor:
        inputs = {name: tensor.to(model.device) for name, tensor in processor.stack(part).items()}
        return model.encode(inputs["pixel_values"], inputs.get("image_sizes")).float().cpu()

    return torch.cat(limit.map(encode, read)).numpy()


def features_folder(backbone: Any, encoder: torch.nn.Module, settings: list[Any]) -> Path:
    """Is named for the backbone's config, the weights of the `encoder` that holds it, and the other `settings`."""
    config = backbone.config.to_dict() if hasattr(backbone, "config") else {}
    kept = {name: config[name] for name in config.keys() - _CONFIG_KEYS_WITHOUT_EFFECT if not name.startswith("_")}
    digest = xxhash.xxh3_128(json.dumps([kept, *settings], sort_keys=True, default=str).encode())
    digest.update(weights_digest(encoder).encode())
    return cache_root() / "features" / f"v{_CACHE_VERSION}-{digest.hexdigest()}"


def weights_digest(module: torch.nn.Module) -> str:
    digest = xxhash.xxh3_128()
    for _, weight in sorted(module.state_dict().items()):
        digest.update(weight.cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()

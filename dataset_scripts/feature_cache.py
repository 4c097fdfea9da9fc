"""Computes a frozen backbone's features once, and keeps them."""

import json
import math
import os
import shutil
import sys
import uuid
from collections import defaultdict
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
from dataset_scripts.cache import cache_root, file_digests
from modeling_captioning.devices import FEATURES_ADVICE, read_ahead
from modeling_captioning.modeling_base import Captioner
from modeling_captioning.pipeline_captioning import BatchLimit
from modeling_captioning.processing_captioning import CaptioningProcessor

# Raise this whenever the same file, weights and settings come to give other features.
_CACHE_VERSION = 3
_FILES_IN_BATCH = 32
_FRAMES_IN_BATCH = 256
# A CPU takes seconds for each, and progress is shown and kept batch by batch.
_LARGE_SIDE, _LARGE_FILES_IN_BATCH = 512, 4
_CONFIG_KEYS_WITHOUT_EFFECT = {"architectures", "dtype", "id2label", "label2id", "transformers_version"}


class FeatureStore:
    """Arrays of one shape on disk, found by the digest of the file they came from.

    Each writer appends to a pair of files of its own, so any number of processes can share a store.
    `NAME.rows` holds the arrays and `NAME.keys` a line for each, with a checksum. A line is written only once its row
    is on disk, so a writer that is killed loses at most its last batch. A damaged row counts as missing.
    """

    def __init__(self, folder: Path, shape: tuple[int, ...], dtype: type[np.number]) -> None:
        self.folder, self.shape, self.dtype = folder, shape, dtype
        self.row_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        self._places: dict[str, tuple[Path, int]] = {}
        self._unchecked: dict[str, list[tuple[Path, int, str]]] = {}
        self._maps: dict[Path, np.ndarray] = {}
        self._own_name = uuid.uuid4().hex
        self.refresh()

    def refresh(self) -> None:
        """Takes in what other writers have added since."""
        self._maps, self._unchecked = {}, defaultdict(list)
        for keys in sorted(self.folder.glob("*.keys")):
            rows = keys.with_suffix(".rows")
            whole_lines = keys.read_text(encoding="ascii", errors="replace").split("\n")[:-1]
            whole_rows = rows.stat().st_size // self.row_bytes if rows.exists() else 0
            for row, line in enumerate(whole_lines[:whole_rows]):
                key, _, checksum = line.partition("\t")
                if key not in self._places:
                    self._unchecked[key].append((rows, row, checksum))

    def __contains__(self, key: str) -> bool:
        for file, row, checksum in self._unchecked.pop(key, ()):
            if checksum == xxhash.xxh3_64_hexdigest(self._mapped(file)[row]):
                self._places.setdefault(key, (file, row))
        return key in self._places

    def read(self, keys: Sequence[str]) -> np.ndarray:
        if not all(key in self for key in keys):
            raise OSError(f"{self.folder} was changed while it was in use. Run the command again.")
        places = [self._places[key] for key in keys]
        return np.stack([self._mapped(file)[row] for file, row in places])

    def _mapped(self, file: Path) -> np.ndarray:
        if file not in self._maps:
            shape = (file.stat().st_size // self.row_bytes, *self.shape)
            self._maps[file] = np.asarray(np.memmap(file, self.dtype, "r", shape=shape))
        return self._maps[file]

    def __getstate__(self) -> dict[str, object]:
        # A data loader's workers map the files themselves; pickling the maps would copy every row.
        return {**vars(self), "_maps": {}}

    def size(self) -> int:
        """In bytes."""
        return sum(file.stat().st_size for file in self.folder.glob("*.rows"))

    def require_space(self, rows: int) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        needed, free = rows * self.row_bytes, shutil.disk_usage(self.folder).free
        if needed > free:
            raise OSError(
                f"The features of {rows:,} files need {needed / 1e9:.1f} GB, but {self.folder} has {free / 1e9:.1f} GB "
                "free. Free some space, or set CAPTIONER_CACHE to a folder on a larger disk."
            )

    def append(self, keys: Sequence[str], rows: np.ndarray) -> None:
        stem, rows = self.folder / self._own_name, np.ascontiguousarray(rows, self.dtype)
        lines = (f"{key}\t{xxhash.xxh3_64_hexdigest(row)}\n" for key, row in zip(keys, rows, strict=True))
        try:
            with stem.with_suffix(".rows").open("ab") as file:
                first = file.tell() // self.row_bytes
                file.write(rows.tobytes())
                file.flush()
                os.fsync(file.fileno())
            with stem.with_suffix(".keys").open("ab") as file:
                file.write("".join(lines).encode("ascii"))
        except OSError as error:
            # These files may now end in half a row, so nothing more may follow it.
            self._own_name = uuid.uuid4().hex
            raise OSError(
                f"Cannot write features to {self.folder}: {error.strerror}. Free some space, or set CAPTIONER_CACHE "
                "to another folder. The features written so far are kept."
            ) from error
        self._maps.pop(written := stem.with_suffix(".rows"), None)
        for row, key in enumerate(keys, start=first):
            self._places.setdefault(key, (written, row))


@dataclass
class CachedFeatures:
    store: FeatureStore
    digests: list[str]

    def __getitem__(self, rows: Sequence[int]) -> Tensor:
        return torch.from_numpy(self.store.read([self.digests[row] for row in rows]))


def has_lasting_features(model: Captioner) -> bool:
    """Whether its features of a file are those that training keeps, and will stay so."""
    return model.has_frozen_features and model.dtype == torch.float32


def feature_store(model: Captioner, processor: CaptioningProcessor) -> FeatureStore:
    encoder, channels, side = model.encoder, model.config.encoded_size, model.encoder.grid_size
    layout = ((side * side, channels), np.float16) if side else ((channels,), np.float32)
    settings = [encoder.pooling, side, processor.pixel_settings(), *(["stages"] if encoder.pool_stages else [])]
    settings += ["motion"] * encoder.sees_motion + ["bfloat16, fused"] * encoder.rounds_products()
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

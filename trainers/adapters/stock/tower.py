"""Runs a frozen vision tower once for each picture, however many captions are decoded or replayed for it."""

import functools
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import xxhash
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from transformers import PreTrainedModel

from caption_common.atomic import new_file
from dataset_scripts.cache.features import architecture_of, weights_digest
from dataset_scripts.cache.location import cache_root
from modeling_captioning.frozen_backbone import weights_stamp

_TOWER_NAMES = ("vision_tower", "visual", "vision_model", "vision_encoder", "image_tower", "image_encoder")
_CACHE_VERSION = 1
_MOST_BYTES_ON_DISK, _FEWEST_BYTES_FREE = 10 * 2**30, 5 * 2**30


def find_tower(model: PreTrainedModel) -> nn.Module | None:
    if model.config.model_type == "vision-encoder-decoder":
        return model.encoder
    return next((part for name, part in model.named_modules() if name.rpartition(".")[2] in _TOWER_NAMES), None)


class TowerMemory:
    """Stands in for the tower's `forward`, so the model around it needs no change and none is assumed.

    It holds the last batch's outputs. On a CPU, where the tower is most of the work, it also keeps them on disk.
    """

    def __init__(self, tower: nn.Module) -> None:
        self.tower = tower
        self._stamp: list[tuple[int, int]] = []
        self._recent: dict[str, list[Tensor]] = {}
        # For each kind of call, an output to copy the form of; None if its rows are not the pictures'.
        self._examples: dict[str, Any] = {}

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        if "forward" in vars(self.tower) or any(weight.requires_grad for weight in self.tower.parameters()):
            yield
            return
        if self._stamp != (stamp := weights_stamp(self.tower)):
            self._stamp, self._recent, self._disk = stamp, {}, _Disk(self.tower)
        self._forward = self.tower.forward
        self.tower.forward = functools.update_wrapper(functools.partial(self._encode), self._forward)
        try:
            yield
        finally:
            del self.tower.forward

    @torch.no_grad()
    def _encode(self, *args: Any, **kwargs: Any) -> Any:
        self.tower.eval()
        given, structure = pytree.tree_flatten((args, kwargs))
        tensors = _tensors_in(given)
        pixels = max(tensors, key=Tensor.numel)
        if pixels.ndim != 4 or any(len(tensor) != len(pixels) for tensor in tensors):
            return self._forward(*args, **kwargs)  # Such as patches of all pictures in one row.

        def run(rows: list[int]) -> Any:
            values = [value[rows] if isinstance(value, Tensor) else value for value in given]
            some_args, some_kwargs = pytree.tree_unflatten(values, structure)
            return self._forward(*some_args, **some_kwargs)

        call = _kind_of_call(tensors, kwargs)
        if call not in self._examples:
            example = run([0, 0])
            self._examples[call] = example if all(len(output) == 2 for output in _tensors_in(example)) else None
        if self._examples[call] is None:
            return self._forward(*args, **kwargs)

        keys = _row_digests(call, tensors)
        found = {key: self._recent.get(key) or (self._disk.read(key) if pixels.is_cpu else []) for key in set(keys)}
        missing = [keys.index(key) for key in dict.fromkeys(keys) if not found[key]]
        # One at a time is as fast on a CPU, and gives the same bits whatever the cache held.
        for rows in filter(None, [[row] for row in missing] if pixels.is_cpu else [missing]):
            for row, *outputs in zip(rows, *_tensors_in(run(rows)), strict=True):
                found[keys[row]] = outputs
                if pixels.is_cpu:
                    self._disk.write(keys[row], outputs)
        self._recent = found
        stacked = (torch.stack(rows) for rows in zip(*(found[key] for key in keys), strict=True))
        return pytree.tree_map_only(Tensor, lambda _: next(stacked), self._examples[call])


def _tensors_in(values: Any) -> list[Tensor]:
    return [value for value in pytree.tree_leaves(values) if isinstance(value, Tensor)]


def _kind_of_call(tensors: list[Tensor], kwargs: dict[str, Any]) -> str:
    """`generate` and `forward` ask for the same output with different options switched off."""
    device = tensors[0].device.type
    options = {name: value for name, value in kwargs.items() if not isinstance(value, Tensor) and value}
    options["return_dict"] = kwargs.get("return_dict") is not False
    options["precision"] = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    return repr([sorted(options.items()), [(tensor.shape[1:], tensor.dtype) for tensor in tensors]])


def _row_digests(call: str, tensors: list[Tensor]) -> list[str]:
    digests = [xxhash.xxh3_128(call.encode()) for _ in tensors[0]]
    for tensor in tensors:
        for digest, row in zip(digests, tensor.cpu(), strict=True):
            digest.update(row.flatten().contiguous().view(torch.uint8).numpy())
    return [digest.hexdigest() for digest in digests]


class _Disk:
    """A file for each picture, up to a limit. What cannot be read or written is computed again."""

    def __init__(self, tower: nn.Module) -> None:
        self._tower = tower

    @functools.cached_property
    def _folder(self) -> Path:
        digest = xxhash.xxh3_128_hexdigest(repr([architecture_of(self._tower), weights_digest(self._tower)]).encode())
        folder = cache_root() / "towers" / f"v{_CACHE_VERSION}-{digest}"
        self._bytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        return folder

    def read(self, key: str) -> list[Tensor]:
        try:
            outputs = safetensors.torch.load((self._folder / f"{key}.safetensors").read_bytes())
        except (OSError, SafetensorError):
            return []
        return [outputs[str(place)] for place in range(len(outputs))]

    def write(self, key: str, outputs: list[Tensor]) -> None:
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            if self._bytes < _MOST_BYTES_ON_DISK and shutil.disk_usage(self._folder).free > _FEWEST_BYTES_FREE:
                named = {str(place): output.contiguous().clone() for place, output in enumerate(outputs)}
                with new_file(self._folder / f"{key}.safetensors", durable=False) as partial:
                    self._bytes += partial.write_bytes(safetensors.torch.save(named))

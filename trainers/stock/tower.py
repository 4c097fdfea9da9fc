"""Runs a frozen vision tower once for each picture, however many captions are decoded or replayed for it."""

import functools
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import xxhash
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from transformers import PreTrainedModel

from caption_common.atomic import write_file
from dataset_scripts.feature_cache import features_folder
from modeling_captioning.vision import weights_stamp

_TOWER_NAMES = ("vision_tower", "visual", "vision_model", "vision_encoder", "image_tower", "image_encoder")
_MOST_BYTES_ON_DISK = 10 * 2**30
_FEWEST_BYTES_FREE = 5 * 2**30


def find_tower(model: PreTrainedModel) -> nn.Module | None:
    if model.config.model_type == "vision-encoder-decoder":
        return model.encoder
    return next((part for name, part in model.named_modules() if name.rpartition(".")[2] in _TOWER_NAMES), None)


class CachedTower:
    """Replaces the tower's `forward` for a while, so the model around it needs no change and none is assumed.

    It holds the last batch's outputs. With `uses_disk`, on a CPU, where the tower is most of the work, it also keeps
    them in the feature cache, in a file for each picture.
    """

    def __init__(self, tower: Any) -> None:
        self.tower, self.uses_disk = tower, False
        self._stamp: list[tuple[int, int]] = []
        self._recent: dict[str, list[Tensor]] = {}
        # For each kind of call, an output to copy the form of; None if it is not the pictures' one after another.
        self._examples: dict[str, Any] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        tower = self.tower
        if tower is None or "forward" in vars(tower) or any(weight.requires_grad for weight in tower.parameters()):
            yield
            return
        if self._stamp != (stamp := weights_stamp(tower)):
            self._stamp, self._recent = stamp, {}
            vars(self).pop("_folder", None)
        tower.forward = functools.update_wrapper(functools.partial(self._encode, tower.forward), tower.forward)
        try:
            yield
        finally:
            del tower.forward

    def mean_output(self, run_model: Callable[[], Any]) -> Tensor:
        """(1, channels): the mean of the tower's first output in `run_model`, which stops there."""
        if self.tower is None:
            return torch.zeros(1, 1)  # So no input counts as unusual.

        def stop(module: nn.Module, args: Any, output: Any) -> None:
            raise _TowerFinishedError(_tensors_in(output)[0])

        try:
            with self.active(), self.tower.register_forward_hook(stop):
                run_model()
        except _TowerFinishedError as finished:
            output = finished.args[0].float().cpu()
            # A convolutional tower gives (pictures, channels, rows, columns).
            return (output.movedim(1, -1) if output.ndim == 4 else output).flatten(0, -2).mean(0, keepdim=True)
        return torch.zeros(1, 1)

    @torch.no_grad()
    def _encode(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.tower.eval()
        given, structure = pytree.tree_flatten((args, kwargs))
        if not (pictures := _by_picture(_tensors_in(given))):
            return forward(*args, **kwargs)

        def run(chosen: list[list[Tensor]]) -> Any:
            joined = map(torch.cat, zip(*chosen, strict=True))
            values = [next(joined) if isinstance(value, Tensor) else value for value in given]
            some_args, some_kwargs = pytree.tree_unflatten(values, structure)
            return forward(*some_args, **some_kwargs)

        call = _kind_of_call(pictures[0], kwargs)
        if call not in self._examples:
            example = run([pictures[0], pictures[0]])
            self._examples[call] = example if all(map(_has_equal_halves, _tensors_in(example))) else None
        if self._examples[call] is None:
            return forward(*args, **kwargs)

        keys, is_cpu = [_digest(call, picture) for picture in pictures], pictures[0][0].is_cpu
        on_disk = self.uses_disk and is_cpu
        found = {key: self._recent.get(key) or (self._load(key) if on_disk else []) for key in keys}
        missing = {key: picture for key, picture in zip(keys, pictures, strict=True) if not found[key]}
        # One at a time is as fast on a CPU, and gives the same bits whatever the cache held.
        for batch in filter(None, [[key] for key in missing] if is_cpu else [list(missing)]):
            sizes = [max(map(len, missing[key])) for key in batch]
            outputs = _tensors_in(run([missing[key] for key in batch]))
            parts = [output.split([len(output) * size // sum(sizes) for size in sizes]) for output in outputs]
            found |= zip(batch, map(list, zip(*parts, strict=True)), strict=True)
        for key in found if on_disk else ():
            self._keep(key, found[key])
        self._recent = found
        joined = map(torch.cat, zip(*(found[key] for key in keys), strict=True))
        return pytree.tree_map_only(Tensor, lambda _: next(joined), self._examples[call])

    @cached_property
    def _folder(self) -> Path:
        folder = features_folder(self.tower, self.tower, ["a file for each picture"])
        self._bytes_on_disk = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        return folder

    def _load(self, key: str) -> list[Tensor]:
        try:
            stored = safetensors.torch.load((self._folder / f"{key}.safetensors").read_bytes())
        except (OSError, SafetensorError):  # It is only computed again.
            return []
        return [stored[str(place)] for place in range(len(stored))]

    def _keep(self, key: str, outputs: list[Tensor]) -> None:
        file = self._folder / f"{key}.safetensors"
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            has_room = shutil.disk_usage(self._folder).free > _FEWEST_BYTES_FREE
            if has_room and self._bytes_on_disk < _MOST_BYTES_ON_DISK and not file.exists():
                named = {str(place): output.contiguous().clone() for place, output in enumerate(outputs)}
                write_file(file, safetensors.torch.save(named), durable=False)
                self._bytes_on_disk += file.stat().st_size


class _TowerFinishedError(Exception):
    """Carries the tower's output out of the model."""


def _tensors_in(values: Any) -> list[Tensor]:
    return [value for value in pytree.tree_leaves(values) if isinstance(value, Tensor)]


def _by_picture(tensors: list[Tensor]) -> list[list[Tensor]]:
    """The tensors of a call, for each picture alone. It is empty if they cannot be told apart."""
    pixels = max(tensors, key=Tensor.numel)
    if pixels.ndim == 4 and all(len(tensor) == len(pixels) for tensor in tensors):
        return [[tensor[row : row + 1] for tensor in tensors] for row in range(len(pixels))]
    # Qwen-VL's kind takes all patches as one sequence, and each picture's numbers of frames, rows and columns.
    if len(tensors) == 2 and tensors[1].shape[1:] == (3,) and tensors[1].prod(1).sum() == len(tensors[0]):
        patches, grids = tensors
        return list(map(list, zip(patches.split(grids.prod(1).tolist()), grids.split(1), strict=True)))
    return []


def _has_equal_halves(output: Tensor) -> bool:
    if output.ndim == 0 or len(output) % 2:
        return False
    first, second = output.float().chunk(2)
    return bool((first - second).abs().max() <= 0.05 * first.abs().max())


def _kind_of_call(tensors: list[Tensor], kwargs: dict[str, Any]) -> str:
    """`generate` and `forward` ask for the same output with different options switched off."""
    device = tensors[0].device.type
    options = {name: value for name, value in kwargs.items() if not isinstance(value, Tensor) and value}
    options.pop("use_cache", None)  # The decoder's, which some models pass on to all their parts.
    options["return_dict"] = kwargs.get("return_dict") is not False
    options["precision"] = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    return repr([sorted(options.items()), [(tensor.shape[1:], tensor.dtype) for tensor in tensors]])


def _digest(call: str, picture: list[Tensor]) -> str:
    digest = xxhash.xxh3_128(call.encode())
    for tensor in picture:
        digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()

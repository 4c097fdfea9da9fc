"""The tagger's file: a safetensors file whose matrices are stored in a few bits a weight."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

FORMAT, VERSION = "captioner-supertagger", 1


def quantize(matrix: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes (rows, columns) and a step (rows, 1) for each row, with the clipping that loses the least."""
    top = 2**bits - 1
    widest = matrix.abs().amax(1, keepdim=True).clamp(min=1e-4) / (top / 2)

    def codes(step: torch.Tensor) -> torch.Tensor:
        return (matrix / step + top / 2).round().clamp(0, top)

    steps = torch.stack([(widest * share).half().float() for share in torch.linspace(0.2, 1, 17)])
    errors = torch.stack([(dequantize(codes(step), step, bits) - matrix).square().sum(1) for step in steps])
    best = steps[errors.argmin(0), torch.arange(len(matrix))]
    return codes(best).to(torch.uint8), best


def dequantize(codes: torch.Tensor, step: torch.Tensor, bits: int) -> torch.Tensor:
    return (codes.float() - (2**bits - 1) / 2) * step.float()


def write_weights(path: Path, weights: dict[str, torch.Tensor], bits: dict[str, int], about: dict[str, Any]) -> None:
    """Weights named in `bits` are quantized, and the rest kept in half precision."""
    stored = {}
    for name, weight in weights.items():
        if name in bits:
            codes, step = quantize(weight, bits[name])
            planes = (codes.numpy()[None] >> np.arange(bits[name], dtype=np.uint8)[:, None, None]) & 1
            stored[f"{name}:planes"] = torch.from_numpy(np.packbits(planes, axis=1))  # (bits, rows / 8, columns)
            stored[f"{name}:step"] = step.half()
        else:
            stored[name] = weight.half()
    path.write_bytes(save(stored, {FORMAT: json.dumps({**about, "version": VERSION}, separators=(",", ":"))}))


def read_weights(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            about = json.loads((file.metadata() or {})[FORMAT])
            stored = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (SafetensorError, KeyError, ValueError) as error:
        raise ValueError(f"{path} is damaged or is not a supertagger. Reinstall captioner, or rebuild it.") from error
    if about.get("version") != VERSION:
        raise ValueError(
            f"{path} is a supertagger of format version {about.get('version')}, and this release reads "
            f"version {VERSION}. Upgrade captioner, or rebuild the tagger."
        )
    weights = {}
    for key, tensor in stored.items():
        name, _, part = key.partition(":")
        if part == "planes":
            step = stored[f"{name}:step"]
            planes = np.unpackbits(tensor.numpy(), axis=1, count=len(step))
            codes = sum(plane << place for place, plane in enumerate(planes))
            weights[name] = dequantize(torch.as_tensor(codes), step, len(planes))
        elif not part:
            weights[name] = tensor.float()
    return weights, about

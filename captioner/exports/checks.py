"""Compares an export with the model that it was made from, on the user's pictures or on drawn ones."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from PIL import Image

from caption_metrics import score
from captioner.exports.caption import Captioner, cores
from captioner.runs.data import with_context_of
from dataset_scripts.checking import problems_of
from dataset_scripts.loading import to_datasets
from dataset_scripts.readers.annotations import read_for_model
from dataset_scripts.schema import has_stored_features
from dataset_scripts.selection import keep_inputs

_LEAST_COSINE, _LEAST_INT8_COSINE, _LEAST_SAME_SHARE = 0.9999, 0.9, 0.75

_DRAWN_FOR_TRIAL, _BATCH = 8, 16

Sample = tuple[Any, dict[str, Any]]  # A picture, and its facts.


def drawn_pictures(count: int) -> list[Image.Image]:
    """Noise with a photo's mix of large and small shapes, for when there is no data."""
    generator, pictures = np.random.default_rng(0), []
    for _ in range(count):
        size = tuple(generator.integers(160, 320, 2).tolist())
        layers = (
            Image.fromarray(generator.integers(256, size=(side, side, 3), dtype=np.uint8)) for side in (2, 4, 9, 27, 81)
        )
        weights = generator.dirichlet([2, 2, 1, 0.5, 0.3])
        mixed = np.tensordot(weights, [np.asarray(layer.resize(size), np.float32) for layer in layers], 1)
        pictures.append(Image.fromarray((2 * mixed - 128).clip(0, 255).astype(np.uint8)))
    return pictures


def require_same(model: Any, export: Captioner, samples: Sequence[Sample]) -> None:
    """Rounding may turn a near tie between two captions round, so a rare difference is allowed."""
    pairs = list(zip(own_outputs(model, samples), outputs_of(export, samples), strict=True))
    if not all(_cosine(own[0], exported[0]) >= _LEAST_COSINE for own, exported in pairs):
        raise ValueError("The exported backbone does not give the model's features, so nothing was written.")
    if (same := sum(own[1] == exported[1] for own, exported in pairs)) < _LEAST_SAME_SHARE * len(samples):
        raise ValueError(
            f"The export gives the model's caption for only {same} of {len(samples)} pictures, so nothing was written."
        )


@torch.no_grad()
def own_outputs(model: Any, samples: Sequence[Sample]) -> list[tuple[np.ndarray, str]]:
    """The model's features and caption of each sample. Decoding is several times as fast in batches."""
    outputs: list[tuple[np.ndarray, str]] = []
    for start in range(0, len(samples), _BATCH):
        pictures, facts = zip(*samples[start : start + _BATCH], strict=True)
        inputs = model.encoded(model.processor(images=list(pictures), context=list(facts) if facts[0] else None))
        outputs += zip(inputs["features"].float().numpy(), model.caption(inputs), strict=True)
    return outputs


def outputs_of(export: Captioner, samples: Sequence[Sample]) -> list[tuple[np.ndarray, str]]:
    def run(sample: Sample) -> tuple[np.ndarray, str]:
        features = export.encode(sample[0])
        return features, export.describe(features, sample[1])[0]

    with ThreadPoolExecutor(cores()) as pool:
        return list(pool.map(run, samples))


def cost_of_int8(before: list, after: list, references: list[list[str]] | None) -> dict[str, Any]:
    cosines = [_cosine(one[0], other[0]) for one, other in zip(before, after, strict=True)]
    if not np.mean(cosines) >= _LEAST_INT8_COSINE:
        raise ValueError(
            f"In 8 bits this backbone's features keep a cosine of only {np.mean(cosines):.2f}. Leave out --int8."
        )
    old, new = ([caption for _, caption in outputs] for outputs in (before, after))
    cost = {
        "inputs": len(old),
        "feature_cosine": float(np.mean(cosines)),
        "same_captions": sum(map(str.__eq__, old, new)),
    }
    if references and len(references) > 1:
        cost["cider_d"] = score(new, references, "cider_d", baseline=old)["comparison"]["cider_d"]
    return cost


def _cosine(one: np.ndarray, other: np.ndarray) -> float:
    one, other = (np.append(part.astype(np.float64), 1e-9) for part in (one, other))
    return float(one @ other / np.linalg.norm(one) / np.linalg.norm(other))


def sample_inputs(
    model: Any, source: Any, read_options: dict[str, Any], calibrated: int, tried: int
) -> tuple[list[Any], list[Sample], list[list[str]] | None]:
    """Pictures to calibrate on, inputs to measure on, and the latter's references if all have some."""
    columns = model.processor.context_columns
    if source is None:
        drawn = drawn_pictures(calibrated + _DRAWN_FOR_TRIAL)
        facts = [dict.fromkeys(columns or (), "red" * (place % 3)) for place in range(_DRAWN_FOR_TRIAL)]
        return drawn[:calibrated], list(zip(drawn[calibrated:], facts, strict=True)), None
    data = to_datasets(read_for_model(source, with_context_of(columns, read_options), may_be_bare=True))
    if not data or has_stored_features(data):
        raise ValueError("An export reads pictures and clips, and --data has none.")
    first = next(iter(data.values()))
    rows = data.get("validation", first)
    if captioned := [row for row, captions in enumerate(rows["captions"][:]) if captions]:
        rows = rows.select(captioned)
    calibration, trial = keep_inputs(first, calibrated, seed=1), keep_inputs(rows, tried, seed=0)
    if problems := problems_of([*calibration["file"][:], *trial["file"][:]]):
        raise ValueError(f"{problems[0].file}: {problems[0].reason}")
    samples = [(row["file"], row["context"] if columns else {}) for row in trial]
    return calibration["file"][:], samples, trial["captions"][:] if captioned else None

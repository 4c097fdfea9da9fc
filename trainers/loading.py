"""Gives a `Captioner` for whatever names or holds a model."""

from pathlib import Path
from typing import Any

import torch

from modeling_captioning.bundled import load_bundled
from modeling_captioning.loading import is_stock, load_model
from modeling_captioning.modeling_base import Captioner
from trainers.stock.captioner import StockCaptioner, is_of_transformers, stock_for_captioning


def as_captioner(model: Any, processor: Any = None, dtype: Any = torch.float32) -> Captioner:
    """As a trainer takes it.

    Args:
        model: One of ours or of transformers, or the folder or Hub id of one.
        processor: By default, the one that the model was made or saved with.
        dtype: For loading.
    """
    if isinstance(model, str | Path):
        if is_stock(model):
            return StockCaptioner(model, processor, dtype=dtype)
        model = load_model(model, dtype)
    if not isinstance(model, Captioner):
        return StockCaptioner.of(model, processor)
    model.use_processor(processor)
    return model


def for_captioning(model: Any, device: Any = None, **settings: Any) -> Captioner:
    """As `captioner.pipeline` loads it: None is the bundled model, and a list is an ensemble."""
    sources = model if isinstance(model, list | tuple) else [model]
    hub_options = {name: settings[name] for name in settings.keys() & {"revision", "token"}}
    stock = [source for source in sources if is_of_transformers(source, **hub_options)]
    if stock and len(sources) > 1:
        name = stock[0] if isinstance(stock[0], str | Path) else type(stock[0]).__name__
        raise ValueError(f"{name} is a model of transformers, and an ensemble takes only this package's own.")
    if "dtype" in settings and not all(isinstance(source, str | Path | None) for source in sources):
        raise ValueError("dtype applies when a model is loaded. For a model in memory, call model.to(dtype).")
    if stock:
        return stock_for_captioning(stock[0], device, settings, hub_options)
    if settings.keys() & {"prompt", "image_processor"}:
        raise ValueError(
            "This package's own models write as they were trained to, and take no prompt and no --image-processor. "
            "Leave it out, or leave out --model to ask SmolVLM."
        )
    models = [_own_for_captioning(source, settings.get("dtype"), hub_options) for source in sources]
    loaded = models[0]
    if len(models) > 1:
        from trainers.ensemble import Ensemble  # It imports `datasets`, which one model can do without.

        loaded = Ensemble(models)
    loaded.use_processor(settings.get("processor"))
    return loaded


def _own_for_captioning(source: Any, dtype: Any, hub_options: dict[str, Any]) -> Captioner:
    if source is None:
        dtype = torch.float32 if dtype in (None, "auto") else dtype
        return load_bundled().to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    if not isinstance(source, str | Path):
        return source
    loaded = load_model(source, dtype or "auto", **hub_options)
    loaded.encoder.is_exact = dtype in ("float32", torch.float32)
    return loaded

"""Finds the adapter for a model."""

from pathlib import Path
from typing import Any

import torch

from modeling_captioning.loading import is_stock, load_model
from modeling_captioning.modeling_base import Captioner
from trainers.adapters.base import Adapter
from trainers.adapters.captioner import CaptionerAdapter
from trainers.adapters.stock.adapter import StockCaptioner


def adapter_for(model: Any, processor: Any = None, dtype: Any = torch.float32) -> Adapter:
    """`model` is one of ours or of transformers, the folder or Hub id of one, or an adapter. `dtype` is for loading."""
    if isinstance(model, Adapter):
        if processor is not None and processor is not model.processor:
            raise ValueError("A StockCaptioner holds its own processor. Give it to that, and not as processing_class.")
        return model
    if isinstance(model, str | Path):
        if is_stock(model):
            return StockCaptioner(model, processor, dtype=dtype)
        model = load_model(model, dtype)
    if isinstance(model, Captioner):
        return CaptionerAdapter(model, processor)
    return StockCaptioner.of(model, processor)

"""What a report needs to know of one trained model."""

from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from datasets import Dataset, DatasetDict

from captioner.studies.folder import Json
from modeling_captioning.memory import BatchLimit
from modeling_captioning.modeling_base import Captioner
from trainers.adapters.base import Adapter
from trainers.adapters.rows import with_captions
from trainers.adapting import adapter_for
from trainers.deciding_metric import CIDER_AND_ROUGE
from trainers.validation import VALIDATION_ADVICE, validate, validation_loader
from trainers.variance import measure_variance

_CURVES = ("loss", "reward", "entropy", "eval_cider_d")


def summary_of(record: Json) -> Json:
    """Of the last stage in a training record."""
    stage = record["stages"][-1]
    metrics = stage["validation"].get("metrics", {})
    is_cider_blind = stage["settings"].get("metric_for_best_model") == CIDER_AND_ROUGE
    return {
        "validation": metrics.get("cider_d"),
        "merit": metrics.get(CIDER_AND_ROUGE if is_cider_blind else "cider_d"),
        "word_loss": metrics.get("word_loss"),
        "step": stage["validation"].get("step"),
        "steps": stage["steps"],
        "learning_rate": stage["settings"]["learning_rate"],
        "inputs": stage["data"]["inputs"],
        "training_captions": stage["data"]["captions"],
        "decoding": record["model"]["decoding"],
        "curves": {name: [[log["epoch"], log[name]] for log in stage["history"] if name in log] for name in _CURVES},
    }


def load_trained(model: Path | Captioner) -> Adapter:
    adapter = adapter_for(model)
    adapter.to(PartialState(cpu=not torch.accelerator.is_available()).device)
    return adapter


def captions_of(adapter: Adapter, rows: Dataset, batch_size: int) -> list[str]:
    torch.manual_seed(0)  # For a model that decodes by sampling.
    loader = validation_loader(adapter.encode(rows), batch_size, with_targets=False)
    return validate(adapter, loader, BatchLimit("Captioning", VALIDATION_ADVICE)).captions


def noise_of(adapter: Adapter, data: DatasetDict, batch_size: int, batches: int, **reward: Any) -> Json:
    torch.manual_seed(0)
    # An input that only a model has captioned has no reference to reward against.
    train, validation = (adapter.encode(with_captions(data[name], name)) for name in ("train", "validation"))
    return measure_variance(adapter, train, validation, batch_size, batches, **reward)

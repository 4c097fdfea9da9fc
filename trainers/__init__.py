"""`Trainer` subclasses for captioners: cross-entropy, SCST, GPC and RLOO."""

import importlib
from typing import TYPE_CHECKING, Any

from modeling_captioning.layers import limit_kernel_cache

if TYPE_CHECKING:
    from trainers.arguments import (
        CaptionTrainingArguments,
        GPCTrainingArguments,
        RLOOTrainingArguments,
        SCSTTrainingArguments,
    )
    from trainers.baselines import Baseline, LeaveOneOut, NoBaseline
    from trainers.cross_entropy import CaptionTrainer
    from trainers.policy_gradient import GPCTrainer, RLOOTrainer, SCSTTrainer
    from trainers.stock.captioner import StockCaptioner

__all__ = [
    "Baseline",
    "CaptionTrainer",
    "CaptionTrainingArguments",
    "GPCTrainer",
    "GPCTrainingArguments",
    "LeaveOneOut",
    "NoBaseline",
    "RLOOTrainer",
    "RLOOTrainingArguments",
    "SCSTTrainer",
    "SCSTTrainingArguments",
    "StockCaptioner",
]

limit_kernel_cache()


def __getattr__(name: str) -> Any:
    """`Trainer` and `datasets` take a second to import, and captioning needs neither."""
    for module in ("stock.captioner", "arguments", "baselines", "cross_entropy", "policy_gradient") * (name in __all__):
        if found := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

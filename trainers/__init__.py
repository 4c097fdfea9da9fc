"""`Trainer` subclasses for captioners: cross-entropy, SCST, GPC and RLOO."""

from modeling_captioning.layers import limit_kernel_cache as _limit_kernel_cache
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

_limit_kernel_cache()

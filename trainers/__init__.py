"""`Trainer` subclasses for captioners: cross-entropy, SCST and GPC."""

from trainers.arguments import CaptionTrainingArguments, GPCTrainingArguments, SCSTTrainingArguments
from trainers.baselines import Baseline
from trainers.cross_entropy import CaptionTrainer
from trainers.kernel_cache import limit_kernel_cache as _limit_kernel_cache
from trainers.policy_gradient import GPCTrainer, SCSTTrainer

__all__ = [
    "Baseline",
    "CaptionTrainer",
    "CaptionTrainingArguments",
    "GPCTrainer",
    "GPCTrainingArguments",
    "SCSTTrainer",
    "SCSTTrainingArguments",
]

_limit_kernel_cache()

"""Turns a run's settings into each stage's trainer and arguments."""

import math
from pathlib import Path

from datasets import Dataset

from captioner.runs.settings import STOCK, Settings
from dataset_scripts.model_captions import all_captions
from trainers import CaptionTrainer, CaptionTrainingArguments, GPCTrainer, RLOOTrainer, SCSTTrainer
from trainers.arguments import STARTS
from trainers.text.trainer import TextTrainer

TRAINERS: dict[str, type[CaptionTrainer]] = {
    trainer.objective: trainer for trainer in (TextTrainer, CaptionTrainer, SCSTTrainer, GPCTrainer, RLOOTrainer)
}


def _kind(objective: str) -> str:
    return "xe" if objective in ("text", "xe") else "rl"


def stage_arguments(settings: Settings, objective: str, folder: Path, start: str) -> CaptionTrainingArguments:
    stage, arguments_class = _kind(objective), TRAINERS[objective].arguments_class
    defaults = {name: value for name, value in settings.defaults[stage].items() if hasattr(arguments_class, name)}
    values = {
        name: value[STARTS.index(start)] if isinstance(value, list) else value for name, value in defaults.items()
    }
    values |= settings.arguments(objective)
    batch_size = values.pop("batch_size", None)
    # The command pushes by itself, since its stages share one repository.
    args = arguments_class(**{**values, "output_dir": str(folder), "push_to_hub": False})
    if batch_size is not None:
        parts = args.world_size * args.gradient_accumulation_steps
        if batch_size % parts:
            raise ValueError(
                f"A batch of {batch_size} cannot be shared equally by {args.world_size} process(es) with "
                f"{args.gradient_accumulation_steps} accumulation step(s). Give a --batch-size that {parts} divides."
            )
        args.per_device_train_batch_size = batch_size // parts
    backbone_rate = settings.xe.get("backbone_learning_rate")
    if stage == "rl" and backbone_rate is not None and args.backbone_learning_rate is None:
        # The backbone's rate falls with the decoder's.
        xe_rate = settings.xe.get("learning_rate") or stage_arguments(settings, "xe", folder, start).learning_rate
        args.backbone_learning_rate = backbone_rate * args.learning_rate / xe_rate
    return args


def fit_epochs_to_data(args: CaptionTrainingArguments, settings: Settings, objective: str, train: Dataset) -> None:
    if "num_train_epochs" in settings.arguments(objective) or settings.model == STOCK:
        return
    steps = steps_per_epoch(
        args, objective, list(map(len, all_captions(train) if _kind(objective) == "xe" else train["captions"][:]))
    )
    rule = settings.defaults["epochs"]["adapting" if settings.adapts and _kind(objective) == "xe" else _kind(objective)]
    epochs = min(rule["most_epochs"], math.ceil(rule["fewest_steps"] / steps))
    args.num_train_epochs = max(rule.get("fewest_epochs", args.num_train_epochs), epochs)


def steps_per_epoch(args: CaptionTrainingArguments, objective: str, caption_counts: list[int]) -> int:
    is_xe = _kind(objective) == "xe"
    by_input = (math.ceil(count / args.captions_per_example) if is_xe else 1 for count in caption_counts)
    return math.ceil(
        sum(by_input) / (args.per_device_train_batch_size * args.world_size * args.gradient_accumulation_steps)
    )

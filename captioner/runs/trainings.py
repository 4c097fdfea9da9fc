"""One training of a run: its arguments, its length, and what it keeps so that a resumed run does not repeat it."""

import json
import math
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import safetensors.torch
from accelerate import PartialState
from datasets import Dataset

from caption_common.atomic import write_file
from captioner.runs.settings import Settings
from dataset_scripts.schema import all_captions
from modeling_captioning.modeling_base import Captioner
from trainers import CaptionTrainer, CaptionTrainingArguments, GPCTrainer, RLOOTrainer, SCSTTrainer
from trainers.text_bridge import TextTrainer

TRAINERS: dict[str, type[CaptionTrainer]] = {
    trainer.objective: trainer for trainer in (TextTrainer, CaptionTrainer, SCSTTrainer, GPCTrainer, RLOOTrainer)
}
SUPERVISED = ("text", "xe")
_POINTS_OF_A_CURVE = 15


def stage_arguments(
    settings: Settings, objective: str, folder: Path, train: Dataset | None = None
) -> CaptionTrainingArguments:
    """With the `train` rows, few of them get more epochs."""
    arguments_class, values = TRAINERS[objective].arguments_class, settings.arguments(objective)
    # Left out are those of other objectives, and those that only this command knows.
    known = {entry.name: values[entry.name] for entry in fields(arguments_class) if entry.name in values}
    # The command pushes by itself, since its stages share one repository.
    known.update(output_dir=str(folder), push_to_hub=False)
    args = arguments_class(**known)
    if batch_size := values.get("batch_size"):
        parts = args.world_size * args.gradient_accumulation_steps
        if batch_size % parts:
            raise ValueError(
                f"A batch of {batch_size} cannot be shared equally by {args.world_size} process(es) with "
                f"{args.gradient_accumulation_steps} accumulation step(s). Give a --batch-size that {parts} divides."
            )
        args.per_device_train_batch_size = batch_size // parts
    backbone_rate = settings.xe.get("backbone_learning_rate")
    if objective not in SUPERVISED and backbone_rate is not None and args.backbone_learning_rate is None:
        # The backbone's rate falls with the decoder's.
        args.backbone_learning_rate = backbone_rate * args.learning_rate / (settings.xe["learning_rate"] or math.inf)
    if train is None:
        return args
    if "fewest_steps" in values:
        epochs = math.ceil(values["fewest_steps"] / steps_per_epoch(args, objective, train))
        args.num_train_epochs = max(values["num_train_epochs"], min(values["most_epochs"], epochs))
    if args.logging_steps == type(args).logging_steps:  # Or a short run's curve would be one dot.
        args.logging_steps = max(1, min(args.logging_steps, total_steps(args, objective, train) // _POINTS_OF_A_CURVE))
    return args


def total_steps(args: CaptionTrainingArguments, objective: str, train: Dataset) -> int:
    if args.max_steps > 0:
        return args.max_steps
    return math.ceil(args.num_train_epochs * steps_per_epoch(args, objective, train))


def steps_per_epoch(args: CaptionTrainingArguments, objective: str, train: Dataset) -> int:
    examples = len(train)
    if objective in SUPERVISED:
        examples = sum(math.ceil(len(captions) / args.captions_per_example) for captions in all_captions(train))
    return math.ceil(examples / (args.per_device_train_batch_size * args.world_size * args.gradient_accumulation_steps))


def done_once(path: Path, work: Callable[[], Any]) -> Any:
    """The JSON value that `work` gives, now or in an earlier attempt. All processes must call this together."""
    processes, is_done = PartialState(), path.is_file()
    processes.wait_for_everyone()
    if not is_done:
        write_json(path, work())
        processes.wait_for_everyone()
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}). Delete its folder to have that work done again.") from error


def write_json(path: Path, value: Any) -> None:
    if PartialState().is_main_process:
        write_file(path, json.dumps(value))


def save_weights(model: Captioner, path: Path) -> None:
    """Only those that training can change."""
    if PartialState().is_main_process:
        write_file(path, safetensors.torch.save(model.trained_weights()))


def load_weights(model: Captioner, path: Path) -> None:
    try:
        model.load_trained_weights(safetensors.torch.load(path.read_bytes()))
    except (OSError, safetensors.SafetensorError) as error:
        raise ValueError(f"{path} is damaged ({error}). Delete its folder to have that work done again.") from error

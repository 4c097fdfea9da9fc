"""One training run, from data to a finished model folder. Running it again resumes it."""

import logging
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import patch_environment
from datasets import DatasetDict

from caption_cli.push import check_can_push, push_folder
from caption_cli.run_data import add_task_labels, select_data
from caption_cli.run_folder import RunFolder
from caption_cli.run_identity import data_identity, settings_identity
from caption_cli.run_model import ARCHITECTURES, adjust_model, new_model
from caption_cli.settings import Settings, resolve_settings
from caption_cli.stages import TRAINERS, fit_epochs_to_data, stage_arguments
from dataset_scripts import load_captions
from model_cards.record import attach_record, record_of
from modeling_captioning.backbones import portable_name
from modeling_captioning.loading import load_model
from modeling_captioning.modeling_base import Captioner
from trainers import CaptionTrainingArguments
from trainers.atomic import model_files, new_folder
from trainers.resumable import checkpoints_in

logger = logging.getLogger(__name__)


def train(source: str, read_options: dict[str, Any], output: Path, flags: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the finished model's record, in the first process."""
    start = load_model(flags["init"], torch.float32) if flags.get("init") else None
    if start is not None and "backbone" in flags and portable_name(flags["backbone"]) == start.config.backbone_name:
        flags = {name: value for name, value in flags.items() if name != "backbone"}
    architecture = next((name for name, model in ARCHITECTURES.items() if isinstance(start, model)), None)
    settings, folder = resolve_settings(flags, architecture), RunFolder(output)
    stages = {name: stage_arguments(settings, name, folder.checkpoints / name) for name in settings.stages}
    processes = PartialState()
    identity: dict[str, Any] = {"settings": settings_identity(settings)}
    folder.refuse_other_run(identity)
    hub = _hub_options(settings, output)
    if hub and processes.is_main_process:
        check_can_push(hub["repo_id"], hub["private"], hub["token"])

    if settings.model != "mlaic":
        read_options = {"instances": ["none"], **read_options}  # COCO's are slow to read, and of no use here.
    earlier_run = record_of(start).get("run", {}) if start else {}
    with processes.main_process_first():
        data, facts = select_data(load_captions(source, **read_options), settings, earlier_run)
        if settings.model == "mlaic":
            data, task_facts = add_task_labels(data, settings, start, earlier_run)
            facts.update(task_facts)
        model = (
            adjust_model(start, settings)
            if start
            else new_model(settings, data["train"], processes.device.type == "cpu")
        )
        identity["data"] = data_identity(data, model)
        folder.refuse_other_run(identity)

    with folder.claimed(identity) if processes.is_main_process else nullcontext():
        processes.wait_for_everyone()
        if folder.is_finished:
            logger.info("%s already holds this run, finished.", output)
        else:
            for objective, args in stages.items():
                fit_epochs_to_data(args, settings, objective, data["train"])
                model = _run_stage(
                    model, objective, args, data, folder, {**identity, **facts}, objective == settings.stages[-1]
                )
        processes.wait_for_everyone()
    if not processes.is_main_process:
        return None
    if hub:
        push_folder(output, **hub)
    return folder.record()


def _run_stage(
    model: Captioner,
    objective: str,
    args: CaptionTrainingArguments,
    data: DatasetDict,
    folder: RunFolder,
    run: dict[str, Any],
    is_last: bool,
) -> Captioner:
    if is_last or not folder.xe_model.exists():
        # Logs outlive the checkpoints.
        with _environment_default("TENSORBOARD_LOGGING_DIR", str(folder.logs / objective)):
            trainer = TRAINERS[objective](model, args, train_dataset=data["train"], eval_dataset=data["validation"])
            trainer.train(resume_from_checkpoint=bool(checkpoints_in(Path(args.output_dir))))
        attach_record(model, {**trainer.record, "run": run})
        if args.should_save:
            with model_files(folder.path) if is_last else new_folder(folder.xe_model) as staging:
                model.save_pretrained(staging)
        trainer.accelerator.wait_for_everyone()
    # RL starts from the saved model whether or not the run was interrupted.
    return model if is_last else load_model(folder.xe_model)


def _environment_default(name: str, value: str) -> Any:
    return nullcontext() if name in os.environ else patch_environment(**{name: value})


def _hub_options(settings: Settings, output: Path) -> dict[str, Any] | None:
    if not settings.xe.get("push_to_hub"):
        return None
    return {
        "repo_id": settings.xe.get("hub_model_id") or output.resolve().name,
        "private": settings.xe.get("hub_private_repo"),
        "token": settings.xe.get("hub_token"),
        "revision": settings.xe.get("hub_revision"),
    }

"""One training run, from data to a finished model folder. Running it again resumes it."""

import gc
import logging
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import patch_environment
from datasets import DatasetDict

from caption_common.atomic import model_files, new_folder
from captioner.pushing import check_can_push, push_folder
from captioner.runs.data import read_data, training_data
from captioner.runs.defaults import defaults_of
from captioner.runs.folder import RunFolder
from captioner.runs.identity import data_identity, settings_identity
from captioner.runs.layers import for_inputs
from captioner.runs.settings import Settings
from captioner.runs.stages import TRAINERS, fit_epochs_to_data, stage_arguments
from captioner.runs.start import load_start, new_model, settings_for, start_of
from dataset_scripts.stored_features.locators import has_stored_features
from trainers import CaptionTrainingArguments
from trainers.adapters.base import Adapter
from trainers.resumable import checkpoints_in

logger = logging.getLogger(__name__)


def run_training(
    source: Any,
    read_options: dict[str, Any] | None,
    output: Path,
    flags: dict[str, Any],
    warm_up: Path | None = None,
    defaults: dict[str, Any] | None = None,
) -> dict[str, Any] | None:
    """Returns the finished model's record, in the first process.

    A study gives data that it has read, and so no `read_options`; its `defaults`; and the XE model of an RL cell.
    """
    folder = RunFolder(output)
    settings = settings_for(flags, defaults or defaults_of(folder.saved_identity()))
    start = load_start(origin, settings) if (origin := warm_up or settings.init) else None
    stages = {
        name: stage_arguments(settings, name, folder.checkpoints / name, start_of(settings))
        for name in settings.stages
        if name != "xe" or warm_up is None
    }
    processes = PartialState()
    hub = _hub_options(settings, output)
    if hub and processes.is_main_process:
        check_can_push(hub["repo_id"], hub["private"], hub["token"])

    with processes.main_process_first():
        data = source if read_options is None else read_data(source, read_options, settings)
        settings = for_inputs(settings, flags, has_stored_features(data))
        identity: dict[str, Any] = {"settings": settings_identity(settings)}
        folder.refuse_other_run(identity)
        data, facts = training_data(data, settings, start)
        model = start or new_model(settings, data["train"], processes.device.type == "cpu")
        identity["data"] = data_identity(data, model)
        folder.refuse_other_run(identity)
    del start
    facts["defaults"] = settings.defaults

    with folder.claimed(identity, settings.defaults) if processes.is_main_process else nullcontext():
        processes.wait_for_everyone()
        if folder.is_finished:
            logger.info("%s already holds this run, finished.", output)
        else:
            for objective, args in stages.items():
                fit_epochs_to_data(args, settings, objective, data["train"])
                is_last = objective == settings.stages[-1]
                _run_stage(model, objective, args, data, folder, {**identity, **facts}, is_last)
                if not is_last:
                    del model
                    gc.collect()  # A trainer and its model refer to each other.
                    # RL starts from the saved model whether or not the run was interrupted.
                    model = load_start(folder.xe_model, settings)
        processes.wait_for_everyone()
    if not processes.is_main_process:
        return None
    return folder.record() | ({"url": push_folder(output, **hub)} if hub else {})


def _run_stage(
    model: Adapter,
    objective: str,
    args: CaptionTrainingArguments,
    data: DatasetDict,
    folder: RunFolder,
    run: dict[str, Any],
    is_last: bool,
) -> None:
    if is_last or not folder.xe_model.exists():
        # Logs outlive the checkpoints.
        logs = os.environ.get("TENSORBOARD_LOGGING_DIR", folder.logs / objective)
        with patch_environment(TENSORBOARD_LOGGING_DIR=logs):
            trainer = TRAINERS[objective](model, args, train_dataset=data["train"], eval_dataset=data["validation"])
            trainer.train(resume_from_checkpoint=bool(checkpoints_in(Path(args.output_dir))))
        model.attach_record({**trainer.record, "run": run})
        if args.should_save:
            with model_files(folder.path) if is_last else new_folder(folder.xe_model) as staging:
                model.save(staging)
        trainer.accelerator.wait_for_everyone()


def _hub_options(settings: Settings, output: Path) -> dict[str, Any] | None:
    if not settings.xe.get("push_to_hub"):
        return None
    return {
        "repo_id": settings.xe.get("hub_model_id") or output.resolve().name,
        "private": settings.xe.get("hub_private_repo"),
        "token": settings.xe.get("hub_token"),
        "revision": settings.xe.get("hub_revision"),
    }

"""One training run, from data to a finished model folder. Running it again resumes it."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import PartialState
from datasets import DatasetDict

from caption_common.atomic import remove_folder
from caption_common.messages import muted
from caption_common.progress import current_display
from captioner.runs.choice import choose_start
from captioner.runs.folder import RunFolder
from captioner.runs.hub import RunRepository
from captioner.runs.plan import Plan, make_plan
from captioner.runs.resolving import default_samples, resolve_settings
from captioner.runs.settings import BUNDLED, VLM, Layer, Settings, merged
from captioner.runs.stage_runner import StageRunner
from captioner.runs.stages import stage_arguments
from captioner.runs.start import load_start, new_model, with_context
from captioner.runs.stored import StoredRun, data_digests, holds_recipe, stored_run
from captioner.runs.uncaptioned import with_stand_in_captions, with_teacher_captions
from captioner.runs.user_settings import UserSettings
from captioner.runs.wording import fit_wording
from modeling_captioning.devices import describe_device
from trainers import CaptionTrainingArguments
from trainers.adapters.base import Adapter
from trainers.machine import memory_of

logger = logging.getLogger(__name__)

_LEAST_GPU_MEMORY = 6 * 2**30


def run_training(
    given: UserSettings,
    read_data: Callable[[], DatasetDict],
    output: Path,
    study: StoredRun | None = None,
    warm_up: Path | None = None,
) -> dict[str, Any] | None:
    """Returns the finished model's record, in the first process.

    A cell of a `study` starts from that study's settings, and an RL cell from the XE model of its `warm_up`.
    """
    folder, processes = RunFolder(output), _joined_processes(given)
    with processes.main_process_first():
        hub = RunRepository(given.values["xe"], folder) if given.values["xe"].get("push_to_hub") else None
        begun = folder.saved_run() or (hub and hub.unfinished_run) or study
        folder.refuse_other_start(given.flags)

        current_display().part = "Reading the data"
        data, prepare = read_data(), partial(_prepared, given, begun, folder, warm_up, pushes=bool(hub))
        if given.values.get("teacher") and (bare := data.get("uncaptioned")):
            # A teacher may take hours, so a rehearsal first refuses whatever the run would.
            with muted():
                settings = prepare(DatasetDict(data, uncaptioned=with_stand_in_captions(bare)))[0]
            data["uncaptioned"] = with_teacher_captions(bare, settings)
        settings, arguments, plan, model = prepare(data)
        run = stored_run(settings, given)
        run["data"] = data_digests(plan.data, model)
        folder.refuse_other_run(run)
        if hub:
            hub.refuse_other_run(run)
            hub.create()
    count = processes.num_processes
    logger.info("Using %s%s.", describe_device(processes.device), f", in each of {count} processes" * (count > 1))

    with folder.claimed(run) if processes.is_main_process else nullcontext():
        if hub and processes.is_main_process:
            hub.fetch_run(run, settings)
        processes.wait_for_everyone()
        if folder.is_finished:
            logger.info("%s already holds this run, finished.", output)
        else:
            if warm_up is None:
                fit_wording(model, plan.data, settings)
            runner = StageRunner(model, plan, folder, settings, run, hub if processes.is_main_process else None)
            del model  # The runner frees each stage's model before it loads the next.
            runner.train(arguments)
            if processes.is_main_process and settings.init == BUNDLED and not given.names_rl:
                remove_folder(folder.xe_model)  # Nobody asked for two stages, and it would double the folder's size.
        processes.wait_for_everyone()
    if not processes.is_main_process:
        return None
    scored = {  # The record itself holds neither.
        "validation_ids": plan.validation["id"][:] if plan.validation else [],
        "references": plan.validation["captions"][:] if plan.validation else [],
    }
    return folder.record() | scored | ({"url": hub.push_model(output)} if hub else {})


def _prepared(
    given: UserSettings, begun: Any, folder: RunFolder, warm_up: Path | None, data: DatasetDict, pushes: bool
) -> tuple[Settings, dict[str, CaptionTrainingArguments], Plan, Adapter]:
    """The settings, each stage's arguments, the plan and the starting model. It writes nothing."""
    base = begun["settings"] if begun else merged(choose_start(given, data), default_samples(given))
    base = merged(base, _cpu_if_gpu_is_too_small(base))
    settings = resolve_settings(given, base, data, has_recipe=bool(begun and holds_recipe(begun, given)))
    folder.refuse_other_run(stored_run(settings, given))
    stages = [name for name in settings.stages if name != "xe" or warm_up is None]
    arguments = {name: stage_arguments(settings, name, folder.checkpoints / name) for name in stages}

    current_display().part = "Preparing"
    model = with_context(load_start(origin, settings), data) if (origin := warm_up or settings.init) else None
    plan = make_plan(data, settings, model)
    model = model or new_model(settings, plan.data, PartialState().device.type == "cpu")
    if pushes:
        model.require_pushable()
    return settings, arguments, plan, model


def _cpu_if_gpu_is_too_small(base: Layer) -> Layer:
    """The same model in more time is better than a weaker model. Processes that have joined cannot move."""
    processes = PartialState()
    if base["model"] != VLM or processes.device.type == "cpu" or processes.num_processes > 1:
        return {}
    if memory_of(processes.device) >= _LEAST_GPU_MEMORY:
        return {}
    logger.warning("SmolVLM needs a GPU with %d GB of memory, so it trains on the CPU.", _LEAST_GPU_MEMORY >> 30)
    return {"xe": {"use_cpu": True}, "rl": {"use_cpu": True}}


def _joined_processes(given: UserSettings) -> PartialState:
    """It is the training arguments that pick the device, and join the processes."""
    placing = {name: value for name, value in given.values["xe"].items() if name.startswith(("use_cpu", "ddp_"))}
    CaptionTrainingArguments("unused", **placing)
    return PartialState()

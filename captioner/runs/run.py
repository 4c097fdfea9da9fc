"""One training run, from data to a finished model folder. Running it again resumes it."""

import gc
import logging
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import patch_environment
from datasets import Dataset, DatasetDict

from caption_common.atomic import holds_model, model_files, new_folder, remove_folder
from caption_common.messages import muted
from caption_common.progress import current_display
from captioner.runs.choice import choose_start
from captioner.runs.folder import RunFolder
from captioner.runs.hub import RunRepository
from captioner.runs.plan import Plan, make_plan
from captioner.runs.resolving import default_samples, resolve_settings
from captioner.runs.settings import BUNDLED, Layer, Settings, merged
from captioner.runs.stage import Record, Stage
from captioner.runs.starts import start_for, start_of
from captioner.runs.stored import StoredRun, data_digests, holds_recipe, stored_run
from captioner.runs.trainings import done_once, stage_arguments, total_steps
from captioner.runs.traits import first_captions, is_foreign_text
from captioner.runs.uncaptioned import save_labels, with_stand_in_captions, with_teacher_captions
from captioner.runs.user_settings import UserSettings
from dataset_scripts.schema import context_columns, model_captions, with_more_rows
from model_cards.record import attach_record, record_of
from modeling_captioning.backbones import portable_name
from modeling_captioning.devices import describe_device, memory_of
from modeling_captioning.modeling_base import Captioner
from trainers import CaptionTrainingArguments
from trainers.likely_words import label_names
from trainers.preparing import seen_by
from trainers.self_labelling import label_surest

logger = logging.getLogger(__name__)

_SECOND_ROUND = "xe-again"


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
        settings, plan, model = prepare(data)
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
                start_of(settings).fit_wording(model, plan.data, settings)
            running = Run(model, plan, folder, settings, run, hub if processes.is_main_process else None)
            del model  # Each stage's model is freed before the next is loaded.
            running.train([name for name in settings.stages if name != "xe" or warm_up is None])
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
) -> tuple[Settings, Plan, Captioner]:
    """The settings, the plan and the starting model. It writes nothing."""
    base = begun["settings"] if begun else merged(choose_start(given, data), default_samples(given))
    base = merged(base, _cpu_if_gpu_is_too_small(base))
    settings = resolve_settings(given, base, data, has_recipe=bool(begun and holds_recipe(begun, given)))
    folder.refuse_other_run(stored_run(settings, given))
    for name in settings.stages:  # Arguments that cannot be are refused before any work.
        stage_arguments(settings, name, folder.checkpoints / name)

    current_display().part = "Preparing"
    model, plan = model_and_plan(data, settings, warm_up or settings.init)
    if pushes:
        model.require_pushable()
    return settings, plan, model


def model_and_plan(data: DatasetDict, settings: Settings, source: str | Path | None) -> tuple[Captioner, Plan]:
    """A trained model shapes the plan, by what it has seen. A new model is shaped by the plan's captions."""
    start, columns = start_of(settings), context_columns(data)
    model = start.load(source, settings) if source else None
    if model and columns:
        model.use_context(columns)
    plan = make_plan(data, settings, model)
    if model is None:
        model = start.build(settings, plan.data)
        if columns:
            model.use_context(columns)
    return model, plan


def _cpu_if_gpu_is_too_small(base: Layer) -> Layer:
    """The same model in more time is better than a weaker model. Processes that have joined cannot move."""
    processes = PartialState()
    needed = start_for(base["model"]).least_gpu_memory
    if (
        not needed
        or processes.device.type == "cpu"
        or processes.num_processes > 1
        or memory_of(processes.device) >= needed
    ):
        return {}
    logger.warning("This model needs a GPU with %d GB of memory, so it trains on the CPU.", needed >> 30)
    return {"xe": {"use_cpu": True}, "rl": {"use_cpu": True}}


def _joined_processes(given: UserSettings) -> PartialState:
    """It is the training arguments that pick the device, and join the processes."""
    placing = {name: value for name, value in given.values["xe"].items() if name.startswith(("use_cpu", "ddp_"))}
    CaptionTrainingArguments("unused", **placing)
    return PartialState()


class Run:
    """Trains the stages in turn, and saves the model of each.

    With uncaptioned inputs, XE has a second round. It starts where the first ended, and must validate better.
    """

    def __init__(
        self,
        model: Captioner,
        plan: Plan,
        folder: RunFolder,
        settings: Settings,
        stored: StoredRun,
        hub: RunRepository | None,
    ) -> None:
        self.model, self.plan, self.folder, self.settings, self.stored = model, plan, folder, settings, stored
        self.hub = hub
        self._word_lessons = start_of(settings).word_lessons(model, plan.data, plan.labelled, settings)
        self._facts = {**plan.facts, "earlier_stages": len(record_of(model)["stages"])}
        if "train" in plan.data and is_foreign_text(first_captions(plan.data["train"])):
            self._facts["is_foreign"] = True
        if not seen_by(model).is_complete:
            self._facts["start_keeps_no_list"] = True

    def train(self, objectives: list[str]) -> None:
        targets = {name: self.folder.stage_model(name) for name in objectives} | {objectives[-1]: self.folder.path}
        # RL goes on from the models of XE's folds. So those are always visited, which repeats no finished work.
        due = [name for name in objectives if self._has_folds(name) or not holds_model(targets[name])]
        current_display().expect_steps(sum(map(self._steps_of, due)))
        stage = None
        for objective in objectives:
            if objective in due:
                # Logs outlive the checkpoints.
                logs = os.environ.get("TENSORBOARD_LOGGING_DIR", self.folder.logs / objective)
                with patch_environment(TENSORBOARD_LOGGING_DIR=logs):
                    stage = self._train_and_save(objective, stage, targets[objective])
            if not self._has_folds(objective) and objective != objectives[-1]:
                stage = None
                del self.model
                gc.collect()  # A trainer and its model refer to each other.
                # A stage starts from the saved model whether or not the run was interrupted.
                self.model = start_of(self.settings).load(targets[objective], self.settings)

    def _has_folds(self, objective: str) -> bool:
        return objective != "text" and bool(self.plan.fold_rows)

    def _rows_of(self, objective: str) -> Dataset:
        return self.plan.data["text" if objective == "text" else "train"]

    def _arguments(self, objective: str, name: str, rows: Dataset) -> CaptionTrainingArguments:
        args = stage_arguments(self.settings, objective, self.folder.checkpoints / name, rows)
        if self._has_folds(objective) and not self.settings.xe.keys() & {"save_steps", "save_strategy"}:
            args.save_strategy = type(args.save_strategy)("no")  # Folds are short. Ctrl-C still saves.
        args.eval_on_start |= name == _SECOND_ROUND  # The first round's model must be able to win.
        return args

    def _steps_of(self, objective: str) -> int:
        """Over all folds and rounds. A second round is taken to be as long as the first."""
        rows, folds = self._rows_of(objective), len(self.plan.fold_rows) * self._has_folds(objective)
        # RL's folds are shorter, and together take one training less.
        trainings = (folds + 1) * (1 + ("uncaptioned" in self.plan.data)) if objective == "xe" else max(1, folds)
        return trainings * total_steps(self._arguments(objective, objective, rows), objective, rows)

    def _train_and_save(self, objective: str, earlier: Stage | None, target: Path) -> Stage:
        model, plan, rows = self.model, self.plan, self._rows_of(objective)
        args = self._arguments(objective, objective, rows)
        stage = Stage(objective, model, args, plan, rows, self._word_lessons, earlier)
        record = stage.train(self.hub.for_stage(objective, self.settings, self.stored) if self.hub else None)
        if objective == "xe" and "uncaptioned" in plan.data:
            gc.collect()  # Or the last trainer would still join the gradients of several processes.
            attach_record(model, record)
            rows = self._with_labels(rows, self.folder.checkpoints / _SECOND_ROUND / "all")
            args = self._arguments(objective, _SECOND_ROUND, rows)
            stage = Stage(objective, model, args, plan, rows, self._word_lessons, stage, self._with_labels)
            record = stage.train(hub=None)
        if objective == "xe" and ("uncaptioned" in plan.data or self.settings.teacher):
            self._credit_labeller(record, rows, args.should_save)
        out_of_fold = stage.calibrate()

        current_display().part = "Saving"
        attach_record(model, {**record, "run": self.stored | self._facts})
        if args.should_save:
            with model_files(target) if target == self.folder.path else new_folder(target) as staging:
                model.save_pretrained(staging)
                if out_of_fold:
                    out_of_fold.save(staging)
        PartialState().wait_for_everyone()
        return stage

    def _with_labels(self, train: Dataset, folder: Path) -> Dataset:
        """Adds the uncaptioned inputs, as the teacher or the model's present weights caption them."""
        inputs = self.plan.data["uncaptioned"]
        if self.settings.teacher:
            return with_more_rows(train, inputs, model_captions(inputs))
        rows, captions = done_once(folder / "labels.json", lambda: label_surest(self.model, inputs, train))
        return with_more_rows(train, inputs.select(rows), captions)

    def _credit_labeller(self, record: Record, train: Dataset, should_save: bool) -> None:
        """Says who labelled the last stage's new rows, and keeps their captions for the user to read."""
        labeller = portable_name(self.settings.teacher) if self.settings.teacher else "the model itself"
        if (inputs := self.plan.data.get("uncaptioned")) and any(label_names(inputs)):
            labeller += ", and by borrowing between inputs with the same labels"
        record["stages"][-1]["data"]["labelled_by"] = labeller
        if should_save:
            first_new = len(self.plan.data["train"]) if "uncaptioned" in self.plan.data else 0
            by_model = model_captions(train)
            rows = [row for row in range(first_new, len(train)) if by_model[row]]
            save_labels(self.folder.path, train.select(rows), labeller)

"""What all of a study's cells share, how one of them is run and summed up, and how long they will take."""

import gc
import json
import logging
import math
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import xxhash
from accelerate import PartialState
from datasets import Dataset, DatasetDict
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from caption_common.messages import muted
from caption_metrics.rewards import FACTS
from caption_metrics.scoring import choose_tokenizer
from captioner.runs.choice import choose_start
from captioner.runs.data import SUBSET_SEED, read_annotations, source_name
from captioner.runs.plan import make_plan
from captioner.runs.resolving import resolve_settings
from captioner.runs.run import model_and_plan, run_training
from captioner.runs.scored_inputs import leave_out_seen
from captioner.runs.settings import Settings
from captioner.runs.starts import named_start, start_of
from captioner.runs.stored import differences, holds_recipe, opened, stored_run
from captioner.runs.trainings import TRAINERS, stage_arguments, steps_per_epoch, total_steps
from captioner.runs.user_settings import UserSettings
from captioner.studies.folder import Job, Json, Run, StudyFolder
from captioner.studies.grid import Cell
from dataset_scripts.checking import input_digests, require_usable
from dataset_scripts.fingerprints import SeenInputs, has_copy_in, prints_of
from dataset_scripts.loading import to_datasets
from dataset_scripts.readers.format import is_official_split
from dataset_scripts.schema import without_model_captions
from dataset_scripts.selection import hold_out, keep_captions, keep_inputs, with_copies_grouped, without_copies_of
from modeling_captioning.devices import best_device
from modeling_captioning.modeling_base import Captioner
from modeling_captioning.pipeline_captioning import BatchLimit
from trainers import CaptionTrainingArguments
from trainers.loading import as_captioner
from trainers.preparing import seen_by
from trainers.rewards import split_reward
from trainers.rows import Rows, with_captions
from trainers.validation import CIDER_AND_ROUGE, VALIDATION_ADVICE, validate, validation_loader
from trainers.variance import measure_variance

logger = logging.getLogger(__name__)

_CURVES = ("loss", "reward", "entropy", "eval_cider_d")
# XE runs longest: until a model has learnt to end its captions, decoding seems slower than it will be.
_MOST_STEPS, _MOST_SECONDS = {"xe": 40, "scst": 6, "gpc": 6}, 6
_PROBE_BATCHES = 2


class Experiment:
    def __init__(self, source: Any, read_options: Json, given: UserSettings, folder: StudyFolder, args: Any) -> None:
        """`args` are the study's own options."""
        data, self.given = to_datasets(read_annotations(source, read_options, named_start(given.values))), given
        self.folder, self._begun = folder, None
        if folder.exists:
            plan = folder.plan()
            self._begun = opened({"defaults": plan.get("defaults"), **plan["identity"]}, folder.path, is_study=True)
        base = self._begun["settings"] if self._begun else choose_start(given, data, tells_time=False) | {"folds": 1}
        self.settings = resolve_settings(given, base, data, bool(self._begun and holds_recipe(self._begun, given)))
        self.stored = stored_run(self.settings, given)
        data, _ = require_usable(data, self.settings.skip_unusable)
        if "train" not in data:
            raise ValueError(f"The data has no training split, only {', '.join(data)}. Give data that has one.")
        training = with_captions(without_model_captions(data["train"]), "training")
        tracks_inputs, self.split = self.settings.tracks_inputs, args.split
        if self.split in data and any(data[self.split]["captions"][:]):
            scored = with_captions(data[self.split], self.split)
        else:
            training, scored = hold_out(with_copies_grouped(training) if tracks_inputs else training, SUBSET_SEED)
            self.split = "held-out"
            logger.info("No split can be scored, so %d inputs are held out of every cell.", len(scored))
        self.scored, self.counts = keep_inputs(scored, args.max_inputs, SUBSET_SEED), dict[str, int]()
        self.data = DatasetDict(train=training, **{name: data[name] for name in ["validation"] if name in data})
        if tracks_inputs:
            self._keep_scored_inputs_unseen(args.whole_split)
        self.name = training.info.dataset_name or Path(source_name(source)).name
        references = [caption for texts in self.scored["captions"][:] for caption in texts]
        self.tokenizer = choose_tokenizer(self.settings.xe["scoring_tokenizer"], references)

    def _keep_scored_inputs_unseen(self, whole_split: bool) -> None:
        settings = self.settings
        seen = seen_by(start_of(settings).load(settings.init, settings)) if settings.init else SeenInputs()
        is_seen = seen.has_learnt(self.scored) | has_copy_in(prints_of(self.scored), prints_of(self.data["train"]))
        is_whole = whole_split or is_official_split(self.scored.info.dataset_name, len(self.scored))
        self.scored, self.counts = leave_out_seen(self.scored, is_seen, self.split, is_whole)
        if self.split != "validation" and "validation" in self.data:
            self.data["validation"] = without_copies_of(self.data["validation"], prints_of(self.scored))
            if not len(self.data["validation"]):
                del self.data["validation"]

    def cell_settings(self, cell: Cell) -> Settings:
        given = replace(self.given, flags=cell.flags(self.given.flags))
        return resolve_settings(given, self.stored["settings"], self.data, holds_recipe(self.stored, given))

    def arguments(self, cell: Cell) -> CaptionTrainingArguments:
        settings = self.cell_settings(cell)
        if settings.objective not in settings.stages:
            raise ValueError(f"With these epochs, {cell.name} would not be trained. Raise --xe-epochs or --rl-epochs.")
        args = stage_arguments(settings, settings.objective, Path(cell.name))
        if args.eval_strategy == "no" or args.world_size > 1 or settings.xe.get("push_to_hub"):
            raise ValueError(
                "A study validates every run, pushes none, and gives each one process. Leave out --eval-strategy no, "
                "--push-to-hub and the launcher; to use several devices, start the same command once for each."
            )
        return args

    def join(self, tuning: Json, noise_batches: int) -> None:
        """Makes the folder this study's, or refuses it."""
        digests = {
            f"{name} inputs or captions": xxhash.xxh3_64_hexdigest(
                json.dumps([input_digests(rows["file"][:]), rows["captions"][:]]).encode()
            )
            for name, rows in {**self.data, "scored": self.scored}.items()
        }
        identity = self.stored | {"data": digests, "tuning": tuning}
        if self.folder.path.is_file() or (not self.folder.exists and any(self.folder.path.glob("[!.]*"))):
            raise FileExistsError(f"{self.folder.path} holds something else. Choose a new or empty --output-dir.")
        with self.folder.editing_plan() as plan:
            # Another process may have begun the study since this one looked.
            if changes := differences(self._begun or plan.setdefault("identity", identity), identity):
                raise FileExistsError(
                    f"{self.folder.path} holds another study: {'; '.join(changes)}. Give that study's settings and "
                    "data to go on with it, or choose another --output-dir; nothing was changed."
                )
            plan |= {"data": self.name, "split": self.split, "tokenizer": self.tokenizer, "counts": self.counts}
            plan["noise_batches"] = noise_batches
            for name, first in {"tuning": dict(tuning), "rate_factors": {}, "cells": []}.items():
                plan.setdefault(name, first)
        columns = {"ids": "id", "files": "file", "references": "captions"}
        self.folder.save_scored_inputs({name: self.scored[column][:] for name, column in columns.items()})

    def perform(self, job: Job) -> Json:
        gc.collect()  # A trainer and its model refer to each other.
        result = self.folder.result(job.run) or self._train(job.run, job.warm_up)
        if not job.is_scored:
            return result
        cell, plan, model = job.run.cell, self.folder.plan(), load_trained(self.folder.model(job.run))
        result["captions"] = captions_of(model, self.scored, self.arguments(cell).per_device_eval_batch_size)
        if cell.objective == "xe" and cell.is_plain and cell.seed == plan["tuning"]["seed"] and plan["noise_batches"]:
            result["noise"] = self._noise(cell, model, plan["noise_batches"])
        return result

    def _noise(self, cell: Cell, model: Captioner, batches: int) -> Json:
        data = make_plan(self.data, self.cell_settings(cell), model).data
        rl = stage_arguments(self.settings, "gpc", Path(cell.name))
        model.set_temperature(rl.temperature)
        # The noise is over which reference scores a caption, so only the terms that read references count.
        terms = [term for term in split_reward(rl.reward).metrics.split("+") if FACTS not in term.lower()]
        reward = "+".join(terms) or "cider_d"
        return noise_of(model, data, rl.per_device_train_batch_size, batches, reward=reward, tokenizer=self.tokenizer)

    def _train(self, run: Run, warm_up: Run | None) -> Json:
        flags, began = run.cell.flags(self.given.flags), time.monotonic()
        if run.rate_factor != 1:
            rate = self.arguments(run.cell).learning_rate * run.rate_factor
            flags["rl_learning_rate" if warm_up else "learning_rate"] = rate
        if warm_up and self.settings.init:
            flags.pop("learning_rate", None)
        start = self.folder.model(warm_up) if warm_up else None
        record = run_training(
            replace(self.given, flags=flags), lambda: self.data, self.folder.model(run), self.stored, start
        )
        return {**summary_of(record or {}), "seconds": round(time.monotonic() - began)}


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


def load_trained(model: Path | Captioner) -> Captioner:
    return as_captioner(model).to(PartialState(cpu=best_device().type == "cpu").device)


def captions_of(model: Captioner, rows: Dataset, batch_size: int) -> list[str]:
    torch.manual_seed(0)  # For a model that decodes by sampling.
    loader = validation_loader(Rows(rows, model), batch_size, with_targets=False)
    return validate(loader, BatchLimit("Captioning", VALIDATION_ADVICE)).captions


def noise_of(model: Captioner, data: DatasetDict, batch_size: int, batches: int, **reward: Any) -> Json:
    torch.manual_seed(0)
    # An input that only a model has captioned has no reference to reward against.
    train, validation = (Rows(with_captions(data[name], name), model) for name in ("train", "validation"))
    return measure_variance(train, validation, batch_size, batches, **reward)


class _Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.ticks: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.ticks.append(time.monotonic())

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.ticks.append(time.monotonic())
        control.should_training_stop |= len(self.ticks) > 2 and self.ticks[-1] - self.ticks[1] > _MOST_SECONDS

    @property
    def seconds_per_step(self) -> float:
        return (self.ticks[-1] - self.ticks[1]) / (len(self.ticks) - 2)  # The first step also warms up.


@muted()
def measure_speeds(experiment: Experiment, cell: Cell) -> Json:
    """Seconds for a step of each objective, for captioning an input, for its features, and for making a model."""
    began, settings = time.monotonic(), experiment.cell_settings(cell)
    model, plan = model_and_plan(experiment.data, settings, settings.init)
    speeds, args = {"setup": time.monotonic() - began}, experiment.arguments(cell)
    few = keep_inputs(plan.data["train"], _PROBE_BATCHES * args.per_device_train_batch_size, cell.seed)
    began = time.monotonic()
    model.to(args.device)
    Rows(few, model)
    speeds["features"] = (time.monotonic() - began) / len(few)
    for objective, steps in _MOST_STEPS.items():
        with tempfile.TemporaryDirectory() as folder:
            own = experiment.cell_settings(Cell(objective, cell.captions, cell.seed))
            args, watch = stage_arguments(own, objective, Path(folder)), _Stopwatch()
            args.max_steps, args.report_to, args.disable_tqdm = steps, [], True
            args.save_strategy = args.logging_strategy = args.eval_strategy = "no"
            TRAINERS[objective](model, args, train_dataset=few, callbacks=[watch]).train()
        speeds[objective] = watch.seconds_per_step
    began = time.monotonic()
    captions_of(model, few, args.per_device_eval_batch_size)
    return speeds | {"caption": (time.monotonic() - began) / len(few)}


def seconds_left(experiment: Experiment, cells: list[Cell], speeds: Json) -> tuple[int, float]:
    """The number of runs still to train, and the time that they and the scoring will take in one process."""
    folder = experiment.folder
    unfinished = [cell for cell in cells if not isinstance(folder.outcome(cell), dict)]
    runs: list[Run] = []
    for cell in unfinished:
        chosen = folder.run_of(cell)
        runs += [chosen] if chosen else [*folder.trials(cell), Run(cell)]
    runs = [run for run in dict.fromkeys(runs) if folder.result(run) is None]
    seconds = sum(_training_seconds(experiment, run.cell, speeds) for run in runs)
    seconds += len(unfinished) * len(experiment.scored) * speeds["caption"]
    if len(unfinished) == len(folder.cells()):
        seconds += speeds["features"] * sum(map(len, [*experiment.data.values(), experiment.scored]))
    return len(runs), seconds


def _training_seconds(experiment: Experiment, cell: Cell, speeds: Json) -> float:
    settings, data = experiment.cell_settings(cell), experiment.data
    train = keep_inputs(data["train"], settings.train_inputs, cell.seed)
    train = keep_captions(train, cell.captions, cell.seed) if cell.captions else train
    args = stage_arguments(settings, settings.objective, Path(cell.name), train)
    per_epoch = steps_per_epoch(args, settings.objective, train)
    steps = total_steps(args, settings.objective, train)
    interval = per_epoch if args.eval_strategy == "epoch" else args.eval_steps * (steps if args.eval_steps < 1 else 1)
    validated = min(settings.validation_inputs or math.inf, len(data.get("validation", [])) or len(train) / 10)
    # A validation also takes the loss, which costs about as much as the captions.
    validation = 2 * validated * speeds["caption"] * (math.ceil(steps / interval) + args.eval_on_start)
    return 2 * speeds["setup"] + steps * speeds[settings.objective] + validation

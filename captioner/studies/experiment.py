"""What all of a study's cells share, and how one of them is run."""

import gc
import json
import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash
from datasets import DatasetDict

from caption_metrics.rewards import FACTS
from caption_metrics.scoring import choose_tokenizer
from captioner.runs.choice import architecture_of_init, choose_start
from captioner.runs.data import SUBSET_SEED, read_annotations, source_name
from captioner.runs.migration import opened
from captioner.runs.plan import make_plan
from captioner.runs.resolving import resolve_settings
from captioner.runs.run import run_training
from captioner.runs.scored_inputs import leave_out_seen
from captioner.runs.settings import Settings
from captioner.runs.stages import stage_arguments
from captioner.runs.start import load_start
from captioner.runs.stored import differences, holds_recipe, stored_run
from captioner.runs.user_settings import UserSettings
from captioner.studies.cell_result import captions_of, load_trained, noise_of, summary_of
from captioner.studies.folder import Json, Run, StudyFolder
from captioner.studies.grid import Cell
from captioner.studies.schedule import Job
from dataset_scripts.checking import input_digests, require_usable
from dataset_scripts.copies import prints_of, with_copies_grouped, without_copies_of
from dataset_scripts.fingerprints import has_copy_in
from dataset_scripts.loading import to_datasets
from dataset_scripts.model_captions import without_model_captions
from dataset_scripts.readers.credits import is_official_split
from dataset_scripts.seen_inputs import SeenInputs
from dataset_scripts.selection import hold_out, keep_inputs
from trainers import CaptionTrainingArguments
from trainers.adapters.rows import with_captions
from trainers.rewards import split_reward

logger = logging.getLogger(__name__)


class Experiment:
    def __init__(self, source: Any, read_options: Json, given: UserSettings, folder: StudyFolder, args: Any) -> None:
        """`args` are the study's own options."""
        init = given.values.get("init")
        model = architecture_of_init(init) if init else given.values.get("model")
        data, self.given = to_datasets(read_annotations(source, read_options, model)), given
        self._begun = None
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
        seen = load_start(self.settings.init, self.settings).seen() if self.settings.init else SeenInputs()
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

    def join(self, folder: StudyFolder, tuning: Json, noise_batches: int) -> None:
        """Makes the folder this study's, or refuses it."""
        digests = {
            f"{name} inputs or captions": xxhash.xxh3_64_hexdigest(
                json.dumps([input_digests(rows["file"][:]), rows["captions"][:]]).encode()
            )
            for name, rows in {**self.data, "scored": self.scored}.items()
        }
        identity = self.stored | {"data": digests, "tuning": tuning}
        if folder.path.is_file() or (not folder.exists and any(folder.path.glob("[!.]*"))):
            raise FileExistsError(f"{folder.path} holds something else. Choose a new or empty --output-dir.")
        with folder.editing_plan() as plan:
            # Another process may have begun the study since this one looked.
            if changes := differences(self._begun or plan.setdefault("identity", identity), identity):
                raise FileExistsError(
                    f"{folder.path} holds another study: {'; '.join(changes)}. Give that study's settings and data to "
                    "go on with it, or choose another --output-dir; nothing was changed."
                )
            plan |= {"data": self.name, "split": self.split, "tokenizer": self.tokenizer, "counts": self.counts}
            plan["noise_batches"] = noise_batches
            for name, first in {"tuning": dict(tuning), "rate_factors": {}, "cells": []}.items():
                plan.setdefault(name, first)
        columns = {"ids": "id", "files": "file", "references": "captions"}
        folder.save_scored_inputs({name: self.scored[column][:] for name, column in columns.items()})

    def perform(self, folder: StudyFolder, job: Job) -> Json:
        gc.collect()  # A trainer and its model refer to each other.
        result = folder.result(job.run) or self._train(folder, job.run, job.warm_up)
        if not job.is_scored:
            return result
        cell, plan, adapter = job.run.cell, folder.plan(), load_trained(folder.model(job.run))
        result["captions"] = captions_of(adapter, self.scored, self.arguments(cell).per_device_eval_batch_size)
        if cell.objective == "xe" and cell.is_plain and cell.seed == plan["tuning"]["seed"] and plan["noise_batches"]:
            data = make_plan(self.data, self.cell_settings(cell), adapter).data
            rl = stage_arguments(self.settings, "gpc", Path(cell.name))
            adapter.set_temperature(rl.temperature)
            batches = (rl.per_device_train_batch_size, plan["noise_batches"])
            # The noise is over which reference scores a caption, so only the terms that read references count.
            terms = [term for term in split_reward(rl.reward).metrics.split("+") if FACTS not in term.lower()]
            reward = "+".join(terms) or "cider_d"
            result["noise"] = noise_of(adapter, data, *batches, reward=reward, tokenizer=self.tokenizer)
        return result

    def _train(self, folder: StudyFolder, run: Run, warm_up: Run | None) -> Json:
        flags, began = run.cell.flags(self.given.flags), time.monotonic()
        if run.rate_factor != 1:
            rate = self.arguments(run.cell).learning_rate * run.rate_factor
            flags["rl_learning_rate" if warm_up else "learning_rate"] = rate
        if warm_up and self.settings.init:
            flags.pop("learning_rate", None)
        start = folder.model(warm_up) if warm_up else None
        record = run_training(
            replace(self.given, flags=flags), lambda: self.data, folder.model(run), self.stored, start
        )
        return {**summary_of(record or {}), "seconds": round(time.monotonic() - began)}

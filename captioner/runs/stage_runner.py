"""Trains the stages of a run, and saves the model of each."""

import copy
import gc
import os
from pathlib import Path

from accelerate import PartialState
from accelerate.utils import patch_environment
from datasets import Dataset

from caption_common.atomic import model_files, new_folder
from caption_common.progress import current_display
from captioner.runs.caption_traits import first_captions, is_foreign_text
from captioner.runs.cross_validation import CrossValidation, Record
from captioner.runs.finished_work import done_once
from captioner.runs.folder import RunFolder
from captioner.runs.hub import RunRepository
from captioner.runs.out_of_fold import OutOfFold
from captioner.runs.plan import Fold, Plan
from captioner.runs.rl_cross_validation import RlCrossValidation
from captioner.runs.settings import Settings
from captioner.runs.stages import fit_epochs_to_data, stage_arguments, total_steps, trainer_for
from captioner.runs.start import load_start
from captioner.runs.stored import StoredRun
from captioner.runs.uncaptioned import save_labels
from captioner.runs.word_lessons import word_lessons
from dataset_scripts.model_captions import model_captions, with_more_rows
from modeling_captioning.backbones import portable_name
from trainers import CaptionTrainingArguments
from trainers.adapters.base import Adapter
from trainers.class_captions import label_names
from trainers.resumable import checkpoints_in
from trainers.self_labelling import label_surest

_SECOND_ROUND = "xe-again"


class StageRunner:
    """With uncaptioned inputs, XE has a second round. It starts where the first ended, and must validate better."""

    def __init__(
        self,
        model: Adapter,
        plan: Plan,
        folder: RunFolder,
        settings: Settings,
        run: StoredRun,
        hub: RunRepository | None,
    ) -> None:
        self.model, self.plan, self.folder, self.settings, self.run, self.hub = model, plan, folder, settings, run, hub
        self._word_lessons = word_lessons(model, plan, settings)
        self._folds: CrossValidation | None = None  # Those of XE's last round.
        self._facts = {**plan.facts, "earlier_stages": len(model.record()["stages"])}
        if "train" in plan.data and is_foreign_text(first_captions(plan.data["train"])):
            self._facts["is_foreign"] = True
        if not model.seen().is_complete:
            self._facts["start_keeps_no_list"] = True

    def train(self, arguments: dict[str, CaptionTrainingArguments]) -> None:
        """Takes each stage's arguments, in order."""
        *earlier, last = arguments
        # RL goes on from the models of XE's folds. So those are always visited, which repeats no finished work.
        due = [name for name in earlier if self._has_folds(name) or not self.folder.stage_model(name).exists()]
        current_display().expect_steps(sum(self._steps_of(name, arguments[name]) for name in [*due, last]))
        for objective in earlier:
            saved = self.folder.stage_model(objective)
            if objective in due:
                self._train_stage(objective, arguments[objective], saved)
            if self._has_folds(objective):
                continue
            del self.model
            gc.collect()  # A trainer and its model refer to each other.
            # A stage starts from the saved model whether or not the run was interrupted.
            self.model = load_start(saved, self.settings)
        self._train_stage(last, arguments[last], self.folder.path)

    def _has_folds(self, objective: str) -> bool:
        return objective != "text" and bool(self.plan.fold_rows)

    def _steps_of(self, objective: str, args: CaptionTrainingArguments) -> int:
        """Over all folds and rounds. A second round is taken to be as long as the first."""
        data = self.plan.data
        train, args = data["text" if objective == "text" else "train"], copy.copy(args)
        fit_epochs_to_data(args, self.settings, objective, train)
        folds = len(self.plan.fold_rows) * self._has_folds(objective)
        # RL's folds are shorter, and together take one training less.
        trainings = (folds + 1) * (1 + ("uncaptioned" in data)) if objective == "xe" else max(1, folds)
        return trainings * total_steps(args, objective, train)

    def _train_stage(self, objective: str, args: CaptionTrainingArguments, target: Path) -> None:
        data, teacher = self.plan.data, self.settings.teacher
        self.model.word_lessons = self._word_lessons
        # Logs outlive the checkpoints.
        logs = os.environ.get("TENSORBOARD_LOGGING_DIR", self.folder.logs / objective)
        with patch_environment(TENSORBOARD_LOGGING_DIR=logs):
            train = data["text" if objective == "text" else "train"]
            record, folds = self._train_round(objective, args, train)
            if objective == "xe" and "uncaptioned" in data:
                gc.collect()  # Or the last trainer would still join the gradients of several processes.
                self.model.attach_record(record)
                args = stage_arguments(self.settings, "xe", self.folder.checkpoints / _SECOND_ROUND)
                args.eval_on_start = True  # The first round's model must be able to win.
                train = self._with_labels(train, Path(args.output_dir, "all"))
                record, folds = self._train_round("xe", args, train, folds, is_second=True)
            if objective == "xe" and ("uncaptioned" in data or teacher):
                self._credit_labeller(record, train, args.should_save)
            self._folds = folds
            self._save(record, folds.calibrate() if folds else None, target, args.should_save)
        PartialState().wait_for_everyone()

    def _train_round(
        self,
        objective: str,
        args: CaptionTrainingArguments,
        train: Dataset,
        earlier: CrossValidation | None = None,
        is_second: bool = False,
    ) -> tuple[Record, CrossValidation | None]:
        """Leaves the model with the weights that validated best. With folds, it has then learnt from all rows."""
        fit_epochs_to_data(args, self.settings, objective, train)
        if self._has_folds(objective):
            keeps_checkpoints = bool(self.settings.xe.keys() & {"save_steps", "save_strategy"})
            if not keeps_checkpoints:  # Folds are short. Ctrl-C still saves.
                args.save_strategy = type(args.save_strategy)("no")
            folds = (
                RlCrossValidation(objective, args, self._folds)
                if self._folds
                else CrossValidation(
                    self.model, args, self.plan, train, earlier, self._with_labels if earlier else None
                )
            )
            folds.choose()
            return folds.train_on_all(), folds
        current_display().part = "Training again, with model-labelled inputs" if is_second else "Training"
        trainer = trainer_for(objective, self.model, args, Fold(train, self.plan.data.get("validation")))
        trainer.hub = self.hub.for_stage(objective, self.settings, self.run) if self.hub and not is_second else None
        trainer.train(resume_from_checkpoint=bool(checkpoints_in(Path(args.output_dir))))
        return trainer.record, None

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

    def _save(self, record: Record, out_of_fold: OutOfFold | None, target: Path, should_save: bool) -> None:
        current_display().part = "Saving"
        self.model.attach_record({**record, "run": self.run | self._facts})
        if should_save:
            with model_files(target) if target == self.folder.path else new_folder(target) as staging:
                self.model.save(staging)
                if out_of_fold:
                    out_of_fold.save(staging)

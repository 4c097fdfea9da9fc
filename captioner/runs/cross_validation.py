"""With few inputs, each takes its turn in validation to choose how long to train, and then all are trained on."""

import copy
import gc
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import PartialState
from datasets import Dataset

from caption_common.atomic import remove_folder
from caption_metrics import score
from caption_metrics.scoring import choose_tokenizer
from captioner.runs.stages import steps_per_epoch
from dataset_scripts.model_captions import all_captions
from dataset_scripts.selection import folds_of, split_off
from model_cards.record import portable_id
from trainers import CaptionTrainer, CaptionTrainingArguments
from trainers.adapters.base import Adapter
from trainers.best_model import BestModel
from trainers.calibration import fit_calibration, spread_of, try_out
from trainers.callbacks import Progress
from trainers.stage_record import stage_record, validation_summary
from trainers.validation import Validation

logger = logging.getLogger(__name__)

Record = dict[str, Any]


class CrossValidation:
    """A second round goes on from the models of an `earlier` one. `extend` adds a model's captions to its rows."""

    def __init__(
        self,
        adapter: Adapter,
        args: CaptionTrainingArguments,
        rows: Dataset,
        earlier: "CrossValidation | None" = None,
        extend: Callable[[Dataset], Dataset] = lambda rows: rows,
    ) -> None:
        self.adapter, self.args, self.rows, self._earlier, self._extend = adapter, args, rows, earlier, extend
        # Inputs that only a model has captioned come last, and always train.
        self.scored = rows.select(range(sum(map(bool, rows["captions"][:]))))
        self.folds, self.earlier_record = folds_of(self.scored, args.seed), adapter.record()
        self._start, self._description = self._snapshot(), adapter.model.description()
        self.all_rows = extend(rows)
        per_epoch = steps_per_epoch(args, "xe", list(map(len, all_captions(self.all_rows))))
        self.steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)
        self._captions: dict[int, list[str]] = {}  # By step: each input's, from the model that had not seen it.
        self._models: list[dict[int, BestModel]] = [{} for _ in self.folds]  # By fold and by step.

    def choose(self) -> None:
        if self.args.should_save:
            remove_folder(Path(self.args.output_dir))  # These runs are short, so an interrupted one starts again.
        PartialState().wait_for_everyone()
        for number in range(len(self.folds)):
            logger.info("Cross-validation, fold %d of %d.", number + 1, len(self.folds))
            self._train_fold(number)
        references = self.scored["captions"][:]
        self._tokenizer = tokenizer = choose_tokenizer(
            self.args.scoring_tokenizer, [text for own in references for text in own]
        )
        found = {step: Validation(captions) for step, captions in self._captions.items()}
        merits = {}
        for step, validation in found.items():
            validation.score_captions(references, tokenizer, None)
            # CIDEr-D gives no weight to what all captions say, which is their style. ROUGE-L does.
            overlap = score(validation.captions, references, "rouge_l", tokenizer=tokenizer, per_item=True)
            merits[step] = np.add(validation.item_scores, overlap["per_item"]["rouge_l"])
        # A second round goes on from weights that have already proved themselves, and risks little.
        self.step = _best_step(merits, standard_errors=0 if self._earlier else 1)
        start = validation_summary(0, found[0], self.scored["id"][:], {})
        self.summary = validation_summary(self.step, found[self.step], self.scored["id"][:], start)
        self.summary["folds"] = len(self.folds)

    def first_fold(self) -> tuple[Record, list[str]]:
        """Gives the model the weights that never saw the first fold. Returns its record, and that fold's ids."""
        self.use_model_of(0)
        train, held_out = split_off(self.rows, self.folds[0])
        return self._record(train), [portable_id(name) for name in held_out["id"][:]]

    def use_model_of(self, fold: int) -> None:
        self._models[fold][self.step].restore(self.adapter.model)

    def train_on_all(self) -> Record:
        self._go_back_to_start()
        if self.step:
            inputs = len(self.all_rows)
            logger.info("Training on all %d inputs, for the %d steps that validated best.", inputs, self.step)
            args = self._arguments()
            # The schedule shrinks to fit: a model whose rate has come down is steadier than one stopped midway.
            args.max_steps, args.eval_strategy = self.step, type(args.eval_strategy)("no")
            trainer = CaptionTrainer(self.adapter, args, train_dataset=self.all_rows)
            trainer.train()
            self._state = trainer.state
        return self._record(self.all_rows)

    def calibrate(self) -> None:
        """Fits the confidence of the present weights to the captions of the folds' models."""
        final, trials = self._snapshot(), []
        for fold, held_out in enumerate(self.folds):
            self.use_model_of(fold)
            train, validation = map(self.adapter.encode, split_off(self.rows, held_out))
            trials.append(try_out(self.adapter, spread_of(self.adapter, train), validation))
        final.restore(self.adapter.model)
        spread = spread_of(self.adapter, self.adapter.encode(self.rows))
        fit_calibration(self.adapter, spread, trials, self._tokenizer, self.scored["captions"][:])

    def _train_fold(self, fold: int) -> None:
        def note(prediction: Any) -> dict[str, float]:
            step = trainer.state.global_step
            captions = self._captions.setdefault(step, [""] * len(self.scored))
            for row, caption in zip(self.folds[fold], prediction.predictions, strict=True):
                captions[row] = caption
            self._models[fold][step] = self._snapshot()
            return {}

        self._go_back_to_start(fold)
        (train, validation), args = split_off(self.rows, self.folds[fold]), self._arguments()
        args.report_to, args.logging_strategy = [], type(args.logging_strategy)("no")
        splits = {"train_dataset": self._extend(train), "eval_dataset": validation}
        trainer = CaptionTrainer(self.adapter, args, **splits, compute_metrics=note)
        trainer.calibrates = False
        trainer.remove_callback(Progress)
        trainer.train()
        self._state = trainer.state

    def _go_back_to_start(self, fold: int | None = None) -> None:
        gc.collect()  # Or the last trainer would still join the gradients of several processes.
        if self._earlier and fold is not None:
            # A model that has seen this fold's captions would hand them on in its labels.
            self._earlier.use_model_of(fold)
        else:
            self._start.restore(self.adapter.model)
        self.adapter.model.attach_description(self._description)

    def _arguments(self) -> CaptionTrainingArguments:
        args = copy.copy(self.args)
        args.max_steps, args.keep_best_model, args.eval_on_start = self.steps, False, True
        args.save_strategy = type(args.save_strategy)("no")
        return args

    def _snapshot(self) -> BestModel:
        snapshot = BestModel()
        snapshot.replace(0.0, {}, self.adapter.model)
        return snapshot

    def _record(self, train: Dataset) -> Record:
        stage = stage_record("xe", self.args, self._state, train, self.summary)
        stage |= {"steps": self.steps, "epochs": self.args.num_train_epochs}
        stages = [*self.earlier_record["stages"], stage]
        return {**self.earlier_record, "model": self.adapter.facts(), "stages": stages}


def _best_step(scores: dict[int, np.ndarray], standard_errors: int = 1) -> int:
    """The start stays unless training beats it by a standard error: the best of several noisy scores is lucky."""
    if not any(own.any() for own in scores.values()):
        return max(scores)  # No word was ever matched, so only the start is known to be of no use.
    best = max(scores, key=lambda step: (scores[step].mean(), -step))
    gains = scores[best] - scores[0]
    return best if gains.mean() > standard_errors * gains.std(ddof=1) / math.sqrt(len(gains)) else 0

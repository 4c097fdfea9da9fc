"""One stage of a run: a trial in each fold, which chooses how long to train, and then the training on all rows."""

import copy
import gc
import json
import math
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

import torch
from accelerate import PartialState
from datasets import Dataset
from transformers import GenerationConfig, IntervalStrategy, TrainerState

from caption_common.atomic import remove_folder
from caption_common.progress import current_display
from captioner.runs.folds import FoldResults
from captioner.runs.plan import Fold, Plan
from captioner.runs.scored_inputs import OutOfFold
from captioner.runs.trainings import (
    SUPERVISED,
    TRAINERS,
    done_once,
    load_weights,
    save_weights,
    steps_per_epoch,
    total_steps,
    write_json,
)
from dataset_scripts.fingerprints import prints_of
from dataset_scripts.schema import as_targets
from model_cards.record import attach_record, record_of
from modeling_captioning.confidence import FEWEST_FOR_PROBABILITY, Signals
from modeling_captioning.configuration_captioning import options_to_save
from modeling_captioning.model_folder import CALIBRATION_NAME
from modeling_captioning.modeling_base import Captioner
from trainers.arguments import CaptionTrainingArguments
from trainers.calibration import Trial, fit_calibration, signals_without_samples, spread_of, try_out
from trainers.cross_entropy import CaptionTrainer
from trainers.hub_checkpoints import HubCheckpoints
from trainers.likely_words import WordLessons
from trainers.preparing import attach_seen, prepare_for_training, seen_by
from trainers.resumable import checkpoints_in
from trainers.rows import Rows, in_batches
from trainers.stage_record import against_copying, copied_captions, stage_record, validation_summary
from trainers.validation import CIDER_AND_ROUGE, WITH_FACTS, Validation

_VALIDATION_SHARE = 0.25  # Of all steps, between two validations.

Record = dict[str, Any]


class Stage:
    """With a validation split there are no trials, and the trainer picks the weights.

    Each fold, and the training on all rows, keeps its results in a folder of its own.

    Args:
        rows: What the final model learns from: the plan's training rows, and any that `add_labels` has added.
        earlier: The stage from whose folds' models this one's go on.
        add_labels: Adds a fold's model's captions to its training rows. It is also given a folder to keep them in.
    """

    def __init__(
        self,
        objective: str,
        model: Captioner,
        args: CaptionTrainingArguments,
        plan: Plan,
        rows: Dataset,
        word_lessons: WordLessons | None,
        earlier: "Stage | None" = None,
        add_labels: Callable[[Dataset, Path], Dataset] | None = None,
    ) -> None:
        self.objective, self.model, self.args, self.plan, self.rows = objective, model, args, plan, rows
        self._word_lessons, self._earlier, self._add_labels = word_lessons, earlier, add_labels
        self._folder, self._is_rl = Path(args.output_dir), objective not in SUPERVISED
        self.folds = plan.folds if plan.fold_rows and objective != "text" else []
        self.steps = total_steps(args, objective, rows)

    def train(self, hub: HubCheckpoints | None) -> Record:
        """Leaves the model with the weights that validated best, and returns its record."""
        if not self.folds:
            current_display().part = "Training again, with model-labelled inputs" if self._add_labels else "Training"
            return self._train(self.args, self.rows, self.plan.data.get("validation"), hub=hub).record
        self._note_start()
        results = self.results = FoldResults(self.plan, self.steps, self.args.scoring_tokenizer)
        for fold in range(len(self.folds)):
            if results.last == 0:
                current_display().count_steps(self._steps_of(fold), skipped=True)
                continue
            results.add(self._trial(fold))
            if self._is_rl and fold + 1 < len(self.folds):
                results.drop_rl_if_it_loses()
            elif self.model.is_pretrained and fold + 1 < len(self.folds):
                results.drop_late_steps()
        results.choose(is_first=self._earlier is None, is_rl=self._is_rl)
        if self._is_rl:
            results.found[0] = cast(Stage, self._earlier).chosen  # Of all folds, even if some were left out.
        elif self._searches_slowly():
            # The published model decodes greedily, and a model of the user's as it was saved.
            for step in sorted({results.step, *([0] if self._earlier_record["stages"] else [])}):
                results.add_decoded(step, self._for_each_fold(f"decoded-{step}.json", partial(self._decode, step)))
        return self._train_on_all(results.step)

    def _train(
        self, args: CaptionTrainingArguments, train: Dataset, validation: Dataset | None, **attributes: Any
    ) -> CaptionTrainer:
        """Goes on from where it was stopped."""
        if validation is None:
            args.eval_strategy = IntervalStrategy.NO
        trainer = TRAINERS[self.objective](self.model, args, train_dataset=train, eval_dataset=validation)
        for name, value in {"word_lessons": self._word_lessons, **attributes}.items():
            setattr(trainer, name, value)
        trainer.train(resume_from_checkpoint=bool(checkpoints_in(Path(args.output_dir))))
        if self.folds:  # A checkpoint is large, and of no use once a fold is over.
            PartialState().wait_for_everyone()
            for checkpoint in checkpoints_in(Path(args.output_dir)) if args.should_save else ():
                remove_folder(checkpoint)
        return trainer

    def _note_start(self) -> None:
        model = self.model.to(self.args.device)
        self._earlier_record, self._seen = record_of(model), seen_by(model)
        # A new model takes its statistics from all rows, as it does its vocabulary, and not from the first fold's.
        prepare_for_training(model, Rows(as_targets(self.rows), model))
        self._start, self._temperature = model.trained_weights(), model.temperature
        # Now, while a backbone that is trained has seen none of the folds.
        self._copied: list[list[str]] = self._earlier._copied if self._earlier else list(map(self._copy, self.folds))

    def _copy(self, fold: Fold) -> list[str]:
        train, validation = (Rows(rows, self.model) for rows in fold)
        return copied_captions(fold.train, train, validation, examples_read=len(train))

    def _go_back_to_start(self, fold: int | None = None) -> None:
        if self.args.world_size > 1:
            gc.collect()  # Or the last trainer would still join the processes' gradients.
        if self._earlier and fold is not None:
            # A model that has seen this fold's captions would hand them on.
            self._earlier._use_model_of(fold, self._earlier.results.step)
        else:
            self.model.load_trained_weights(self._start)
        self.model.set_temperature(self._temperature)
        attach_record(self.model, self._earlier_record)

    def _use_model_of(self, fold: int, step: int) -> None:
        load_weights(self.model, self._fold_folder(fold) / f"step-{step}.safetensors")

    def _fold_folder(self, fold: int) -> Path:
        return self._folder / f"fold-{fold + 1}"

    def _for_each_fold(self, name: str, work: Callable[[int], Any]) -> list[Any]:
        return [done_once(self._fold_folder(fold) / name, partial(work, fold)) for fold in range(len(self.folds))]

    def _steps_of(self, fold: int) -> int:
        """In RL, a fold makes as many passes over its inputs as the final model does."""
        return math.ceil(self.steps * len(self.folds[fold].train) / len(self.rows)) if self._is_rl else self.steps

    def _arguments(self, folder: Path, steps: int) -> CaptionTrainingArguments:
        args = copy.copy(self.args)
        args.output_dir, args.max_steps, args.keep_best_model = str(folder), steps, False
        args.eval_on_start = not self._is_rl
        if self._is_rl:  # It is validated once, at its end.
            args.eval_steps = steps
        elif args.eval_strategy != "steps":  # Epochs end at other steps in each fold.
            args.eval_steps = args.eval_steps or _VALIDATION_SHARE
        args.eval_strategy = IntervalStrategy.STEPS
        return args

    def _trial(self, fold: int) -> dict[Any, list[str]]:
        """The captions of the fold's inputs, by step."""
        path = self._fold_folder(fold) / ("captions_after_rl.json" if self._is_rl else "captions.json")
        if path.is_file():
            current_display().count_steps(self._steps_of(fold), skipped=True)
        captions = done_once(path, partial(self._train_fold, fold))
        if not self._is_rl:
            return captions
        before = cast(Stage, self._earlier).chosen.captions
        return {0: [before[row] for row in self.plan.fold_rows[fold]], **captions}

    def _train_fold(self, fold: int) -> dict[int, list[str]]:
        """Its schedule is the same whichever step is the last that is still worth training to."""
        name = "Trying RL" if self._is_rl else "Cross-validation"
        current_display().part = f"{name}, fold {fold + 1} of {len(self.folds)}"
        folder, last = self._fold_folder(fold), self.results.last
        self._go_back_to_start(fold)
        (train, validation), args = self.folds[fold], self._arguments(folder, self._steps_of(fold))
        train = self._add_labels(train, folder) if self._add_labels else train
        args.report_to, args.logging_strategy = [], IntervalStrategy.NO

        def keep_step(trainer: CaptionTrainer, captions: list[str]) -> None:
            step = self.steps if self._is_rl else trainer.state.global_step
            save_weights(self.model, folder / f"step-{step}.safetensors")
            write_json(folder / f"step-{step}.json", captions)
            trainer.control.should_training_stop |= step >= last

        decoding = self.model.generation_config
        if self._searches_slowly() and not self._is_rl:
            self.model.generation_config = GenerationConfig(**options_to_save(self.model.decoding(num_beams=1)))
        try:
            self._train(args, train, validation, after_validation=keep_step, calibrates=False, reports_lost_text=False)
        finally:
            self.model.generation_config = decoding
        current_display().count_steps(self.steps - last, skipped=True)
        captions = {int(file.stem[5:]): json.loads(file.read_bytes()) for file in folder.glob("step-*.json")}
        return dict(sorted(captions.items()))

    def _searches_slowly(self) -> bool:
        """Whether its own decoding of some captions takes longer than training on them."""
        return self.model.is_pretrained and self.model.decoding()["num_beams"] > 1

    def _decode(self, step: int, fold: int) -> list[str]:
        current_display().part = f"Captioning as the saved model will, fold {fold + 1} of {len(self.folds)}"
        self._use_model_of(fold, step)
        rows, size = Rows(self.folds[fold].validation, self.model), self.args.per_device_eval_batch_size
        return list(chain(*in_batches(rows, range(len(rows)), self.model.caption, size)))

    @property
    def chosen(self) -> Validation:
        return self.results.at(self.results.step)

    def _train_on_all(self, steps: int) -> Record:
        """The schedule shrinks to fit: a model whose rate has come down is steadier than one stopped midway."""
        folder, history = self._folder / "all", []

        def train() -> list[Record]:
            current_display().part = f"Training on all {len(self.rows):,} inputs"
            self._go_back_to_start()
            trainer = self._train(self._arguments(folder, steps), self.rows, None)
            save_weights(self.model, folder / "weights.safetensors")
            return trainer.state.log_history

        current_display().count_steps(self.steps - steps, skipped=True)
        if steps:
            history = done_once(folder / "history.json", train)
        self._go_back_to_start()
        if steps:
            load_weights(self.model, folder / "weights.safetensors")
            self.model.set_temperature(getattr(self.args, "temperature", self._temperature))
        attach_seen(self.model, self._seen.after_training(self.rows, has_stepped=steps > 0))
        return self._record(history)

    def _record(self, history: list[Record]) -> Record:
        results = self.results
        summary = validation_summary(results.step, self.chosen, validation_summary(0, results.at(0), {}))
        summary = against_copying(summary, results.scored_captions(results.in_order(self._copied)))
        summary["folds"] = len(self.folds)
        if results.discarded_for:
            summary["discarded_for"] = results.discarded_for
        epochs = self.steps / steps_per_epoch(self.args, self.objective, self.rows)
        curve = [
            {"step": step, "epoch": epochs * step / self.steps, "eval_cider_d": found.metrics["cider_d"]}
            for step, found in results.found.items()
        ]
        state = TrainerState(epoch=epochs, global_step=self.steps, log_history=[*curve, *history])
        stage = stage_record(self.objective, self.args, state, self.rows, summary)
        stage["settings"]["metric_for_best_model"] = WITH_FACTS if results.facts else CIDER_AND_ROUGE
        stages = [*self._earlier_record["stages"], stage]
        return {**self._earlier_record, "model": self.model.card_entries(), "stages": stages}

    def calibrate(self) -> OutOfFold | None:
        """Fits the confidence of the present weights to the captions of the folds' models, and returns those."""
        if not self.folds:
            return None  # The trainer has done so.
        if self._is_rl and not self.results.step:
            return cast(Stage, self._earlier).calibrate()
        results, final = self.results, self.model.trained_weights()
        by_fold = self._for_each_fold("signals.json", self._signals_of)
        self.model.load_trained_weights(final)
        signals, references = Signals(*torch.tensor(results.in_order(by_fold)).T), results.references
        trial = Trial(signals, self.chosen.captions, range(len(references)))
        spread = spread_of(Rows(self.plan.data["train"], self.model))
        calibration = fit_calibration(spread, trial, references, results.facts, results.tokenizer, references)
        self.model.attach(CALIBRATION_NAME, calibration.to_bytes())
        first = self
        while first._earlier:
            first = first._earlier
        return OutOfFold(prints_of(results.scored), trial.captions, first.results.at(0).captions, signals)

    def _signals_of(self, fold: int) -> list[list[float]]:
        current_display().part = f"Measuring how sure the model can be, fold {fold + 1} of {len(self.folds)}"
        self._use_model_of(fold, self.results.step)
        train, validation = (Rows(rows, self.model) for rows in self.folds[fold])
        # A pretrained model's samples would take a quarter of the run, and a ranking needs no fitted curve.
        if self.model.is_pretrained and len(self.results.scored) < FEWEST_FOR_PROBABILITY:
            signals = signals_without_samples(spread_of(train), validation)
        else:
            signals = try_out(spread_of(train), validation, most=len(validation)).signals
        return torch.stack(signals, 1).tolist()

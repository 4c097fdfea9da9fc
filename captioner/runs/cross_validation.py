"""With few inputs, each takes its turn in validation to choose how long to train, and then all are trained on."""

import copy
import gc
import json
import math
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from accelerate import PartialState
from datasets import Dataset
from transformers import IntervalStrategy, TrainerState

from caption_common.atomic import remove_folder
from caption_common.progress import current_display
from caption_metrics import Facts
from caption_metrics.scoring import choose_tokenizer
from captioner.runs.caption_traits import overlap_as_typed
from captioner.runs.finished_work import done_once, load_weights, save_weights, write_json
from captioner.runs.out_of_fold import OutOfFold
from captioner.runs.plan import Fold, Plan
from captioner.runs.stages import steps_per_epoch, total_steps, trainer_for
from dataset_scripts.attributes import facts_of
from dataset_scripts.copies import prints_of
from dataset_scripts.model_captions import as_targets
from modeling_captioning.confidence import FEWEST_FOR_PROBABILITY, Signals
from trainers import CaptionTrainer, CaptionTrainingArguments
from trainers.adapters.base import Adapter
from trainers.calibration import Trial, fit_calibration, in_batches, signals_without_samples, spread_of, try_out
from trainers.copying import copied_captions
from trainers.deciding_metric import CIDER_AND_ROUGE, WITH_FACTS
from trainers.resumable import checkpoints_in
from trainers.stage_record import against_copying, stage_record, validation_summary
from trainers.validation import Validation

Record = dict[str, Any]
_VALIDATION_SHARE = 0.25  # Of all steps, between two validations.
_FEWEST_TO_STOP = 25  # inputs


class CrossValidation:
    """One round. Each fold, and the training on all rows, keeps its results in a folder of its own.

    Args:
        all_rows: What the final model learns from: the plan's training rows, and any that `add_labels` has added.
        earlier: A round from whose models this one goes on.
        add_labels: Adds a fold's model's captions to its training rows. It is also given a folder to keep them in.
    """

    objective = "xe"

    def __init__(
        self,
        adapter: Adapter,
        args: CaptionTrainingArguments,
        plan: Plan,
        all_rows: Dataset,
        earlier: "CrossValidation | None" = None,
        add_labels: Callable[[Dataset, Path], Dataset] | None = None,
    ) -> None:
        self.adapter, self.args, self.plan, self.all_rows = adapter, args, plan, all_rows
        self.folds, self.scored = plan.folds, cast(Dataset, plan.validation)
        self._earlier, self._add_labels, self._folder = earlier, add_labels, Path(args.output_dir)
        self._earlier_record, self._seen = adapter.record(), adapter.seen()
        adapter.to(args.device)
        # A new model takes its statistics from all rows, as it does its vocabulary, and not from the first fold's.
        adapter.prepare_for(adapter.encode(as_targets(all_rows)))
        self._start, self._temperature = adapter.trained_weights(), adapter.temperature
        self._steps_per_epoch = steps_per_epoch(args, self.objective, all_rows)
        self.steps = total_steps(args, self.objective, all_rows)
        self._decoded: dict[int, Validation] = {}
        self.facts = facts_of(self.scored, plan.data["train"])
        # Now, while a backbone that is trained has seen none of the folds.
        self._copied: list[str] = earlier._copied if earlier else self._in_order(list(map(self._copy, self.folds)))

    def choose(self) -> None:
        """Trains the folds, and picks the number of steps."""
        finished = len(list(self._folder.glob("fold-*/captions.json")))
        current_display().count_steps(finished * self.steps, skipped=True)
        references, by_fold, last = self.scored["captions"][:], [], self.steps
        self._tokenizer = choose_tokenizer(self.args.scoring_tokenizer, list(chain(*references)))
        for fold in range(len(self.folds)):
            by_fold.append(done_once(self._fold_folder(fold) / "captions.json", partial(self._train_fold, fold, last)))
            last = self._last_promising(by_fold, last)
        # Each input's caption at each step, from the model that had not seen it.
        tried = [step for step in by_fold[0] if int(step) <= last]
        self._found = {int(step): Validation(self._in_order([fold[step] for fold in by_fold])) for step in tried}
        merits = {step: merits_of(one, references, self.facts, self._tokenizer) for step, one in self._found.items()}
        # A second round goes on from weights that have already proved themselves, and risks little.
        self.step = _best_step(merits, standard_errors=0 if self._earlier else 1)
        if self.adapter.searches_slowly():
            # The published model decodes greedily, and a model of the user's as it was saved.
            for step in sorted({self.step, *([0] if self._earlier_record["stages"] else [])}):
                by_fold = self._for_each_fold(f"decoded-{step}.json", partial(self._decode, step))
                self._decoded[step] = Validation(self._in_order(by_fold))
                self._decoded[step].score_captions(references, self.facts, self._tokenizer, None)

    def _last_promising(self, by_fold: list[dict[str, list[str]]], last: int) -> int:
        """A pretrained model is slow to train, so the next fold leaves out late steps that have clearly lost."""
        rows = list(chain(*self.plan.fold_rows[: len(by_fold)]))
        if self.adapter.start == "scratch" or len(rows) < _FEWEST_TO_STOP or len(by_fold) == len(self.folds):
            return last
        scored = self.scored.select(rows)
        facts, merits = facts_of(scored, self.plan.data["train"]), {}
        for step in (step for step in by_fold[0] if 0 < int(step) <= last):
            found = Validation([caption for fold in by_fold for caption in fold[step]])
            merits[int(step)] = merits_of(found, scored["captions"][:], facts, self._tokenizer)
        best = max(merits.values(), key=np.mean)
        return max(step for step, own in merits.items() if (best - own).mean() <= 2 * standard_error(best - own))

    def _decode(self, step: int, fold: int) -> list[str]:
        current_display().part = f"Captioning as the saved model will, fold {fold + 1} of {len(self.folds)}"
        load_weights(self.adapter, self._fold_folder(fold) / f"step-{step}.safetensors")
        rows, size = self.adapter.encode(self.folds[fold].validation), self.args.per_device_eval_batch_size
        return list(chain(*in_batches(self.adapter, rows, range(len(rows)), self.adapter.caption, size)))

    def _at(self, step: int) -> Validation:
        """As the saved model would decode. Steps are compared by greedy captions where those are far quicker."""
        return self._decoded.get(step) or self._found[step]

    @property
    def chosen(self) -> Validation:
        return self._at(self.step)

    @property
    def captions_before(self) -> list[str]:
        """By the model that the run started from."""
        return self._earlier.captions_before if self._earlier else self._at(0).captions

    def use_model_of(self, fold: int) -> None:
        load_weights(self.adapter, self._fold_folder(fold) / f"step-{self.step}.safetensors")

    def train_on_all(self) -> Record:
        """Gives the model its final weights, and returns its record."""
        folder, history = self._folder / "all", []
        if self.step:
            history = done_once(folder / "history.json", lambda: self._train_on_all(folder))
        self._go_back_to_start()
        if self.step:
            load_weights(self.adapter, folder / "weights.safetensors")
        self.adapter.attach_seen(self._seen.after_training(self.all_rows, has_stepped=self.step > 0))
        return self._record(history)

    def calibrate(self) -> OutOfFold:
        """Fits the confidence of the present weights to the captions of the folds' models, and returns those."""
        final = self.adapter.trained_weights()
        by_fold = self._for_each_fold("signals.json", self._signals_of)
        self.adapter.load_trained_weights(final)
        signals, references = Signals(*torch.tensor(self._in_order(by_fold)).T), self.scored["captions"][:]
        trial = Trial(signals, self.chosen.captions, range(len(references)))
        spread = spread_of(self.adapter, self.adapter.encode(self.plan.data["train"]))
        calibration = fit_calibration(spread, trial, references, self.facts, self._tokenizer, references)
        self.adapter.files.attach_calibration(calibration)
        return OutOfFold(prints_of(self.scored), trial.captions, self.captions_before, signals)

    def _fold_folder(self, fold: int) -> Path:
        return self._folder / f"fold-{fold + 1}"

    def _for_each_fold(self, name: str, work: Callable[[int], Any]) -> list[Any]:
        return [done_once(self._fold_folder(fold) / name, partial(work, fold)) for fold in range(len(self.folds))]

    def _in_order(self, by_fold: list[list[Any]]) -> list[Any]:
        pairs = zip(chain(*self.plan.fold_rows), chain(*by_fold), strict=True)
        return [value for _, value in sorted(pairs)]

    def _copy(self, fold: Fold) -> list[str]:
        train, validation = map(self.adapter.encode, fold)
        return copied_captions(self.adapter, fold.train, train, validation, examples_read=len(train))

    def _train_fold(self, fold: int, last: int) -> dict[int, list[str]]:
        """The captions of the fold's inputs, by step. Its schedule is the same whichever step is its `last`."""
        current_display().part = f"Cross-validation, fold {fold + 1} of {len(self.folds)}"
        folder = self._fold_folder(fold)

        def keep_step(prediction: Any) -> dict[str, float]:
            save_weights(self.adapter, folder / f"step-{trainer.state.global_step}.safetensors")
            write_json(folder / f"step-{trainer.state.global_step}.json", prediction.predictions)
            trainer.control.should_training_stop |= trainer.state.global_step >= last
            return {}

        self._go_back_to_start(fold)
        (train, validation), args = self.folds[fold], self._arguments(folder)
        train = self._add_labels(train, folder) if self._add_labels else train
        args.report_to, args.logging_strategy = [], IntervalStrategy.NO
        trainer = trainer_for("xe", self.adapter, args, Fold(train, validation), compute_metrics=keep_step)
        trainer.calibrates = trainer.reports_lost_text = False
        with self.adapter.decoding_quickly():
            train_to_end(trainer)
        current_display().count_steps(self.steps - last, skipped=True)
        captions = {int(file.stem[5:]): json.loads(file.read_bytes()) for file in folder.glob("step-*.json")}
        return dict(sorted(captions.items()))

    def _train_on_all(self, folder: Path) -> list[Record]:
        current_display().part = f"Training on all {len(self.all_rows):,} inputs"
        current_display().count_steps(self.steps - self.step, skipped=True)
        self._go_back_to_start()
        args = self._arguments(folder)
        # The schedule shrinks to fit: a model whose rate has come down is steadier than one stopped midway.
        args.max_steps = self.step
        trainer = trainer_for(self.objective, self.adapter, args, Fold(self.all_rows, None))
        train_to_end(trainer)
        save_weights(self.adapter, folder / "weights.safetensors")
        return trainer.state.log_history

    def _signals_of(self, fold: int) -> list[list[float]]:
        current_display().part = f"Measuring how sure the model can be, fold {fold + 1} of {len(self.folds)}"
        self.use_model_of(fold)
        train, validation = map(self.adapter.encode, self.folds[fold])
        spread = spread_of(self.adapter, train)
        # A pretrained model's samples would take a quarter of the run, and a ranking needs no fitted curve.
        if self.adapter.start != "scratch" and len(self.scored) < FEWEST_FOR_PROBABILITY:
            signals = signals_without_samples(self.adapter, spread, validation)
        else:
            signals = try_out(self.adapter, spread, validation, most=len(validation)).signals
        return torch.stack(signals, 1).tolist()

    def _go_back_to_start(self, fold: int | None = None) -> None:
        if self.args.world_size > 1:
            gc.collect()  # Or the last trainer would still join the processes' gradients.
        if self._earlier and fold is not None:
            # A model that has seen this fold's captions would hand them on in its labels.
            self._earlier.use_model_of(fold)
        else:
            self.adapter.load_trained_weights(self._start)
        self.adapter.set_temperature(self._temperature)
        self.adapter.attach_record(self._earlier_record)

    def _arguments(self, folder: Path) -> CaptionTrainingArguments:
        args = copy.copy(self.args)
        args.output_dir, args.max_steps, args.keep_best_model, args.eval_on_start = str(folder), self.steps, False, True
        if args.eval_strategy != "steps":  # Epochs end at other steps in each fold.
            args.eval_strategy, args.eval_steps = IntervalStrategy.STEPS, args.eval_steps or _VALIDATION_SHARE
        return args

    def _record(self, history: list[Record]) -> Record:
        summary = validation_summary(self.step, self.chosen, validation_summary(0, self._at(0), {}))
        copied = Validation(self._copied)
        copied.score_captions(self.scored["captions"][:], self.facts, self._tokenizer, None)
        summary = against_copying(summary, copied)
        epochs = self.steps / self._steps_per_epoch
        curve = [
            {"step": step, "epoch": epochs * step / self.steps, "eval_cider_d": found.metrics["cider_d"]}
            for step, found in self._found.items()
        ]
        state = TrainerState(epoch=epochs, global_step=self.steps, log_history=[*curve, *history])
        stage = stage_record(self.objective, self.args, state, self.all_rows, summary | {"folds": len(self.folds)})
        stage["settings"]["metric_for_best_model"] = WITH_FACTS if self.facts else CIDER_AND_ROUGE
        stages = [*self._earlier_record["stages"], stage]
        return {**self._earlier_record, "model": self.adapter.facts(), "stages": stages}


def merits_of(found: Validation, references: list[list[str]], facts: Facts, tokenizer: str) -> np.ndarray:
    """Also scores `found`. CIDEr-D gives no weight to what all captions say, which is their style. ROUGE-L does."""
    found.score_captions(references, facts, tokenizer, None)
    overlap = np.add(found.item_scores, overlap_as_typed(found.captions, references))
    return overlap + 100 * facts.shares_right(found.captions)


def standard_error(values: np.ndarray) -> float:
    return values.std(ddof=1) / math.sqrt(len(values))


def train_to_end(trainer: CaptionTrainer) -> None:
    """Goes on from where it was stopped. A checkpoint is large, and of no use once the training is over."""
    folder = Path(trainer.args.output_dir)
    trainer.train(resume_from_checkpoint=bool(checkpoints_in(folder)))
    PartialState().wait_for_everyone()
    for checkpoint in checkpoints_in(folder) if trainer.args.should_save else ():
        remove_folder(checkpoint)


def _best_step(scores: dict[int, np.ndarray], standard_errors: int = 1) -> int:
    """The start stays unless training beats it by a standard error: the best of several noisy scores is lucky."""
    if not any(values.any() for values in scores.values()):
        return max(scores)  # No word was ever matched, so only the start is known to be of no use.
    best = max(scores, key=lambda step: (scores[step].mean(), -step))
    gains = scores[best] - scores[0]
    return best if gains.mean() > standard_errors * standard_error(gains) else 0

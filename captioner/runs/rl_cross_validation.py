"""RL after a cross-validated XE stage. It goes on from the folds' models, which decide whether it is kept."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np
from transformers import IntervalStrategy

from caption_common.progress import current_display
from captioner.runs.caption_traits import follows_form
from captioner.runs.cross_validation import CrossValidation, Record, merits_of, standard_error, train_to_end
from captioner.runs.finished_work import done_once, save_weights
from captioner.runs.out_of_fold import OutOfFold
from captioner.runs.plan import Fold
from captioner.runs.stages import trainer_for
from trainers import CaptionTrainingArguments
from trainers.validation import Validation


class RlCrossValidation(CrossValidation):
    """A fold makes as many passes over its inputs as the final model does, and is validated once, at its end.

    If RL has lost by a standard error after half of the folds, the others are left out. A mere lack of gain is not
    enough: so few inputs often hide one.
    """

    def __init__(self, objective: str, args: CaptionTrainingArguments, after_xe: CrossValidation) -> None:
        self.objective, self._after_xe, self._reason = objective, after_xe, ""
        super().__init__(after_xe.adapter, args, after_xe.plan, after_xe.plan.data["train"], after_xe)

    def choose(self) -> None:
        references, before = self.scored["captions"][:], self._after_xe.chosen
        self._tokenizer = self._after_xe._tokenizer
        self._found, self.step = {0: before}, 0
        tried: list[int] = []
        written, merits = list(before.captions), merits_of(before, references, self.facts, self._tokenizer)
        for fold, rows in enumerate(self.plan.fold_rows):
            captions = done_once(self._fold_folder(fold) / "captions.json", partial(self._captions_after_rl, fold))
            for row, caption in zip(rows, captions, strict=True):
                written[row] = caption
            after, is_last = Validation(written), fold + 1 == len(self.folds)
            tried += rows
            gains = (merits_of(after, references, self.facts, self._tokenizer) - merits)[tried]
            if fold + 1 >= len(self.folds) / 2 and gains.mean() + (0 if is_last else standard_error(gains)) <= 0:
                current_display().count_steps(sum(map(self._steps_of, range(fold + 1, len(self.folds)))), skipped=True)
                return
        self._found[self.steps] = after
        self._reason = harm_done(before.captions, after.captions, references)
        self.step = 0 if self._reason else self.steps

    def train_on_all(self) -> Record:
        if not self.step:
            current_display().count_steps(self.steps, skipped=True)
        record = super().train_on_all()
        if self.step:
            self.adapter.set_temperature(self.args.temperature)
        elif self._reason:
            record["stages"][-1]["validation"]["discarded_for"] = self._reason
        return record

    def calibrate(self) -> OutOfFold:
        return super().calibrate() if self.step else self._after_xe.calibrate()

    def _steps_of(self, fold: int) -> int:
        return math.ceil(self.steps * len(self.folds[fold].train) / len(self.all_rows))

    def _captions_after_rl(self, fold: int) -> list[str]:
        current_display().part = f"Trying RL, fold {fold + 1} of {len(self.folds)}"
        self._go_back_to_start(fold)
        (train, validation), args = self.folds[fold], self._arguments(self._fold_folder(fold))
        args.max_steps, args.report_to, args.logging_strategy = self._steps_of(fold), [], IntervalStrategy.NO
        trainer = trainer_for(self.objective, self.adapter, args, Fold(train, None))
        train_to_end(trainer)
        save_weights(self.adapter, self._fold_folder(fold) / f"step-{self.steps}.safetensors")
        return trainer.predict(validation).predictions


def harm_done(before: Sequence[str], after: Sequence[str], references: Sequence[Sequence[str]]) -> str:
    """What a higher score has cost, if anything."""

    def exact(captions: Sequence[str]) -> int:
        return sum(caption in own for caption, own in zip(captions, references, strict=True))

    if follows_form([own[0] for own in references]) and exact(after) < exact(before):
        return "fewer captions were exactly right"
    # Each input's part in the number of distinct captions, so that the fall has a standard error.
    counts = Counter(before), Counter(after)
    falls = np.array([1 / counts[0][old] - 1 / counts[1][new] for old, new in zip(before, after, strict=True)])
    # One standard error is enough: each fold's model has its own safe captions, so together they hide part of a fall.
    is_beyond_chance = falls.mean() > standard_error(falls) and len(counts[0]) - len(counts[1]) > 2
    return "more inputs got the same caption" if is_beyond_chance else ""

"""A trainer that validates by writing captions, and remembers the model whose captions were best."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from datasets import Dataset
from torch.utils.data import DataLoader
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, TrainOutput

from caption_metrics.tokenizers import suggest_tokenizer
from dataset_scripts.schema import all_captions, attribute_names, facts_of
from modeling_captioning.pipeline_captioning import BatchLimit
from trainers.calibration import object_calibration
from trainers.resumable import BestModel
from trainers.rows import Rows, require_columns, with_captions, workers_for
from trainers.splitting import SplittingTrainer
from trainers.stage_record import validation_summary
from trainers.validation import (
    CIDER_AND_ROUGE,
    FEW_INPUTS,
    VALIDATION_ADVICE,
    Validation,
    deciding_metric,
    validate,
    validation_loader,
)

_LOADER_OPTIONS = ("pin_memory", "prefetch_factor", "persistent_workers", "multiprocessing_context", "in_order")


class ValidatingTrainer(SplittingTrainer):
    eval_dataset: Any
    after_validation: Callable[[Any, list[str]], None] | None = None  # It gets the trainer and the captions.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._validation_limit = BatchLimit("Validation", VALIDATION_ADVICE)
        self._validations: dict[str, Validation] = {}  # The latest, by the prefix of their metrics.
        if isinstance(self.eval_dataset, dict):
            self.eval_dataset = {name: with_captions(rows, "validation") for name, rows in self.eval_dataset.items()}
        elif self.eval_dataset is not None:
            self.eval_dataset = with_captions(self.eval_dataset, "validation")
        self._chosen_metric: str | None = None  # Unless the user named one.
        if self.eval_dataset is not None and self.args.metric_for_best_model:
            self.args.metric_for_best_model = self._full_name(self.args.metric_for_best_model.removeprefix("eval_"))

    def _full_name(self, metric: str) -> str:
        """Among several validation sets, a metric that names none is the first one's."""
        named = self.eval_dataset if isinstance(self.eval_dataset, dict) else {"": self.eval_dataset}
        if any(name and metric.startswith(f"{name}_") for name in named):
            return metric
        name, first = next(iter(named.items()))
        if metric == "auto":
            has_facts = bool(attribute_names(first))
            metric = self._chosen_metric = deciding_metric(first["captions"][:], self._scoring_tokenizer, has_facts)
        return f"{name}_{metric}" if name else metric

    @cached_property
    def _validation_rows(self) -> dict[str | None, Rows]:
        if self.eval_dataset is None:
            raise ValueError("Evaluation needs an eval_dataset.")
        named = self.eval_dataset if isinstance(self.eval_dataset, dict) else {None: self.eval_dataset}
        return {name: Rows(dataset, self.captioner) for name, dataset in named.items()}

    @cached_property
    def _scoring_tokenizer(self) -> str:
        sets = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        dataset = next(iter(sets)) if self.train_dataset is None else self.train_dataset
        if self.args.scoring_tokenizer != "auto" or dataset is None:
            return self.args.scoring_tokenizer
        return suggest_tokenizer([caption for captions in all_captions(dataset) for caption in captions])

    def get_eval_dataloader(self, eval_dataset: Dataset | str | None = None) -> DataLoader:
        if isinstance(eval_dataset, str):
            return self._validation_loader(self._validation_rows[eval_dataset])
        if eval_dataset is None or eval_dataset is self.eval_dataset:
            return self._validation_loader(next(iter(self._validation_rows.values())))
        return self.get_test_dataloader(with_captions(eval_dataset, "evaluation"))

    def get_test_dataloader(self, test_dataset: Dataset) -> DataLoader:
        require_columns(test_dataset, "test")
        return self._validation_loader(Rows(test_dataset, self.captioner))

    def _validation_loader(self, rows: Rows) -> DataLoader:
        args = self.args
        workers = workers_for(rows, args.device) if args.chooses_workers else args.dataloader_num_workers
        options = {name: getattr(args, f"dataloader_{name}") for name in _LOADER_OPTIONS}
        return validation_loader(rows, args.per_device_eval_batch_size, num_workers=workers, **options)

    def evaluation_loop(
        self, dataloader: DataLoader, description: str, metric_key_prefix: str = "eval", **_: Any
    ) -> EvalLoopOutput:
        rows: Rows = dataloader.dataset.rows  # type: ignore[attr-defined]
        references = rows.captions
        found = validate(dataloader, self._validation_limit)
        self._validations[metric_key_prefix] = found
        if all(references):
            self._score_validation(found, rows)
            if self.compute_metrics is not None:
                found.metrics.update(self.compute_metrics(EvalPrediction(found.captions, references)))
        if self.after_validation:
            self.after_validation(self, found.captions)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in found.metrics.items()}
        return EvalLoopOutput(found.captions, references, metrics, len(references))

    def _score_validation(self, found: Validation, rows: Rows) -> None:
        is_few = self.train_dataset and len(rows) < FEW_INPUTS
        training = list(filter(None, self.train_dataset["captions"][:])) if is_few else None
        facts = facts_of(rows.dataset, self.train_dataset)
        found.score_captions(rows.captions, facts, self._scoring_tokenizer, training)

    def _deciding_metric(self) -> str:
        return "eval_" + (self.args.metric_for_best_model or self._full_name("cider_d")).removeprefix("eval_")

    def train(
        self, resume_from_checkpoint: str | Path | bool | None = None, trial: Any = None, **kwargs: Any
    ) -> TrainOutput:
        validates_at_start = self.args.eval_on_start
        if resume_from_checkpoint or self.args.resume_from_checkpoint:
            self.args.eval_on_start = False  # A resumed run has that validation behind it.
        try:
            return super().train(resume_from_checkpoint, trial, **kwargs)
        finally:
            self.args.eval_on_start = validates_at_start

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Only the validations that training has scheduled can pick the model."""
        is_due = self.control.should_evaluate or (self.args.eval_on_start and self.state.global_step == 0)
        if not (self.is_in_train and is_due and eval_dataset is None and metric_key_prefix == "eval"):
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)
        earlier = self._best.summary.get("metrics")
        if self._chosen_metric and earlier and self._chosen_metric not in earlier:
            # The checkpoint is of an earlier release, and its best weights must compete by the score that chose them.
            went_by = CIDER_AND_ROUGE if earlier.get(CIDER_AND_ROUGE) == self._best.value else "cider_d"
            self.args.metric_for_best_model = self._full_name(went_by)
        self._validations = {}
        metrics = super().evaluate(ignore_keys=ignore_keys)
        self._remember_if_best()
        return metrics

    def _remember_if_best(self) -> None:
        scores = {
            f"{prefix}_{name}": (value, found)
            for prefix, found in self._validations.items()
            for name, value in found.metrics.items()
        }
        if (name := self._deciding_metric()) not in scores:
            offered = ", ".join(name.removeprefix("eval_") for name in scores)
            raise ValueError(
                f"metric_for_best_model is {name.removeprefix('eval_')!r}, but validation gives {offered}."
            )
        (value, found), keep = scores[name], self.args.keep_best_model
        if found.object_logits is not None and found.objects_present is not None:
            line = object_calibration(found.object_logits, found.objects_present)
            self.captioner.object_classifier.calibration.copy_(line)
        value = -value if self.args.greater_is_better is False else value
        best = self._best.value
        if not keep or best is None or value > best or (value == best and len(found.captions) < FEW_INPUTS):
            summary = validation_summary(self.state.global_step, found, self._best.summary)
            self._best = BestModel(value, summary, self.captioner.trained_weights() if keep else {})

    def hyperparameter_search(
        self,
        hp_space: Callable[..., dict[str, Any]] | None = None,
        compute_objective: Callable[[dict[str, float]], float] | None = None,
        n_trials: int = 20,
        direction: str | list[str] | None = None,
        *others: Any,
        **options: Any,
    ) -> Any:
        """By default it seeks the best `metric_for_best_model`. `Trainer` would minimise the sum of all figures."""
        rises = compute_objective is None and self.args.greater_is_better is not False
        objective = compute_objective or (lambda metrics: metrics[self._deciding_metric()])
        direction = direction or ("maximize" if rises else "minimize")
        return super().hyperparameter_search(hp_space, objective, n_trials, direction, *others, **options)

"""Cross-entropy training, and what the other objectives inherit from it: batches, validation and the record."""

import logging
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, PrinterCallback, ProgressCallback
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, TrainOutput

from caption_metrics.tokenizers import suggest_tokenizer
from trainers.adapters.base import Adapter
from trainers.adapters.rows import Batch, Examples, Rows, already_batched, require_columns, with_captions
from trainers.adapting import adapter_for
from trainers.arguments import CaptionTrainingArguments
from trainers.callbacks import Progress
from trainers.resumable import ResumableTrainer
from trainers.stage_record import stage_record, validation_summary
from trainers.validation import FEW_INPUTS, validate, validation_loader

logger = logging.getLogger(__name__)


class CaptionTrainer(ResumableTrainer):
    """Trains a captioner with cross-entropy (XE). Validation CIDEr-D picks the model that `train` ends with.

    Args:
        model: A captioner of this package or of transformers, the folder or Hub id of one, or a `StockCaptioner`.
        args: By default, the defaults of the trainer's arguments class.
        train_dataset, eval_dataset: Splits from `dataset_scripts.load_captions`. A frozen backbone's features are
            computed on first use, and cached.
        processing_class: By default, the processor that the model was made or saved with.

    Other keyword arguments, such as `callbacks` and `optimizers`, are those of `transformers.Trainer`.
    `compute_metrics` gets the captions as `predictions`, and each input's references as `label_ids`.
    """

    args: CaptionTrainingArguments
    arguments_class: type[CaptionTrainingArguments] = CaptionTrainingArguments
    objective = "xe"

    def __init__(
        self,
        model: PreTrainedModel | Adapter | str | Path,
        args: CaptionTrainingArguments | None = None,
        *,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | None = None,
        processing_class: Any = None,
        **kwargs: Any,
    ) -> None:
        args = self._checked(args, eval_dataset, kwargs)
        self.adapter = adapter = adapter_for(model, processing_class)
        args.use_defaults_for(adapter.start)
        if train_dataset is not None:
            train_dataset = with_captions(train_dataset, "training")
        if eval_dataset is not None:
            eval_dataset = with_captions(eval_dataset, "validation")
        self.record = adapter.record()
        self._notes: list[dict[str, Any]] = []
        super().__init__(adapter.model, args, already_batched, train_dataset, eval_dataset, adapter.processor, **kwargs)
        self.loss_is_scaled_for_ga = True
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        self.add_callback(Progress(self.objective))

    def _checked(self, args: Any, eval_dataset: Dataset | None, others: dict[str, Any]) -> CaptionTrainingArguments:
        args = self.arguments_class(output_dir=self.objective) if args is None else args
        if not isinstance(args, self.arguments_class):
            raise ValueError(f"{type(self).__name__} takes {self.arguments_class.__name__}, not {type(args).__name__}.")
        if refused := others.keys() & {"data_collator", "compute_loss_func", "model_init"}:
            raise ValueError(f"{type(self).__name__} does not take {min(refused)}: it forms its own batches and loss.")
        if eval_dataset is None and args.eval_strategy != "no":
            logger.warning("There is no eval_dataset, so training ends with its last weights, not its best.")
            args.eval_strategy = type(args.eval_strategy)("no")
        if args.eval_strategy == "no":
            args.eval_on_start = False
        if args.n_gpu > 1:
            logger.warning("One of %d GPUs is used. Start with `accelerate launch` to use them all.", args.n_gpu)
            args._n_gpu = 1
        return args

    @cached_property
    def _training_rows(self) -> Rows:
        if self.train_dataset is None:
            raise ValueError("Training needs a train_dataset.")
        return self.adapter.encode(self.train_dataset)

    @cached_property
    def _validation_rows(self) -> Rows:
        if self.eval_dataset is None:
            raise ValueError("Evaluation needs an eval_dataset.")
        return self.adapter.encode(self.eval_dataset)

    @cached_property
    def _training_captions(self) -> list[str]:
        return [caption for captions in self._training_rows.captions for caption in captions]

    @cached_property
    def _scoring_tokenizer(self) -> str:
        dataset = self.eval_dataset if self.train_dataset is None else self.train_dataset
        if self.args.scoring_tokenizer != "auto" or dataset is None:
            return self.args.scoring_tokenizer
        return suggest_tokenizer([caption for captions in dataset["captions"][:] for caption in captions])

    def get_train_dataloader(self) -> DataLoader:
        self.adapter.prepare_for(self._training_rows)
        if self.is_world_process_zero() and not self.record["stages"] and "start" not in self.record:
            self._training_rows.report_lost_text()
        return self._get_dataloader(
            self._training_examples(), "Training", self._train_batch_size, self._get_train_sampler, is_training=True
        )

    def _training_examples(self) -> Examples:
        return Examples(self._training_rows, self.args.captions_per_example)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            optimizer = super().create_optimizer(model)
            backbone = set(self.adapter.backbone_parameters())
            rate = self.args.backbone_learning_rate
            for group in list(optimizer.param_groups):
                if moved := [weight for weight in group["params"] if weight in backbone]:
                    group["params"] = [weight for weight in group["params"] if weight not in backbone]
                    optimizer.add_param_group(
                        {**group, "params": moved, "lr": group["lr"] / 10 if rate is None else rate}
                    )
        return self.optimizer

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        """Also returns a process's mean share of the step's weight, so that split batches equal one large one."""
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        weight = torch.tensor(float(sum(map(self._weight_in_step, batches))), device=device)
        return batches, self.accelerator.reduce(weight, "mean")

    def _weight_in_step(self, batch: Batch) -> int:
        return batch["captions"]

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        share = 1 if num_items_in_batch is None else self._weight_in_step(inputs) / num_items_in_batch
        return share * self._batch_loss(model, inputs)

    def _batch_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        output = self.adapter.forward(model, batch["inputs"], batch["targets"], None, self.args.label_smoothing_factor)
        if self.adapter.has_extra_tasks:
            self._note(**{name: part.detach() for name, part in output.items() if name.endswith("_loss")})
        return output.loss

    def _note(self, **figures: Tensor | float) -> None:
        """Keeps figures of this batch, whose means the next log shows."""
        if self.args.logging_strategy != "no":
            self._notes.append(figures)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._notes:
            own = torch.tensor([[float(figure) for figure in note.values()] for note in self._notes]).mean(0)
            means = self.accelerator.reduce(own.to(self.args.device), "mean")
            logs.update(zip(self._notes[0], means.tolist(), strict=True))
            self._notes = []
        super().log(logs, start_time)

    def get_eval_dataloader(self, eval_dataset: Dataset | None = None) -> DataLoader:
        if eval_dataset is None or eval_dataset is self.eval_dataset:
            return self._validation_loader(self._validation_rows)
        return self.get_test_dataloader(with_captions(eval_dataset, "evaluation"))

    def get_test_dataloader(self, test_dataset: Dataset) -> DataLoader:
        require_columns(test_dataset, "test")
        return self._validation_loader(self.adapter.encode(test_dataset))

    def _validation_loader(self, rows: Rows) -> DataLoader:
        return validation_loader(rows, self.args.per_device_eval_batch_size, self.args.dataloader_num_workers)

    def evaluation_loop(
        self, dataloader: DataLoader, description: str, metric_key_prefix: str = "eval", **_: Any
    ) -> EvalLoopOutput:
        references = dataloader.dataset.rows.captions  # type: ignore[attr-defined]
        training = self.train_dataset["captions"][:] if self.train_dataset and len(references) < FEW_INPUTS else None
        self._validation = found = validate(self.adapter, dataloader)
        if all(references):
            found.score_captions(references, self._scoring_tokenizer, training)
            if self.compute_metrics is not None:
                found.metrics.update(self.compute_metrics(EvalPrediction(found.captions, references)))
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in found.metrics.items()}
        return EvalLoopOutput(found.captions, references, metrics, len(references))

    def _evaluate(self, trial: Any, ignore_keys_for_eval: list[str] | None, skip_scheduler: bool = False) -> dict:
        """Validates during training, and remembers the model if it is the best so far."""
        if skip_scheduler and self.state.global_step > 0:
            return {}  # This is the validation at the start, which a resumed run has behind it.
        metrics = super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler)
        found, keep = self._validation, self.args.keep_best_model
        if found.object_logits is not None and found.objects_present is not None:
            self.adapter.calibrate_objects(found.object_logits, found.objects_present)
        name = (self.args.metric_for_best_model or "cider_d").removeprefix("eval_")
        if name not in found.metrics:
            raise ValueError(f"metric_for_best_model is {name!r}, but validation gives {', '.join(found.metrics)}.")
        value = -found.metrics[name] if self.args.greater_is_better is False else found.metrics[name]
        if not keep or self._best.is_beaten_by(value, ties_too=len(found.captions) < FEW_INPUTS):
            summary = validation_summary(self.state.global_step, found, self._validation_rows.ids, self._best.summary)
            self._best.replace(value, summary, self.model if keep else None)
        return metrics

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, **kwargs: Any) -> TrainOutput:
        output = super().train(resume_from_checkpoint, **kwargs)
        self._restore_best()
        self.model.eval()
        if self._best.weights and self.is_world_process_zero():
            step, value = self._best.summary["step"], self._best.summary["metrics"]["cider_d"]
            logger.info(
                "%s keeps the model of step %d, with validation CIDEr-D %.1f.", self.objective.upper(), step, value
            )
        stage = stage_record(self.objective, self.args, self.state, self.train_dataset, self._best.summary)
        stage["settings"].update(self._own_settings())
        self.record = {**self.record, "model": self.adapter.facts(), "stages": [*self.record["stages"], stage]}
        self.adapter.attach_record(self.record)
        if self.args.push_to_hub:
            self.save_model()
        return output

    def _restore_best(self) -> None:
        self._best.restore(self.model)

    def _own_settings(self) -> dict[str, Any]:
        return {}

    def create_model_card(self, **_: Any) -> None:
        """Saves the model folder, of which the card is a part."""
        self._save()

    def push_to_hub(
        self, commit_message: str | None = None, token: str | None = None, revision: str | None = None, **options: Any
    ) -> Any:
        """Uploads the model folder, and no checkpoint. Other `options` are those of the model's `push_to_hub`."""
        if not self.is_world_process_zero():
            return None
        options.pop("blocking", None)
        return self.adapter.push(
            self.args.hub_model_id or Path(self.args.output_dir).resolve().name,
            commit_message=commit_message,
            token=token or self.args.hub_token,
            revision=revision or self.args.hub_revision,
            **{"private": self.args.hub_private_repo, **options},
        )

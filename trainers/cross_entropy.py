"""Cross-entropy training, and what the other objectives inherit from it: models, batches and the record."""

import logging
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, PrinterCallback, ProgressCallback, TrainingArguments, set_seed
from transformers.trainer_utils import TrainOutput

from caption_common.options import refuse_names_of_trl
from dataset_scripts.fingerprints import Use, prints_of
from dataset_scripts.schema import as_targets
from model_cards.record import attach_record, record_of
from modeling_captioning.devices import advising
from trainers.arguments import CaptionTrainingArguments, refuse_unsupported, values_of
from trainers.calibration import calibrate
from trainers.callbacks import Progress
from trainers.likely_words import WordLessons
from trainers.loading import as_captioner
from trainers.preparing import attach_seen, prepare_for_training, seen_by
from trainers.rows import Batch, Examples, Rows, already_batched, with_captions, workers_for
from trainers.splitting import TRAINING_ADVICE
from trainers.stage_record import against_copying, copied_captions, stage_record
from trainers.validating import ValidatingTrainer
from trainers.validation import Validation

logger = logging.getLogger(__name__)


class CaptionTrainer(ValidatingTrainer):
    """Trains a captioner with cross-entropy (XE). Validation picks the model that `train` ends with.

    Args:
        model: A captioner of this package or of transformers, the folder or Hub id of one, or a `StockCaptioner`.
        args: By default, the defaults of the trainer's arguments class. Plain `TrainingArguments` keep their own.
        train_dataset, eval_dataset: Splits from `captioner.load_captions`. A frozen backbone's features are
            computed on first use, and cached. Of a dict of validation sets, the first picks the model, unless
            `metric_for_best_model` names another.
        processing_class: By default, the processor that the model was made or saved with.

    Other keyword arguments, such as `model_init`, `callbacks` and `optimizers`, are those of `transformers.Trainer`.
    `compute_metrics` gets the captions as `predictions`, and each input's references as `label_ids`.

    Example:
        >>> data = load_captions("my-photos")
        >>> args = CaptionTrainingArguments("my-captioner", num_train_epochs=4)
        >>> trainer = CaptionTrainer(model, args, train_dataset=data["train"], eval_dataset=data["validation"])
        >>> trainer.train()
        >>> trainer.save_model()
    """

    args: CaptionTrainingArguments
    arguments_class: type[CaptionTrainingArguments] = CaptionTrainingArguments
    objective = "xe"
    calibrates = True  # Whether `train` ends by fitting the model's confidence to the validation captions.
    learns_from_inputs = True
    reports_lost_text = True
    word_lessons: WordLessons | None = None  # If set, the model's classifier of likely words is fitted anew.

    def __init__(
        self,
        model: PreTrainedModel | str | Path | None = None,
        args: TrainingArguments | None = None,
        *,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | dict[str, Dataset] | None = None,
        processing_class: Any = None,
        model_init: Callable[..., Any] | None = None,
        **kwargs: Any,
    ) -> None:
        args = self._checked(args, eval_dataset, kwargs)
        if (model is None) == (model_init is None):
            raise ValueError(f"{type(self).__name__} needs either a model or a model_init.")
        self.model_init, self._given_processor = model_init, processing_class
        if model_init is None:
            self._adopt(model)
        else:
            set_seed(args.seed)
            self.call_model_init()
        captioner = self.captioner
        args.use_defaults_for(captioner.starting_point)
        if args.use_liger_kernel:
            captioner.use_liger_kernel(args.liger_kernel_config)
            args.use_liger_kernel = False  # `Trainer` would look for the layers in the wrong module.
        if args.push_to_hub:
            captioner.require_pushable()
        if train_dataset is not None:
            train_dataset = self._learnt_from(train_dataset, args)
        self._notes: list[dict[str, Any]] = []
        with advising("Training", TRAINING_ADVICE):
            super().__init__(
                captioner, args, already_batched, train_dataset, eval_dataset, captioner.processor, **kwargs
            )
        self.model_init = model_init
        self.loss_is_scaled_for_ga = True
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        self.add_callback(Progress(self.objective))

    def _learnt_from(self, dataset: Dataset, args: CaptionTrainingArguments) -> Dataset:
        return with_captions(dataset, "training", or_by_model=True)

    def _adopt(self, model: Any) -> None:
        self.captioner = as_captioner(model, self._given_processor)
        self.captioner.require_trainable()
        self.record, self._seen_before = record_of(self.captioner), seen_by(self.captioner)
        for name in [name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)]:
            delattr(self, name)  # It was computed for the last model.

    def call_model_init(self, trial: Any = None) -> nn.Module:
        self._adopt(super().call_model_init(trial))
        return self.captioner

    def _checked(self, args: Any, eval_dataset: Any, others: dict[str, Any]) -> CaptionTrainingArguments:
        args = self.arguments_class(output_dir=self.objective) if args is None else args
        if isinstance(args, TrainingArguments) and not isinstance(args, CaptionTrainingArguments):
            args = self.arguments_class(**values_of(args))
        if not isinstance(args, self.arguments_class):
            raise ValueError(f"{type(self).__name__} takes {self.arguments_class.__name__}, not {type(args).__name__}.")
        refuse_unsupported(args)
        refuse_names_of_trl(others)
        managed = ("data_collator", "compute_loss_func", "preprocess_logits_for_metrics")
        if refused := [name for name in managed if others.pop(name, None) is not None]:
            raise ValueError(f"{type(self).__name__} does not take {refused[0]}: it forms its own batches and loss.")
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
        return Rows(as_targets(self.train_dataset), self.captioner)

    @cached_property
    def _training_captions(self) -> list[str]:
        return [caption for captions in self._training_rows.captions for caption in captions]

    def get_train_dataloader(self) -> DataLoader:
        prepare_for_training(self.captioner, self._training_rows)
        self._remember_inputs(has_stepped=True)  # Now, since a checkpoint is a model too.
        if most := self.captioner.captions_at_once():
            self._limit.size = max(1, most // getattr(self.args, "num_samples", self.args.captions_per_example))
        if self.is_world_process_zero() and self.reports_lost_text:
            self._training_rows.report_lost_text()
        if self.args.chooses_workers:
            self.args.dataloader_num_workers = workers_for(self._training_rows, self.args.device)
        self._examples, self._is_first_step = self._training_examples(), True
        return self._get_dataloader(
            self._examples, "Training", self._train_batch_size, self._get_train_sampler, is_training=True
        )

    def _training_examples(self) -> Examples:
        return Examples(self._training_rows, self.args.captions_per_example)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            optimizer = super().create_optimizer(model)
            backbone, rate = set(self.captioner.backbone_parameters()), self.args.backbone_learning_rate
            for group in list(optimizer.param_groups):
                if moved := [weight for weight in group["params"] if weight in backbone]:
                    group["params"] = [weight for weight in group["params"] if weight not in backbone]
                    optimizer.add_param_group(
                        {**group, "params": moved, "lr": group["lr"] / 10 if rate is None else rate}
                    )
        return self.optimizer

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        """Also returns a process's mean share of the step's weight, so that split batches equal one large one."""
        if self._is_first_step and self.learns_from_inputs and self.word_lessons:
            self.word_lessons.teach(self._training_rows)  # After the validation of the start, which so stays the start.
        self._is_first_step = False
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        weight = torch.tensor(float(sum(map(self._weight_in_step, batches))), device=device)
        return batches, self.accelerator.reduce(weight, "mean") if self.args.average_tokens_across_devices else weight

    def _weight_in_step(self, batch: Batch) -> int:
        return batch["captions"]

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        share = 1 if num_items_in_batch is None else self._weight_in_step(inputs) / num_items_in_batch
        return share * self._batch_loss(model, inputs)

    def _batch_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        output = model(**batch["inputs"], **batch["targets"], label_smoothing=self.args.label_smoothing_factor)
        if self.captioner.task_names():
            self._note(**{name: part.detach() for name, part in output.items() if name.endswith("_loss")})
        return output.loss

    def _note(self, **figures: Tensor | float) -> None:
        """Keeps figures of this batch, whose means the next log shows."""
        if self.args.logging_strategy != "no":
            self._notes.append(figures)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._notes:
            local = torch.tensor([[float(figure) for figure in note.values()] for note in self._notes]).nanmean(0)
            means = self.accelerator.reduce(local.to(self.args.device), "mean")
            logs.update(zip(self._notes[0], means.tolist(), strict=True))
            self._notes = []
        super().log(logs, start_time)

    def train(
        self, resume_from_checkpoint: str | Path | bool | None = None, trial: Any = None, **kwargs: Any
    ) -> TrainOutput:
        with advising("Training", TRAINING_ADVICE):
            output = super().train(resume_from_checkpoint, trial, **kwargs)
        self._restore_best()
        self._remember_inputs(has_stepped=self._best.summary.get("step") != 0)
        self.model.eval()
        summary = self._best.summary
        if self.calibrates and summary:
            validation = next(iter(self._validation_rows.values()))
            calibrate(self._training_rows, validation, self._scoring_tokenizer)
            summary = self._against_copying(summary, validation)
        objective = type(self).objective  # A hyperparameter search keeps its score under the same name.
        if self._best.weights and self.is_world_process_zero():
            step, scores = self._best.summary["step"], self._best.summary["metrics"]
            news = "%s keeps the model of step %d, with validation CIDEr-D %.1f and ROUGE-L %.1f."
            logger.info(news, objective.upper(), step, scores["cider_d"], scores["rouge_l"])
        stage = stage_record(objective, self.args, self.state, self.train_dataset, summary)
        stage["settings"].update(self._own_settings())
        self.record = {**self.record, "model": self.captioner.card_entries(), "stages": [*self.record["stages"], stage]}
        attach_record(self.captioner, self.record)
        self._seen_before = seen_by(self.captioner)
        if self.args.push_to_hub and trial is None:
            self.save_model()
        return output

    def _against_copying(self, summary: dict[str, Any], validation: Rows) -> dict[str, Any]:
        # The summary may be of another validation set, or of a checkpoint that kept no input's score.
        if not (self.learns_from_inputs and self._training_captions) or len(summary.get("item_scores", ())) != len(
            validation
        ):
            return summary
        read = self.state.global_step * self.args.train_batch_size * self.args.gradient_accumulation_steps
        copied = Validation(copied_captions(self.train_dataset, self._training_rows, validation, read))
        self._score_validation(copied, validation)
        return against_copying(summary, copied)

    def _remember_inputs(self, has_stepped: bool) -> None:
        seen = self._seen_before
        if self.learns_from_inputs:
            seen = seen.after_training(self.train_dataset, has_stepped)
        if self.args.eval_strategy != "no":
            seen = seen.with_more(prints_of(*(rows.dataset for rows in self._validation_rows.values())), Use.VALIDATION)
        attach_seen(self.captioner, seen)

    def _restore_best(self) -> None:
        self.captioner.load_trained_weights(self._best.weights)

    def _own_settings(self) -> dict[str, Any]:
        return {}

    def create_model_card(self, **_: Any) -> None:
        """Saves the model folder, of which the card is a part."""
        self._write_model()

    def push_to_hub(
        self, commit_message: str | None = None, token: str | None = None, revision: str | None = None, **options: Any
    ) -> Any:
        """Uploads the model folder, and no checkpoint. Other `options` are those of the model's `push_to_hub`."""
        if not self.is_world_process_zero():
            return None
        options.pop("blocking", None)
        return self.captioner.push_to_hub(
            self.args.hub_model_id or Path(self.args.output_dir).resolve().name,
            commit_message=commit_message,
            token=token or self.args.hub_token,
            revision=revision or self.args.hub_revision,
            **{"private": self.args.hub_private_repo, **options},
        )

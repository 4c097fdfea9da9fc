"""A trainer that accumulates gradients over parts of a batch, if the whole does not fit in memory."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from modeling_captioning.pipeline_captioning import BatchLimit, ShortOfMemoryError, is_shortage
from trainers.resumable import ResumableTrainer
from trainers.rows import Batch, Examples

TRAINING_ADVICE = (
    "Free the device, or add --bf16 or --activation-checkpointing. For a model of transformers, add --lora-rank 8 "
    "--frozen-weights 4bit; for one of ours, --no-train-backbone."
)


class SplittingTrainer(ResumableTrainer):
    """A loss must be its batch's share of the whole step's, so that parts add up to the same update."""

    _examples: Examples

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._limit = BatchLimit("Training", TRAINING_ADVICE)
        self._done_in_step: list[Batch] = []
        self._needs_rehearsal = self.args.world_size > 1 and not self.args.ddp_static_graph

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        self._done_in_step = []
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        if self._needs_rehearsal:
            # A pass that joins the gradients of several processes cannot be taken back, so first find what fits.
            self._needs_rehearsal = False
            self._fitted_step(model, inputs, num_items_in_batch, joins=False)
            self._start_step_again(model)
        loss = self._fitted_step(model, inputs, num_items_in_batch, joins=self.accelerator.sync_gradients)
        self._done_in_step.append(inputs)
        return loss

    def _fitted_step(self, model: nn.Module, batch: Batch, weight: Any, joins: bool) -> Tensor:
        batches = [batch]
        while True:
            parts = [(whole, part) for whole in batches for part in self._parts(whole)]
            losses = []
            for number, (whole, part) in enumerate(parts, start=1):
                loss = self._pass(model, self._examples.part_of(whole, part), weight, joins and number == len(parts))
                if loss is None:
                    break
                losses += [loss] if whole is batch else []
            else:
                return sum(losses[1:], losses[0])
            # A backward pass that broke off has left some gradients, mixed with those of the step's earlier batches.
            self._start_step_again(model)
            self._limit.lower(len(part))
            batches = [*self._done_in_step, batch]

    def _parts(self, batch: Batch) -> list[list[int]]:
        indices = batch["examples"]
        size = self._limit.size or len(indices)
        return [indices[start : start + size] for start in range(0, len(indices), size)]

    def _pass(self, model: nn.Module, batch: Batch, weight: Any, joins: bool) -> Tensor | None:
        """None if memory ran out."""
        try:
            with nullcontext() if joins else self.accelerator.no_sync(model):
                return super().training_step(model, batch, weight)
        except RuntimeError as error:
            if not is_shortage(error):
                raise
            if joins and self.args.world_size > 1:
                raise ShortOfMemoryError(
                    "One of several processes ran out of memory while they joined their gradients. Start again with "
                    f"--gradient-accumulation-steps {2 * self.args.gradient_accumulation_steps}, at the same "
                    "--batch-size."
                ) from None
            return None

    def _start_step_again(self, model: nn.Module) -> None:
        model.zero_grad()
        self._passes = (self.state.global_step, 0)

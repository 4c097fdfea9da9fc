"""What passes between a model and the decoding loops."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class DecoderState:
    """The state of several captions in the making.

    `context` is what the steps only read. It has a row per input, and is never copied. `memory` is what they change,
    and has a row per caption. Each input has `width` slots for captions, and `slots` says which one a row fills, so
    that finished rows can be dropped.
    """

    context: Tensors
    memory: Tensors
    slots: Tensor
    input_count: int
    width: int = 1

    @property
    def inputs(self) -> Tensor:
        """The row of `context` that each caption belongs to."""
        return self.slots // self.width

    def per_caption(self, name: str) -> Tensor:
        """A small part of the context, with a row for each caption."""
        return self.context[name].index_select(0, self.inputs)

    def group_by_input(self, rows: Tensor) -> Tensor:
        """(captions, ...) to (inputs, width, ...), which meets a large part of the context without copying it."""
        by_slot = rows.new_zeros(self.input_count * self.width, *rows.shape[1:]).index_copy(0, self.slots, rows)
        return by_slot.unflatten(0, (self.input_count, self.width))

    def ungroup(self, grouped: Tensor) -> Tensor:
        return grouped.flatten(0, 1).index_select(0, self.slots)

    def remember(self, **memory: Tensor) -> Self:
        return replace(self, memory={**self.memory, **memory})

    def fan_out(self, width: int) -> Self:
        """Gives each input of a first state `width` captions."""
        memory = {name: part.repeat_interleave(width, dim=0) for name, part in self.memory.items()}
        slots = torch.arange(self.input_count * width, device=self.slots.device)
        return replace(self, memory=memory, slots=slots, width=width)

    def keep(self, rows: Tensor | slice) -> Self:
        return replace(self.inherit(rows), slots=self.slots[rows])

    def inherit(self, parents: Tensor | slice) -> Self:
        """Each caption takes over the memory of another caption of its input."""
        return replace(self, memory={name: part[parents] for name, part in self.memory.items()})


class Step(NamedTuple):
    word_logits: Tensor  # (captions, vocabulary), float32
    tag_logits: Tensor | None  # (captions, tags)
    state: DecoderState


class StepwiseModel(Protocol):
    config: PreTrainedConfig

    def step(self, state: DecoderState, words: Tensor, tags: Tensor | None) -> Step:
        """Reads each caption's last word and tag; `tags` is None at the start, and in a model without tags."""

    def choose_tags(self, tag_logits: Tensor, words: Tensor) -> Tensor:
        """The tag that is fed back with each chosen word."""


class Decoded(NamedTuple):
    """Captions without their start token, padded after their end token."""

    words: Tensor  # (inputs, captions, steps)
    tags: Tensor | None  # like words
    scores: Tensor  # (inputs, captions): log-probabilities, after the length penalty if beam search found them

    def chosen(self, order: Tensor, scores: Tensor) -> "Decoded":
        """The captions at the places `order`, (inputs, count), with new scores."""
        rows = torch.arange(len(order), device=order.device)[:, None]
        return Decoded(self.words[rows, order], None if self.tags is None else self.tags[rows, order], scores)

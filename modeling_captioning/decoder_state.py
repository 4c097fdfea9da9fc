"""What passes between a model and the decoding loops."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from .linear_layers import LoopLinear

# What a step gives its output layers: tensors with a row per caption, the hidden state first.
Readout = tuple[Tensor, ...]


@dataclass(frozen=True)
class DecoderState:
    """The state of several captions in the making.

    `context` has a row per input and is never copied. `memory` has a row per caption. Each input has `width` slots
    for captions, and `slots` says which one a row fills, so that finished rows can be dropped. `layers` holds the
    linear layers that each step applies.
    """

    layers: dict[str, LoopLinear]
    context: tuple[Tensor, ...]
    memory: tuple[Tensor, ...]
    slots: Tensor
    width: int = 1

    @classmethod
    def first(
        cls, layers: dict[str, LoopLinear], context: tuple[Tensor, ...], memory: tuple[Tensor, ...]
    ) -> "DecoderState":
        return cls(layers, context, memory, torch.arange(len(memory[0]), device=memory[0].device))

    @property
    def inputs(self) -> Tensor:
        """The row of `context` that each caption belongs to."""
        return self.slots // self.width

    def fan_out(self, width: int) -> "DecoderState":
        """Gives each input of a first state `width` captions."""
        memory = tuple(part.repeat_interleave(width, dim=0) for part in self.memory)
        return DecoderState(
            self.layers, self.context, memory, torch.arange(len(memory[0]), device=self.slots.device), width
        )

    def keep(self, rows: Tensor | slice) -> "DecoderState":
        return replace(self, memory=tuple(part[rows] for part in self.memory), slots=self.slots[rows])

    def inherit(self, parents: Tensor) -> "DecoderState":
        """Each caption takes over the memory of another caption of its input."""
        return replace(self, memory=tuple(part[parents] for part in self.memory))


class Step(NamedTuple):
    word_logits: Tensor  # (captions, vocabulary), float32
    tag_logits: Tensor | None  # (captions, tags)
    state: DecoderState


class StepwiseModel(Protocol):
    config: PreTrainedConfig

    def step(self, state: DecoderState, words: Tensor, tags: Tensor | None) -> Step:
        """Reads each caption's last word and tag; `tags` is None at the start, and in a model without tags."""


class Decoded(NamedTuple):
    """Captions without their start token, padded after their end token."""

    words: Tensor  # (inputs, captions, steps)
    tags: Tensor | None  # like words
    scores: Tensor  # (inputs, captions): log-probabilities, after the length penalty if beam search found them

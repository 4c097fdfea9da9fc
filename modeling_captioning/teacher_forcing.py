"""Runs a decoder over captions that are given: labels, or samples to replay."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .decoding_state import DecoderState, Tensors
from .layers_linear import loop_over_steps
from .processing_captioning import IGNORED


def is_present(model: Any, words: Tensor) -> Tensor:
    return (words != IGNORED) & (words != model.config.pad_token_id)


def read_captions(model: Any, state: DecoderState, *groups: tuple[Tensor | None, Tensor | None]) -> list[Tensors]:
    """Reads groups of words and their tags, each (inputs, captions, steps), in one pass from a first state.

    Returns a readout for each group that has words, with a row for each step that `is_present`.
    """
    given = [
        torch.stack([words, torch.full_like(words, IGNORED) if tags is None else tags])
        for words, tags in groups
        if words is not None
    ]
    steps = max(group.shape[-1] for group in given)
    targets = torch.cat([functional.pad(group, (0, steps - group.shape[-1]), value=IGNORED) for group in given], 2)
    present = is_present(model, targets[0])
    # Each step reads the word and the tag of the step before.
    words, tags = functional.pad(targets[..., :-1], (1, 0), value=IGNORED).flatten(1, 2)
    words = words.masked_fill(words == IGNORED, model.config.pad_token_id)
    words[:, 0] = model.config.bos_token_id
    readout = model.unroll(state.fan_out(present.shape[1]), words, tags, present.flatten(0, 1))
    if len(given) == 1:
        return [readout]
    row_of_step = present.flatten().cumsum(0).view_as(present).sub(1).masked_fill(~present, -1)
    rows = [part[part >= 0] for part in row_of_step.split([group.shape[2] for group in given], 1)]
    return [{name: part.index_select(0, own) for name, part in readout.items()} for own in rows]


def unroll_stepwise(model: Any, state: DecoderState, words: Tensor, tags: Tensor, present: Tensor) -> Tensors:
    """Lines the captions up longest first, so that each step works on the first rows and never on padding."""
    order = present.sum(1).argsort(descending=True, stable=True)
    counts = [count for count in present.sum(0).tolist() if count]
    places = torch.cat([order[:count] * present.shape[1] + step for step, count in enumerate(counts)])
    fed = model.feed(words.flatten()[places], tags.flatten()[places])
    state, readouts = state.keep(order), []
    with loop_over_steps():
        for part in fed.split(counts):
            readout, state = model.advance(state.keep(slice(len(part))), part)
            readouts.append(readout)
    by_caption = places.argsort()
    return {name: torch.cat([step[name] for step in readouts]).index_select(0, by_caption) for name in readouts[0]}

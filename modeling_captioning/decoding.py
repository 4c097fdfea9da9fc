"""Greedy decoding and sampling, for every model."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .decoding_state import Decoded, DecoderState, StepwiseModel
from .decoding_vocabulary import best_tokens, draw_tokens
from .layers_linear import loop_over_steps

# Takes the tokens so far, with the start token, and the next token's scores; returns new scores.
Constraints = Callable[[Tensor, Tensor], Tensor]


class Hooks(NamedTuple):
    """What a caller's own code needs of a search.

    Attributes:
        stopping: Takes the tokens so far and the last scores, and says of each row whether it is finished.
        keeps_rows: Whether finished rows stay in the batch, for code that knows an input by its row.
    """

    stopping: Constraints | None = None
    keeps_rows: bool = False


NO_HOOKS = Hooks()


@loop_over_steps()
def decode(
    model: StepwiseModel,
    state: DecoderState,
    max_steps: int,
    samples: int = 0,
    greedy: bool = False,
    constraints: Constraints | None = None,
    uniforms: Tensor | None = None,
    hooks: Hooks = NO_HOOKS,
) -> Decoded:
    """Writes, for each input of a first state, `samples` sampled captions and then, if asked, the greedy one.

    `uniforms` (captions, steps, 2) are the random numbers that decide the samples.
    """
    config, width, device = model.config, samples + greedy, state.slots.device
    state = state.fan_out(width)
    words = torch.full((len(state.slots), max_steps + 1), config.pad_token_id, device=device)
    words[:, 0] = config.bos_token_id
    tags: Tensor | None = None
    scores = torch.zeros(len(words), device=device)
    ended = torch.zeros(len(words), dtype=torch.bool, device=device)
    # Drawn ahead, so that a caption does not depend on when the others end.
    if samples and uniforms is None:
        uniforms = torch.rand(len(words), max_steps, 2, device=device)

    for position in range(max_steps):
        rows = state.slots
        last_tags = None if tags is None else tags[rows, position - 1]
        logits, tag_logits, state = model.step(state, words[rows, position], last_tags)
        if constraints is not None:
            logits = constraints(words[rows, : position + 1], logits)
        chosen, log_probs = _choose(
            logits, None if uniforms is None else uniforms[rows, position], rows % width >= samples if greedy else None
        )

        writing = ~ended[rows]
        words[rows, position + 1] = chosen.where(writing, config.pad_token_id)
        scores[rows] += log_probs.where(writing, 0)
        ended[rows] |= chosen == config.eos_token_id
        if hooks.stopping:
            ended[rows] |= hooks.stopping(words[rows, : position + 2], logits)
        if tag_logits is not None:
            tags = torch.zeros_like(words[:, 1:]) if tags is None else tags
            tags[rows, position] = model.choose_tags(tag_logits, chosen).where(writing, 0)

        if worth_pruning(position, device):
            unfinished = (~ended[rows]).nonzero()[:, 0]
            if len(unfinished) == 0:
                break
            if len(unfinished) < len(rows) and not hooks.keeps_rows:
                state = state.keep(unfinished)

    steps = position + 1
    return Decoded(
        words[:, 1 : steps + 1].unflatten(0, (-1, width)),
        None if tags is None else tags[:, :steps].unflatten(0, (-1, width)),
        scores.view(-1, width),
    )


def _choose(logits: Tensor, uniforms: Tensor | None, is_greedy: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's next token and its log-probability."""
    probabilities = logits.softmax(-1)
    chosen = best_tokens(logits, 1)[1][:, 0] if uniforms is None else draw_tokens(probabilities, uniforms)
    if uniforms is not None and is_greedy is not None:
        chosen = best_tokens(logits, 1)[1][:, 0].where(is_greedy, chosen)
    return chosen, probabilities.gather(1, chosen[:, None])[:, 0].log()


def worth_pruning(position: int, device: torch.device) -> bool:
    """Dropping finished captions makes the host wait for an accelerator, so there it is done now and then."""
    return device.type == "cpu" or position % 8 == 7

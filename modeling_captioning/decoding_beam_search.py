"""Batched beam search, for every model."""

import torch
from torch import Tensor

from .decoding import NO_HOOKS, Constraints, Hooks, worth_pruning
from .decoding_state import Decoded, DecoderState, StepwiseModel
from .decoding_vocabulary import best_tokens
from .layers_linear import loop_over_steps


@loop_over_steps()
def beam_search(
    model: StepwiseModel,
    state: DecoderState,
    max_steps: int,
    beams: int,
    returned: int = 1,
    length_penalty: float = 0.0,
    constraints: Constraints | None = None,
    hooks: Hooks = NO_HOOKS,
) -> Decoded:
    """The `returned` best captions of each input, by log-probability / tokens ** length_penalty.

    A caption ends when its end token is among a step's `beams` best continuations, or at `max_steps`. An input is
    done once no beam can overtake its ended captions. If fewer captions exist than are asked for, the rest are
    empty and score minus infinity.
    """
    config, count, device = model.config, len(state.slots), state.slots.device
    state = state.fan_out(beams)
    inputs = torch.arange(count, device=device)
    # Paths are (inputs, beams, start + steps, 2): words and tags side by side, so tags follow their beams.
    blank = torch.tensor([config.pad_token_id, 0], device=device)
    paths = blank.repeat(count, beams, max_steps + 1, 1)
    paths[:, :, 0, 0] = config.bos_token_id
    scores = torch.full((count, beams), -torch.inf, device=device)
    scores[:, 0] = 0
    best_paths = blank.repeat(count, returned, max_steps + 1, 1)
    best_scores = torch.full((count, returned), -torch.inf, device=device)
    has_tags = False

    for length in range(1, max_steps + 1):
        rows = paths.flatten(0, 1)
        logits, tag_logits, state = model.step(
            state, rows[:, length - 1, 0], rows[:, length - 1, 1] if has_tags else None
        )
        log_probs = logits.log_softmax(-1)
        if constraints is not None:
            log_probs = constraints(rows[:, :length, 0], log_probs)

        scores, parents, words = _continuations(scores, log_probs)
        paths = _pick(paths, parents)
        paths[:, :, length, 0] = words
        if tag_logits is not None:
            has_tags = True
            of_parents = tag_logits.unflatten(0, (-1, beams)).take_along_dim(parents[..., None], dim=1)
            paths[:, :, length, 1] = model.choose_tags(of_parents, words)
        ends = (words == config.eos_token_id) | (length == max_steps)
        if hooks.stopping:
            ends |= hooks.stopping(paths[:, :, : length + 1, 0].flatten(0, 1), log_probs).view_as(ends)

        ended_scores = (scores / length**length_penalty).where(ends, -torch.inf)[:, :beams]
        best_scores[inputs], order = torch.cat([best_scores[inputs], ended_scores], 1).topk(returned)
        best_paths[inputs] = _pick(torch.cat([best_paths[inputs], paths[:, :beams]], 1), order)

        scores, order = scores.masked_fill(ends, -torch.inf).topk(beams)
        paths = _pick(paths, order)
        first_rows = torch.arange(len(inputs), device=device)[:, None] * beams
        state = state.inherit((first_rows + parents.gather(1, order)).flatten())

        if worth_pruning(length - 1, device):
            best_possible = scores[:, 0] / max(max_steps**length_penalty, (length + 1) ** length_penalty)
            open_inputs = (best_possible > best_scores[inputs, -1]).nonzero()[:, 0]
            if len(open_inputs) == 0:
                break
            if len(open_inputs) < len(inputs) and not hooks.keeps_rows:
                inputs, scores, paths = inputs[open_inputs], scores[open_inputs], paths[open_inputs]
                state = state.keep((open_inputs[:, None] * beams + torch.arange(beams, device=device)).flatten())

    found = best_paths[:, :, 1 : length + 1].where(best_scores[..., None, None] > -torch.inf, blank)
    return Decoded(found[..., 0], found[..., 1] if has_tags else None, best_scores)


def with_word_bonus(candidates: Decoded, bonuses: Tensor, count: int) -> Decoded:
    """Each input's `count` best candidates, once each has gained the `bonuses` (inputs, vocabulary) of its tokens.

    A token counts once, however often it comes.
    """
    words = candidates.words  # (inputs, beams, steps)
    is_repeat = (words[..., :, None] == words[..., None, :]).tril(-1).any(-1)
    gained = bonuses.gather(1, words.flatten(1)).view_as(words).masked_fill(is_repeat, 0).sum(-1)
    scores, order = (candidates.scores + gained).topk(count)
    return candidates.chosen(order, scores)


def _continuations(scores: Tensor, log_probs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Scores, parent beams and words of each input's best continuations: enough that a full beam does not end."""
    count, beams = scores.shape
    per_beam = min(beams + 1, log_probs.shape[1])
    top, words = best_tokens(log_probs, per_beam)
    totals = (scores.view(-1, 1) + top).view(count, -1)
    totals, order = totals.topk(min(2 * beams, totals.shape[1]))
    return totals, order // per_beam, words.view(count, -1).gather(1, order)


def _pick(paths: Tensor, order: Tensor) -> Tensor:
    return paths.take_along_dim(order[:, :, None, None], dim=1)

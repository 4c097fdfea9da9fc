"""Greedy decoding, sampling and beam search, for any model that has a `step`.

A beam's score is its log-probability / tokens ** `length_penalty`, with the end token counted. Consensus picks the beam
with the highest mean CIDEr-D against `consensus_samples` samples, which are drawn with fixed numbers, so a picture
always gets the same caption. Sampling takes `temperature`, `top_k` and `top_p`, and cuts nothing off unless asked.

Every way takes `max_new_tokens`, `min_new_tokens`, `max_length`, `min_length`, `no_repeat_ngram_size`,
`repetition_penalty`, `suppress_tokens`, `bad_words_ids`, `non_final_tokens` (words that cannot end a caption),
`logits_processor` and `stopping_criteria`. Other settings are refused.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from transformers import (
    NoBadWordsLogitsProcessor,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    StoppingCriteriaList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from .layers import loop_over_steps

Tensors = dict[str, Tensor]


# Takes the tokens so far, with the start token, and the next token's scores; returns new scores.
Constraints = Callable[[Tensor, Tensor], Tensor]

# Label smoothing lends every word a little probability, and one such word derails the rest of a sample.
LEAST_SHARE_OF_BEST = 1e-3

BLOCK = 64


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


class Decoded(NamedTuple):
    """Captions without their start token, padded after their end token."""

    words: Tensor  # (inputs, captions, steps)
    tags: Tensor | None  # like words
    scores: Tensor  # (inputs, captions): log-probabilities, after the length penalty if beam search found them

    def best_by(self, scores: Tensor, count: int) -> "Decoded":
        """Each input's `count` captions with the highest of these new scores. Ties keep their order."""
        scores = scores.to(self.scores.device).masked_fill(self.scores == -torch.inf, -torch.inf)
        scores, order = scores.sort(descending=True, stable=True)
        chosen = torch.arange(len(order), device=order.device)[:, None], order[:, :count]
        return Decoded(self.words[chosen], None if self.tags is None else self.tags[chosen], scores[:, :count])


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
    model: Any,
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


def search(model: Any, state: DecoderState, options: dict[str, Any], count: int) -> Decoded:
    """`count` captions of each input, in the way that the options of decoding say."""
    steps, constraints = options["max_new_tokens"], _constraints(model, options, str(state.slots.device))
    stopping = StoppingCriteriaList(options["stopping_criteria"] or [])
    hooks = Hooks(stopping or None, keeps_rows=bool(stopping or options["logits_processor"]))
    if options["do_sample"]:
        return decode(model, state, steps, samples=count, constraints=constraints, hooks=hooks)
    if options["num_beams"] == 1:
        return decode(model, state, steps, greedy=True, constraints=constraints, hooks=hooks)
    return beam_search(model, state, steps, options["num_beams"], count, options["length_penalty"], constraints, hooks)


def _constraints(model: Any, options: dict[str, Any], device: str) -> Constraints:
    config = model.config
    never = torch.tensor([*config.banned_token_ids, *(options["suppress_tokens"] or [])], device=device)
    non_final = torch.tensor(options["non_final_tokens"] or [], dtype=torch.long, device=device)
    shortest = max(options["min_new_tokens"], options["min_length"] - 1)

    def ban(tokens: Tensor, scores: Tensor) -> Tensor:
        # In place: the rules of transformers for this would each copy all the scores at every step.
        if tokens.shape[1] <= shortest:
            scores[:, config.eos_token_id] = -torch.inf
        if len(non_final):
            scores[:, config.eos_token_id].masked_fill_(torch.isin(tokens[:, -1], non_final), -torch.inf)
        return scores.index_fill_(1, never, -torch.inf)

    rules: list[Constraints] = [ban]
    if options["no_repeat_ngram_size"]:
        rules.append(NoRepeatNGramLogitsProcessor(options["no_repeat_ngram_size"]))
    if options["repetition_penalty"] != 1:
        rules.append(RepetitionPenaltyLogitsProcessor(float(options["repetition_penalty"])))
    if options["bad_words_ids"]:
        bad_words = [list(map(int, word)) for word in options["bad_words_ids"]]
        rules.append(NoBadWordsLogitsProcessor(bad_words, config.eos_token_id))
    rules += options["logits_processor"] or []  # As in transformers, before those that shape sampling.
    if options["do_sample"]:
        if options["temperature"] != 1:
            rules.append(TemperatureLogitsWarper(float(options["temperature"])))
        if options["top_k"]:
            rules.append(TopKLogitsWarper(options["top_k"]))
        if options["top_p"] < 1:
            rules.append(TopPLogitsWarper(options["top_p"]))

    def apply_rules(tokens: Tensor, scores: Tensor) -> Tensor:
        for rule in rules:
            scores = rule(tokens, scores)
        return scores

    return apply_rules


def evenly_spread(samples: int, steps: int) -> Tensor:
    """The same numbers for every input, so that a caption depends on neither the random state nor its batch."""
    order = torch.rand(steps, 2, samples, generator=torch.Generator().manual_seed(0)).argsort(stable=True)
    return ((order + 0.5) / samples).permute(2, 0, 1)


def without_tail(logits: Tensor) -> Tensor:
    floor = logits.amax(1, keepdim=True) + torch.tensor(LEAST_SHARE_OF_BEST).log()
    return logits.masked_fill_(logits < floor, -torch.inf)


@loop_over_steps()
def beam_search(
    model: Any,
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
    done once no beam can overtake its ended captions, even if the model's `search_horizon` of further tokens were
    certain. If fewer captions exist than are asked for, the rest are empty and score minus infinity.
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

        longest = min(length + model.search_horizon, max_steps)
        may_win = scores[:, 0] / max(longest**length_penalty, (length + 1) ** length_penalty) > best_scores[inputs, -1]
        scores = scores.where(may_win[:, None], -torch.inf)  # So a caption does not depend on when rows are dropped.
        if worth_pruning(length - 1, device):
            open_inputs = may_win.nonzero()[:, 0]
            if len(open_inputs) == 0:
                break
            if len(open_inputs) < len(inputs) and not hooks.keeps_rows:
                inputs, scores, paths = inputs[open_inputs], scores[open_inputs], paths[open_inputs]
                state = state.keep((open_inputs[:, None] * beams + torch.arange(beams, device=device)).flatten())

    found = best_paths[:, :, 1 : length + 1].where(best_scores[..., None, None] > -torch.inf, blank)
    return Decoded(found[..., 0], found[..., 1] if has_tags else None, best_scores)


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


def best_tokens(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`scores.topk(count)` in two stages: first the block of tokens, then the token in it.

    On a CPU, torch's `max`, `topk` and `cumsum` visit one number at a time; `amax` and `sum` are vectorised.
    """
    if not scores.is_cpu or scores.shape[1] < 4 * BLOCK * count:
        return scores.topk(count)
    whole, rest = _blocks(scores)
    peaks = torch.cat([whole.amax(-1), *([rest.amax(-1, keepdim=True)] if rest.numel() else [])], 1)
    tokens = _tokens_of(peaks.topk(count).indices)
    values, places = _gather(scores, tokens, -torch.inf).topk(count)
    return values, tokens.gather(1, places).clamp_(max=scores.shape[1] - 1)


def draw_tokens(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """Samples a token per row by inverting the cumulative distribution; `uniforms` is (rows, 2), uniform in [0, 1)."""
    whole, rest = _blocks(probabilities)
    block = _invert(torch.cat([whole.sum(-1), rest.sum(-1, keepdim=True)], 1), uniforms[:, :1])
    tokens = _tokens_of(block)
    place = _invert(_gather(probabilities, tokens, 0.0), uniforms[:, 1:])
    return tokens.gather(1, place)[:, 0].clamp_(max=probabilities.shape[1] - 1)


def _invert(weights: Tensor, uniforms: Tensor) -> Tensor:
    cumulative = weights.cumsum(-1)
    # The target lies in (0, total], so the first place that reaches it has a weight above zero.
    return torch.searchsorted(cumulative, (1 - uniforms) * cumulative[:, -1:]).clamp_(max=weights.shape[1] - 1)


def _blocks(rows: Tensor) -> tuple[Tensor, Tensor]:
    count = rows.shape[1] // BLOCK
    return rows[:, : count * BLOCK].view(len(rows), count, BLOCK), rows[:, count * BLOCK :]


def _tokens_of(blocks: Tensor) -> Tensor:
    return (blocks[:, :, None] * BLOCK + torch.arange(BLOCK, device=blocks.device)).flatten(1)


def _gather(rows: Tensor, tokens: Tensor, beyond_the_end: float) -> Tensor:
    return rows.gather(1, tokens.clamp(max=rows.shape[1] - 1)).masked_fill_(tokens >= rows.shape[1], beyond_the_end)

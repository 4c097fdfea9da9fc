"""Consensus (minimum Bayes risk) decoding: of several captions, the one most like the model's own samples."""

from typing import Any

import torch
from torch import Tensor

from .decoding import decode
from .decoding_cider import NgramFrequencies, mean_cider
from .decoding_state import Decoded, DecoderState

# Label smoothing lends every word a little probability, and one such word derails the rest of a sample.
LEAST_SHARE_OF_BEST = 1e-3


def by_consensus(model: Any, state: DecoderState, candidates: Decoded, samples: int, steps: int, count: int) -> Decoded:
    """Each input's `count` candidates that agree best with its samples. The agreement becomes their score."""
    frequencies = model.ngram_frequencies()
    if frequencies is None:
        raise ValueError(
            "Consensus decoding weighs words by the training captions, and this model has no table of them. Train it, "
            "copy its whole folder, or set consensus_samples to 0."
        )
    drawn = consensus_samples(model, state, samples, steps)
    scores = agreement(text_tokens(model, candidates.words), drawn, frequencies)
    scores, order = best_agreeing(scores, candidates.scores, count)
    return candidates.chosen(order, scores)


def agreement(captions: Tensor, samples: Tensor, frequencies: NgramFrequencies) -> Tensor:
    """Each caption's mean CIDEr-D against its input's samples. Both: (inputs, captions, steps), padded below 0."""
    return torch.stack([mean_cider(*pair, frequencies) for pair in zip(captions, samples, strict=True)])


def best_agreeing(agreed: Tensor, beam_scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` highest agreements of each input, and their places. A beam with a score of -inf does not exist."""
    agreed = agreed.to(beam_scores.device).masked_fill(beam_scores == -torch.inf, -torch.inf)
    values, order = agreed.sort(descending=True, stable=True)
    return values[:, :count], order[:, :count]


def consensus_samples(model: Any, state: DecoderState, samples: int, steps: int) -> Tensor:
    uniforms = evenly_spread(samples, steps).repeat(len(state.slots), 1, 1).to(state.slots.device)
    drawn = decode(model, state, steps, samples, constraints=lambda _, logits: without_tail(logits), uniforms=uniforms)
    return text_tokens(model, drawn.words)


def evenly_spread(samples: int, steps: int) -> Tensor:
    """The same numbers for every input, so that a caption depends on neither the random state nor its batch."""
    order = torch.rand(steps, 2, samples, generator=torch.Generator().manual_seed(0)).argsort(stable=True)
    return ((order + 0.5) / samples).permute(2, 0, 1)


def without_tail(logits: Tensor) -> Tensor:
    floor = logits.amax(1, keepdim=True) + torch.tensor(LEAST_SHARE_OF_BEST).log()
    return logits.masked_fill_(logits < floor, -torch.inf)


def text_tokens(model: Any, words: Tensor) -> Tensor:
    """On the CPU, with -1 for the end token and the padding."""
    words = words.cpu()
    return words.masked_fill((words == model.config.eos_token_id) | (words == model.config.pad_token_id), -1)

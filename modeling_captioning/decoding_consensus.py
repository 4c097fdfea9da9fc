"""Consensus (minimum Bayes risk) decoding: of several captions, the one most like the model's own samples."""

from typing import Any

import torch
from torch import Tensor

from .decoding import decode
from .decoding_cider import mean_cider
from .decoding_state import Decoded, DecoderState

# Label smoothing lends every word a little probability, and one such word derails the rest of a sample.
LEAST_SHARE_OF_BEST = 1e-3


def by_consensus(model: Any, state: DecoderState, candidates: Decoded, samples: int, steps: int, count: int) -> Decoded:
    """Each input's `count` candidates that agree best with its samples. The agreement becomes their score."""
    scores = agreement(model, state, candidates.words, samples, steps)
    scores = scores.to(candidates.scores.device).masked_fill(candidates.scores == -torch.inf, -torch.inf)
    scores, order = (part[:, :count] for part in scores.sort(descending=True, stable=True))
    rows = torch.arange(len(order), device=order.device)[:, None]
    return Decoded(
        candidates.words[rows, order], None if candidates.tags is None else candidates.tags[rows, order], scores
    )


def agreement(model: Any, state: DecoderState, words: Tensor, samples: int, steps: int) -> Tensor:
    """The mean CIDEr-D of captions (inputs, captions, steps) against their input's samples."""
    frequencies = model.ngram_frequencies()
    if frequencies is None:
        raise ValueError(
            "Consensus decoding weighs words by the training captions, and this model has no table of them. Train it, "
            "copy its whole folder, or set consensus_samples to 0."
        )
    uniforms = evenly_spread(samples, steps).repeat(len(words), 1, 1).to(state.slots.device)
    drawn = decode(model, state, steps, samples, constraints=_without_the_tail, uniforms=uniforms)
    pairs = zip(_without_special_tokens(model, words), _without_special_tokens(model, drawn.words), strict=True)
    return torch.stack([mean_cider(own, references, frequencies) for own, references in pairs])


def evenly_spread(samples: int, steps: int) -> Tensor:
    """The same numbers for every input, so that a caption depends on neither the random state nor its batch."""
    order = torch.rand(steps, 2, samples, generator=torch.Generator().manual_seed(0)).argsort(stable=True)
    return ((order + 0.5) / samples).permute(2, 0, 1)


def _without_the_tail(_: Tensor, logits: Tensor) -> Tensor:
    floor = logits.amax(1, keepdim=True) + torch.tensor(LEAST_SHARE_OF_BEST).log()
    return logits.masked_fill_(logits < floor, -torch.inf)


def _without_special_tokens(model: Any, words: Tensor) -> Tensor:
    words = words.cpu()
    return words.masked_fill((words == model.config.eos_token_id) | (words == model.config.pad_token_id), -1)

"""How far a caption can be trusted: how well the model's samples agree with it, and how usual its input is.

Agreement is CIDEr-D between captions that are still token ids. Consensus decoding picks its caption by it too.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Literal, NamedTuple, Self

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

from .model_folder import stored_tensors

TABLE_VERSION = 1
_ORDERS = 4
_SIGMA = 6.0
_MULTIPLIER = 1_000_003

CALIBRATION_VERSION = 1
GOOD_CIDER = 50  # A caption that scores this much is good, unless it has a wrong fact.
USUAL_SLOPE = 1.5  # Of the log-odds of a good caption, against the logarithm of its agreement.
_DIRECTIONS = 32
LEAST_AGREEMENT = 0.01
STEEPNESS = 4
LEAST_SHARE_KEPT = 0.4  # On another data set, this much of the chance was left, and agreement still ranked captions.
FEWEST_FOR_PROBABILITY = 200  # Fitted on 120 inputs, mean confidence missed the true share by over 0.1.


def _ngram_keys(tokens: Tensor) -> Tensor:
    """A hash of the n-gram that starts at each step, (captions, orders, steps). Padding is negative, and gives 0."""
    shifted = functional.pad(tokens + 1, (0, _ORDERS - 1)).clamp(min=0).unfold(1, tokens.shape[1], 1)
    keys = [shifted[:, 0]]
    for last in shifted.unbind(1)[1:]:
        keys.append((keys[-1] * _MULTIPLIER + last).where((keys[-1] != 0) & (last != 0), 0))
    return torch.stack(keys, 1)


@dataclass(frozen=True)
class NgramFrequencies:
    """In how many inputs' captions each n-gram occurs. Those of one input are left out: they weigh as unseen ones."""

    keys: Tensor
    counts: Tensor
    inputs: int

    @classmethod
    def count(cls, captions: Sequence[Sequence[Sequence[int]]]) -> Self:
        """Takes each input's captions, without special tokens."""
        rows = [[token for caption in group for token in (*caption, -1)] for group in captions]
        owners = torch.arange(len(rows)).repeat_interleave(torch.tensor([len(row) for row in rows]))
        every = _ngram_keys(torch.tensor([[token for row in rows for token in row]]))[0].T
        keys, order = every.flatten().sort(stable=True)
        owners = owners[order // _ORDERS]
        is_new = functional.pad((keys.diff() != 0) | (owners.diff() != 0), (1, 0), value=True)
        keys, counts = keys[is_new].unique_consecutive(return_counts=True)
        # Key 0 stays, so that the table is never empty.
        kept = (counts > 1) | (keys == 0)
        return cls(keys[kept], counts[kept].int(), len(captions))

    @classmethod
    def uniform(cls) -> Self:
        """Weighs all n-grams alike."""
        return cls(torch.zeros(1, dtype=torch.long), torch.ones(1, dtype=torch.int), 2)

    def weights(self, keys: Tensor) -> Tensor:
        places = torch.searchsorted(self.keys, keys).clamp(max=len(self.keys) - 1)
        counts = self.counts[places].where(self.keys[places] == keys, 1)
        return (self.inputs / counts).log().where(keys != 0, 0)

    def to_bytes(self) -> bytes:
        header = torch.tensor([TABLE_VERSION, self.inputs])
        return safetensors.torch.save({"version_and_inputs": header, "keys": self.keys, "counts": self.counts})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        with stored_tensors(content, "n-gram table", TABLE_VERSION, "version_and_inputs") as table:
            return cls(table["keys"], table["counts"], int(table["version_and_inputs"][1]))


def mean_cider(candidates: Tensor, references: Tensor, frequencies: NgramFrequencies) -> Tensor:
    """Each candidate's CIDEr-D against all the references. Both are (captions, steps), padded below 0."""
    steps = max(candidates.shape[1], references.shape[1])
    tokens = torch.cat(
        [functional.pad(part, (0, steps - part.shape[1]), value=-1) for part in (candidates, references)]
    )
    keys, split = _ngram_keys(tokens), len(candidates)
    # Sorted, an n-gram's occurrences lie side by side. Comparing all pairs would be quadratic in a caption's length.
    ranked, order = keys.sort(stable=True)
    first = torch.searchsorted(ranked, keys)
    counts, earlier = torch.searchsorted(ranked, keys, right=True) - first, order.argsort() - first
    weights = frequencies.weights(keys)
    norms = (counts * weights**2).sum(-1, keepdim=True).sqrt().clamp(min=1e-9)
    # With a column for each n-gram's first, second, ... occurrence, a product of matrices clips the counts.
    columns = (keys * steps + earlier).unique(return_inverse=True)[1].flatten(1)
    values = weights / norms
    values[split:] *= counts[split:]
    vectors = torch.zeros(len(tokens), int(columns.max()) + 1).scatter_add_(1, columns, values.flatten(1))
    lengths = (tokens >= 0).sum(1)
    penalties = torch.exp((lengths[:split, None] - lengths[split:]) ** 2 / (-2 * _SIGMA**2))
    return 10 / _ORDERS * (vectors[:split] @ vectors[split:].T * penalties).mean(1)


class Signals(NamedTuple):
    """The predictors of a caption's quality that need no reference."""

    agreement: Tensor  # the logarithm of its mean CIDEr-D against the samples
    explained: Tensor  # the share of its input's offset from the training mean that is along the main directions
    nearness: Tensor  # 1 / the length of that offset


@dataclass(frozen=True)
class Spread:
    """The mean of the training inputs' features, and the directions in which they differ most."""

    mean: Tensor  # (channels,)
    directions: Tensor  # (channels, directions)

    @classmethod
    def of(cls, vectors: Tensor) -> Self:
        mean = vectors.mean(0)
        count = max(1, min(_DIRECTIONS, vectors.shape[1] // 4, len(vectors) // 2))
        return cls(mean, torch.linalg.svd(vectors - mean, full_matrices=False).Vh[:count].T)

    def signals(self, agreement: Tensor, vectors: Tensor) -> Signals:
        """Takes the inputs' mean features. `agreement`, and each signal, is (inputs, captions)."""
        offsets = vectors - self.mean
        explained = (functional.normalize(offsets) @ self.directions).square().sum(1, keepdim=True)
        nearness = 1 / offsets.norm(dim=1, keepdim=True).clamp(min=1e-9)
        return Signals(*torch.broadcast_tensors(_logarithm(agreement), explained, nearness))


def uncalibrated_confidence(agreement: Tensor) -> Tensor:
    """Only orders captions."""
    return (USUAL_SLOPE * _logarithm(agreement)).sigmoid()


def _logarithm(agreement: Tensor) -> Tensor:
    return (agreement + LEAST_AGREEMENT).log()


@dataclass(frozen=True)
class Calibration(Spread):
    line: Tensor  # the slope and the offset that turn agreement into log-odds
    least_usual: Tensor  # `explained` and `nearness`, which nearly all validation inputs reach
    inputs: Tensor  # how many of the user's own captioned inputs it was fitted on

    @property
    def kind(self) -> Literal["probability", "ranking"]:
        """The order of captions carries over to other data, but their level does not."""
        return "probability" if self.inputs >= FEWEST_FOR_PROBABILITY else "ranking"

    def confidence(self, signals: Signals) -> Tensor:
        slope, offset = self.line
        # Validation says nothing of inputs unlike its own, so there the chance falls quickly.
        usual = torch.stack(signals[1:], -1).add(1e-9).div(self.least_usual + 1e-9).clamp(max=1).prod(-1)
        return (slope * signals.agreement + offset).sigmoid() * (usual**STEEPNESS).clamp(min=LEAST_SHARE_KEPT)

    def to_bytes(self) -> bytes:
        parts = {entry.name: getattr(self, entry.name).contiguous() for entry in fields(self)}
        return safetensors.torch.save({"version": torch.tensor(CALIBRATION_VERSION), **parts})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        with stored_tensors(content, "calibration", CALIBRATION_VERSION) as stored:
            stored.setdefault("inputs", torch.tensor(0))  # The first files hold no count.
            return cls(*(stored[entry.name] for entry in fields(cls)))


def agreement(captions: Iterable[Tensor], samples: Tensor, frequencies: NgramFrequencies) -> Tensor:
    """(inputs, captions): each caption's mean CIDEr-D against its input's samples. All are padded below 0."""
    return torch.stack([mean_cider(*pair, frequencies) for pair in zip(captions, samples, strict=True)])

"""How far a caption can be trusted, from how well the model's samples agree with it and how usual its input is."""

from dataclasses import dataclass, fields
from typing import Literal, NamedTuple, Self

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

from .stored_tensors import stored_tensors

CALIBRATION_VERSION = 1
GOOD_CIDER = 50  # A caption that scores this much is good, unless it has a wrong fact.
USUAL_SLOPE = 1.5  # Of the log-odds of a good caption, against the logarithm of its agreement.
_DIRECTIONS = 32
LEAST_AGREEMENT = 0.01
STEEPNESS = 4
LEAST_SHARE_KEPT = 0.4  # On another data set, this much of the chance was left, and agreement still ranked captions.
FEWEST_FOR_PROBABILITY = 200  # Fitted on 120 inputs, mean confidence missed the true share by over 0.1.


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

"""What a sampled caption's reward is compared with."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Rewards(NamedTuple):
    """Rewards by kind of caption, each (inputs, captions of that kind)."""

    samples: Tensor  # the captions that are trained on
    further_samples: Tensor
    greedy: Tensor
    corpus: Tensor


@dataclass(frozen=True)
class Baseline:
    """Says which captions to compare with, and turns rewards into advantages.

    As it stands it is GPC's baseline, and `Baseline(greedy=True)` is SCST's. Override `advantages` for another.

    Args:
        corpus: Captions drawn from the whole training set (the paper's m_l).
        further_samples: Samples that are not trained on (m_m).
        greedy: Whether to decode the greedy caption (m_h).

    Example:
        >>> SCSTTrainer(model, args, train_dataset=train, baseline=Baseline(corpus=4, greedy=True))
    """

    corpus: int = 0
    further_samples: int = 0
    greedy: bool = False

    def advantages(self, rewards: Rewards) -> Tensor:
        """Eq. 11: each sample's reward, less the mean reward of its input's comparison captions."""
        compared = torch.cat([rewards.corpus, rewards.further_samples, rewards.greedy], dim=1)
        if compared.shape[1] == 0:
            raise ValueError("This baseline has no caption to compare with: set corpus, further_samples or greedy.")
        return rewards.samples - compared.mean(1, keepdim=True)


class LeaveOneOut(Baseline):
    """Compares each trained sample with its input's other captions, the other trained samples among them.

    Example:
        >>> SCSTTrainer(model, SCSTTrainingArguments("rl", num_samples=4), train_dataset=train, baseline=LeaveOneOut())
    """

    def advantages(self, rewards: Rewards) -> Tensor:
        every = torch.cat(rewards, dim=1)
        if every.shape[1] < 2:
            raise ValueError("Leave-one-out needs several captions for each input: set num_samples to 2 or more.")
        return rewards.samples - (every.sum(1, keepdim=True) - rewards.samples) / (every.shape[1] - 1)


@dataclass(frozen=True)
class SharedSamples(Baseline):
    """GPC with several trained samples, which serve as each other's further samples, so that none is only decoded.

    Args:
        sample_weight: For how many captions the mean of the other samples counts (m_m).
    """

    sample_weight: int = 1

    def advantages(self, rewards: Rewards) -> Tensor:
        samples = rewards.samples
        others = (samples.sum(1, keepdim=True) - samples) / (samples.shape[1] - 1)
        rest = torch.cat([rewards.corpus, rewards.greedy], dim=1)
        total = rest.sum(1, keepdim=True) + self.sample_weight * others
        return samples - total / (rest.shape[1] + self.sample_weight)


class NoBaseline(Baseline):
    """Plain REINFORCE: the reward is the advantage.

    Example:
        >>> SCSTTrainer(model, args, train_dataset=train, baseline=NoBaseline())
    """

    def advantages(self, rewards: Rewards) -> Tensor:
        return rewards.samples


NAMED_BASELINES = {"leave-one-out": LeaveOneOut(), "none": NoBaseline()}

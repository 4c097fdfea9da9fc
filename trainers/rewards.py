"""Lets a user's function serve as a reward."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from datasets import Dataset

# Row numbers in the training set, captions, and whether each caption reached its end token; all of one length.
Reward = Callable[[Sequence[int], Sequence[str], Sequence[bool]], np.ndarray]
# Several captions for one input, its references and its row; returns a number for each caption.
RewardFunction = Callable[[list[str], list[str], dict[str, Any]], Sequence[float]]


def reward_from_function(function: RewardFunction, dataset: Dataset) -> Reward:
    def reward(rows: Sequence[int], captions: Sequence[str], ended: Sequence[bool]) -> np.ndarray:
        rewards = np.empty(len(captions))
        for index in dict.fromkeys(rows):
            places = [place for place, other in enumerate(rows) if other == index]
            row = dataset[index]
            values = np.asarray(function([captions[place] for place in places], row["captions"], row), dtype=np.float64)
            if values.shape != (len(places),) or not np.isfinite(values).all():
                raise ValueError(
                    f"The reward function returned {values.tolist()} for the {len(places)} captions of {row['id']}. "
                    "It must return one finite number for each."
                )
            rewards[places] = values
        return rewards

    return reward

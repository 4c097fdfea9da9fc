"""Tells the facts that captions copy from those that they hold by chance, as "a barn in winter" holds the state IN."""

import math
from collections import Counter

from datasets import Dataset

from captioner.runs.caption_traits import spread
from dataset_scripts.context import context_columns
from dataset_scripts.model_captions import all_captions
from modeling_captioning.context import facts_of, fillings_of, standing_alone

_INPUTS_READ = 1000
_DEVIATIONS = 3


def copied_slots(train: Dataset) -> list[str]:
    """The slots whose text is in its own input's captions clearly more often than it is in those of other inputs."""
    columns, rows = context_columns(train), list(zip(all_captions(train), train["context"][:], strict=True))
    inputs = [("\n".join(own), fillings_of(facts_of(columns, cells))) for own, cells in spread(rows, _INPUTS_READ)]
    found: Counter[str] = Counter()
    by_chance: dict[str, float] = {}
    for (slot, text), owners in Counter(pair for _, fillings in inputs for pair in fillings.items()).items():
        pattern = standing_alone([text])
        is_own = [fillings.get(slot) == text for own, fillings in inputs if text in own and pattern.search(own)]
        found[slot] += is_own.count(True)
        # Laplace's estimate, since there may be few other inputs, or none.
        chance = (is_own.count(False) + 1) / (len(inputs) - owners + 2)
        by_chance[slot] = by_chance.get(slot, 0) + owners * chance
    return sorted(slot for slot, mean in by_chance.items() if found[slot] > mean + _DEVIATIONS * math.sqrt(mean))

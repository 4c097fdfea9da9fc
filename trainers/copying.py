"""The baseline that any captioner must beat: copying the caption of the most similar training picture."""

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn import functional

from dataset_scripts.model_captions import all_captions
from trainers.adapters.base import Adapter
from trainers.adapters.rows import Rows
from trainers.calibration import evenly, vectors_of

_MOST_COMPARED = 20000  # training inputs


def copied_captions(adapter: Adapter, train: Dataset, rows: Rows, validation: Rows, examples_read: int) -> list[str]:
    """For each validation input, by the model's own features. `rows` are those of `train`, as the model reads them.

    Features that are in no cache are slow, so of those it computes no more than the `examples_read` by training.
    """
    by_people = train["captions"][:]
    captions = by_people if any(by_people) else all_captions(train)
    captioned = [row for row, texts in enumerate(captions) if texts]
    most = min(_MOST_COMPARED, max(1, examples_read)) if rows.decodes_media else _MOST_COMPARED
    chosen = [captioned[place] for place in evenly(len(captioned), most)]
    found = nearest(vectors_of(adapter, validation, range(len(validation))), vectors_of(adapter, rows, chosen))
    return [captions[chosen[place]][0] for place in found]


def nearest(queries: Tensor, candidates: Tensor) -> list[int]:
    """By the cosine around the candidates' mean, since what all pictures share tells none of them apart."""
    mean = candidates.mean(0)
    directions = functional.normalize(candidates - mean)
    return torch.cat([((part - mean) @ directions.T).argmax(1) for part in queries.split(256)]).tolist()

"""Turns rows of a data set into batches."""

import logging
import math
import multiprocessing
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from torch import Tensor

from dataset_scripts.model_captions import all_captions
from dataset_scripts.tables.arrow import refuse_transform
from modeling_captioning.devices import readers_for
from modeling_captioning.processing_captioning import IGNORED

logger = logging.getLogger(__name__)

NOTABLE_SHARE = 5.0  # percent

Batch = dict[str, Any]


class Rows(ABC):
    """A data set as one model reads it: each row's media, and the labels of its captions."""

    object_counts: Tensor | None = None
    decodes_media = True  # Whether `inputs` is slow enough to be worth a data loader's workers.

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.files: list[str] = dataset["file"][:]
        self.captions: list[list[str]] = dataset["captions"][:]

    def __len__(self) -> int:
        return len(self.files)

    @abstractmethod
    def inputs(self, rows: Sequence[int]) -> dict[str, Tensor]: ...

    @abstractmethod
    def targets(self, rows: Sequence[int], captions: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        """The `labels` of the given captions of each row, as (rows, captions, steps)."""

    @abstractmethod
    def token_ids(self, row: int) -> list[list[int]]:
        """The text tokens of each of the row's captions."""

    @abstractmethod
    def report_lost_text(self) -> None:
        """Says how much of the captions the model cannot learn, and what would change that."""


class Examples(torch.utils.data.Dataset):
    """Each example is an input and up to `captions_per_example` of its captions; with None, all of them."""

    def __init__(self, rows: Rows, captions_per_example: int | None, with_targets: bool = True) -> None:
        self.rows, self.with_targets = rows, with_targets
        self.examples: list[tuple[int, range]] = []
        for row, captions in enumerate(rows.captions):
            parts = math.ceil(len(captions) / captions_per_example) if captions_per_example else 1
            self.examples += [(row, range(part, len(captions), parts)) for part in range(parts)]

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Batch:
        return self.__getitems__([index])

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        """A whole batch: a data loader asks for its examples in one call."""
        rows, captions = zip(*(self.examples[index] for index in indices), strict=True)
        batch: Batch = {"examples": list(indices), "rows": list(rows), "captions": sum(map(len, captions))}
        batch["inputs"] = self.rows.inputs(rows)
        if self.with_targets and batch["captions"]:
            batch["targets"] = self.rows.targets(rows, captions)
        return batch

    def part_of(self, batch: Batch, indices: list[int]) -> Batch:
        """A part is read again: only the model knows which of its tensors' rows belong to an input."""
        return batch if indices == batch["examples"] else self.__getitems__(indices)


def workers_for(rows: Rows, device: torch.device) -> int:
    """Workers that start afresh would run a user's script again, so only forked ones are used unasked."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return readers_for(device) if device.type != "cpu" and rows.decodes_media and method == "fork" else 0


def already_batched(batch: Any) -> Batch:
    return batch


def with_captions(dataset: Dataset, split: str, or_by_model: bool = False) -> Dataset:
    """Checks the columns, and leaves out the inputs that have no caption."""
    require_columns(dataset, split)
    captions = all_captions(dataset) if or_by_model else dataset["captions"][:]
    kept = [row for row, texts in enumerate(captions) if texts]
    if not kept:
        raise ValueError(f"The {split} data has no captions.")
    if len(kept) == len(dataset):
        return dataset
    logger.warning(
        "%d of the %d %s inputs have no caption, and are left out.", len(dataset) - len(kept), len(dataset), split
    )
    return dataset.select(kept)


def require_columns(dataset: Dataset, split: str) -> None:
    if isinstance(dataset, IterableDataset):
        raise ValueError(
            f"The {split} data is streamed, but features are cached and rewards prepared for all rows at the start. "
            "Load it without streaming=True, or keep a part with Dataset.from_list(list(data.take(1000)))."
        )
    if not isinstance(dataset, Dataset) or not {"id", "file", "captions"} <= set(dataset.column_names):
        raise ValueError(
            f"The {split} data must be one split of what captioner.load_captions returns, with the columns id, "
            'file and captions: for example load_captions(source)["train"].'
        )
    refuse_transform(dataset)


def padded(rows: list[list[list[int]]]) -> Tensor:
    width, steps = max(map(len, rows)), max(len(sequence) for row in rows for sequence in row)
    full = [
        [sequence + [IGNORED] * (steps - len(sequence)) for sequence in row + [[]] * (width - len(row))] for row in rows
    ]
    return torch.tensor(full)

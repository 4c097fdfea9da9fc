"""Turns rows of a data set into batches."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from accelerate import PartialState
from datasets import Dataset
from torch import Tensor

from dataset_scripts.features import cached_features
from modeling_captioning.modeling_base import Captioner
from modeling_captioning.processing_captioning import IGNORED, CaptioningProcessor

logger = logging.getLogger(__name__)

_NOTABLE_SHARE = 5.0  # percent

Batch = dict[str, Any]


class EncodedRows:
    """A data set as one model reads it: each row's media, and the labels of its captions."""

    def __init__(self, dataset: Dataset, model: Captioner, processor: CaptioningProcessor) -> None:
        self.dataset, self.processor = dataset, processor
        self.files: list[str] = dataset["file"][:]
        self.ids: list[str] = dataset["id"][:]
        self.captions: list[list[str]] = dataset["captions"][:]
        labels = iter(processor.labels([caption for captions in self.captions for caption in captions]))
        self.labels = [[next(labels) for _ in captions] for captions in self.captions]
        self.tags = self._tag_labels(getattr(model.config, "tag_names", None))
        self.object_counts = self._object_counts(getattr(model.config, "object_names", None))
        frozen = not any(weight.requires_grad for weight in model.encoder.parameters())
        self.features = cached_features(self.files, model, processor, PartialState()) if frozen else None

    def __len__(self) -> int:
        return len(self.files)

    def inputs(self, rows: Sequence[int]) -> dict[str, Tensor]:
        if self.features is not None:
            return {"features": self.features[rows]}
        return self.processor.stack([self.processor.read(self.files[row]) for row in rows])

    def targets(self, rows: Sequence[int], captions: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        """The labels of the given captions of each row, as (rows, captions, steps)."""
        chosen = list(zip(rows, captions, strict=True))
        targets = {"labels": _padded([[self.labels[row][index] for index in indices] for row, indices in chosen])}
        if self.tags is not None:
            targets["tag_labels"] = _padded([[self.tags[row][index] for index in indices] for row, indices in chosen])
        if self.object_counts is not None:
            targets["object_counts"] = self.object_counts[list(rows)]
        return targets

    def _tag_labels(self, names: list[str] | None) -> list[list[list[int]]] | None:
        if not names or "tags" not in self.dataset.column_names:
            return None
        index_of = {name: index for index, name in enumerate(names)}
        rows = []
        for captions, labels, tags in zip(self.captions, self.labels, self.dataset["tags"][:], strict=True):
            by_token = map(self.processor.spread_over_tokens, captions, tags)
            ids = [[index_of.get(tag, IGNORED) for tag in sequence] + [IGNORED] for sequence in by_token]
            rows.append([sequence[: len(words)] for sequence, words in zip(ids, labels, strict=True)])
        return rows

    def _object_counts(self, names: list[str] | None) -> Tensor | None:
        if not names or "objects" not in self.dataset.column_names:
            return None
        index_of = {name: index for index, name in enumerate(names)}
        columns = [index_of.get(name) for name in self.dataset.features["objects"].feature.names]
        cells = [
            row * len(names) + column
            for row, instances in enumerate(self.dataset["objects"][:])
            for instance in instances or []
            if (column := columns[instance]) is not None
        ]
        counts = torch.bincount(torch.tensor(cells, dtype=torch.long), minlength=len(self) * len(names))
        return counts.view(len(self), -1).float()

    def report_lost_text(self) -> None:
        """Says how much of the captions the model cannot learn, and what would change that."""
        tokenizer = self.processor.tokenizer
        end, unknown_token = tokenizer.eos_token_id, tokenizer.unk_token_id
        labels = [sequence for row in self.labels for sequence in row]
        cut = 100 * sum(sequence[-1] != end for sequence in labels) / len(labels)
        unknown = 100 * sum(sequence.count(unknown_token) for sequence in labels) / sum(map(len, labels))
        logger.log(
            logging.WARNING if max(cut, unknown) > _NOTABLE_SHARE else logging.INFO,
            "%.1f%% of the training captions are cut at %d tokens (--max-caption-length raises that), and %.1f%% of "
            "their tokens are unknown (for a new model, --min-count 1 or --tokenizer subword keeps them).",
            *(cut, self.processor.max_caption_length, unknown),
        )


class Examples(torch.utils.data.Dataset):
    """Each example is an input and up to `captions_per_example` of its captions; with None, all of them."""

    def __init__(self, rows: EncodedRows, captions_per_example: int | None, with_targets: bool = True) -> None:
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
        batch = {"rows": list(rows), "captions": sum(map(len, captions)), "inputs": self.rows.inputs(rows)}
        if self.with_targets and batch["captions"]:
            batch["targets"] = self.rows.targets(rows, captions)
        return batch


def already_batched(batch: Any) -> Batch:
    return batch


def with_captions(dataset: Dataset, split: str) -> Dataset:
    """Checks the columns, and leaves out the inputs that have no caption."""
    require_columns(dataset, split)
    kept = [row for row, captions in enumerate(dataset["captions"][:]) if captions]
    if not kept:
        raise ValueError(f"The {split} data has no captions.")
    if len(kept) == len(dataset):
        return dataset
    logger.warning(
        "%d of the %d %s inputs have no caption, and are left out.", len(dataset) - len(kept), len(dataset), split
    )
    return dataset.select(kept)


def require_columns(dataset: Dataset, split: str) -> None:
    if not isinstance(dataset, Dataset) or not {"id", "file", "captions"} <= set(dataset.column_names):
        raise ValueError(
            f"The {split} data must be one split of what dataset_scripts.load_captions returns, with the columns id, "
            'file and captions: for example load_captions(source)["train"].'
        )


def _padded(rows: list[list[list[int]]]) -> Tensor:
    width, steps = max(map(len, rows)), max(len(sequence) for row in rows for sequence in row)
    full = [
        [sequence + [IGNORED] * (steps - len(sequence)) for sequence in row + [[]] * (width - len(row))] for row in rows
    ]
    return torch.tensor(full)

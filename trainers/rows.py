"""A data set as one model reads it, and its batches."""

import logging
import math
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from accelerate import PartialState
from datasets import Dataset, IterableDataset
from torch import Tensor

from caption_common.progress import progress_bar
from dataset_scripts.feature_cache import cached_features
from dataset_scripts.schema import all_captions, context_columns, has_stored_features
from dataset_scripts.stored_features import read_features
from dataset_scripts.tables.arrow import refuse_transform
from modeling_captioning.decoding import Tensors
from modeling_captioning.modeling_base import Captioner
from modeling_captioning.pipeline_captioning import CAPTIONING_ADVICE, BatchLimit, readers_for
from modeling_captioning.processing_captioning import IGNORED, TextProcessing, padded_ids

logger = logging.getLogger(__name__)

_NOTABLE_SHARE = 5.0  # percent

Batch = dict[str, Any]


class Rows:
    """Each row's inputs, and the labels of its captions.

    Attributes:
        with_slots: The captions as the model learns to write them.
        word_evidence: Of training rows: each one's evidence for the likely words, had it been left out.
    """

    def __init__(self, dataset: Dataset, model: Captioner) -> None:
        self.dataset, self.model, self.processor = dataset, model, model.processor
        self.files: list[str] = dataset["file"][:]
        self.captions: list[list[str]] = dataset["captions"][:]
        self._open_inputs()
        facts = dataset["context"][:] if self.processor.context_columns else []
        self._context_ids = list(map(self.processor.context_ids, facts))
        self.with_slots = list(map(self.processor.with_slots, self.captions, facts)) or self.captions
        self.word_evidence: Tensor | None = None
        self.tags = self._tag_labels(model.task_names().get("tags"))
        self.object_counts = self._object_counts(model.task_names().get("objects"))

    def _open_inputs(self) -> None:
        require_fitting(self.model, self.dataset)
        self._sources = [_Source(self.files, member) for member in self.model.members]
        # Whether `inputs` is slow, and so worth a data loader's workers.
        self.decodes_media = any(source.decodes_media for source in self._sources)

    def __len__(self) -> int:
        return len(self.files)

    @cached_property
    def labels(self) -> list[list[list[int]]]:
        return labels_of(self.with_slots, self.processor)

    def inputs(self, rows: Sequence[int]) -> Tensors:
        told = {}
        if self._context_ids:
            told["context_ids"] = padded_ids([self._context_ids[row] for row in rows])
        if self.word_evidence is not None:
            told["word_evidence"] = self.word_evidence[list(rows)]
        return self.model.joined([source.batch(rows, told) for source in self._sources])

    def targets(self, rows: Sequence[int], captions: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        """The `labels` of the given captions of each row, as (rows, captions, steps)."""
        chosen = list(zip(rows, captions, strict=True))
        targets = {"labels": padded([[self.labels[row][index] for index in indices] for row, indices in chosen])}
        if self.tags is not None:
            targets["tag_labels"] = padded([[self.tags[row][index] for index in indices] for row, indices in chosen])
        if self.object_counts is not None:
            targets["object_counts"] = self.object_counts[list(rows)]
        return targets

    def token_ids(self, row: int) -> list[list[int]]:
        """The text tokens of each of the row's captions."""
        end = self.processor.end_tokens[0]
        return [[token for token in caption if token != end] for caption in self.labels[row]]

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

    def tagged_tokens(self) -> Iterator[tuple[int, int]]:
        for labels, tags in zip(chain(*self.labels), chain(*self.tags or []), strict=True):
            yield from (pair for pair in zip(labels, tags, strict=True) if pair[1] != IGNORED)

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
        labels = [sequence for row in self.labels for sequence in row]
        cut = 100 * sum(sequence[-1] != self.processor.end_tokens[0] for sequence in labels) / len(labels)
        unknown = 0.0
        if self.processor.vocabulary_kind != "subword":
            unknown_token = self.processor.tokenizer.unk_token_id
            unknown = 100 * sum(sequence.count(unknown_token) for sequence in labels) / sum(map(len, labels))
        if cut or unknown:
            logger.log(
                logging.WARNING if max(cut, unknown) > _NOTABLE_SHARE else logging.INFO,
                "%.1f%% of the training captions are cut at %d tokens (--max-caption-length raises that), and %.1f%% "
                "of their tokens are unknown (for a new model, --min-count 1 or --tokenizer subword keeps them).",
                *(cut, self.processor.max_caption_length, unknown),
            )


class _Source:
    """Where one model's inputs come from: the feature cache, files of stored features, or the media themselves."""

    def __init__(self, files: list[str], model: Captioner) -> None:
        self._files, self._model, processor = files, model, model.processor
        self._features = cached_features(files, model, processor, PartialState()) if model.has_frozen_features else None
        self._read = read_features if processor.feature_size else model.reader_for(files)
        self.decodes_media = self._features is None and not processor.feature_size
        if processor.feature_size and (found := read_features(files[0]).shape[1]) != processor.feature_size:
            raise ValueError(
                f"These features are {found} wide, but the model reads {processor.feature_size}. Give features that "
                "were made as its training features were."
            )

    def batch(self, rows: Sequence[int], told: Tensors) -> Tensors:
        if self._features is not None:
            return {"features": self._features[rows], **told}
        return self._model.stack([self._read(self._files[row]) for row in rows], **told)


def require_fitting(model: Captioner, data: Any) -> None:
    """A model reads either stored features or media, and either needs known facts or reads none."""
    needed, reads_features = model.processor.context_columns or [], model.processor.feature_size
    if set(given := context_columns(data)) != set(needed):
        raise ValueError(
            f"This model was trained with the facts {needed}, and the data has {given}. Name "
            "just those with --context-column. A trainer's model learns new ones after `model.use_context(names)`."
        )
    if reads_features and not has_stored_features(data):
        raise ValueError(
            "This model was trained on stored features, and has no backbone to read pictures or clips. Give the "
            "data's features with --features."
        )
    if has_stored_features(data) and not reads_features:
        raise ValueError("This model reads pictures and clips, not stored features. Give it those, without --features.")


def labels_of(captions: list[list[str]], processor: TextProcessing) -> list[list[list[int]]]:
    labels = iter(processor.labels([caption for texts in captions for caption in texts]))
    return [[next(labels) for _ in texts] for texts in captions]


@torch.no_grad()
def in_batches(rows: Rows, chosen: Sequence[int], work: Callable[[Tensors], Any], size: int = 16) -> list[Any]:
    """What `work` gives for each batch of the chosen rows' features."""

    def run(part: Sequence[int]) -> Any:
        result = work(rows.model.encoded(rows.inputs(part)))
        bar.update(len(part))
        return result

    rows.model.eval()
    with progress_bar(total=len(chosen), desc="Captioning", unit="input", delay=5, leave=False, disable=None) as bar:
        return BatchLimit("Captioning", CAPTIONING_ADVICE, size).map(run, chosen)


def vectors_of(rows: Rows, chosen: Sequence[int] | None = None) -> Tensor:
    """(rows, channels): the mean feature of the chosen rows, or of all."""
    chosen = range(len(rows)) if chosen is None else chosen
    return torch.cat(in_batches(rows, chosen, rows.model.vectors, rows.model.confidence_batch_size))


def evenly(count: int, most: int) -> list[int]:
    """Up to `most` places among `count`, from the first to the last."""
    return torch.linspace(0, count - 1, min(count, most)).round().long().tolist()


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
    # A word tower may run while a batch is made, which a forked worker cannot do on an accelerator.
    is_of_use = device.type != "cpu" and rows.decodes_media and rows.model.word_tower is None
    return readers_for(device) if is_of_use and method == "fork" else 0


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

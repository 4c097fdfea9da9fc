"""A data set as this package's own models read it: features or pixels, word labels, tags and objects."""

import logging
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from accelerate import PartialState
from datasets import Dataset
from torch import Tensor

from dataset_scripts.cache.features import cached_features
from dataset_scripts.stored_features.reading import read_features
from modeling_captioning.modeling_base import Captioner
from modeling_captioning.processing_captioning import IGNORED, CaptioningProcessor, padded_ids
from trainers.adapters.rows import NOTABLE_SHARE, Rows, padded
from trainers.text.bridge import TextBridge

logger = logging.getLogger(__name__)


def labels_of(captions: list[list[str]], processor: CaptioningProcessor) -> list[list[list[int]]]:
    labels = iter(processor.labels([caption for texts in captions for caption in texts]))
    return [[next(labels) for _ in texts] for texts in captions]


class CaptionerRows(Rows):
    def __init__(self, dataset: Dataset, model: Captioner, processor: CaptioningProcessor) -> None:
        super().__init__(dataset)
        self.processor = processor
        facts = dataset["context"][:] if processor.context_columns else []
        self._context_ids = list(map(processor.context_ids, facts))
        self.with_slots = list(map(processor.with_slots, self.captions, facts)) or self.captions
        self.labels = labels_of(self.with_slots, processor)
        self.word_ids: Tensor | None = None  # Of training rows: each one's likely words, had it been left out.
        self.tags = self._tag_labels(getattr(model.config, "tag_names", None))
        self.object_counts = self._object_counts(getattr(model.config, "object_names", None))
        self._open_inputs(model)

    def _open_inputs(self, model: Captioner) -> None:
        is_frozen = not any(weight.requires_grad for weight in model.encoder.parameters())
        is_cached = is_frozen and not model.config.stored_features
        self.features = cached_features(self.files, model, self.processor, PartialState()) if is_cached else None
        self.decodes_media = not is_frozen
        if model.config.stored_features:
            self._require_width(model.config.feature_size)

    def _require_width(self, width: int) -> None:
        if (found := read_features(self.files[0]).shape[1]) != width:
            raise ValueError(
                f"These features are {found} wide, but the model reads {width}. Give features that were made as its "
                "training features were."
            )

    def inputs(self, rows: Sequence[int]) -> dict[str, Tensor]:
        context = {"context_ids": padded_ids([self._context_ids[row] for row in rows])} if self._context_ids else {}
        if self.word_ids is not None:
            context["word_ids"] = self.word_ids[list(rows)]
        if self.features is not None:
            return {"features": self.features[rows], **context}
        read = read_features if self.processor.feature_size else self.processor.read
        return self.processor.stack([read(self.files[row]) for row in rows]) | context

    def targets(self, rows: Sequence[int], captions: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        chosen = list(zip(rows, captions, strict=True))
        targets = {"labels": padded([[self.labels[row][index] for index in indices] for row, indices in chosen])}
        if self.tags is not None:
            targets["tag_labels"] = padded([[self.tags[row][index] for index in indices] for row, indices in chosen])
        if self.object_counts is not None:
            targets["object_counts"] = self.object_counts[list(rows)]
        return targets

    def token_ids(self, row: int) -> list[list[int]]:
        end = self.processor.tokenizer.eos_token_id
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
        tokenizer = self.processor.tokenizer
        end, unknown_token = tokenizer.eos_token_id, tokenizer.unk_token_id
        labels = [sequence for row in self.labels for sequence in row]
        cut = 100 * sum(sequence[-1] != end for sequence in labels) / len(labels)
        unknown = 100 * sum(sequence.count(unknown_token) for sequence in labels) / sum(map(len, labels))
        if not cut and not unknown:
            return
        logger.log(
            logging.WARNING if max(cut, unknown) > NOTABLE_SHARE else logging.INFO,
            "%.1f%% of the training captions are cut at %d tokens (--max-caption-length raises that), and %.1f%% of "
            "their tokens are unknown (for a new model, --min-count 1 or --tokenizer subword keeps them).",
            *(cut, self.processor.max_caption_length, unknown),
        )


class TextRows(CaptionerRows):
    """Sentences, each with the feature that the text bridge expects of its picture."""

    decodes_media = False

    def _open_inputs(self, model: Any) -> None:
        self.bridge = TextBridge.from_bytes(model.text_bridge())

    def inputs(self, rows: Sequence[int]) -> dict[str, Tensor]:
        return {"features": self.bridge.expected([self.labels[row] for row in rows])}

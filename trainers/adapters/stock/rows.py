"""A data set as a model of transformers reads it."""

import logging
from collections.abc import Sequence
from typing import Any

from datasets import Dataset
from PIL import Image
from torch import Tensor

from modeling_captioning.media import read_frames
from trainers.adapters.rows import NOTABLE_SHARE, Rows, padded
from trainers.adapters.stock.prompts import Prompter

logger = logging.getLogger(__name__)

_CAPTIONS_SAMPLED = 20000


def read_picture(source: Any) -> Image.Image:
    """These models read pictures, so a clip is its middle frame."""
    return read_frames(source, 1)[0]


class StockRows(Rows):
    def __init__(self, dataset: Dataset, prompter: Prompter, max_caption_length: int | None) -> None:
        super().__init__(dataset)
        self.prompter, self.max_caption_length = prompter, max_caption_length

    def inputs(self, rows: Sequence[int]) -> dict[str, Tensor]:
        return self.prompter.inputs([read_picture(self.files[row]) for row in rows])

    def targets(self, rows: Sequence[int], captions: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        chosen = zip(rows, captions, strict=True)
        return {"labels": padded([[self._labels(self.captions[row][i]) for i in indices] for row, indices in chosen])}

    def _labels(self, caption: str) -> list[int]:
        """A caption that is cut gets no end token: it does not end there."""
        ids, limit = self.prompter.token_ids(caption), self.max_caption_length
        return ids[:limit] if limit and len(ids) > limit else ids + self.prompter.end_tokens[:1]

    def caption_lengths(self) -> list[int]:
        """In tokens, of captions from all over the data set."""
        every = [caption for own in self.captions for caption in own]
        return [len(self.prompter.token_ids(caption)) for caption in every[:: 1 + len(every) // _CAPTIONS_SAMPLED]]

    def report_lost_text(self) -> None:
        lengths, limit = self.caption_lengths(), self.max_caption_length or 0
        cut = 100 * sum(length > limit for length in lengths) / len(lengths)
        logger.log(
            logging.WARNING if cut > NOTABLE_SHARE else logging.INFO,
            "%.1f%% of the training captions are cut at %d tokens (--max-caption-length raises that).",
            *(cut, limit),
        )

"""Gives a model of transformers the calls of our pipeline that the commands use."""

from typing import Any

import torch
from PIL import Image

from trainers import StockCaptioner
from trainers.adapters.stock.probe import refusing
from trainers.adapters.stock.rows import read_picture


class StockPipeline:
    def __init__(self, model: str, device: str | None, **options: Any) -> None:
        self._captioner = StockCaptioner(model, **options)
        self.model = self._captioner.model
        self.model.to(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")

    def preprocess(self, source: Any) -> Image.Image:
        return read_picture(source)

    def __call__(
        self,
        pictures: list[Image.Image],
        batch_size: int,
        num_return_sequences: int = 1,
        return_scores: bool = False,
        **decoding: Any,
    ) -> list[list[dict[str, Any]]]:
        self._captioner.set_decoding(decoding)
        with refusing(self.model):
            inputs = self._captioner.prompter.inputs(pictures)
            texts, scores = self._captioner.generate(inputs, num_return_sequences, return_scores)
        found: list[dict[str, Any]] = [{"generated_text": text} for text in texts]
        for caption, score in zip(found, scores, strict=False):
            caption["score"] = score
        return [found[start : start + num_return_sequences] for start in range(0, len(found), num_return_sequences)]

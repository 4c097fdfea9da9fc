"""Gives a model of transformers the calls of our pipeline that the commands use."""

import argparse
from typing import Any

import torch
from PIL import Image

from trainers import StockCaptioner
from trainers.stock.probe import refusing
from trainers.stock.rows import read_picture


class StockPipeline:
    def __init__(self, args: argparse.Namespace) -> None:
        options = {name: getattr(args, name) for name in ("prompt", "image_processor", "revision")}
        self._captioner = StockCaptioner(args.model, dtype=args.dtype or "auto", **options)
        self.model = self._captioner.model
        self.model.to(args.device or torch.accelerator.current_accelerator(check_available=True) or "cpu")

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

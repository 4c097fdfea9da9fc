"""Real captions with synthetic features, for the training benchmarks. All that it makes is kept in a work folder."""

import json
import os
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import ClassLabel, Dataset, List
from transformers import ResNetConfig, ResNetModel, TrainerCallback

from captioner.runs.trainings import TRAINERS
from dataset_scripts.cache import file_digests
from dataset_scripts.feature_cache import feature_store
from dataset_scripts.selection import with_column
from modeling_captioning import (
    CaptioningProcessor,
    LstmCaptionerForConditionalGeneration,
    MlaicForConditionalGeneration,
)
from modeling_captioning.loading import ARCHITECTURES, load_model
from modeling_captioning.modeling_base import Captioner
from modeling_captioning.words import split_words
from trainers import CaptionTrainer

# As is usual on MSCOCO: about 9,500 words, captions cut at 16, 80 categories.
MIN_COUNT, MAX_LENGTH, CATEGORIES, TAGS = 3, 16, 80, 200
# Enough XE steps for sampled and greedy captions to have the length of real ones.
WARM_UP_STEPS = {"lstm": 300, "mlaic": 120, "transformer": 120}


class Workload:
    def __init__(self, captions_file: Path, folder: Path, device: str = "cpu") -> None:
        self.folder, self.device = folder, device
        os.environ["CAPTIONER_CACHE"] = str(folder / "cache")
        self.captions = [group[:5] for group in json.loads(captions_file.read_text(encoding="utf-8")).values()]

    def dataset(self, inputs: int, kind: str = "lstm") -> Dataset:
        """The captions, repeated as often as it takes. Each input is one pixel, whose colour is its number."""
        files = [self.folder / "inputs" / f"{index}.ppm" for index in range(inputs)]
        if not files[-1].exists():
            files[-1].parent.mkdir(parents=True, exist_ok=True)
            for file in (file for file in files if not file.exists()):
                file.write_bytes(b"P6 1 1 255 " + int(file.stem).to_bytes(3))
        captions = list(islice(cycle(self.captions), inputs))
        rows = Dataset.from_dict(
            {"id": [file.name for file in files], "file": list(map(str, files)), "captions": captions}
        )
        if kind != "mlaic":
            return rows
        tags = [
            [[str(sum(word.encode()) % TAGS) for word in split_words(text)] for text in group] for group in captions
        ]
        objects = np.random.default_rng(0).integers(CATEGORIES, size=(inputs, 7)).tolist()
        return with_column(
            with_column(rows, "tags", tags), "objects", objects, List(ClassLabel(names=self._categories()))
        )

    def _categories(self) -> list[str]:
        return list(dict.fromkeys(word for group in self.captions[:50] for word in split_words(group[0])))[:CATEGORIES]

    def model(self, kind: str) -> Captioner:
        """A briefly trained model on a ResNet-50, with 512 units in each LSTM and, for MLAIC, a 14 x 14 grid."""
        if not (self.folder / kind).exists():
            torch.manual_seed(0)
            backbone = self.folder / "backbone"
            ResNetModel(ResNetConfig()).save_pretrained(backbone)
            processor = CaptioningProcessor.from_backbone(
                backbone, self.captions, min_count=MIN_COUNT, max_caption_length=MAX_LENGTH
            )
            if kind == "lstm":
                model: Captioner = LstmCaptionerForConditionalGeneration.from_backbone(
                    backbone, processor, shared_embedding=False
                )
            elif kind == "transformer":
                model = ARCHITECTURES[kind].from_backbone(backbone, processor)
            else:
                tasks = {"object_names": self._categories(), "tag_names": list(map(str, range(TAGS)))}
                model = MlaicForConditionalGeneration.from_backbone(
                    backbone, processor, grid_size=14, attention_lstm_size=512, **tasks
                )
            steps = WARM_UP_STEPS[kind]
            trainer = self.trainer(
                "xe", model, self.dataset(10 * steps, kind), 10, steps, captions_per_example=5, learning_rate=2e-3
            )
            trainer.train()
            trainer.save_model(str(self.folder / kind))
        return load_model(self.folder / kind)

    def fill_cache(self, model: Captioner, rows: Dataset) -> None:
        store, rng = feature_store(model, model.processor), np.random.default_rng(0)
        missing = [digest for digest in file_digests(rows["file"][:]) if digest not in store]
        store.require_space(len(missing))
        for start in range(0, len(missing), 256):
            keys = missing[start : start + 256]
            store.append(keys, rng.random((len(keys), *store.shape), dtype=np.float32))

    def trainer(
        self, objective: str, model: Captioner, rows: Dataset, batch: int, steps: int, **arguments: Any
    ) -> CaptionTrainer:
        self.fill_cache(model, rows)
        quiet = {"save_strategy": "no", "eval_strategy": "no", "disable_tqdm": True, "logging_steps": steps}
        # Timed steps do all their work but barely move the weights, so that captions keep their length.
        settings = {
            "learning_rate": 1e-7,
            "label_smoothing_factor": 0.0,
            "use_cpu": self.device == "cpu",
            **quiet,
            **arguments,
        }
        args = TRAINERS[objective].arguments_class(
            str(self.folder / "run"), per_device_train_batch_size=batch, max_steps=steps, **settings
        )
        return TRAINERS[objective](model, args, train_dataset=rows)


class StepTimer(TrainerCallback):
    """Times whole steps, with their data loading. `between` runs after each, off the clock."""

    def __init__(self, between: Callable[[], object] = lambda: None) -> None:
        self.seconds: list[float] = []
        self.between, self._start = between, 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._start = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(now() - self._start)
        self.between()
        self._start = now()


def now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()

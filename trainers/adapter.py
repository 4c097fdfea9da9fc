"""All that the trainers ask of a model. They know nothing else about it."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from transformers.utils import ModelOutput

from modeling_captioning.generation import describe_decoding, resolve_options
from modeling_captioning.modeling_base import Captioner
from modeling_captioning.processing_captioning import CaptioningProcessor
from trainers.examples import EncodedRows

logger = logging.getLogger(__name__)

# Vectors from which feature statistics are estimated; from pixels, inputs.
_STATISTICS_VECTORS, _STATISTICS_PIXEL_INPUTS = 16384, 128
_TASK_COLUMNS = {"tags": "tag_names", "objects": "object_names"}

Tensors = dict[str, Tensor]


@dataclass
class Rollouts:
    """Several captions for each input: as text to score, and as tokens to replay."""

    texts: list[list[str]]
    ended: list[list[bool]]
    tokens: Tensors

    def first(self, count: int) -> Tensors:
        return {name: tensor[:, :count] for name, tensor in self.tokens.items()}


class CaptionerAdapter:
    def __init__(self, model: Captioner, processor: CaptioningProcessor | None) -> None:
        if not isinstance(model, Captioner):
            raise ValueError(
                f"Cannot train a {type(model).__name__}. Use a model from modeling_captioning, loaded without "
                "trust_remote_code."
            )
        self.model = model
        self.processor = processor or model.attached_processor()
        if len(self.processor.tokenizer) != model.config.vocab_size:
            raise ValueError(
                f"The processor has {len(self.processor.tokenizer)} tokens and the model {model.config.vocab_size}. "
                "Leave processing_class out to use the model's own."
            )
        model.attach_processor(self.processor)
        self.supervised_weight: float = getattr(model.config, "supervised_weight", 0.0)
        self._tasks = {column: key for column, key in _TASK_COLUMNS.items() if getattr(model.config, key, None)}
        self.has_extra_tasks = bool(self._tasks)

    def encode(self, dataset: Dataset) -> EncodedRows:
        return EncodedRows(dataset, self.model, self.processor)

    def report_missing_labels(self, dataset: Dataset) -> None:
        for column in self._tasks.keys() - set(dataset.column_names):
            remedy = "add_supertags" if column == "tags" else "add_objects"
            logger.warning(
                "The data has no %s, so that task is not trained. dataset_scripts.%s adds them.", column, remedy
            )

    @torch.no_grad()
    def prepare_for(self, rows: EncodedRows) -> None:
        """Gives a new model the statistics of its training features."""
        if self.model.standardizer.is_fitted:
            return
        cells = getattr(self.model.config, "grid_size", 1) ** 2
        count = _STATISTICS_PIXEL_INPUTS if rows.features is None else _STATISTICS_VECTORS // cells
        features = []
        for chunk in torch.linspace(0, len(rows) - 1, min(count, len(rows))).round().long().split(32):
            inputs = {name: tensor.to(self.model.device) for name, tensor in rows.inputs(chunk.tolist()).items()}
            features.append(inputs["features"] if "features" in inputs else self.model.encode(**inputs))
        self.model.standardizer.fit(torch.cat(features))

    def backbone_parameters(self) -> list[nn.Parameter]:
        return list(self.model.encoder.parameters())

    def forward(
        self,
        wrapped: nn.Module,
        inputs: Tensors,
        targets: Tensors | None,
        replay: Tensors | None = None,
        smoothing: float = 0.0,
    ) -> ModelOutput:
        """Goes through the model as `Trainer` wrapped it; otherwise the gradients of several devices are not joined."""
        return wrapped(**inputs, **(targets or {}), **(replay or {}), label_smoothing=smoothing)

    def roll_out(self, inputs: Tensors, samples: int, greedy: bool) -> Rollouts:
        words, tags, _ = self.model.roll_out(**inputs, samples=samples, greedy=greedy)
        on_host, width = words.cpu(), words.shape[1]
        texts = self.processor.texts(on_host)
        return Rollouts(
            texts=[texts[start : start + width] for start in range(0, len(texts), width)],
            ended=(on_host == self.model.config.eos_token_id).any(-1).tolist(),
            tokens={"rollout": words} if tags is None else {"rollout": words, "rollout_tags": tags},
        )

    def encoded_once(self, inputs: Tensors) -> Tensors:
        """Inputs that spare the backbone a second pass, where no gradient is needed."""
        return inputs if "features" in inputs else {"features": self.model.encode(**inputs)}

    def caption(self, inputs: Tensors) -> list[str]:
        return self.processor.texts(
            self.model.generate(**inputs, num_return_sequences=1, return_dict_in_generate=False)
        )

    def calibrate_objects(self, logits: Tensor, present: Tensor) -> None:
        self.model.object_classifier.calibrate(logits, present)

    def load_weights(self, folder: Path) -> None:
        # Not `load_state_dict` on the file: transformers may rename a backbone's weights when it saves them.
        self.model.load_state_dict(type(self.model).from_pretrained(folder).state_dict())

    def facts(self) -> dict[str, Any]:
        """What a model card says about the model."""
        config, tokenizer = self.model.config, self.processor.tokenizer
        model_of_tokens = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["type"]
        return {
            "architecture": config.model_type,
            "backbone": config.backbone_name or config.vision_config.model_type,
            "backbone_trained": any(weight.requires_grad for weight in self.backbone_parameters()),
            "parameters": self.model.num_parameters(),
            "tokenizer": "word" if model_of_tokens == "WordLevel" else "subword",
            "vocabulary": config.vocab_size,
            "image_size": self.processor.image_size,
            "max_caption_length": self.processor.max_caption_length,
            "decoding": describe_decoding(resolve_options(self.model.generation_config, None, {})),
            **{column: len(getattr(config, key)) for column, key in self._tasks.items()},
        }

"""The adapter for this package's own models."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor, nn
from transformers.utils import ModelOutput

from caption_common.progress import progress_bar
from dataset_scripts.cache.feature_store import FeatureStore
from dataset_scripts.cache.features import cached_features, feature_store, has_lasting_features
from dataset_scripts.cache.word_vectors import has_text_tower
from dataset_scripts.selection import keep_inputs
from modeling_captioning import bundled
from modeling_captioning.decoding_options import describe_decoding, set_decoding
from modeling_captioning.decoding_tags import count_tags
from modeling_captioning.likely_words import LikelyWords
from modeling_captioning.memory import FEATURES_ADVICE, BatchLimit
from modeling_captioning.model_folder import WORDS_NAME
from modeling_captioning.modeling_base import Captioner
from modeling_captioning.predictor import CaptionerPredictor
from modeling_captioning.processing_captioning import CaptioningProcessor
from modeling_captioning.styling import learn_style
from modeling_captioning.vocabulary import kind_of, length_limit, whole_length
from trainers.adapters.base import Adapter, Rollouts, Tensors
from trainers.adapters.captioner_rows import CaptionerRows, TextRows, labels_of
from trainers.likely_words import MOST_INPUTS, examples_in
from trainers.text.bridge import FEWEST_PICTURES, MOST_PICTURES
from trainers.text.new_words import learn_new_words, learn_typed_words
from trainers.text.preparation import fit_bridge

logger = logging.getLogger(__name__)

# Vectors from which feature statistics are estimated; from pixels, inputs.
_STATISTICS_VECTORS = 16384
_STATISTICS_PIXEL_INPUTS = 128
_TOKENS_AT_ONCE = 600  # Until the backward pass, each holds 2 MB of SmolVLM's activations.
_ROWS_AT_ONCE = 256
_TASK_COLUMNS = {"tags": "tag_names", "objects": "object_names"}


class CaptionerAdapter(CaptionerPredictor, Adapter):
    def __init__(self, model: Captioner, processor: CaptioningProcessor | None = None) -> None:
        super().__init__(model, processor)
        if processor is not None:
            model.attach_processor(processor)
        if model.is_pretrained:
            self.start = "lora"
        self.supervised_weight = getattr(model.config, "supervised_weight", 0.0)

    def task_names(self) -> dict[str, list[str]]:
        return {task: names for task, key in _TASK_COLUMNS.items() if (names := getattr(self.model.config, key, None))}

    def encode(self, dataset: Dataset) -> CaptionerRows:
        self.require_fitting(dataset)
        return CaptionerRows(dataset, self.model, self.processor)

    def embed(self, files: Sequence[str]) -> Tensor:
        if not has_lasting_features(self.model):
            return super().embed(files)
        features = cached_features(files, self.model, self.processor, store=self._store)
        return self.vectors({"features": features[range(len(files))]})

    @cached_property
    def _store(self) -> FeatureStore:
        return feature_store(self.model, self.processor)

    def prepare_for(self, rows: Any) -> None:
        """Gives a new model the statistics of its training features and captions."""
        for column in self.task_names().keys() - set(rows.dataset.column_names):
            remedy = "add_supertags" if column == "tags" else "add_objects"
            logger.warning("The data has no %s, so that task is not trained. captioner.%s adds them.", column, remedy)
        self.decoding()  # Refuses what cannot decode, before any step.
        super().prepare_for(rows)
        self.model.prepare_for_training()
        if not self.model.standardizer.is_fitted:
            self._fit_standardizer(rows)
        if rows.tags is not None and self.model.word_given_tag is None:
            self.model.attach_tag_dictionary(count_tags(rows.tagged_tokens()))

    @torch.no_grad()
    def _fit_standardizer(self, rows: CaptionerRows) -> None:
        config = self.model.config
        if config.stored_features:
            count = _STATISTICS_VECTORS // (rows.inputs([0])["features"].shape[1] if config.attends else 1)
        elif rows.features is not None:
            count = _STATISTICS_VECTORS // getattr(config, "grid_size", 1) ** 2
        else:
            count = _STATISTICS_PIXEL_INPUTS

        def vectors_of(part: list[int]) -> Tensor:
            inputs = {name: tensor.to(self.model.device) for name, tensor in rows.inputs(part).items()}
            features, mask = self.model.as_decoder_reads(self.features(inputs)["features"], inputs.get("feature_mask"))
            features = features[..., : config.feature_size]
            return features.flatten(0, -2) if mask is None else features[mask]

        chosen = torch.linspace(0, len(rows) - 1, min(max(count, 32), len(rows))).round().long().tolist()
        limit = BatchLimit("Computing features", FEATURES_ADVICE, size=32)
        self.model.standardizer.fit(torch.cat(limit.map(vectors_of, chosen)))

    def likely_words(self) -> LikelyWords | None:
        return self.model.likely_words

    def can_fit_likely_words(self) -> bool:
        """The features of a backbone that is trained would move away from under it."""
        return not self.model.config.train_backbone

    def text_tower(self, backbone: str | None) -> str | None:
        config = self.model.config
        if self.model.is_pretrained:
            return bundled.backbone_name()
        is_plain = not (config.stored_features or config.attends or config.stage_sizes)
        return backbone if is_plain and has_text_tower(str(backbone)) else None

    @torch.no_grad()
    def word_features(self, files: Sequence[str]) -> Tensor:
        if not self.model.is_pretrained:
            rows = self.encode(Dataset.from_dict({"file": files, "captions": [[]] * len(files)}))
            return self._word_features_of(rows, range(len(rows)))
        # The cache holds a picture's tokens too, which would take five times as long.
        tower = self.model.encoder.word_tower
        shown = progress_bar(files, desc="Looking at labelled inputs", unit="file", delay=5, disable=None)
        return torch.cat([tower(self.stack([self.read(file)])["pixel_values"]).float().cpu() for file in shown])

    def _word_features_of(self, rows: CaptionerRows, chosen: Sequence[int]) -> Tensor:
        batches = (rows.inputs(chosen[start : start + _ROWS_AT_ONCE]) for start in range(0, len(chosen), _ROWS_AT_ONCE))
        return torch.cat([self.model.word_features(batch["features"], batch.get("feature_mask")) for batch in batches])

    def fit_likely_words(self, rows: CaptionerRows) -> None:
        if self.word_lessons is None:
            return
        chosen = range(0, len(rows), math.ceil(len(rows) / MOST_INPUTS))
        examples = examples_in(rows.dataset.select(chosen), [rows.with_slots[row] for row in chosen])
        files, pooled = [rows.files[row] for row in chosen], self._word_features_of(rows, chosen)
        words, left_out = self.word_lessons.fit(files, pooled, examples, self.processor) or (None, None)
        self.model.attach_likely_words(words and words.to_bytes())
        if words is not None and left_out is not None and words.are_in_prompt:
            # The classifier has not met the rows that were not chosen, so its own evidence of those is fair.
            evidence = words.evidence(self._word_features_of(rows, range(len(rows))))
            evidence[list(chosen)] = left_out
            rows.word_ids = words.prompt(evidence)

    def trained_weights(self) -> Tensors:
        weights = super().trained_weights()
        if self.word_lessons is not None:
            content = np.frombuffer(self.model.stored_likely_words() or b"", np.uint8)
            weights[WORDS_NAME] = torch.tensor(content)
        return weights

    def load_trained_weights(self, weights: Tensors) -> None:
        super().load_trained_weights(weights)
        if WORDS_NAME in weights:
            self.model.attach_likely_words(weights[WORDS_NAME].numpy().tobytes())

    def captions_at_once(self) -> int | None:
        if self.model.is_pretrained and self.device.type == "cpu":
            return max(1, _TOKENS_AT_ONCE // self.processor.max_caption_length)
        return None

    def backbone_parameters(self) -> list[nn.Parameter]:
        return list(self.model.encoder.parameters())

    def forward(
        self,
        wrapped: Callable[..., Any] | None,
        inputs: Tensors,
        targets: Tensors | None,
        replay: Tensors | None = None,
        smoothing: float = 0.0,
    ) -> ModelOutput:
        model = self.model if wrapped is None else wrapped
        return model(**inputs, **(targets or {}), **(replay or {}), label_smoothing=smoothing)

    def roll_out(self, inputs: Tensors, samples: int, greedy: bool) -> Rollouts:
        words, tags, _ = self.model.roll_out(**inputs, samples=samples, greedy=greedy)
        on_host, width = words.cpu(), words.shape[1]
        texts = self.processor.with_slots_filled(self.processor.texts(on_host), inputs.get("context_ids"))
        return Rollouts(
            texts=[texts[start : start + width] for start in range(0, len(texts), width)],
            ended=(on_host == self.model.config.eos_token_id).any(-1).tolist(),
            tokens={"rollout": words} if tags is None else {"rollout": words, "rollout_tags": tags},
        )

    @property
    def temperature(self) -> float:
        return self.model.config.logit_temperature

    def set_temperature(self, temperature: float) -> None:
        self.model.config.logit_temperature = temperature

    def set_decoding(self, changes: dict[str, Any]) -> str:
        return describe_decoding(set_decoding(self.model, changes))

    def searches_slowly(self) -> bool:
        return self.model.is_pretrained and self.decoding()["num_beams"] > 1

    @contextmanager
    def decoding_quickly(self) -> Iterator[None]:
        own = self.model.generation_config
        if self.searches_slowly():
            self.set_decoding({"num_beams": 1})
        try:
            yield
        finally:
            self.model.generation_config = own

    def word_loss(self, inputs: Tensors, labels: Tensor) -> Tensor:
        # A true tag would give away something of the words that follow it.
        tags = self.model.own_tags(labels, **inputs) if "tags" in self.task_names() else None
        return self.model(**inputs, labels=labels, tag_labels=tags).word_loss

    def calibrate_objects(self, line: Tensor) -> None:
        self.model.object_classifier.calibration.copy_(line)

    def starting_weights(self) -> nn.Module:
        return self.model if self.model.standardizer.is_fitted else self.model.encoder

    @property
    def vocabulary_kind(self) -> str:
        return kind_of(self.processor.tokenizer)

    def feature_mean(self) -> Tensor:
        return self.model.standardizer.mean.float().cpu()

    def fit_text_bridge(self, texts: Dataset, pictures: Dataset | None, backbone: str | None) -> None:
        config = self.model.config
        if (
            config.attends
            or config.stage_sizes
            or self.reads_features
            or config.train_backbone
            or self.vocabulary_kind != "word"
        ):
            raise ValueError(
                "--texts needs a model that reads one pooled feature of a frozen SigLIP backbone, and writes whole "
                "words. Leave out --model, --backbone, --recipe and --init to start from the bundled model, which does."
            )
        if pictures is None or len(pictures) < FEWEST_PICTURES:
            raise ValueError(
                f"With this backbone, --texts needs {FEWEST_PICTURES} captioned training pictures, to learn how "
                "pictures differ from their words. Leave out --backbone and --init to start from the bundled model."
            )
        rows = self.encode(keep_inputs(pictures, MOST_PICTURES, seed=0))
        sentences = labels_of(texts["captions"][:], self.processor)
        features = self.vectors(rows.inputs(range(len(rows))))
        fit_bridge(self.model, self.processor, str(backbone or config.backbone_name), sentences, rows.labels, features)

    def encode_texts(self, texts: Dataset) -> Any:
        return TextRows(texts, self.model, self.processor) if self.model.text_bridge() else super().encode_texts(texts)

    def learn_words(self, groups: list[list[str]], backbone: str, min_count: int | None) -> None:
        learn_new_words(self.model, self.processor, self.text_bridge(), backbone, groups, min_count)

    def learn_typed_words(
        self, groups: list[list[str]], backbone: str, min_count: int | None, keep_others: bool
    ) -> None:
        learn_typed_words(self.model, self.processor, self.text_bridge(), backbone, groups, min_count, keep_others)

    def lengthen_for(self, groups: list[list[str]], also_decoding: bool) -> None:
        lengths = [[len(ids) for ids in self.processor.token_ids(captions)] for captions in groups]
        usual = max(self.processor.max_caption_length, *map(length_limit, lengths))
        is_lossy = self.vocabulary_kind == "word"
        self.processor.max_caption_length = usual if is_lossy else max(usual, *map(whole_length, lengths))
        if also_decoding:
            self.model.generation_config.max_new_tokens = self.model.steps_for(usual)
        self.model.attach_processor(self.processor)

    def use_context(self, columns: list[str], slots: list[str] | None = None) -> None:
        if not hasattr(self.model.config, "context_columns"):
            return super().use_context(columns)
        self.context_columns = self.model.config.context_columns = self.processor.context_columns = columns
        if slots is not None:
            self.processor.context_slots = slots
        self.model.attach_processor(self.processor)

    def learn_style(self, captions: list[str] | None) -> None:
        self.processor.style = captions and learn_style(captions)
        self.model.attach_processor(self.processor)

    def load_checkpoint(self, folder: Path) -> None:
        # Not `load_state_dict` on the file: transformers may rename a backbone's weights when it saves them.
        saved = type(self.model).from_pretrained(folder)
        self.model.load_state_dict(saved.state_dict())
        self.model.attach_likely_words(saved.stored_likely_words())

    def facts(self) -> dict[str, Any]:
        config = self.model.config
        if config.stored_features:
            reads = {"backbone": "none", "feature_size": config.feature_size}
        else:
            reads = {
                "backbone": config.backbone_name or config.vision_config.model_type,
                **({"revision": config.backbone_revision} if config.backbone_revision else {}),
                "backbone_trained": any(weight.requires_grad for weight in self.backbone_parameters()),
                "image_size": self.processor.image_size,
            }
        return {
            "architecture": config.model_type,
            **reads,
            "parameters": self.model.num_parameters(),
            "tokenizer": self.vocabulary_kind,
            "vocabulary": config.vocab_size,
            "max_caption_length": self.processor.max_caption_length,
            "decoding": describe_decoding(self.decoding()),
            **{name: getattr(config, name) for name in ("prompt", "lora_rank") if hasattr(config, name)},
            **({"context_columns": list(self.context_columns)} if self.context_columns else {}),
            **({"likely_words": len(words.words)} if (words := self.likely_words()) else {}),
            **({"word_tower": name} if (name := getattr(config, "word_tower_name", None)) else {}),
            **({"keeps_style": True} if self.processor.style else {}),
            **{name: True for name in ("feature_skip", "sees_motion") if getattr(config, name, False)},
            **({"backbone_stages": len(config.stage_sizes)} if config.stage_sizes else {}),
            **{task: len(names) for task, names in self.task_names().items()},
        }

"""All that training, scoring and labelling ask of a model. They know nothing else about it."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from transformers.utils import ModelOutput

from dataset_scripts.context import context_columns
from dataset_scripts.seen_inputs import SeenInputs
from dataset_scripts.stored_features.locators import has_stored_features
from model_cards.record import attach_record, record_of
from modeling_captioning.decoding_cider import NgramFrequencies
from modeling_captioning.decoding_state import Tensors
from modeling_captioning.likely_words import LikelyWords
from modeling_captioning.predictor import Predictor
from trainers.adapters.rows import Rows
from trainers.likely_words import WordLessons
from trainers.text.bridge import TextBridge

_NGRAM_INPUTS = 20000


@dataclass
class Rollouts:
    """Several captions for each input: as text to score, and as tokens to replay."""

    texts: list[list[str]]
    ended: list[list[bool]]
    tokens: Tensors

    def first(self, count: int) -> Tensors:
        return {name: tensor[:, :count] for name, tensor in self.tokens.items()}


class Adapter(Predictor):
    """A `Predictor` that also reads data sets, is trained, and keeps a record of that.

    Attributes:
        start: Names the column of defaults, such as learning rates, that suits the model: see `arguments.py`.
        calibration_inputs: The most training inputs, and validation inputs, that a trainer calibrates on.
        confidence_batch_size: The most inputs that `vectors` and `confidence` take at once.
        word_lessons: If set, each training fits the classifier of likely words anew, at its first step.
    """

    start = "scratch"
    supervised_weight = 0.0
    calibration_inputs = (512, 300)
    confidence_batch_size = 16
    word_lessons: WordLessons | None = None

    def to(self, device: Any) -> None:
        self.model.to(device)

    # Reading and captioning data

    @abstractmethod
    def encode(self, dataset: Dataset) -> Rows:
        """The data as the model reads it. A frozen backbone's features come from the cache."""

    def require_fitting(self, data: Any) -> None:
        """A model reads either stored features or media, and either needs known facts or reads none."""
        if set(given := context_columns(data)) != set(self.context_columns):
            raise ValueError(
                f"This model was trained with the facts {list(self.context_columns)}, and the data has {given}. Name "
                "just those with --context-column."
            )
        if self.reads_features and not has_stored_features(data):
            raise ValueError(
                "This model was trained on stored features, and has no backbone to read pictures or clips. Give the "
                "data's features with --features."
            )
        if has_stored_features(data) and not self.reads_features:
            raise ValueError(
                "This model reads pictures and clips, not stored features. Give it those, without --features."
            )

    @torch.no_grad()
    def embed(self, files: Sequence[str]) -> Tensor:
        """The `vectors` of a few files. Training then finds their features in the cache, if it uses that."""
        return torch.cat([self.vectors(self.features(self.stack([self.read(file)]))) for file in files])

    def caption(self, inputs: Tensors) -> list[str]:
        """Decodes as the saved model will."""
        return [captions[0].text for captions in self.write(inputs, num_return_sequences=1)]

    @abstractmethod
    def set_decoding(self, changes: dict[str, Any]) -> str:
        """Changes the model's generation config, and returns a phrase for it to stand beside a score."""

    def searches_slowly(self) -> bool:
        """Whether its own decoding of some captions takes longer than training on them."""
        return False

    def decoding_quickly(self) -> AbstractContextManager[Any]:
        """While this holds, a model that searches slowly is greedy."""
        return nullcontext()

    # Training

    def prepare_for(self, rows: Any) -> None:
        """Is called with the training rows before the first step."""
        self.files.attach_calibration(None)  # It is for the weights as they were.
        if self.files.ngram_frequencies() is None and any(rows.captions):
            chosen = range(0, len(rows), math.ceil(len(rows) / _NGRAM_INPUTS))
            self.files.attach_ngram_frequencies(NgramFrequencies.count(list(map(rows.token_ids, chosen))))

    def captions_at_once(self) -> int | None:
        """The most that a pass should train on. A CPU that runs out of memory gives no error to recover from."""
        return None

    def joining_a_trainer(self) -> AbstractContextManager[Any]:
        """Holds while `Trainer` inspects the model."""
        return nullcontext()

    def set_training(self, mode: bool) -> bool:
        """Switches between training and evaluation mode, and returns the former mode."""
        former = self.model.training
        self.model.train(mode)
        return former

    def trainable_parameters(self) -> list[nn.Parameter]:
        return [weight for weight in self.model.parameters() if weight.requires_grad]

    @abstractmethod
    def backbone_parameters(self) -> list[nn.Parameter]: ...

    @abstractmethod
    def forward(
        self,
        wrapped: Callable[..., Any] | None,
        inputs: Tensors,
        targets: Tensors | None,
        replay: Tensors | None = None,
        smoothing: float = 0.0,
    ) -> ModelOutput:
        """The `loss` of the targets, and the `log_probs` and `entropy` of the replayed captions.

        A training step gives the model as `Trainer` wrapped it, or the gradients of several devices are not joined.
        """

    @abstractmethod
    def roll_out(self, inputs: Tensors, samples: int, greedy: bool) -> Rollouts:
        """Samples from exactly the distribution that `forward` differentiates, and then the greedy caption."""

    @property
    @abstractmethod
    def temperature(self) -> float:
        """Divides the logits in `roll_out` and in their replay."""

    @abstractmethod
    def set_temperature(self, temperature: float) -> None: ...

    def validation_targets(self, targets: Tensors) -> Tensors:
        return targets

    def task_names(self) -> dict[str, list[str]]:
        """The names of the "objects" and the "tags", for those of these tasks that the model has."""
        return {}

    @property
    def has_extra_tasks(self) -> bool:
        return bool(self.task_names())

    def word_loss(self, inputs: Tensors, labels: Tensor) -> Tensor:
        """What compares between models with different extra tasks."""
        raise NotImplementedError

    def calibrate_objects(self, line: Tensor) -> None:
        raise NotImplementedError

    # Wording. A pretrained tokenizer spells any word as it was typed, so by default there is nothing to fit.

    @property
    def vocabulary_kind(self) -> str:
        """`word` is in lower case without marks, `typed` holds words and marks as they were typed."""
        return "subword"

    def text_bridge(self) -> TextBridge | None:
        content = self.files.text_bridge()
        return None if content is None else TextBridge.from_bytes(content)

    def fit_text_bridge(self, texts: Dataset, pictures: Dataset | None, backbone: str | None) -> None:
        raise ValueError("--texts needs one of this package's own models. Leave out --init for the bundled one.")

    def encode_texts(self, texts: Dataset) -> Rows:
        raise ValueError("Learning from sentences without pictures needs a model with a text bridge.")

    def learn_words(self, groups: list[list[str]], backbone: str, min_count: int | None) -> None:
        """Adds the words that occur `min_count` times in one of these groups of captions."""

    def learn_typed_words(
        self, groups: list[list[str]], backbone: str, min_count: int | None, keep_others: bool
    ) -> None:
        """Makes the vocabulary a typed one that spells these captions, with or without the words that they lack."""

    def lengthen_for(self, groups: list[list[str]], also_decoding: bool) -> None:
        """Raises the limit on a caption's length to suit each group of captions."""

    def use_context(self, columns: list[str], slots: list[str] | None = None) -> None:
        """From now on it reads these facts about each input, and learns to write these slots for them."""
        raise ValueError("Only SmolVLM reads the facts of --context-column. Leave out --init, --model and --backbone.")

    def learn_style(self, captions: list[str] | None) -> None:
        """Writes with the case and punctuation of these captions from now on; with None, plainly."""

    # Likely words

    def likely_words(self) -> LikelyWords | None:
        return None

    def can_fit_likely_words(self) -> bool:
        return False

    def text_tower(self, backbone: str | None) -> str | None:
        """The model whose text tower puts words among the `word_features`, if any does."""
        raise NotImplementedError

    def word_features(self, files: Sequence[str]) -> Tensor:
        """(inputs, channels), on the CPU: what the classifier reads."""
        raise NotImplementedError

    def fit_likely_words(self, rows: Any) -> None:
        """Is called with the training rows after any validation of the start, which so remains the start."""

    # What is stored

    def trained_weights(self) -> Tensors:
        """A copy, on the CPU, of all that training can change."""
        weights, state = self.model.named_parameters(remove_duplicate=False), self.model.state_dict()
        frozen = {name for name, weight in weights if not weight.requires_grad}
        return {name: state[name].to("cpu", copy=True).contiguous() for name in state if name not in frozen}

    def load_trained_weights(self, weights: Tensors) -> None:
        self.model.load_state_dict(weights, strict=False)

    def starting_weights(self) -> nn.Module:
        """The part of the model that tells one run's start from another's."""
        return self.model

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """What a model card says about the model."""

    def record(self) -> dict[str, Any]:
        """The record of the model's training so far."""
        return record_of(self.files)

    def attach_record(self, record: dict[str, Any]) -> None:
        attach_record(self.files, record)

    def seen(self) -> SeenInputs:
        """The inputs that the model has met, in this run and in all before it."""
        content = self.files.seen_inputs()
        return SeenInputs.from_bytes(content) if content else SeenInputs(is_complete=not self.record()["stages"])

    def attach_seen(self, seen: SeenInputs) -> None:
        self.files.attach_seen_inputs(seen.to_bytes())

    def save_checkpoint(self, folder: Path) -> None:
        self.save(folder)

    @abstractmethod
    def load_checkpoint(self, folder: Path) -> None: ...

    def require_pushable(self) -> None:
        """Refuses a model that nobody could load from the Hub."""

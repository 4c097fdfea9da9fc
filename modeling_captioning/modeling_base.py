"""`Captioner`: all that training, scoring and captioning ask of a model, and what our architectures share."""

import logging
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationConfig, GenerationMixin, initialization
from transformers.utils import ModelOutput

from .confidence import Calibration, NgramFrequencies, agreement, uncalibrated_confidence
from .configuration_captioning import (
    FORMAT_VERSION,
    CaptionerConfig,
    describe_decoding,
    merged_options,
    options_to_save,
)
from .decoding import Decoded, DecoderState, Step, Tensors, decode, evenly_spread, search, without_tail
from .layers import Dropout, at_least_float32, linear, loop_over_steps, target_log_probs
from .likely_words import LikelyWords
from .model_folder import (
    CALIBRATION_NAME,
    NGRAMS_NAME,
    PROCESSOR_FILES,
    WORDS_NAME,
    FolderModel,
    installed,
    optional_file,
)
from .pipeline_captioning import DETAILS
from .processing_captioning import IGNORED, CaptioningProcessor
from .vision import NoBackbone, Standardizer, VisionEncoder, WordTower, build_backbone, clip_length, masked_mean
from .words import best_without_blank, has_blank_slot

logger = logging.getLogger(__name__)

# Gives a probability of exactly zero, and unlike -inf can be multiplied by it. It fits float16.
NEVER = -1e4
# An output layer's weights are far smaller than suits an LSTM's input.
_SHARED_EMBEDDING_SCALE = 10.0
# With fewer channels than this, such as one for each object, no other channel makes up for one that is dropped.
_NARROW_FEATURES = 256
AROUND_BLANKS = {"num_beams": 8, "num_return_sequences": 8, "length_penalty": 0.0, "consensus_samples": 0}
DROPOUT_LAYERS = {
    "dropout": "output_dropout",
    "embedding_dropout": "embedding_dropout",
    "feature_dropout": "feature_dropout",
}


@dataclass
class CaptionerOutput(ModelOutput):
    """`loss` and its parts are summed within a caption and averaged over the captions in `labels`."""

    loss: Tensor | None = None
    word_loss: Tensor | None = None
    tag_loss: Tensor | None = None
    object_loss: Tensor | None = None
    predicted_tags: Tensor | None = None  # like labels
    object_logits: Tensor | None = None  # (batch, categories)
    log_probs: Tensor | None = None  # (batch, captions), of the rollout
    entropy: Tensor | None = None  # per token of the rollout, in nats


@dataclass
class GeneratedCaptions(ModelOutput):
    sequences: Tensor | None = None  # (batch * captions, 1 + steps), from the start token on
    sequences_scores: Tensor | None = None
    tags: Tensor | None = None  # (batch * captions, steps)


class Caption(NamedTuple):
    text: str
    score: float  # -inf if more captions were asked for than exist
    tokens: Tensor  # (steps,) on the CPU, negative past the text
    ended: bool
    details: dict[str, Any]  # what the options in DETAILS asked for


class Captioner(FolderModel, GenerationMixin):
    """A backbone, a decoder and an output layer. An architecture defines `start` and `advance`.

    An ensemble and a model of transformers are subclasses too, so that what is written here serves every model.
    `inputs` is always a batch, as `stack` gives it.

    Example:
        >>> class GruCaptioner(Captioner):
        ...     config_class = GruConfig
        ...
        ...     def start(self, features):
        ...         return self.first_state(context={}, memory={"hidden": self.projection(features).tanh()})
        ...
        ...     def advance(self, state, fed):
        ...         hidden = self.gru(fed, state.memory["hidden"])
        ...         return {"hidden": hidden}, state.remember(hidden=hidden)
    """

    config: CaptionerConfig
    generation_config: GenerationConfig
    likely_words: LikelyWords | None
    encoder_class = VisionEncoder
    card_title = "Captioner"
    card_summary = "A decoder reads the input's features and writes the caption."
    # What `captioner train` starts from, in the form of a recipe, and what a new model decodes with.
    default_recipe: ClassVar[dict[str, Any]] = {}
    default_decoding: ClassVar[dict[str, Any]] = {"num_beams": 3, "length_penalty": 0.7}
    starting_point = "scratch"  # Which of the trainers' defaults, such as learning rates, suit it.
    is_pretrained = False  # Whether the decoder, too, comes with published weights. Such a decoder is slow.
    takes_facts = False
    teaches_by_sampling = False  # Whether a student learns more from its samples than from its best caption.
    search_horizon = math.inf  # How far beam search looks ahead before it stops. transformers looks no step ahead.
    drops_cut_sentence = False  # Whether a text that reaches its limit ends on its last whole sentence.
    confidence_samples = 32  # How many samples a caption is compared with.
    confidence_batch_size = 16
    calibration_inputs = (512, 300)  # The most training inputs, and validation inputs, that a trainer calibrates on.
    main_input_name = "pixel_values"
    input_modalities = ("image", "video")
    _supports_sdpa = True

    def __init__(self, config: CaptionerConfig) -> None:
        super().__init__(config)
        self._processor: Any = None
        self.register_module("likely_words", None)
        self._add_shared_layers()

    # Building

    def _add_shared_layers(self) -> None:
        config = self.config
        self.encoder: Any = NoBackbone() if config.stored_features else self._new_encoder()
        self.standardizer = Standardizer(config.feature_size, config.stage_sizes)
        if not config.shared_embedding:
            self.word_embedding = nn.Embedding(config.vocab_size, config.embedding_size)
        self.word_head = nn.Linear(config.hidden_size, config.vocab_size)
        self.feature_dropout = Dropout(config.feature_dropout)
        self.embedding_dropout = Dropout(config.embedding_dropout)
        self.output_dropout = Dropout(config.dropout)
        self.freeze_as_configured()

    def _new_encoder(self) -> VisionEncoder:
        config = self.config
        backbone = build_backbone(config.vision_config, with_pooler=config.pooling == "pooler")
        return self.encoder_class(
            backbone, config.pooling, getattr(config, "grid_size", None), bool(config.stage_sizes)
        )

    @classmethod
    def processor_for(cls, backbone: str | Path, captions: Iterable[Any], **settings: Any) -> CaptioningProcessor:
        """The processor that `from_backbone` needs. `settings` are those of `CaptioningProcessor.from_backbone`."""
        return CaptioningProcessor.from_backbone(backbone, captions, **settings)

    @classmethod
    def from_backbone(cls, backbone: str | Path, processor: CaptioningProcessor, **settings: Any) -> Self:
        """An untrained captioner on a pretrained vision model. `settings` are those of the model's config.

        With `pool_stages=True`, the LSTM captioner also reads the backbone's earlier stages, which keep the colours
        and textures that a classifier's last stage has learnt to ignore.
        """
        return installed("backbones").on_backbone(cls, backbone, processor, settings)

    @classmethod
    def for_features(cls, processor: CaptioningProcessor, **settings: Any) -> Self:
        """An untrained captioner with no backbone, for a processor from `CaptioningProcessor.for_features`."""
        if processor.feature_size is None:
            raise ValueError("This processor reads pixels. Make one with CaptioningProcessor.for_features.")
        config: dict[str, Any] = {"stored_features": True, "feature_size": processor.feature_size}
        if processor.feature_size < _NARROW_FEATURES:
            config["feature_dropout"] = 0.0
        return cls._untrained(processor, config | settings)

    @classmethod
    def _untrained(cls, processor: CaptioningProcessor, settings: dict[str, Any]) -> Self:
        tokenizer = processor.tokenizer
        special = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")}
        vocabulary = {"vocab_size": len(tokenizer), "unk_token_id": tokenizer.unk_token_id, **special}
        model = cls(cls.config_class(**vocabulary | settings))
        model.generation_config = GenerationConfig(
            max_new_tokens=cls.steps_for(processor.max_caption_length),
            min_new_tokens=1,
            **cls.default_decoding,
            **special,
        )
        model.attach_processor(processor)
        return model.eval()

    @staticmethod
    def steps_for(caption_length: int) -> int:
        """The limit on decoding that suits training captions of up to so many tokens."""
        return caption_length + 1

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Embedding):
            initialization.normal_(module.weight)
        elif module is self.word_head and self.config.shared_embedding:
            initialization.normal_(module.weight, std=0.5 / _SHARED_EMBEDDING_SCALE)
            initialization.zeros_(module.bias)
        elif isinstance(module, nn.Linear | nn.LSTM | nn.LSTMCell):
            bound = (module.in_features if isinstance(module, nn.Linear) else module.hidden_size) ** -0.5
            for weight in module.parameters():
                initialization.uniform_(weight, -bound, bound)

    # The processor, and the other files beside the weights

    @property
    def processor(self) -> Any:
        """The one that the model was made or saved with."""
        if self._processor is None:
            if any(name not in self.files for name in PROCESSOR_FILES):
                raise ValueError(
                    f"{self.name_or_path or 'The model'} has no processor: {', '.join(PROCESSOR_FILES)} must lie "
                    "beside its weights. Copy the whole model folder, or pass a CaptioningProcessor."
                )
            with tempfile.TemporaryDirectory() as folder:
                for name in PROCESSOR_FILES:
                    Path(folder, name).write_bytes(self.files[name])
                self._adopt(CaptioningProcessor.from_pretrained(folder), "Copy the whole model folder again.")
        return self._processor

    def use_processor(self, given: Any) -> None:
        """Takes a user's processor, if there is one."""
        if given is not None:
            self._adopt(given, "Leave the processor out to use the one that was saved with it.")

    def _adopt(self, processor: CaptioningProcessor, remedy: str) -> None:
        if len(processor.tokenizer) != self.config.vocab_size:
            raise ValueError(
                f"The processor has {len(processor.tokenizer)} tokens and the model {self.config.vocab_size}. {remedy}"
            )
        if self.config.vocabulary_digest not in (None, processor.vocabulary_digest()):
            raise ValueError(
                f"The tokenizer is not the one that {self.name_or_path or 'the model'} was trained with, so its "
                f"captions would be nonsense. {remedy}"
            )
        self.attach_processor(processor)

    def attach_processor(self, processor: CaptioningProcessor) -> None:
        """Its vocabulary is the model's from now on."""
        self._processor, self.config.vocabulary_digest = processor, processor.vocabulary_digest()

    def ngram_frequencies(self) -> NgramFrequencies | None:
        """Those of the training captions, once the model has been trained."""
        return NgramFrequencies.from_bytes(self.files[NGRAMS_NAME]) if NGRAMS_NAME in self.files else None

    def calibration(self) -> Calibration | None:
        """What confidence needs, once the model has been trained with validation."""
        return Calibration.from_bytes(self.files[CALIBRATION_NAME]) if CALIBRATION_NAME in self.files else None

    def attach_likely_words(self, content: bytes | None) -> None:
        """Takes what `LikelyWords.to_bytes` gave."""
        self.attach(WORDS_NAME, content or None)
        self.likely_words = LikelyWords.from_bytes(content).to(self.device) if content else None

    def read_files(self, source: str | Path, **hub_options: Any) -> None:
        super().read_files(source, **hub_options)
        if self.config.has_likely_words:
            self.read_likely_words(source, **hub_options)

    def read_likely_words(self, source: str | Path, **hub_options: Any) -> None:
        if not (path := optional_file(source, WORDS_NAME, **hub_options)):
            raise ValueError(f"{source} lacks {WORDS_NAME}, which its captions need. Copy the whole model folder.")
        self.attach_likely_words(path.read_bytes())

    def write_model(self, folder: Path, **kwargs: Any) -> None:
        self.config.has_likely_words = self.likely_words is not None
        if self.likely_words is not None:
            self.config.format_version = FORMAT_VERSION
        if self._processor is not None:
            self._processor.save_pretrained(folder)
        with self.savable_decoding():
            super().write_model(folder, **kwargs)

    @contextmanager
    def savable_decoding(self) -> Iterator[None]:
        """No decoding setting may cost a trained model its weights."""
        chosen = self.generation_config
        try:
            self.set_decoding({})
            self.generation_config.validate(strict=True)
        except ValueError as error:
            logger.warning("The model is saved with greedy decoding, since its own cannot run: %s", error)
            kept = {name: value for name, value in vars(chosen).items() if name.endswith("_token_id")}
            if isinstance(chosen.max_new_tokens, int) and chosen.max_new_tokens > 0:  # Or long captions would be cut.
                kept["max_new_tokens"] = chosen.max_new_tokens
            self.generation_config = GenerationConfig(**kept)
        try:
            yield
        finally:
            self.generation_config = chosen

    def card_entries(self) -> dict[str, Any]:
        """What the training record and the card say about the model."""
        config, processor = self.config, self.processor
        entries: dict[str, Any] = {"architecture": config.model_type}
        if config.stored_features:
            entries |= {"backbone": "none", "feature_size": config.feature_size}
        else:
            entries["backbone"] = config.backbone_name or config.vision_config.model_type
            if config.backbone_revision:
                entries["revision"] = config.backbone_revision
            entries |= {"backbone_trained": not self.has_frozen_features, "image_size": processor.image_size}
        entries |= {"parameters": self.num_parameters(), "tokenizer": processor.vocabulary_kind}
        entries |= {"vocabulary": config.vocab_size, **self.entries_on_writing()}
        if processor.style:
            entries["keeps_style"] = True
        if config.stage_sizes:
            entries["backbone_stages"] = len(config.stage_sizes)
        return entries

    def entries_on_writing(self) -> dict[str, Any]:
        entries = {"max_caption_length": self.processor.max_caption_length}
        entries["decoding"] = describe_decoding(self.decoding())
        if self.processor.context_columns:
            entries["context_columns"] = self.processor.context_columns
        if self.likely_words is not None:
            entries["likely_words"] = len(self.likely_words.words)
        return entries

    # Reading inputs

    def read(self, source: Any) -> Any:
        """Decodes one input. What it returns can be read again."""
        return self.processor.read(source)

    def reader_for(self, files: Sequence[str]) -> Callable[[str], Any]:
        """`read`, for the files of a data set that is visited more than once."""
        return self.read

    def stack(self, read: Sequence[Any], **told: Tensor) -> Tensors:
        """A batch of what `read` gave. `told` holds any `context_ids` and `word_evidence` of these inputs."""
        return self.processor.stack(read) | told

    @property
    def members(self) -> list["Captioner"]:
        """The models that each read an input in their own way. `joined` makes one batch of theirs."""
        return [self]

    def joined(self, batches: list[Tensors]) -> Tensors:
        return batches[0]

    @property
    def has_frozen_features(self) -> bool:
        """Whether `encode` stays as it is in training, so that its features can be cached."""
        return not self.config.stored_features and not any(weight.requires_grad for weight in self.encoder.parameters())

    def encode(self, pixel_values: Tensor, image_sizes: Tensor | None = None) -> Tensor:
        """The backbone's features, exactly as the feature cache holds them."""
        features = self.encoder(pixel_values, image_sizes)
        if features.ndim == 3 and not self.config.train_backbone:
            limit = torch.finfo(torch.float16).max
            return features.clamp(-limit, limit).half()
        return features

    def encoded(self, inputs: dict[str, Any]) -> Tensors:
        """The batch on the model's device, in the form that is cheapest to decode more than once."""
        inputs = {name: tensor.to(self.device) for name, tensor in inputs.items() if tensor is not None}
        if ("pixel_values" in inputs) == ("features" in inputs):
            raise ValueError("Pass either pixel_values or features.")
        if "context_ids" in inputs and not getattr(self.config, "context_columns", None):
            raise ValueError("This model reads no facts. Leave out context_ids.")
        if "pixel_values" in inputs:
            inputs["features"] = self.encode(inputs.pop("pixel_values"), inputs.pop("image_sizes", None))
        return inputs

    def vectors(self, inputs: Tensors) -> Tensor:
        """(inputs, channels), on the CPU: each input's mean feature."""
        return self._mean_features(inputs).cpu()

    def _mean_features(self, inputs: Tensors) -> Tensor:
        features = inputs["features"][..., : self.config.feature_size].float()
        mask = inputs.get("feature_mask")
        return features if features.ndim == 2 else masked_mean(features, None if mask is None else mask.bool())

    def as_decoder_reads(self, features: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """A decoder that attends takes a lone vector as one region. One that does not takes the mean region."""
        if features.ndim not in (2, 3) or features.shape[-1] not in (
            self.config.feature_size,
            self.config.encoded_size,
        ):
            raise ValueError(
                f"features has the shape {tuple(features.shape)}, but this model reads (batch, "
                f"{self.config.feature_size}) or (batch, regions, {self.config.feature_size})."
            )
        if features.ndim == 2:
            return (features[:, None] if self.config.attends else features), None
        mask = None if mask is None else mask.bool()
        return (features, mask) if self.config.attends else (masked_mean(at_least_float32(features), mask), None)

    # Known facts and likely words

    def use_context(self, columns: list[str]) -> None:
        """From now on it reads these facts about each input."""
        if not self.takes_facts:
            raise ValueError(
                "Only SmolVLM and chat models read the facts of --context-column. Leave out --init, --model and "
                "--backbone."
            )
        self.processor.context_columns = columns

    def see_words_with(self, backbone: str | Path, frames: int | None = None) -> None:
        """Gets ready for likely words. If its own features do not serve, `backbone` reads so many `frames`."""

    @property
    def word_tower(self) -> WordTower | None:
        """The second backbone that `see_words_with` has added, if it needed one."""
        return None

    def word_features(self, inputs: Tensors) -> Tensor:
        """(inputs, channels): what the classifier of likely words reads."""
        return self._mean_features(inputs)

    def look_for_words(self, read: Sequence[Any]) -> Tensor:
        """The `word_features` of a model with a word tower, by that tower alone."""
        return cast(WordTower, self.word_tower)(self.processor.stack(read)["pixel_values"].to(self.device)).float()

    def word_evidence(self, inputs: Tensors) -> Tensor:
        """(inputs, words). A training input brings its own, as if the classifier had not learnt from it."""
        if "word_evidence" in inputs:
            return inputs["word_evidence"]
        return cast(LikelyWords, self.likely_words).evidence(self.word_features(inputs))

    # One step of the decoder

    def start(self, features: Tensor, mask: Tensor | None = None) -> DecoderState:
        """The state before the first word, one row per input.

        If the config has a `grid_size`, `features` is (inputs, regions, channels), and `mask` (inputs, regions), if
        any, is False for padding. If not, it is (inputs, channels).
        """
        raise NotImplementedError

    def start_on(self, inputs: Tensors) -> DecoderState:
        features, mask = self.as_decoder_reads(inputs["features"], inputs.get("feature_mask"))
        return self.start(features) if mask is None else self.start(features, mask)

    def start_from(self, inputs: dict[str, Any], gated: bool = True) -> Any:
        """Like any setting of decoding, the gate of likely words is no part of what training differentiates."""
        inputs = self.encoded(inputs)
        state = self.start_on(inputs)
        if self.likely_words is None or not gated:
            return state
        return state.remember(gate=self.likely_words.gate(self.word_features(inputs)) / self.temperature)

    def feed(self, words: Tensor, tags: Tensor | None) -> Tensor:
        """The part of a step that needs no memory, and so can be done for all steps at once."""
        return self.embed_words(words)

    def advance(self, state: DecoderState, fed: Tensor) -> tuple[Tensors, DecoderState]:
        """The rest of a step. Returns the readout, with `hidden` (captions, hidden size), and the next state."""
        raise NotImplementedError

    def embed_words(self, words: Tensor) -> Tensor:
        if self.config.shared_embedding:
            return self.embedding_dropout(_SHARED_EMBEDDING_SCALE * functional.embedding(words, self.word_head.weight))
        return self.embedding_dropout(self.word_embedding(words))

    def read_out(self, state: DecoderState, readout: Tensors) -> tuple[Tensor, Tensor | None]:
        """Word logits and tag logits."""
        logits = linear(self.output_dropout(readout["hidden"]), self.word_head.weight, state.context["word_bias"])
        return at_least_float32(logits), None

    def logits(self, state: DecoderState, readout: Tensors) -> tuple[Tensor, Tensor | None]:
        """`read_out` at the model's temperature: the one distribution of losses, samples, search and scores."""
        word_logits, tag_logits = self.read_out(state, readout)
        temperature = self.config.logit_temperature
        return (word_logits if temperature == 1 else word_logits / temperature), tag_logits

    def choose_tags(self, tag_logits: Tensor, words: Tensor) -> Tensor:
        """The tag that is fed back with each chosen word."""
        return tag_logits.argmax(-1)

    def step(self, state: DecoderState, words: Tensor, tags: Tensor | None = None) -> Step:
        readout, state = self.advance(state, self.feed(words, tags))
        return self.gated_step(state, readout, words)

    def gated_step(self, state: DecoderState, readout: Tensors, last_words: Tensor) -> Step:
        """The logits, raised for the likely words that a caption still lacks if the state has a gate."""
        word_logits, tag_logits = self.logits(state, readout)
        if self.likely_words is None or "gate" not in state.memory:
            return Step(word_logits, tag_logits, state)
        gate = self.likely_words.gate_after(state.memory["gate"], last_words)  # (captions, first tokens)
        word_logits = word_logits.index_add_(1, self.likely_words.first_tokens, gate.to(word_logits.dtype))
        return Step(word_logits, tag_logits, state.remember(gate=gate))

    def first_state(self, context: Tensors, memory: Tensors) -> DecoderState:
        """`context` and `memory` have a row per input: see `DecoderState`."""
        count = len(next(iter({**context, **memory}.values())))
        word_bias = self.word_head.bias.masked_fill(~self._allowed_tokens(), NEVER)
        slots = torch.arange(count, device=word_bias.device)
        return DecoderState({**context, "word_bias": word_bias}, memory, slots, count)

    def _allowed_tokens(self) -> Tensor:
        tokens = torch.arange(self.config.vocab_size, device=self.word_head.bias.device)
        config = self.config
        return (tokens != config.pad_token_id) & (tokens != config.bos_token_id) & (tokens != config.unk_token_id)

    @property
    def temperature(self) -> float:
        """Divides the logits in `roll_out` and in their replay."""
        return self.config.logit_temperature

    def set_temperature(self, temperature: float) -> None:
        self.config.logit_temperature = temperature

    # Reading captions that are given: labels, or samples to replay

    def forward(
        self,
        pixel_values: Tensor | None = None,
        image_sizes: Tensor | None = None,
        features: Tensor | None = None,
        labels: Tensor | None = None,
        tag_labels: Tensor | None = None,
        object_counts: Tensor | None = None,
        rollout: Tensor | None = None,
        rollout_tags: Tensor | None = None,
        label_smoothing: float = 0.0,
        feature_mask: Tensor | None = None,
        context_ids: Tensor | None = None,
        word_evidence: Tensor | None = None,
    ) -> CaptionerOutput:
        """The supervised loss of `labels`, the log-probability of a `rollout`, or both.

        Args:
            features: In place of pixels, (batch, channels) or (batch, regions, channels).
            feature_mask: (batch, regions), False or 0 for padding.
            context_ids: The tokens of each input's known facts, (batch, length), padded with -100.
            word_evidence: For each likely word, (batch, words), in place of the classifier's own.
            labels: Tokens to predict, (batch, steps) or (batch, captions, steps), padded with -100.
            tag_labels: A supertag for each label, or -100.
            object_counts: Instances of each category, (batch, categories).
            rollout, rollout_tags: Captions from `roll_out`. They are replayed as they were drawn, so a call with a
                rollout has no dropout.
        """
        if labels is None and rollout is None:
            raise ValueError("Pass labels to get a loss, or a rollout to replay. To write captions, call generate().")
        if labels is not None:
            labels = labels.view(len(labels), -1, labels.shape[-1])
            tag_labels = None if tag_labels is None else tag_labels.view_as(labels)
        inputs = {"pixel_values": pixel_values, "image_sizes": image_sizes, "features": features}
        inputs |= {"feature_mask": feature_mask, "context_ids": context_ids, "word_evidence": word_evidence}
        results: Tensors = {}
        with nullcontext() if rollout is None else self.without_dropout():
            state = self.start_from(inputs, gated=False)
            readouts = self.read_captions(state, (labels, tag_labels), (rollout, rollout_tags))
            if labels is not None:
                results |= self.supervise(state, readouts[0], labels, tag_labels, object_counts, label_smoothing)
            if rollout is not None:
                present, (logits, _) = self.is_present(rollout), self.logits(state, readouts[-1])
                chosen, results["entropy"] = target_log_probs(logits, rollout[present], 0.0, self._allowed_tokens())
                results["log_probs"] = chosen.new_zeros(rollout.shape).masked_scatter(present, chosen).sum(-1)
        return CaptionerOutput(**results)

    def is_present(self, words: Tensor) -> Tensor:
        return (words != IGNORED) & (words != self.config.pad_token_id)

    def read_captions(self, state: DecoderState, *groups: tuple[Tensor | None, Tensor | None]) -> list[Tensors]:
        """Reads groups of words and their tags, each (inputs, captions, steps), in one pass from a first state.

        Returns a readout for each group that has words, with a row for each step that `is_present`.
        """
        given = [
            torch.stack([words, torch.full_like(words, IGNORED) if tags is None else tags])
            for words, tags in groups
            if words is not None
        ]
        steps = max(group.shape[-1] for group in given)
        targets = torch.cat([functional.pad(group, (0, steps - group.shape[-1]), value=IGNORED) for group in given], 2)
        present = self.is_present(targets[0])
        # Each step reads the word and the tag of the step before.
        words, tags = functional.pad(targets[..., :-1], (1, 0), value=IGNORED).flatten(1, 2)
        words = words.masked_fill(words == IGNORED, self.config.pad_token_id)
        words[:, 0] = self.config.bos_token_id
        readout = self.unroll(state.fan_out(present.shape[1]), words, tags, present.flatten(0, 1))
        if len(given) == 1:
            return [readout]
        row_of_step = present.flatten().cumsum(0).view_as(present).sub(1).masked_fill(~present, -1)
        rows = [part[part >= 0] for part in row_of_step.split([group.shape[2] for group in given], 1)]
        return [{name: part.index_select(0, own) for name, part in readout.items()} for own in rows]

    def unroll(self, state: DecoderState, words: Tensor, tags: Tensor, present: Tensor) -> Tensors:
        """Takes each step's inputs (captions, steps); gives the readouts of the `present` steps, caption by caption.

        It lines the captions up longest first, so that each step works on the first rows and never on padding.
        """
        order = present.sum(1).argsort(descending=True, stable=True)
        counts = [count for count in present.sum(0).tolist() if count]
        places = torch.cat([order[:count] * present.shape[1] + step for step, count in enumerate(counts)])
        fed = self.feed(words.flatten()[places], tags.flatten()[places])
        state, readouts = state.keep(order), []
        with loop_over_steps():
            for part in fed.split(counts):
                readout, state = self.advance(state.keep(slice(len(part))), part)
                readouts.append(readout)
        by_caption = places.argsort()
        return {name: torch.cat([step[name] for step in readouts]).index_select(0, by_caption) for name in readouts[0]}

    def supervise(
        self,
        state: DecoderState,
        readout: Tensors,
        labels: Tensor,
        tags: Tensor | None,
        objects: Tensor | None,
        smoothing: float,
    ) -> Tensors:
        present = self.is_present(labels)
        loss = self._word_loss(self.logits(state, readout)[0], labels[present], smoothing) / present[..., 0].sum()
        return {"loss": loss, "word_loss": loss}

    def _word_loss(self, logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        # An unknown word is read but not predicted, so one distribution serves XE, sampling and search.
        log_probs, _ = target_log_probs(logits, targets, smoothing, self._allowed_tokens())
        return -log_probs.where(targets != self.config.unk_token_id, 0).sum()

    def fair_word_loss(self, inputs: Tensors, labels: Tensor, output: CaptionerOutput) -> Tensor:
        """What compares between models with different extra tasks. `output` is that of `forward` for the labels."""
        return cast(Tensor, output.word_loss)

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        """Reaches layers at any depth, also those such as `nn.MultiheadAttention` that drop out by themselves."""
        training = [layer for layer in self.modules() if layer.training]
        # cuDNN cannot differentiate a recurrent layer in evaluation mode, so there the rate is set instead.
        rates = {layer: layer.dropout for layer in training if isinstance(layer, nn.RNNBase)}
        for layer in training:
            layer.training = layer in rates
        for layer in rates:
            layer.dropout = 0.0
        try:
            yield
        finally:
            for layer in training:
                layer.training = True
            for layer, rate in rates.items():
                layer.dropout = rate

    # Writing captions

    def decoding(self, generation_config: GenerationConfig | None = None, **changes: Any) -> dict[str, Any]:
        """The options of decoding: the model's own, then a caller's config, and then a caller's changes."""
        own = self.generation_config.to_diff_dict()
        if own.get("num_beams") == 1:  # Left over from the beam search that the model had before.
            own.pop("consensus_samples", None)
        return self.merged_options([own, generation_config.to_diff_dict() if generation_config else {}, changes])

    def merged_options(self, layers: list[dict[str, Any]]) -> dict[str, Any]:
        tokens = {name: getattr(self.config, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
        return merged_options(layers) | tokens

    def set_decoding(self, changes: dict[str, Any]) -> str:
        """Changes the model's generation config, and returns a phrase for it to stand beside a score."""
        options = self.decoding(**changes)
        self.generation_config = GenerationConfig(**options_to_save(options))
        return describe_decoding(options)

    def search(self, state: Any, options: dict[str, Any], count: int, scored: bool) -> Decoded:
        """`count` captions of each input. Unless they are to be `scored`, a model may give them all a score of 0."""
        return search(self, state, options, count)

    def draw(self, state: Any, steps: int, samples: int, greedy: bool = False, evenly: bool = False) -> Decoded:
        """Samples, and then the greedy caption, with no option of decoding applied.

        `evenly` draws with fixed numbers, and without the least likely tokens, as consensus and confidence do.
        """
        if not evenly:
            return decode(self, state, steps, samples, greedy)
        uniforms = evenly_spread(samples, steps).repeat(len(state.slots), 1, 1).to(state.slots.device)
        return decode(self, state, steps, samples, greedy, lambda _, logits: without_tail(logits), uniforms)

    @torch.no_grad()
    def roll_out(self, *, samples: int, greedy: bool, **inputs: Any) -> Decoded:
        """Samples from exactly the distribution that `forward` differentiates, and then the greedy caption."""
        with self.without_dropout():
            return self.draw(self.start_from(inputs, gated=False), self.decoding()["max_new_tokens"], samples, greedy)

    @torch.no_grad()
    def best_captions(self, inputs: Tensors, options: dict[str, Any], scored: bool = True) -> Decoded:
        """What the search finds. Consensus, or else the likely words, may rank its beams again."""
        count, beams, samples = options["num_return_sequences"], options["num_beams"], options["consensus_samples"]
        bonus = options["likely_word_bonus"] if beams > 1 else 0
        with self.without_dropout():
            state = self.start_from(inputs)
            if samples:  # Minimum Bayes risk: the beam that is most like the model's own samples.
                frequencies = self._required_frequencies("Consensus decoding", "Train it, set consensus_samples to 0,")
                found = self.search(state, options, beams, scored=False)
                drawn = self.draw(state, options["max_new_tokens"], samples, evenly=True)
                agreed = agreement(self.text_tokens(found.words), self.text_tokens(drawn.words), frequencies)
                return found.best_by(agreed, count)
            if bonus and self.likely_words is not None:
                found = self.search(state, options, beams, scored=True)
                gained = self.likely_words.bonuses(self.word_features(inputs), found.words)
                return found.best_by(found.scores + bonus * gained, count)
            return self.search(state, options, count, scored)

    @torch.no_grad()
    def generate(
        self,
        pixel_values: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        *,
        image_sizes: Tensor | None = None,
        features: Tensor | None = None,
        feature_mask: Tensor | None = None,
        context_ids: Tensor | None = None,
        input_ids: Tensor | None = None,
        **options: Any,
    ) -> Tensor | GeneratedCaptions:
        """Writes captions by greedy decoding, sampling or beam search, as the generation config says."""
        if input_ids is not None and (input_ids != self.config.bos_token_id).any():
            raise ValueError("This model takes no prompt: input_ids may hold only the start token.")
        inputs = {"pixel_values": pixel_values, "image_sizes": image_sizes, "features": features}
        inputs |= {"feature_mask": feature_mask, "context_ids": context_ids}
        options = self.decoding(generation_config, **options)
        found = self.best_captions(self.encoded(inputs), options)
        sequences = functional.pad(found.words.flatten(0, 1), (1, 0), value=self.config.bos_token_id)
        if not options["return_dict_in_generate"]:
            return sequences
        tags = None if found.tags is None else found.tags.flatten(0, 1)
        return GeneratedCaptions(sequences, found.scores.flatten(), tags)

    def text_tokens(self, words: Tensor) -> Tensor:
        """On the CPU, with -1 for the end token and for all that follows it."""
        words = words.cpu()
        is_over = torch.isin(words, torch.tensor([*self.end_tokens, IGNORED])).cumsum(-1) > 0
        return words.masked_fill(is_over | (words == self.pad_token), -1)

    @property
    def end_tokens(self) -> list[int]:
        return [self.config.eos_token_id]

    @property
    def pad_token(self) -> int:
        return self.config.pad_token_id

    def as_captions(self, found: Decoded, inputs: Tensors, fills_slots: bool = True) -> list[list[Caption]]:
        tokens, count = self.text_tokens(found.words).flatten(0, 1), found.words.shape[1]
        texts = self.processor.texts(tokens)
        if fills_slots:
            texts = self.processor.with_slots_filled(texts, inputs.get("context_ids"))
        ended = torch.isin(found.words.cpu(), torch.tensor(self.end_tokens)).any(-1).flatten().tolist()
        rows = zip(texts, found.scores.flatten().tolist(), tokens, ended, strict=True)
        captions = [Caption(*row, details={}) for row in rows]
        return [captions[start : start + count] for start in range(0, len(captions), count)]

    @torch.no_grad()
    def write(self, inputs: Tensors, return_scores: bool = False, **options: Any) -> list[list[Caption]]:
        """Each input's captions. Takes options of decoding, and those in `DETAILS`."""
        asked = {name for name in DETAILS if options.pop(name, False)}
        inputs, options = self.encoded(inputs), self.decoding(**options)
        found = self.best_captions(inputs, options, return_scores)
        written = self.as_captions(found, inputs)
        if "context_ids" in inputs and options["num_return_sequences"] == 1 and not options["do_sample"]:
            self._write_around_blanks(written, inputs, found, options["max_new_tokens"])
        if asked:
            self.add_details(written, inputs, found, asked)
        return written

    def _write_around_blanks(self, written: list[list[Caption]], inputs: Tensors, found: Decoded, steps: int) -> None:
        """A few examples do not teach a model to drop "made of" with a blank material, but do make that a runner-up."""
        columns, facts = self.processor.context_columns, self.processor.facts_in(inputs["context_ids"])
        for row, (caption,) in enumerate(self.as_captions(found, inputs, fills_slots=False)):
            if has_blank_slot(caption.text, columns, facts[row]):
                own = self.row_of(inputs, row)
                beams = self.best_captions(own, self.decoding(**AROUND_BLANKS, max_new_tokens=steps))
                others = [other.text for other in self.as_captions(beams, own, fills_slots=False)[0]]
                rank = best_without_blank(others, beams.scores[0].tolist(), columns, facts[row])
                if rank is not None:
                    written[row] = [self.as_captions(beams, own)[0][rank]]

    def row_of(self, inputs: Tensors, row: int) -> Tensors:
        """One input of a batch, as a batch."""
        return {name: tensor[row : row + 1] for name, tensor in inputs.items()}

    @property
    def details(self) -> list[str]:
        """The options in `DETAILS` that the model has an answer to."""
        return [] if self.likely_words is None else ["return_likely_words"]

    def add_details(self, written: list[list[Caption]], inputs: Tensors, found: Decoded, asked: set[str]) -> None:
        if "return_likely_words" in asked and self.likely_words is not None:
            for captions, words in zip(written, self.likely_words.named(self.word_features(inputs)), strict=True):
                for caption in captions:
                    caption.details["likely_words"] = words

    def caption(self, inputs: Tensors) -> list[str]:
        """Decodes as the saved model will."""
        return [captions[0].text for captions in self.write(inputs, num_return_sequences=1)]

    @torch.no_grad()
    def predict(self, read: Sequence[Any], return_confidence: bool = False, **options: Any) -> list[list[Caption]]:
        """`write`, from what `read` gave, and with each caption's confidence if that is asked for."""
        inputs = self.encoded(self.stack(read))
        written = self.write(inputs, **options)
        if return_confidence:
            kind = self.confidence_kind()
            for captions, values in zip(written, self.confidence(inputs, written).tolist(), strict=True):
                for caption, value in zip(captions, values, strict=True):
                    caption.details.update(confidence=value, confidence_kind=kind)
        return written

    # Confidence

    def _required_frequencies(self, user: str = "Confidence", remedy: str = "Train it,") -> NgramFrequencies:
        if (frequencies := self.ngram_frequencies()) is None:
            raise ValueError(
                f"{user} weighs words by the training captions, and this model has no table of them. {remedy} or copy "
                "its whole folder."
            )
        return frequencies

    def confidence_kind(self) -> str:
        """Refuses a model that has no confidence."""
        self._required_frequencies()
        calibration = self.calibration()
        return calibration.kind if calibration else "ranking"

    @torch.no_grad()
    def agreement(self, inputs: Tensors, written: list[list[Caption]]) -> Tensor:
        """(inputs, captions): each caption's mean CIDEr-D against its input's samples."""
        steps = self.decoding()["max_new_tokens"]
        with self.without_dropout():
            drawn = self.draw(self.start_from(inputs), steps, self.confidence_samples, evenly=True)
        tokens = [torch.stack([caption.tokens for caption in captions]) for captions in written]
        return agreement(tokens, self.text_tokens(drawn.words), self._required_frequencies())

    def confidence(self, inputs: Any, written: list[list[Caption]]) -> Tensor:
        """(inputs, captions), from 0 to 1."""
        agreed, calibration = self.agreement(inputs, written), self.calibration()
        if calibration is None:
            return uncalibrated_confidence(agreed)
        return calibration.confidence(calibration.signals(agreed, self.vectors(inputs)))

    # Training

    def require_trainable(self) -> None:
        """Refuses a model that no trainer can take."""

    def prepare_for_training(self, rows: Any) -> None:
        """Is called with the training rows before the first step, once the model is on its device."""

    @property
    def has_feature_statistics(self) -> bool:
        return bool(self.standardizer.is_fitted)

    def task_names(self) -> dict[str, list[str]]:
        """The names of the "objects" and the "tags", for those of these extra tasks that the model has."""
        return {}

    @property
    def supervised_weight(self) -> float:
        """The share of the supervised loss that stays during RL."""
        return 0.0

    def captions_at_once(self) -> int | None:
        """The most that a pass should train on. A CPU that runs out of memory gives no error to recover from."""
        return None

    def validation_labels(self, labels: Tensor) -> Tensor:
        """Those of an input's references whose loss is measured."""
        return labels

    def backbone_parameters(self) -> list[nn.Parameter]:
        return list(self.encoder.parameters())

    def activation_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        self.encoder.recompute_activations = True

    def activation_checkpointing_disable(self) -> None:
        self.encoder.recompute_activations = False

    def gradient_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        self.activation_checkpointing_enable(*args, **kwargs)

    def use_liger_kernel(self, settings: dict[str, bool] | None) -> None:
        raise ValueError("use_liger_kernel is for models of transformers, and has no kernel for this one.")

    def keep_what_it_sees(self) -> None:
        """Freezes the layers that only read features. A few captions in a new language would spoil them."""

    def see_motion(self) -> None:
        """From now on it reads what moves in a clip. Until it is trained, its captions stay as they are."""
        raise ValueError(
            "Only the LSTM captioner can be given --motion. Leave it out, or start from the bundled model."
        )

    def set_dropout(self, rates: dict[str, float]) -> None:
        """Takes settings of the config that are in `DROPOUT_LAYERS`."""
        for name, rate in rates.items():
            setattr(self.config, name, rate)
            getattr(self, DROPOUT_LAYERS[name]).p = rate
        self.config._refuse_impossible_values()

    def token_weights(self) -> Tensors:
        """The weights that have a row for each token."""
        weights = {"head": self.word_head.weight, "bias": self.word_head.bias}
        return weights if self.config.shared_embedding else weights | {"embedding": self.word_embedding.weight}

    def replace_token_weights(self, weights: Tensors) -> None:
        """For another vocabulary."""
        self.word_head.weight, self.word_head.bias = nn.Parameter(weights["head"]), nn.Parameter(weights["bias"])
        self.config.vocab_size = self.word_head.out_features = len(weights["bias"])
        if "embedding" in weights:
            self.word_embedding = nn.Embedding.from_pretrained(weights["embedding"], freeze=False)

    @property
    def network(self) -> nn.Module:
        """The module by whose names the weights are stored."""
        return self

    def trained_weights(self) -> Tensors:
        """A copy, on the CPU, of all that training can change. The classifier of likely words is among it, as bytes."""
        weights, state = self.network.named_parameters(remove_duplicate=False), self.network.state_dict()
        frozen = {name for name, weight in weights if not weight.requires_grad}
        trained = {name: state[name].to("cpu", copy=True).contiguous() for name in state if name not in frozen}
        return trained | {WORDS_NAME: torch.tensor(np.frombuffer(self.files.get(WORDS_NAME, b""), np.uint8))}

    def load_trained_weights(self, weights: Tensors) -> None:
        self.network.load_state_dict(weights, strict=False)
        if WORDS_NAME in weights:
            self.attach_likely_words(weights[WORDS_NAME].numpy().tobytes())

    def save_checkpoint(self, folder: Path) -> None:
        self.save_pretrained(folder)

    def load_checkpoint(self, folder: Path) -> None:
        # Not `load_state_dict` on the file: transformers may rename a backbone's weights when it saves them.
        saved = type(self).from_pretrained(folder)
        self.load_state_dict(saved.state_dict())
        self.attach_likely_words(saved.files.get(WORDS_NAME))

    # Exporting

    def require_exportable(self) -> None:
        """Refuses a model that cannot be written as ONNX graphs."""
        if self.config.stored_features or clip_length(self.config.vision_config):
            raise ValueError("An export reads frames, and this model reads stored features or has a video backbone.")

    def frame_features(self, pixels: Tensor) -> Tensor:
        """What `encode` gives for one frame, without the channels of motion or of a word tower."""
        return self.encode(pixels)[..., : self.config.feature_size].float()

    @property
    def has_published_base(self) -> bool:
        """Whether it differs from a published SmolVLM only by its adapters and its likely words."""
        return False

    def adapter_layers(self) -> dict[str, Any]:
        """Its layers with adapters, by their names in the published model."""
        raise ValueError("--peft is for a model that started from SmolVLM, and this one has no adapters. Leave it out.")

"""What the captioners share: features, teacher forcing, replay and generation."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationConfig, GenerationMixin, initialization
from transformers.utils import ModelOutput

from .backbones import build_backbone, load_backbone, portable_name
from .configuration_captioning import CaptionerConfig
from .decoding import decode
from .decoding_options import resolve_options, run_decoder
from .decoding_state import Decoded, DecoderState, Step, Tensors
from .hub_download import pinned
from .layers_linear import linear
from .layers_recurrent import Dropout, at_least_float32
from .losses import target_log_probs
from .model_folder import FolderModel
from .processing_captioning import CaptioningProcessor
from .teacher_forcing import is_present, read_captions, unroll_stepwise
from .vision import NoBackbone, Standardizer, VisionEncoder, masked_mean, probe_backbone

# Gives a probability of exactly zero, and unlike -inf can be multiplied by it. It fits float16.
_NEVER = -1e4
# An output layer's weights are far smaller than suits an LSTM's input.
_SHARED_EMBEDDING_SCALE = 10.0
# With fewer channels than this, such as one for each object, no other channel makes up for one that is dropped.
_NARROW_FEATURES = 256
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


class Captioner(FolderModel, GenerationMixin):
    """A backbone, a decoder and an output layer. An architecture defines `start` and `advance`."""

    config: CaptionerConfig
    card_title = "Captioner"
    card_summary = "A decoder reads the input's features and writes the caption."
    # What `captioner train` starts from, in the form of a recipe, and what a new model decodes with.
    default_recipe: ClassVar[dict[str, Any]] = {}
    default_decoding: ClassVar[dict[str, Any]] = {"num_beams": 3, "length_penalty": 0.7}
    is_pretrained = False  # Whether the decoder, too, comes with published weights.
    main_input_name = "pixel_values"
    input_modalities = ("image", "video")
    _supports_sdpa = True

    def __init__(self, config: CaptionerConfig) -> None:
        super().__init__(config)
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
        return VisionEncoder(backbone, config.pooling, getattr(config, "grid_size", None), bool(config.stage_sizes))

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
        vision, lacks_pooler = load_backbone(backbone)
        grid = hasattr(cls.config_class, "grid_size")
        pool_stages = settings.pop("pool_stages", False)
        found = probe_backbone(vision, lacks_pooler, processor.image_size, processor.num_frames, grid, pool_stages)
        found |= {"vision_config": vision.config, "backbone_name": portable_name(backbone)}
        found["backbone_revision"] = pinned(backbone)["revision"]
        # Built as `from_pretrained` will build it, so that both have the same weights.
        model = cls._untrained(processor, found | settings)
        kept = model.encoder.backbone.state_dict()
        model.encoder.backbone.load_state_dict({name: w for name, w in vision.state_dict().items() if name in kept})
        return model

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

    def activation_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        self.encoder.recompute_activations = True

    def activation_checkpointing_disable(self) -> None:
        self.encoder.recompute_activations = False

    gradient_checkpointing_enable = activation_checkpointing_enable
    gradient_checkpointing_disable = activation_checkpointing_disable

    def keep_what_it_sees(self) -> None:
        """Freezes the layers that only read features. A few captions in a new language would spoil them."""

    def see_motion(self) -> None:
        """From now on it reads what moves in a clip. Until it is trained, its captions stay as they are."""
        raise ValueError(
            "Only the LSTM captioner can be given --motion. Leave it out, or start from the bundled model."
        )

    def see_words_with(self, backbone: str | Path, frames: int | None = None) -> None:
        """Gets ready for likely words. If its own features do not serve, `backbone` reads so many `frames`."""

    def word_features(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        """(inputs, channels): what the classifier of likely words reads."""
        own = features[..., : self.config.feature_size].float()
        return own if own.ndim == 2 else masked_mean(own, mask)

    def set_dropout(self, rates: dict[str, float]) -> None:
        """Takes settings of the config that are in `DROPOUT_LAYERS`."""
        for name, rate in rates.items():
            setattr(self.config, name, rate)
            getattr(self, DROPOUT_LAYERS[name]).p = rate
        self.config._refuse_impossible_values()

    def prepare_for_training(self) -> None:
        """Is called before the first step, once the model is on its device."""

    def start(self, features: Tensor, mask: Tensor | None = None) -> DecoderState:
        """The state before the first word, one row per input.

        If the config has a `grid_size`, `features` is (inputs, regions, channels), and `mask` (inputs, regions), if
        any, is False for padding. If not, it is (inputs, channels).
        """
        raise NotImplementedError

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
        word_logits = word_logits.index_add(1, self.likely_words.first_tokens, gate.to(word_logits.dtype))
        return Step(word_logits, tag_logits, state.remember(gate=gate))

    def first_state(self, context: Tensors, memory: Tensors) -> DecoderState:
        """`context` and `memory` have a row per input: see `DecoderState`."""
        count = len(next(iter({**context, **memory}.values())))
        word_bias = self.word_head.bias.masked_fill(~self._allowed_tokens(), _NEVER)
        slots = torch.arange(count, device=word_bias.device)
        return DecoderState({**context, "word_bias": word_bias}, memory, slots, count)

    def _allowed_tokens(self) -> Tensor:
        tokens = torch.arange(self.config.vocab_size, device=self.word_head.bias.device)
        config = self.config
        return (tokens != config.pad_token_id) & (tokens != config.bos_token_id) & (tokens != config.unk_token_id)

    def unroll(self, state: DecoderState, words: Tensor, tags: Tensor, present: Tensor) -> Tensors:
        """Takes each step's inputs (captions, steps); gives the readouts of the `present` steps, caption by caption."""
        return unroll_stepwise(self, state, words, tags, present)

    def encode(self, pixel_values: Tensor, image_sizes: Tensor | None = None) -> Tensor:
        """The backbone's features, exactly as the feature cache holds them."""
        features = self.encoder(pixel_values, image_sizes)
        if features.ndim == 3 and not self.config.train_backbone:
            limit = torch.finfo(torch.float16).max
            return features.clamp(-limit, limit).half()
        return features

    def start_from(
        self,
        pixel_values: Tensor | None,
        image_sizes: Tensor | None,
        features: Tensor | None,
        mask: Tensor | None,
        context_ids: Tensor | None = None,
        word_ids: Tensor | None = None,
        gated: bool = True,
    ) -> DecoderState:
        """Like any setting of decoding, the gate of likely words is no part of what training differentiates."""
        if pixel_values is not None and features is None:
            features = self.encode(pixel_values, image_sizes)
        elif pixel_values is not None or features is None:
            raise ValueError("Pass either pixel_values or features.")
        features, mask = self.as_decoder_reads(features, mask)
        if context_ids is not None or word_ids is not None:
            state = self.start_with_context(features, context_ids, word_ids)
        else:
            state = self.start(features) if mask is None else self.start(features, mask)
        if self.likely_words is None or not gated:
            return state
        pooled = self.word_features(features, mask)
        evidence = self.likely_words.token_evidence(pooled, self.config.vocab_size)
        state = replace(state, context=state.context | {"token_evidence": evidence})
        return state.remember(gate=self.likely_words.gate(pooled) / self.config.logit_temperature)

    def start_with_context(self, features: Tensor, context_ids: Tensor | None, word_ids: Tensor | None) -> DecoderState:
        raise ValueError("This model reads no facts. Leave out context_ids.")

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
        word_ids: Tensor | None = None,
    ) -> CaptionerOutput:
        """The supervised loss of `labels`, the log-probability of a `rollout`, or both.

        Args:
            features: In place of pixels, (batch, channels) or (batch, regions, channels).
            feature_mask: (batch, regions), False or 0 for padding.
            context_ids: The tokens of each input's known facts, (batch, length), padded with -100.
            word_ids: The tokens that list each input's likely words, in place of those that the model would list.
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
        results: Tensors = {}
        with nullcontext() if rollout is None else self.without_dropout():
            state = self.start_from(pixel_values, image_sizes, features, feature_mask, context_ids, word_ids, False)
            readouts = read_captions(self, state, (labels, tag_labels), (rollout, rollout_tags))
            if labels is not None:
                results |= self.supervise(state, readouts[0], labels, tag_labels, object_counts, label_smoothing)
            if rollout is not None:
                present, (logits, _) = is_present(self, rollout), self.logits(state, readouts[-1])
                chosen, results["entropy"] = target_log_probs(logits, rollout[present], 0.0, self._allowed_tokens())
                results["log_probs"] = chosen.new_zeros(rollout.shape).masked_scatter(present, chosen).sum(-1)
        return CaptionerOutput(**results)

    def supervise(
        self,
        state: DecoderState,
        readout: Tensors,
        labels: Tensor,
        tags: Tensor | None,
        objects: Tensor | None,
        smoothing: float,
    ) -> Tensors:
        present = is_present(self, labels)
        loss = self._word_loss(self.logits(state, readout)[0], labels[present], smoothing) / present[..., 0].sum()
        return {"loss": loss, "word_loss": loss}

    def _word_loss(self, logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        # An unknown word is read but not predicted, so one distribution serves XE, sampling and search.
        log_probs, _ = target_log_probs(logits, targets, smoothing, self._allowed_tokens())
        return -log_probs.where(targets != self.config.unk_token_id, 0).sum()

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

    @torch.no_grad()
    def roll_out(
        self,
        pixel_values: Tensor | None = None,
        image_sizes: Tensor | None = None,
        features: Tensor | None = None,
        *,
        samples: int,
        greedy: bool,
        feature_mask: Tensor | None = None,
        context_ids: Tensor | None = None,
        word_ids: Tensor | None = None,
    ) -> Decoded:
        """Samples from exactly the distribution that `forward` differentiates, and then the greedy caption."""
        steps = resolve_options(self.generation_config, None, {})["max_new_tokens"]
        with self.without_dropout():
            state = self.start_from(pixel_values, image_sizes, features, feature_mask, context_ids, word_ids, False)
            return decode(self, state, steps, samples, greedy)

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
        options = resolve_options(self.generation_config, generation_config, options)
        with self.without_dropout():
            state = self.start_from(pixel_values, image_sizes, features, feature_mask, context_ids)
            return generate_from(self, state, options)


def generate_from(model: Any, state: Any, options: dict[str, Any]) -> Tensor | GeneratedCaptions:
    found = run_decoder(model, state, options)
    sequences = functional.pad(found.words.flatten(0, 1), (1, 0), value=model.config.bos_token_id)
    if not options["return_dict_in_generate"]:
        return sequences
    tags = None if found.tags is None else found.tags.flatten(0, 1)
    return GeneratedCaptions(sequences, found.scores.flatten(), tags)

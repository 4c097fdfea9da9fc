"""A pretrained vision-language model, SmolVLM (Marafioti et al., 2025), whose adapters learn to write captions."""

from .versions import OLDEST_TRANSFORMERS  # noqa: F401

# isort: split
import hashlib
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoConfig, GenerationMixin, PreTrainedConfig, initialization

from .backbones import build_backbone, load_backbone, portable_name
from .configuration_captioning import FORMAT_VERSION, CaptionerConfig
from .decoding_options import set_decoding
from .decoding_state import DecoderState, Tensors
from .hub_download import pinned
from .layers_linear import large_linear
from .layers_llama import AdaptedLinear, LlamaLayer, Rotation, rotation_at
from .layers_recurrent import at_least_float32
from .likely_words import PROMPT_TOKENS
from .modeling_base import Captioner
from .packing import Packing
from .processing_captioning import CaptioningProcessor, unpadded
from .vision import VisionEncoder
from .vlm_encoder import PictureTokens, WordTower
from .vlm_source import caption_tokenizer, read_sizes, read_weights, request_tokens

DEFAULT_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SIGLIP_RANGE = (0.5, 0.5, 0.5)
_PREFIX_MEMORY = 1.5 * 2**30  # bytes
_CPU_PREFIXES = 8
_FRAMES_FOR_WORDS = 8


@strict
class VlmCaptionerConfig(CaptionerConfig):
    """A SigLIP tower and a Llama decoder. `from_backbone` takes all but the first two from the published model.

    Args:
        prompt: The request that each caption answers.
        context_columns: The names of the facts that stand between each picture and the prompt.
        lora_rank: Of the adapters, which are all that training changes.
        tokens_before_picture, tokens_after_picture: The prompt in its chat template.
        tokens_around_words: What opens the list of likely words, and what closes it.
        word_tower_config, word_tower_name: The second tower, whose pooled feature tells the likely words.
        special_token_ids: Tokens that are not text.
        patches_per_token: A square of so many patches a side becomes one token of the decoder.
        grid_size: Those tokens along each side of a picture.
    """

    model_type = "vlm-captioner"
    sub_configs: ClassVar[dict[str, Any]] = {"vision_config": AutoConfig, "word_tower_config": AutoConfig}

    prompt: str = "Describe this picture in one short sentence."
    context_columns: list[str] | None = None
    lora_rank: int = 8
    tokens_before_picture: list[int] | None = None
    tokens_after_picture: list[int] | None = None
    tokens_around_words: list[list[int]] | None = None
    word_tower_config: Any = None
    word_tower_name: str | None = None
    special_token_ids: list[int] | None = None
    patches_per_token: int = 4
    grid_size: int = 8
    num_layers: int = 30
    num_heads: int = 9
    num_key_value_heads: int = 3
    head_size: int = 64
    feed_forward_size: int = 1536
    norm_epsilon: float = 1e-5
    rope_base: float | int = 100000
    shared_embedding: bool | None = False
    feature_dropout: float | int = 0.0
    embedding_dropout: float | int = 0.0
    dropout: float | int = 0.0

    def __post_init__(self, **kwargs: Any) -> None:
        if self.word_tower_config is not None and not isinstance(self.word_tower_config, PreTrainedConfig):
            self.word_tower_config = AutoConfig.for_model(**self.word_tower_config)
        super().__post_init__(**kwargs)

    def _refuse_impossible_values(self) -> None:
        super()._refuse_impossible_values()
        if self.lora_rank < 1:
            raise ValueError(f"lora_rank is {self.lora_rank}, but it must be 1 or more.")
        if self.stored_features:
            raise ValueError("A vision-language model reads pictures, not stored features. Choose another --model.")
        if self.feature_dropout:
            raise ValueError("feature_dropout must be 0, since a picture is read once for all steps of training.")

    @property
    def encoded_size(self) -> int:
        """The second tower's feature is dealt out over the tokens, so that one tensor holds both."""
        pooled = self.word_tower_config.hidden_size if self.word_tower_config else 0
        return self.feature_size + math.ceil(pooled / self.grid_size**2)

    @property
    def banned_token_ids(self) -> list[int]:
        return sorted({*super().banned_token_ids, *(self.special_token_ids or [])} - {self.eos_token_id})


class _KeptPrefix(NamedTuple):
    request: Tensor
    prefix: Tensor


class VlmCaptionerForConditionalGeneration(Captioner, GenerationMixin):
    """Its features are a picture's tokens. The context holds each layer's keys and values of those and of the prompt,
    which together are the prefix, and the memory holds those of the caption so far.
    """

    config: VlmCaptionerConfig
    config_class = VlmCaptionerConfig
    card_title = "Vision-language captioner"
    card_summary = "A pretrained vision-language model, whose LoRA adapters act on the caption's tokens alone."
    is_pretrained = True
    default_decoding: ClassVar[dict[str, Any]] = {"num_beams": 1}

    def __init__(self, config: VlmCaptionerConfig) -> None:
        super().__init__(config)
        self.layers: Any = nn.ModuleList(LlamaLayer(config) for _ in range(config.num_layers))
        self.final_norm = nn.RMSNorm(config.hidden_size, config.norm_epsilon)
        self._prefixes: dict[bytes, _KeptPrefix] | None = None
        self.post_init()
        self.freeze_as_configured()

    def _new_encoder(self) -> VisionEncoder:
        encoder = PictureTokens(build_backbone(self.config.vision_config, with_pooler=False), self.config)
        if self.config.word_tower_config is not None:
            encoder.word_tower = WordTower(build_backbone(self.config.word_tower_config, with_pooler=True))
        return encoder

    @classmethod
    def processor_for(cls, backbone: str | Path, captions: Iterable[Any], **settings: Any) -> CaptioningProcessor:
        side = read_sizes(backbone)["vision_config"].image_size
        pixels = {"image_size": side, "image_mean": _SIGLIP_RANGE, "image_std": _SIGLIP_RANGE, "num_frames": 1}
        return CaptioningProcessor.with_tokenizer(caption_tokenizer(backbone), captions, **pixels | settings)

    @classmethod
    def from_backbone(cls, backbone: str | Path, processor: CaptioningProcessor, **settings: Any) -> Self:
        """The published SmolVLM `backbone`, with adapters that change nothing yet. See `processor_for`."""
        sizes = read_sizes(backbone)
        if fixed := [name for name in settings if name in sizes]:
            raise ValueError(f"{fixed[0]} is that of {backbone}, and cannot be changed. Leave it out.")
        token_side = sizes["vision_config"].patch_size * sizes["patches_per_token"]
        if processor.image_size % token_side:
            raise ValueError(f"{backbone} needs an image size that {token_side} divides, not {processor.image_size}.")
        found = {
            "backbone_name": portable_name(backbone),
            "backbone_revision": pinned(backbone)["revision"],
            "grid_size": processor.image_size // token_side,
            "special_token_ids": sorted(processor.tokenizer.added_tokens_decoder),
            **request_tokens(backbone, settings.get("prompt", VlmCaptionerConfig.prompt)),
        }
        with initialization.no_init_weights():
            model = cls._untrained(processor, sizes | found | settings)
        started = {
            name: weight for name, weight in model.state_dict().items() if "standardizer" in name or "lora" in name
        }
        bias = {"word_head.bias": torch.zeros(sizes["vocab_size"])}
        model.load_state_dict(read_weights(backbone) | started | bias, assign=True)
        if model.word_head.weight.data_ptr() == model.word_embedding.weight.data_ptr():  # Tied where published.
            model.word_head.weight = nn.Parameter(model.word_head.weight.clone())
        for layer in model.modules():
            if isinstance(layer, AdaptedLinear):
                _start_adapter(layer)
        model.freeze_as_configured()
        return model

    @staticmethod
    def steps_for(caption_length: int) -> int:
        """A name that it reads off a new picture may take more tokens than any that it was trained on."""
        return caption_length * 5 // 4 + 8

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, AdaptedLinear):
            initialization.normal_(module.weight, std=module.weight.shape[1] ** -0.5)
            _start_adapter(module)

    def _is_of_decoder(self, name: str) -> bool:
        return "lora" in name

    def freeze_as_configured(self) -> None:
        for name, weight in self.named_parameters():
            weight.requires_grad_(self._is_of_decoder(name))
        super().freeze_as_configured()
        if self.encoder.word_tower is not None:
            self.encoder.word_tower.requires_grad_(False)

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        """The published weights have 16 bits, and are stored in those. They load as float32 again."""
        stored = {name: _in_fewest_bits(weight) for name, weight in self.state_dict().items()}
        super().save_pretrained(save_directory, *args, **{"state_dict": stored, **kwargs})

    @contextmanager
    def as_published(self) -> Iterator[None]:
        """Switches the adapters and the likely words off, and decodes greedily."""
        words, self.likely_words, decoding = self.likely_words, None, self.generation_config
        set_decoding(self, {"num_beams": 1})
        trained = {layer.lora_b: layer.lora_b.data for layer in self.modules() if isinstance(layer, AdaptedLinear)}
        for weight in trained:
            weight.data = torch.zeros_like(weight)
        try:
            yield
        finally:
            self.likely_words, self.generation_config = words, decoding
            for weight, values in trained.items():
                weight.data = values

    def see_words_with(self, backbone: str | Path, frames: int | None = None) -> None:
        """Its own tower has no text tower, and its mean token tells pictures apart less well."""
        if self.config.word_tower_config is None:
            tower = load_backbone(backbone)[0].requires_grad_(False)
            tower.bfloat16().float()  # So it is stored in 16 bits, as the rest is.
            self.config.word_tower_config, self.config.word_tower_name = tower.config, portable_name(backbone)
            processor = self.attached_processor()
            self.config.tokens_around_words = [*processor.token_ids(["Likely words:"]), [processor.line_break_id()]]
            self.config.format_version, processor.num_frames = FORMAT_VERSION, frames or _FRAMES_FOR_WORDS
            self.attach_processor(processor)
            self.encoder.word_tower = WordTower(tower.to(self.device))

    def word_features(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        if features.shape[-1] != self.config.encoded_size:
            raise ValueError("These features lack the channels for likely words. Compute them with model.encode().")
        size = self.config.word_tower_config.hidden_size
        return features[..., self.config.feature_size :].flatten(1)[:, :size].float()

    def prepare_for_training(self) -> None:
        """On a CPU a prefix costs more than a step on its caption, so from now on prefixes are kept in memory."""
        self.encoder.drop_fast_copies()  # The features are in the cache by now.
        if self.device.type != "cpu" or self.config.train_backbone:
            self._prefixes = None
        elif self._prefixes is None:
            self._prefixes = {}

    def start(self, features: Tensor, mask: Tensor | None = None) -> DecoderState:
        if mask is not None:
            raise ValueError("This model reads all of a picture's tokens. Leave out feature_mask.")
        return self.start_with_context(features, None, None)

    def start_with_context(self, features: Tensor, context_ids: Tensor | None, word_ids: Tensor | None) -> DecoderState:
        if (names := self.config.context_columns) and context_ids is None:
            raise ValueError(f"This model needs facts about each input. Give the processor a context with {names}.")
        if context_ids is not None and not names:
            return super().start_with_context(features, context_ids, word_ids)
        self._choose_precision()
        tokens, requests = features[..., : self.config.feature_size], self._requests(features, word_ids)
        if context_ids is None:
            # A kept prefix is computed alone, so that it does not depend on its batch. A few fill a CPU's cache best.
            size = len(tokens) if not tokens.is_cpu else _CPU_PREFIXES if self._prefixes is None else 1
            parts = zip(tokens.split(size), requests.split(size), strict=True)
            return self._state_after([self._prefix(part, [], request) for part, request in parts])
        rows = zip(tokens.split(1), unpadded(context_ids), requests.split(1), strict=True)
        prefixes = [self._prefix(*row) for row in rows]
        lengths = [prefix.shape[4] for prefix in prefixes]
        padding = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
        padded = [functional.pad(prefix, (0, 0, 0, max(lengths) - prefix.shape[4])) for prefix in prefixes]
        return self._state_after(padded, padding=padding.to(features.device))

    def _choose_precision(self) -> None:
        """The layers multiply in bfloat16 if the tower does."""
        dtype = torch.bfloat16 if self.encoder.rounds_products() else self.dtype
        if self.layers[0].q_proj.weight.dtype != dtype:
            for layer in self.layers.modules():
                if isinstance(layer, AdaptedLinear):
                    layer.multiply_in(dtype)

    def _requests(self, features: Tensor, word_ids: Tensor | None) -> Tensor:
        """(inputs, length): any likely words, and then the prompt, less its last token, which opens the caption."""
        config: Any = self.config

        def for_each_input(tokens: list[int]) -> Tensor:
            return torch.tensor(tokens, device=features.device).expand(features.shape[0], -1)

        prompt = for_each_input(config.tokens_after_picture[1:-1])
        if (words := self.likely_words) is None or not words.are_in_prompt:
            return prompt
        if word_ids is None:
            word_ids = words.prompt(words.evidence(self.word_features(features)))
        opening, closing = config.tokens_around_words
        return torch.cat([for_each_input(opening), word_ids, for_each_input(closing), prompt], 1)

    def _state_after(self, prefixes: list[Tensor], **more_context: Tensor) -> DecoderState:
        names = [f"layer_{index}" for index in range(len(self.layers))]
        layers = zip(*(part.unbind(1) for part in prefixes), strict=True)
        context = {name: torch.cat(layer).to(self.dtype) for name, layer in zip(names, layers, strict=True)}
        return self.first_state(context | more_context, {name: part[:, :, :, :0] for name, part in context.items()})

    def _prefix(self, tokens: Tensor, facts: list[int], request: Tensor) -> Tensor:
        """Keys and values of all that precedes the caption: (inputs, layers, 2, key heads, length, head size)."""
        config: Any = self.config
        before, after = (
            self.word_embedding(torch.tensor(ids, device=tokens.device)).expand(tokens.shape[0], -1, -1)
            for ids in (config.tokens_before_picture, [config.tokens_after_picture[0], *facts])
        )
        picture, asked = torch.cat([before, tokens.to(before.dtype), after], 1), self.word_embedding(request)
        # Rotary positions are relative. So a prefix with facts starts earlier, and every caption starts at one place.
        first = -len(facts)
        if self._prefixes is None or not tokens.is_cpu:
            return self._read(torch.cat([picture, asked], 1), first)
        # Each fold lists other likely words, so the picture's part is kept apart from the latest request's.
        key = hashlib.sha1(picture.float().numpy(force=True).tobytes(), usedforsecurity=False).digest()
        kept = self._prefixes.get(key)
        if kept is not None and torch.equal(kept.request, request):
            return kept.prefix
        seen = self._read(picture, first) if kept is None else kept.prefix[..., : picture.shape[1], :]
        prefix = torch.cat([seen, self._read(asked, first + picture.shape[1], seen)], 4)
        if kept is not None or prefix.nbytes * len(self._prefixes) < _PREFIX_MEMORY:
            self._prefixes[key] = _KeptPrefix(request, prefix)
        return prefix

    def _read(self, x: Tensor, first_position: int, earlier: Tensor | None = None) -> Tensor:
        """From embeddings (inputs, length, hidden) to their keys and values, in float16."""
        count, length, _ = x.shape
        packing = Packing(count, length, torch.arange(count * length, device=x.device))
        x, rotation, layers = x.flatten(0, 1), self._rotation(first_position + packing.step_of_token), []
        for index, layer in enumerate(self.layers):
            x, key_values = layer.read_prefix(x, packing, rotation, None if earlier is None else earlier[:, index])
            layers.append(key_values.half())
        return torch.stack(layers, 1)

    def _rotation(self, positions: Tensor) -> Rotation:
        return rotation_at(positions, self.config.head_size, self.config.rope_base)

    def _allowed_tokens(self) -> Tensor:
        allowed = torch.ones(self.config.vocab_size, dtype=torch.bool, device=self.word_head.bias.device)
        return allowed.index_fill(0, torch.tensor(self.config.banned_token_ids, device=allowed.device), False)

    def feed(self, words: Tensor, tags: Tensor | None) -> Tensor:
        config: Any = self.config
        return self.embed_words(words.masked_fill(words == config.bos_token_id, config.tokens_after_picture[-1]))

    def advance(self, state: DecoderState, fed: Tensor) -> tuple[Tensors, DecoderState]:
        rows = fed.shape[0]  # Not `len`, which would fix the number in an export.
        return self._decode(state, fed, Packing(rows, 1, torch.arange(rows, device=fed.device)))

    def unroll(self, state: DecoderState, words: Tensor, tags: Tensor, present: Tensor) -> Tensors:
        packing = Packing(len(words), words.shape[1], present.flatten().nonzero()[:, 0])
        return self._decode(state, self.feed(packing.pack(words), None), packing)[0]

    def _decode(self, state: DecoderState, x: Tensor, packing: Packing) -> tuple[Tensors, DecoderState]:
        config: Any = self.config
        prefix = len(config.tokens_before_picture) + config.grid_size**2 + len(config.tokens_after_picture) - 1
        if self.likely_words is not None and self.likely_words.are_in_prompt:
            prefix += PROMPT_TOKENS + sum(map(len, config.tokens_around_words))
        read = prefix + state.memory["layer_0"].shape[3]
        rotation, cache = self._rotation(read + packing.step_of_token), {}
        for index, layer in enumerate(self.layers):
            x, cache[f"layer_{index}"] = layer(x, packing, rotation, state, f"layer_{index}")
        return {"hidden": self.final_norm(x)}, state.remember(**cache)

    def read_out(self, state: DecoderState, readout: Tensors) -> tuple[Tensor, Tensor | None]:
        hidden = self.output_dropout(readout["hidden"])
        return at_least_float32(large_linear(hidden, self.word_head.weight, state.context["word_bias"])), None


def _start_adapter(layer: AdaptedLinear) -> None:
    bound = 1 / math.sqrt(layer.weight.shape[1])
    initialization.uniform_(layer.lora_a, -bound, bound)
    initialization.zeros_(layer.lora_b)


def _in_fewest_bits(weight: Tensor) -> Tensor:
    is_exact = weight.dtype == torch.float32 and torch.equal(weight.bfloat16().float(), weight)
    return weight.bfloat16() if is_exact else weight

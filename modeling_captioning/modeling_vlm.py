"""A pretrained vision-language model, SmolVLM (Marafioti et al., 2025), whose adapters learn to write captions."""

from .versions import OLDEST_TRANSFORMERS  # noqa: F401

# isort: split
import hashlib
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationMixin, PreTrainedModel, initialization

from .backbones import build_backbone, portable_name
from .configuration_captioning import CaptionerConfig
from .decoding_state import DecoderState, Tensors
from .hub_download import pinned
from .layers_linear import FEWEST_WEIGHTS, large_linear
from .layers_llama import AdaptedLinear, LlamaLayer, Rotation, rotation_at
from .layers_recurrent import at_least_float32
from .layers_siglip import RoundedTower, has_bfloat16
from .modeling_base import Captioner
from .onednn import is_always_faster
from .packing import Packing
from .processing_captioning import CaptioningProcessor, unpadded
from .vision import VisionEncoder
from .vlm_source import caption_tokenizer, read_sizes, read_weights, request_tokens

DEFAULT_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SIGLIP_RANGE = (0.5, 0.5, 0.5)
_PREFIX_MEMORY = 1.5 * 2**30  # bytes
_CPU_PREFIXES = 8


@strict
class VlmCaptionerConfig(CaptionerConfig):
    """A SigLIP tower and a Llama decoder. `from_backbone` takes all but the first two from the published model.

    Args:
        prompt: The request that each caption answers.
        context_columns: The names of the facts that stand between each picture and the prompt.
        lora_rank: Of the adapters, which are all that training changes.
        tokens_before_picture, tokens_after_picture: The prompt in its chat template.
        special_token_ids: Tokens that are not text.
        patches_per_token: A square of so many patches a side becomes one token of the decoder.
        grid_size: Those tokens along each side of a picture.
    """

    model_type = "vlm-captioner"

    prompt: str = "Describe this picture in one short sentence."
    context_columns: list[str] | None = None
    lora_rank: int = 8
    tokens_before_picture: list[int] | None = None
    tokens_after_picture: list[int] | None = None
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

    def _refuse_impossible_values(self) -> None:
        super()._refuse_impossible_values()
        if self.lora_rank < 1:
            raise ValueError(f"lora_rank is {self.lora_rank}, but it must be 1 or more.")
        if self.stored_features:
            raise ValueError("A vision-language model reads pictures, not stored features. Choose another --model.")
        if self.feature_dropout:
            raise ValueError("feature_dropout must be 0, since a picture is read once for all steps of training.")

    @property
    def banned_token_ids(self) -> list[int]:
        return sorted({*super().banned_token_ids, *(self.special_token_ids or [])} - {self.eos_token_id})


class PictureTokens(VisionEncoder):
    """Joins each square of the tower's patches into one token of the language model."""

    grid_size: int

    def __init__(self, backbone: PreTrainedModel, config: VlmCaptionerConfig) -> None:
        super().__init__(backbone, config.pooling, config.grid_size)
        self.merged = config.patches_per_token
        self.projection = nn.Linear(backbone.config.hidden_size * self.merged**2, config.hidden_size, bias=False)

    def _encode(self, clips: Tensor) -> Tensor:
        side = self.grid_size * self.merged * self.backbone.config.patch_size
        if clips.shape[1:] != (1, 3, side, side):
            raise ValueError(
                f"This model reads one square of {side} pixels. Leave out --image-size, --resize and --num-frames."
            )
        # One picture's activations already fill a CPU's cache.
        parts = clips.split(1) if clips.is_cpu else [clips]
        patches = torch.cat([self.run_backbone(part).last_hidden_state for part in parts])
        squares = patches.unflatten(1, (self.grid_size, self.merged, self.grid_size, self.merged)).transpose(2, 3)
        return self.projection(squares.flatten(3).flatten(1, 2))  # (inputs, tokens, hidden)

    def _fastest_backbone(self, pixels: Tensor) -> nn.Module:
        return super()._fastest_backbone(pixels) if is_always_faster() else self.backbone

    def rounds_products(self) -> bool:
        is_large = self.backbone.config.hidden_size**2 >= FEWEST_WEIGHTS
        return is_large and not self.is_exact and has_bfloat16() and self._is_frozen_on_cpu()

    def _frozen_copy(self) -> nn.Module:
        return RoundedTower(self.backbone) if self.rounds_products() else super()._frozen_copy()


class VlmCaptionerForConditionalGeneration(Captioner, GenerationMixin):
    """Its features are a picture's tokens. The context holds each layer's keys and values of those and of the prompt,
    which together are the prefix, and the memory holds those of the caption so far.
    """

    config: VlmCaptionerConfig
    config_class = VlmCaptionerConfig
    card_title = "Vision-language captioner"
    card_summary = "A pretrained vision-language model, whose LoRA adapters act on the caption's tokens alone."
    is_pretrained = True
    # Beams and consensus take 4 to 15 times as long, and gain nothing that validation can tell from chance.
    default_decoding: ClassVar[dict[str, Any]] = {"num_beams": 1}

    def __init__(self, config: VlmCaptionerConfig) -> None:
        super().__init__(config)
        self.layers: Any = nn.ModuleList(LlamaLayer(config) for _ in range(config.num_layers))
        self.final_norm = nn.RMSNorm(config.hidden_size, config.norm_epsilon)
        self._prefixes: dict[bytes, Tensor] | None = None
        self.post_init()
        self.freeze_as_configured()

    def _new_encoder(self) -> VisionEncoder:
        return PictureTokens(build_backbone(self.config.vision_config, with_pooler=False), self.config)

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

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        """The published weights have 16 bits, and are stored in those. They load as float32 again."""
        stored = {name: _in_fewest_bits(weight) for name, weight in self.state_dict().items()}
        super().save_pretrained(save_directory, *args, **{"state_dict": stored, **kwargs})

    @contextmanager
    def as_published(self) -> Iterator[None]:
        """Switches the adapters off."""
        trained = {layer.lora_b: layer.lora_b.data for layer in self.modules() if isinstance(layer, AdaptedLinear)}
        for weight in trained:
            weight.data = torch.zeros_like(weight)
        try:
            yield
        finally:
            for weight, values in trained.items():
                weight.data = values

    def prepare_for_training(self) -> None:
        """On a CPU a prefix costs more than a step on its caption, so from now on prefixes are kept in memory."""
        if self.device.type != "cpu" or self.config.train_backbone:
            self._prefixes = None
        elif self._prefixes is None:
            self._prefixes = {}

    def start(self, features: Tensor, mask: Tensor | None = None) -> DecoderState:
        if mask is not None:
            raise ValueError("This model reads all of a picture's tokens. Leave out feature_mask.")
        if names := self.config.context_columns:
            raise ValueError(f"This model needs facts about each input. Give the processor a context with {names}.")
        # Alone, a prefix has the same bits whatever was remembered. Otherwise a few fill a CPU's cache best.
        parts = features.split(_CPU_PREFIXES if self._prefixes is None else 1) if features.is_cpu else [features]
        return self._state_after([self._remembered_prefix(part, []) for part in parts])

    def start_with_context(self, features: Tensor, context_ids: Tensor) -> DecoderState:
        if not self.config.context_columns:
            return super().start_with_context(features, context_ids)
        facts = unpadded(context_ids)
        prefixes = [self._remembered_prefix(*pair) for pair in zip(features.split(1), facts, strict=True)]
        lengths = [prefix.shape[4] for prefix in prefixes]
        padding = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
        padded = [functional.pad(prefix, (0, 0, 0, max(lengths) - prefix.shape[4])) for prefix in prefixes]
        return self._state_after(padded, padding=padding.to(features.device))

    def _state_after(self, prefixes: list[Tensor], **more_context: Tensor) -> DecoderState:
        names = [f"layer_{index}" for index in range(len(self.layers))]
        layers = zip(*(part.unbind(1) for part in prefixes), strict=True)
        context = {name: torch.cat(layer).to(self.dtype) for name, layer in zip(names, layers, strict=True)}
        return self.first_state(context | more_context, {name: part[:, :, :, :0] for name, part in context.items()})

    def _remembered_prefix(self, features: Tensor, facts: list[int]) -> Tensor:
        if self._prefixes is None or not features.is_cpu:
            return self._prefix(features, facts)
        key = hashlib.sha1(features.float().numpy().tobytes() + repr(facts).encode(), usedforsecurity=False).digest()
        if (prefix := self._prefixes.get(key)) is None:
            prefix = self._prefix(features, facts)
            if prefix.nbytes * len(self._prefixes) < _PREFIX_MEMORY:
                self._prefixes[key] = prefix
        return prefix

    def _prefix(self, features: Tensor, facts: list[int]) -> Tensor:
        """(inputs, layers, 2, key heads, length, head size), in float16. The prompt's last token opens the caption."""
        config: Any = self.config
        count, (end_of_picture, *request, _) = features.shape[0], config.tokens_after_picture
        before, after = (
            self.word_embedding(torch.tensor(tokens, device=features.device)).expand(count, -1, -1)
            for tokens in (config.tokens_before_picture, [end_of_picture, *facts, *request])
        )
        x = torch.cat([before, features.to(before.dtype), after], 1)
        packing = Packing(count, x.shape[1], torch.arange(count * x.shape[1], device=x.device))
        # Rotary positions are relative. So a prefix with facts starts earlier, and every caption starts at one place.
        x, rotation, layers = x.flatten(0, 1), self._rotation(packing.step_of_token - len(facts)), []
        for layer in self.layers:
            x, key_values = layer.read_prefix(x, packing, rotation)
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

"""A pretrained vision-language model, SmolVLM (Marafioti et al., 2025), whose adapters learn to write captions."""

from .configuration_captioning import OLDEST_TRANSFORMERS  # noqa: F401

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
from transformers import AutoConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel, initialization

from .configuration_captioning import FORMAT_VERSION, CaptionerConfig
from .decoding import DecoderState, Tensors
from .layers import Packing, at_least_float32, large_linear
from .likely_words import LIST_OPENING, PROMPT_TOKENS
from .model_folder import installed
from .modeling_base import Captioner
from .processing_captioning import IGNORED, CaptioningProcessor
from .vision import SiglipEncoder, VisionEncoder, WordTower, build_backbone

DEFAULT_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_PREFIX_MEMORY = 1.5 * 2**30  # bytes
_CPU_PREFIXES = 8
_FRAMES_FOR_WORDS = 8
_TOKENS_AT_ONCE = 600  # Until the backward pass, each holds 2 MB of activations.

LORA_SCALE = 2  # alpha / rank
_PICTURE_LORA_SCALE = 0.3  # A whole matrix moves faster than the product of two narrow ones.

Rotation = tuple[Tensor, Tensor]  # The cosines and sines of each token's position, (tokens, 1, head size).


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

    Example:
        >>> VlmCaptionerConfig.from_pretrained("my-captioner").prompt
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

    Example:
        >>> vlm, name = VlmCaptionerForConditionalGeneration, "HuggingFaceTB/SmolVLM-256M-Instruct"
        >>> model = vlm.from_backbone(name, vlm.processor_for(name, captions), lora_rank=16)
    """

    config: VlmCaptionerConfig
    config_class = VlmCaptionerConfig
    card_title = "Vision-language captioner"
    card_summary = "A pretrained vision-language model, whose LoRA adapters act on the caption's tokens alone."
    is_pretrained = teaches_by_sampling = takes_facts = True
    search_horizon = 5  # A longer run of tokens is hardly ever certain, and waiting for one takes twice the steps.
    starting_point = "lora"
    confidence_samples = 8  # Each costs as much as a hundred of an LSTM's.
    default_decoding: ClassVar[dict[str, Any]] = {"num_beams": 1}

    def __init__(self, config: VlmCaptionerConfig) -> None:
        super().__init__(config)
        self.layers: Any = nn.ModuleList(LlamaLayer(config) for _ in range(config.num_layers))
        self.final_norm = nn.RMSNorm(config.hidden_size, config.norm_epsilon)
        self._prefixes: dict[bytes, _KeptPrefix] | None = None
        self.picture_lora: Any = None
        self.post_init()
        self.freeze_as_configured()

    def _new_encoder(self) -> VisionEncoder:
        encoder = PictureTokens(build_backbone(self.config.vision_config, with_pooler=False), self.config)
        if self.config.word_tower_config is not None:
            encoder.word_tower = WordTower(build_backbone(self.config.word_tower_config, with_pooler=True))
        return encoder

    @classmethod
    def processor_for(cls, backbone: str | Path, captions: Iterable[Any], **settings: Any) -> CaptioningProcessor:
        return installed("smolvlm").processor_for(backbone, captions, **settings)

    @classmethod
    def from_backbone(cls, backbone: str | Path, processor: CaptioningProcessor, **settings: Any) -> Self:
        """The published SmolVLM `backbone`, with adapters that change nothing yet. See `processor_for`."""
        return installed("smolvlm").with_adapters(cls, backbone, processor, settings)

    @staticmethod
    def steps_for(caption_length: int) -> int:
        """A name that it reads off a new picture may take more tokens than any that it was trained on."""
        return caption_length * 5 // 4 + 8

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, AdaptedLinear):
            initialization.normal_(module.weight, std=module.weight.shape[1] ** -0.5)
            module.start_adapter()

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
        self.set_decoding({"num_beams": 1})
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
            config, processor, backbones = self.config, self.processor, installed("backbones")
            tower = backbones.load_word_tower(backbone).to(self.device)
            config.word_tower_config, config.word_tower_name = tower.backbone.config, backbones.portable_name(backbone)
            config.tokens_around_words = [*processor.token_ids([LIST_OPENING]), [processor.line_break_id()]]
            config.format_version, processor.num_frames = FORMAT_VERSION, frames or _FRAMES_FOR_WORDS
            self.encoder.word_tower = tower

    @property
    def word_tower(self) -> WordTower | None:
        return self.encoder.word_tower

    def use_context(self, columns: list[str]) -> None:
        super().use_context(columns)
        self.config.context_columns = columns

    def captions_at_once(self) -> int | None:
        return max(1, _TOKENS_AT_ONCE // self.processor.max_caption_length) if self.device.type == "cpu" else None

    def card_entries(self) -> dict[str, Any]:
        tower = {"word_tower": self.config.word_tower_name} if self.word_tower else {}
        return super().card_entries() | {"prompt": self.config.prompt, "lora_rank": self.config.lora_rank} | tower

    def frame_features(self, pixels: Tensor) -> Tensor:
        return self.encoder.tokens_of(pixels).half().float()  # Rounded, as `encode` does.

    def adapter_layers(self) -> dict[str, "AdaptedLinear"]:
        layers = {}
        for name, layer in self.layers.named_modules():
            if isinstance(layer, AdaptedLinear):
                index, own = name.split(".")
                part = "mlp" if own in ("gate_proj", "up_proj", "down_proj") else "self_attn"
                layers[f"model.text_model.layers.{index}.{part}.{own}"] = layer
        return layers

    @property
    def has_published_base(self) -> bool:
        return not self.config.train_backbone and self.processor.image_size == self.config.vision_config.image_size

    def adapt_prefix(self, rank: int) -> None:
        """From now on the adapters act on every token, as they would if merged, and one more on the picture's.

        Such a model is only for merging: its folder could not tell it from the usual kind.
        """
        for layer in self.adapter_layers().values():
            layer.widen(rank)
        self.picture_lora = nn.Parameter(torch.zeros(2 * [self.config.feature_size], device=self.device))

    def adapted_projection(self) -> Tensor:
        """The weight that makes the picture's tokens, with its adapter merged in."""
        weight = self.encoder.projection.weight
        return weight + _PICTURE_LORA_SCALE * self.picture_lora @ weight

    def word_features(self, inputs: Tensors) -> Tensor:
        features = inputs["features"]
        if features.shape[-1] != self.config.encoded_size:
            raise ValueError("These features lack the channels for likely words. Compute them with model.encode().")
        size = self.config.word_tower_config.hidden_size
        return features[..., self.config.feature_size :].flatten(1)[:, :size].float()

    def prepare_for_training(self, rows: Any) -> None:
        """On a CPU a prefix costs more than a step on its caption, so from now on prefixes are kept in memory."""
        self.encoder.drop_fast_copies()  # The features are in the cache by now.
        if self.device.type != "cpu" or self.config.train_backbone or self.picture_lora is not None:
            self._prefixes = None
        elif self._prefixes is None:
            self._prefixes = {}

    def start(self, features: Tensor, mask: Tensor | None = None) -> DecoderState:
        return self.start_on({"features": features} | ({} if mask is None else {"feature_mask": mask}))

    def start_on(self, inputs: Tensors) -> DecoderState:
        if inputs.get("feature_mask") is not None:
            raise ValueError("This model reads all of a picture's tokens. Leave out feature_mask.")
        if (names := self.config.context_columns) and "context_ids" not in inputs:
            raise ValueError(f"This model needs facts about each input. Give the processor a context with {names}.")
        self.as_decoder_reads(inputs["features"], None)  # Refuses features of another shape.
        self._choose_precision()
        tokens, requests = inputs["features"][..., : self.config.feature_size], self._requests(inputs)
        if not names:
            # A kept prefix is computed alone, so that it does not depend on its batch. A few fill a CPU's cache best.
            size = _CPU_PREFIXES if self._prefixes is None else 1
            size = size if tokens.is_cpu else len(tokens)
            parts = zip(tokens.split(size), requests.split(size), strict=True)
            return self._state_after([self._prefix(part, requests[0, :0], request) for part, request in parts])
        if torch.compiler.is_compiling():  # An export reads one input, whose facts have no padding.
            return self._state_after([self._prefix(tokens, inputs["context_ids"][0], requests)])
        facts = [row[row != IGNORED] for row in inputs["context_ids"]]
        prefixes = list(map(self._prefix, tokens.split(1), facts, requests.split(1)))
        lengths = [prefix.shape[4] for prefix in prefixes]
        if len(set(lengths)) == 1:
            return self._state_after(prefixes)
        padding = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]  # (inputs, length)
        padded = [functional.pad(prefix, (0, 0, 0, max(lengths) - prefix.shape[4])) for prefix in prefixes]
        return self._state_after(padded, padding=padding.to(tokens.device))

    def _choose_precision(self) -> None:
        """The layers multiply in bfloat16 if the tower does."""
        dtype = torch.bfloat16 if self.encoder.rounds_products() else self.dtype
        if self.layers[0].q_proj.weight.dtype != dtype:
            for layer in self.layers.modules():
                if isinstance(layer, AdaptedLinear):
                    layer.multiply_in(dtype)

    def _requests(self, inputs: Tensors) -> Tensor:
        """(inputs, length): any likely words, and then the prompt, less its last token, which opens the caption."""
        config: Any = self.config
        features = inputs["features"]

        def for_each_input(tokens: list[int]) -> Tensor:
            return torch.tensor(tokens, device=features.device).expand(features.shape[0], -1)

        prompt = for_each_input(config.tokens_after_picture[1:-1])
        if (words := self.likely_words) is None or not words.are_in_prompt:
            return prompt
        word_ids = words.prompt(self.word_evidence(inputs))
        opening, closing = config.tokens_around_words
        return torch.cat([for_each_input(opening), word_ids, for_each_input(closing), prompt], 1)

    def _state_after(self, prefixes: list[Tensor], **more_context: Tensor) -> DecoderState:
        names = [f"layer_{index}" for index in range(len(self.layers))]
        layers = zip(*(part.unbind(1) for part in prefixes), strict=True)
        context = {name: torch.cat(layer).to(self.dtype) for name, layer in zip(names, layers, strict=True)}
        return self.first_state(context | more_context, {name: part[:, :, :, :0] for name, part in context.items()})

    def _prefix(self, tokens: Tensor, facts: Tensor, request: Tensor) -> Tensor:
        """Keys and values of all that precedes the caption: (inputs, layers, 2, key heads, length, head size)."""
        config: Any = self.config
        before, after = (
            self.word_embedding(torch.tensor(ids, device=tokens.device)).expand(tokens.shape[0], -1, -1)
            for ids in (config.tokens_before_picture, config.tokens_after_picture[:1])
        )
        told, asked = self.word_embedding(facts).expand(tokens.shape[0], -1, -1), self.word_embedding(request)
        tokens = tokens.to(before.dtype)
        if self.picture_lora is not None:
            tokens = tokens + _PICTURE_LORA_SCALE * tokens @ self.picture_lora.T
        picture = torch.cat([before, tokens, after, told], 1)
        # Rotary positions are relative. So a prefix with facts starts earlier, and every caption starts at one place.
        first = -facts.shape[0]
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
        adapted = self.picture_lora is not None
        for index, layer in enumerate(self.layers):
            seen = None if earlier is None else earlier[:, index]
            x, key_values = layer.read_prefix(x, packing, rotation, seen, adapted)
            layers.append(key_values if adapted else key_values.half())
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


def _in_fewest_bits(weight: Tensor) -> Tensor:
    is_exact = weight.dtype == torch.float32 and torch.equal(weight.bfloat16().float(), weight)
    return weight.bfloat16() if is_exact else weight


class PictureTokens(SiglipEncoder):
    """Joins each square of the tower's patches into one token of the language model."""

    reads_middle_frame = True
    grid_size: int
    word_tower: WordTower | None

    def __init__(self, backbone: PreTrainedModel, config: Any) -> None:
        super().__init__(backbone, config.pooling, config.grid_size)
        self.merged = config.patches_per_token
        self.projection = nn.Linear(backbone.config.hidden_size * self.merged**2, config.hidden_size, bias=False)
        self.register_module("word_tower", None)

    def _encode(self, clips: Tensor) -> Tensor:
        side = self.grid_size * self.merged * self.backbone.config.patch_size
        if clips.shape[2:] != (3, side, side):
            raise ValueError(f"This model reads squares of {side} pixels. Leave out --image-size and --resize.")
        tokens = self.tokens_of(clips[:, clips.shape[1] // 2])
        if self.word_tower is None:
            return tokens
        self.word_tower.is_exact = self.is_exact
        pooled = self.word_tower(clips)
        dealt_out = functional.pad(pooled, (0, -pooled.shape[1] % tokens.shape[1])).unflatten(1, (tokens.shape[1], -1))
        return torch.cat([tokens, dealt_out], 2)

    def tokens_of(self, pictures: Tensor) -> Tensor:
        patches = self.run_by_picture(pictures, "last_hidden_state")
        squares = patches.unflatten(1, (self.grid_size, self.merged, self.grid_size, self.merged)).transpose(2, 3)
        return self.projection(squares.flatten(3).flatten(1, 2))  # (inputs, tokens, hidden)


class AdaptedLinear(nn.Module):
    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.lora_a, self.lora_b = nn.Parameter(torch.empty(rank, inputs)), nn.Parameter(torch.empty(outputs, rank))

    def start_adapter(self) -> None:
        bound = 1 / math.sqrt(self.weight.shape[1])
        initialization.uniform_(self.lora_a, -bound, bound)
        initialization.zeros_(self.lora_b)

    def widen(self, rank: int) -> None:
        """Raises the adapter's rank, and changes no output."""
        (old_rank, inputs), bound = self.lora_a.shape, 1 / math.sqrt(self.weight.shape[1])
        more = self.lora_a.new_empty(rank - old_rank, inputs).uniform_(-bound, bound)
        self.lora_a = nn.Parameter(torch.cat([self.lora_a.detach(), more]))
        self.lora_b = nn.Parameter(functional.pad(self.lora_b.detach(), (0, rank - old_rank)))

    def multiply_in(self, dtype: torch.dtype) -> None:
        """The published weights have 16 bits, so holding them in those loses nothing. Any others stay as they are."""
        if self.weight.dtype != dtype:
            converted = self.weight.data.to(dtype)
            if torch.equal(converted.float(), self.weight.float()):
                self.weight.data = converted

    def forward(self, x: Tensor, adapted: bool) -> Tensor:
        if self.weight.dtype == self.lora_a.dtype:
            frozen = large_linear(x, self.weight)
        else:
            frozen = functional.linear(x.to(self.weight.dtype), self.weight).to(x.dtype)
        return frozen.addmm(x @ self.lora_a.T, self.lora_b.T, alpha=LORA_SCALE) if adapted else frozen


class LlamaLayer(nn.Module):
    """A frozen Llama layer, with LoRA adapters that act only on the tokens of a caption.

    That is Activated LoRA (Greenewald et al., 2025). The keys and values of the picture and the prompt do not depend on
    the adapters, so they are computed once, and serve every caption and every step of training.

    It takes and returns (tokens, hidden). Keys and values go together, as (rows, 2, key heads, length, head size).
    """

    def __init__(self, config: Any) -> None:
        super().__init__()
        size, rank, self.head_size = config.hidden_size, config.lora_rank, config.head_size
        queries, keys = config.num_heads * config.head_size, config.num_key_value_heads * config.head_size
        self.input_layernorm = nn.RMSNorm(size, config.norm_epsilon)
        self.q_proj, self.o_proj = AdaptedLinear(size, queries, rank), AdaptedLinear(queries, size, rank)
        self.k_proj, self.v_proj = AdaptedLinear(size, keys, rank), AdaptedLinear(size, keys, rank)
        self.post_attention_layernorm = nn.RMSNorm(size, config.norm_epsilon)
        self.gate_proj = AdaptedLinear(size, config.feed_forward_size, rank)
        self.up_proj = AdaptedLinear(size, config.feed_forward_size, rank)
        self.down_proj = AdaptedLinear(config.feed_forward_size, size, rank)

    def read_prefix(
        self, x: Tensor, packing: Packing, rotation: Rotation, earlier: Tensor | None, adapted: bool
    ) -> tuple[Tensor, Tensor]:
        """For the picture and the prompt, which as a rule are not `adapted`. Also returns their keys and values.

        `earlier` holds the keys and values of a first part that has been read already.
        """
        queries, key_values = self._project(x, packing, rotation, adapted)
        seen, visible = key_values, None
        if earlier is not None:
            seen = torch.cat([earlier.to(key_values.dtype), key_values], 3)
            visible = torch.ones(queries.shape[1], seen.shape[3], dtype=torch.bool, device=x.device)
            visible = visible.tril(earlier.shape[3])
        keys, values = seen.repeat_interleave(queries.shape[2] // seen.shape[2], 2).unbind(1)
        attended = functional.scaled_dot_product_attention(
            queries.transpose(1, 2), keys, values, visible, is_causal=earlier is None
        )
        return self._finish(x, packing.pack(attended.transpose(1, 2).flatten(2)), adapted), key_values

    def forward(
        self, x: Tensor, packing: Packing, rotation: Rotation, state: DecoderState, name: str
    ) -> tuple[Tensor, Tensor]:
        """For tokens of captions. Also returns the keys and values of all their tokens so far."""
        queries, key_values = self._project(x, packing, rotation, adapted=True)
        key_values = torch.cat([state.memory[name].to(key_values.dtype), key_values], 3)
        attended = _attend(queries * self.head_size**-0.5, state.context[name], key_values, state)
        return self._finish(x, packing.pack(attended), adapted=True), key_values

    def _project(self, x: Tensor, packing: Packing, rotation: Rotation, adapted: bool) -> tuple[Tensor, Tensor]:
        """The queries are (rows, steps, heads, head size)."""
        normed = self.input_layernorm(x)
        queries, keys, values = (
            layer(normed, adapted).unflatten(1, (-1, self.head_size))
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        key_values = torch.stack([_rotated(keys, rotation), values], 1)
        return packing.pad(_rotated(queries, rotation)), packing.pad(key_values).movedim(1, 3)

    def _finish(self, x: Tensor, attended: Tensor, adapted: bool) -> Tensor:
        x = x + self.o_proj(attended, adapted)
        normed = self.post_attention_layernorm(x)
        gated = functional.silu(self.gate_proj(normed, adapted)) * self.up_proj(normed, adapted)
        return x + self.down_proj(gated, adapted)


def _attend(queries: Tensor, prefix: Tensor, caption: Tensor, state: DecoderState) -> Tensor:
    """One softmax over an input's prefix, which its captions share and never copy, and a caption's tokens so far."""
    steps, key_heads = queries.shape[1], prefix.shape[2]
    # (captions, key heads, steps, query heads of a key head, head size)
    queries = queries.unflatten(2, (key_heads, -1)).transpose(1, 2)
    to_prefix = state.ungroup(torch.einsum("iwhsgd,ihpd->iwhsgp", state.group_by_input(queries), prefix[:, 0]))
    if "padding" in state.context:
        to_prefix = to_prefix.masked_fill(state.per_caption("padding")[:, None, None, None], -torch.inf)
    to_caption = torch.einsum("chsgd,chtd->chsgt", queries, caption[:, 0])
    if steps > 1:  # A lone new token may see all that came before.
        is_later = torch.ones(steps, steps, dtype=torch.bool, device=queries.device).triu(1)
        to_caption = to_caption.masked_fill(is_later[:, None], -torch.inf)
    weights = torch.cat([to_prefix, to_caption], -1).softmax(-1)
    on_prefix, on_caption = weights[..., : prefix.shape[3]], weights[..., prefix.shape[3] :]
    attended = state.ungroup(torch.einsum("iwhsgp,ihpd->iwhsgd", state.group_by_input(on_prefix), prefix[:, 1]))
    attended = attended + torch.einsum("chsgt,chtd->chsgd", on_caption, caption[:, 1])
    return attended.transpose(1, 2).flatten(2)  # (captions, steps, hidden)


def rotation_at(positions: Tensor, head_size: int, base: float) -> Rotation:
    """Rotary positions (Su et al., 2021)."""
    frequencies = base ** -(torch.arange(0, head_size, 2, device=positions.device) / head_size)
    angles = (positions[:, None] * frequencies).repeat(1, 2)[:, None]
    return angles.cos(), angles.sin()


def _rotated(heads: Tensor, rotation: Rotation) -> Tensor:
    (cosines, sines), (first, second) = rotation, heads.chunk(2, -1)
    return (heads * cosines + torch.cat([-second, first], -1) * sines).to(heads.dtype)

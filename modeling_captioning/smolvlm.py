"""Reads a published SmolVLM: its sizes, its weights, its tokenizer and how it is asked."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, normalizers, processors
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedTokenizerFast,
    SiglipVisionConfig,
    initialization,
)

from .backbones import portable_name
from .model_folder import pinned, quiet_loading, wants_hub_kernels
from .modeling_vlm import AdaptedLinear, VlmCaptionerConfig
from .processing_captioning import CaptioningProcessor

_FAMILIES = ("idefics3", "smolvlm")
_VISION_SETTINGS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("image_size", "patch_size", "hidden_act", "layer_norm_eps"),
)
# The family's chat template, for one picture that is not cut into tiles.
_BEFORE_PICTURE = "<|im_start|>User:<fake_token_around_image><global-img>"
_AFTER_PICTURE, _AFTER_PROMPT = "<fake_token_around_image>", "<end_of_utterance>\nAssistant:"
_SPECIAL_TOKENS = {
    "bos_token": "<|im_start|>",
    "eos_token": "<end_of_utterance>",
    "pad_token": "<|im_end|>",
    "unk_token": "<|endoftext|>",
}
# From the published names of weights to ours, in this order.
_RENAMED = {
    "model.vision_model.": "encoder.backbone.",
    "model.connector.modality_projection.proj.": "encoder.projection.",
    "model.text_model.embed_tokens.": "word_embedding.",
    "model.text_model.norm.": "final_norm.",
    "model.text_model.": "",
    "lm_head.": "word_head.",
    "self_attn.": "",
    "mlp.": "",
}
_SIGLIP_RANGE = (0.5, 0.5, 0.5)


def processor_for(backbone: str | Path, captions: Iterable[Any], **settings: Any) -> CaptioningProcessor:
    side = read_sizes(backbone)["vision_config"].image_size
    pixels = {"image_size": side, "image_mean": _SIGLIP_RANGE, "image_std": _SIGLIP_RANGE, "num_frames": 1}
    return CaptioningProcessor.with_tokenizer(caption_tokenizer(backbone), captions, **pixels | settings)


def with_adapters(
    model_class: Any, backbone: str | Path, processor: CaptioningProcessor, settings: dict[str, Any]
) -> Any:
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
        model = model_class._untrained(processor, sizes | found | settings)
    started = {name: weight for name, weight in model.state_dict().items() if "standardizer" in name or "lora" in name}
    bias = {"word_head.bias": torch.zeros(sizes["vocab_size"])}
    model.load_state_dict(read_weights(backbone) | started | bias, assign=True)
    if model.word_head.weight.data_ptr() == model.word_embedding.weight.data_ptr():  # Tied where published.
        model.word_head.weight = nn.Parameter(model.word_head.weight.clone())
    for layer in model.modules():
        if isinstance(layer, AdaptedLinear):
            layer.start_adapter()
    model.freeze_as_configured()
    return model


def read_sizes(name: str | Path) -> dict[str, Any]:
    """The settings of a `VlmCaptionerConfig` that the published model fixes."""
    try:
        with quiet_loading():
            config = AutoConfig.from_pretrained(name, trust_remote_code=False, **pinned(name))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot load the vision-language model {name}: {str(error).splitlines()[0]} It downloads once, and then "
            "works offline."
        ) from error
    text = config.get_text_config()
    if (
        config.model_type not in _FAMILIES
        or text.model_type != "llama"
        or text.rope_parameters["rope_type"] != "default"
    ):
        raise ValueError(f"{name} is not a SmolVLM, which --model vlm needs. To fine-tune it, give it as --init.")
    vision = {setting: getattr(config.vision_config, setting) for setting in _VISION_SETTINGS}
    return {
        "vision_config": SiglipVisionConfig(**vision, vision_use_head=False),
        "patches_per_token": config.scale_factor,
        "vocab_size": text.vocab_size,
        **dict.fromkeys(("feature_size", "embedding_size", "hidden_size"), text.hidden_size),
        "num_layers": text.num_hidden_layers,
        "num_heads": text.num_attention_heads,
        "num_key_value_heads": text.num_key_value_heads,
        "head_size": text.head_dim,
        "feed_forward_size": text.intermediate_size,
        "norm_epsilon": text.rms_norm_eps,
        "rope_base": text.rope_parameters["rope_theta"],
    }


def read_weights(name: str | Path) -> dict[str, Tensor]:
    options = pinned(name, dtype=torch.float32, weights_only=True, use_kernels=wants_hub_kernels())
    with quiet_loading():
        model, report = AutoModelForImageTextToText.from_pretrained(name, output_loading_info=True, **options)
    if missing := report["missing_keys"]:
        raise ValueError(f"{name} lacks {len(missing)} of its weights, such as {min(missing)}. Download it again.")
    weights = {}
    for key, weight in model.state_dict().items():
        for published, ours in _RENAMED.items():
            if not key.startswith("encoder."):
                key = key.replace(published, ours)
        weights[key] = weight
    return weights


def caption_tokenizer(name: str | Path) -> PreTrainedTokenizerFast:
    """The published one, which spells any text. It also adds and removes the space that opens an answer."""
    backend = _published_tokenizer(name)
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Strip(), normalizers.Prepend(" ")])
    backend.post_processor = processors.Sequence([])
    backend.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", left=1)])
    # A caption that holds "<image>" holds seven characters of text.
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, split_special_tokens=True, clean_up_tokenization_spaces=False, **_SPECIAL_TOKENS
    )


def request_tokens(name: str | Path, prompt: str) -> dict[str, list[int]]:
    """The settings of a `VlmCaptionerConfig` that put `prompt` to the model."""
    backend = _published_tokenizer(name)
    before, opening, closing = (
        backend.encode(text, add_special_tokens=False).ids for text in (_BEFORE_PICTURE, _AFTER_PICTURE, _AFTER_PROMPT)
    )
    backend.encode_special_tokens = True
    after = [*opening, *backend.encode(prompt, add_special_tokens=False).ids, *closing]
    return {"tokens_before_picture": before, "tokens_after_picture": after}


def _published_tokenizer(name: str | Path) -> Tokenizer:
    with quiet_loading():
        backend = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **pinned(name)).backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    if lacking := [token for token in _SPECIAL_TOKENS.values() if backend.token_to_id(token) is None]:
        raise ValueError(f"The tokenizer of {name} has no {lacking[0]}, so it is not SmolVLM's, or is not complete.")
    return backend

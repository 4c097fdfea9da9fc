"""Writes a vision-language captioner as peft's adapters for the published model, which load without this package."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
from transformers import AutoProcessor, GenerationConfig

from modeling_captioning.backbones import quiet_loading
from modeling_captioning.hub_download import pinned
from modeling_captioning.layers_llama import LORA_SCALE
from modeling_captioning.likely_words import PROMPT_TOKENS
from modeling_captioning.model_folder import WORDS_NAME, follow_umask
from modeling_captioning.modeling_vlm import VlmCaptionerForConditionalGeneration

_USAGE = """These adapters are Activated LoRA, which must be loaded by `PeftModel` and cannot be merged.

```python
import peft
import transformers
from transformers.image_utils import load_image

folder, picture = ".", load_image("photo.jpg")
config = peft.PeftConfig.from_pretrained(folder)
base = config.base_model_name_or_path.rpartition(" (")[0]
model = transformers.AutoModelForImageTextToText.from_pretrained(base, revision=config.revision, dtype="float32")
model = peft.PeftModel.from_pretrained(model, folder)
processor = transformers.AutoProcessor.from_pretrained(folder)
request = [{{"role": "user", "content": [{{"type": "image", "image": picture}}]}}]
options = {{"generation_config": transformers.GenerationConfig.from_pretrained(folder)}}
{likely_words}inputs = processor.apply_chat_template(
    request, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
)
length = inputs["input_ids"].shape[1]
tokens = model.generate(**inputs, **options)
print(processor.decode(tokens[0, length:], skip_special_tokens=True).strip())
```

The chat template holds the prompt. The card below is of the source model."""

_LIKELY_WORDS = """
# A classifier on a second tower tells which words the picture calls for.
import safetensors.torch
import torch
from torch.nn.functional import interpolate, normalize

words = safetensors.torch.load_file(f"{{folder}}/{file}")
tower = transformers.SiglipVisionModel.from_pretrained({tower}, revision={revision}, dtype="bfloat16").float()
pixels = processor.image_processor(picture, return_tensors="pt")["pixel_values"][0]
with torch.no_grad():
    pooled = tower(interpolate(pixels, tower.config.image_size, mode="bicubic", antialias=True)).pooler_output
chances = (normalize(normalize(pooled) - words["centre"])[0] @ words["weight"].T + words["bias"]).sigmoid()

# They may go into the prompt, and they raise the logits of those that the caption still lacks.
if words["spellings"].numel():
    listed = words["spellings"][(chances - words["frequency"]).argsort(descending=True)].repeat({tokens}, 1)
    request[0]["content"].append({{"type": "text", "text": processor.decode(listed[listed >= 0][:{tokens}])}})
first = words["first_tokens"]
gate = words["gate_weight"] * (chances / words["frequency"]).log()[words["word_of_first_token"]]
options["logits_processor"] = [
    lambda ids, logits: logits.index_add(1, first, gate * ~torch.isin(first, ids[0, length:])[None])
]

"""
_NEEDS_WORDS = "These adapters need the likely words of a picture as text. README.md has the lines that give them."

_PARTS = {"self_attn": ("q_proj", "k_proj", "v_proj", "o_proj"), "mlp": ("gate_proj", "up_proj", "down_proj")}
_BICUBIC = 3


def usage_of(model: Any) -> str:
    if model.likely_words is None:
        return _USAGE.format(likely_words="")
    tower = model.config.word_tower_name
    names = {"tower": ascii(tower), "revision": ascii(pinned(tower)["revision"])}
    return _USAGE.format(likely_words=_LIKELY_WORDS.format(file=WORDS_NAME, tokens=PROMPT_TOKENS, **names))


def write_adapters(model: Any, processor: Any, options: dict[str, Any], folder: Path) -> None:
    if not isinstance(model, VlmCaptionerForConditionalGeneration):
        raise ValueError("--peft is for a model that started from SmolVLM, and this one has no adapters. Leave it out.")
    config: Any = model.config
    if model.config.train_backbone or processor.image_size != config.vision_config.image_size:
        raise ValueError("Adapters cannot hold a trained vision tower or another --image-size. Leave out --peft.")
    if options["num_beams"] > 1:
        raise ValueError("peft has no beam search for these adapters. Leave out --num-beams.")
    base = pinned(config.backbone_name, revision=config.backbone_revision)
    _write_processor(config, base, folder, lists_words=bool(model.likely_words and model.likely_words.are_in_prompt))
    if words := model.stored_likely_words():
        (folder / WORDS_NAME).write_bytes(words)
    GenerationConfig(
        **{name: options[name] for name in ("max_new_tokens", "min_new_tokens", "no_repeat_ngram_size")},
        suppress_tokens=[*config.banned_token_ids, *(options["suppress_tokens"] or [])],
        eos_token_id=config.eos_token_id,
        pad_token_id=config.pad_token_id,
    ).save_pretrained(folder)
    weights = {
        f"base_model.model.model.text_model.layers.{index}.{part}.{name}.lora_{half.upper()}.weight": weight
        for index, layer in enumerate(model.layers)
        for part, names in _PARTS.items()
        for name in names
        for half in "ab"
        for weight in [layer.get_parameter(f"{name}.lora_{half}").detach()]
    }
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    follow_umask(folder)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        # Given a plain name, transformers would load the folder by itself, and never switch the adapters on.
        "base_model_name_or_path": f"{config.backbone_name} (Activated LoRA needs peft.PeftModel: see README.md)",
        "revision": base["revision"],
        "r": config.lora_rank,
        "lora_alpha": LORA_SCALE * config.lora_rank,
        "target_modules": r"model\.text_model\..*_proj",
        "alora_invocation_tokens": config.tokens_after_picture[-1:],
    }
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")


def _write_processor(config: Any, base: dict[str, Any], folder: Path, lists_words: bool) -> None:
    """It scales a picture as ours does, and asks for the caption in the words that the model was trained with."""
    try:
        with quiet_loading():
            published = AutoProcessor.from_pretrained(
                config.backbone_name, do_image_splitting=False, do_resize=False, resample=_BICUBIC, **base
            )
    except (OSError, ValueError, ImportError) as error:
        raise ValueError(
            f"Adapters need their base model, {config.backbone_name}, which cannot be loaded: "
            f"{str(error).strip().splitlines()[0]}"
        ) from error

    def literal(tokens: list[int]) -> str:
        """So that the prompt is never read as Jinja."""
        text = published.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"

    template = "<|im_start|>User:<image>"  # The processor itself puts the picture's marks around <image>.
    if lists_words:
        opening, closing = map(literal, config.tokens_around_words)
        words = "{{ messages[0].content[-1].text or raise_exception(" + json.dumps(_NEEDS_WORDS) + ") }}"
        template += opening + words + closing
    published.chat_template = template + literal(config.tokens_after_picture[1:])
    published.save_pretrained(folder)

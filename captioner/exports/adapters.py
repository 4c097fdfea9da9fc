"""Writes a vision-language captioner as peft's adapters for the published model, which load without this package."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
from transformers import AutoProcessor, GenerationConfig

from model_cards.usage import FILLING_LINES, fact_lines, likely_word_lines
from modeling_captioning.likely_words import LIST_OPENING, PROMPT_TOKENS
from modeling_captioning.model_folder import WORDS_NAME, follow_umask, pinned, quiet_loading
from modeling_captioning.modeling_vlm import LORA_SCALE
from trainers.stock.loading import require_processor_libraries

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
options = {{"generation_config": transformers.GenerationConfig.from_pretrained(folder)}}
told = ""
{hints}content = [{{"type": "image", "image": picture}}, {{"type": "text", "text": told}}]
request = [{{"role": "user", "content": content}}]
inputs = processor.apply_chat_template(
    request, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
)
start = inputs["input_ids"].shape[1]
tokens = model.generate(**inputs, **options)
caption = processor.decode(tokens[0, start:], skip_special_tokens=True).strip()
{filling}print(caption)
```

The chat template holds the prompt. The card below is of the source model."""
_LISTING = f"""\
listed = words["spellings"][(chances - words["frequency"]).argsort(descending=True)].repeat({PROMPT_TOKENS}, 1)
told += " {LIST_OPENING}" + processor.decode(listed[listed >= 0][:{PROMPT_TOKENS}]) + "\\n"
"""
_TELLING_FACTS = 'told += (lines and " " + "\\n".join(lines) or "") + "\\n"\n'
_NEEDS_TEXT = "These adapters need an input's facts or likely words as text. README.md has the lines that give them."
_BICUBIC = 3


def write_adapters(model: Any, options: dict[str, Any], folder: Path) -> str:
    """Returns how to use them."""
    layers, config, processor = model.adapter_layers(), model.config, model.processor
    if not model.has_published_base:
        raise ValueError("Adapters cannot hold a trained vision tower or another --image-size. Leave out --peft.")
    if options["num_beams"] > 1:
        raise ValueError("peft has no beam search for these adapters. Leave out --num-beams.")
    base = pinned(config.backbone_name, revision=config.backbone_revision)
    lists_words = model.likely_words is not None and model.likely_words.are_in_prompt
    _write_processor(config, base, folder, is_told=lists_words or bool(config.context_columns))
    hints = fact_lines(config.context_columns) + _TELLING_FACTS if config.context_columns else ""
    if model.likely_words is not None:
        (folder / WORDS_NAME).write_bytes(model.files[WORDS_NAME])
        hints += likely_word_lines("folder", config.word_tower_name, processor.image_size) + _LISTING * lists_words
    GenerationConfig(
        **{name: options[name] for name in ("max_new_tokens", "min_new_tokens")},
        # transformers counts the prompt's n-grams too, which would keep a caption from copying a fact.
        no_repeat_ngram_size=0 if config.context_columns else options["no_repeat_ngram_size"],
        suppress_tokens=[*config.banned_token_ids, *(options["suppress_tokens"] or [])],
        eos_token_id=config.eos_token_id,
        pad_token_id=config.pad_token_id,
    ).save_pretrained(folder)
    weights = {
        f"base_model.model.{name}.lora_{half}.weight": weight.detach()
        for name, layer in layers.items()
        for half, weight in (("A", layer.lora_a), ("B", layer.lora_b))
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
    return _USAGE.format(hints=hints, filling=FILLING_LINES if config.context_columns else "")


def published_processor(config: Any, base: dict[str, Any]) -> Any:
    """SmolVLM's own, set to scale a picture as ours does. llama.cpp reads only the `size`, to cut tiles by."""
    size = {"longest_edge": config.vision_config.image_size}
    try:
        with quiet_loading():
            return AutoProcessor.from_pretrained(
                config.backbone_name, do_image_splitting=False, do_resize=False, size=size, resample=_BICUBIC, **base
            )
    except (OSError, ValueError, ImportError) as error:
        require_processor_libraries(error, config.backbone_name)
        raise ValueError(
            f"The export needs its base model, {config.backbone_name}, which cannot be loaded: "
            f"{str(error).strip().splitlines()[0]}"
        ) from error


def _write_processor(config: Any, base: dict[str, Any], folder: Path, is_told: bool) -> None:
    """It asks for the caption in the words that the model was trained with."""
    published = published_processor(config, base)

    def literal(tokens: list[int]) -> str:
        """So that the prompt is never read as Jinja."""
        text = published.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"

    template = "<|im_start|>User:<image>"  # The processor itself puts the picture's marks around <image>.
    if is_told:
        template += "{{ messages[0].content[-1].text or raise_exception(" + json.dumps(_NEEDS_TEXT) + ") }}"
    published.chat_template = template + literal(config.tokens_after_picture[1:])
    published.save_pretrained(folder)

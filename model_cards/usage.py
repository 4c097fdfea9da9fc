"""Snippets that caption with transformers alone. They give the captions that a card scores."""

import json
from typing import Any

from modeling_captioning.hub_upload import MODEL_PLACEHOLDER
from modeling_captioning.likely_words import LIST_OPENING, LISTED_WORDS
from modeling_captioning.model_folder import WORDS_NAME, pinned

FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "bfloat16"}

_FRAMES = "frames = [picture] * {count}  # Or {count} frames of a clip, evenly spaced in time.\n"
_VIDEO_CHAT = """processor = transformers.AutoProcessor.from_pretrained(name)
request = [{{"type": "video"}}, {{"type": "text", "text": {prompt}}}]
text = processor.apply_chat_template([{{"role": "user", "content": request}}], add_generation_prompt=True)
timing = dict(total_num_frames={count}, fps=1, duration={count}, frames_indices=list(range({count})))
inputs = processor(
    text=[text], videos=[frames], video_metadata=[timing], do_sample_frames=False, return_tensors="pt",
    add_special_tokens=not text.startswith(processor.tokenizer.bos_token or "\\0"),
)
start = inputs["input_ids"].shape[1]"""
_CHAT = """processor = transformers.AutoProcessor.from_pretrained(name)
request = [{{"type": "image", "image": picture}}, {{"type": "text", "text": {prompt}}}]
inputs = processor.apply_chat_template(
    [{{"role": "user", "content": request}}],
    add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",
)
start = inputs["input_ids"].shape[1]"""
_PROCESSOR = """processor = transformers.AutoProcessor.from_pretrained(name)
inputs = processor(images=picture, text={prompt}, return_tensors="pt")
start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]"""
_PIXELS = """processor = transformers.AutoTokenizer.from_pretrained(name)
inputs = transformers.AutoImageProcessor.from_pretrained(name)(picture, return_tensors="pt")
"""
_CLIP_PIXELS = _PIXELS.replace("(picture,", "(frames,") + (
    'inputs["pixel_values"] = inputs["pixel_values"].flatten(0, -4)[None]\n'
)
_PREFIX = """prefix = [settings.{start}{forced}, *processor.encode({prompt}, add_special_tokens=False)]
inputs["{ids}"], start = torch.tensor([prefix{dropped}]), len(prefix)"""

_LIKELY_WORDS = """
# A classifier on a second tower tells which words the picture calls for.
import numpy
import safetensors.torch
import torch
from torch.nn.functional import interpolate, normalize

words = safetensors.torch.load_file(transformers.utils.cached_file({folder}, "{file}"))
tower = transformers.SiglipVisionModel.from_pretrained({tower}, revision={revision}, dtype="bfloat16").float()
side = {side}
pixels = torch.tensor(numpy.array(picture.resize((side, side)))).permute(2, 0, 1)[None] / 127.5 - 1
with torch.no_grad():
    pooled = tower(interpolate(pixels, tower.config.image_size, mode="bicubic", antialias=True)).pooler_output
chances = (normalize(normalize(pooled) - words["centre"])[0] @ words["weight"].T + words["bias"]).sigmoid()

# They raise the logits of those that the caption still lacks, and may go into the prompt.
first = words["first_tokens"]
gate = words["gate_weight"] * (chances / words["frequency"]).log()[words["word_of_first_token"]]
options["logits_processor"] = [
    lambda ids, logits: logits.index_add(1, first, gate * ~(ids[:, start:, None] == first).any(1)).log_softmax(-1)
]
"""
_LISTING = f"""import json

if words["spellings"].numel():
    spelt = json.loads(words["words"].numpy().tobytes())
    best = (chances - words["frequency"]).argsort(descending=True)[:{LISTED_WORDS}]
    lines.append("{LIST_OPENING} " + ", ".join(spelt[word] for word in best))

"""
FILLING_LINES = """for fact, text in facts.items():  # Where a caption repeats a fact, the model writes a slot.
    caption = caption.replace(f"{{{fact}}}", text).replace(f"{{{fact} lower}}", text.lower())
"""


def as_literal(text: str) -> str:
    """With no backtick in it, a user's text can end neither the string nor the block of code."""
    return ascii(text).replace("`", r"\x60")


def fact_lines(columns: list[str]) -> str:
    """Sets `facts` and `lines`. As JSON in ASCII, no name can end the line or the block."""
    facts = json.dumps(dict.fromkeys(columns, "..."))
    return f'facts = {facts}\nlines = [f"{{fact}}: {{text}}" for fact, text in facts.items() if text]\n'


def likely_word_lines(folder: str, tower: str, side: int | str) -> str:
    """Sets `words`, their `chances`, and a logits processor among the `options`. `folder` names a variable."""
    names = {"tower": ascii(tower), "revision": ascii(pinned(tower)["revision"])}
    return _LIKELY_WORDS.format(folder=folder, file=WORDS_NAME, side=side, **names)


def stock_usage(model: dict[str, Any]) -> str:
    prompt, family = as_literal(model["prompt"]), model["family"]
    hints = fact_lines(model["context_columns"]) if "context_columns" in model else ""
    if "likely_words" in model:
        hints = (hints or "lines = []\n") + likely_word_lines("name", model["word_tower"], "tower.config.image_size")
        hints += _LISTING
    if hints and family == "chat":
        prompt = f'"\\n".join([*lines, {prompt}])'
    count = model.get("num_frames", 1)
    pixels = _FRAMES.format(count=count) + _CLIP_PIXELS if count > 1 else _PIXELS
    if family == "chat" and model.get("trained_on_clips"):
        inputs = (_FRAMES + _VIDEO_CHAT).format(prompt=prompt, count=count)
    elif family in ("chat", "processor"):
        inputs = (_CHAT if family == "chat" else _PROCESSOR).format(prompt=prompt)
    elif not model["prompt"]:
        inputs = pixels + "start = 1"
    else:
        has_encoder = model["architecture"] == "vision-encoder-decoder"
        inputs = pixels + _PREFIX.format(
            start="decoder_start_token_id" if has_encoder else "bos_token_id",
            forced=", settings.forced_bos_token_id" if model.get("forces_first_token") else "",
            ids="decoder_input_ids" if has_encoder else "input_ids",
            dropped=" + [settings.eos_token_id]" if family == "blip" else "",
            prompt=prompt,
        )
    needs = "`transformers` and `peft`, which fetch the base model" if model.get("adapter_only") else "`transformers`"
    loading, placing = "", ""
    if (precision := model.get("frozen_weights", "float32")) != "float32":
        loading, placing = ', dtype="bfloat16"', ".to(model.device, model.dtype)"
    if precision == "4bit":
        options = ", ".join(f"{name}={value!r}" for name, value in FOUR_BITS.items())
        loading += f", quantization_config=transformers.BitsAndBytesConfig({options})"
        needs = f"`bitsandbytes`, {needs}"
    imports = "import torch\n" if "torch." in inputs else ""
    filling, notes = FILLING_LINES if "context_columns" in model else "", ""
    if "consensus" in model.get("decoding", "") or "likely_word_bonus" in model.get("decoding", ""):
        notes += " It gives the likeliest beam: ranking the beams again, as by consensus, needs `captioner`."
    if "likely_words" in model:
        notes += " The model has also learnt to write without its likely words, though it then gets more details wrong."
    return f"""```python
{imports}import transformers
from transformers.image_utils import load_image

name, picture = "{MODEL_PLACEHOLDER}", load_image("photo.jpg")
model = transformers.AutoModelForImageTextToText.from_pretrained(name{loading})
settings = transformers.GenerationConfig.from_pretrained(name)
options = {{"generation_config": settings}}
{hints}{inputs}
tokens = model.generate(**inputs{placing}, **options)
caption = processor.decode(tokens[0, start:], skip_special_tokens=True).strip()
{filling}print(caption)
```

This needs only {needs}, and runs no code from this repository.{notes}"""

"""The snippet on the card of a fine-tuned model of transformers. It gives the captions that the card scores."""

from typing import Any

from modeling_captioning.hub_upload import MODEL_PLACEHOLDER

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


def stock_usage(model: dict[str, Any]) -> str:
    # As a literal that holds no backtick, the prompt can end neither the string nor the block of code.
    prompt, family = ascii(model["prompt"]).replace("`", r"\x60"), model["family"]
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
    consensus = " It gives the likeliest beam: consensus needs `captioner`." * (
        "consensus" in model.get("decoding", "")
    )
    return f"""```python
{imports}import transformers
from transformers.image_utils import load_image

name, picture = "{MODEL_PLACEHOLDER}", load_image("photo.jpg")
model = transformers.AutoModelForImageTextToText.from_pretrained(name{loading})
settings = transformers.GenerationConfig.from_pretrained(name)
{inputs}
tokens = model.generate(**inputs{placing}, generation_config=settings)
print(processor.decode(tokens[0, start:], skip_special_tokens=True).strip())
```

This needs only {needs}, and runs no code from this repository.{consensus}"""

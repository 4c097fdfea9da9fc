"""The snippet on the card of a fine-tuned model of transformers. It gives the captions that the card scores."""

from typing import Any

from modeling_captioning.hub_upload import MODEL_PLACEHOLDER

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
_PREFIX = """prefix = [settings.{start}, *processor.encode({prompt}, add_special_tokens=False)]
inputs["{ids}"], start = torch.tensor([prefix{dropped}]), len(prefix)"""


def stock_usage(model: dict[str, Any]) -> str:
    # As a literal that holds no backtick, the prompt can end neither the string nor the block of code.
    prompt, family = ascii(model["prompt"]).replace("`", r"\x60"), model["family"]
    if family in ("chat", "processor"):
        inputs = (_CHAT if family == "chat" else _PROCESSOR).format(prompt=prompt)
    elif not model["prompt"]:
        inputs = _PIXELS + "start = 1"
    else:
        has_encoder = model["architecture"] == "vision-encoder-decoder"
        inputs = _PIXELS + _PREFIX.format(
            start="decoder_start_token_id" if has_encoder else "bos_token_id",
            ids="decoder_input_ids" if has_encoder else "input_ids",
            dropped=" + [settings.eos_token_id]" if family == "blip" else "",
            prompt=prompt,
        )
    needs = "`transformers` and `peft`, which fetch the base model" if model.get("adapter_only") else "`transformers`"
    imports = "import torch\n" if "torch." in inputs else ""
    return f"""```python
{imports}import transformers
from PIL import Image

name, picture = "{MODEL_PLACEHOLDER}", Image.open("photo.jpg").convert("RGB")
model = transformers.AutoModelForImageTextToText.from_pretrained(name)
settings = transformers.GenerationConfig.from_pretrained(name)
{inputs}
tokens = model.generate(**inputs, generation_config=settings)
print(processor.decode(tokens[0, start:], skip_special_tokens=True).strip())
```

This needs only {needs}, and runs no code from this repository."""

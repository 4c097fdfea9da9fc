"""How each family of models is asked for a caption, and how it says that the caption is over."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedModel

DEFAULT_CHAT_PROMPT = "Describe this picture in one short sentence."
_ANSWER = "Zzyzx"

Tensors = dict[str, Tensor]


class Prompter:
    """Leaves the prompt to the model's processor, which puts the image tokens in it.

    Attributes:
        end_tokens: Any of these ends a caption. Training captions end with the first.
        family: Its name in a training record.
    """

    family = "processor"
    # What stands between the prompt and the caption, after the prompt's last character.
    _anchor = _lead = ""

    def __init__(self, model: PreTrainedModel, processor: Any, prompt: str | None) -> None:
        self.processor, self.tokenizer, self.prompt = processor, processor.tokenizer, prompt or ""
        self.ids_name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
        self._start = _first_given(
            model.generation_config.decoder_start_token_id,
            getattr(model.config, "decoder_start_token_id", None),
            model.generation_config.bos_token_id,
            self.tokenizer.bos_token_id,
            self.tokenizer.cls_token_id,
        )
        ends = _first_given(model.generation_config.eos_token_id, self.tokenizer.eos_token_id, [])
        self.end_tokens: list[int] = list(ends) if isinstance(ends, Sequence) else [ends]

    def inputs(self, pictures: list[Image.Image]) -> Tensors:
        """What the model's own `generate` takes."""
        return self._process(pictures, self.prompt)

    def _process(self, images: list[Any], text: str, **options: Any) -> Tensors:
        self.tokenizer.padding_side = "left"
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        batch = self.processor(images=images, text=[text] * len(images), padding=True, return_tensors="pt", **options)
        return dict(batch)

    def context(self, inputs: Tensors) -> Tensor:
        """The tokens that the decoder has read when it writes a caption's first."""
        if self.ids_name in inputs:
            return inputs[self.ids_name]
        return inputs["input_ids"].new_full((len(inputs["input_ids"]), 1), self._start)

    def special_token_settings(self, pad_token: int) -> dict[str, Any]:
        """For a generation config."""
        start = "bos_token_id" if self.ids_name == "input_ids" else "decoder_start_token_id"
        ends = self.end_tokens if self.end_tokens[1:] else self.end_tokens[0]
        return {start: self._start, "eos_token_id": ends, "pad_token_id": pad_token}

    def token_ids(self, caption: str) -> list[int]:
        """A caption's tokens as they come out after the prompt, whose last character can change the first."""
        before, whole = self._tokens(self._anchor), self._tokens(self._anchor + self._lead + caption)
        return whole[len(before) :] if whole[: len(before)] == before else self._tokens(self._lead + caption)

    def _tokens(self, text: str) -> list[int]:
        # A caption that holds "<image>" holds seven characters of text.
        return self.tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]


class ChatPrompter(Prompter):
    """The caption is the assistant's answer to a picture and a request."""

    family = "chat"

    def __init__(self, model: PreTrainedModel, processor: Any, prompt: str | None) -> None:
        super().__init__(model, processor, prompt or DEFAULT_CHAT_PROMPT)
        request = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": self.prompt}]}
        answer = {"role": "assistant", "content": [{"type": "text", "text": _ANSWER}]}
        self._text = processor.apply_chat_template([request], add_generation_prompt=True, tokenize=False)
        before, _, after = processor.apply_chat_template([request, answer], tokenize=False).rpartition(_ANSWER)
        self._anchor, self._lead = self._text[-1:], before[len(self._text) :] if before.startswith(self._text) else ""
        closing = self.tokenizer(after, add_special_tokens=False)["input_ids"]
        marks = [token for token in closing if token in special_tokens(self.tokenizer)]
        self.end_tokens = list(dict.fromkeys(marks[:1] + self.end_tokens))

    def inputs(self, pictures: list[Image.Image]) -> Tensors:
        has_start = self.tokenizer.bos_token and self._text.startswith(self.tokenizer.bos_token)
        return self._process([[picture] for picture in pictures], self._text, add_special_tokens=not has_start)


class PrefixPrompter(Prompter):
    """GIT and `VisionEncoderDecoderModel`: a start token, and then the prompt as the caption's first words."""

    family = "prefix"

    def __init__(self, model: PreTrainedModel, processor: Any, prompt: str | None) -> None:
        super().__init__(model, processor, prompt)
        self._anchor, self._lead = self.prompt[-1:], " " if self.prompt else ""
        if not self.end_tokens and self.tokenizer.sep_token_id is not None:
            self.end_tokens = [self.tokenizer.sep_token_id]

    def inputs(self, pictures: list[Image.Image]) -> Tensors:
        pixels = self.processor.image_processor(pictures, return_tensors="pt")["pixel_values"]
        return {"pixel_values": pixels, self.ids_name: torch.tensor([self._prefix()] * len(pictures))}

    def _prefix(self) -> list[int]:
        return [self._start, *self._tokens(self.prompt)]


class BlipPrompter(PrefixPrompter):
    """BLIP's `generate` drops the last token that it is given, and has start and end tokens of its own."""

    family = "blip"

    def __init__(self, model: PreTrainedModel, processor: Any, prompt: str | None) -> None:
        super().__init__(model, processor, prompt)
        self._start, self.end_tokens = model.config.text_config.bos_token_id, [model.config.text_config.sep_token_id]

    def _prefix(self) -> list[int]:
        return super()._prefix() + self.end_tokens

    def context(self, inputs: Tensors) -> Tensor:
        return inputs["input_ids"][:, :-1]


_BY_MODEL_TYPE = {"blip": BlipPrompter, "git": PrefixPrompter, "vision-encoder-decoder": PrefixPrompter}


def prompter_for(model: PreTrainedModel, processor: Any, prompt: str | None) -> Prompter:
    usual = ChatPrompter if getattr(processor, "chat_template", None) else Prompter
    prompter = _BY_MODEL_TYPE.get(model.config.model_type, usual)(model, processor, prompt)
    if not prompter.end_tokens:
        raise ValueError("neither its generation config nor its tokenizer names a token that ends a text")
    for token in special_tokens(processor.tokenizer).values():
        if token in (prompt or "") and type(prompter) is not Prompter:
            raise ValueError(f"the prompt holds {token}, a special token of the model; leave it out")
    return prompter


def special_tokens(tokenizer: Any) -> dict[int, str]:
    added = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    return added | dict(zip(tokenizer.all_special_ids, map(str, tokenizer.all_special_tokens), strict=False))


def _first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)

"""How each family of models is asked for a caption, and how it says that the caption is over."""

import json
import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import AddedToken, PreTrainedModel

from modeling_captioning.decoding import Tensors
from modeling_captioning.media import is_clip, read_frames
from modeling_captioning.processing_captioning import Frames, TextProcessing, unpadded
from modeling_captioning.vision import clip_length
from modeling_captioning.vocabulary import LONGEST_CAPTION
from modeling_captioning.words import KnownFacts, known_facts

logger = logging.getLogger(__name__)

DEFAULT_CHAT_PROMPT = "Describe this picture in one short sentence."
_ANSWER = "Zzyzx"
_USUAL_FRAMES = 8
_MOST_UNSPELT = 50  # percent
# A caption that holds "<image>" holds seven characters of text.
_AS_TEXT = {"add_special_tokens": False, "split_special_tokens": True}
_THINK = "<think>"
_END_THINK = "</think>"
_CAPTION_TASKS = {"florence2": "<CAPTION>", "paligemma": "caption en"}

Media = Image.Image | list[Image.Image]  # A picture, or the frames of a clip.


class Prompter(TextProcessing):
    """The processor of a `StockCaptioner`. It leaves the prompt to the model's own, which puts the image tokens in it.

    Attributes:
        published: That processor of the model's.
        family: Its name in a training record.
        num_frames: Of a clip. With 1, a clip is its middle frame.
        caption_token_type: What `token_type_ids` holds for a caption's tokens.
    """

    prompt: str
    family = "processor"
    num_frames, caption_token_type = 1, 0
    # What stands between the prompt and the caption, after the prompt's last character.
    _anchor = _lead = ""

    def __init__(self, model: PreTrainedModel, processor: Any, prompt: str | None) -> None:
        self.published, self.tokenizer, self.max_caption_length = processor, processor.tokenizer, LONGEST_CAPTION
        self.prompt = _CAPTION_TASKS.get(model.config.model_type, "") if prompt is None else prompt
        self.ids_name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
        self._start = _first_given(
            model.generation_config.decoder_start_token_id,
            getattr(model.config, "decoder_start_token_id", None),
            model.generation_config.bos_token_id,
            self.tokenizer.bos_token_id,
            self.tokenizer.cls_token_id,
        )
        # A decoder of BART's kind, such as Florence-2's, has learnt to write <s> before any text.
        forced = model.generation_config.forced_bos_token_id
        self.opening = [forced] if model.config.is_encoder_decoder and forced in special_tokens(self.tokenizer) else []
        ends = _first_given(model.generation_config.eos_token_id, self.tokenizer.eos_token_id, [])
        self.end_tokens: list[int] = list(ends) if isinstance(ends, Sequence) else [ends]

    def use_frames(self, count: int) -> None:
        if count not in (1, self.num_frames):
            reads = f"clips as exactly {self.num_frames} frames" if self.num_frames > 1 else "pictures, not clips"
            raise ValueError(f"it reads {reads}; leave out --num-frames")
        self.num_frames = count

    def read(self, source: Any) -> Frames:
        if isinstance(source, Frames):
            return source
        frames = read_frames(source, self.num_frames)
        return Frames(frames if frames[1:] else frames[0])

    def has_clips(self, files: Sequence[str]) -> bool:
        return self.num_frames > 1 and any(map(is_clip, files))

    def as_clip(self, media: Media) -> list[Image.Image]:
        return media if isinstance(media, list) else [media] * self.num_frames

    def inputs(self, media: Sequence[Media], hints: Sequence[str] | None = None) -> Tensors:
        """What the model's own `generate` takes. A chat model is told each input's `hints` before the prompt."""
        inputs = self._process([self.prompt] * len(media), images=media)
        if self.opening:
            inputs[self.ids_name] = torch.tensor([[self._start, *self.opening]] * len(media))
        return inputs

    def _process(self, texts: list[str], **options: Any) -> Tensors:
        self.tokenizer.padding_side = "left"
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        batch = self.published(text=texts, padding=True, return_tensors="pt", **options)
        return {name: value for name, value in batch.items() if name != "labels"}

    def context(self, inputs: Tensors) -> Tensor:
        """The tokens that the decoder has read when it writes a caption's first."""
        if self.ids_name in inputs:
            return inputs[self.ids_name]
        return inputs["input_ids"].new_full((len(inputs["input_ids"]), 1), self._start)

    def special_token_settings(self, pad_token: int) -> dict[str, Any]:
        """For a generation config."""
        start = "bos_token_id" if self.ids_name == "input_ids" else "decoder_start_token_id"
        ends = self.end_tokens if self.end_tokens[1:] else self.end_tokens[0]
        forced = {"forced_bos_token_id": self.opening[0]} if self.opening else {}
        return {start: self._start, "eos_token_id": ends, "pad_token_id": pad_token, **forced}

    def token_ids(self, captions: Sequence[str]) -> list[list[int]]:
        """Each caption's tokens as they come out after the prompt, whose last character can change the first."""
        before = self._tokens(self._anchor)
        joined = self._tokens([self._anchor + self._lead + caption for caption in captions]) if captions else []
        return [
            ids[len(before) :] if ids[: len(before)] == before else self._tokens(self._lead + caption)
            for caption, ids in zip(captions, joined, strict=True)
        ]

    def tokens_with_ends(self, caption: str) -> list[tuple[int, int]]:
        """Each token, and the place in the caption before which it ends."""
        start = self._anchor + self._lead
        found = self.tokenizer(start + caption, return_offsets_mapping=True, **_AS_TEXT)
        pairs = zip(found["input_ids"], found["offset_mapping"], strict=True)
        return [(token, end - len(start)) for token, (_, end) in pairs if end > len(start)]

    def texts(self, tokens: Tensor) -> list[str]:
        return [self.tokenizer.decode(row, skip_special_tokens=True).strip() for row in unpadded(tokens)]

    def context_ids(self, facts: Any) -> list[int]:
        """Bytes, since the facts reach the model as a part of its prompt."""
        return list(json.dumps(known_facts(self.context_columns or (), facts)).encode())

    def facts_in(self, context_ids: Tensor) -> list[KnownFacts]:
        return [json.loads(bytes(row)) for row in unpadded(context_ids)]

    def require_spellable(self, captions: list[str]) -> None:
        """Counts characters, since a whole sentence of Thai may become a single unknown token."""
        tokenizer, lost = self.tokenizer, {}
        for caption, ids in zip(captions, self.token_ids(captions), strict=True):
            if tokenizer.unk_token_id in ids:
                kept = tokenizer.decode([token for token in ids if token != tokenizer.unk_token_id])
                lost[caption] = max(1, _characters(caption) - _characters(kept.replace("##", "")))
        if not lost:
            return
        share = 100 * sum(lost.get(caption, 0) for caption in captions) / sum(map(_characters, captions))
        news = (
            f"The model's tokenizer cannot spell {share:.1f}% of the captions' characters, which become "
            f"{tokenizer.unk_token}, as in {max(lost, key=lambda caption: lost[caption])[:80]!r}."
        )
        if share > _MOST_UNSPELT:
            raise ValueError(f"{news} Choose a model that knows this script, or leave out --init to train a new one.")
        logger.log(logging.WARNING if share > 1 else logging.INFO, "%s", news)

    def _tokens(self, text: str | list[str]) -> Any:
        return self.tokenizer(text, **_AS_TEXT)["input_ids"]


class PaliGemmaPrompter(Prompter):
    """Tokens of type 0, the picture and the prompt, see each other in both directions. A caption's must not."""

    caption_token_type = 1

    def inputs(self, media: Sequence[Media], hints: Sequence[str] | None = None) -> Tensors:
        return self._process(["<image>" + self.prompt.replace("<image>", "")] * len(media), images=media)


class ChatPrompter(Prompter):
    """The caption is the assistant's answer to a picture or a clip, and a request."""

    family = "chat"

    def __init__(self, model: PreTrainedModel, processor: Any, prompt: str | None) -> None:
        super().__init__(model, processor, prompt or DEFAULT_CHAT_PROMPT)
        self._skip_thinking()
        asked, self._lead, after = self._around_answer()
        self._anchor = asked[-1:]
        closing = self.tokenizer(after, add_special_tokens=False)["input_ids"]
        marks = [token for token in closing if token in special_tokens(self.tokenizer)]
        self.end_tokens = list(dict.fromkeys(marks[:1] + self.end_tokens))
        self._reads_clips = getattr(processor, "video_processor", None) is not None
        self.num_frames = _USUAL_FRAMES if self._reads_clips else 1

    def _around_answer(self) -> tuple[str, str, str]:
        """The prompt, what the template puts between that and an answer, and what it puts after the answer."""
        request, answer = (
            self._request("image", self.prompt),
            {"role": "assistant", "content": [{"type": "text", "text": _ANSWER}]},
        )
        asked = self.published.apply_chat_template([request], add_generation_prompt=True, tokenize=False)
        before, _, after = self.published.apply_chat_template([request, answer], tokenize=False).rpartition(_ANSWER)
        return asked, before[len(asked) :] if before.startswith(asked) else "", after

    def _skip_thinking(self) -> None:
        """Makes a reasoning model's prompt end after an empty thought, where the caption begins.

        The change is to the processor, so that a saved model is asked alike by its card and by any other program.
        """
        switch_off = "{% set enable_thinking = false %}"
        if "enable_thinking" in self._template and not self._template.startswith(switch_off):
            self._template = switch_off + self._template
        asked, lead, _ = self._around_answer()
        ending = lead.rstrip(" ") if _END_THINK in lead else ""
        if not ending and asked.rstrip().endswith(_THINK):  # This template leaves the thought out of an answer.
            ending = f"\n{_END_THINK}\n\n" if asked.endswith("\n") else _END_THINK
        if ending:
            addition = "{% if add_generation_prompt %}{{ " + json.dumps(ending) + " }}{% endif %}"
            self._template = self._template.removesuffix("\n") + addition  # Jinja drops a last line break.
        if _END_THINK in asked + ending:
            # As special tokens they are never sampled, and vanish from decoded text.
            tags = [tag for tag in (_THINK, _END_THINK) if tag in self.tokenizer.get_added_vocab()]
            self.tokenizer.add_tokens([AddedToken(tag, special=True) for tag in tags], special_tokens=True)

    @property
    def _template(self) -> str:
        templates = self.published.chat_template
        return templates.get("default", "") if isinstance(templates, dict) else templates

    @_template.setter
    def _template(self, text: str) -> None:
        templates = self.published.chat_template
        self.published.chat_template = templates | {"default": text} if isinstance(templates, dict) else text

    def _request(self, kind: str, text: str) -> dict[str, Any]:
        return {"role": "user", "content": [{"type": kind}, {"type": "text", "text": text}]}

    def _asking(self, kind: str, hint: str) -> str:
        for token in self._special_texts if hint else ():  # A fact that holds "<image>" is text, and no picture.
            hint = hint.replace(token, f"{token[0]} {token[1:]}")
        request = [self._request(kind, f"{hint}\n{self.prompt}" if hint else self.prompt)]
        return self.published.apply_chat_template(request, add_generation_prompt=True, tokenize=False)

    @cached_property
    def _special_texts(self) -> list[str]:
        return [token for token in self.tokenizer.get_added_vocab() if token.strip()]

    def use_frames(self, count: int) -> None:
        self.num_frames = count if self._reads_clips else 1
        super().use_frames(count)

    def inputs(self, media: Sequence[Media], hints: Sequence[str] | None = None) -> Tensors:
        options: dict[str, Any] = {"images": [[picture] for picture in media]}
        if any(isinstance(one, list) for one in media):
            count = self.num_frames
            timing = {"total_num_frames": count, "fps": 1, "duration": count, "frames_indices": list(range(count))}
            clips = [self.as_clip(one) for one in media]
            options = {"videos": clips, "video_metadata": [dict(timing) for _ in clips], "do_sample_frames": False}
        kind = "video" if "videos" in options else "image"
        texts = [self._asking(kind, hint) for hint in hints or [""] * len(media)]
        has_start = self.tokenizer.bos_token and texts[0].startswith(self.tokenizer.bos_token)
        return self._process(texts, add_special_tokens=not has_start, **options)


class PrefixPrompter(Prompter):
    """GIT and `VisionEncoderDecoderModel`: a start token, and then the prompt as the caption's first words."""

    family = "prefix"

    def __init__(self, model: PreTrainedModel, processor: Any, prompt: str | None) -> None:
        super().__init__(model, processor, prompt)
        self._anchor, self._lead = self.prompt[-1:], " " if self.prompt else ""
        if not self.end_tokens and self.tokenizer.sep_token_id is not None:
            self.end_tokens = [self.tokenizer.sep_token_id]
        encoder = getattr(model.config, "encoder", None)
        self.num_frames = getattr(model.config, "num_image_with_embedding", None) or clip_length(encoder) or 1

    def inputs(self, media: Sequence[Media], hints: Sequence[str] | None = None) -> Tensors:
        frames = [frame for one in media for frame in self.as_clip(one)]
        pixels = self.published.image_processor(frames, return_tensors="pt")["pixel_values"]
        leading = (len(media), self.num_frames) if self.num_frames > 1 else (len(media),)
        pixels = pixels.reshape(*leading, *pixels.shape[-3:])
        return {"pixel_values": pixels, self.ids_name: torch.tensor([self._prefix()] * len(media))}

    def _prefix(self) -> list[int]:
        return [self._start, *self.opening, *self._tokens(self.prompt)]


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


_BY_MODEL_TYPE = {
    "blip": BlipPrompter,
    "git": PrefixPrompter,
    "vision-encoder-decoder": PrefixPrompter,
    "paligemma": PaliGemmaPrompter,
}


def prompter_for(model: PreTrainedModel, processor: Any, prompt: str | None) -> Prompter:
    usual = ChatPrompter if getattr(processor, "chat_template", None) else Prompter
    prompter = _BY_MODEL_TYPE.get(model.config.model_type, usual)(model, processor, prompt)
    if not prompter.end_tokens:
        raise ValueError("neither its generation config nor its tokenizer names a token that ends a text")
    for token in special_tokens(processor.tokenizer).values():
        if token in (prompt or "") and prompter.family != Prompter.family:
            raise ValueError(f"the prompt holds {token}, a special token of the model; leave it out")
    return prompter


def special_tokens(tokenizer: Any) -> dict[int, str]:
    added = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    return added | dict(zip(tokenizer.all_special_ids, map(str, tokenizer.all_special_tokens), strict=False))


def _first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _characters(text: str) -> int:
    return len("".join(text.split()))

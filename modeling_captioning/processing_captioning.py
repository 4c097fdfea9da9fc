"""Turns media into pixels and captions into labels, and tokens back into text."""

from .configuration_captioning import OLDEST_TRANSFORMERS  # noqa: F401

# isort: split
import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tokenizers import models
from torch import Tensor
from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin

from .media import read_frames, read_vectors
from .model_folder import installed, save_code
from .vision import IMAGENET_MEAN, IMAGENET_STD
from .words import (
    KnownFacts,
    Style,
    apply_style,
    context_text,
    facts_in_text,
    known_facts,
    with_slots,
    with_slots_filled,
    word_spans,
)

IGNORED = -100
_SHORTEST_SIDE = 32
_SHARE_OF_CAPTIONS_KEPT_WHOLE = 0.99


@dataclass(frozen=True)
class Frames:
    """One input, decoded. Our processor gives uint8 of shape (frames, height, width, 3); a picture has one frame."""

    pixels: Any
    context_ids: list[int] | None = None
    features: np.ndarray | None = None  # What the model's backbone gives for the pixels, if that is known.


class TextProcessing:
    """What the processor of any captioner does with captions and known facts.

    Attributes:
        end_tokens: Any of these ends a caption. Training captions end with the first.
        vocabulary_kind: `word` is in lower case without marks, `typed` holds words and marks as they were typed, and
            `subword` spells any text.
    """

    tokenizer: Any
    end_tokens: list[int]
    max_caption_length: int
    vocabulary_kind = "subword"
    prompt: str | None = None  # If the user can change it.
    feature_size: int | None = None
    context_columns: list[str] | None = None
    context_slots: list[str] | None = None

    def token_ids(self, captions: Sequence[str]) -> list[list[int]]:
        raise NotImplementedError

    def context_ids(self, facts: Any) -> list[int]:
        """One input's facts as numbers, from which `facts_in` reads them again."""
        raise NotImplementedError

    def facts_in(self, context_ids: Tensor) -> list[KnownFacts]:
        raise NotImplementedError

    def labels(self, captions: Sequence[str]) -> list[list[int]]:
        """Each caption's tokens and the end token. A caption that is cut has none: it does not end there."""
        limit, end = self.max_caption_length, self.end_tokens[:1]
        return [ids + end if len(ids) <= limit else ids[:limit] for ids in self.token_ids(captions)]

    def with_context(self, frames: Frames, facts: Any) -> Frames:
        if not self.context_columns:
            raise ValueError("This model was trained without --context-column, and reads no facts. Leave them out.")
        return replace(frames, context_ids=self.context_ids(facts))

    def with_slots(self, captions: Sequence[str], facts: Any) -> list[str]:
        """One input's captions, as the model learns to write them."""
        known = known_facts(self.context_columns or (), facts)
        return [with_slots(caption, known, self.context_slots) for caption in captions]

    def with_slots_filled(self, texts: list[str], context_ids: Tensor | None) -> list[str]:
        """Each input has as many of the `texts`."""
        if context_ids is None or not (columns := self.context_columns):
            return texts
        facts = self.facts_in(context_ids)
        each = len(texts) // len(facts)
        return [with_slots_filled(text, columns, facts[place // each]) for place, text in enumerate(texts)]


class CaptioningProcessor(TextProcessing, ProcessorMixin):
    """The preprocessing and the vocabulary of a captioner.

    Args:
        image_size: Pixels a side. Nothing is cropped, since a caption may name anything in the picture.
        resize: `square` stretches an input; `longest_side` keeps its shape.
        num_frames: Frames taken from a clip, evenly in time.
        max_caption_length: Tokens of a caption that are trained on.
        feature_size: If set, inputs are stored features with this many channels, and not pictures or clips.
        style: The case and punctuation that a word-level model's captions are given. See `apply_style`.
        context_columns: The names of the facts that the model needs about each input.
        context_slots: The slots that stand for facts in training captions. By default, those of every fact.

    Example:
        >>> processor = CaptioningProcessor.from_backbone("microsoft/resnet-50", ["a dog on the grass", "a red car"])
        >>> batch = processor(images=["dog.jpg"], captions=["a dog on the grass"])
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        image_size: int = 224,
        resize: str = "square",
        image_mean: Sequence[float] = IMAGENET_MEAN,
        image_std: Sequence[float] = IMAGENET_STD,
        num_frames: int = 8,
        max_caption_length: int = 20,
        feature_size: int | None = None,
        style: Style | None = None,
        context_columns: list[str] | None = None,
        context_slots: list[str] | None = None,
    ) -> None:
        if resize not in ("square", "longest_side"):
            raise ValueError(f"resize is {resize!r}, but it must be 'square' or 'longest_side'.")
        counts = {"image_size": image_size, "num_frames": num_frames, "max_caption_length": max_caption_length}
        for name, value in counts.items():
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} is {value!r}, but it must be a whole number of 1 or more.")
        self.image_size, self.resize, self.num_frames = image_size, resize, num_frames
        self.image_mean, self.image_std = list(image_mean), list(image_std)
        self.max_caption_length, self.feature_size, self.style = max_caption_length, feature_size, style
        self.context_columns, self.context_slots = context_columns, context_slots
        super().__init__(tokenizer)

    @property
    def end_tokens(self) -> list[int]:  # type: ignore[override]
        return [self.tokenizer.eos_token_id]

    @classmethod
    def from_backbone(
        cls,
        backbone: str | Path,
        captions: Iterable[str | Sequence[str]],
        *,
        tokenizer: str = "word",
        min_count: int | None = None,
        **settings: Any,
    ) -> "CaptioningProcessor":
        """A processor that suits a backbone, with a vocabulary built from the training captions.

        `tokenizer` is `word` (lower case, no punctuation) or `subword` (text as typed). `min_count` and
        `max_caption_length` default from the captions. Other `settings` are those of the constructor.
        """
        pixels = installed("backbones").preprocessing_of(backbone)
        return cls._from_captions(captions, tokenizer, min_count, pixels | settings)

    @classmethod
    def for_features(
        cls,
        feature_size: int,
        captions: Iterable[str | Sequence[str]],
        *,
        tokenizer: str = "word",
        min_count: int | None = None,
        **settings: Any,
    ) -> "CaptioningProcessor":
        """As `from_backbone`, for stored features of `feature_size` channels."""
        return cls._from_captions(captions, tokenizer, min_count, {"feature_size": feature_size} | settings)

    @classmethod
    def _from_captions(
        cls, captions: Iterable[str | Sequence[str]], tokenizer: str, min_count: int | None, settings: dict[str, Any]
    ) -> "CaptioningProcessor":
        if not (texts := _texts_in(captions)):
            raise ValueError("There are no training captions to build a vocabulary from.")
        return cls.with_tokenizer(
            installed("vocabulary").build_tokenizer(texts, tokenizer, min_count), texts, **settings
        )

    @classmethod
    def with_tokenizer(
        cls, tokenizer: PreTrainedTokenizerBase, captions: Iterable[str | Sequence[str]], **settings: Any
    ) -> "CaptioningProcessor":
        """`max_caption_length` defaults from the captions."""
        processor = cls(tokenizer, **settings)
        if "max_caption_length" not in settings and (texts := _texts_in(captions)):
            processor.max_caption_length = length_limit([len(ids) for ids in processor.token_ids(texts)])
        return processor

    def __call__(
        self,
        images: Any = None,
        text: str | Sequence[str] | None = None,
        videos: Any = None,
        captions: str | Sequence[str] | None = None,
        return_tensors: str = "pt",
        padding: bool | str = True,
        features: Any = None,
        context: Any = None,
    ) -> BatchFeature:
        """Model inputs for a picture, a clip or `features`, or a list of them; with `captions`, also `labels`.

        `text` is there for the `image-text-to-text` pipeline, and must be empty: these models take no prompt.
        `context` holds each input's facts by name, for a model that has `context_columns`.
        """
        inputs: dict[str, Tensor] = {}
        sources = next((given for given in (images, videos, features) if given is not None), None)
        if features is not None and not self.feature_size:
            raise ValueError("This processor reads pictures and clips, not stored features.")
        if sources is not None:
            listed = sources if isinstance(sources, list | tuple) else [sources]
            read = [self.read(source) for source in listed]
            if context is not None:
                facts = context if isinstance(context, list | tuple) else [context]
                if captions is not None:
                    pairs = zip([captions] if isinstance(captions, str) else captions, facts, strict=True)
                    captions = [self.with_slots([caption], own)[0] for caption, own in pairs]
                read = [self.with_context(*pair) for pair in zip(read, facts, strict=True)]
            inputs.update(self.stack(read))
        if text is not None:
            prompts = [text] if isinstance(text, str) else text
            if any(prompts):
                raise ValueError('This model takes no prompt. Pass text="" to caption, or captions=... to train.')
            inputs["input_ids"] = torch.full((len(prompts), 1), self.tokenizer.bos_token_id)
        if captions is not None:
            labels = self.labels([captions] if isinstance(captions, str) else captions)
            inputs["labels"] = padded_ids(labels)
        return BatchFeature(inputs, tensor_type=return_tensors)

    def read(self, source: Any) -> Any:
        """Decodes and resizes one picture or clip, or checks one input's stored features."""
        if self.feature_size:
            return read_vectors(source, self.feature_size)
        if isinstance(source, Frames):
            return source
        # With twice the pixels left to scale down, the result hardly differs from that of all of them.
        frames = read_frames(source, self.num_frames, self._resized, least_side=2 * self.image_size)
        size = frames[0].size
        return Frames(np.stack([np.asarray(frame if frame.size == size else frame.resize(size)) for frame in frames]))

    def context_ids(self, facts: Any) -> list[int]:
        text = context_text(known_facts(self.context_columns or (), facts))
        return [*self.token_ids([text])[0], self.line_break_id()]

    def line_break_id(self) -> int:
        """It parts what a model is told from its prompt. The tokenizer would strip it from the end of a text."""
        return self.tokenizer.convert_tokens_to_ids("Ċ")

    def facts_in(self, context_ids: Tensor) -> list[KnownFacts]:
        texts = self._backend().decode_batch(unpadded(context_ids))
        return [facts_in_text(self.context_columns or (), text) for text in texts]

    def _resized(self, frame: Image.Image) -> Image.Image:
        width = height = self.image_size
        if self.resize == "longest_side":
            shortest = min(_SHORTEST_SIDE, self.image_size)
            width, height = (max(shortest, round(side * self.image_size / max(frame.size))) for side in frame.size)
        return frame.resize((width, height), Image.Resampling.BICUBIC)

    def stack(self, inputs: Sequence[Any]) -> dict[str, Tensor]:
        """A normalised batch of what `read` gave. Among clips, a picture is a clip that stands still."""
        if self.feature_size:
            return stack_vectors(inputs)
        is_encoded = all(item.features is not None for item in inputs)
        batch = (
            {"features": torch.from_numpy(np.stack([item.features for item in inputs]))}
            if is_encoded
            else self._normalised(inputs)
        )
        if all(item.context_ids for item in inputs):
            batch["context_ids"] = padded_ids([item.context_ids for item in inputs])
        return batch

    def _normalised(self, inputs: Sequence[Frames]) -> dict[str, Tensor]:
        frames, height, width, _ = np.max([item.pixels.shape for item in inputs], axis=0)
        canvas = np.zeros((len(inputs), frames, height, width, 3), dtype=np.float32)
        for row, item in enumerate(inputs):
            canvas[row, :, : item.pixels.shape[1], : item.pixels.shape[2]] = item.pixels
        pixels = (
            torch.from_numpy(canvas).div_(255).sub_(torch.tensor(self.image_mean)).div_(torch.tensor(self.image_std))
        )
        batch = {"pixel_values": pixels.permute(0, 1, 4, 2, 3).squeeze(1)}
        if self.resize == "longest_side":
            batch["image_sizes"] = torch.tensor([item.pixels.shape[1:3] for item in inputs])
        return batch

    def token_ids(self, captions: Sequence[str]) -> list[list[int]]:
        return [
            encoding.ids for encoding in self._backend().encode_batch_fast(list(captions), add_special_tokens=False)
        ]

    def tokens_with_ends(self, caption: str) -> list[tuple[int, int]]:
        """Each token, and the place in the caption before which it ends."""
        encoding = self._backend().encode(caption, add_special_tokens=False)
        return [(token, end) for token, (_, end) in zip(encoding.ids, encoding.offsets, strict=True)]

    def spread_over_tokens(self, caption: str, word_tags: Sequence[str]) -> list[str]:
        """Gives each token the tag of the word that it is part of; "" if it is part of none, as punctuation is."""
        words = word_spans(caption)
        if len(words) != len(word_tags):
            raise ValueError(f"The caption {caption!r} has {len(words)} words but {len(word_tags)} tags.")
        tag_at = {place: tag for span, tag in zip(words, word_tags, strict=True) for place in range(*span)}
        return [tag_at.get(end - 1, "") for _, end in self.tokens_with_ends(caption)]

    def _backend(self) -> Any:
        backend = self.tokenizer.backend_tokenizer
        backend.encode_special_tokens = True
        return backend

    def texts(self, tokens: Tensor) -> list[str]:
        """The captions that rows of tokens spell."""
        rows = unpadded(tokens.flatten(0, -2))
        return self._styled(self.tokenizer.backend_tokenizer.decode_batch(rows, skip_special_tokens=True))

    def batch_decode(
        self, sequences: Any, skip_special_tokens: bool = True, context_ids: Tensor | None = None, **kwargs: Any
    ) -> list[str]:
        """A model that reads facts needs the `context_ids` that it was given, to fill its slots."""
        texts = self.tokenizer.batch_decode(sequences, skip_special_tokens=skip_special_tokens, **kwargs)
        texts = self.with_slots_filled(texts, context_ids)
        return self._styled(texts) if skip_special_tokens else texts

    def decode(self, tokens: Any, skip_special_tokens: bool = True, **kwargs: Any) -> str:
        text = self.tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens, **kwargs)
        return self._styled(text) if skip_special_tokens else text

    def post_process_image_text_to_text(
        self, generated_outputs: Any, skip_special_tokens: bool = True, **kwargs: Any
    ) -> Any:
        return self.batch_decode(generated_outputs, skip_special_tokens, **kwargs)

    def _styled(self, texts: Any) -> Any:
        return apply_style(texts, self.style) if isinstance(texts, str) else list(map(self._styled, texts))

    @property
    def vocabulary_kind(self) -> str:  # type: ignore[override]
        kinds = {models.WordLevel: "word", models.Unigram: "typed"}
        return kinds.get(type(self.tokenizer.backend_tokenizer.model), "subword")

    def vocabulary_digest(self) -> str:
        return hashlib.sha256(json.dumps(self.tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()[:16]

    def pixel_settings(self) -> dict[str, Any]:
        """Everything that decides which pixels a file gives."""
        return {name: getattr(self, name) for name in ("image_size", "resize", "image_mean", "image_std", "num_frames")}

    @property
    def model_input_names(self) -> list[str]:
        names = ["features", "feature_mask"] if self.feature_size else ["pixel_values", "image_sizes"]
        return names + ["context_ids"] * bool(self.context_columns)

    def to_dict(self) -> dict[str, Any]:
        unused = self.pixel_settings() if self.feature_size else {}
        settings = {
            name: value for name, value in super().to_dict().items() if name not in unused and value is not None
        }
        return {**settings, "auto_map": {"AutoProcessor": "processing_captioning.CaptioningProcessor"}}

    def save_pretrained(self, save_directory: str | Path, push_to_hub: bool = False, **kwargs: Any) -> list[str]:
        """With `push_to_hub`, `kwargs` are `repo_id` and the options of that method."""
        save_code(CaptioningProcessor, save_directory)
        files = super().save_pretrained(str(save_directory))
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", Path(save_directory).name), **kwargs)
        return files

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Uploads the processor's files, and deletes none. Takes the options of a model's `push_to_hub`."""
        return installed("hub_upload").upload_saved(self.save_pretrained, repo_id, replaces_model=False, **options)


def padded_ids(rows: Sequence[list[int]]) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, IGNORED)


def _texts_in(captions: Iterable[str | Sequence[str]]) -> list[str]:
    return [text for entry in captions for text in ([entry] if isinstance(entry, str) else entry)]


def unpadded(rows: Tensor) -> list[list[int]]:
    return [[token for token in row if token >= 0] for row in rows.tolist()]


def stack_vectors(inputs: Sequence[np.ndarray]) -> dict[str, Tensor]:
    """`features` (inputs, regions, channels), and a `feature_mask` if some had to be padded."""
    counts = torch.tensor([len(vectors) for vectors in inputs])
    features = np.zeros((len(inputs), int(counts.max()), inputs[0].shape[1]), np.float32)
    for row, vectors in enumerate(inputs):
        features[row, : len(vectors)] = vectors
    mask = torch.arange(features.shape[1]) < counts[:, None]
    return {"features": torch.from_numpy(features)} | ({} if mask.all() else {"feature_mask": mask})


def length_limit(lengths: Sequence[int]) -> int:
    """A limit that keeps nearly every caption whole, and that one essay among them does not set."""
    return max(1, sorted(lengths)[math.ceil(_SHARE_OF_CAPTIONS_KEPT_WHOLE * len(lengths)) - 1])

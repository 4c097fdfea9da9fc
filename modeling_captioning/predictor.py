"""All that using a model asks of it. The pipeline and confidence are written against this, for every kind of model."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .backbones import clip_length
from .confidence import Calibration, uncalibrated_confidence
from .context import has_blank_slot
from .decoding_cider import NgramFrequencies
from .decoding_consensus import agreement, consensus_samples, text_tokens
from .decoding_options import resolve_options
from .decoding_state import Tensors
from .vision import masked_mean

logger = logging.getLogger(__name__)

DETAILS = ("return_tags", "return_objects", "return_attention", "return_likely_words")
_BEAMS, _MOST_NATS_BEHIND = 8, 5  # A caption that is less likely than that may invent the fact.
# Up to the last end of a sentence, or of a line that is no heading. The number of a list's item ends neither.
_WHOLE_SENTENCES = re.compile(r"""(?s).*(?:(?<!\n\d)(?<!\n\d\d)[.!?]["”')*]*(?!\S)|[。！？]|[^:\s](?<!:\*\*)(?=\n))""")

Captions = list[dict[str, Any]]  # One input's captions, as the pipeline returns them.


class Caption(NamedTuple):
    text: str
    score: float  # -inf if more captions were asked for than exist
    tokens: Tensor  # (steps,) on the CPU, negative past the text
    ended: bool
    details: dict[str, Any]  # what the options in DETAILS asked for


def by_input(count: int, texts: list[str], scores: Tensor, tokens: Tensor, ended: Tensor) -> list[list[Caption]]:
    """Takes a row for each caption, of which each input has `count`."""
    found = [Caption(*row, {}) for row in zip(texts, scores.tolist(), tokens, ended.tolist(), strict=True)]
    return [found[start : start + count] for start in range(0, len(found), count)]


class Predictor(ABC):
    """Reads inputs, and writes or samples their captions.

    Attributes:
        files: The `ExtraFiles` that are saved with the weights.
        details: The options in `DETAILS` that the model has an answer to.
        reads_features: Whether inputs are stored features, and not pictures or clips.
        context_columns: The names of the facts that it needs about each input.
        confidence_samples: How many samples a caption is compared with.
        drops_cut_sentence: Whether a text that reaches the limit on its length ends on its last whole sentence.
    """

    model: Any
    processor: Any
    files: Any
    prompt: str | None = None
    details: Sequence[str] = ()
    reads_features = False
    context_columns: Sequence[str] = ()
    confidence_samples = 32
    drops_cut_sentence = False

    @property
    def device(self) -> torch.device:
        return self.model.device

    @abstractmethod
    def read(self, source: Any) -> Any:
        """Decodes one input. What it returns can be read again."""

    @abstractmethod
    def stack(self, read: Sequence[Any]) -> Any:
        """A batch of what `read` gave, on the model's device."""

    def features(self, inputs: Any) -> Any:
        """The batch in the form that is cheapest to decode more than once."""
        return inputs

    @abstractmethod
    def vectors(self, inputs: Any) -> Tensor:
        """(inputs, channels), on the CPU: each input's mean feature."""

    @abstractmethod
    def decoding(self, **changes: Any) -> dict[str, Any]:
        """The decoding options with these changes. Refuses what the model cannot honour."""

    @abstractmethod
    def write(self, inputs: Any, **options: Any) -> list[list[Caption]]:
        """Each input's captions. Takes decoding options, those in `DETAILS`, and `return_scores` if scores matter."""

    @abstractmethod
    def sample_evenly(self, inputs: Any, count: int) -> Tensor:
        """Tokens (inputs, count, steps), as in a `Caption`, that depend on neither the random state nor the batch."""

    @abstractmethod
    def save(self, folder: Path | str, **options: Any) -> None:
        """Writes the whole model folder."""

    @abstractmethod
    def push(self, repo_id: str, **options: Any) -> Any: ...

    @abstractmethod
    def require_exportable(self) -> None:
        """Refuses a model that cannot be written as ONNX graphs."""

    def ngram_frequencies(self) -> NgramFrequencies | None:
        return self.files.ngram_frequencies()

    def calibration(self) -> Calibration | None:
        return self.files.calibration()

    def _required_frequencies(self) -> NgramFrequencies:
        if (frequencies := self.ngram_frequencies()) is None:
            raise ValueError(
                "Confidence weighs words by the training captions, and this model has no table of them. Train it, or "
                "copy its whole folder."
            )
        return frequencies

    def confidence_kind(self) -> str:
        """Refuses a model that has no confidence."""
        self._required_frequencies()
        calibration = self.calibration()
        return calibration.kind if calibration else "ranking"

    def agreement(self, inputs: Any, written: list[list[Caption]], samples: int | None = None) -> Tensor:
        """(inputs, captions): each caption's mean CIDEr-D against its input's samples."""
        tokens = torch.stack([torch.stack([caption.tokens for caption in captions]) for captions in written])
        drawn = self.sample_evenly(inputs, samples or self.confidence_samples)
        return agreement(tokens, drawn, self._required_frequencies())

    def confidence(self, inputs: Any, written: list[list[Caption]]) -> Tensor:
        """(inputs, captions), from 0 to 1."""
        agreed, calibration = self.agreement(inputs, written), self.calibration()
        if calibration is None:
            return uncalibrated_confidence(agreed)
        return calibration.confidence(calibration.signals(agreed, self.vectors(inputs)))

    @torch.no_grad()
    def predict(
        self, read: Sequence[Any], return_confidence: bool = False, return_lengths: bool = False, **options: Any
    ) -> list[Captions]:
        """The pipeline's result for each input."""
        inputs = self.features(self.stack(read))
        written = self.write(inputs, **options)
        if return_confidence:
            kind = self.confidence_kind()
            for captions, values in zip(written, self.confidence(inputs, written).tolist(), strict=True):
                for caption, value in zip(captions, values, strict=True):
                    caption.details.update(confidence=value, confidence_kind=kind)
        if not return_lengths and (cut := sum(not captions[0].ended for captions in written)):
            logger.warning("%d of %d captions are cut short. --max-new-tokens lets them go on.", cut, len(written))

        def entry(caption: Caption) -> dict[str, Any]:
            if self.drops_cut_sentence and not caption.ended and (whole := _WHOLE_SENTENCES.match(caption.text)):
                caption = caption._replace(text=whole[0])
            score = {"score": caption.score} if options.get("return_scores") else {}
            length = {"length": int((caption.tokens >= 0).sum()), "ended": caption.ended} if return_lengths else {}
            return {"generated_text": caption.text, **score, **length, **caption.details}

        return [[entry(caption) for caption in captions if caption.score != -torch.inf] for captions in written]


class CaptionerPredictor(Predictor):
    """For this package's own architectures."""

    def __init__(self, model: Any, processor: Any = None) -> None:
        self.model = self.files = model
        self.processor = model.fitting_processor(processor)
        self.reads_features = bool(self.processor.feature_size)
        self.context_columns = self.processor.context_columns or ()
        if model.is_pretrained:  # Each sample costs as much as a hundred of an LSTM's.
            self.confidence_samples = 8

    @property
    def details(self) -> Sequence[str]:  # type: ignore[override]
        offered = [getattr(self.model.config, name, None) for name in ("tag_names", "object_names")]
        offered += [getattr(self.model, name, None) for name in ("explain", "likely_words")]
        return [name for name, is_offered in zip(DETAILS, offered, strict=True) if is_offered]

    def read(self, source: Any) -> Any:
        return self.processor.read(source)

    def stack(self, read: Sequence[Any]) -> Any:
        return {name: tensor.to(self.device) for name, tensor in self.processor.stack(read).items()}

    def features(self, inputs: Any) -> Any:
        if "features" in inputs:
            return inputs
        features = self.model.encode(inputs["pixel_values"], inputs.get("image_sizes"))
        return {"features": features} | {name: inputs[name] for name in inputs.keys() & {"context_ids"}}

    def vectors(self, inputs: Any) -> Tensor:
        features = inputs["features"][..., : self.model.config.feature_size].float()
        return (features if features.ndim == 2 else masked_mean(features, inputs.get("feature_mask"))).cpu()

    def decoding(self, generation_config: Any = None, **changes: Any) -> dict[str, Any]:
        return resolve_options(self.model.generation_config, generation_config, changes)

    def write(self, inputs: Any, return_scores: bool = True, **options: Any) -> list[list[Caption]]:
        asked = {name for name in DETAILS if options.pop(name, False)}
        output = self.model.generate(**inputs, **{**options, "return_dict_in_generate": True})
        decoding = self.decoding(**options)
        if (count := decoding["num_return_sequences"]) == 1 and "context_ids" in inputs and not decoding["do_sample"]:
            self._write_around_blanks(inputs, output, decoding["max_new_tokens"])
        words = output.sequences[:, 1:].cpu()  # (inputs * count, steps)
        ended, tokens = (words == self.model.config.eos_token_id).any(1), text_tokens(self.model, words)
        texts = self.processor.with_slots_filled(self.processor.texts(words), inputs.get("context_ids"))
        written = by_input(count, texts, output.sequences_scores, tokens, ended)
        if "return_likely_words" in asked:
            self._add_likely_words(written, inputs)
        if of_tokens := asked - {"return_likely_words"}:
            self._add_details(written, inputs, output, of_tokens)
        return written

    def _add_likely_words(self, written: list[list[Caption]], inputs: Tensors) -> None:
        pooled = self.model.word_features(inputs["features"], inputs.get("feature_mask"))
        for captions, words in zip(written, self.model.likely_words.named(pooled), strict=True):
            for caption in captions:
                caption.details["likely_words"] = words

    def _write_around_blanks(self, inputs: Tensors, output: Any, steps: int) -> None:
        """A few examples do not teach a model to drop "made of" with a blank material, but do make that a runner-up."""
        facts, captions = self.processor.facts_in(inputs["context_ids"]), list(output.sequences)
        search = {"num_beams": _BEAMS, "num_return_sequences": _BEAMS, "length_penalty": 0.0, "max_new_tokens": steps}
        for row, text in enumerate(self.processor.texts(output.sequences)):
            if has_blank_slot(text, self.context_columns, facts[row]):
                own = {name: tensor[row : row + 1] for name, tensor in inputs.items()}
                beams = self.model.generate(**own, **search, consensus_samples=0, return_dict_in_generate=True)
                scores = beams.sequences_scores
                for tokens, other, score in zip(
                    beams.sequences, self.processor.texts(beams.sequences), scores, strict=True
                ):
                    if score > scores[0] - _MOST_NATS_BEHIND and not has_blank_slot(
                        other, self.context_columns, facts[row]
                    ):
                        captions[row], output.sequences_scores[row] = tokens, score
                        break
        output.sequences = pad_sequence(captions, True, self.model.config.pad_token_id)

    def _add_details(self, written: list[list[Caption]], inputs: Tensors, output: Any, asked: set[str]) -> None:
        count = len(written[0])
        config, tokenizer = self.model.config, self.processor.tokenizer
        words = output.sequences[:, 1:].unflatten(0, (-1, count))
        tags = None if output.tags is None else output.tags.reshape(words.shape)
        seen = self.model.explain(**inputs, words=words, tags=tags) if asked - {"return_tags"} else {}
        for row, ids in enumerate(words.flatten(0, 1).tolist()):
            item, rank = divmod(row, count)
            tokens = [tokenizer.decode([token]) for token in ids if token not in tokenizer.all_special_ids]
            details = written[item][rank].details
            if asked - {"return_objects"}:
                details["tokens"] = tokens
            if "return_tags" in asked and tags is not None:
                details["tags"] = [config.tag_names[tag] for tag in tags[item, rank, : len(tokens)]]
            if "return_attention" in asked:
                details["attention"] = seen["attention"][item, rank, : len(tokens)].cpu().numpy()
            if "return_objects" in asked:
                named = zip(config.object_names, seen["object_probabilities"][item].tolist(), strict=True)
                details["objects"] = dict(sorted(named, key=lambda entry: -entry[1]))

    def sample_evenly(self, inputs: Any, count: int) -> Tensor:
        with self.model.without_dropout():
            state = self.model.start_from(None, None, *map(inputs.get, ("features", "feature_mask", "context_ids")))
            return consensus_samples(self.model, state, count, self.decoding()["max_new_tokens"])

    def save(self, folder: Path | str, **options: Any) -> None:
        self.model.attach_processor(self.processor)
        self.model.save_pretrained(folder, **options)

    def push(self, repo_id: str, **options: Any) -> Any:
        self.model.attach_processor(self.processor)
        return self.model.push_to_hub(repo_id, **options)

    def require_exportable(self) -> None:
        if self.reads_features or clip_length(self.model.config.vision_config):
            raise ValueError("An export reads frames, and this model reads stored features or has a video backbone.")
        if self.context_columns:
            raise ValueError("An export reads pictures alone, and this model also needs facts. Use `captioner serve`.")

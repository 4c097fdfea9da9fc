"""Several captioners that write one caption together: each word's probability is the mean of theirs."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from .decoding_cider import NgramFrequencies
from .decoding_options import resolve_options
from .decoding_state import DecoderState, Tensors
from .modeling_base import Captioner, GeneratedCaptions, generate_from
from .pipeline_captioning import CaptioningPipeline, Captions
from .processing_captioning import CaptioningProcessor


@dataclass(frozen=True)
class EnsembleState:
    members: list[DecoderState]

    @property
    def slots(self) -> Tensor:
        return self.members[0].slots

    def _each(self, change: Callable[[DecoderState], DecoderState]) -> Self:
        return type(self)([change(state) for state in self.members])

    def fan_out(self, width: int) -> Self:
        return self._each(lambda state: state.fan_out(width))

    def keep(self, rows: Tensor) -> Self:
        return self._each(lambda state: state.keep(rows))

    def inherit(self, parents: Tensor) -> Self:
        return self._each(lambda state: state.inherit(parents))


class Ensemble(nn.Module):
    """The members may differ in architecture and backbone, but not in vocabulary. The first says how to decode."""

    def __init__(self, members: Sequence[Captioner]) -> None:
        super().__init__()
        self.processors = [member.fitting_processor(None) for member in members]
        _refuse_mismatches(members, self.processors)
        self.members: Any = nn.ModuleList(members)
        self.config = members[0].config
        self.generation_config = copy.deepcopy(members[0].generation_config)
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.members[0].device

    def ngram_frequencies(self) -> NgramFrequencies | None:
        return self.members[0].ngram_frequencies()

    def step(self, state: EnsembleState, words: Tensor, tags: None) -> tuple[Tensor, None, EnsembleState]:
        probabilities, states = [], []
        for member, own in zip(self.members, state.members, strict=True):
            # Each member follows its own tags, which are chosen now that the word is known.
            own_tags = member.choose_tags(own.memory["tag_logits"], words) if "tag_logits" in own.memory else None
            word_logits, tag_logits, own = member.step(own, words, own_tags)
            probabilities.append(word_logits.softmax(-1))
            states.append(own if tag_logits is None else own.remember(tag_logits=tag_logits))
        return torch.stack(probabilities).mean(0).log(), None, EnsembleState(states)

    @torch.no_grad()
    def generate(
        self, inputs: Sequence[Tensors], generation_config: GenerationConfig | None = None, **options: Any
    ) -> Tensor | GeneratedCaptions:
        """`inputs` holds a batch for each member, as its processor gives it."""
        options = resolve_options(self.generation_config, generation_config, options)
        names = ("pixel_values", "image_sizes", "features", "feature_mask")
        states = [member.start_from(*map(own.get, names)) for member, own in zip(self.members, inputs, strict=True)]
        return generate_from(self, EnsembleState(states), options)


def _refuse_mismatches(members: Sequence[Captioner], processors: Sequence[CaptioningProcessor]) -> None:
    if not members:
        raise ValueError("The list of models is empty. Name one, or several for an ensemble.")
    first = members[0].name_or_path or "the first"
    for number, (member, processor) in enumerate(zip(members, processors, strict=True), start=1):
        name = member.name_or_path or f"model {number}"
        if processor.tokenizer.get_vocab() != processors[0].tokenizer.get_vocab():
            raise ValueError(
                f"{name} has another vocabulary than {first}, so they cannot form an ensemble. Train both on the same "
                "captions, with the same tokenizer settings."
            )
        if processor.feature_size != processors[0].feature_size:
            raise ValueError(f"{name} reads other inputs than {first}, so they cannot form an ensemble.")


class EnsemblePipeline(CaptioningPipeline):
    """Takes the calls of `CaptioningPipeline`, but has no tags, objects or attention to return."""

    def __init__(self, members: Sequence[Captioner], **kwargs: Any) -> None:
        ensemble = Ensemble(members)
        super().__init__(members[0], **kwargs)
        self.model = ensemble.to(self.device)

    def _sanitize_parameters(self, generate_kwargs: dict[str, Any] | None = None, **options: Any) -> tuple[dict, ...]:
        if any(map(options.get, ("return_tags", "return_objects", "return_attention", "return_confidence"))):
            raise ValueError("An ensemble has no tags, objects, attention or confidence. Ask one of its models.")
        return super()._sanitize_parameters(generate_kwargs, **options)

    def _read(self, source: Any) -> Any:
        if isinstance(source, _Read):
            return source
        source = source.read() if hasattr(source, "seekable") and not source.seekable() else source
        return _Read([processor.read(source) for processor in self.model.processors])

    def _stack(self, read: list[Any]) -> Any:
        by_member = zip(self.model.processors, zip(*(one.by_member for one in read), strict=True), strict=True)
        return {"inputs": [processor.stack(list(own)) for processor, own in by_member]}

    def _forward(self, batch: Any, return_scores: bool = False, **options: Any) -> list[Captions]:
        output: Any = self.model.generate(batch["inputs"], **{**options, "return_dict_in_generate": True})
        scores = output.sequences_scores.view(len(next(iter(batch["inputs"][0].values()))), -1)
        texts = iter(self.processor.texts(output.sequences[:, 1:]))
        return [
            [
                {"generated_text": text, **({"score": score} if return_scores else {})}
                for score, text in zip(own, texts, strict=False)
                if score > -torch.inf
            ]
            for own in scores.tolist()
        ]

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError("An ensemble has no folder. Save or push each of its models, and name them all to load it.")

    push_to_hub = save_pretrained


@dataclass
class _Read:
    """One input, as each member's processor has read it."""

    by_member: list[Any]

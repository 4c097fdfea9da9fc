"""Several captioners that write one caption together: each word's probability is the mean of theirs."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from .decoding_cider import NgramFrequencies
from .decoding_consensus import consensus_samples
from .decoding_options import resolve_options
from .decoding_state import DecoderState, Tensors
from .model_folder import ExtraFiles
from .modeling_base import Captioner, GeneratedCaptions, generate_from
from .predictor import CaptionerPredictor
from .processing_captioning import CaptioningProcessor


@dataclass(frozen=True)
class EnsembleState:
    members: list[DecoderState]

    @property
    def slots(self) -> Tensor:
        return self.members[0].slots

    @property
    def context(self) -> Tensors:
        return self.members[0].context

    def fan_out(self, width: int) -> Self:
        return type(self)([state.fan_out(width) for state in self.members])

    def keep(self, rows: Tensor) -> Self:
        return type(self)([state.keep(rows) for state in self.members])

    def inherit(self, parents: Tensor) -> Self:
        return type(self)([state.inherit(parents) for state in self.members])


class Ensemble(nn.Module):
    """The members may differ in architecture and backbone, but not in vocabulary. The first says how to decode."""

    def __init__(self, members: Sequence[Captioner]) -> None:
        super().__init__()
        self.processors = [member.fitting_processor(None) for member in members]
        if any(processor.context_columns for processor in self.processors):
            raise ValueError("A model that reads facts cannot be part of an ensemble. Give one --model.")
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
        for member, before in zip(self.members, state.members, strict=True):
            # Each member follows its own tags, which are chosen now that the word is known.
            fed = member.choose_tags(before.memory["tag_logits"], words) if "tag_logits" in before.memory else None
            word_logits, tag_logits, after = member.step(before, words, fed)
            probabilities.append(word_logits.softmax(-1))
            states.append(after if tag_logits is None else after.remember(tag_logits=tag_logits))
        return torch.stack(probabilities).mean(0).log(), None, EnsembleState(states)

    @torch.no_grad()
    def generate(
        self, inputs: Sequence[Tensors], generation_config: GenerationConfig | None = None, **options: Any
    ) -> Tensor | GeneratedCaptions:
        """`inputs` holds a batch for each member, as its processor gives it."""
        options = resolve_options(self.generation_config, generation_config, options)
        return generate_from(self, self.start_from(inputs), options)

    def start_from(self, inputs: Sequence[Tensors]) -> Any:
        names = ("pixel_values", "image_sizes", "features", "feature_mask")
        pairs = zip(self.members, inputs, strict=True)
        return EnsembleState([member.start_from(*map(batch.get, names)) for member, batch in pairs])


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


class EnsemblePredictor(CaptionerPredictor):
    """A batch is `{"inputs": [...]}`, with a batch for each member."""

    def __init__(self, model: Ensemble) -> None:
        self.model, self.files = model, ExtraFiles()
        self.members = list(map(CaptionerPredictor, model.members, model.processors))
        self.processor, self.reads_features = model.processors[0], self.members[0].reads_features

    def ngram_frequencies(self) -> NgramFrequencies | None:
        return self.model.ngram_frequencies()

    def read(self, source: Any) -> Any:
        if isinstance(source, _Read):
            return source
        source = source.read() if hasattr(source, "seekable") and not source.seekable() else source
        return _Read([member.read(source) for member in self.members])

    def stack(self, read: Sequence[Any]) -> Any:
        by_member = zip(*(one.by_member for one in read), strict=True)
        return {"inputs": list(map(CaptionerPredictor.stack, self.members, by_member))}

    def features(self, inputs: Any) -> Any:
        return {"inputs": list(map(CaptionerPredictor.features, self.members, inputs["inputs"]))}

    def vectors(self, inputs: Any) -> Tensor:
        return super().vectors(inputs["inputs"][0])

    def sample_evenly(self, inputs: Any, count: int) -> Tensor:
        return consensus_samples(self.model, self.model.start_from(**inputs), count, self.decoding()["max_new_tokens"])

    def _refuse_folder(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("An ensemble has no folder. Save, push or export each of its models.")

    save = push = require_exportable = _refuse_folder


@dataclass
class _Read:
    """One input, as each member's processor has read it."""

    by_member: list[Any]

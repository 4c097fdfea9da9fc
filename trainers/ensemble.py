"""Several captioners that write one caption together: each word's probability is the mean of theirs."""

import copy
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from dataset_scripts.fingerprints import SeenInputs
from model_cards.record import held_out_ids, record_of
from modeling_captioning.decoding import DecoderState, Tensors
from modeling_captioning.model_folder import NGRAMS_NAME, RECORD_NAME
from modeling_captioning.modeling_base import Captioner
from trainers.preparing import attach_seen, seen_by


@dataclass(frozen=True)
class EnsembleState:
    members: list[DecoderState]

    @property
    def slots(self) -> Tensor:
        return self.members[0].slots

    def fan_out(self, width: int) -> Self:
        return type(self)([state.fan_out(width) for state in self.members])

    def keep(self, rows: Tensor) -> Self:
        return type(self)([state.keep(rows) for state in self.members])

    def inherit(self, parents: Tensor) -> Self:
        return type(self)([state.inherit(parents) for state in self.members])


@dataclass
class _Read:
    """One input, as each member's processor has read it."""

    by_member: list[Any]


class Ensemble(Captioner):
    """The members may differ in architecture and backbone, but not in vocabulary. The first says how to decode.

    A batch is the first member's, with those of the `others` in it.
    """

    def __init__(self, members: Sequence[Captioner]) -> None:
        _refuse_mismatches(members)
        first = members[0]
        super().__init__(first.config)
        self.models: Any = nn.ModuleList(members)
        self._processor, self.likely_words = first.processor, first.likely_words
        self.search_horizon = first.search_horizon
        self.generation_config = copy.deepcopy(first.generation_config)
        self.attach(NGRAMS_NAME, first.files.get(NGRAMS_NAME))
        attach_seen(self, _seen_by_any(members))
        self.attach_description({RECORD_NAME: json.dumps(_joint_record(members)).encode()})
        self.eval()

    def _add_shared_layers(self) -> None:
        """Each member has its own."""

    def use_processor(self, given: Any) -> None:
        if given is not None:
            raise ValueError("Each model of an ensemble uses its own processor. Leave out `processor`.")

    @property
    def members(self) -> list[Captioner]:
        return list(self.models)

    @property
    def has_frozen_features(self) -> bool:
        return False  # Each member has a cache of its own.

    @property
    def details(self) -> list[str]:
        return []

    def read(self, source: Any) -> Any:
        if isinstance(source, _Read):
            return source
        source = source.read() if hasattr(source, "seekable") and not source.seekable() else source
        return _Read([member.read(source) for member in self.members])

    def stack(self, read: Sequence[Any], **told: Tensor) -> Any:
        by_member = zip(*(one.by_member for one in read), strict=True)
        return self.joined([member.stack(own) for member, own in zip(self.members, by_member, strict=True)])

    def joined(self, batches: list[Tensors]) -> Any:
        return {**batches[0], "others": batches[1:]}

    def _by_member(self, inputs: Any) -> Iterator[tuple[Captioner, Tensors]]:
        first = {name: tensor for name, tensor in inputs.items() if name != "others"}
        return zip(self.members, [first, *inputs["others"]], strict=True)

    def encoded(self, inputs: dict[str, Any]) -> Any:
        return self.joined([member.encoded(batch) for member, batch in self._by_member(inputs)])

    def word_features(self, inputs: Tensors) -> Tensor:
        return self.members[0].word_features(inputs)

    def start_from(self, inputs: dict[str, Any], gated: bool = True) -> EnsembleState:
        return EnsembleState([member.start_from(batch, gated) for member, batch in self._by_member(inputs)])

    def step(self, state: Any, words: Tensor, tags: Tensor | None = None) -> Any:
        probabilities, states = [], []
        for member, before in zip(self.members, state.members, strict=True):
            # Each member follows its own tags, which are chosen now that the word is known.
            fed = member.choose_tags(before.memory["tag_logits"], words) if "tag_logits" in before.memory else None
            word_logits, tag_logits, after = member.step(before, words, fed)
            probabilities.append(word_logits.softmax(-1))
            states.append(after if tag_logits is None else after.remember(tag_logits=tag_logits))
        return torch.stack(probabilities).mean(0).log(), None, EnsembleState(states)

    def set_decoding(self, changes: dict[str, Any]) -> str:
        return f"an ensemble of {len(self.members)}, {super().set_decoding(changes)}"

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("An ensemble has no folder, and cannot be trained. Train, save or export each of its models.")

    save_pretrained = require_pushable = require_exportable = require_trainable = _refuse


def _refuse_mismatches(members: Sequence[Captioner]) -> None:
    if not members:
        raise ValueError("The list of models is empty. Name one, or several for an ensemble.")
    first, processor = members[0].name_or_path or "the first", members[0].processor
    for number, member in enumerate(members, start=1):
        name = member.name_or_path or f"model {number}"
        if member.processor.context_columns:
            raise ValueError("A model that reads facts cannot be part of an ensemble. Give one --model.")
        if member.processor.tokenizer.get_vocab() != processor.tokenizer.get_vocab():
            raise ValueError(
                f"{name} has another vocabulary than {first}, so they cannot form an ensemble. Train both on the same "
                "captions, with the same tokenizer settings."
            )
        if member.processor.feature_size != processor.feature_size:
            raise ValueError(f"{name} reads other inputs than {first}, so they cannot form an ensemble.")


def _joint_record(members: Sequence[Captioner]) -> dict[str, Any]:
    """The first member's, in which an input counts as held out only if no member learnt from it."""
    records = list(map(record_of, members))
    runs = [record.get("run", {}) for record in records]
    held_out = sorted(set.intersection(*map(held_out_ids, runs)))
    return records[0] | {"run": runs[0] and runs[0] | {"held_out": held_out}}


def _seen_by_any(members: Sequence[Captioner]) -> SeenInputs:
    lists = list(map(seen_by, members))
    together = SeenInputs(is_complete=all(seen.is_complete for seen in lists))
    for seen in lists:
        together = together.with_more(seen.prints, seen.uses)
    return together

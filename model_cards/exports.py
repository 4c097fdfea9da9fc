"""The card of an export: the Hub's metadata, how to use it, and then the card of its source model."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import yaml
from huggingface_hub import ModelCard

from model_cards.card import HEADING, HUB_ID, inherited_terms
from model_cards.record import record_of
from modeling_captioning.anonymous import card_without_names
from modeling_captioning.model_folder import CARD_NAME, PINNED_REVISIONS, FolderModel, optional_file

_METADATA = {
    "onnx": {"library_name": "onnx", "pipeline_tag": "image-to-text"},
    "peft": {"library_name": "peft", "pipeline_tag": "image-text-to-text"},
    "merged": {"library_name": "transformers", "pipeline_tag": "image-text-to-text"},
}
_RELATIONS = {"onnx": "finetune", "peft": "adapter", "merged": "finetune"}
_LICENCE_FIELDS = ("license", "license_name", "license_link")


@dataclass(frozen=True)
class SourceCard:
    """The terms of a model and of its data go with its exports."""

    text: str
    terms: str

    @classmethod
    def of(cls, model: FolderModel) -> Self:
        record = record_of(model)
        text = card_without_names(model.description().get(CARD_NAME, b"").decode(errors="replace"), record)
        return cls(text, "" if HEADING in text else inherited_terms(record))  # The card may be old, or edited.

    def for_export(self, kind: str, base: str | None, usage: str) -> str:
        """A licence that the user has written into the card comes before the base model's."""
        metadata: dict[str, Any] = _METADATA[kind] | {"tags": ["image-captioning"]}
        if base and HUB_ID.fullmatch(base):
            metadata |= {"base_model": base, "base_model_relation": _RELATIONS[kind]}
        metadata |= _licence_in(self.text) or _licence_of(metadata.get("base_model"))
        front = f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---"
        return "\n\n".join(filter(None, [front, usage, self.text.split("\n---\n", 1)[-1].strip(), self.terms])) + "\n"


def _licence_of(base: str | None) -> dict[str, Any]:
    if base in PINNED_REVISIONS:
        return {"license": "apache-2.0"}
    with suppress(OSError):
        if base and (card := optional_file(base, CARD_NAME)) and (found := _licence_in(card.read_text("utf-8"))):
            return found
    return {"license": "unknown"}


def _licence_in(card: str) -> dict[str, Any]:
    try:
        metadata = ModelCard(card, ignore_metadata_errors=True).data.to_dict() if card.startswith("---") else {}
    except (ValueError, yaml.YAMLError):
        return {}
    return {name: metadata[name] for name in _LICENCE_FIELDS if name in metadata}

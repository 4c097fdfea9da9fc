"""SmolVLM with this package's adapters, as a start."""

from typing import Any

from datasets import Dataset, DatasetDict

from captioner.runs.settings import VLM, Layer, Settings, merged
from captioner.runs.starts.base import Start, chosen_among, stage_defaults, start_file
from captioner.runs.traits import first_captions, follows_form, must_be_spelt
from dataset_scripts.schema import context_columns, has_stored_features
from modeling_captioning import modeling_vlm


class SmolVlmStart(Start):
    is_pretrained = True
    least_gpu_memory = 6 * 2**30

    def defaults(self, values: Layer, data: DatasetDict) -> Layer:
        layers = [stage_defaults("lora"), start_file("vlm"), *map(start_file, files_for_captions(data))]
        if self.init:
            return merged(*layers, self.origin(values))
        # Its sizes are those of the published model.
        return merged(*layers, {"model": VLM, "backbone": modeling_vlm.DEFAULT_VLM, "decoding": decoding_for(data)})

    def accepts(self, settings: Settings) -> set[str]:
        accepted = set() if self.init else {"prompt", "lora_rank", "image_size"}
        if settings.num_frames == 1 or (settings.likely_words and not settings.train_backbone):
            accepted.add("num_frames")  # Only the likely words come from more than one frame.
        return accepted

    def refuse_unsuited(self, settings: Settings, data: DatasetDict) -> None:
        if has_stored_features(data) or settings.sentences:
            raise ValueError(
                "SmolVLM learns from pictures, and not from --features or --texts. Start from another model."
            )

    def config_for(self, settings: Settings, train: Dataset) -> dict[str, Any]:
        return super().config_for(settings, train) | chosen_among(settings, "prompt", "lora_rank")


def files_for_captions(data: DatasetDict) -> list[str]:
    """The files of defaults that go on top of vlm.yaml."""
    if _has_form(data):
        return ["vlm-form"]
    return ["vlm-titles"] if _has_titles(data) else []


def decoding_for(data: DatasetDict) -> Layer:
    if _has_form(data):  # There is one right caption, and the model is sure of it.
        return {"num_beams": 1}
    return {"num_beams": 4, "length_penalty": 1.0, **({"likely_word_bonus": 0.3} if _has_titles(data) else {})}


def _has_form(data: DatasetDict) -> bool:
    """Facts must be copied to the letter too."""
    return bool(context_columns(data)) or ("train" in data and follows_form(first_captions(data["train"])))


def _has_titles(data: DatasetDict) -> bool:
    return "train" in data and must_be_spelt(first_captions(data["train"]))

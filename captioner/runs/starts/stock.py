"""A model of transformers, as a start."""

import logging
from pathlib import Path

from datasets import DatasetDict
from transformers import set_seed

from captioner.runs.settings import STOCK, Layer, Settings, merged
from captioner.runs.starts.base import Start, chosen_among, stage_defaults, start_file
from captioner.runs.validation_inputs import MOST_CROSS_VALIDATED
from captioner.runs.wording import fit_slots
from dataset_scripts.schema import all_captions
from model_cards.record import parse_record
from modeling_captioning import bundled
from modeling_captioning.backbones import backbone_source
from modeling_captioning.devices import best_device, memory_of
from modeling_captioning.model_folder import RECORD_NAME, optional_file
from modeling_captioning.modeling_base import Captioner
from trainers.stock.captioner import StockCaptioner
from trainers.stock.loading import (
    USABLE_SHARE,
    count_weights,
    is_as_published,
    lighter_pictures,
    load_processor,
    read_description,
)

logger = logging.getLogger(__name__)

_OWN_SETTINGS = ("prompt", "image_processor", "lora_rank", "merge_lora", "frozen_weights", "attn_implementation")
_TRAINING_BYTES = 16  # A weight, its gradient and Adam's two moments.
_USUAL_LORA_RANK = 8


class StockStart(Start):
    init: str
    is_pretrained = True
    is_within_bare_command = False

    def context_columns(self) -> list[str] | None:
        record = read_description(self.init).get(RECORD_NAME)
        return parse_record(record, self.init).get("model", {}).get("context_columns") if record else None

    def defaults(self, values: Layer, data: DatasetDict) -> Layer:
        for name, value in values["architecture"].items():
            raise ValueError(
                f"{self.init} is a model of transformers, so {name} cannot be {value}. Leave out --init, or the "
                "architecture."
            )
        suited: Layer = {"init": self.init}
        if is_as_published(self.init):  # It is usually set up for a large GPU.
            suited["image_processor"] = values.get("image_processor") or lighter_pictures(self.init, best_device())
            if "likely_words" not in values and getattr(load_processor(self.init), "chat_template", None):
                suited["likely_words"] = _has_word_tower()
        has_adapters = "lora_rank" in values or bool(optional_file(self.init, "adapter_config.json"))
        if not has_adapters:
            suited |= self._adapters_where_needed(values, data)
        has_adapters = has_adapters or "lora_rank" in suited
        # Each fold keeps the weights of several steps, which for a whole model would fill the disk.
        suited["folds"] = None if has_adapters else 1
        rates = stage_defaults("lora" if has_adapters else "pretrained")
        return merged(rates, start_file(STOCK), suited)

    def _adapters_where_needed(self, values: Layer, data: DatasetDict) -> Layer:
        """A learning rate that the user gives without a rank is taken to be for the whole model."""
        count, usable = count_weights(self.init), USABLE_SHARE * memory_of(best_device())
        if _TRAINING_BYTES * count >= usable:
            logger.info("Training all of %s would not fit in memory, so LoRA adapters are trained.", self.init)
            return {"lora_rank": _USUAL_LORA_RANK} | ({} if 4 * count < usable else {"frozen_weights": "bfloat16"})
        captioned = sum(map(bool, all_captions(data["train"]))) if "train" in data else 0
        is_few = 0 < min(captioned, values.get("train_inputs") or captioned) <= MOST_CROSS_VALIDATED
        is_whole_model_asked = (
            values.get("folds") == 1 or values.get("train_backbone") or "learning_rate" in values["xe"]
        )
        if not is_few or "validation" in data or is_whole_model_asked or values.get("objective", "xe") != "xe":
            return {}
        logger.info("So few inputs are cross-validated, with LoRA adapters. --folds 1 trains the whole model.")
        return {"lora_rank": _USUAL_LORA_RANK}

    def accepts(self, settings: Settings) -> set[str]:
        return {*_OWN_SETTINGS, "num_frames"}

    def refuse_unsuited(self, settings: Settings, data: DatasetDict) -> None:
        if settings.sentences:
            raise ValueError("--texts needs one of this package's own models. Leave out --init for the bundled one.")

    def load(self, source: str | Path, settings: Settings) -> Captioner:
        set_seed(settings.seed)  # New LoRA weights are random.
        options = chosen_among(settings, *_OWN_SETTINGS, "max_caption_length", "num_frames")
        return self.equipped(StockCaptioner(source, train_backbone=bool(settings.train_backbone), **options), settings)

    def fit_wording(self, model: Captioner, data: DatasetDict, settings: Settings) -> None:
        """Its tokenizer spells any word, and it takes its length from the rows that it is trained on."""
        fit_slots(model, data)


def _has_word_tower() -> bool:
    """A model of the user's own must train on a machine that has never reached the Hub."""
    try:
        backbone_source(bundled.backbone_name(), "model.safetensors")
    except ConnectionError:
        logger.warning("%s cannot be fetched, so the model gets no likely words.", bundled.backbone_name())
        return False
    return True

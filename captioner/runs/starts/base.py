"""A start, as it is for this package's small decoders and for an architecture of the user's."""

import logging
from dataclasses import fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import yaml
from datasets import Dataset, DatasetDict
from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig, set_seed

from captioner.runs.settings import BUNDLED, Layer, Settings, merged
from captioner.runs.traits import (
    first_captions,
    follows_form,
    has_ordered_frames,
    has_several_frames,
    must_be_spelt,
    repeat_each_other,
    spread,
)
from captioner.runs.user_settings import checked, in_sections
from captioner.runs.wording import fit_wording
from dataset_scripts.schema import all_captions, has_stored_features
from dataset_scripts.stored_features import read_features
from dataset_scripts.word_vectors import has_text_tower
from modeling_captioning import bundled
from modeling_captioning.loading import ARCHITECTURES, load_model, read_config
from modeling_captioning.model_folder import BRIDGE_NAME, optional_file
from modeling_captioning.modeling_base import DROPOUT_LAYERS, Captioner
from modeling_captioning.processing_captioning import CaptioningProcessor
from modeling_captioning.vision import clip_length
from trainers.arguments import CaptionTrainingArguments, GPCTrainingArguments
from trainers.likely_words import MOST_INPUTS, Telling, WordLessons, examples_in, word_features_in

logger = logging.getLogger(__name__)

# The settings that only some starts accept, and why another has no use for each.
PARTICULAR_SETTINGS = {
    "tokenizer": "the starting model brings its own",
    "min_count": "SmolVLM and a model of transformers spell any text, so it needs --init bundled, or a new model",
    "keep_style": "SmolVLM and a model of transformers write text as it is, so it needs --init bundled, or a new model",
    "resize": "SmolVLM reads a square, and a model of transformers takes --image-processor, so it needs --init bundled",
    "image_size": "a trained SmolVLM brings its own, and a model of transformers takes --image-processor",
    "num_frames": "without likely words, SmolVLM reads one frame",
    "motion": "it needs --init bundled, or --model lstm",
    **dict.fromkeys(
        ("prompt", "lora_rank"),
        "it needs --model vlm, or a model of transformers as --init; any other starting model brings its own",
    ),
    **dict.fromkeys(
        ("image_processor", "merge_lora", "frozen_weights", "attn_implementation"),
        "it needs a model of transformers as --init",
    ),
    **dict.fromkeys(("objects", "object_synonyms", "detector", "syntax", "tag_file"), "it needs --model mlaic"),
}
_PROCESSOR_SETTINGS = ("image_size", "resize", "num_frames", "max_caption_length")
# A new model works these out from its backbone and its vocabulary.
_DERIVED = ("format_version", "stored_features", "feature_size", "grid_size", "pooling", "vocab_size")
_SET_BY_FLAGS = ("train_backbone", "sees_motion", "has_likely_words")
_GATE_WEIGHT = 0.5


class Start:
    """Gives a run its `defaults`, says which settings it `accepts`, and can `build` or `load` its model.

    Args:
        model: The architecture.
        init: The trained model to go on from, if any.
    """

    is_pretrained = False  # Whether even a new one can write. It is slow, and labels no bare picture unless asked to.
    is_within_bare_command = True  # Whether the bare command makes models of this kind, or better ones.
    reads_objects = False
    least_gpu_memory = 0

    def __init__(self, model: str, init: str | None) -> None:
        self.model, self.init = model, init

    @cached_property
    def saved_config(self) -> dict[str, Any]:
        return read_config(self.init)[1] if self.init else {}

    def context_columns(self) -> list[str] | None:
        """The facts that a trained model needs."""
        return self.saved_config.get("context_columns")

    def defaults(self, values: Layer, data: DatasetDict) -> Layer:
        """`values` holds what the user gave."""
        model_class = ARCHITECTURES[self.model]
        recipe = in_sections(checked(model_class.default_recipe))
        layers = [stage_defaults("scratch"), start_file("scratch")]
        if self.init:  # A saved model brings its own sizes and decoding.
            has_bridge = self.init == BUNDLED or optional_file(self.init, BRIDGE_NAME)
            layers += [recipe | {"architecture": {}, "decoding": {}}, start_file(BUNDLED) if has_bridge else {}]
            return merged(*layers, self.origin(values))
        if values["decoding"]:  # Two ways to decode do not mix.
            recipe["decoding"] = {}
        config = {entry.name: entry.default for entry in fields(model_class.config_class)}
        sizes = chosen_sizes(config, has_stored_features(data))
        untouched = {"model": self.model, "architecture": sizes, "decoding": model_class.default_decoding}
        return merged(*layers, untouched, recipe)

    def origin(self, values: Layer) -> Layer:
        """The settings that name a trained model. Of its architecture, only the dropout can still change."""
        for name, value in values["architecture"].items():
            if value != self.saved_config.get(name) and name not in DROPOUT_LAYERS:
                raise ValueError(
                    f"{self.init} is a trained model, so {name} cannot be {value}. Leave out --init, or the "
                    "architecture."
                )
        return {"init": self.init, "model": self.model, "backbone": self.saved_config.get("backbone_name")}

    def accepts(self, settings: Settings) -> set[str]:
        """Of the `PARTICULAR_SETTINGS`."""
        accepted = {"min_count", "keep_style", "resize", "image_size", "num_frames"}
        if hasattr(ARCHITECTURES[self.model].config_class, "sees_motion"):
            accepted.add("motion")
        return accepted if self.init else accepted | {"tokenizer"}

    def refuse_unsuited(self, settings: Settings, data: DatasetDict) -> None:
        if not self.init and not settings.has_supervised_stage:
            raise ValueError("RL cannot start from random weights. Raise --xe-epochs, or give an XE model with --init.")

    def add_labels(self, data: DatasetDict, settings: Settings, model: Captioner | None) -> tuple[DatasetDict, Layer]:
        """The data with the labels of any extra tasks, and what the record says of those. `model` is a trained one."""
        return data, {}

    def build(self, settings: Settings, data: DatasetDict) -> Captioner:
        """A new model."""
        if (train := data.get("train")) is None:
            raise ValueError("A new model needs pictures. With --texts alone, leave out the flags that name a model.")
        learnt_from = [data[split] for split in ("train", "text", "uncaptioned") if split in data]
        captions = [captions for rows in learnt_from for captions in all_captions(rows)]
        model_class = ARCHITECTURES[self.model]
        chosen = chosen_among(settings, *_PROCESSOR_SETTINGS, *self.accepts(settings) & {"tokenizer", "min_count"})
        if has_stored_features(train):
            width = read_features(train[0]["file"]).shape[1]
            logger.info(
                "The inputs are stored features of %d channels, so no backbone or pixel setting is used.", width
            )
            build = partial(model_class.for_features, CaptioningProcessor.for_features(width, captions, **chosen))
        else:
            processor = model_class.processor_for(str(settings.backbone), captions, **chosen)
            build = partial(model_class.from_backbone, str(settings.backbone), processor)
        config = self.config_for(settings, train)
        set_seed(settings.seed)
        try:
            model = build(**config | settings.architecture)
        except StrictDataclassError as error:
            raise ValueError(f"The architecture's settings are not valid: {error}") from error
        return self.equipped(model, settings)

    def config_for(self, settings: Settings, train: Dataset) -> dict[str, Any]:
        """What the flags and the data set in a new model's config."""
        return {"train_backbone": bool(settings.train_backbone)}

    def load(self, source: str | Path, settings: Settings) -> Captioner:
        """A trained model, with those of the settings that it can still take. `source` may be an earlier stage's."""
        model = self.read_model(source)
        config, processor = model.config, model.processor
        if settings.train_backbone is not None and not config.stored_features:
            config.train_backbone = settings.train_backbone
            model.freeze_as_configured()
        if settings.init and settings.tracks_inputs:
            model.set_dropout({name: rate for name, rate in settings.architecture.items() if name in DROPOUT_LAYERS})
        if settings.motion is False and model.encoder.sees_motion:
            raise ValueError("The starting model has learnt to see motion, and needs it. Leave out --no-motion.")
        if settings.num_frames not in (None, processor.num_frames) and clip_length(config.vision_config):
            raise ValueError(
                f"The starting model's backbone reads {processor.num_frames} frames. Leave out --num-frames."
            )
        vars(processor).update(chosen_among(settings, *_PROCESSOR_SETTINGS))
        if settings.max_caption_length:
            model.generation_config.max_new_tokens = model.steps_for(settings.max_caption_length)
        return self.equipped(model, settings)

    def read_model(self, source: str | Path) -> Captioner:
        return load_model(source, torch.float32)

    def equipped(self, model: Captioner, settings: Settings) -> Captioner:
        """With what it needs for motion and for likely words, and with the run's decoding."""
        if settings.motion:
            model.see_motion()
        if settings.likely_words is False and model.likely_words is not None:
            raise ValueError("The starting model has likely words, and needs them. Leave out --no-likely-words.")
        if self.fits_likely_words(model, settings):
            model.see_words_with(bundled.backbone_name(), settings.num_frames)
        model.set_decoding(settings.decoding)
        return model

    def fits_likely_words(self, model: Captioner, settings: Settings) -> bool:
        """The features of a backbone that is trained would move away from under the classifier."""
        is_wanted = bool(settings.likely_words) or model.likely_words is not None
        return is_wanted and "xe" in settings.stages and not getattr(model.config, "train_backbone", False)

    def word_lessons(
        self, model: Captioner, data: DatasetDict, labelled: Dataset | None, settings: Settings
    ) -> WordLessons | None:
        """What the classifier of likely words learns from, beside each training's own rows."""
        if not self.fits_likely_words(model, settings):
            return None
        examples = []
        for rows in filter(None, map(data.get, ("train", "uncaptioned"))):  # A teacher may have captioned those.
            chosen = rows.select(spread(range(len(rows)), MOST_INPUTS))
            examples += examples_in(chosen, all_captions(chosen))
        known = {}
        if labelled:
            logger.info(
                "The likely words are also learnt from %d inputs that have labels and no caption.", len(labelled)
            )
            files = labelled["file"][:]
            pairs = zip(word_features_in(files, model), examples_in(labelled, [[]] * len(labelled)), strict=True)
            known = dict(zip(files, pairs, strict=True))
        text_tower = None
        if model.word_tower is not None:
            text_tower = bundled.backbone_name()
        elif model.config.has_one_feature and has_text_tower(str(settings.backbone)):
            text_tower = settings.backbone
        return WordLessons.of(examples, text_tower, known, _telling(model, first_captions(data["train"])))

    def fit_wording(self, model: Captioner, data: DatasetDict, settings: Settings) -> None:
        fit_wording(model, data, settings)


def _telling(model: Captioner, captions: list[str]) -> Telling:
    # Told the names that it knows, a model that copies a label into a form would write those for new ones.
    if not model.takes_facts or follows_form(captions):
        return Telling(in_prompt=False, gate_weight=_GATE_WEIGHT)
    # A language model has better words for varied prose than the user's few, and a gate would push those out.
    is_varied_prose = not (must_be_spelt(captions) or repeat_each_other(captions))
    return Telling(in_prompt=True, gate_weight=0.0 if is_varied_prose else _GATE_WEIGHT)


def chosen_among(settings: Settings, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(settings, name)) is not None}


def chosen_sizes(config: Layer, stored_features: bool) -> Layer:
    """Those of a config's values that are a choice. The dropout of stored features depends on their width."""
    derived = (*_DERIVED, *_SET_BY_FLAGS, *(["feature_dropout"] if stored_features else []))
    return {
        name: value
        for name, value in config.items()
        if isinstance(value, int | float | str)
        and not (name in derived or name.endswith("_token_id") or hasattr(PreTrainedConfig, name))
    }


def motion_defaults(values: Layer, data: DatasetDict) -> Layer:
    if "motion" in values or "train" not in data or not has_several_frames(data["train"]):
        return {}
    if has_ordered_frames(data["train"]):
        logger.info("These inputs are clips, so the model also sees what moves. --no-motion reads frames as a set.")
        return {"motion": True}
    logger.info("These inputs look like views of one thing, so their order is not seen. --motion reads them as clips.")
    return {}


def stage_defaults(kind: str) -> Layer:
    return {"xe": CaptionTrainingArguments.defaults_for(kind), "rl": GPCTrainingArguments.defaults_for(kind)}


def start_file(name: str) -> Layer:
    return in_sections(yaml.safe_load(Path(__file__).with_name(f"{name}.yaml").read_bytes()))

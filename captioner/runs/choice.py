"""Chooses what a run starts from, and gives the defaults that suit that start."""

import logging
from dataclasses import fields
from functools import partial
from pathlib import Path

import yaml
from datasets import DatasetDict
from transformers import PreTrainedConfig

from caption_common.messages import muted
from captioner.runs.caption_traits import first_captions, follows_form, is_foreign_text, must_be_spelt
from captioner.runs.media_traits import has_ordered_frames, has_several_frames
from captioner.runs.picking import pick_start
from captioner.runs.settings import BUNDLED, DEFAULT_RL, STOCK, VLM, Layer, Settings, merged
from captioner.runs.task_labels import SYNTAX_IS_OFF
from captioner.runs.user_settings import UserSettings, checked, in_sections
from dataset_scripts.context import context_columns
from dataset_scripts.model_captions import all_captions
from dataset_scripts.stored_features.locators import has_stored_features
from modeling_captioning import bundled, modeling_vlm
from modeling_captioning.architectures import ARCHITECTURES
from modeling_captioning.hub_download import optional_file
from modeling_captioning.loading import is_stock, read_config
from modeling_captioning.model_folder import BRIDGE_NAME
from modeling_captioning.modeling_base import DROPOUT_LAYERS
from trainers import CaptionTrainingArguments, GPCTrainingArguments
from trainers.adapters.stock.machine import training_defaults

logger = logging.getLogger(__name__)

_STARTS = Path(__file__).with_name("starts")
_ENOUGH_FOR_A_LANGUAGE = 2000  # captions
_FEWEST_FOR_RL = 100  # inputs
# A new model works these out from its backbone and its vocabulary.
_DERIVED = ("format_version", "stored_features", "feature_size", "grid_size", "pooling", "vocab_size")
_SET_BY_FLAGS = ("train_backbone", "sees_motion", "has_likely_words")


def choose_start(given: UserSettings, data: DatasetDict, tells_time: bool = True) -> Layer:
    """The defaults of the start that the user named, or else of the one that suits the data."""
    values = given.values
    if init := values.get("init"):
        return _going_on_from(init, values, data)
    if values.keys() & {"model", "backbone"} or values["architecture"]:
        return _new_model(values, data)
    if context_columns(data):
        logger.info("Starting from SmolVLM-256M, since it can read the facts of --context-column.")
        return _new_model(values | {"model": VLM}, data)
    if has_stored_features(data):
        logger.info("Starting from nothing, since the bundled model reads pictures. --model names another decoder.")
        return _new_model(values, data, "features")
    if values.get("tokenizer") == "subword":
        logger.info("Starting from nothing, on SigLIP, since subwords need a vocabulary of their own.")
        return merged(_new_model(values, data, "new"), {"keep_style": False})
    if "text" in data:
        logger.info("Starting from the bundled model, which can learn from sentences without pictures.")
        return _going_on_from(BUNDLED, values, data)
    if "motion" in values and not values.get("teacher"):
        logger.info("Starting from the bundled model, since --motion and --no-motion are its settings.")
        return _going_on_from(BUNDLED, values, data)
    if values.get("teacher"):
        logger.info("Starting from the bundled model, since a student should be fast. --model vlm starts from SmolVLM.")
        return merged(_going_on_from(BUNDLED, values, data), _student(values, data))
    if _is_foreign(data) and sum(map(len, all_captions(data["train"]))) > _ENOUGH_FOR_A_LANGUAGE:
        logger.info(
            "Starting from nothing, on SigLIP, since these captions are not English, and are enough to teach their "
            "language. --init bundled starts from the bundled model."
        )
        return _new_model(values, data, "new")
    starts = {VLM: partial(_new_model, values | {"model": VLM}), BUNDLED: partial(_going_on_from, BUNDLED, values)}
    if "train" not in data:  # The plan says what is wrong with it.
        return starts[BUNDLED](data)
    with muted():  # Only the chosen start may say what it will do.
        settings = {name: merged(defaults_for(data), values) for name, defaults_for in starts.items()}
    return starts[pick_start(data, settings, tells_time)](data)


def architecture_of_init(init: str) -> str:
    if init != BUNDLED and is_stock(init):
        return STOCK
    return read_config(bundled.FOLDER if init == BUNDLED else init)[0]


def _is_foreign(data: DatasetDict) -> bool:
    parts = [data[split] for split in ("train", "uncaptioned") if split in data]  # A teacher may have written all.
    return bool(parts) and is_foreign_text([caption for rows in parts for caption in first_captions(rows)])


def _new_model(values: Layer, data: DatasetDict, start: str | None = None) -> Layer:
    name = values.get("model", Settings.model)
    model_class = ARCHITECTURES[name]
    if name == VLM:  # Its sizes are those of the published model.
        start_model = {"model": VLM, "backbone": modeling_vlm.DEFAULT_VLM, "decoding": _vlm_decoding(data)}
        return merged(_vlm_defaults(data), start_model)
    recipe = in_sections(checked(model_class.default_recipe))
    if values["decoding"]:  # Two ways to decode do not mix.
        recipe["decoding"] = {}
    config = {entry.name: entry.default for entry in fields(model_class.config_class)}
    untouched = {
        "architecture": chosen_sizes(config, has_stored_features(data)),
        "decoding": model_class.default_decoding,
    }
    layers = [_stage_defaults("scratch"), _start_file("scratch"), {"model": name, **untouched}, recipe]
    if name == "mlaic" and not values.keys() & {"syntax", "tag_file"} and _is_foreign(data):
        logger.warning(SYNTAX_IS_OFF)
        layers.append({"syntax": False})
    return merged(*layers, _start_file(start) if start else {}, _motion(values, data) if start == "new" else {})


def chosen_sizes(config: Layer, stored_features: bool) -> Layer:
    """Those of a config's values that are a choice. The dropout of stored features depends on their width."""
    derived = (*_DERIVED, *_SET_BY_FLAGS, *(["feature_dropout"] if stored_features else []))
    return {
        name: value
        for name, value in config.items()
        if isinstance(value, int | float | str)
        and not (name in derived or name.endswith("_token_id") or hasattr(PreTrainedConfig, name))
    }


def _going_on_from(init: str, values: Layer, data: DatasetDict) -> Layer:
    architecture = architecture_of_init(init)
    config = {} if architecture == STOCK else read_config(bundled.FOLDER if init == BUNDLED else init)[1]
    for name, value in values["architecture"].items():
        if value != config.get(name) and (architecture == STOCK or name not in DROPOUT_LAYERS):
            kind = "a model of transformers" if architecture == STOCK else "a trained model"
            raise ValueError(f"{init} is {kind}, so {name} cannot be {value}. Leave out --init, or the architecture.")
    if architecture == STOCK:
        suited = {**training_defaults(init, values), "init": init}
        has_adapters = (suited | values).get("lora_rank") or optional_file(init, "adapter_config.json")
        return merged(_stage_defaults("lora" if has_adapters else "pretrained"), _start_file(STOCK), suited)
    # A saved model brings its own sizes and decoding.
    recipe = in_sections(checked(ARCHITECTURES[architecture].default_recipe))
    recipe.update(architecture={}, decoding={})
    layers = (
        [_vlm_defaults(data)] if architecture == VLM else [_stage_defaults("scratch"), _start_file("scratch"), recipe]
    )
    if init == BUNDLED or optional_file(init, BRIDGE_NAME):
        layers.append(_start_file(BUNDLED))
    if init == BUNDLED:
        layers += [_motion(values, data), {"objective": DEFAULT_RL} if _gains_from_rl(values, data) else {}]
    if init == BUNDLED and _is_foreign(data):
        layers.append(_start_file("bundled-language"))
    return merged(*layers, {"init": init, "model": architecture, "backbone": config.get("backbone_name")})


def _student(values: Layer, data: DatasetDict) -> Layer:
    if "train" in data and any(data["train"]["captions"][:]):
        return {}
    return _start_file("student") | ({"decoding": {}} if values["decoding"] else {})


def _gains_from_rl(values: Layer, data: DatasetDict) -> bool:
    """With fewer inputs, validation could not tell. A form is learnt to the letter by XE, and RL can only spoil it."""
    captioned = sum(map(bool, data["train"]["captions"][:])) if "train" in data else 0
    is_enough = min(captioned, values.get("train_inputs") or captioned) >= _FEWEST_FOR_RL
    return is_enough and not follows_form(first_captions(data["train"]))


def _motion(values: Layer, data: DatasetDict) -> Layer:
    if "motion" in values or "train" not in data or not has_several_frames(data["train"]):
        return {}
    if has_ordered_frames(data["train"]):
        logger.info("These inputs are clips, so the model also sees what moves. --no-motion reads frames as a set.")
        return {"motion": True}
    logger.info("These inputs look like views of one thing, so their order is not seen. --motion reads them as clips.")
    return {}


def _has_form(data: DatasetDict) -> bool:
    """Facts must be copied to the letter too."""
    return bool(context_columns(data)) or ("train" in data and follows_form(first_captions(data["train"])))


def _has_titles(data: DatasetDict) -> bool:
    return "train" in data and must_be_spelt(first_captions(data["train"]))


def _vlm_defaults(data: DatasetDict) -> Layer:
    kinds = ["vlm-form"] if _has_form(data) else ["vlm-titles"] if _has_titles(data) else []
    return merged(_stage_defaults("lora"), *map(_start_file, ["vlm", *kinds]))


def _vlm_decoding(data: DatasetDict) -> Layer:
    if _has_form(data):  # There is one right caption, and the model is sure of it.
        return {"num_beams": 1}
    return {"num_beams": 4, "length_penalty": 1.0, **({"likely_word_bonus": 0.3} if _has_titles(data) else {})}


def _stage_defaults(kind: str) -> Layer:
    return {"xe": CaptionTrainingArguments.defaults_for(kind), "rl": GPCTrainingArguments.defaults_for(kind)}


def _start_file(name: str) -> Layer:
    return in_sections(yaml.safe_load((_STARTS / f"{name}.yaml").read_bytes()))

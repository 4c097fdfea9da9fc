"""What the user asks of a run, by flags, keywords and a recipe. Wrong names and types are refused before any work."""

import argparse
import json
from dataclasses import dataclass, fields
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NoReturn, Self

import yaml
from huggingface_hub.dataclasses import type_validator
from transformers import HfArgumentParser

from caption_common.atomic import holds_model
from caption_common.options import GIVEN, Once, flag, no_such_setting, options_of, take
from captioner.runs.settings import BUNDLED, RECIPES, SECTIONS, Layer, Settings, Shortcuts, merged
from dataset_scripts.readers.items import ReadOptions
from modeling_captioning.configuration_captioning import refuse_wrong_types
from modeling_captioning.loading import ARCHITECTURES
from trainers import CaptionTrainingArguments, GPCTrainingArguments, SCSTTrainingArguments
from trainers.rewards import import_path

RECIPE_VERSION = 1
XE_FIELDS = {entry.name for entry in fields(CaptionTrainingArguments)}
SCST_FIELDS = {entry.name for entry in fields(SCSTTrainingArguments)}
GPC_FIELDS = {entry.name for entry in fields(GPCTrainingArguments)}
# The stage, and the argument there. Any other training argument applies to both stages.
_ONE_STAGE = {
    "xe_epochs": ("xe", "num_train_epochs"),
    "num_train_epochs": ("xe", "num_train_epochs"),
    "learning_rate": ("xe", "learning_rate"),
    "backbone_learning_rate": ("xe", "backbone_learning_rate"),
    "captions_per_example": ("xe", "captions_per_example"),
    "rl_epochs": ("rl", "num_train_epochs"),
    "rl_learning_rate": ("rl", "learning_rate"),
    **{name: ("rl", name) for name in GPC_FIELDS - XE_FIELDS},
}


@dataclass(frozen=True)
class UserSettings:
    """`flags` and `recipe` are by the names that the user wrote."""

    flags: Layer
    recipe: Layer

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> Self:
        flags = checked(keywords)
        if flags.get("init") == BUNDLED and holds_model(Path(BUNDLED)):  # A model folder of that name wins.
            flags["init"] = f"./{BUNDLED}"
        given = cls(flags, read_recipe(flags["recipe"]) if "recipe" in flags else {})
        _refuse_wrong_types(given.values)
        return given

    @cached_property
    def values(self) -> Layer:
        """As `Settings` holds them. Flags win over the recipe."""
        return merged(in_sections(self.recipe), in_sections(self.flags))

    @property
    def names_rl(self) -> bool:
        return self.values.get("objective", "xe") != "xe" or asks_for_rl(self.recipe | self.flags)

    @property
    def our_recipe(self) -> str | None:
        """The recipe's name, if it comes with the package. Like a default, it may change from release to release."""
        return self.flags["recipe"] if self.flags.get("recipe") in RECIPES else None


def asks_for_rl(names: Layer) -> bool:
    """Whether flags or a recipe hold a setting that only RL has."""
    stages = {"rl" if name == "rl" else _ONE_STAGE.get(name, ("xe",))[0] for name in names}
    return "rl" in stages and names.get("rl_epochs") != 0


def in_sections(names: Layer) -> Layer:
    """Puts each training argument into the sections of the stages that it is for."""
    layer: Layer = {"xe": {}, "rl": {}}
    for name, value in names.items():
        if name in _ONE_STAGE:
            stage, argument = _ONE_STAGE[name]
            layer[stage][argument] = value
        elif name in XE_FIELDS or name == "batch_size":
            layer = merged(layer, {"xe": {name: value}, "rl": {name: value}})
        elif name not in (*SECTIONS, "recipe"):
            layer[name] = value
    return merged(layer, {name: names[name] for name in SECTIONS if name in names})


def checked(keywords: dict[str, Any]) -> Layer:
    rest = {name: value for name, value in keywords.items() if value is not None}
    names = take(rest, Settings, Shortcuts)
    for name, value in rest.items():
        names |= {name: _checked_section(name, value)} if name in SECTIONS else read_argument(name, value)
    return names


def _checked_section(name: str, section: Any) -> Layer:
    if not isinstance(section, dict):
        raise ValueError(f"{name} must hold settings of its own, such as `{name}: {{name: value}}`.")
    if name not in ("text", "xe", "rl"):
        return section
    arguments = checked(section)
    if strays := arguments.keys() - (GPC_FIELDS if name == "rl" else XE_FIELDS) - {"batch_size"}:
        raise ValueError(f"{min(strays)} is not a training argument of the {name} stage. Move it to the top level.")
    return arguments


def _refuse_wrong_types(values: Layer) -> None:
    """The model would refuse them too, but only after the data was read."""
    model = values.get("model", Settings.model)
    if model not in ARCHITECTURES:
        raise ValueError(
            f"--model is {model!r}, which is not one of {', '.join(ARCHITECTURES)}. To train on from a model that "
            "you have, name it with --init."
        )
    try:
        refuse_wrong_types({name: value for name, value in values["decoding"].items() if value is not None})
    except ValueError as error:
        raise ValueError(f"In the section `decoding`, {error}") from None
    for entry in fields(ARCHITECTURES[model].config_class):
        if entry.name in values["architecture"]:
            try:
                type_validator(entry.name, values["architecture"][entry.name], entry.type)
            except TypeError as error:
                raise ValueError(f"The architecture's settings are not valid: {error}") from None


def read_recipe(name: str) -> Layer:
    """A YAML file of the settings that are also flags; or one of ours, or an architecture, by its name."""
    if name in ARCHITECTURES:
        return {"model": name}
    if not (path := RECIPES.get(name, Path(name))).is_file():
        raise ValueError(
            f"There is no recipe {name}. Give a YAML file, an architecture, or one of {', '.join(RECIPES)}."
        )
    try:
        recipe = yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"The recipe {path} is not valid YAML: {error}") from error
    if not isinstance(recipe, dict):
        raise ValueError(f"The recipe {path} must hold settings, one to a line, such as `xe_epochs: 10`.")
    if str(version := recipe.pop("version", RECIPE_VERSION)) != str(RECIPE_VERSION):
        raise ValueError(
            f"The recipe {path} has version {version}, but this captioner reads {RECIPE_VERSION}. Upgrade it."
        )
    recipe = _with_underscores(recipe)
    recipe |= {key: _with_underscores(value) for key, value in recipe.items() if isinstance(value, dict)}
    try:
        if misplaced := recipe.keys() & {"recipe", "init", "output_dir"}:
            raise ValueError(f"{min(misplaced)} cannot stand in a recipe. Give it as a flag.")
        if empty := [key for key, value in recipe.items() if value is None and key != "backbone"]:
            raise ValueError(f"{empty[0]} has no value. Give it one, or leave it out.")
        # An empty backbone overrules the default one.
        return ({"backbone": None} if "backbone" in recipe else {}) | checked(recipe)
    except ValueError as error:
        raise ValueError(f"the recipe {name}: {error}") from None


def _with_underscores(settings: dict[Any, Any]) -> Layer:
    return {str(name).replace("-", "_"): value for name, value in settings.items()}


@cache
class _Parser(HfArgumentParser):
    """Reads the trainers' arguments as transformers does."""

    def __init__(self) -> None:
        super().__init__(GPCTrainingArguments, allow_abbrev=False, add_help=False)
        for action in self._actions:
            action.default = argparse.SUPPRESS

    def add_argument(self, *names: str, **details: Any) -> argparse.Action:
        return super().add_argument(*names, **{"action": Once, **details})

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def read_flags(words: list[str]) -> dict[str, Any]:
    """Only the arguments that were given."""
    given, unknown = _Parser().parse_known_args(words)
    if unknown:
        name = unknown[0].partition("=")[0].removeprefix("--").replace("-", "_")
        raise ValueError(no_such_setting(name, [*GPC_FIELDS, *options_of(Settings, Shortcuts, ReadOptions)]))
    vars(given).pop(GIVEN, None)
    return vars(given)


def read_argument(name: str, value: Any) -> dict[str, Any]:
    """A value goes through its flag's check, which also reads YAML's text `1e-5` as a number."""
    if isinstance(value, list | tuple):
        return read_flags([flag(name), *map(str, value)] if value else [flag(name), "none"])
    if isinstance(value, dict):
        value = json.dumps(value)
    elif value is False:
        value = "no"  # YAML reads `eval_strategy: no` as False.
    elif name == "reward" and callable(value):
        value = import_path(value)
    return read_flags([f"{flag(name)}={getattr(value, 'value', value)}"])

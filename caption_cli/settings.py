"""Merges the defaults, a recipe and the flags into the settings of one run."""

import argparse
import dataclasses
import difflib
import json
import logging
from dataclasses import dataclass, field
from typing import Any, NoReturn

from transformers import HfArgumentParser

from caption_cli.recipe import read_recipe
from caption_cli.train_flags import add_setting_flags
from trainers import CaptionTrainingArguments, GPCTrainingArguments, SCSTTrainingArguments

logger = logging.getLogger(__name__)

_DEFAULT_SEED: int = CaptionTrainingArguments.seed
_SECTIONS = ("architecture", "decoding", "xe", "rl")
_XE_FIELDS = {entry.name for entry in dataclasses.fields(CaptionTrainingArguments)}
_SCST_FIELDS = {entry.name for entry in dataclasses.fields(SCSTTrainingArguments)}
_GPC_FIELDS = {entry.name for entry in dataclasses.fields(GPCTrainingArguments)}
GPC_ONLY = sorted(_GPC_FIELDS - _SCST_FIELDS)
_ONE_STAGE = {
    "xe_epochs": ("xe", "num_train_epochs"),
    "rl_epochs": ("rl", "num_train_epochs"),
    "rl_learning_rate": ("rl", "learning_rate"),
    **{
        name: ("xe", name)
        for name in ("learning_rate", "backbone_learning_rate", "num_train_epochs", "captions_per_example")
    },
    **{name: ("rl", name) for name in _GPC_FIELDS - _XE_FIELDS},
}
_FIXED_BY_INIT = ("backbone", "tokenizer", "min_count", "image_size", "resize", "num_frames")
STOCK_ONLY = ("prompt", "image_processor", "lora_rank", "merge_lora")
# What `Settings.model` is for a model of transformers.
STOCK = "stock"
_MLAIC_ONLY = ("objects", "detector", "syntax", "tag_file")


@dataclass
class Settings:
    """`xe` and `rl` hold each stage's training arguments, and its global `batch_size`."""

    model: str = "lstm"
    objective: str = "gpc"
    backbone: str | None = None
    init: str | None = None
    captions_per_image: int | None = None
    train_inputs: int | None = None
    validation_inputs: int | None = None
    skip_unusable: bool = False
    tokenizer: str = "word"
    min_count: int | None = None
    max_caption_length: int | None = None
    image_size: int | None = None
    resize: str | None = None
    num_frames: int | None = None
    train_backbone: bool | None = None
    prompt: str | None = None
    image_processor: dict[str, Any] | None = None
    lora_rank: int | None = None
    merge_lora: bool | None = None
    objects: str = "auto"
    detector: str | None = None
    syntax: bool | None = None
    tag_file: str | None = None
    architecture: dict[str, Any] = field(default_factory=dict)
    decoding: dict[str, Any] = field(default_factory=dict)
    xe: dict[str, Any] = field(default_factory=dict)
    rl: dict[str, Any] = field(default_factory=dict)

    @property
    def seed(self) -> int:
        return self.xe.get("seed", _DEFAULT_SEED)

    @property
    def stages(self) -> list[str]:
        """The objectives that run, in order."""
        xe_epochs = self.xe.get("num_train_epochs", 0 if self.init and self.objective != "xe" else None)
        runs_rl = self.objective != "xe" and self.rl.get("num_train_epochs") != 0
        return ["xe"] * (xe_epochs != 0) + [self.objective] * runs_rl

    def apply(self, layer: dict[str, Any]) -> None:
        for name, value in layer.items():
            if name in _ONE_STAGE:
                stage, argument = _ONE_STAGE[name]
                getattr(self, stage)[argument] = value
            elif name in _XE_FIELDS or name == "batch_size":
                self._update_stages({name: value}, {name: value})
            elif name not in _SECTIONS:
                setattr(self, name, value)
        self._update_stages(layer.get("xe", {}), layer.get("rl", {}))
        self.architecture.update(layer.get("architecture", {}))
        self.decoding.update(layer.get("decoding", {}))

    def _update_stages(self, xe: dict[str, Any], rl: dict[str, Any]) -> None:
        for stage, values in ((self.xe, xe), (self.rl, rl)):
            # The two ways to give a batch size replace each other.
            if values.keys() & {"batch_size", "per_device_train_batch_size"}:
                stage.pop("batch_size", None)
                stage.pop("per_device_train_batch_size", None)
            stage.update(values)


def resolve_settings(flags: dict[str, Any], init_model: str | None = None) -> Settings:
    """Flags win over the recipe, and the recipe over the defaults. `init_model` is the architecture of `--init`."""
    recipe = _checked_recipe(flags["recipe"]) if "recipe" in flags else {}
    model = flags.get("model") or recipe.get("model") or init_model or "lstm"
    settings = Settings()
    defaults = {"model": STOCK, "batch_size": 8} if model == STOCK else _checked_recipe(model)
    for layer in (defaults, recipe, {name: value for name, value in flags.items() if name != "recipe"}):
        settings.apply(layer)
    if init_model not in (None, model):
        kind = "a transformers" if init_model == STOCK else f"an {init_model}"
        raise ValueError(
            f"--init {settings.init} is {kind} model, not {model}. Leave out --init, or the --model or recipe."
        )
    if "baseline" in settings.rl and "objective" not in flags.keys() | recipe.keys():
        settings.objective = "scst"
    _refuse_contradictions(settings, flags)
    if settings.objective == "scst":
        settings.rl = {name: value for name, value in settings.rl.items() if name not in GPC_ONLY}
    return settings


def _refuse_contradictions(settings: Settings, flags: dict[str, Any]) -> None:
    unused = [
        (settings.init is not None, _FIXED_BY_INIT, "--init brings its own backbone, vocabulary and preprocessing"),
        (settings.model != "mlaic", _MLAIC_ONLY, "it needs --model mlaic"),
        (settings.model != STOCK, STOCK_ONLY, "it needs a model of transformers as --init"),
        (settings.objective != "scst", ["baseline"], "it needs --objective scst"),
        (settings.objective != "gpc", GPC_ONLY, "it needs --objective gpc"),
        (settings.syntax is False, ["tag_file"], "--no-syntax switches the tags off"),
        (settings.objects != "detector", ["detector"], "it needs --objects detector"),
        (True, ["resume_from_checkpoint"], "running the same command again resumes by itself"),
    ]
    for applies, names, reason in unused:
        for name in names:
            if applies and name in flags:
                raise ValueError(f"--{name.replace('_', '-')} would have no effect: {reason}. Leave it out.")
    if "learning_rate" in flags and "xe" not in settings.stages:
        logger.warning("--learning-rate is XE's, and this run has no XE stage. RL takes --rl-learning-rate.")
    if not settings.stages:
        raise ValueError("With these epochs, nothing would be trained. Raise --xe-epochs or --rl-epochs.")
    if not settings.init and "xe" not in settings.stages:
        raise ValueError("RL cannot start from random weights. Raise --xe-epochs, or give an XE model with --init.")
    if not settings.init and not settings.backbone:
        raise ValueError(
            "This recipe names no backbone. Give --backbone, such as a folder from `captioner convert-i3d`."
        )


class _Parser(HfArgumentParser):
    """Reads our flags and the training arguments, and returns only those that were given."""

    def __init__(self, source: str) -> None:
        super().__init__(GPCTrainingArguments, allow_abbrev=False, add_help=False)
        self.source = source
        add_setting_flags(self)
        for action in self._actions:
            action.default = argparse.SUPPRESS

    def read(self, words: list[str]) -> dict[str, Any]:
        given, unknown = self.parse_known_args(words)
        if unknown:
            flag = unknown[0].partition("=")[0]
            similar = difflib.get_close_matches(
                flag, [name for name in self._option_string_actions if "_" not in name], 1
            )
            self.error(f"there is no setting {flag}." + (f" Did you mean {similar[0]}?" if similar else ""))
        return vars(given)

    def read_mapping(self, settings: dict[str, Any]) -> dict[str, Any]:
        """A recipe's values go through the flags' own checks, which also read YAML's text `1e-5` as a number."""
        values = {}
        for name, value in settings.items():
            flag = f"--{name.replace('_', '-')}"
            action = self._option_string_actions.get(flag)
            if value is None and name != "backbone":
                self.error(f"{name} has no value. Give it one, or leave it out.")
            if action is not None and (value is None or (isinstance(value, bool) and action.nargs == 0)):
                values[name] = value
            elif isinstance(value, list):
                values.update(self.read([flag, *map(str, value)]))
            else:
                # YAML reads `eval_strategy: no` as False.
                text = json.dumps(value) if isinstance(value, dict) else "no" if value is False else value
                values.update(self.read([f"{flag}={text}"]))
        return values

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{self.source}: {message}")


def read_flags(words: list[str]) -> dict[str, Any]:
    return _Parser("captioner train").read(words)


def _checked_recipe(name: str) -> dict[str, Any]:
    recipe, parser = read_recipe(name), _Parser(f"the recipe {name}")
    sections = {key: recipe.pop(key) for key in _SECTIONS if key in recipe}
    for key in recipe.keys() & {"recipe", "init", "output_dir"}:
        parser.error(f"{key} cannot stand in a recipe. Give it as a flag.")
    for key, section in sections.items():
        if not isinstance(section, dict):
            parser.error(f"{key} must hold settings of its own, such as `{key}: {{name: value}}`.")
        if key in ("xe", "rl"):
            sections[key] = parser.read_mapping(section)
            for stray in section.keys() - (_XE_FIELDS if key == "xe" else _GPC_FIELDS) - {"batch_size"}:
                parser.error(f"{stray} is not a training argument of the {key} stage. Move it to the top level.")
    return {**parser.read_mapping(recipe), **sections}

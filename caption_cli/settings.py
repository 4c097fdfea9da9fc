"""Merges the defaults, a recipe and the flags into the settings of one run."""

import logging
from dataclasses import dataclass, field
from typing import Any

from caption_cli.settings_parser import GPC_FIELDS, SCST_FIELDS, SECTIONS, XE_FIELDS, checked_recipe
from trainers import CaptionTrainingArguments

logger = logging.getLogger(__name__)

_DEFAULT_SEED: int = CaptionTrainingArguments.seed
GPC_ONLY = sorted(GPC_FIELDS - SCST_FIELDS)
_ONE_STAGE = {
    "xe_epochs": ("xe", "num_train_epochs"),
    "rl_epochs": ("rl", "num_train_epochs"),
    "rl_learning_rate": ("rl", "learning_rate"),
    **{
        name: ("xe", name)
        for name in ("learning_rate", "backbone_learning_rate", "num_train_epochs", "captions_per_example")
    },
    **{name: ("rl", name) for name in GPC_FIELDS - XE_FIELDS},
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
            elif name in XE_FIELDS or name == "batch_size":
                self._update_stages({name: value}, {name: value})
            elif name not in SECTIONS:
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
    recipe = checked_recipe(flags["recipe"]) if "recipe" in flags else {}
    model = flags.get("model") or recipe.get("model") or init_model or "lstm"
    settings = Settings()
    defaults = {"model": STOCK, "batch_size": 8} if model == STOCK else checked_recipe(model)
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

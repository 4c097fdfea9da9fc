"""Resolves a run's settings: what the user gave, over the defaults of its start or over what the run stored."""

import logging
from dataclasses import replace
from typing import Any

from datasets import DatasetDict

from caption_common.options import flag
from caption_metrics.rewards import require_facts
from captioner.runs.settings import BUNDLED, DEFAULT_RL, SECTIONS, STOCK, Layer, Settings, merged
from captioner.runs.starts import start_of
from captioner.runs.starts.base import PARTICULAR_SETTINGS
from captioner.runs.user_settings import GPC_FIELDS, SCST_FIELDS, UserSettings, asks_for_rl, in_sections
from captioner.runs.validation_inputs import lacks_references
from dataset_scripts.schema import attribute_names, has_stored_features
from modeling_captioning.backbones import portable_name
from modeling_captioning.configuration_captioning import merged_options
from trainers.arguments import LEAVE_ONE_OUT_SAMPLES
from trainers.rewards import split_reward

logger = logging.getLogger(__name__)
_GPC_ONLY = sorted(GPC_FIELDS - SCST_FIELDS)
_PIXELS_ONLY = ("backbone", "image_size", "resize", "num_frames", "motion", "train_backbone")
_PICTURES_ONLY = ("captions_per_image", "train_inputs", "validation_inputs", "folds", "skip_unusable", "train_backbone")
_HOLD_OUT_ONLY = ("validation_inputs", "metric_for_best_model", "keep_best_model", "eval_on_start")


def resolve_settings(given: UserSettings, base: Layer, data: DatasetDict, has_recipe: bool = False) -> Settings:
    """`base` is from `choose_start`, or is a stored run's. With `has_recipe` it holds one of our recipes already."""
    asked = in_sections(given.flags) if has_recipe else given.values
    values = merged(base, asked)
    values["objective"] = _objective(values.get("objective", Settings.objective), given, data)
    is_rl_named = given.values.get("objective", "xe") != "xe"
    if is_rl_named and values.get("init") not in (None, BUNDLED) and "num_train_epochs" not in given.values["xe"]:
        values = merged(values, {"xe": {"num_train_epochs": 0}})
    if not values.get("init"):
        options = merged_options([base.get("decoding", {}), asked["decoding"]])
        values["decoding"] = {name: options.get(name, value) for name, value in values["decoding"].items()}
    settings = Settings(**values)
    if reason := _against_folds(settings, given):
        if (settings.folds or 1) > 1:
            raise ValueError(f"--folds {settings.folds} cannot be honoured: {reason}. Leave one of them out.")
        settings = replace(settings, folds=1)
    _refuse_other_start(settings, base, given.flags)
    _refuse_unused_flags(settings, given.flags)
    _refuse_impossible_stages(settings, given.flags)
    start_of(settings).refuse_unsuited(settings, data)
    if metrics := split_reward(settings.rl.get("reward", "cider_d")).metrics:  # Now, and not after all of XE.
        require_facts(metrics, bool(attribute_names(data.get("train"))))
    if has_stored_features(data):
        return _without_pixels(settings, given.flags)
    if not settings.init and not settings.backbone:
        raise ValueError(
            "This recipe names no backbone. Give --backbone, such as a folder from `captioner convert-i3d`, or "
            "--features."
        )
    return settings


def _objective(usual: str, given: UserSettings, data: DatasetDict) -> Any:
    if "train" in data and lacks_references(data["train"], data.get("uncaptioned")):
        if asks_for_rl(given.flags) or given.flags.get("objective", "xe") != "xe":
            raise ValueError(
                "RL needs people's captions as references, and nearly all of these are a model's. Leave RL out."
            )
        return "xe"
    if "objective" in given.values:
        return usual
    # A setting that only one objective has names that objective.
    if "baseline" in given.values["rl"]:
        return "scst"
    if given.values["rl"].keys() & _GPC_ONLY:
        return "gpc"
    if usual == "xe" and not asks_for_rl(given.recipe | given.flags):
        return "xe"
    # GPC compares with other inputs' captions, which a reward of functions alone may neither have nor score low.
    if not split_reward(given.values["rl"].get("reward", "cider_d")).metrics:
        return "rloo"
    return DEFAULT_RL if usual == "xe" else usual


def default_samples(given: UserSettings) -> Layer:
    """For a new run. An objective that the user names has its own number, which for GPC is the paper's one."""
    is_named = "objective" in given.values or given.values["rl"].keys() & {"baseline", *_GPC_ONLY}
    return {} if is_named else {"rl": {"num_samples": LEAVE_ONE_OUT_SAMPLES}}


def _against_folds(settings: Settings, given: UserSettings) -> str | None:
    arguments = given.values["xe"]
    if named := [name for name in _HOLD_OUT_ONLY if name in arguments or name in given.values]:
        return f"{flag(named[0])} is for a single set of validation inputs"
    if arguments.get("eval_strategy", "steps") != "steps":
        return "folds are compared step by step, and --eval-strategy is not steps"
    if "checkpoint" in arguments.get("hub_strategy", ""):
        return "--hub-strategy pushes the checkpoints of a single training"
    return None if "xe" in settings.stages else "folds choose the length of XE, and this run has none"


def _refuse_other_start(settings: Settings, base: Layer, flags: Layer) -> None:
    if not settings.init or not base.get("init"):  # A stored run with another start names that difference itself.
        return
    if settings.model != base["model"]:
        kind = "a model of transformers" if base["model"] == STOCK else f"a model of the architecture {base['model']}"
        raise ValueError(
            f"--init {settings.init} is {kind}, not {settings.model}. Leave out --init, --model or --recipe."
        )
    # New words need the backbone's text tower. If that is a local folder, --backbone says where.
    if "backbone" in flags and portable_name(flags["backbone"]) != base.get("backbone"):
        raise ValueError("--backbone would have no effect: --init brings its own backbone. Leave it out.")


def _refuse_unused_flags(settings: Settings, flags: Layer) -> None:
    accepted = start_of(settings).accepts(settings)
    unused = [
        *((name not in accepted, [name], reason) for name, reason in PARTICULAR_SETTINGS.items()),
        (settings.tokenizer != "word", ["keep_style"], "this model writes text as it is"),
        (bool(settings.likely_words and settings.train_backbone), ["likely_words"], "it needs a frozen backbone"),
        (bool(settings.likely_words) and "xe" not in settings.stages, ["likely_words"], "it needs an XE stage"),
        (bool(settings.init) and not settings.has_supervised_stage, ["min_count"], "RL alone learns no new word"),
        (settings.init in (None, BUNDLED), ["forget"], "it needs a model of your own as --init"),
        (settings.objective != "scst", ["baseline"], "it needs --objective scst"),
        (settings.objective != "gpc", _GPC_ONLY, "it needs --objective gpc"),
        (settings.syntax is False, ["tag_file"], "--no-syntax switches the tags off"),
        (settings.objects != "detector", ["detector"], "it needs --objects detector"),
        (settings.sentences == "alone", _PICTURES_ONLY, "it needs pictures, from --data"),
        (not settings.sentences, ["text"], "that section needs --texts"),
        (settings.uncaptioned == 0, ["teacher"], "--uncaptioned 0 leaves it nothing to label"),
        ("xe" not in settings.stages, ["teacher"], "only XE learns from a model's captions"),
        ("xe" not in settings.stages and bool(settings.uncaptioned), ["uncaptioned"], "it needs an XE stage"),
        (not settings.teacher, ["teacher_options"], "it needs --teacher"),
        (True, ["reward_weights"], "it needs reward_funcs; in --reward, write a weight as in 0.5*bleu_4"),
        (True, ["resume_from_checkpoint"], "running the same command again resumes by itself"),
    ]
    for applies, names, reason in unused:
        if applies and (name := next((name for name in names if name in flags), None)):
            raise ValueError(f"{flag(name)} would have no effect: {reason}. Leave it out.")
    if flags.get("do_train") is False or flags.get("do_eval") is False or flags.get("do_predict"):
        raise ValueError(
            "This command always trains, and never predicts. Leave out --do-train, --do-eval and --do-predict, and "
            "see --eval-strategy and `captioner evaluate`."
        )


def _refuse_impossible_stages(settings: Settings, flags: Layer) -> None:
    if settings.sentences == "alone" and (asks_for_rl(flags) or flags.get("objective", "xe") != "xe"):
        raise ValueError("RL needs captioned pictures, and there are only --texts. Add --data, or leave RL out.")
    if "rloo" in settings.stages and settings.rl.get("num_samples") == 1:
        raise ValueError(
            "RLOO compares an input's samples with each other, so --num-samples must be 2 or more. To train on one, "
            "choose --objective gpc or scst."
        )
    if "learning_rate" in flags and not settings.has_supervised_stage:
        logger.warning("--learning-rate is XE's, and this run has no XE stage. RL takes --rl-learning-rate.")
    if not settings.stages:
        raise ValueError("With these epochs, nothing would be trained. Raise --xe-epochs or --rl-epochs.")


def _without_pixels(settings: Settings, flags: Layer) -> Settings:
    """With stored features, flags for pixels are refused, and the settings of a start or a recipe are left out."""
    for name in (*_PIXELS_ONLY, "backbone_learning_rate"):
        if flags.get(name):
            raise ValueError(f"{flag(name)} would have no effect: stored features need no backbone. Leave it out.")
    if settings.objects == "detector":
        raise ValueError("--objects detector needs pictures. With stored features, use --objects labels or nouns.")
    unused = ("backbone_learning_rate", "pool_stages")
    sections = {name: {k: v for k, v in getattr(settings, name).items() if k not in unused} for name in SECTIONS}
    changes: Layer = dict.fromkeys(_PIXELS_ONLY) | sections
    return replace(settings, **changes)

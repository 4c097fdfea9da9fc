"""The settings of a run. Each field is also a flag, a keyword and a key of a recipe."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from caption_common.options import option

# What `Settings.model` is for a model of transformers.
STOCK = "stock"
BUNDLED = "bundled"
VLM = "vlm"
DEFAULT_RL = "gpc"
SECTIONS = ("architecture", "decoding", "text", "xe", "rl")
RECIPES = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.yaml"))}

# Some of the settings, as the fields of `Settings` hold them.
Layer = dict[str, Any]

_what = partial(option, group="what to train", least=1)
_pace = partial(option, None, group="how long and how fast", least=0)
_input = partial(option, group="text and pixels (default: the starting model's, or to suit a new one)", least=1)
_stock = partial(
    option,
    None,
    group="fine-tuning a model of transformers, given by --init; vlm takes --prompt and --lora-rank",
    least=1,
)
_labels = partial(option, None, group="pictures with no caption")
_task = partial(option, group="MLAIC's extra tasks")


@dataclass(frozen=True)
class Settings:
    """Everything that shapes a run, with no default left to look up.

    `xe` and `rl` hold each stage's training arguments. Beside those stand its global `batch_size`, and the
    `fewest_steps` for which a small data set gets more epochs, up to `most_epochs`. `text` holds the arguments in which
    the stage on sentences alone differs from XE.
    """

    model: str = _what(
        "lstm",
        "vlm, or a new lstm, mlaic or transformer (default: SmolVLM or the bundled model, to suit the data)",
        "NAME",
    )
    objective: Literal["xe", "rloo", "scst", "gpc"] = _what(
        DEFAULT_RL,
        "what follows XE (default: gpc with 4 samples, but nothing from SmolVLM, for a form, or with under 100 inputs)",
    )
    backbone: str | None = _what(
        None, "train a new model on this vision model (default: microsoft/resnet-50); for vlm, another SmolVLM", "ID"
    )
    init: str | None = _what(
        None, "`bundled`, or a captioner of ours or of transformers; with an RL --objective, XE is skipped", "MODEL"
    )
    forget: bool = _what(False, "go on from --init without the data that it has learnt, whose skill may be lost")
    captions_per_image: int | None = _what(None, "keep K captions of each training input", "K")
    train_inputs: int | None = _what(None, "keep N training inputs, chosen by the seed", "N")
    validation_inputs: int | None = _what(None, "validate on N inputs, the same for every seed", "N")
    folds: int | None = _what(
        None,
        "cross-validate; 1 holds a tenth out (default: 4 for XE on few inputs from a pretrained start, else 1)",
        "N",
    )
    likely_words: bool | None = _what(
        None,
        "a classifier tells the decoder which words an input calls for (default: unless you name a new model, or one"
        " of transformers that is no chat model)",
    )
    skip_unusable: bool = _what(False, "leave out files that cannot be read", negatable=True)

    uncaptioned: int | None = _labels("use N (default: 1,000; SmolVLM 0; a teacher all)", "N", least=0)
    teacher: str | None = _labels("a captioner that labels them (default: the model itself)", "MODEL")
    teacher_options: dict[str, Any] | None = _labels("flags of `caption` for it, as '{max_new_tokens: 30}'", "YAML")

    tokenizer: Literal["word", "subword"] = _input("word", "subword keeps case and punctuation, and needs a new model")
    keep_style: bool = _input(
        False, "keep the captions' case and punctuation (default: unless you name a model)", negatable=True
    )
    min_count: int | None = _input(None, "rarer words are spelt, or without --keep-style not learnt", "N")
    max_caption_length: int | None = _input(None, "in tokens", "N")
    image_size: int | None = _input(None, "the side to which an input is scaled", "PIXELS")
    resize: Literal["square", "longest_side"] | None = _input(None, "stretch each input, or keep its shape")
    num_frames: int | None = _input(None, "frames of a clip", "N")
    motion: bool | None = _input(None, "see what moves, and which way (default: for clips, unless you name a model)")
    train_backbone: bool | None = _input(None, "fine-tune it (default: only MLAIC on a GPU)")

    prompt: str | None = _stock("the request to a chat model, or words that each caption follows", "TEXT")
    image_processor: dict[str, Any] | None = _stock("its settings, such as '{do_image_splitting: false}'", "YAML")
    lora_rank: int | None = _stock("train LoRA adapters of this rank", "N")
    merge_lora: bool | None = _stock("save the whole model, or only the adapters")
    frozen_weights: Literal["float32", "bfloat16", "4bit"] | None = _stock("the weights beneath LoRA's adapters")
    attn_implementation: str | None = _stock("as in transformers, such as eager or flash_attention_2", "NAME")

    objects: Literal["auto", "labels", "nouns", "detector", "none"] = _task("auto", "where object labels come from")
    object_synonyms: int = _task(0, "further words that the gate favours for a category (default: 8)", "N", least=0)
    detector: str | None = _task(None, "the model for --objects detector (default: facebook/detr-resnet-50)", "ID")
    syntax: bool | None = _task(None, "learn CCG supertags (default: for English)")
    tag_file: str | None = _task(None, "a parser's supertags (default: tag with the bundled model)", "FILE")

    architecture: Layer = field(default_factory=dict)
    decoding: Layer = field(default_factory=dict)
    text: Layer = field(default_factory=dict)
    xe: Layer = field(default_factory=dict)
    rl: Layer = field(default_factory=dict)
    sentences: Literal["alone", "first"] | None = None  # Whether --texts is given, and pictures are too.
    trained_folds: int | None = None  # Of the usual four, if so many validate enough inputs.
    # False in a run that release 0.1 began, whose checkpoints fit only the splits that it began with.
    tracks_inputs: bool = True
    checks_facts: bool = True  # False in a run that began before facts helped to choose the weights.

    @property
    def seed(self) -> int:
        return self.xe["seed"]

    def arguments(self, objective: str) -> Layer:
        """A stage's training arguments."""
        if objective == "text":
            return merged({"xe": self.xe}, {"xe": self.text})["xe"]
        return dict(self.xe if objective == "xe" else self.rl)

    @property
    def has_supervised_stage(self) -> bool:
        return bool({"text", "xe"} & set(self.stages))

    @property
    def stages(self) -> list[str]:
        """The objectives that run, in order."""
        if self.sentences == "alone":
            return ["text"]
        stages = ["text"] if self.sentences else []
        if self.xe["num_train_epochs"] != 0:
            stages.append("xe")
        if self.objective != "xe" and self.rl["num_train_epochs"] != 0:
            stages.append(self.objective)
        return stages


@dataclass
class Shortcuts:
    """Options that stand for other settings."""

    recipe: str | None = _what(None, f"settings from a YAML file, or one of {', '.join(RECIPES)}", "NAME|FILE")
    xe_epochs: float | None = _pace("passes over the captions (default: from the data's size)", "N")
    rl_epochs: float | None = _pace("passes over the inputs (default: from the data's size)", "N")
    batch_size: int | None = _pace("examples in a step, over all devices and accumulation", "N", least=1)
    rl_learning_rate: float | None = _pace("of the RL stage; --learning-rate is XE's", "RATE")


# Giving the first drops the others, which would overrule it.
_REPLACED_BY = {
    "batch_size": ("per_device_train_batch_size",),
    "per_device_train_batch_size": ("batch_size",),
    "num_train_epochs": ("fewest_steps", "most_epochs"),
}


def merged(*layers: Layer) -> Layer:
    """A later layer wins, setting by setting, also inside the sections."""
    values: Layer = {section: {} for section in SECTIONS}
    for layer in layers:
        for name, value in layer.items():
            if name in SECTIONS:
                replaced = {other for given in value for other in _REPLACED_BY.get(given, ())}
                value = {key: kept for key, kept in values[name].items() if key not in replaced} | value
            values[name] = value
    return values

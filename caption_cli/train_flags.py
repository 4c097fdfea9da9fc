"""The flags of `captioner train` that are not `TrainingArguments`. A recipe takes the same names."""

import argparse
from collections.abc import Callable
from typing import Any

import yaml

from caption_cli.recipe import recipe_names


def add_setting_flags(parser: argparse.ArgumentParser, hidden: tuple[str, ...] = ()) -> None:
    def group(title: str) -> Callable[..., None]:
        arguments = parser.add_argument_group(title)

        def add(flag: str, **options: Any) -> None:
            action = arguments.add_argument(flag, default=argparse.SUPPRESS, **options)
            action.help = argparse.SUPPRESS if action.dest in hidden else action.help

        return add

    add = group("what to train")
    add("--model", choices=["lstm", "mlaic"], help="the architecture (default: lstm)")
    add("--objective", choices=["xe", "scst", "gpc"], help="what follows the XE warm-up, if anything (default: gpc)")
    add("--backbone", metavar="ID", help="a transformers vision model or folder (default: microsoft/resnet-50)")
    add("--init", metavar="MODEL", help="go on from a captioner of ours or of transformers; RL then skips XE")
    add("--recipe", metavar="NAME|FILE", help=f"settings from a YAML file, or one of {', '.join(recipe_names())}")
    add("--captions-per-image", type=positive_count, metavar="K", help="keep K captions of each training input")
    add("--train-inputs", type=positive_count, metavar="N", help="keep N training inputs, chosen by the seed")
    add("--validation-inputs", type=positive_count, metavar="N", help="validate on N inputs, the same for every seed")
    add("--skip-unusable", action=argparse.BooleanOptionalAction, help="leave out files that cannot be read")

    add = group("how long and how fast")
    add("--xe-epochs", type=_amount, metavar="N", help="passes over the captions (default: from the data's size)")
    add("--rl-epochs", type=_amount, metavar="N", help="passes over the inputs (default: from the data's size)")
    add("--batch-size", type=positive_count, metavar="N", help="examples in a step, over all devices and accumulation")
    add("--rl-learning-rate", type=_amount, metavar="RATE", help="of SCST and GPC; --learning-rate is XE's")

    add = group("text and pixels")
    add("--tokenizer", choices=["word", "subword"], help="subword keeps case and punctuation (default: word)")
    add("--min-count", type=positive_count, metavar="N", help="rarer words are unknown (default: from the data)")
    add("--max-caption-length", type=positive_count, metavar="N", help="in tokens (default: from the data)")
    add("--image-size", type=positive_count, metavar="PIXELS", help="default: the backbone's")
    add("--resize", choices=["square", "longest_side"], help="stretch each input, or keep its shape")
    add("--num-frames", type=positive_count, metavar="N", help="frames of a clip (default: 8, or a video backbone's)")
    add("--train-backbone", action=argparse.BooleanOptionalAction, help="fine-tune it (default: only MLAIC on a GPU)")

    add = group("fine-tuning a model of transformers, given by --init")
    add("--prompt", metavar="TEXT", help="the request to a chat model, or words that each caption follows")
    add("--image-processor", type=mapping, metavar="YAML", help="its settings, such as '{do_image_splitting: false}'")
    add("--lora-rank", type=positive_count, metavar="N", help="train LoRA adapters of this rank (needs peft)")
    add("--merge-lora", action=argparse.BooleanOptionalAction, help="save the whole model, or only the adapters")

    add = group("MLAIC's extra tasks")
    add(
        "--objects",
        choices=["auto", "labels", "nouns", "detector", "none"],
        help="where object labels come from (default: the data's labels, if it has any)",
    )
    add("--detector", metavar="ID", help="the model for --objects detector (default: facebook/detr-resnet-50)")
    add("--syntax", action=argparse.BooleanOptionalAction, help="learn CCG supertags (default: for English)")
    add("--tag-file", metavar="FILE", help="a parser's supertags (default: tag with the bundled model)")


def positive_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of 1 or more")
    return int(text)


def mapping(text: str) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(text)
    except yaml.YAMLError:
        settings = None
    if not isinstance(settings, dict):
        raise argparse.ArgumentTypeError(f"{text} is not a set of settings, such as '{{do_image_splitting: false}}'")
    return {str(name): value for name, value in settings.items()}


def _amount(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = -1
    if not 0 <= value < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a number of 0 or more")
    return value

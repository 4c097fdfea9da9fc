"""The flags of `captioner train` that are not `TrainingArguments`. A recipe takes the same names."""

import argparse
from functools import partial

from caption_cli.recipe import recipe_names


def add_setting_flags(parser: argparse.ArgumentParser) -> None:
    def group(title: str) -> partial[argparse.Action]:
        return partial(parser.add_argument_group(title).add_argument, default=argparse.SUPPRESS)

    add = group("what to train")
    add("--model", choices=["lstm", "mlaic"], help="the architecture (default: lstm)")
    add("--objective", choices=["xe", "scst", "gpc"], help="what follows the XE warm-up, if anything (default: gpc)")
    add("--backbone", metavar="ID", help="a transformers vision model or folder (default: microsoft/resnet-50)")
    add("--init", metavar="MODEL", help="go on from this captioner; before RL, XE is then skipped")
    add("--recipe", metavar="NAME|FILE", help=f"settings from a YAML file, or one of {', '.join(recipe_names())}")
    add("--captions-per-image", type=_count, metavar="K", help="keep K captions of each training input")
    add("--skip-unusable", action=argparse.BooleanOptionalAction, help="leave out files that cannot be read")

    add = group("how long and how fast")
    add("--xe-epochs", type=_amount, metavar="N", help="passes over the captions (default: from the data's size)")
    add("--rl-epochs", type=_amount, metavar="N", help="passes over the inputs (default: from the data's size)")
    add("--batch-size", type=_count, metavar="N", help="examples in a step, over all devices and accumulation")
    add("--rl-learning-rate", type=_amount, metavar="RATE", help="of SCST and GPC; --learning-rate is XE's")

    add = group("text and pixels")
    add("--tokenizer", choices=["word", "subword"], help="subword keeps case and punctuation (default: word)")
    add("--min-count", type=_count, metavar="N", help="rarer words are unknown (default: from the data)")
    add("--max-caption-length", type=_count, metavar="N", help="in tokens (default: from the data)")
    add("--image-size", type=_count, metavar="PIXELS", help="default: the backbone's")
    add("--resize", choices=["square", "longest_side"], help="stretch each input, or keep its shape")
    add("--num-frames", type=_count, metavar="N", help="frames of a clip (default: 8, or a video backbone's)")
    add("--train-backbone", action=argparse.BooleanOptionalAction, help="fine-tune it (default: only MLAIC on a GPU)")

    add = group("MLAIC's extra tasks")
    add(
        "--objects",
        choices=["auto", "labels", "nouns", "detector", "none"],
        help="where object labels come from (default: the data's labels, if it has any)",
    )
    add("--detector", metavar="ID", help="the model for --objects detector (default: facebook/detr-resnet-50)")
    add("--syntax", action=argparse.BooleanOptionalAction, help="learn CCG supertags (default: for English)")
    add("--tag-file", metavar="FILE", help="a parser's supertags (default: tag with the bundled model)")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of 1 or more")
    return int(text)


def _amount(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = -1
    if not 0 <= value < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a number of 0 or more")
    return value

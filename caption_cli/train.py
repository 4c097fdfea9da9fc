"""`captioner train`: XE, then RL, from a data set to a model folder."""

import argparse
import shlex
import sys

from caption_cli.flags import add_data_flags, add_flags, data_flags, keywords, shorten_help
from caption_common.messages import printable
from captioner.runs.settings import Settings, Shortcuts
from captioner.training import TrainOptions, train

_USUAL_OPTIONS = (
    *("media", "file_column", "caption_column", "context_column", "group_column"),
    *("init", "model", "objective", "recipe", "captions_per_image", "train_inputs", "skip_unusable"),
    *("xe_epochs", "batch_size", "verbose", "public"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_flags(parser, required=False)
    parser.add_argument("--texts", metavar="FILE", help="sentences that have no pictures, one on each line")
    parser.add_argument("--output-dir", required=True, metavar="FOLDER", help="becomes the model folder")
    add_flags(parser, Settings, Shortcuts, TrainOptions)
    shorten_help(parser, _USUAL_OPTIONS)
    parser.epilog = (
        "Any flag of transformers.TrainingArguments works too, such as --learning-rate, --seed, --bf16, --report-to "
        "and --push-to-hub, as do --reward, --share-reward, --num-samples, --baseline, --kl-weight, --m-l, --m-m, "
        "--m-h and --backbone-learning-rate. Run the same command again to resume."
    )
    parser.set_defaults(trainer_flags=[])


def run(args: argparse.Namespace) -> int:
    if result := train(**keywords(args)):
        print(result)
        model = shlex.quote(result["model"])
        lines = [f"The model is in {model}. Next:"]
        lines.append(f"  captioner caption --model {model} {data_flags(args, 'features') or 'PATH...'}")
        if args.data and getattr(args, "teacher", None) and not any(result["validation"].values()):
            lines.append(f"  captioner evaluate --model {model} --data CAPTIONED-PICTURES")
        elif args.data:
            skipping = " --skip-unusable" if getattr(args, "skip_unusable", False) else ""
            lines.append(f"  captioner evaluate --model {model} {data_flags(args)}{skipping}")
        print("", *map(printable, lines), sep="\n", file=sys.stderr)
    return 0

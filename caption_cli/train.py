"""`captioner train`: XE, then SCST or GPC, from a data set to a model folder."""

import argparse
import shlex
import sys

from caption_cli.flags import add_data_flags, add_flags, keywords
from captioner.runs.settings import Settings, Shortcuts
from captioner.training import train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_flags(parser, required=False)
    parser.add_argument("--texts", metavar="FILE", help="sentences that have no pictures, one on each line")
    parser.add_argument("--output-dir", required=True, metavar="FOLDER", help="becomes the model folder")
    add_flags(parser, Settings, Shortcuts)
    parser.epilog = (
        "Any flag of transformers.TrainingArguments works too, such as --learning-rate, --seed, --bf16, --report-to "
        "and --push-to-hub, as do --reward, --num-samples, --baseline, --kl-weight, --m-l, --m-m, --m-h and "
        "--backbone-learning-rate. Run the same command again to resume."
    )
    parser.set_defaults(trainer_flags=[])


def run(args: argparse.Namespace) -> int:
    if result := train(**keywords(args)):
        print(result)
        model = shlex.quote(result["model"])
        features = "".join(f" --features {shlex.quote(path)}" for path in getattr(args, "features", []))
        print(f"\nThe model is in {model}. Next:", file=sys.stderr)
        print(f"  captioner caption --model {model}{features or ' PATH...'}", file=sys.stderr)
        if args.data:
            print(f"  captioner evaluate --model {model} --data {shlex.quote(args.data)}{features}", file=sys.stderr)
    return 0

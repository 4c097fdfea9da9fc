"""`captioner train`: XE, then SCST or GPC, from a data set to a model folder."""

import argparse
import shlex
import sys
from pathlib import Path
from typing import Any

from caption_cli.data_arguments import add_data_arguments, data_options
from caption_cli.model_arguments import quiet_transformers
from caption_cli.train_flags import add_setting_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("--output-dir", required=True, type=Path, metavar="FOLDER", help="becomes the model folder")
    add_setting_flags(parser)
    parser.epilog = (
        "Any flag of transformers.TrainingArguments works too, such as --learning-rate, --seed, --bf16, --report-to "
        "and --push-to-hub, as do --reward, --num-samples, --baseline, --kl-weight, --m-l, --m-m, --m-h and "
        "--backbone-learning-rate. Run the same command again to resume."
    )
    parser.set_defaults(trainer_flags=[])


def run(args: argparse.Namespace) -> int:
    from caption_cli.run import train
    from caption_cli.settings_parser import given_flags

    quiet_transformers()
    record = train(args.data, data_options(args), args.output_dir, given_flags(args))
    if record is not None:
        print(validation_table(record))
        model = shlex.quote(str(args.output_dir))
        print(f"\nThe model is in {model}. Next:\n  captioner caption --model {model} PATH...", file=sys.stderr)
        print(f"  captioner evaluate --model {model} --data {shlex.quote(args.data)}", file=sys.stderr)
    return 0


def validation_table(record: dict[str, Any]) -> str:
    lines = [f"{'validation':<10} {'CIDEr-D':>8} {'BLEU-4':>8} {'ROUGE-L':>8}  step kept"]
    for stage in record["stages"]:
        if kept := stage["validation"]:
            scores = " ".join(f"{kept['metrics'][name]:8.1f}" for name in ("cider_d", "bleu_4", "rouge_l"))
            lines.append(f"{stage['objective'].upper():<10} {scores}  {kept['step']} of {stage['steps']}")
            lines[-1] += "" if kept["step"] else " (no later step did better)"
    lines.append(f"decoding: {record['model']['decoding']}")
    if skipped := [f"{count} in {split}" for split, count in record["run"]["skipped"].items() if count]:
        lines.append(f"unusable files skipped: {', '.join(skipped)}")
    return "\n".join(lines)

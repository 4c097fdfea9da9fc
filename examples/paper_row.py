"""What the scripts for the papers' tables share: estimate the time of one row, train it on all GPUs, and score it."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch


def parser_for(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description,
        epilog="Any other flag goes to `captioner train`, and so departs from the paper.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("data")
    parser.add_argument("--output-dir", type=Path, required=True)
    parser.add_argument("--gpus", type=int, default=torch.cuda.device_count(), help="default: all")
    parser.add_argument("--estimate", action="store_true", help="say how long it would take, and stop")
    return parser


def captioner(*words: object, gpus: int = 0) -> str:
    """Runs a command, and returns its results. Its progress goes to the terminal."""
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", gpus] if gpus > 1 else []
    command = [sys.executable, *launcher, "-m", "caption_cli", *words]
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def run_row(args: argparse.Namespace, flags: list[str], captions: str, paper: dict[str, float]) -> None:
    """`paper` has the paper's CIDEr for each objective. A run with RL also keeps its XE model, which is scored too."""
    data, objectives = ["--data", args.data], dict.fromkeys(["xe", args.objective])
    one_row = ["--captions", captions, "--objectives", *objectives, "--seeds", 1, "--trials", 1, "--estimate"]
    print(captioner("study", *data, *flags, *one_row, "--output-dir", f"{args.output_dir}-estimate"), end="")
    if args.gpus > 1:
        print(f"{args.gpus} GPUs share each batch, and so are at best {args.gpus} times as fast.")
    if args.estimate:
        return

    row = ["--objective", args.objective, *([] if captions == "all" else ["--captions-per-image", captions])]
    captioner("train", *data, *flags, *row, "--output-dir", args.output_dir, gpus=args.gpus)
    for objective in objectives:
        model = args.output_dir if objective == args.objective else args.output_dir / "xe"
        scoring = ["--split", "test", "--metrics", "cider_d", "--json", *{"--skip-unusable"} & set(flags)]
        scores = json.loads(captioner("evaluate", *data, "--model", model, *scoring))
        print(f"{objective.upper()}: CIDEr-D {scores['cider_d']:.1f}. The paper has {paper[objective]}.")

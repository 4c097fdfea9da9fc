"""`captioner caption`: prints each caption as soon as it is known."""

import argparse
import sys

from tqdm import tqdm

from caption_cli.flags import add_flags, keywords
from captioner.captioning import CaptionOptions, caption, lines_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="a picture, clip, folder or URL; with --features, an id"
    )
    add_flags(parser, CaptionOptions)


def run(args: argparse.Namespace) -> int:
    def show(record: dict) -> None:
        tqdm.write(lines_of(record, as_json="json" in args))
        sys.stdout.flush()

    is_silent = "json" not in args and ("output" in args or "sidecar" in args)
    caption(**keywords(args) | {"paths": args.paths or None}, on_caption=None if is_silent else show)
    return 0

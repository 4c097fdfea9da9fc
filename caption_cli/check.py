"""`captioner check`: what a data set holds, and all that would stop it from training."""

import argparse

from caption_cli.flags import add_data_flags, add_flags, keywords
from captioner.checking import CheckOptions, check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_flags(parser)
    add_flags(parser, CheckOptions)


def run(args: argparse.Namespace) -> int:
    print(result := check(**keywords(args)))
    return 2 if result["problems"] else 0

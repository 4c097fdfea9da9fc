"""`captioner evaluate`: captions a split of a data set, and scores the captions."""

import argparse

from caption_cli.flags import add_data_flags, add_flags, keywords
from captioner.evaluation import EvaluateOptions, evaluate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_flags(parser)
    add_flags(parser, EvaluateOptions)


def run(args: argparse.Namespace) -> int:
    if result := evaluate(**keywords(args)):
        print(result)
    return 0

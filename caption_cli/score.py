"""`captioner score`: scores a file of predictions."""

import argparse

from caption_cli.flags import add_data_flags, add_flags, keywords
from captioner.predictions.score_file import ScoreOptions, score_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_flags(parser, "--references")
    add_flags(parser, ScoreOptions)


def run(args: argparse.Namespace) -> int:
    print(score_file(**keywords(args)))
    return 0

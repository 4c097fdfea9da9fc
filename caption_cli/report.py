"""`captioner report`: turns a study or a single run into one page."""

import argparse

from caption_cli.flags import add_data_flags, add_flags, keywords
from captioner.reporting import ReportOptions, report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="FOLDER", help="what `captioner study` or `captioner train` wrote")
    add_flags(parser, ReportOptions)
    add_data_flags(parser, required=False)


def run(args: argparse.Namespace) -> int:
    print(report(**keywords(args)))
    return 0

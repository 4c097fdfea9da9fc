"""`captioner review`: a local page for writing and correcting captions."""

import argparse
import sys

from caption_cli.flags import add_data_flags, add_flags, data_flags, keywords
from caption_common.messages import printable
from caption_common.options import options_of, take_all
from captioner.web.options import ReviewOptions
from dataset_scripts.readers.items import ReadOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_flags(parser)
    add_flags(parser, ReviewOptions, hidden=("batch_size",))


def run(args: argparse.Namespace) -> int:
    given = keywords(args)
    sources, (read_options, own) = given.pop("data"), take_all(given, ReadOptions, ReviewOptions)
    from captioner.web.reviewing import review

    flags = data_flags(args, *options_of(ReadOptions))
    if command := review(sources, read_options, flags, ReviewOptions(**own), lambda url: print(url, flush=True)):
        print("", "To train on the result:", f"  {printable(command)}", sep="\n", file=sys.stderr)
    return 0

"""`captioner study`: a grid of captions per input, objectives and seeds."""

import argparse
import shlex
import sys

from caption_cli.flags import add_data_flags, add_flags, keywords, shorten_help
from caption_common.options import options_of
from captioner.calls import PartlyFailedError
from captioner.runs.settings import Settings, Shortcuts
from captioner.studying import SET_BY_GRID, StudyOptions, study


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_flags(parser)
    parser.add_argument("--output-dir", required=True, metavar="FOLDER", help="holds every run")
    add_flags(parser, StudyOptions, Settings, Shortcuts, hidden=(*SET_BY_GRID, "folds"))
    shorten_help(parser, [*options_of(StudyOptions), "init", "model", "recipe"])
    parser.epilog = (
        "The other flags of `captioner train` work too, and apply to every cell. Run the same command again to "
        "resume, or at the same time to share the work. Name more seeds, objectives or ablations to add cells."
    )
    parser.set_defaults(trainer_flags=[])


def run(args: argparse.Namespace) -> int:
    try:
        print(study(**keywords(args)))
    except PartlyFailedError as error:
        print(error.result)
        raise
    if "estimate" not in args:
        print(f"\nNext:\n  captioner report {shlex.quote(args.output_dir)}", file=sys.stderr)
    return 0

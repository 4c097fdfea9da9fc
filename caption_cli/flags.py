"""Makes flags from options. They pass their text on unread, so a command and its Python call check it alike."""

import argparse
import shlex
from collections.abc import Collection
from typing import Any, Literal, get_args, get_origin

from caption_common.options import OnOrOff, flag, help_of, kind_of, options_of
from dataset_scripts.readers.items import ReadOptions


def add_flags(parser: argparse.ArgumentParser, *classes: type, hidden: tuple[str, ...] = ()) -> None:
    groups: dict[str | None, Any] = {None: parser}
    for name, entry in options_of(*classes).items():
        (kind, takes_several), title = kind_of(entry), entry.metadata.get("group")
        details = {"metavar": entry.metadata["metavar"], "action": entry.metadata.get("action")}
        if kind is bool:
            negatable = entry.default is None or entry.metadata.get("negatable")
            details = {"action": OnOrOff if negatable else "store_true"}
        elif get_origin(kind) is Literal:
            details["metavar"] = "{" + ",".join(get_args(kind)) + "}"
        if takes_several and not details["action"]:
            details["nargs"] = "+"
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        description = argparse.SUPPRESS if name in hidden else help_of(entry)
        groups[title].add_argument(flag(name), default=argparse.SUPPRESS, help=description, **details)


def add_data_flags(parser: argparse.ArgumentParser, name: str = "--data", required: bool = True) -> None:
    description = "a folder, an annotation file or a Hub id; several are joined"
    parser.add_argument(name, required=required, metavar="SOURCE", action="append", help=description)
    add_flags(parser, ReadOptions)


def shorten_help(parser: argparse.ArgumentParser, shown: Collection[str]) -> None:
    """`--help` then lists only these options, and `--help-all` all of them."""

    class ShortFormatter(argparse.HelpFormatter):
        def add_argument(self, action: argparse.Action) -> None:
            if action.dest in (*shown, "data", "output_dir", "help_all"):
                super().add_argument(action)

    parser.usage, parser.formatter_class = "%(prog)s --data SOURCE --output-dir FOLDER [flags]", ShortFormatter
    parser.add_argument("--help-all", action=_HelpAll, nargs=0, default=argparse.SUPPRESS, help="list every flag")


class _HelpAll(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        parser.formatter_class = argparse.HelpFormatter
        parser.print_help()
        parser.exit()


def data_flags(args: argparse.Namespace, *names: str) -> str:
    """Those that were given, ready to be pasted into another command."""
    words: list[str] = []
    for name in names or ("data", *options_of(ReadOptions)):
        given = getattr(args, name, None)
        for value in given if isinstance(given, list) else [] if given is None else [given]:
            if isinstance(value, bool):
                words += [flag(name)] * value
                continue
            words += [f"{flag(name)}={value}"] if value.startswith("-") else [flag(name), value]
    return shlex.join(words)


def keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given. Those that the command's own parser did not know are training arguments."""
    given = {name: value for name, value in vars(args).items() if name not in ("run", "trainer_flags")}
    if "trainer_flags" not in args:
        return given
    from captioner.runs.training_arguments import read_flags

    return read_flags(args.trainer_flags) | given

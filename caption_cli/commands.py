"""The commands that wrap a call: flags in, one call, results out.

Each `NAME_command` adds its flags to a parser, and returns what runs it. It imports what it needs itself, so that no
command waits for another's libraries. Flags pass their text on unread, so a command and its call check it alike.
"""

import argparse
import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from caption_common.messages import printable, printable_lines
from caption_common.options import OnOrOff, flag, help_of, kind_of, options_of, take, take_all
from dataset_scripts.readers.items import ReadOptions

Run = Callable[[Namespace], int | None]  # It gives the exit status, unless that is 0.

_USUAL_TRAIN_OPTIONS = (
    *("media", "file_column", "caption_column", "context_column", "group_column"),
    *("init", "model", "objective", "recipe", "captions_per_image", "train_inputs", "skip_unusable"),
    *("xe_epochs", "batch_size", "verbose", "public"),
)


def train_command(parser: ArgumentParser) -> Run:
    from captioner.runs.settings import Settings, Shortcuts
    from captioner.training import TrainOptions, train

    add_data_flags(parser, required=False)
    parser.add_argument("--texts", metavar="FILE", help="sentences that have no pictures, one on each line")
    parser.add_argument("--output-dir", required=True, metavar="FOLDER", help="becomes the model folder")
    add_flags(parser, Settings, Shortcuts, TrainOptions)
    _shorten_help(parser, _USUAL_TRAIN_OPTIONS)
    parser.epilog = (
        "Any flag of transformers.TrainingArguments works too, such as --learning-rate, --seed, --bf16, --report-to "
        "and --push-to-hub, as do --reward, --share-reward, --num-samples, --baseline, --kl-weight, --m-l, --m-m, "
        "--m-h and --backbone-learning-rate. Run the same command again to resume."
    )
    parser.set_defaults(trainer_flags=[])

    def run(args: Namespace) -> None:
        if not (result := train(**keywords(args))):
            return
        print(result)
        model = shlex.quote(result["model"])
        commands = [f"captioner caption --model {model} {_given_flags(args, 'features') or 'PATH...'}"]
        if args.data and "teacher" in args and not any(result["validation"].values()):
            commands.append(f"captioner evaluate --model {model} --data CAPTIONED-PICTURES")
        elif args.data:
            data = _given_flags(args, "data", *options_of(ReadOptions), "skip_unusable")
            commands.append(f"captioner evaluate --model {model} {data}")
        _suggest(f"The model is in {model}. Next:", *commands)

    return run


def caption_command(parser: ArgumentParser) -> Run:
    from tqdm import tqdm

    from captioner.captioning import CaptionOptions, caption, lines_of

    paths = "a picture, clip, folder or URL; with --features, an id"
    parser.add_argument("paths", nargs="*", metavar="PATH", help=paths)
    add_flags(parser, CaptionOptions)

    def run(args: Namespace) -> None:
        def show(record: dict) -> None:
            tqdm.write(lines_of(record, as_json="json" in args))
            sys.stdout.flush()

        is_silent = "json" not in args and any(name in args for name in ("output", "sidecar", "xmp"))
        caption(**keywords(args) | {"paths": args.paths or None}, on_caption=None if is_silent else show, shared=True)

    return run


def review_command(parser: ArgumentParser) -> Run:
    from captioner.web import ReviewOptions

    add_data_flags(parser)
    add_flags(parser, ReviewOptions, hidden=("batch_size",))

    def run(args: Namespace) -> None:
        given = keywords(args)
        sources, (read_options, own) = given.pop("data"), take_all(given, ReadOptions, ReviewOptions)
        from captioner.web.reviewing import review

        flags = _given_flags(args, *options_of(ReadOptions))
        if command := review(sources, read_options, flags, ReviewOptions(**own), lambda url: print(url, flush=True)):
            _suggest("To train on the result:", command)

    return run


def serve_command(parser: ArgumentParser) -> Run:
    from captioner.web import ServeOptions

    add_flags(parser, ServeOptions)

    def run(args: Namespace) -> None:
        options = ServeOptions(**take(keywords(args), ServeOptions))
        from captioner.web.serving import serve

        serve(options, lambda url: print(url, flush=True))

    return run


def export_command(parser: ArgumentParser) -> Run:
    from captioner.exporting import ExportOptions, export

    parser.add_argument("--output-dir", required=True, metavar="FOLDER", help="becomes the export")
    add_flags(parser, ExportOptions, hidden=("do_sample", "temperature", "top_k", "top_p"))
    add_data_flags(parser, required=False)

    def run(args: Namespace) -> None:
        print(printable_lines(str(export(**keywords(args)))))
        if "peft" in args or "merged" in args:
            print(printable(f"{Path(args.output_dir, 'README.md')} shows how to load it."), file=sys.stderr)
        else:
            script = shlex.quote(str(Path(args.output_dir, "caption.py")))
            _suggest("With onnxruntime, numpy and Pillow:", f"python {script} FILE...")

    return run


def evaluate_command(parser: ArgumentParser) -> Run:
    from captioner.evaluation import EvaluateOptions, evaluate

    add_data_flags(parser)
    add_flags(parser, EvaluateOptions)

    def run(args: Namespace) -> None:
        if result := evaluate(**keywords(args)):
            print(result)

    return run


def study_command(parser: ArgumentParser) -> Run:
    from captioner.calls import PartlyFailedError
    from captioner.runs.settings import Settings, Shortcuts
    from captioner.studying import SET_BY_GRID, StudyOptions, study

    add_data_flags(parser)
    parser.add_argument("--output-dir", required=True, metavar="FOLDER", help="holds every run")
    add_flags(parser, StudyOptions, Settings, Shortcuts, hidden=(*SET_BY_GRID, "folds"))
    _shorten_help(parser, [*options_of(StudyOptions), "init", "model", "recipe"])
    parser.epilog = (
        "The other flags of `captioner train` work too, and apply to every cell. Run the same command again to "
        "resume, or at the same time to share the work. Name more seeds, objectives or ablations to add cells."
    )
    parser.set_defaults(trainer_flags=[])

    def run(args: Namespace) -> None:
        try:
            print(study(**keywords(args)))
        except PartlyFailedError as error:
            print(error.result)
            raise
        if "estimate" not in args:
            _suggest("Next:", f"captioner report {shlex.quote(args.output_dir)}")

    return run


def report_command(parser: ArgumentParser) -> Run:
    from captioner.reporting import ReportOptions, report

    parser.add_argument("source", metavar="FOLDER", help="what `captioner study` or `captioner train` wrote")
    add_flags(parser, ReportOptions)
    add_data_flags(parser, required=False)
    return lambda args: print(report(**keywords(args)))


def push_command(parser: ArgumentParser) -> Run:
    parser.add_argument("--model", required=True, type=Path, metavar="FOLDER", help="what `captioner train` wrote")
    parser.add_argument("--hub-model-id", metavar="USER/NAME", help="the repository (default: the folder's name)")
    visibility = parser.add_mutually_exclusive_group()
    visibility.add_argument("--private", action="store_true", help="refuse a public repository, as is the default")
    visibility.add_argument("--public", action="store_true", help="let anyone read the model")
    parser.add_argument("--revision", metavar="BRANCH", help="the branch to push to, made if need be (default: main)")
    parser.add_argument("--commit-message", metavar="TEXT")

    def run(args: Namespace) -> None:
        from captioner.pushing import push_folder

        repo_id = args.hub_model_id or args.model.resolve().name
        print(push_folder(args.model, repo_id, not args.public, args.revision, args.commit_message))

    return run


def score_command(parser: ArgumentParser) -> Run:
    from captioner.predictions.scores import ScoreOptions, score_file

    add_data_flags(parser, "--references")
    add_flags(parser, ScoreOptions)
    return lambda args: print(score_file(**keywords(args)))


def check_command(parser: ArgumentParser) -> Run:
    from captioner.checking import CheckOptions, check

    add_data_flags(parser)
    add_flags(parser, CheckOptions)

    def run(args: Namespace) -> int:
        print(result := check(**keywords(args)))
        return 2 if result["problems"] else 0

    return run


def add_flags(parser: ArgumentParser, *classes: type, hidden: tuple[str, ...] = ()) -> None:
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


def add_data_flags(parser: ArgumentParser, name: str = "--data", required: bool = True) -> None:
    description = "a folder, an annotation file or a Hub id; several are joined"
    parser.add_argument(name, required=required, metavar="SOURCE", action="append", help=description)
    add_flags(parser, ReadOptions)


def keywords(args: Namespace) -> dict[str, Any]:
    """The flags that were given. Those that the command's own parser did not know are training arguments."""
    given = {name: value for name, value in vars(args).items() if name not in ("run", "trainer_flags")}
    if "trainer_flags" not in args:
        return given
    from captioner.runs.user_settings import read_flags

    return read_flags(args.trainer_flags) | given


def _shorten_help(parser: ArgumentParser, shown: Collection[str]) -> None:
    """`--help` then lists only these options, and `--help-all` all of them."""

    class ShortFormatter(argparse.HelpFormatter):
        def add_argument(self, action: argparse.Action) -> None:
            if action.dest in (*shown, "data", "output_dir", "help_all"):
                super().add_argument(action)

    parser.usage, parser.formatter_class = "%(prog)s --data SOURCE --output-dir FOLDER [flags]", ShortFormatter
    parser.add_argument("--help-all", action=_HelpAll, nargs=0, default=argparse.SUPPRESS, help="list every flag")


class _HelpAll(argparse.Action):
    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        parser.formatter_class = argparse.HelpFormatter
        parser.print_help()
        parser.exit()


def _given_flags(args: Namespace, *names: str) -> str:
    """Those of these flags that were given, ready to be pasted into another command."""
    words = []
    for name in names:
        given = getattr(args, name, None)
        for value in given if isinstance(given, list) else [given]:
            if value is True:
                words.append(flag(name))
            elif isinstance(value, str):
                words += [f"{flag(name)}={value}"] if value.startswith("-") else [flag(name), value]
    return shlex.join(words)


def _suggest(heading: str, *commands: str) -> None:
    print("", printable(heading), *(f"  {printable(command)}" for command in commands), sep="\n", file=sys.stderr)

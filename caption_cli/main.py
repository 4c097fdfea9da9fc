"""Finds the command, runs it, and turns bad input into a message and exit status 2."""

import argparse
import gc
import importlib
import importlib.util
import io
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from caption_common.messages import PACKAGES, installed_version, notices_on_stderr, printable_lines
from caption_common.options import GIVEN, Once

# Each has a function `NAME_command`. Only the chosen one is called, so that `--help` and `score` never wait for torch.
COMMANDS = {
    "demo": "learn a shop's house style from drawn pictures, in a few minutes",
    "train": "train a captioner on your pictures or clips",
    "caption": "caption files and folders",
    "review": "write and correct captions on a local page, with a model's help",
    "serve": "caption pictures and clips over HTTP",
    "export": "write a model as ONNX files and a script that needs no torch",
    "evaluate": "caption a split of a data set and score the captions",
    "study": "compare objectives and numbers of captions, over several seeds",
    "report": "turn a study or a run into a page with charts, tests and examples",
    "push": "upload a model folder to the Hugging Face Hub",
    "score": "score predictions against references",
    "check": "say what a data set holds, and list its unusable files",
    "supertag": "tag captions with CCG supertags, or score the tagger",
    "download-tgif": "download the GIFs that a TGIF table lists",
    "convert-i3d": "turn an I3D checkpoint into a backbone folder",
}
# Those whose function is not in the module `commands`.
_MODULES = {"demo": "demo", "supertag": "tools", "download-tgif": "tools", "convert-i3d": "tools"}
# How torch, onnxruntime and the interpreter say it.
_SHORTAGE = re.compile(
    r"out of memory|allocate memory|bad_alloc|can't start new thread|not enough memory", re.IGNORECASE
)
_OUT_OF_MEMORY = (
    "it ran out of memory. Close other programs or raise the limit, lower --batch-size, or use the small bundled "
    "model. The same command goes on from what was saved, with --resume if it has that flag."
)
_HOME = Path(__file__).resolve().parent.parent


@notices_on_stderr(always=True)
def main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(50_000)  # At the usual 700, collections take a fifth of the time that importing torch does.
    for stream in (sys.stdout, sys.stderr):  # Windows would write a file or a pipe in its code page.
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    words = [_with_hyphens(word) for word in (sys.argv[1:] if argv is None else argv)]
    try:
        _refuse_shadowed_packages()
        parser = parser_for(words[0] if words else "")[0]
        args, others = parser.parse_known_args(words)
        vars(args).pop(GIVEN, None)
        if "trainer_flags" in args:
            args.trainer_flags = others
        elif others:
            parser.error(f"unrecognized arguments: {printable_lines(' '.join(others))}")
        return args.run(args) or 0
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        message = _message_for(error)
        if message is None or os.environ.get("CAPTIONER_TRACEBACK"):
            raise
        print(f"captioner: error: {message}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("captioner: interrupted", file=sys.stderr)
        return 130


def _message_for(error: Exception) -> str | None:
    """None for a fault of the program's own."""
    if isinstance(error, ValueError | OSError):
        return printable_lines(str(error))
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _SHORTAGE.search(str(error))):
        return _OUT_OF_MEMORY
    return None


def _refuse_shadowed_packages() -> None:
    """`python -m` and `accelerate launch` look in the current folder first, where a trainers.py is no rarity."""
    sys.path.insert(0, str(_HOME))  # A user's own script may well be called captioner.py.
    importlib.import_module("captioner")
    del sys.path[0]
    for package in PACKAGES:
        spec = importlib.util.find_spec(package)
        if spec and spec.origin and Path(spec.origin).resolve() != _HOME / package / "__init__.py":
            raise ValueError(
                f"{spec.origin} hides captioner's own {package} package. Rename it, or run from another folder."
            )


def parser_for(chosen: str) -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    """The program's parser, and that of the chosen command."""
    parser = argparse.ArgumentParser(prog="captioner", description="Train, use and score image and video captioners.")
    parser.add_argument("--version", action="version", version=f"captioner {installed_version('captioner')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        # No abbreviations: a flag added later would break the scripts that used one.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name == chosen:
            module = importlib.import_module(f"caption_cli.{_MODULES.get(name, 'commands')}")
            command.register("action", None, Once)
            set_up = getattr(module, f"{name.replace('-', '_')}_command")
            command.set_defaults(run=set_up(command))
    return parser, commands.choices.get(chosen, parser)


def _with_hyphens(word: str) -> str:
    """`--output_dir=a_b` becomes `--output-dir=a_b`."""
    if not word.startswith("--"):
        return word
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value

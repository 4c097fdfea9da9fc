"""Writes docs/reference.md from the commands' parsers and from docstrings.

python -m scripts.make_reference
"""

import argparse
import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import captioner
from caption_cli.main import COMMANDS, parser_for

PAGE = Path(__file__).resolve().parent.parent / "docs" / "reference.md"
_OPENING = """# Reference

This page is made from the code by `python -m scripts.make_reference`. A call takes its command's flags
as keywords. [The details](#details) have the limits and the edge cases."""
# Each is the docstring of the module that does the work, after its first paragraph.
_DETAILS = {
    "Finding the annotations": "dataset_scripts.readers.folders",
    "Columns and cells": "dataset_scripts.readers.columns",
    "Encodings and sizes of tables": "dataset_scripts.tables.text_files",
    "Finding the media": "dataset_scripts.readers.media_search",
    "Descriptions in photos": "dataset_scripts.readers.photo_metadata",
    "Pictures and clips": "modeling_captioning.media",
    "Stored features": "dataset_scripts.stored_features",
    "Copies of a picture": "dataset_scripts.fingerprints",
    "The caption log": "dataset_scripts.readers.caption_log",
    "A model's mark on its captions": "dataset_scripts.readers.marks",
    "Writing and resuming outputs": "captioner.predictions.outputs",
    "Filling in a table": "captioner.predictions.filling",
    "The choice of a start": "captioner.runs.choice",
    "Words, length and repeats": "captioner.runs.wording",
    "Folds": "captioner.runs.folds",
    "Validation": "trainers.validation",
    "Likely words": "trainers.likely_words",
    "Pictures with no caption": "captioner.runs.uncaptioned",
    "Sentences without pictures": "trainers.text_bridge",
    "Confidence": "trainers.calibration",
    "Decoding": "modeling_captioning.decoding",
    "Checked facts": "caption_metrics.facts",
    "Tokenizers of scores": "caption_metrics.tokenizers",
    "What is scored": "captioner.runs.scored_inputs",
    "Checkpoints on the Hub": "trainers.hub_checkpoints",
    "What a push sends and deletes": "modeling_captioning.hub_upload",
    "The server's refusals": "captioner.web.serving",
    "OpenAI's API": "captioner.web.openai_api",
    "The graphs of an ONNX export": "captioner.exports.onnx_folder",
    "How a model of transformers is trained": "trainers.stock.captioner",
    "The TGIF downloader": "dataset_scripts.downloads",
    "Tag files": "dataset_scripts.supertags.parses",
}


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "&#124;").replace("<", "&lt;").replace("%%", "%")


def _flag_table(actions: list[argparse.Action]) -> str:
    rows = ["| Flag | Meaning |", "|---|---|"]
    for action in actions:
        value = "" if action.nargs == 0 else str(action.metavar or action.dest.upper()).replace("|", " or ")
        rows.append(f"| `{' '.join([', '.join(action.option_strings), value]).strip()}` | {_cell(action.help or '')} |")
    return "\n".join(rows)


def _commands() -> Iterator[str]:
    first_shown: dict[str, str] = {}  # Several commands share a group of flags.
    for name, summary in COMMANDS.items():
        parser = parser_for(name)[1]
        yield f"## captioner {name}\n\n{summary[0].upper()}{summary[1:]}."
        for group in parser._action_groups:
            actions = [one for one in group._group_actions if one.help != argparse.SUPPRESS and one.dest != "help"]
            if not actions:
                continue
            title, table = str(group.title), _flag_table(actions)
            heading = f"**{title[0].upper()}{title[1:]}**"
            if (other := first_shown.setdefault(table, name)) != name and len(actions) > 3:
                yield f"{heading}: as for [`{other}`](#captioner-{other})."
            else:
                yield table if title in ("options", "positional arguments") else f"{heading}\n\n{table}"
        if parser.epilog:
            yield parser.epilog


def _call_of(name: str, thing: Any) -> str:
    """Without types and defaults. The many arguments that a class inherits from transformers are left out."""
    parameters = list(inspect.signature(thing).parameters.values()) if inspect.isfunction(thing) else []
    bare = [parameter.replace(annotation=parameter.empty, default=parameter.empty) for parameter in parameters]
    return f"{name}{inspect.Signature(bare)}" if inspect.isfunction(thing) else f"class {name}"


def _names() -> Iterator[str]:
    yield "## Python names\n\nEach is imported from `captioner`."
    for name in vars(captioner)["__all__"]:
        thing = getattr(captioner, name)
        text = inspect.cleandoc(thing.__doc__ or "").partition("\nKeywords:")[0].strip()
        yield f"### {name}\n\n```text\n{_call_of(name, thing)}\n\n{text}".rstrip() + "\n```"


def _details() -> Iterator[str]:
    yield "## Details"
    for title, module in _DETAILS.items():
        text = str(importlib.import_module(module).__doc__).partition("\n\n")[2].strip()
        yield f"### {title}\n\n{text}"


def reference() -> str:
    return "\n\n".join([_OPENING, *_commands(), *_details(), *_names()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")

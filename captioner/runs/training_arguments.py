"""Reads the trainers' arguments as transformers does, from flags, keywords or a recipe."""

import argparse
import dataclasses
import json
from functools import cache
from typing import Any, NoReturn

from transformers import HfArgumentParser

from caption_common.options import GIVEN, Once, flag, no_such_setting, options_of
from captioner.runs.settings import Settings, Shortcuts
from dataset_scripts.readers.items import ReadOptions
from trainers import CaptionTrainingArguments, GPCTrainingArguments, SCSTTrainingArguments
from trainers.rewards import import_path

XE_FIELDS = {entry.name for entry in dataclasses.fields(CaptionTrainingArguments)}
SCST_FIELDS = {entry.name for entry in dataclasses.fields(SCSTTrainingArguments)}
GPC_FIELDS = {entry.name for entry in dataclasses.fields(GPCTrainingArguments)}


@cache
class _Parser(HfArgumentParser):
    def __init__(self) -> None:
        super().__init__(GPCTrainingArguments, allow_abbrev=False, add_help=False)
        for action in self._actions:
            action.default = argparse.SUPPRESS

    def add_argument(self, *names: str, **details: Any) -> argparse.Action:
        return super().add_argument(*names, **{"action": Once, **details})

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def read_flags(words: list[str]) -> dict[str, Any]:
    """Only the arguments that were given."""
    given, unknown = _Parser().parse_known_args(words)
    if unknown:
        name = unknown[0].partition("=")[0].removeprefix("--").replace("-", "_")
        raise ValueError(no_such_setting(name, [*GPC_FIELDS, *options_of(Settings, Shortcuts, ReadOptions)]))
    vars(given).pop(GIVEN, None)
    return vars(given)


def read_argument(name: str, value: Any) -> dict[str, Any]:
    """A value goes through its flag's check, which also reads YAML's text `1e-5` as a number."""
    if isinstance(value, list | tuple):
        return read_flags([flag(name), *map(str, value)] if value else [flag(name), "none"])
    if isinstance(value, dict):
        value = json.dumps(value)
    elif value is False:
        value = "no"  # YAML reads `eval_strategy: no` as False.
    elif name == "reward" and callable(value):
        value = import_path(value)
    return read_flags([f"{flag(name)}={getattr(value, 'value', value)}"])

"""Reads and checks settings, from a command line or from a recipe."""

import argparse
import dataclasses
import difflib
import json
from typing import Any, NoReturn

from transformers import HfArgumentParser

from caption_cli.recipe import read_recipe
from caption_cli.train_flags import add_setting_flags
from trainers import CaptionTrainingArguments, GPCTrainingArguments, SCSTTrainingArguments

SECTIONS = ("architecture", "decoding", "xe", "rl")
XE_FIELDS = {entry.name for entry in dataclasses.fields(CaptionTrainingArguments)}
SCST_FIELDS = {entry.name for entry in dataclasses.fields(SCSTTrainingArguments)}
GPC_FIELDS = {entry.name for entry in dataclasses.fields(GPCTrainingArguments)}


class _Parser(HfArgumentParser):
    """Reads our flags and the training arguments, and returns only those that were given."""

    def __init__(self, source: str) -> None:
        super().__init__(GPCTrainingArguments, allow_abbrev=False, add_help=False)
        self.source = source
        add_setting_flags(self)
        for action in self._actions:
            action.default = argparse.SUPPRESS

    def read(self, words: list[str]) -> dict[str, Any]:
        given, unknown = self.parse_known_args(words)
        if unknown:
            flag = unknown[0].partition("=")[0]
            similar = difflib.get_close_matches(
                flag, [name for name in self._option_string_actions if "_" not in name], 1
            )
            self.error(f"there is no setting {flag}." + (f" Did you mean {similar[0]}?" if similar else ""))
        return vars(given)

    def read_mapping(self, settings: dict[str, Any]) -> dict[str, Any]:
        """A recipe's values go through the flags' own checks, which also read YAML's text `1e-5` as a number."""
        values = {}
        for name, value in settings.items():
            flag = f"--{name.replace('_', '-')}"
            action = self._option_string_actions.get(flag)
            if value is None and name != "backbone":
                self.error(f"{name} has no value. Give it one, or leave it out.")
            if action is not None and (value is None or (isinstance(value, bool) and action.nargs == 0)):
                values[name] = value
            elif isinstance(value, list):
                values.update(self.read([flag, *map(str, value)]))
            else:
                # YAML reads `eval_strategy: no` as False.
                text = json.dumps(value) if isinstance(value, dict) else "no" if value is False else value
                values.update(self.read([f"{flag}={text}"]))
        return values

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{self.source}: {message}")


def read_flags(words: list[str]) -> dict[str, Any]:
    return _Parser("captioner train").read(words)


def given_flags(args: argparse.Namespace) -> dict[str, Any]:
    """The settings and training arguments on a command line that `add_setting_flags` has served."""
    own = argparse.ArgumentParser(add_help=False)
    add_setting_flags(own)
    given = {action.dest: getattr(args, action.dest) for action in own._actions if action.dest in args}
    return {**read_flags(args.trainer_flags), **given}


def checked_recipe(name: str) -> dict[str, Any]:
    recipe, parser = read_recipe(name), _Parser(f"the recipe {name}")
    sections = {key: recipe.pop(key) for key in SECTIONS if key in recipe}
    for key in recipe.keys() & {"recipe", "init", "output_dir"}:
        parser.error(f"{key} cannot stand in a recipe. Give it as a flag.")
    for key, section in sections.items():
        if not isinstance(section, dict):
            parser.error(f"{key} must hold settings of its own, such as `{key}: {{name: value}}`.")
        if key in ("xe", "rl"):
            sections[key] = parser.read_mapping(section)
            for stray in section.keys() - (XE_FIELDS if key == "xe" else GPC_FIELDS) - {"batch_size"}:
                parser.error(f"{stray} is not a training argument of the {key} stage. Move it to the top level.")
    return {**parser.read_mapping(recipe), **sections}

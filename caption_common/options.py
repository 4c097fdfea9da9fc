"""An option is one field of a dataclass. Its flag, help, keyword, recipe key and type check all come from that."""

import argparse
import difflib
import os
from collections.abc import Iterable
from dataclasses import Field, field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

GIVEN = "_flags_given"  # Where `Once` notes values in a namespace. Whoever parses takes it out.
_EXPECTED = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text or a path",
    Path: "text or a path",
    dict: "a set of settings, such as '{name: value}'",
}
# Names that a user of TRL will try, and our way to do the same.
_NAMES_OF_TRL = {
    "num_generations": "num_samples",
    "beta": "kl_weight",
    "max_completion_length": "the max_new_tokens of the model's generation config",
    "peft_config": "lora_rank",
}


def option(default: Any, description: str, metavar: str | None = None, **details: Any) -> Any:
    """`details`: its `group` in the help, its `least` value, a function to `read` it, or argparse's `action`."""
    return field(default=default, metadata={"help": description, "metavar": metavar, **details})


def options_of(*classes: type) -> dict[str, Field]:
    return {entry.name: entry for cls in classes for entry in fields(cls) if "help" in entry.metadata}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def help_of(entry: Field) -> str:
    default = " ".join(map(str, entry.default)) if isinstance(entry.default, tuple) else entry.default
    has_default = default not in (None, "") and default is not False and "(default" not in entry.metadata["help"]
    return f"{entry.metadata['help']} (default: {default})" if has_default else entry.metadata["help"]


def kind_of(entry: Field) -> tuple[Any, bool]:
    """The type of one value, and whether the option takes several."""
    kinds = get_args(entry.type) if get_origin(entry.type) in (Union, UnionType) else [entry.type]
    kind = next(kind for kind in kinds if kind is not NoneType)
    return (get_args(kind)[0], True) if get_origin(kind) is tuple else (kind, False)


def take(keywords: dict[str, Any], *classes: type) -> dict[str, Any]:
    """Takes the options of these classes out of `keywords`, and checks them. None counts as not given."""
    given = {name: (entry, keywords.pop(name)) for name, entry in options_of(*classes).items() if name in keywords}
    return {name: _checked(entry, value) for name, (entry, value) in given.items() if value is not None}


def take_all(keywords: dict[str, Any], *classes: type) -> list[dict[str, Any]]:
    """The options of each class. No keyword may be left over."""
    taken = [take(keywords, cls) for cls in classes]
    if keywords:
        raise ValueError(no_such_setting(min(keywords), options_of(*classes)))
    return taken


def no_such_setting(name: str, known: Iterable[str]) -> str:
    if name in _NAMES_OF_TRL:
        return f"There is no setting {name}. In its place, use {_NAMES_OF_TRL[name]}."
    similar = difflib.get_close_matches(name, list(known), 1)
    return f"There is no setting {flag(name)}." + (f" Did you mean {flag(similar[0])}?" if similar else "")


def refuse_names_of_trl(keywords: Iterable[str]) -> None:
    for name in _NAMES_OF_TRL.keys() & keywords:
        raise ValueError(no_such_setting(name, ()))


def _checked(entry: Field, value: Any) -> Any:
    kind, takes_several = kind_of(entry)
    values = value if takes_several and isinstance(value, list | tuple | range) else [value]
    read = entry.metadata.get("read") or (lambda one: read_value(one, kind, entry.metadata.get("least")))
    try:
        return tuple(map(read, values)) if takes_several else read(value)
    except ValueError as error:
        raise ValueError(f"{flag(entry.name)} is {value!r:.200}, which is not {error}.") from None


def read_value(value: Any, kind: Any, least: float | None = None) -> Any:
    """Takes a value as Python, YAML or a command line gives it. The error says what was expected."""
    import pydantic  # Not at the top, where these would slow `captioner --help`.
    import yaml

    if kind is Any:
        return value
    limits: dict[str, Any] = {"strict": True} if kind is bool else {}
    expected = _EXPECTED.get(get_origin(kind) or kind) or f"one of {', '.join(get_args(kind))}"
    if kind in (int, float):
        limits, value = {"ge": least, "allow_inf_nan": False}, str(value)  # As text, True is no number.
        expected += "" if least is None else f" of {least} or more"
    try:
        if get_origin(kind) is dict and isinstance(value, str):
            value = yaml.safe_load(value)
        elif kind in (str, Path) and (isinstance(value, os.PathLike) or type(value) is int):
            value = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        return pydantic.TypeAdapter(Annotated[kind, pydantic.Field(**limits)]).validate_python(value)
    except (pydantic.ValidationError, yaml.YAMLError):
        raise ValueError(expected) from None


class Once(argparse.Action):
    """Stores a flag's value, and refuses a second, different one."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        given = vars(namespace).setdefault(GIVEN, {})
        if given.setdefault(self.dest, values) != values:
            raise ValueError(f"{option_string} is given twice, as {given[self.dest]!r} and {values!r}. Keep one.")
        setattr(namespace, self.dest, values)


class OnOrOff(argparse.BooleanOptionalAction):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        before = getattr(namespace, self.dest, None)
        super().__call__(parser, namespace, values, option_string)
        if before not in (None, getattr(namespace, self.dest)):
            raise ValueError(f"{' and '.join(self.option_strings)} are both given. Keep one.")

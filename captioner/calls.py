"""What the package's calls share: how they list their keywords, speak, and return."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from caption_common.messages import notices_on_stderr, printable_errors
from caption_common.options import help_of, options_of

Call = TypeVar("Call", bound=Callable[..., Any])


def takes(*classes: type) -> Callable[[Call], Call]:
    """Lists the options of these classes in a call's docstring, and lets it show its progress."""

    def decorate(function: Call) -> Call:
        lines = [f"        {name}: {help_of(entry)}" for name, entry in options_of(*classes).items()]
        function.__doc__ = "\n".join([f"{function.__doc__}".rstrip(), "", "    Keywords:", *lines])
        return notices_on_stderr()(printable_errors()(function))

    return decorate


class Result(dict[str, Any]):
    """A dict that prints as its command does."""

    def __init__(self, values: dict[str, Any], text: str, as_json: bool = False) -> None:
        super().__init__(values)
        self._text = json.dumps(values) if as_json else text

    def __repr__(self) -> str:
        return self._text


class PartlyFailedError(ValueError):
    """Some of the work failed, and `result` holds the rest."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result

"""How progress and warnings reach the user."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version

# Imports point down this list only.
PACKAGES = (
    *("caption_cli", "captioner", "trainers", "dataset_scripts"),
    *("model_cards", "modeling_captioning", "caption_metrics", "caption_common"),
)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + printable_lines(record.getMessage()), file=sys.stderr)  # It draws any bar again below.


@contextmanager
def notices_on_stderr(always: bool = False) -> Iterator[None]:
    """Unless `always`, a program that has set up logging keeps its own."""
    loggers = {log: log.level for log in map(logging.getLogger, PACKAGES) if always or not log.hasHandlers()}
    handler = _StderrHandler()
    for logger in loggers:
        # Under `accelerate launch`, the first process speaks for all.
        logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
            logger.removeHandler(handler)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hides the bars for loading and saving weights, which take no time, and keeps those for downloads."""
    from transformers.utils.logging import set_tqdm_hook

    before = set_tqdm_hook(lambda bar, args, options: bar(*args, **{**options, "disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(before)


@contextmanager
def muted() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def counted(count: float, noun: str) -> str:
    """Such as "1 input" and "1,200 test inputs"."""
    return f"1 {noun}" if round(count) == 1 else f"{count:,.0f} {noun}s"


def printable(text: str) -> str:
    """A name or a caption must not steer the terminal, break its columns, or crash one that cannot show it."""
    escaped = re.sub("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]", lambda found: ascii(found[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def printable_lines(message: str) -> str:
    return "\n".join(map(printable, message.split("\n")))


@contextmanager
def printable_errors() -> Iterator[None]:
    """Python prints an error that nobody catches, with whatever name or caption it quotes."""
    try:
        yield
    except (ValueError, OSError) as error:
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (printable_lines(error.args[0]),)
        raise


def installed_version(name: str) -> str:
    try:
        return version(name)
    except PackageNotFoundError:  # Run from a checkout.
        return "unknown"

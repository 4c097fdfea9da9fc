"""`captioner review`: a local page for writing and correcting captions."""

import logging
import shlex
from collections.abc import Callable
from itertools import chain, count
from pathlib import Path
from typing import Any

from caption_common.messages import quiet_transformers
from captioner.predictions.pipelines import load_pipeline
from captioner.runs.data import with_context_of
from captioner.web.local_server import LOOPBACK, address_of, listen, run_until_stopped
from captioner.web.options import ReviewOptions
from captioner.web.review_advisor import Advisor
from captioner.web.review_answers import Answers, log_named_after, usual_log
from captioner.web.review_app import review_app
from captioner.web.review_training import Training
from dataset_scripts.readers.annotations import BARE_FOLDER, read_for_model, unlisted_pictures
from dataset_scripts.readers.items import Item, ReadOptions
from dataset_scripts.stored_features.locators import is_locator

logger = logging.getLogger(__name__)

_USUAL_PORT = 8765


def review(
    sources: list[str],
    read_options: dict[str, Any],
    read_flags: str,
    args: ReviewOptions,
    on_ready: Callable[[str], None],
) -> str:
    """Serves the page until it is stopped, and returns the command that trains on the result."""
    log = (args.output or log_named_after(sources[0])).expanduser().absolute()
    if not (sources := [source for source in sources if Path(source).resolve() != log.resolve()]):
        raise ValueError("--data names only the review itself. Give the pictures that it is of.")
    with quiet_transformers():
        pipe = load_pipeline(args)
    if pipe.predictor.reads_features:
        raise ValueError("This model reads stored features, and a review is of pictures or clips.")
    if (columns := pipe.predictor.context_columns) and "context_column" not in read_options:
        read_options = with_context_of(columns, read_options)
        read_flags = f"{read_flags} {shlex.join(f'--context-column={name}' for name in columns)}".strip()
    items = _inputs(sources, read_options)
    log = log if args.output else usual_log(sources[0], items)

    def command() -> str:
        shown = log.relative_to(Path.cwd()) if log.is_relative_to(Path.cwd()) else log
        data = [
            word
            for source in (*sources, str(shown))
            for word in ("--data", f"./{source}" if source[0] == "-" else source)
        ]
        return " ".join(filter(None, ["captioner train", shlex.join(data), read_flags, "--output-dir", _free_folder()]))

    with listen(LOOPBACK, args.port, _USUAL_PORT) as listener, Answers(items, log) as answers:
        with quiet_transformers():
            training = Training(answers, {"data": sources, **read_options}, _free_folder)
            with Advisor(answers, pipe, args.decoding(), training, keeps_model=any(args.sources())) as advisor:
                logger.info("Answers go to %s, which holds %d. Ctrl+C stops the review.", log, len(answers.entries))
                app = review_app(answers, advisor, command, training, ReadOptions(**read_options))
                on_ready(address_of(listener))
                run_until_stopped(app, listener)
        if training.is_running:
            logger.info("The training goes on in the background. Start the review again to watch or stop it.")
            return ""
        return command() if answers.entries else ""


def _free_folder() -> str:
    names = chain(["my-captioner"], (f"my-captioner-{number}" for number in count(2)))
    return next(name for name in names if not Path(name).exists())


def _refuse_pictures_with_several_rows(items: list[Item]) -> None:
    """An answer is kept by its picture, so training could not tell which row it was written for."""
    facts_by_file: dict[str, Any] = {}
    for item in items:
        if facts_by_file.setdefault(item.file, item.context) != item.context:
            raise ValueError(
                f"{item.file} is in several rows with different facts, and a review keeps one answer for each "
                "picture. Fill the table in with `captioner caption --data`, and correct it there."
            )


def _inputs(sources: list[str], read_options: dict[str, Any]) -> list[Item]:
    annotations = read_for_model(sources, read_options, may_be_bare=True)
    items = [item for split in annotations.splits.values() for item in split]
    if not items or is_locator(items[0].file):
        raise ValueError("A review shows pictures or clips, and this data has none. Name their folder.")
    if read_options.get("context_column"):
        _refuse_pictures_with_several_rows(items)
        return items  # A picture that the table does not list has no facts.
    if annotations.format == BARE_FOLDER:
        return items
    return items + unlisted_pictures(sources, ReadOptions(**read_options), (item.file for item in items))

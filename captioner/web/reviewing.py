"""`captioner review`: a local page for writing and correcting captions."""

import asyncio
import io
import json
import logging
import re
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from caption_common.messages import quiet_transformers
from caption_common.options import flag
from caption_metrics import Facts
from captioner.predictions.pipelines import folder_of, load_pipeline
from captioner.runs.data import with_context_of
from captioner.runs.starts import named_start
from captioner.web import ReviewOptions
from captioner.web.local_server import LOOPBACK, address_of, listen, new_app, run_until_stopped
from captioner.web.review_advisor import Advisor
from captioner.web.review_answers import Answers, Caption, Change, StaleAnswerError, log_named_after, usual_log
from captioner.web.review_tools import add_tools, last_replaced
from captioner.web.review_training import Training, free_folder
from dataset_scripts.readers.annotations import BARE_FOLDER, read_for_model, unlisted_pictures
from dataset_scripts.readers.items import Item, ReadOptions
from dataset_scripts.schema import by_column, is_locator
from dataset_scripts.tables.table import checked_caption
from dataset_scripts.thumbnails import as_jpeg, small_frames
from modeling_captioning.media import MediaError
from modeling_captioning.model_folder import RECORD_NAME, optional_file

logger = logging.getLogger(__name__)

_USUAL_PORT = 8765
_LISTED, _IN_GRID, _MOST_BYTES = 30, 24, 2**20
_PICTURE_SIDE, _CLIP_SIDE, _FRAMES, _FRAME_MILLISECONDS = 1280, 480, 16, 250

Filter = Literal["to_do", "doubtful", "contradicting", "answered", "skipped", "all"]


@quiet_transformers()
def review(
    sources: list[str],
    read_options: dict[str, Any],
    read_flags: str,
    args: ReviewOptions,
    on_ready: Callable[[str], None],
) -> str:
    """Serves the page until it is stopped, and returns the command that trains on the result."""
    log = (args.output or log_named_after(sources[0])).expanduser().absolute()
    sources = [source for source in sources if Path(source).resolve() != log.resolve()]
    if not sources:
        raise ValueError("--data names only the review itself. Give the pictures that it is of.")
    facts = {} if "context_column" in read_options else with_context_of(_facts_needed(args), {})
    items = _inputs(sources, read_options | facts)
    log = log if args.output else usual_log(sources[0], items)
    with listen(LOOPBACK, args.port, _USUAL_PORT) as listener, Answers(items, log) as answers:
        pipe = load_pipeline(args)
        if pipe.processor.feature_size:
            raise ValueError("This model reads stored features, and a review is of pictures or clips.")
        settings = facts | _start(args)
        chosen_model = list(filter(None, [*args.sources(), args.request()]))
        training = Training(answers, {"data": sources, **read_options, **settings}, chosen_model)
        command = partial(_command, sources, log, read_flags, settings)
        with Advisor(answers, pipe, args.decoding(), training) as advisor:
            logger.info("Answers go to %s, which holds %d. Ctrl+C stops the review.", log, len(answers.entries))
            app = review_app(answers, advisor, command, training, ReadOptions(**read_options | facts))
            on_ready(address_of(listener))
            run_until_stopped(app, listener)
        if training.status()["state"] == "running":
            logger.info("The training goes on in the background. Start the review again to watch or stop it.")
            return ""
        return command() if answers.entries else ""


def _facts_needed(args: ReviewOptions) -> list[str] | None:
    """From the model's settings, so that the data can be read, or refused, before the model is loaded."""
    source = args.sources()[0]
    with suppress(ValueError, OSError):  # Loading says what is wrong with it.
        if source and (record := optional_file(source, RECORD_NAME, revision=args.revision)):
            return json.loads(record.read_bytes()).get("model", {}).get("context_columns")
        if source and (settings := optional_file(source, "processor_config.json", revision=args.revision)):
            return json.loads(settings.read_bytes()).get("context_columns")
    return None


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


def _refuse_pictures_with_several_rows(items: list[Item]) -> None:
    """An answer is kept by its picture, so training could not tell which row it was written for."""
    facts_by_file: dict[str, Any] = {}
    for item in items:
        if facts_by_file.setdefault(item.file, item.context) != item.context:
            raise ValueError(
                f"{item.file} is in several rows with different facts, and a review keeps one answer for each "
                "picture. Fill the table in with `captioner caption --data`, and correct it there."
            )


def _start(args: ReviewOptions) -> dict[str, Any]:
    """The settings with which training goes on from the model that the user named, or none for the bare command."""
    source = args.sources()[0]
    if len(args.model) != 1 or source is None:
        return {}
    start = {
        "init": str(folder_of(source, args.revision)) if args.revision else source,
        "forget": True,  # The page cannot ask for the model's old data, and the old model stays as it is.
        "prompt": args.request(),
        "image_processor": args.image_processor,
    }
    if named_start(start).is_within_bare_command:
        return {}
    return {name: value for name, value in start.items() if value is not None}


def _command(sources: list[str], log: Path, read_flags: str, settings: dict[str, Any]) -> str:
    """What the Train button does, for a terminal."""
    shown = log.relative_to(Path.cwd()) if log.is_relative_to(Path.cwd()) else log
    words = ["captioner", "train"]
    for source in (*sources, str(shown)):
        words += ["--data", f"./{source}" if source.startswith("-") else source]
    for name, value in settings.items():
        if value is True:
            words.append(flag(name))
        elif isinstance(value, tuple):
            words += [f"{flag(name)}={one}" for one in value]
        else:
            words.append(f"{flag(name)}={json.dumps(value) if isinstance(value, dict) else value}")
    return " ".join(filter(None, [shlex.join(words), read_flags, "--output-dir", free_folder()]))


class Answer(BaseModel):
    id: str
    revision: int
    captions: list[tuple[str, bool]]  # The text, and whether a model wrote it.
    suggested_by: str | None = None  # The trained model whose suggestion was on the page.


class Lists:
    """Sorts the inputs into the page's filters."""

    def __init__(self, answers: Answers, advisor: Advisor) -> None:
        self.answers, self.advisor = answers, advisor
        items = answers.items
        self._bare = {index for index, item in enumerate(items) if not (item.captions or item.model_captions)}
        self._by_people = {index for index, item in enumerate(items) if item.captions}
        self._texts = ["\n".join([item.id, *item.captions, *item.model_captions]).casefold() for item in items]
        cells = [item.attributes or {} for item in items]
        self._facts = Facts(by_column(cells, dict.fromkeys(name for own in cells for name in own)))
        self.contradictions = cache(self._contradictions)
        self._contradicting = {index for index in range(len(items)) if self._contradicts(index)}

    def _contradictions(self, index: int, caption: str) -> list[str]:
        """The cells of the input's row in place of which the caption names another value."""
        return [f"{name}: {finding.value}" for name, finding in self._facts.wrong([caption], [index])[0].items()]

    def _contradicts(self, index: int) -> bool:
        return bool(self._facts) and any(self.contradictions(index, text) for text, _ in self.answers.captions(index))

    def of(self, kind: Filter) -> Sequence[int]:
        entries = self.answers.entries
        if kind == "to_do":
            waiting = self.to_do()
            return [index for index in self.advisor.order if index in waiting]
        if kind == "doubtful":
            return [index for index in list(self.advisor.doubtful) if not self.answers.is_checked(index)]
        if kind == "contradicting":
            return sorted((self._contradicting - entries.keys()).union(filter(self._contradicts, entries)))
        if kind == "all":
            return range(len(self._texts))
        settled = sorted(index for index, entry in entries.items() if not entry.get("emptied"))
        return [index for index in settled if bool(self.answers.captions(index)) == (kind == "answered")]

    def to_do(self) -> set[int]:
        entries = self.answers.entries
        return (self._bare - entries.keys()) | {index for index, entry in entries.items() if entry.get("emptied")}

    def found(self, kind: Filter, search: str) -> Sequence[int]:
        indices, entries = self.of(kind), self.answers.entries
        for word in search.casefold().split():
            indices = [
                index for index in indices if word in (self._text(index) if index in entries else self._texts[index])
            ]
        return indices

    def _text(self, index: int) -> str:
        return "\n".join([self.answers.items[index].id, *(text for text, _ in self.answers.captions(index))]).casefold()

    def counts(self) -> dict[str, int]:
        entries = self.answers.entries
        authors = Counter(
            name for entry in entries.values() for name in ("captions", "model_captions") for _ in entry[name]
        )
        answered = (entry for entry in entries.values() if entry["captions"] or entry["model_captions"])
        offered = [entry for entry in answered if entry.get("suggested_by", "") == self.advisor.model]
        counts = {kind: len(self.of(kind)) for kind in ("doubtful", "contradicting", "answered", "skipped", "all")}
        return counts | {
            "to_do": len(self.to_do()),
            "typed": authors["captions"],
            "accepted": authors["model_captions"],
            "by_people": len(self._by_people - entries.keys())
            + sum(not all(by_model for _, by_model in self.answers.captions(index)) for index in entries),
            "offered": len(offered),
            "taken": sum(not entry["captions"] for entry in offered),
            "undoable": len(last_replaced(self.answers)[0]),
        }


def review_app(
    answers: Answers,
    advisor: Advisor,
    command: Callable[[], str],
    training: Training,
    read_options: ReadOptions,
) -> FastAPI:
    """An input is named by its number, so no request can name a file."""
    app = new_app("Captioner review", "review", openapi_url=None, max_body_size=_MOST_BYTES)
    for kind in (ValueError, OSError, RequestValidationError):
        app.add_exception_handler(kind, _refusal)
    add_tools(app, answers, read_options)
    lists = Lists(answers, advisor)

    def known(index: int) -> Item:
        if not 0 <= index < len(answers.items):
            raise HTTPException(404, "There is no such input. Reload the page.")
        return answers.items[index]

    @app.get("/api/status")
    def status() -> Response:
        lost = [f"{answers.unmatched} answers there are for pictures that are not here."] if answers.unmatched else []
        return _with_paths(
            {
                "counts": lists.counts(),
                "progress": advisor.progress,
                "training": training.status(),
                "model": advisor.model,
                "command": command(),
                "log": str(answers.log),
                "notices": lost + advisor.notices,
            }
        )

    @app.get("/api/items")
    def listing(filter: Filter = "all", search: str = "", after: int = -1) -> dict[str, Any]:
        """Those that follow the input `after`, round to the start. What is still to do keeps its order."""
        found = lists.found(filter, search)
        start = 0 if filter == "to_do" else next((place for place, index in enumerate(found) if index > after), 0)
        shown = islice(chain(found[start:], found[:start]), _LISTED)
        return {"total": len(found), "items": [{"index": index, "id": answers.items[index].id} for index in shown]}

    @app.get("/api/items/{index}")
    def item(index: int) -> dict[str, Any]:
        own, poor = known(index), advisor.doubtful.get(index, ())
        revision = answers.revision(index)  # Read first: a save in between must make it stale.
        captions = [
            {
                "text": text,
                "by_model": by_model,
                "doubtful": text in poor or answers.origins(index).get(text) in poor,
                "contradicting": "; ".join(lists.contradictions(index, text)),
            }
            for text, by_model in answers.captions(index)
        ]
        return {"index": index, "id": own.id, "split": own.split, "revision": revision, "captions": captions}

    @app.put("/api/items/{index}")
    def save(index: int, answer: Answer) -> dict[str, Any]:
        typed = [Caption(checked_caption(text.strip()), by_model) for text, by_model in answer.captions if text.strip()]
        if answer.id != known(index).id:
            raise HTTPException(409, "This page is from a review of other data. Reload it.")
        notes = {"suggested_by": answer.suggested_by} if answer.suggested_by else {}
        answers.save_all([Change(index, answer.revision, typed, notes)])
        return item(index)

    @app.get("/api/items/{index}/suggestions", dependencies=[Depends(known)])
    async def suggestions(index: int) -> list[dict[str, Any]]:
        return await asyncio.wrap_future(advisor.suggestions(index))

    @app.get("/api/grid")
    def grid(drafted: Annotated[tuple[str, ...], Query()] = ()) -> dict[str, Any]:
        """The `drafted` ids, and then the least sure of the captions that are ready. Asking sets the model to work."""
        waiting, suggested = lists.to_do(), advisor.caption_the_rest()
        ready = [index for index in suggested if index in waiting]
        ready.sort(key=lambda index: suggested[index]["confidence"] or 0)
        first = [index for index, own in enumerate(answers.items) if own.id in drafted] if drafted else []
        shown = islice(dict.fromkeys(first + ready), _IN_GRID)
        cells = [item(index) | {"suggestion": suggested.get(index, {})} for index in shown]
        return {"cells": cells, "ready": len(ready), "to_do": len(waiting), "is_working": advisor.is_captioning}

    @app.post("/api/training/{action}")
    def train(action: Literal["start", "resume", "stop"]) -> None:
        if action == "stop":
            training.stop()
        else:
            training.start(resume=action == "resume")

    @app.get("/media/{index}")
    def media(index: int, small: bool = False) -> Response:
        return _as_shown(known(index).file, _CLIP_SIDE if small else _PICTURE_SIDE)

    return app


def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, StaleAnswerError):
        return JSONResponse({"detail": "Another tab has saved meanwhile. Check what is there now, and try again."}, 409)
    if isinstance(error, RequestValidationError):
        return JSONResponse({"detail": "That cannot be used. It may be too long."}, 422)
    if isinstance(error, MediaError):
        return _with_paths({"detail": f"The file cannot be used: {error.reason}."}, 422)
    return _with_paths({"detail": str(error)}, 507 if isinstance(error, OSError) else 400)


def _with_paths(content: dict[str, Any], status: int = 200) -> Response:
    """A path may hold bytes that are no text, which JSON cannot carry."""
    text = re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(content, ensure_ascii=False))
    return Response(text, status, media_type="application/json")


def _as_shown(file: str, longest: int) -> Response:
    """Drawn again, never sent as it is: browsers lack some formats, and a table may name a file that is no picture."""
    frames = small_frames(file, _FRAMES, longest)
    if len(frames) == 1:
        return Response(as_jpeg(frames[0], quality=90), media_type="image/jpeg")
    for frame in frames:
        frame.thumbnail((_CLIP_SIDE, _CLIP_SIDE))
    content, animation = io.BytesIO(), {"append_images": frames[1:], "duration": _FRAME_MILLISECONDS}
    frames[0].save(content, "WEBP", save_all=True, method=0, **animation)
    return Response(content.getvalue(), media_type="image/webp")

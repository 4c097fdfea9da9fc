"""The routes of the review page. An input is named by its number, so no request can name a file."""

import asyncio
import io
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain, islice
from typing import Annotated, Any, Literal

from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from caption_metrics import Facts
from captioner.web.local_server import as_json_text, new_app, read_body
from captioner.web.review_advisor import Advisor
from captioner.web.review_answers import Answers, Caption, Change, StaleAnswerError
from captioner.web.review_replacing import last_replaced
from captioner.web.review_tools import add_tools
from captioner.web.review_training import Training
from dataset_scripts.attributes import by_column
from dataset_scripts.readers.items import ReadOptions
from dataset_scripts.tables.table import checked_caption
from dataset_scripts.thumbnails import as_jpeg, small_frames
from modeling_captioning.media import MediaError

Filter = Literal["to_do", "doubtful", "contradicting", "answered", "skipped", "all"]
_LISTED, _IN_GRID, _MOST_BYTES = 30, 24, 2**20
_PICTURE_SIDE, _CLIP_SIDE, _FRAMES, _FRAME_MILLISECONDS = 1280, 480, 16, 250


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
    training: Training | None = None,
    read_options: ReadOptions | None = None,
) -> FastAPI:
    app, lists = new_app("Captioner review", "review", openapi_url=None), Lists(answers, advisor)
    for kind in (ValueError, OSError):
        app.add_exception_handler(kind, _refusal)
    add_tools(app, answers, training, read_options or ReadOptions())

    def known(index: int) -> int:
        if not 0 <= index < len(answers.items):
            raise HTTPException(404, "There is no such input. Reload the page.")
        return index

    @app.get("/api/status")
    def status() -> dict[str, Any]:
        lost = [f"{answers.unmatched} answers there are for pictures that are not here."] if answers.unmatched else []
        state = training.status() if training else {"state": "none"}
        return {
            "counts": lists.counts(),
            "progress": advisor.progress,
            "training": {name: as_json_text(text) for name, text in state.items()},
            "model": advisor.model,
            "command": as_json_text(command()),
            "log": as_json_text(str(answers.log)),
            "notices": list(map(as_json_text, lost + advisor.notices)),
        }

    @app.get("/api/items")
    def listing(filter: Filter = "all", search: str = "", after: int = -1) -> dict[str, Any]:
        """Those that follow the input `after`, round to the start. What is still to do keeps its order."""
        found = lists.found(filter, search)
        start = 0 if filter == "to_do" else next((place for place, index in enumerate(found) if index > after), 0)
        shown = islice(chain(found[start:], found[:start]), _LISTED)
        return {"total": len(found), "items": [{"index": index, "id": answers.items[index].id} for index in shown]}

    @app.get("/api/items/{index}")
    def item(index: int) -> dict[str, Any]:
        own, poor = answers.items[known(index)], advisor.doubtful.get(index, ())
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

    @app.get("/api/grid")
    def grid(drafted: Annotated[tuple[str, ...], Query()] = ()) -> dict[str, Any]:
        """The `drafted` ids, and then the least sure of the captions that are ready. Asking sets the model to work."""
        waiting, suggested = lists.to_do(), advisor.caption_the_rest()
        ready = sorted(filter(waiting.__contains__, suggested), key=lambda index: suggested[index]["confidence"] or 0)
        first = [index for index, own in enumerate(answers.items) if own.id in drafted] if drafted else []
        shown = islice(dict.fromkeys(first + ready), _IN_GRID)
        cells = [item(index) | {"suggestion": suggested.get(index, {})} for index in shown]
        return {"cells": cells, "ready": len(ready), "to_do": len(waiting), "is_working": advisor.is_captioning}

    @app.put("/api/items/{index}")
    async def save(index: int, request: Request) -> dict[str, Any]:
        answer = Answer.model_validate_json(await read_body(request, _MOST_BYTES, "The captions are too long."))
        typed = [Caption(checked_caption(text.strip()), by_model) for text, by_model in answer.captions if text.strip()]
        if answer.id != answers.items[known(index)].id:
            raise HTTPException(409, "This page is from a review of other data. Reload it.")
        notes = {"suggested_by": answer.suggested_by} if answer.suggested_by else {}
        await asyncio.to_thread(answers.save_all, [Change(index, answer.revision, typed, notes)])
        return item(index)

    @app.get("/api/items/{index}/suggestions")
    async def suggestions(index: int) -> list[dict[str, Any]]:
        return await asyncio.wrap_future(advisor.suggestions(known(index)))

    @app.get("/media/{index}")
    def media(index: int, small: bool = False) -> Response:
        return _as_shown(answers.items[known(index)].file, _CLIP_SIDE if small else _PICTURE_SIDE)

    return app


def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, StaleAnswerError):
        return JSONResponse({"detail": "Another tab has saved meanwhile. Check what is there now, and try again."}, 409)
    if isinstance(error, MediaError):
        return JSONResponse({"detail": as_json_text(f"The file cannot be used: {error.reason}.")}, 422)
    return JSONResponse({"detail": as_json_text(str(error))}, 507 if isinstance(error, OSError) else 400)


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

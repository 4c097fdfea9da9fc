"""`captioner serve`: an HTTP API that captions pictures and clips, and a page to drop files on."""

import json
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.responses import EventSourceResponse, JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException as AnyRefusal

from caption_common.messages import quiet_transformers
from captioner.predictions.marking import marked, model_digest
from captioner.predictions.pipelines import confidence_options, load_pipeline, several_captions
from captioner.web import openai_answers
from captioner.web.caption_queue import CaptionQueue
from captioner.web.local_server import address_of, is_loopback, listen, new_app, run_until_stopped
from captioner.web.openai_requests import CaptionRequest, ChatRequest, ResponsesRequest, error_body
from captioner.web.options import ServeOptions
from dataset_scripts.readers.media_search import by_products
from dataset_scripts.tables.names import has_media_suffix
from dataset_scripts.thumbnails import as_jpeg, small_frames
from model_cards.versions import installed_version

logger = logging.getLogger(__name__)

_USUAL_PORT = 8000
_PREVIEW_SIDE = 480
_ROOM_FOR_TEXT = 100_000  # bytes, beside the picture of a chat
_SCHEMA = "#/components/schemas/{model}"
_FILE = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"file": _FILE, "context": {"type": "string"}}, "required": ["file"]}
_BODY = {"application/octet-stream": {"schema": _FILE}, "multipart/form-data": {"schema": _FORM}}
_REFUSALS: dict[int | str, dict[str, Any]] = {
    400: {"description": "The file is no readable picture or clip, or the facts or settings do not suit the model"},
    401: {"description": "The server has a token, and the request does not carry it"},
    413: {"description": "The file is over the size limit"},
    415: {"description": "The body is text or JSON, and not a file"},
    503: {"description": "The queue is full"},
}
_SEND_A_FILE = "Send the file itself, as the body or as the one file of a form. No URL or path is ever fetched."
_SEND_THE_TOKEN = "The token is missing or wrong. Send the header `Authorization: Bearer TOKEN`."

Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


class Caption(BaseModel):
    caption: str
    confidence: float | None = None
    confidence_kind: Literal["probability", "ranking"] | None = None
    model_mark: str | None = None


class Jpeg(Response):
    media_type = "image/jpeg"


class Health(BaseModel):
    status: str
    waiting: int | None = None
    max_queue: int | None = None
    max_bytes: int | None = None
    context_columns: list[str] | None = None


def serve(args: ServeOptions, on_ready: Callable[[str], None]) -> None:
    """`on_ready` gets the address, and then, if a token had to be made, a link to the page that holds it."""
    makes_token = not (args.token or args.no_token or is_loopback(args.host))
    if makes_token:
        args = replace(args, token=secrets.token_hex(16))
    with listen(args.host, args.port, _USUAL_PORT) as listener:
        with quiet_transformers():
            pipe = load_pipeline(args)
            app = serving_app(pipe, args, model_digest(args.sources(), args.revision, pipe.predictor.prompt))
        on_ready(address_of(listener))
        if makes_token:
            on_ready(f"{address_of(listener)}#token={args.token}")
            logger.info(
                "Requests need the token at the end of that link, as `Authorization: Bearer TOKEN`. It is new at each "
                "start, unless --token or CAPTIONER_TOKEN gives one."
            )
        run_until_stopped(app, listener)


def serving_app(pipe: Any, args: ServeOptions, digest: str = "0" * 12) -> FastAPI:
    """`digest` names the model in its marks."""
    if pipe.predictor.reads_features:
        raise ValueError("This model reads stored features, and the server takes pictures and clips.")
    options = args.decoding() | (confidence_options(pipe) if args.confidence else {})
    pipe([], batch_size=1, **options)  # Refuses wrong options now, and not at each request.
    queue, version = CaptionQueue(pipe, args), installed_version("captioner")
    # "." is wherever openapi.json was found, under whatever path a proxy has put it.
    about = {
        "version": version,
        "servers": [{"url": (args.public_url or ".").rstrip("/")}],
        "root_path_in_servers": False,
    }
    app = new_app("Captioner", "serve", is_loopback(args.host), args.public_url, bool(args.token), **about)

    def is_allowed(bearer: Bearer) -> bool:
        given = bearer.credentials if bearer else ""
        return not args.token or secrets.compare_digest(given.encode(), args.token.encode())

    async def require_token(bearer: Bearer) -> None:
        if not is_allowed(bearer):
            raise HTTPException(401, _SEND_THE_TOKEN, {"WWW-Authenticate": "Bearer"})

    guarded: dict[str, Any] = {"dependencies": [Depends(require_token)]}
    takes_file: dict[str, Any] = guarded | {
        "responses": _REFUSALS,
        "openapi_extra": {"requestBody": {"required": True, "content": _BODY}},
    }

    @app.get("/health", response_model_exclude_none=True)
    async def health(bearer: Bearer) -> Health:
        """Without the token, only the status: a load balancer needs no more."""
        if not is_allowed(bearer):
            return Health(status="ok")
        limits: dict[str, Any] = {"waiting": queue.waiting, "max_queue": args.max_queue, "max_bytes": queue.most_bytes}
        facts = list(pipe.predictor.context_columns) or None
        return Health(status="ok", context_columns=facts, **limits)

    @app.post("/caption", response_model_exclude_none=True, **takes_file)
    async def caption(request: Request, context: str | None = None, mark: bool = False) -> Caption:
        """Captions one picture or clip. `context` is a JSON object of the facts that the model needs, if any.

        `mark` adds the `model_mark` by which a table of such captions is told from a person's.
        """
        file, in_form = await _file_and_context(request, queue)
        best = (await queue.caption(file, _facts(in_form or context), options))[0]
        sureness = {name: best.get(name) for name in ("confidence", "confidence_kind")}
        record = {"caption": best["generated_text"], **sureness}
        return Caption(**(marked(record, digest) if mark else record))

    @app.post("/preview", response_class=Jpeg, **takes_file)
    async def preview(request: Request) -> Response:
        """A small JPEG of a picture, or of a frame of a clip, for files that a browser cannot show."""
        file, _ = await _file_and_context(request, queue)
        return Jpeg(await queue.preview(_small_frame, file))

    @app.post("/choose", include_in_schema=False, **guarded)
    async def choose(request: Request) -> set[str]:
        """For the page: those of a folder's paths, which come with a NUL between them, that `caption` would take."""
        paths = (await queue.receive(request, queue.most_bytes)).decode(errors="replace").split("\0")
        media = [path for path in paths if has_media_suffix(path) and "/." not in path]
        return set(media) - by_products("", media, tells=False)

    _add_openai_routes(app, pipe, queue, args, guarded)
    return app


def _add_openai_routes(app: FastAPI, pipe: Any, queue: CaptionQueue, args: ServeOptions, guarded: dict) -> None:
    names = (
        Path(source).resolve().name if Path(source).exists() else source for source in filter(None, args.sources())
    )
    model = {
        "id": "+".join(names) or "bundled",
        "object": "model",
        "created": int(time.time()),
        "owned_by": "captioner",
    }
    usual = pipe.predictor.decoding(**args.decoding())

    @app.exception_handler(AnyRefusal)
    async def refuse(request: Request, error: AnyRefusal) -> Response:
        if not request.scope["path"].removeprefix(request.scope["root_path"]).startswith("/v1/"):
            return await http_exception_handler(request, error)
        return JSONResponse(error_body(error), error.status_code, error.headers)

    @app.get("/v1/models", **guarded)
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}", **guarded)
    async def one_model(name: str) -> dict[str, Any]:
        if name != model["id"]:
            raise HTTPException(404, f"This server's one model is {model['id']}.")
        return model

    async def answer(kind: type[CaptionRequest], request: Request) -> tuple[Any, list[dict[str, Any]]]:
        asked = kind.parse(await queue.receive(request, queue.most_bytes * 4 // 3 + _ROOM_FOR_TEXT))
        if len(picture := asked.picture()) > queue.most_bytes:
            raise HTTPException(413, queue.too_large)
        options = _chat_options(pipe, asked, args.decoding(), usual)
        return asked, await queue.caption(picture, asked.facts(pipe.predictor.context_columns), options)

    name, sample = str(model["id"]), {"generated_text": "a red kite", "ended": True, "length": 3}
    a_completion = openai_answers.completion(ChatRequest(messages=[]), name, [sample])

    @app.post("/v1/chat/completions", **guarded, **_described(ChatRequest, a_completion))
    async def chat(request: Request) -> Response:
        """OpenAI's chat API, for one picture in a data URL. The answer is its caption, whatever the text asks."""
        asked, captions = await answer(ChatRequest, request)
        whole = openai_answers.completion(asked, name, captions)
        events = openai_answers.completion_events(asked, whole)
        return EventSourceResponse(events) if asked.stream else JSONResponse(whole)

    @app.post("/v1/responses", **guarded, **_described(ResponsesRequest, openai_answers.response(name, sample)))
    async def responses(request: Request) -> Response:
        """The same, through OpenAI's Responses API."""
        asked, (caption,) = await answer(ResponsesRequest, request)
        whole = openai_answers.response(name, caption)
        return EventSourceResponse(openai_answers.response_events(whole)) if asked.stream else JSONResponse(whole)

    # FastAPI knows only the bodies that it reads itself, which it does before the token and the size are checked.
    kinds: Any = [(ChatRequest, "validation"), (ResponsesRequest, "validation")]
    app.openapi()["components"]["schemas"] |= models_json_schema(kinds, ref_template=_SCHEMA)[1]["$defs"]


def _described(kind: type[CaptionRequest], example: dict[str, Any]) -> dict[str, Any]:
    body = {"application/json": {"schema": {"$ref": _SCHEMA.format(model=kind.__name__)}}}
    answer = {"application/json": {"schema": {"type": "object"}, "example": example}, "text/event-stream": {}}
    return {
        "openapi_extra": {"requestBody": {"required": True, "content": body}},
        "responses": {200: {"content": answer}, **{status: _REFUSALS[status] for status in (400, 401, 413, 503)}},
    }


def _chat_options(pipe: Any, asked: CaptionRequest, given: dict[str, Any], usual: dict[str, Any]) -> dict:
    changes = asked.decoding(usual)
    if "do_sample" in changes:  # Two ways to decode do not mix.
        given = {name: given[name] for name in given.keys() & {"max_new_tokens", "no_repeat_ngram_size"}}
    options, samples = given | changes, changes.get("do_sample", usual["do_sample"])
    if (asked.n or 1) > 1:
        options |= several_captions(pipe, {"do_sample": samples}, asked.n or 1)
    seed = {"seed": asked.seed} if samples and asked.seed is not None else {}
    return options | seed | {"return_lengths": True}


async def _file_and_context(request: Request, queue: CaptionQueue) -> tuple[bytes, Any]:
    kind = request.headers.get("content-type", "").lower()
    if kind.startswith(("application/json", "text/")):
        raise HTTPException(415, _SEND_A_FILE)
    body = await queue.receive(request, queue.most_bytes)
    if not kind.startswith("multipart/form-data"):
        return body, None

    async def receive() -> dict[str, Any]:
        return {"type": "http.request", "body": body}

    async with Request(request.scope, receive).form(max_files=1, max_fields=10) as form:
        files = [value for value in form.values() if isinstance(value, UploadFile)]
        if not files:
            raise HTTPException(400, _SEND_A_FILE)
        return await files[0].read(), form.get("context")


def _facts(text: Any) -> dict[str, Any] | None:
    try:
        facts = json.loads(text) if text else None
    except (TypeError, ValueError, RecursionError):
        facts = ""
    if not isinstance(facts, dict | None):
        raise HTTPException(400, 'The context must be a JSON object, such as {"material": "oak"}.')
    return facts


def _small_frame(file: bytes) -> bytes:
    return as_jpeg(small_frames(file, 1, _PREVIEW_SIDE)[0])

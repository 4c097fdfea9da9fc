"""`captioner serve`: an HTTP API that captions pictures and clips, and a page to drop files on.

The status is 400 for a file that cannot be read, 401 without the token, 403 for another site's page, 408 for an upload
of over a minute, 413 over `--max-megabytes`, 415 for text or JSON, and 503 while `--max-queue` requests wait. No URL or
path is ever fetched. After a batch, the server waits up to a quarter of a second for its clients to join the next.
`POST /preview` gives a small JPEG of a picture or clip, and `mark=true` adds a caption's mark.
"""

import json
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.responses import EventSourceResponse, JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException as AnyRefusal

from caption_common.messages import installed_version
from captioner.predictions.pipelines import confidence_options, load_pipeline, model_digest
from captioner.web import ServeOptions
from captioner.web.caption_queue import CaptionQueue
from captioner.web.local_server import address_of, is_loopback, listen, new_app, run_until_stopped
from captioner.web.openai_api import CaptionRequest, ChatRequest, ResponsesRequest, error_body
from dataset_scripts.readers.marks import Mark
from dataset_scripts.readers.media_search import by_products
from dataset_scripts.tables.names import has_media_suffix

logger = logging.getLogger(__name__)

_USUAL_PORT = 8000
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
_TAKES_A_FILE: dict[str, Any] = {
    "responses": _REFUSALS,
    "openapi_extra": {"requestBody": {"required": True, "content": _BODY}},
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
        pipe = load_pipeline(args)
        app = serving_app(pipe, args, model_digest(args, pipe.processor.prompt))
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
    if pipe.processor.feature_size:
        raise ValueError("This model reads stored features, and the server takes pictures and clips.")
    options = args.decoding() | (confidence_options(pipe) if args.confidence else {})
    pipe([], batch_size=1, **options)  # Refuses wrong options now, and not at each request.
    queue = CaptionQueue(pipe, args)
    # "." is wherever openapi.json was found, under whatever path a proxy has put it.
    servers = [{"url": (args.public_url or ".").rstrip("/")}]
    about = {"version": installed_version("captioner"), "servers": servers, "root_path_in_servers": False}
    app = new_app("Captioner", "serve", is_loopback(args.host), args.public_url, bool(args.token), **about)
    app.exception_handler(AnyRefusal)(_refusal)

    def is_allowed(bearer: Bearer) -> bool:
        given = bearer.credentials if bearer else ""
        return not args.token or secrets.compare_digest(given.encode(), args.token.encode())

    async def require_token(bearer: Bearer) -> None:
        if not is_allowed(bearer):
            raise HTTPException(401, _SEND_THE_TOKEN, {"WWW-Authenticate": "Bearer"})

    @app.get("/health", response_model_exclude_none=True)
    async def health(bearer: Bearer) -> Health:
        """Without the token, only the status: a load balancer needs no more."""
        if not is_allowed(bearer):
            return Health(status="ok")
        limits: dict[str, Any] = {"waiting": queue.waiting, "max_queue": args.max_queue, "max_bytes": queue.most_bytes}
        facts = pipe.processor.context_columns
        return Health(status="ok", context_columns=facts, **limits)

    # These routes read their own bodies, since FastAPI would do so before the token and the queue are checked.
    guarded = APIRouter(dependencies=[Depends(require_token)])

    @guarded.post("/caption", response_model_exclude_none=True, **_TAKES_A_FILE)
    async def caption(request: Request, context: str | None = None, mark: bool = False) -> Caption:
        """Captions one picture or clip. `context` is a JSON object of the facts that the model needs, if any.

        `mark` adds the `model_mark` by which a table of such captions is told from a person's.
        """
        file, in_form = await _file_and_context(request, queue)
        best = (await queue.caption(file, _facts(in_form or context), options))[0]
        text = best.pop("generated_text")
        return Caption(caption=text, model_mark=str(Mark.of(digest, [text])) if mark else None, **best)

    @guarded.post("/preview", response_class=Jpeg, **_TAKES_A_FILE)
    async def preview(request: Request) -> Response:
        """A small JPEG of a picture, or of a frame of a clip, for files that a browser cannot show."""
        file, _ = await _file_and_context(request, queue)
        return Jpeg(await queue.preview(file))

    @guarded.post("/choose", include_in_schema=False)
    async def choose(request: Request) -> set[str]:
        """For the page: those of a folder's paths, which come with a NUL between them, that `caption` would take."""
        paths = (await queue.receive(request, queue.most_bytes)).decode(errors="replace").split("\0")
        media = [path for path in paths if has_media_suffix(path) and "/." not in path]
        return set(media) - by_products("", media, tells=False)

    _add_openai_routes(guarded, pipe, queue, args)
    app.include_router(guarded)
    bodies: Any = [(ChatRequest, "validation"), (ResponsesRequest, "validation")]
    app.openapi()["components"]["schemas"] |= models_json_schema(bodies, ref_template=_SCHEMA)[1]["$defs"]
    return app


async def _refusal(request: Request, error: AnyRefusal) -> Response:
    if request.scope["path"].removeprefix(request.scope["root_path"]).startswith("/v1/"):
        return JSONResponse(error_body(error), error.status_code, error.headers)
    return await http_exception_handler(request, error)


def _add_openai_routes(router: APIRouter, pipe: Any, queue: CaptionQueue, args: ServeOptions) -> None:
    names = [Path(source).resolve().name if Path(source).exists() else source for source in args.sources() if source]
    own_name = "+".join(names) or "bundled"
    model = {"id": own_name, "object": "model", "created": int(time.time()), "owned_by": "captioner"}

    @router.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @router.get("/v1/models/{name:path}")
    async def one_model(name: str) -> dict[str, Any]:
        if name != own_name:
            raise HTTPException(404, f"This server's one model is {own_name}.")
        return model

    def add_route(name: str, path: str, kind: type[CaptionRequest]) -> None:
        body = {"application/json": {"schema": {"$ref": _SCHEMA.format(model=kind.__name__)}}}
        sample = {"generated_text": "a red kite", "ended": True, "length": 3}
        example = kind.model_construct().answer(own_name, [sample])
        content = {"application/json": {"schema": {"type": "object"}, "example": example}, "text/event-stream": {}}
        responses: dict = {200: {"content": content}, **{status: _REFUSALS[status] for status in (400, 401, 413, 503)}}
        extra = {"requestBody": {"required": True, "content": body}}

        @router.post(path, name=name, description=kind.__doc__, responses=responses, openapi_extra=extra)
        async def answer(request: Request) -> Response:
            asked = kind.parse(await queue.receive(request, queue.most_bytes * 4 // 3 + _ROOM_FOR_TEXT))
            picture, facts = asked.picture(), asked.facts(pipe.processor.context_columns or [])
            if len(picture) > queue.most_bytes:
                raise HTTPException(413, queue.too_large)
            whole = asked.answer(own_name, await queue.caption(picture, facts, asked.options(pipe, args.decoding())))
            return EventSourceResponse(asked.events(whole)) if asked.stream else JSONResponse(whole)

    add_route("chat", "/v1/chat/completions", ChatRequest)
    add_route("responses", "/v1/responses", ResponsesRequest)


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

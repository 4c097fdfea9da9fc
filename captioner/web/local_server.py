"""What the review page and the server share: their pages, who may ask, and how they start."""

import ipaddress
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, urlsplit

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers, MutableHeaders

LOOPBACK = "127.0.0.1"
_PAGES = Path(__file__).with_name("pages")
_KINDS = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; media-src blob:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_BEHIND_A_PROXY = "Behind a proxy, give `captioner serve` a --token, or the address that people use as --public-url."


def new_app(
    title: str, page: str, is_local: bool = True, public_url: str | None = None, has_token: bool = False, **options: Any
) -> FastAPI:
    """An app that serves `page` with its script and styles. FastAPI's own pages would load theirs from a CDN."""
    public = urlsplit(public_url or "")
    app = FastAPI(title=title, docs_url=None, redoc_url=None, **options)
    app.add_middleware(SameOriginOnly, is_local=is_local, public=public, has_token=has_token)
    modules = {f"/{file.name}": file.name for file in _PAGES.glob(f"{page}-*.js")}
    for route, name in {"/": f"{page}.html", "/page.js": f"{page}.js", "/page.css": "page.css", **modules}.items():
        app.add_route(route, partial(_send, name), include_in_schema=False)
    return app


def _send(name: str, _: Request) -> Response:
    return Response((_PAGES / name).read_bytes(), media_type=_KINDS[Path(name).suffix])


class SameOriginOnly:
    """Any site that the user has open can send requests to loopback, also under a host name of its own."""

    def __init__(self, app: Any, is_local: bool, public: SplitResult, has_token: bool) -> None:
        self.app, self.is_local, self.has_token = app, is_local, has_token
        self.public_host, self.public_path = public.netloc.lower(), public.path.rstrip("/")

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        async def send_with_headers(message: Any) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        scope["root_path"] = self.public_path  # Routes then match whether or not a proxy passes it on.
        path = scope.get("path", "").removeprefix(self.public_path)
        reason = self._refusal(Headers(scope=scope), path) if scope["type"] == "http" else None
        app = JSONResponse({"detail": reason}, 403) if reason else self.app
        await app(scope, receive, send_with_headers)

    def _refusal(self, headers: Headers, path: str) -> str | None:
        if self.has_token:  # A browser never adds it by itself, so another site can do nothing.
            return None
        host, origin, site = headers.get("host", ""), headers.get("origin"), headers.get("sec-fetch-site")
        name = _host_name(host)
        if self.is_local and not is_loopback(name) and not (name and name == _host_name(self.public_host)):
            return f"This server answers only to localhost and 127.0.0.1. {_BEHIND_A_PROXY}"
        is_link = path in ("", "/") and headers.get("sec-fetch-mode") == "navigate"
        if site in ("cross-site", "same-site") and not is_link:
            return "Requests from the pages of other sites are refused."
        # A proxy may rewrite the host. No page can set the first of these headers, nor send the second to another site.
        own = {host, self.public_host, headers.get("x-forwarded-host")} - {""}
        if origin is not None and site != "same-origin" and origin.partition("://")[2] not in own:
            return f"Requests from the pages of other sites are refused. {_BEHIND_A_PROXY}"
        return None


def _host_name(host: str) -> str:
    try:
        return "" if "@" in host else urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost"


def listen(host: str, port: int | None, usual_port: int) -> socket.socket:
    """Before the model loads, so that a port in use is found at once. With no port named, any free one will do."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if port is None:
        with suppress(OSError):
            return socket.create_server((host, usual_port), family=family)
    try:
        return socket.create_server((host, port or 0), family=family)
    except (OSError, OverflowError) as error:
        raise OSError(f"Cannot listen on {host}, port {port}: {error}. Choose another --port.") from error


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


def server_for(app: FastAPI) -> uvicorn.Server:
    settings: dict[str, Any] = {"log_config": None, "access_log": False, "ws": "none", "proxy_headers": False}
    return uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=30, **settings))


def run_until_stopped(app: FastAPI, listener: socket.socket) -> None:
    with suppress(KeyboardInterrupt):  # That is how a server is meant to end.
        server_for(app).run([listener])

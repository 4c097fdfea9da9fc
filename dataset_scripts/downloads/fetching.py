"""Fetches one GIF, and tells a link that is gone from one that may work later."""

import http.client
import io
import time
import urllib.error
import urllib.request
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from importlib.metadata import version
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote, unquote, urlsplit

MAX_GIF_BYTES = 100_000_000
# A server that sends a byte now and then never trips the socket's own timeout.
_TIMEOUTS_PER_BODY = 10
_PASSING_STATUSES = (408, 425, 429)


class GoneError(Exception):
    """Asking again will not help."""


class TryLaterError(Exception):
    """`pause` is set when the server asks everyone to slow down: the seconds it names, or 0."""

    def __init__(self, reason: str, pause: float | None = None) -> None:
        super().__init__(reason)
        self.pause = pause


class _SameFileRedirects(urllib.request.HTTPRedirectHandler):
    """Tumblr moves GIFs between hosts under the same name, and sends removed ones to a placeholder picture."""

    def redirect_request(self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Any:
        if urlsplit(newurl).scheme not in ("http", "https") or _stem(newurl) != _stem(req.full_url):
            fp.close()
            raise GoneError(f"redirects to another file, {newurl[:200]}")
        return super().redirect_request(req, fp, code, msg, headers, newurl)


def _stem(link: str) -> str:
    return PurePosixPath(unquote(urlsplit(link).path)).stem


def gif_opener() -> urllib.request.OpenerDirector:
    opener = urllib.request.build_opener(_SameFileRedirects)
    # Tumblr answers with a web page, or with WebP, to clients that accept them.
    opener.addheaders = [("User-Agent", f"captioner/{version('captioner')}"), ("Accept", "image/gif")]
    return opener


def fetch_gif(opener: urllib.request.OpenerDirector, link: str, timeout: float) -> bytes:
    try:
        with opener.open(quote(link, safe="%/:=&?~#+!$,;'@()*[]"), timeout=timeout) as response:
            content = _body(response, time.monotonic() + _TIMEOUTS_PER_BODY * timeout)
    except urllib.error.HTTPError as error:
        error.close()
        if error.code in (429, 503):
            raise TryLaterError(f"HTTP {error.code}", _seconds(error.headers.get("Retry-After", ""))) from None
        is_passing = error.code >= 500 or error.code in _PASSING_STATUSES
        raise (TryLaterError if is_passing else GoneError)(f"HTTP {error.code}") from None
    except (http.client.InvalidURL, ValueError) as error:
        if not isinstance(error, OSError):  # a certificate error is both
            raise GoneError(f"not a valid link ({error})") from None
        raise TryLaterError(str(error)) from None
    except (OSError, http.client.HTTPException) as error:
        raise TryLaterError(str(getattr(error, "reason", error)) or type(error).__name__) from None
    if not is_whole_gif(content):
        raise TryLaterError("the GIF is cut off or damaged")
    return content


def _body(response: Any, deadline: float) -> bytes:
    content = bytearray()
    while block := response.read1(1 << 16):
        content += block
        if not b"GIF8".startswith(content[:4]):
            raise GoneError(f"not a GIF (sent as {response.headers.get_content_type()})")
        if len(content) > MAX_GIF_BYTES:
            raise GoneError(f"larger than the limit of {MAX_GIF_BYTES:,} bytes")
        if time.monotonic() > deadline:
            raise TryLaterError("the server is too slow")
    return bytes(content)


def _seconds(retry_after: str) -> float:
    if retry_after.strip().isdecimal():
        return float(retry_after)
    try:
        return max(0.0, (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds())
    except (ValueError, TypeError):
        return 0.0


def is_whole_gif(content: bytes) -> bool:
    """Decoders accept a GIF that is cut between two frames."""
    from modeling_captioning.media_formats import gif_delays, is_gif  # Late, since it brings in torch.

    try:
        return is_gif(content) and bool(gif_delays(io.BytesIO(content)))
    except ValueError:
        return False

"""Turns a path, a URL, bytes or a file object into a binary stream that can seek."""

import http.client
import io
import os
import stat
import string
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from .media_limits import DOWNLOAD_SECONDS, MAX_STREAM_BYTES, SILENCE_SECONDS, Refusal, truncated


def is_url(source: object) -> bool:
    return isinstance(source, str) and source[:8].lower().startswith(("http://", "https://"))


@contextmanager
def open_stream(source: Any) -> Iterator[IO[bytes]]:
    if is_url(source):
        with _download(source) as stream:
            yield stream
    elif isinstance(source, str | os.PathLike):
        # Opening a pipe would wait for ever for its writer.
        if not stat.S_ISREG(Path(source).stat().st_mode):
            raise Refusal("it is not a regular file; save it to one first")
        with Path(source).open("rb") as stream:
            yield stream
    elif isinstance(source, bytes | bytearray | memoryview):
        yield io.BytesIO(source)
    elif not hasattr(source, "read"):
        raise Refusal("it is not media; give a path, a URL, bytes, a binary file, a PIL image, an array or frames")
    elif getattr(source, "closed", False):
        raise Refusal("the file is closed; keep it open, or give its path")
    elif not isinstance(source.read(0), bytes):
        raise Refusal("it was opened as text; open it with mode 'rb'")
    elif hasattr(source, "seekable") and source.seekable():
        position = source.tell()
        try:
            yield source
        finally:
            source.seek(position)
    else:
        with _spooled(source) as stream:
            yield stream


@contextmanager
def _download(url: str) -> Iterator[IO[bytes]]:
    deadline = time.monotonic() + DOWNLOAD_SECONDS
    try:
        with _request(url) as response:
            promised = response.length
            _check_length(promised or 0)
            with _spooled(response, deadline) as stream:
                if promised is not None and stream.tell() < promised:
                    raise truncated("download")
                yield stream
    except urllib.error.HTTPError as error:
        error.close()
        raise Refusal(f"the server answered {error.code} {error.reason}; check the address") from error
    except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
        cause = getattr(error, "reason", error)
        if isinstance(cause, TimeoutError):
            cause = f"the server was silent for the limit of {SILENCE_SECONDS:g} seconds"
        raise Refusal(f"the download failed ({cause}); check the address and try again") from error


def _request(url: str) -> http.client.HTTPResponse:
    # Unlike the default opener, this one has no handler for a redirect to another protocol.
    opener = urllib.request.OpenerDirector()
    for handler in (
        urllib.request.ProxyHandler,
        urllib.request.HTTPHandler,
        urllib.request.HTTPSHandler,
        urllib.request.HTTPRedirectHandler,
        urllib.request.HTTPErrorProcessor,
        urllib.request.HTTPDefaultErrorHandler,
        urllib.request.UnknownHandler,
    ):
        opener.add_handler(handler())
    try:
        parts = urllib.parse.urlsplit(url)
        path, query = (urllib.parse.quote(part, safe=string.punctuation) for part in (parts.path, parts.query))
        request = urllib.request.Request(parts._replace(path=path, query=query).geturl())
        request.add_header("User-Agent", "captioner")
        return opener.open(request, timeout=SILENCE_SECONDS)
    except ValueError as error:
        raise urllib.error.URLError(error) from error


@contextmanager
def _spooled(source: Any, deadline: float = float("inf")) -> Iterator[IO[bytes]]:
    # `read1` returns what has arrived, so a trickle of bytes cannot outlast the deadline.
    read = getattr(source, "read1", source.read)
    with tempfile.SpooledTemporaryFile(max_size=2**24) as stream:
        while chunk := read(2**16):
            _check_length(stream.tell() + len(chunk))
            if time.monotonic() > deadline:
                raise Refusal(f"the download took over the limit of {DOWNLOAD_SECONDS:g} seconds; save it to a file")
            stream.write(chunk)
        yield stream


def _check_length(length: int) -> None:
    if length > MAX_STREAM_BYTES:
        raise Refusal(f"it is over the limit of {MAX_STREAM_BYTES:,} bytes for a stream; save it to a file first")

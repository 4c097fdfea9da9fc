"""Downloads TGIF's clips politely, so that a run can be stopped at any moment and started again.

A link that gives a 404, a redirect to another file name, anything but a GIF or over 100 MB is listed in `gone.tsv`, and
not asked again unless you give `--retry-gone`. A 429 or 503 pauses every worker. Other failures are retried, and after
20 such links in a row the run stops. It exits 1 if links are left. It is tested against a local server only, and a
placeholder that is served with no redirect would be kept.
"""

import http.client
import io
import random
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from importlib.metadata import version
from multiprocessing.pool import ThreadPool
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import tenacity
from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from caption_common.atomic import write_file
from caption_common.options import option

GONE_LIST = "gone.tsv"
_GONE_HEADER = "# Links that are gone, and why. Format version 1."
_FAILURES_IN_A_ROW = 20
_LONGEST_PAUSE = 900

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


_Outcome = tuple[str, GoneError | TryLaterError | None]  # A link, and why it was not saved.


@dataclass(frozen=True)
class DownloadSettings:
    rate: float = option(4.0, "most requests a second, over all workers")
    workers: int = option(4, "most downloads at a time", least=1)
    retries: int = option(4, "further tries after a failure that may pass", least=0)
    backoff: float = option(1.0, "seconds before the first retry, doubled for each later one", least=0)
    timeout: float = option(30.0, "seconds to wait for a silent server")
    retry_gone: bool = option(False, f"ask again for the links in {GONE_LIST}")

    def __post_init__(self) -> None:
        for name in ("rate", "timeout"):
            if getattr(self, name) <= 0:
                raise ValueError(f"--{name} is {getattr(self, name)}; it must be more than 0.")


@dataclass
class DownloadReport:
    """`gone` and `failed` give the reason for each link. Failed and untried links are tried by the next run."""

    downloaded: int = 0
    present: int = 0
    untried: int = 0
    gone: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)


def download_gifs(names: Mapping[str, str], folder: Path, settings: DownloadSettings) -> DownloadReport:
    """Saves each link of `names` in `folder`, under its name."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / ".download.lock", timeout=0):
            return _download(names, folder, settings)
    except Timeout:
        raise ValueError(f"Another download is writing to {folder}. Wait for it, or stop it.") from None


def _download(names: Mapping[str, str], folder: Path, settings: DownloadSettings) -> DownloadReport:
    for leftover in folder.glob(".*.partial"):
        leftover.unlink()
    gone = _read_gone(folder / GONE_LIST)
    missing = {link: folder / name for link, name in names.items() if not (folder / name).is_file()}
    gone = {
        link: reason
        for link, reason in gone.items()
        if link not in names or (link in missing and not settings.retry_gone)
    }
    wanted = {link: path for link, path in missing.items() if link not in gone}
    report = DownloadReport(present=len(names) - len(missing), untried=len(wanted))
    report.gone = {link: reason for link, reason in gone.items() if link in names}
    lines = [_GONE_HEADER, *(f"{link}\t{reason}" for link, reason in gone.items()), ""]
    write_file(folder / GONE_LIST, "\n".join(lines))
    failures_in_a_row = 0
    with (
        (folder / GONE_LIST).open("a", encoding="utf-8") as gone_list,
        closing(_outcomes(wanted, settings)) as outcomes,
    ):
        for link, error in tqdm(outcomes, total=len(wanted), desc="Downloading", unit="GIF", delay=1):
            report.untried -= 1
            reason = "".join(character if character.isprintable() else " " for character in str(error))
            failures_in_a_row = failures_in_a_row + 1 if isinstance(error, TryLaterError) else 0
            if error is None:
                report.downloaded += 1
            elif isinstance(error, GoneError):
                report.gone[link] = reason
                print(link, reason, sep="\t", file=gone_list, flush=True)
            else:
                report.failed[link] = reason
                if failures_in_a_row >= _FAILURES_IN_A_ROW or (error.pause or 0) > _LONGEST_PAUSE:
                    break  # the network is down, or the server wants no more today
    return report


def _outcomes(wanted: dict[str, Path], settings: DownloadSettings) -> Generator[_Outcome, None, None]:
    downloader = _Downloader(settings, wanted)
    pool = ThreadPool(settings.workers)
    try:
        # In a new order each run, so that a stretch of failing links cannot stop every run at the same place.
        yield from pool.imap_unordered(downloader.save, random.sample(list(wanted), len(wanted)))
    finally:
        downloader.stopping.set()
        pool.terminate()
        pool.join()


class _Downloader:
    """All workers share one pace, and one pause when the server asks for it."""

    def __init__(self, settings: DownloadSettings, paths: dict[str, Path]) -> None:
        self.stopping = threading.Event()
        self._settings, self._paths = settings, paths
        self._opener = gif_opener()
        self._lock = threading.Lock()
        self._next_request = 0.0

    def save(self, link: str) -> _Outcome:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_worth_retrying),
            stop=tenacity.stop_after_attempt(self._settings.retries + 1) | tenacity.stop_when_event_set(self.stopping),
            wait=tenacity.wait_exponential(self._settings.backoff, max=_LONGEST_PAUSE),
            sleep=tenacity.sleep_using_event(self.stopping),
            reraise=True,
        )
        try:
            content = retrying(self._fetch, link)
        except (GoneError, TryLaterError) as error:
            return link, error
        write_file(self._paths[link], content)
        return link, None

    def _fetch(self, link: str) -> bytes:
        self._wait_for_turn()
        try:
            return fetch_gif(self._opener, link, self._settings.timeout)
        except TryLaterError as error:
            if error.pause is not None:
                with self._lock:
                    resume_at = time.monotonic() + max(error.pause, self._settings.backoff)
                    self._next_request = max(self._next_request, resume_at)
                if error.pause > _LONGEST_PAUSE:
                    raise TryLaterError(f"{error}, with a request to wait {error.pause:,.0f} s", error.pause) from None
            raise

    def _wait_for_turn(self) -> None:
        while not self.stopping.is_set():
            with self._lock:
                early = self._next_request - time.monotonic()
                if early <= 0:
                    self._next_request = time.monotonic() + 1 / self._settings.rate
                    return
            self.stopping.wait(min(early, _LONGEST_PAUSE))
        raise TryLaterError("stopped")


def _is_worth_retrying(error: BaseException) -> bool:
    return isinstance(error, TryLaterError) and (error.pause or 0) <= _LONGEST_PAUSE


def _read_gone(path: Path) -> dict[str, str]:
    if not path.exists():
        return {}
    # The last piece is empty, or a line that a killed run left unfinished.
    lines = path.read_text(encoding="utf-8", errors="replace").split("\n")[:-1]
    if lines[:1] != [_GONE_HEADER]:
        raise ValueError(f"{path} is not a list of gone links that this version can read. Move it away, or upgrade.")
    return {link: reason for link, _, reason in (line.partition("\t") for line in lines[1:]) if reason}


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
    from modeling_captioning.media_clips import gif_delays
    from modeling_captioning.media_pictures import is_gif

    try:
        return is_gif(content) and bool(gif_delays(io.BytesIO(content)))
    except ValueError:
        return False

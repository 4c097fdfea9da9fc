import io
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from modeling_captioning import media
from modeling_captioning.media import read_frames


@pytest.fixture
def server(quadrants, write_video, numbered, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    quadrants.save(stream := io.BytesIO(), "PNG")
    picture, clip = stream.getvalue(), write_video(tmp_path / "clip.mp4", numbered(3)).read_bytes()
    requests, finished = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            status, headers, body = {
                "/caf%C3%A9%20one.png": (200, {"Content-Length": len(picture)}, picture),
                "/clip": (200, {}, clip),
                "/moved": (302, {"Location": "/clip"}, b""),
                "/loop": (302, {"Location": "/loop"}, b""),
                "/to-file": (302, {"Location": (tmp_path / "clip.mp4").as_uri()}, b""),
                "/to-ftp": (302, {"Location": f"ftp://127.0.0.1:{self.server.server_port}/clip"}, b""),
                "/cut": (200, {"Content-Length": len(picture) + 1}, picture),
                "/huge": (200, {"Content-Length": 2**31}, b""),
                "/page.gif": (200, {}, b"<html>Sign in</html>"),
                "/silent": (200, {}, b""),
                "/trickle": (200, {}, b""),
            }.get(self.path, (404, {}, b""))
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(body)
                while self.path in ("/silent", "/trickle") and not finished.wait(0.01):
                    self.wfile.write(b"." if self.path == "/trickle" else b"")

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{http.server_port}", requests=requests)
        finished.set()
        http.shutdown()


def test_pictures_and_clips_are_fetched(server, quadrants, numbers):
    assert read_frames(f"{server.url}/café one.png", 3) == [quadrants]
    assert numbers(read_frames(f"{server.url}/moved", 3)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("gone", "404"),
        ("loop", "302"),
        ("to-file", "302"),
        ("to-ftp", "unknown url type: ftp"),
        ("cut", "truncated"),
        ("huge", "limit of 1,073,741,824 bytes"),
        ("page.gif", "HTML page"),
    ],
)
def test_bad_answers(path, cause, server, refusal):
    assert cause in refusal(f"{server.url}/{path}")


@pytest.mark.parametrize(
    ("path", "limit", "value"),
    [("silent", "SILENCE_SECONDS", 0.2), ("trickle", "DOWNLOAD_SECONDS", 0.1), ("clip", "MAX_STREAM_BYTES", 100)],
)
def test_a_download_is_bounded(path, limit, value, server, refusal, monkeypatch):
    monkeypatch.setattr(media, limit, value)
    assert f"limit of {value}" in refusal(f"{server.url}/{path}")


@pytest.mark.parametrize("url", ["http://", "http://[unclosed/a.png"])
def test_a_malformed_address(url, refusal):
    assert "check the address" in refusal(url)


def test_only_a_url_given_as_a_string_is_fetched(server, refusal, tmp_path):
    url = f"{server.url}/clip"
    playlist = tmp_path / "list.m3u8"
    playlist.write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n", encoding="utf-8")
    assert "playlist" in refusal(playlist)
    assert "not fetched" in refusal({"path": url, "bytes": None})
    assert "does not exist" in refusal(type(tmp_path)(url))
    assert server.requests == []

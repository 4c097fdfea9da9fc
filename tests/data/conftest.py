import io
import json
import os
import subprocess
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from PIL import Image

from dataset_scripts.readers.annotations import read_annotations


@pytest.fixture
def write(tmp_path):
    """Writes text, bytes or JSON under the test's folder."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        path.write_bytes(content.encode("utf-8") if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture(scope="session")
def picture_bytes():
    """A small PNG of a colour that depends on the name."""

    def draw(name):
        buffer = io.BytesIO()
        Image.new("RGB", (16, 16), tuple(zlib.crc32(name.encode()).to_bytes(4)[:3])).save(buffer, "PNG")
        return buffer.getvalue()

    return draw


@pytest.fixture
def pictures(write, picture_bytes):
    return lambda *names: [str(write(name, picture_bytes(name))) for name in names]


@pytest.fixture(scope="session")
def captions_of():
    """`{split: {id: captions}}` of a source."""

    def read(source, **options):
        splits = read_annotations(source, **options).splits
        return {split: {item.id: item.captions for item in items} for split, items in splits.items()}

    return read


@pytest.fixture(scope="session")
def python():
    def run(code, *arguments, **environment):
        command = [sys.executable, "-c", code, *map(str, arguments)]
        environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), **environment}
        done = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def serve(monkeypatch):
    """Starts a server on loopback that answers with `respond(request)`, and gives its address."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    servers = []

    def start(respond):
        class Request(BaseHTTPRequestHandler):
            def do_GET(self):
                try:
                    respond(self)
                except ConnectionError:
                    self.close_connection = True

            do_HEAD = do_POST = do_GET

            def send(self, status, body=b"", headers=()):
                self.send_response(status)
                for name, value in {"Content-Length": len(body), **dict(headers)}.items():
                    if value is not None:
                        self.send_header(name, str(value))
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(body)

            def log_message(self, *_):
                pass

        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), Request))
        threading.Thread(target=servers[-1].serve_forever, args=(0.02,), daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()

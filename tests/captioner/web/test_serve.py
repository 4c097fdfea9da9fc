import asyncio
import io
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from PIL import Image

from captioner.web import ServeOptions
from captioner.web.caption_queue import Batcher
from tests.paths import ROOT

CHAT_ROUTES = ("/v1/models", "/v1/models/{name}", "/v1/chat/completions", "/v1/responses")


def test_concurrent_requests_share_batches_and_each_gets_its_own_caption(serve, pipe, shapes, gate, wait_for):
    files, ask = shapes["validation"]["file"][:16], serve(batch_size=8, max_queue=16)
    with ThreadPoolExecutor(16) as pool:
        answers = [pool.submit(ask, "POST", "/caption", Path(file).read_bytes()) for file in files]
        wait_for(lambda: ask("GET", "/health").json["waiting"] == 16)
        full = ask("POST", "/caption", b"one more")
        gate.set()
    assert (full.status, full.headers["retry-after"]) == (503, "1") and 1 < max(gate.sizes) <= 8
    expected = [{"caption": own[0]["generated_text"]} for own in pipe(files)]
    assert [answer.result().json for answer in answers] == expected and len(set(map(str, expected))) > 3
    assert ask("GET", "/health").json["waiting"] == 0


def test_a_form_and_a_clip_are_taken(serve, pipe, shapes):
    first, clip = Image.open(shapes["test"][0]["file"]), io.BytesIO()
    first.save(clip, "GIF", save_all=True, append_images=[first.rotate(90)])
    form = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n%b\r\n--b--\r\n' % clip.getvalue()
    answer = serve(confidence=True)("POST", "/caption", form, Content_Type="multipart/form-data; boundary=b").json
    (expected,) = pipe(clip.getvalue(), return_confidence=True)
    assert answer == pytest.approx({"caption": expected.pop("generated_text"), **expected})
    assert set(answer) == {"caption", "confidence", "confidence_kind"}


def test_refusals_are_clear_and_no_address_or_path_is_followed(serve, shapes):
    ask = serve(max_megabytes=0.01)
    for body, headers, status, cause in [
        (b"", {}, 400, "empty"),
        (shapes["test"][0]["file"], {}, 400, "not a picture"),
        (ask.url + "health", {}, 400, "not a picture"),
        ({"url": ask.url}, {"Content_Type": "application/json"}, 415, "ever fetched"),
        (b"junk", {"Content_Type": "multipart/form-data; boundary=b"}, 400, ""),
        (None, {"Content_Length": "99999999999"}, 413, "0.01 MB"),
        (iter([b"0" * 20000]), {}, 413, "0.01 MB"),
        (b"0", {"Host": "other.example"}, 403, "localhost"),
        (b"0", {"Origin": "http://other.example"}, 403, "other sites"),
    ]:
        answer = ask("POST", "/caption", body, **headers)
        assert answer.status == status and cause in answer.json["detail"]
    assert set(ask("GET", "/openapi.json").json["paths"]) == {"/health", "/caption", "/preview", *CHAT_ROUTES}


def test_a_given_token_is_needed_on_loopback_too_and_before_the_upload_is_read(serve, shapes):
    ask, picture = serve(token="s3cret"), Path(shapes["test"][0]["file"]).read_bytes()
    for wrong in ("", "s3cret", "Bearer", "Bearer s3cre", "Bearer s3crets", "Bearer s3crét", "Basic s3cret"):
        # The body never comes, so an answer shows that nothing waited for it.
        answer = ask("POST", "/caption", None, Content_Length="1000", Authorization=wrong)
        assert (answer.status, answer.headers["www-authenticate"]) == (401, "Bearer")
        assert ask("GET", "/health", Authorization=wrong).json == {"status": "ok"}
    assert ask("POST", "/caption", picture, Authorization="bearer s3cret").status == 200
    assert ask("GET", "/health", Authorization="Bearer s3cret").json["waiting"] == 0
    assert not any(b"s3cret" in ask("GET", path).content for path in ("/", "/page.js", "/openapi.json"))


def test_the_token_comes_from_the_flag_or_else_the_environment(monkeypatch):
    monkeypatch.setenv("CAPTIONER_TOKEN", "inherited")
    assert (ServeOptions().token, ServeOptions(token="own").token) == ("inherited", "own")
    for unsendable in ("", "two words", "clé"):
        with pytest.raises(ValueError, match="must be ASCII"):
            ServeOptions(token=unsendable)


def test_off_loopback_a_given_token_is_used_and_never_shown(captioner, tiny_model_folder, shapes, run_app, monkeypatch):
    apps, picture = [], Path(shapes["test"][0]["file"]).read_bytes()
    monkeypatch.setattr("captioner.web.serving.run_until_stopped", lambda app, _: apps.append(app))
    monkeypatch.setenv("CAPTIONER_TOKEN", "s3cret")
    result = captioner("serve", "--model", tiny_model_folder, "--host=0.0.0.0", "--port=0")
    assert re.fullmatch(r"http://0\.0\.0\.0:\d+/\n", result.out) and "s3cret" not in result.err
    ask = run_app(apps[0])
    assert ask("POST", "/caption", picture).status == 401
    assert ask("POST", "/caption", picture, Authorization="Bearer s3cret").status == 200


def test_off_loopback_a_token_is_made_if_none_is_given(tiny_model_folder, shapes, client):
    command = [sys.executable, "-m", "caption_cli", "serve", "--model", tiny_model_folder, "--host=0.0.0.0", "--port=0"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CAPTIONER_TOKEN": ""}
    picture = Path(shapes["test"][0]["file"]).read_bytes()
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            address = re.fullmatch(r"(http://0\.0\.0\.0:(\d+)/)\n", server.stdout.readline())
            token = re.fullmatch(rf"{address[1]}#token=(\w{{32}})\n", server.stdout.readline())[1]
            ask = client(int(address[2]))
            assert ask("POST", "/caption", picture).status == 401
            assert ask("POST", "/caption", picture, Authorization=f"Bearer {token}").status == 200
        finally:
            server.kill()
        assert token not in server.stdout.read() + server.stderr.read()


def test_an_input_that_fails_leaves_the_rest_of_its_batch_alone():
    async def run():
        batcher = Batcher(lambda numbers: [6 // number for number in numbers], size=4)
        return await asyncio.gather(*map(batcher, [1, 0, 2, 3, 6]), return_exceptions=True)

    first, failed, *others = asyncio.run(run())
    assert [first, *others] == [6, 3, 2, 1] and isinstance(failed, ZeroDivisionError)


def test_clients_that_keep_sending_come_to_share_one_batch(monkeypatch):
    monkeypatch.setattr("captioner.web.caption_queue._PAUSE_SHARE", 1e9)
    monkeypatch.setattr("captioner.web.caption_queue._LONGEST_PAUSE", 60)
    sizes = []

    async def run():
        batcher = Batcher(lambda numbers: sizes.append(len(numbers)) or numbers, size=8)

        async def client(requests, is_late):
            while is_late and not sizes:
                await asyncio.sleep(0)
            return [await batcher(number) for number in range(requests)]

        return await asyncio.gather(client(4, False), *(client(3, True) for _ in range(3)))

    assert asyncio.run(run()) == [[0, 1, 2, 3]] + [[0, 1, 2]] * 3
    assert sizes == [1, 4, 4, 4]


def test_stalled_uploads_take_no_place_in_the_queue_but_their_bytes_are_bounded(serve, shapes, wait_for):
    ask, picture = serve(max_queue=2, max_megabytes=0.01), Path(shapes["test"][0]["file"]).read_bytes()
    with ExitStack() as stack:

        def stall(sent):
            upload = stack.enter_context(socket.create_connection(("127.0.0.1", ask.port)))
            upload.sendall(b"POST /caption HTTP/1.1\r\nHost: localhost\r\nContent-Length: 10000\r\n\r\n" + b"0" * sent)

        for _ in range(64):
            stall(1)
        assert ask("GET", "/health").json["waiting"] == 0 and ask("POST", "/caption", picture).status == 200
        stall(9950)
        stall(9950)
        wait_for(lambda: ask("POST", "/caption", picture).status == 503)
    wait_for(lambda: ask("POST", "/caption", picture).status == 200)

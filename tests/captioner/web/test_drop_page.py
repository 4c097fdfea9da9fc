"""The page of `captioner serve`, in a browser."""

import base64
import io
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

import captioner

DONE = ("css selector", ".caption:not(.faint)")
LOADED = "return !window.isOld && document.readyState === 'complete' && location.href"


def test_the_page_takes_the_token_from_its_link_or_asks_for_it(serve, pipe, shapes, browser, wait_for):
    file, url = shapes["test"][0]["file"], serve(token="s3+cret").url
    expected = pipe(file)[0]["generated_text"]

    def caption():
        browser.find_element("id", "files").send_keys(file)
        return wait_for(lambda: browser.find_elements("css selector", "li:first-child .caption:not(.faint)"))[0].text

    browser.get(url)
    field = browser.find_element("id", "token")
    wait_for(field.is_displayed)
    field.send_keys("s3+cre")
    assert "Enter the server's token" in caption()
    field.send_keys("t")
    wait_for(lambda: browser.find_element("id", "verdict").text == "Accepted.")
    assert caption() == expected

    browser.switch_to.new_window("tab")
    browser.get(f"{url}#token=s3+cret")
    assert caption() == expected and browser.current_url == url
    browser.refresh()
    assert caption() == expected and not browser.find_element("id", "token").is_displayed()


def test_the_page_captions_files_and_shows_their_names_as_text(serve, pipe, shapes, browser, tmp_path, wait_for):
    good, bad = tmp_path / "<u>a.png", tmp_path / "notes.png"
    good.write_bytes(Path(shapes["test"][0]["file"]).read_bytes())
    bad.write_text("no picture")
    browser.get(serve().url)
    browser.find_element("id", "files").send_keys(f"{good}\n{bad}")
    wait_for(lambda: len(browser.find_elements("css selector", ".caption:not(.faint)")) == 2)
    texts = [element.text for element in browser.find_elements("css selector", "#results p")]
    assert texts[:2] == [pipe(str(good))[0]["generated_text"], "<u>a.png"] and "cannot be captioned" in texts[2]


def test_the_page_shows_a_percentage_only_for_a_probability(serve, pipe, shapes, browser, confidence_kind, wait_for):
    file = shapes["test"][0]["file"]
    browser.get(serve(confidence=True).url)
    browser.find_element("id", "files").send_keys(file)
    (shown,) = wait_for(lambda: browser.find_elements("css selector", ".caption:not(.faint)"))
    (best,) = pipe(file, return_confidence=True)
    chance = f" ({best['confidence']:.0%} sure)" if confidence_kind == "probability" else ""
    assert shown.text == best["generated_text"] + chance


def test_a_folder_is_captioned_kept_over_reload_and_leaving_and_saved(serve, pipe, shapes, browser, tmp_path, wait_for):
    (folder := tmp_path / "=trip" / "day 1").mkdir(parents=True)
    shutil.copyfile(shapes["test"][0]["file"], folder / "a.png")
    Image.open(shapes["test"][1]["file"]).save(folder / 'b "2".tiff')  # No browser shows this kind.
    (folder / "notes.txt").write_text("no picture")
    expected = [pipe(str(folder / name))[0]["generated_text"] for name in ("a.png", 'b "2".tiff')]
    url = serve(max_megabytes=5).url
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)})
    browser.get(url)
    wait_for(lambda: "5 MB" in browser.find_element("id", "limit").text)
    browser.find_element("id", "folder").send_keys(str(folder.parent))
    wait_for(lambda: browser.find_element("id", "count").text == "2 of 2 captioned")
    # The driver may return before a page has loaded, and its own Back then fails. So each page is waited for.
    for detour in ([], [url + "health"]):
        browser.execute_script("window.isOld = true")
        for address in [*detour, url]:
            browser.get(address)
            wait_for(lambda address=address: browser.execute_script(LOADED) == address)
        assert [one.text for one in browser.find_elements(*DONE)] == expected
        assert len(browser.find_elements("css selector", "#results img[src^='data:image/jpeg']")) == 2

    browser.find_element("id", "save").click()
    table = tmp_path / "captions.csv"
    wait_for(lambda: table.exists() and table.stat().st_size)  # The browser first reserves the name.
    assert '"./=trip/day 1/a.png"' in table.read_text()
    rows = captioner.load_captions(table)["train"]
    assert rows["model_captions"][:] == [[text] for text in expected] and not any(rows["captions"][:])
    assert all(Path(file).is_file() for file in rows["file"])


def test_a_folder_that_is_dropped_again_has_a_row_for_each_file_that_caption_takes(
    serve, shapes, tiny_model_folder, browser, gate, tmp_path, wait_for
):
    taken = ["1.png", "@anna.png", "@home/2.png", "day/1.png", "day/3.PNG", "day/4.jpg"]
    others = ["@eaDir/1.png/thumb.png", "#recycle/5.png", "1-masklabel.png", ".hidden/6.png", "day/4.MOV", "notes.txt"]
    for name in taken + others:
        (file := tmp_path / "trip" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(shapes["test"][0]["file"], file)
    browser.get(serve().url)
    browser.find_element("id", "folder").send_keys(str(tmp_path / "trip"))
    wait_for(lambda: browser.find_element("id", "count").text)
    browser.refresh()
    wait_for(lambda: "The page was left" in browser.find_element("id", "results").text)
    gate.set()
    browser.find_element("id", "folder").send_keys(str(tmp_path / "trip"))
    wait_for(lambda: browser.find_elements("css selector", "#results img"))
    wait_for(lambda: not browser.find_elements("css selector", ".caption.faint"))
    names = sorted(one.text for one in browser.find_elements("css selector", "#results .name"))
    by_command = captioner.caption(tmp_path / "trip", model=tiny_model_folder)
    assert names == [f"trip/{name}" for name in taken]
    assert names == sorted(Path(one["file"]).relative_to(tmp_path).as_posix() for one in by_command)
    assert browser.find_element("id", "count").text == "6 of 6 captioned"
    assert "Passed over" in browser.find_element("id", "passed-over").text


def test_the_thumbnail_of_a_white_logo_is_not_blank(serve, browser, tmp_path, wait_for):
    logo = Image.new("RGBA", (64, 64), (255, 255, 255, 0))
    logo.paste("white", (16, 16, 48, 48))
    logo.save(tmp_path / "logo.png")
    browser.get(serve().url)
    browser.find_element("id", "files").send_keys(str(tmp_path / "logo.png"))
    (shown,) = wait_for(lambda: browser.find_elements("css selector", "#results img"))
    thumbnail = Image.open(io.BytesIO(base64.b64decode(shown.get_attribute("src").partition(",")[2]))).convert("L")
    assert thumbnail.getpixel((32, 32)) > thumbnail.getpixel((2, 2)) + 100


def test_two_files_of_one_name_keep_a_row_each(serve, shapes, browser, tmp_path, wait_for):
    browser.get(serve().url)
    for folder, side, rows in [("a", 32, 1), ("b", 64, 2), ("b", 64, 2)]:
        (tmp_path / "in" / folder).mkdir(parents=True, exist_ok=True)
        Image.open(shapes["test"][0]["file"]).resize((side, side)).save(file := tmp_path / "in" / folder / "1.png")
        browser.find_element("id", "files").send_keys(str(file))
        wait_for(lambda: not browser.find_elements("css selector", ".caption.faint"))
        assert browser.find_element("id", "count").text == f"{rows} of {rows} captioned"


def test_it_waits_for_a_full_queue(serve, shapes, browser, gate, wait_for):
    ask, file = serve(max_queue=1), shapes["test"][0]["file"]
    browser.get(ask.url)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ask, "POST", "/caption", Path(file).read_bytes())
        wait_for(lambda: ask("GET", "/health").json["waiting"])
        browser.find_element("id", "files").send_keys(file)
        wait_for(lambda: "busy" in browser.find_element("id", "message").text)
        gate.set()
    wait_for(lambda: browser.find_element("id", "count").text == "1 of 1 captioned")
    assert not browser.find_element("id", "message").text


def test_it_says_that_the_server_is_gone_and_goes_on_when_it_is_back(serve, shapes, browser, wait_for):
    ask = serve()
    browser.get(ask.url)
    ask.stop()
    browser.find_element("id", "files").send_keys(shapes["test"][0]["file"])
    wait_for(lambda: "The server does not answer" in browser.find_element("id", "message").text)
    serve(port=ask.port)
    wait_for(lambda: browser.find_element("id", "count").text == "1 of 1 captioned")


NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http {
  access_log off; %s
  server { listen 127.0.0.1:%d; location /tools/captioner/ { proxy_pass http://127.0.0.1:%d%s; %s } }
}
"""


@pytest.mark.parametrize(
    ("keeps_host", "keeps_path", "remedy"),
    [(True, False, "token"), (False, False, "token"), (True, True, "public_url"), (False, False, "public_url")],
)
def test_it_works_behind_nginx_under_a_path(keeps_host, keeps_path, remedy, serve, shapes, browser, tmp_path, wait_for):
    if not (nginx := shutil.which("nginx")):
        pytest.skip("needs nginx")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://captions.test:{port}/tools/captioner/"  # The browser takes that name for loopback.
    ask = serve(**{remedy: url if remedy == "public_url" else "s3cret"})
    folders = " ".join(f"{kind}_temp_path {tmp_path};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    host = "proxy_set_header Host $http_host;" * keeps_host
    (tmp_path / "nginx.conf").write_text(NGINX % (folders, port, ask.port, "/" * (not keeps_path), host))
    with subprocess.Popen([nginx, "-p", tmp_path, "-e", "stderr", "-c", "nginx.conf"]) as proxy:
        try:
            wait_for((tmp_path / "nginx.pid").exists)
            browser.get(url + "#token=s3cret" * (remedy == "token"))
            browser.find_element("id", "files").send_keys(shapes["test"][0]["file"])
            wait_for(lambda: browser.find_elements(*DONE))
            assert browser.find_element("id", "count").text == "1 of 1 captioned"
        finally:
            proxy.kill()
    if remedy == "public_url":
        assert ask("POST", "/caption", b"0", Host="other.example").status == 403
        assert ask("POST", "/caption", b"0", Origin="http://other.example").status == 403

import io
import json
import subprocess
import sys
import threading
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest
from filelock import FileLock
from PIL import Image

from caption_cli.main import main
from dataset_scripts import downloads, load_tgif
from dataset_scripts.downloads import is_whole_gif
from tests.flags import overridden
from tests.paths import ROOT


def animation():
    first, *others = (Image.new("RGB", (8, 8), colour) for colour in ("red", "green", "blue"))
    first.save(buffer := io.BytesIO(), "GIF", save_all=True, append_images=others, comment=b";;")
    return buffer.getvalue()


GIF = animation()
QUICKLY = ("--rate", "1000", "--backoff", "0.01", "--retries", "2")


def test_real_rows(real_data):
    folder = real_data("tgif")
    rows = dict(
        line.split("\t") for line in (folder / "tgif-v1.0.excerpt.tsv").read_text(encoding="utf-8").splitlines()
    )
    data = load_tgif(folder)
    assert {row["id"]: row["captions"] for split in data.values() for row in split} == {
        link: [caption.strip()] for link, caption in rows.items()
    }
    for split, name in (("validation", "val"), ("test", "test")):
        assert set(data[split]["id"]) == rows.keys() & set(
            (folder / "splits" / f"{name}.txt").read_text("utf-8").split()
        )
    assert "CVPR 2016" in data["train"].info.citation


def test_the_layout_of_the_release(tmp_path, write):
    a, b, c = (f"http://127.0.0.1/{name}.gif" for name in "abc")
    write("data/tgif-v1.0.tsv", f"{b}\tone\n{a}\tonly\n{b}\ttwo\n{b}\tthree\n{c}\tin no list\n")
    write("data/results-lstm-cnn-finetune-cvpr16.tsv", f"{b}\ta model's output\n")
    write("data/splits/train.txt", a)
    write("data/splits/test.txt", b)
    gifs = tmp_path / "data" / "gifs"
    for streaming in (False, True):
        assert {split: list(rows) for split, rows in load_tgif(tmp_path, streaming=streaming).items()} == {
            "train": [{"id": a, "file": str(gifs / "a.gif"), "captions": ["only"]}],
            "test": [{"id": b, "file": str(gifs / "b.gif"), "captions": ["one", "two", "three"]}],
        }


@pytest.mark.parametrize("place", ["a.gif", "images/a.gif", "gifs/a.gif"])
def test_gifs_that_are_already_there(write, place):
    gif = write(place, GIF)
    assert load_tgif(write("t.tsv", "http://127.0.0.1/x/a.gif\ta dog\n"))["train"][0]["file"] == str(gif)


def test_shared_and_unsafe_names_get_files_of_their_own(tmp_path, write):
    links = [f"http://127.0.0.1/{path}.gif" for path in ("x/a", "y/A", "..\\..\\up", ".hidden", "n" * 300)]
    files = load_tgif(write("t.tsv", "".join(f"{link}\tx\n" for link in links)))["train"]["file"]
    assert len({file.lower() for file in files}) == 5
    assert all(Path(file).parent == tmp_path / "gifs" and Path(file).stem.isalnum() for file in files)


def test_every_cut_of_a_gif_is_noticed():
    assert is_whole_gif(GIF)
    assert not any(is_whole_gif(GIF[:end]) for end in range(len(GIF)))


@pytest.fixture
def site(serve, write):
    """Serves each name its answers in turn, the last for ever, and writes the table. Gives when each was asked for."""

    def start(**answers):
        asked = defaultdict(list)

        def respond(request):
            name = Path(request.path).stem
            asked[name].append(time.monotonic())
            answer = answers[name][min(len(asked[name]), len(answers[name])) - 1]
            return answer(request) if callable(answer) else request.send(*answer)

        address = serve(respond)
        write("t.tsv", "".join(f"{address}/{name}.gif\ta caption\n" for name in answers))
        return asked

    return start


@pytest.fixture
def download(tmp_path, capsys):
    def run(*flags):
        status = main(["download-tgif", "--data", str(tmp_path), "--json", *overridden(QUICKLY, flags)])
        report = json.loads(capsys.readouterr().out)
        for outcome in ("gone", "failed"):
            report[outcome] = {Path(link).stem: reason for link, reason in report[outcome].items()}
        return status, report

    return run


def saved(folder):
    return {path.stem: path.read_bytes() for path in (folder / "gifs").glob("*.gif")}


def test_a_hostile_day_on_the_web(tmp_path, site, download):
    asked = site(
        fine=[(200, GIF)],
        moved=[(301, b"", {"Location": "/new/moved.gifv"}), (200, GIF)],
        busy=[(429,), (503,), (200, GIF)],
        cut=[(200, GIF[:50], {"Content-Length": len(GIF)}), (200, GIF[:-1], {"Content-Length": None}), (200, GIF)],
        dropped=[lambda request: None, (200, GIF)],
        dead=[(404,)],
        removed=[(302, b"", {"Location": "/placeholder.gif"})],
        page=[(200, b"<html>Log in</html>", {"Content-Type": "image/gif"})],
        down=[(500,), (500,), (500,), (200, GIF)],
    )
    status, report = download()
    assert (status, report["failed"]) == (1, {"down": "HTTP 500"})
    assert saved(tmp_path) == dict.fromkeys(["fine", "moved", "busy", "cut", "dropped"], GIF)
    assert report["gone"].keys() == {"dead", "removed", "page"} and "placeholder" not in asked
    assert "dead.gif\tHTTP 404\n" in (tmp_path / "gifs" / "gone.tsv").read_text(encoding="utf-8")

    asked_before = {name: len(times) for name, times in asked.items()}
    status, again = download()
    assert (status, again["downloaded"], again["present"], again["gone"]) == (0, 1, 5, report["gone"])
    assert {name: len(times) for name, times in asked.items()} == asked_before | {"down": 4}
    assert sum(Path(file).is_file() for file in load_tgif(tmp_path)["train"]["file"]) == 6


def test_gone_links_are_asked_for_again_on_request(tmp_path, site, download):
    site(back=[(404,), (200, GIF)])
    assert download()[1]["gone"] == download()[1]["gone"] == {"back": "HTTP 404"}
    assert download("--retry-gone")[1]["downloaded"] == 1
    assert "back" not in (tmp_path / "gifs" / "gone.tsv").read_text(encoding="utf-8")


def test_it_waits_as_asked_and_backs_off(site, download):
    asked = site(busy=[(429, b"", {"Retry-After": 1}), (500,), (500,), (200, GIF)])
    assert download("--retries", "3", "--backoff", "0.05")[0] == 0
    waits = [later - earlier for earlier, later in pairwise(asked["busy"])]
    assert all(waited >= least for waited, least in zip(waits, (1, 0.1, 0.2), strict=True))


def test_workers_share_one_rate(site, download):
    asked = site(**{f"n{number}": [(200, GIF)] for number in range(6)})
    start = time.monotonic()
    download("--rate", "20")
    assert max(times[0] for times in asked.values()) - start >= 5 / 20


def test_it_stops_when_nothing_works(site, download):
    site(**{f"n{number}": [(500,)] for number in range(40)})
    status, report = download("--retries", "0")
    assert (status, len(report["failed"]), report["untried"], report["gone"]) == (1, 20, 20, {})


def test_it_stops_when_told_to_come_back_tomorrow(site, download):
    asked = site(a=[(429, b"", {"Retry-After": 86400})], b=[(429, b"", {"Retry-After": 86400})])
    assert download("--workers", "1")[0] == 1
    assert sum(map(len, asked.values())) == 1


def test_an_endless_body_is_refused(site, download, monkeypatch):
    monkeypatch.setattr(downloads, "MAX_GIF_BYTES", 1000)
    site(huge=[(200, GIF * 1000)])
    assert download()[1]["gone"] == {"huge": "larger than the limit of 1,000 bytes"}


def test_killed_midway_and_resumed(tmp_path, site, download):
    midway, killed = threading.Event(), threading.Event()

    def third_stalls(request):
        if sum(map(len, asked.values())) != 3:
            return request.send(200, GIF)
        request.send(200, GIF[:40], {"Content-Length": len(GIF)})
        midway.set()
        return killed.wait(60)

    asked = site(**{name: [third_stalls] for name in "abcde"})
    # Judging a GIF would import torch, which takes longer than all the rest.
    code = "import caption_cli.main as cli, dataset_scripts.downloads as gifs; gifs.is_whole_gif = bool; cli.main()"
    command = [sys.executable, "-c", code, "download-tgif", "--data", tmp_path, "--workers", "1", *QUICKLY]
    with subprocess.Popen(command, cwd=ROOT) as process:
        try:
            assert midway.wait(60)
        finally:
            process.kill()
            killed.set()
    assert list(saved(tmp_path).values()) == [GIF, GIF]
    (tmp_path / "gifs" / ".e.gif.partial").write_bytes(GIF[:9])
    status, report = download()
    assert (status, report["present"], report["downloaded"]) == (0, 2, 3)
    assert saved(tmp_path) == dict.fromkeys("abcde", GIF) and not list(tmp_path.glob("gifs/*.partial"))


def test_refusals_come_before_any_request(tmp_path, site, write, capsys):
    asked = site(a=[(200, GIF)])
    command = ["download-tgif", "--data", str(tmp_path / "t.tsv")]
    assert main([*command, "--rate", "0"]) == main([*command, "--split", "test"]) == 2
    theirs = write("gifs/gone.tsv", "my own notes\n")
    assert main(command) == 2 and theirs.read_text(encoding="utf-8") == "my own notes\n"
    with FileLock(tmp_path / "gifs" / ".download.lock"):
        assert main(command) == 2
    errors = capsys.readouterr().err
    assert all(text in errors for text in ("--rate is 0", "no test split", "not a list of gone", "Another download"))
    assert not asked

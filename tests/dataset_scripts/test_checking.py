import json
import shutil
from pathlib import Path

import pytest
import xxhash

from caption_cli.main import main
from dataset_scripts import cache as digests_module
from dataset_scripts import load_captions
from dataset_scripts.cache import file_digests
from dataset_scripts.checking import check_data, require_usable
from dataset_scripts.tables import names
from modeling_captioning import media

BAD = ["cut.png", "empty.jpg", "page.gif", "missing.jpg"]


@pytest.fixture
def untidy(tmp_path, write, pictures, picture_bytes):
    pictures("a.png", "silent.png", "both.png")
    write("copy.png", picture_bytes("a.png"))
    write("cut.png", picture_bytes("cut")[:50])
    write("empty.jpg", b"")
    write("page.gif", "<html>Not found</html>")
    rows = ["a.png,a dog runs on the grass,train", "a.png,the dog is brown,train", "silent.png,,train"]
    rows += ["both.png,a cat,train", "both.png,a cat,test", "copy.png,a dog,test", *(f"{bad},a b,train" for bad in BAD)]
    write("t.csv", "\n".join(["image,caption,split", *rows]))
    return tmp_path


def test_readers_and_decoders_know_the_same_extensions():
    assert names.MEDIA_SUFFIXES == media.MEDIA_SUFFIXES


def test_check_names_everything_at_once(untidy, capsys):
    assert main(["check", "--data", str(untidy), "--json"]) == 2
    result = json.loads(capsys.readouterr().out)
    assert result["splits"] == {"train": {"items": 7, "captions": 7}, "test": {"items": 2, "captions": 2}}
    assert [problem["file"] for problem in result["problems"]] == [str(untidy / name) for name in BAD]
    assert len({problem["reason"] for problem in result["problems"]}) == 4
    assert result["in_two_splits"] == [
        {"train": [str(untidy / "a.png")], "test": [str(untidy / "copy.png")]},
        {"train": [str(untidy / "both.png")], "test": [str(untidy / "both.png")]},
    ]
    assert result["without_captions"] == {"train": ["silent.png"]}
    assert result["detected"]["columns"] == {"file": ["image"], "captions": ["caption"], "split": ["split"]}
    assert result["detected"]["caption_length"] == {"min": 2, "median": 2, "max": 6}

    assert main(["check", "--data", str(untidy)]) == 2
    printed = capsys.readouterr().out
    assert all(text in printed for text in [*BAD, "comma-separated", "0 to 2, median 1", "copy.png (test)"])


@pytest.mark.parametrize(
    ("caption", "tokenizer"),
    [
        ("a red square above a blue circle", "ptb"),
        ("Собака бежит по траве. Мужчина едет на велосипеде", "words"),
        ("一只狗在草地上奔跑，两个孩子在玩耍", "characters"),
        ("एक कुत्ता घास पर दौड़ रहा है", "words"),
        ("501", "ptb"),
    ],
)
def test_the_script_picks_the_tokenizer(write, pictures, capsys, caption, tokenizer):
    pictures("a.png")
    table = write("t.json", [{"image": "a.png", "caption": "x", "mine": caption}])
    assert main(["check", "--data", str(table), "--caption_column", "mine", "--json"]) == 0
    detected = json.loads(capsys.readouterr().out)["detected"]
    assert detected["scoring_tokenizer"] == tokenizer


def test_file_names_cannot_steer_the_terminal(write, capsys):
    assert main(["check", "--data", str(write("t.json", {"\x1b[2J.jpg": "x"}))]) == 2
    printed = capsys.readouterr()
    assert "\x1b[2J" not in printed.out + printed.err and "\\x1b[2J.jpg" in printed.out


def test_skipping_is_opt_in_and_counted(untidy, caplog):
    data = load_captions(untidy)
    with pytest.raises(ValueError, match="(?s)" + ".*".join([*BAD, "--skip-unusable"])):
        require_usable(data, skip_unusable=False)
    kept, skipped = require_usable(data, skip_unusable=True)
    assert skipped == {"train": 4, "test": 0} and kept.num_rows == {"train": 3, "test": 2}
    assert "silent.png" in caplog.text


def test_nothing_usable_is_an_error_even_when_skipping(write):
    with pytest.raises(ValueError, match=r"No media file is usable.*--media"):
        require_usable(load_captions(write("t.json", {"a.jpg": "x"})), skip_unusable=True)


def test_only_new_changed_and_bad_files_are_read_again(untidy, monkeypatch):
    data = load_captions(untidy)
    check_data(data)
    (untidy / "a.png").write_bytes(b"broken since")
    read, check_media = [], media.check_media
    monkeypatch.setattr(media, "check_media", lambda path: (read.append(Path(path).name), check_media(path)))
    assert len(check_data(data).problems) == 5
    assert read == ["a.png", *BAD]


def test_digests_follow_content(tmp_path, write, monkeypatch):
    paths = [str(write("a", "one")), str(write("b", "one")), str(write("clip/1.jpg", "one").parent)]
    paths.append(str(shutil.copytree(paths[2], tmp_path / "moved")))
    a, b, clip, moved = file_digests(paths)
    assert a == b == xxhash.xxh3_128_hexdigest(b"one") and clip == moved != a
    with monkeypatch.context() as patch:
        patch.delattr(digests_module, "content_digest")
        assert file_digests(paths) == [a, b, clip, moved]
    write("a", "other")
    write("clip/1.jpg", "other")
    assert [new == old for new, old in zip(file_digests(paths), (a, b, clip, moved), strict=True)] == [False, True] * 2


def test_a_damaged_cache_only_costs_time(tmp_path, write, monkeypatch, caplog):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))
    caplog.set_level("INFO")
    paths = [str(write("a", "one"))]
    expected = file_digests(paths)
    next(tmp_path.glob("cache/files/*")).write_bytes(b"no database" * 100)
    assert file_digests(paths) == expected and "made again" in caplog.text


def test_processes_share_the_cache(tmp_path, write, run_code):
    for number in range(1200):
        write(f"files/{number}", str(number))
    code = (
        "import glob, logging, multiprocessing, sys; from dataset_scripts.cache import file_digests;"
        "logging.basicConfig(stream=sys.stdout); paths = glob.glob(sys.argv[1] + '/*');"
        "print(len({tuple(result) for result in multiprocessing.Pool(3).map(file_digests, [paths] * 3)}))"
    )
    assert run_code(code, tmp_path / "files", CAPTIONER_CACHE=str(tmp_path / "cache")) == "1\n"

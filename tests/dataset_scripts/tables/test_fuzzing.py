"""Round trips through independent writers, damage to valid files, and the stated limits."""

import csv
import io
import json
import random

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataset_scripts.readers.annotations import read_annotations
from dataset_scripts.tables.table import MAX_CAPTION_CHARACTERS
from dataset_scripts.tables.text_files import MAX_JSON_DEPTH, parse_json

AWKWARD = st.text("ab ,;|\t\n\"'\\#é狗\u2028{}", min_size=1, max_size=12).map(str.strip).filter(bool)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | st.sampled_from(["", "a.jpg", "a dog", "val", "\0"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["images", "id", "file_name", "caption", "objects", "split"]), inner)
    ),
    max_leaves=12,
)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "table"


@given(st.lists(AWKWARD, min_size=1, max_size=5), st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-16"]))
def test_what_the_csv_module_writes_comes_back(scratch, captions_of, captions, separator, encoding):
    rows = {f"{number}.jpg": caption for number, caption in enumerate(captions)}
    with scratch.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("image", "caption"), *rows.items()])
    assert captions_of(scratch) == {"train": {name: [caption] for name, caption in rows.items()}}


@given(st.lists(st.text('[]{}"\\a', max_size=6), max_size=4), st.integers(MAX_JSON_DEPTH - 2, MAX_JSON_DEPTH + 2))
def test_depth_counts_brackets_outside_strings_only(texts, depth):
    value = texts
    for level in range(depth - 1):
        value = [*texts, value] if level % 2 else {"".join(texts): value}
    if depth <= MAX_JSON_DEPTH:
        assert parse_json(json.dumps(value), "f") == value
    else:
        with pytest.raises(ValueError, match="limit of 100 levels"):
            parse_json(json.dumps(value), "f")


def reads_or_explains(path):
    try:
        splits = read_annotations(path).splits
    except ValueError as error:
        assert str(path) in str(error)
    else:
        items = [item for items in splits.values() for item in items]
        assert len({item.id for item in items}) == len(items) > 0
        assert all(isinstance(text, str) and text for item in items for text in item.captions)


@given(JSON, st.sampled_from(["alone", "rows", "karpathy", "coco"]))
def test_any_json(scratch, value, place):
    document = {
        "alone": value,
        "rows": [{"image": "a.jpg", "caption": "a dog", "objects": value}, {"image": value, "caption": value}],
        "karpathy": {"images": [{"filename": "a.jpg", "sentences": value}, value]},
        "coco": {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": value},
    }[place]
    scratch.write_text(json.dumps(document), encoding="utf-8")
    reads_or_explains(scratch)


def binary(write):
    write(pandas.DataFrame({"image": ["a.jpg", "b.jpg"], "caption": ["a dog", "a cat"]}), buffer := io.BytesIO())
    return buffer.getvalue()


VALID = {
    "csv": 'Title\nimage,caption,split\na.jpg,"a café, ""x""",train\nb.jpg,"[\'a\', \'b\']",val\n'.encode(),
    "tsv": 'image\tcaption\na.jpg\t"a" dog\nb.jpg\ta cat\n'.encode("utf-16"),
    "tokens": b"a.jpg#0\ta dog\na.jpg#zhc#1 a cat\n",
    "tgif": b"http://127.0.0.1/a.gif\ta dog\nhttp://127.0.0.1/b.gif\ta cat\n",
    "jsonl": b'{"image": "a.jpg", "text": ["a dog"]}\n{"image": "b.jpg", "text": "a cat"}\n',
    "coco": b'{"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"image_id": 1, "caption": "a"}]}',
    "xlsx": binary(lambda frame, file: frame.to_excel(file, engine="openpyxl")),
    "parquet": binary(pandas.DataFrame.to_parquet),
}


@pytest.mark.parametrize("kind", VALID)
def test_damaged_files(scratch, kind):
    chance = random.Random(0)
    for _ in range(250):
        content = bytearray(VALID[kind])
        for _ in range(chance.randint(1, 3)):
            start = chance.randrange(len(content) + 1)
            patch = bytes(chance.choices(b'",;\t\n\r#[]{}\\:/\0\xff\xe9 a1', k=chance.randint(0, 2)))
            content[start : start + chance.choice([0, len(patch), len(patch), 30])] = patch
        scratch.write_bytes(content)
        reads_or_explains(scratch)


@pytest.mark.parametrize("length", [MAX_CAPTION_CHARACTERS + 1, 2_000_000])
@pytest.mark.parametrize(
    "form",
    [
        "image,caption\na.jpg,%s",
        "image\tcaption\na.jpg\t%s",
        "a.jpg#0\t%s",
        "http://127.0.0.1/a.gif\t%s",
        '{"a.jpg": "%s"}',
        '{"images": [{"filename": "a.jpg", "sentences": [{"raw": "%s"}]}]}',
    ],
)
def test_caption_length_limit(write, captions_of, form, length):
    longest = "x" * MAX_CAPTION_CHARACTERS
    assert list(captions_of(write("t", form % longest))["train"].values()) == [[longest]]
    with pytest.raises(ValueError, match=r"limit.* 10,000"):
        read_annotations(write("t", form % ("x" * length)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("http://127.0.0.1/a.gif\tx\nhttp://127.0.0.1/b.gif" + " " * 1_000_000 + "x\ty", "line 2: expected"),
        ("[" * 1_000_000, "limit of 100 levels"),
        ("image,caption" + ",x" * 1000 + "\na.jpg,b", "limit of 1,000"),
    ],
    ids=["spaces", "depth", "columns"],
)
def test_other_limits(write, text, message):
    with pytest.raises(ValueError, match=message):
        read_annotations(write("t", text))

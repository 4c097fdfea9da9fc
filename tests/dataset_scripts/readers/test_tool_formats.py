"""The files that tools for labelling, scraping and fine-tuning write, and those of MSR-VTT, MSVD and VizWiz."""

import base64
import gzip
import io
import json
import logging
import tarfile
import zipfile
from pathlib import Path

import pandas
import pytest

from dataset_scripts import load_captions
from dataset_scripts.readers.annotations import read_annotations
from dataset_scripts.tables import text_files
from modeling_captioning.media import read_frames

CAPTIONS = {"a.jpg": "A dog runs.", "b.jpg": "Two cats sleep."}
CLEAN = {"train": {name: [caption] for name, caption in CAPTIONS.items()}}
QUESTION = "Describe this image."


def llava(file, answer):
    turns = [{"from": "human", "value": f"<image>\n{QUESTION}"}, {"from": "gpt", "value": answer}]
    return {"id": "7", "image": file, "conversations": turns}


def plain_messages(file, answer):
    roles = {"system": "You write captions.", "user": f"<image>{QUESTION}", "assistant": answer}
    return {"images": [file], "messages": [{"role": role, "content": text} for role, text in roles.items()]}


def typed_turns(picture, answer):
    return [
        {"role": "user", "content": [picture, {"type": "text", "text": QUESTION}]},
        {"role": "assistant", "content": [{"type": "text", "text": answer}]},
    ]


def typed_messages(file, answer):
    return {"messages": typed_turns({"type": "image", "image": file}, answer)}


def prompt_and_completion(file, answer):
    prompt, completion = typed_turns({"type": "image", "text": None}, answer)
    return {"image": file, "prompt": [prompt], "completion": [completion]}


@pytest.mark.parametrize("layout", [llava, plain_messages, typed_messages, prompt_and_completion])
@pytest.mark.parametrize("suffix", ["json", "jsonl"])
def test_the_assistants_answer_is_the_caption(write, captions_of, caplog, layout, suffix):
    caplog.set_level(logging.INFO)
    records = [layout(*pair) for pair in CAPTIONS.items()]
    path = write(f"chats.{suffix}", records if suffix == "json" else "\n".join(map(json.dumps, records)))
    assert captions_of(path) == captions_of(path.parent) == CLEAN
    assert f"answers to {QUESTION!r}" in caplog.text


def test_several_answers_need_a_choice(write, captions_of):
    chat = llava("a.jpg", "A dog runs.")
    chat["conversations"] += [{"from": "human", "value": "What colour is it?"}, {"from": "gpt", "value": "Brown."}]
    path = write("chats.json", [chat, {"conversations": chat["conversations"][2:]}])
    with pytest.raises(ValueError, match="--chat-turns first"):
        read_annotations(path)
    assert captions_of(path, chat_turns="first") == {"train": {"a.jpg": ["A dog runs."]}}
    assert captions_of(path, chat_turns="all") == {"train": {"a.jpg": ["A dog runs.", "Brown."]}}


def test_a_picture_inside_a_chat(write, picture_bytes):
    url = "data:image/png;base64," + base64.b64encode(picture_bytes("a")).decode()
    turns = typed_turns({"type": "image_url", "image_url": {"url": url}}, "A dog runs.")
    (row,) = load_captions(write("chats.jsonl", json.dumps({"messages": turns}) + "\n"))["train"]
    assert Path(row["file"]).read_bytes() == picture_bytes("a") and row["captions"] == ["A dog runs."]


def task(image, *annotations):
    def result(text, **place):
        return {"type": "textarea", "from_name": "caption", "to_name": "image", "value": {"text": [text], **place}}

    done = [{"was_cancelled": text is None, "result": [result(text or "junk")]} for text in annotations]
    done.append({"result": [result("a collar", x=1, y=1, width=5, height=5)]})
    return {"id": 1, "data": {"image": image}, "annotations": done, "predictions": [{"result": [result("a guess")]}]}


@pytest.mark.parametrize("address", ["/data/upload/3/my%20{}", "/data/local-files/?d=photos/my%20{}"])
def test_label_studio_gives_only_what_people_submitted(write, pictures, tmp_path, address):
    files = pictures("images/my a.jpg", "images/my b.jpg")
    write(
        "export.json", [task(address.format("a.jpg"), "A dog.", None, "A pet."), task(address.format("b.jpg"), "Cats.")]
    )
    train = load_captions(tmp_path)["train"]
    assert (train["file"][:], train["captions"][:]) == (files, [["A dog.", "A pet."], ["Cats."]])


def tar(members, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if content is None:
                member.type, member.linkname = tarfile.SYMTYPE, "a.jpg"
            else:
                member.size = len(content)
            archive.addfile(member, io.BytesIO(content or b""))
    return buffer.getvalue()


@pytest.mark.parametrize("output_format", ["files", "webdataset", "parquet"])
def test_img2dataset_in_each_of_its_layouts(write, picture_bytes, tmp_path, output_format):
    for shard in range(2):
        keys = [f"{shard:05}{number:04}" for number in range(3)]
        rows = [
            {"caption": f"Picture {key} of many", "url": f"https://example.org/{key}/thumb.jpg", "key": key}
            | {"status": "failed_to_download" if key == keys[1] else "success"}
            for key in keys
        ]
        members = {}
        for row in rows[::2]:
            parts = {"jpg": picture_bytes(row["key"]), "txt": row["caption"].encode(), "json": json.dumps(row).encode()}
            members |= {f"{row['key']}.{suffix}": content for suffix, content in parts.items()}
            row |= {"jpg": parts["jpg"]} if output_format == "parquet" else {}
        write(f"{shard:05}_stats.json", {"count": 3, "successes": 2})
        pandas.DataFrame(rows).to_parquet(tmp_path / f"{shard:05}.parquet")
        if output_format == "webdataset":
            write(f"{shard:05}.tar", tar(members))
        elif output_format == "files":
            for name, content in members.items():
                write(f"{shard:05}/{name}", content)
    train = load_captions(tmp_path)["train"]
    found = {row["captions"][0].split()[1]: Path(row["file"]).read_bytes() for row in train}
    assert found == {key: picture_bytes(key) for key in ("000000000", "000000002", "000010000", "000010002")}


@pytest.mark.parametrize(("name", "mode"), [("shard.tar", "w"), ("shard.tar.gz", "w:gz")])
def test_no_member_of_a_shard_is_written_outside_the_cache(write, picture_bytes, tmp_path, monkeypatch, name, mode):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))
    members = {"link.jpg": None, "link.txt": b"A link."}
    for stem in ("../up", f"{tmp_path}/absolute"):
        members |= {f"{stem}.jpg": picture_bytes(stem), f"{stem}.json": b'{"caption": "Of %s"}' % stem.encode()}
    train = load_captions(write(f"data/{name}", tar(members, mode)))["train"]
    assert train["captions"][:] == [["Of ../up"], [f"Of {tmp_path}/absolute"]]
    assert all(Path(file).is_relative_to(tmp_path / "cache") for file in train["file"][:])
    assert {path.name for path in tmp_path.iterdir()} == {"cache", "data"}


@pytest.mark.parametrize("kept", [700, 2048])
def test_a_shard_that_is_cut_off_is_refused(write, picture_bytes, kept):
    members = {"a.jpg": picture_bytes("a"), "a.txt": b"A dog.", "b.jpg": picture_bytes("b"), "b.txt": b"A cat."}
    with pytest.raises(ValueError, match="damaged or cut off"):
        read_annotations(write("shard.tar", tar(members)[:kept]))


def test_what_an_archive_unpacks_to_is_limited(write, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_UNPACKED_BYTES", 10_000)
    with pytest.raises(ValueError, match="limit of 10,000 bytes"):
        read_annotations(write("t.csv.gz", gzip.compress(b"image,caption\n" + b"a.jpg,a dog\n" * 1000)))
    with pytest.raises(ValueError, match="limit of 10,000 bytes"):
        read_annotations(write("t.tar.gz", tar({"a.jpg": bytes(20_000)}, "w:gz")))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv.gz", "image,caption\na.jpg,A dog runs.\nb.jpg,Two cats sleep.\n"),
        ("t.json.gz", json.dumps(CAPTIONS)),
        ("metadata.jsonl.gz", "\n".join(json.dumps({"file_name": a, "text": b}) for a, b in CAPTIONS.items())),
    ],
)
def test_gzipped_tables(write, captions_of, name, text):
    path = write(name, gzip.compress(text.encode()))
    assert captions_of(path) == captions_of(path.parent) == CLEAN
    with pytest.raises(ValueError, match="cannot be unpacked"):
        read_annotations(write(name, path.read_bytes()[:-12]))


def test_msr_vtt(write, captions_of, tmp_path):
    for name, splits in {"train_val": {"video0": "train", "video1": "validate"}, "test": {"video2": "test"}}.items():
        videos = [{"video_id": video, "split": split, "start time": 1.0} for video, split in splits.items()]
        sentences = [{"video_id": video, "caption": f"{word} {video}"} for word in ("a", "b") for video in splits]
        write(f"{name}_videodatainfo.json", {"videos": videos, "sentences": sentences})
    assert captions_of(tmp_path) == {
        split: {f"video{number}": [f"a video{number}", f"b video{number}"]}
        for number, split in enumerate(["train", "validation", "test"])
    }


def test_the_real_msr_vtt_file(real_data):
    (path,) = real_data("msrvtt-1000").glob("*videodatainfo.json.zip")
    document = json.loads(zipfile.Path(path, path.stem).read_bytes())
    items = [item for split in read_annotations(path).splits.values() for item in split]
    assert len(items) == len(document["videos"])
    assert sum(len(item.captions) for item in items) == len(document["sentences"])


@pytest.mark.parametrize("first_columns", ["VideoID,Start,End", "video id,START,end"])
def test_msvd(write, captions_of, first_columns):
    corpus = write(
        "video_corpus.csv",
        f"{first_columns},WorkerID,Source,AnnotationTime,Language,Description\n"
        "mv89psg6zh4,33,46,1,clean,55,English,A bird bathes.\n"
        "mv89psg6zh4,33,46,2,clean,37,German,Ein Vogel badet.\n"
        "-4wsuPCjDBc,5,15,1,clean,20,English,A squirrel eats.\n",
    )
    descriptions = write(
        "AllVideoDescriptions.txt",
        "# English\n\nmv89psg6zh4_33_46 A bird bathes.\n-4wsuPCjDBc_5_15 A squirrel eats.\n",
    )
    english = {"train": {"mv89psg6zh4_33_46": ["A bird bathes."], "-4wsuPCjDBc_5_15": ["A squirrel eats."]}}
    assert captions_of(corpus) == captions_of(descriptions) == english
    assert captions_of(corpus, data_config="German") == {"train": {"mv89psg6zh4_33_46": ["Ein Vogel badet."]}}


def test_vizwiz_loses_its_rejected_and_canned_captions(write, captions_of, caplog):
    marks = {"A tin of soup.": (False, False), "spam": (True, False), "Quality issues are too severe.": (False, True)}
    annotations = [
        {"id": number, "image_id": 5, "caption": caption, "is_rejected": rejected, "is_precanned": canned}
        for number, (caption, (rejected, canned)) in enumerate(marks.items())
    ]
    path = write("captions.json", {"images": [{"id": 5, "file_name": "a.jpg"}], "annotations": annotations})
    assert captions_of(path) == {"train": {"5": ["A tin of soup."]}}
    assert "left out 2 captions" in caplog.text


@pytest.mark.parametrize("kind", ["json", "csv"])
def test_several_pictures_are_one_input(write, pictures, kind):
    views = [f"{case}/{side}.png" for case in ("x", "y") for side in ("side", "front")]
    files = pictures(*(f"images/{view}" for view in views))
    records = [{"id": "x", "image_path": views[:2], "report": "All is clear."}]
    records += [{"id": "y", "image_path": views[2:], "report": "A rib is broken."}]
    path = write(f"t.{kind}", records if kind == "json" else pandas.DataFrame(records).to_csv(index=False))
    train = load_captions(path)["train"]
    assert train["id"][:] == ["x", "y"]
    seen = [frame.tobytes() for file in train["file"][:] for frame in read_frames(file, 2)]
    assert seen == [read_frames(file, 1)[0].tobytes() for file in files]

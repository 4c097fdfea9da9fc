"""Descriptions in photos' metadata, read and written. ExifTool writes what we read, and reads what we write."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

import captioner as api
from tests.paths import ROOT

TEXT = 'Café <b> & "crème" 猫'


@pytest.fixture
def exiftool():
    if not (program := shutil.which("exiftool")):
        pytest.skip("needs exiftool")

    def run(*words):
        return subprocess.run([program, *map(str, words), "-q"], capture_output=True, check=True, text=True).stdout

    run.write = lambda *words: run("-overwrite_original", *words)
    run.read = lambda file: json.loads(run("-json", "-struct", "-G1", "-validate", "-warning", "-XMP:all", file))[0]
    return run


@pytest.fixture
def photo(shapes, tmp_path):
    (tmp_path / "photos").mkdir()
    files = iter(shapes["train"]["file"])

    def make(name, **settings):
        Image.open(next(files)).convert("RGB").save(tmp_path / "photos" / name, **settings)
        return tmp_path / "photos" / name

    return make


def captions_in(folder, column="captions", **options):
    rows = api.load_captions(folder, **options)["train"]
    return dict(zip(rows["id"], rows[column], strict=True))


def test_every_place_is_read_and_each_description_once(photo, exiftool, tmp_path):
    places = {
        "xmp.jpg": ["-XMP-dc:Description"],
        "xmp.png": ["-XMP-dc:Description"],
        "xmp.webp": ["-XMP-dc:Description"],
        "xmp.tif": ["-XMP-dc:Description"],
        "french.jpg": ["-XMP-dc:Description-fr"],
        "alt.jpg": ["-XMP-iptcCore:AltTextAccessibility"],
        "iptc.jpg": ["-IPTC:Caption-Abstract"],
        "exif.jpg": ["-EXIF:ImageDescription"],
        "all.jpg": ["-XMP-dc:Description", "-IPTC:Caption-Abstract", "-EXIF:ImageDescription", "-AltTextAccessibility"],
    }
    commands = [
        [
            *(f"{tag}={TEXT}" for tag in tags),
            *["-IPTC:CodedCharacterSet=UTF8"] * name.endswith("jpg"),
            photo(name),
            "-execute",
        ]
        for name, tags in places.items()
    ]
    commands.append(["-EXIF:ImageDescription=an older text", photo("side.jpg"), "-execute"])
    commands.append([f"-Description={TEXT}", "-AltTextAccessibility=an alt text", tmp_path / "photos/side.xmp"])
    exiftool(*(word for command in commands for word in command), "-common_args", "-overwrite_original")
    photo("bare.jpg")
    expected = {name: [TEXT] for name in places} | {"side.jpg": [TEXT, "an alt text"], "bare.jpg": []}
    assert captions_in(tmp_path / "photos") == expected
    assert captions_in(tmp_path / "photos", caption_column="alt_text")["side.jpg"] == ["an alt text"]


def test_a_cameras_boilerplate_is_no_caption(photo, tmp_path):
    texts = [
        "OLYMPUS DIGITAL CAMERA   ",
        "SONY DSC",
        "DCIM\\100MEDIA\\DJI_0001.JPG",
        "default",
        "   ",
        "oznor",
        "Acme X1",
    ]
    for number, text in enumerate([*texts, "Created with GIMP", "8.jpg", "Dog", "A digital camera on a table"]):
        exif = Image.Exif()
        exif.update({270: text, 271: "Acme", 272: "X1"})
        photo(f"{number}.jpg", exif=exif)
    found = {name: texts for name, texts in captions_in(tmp_path / "photos").items() if texts}
    assert found == {"9.jpg": ["Dog"], "10.jpg": ["A digital camera on a table"]}


def test_takeouts_names_are_matched(photo, tmp_path):
    long = "PXL_20240102_030405678.PORTRAIT.ORIGINAL_copy_1"
    names = {
        "a.jpg": "a.jpg.json",
        "a(1).jpg": "a.jpg(1).json",
        "b.jpg": "b.jpg.supplemental-metadata.json",
        "b(2).jpg": "b.jpg.supplemental-metadata(2).json",
        "c (1).jpg": "c (1).jpg.supplemental-me.json",
        f"{long}.jpg": f"{long[:46]}.json",
    }
    for name, sidecar in {**names, "album": "metadata.json", "elsewhere": "z.jpg.json"}.items():
        content = {"title": name, "description": f"about {name}", "photoTakenTime": {"timestamp": "1"}}
        (tmp_path / "photos" / sidecar).write_text(json.dumps(content, indent=2))
    for name in (*names, "bare.jpg"):
        photo(name)
    assert captions_in(tmp_path / "photos") == {name: [f"about {name}"] for name in names} | {"bare.jpg": []}


def test_xmp_keeps_all_else_and_peoples_text_and_marks_its_own(photo, exiftool, captioner, tiny_model_folder):
    new, rated, described, inside = (photo(f"{name}.jpg") for name in ("new", "rated", "described", "inside"))
    folder, face = new.parent, "-RegionInfo={RegionList=[{Name=Ann,Description=a face,Type=Face}]}"
    exiftool.write("-Rating=4", "-Subject=été", "-AltTextAccessibility=my alt text", face, rated.with_suffix(".xmp"))
    exiftool.write("-Description=my own words", "-Description-de=meine Worte", f"{described}.xmp")
    exiftool.write("-IPTC:Caption-Abstract=words inside", inside)
    before, rated_before = (
        {file: file.read_bytes() for file in folder.iterdir()},
        exiftool.read(rated.with_suffix(".xmp")),
    )
    command = ["caption", "--model", tiny_model_folder, "--xmp", folder, "--prefix", TEXT]
    result = captioner(*command)
    assert result.status == 0 and "2 of 4 files have a description" in result.err
    changed = {file.name for file in folder.iterdir() if file.read_bytes() != before.get(file)}
    assert changed == {"new.jpg.xmp", "rated.xmp"}

    texts = {
        Path(one["file"]).stem: one["caption"] for one in api.caption(folder, model=tiny_model_folder, prefix=TEXT)
    }
    written = exiftool.read(f"{new}.xmp")
    assert written["XMP-dc:Description"] == written["XMP-iptcCore:AltTextAccessibility"] == texts["new"]
    assert written["ExifTool:Validate"] == "OK" and written["XMP-captioner:ModelMark"].startswith("mark1-")
    now = exiftool.read(rated.with_suffix(".xmp"))
    assert now.items() >= rated_before.items() and now["XMP-dc:Description"] == texts["rated"]
    assert captions_in(folder, "model_captions")["rated.jpg"] == [texts["rated"]]
    assert [captions_in(folder)[name] for name in ("new.jpg", "rated.jpg")] == [[], ["my alt text"]]
    exiftool.write("-Description=mended", f"{new}.xmp")
    assert captions_in(folder)["new.jpg"] == ["mended"]

    assert captioner(*command, "--overwrite", "--adobe-names").status == 0
    now = exiftool.read(f"{described}.xmp")
    assert (now["XMP-dc:Description"], now["XMP-dc:Description-de"]) == (texts["described"], "meine Worte")
    assert inside.with_suffix(".xmp").exists() and inside.read_bytes() == before[inside]


def test_a_sidecar_that_is_not_xmp_is_named_and_left_alone(photo, captioner, tiny_model_folder):
    broken, sound = photo("a.jpg"), photo("b.jpg")
    for content in ("<x:xmpmeta", '<!DOCTYPE a [<!ENTITY e "e">]><a>&e;</a>', "<other/>"):
        (sidecar := Path(f"{broken}.xmp")).write_text(content)
        result = captioner("caption", "--model", tiny_model_folder, "--xmp", broken.parent)
        assert result.status == 2 and "a.jpg.xmp: it is not valid XMP" in result.err
        assert sidecar.read_text() == content and Path(f"{sound}.xmp").exists()


def test_a_description_that_looks_like_boilerplate_is_kept(photo, exiftool, tiny_model_folder, tmp_path):
    places = {
        f"{photo('year.jpg')}.xmp": "-Description=1969",
        f"{photo('Rex at home.jpg')}.xmp": "-Description=Rex at home",
        f"{photo('tiff.jpg')}.xmp": "-XMP-tiff:ImageDescription=mine",
        f"{photo('alt.jpg')}.xmp": "-AltTextAccessibility=🎉",
        photo("inside.jpg"): "-XMP-dc:Description=Our new digital camera",
        photo("exif.jpg"): "-EXIF:ImageDescription=Oz",
    }
    commands = (word for file, tag in places.items() for word in (tag, file, "-execute"))
    exiftool(*commands, "-common_args", "-overwrite_original")
    before = {file: file.read_bytes() for file in (tmp_path / "photos").iterdir()}
    api.caption(tmp_path / "photos", model=tiny_model_folder, xmp=True)
    changed = [file for file in (tmp_path / "photos").iterdir() if file.read_bytes() != before.get(file)]
    assert [file.name for file in changed] == ["alt.jpg.xmp"]
    assert exiftool.read(changed[0])["XMP-iptcCore:AltTextAccessibility"] == "🎉"


def test_a_new_sidecar_starts_from_the_pictures_own_xmp(photo, exiftool, tiny_model_folder):
    own = (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        '<rdf:Description rdf:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:Rating="3" xmp:Label="a&#10;b"/>'
        "</rdf:RDF></x:xmpmeta>"
    )
    (record,) = api.caption(file := photo("a.jpg", xmp=own.encode()), model=tiny_model_folder, xmp=True)
    written = exiftool.read(f"{file}.xmp")
    assert (written.get("XMP-xmp:Rating"), written["XMP-dc:Description"]) == (3, record["caption"])
    assert ElementTree.parse(f"{file}.xmp").getroot()[0][0].get("{http://ns.adobe.com/xap/1.0/}Label") == "a\nb"


@pytest.mark.parametrize("signature", ["OLYMPUS DIGITAL CAMERA   ", " " * 31])
def test_immich_shows_the_caption_and_not_the_cameras_signature(signature, photo, exiftool, tiny_model_folder):
    (exif := Image.Exif()).update({270: signature})
    (record,) = api.caption(file := photo("a.jpg", exif=exif), model=tiny_model_folder, xmp=True)
    # Immich lays the sidecar's tags over the picture's, and takes the first of these two.
    inside, beside = json.loads(exiftool("-json", file, f"{file}.xmp"))
    assert ((inside | beside).get("ImageDescription") or beside["Description"]) == record["caption"]


def test_the_manuals_line_copies_captions_with_their_marks(photo, exiftool, tiny_model_folder, tmp_path, monkeypatch):
    (tmp_path / "photos/trip").mkdir()
    files = [photo("a.jpg"), photo("trip/b.jpg")]
    records = api.caption(files, model=tiny_model_folder, xmp=True)
    exiftool.write("-Subject=added later", files[0])
    line = re.search(r"exiftool (-[^`\n]* photos/)", (ROOT / "docs/captioning.md").read_text(encoding="utf-8"))[1]
    monkeypatch.chdir(ROOT)
    exiftool(*shlex.split(line)[:-1], tmp_path / "photos")
    for file in files:
        Path(f"{file}.xmp").unlink()
    assert list(captions_in(tmp_path / "photos").values()) == [[], []]
    assert list(captions_in(tmp_path / "photos", "model_captions").values()) == [[one["caption"]] for one in records]
    assert exiftool.read(files[0])["XMP-dc:Subject"] == ["added later"]

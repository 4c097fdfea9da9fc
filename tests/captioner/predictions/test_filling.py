"""`captioner caption --data TABLE --output TABLE`, and the other ways to write captions for other programs."""

import csv
import io
import json
import os
import shutil
import zipfile

import openpyxl
import pytest
from openpyxl.drawing.image import Image as Drawing
from openpyxl.styles import Font

import captioner as api
from captioner.captioning import with_affixes


@pytest.fixture
def texts(shapes, tmp_path, tiny_model_folder, monkeypatch):
    """The model's captions of 0.png to 3.png, in the working folder."""
    monkeypatch.chdir(tmp_path)
    files = [shutil.copyfile(file, f"{number}.png") for number, file in enumerate(shapes["test"]["file"][:4])]
    return [record["caption"] for record in api.caption(files, model=tiny_model_folder)]


@pytest.fixture
def fill(captioner, tiny_model_folder, texts):
    return lambda source, target, *flags: captioner(
        "caption", "--model", tiny_model_folder, "--data", source, "--output", target, *flags
    )


@pytest.mark.parametrize(
    ("encoding", "separator", "end"),
    [("utf-8", ",", "\n"), ("utf-8-sig", ";", "\r\n"), ("cp1252", ";", "\r\n"), ("utf-16", "\t", "\r")],
)
def test_only_the_empty_captions_change_to_the_byte(encoding, separator, end, fill, texts, tmp_path):
    lines = [
        "Spring range",
        "sku~image~note~caption~price",
        '007~0.png~"two\nlines, ""café"""~{0}~ 1.50',
        "",
        "008~1.png~=SUM(A1)~by a person~2e3",
        "009~~no picture~~3",
        '"010"~"2.png"~""~"{2}"~""',
        "011~0.png~the same picture~{0}~4",
        "012~3.png{3}",
    ]
    pattern = end.join(lines).replace("~", separator)
    (tmp_path / "in.csv").write_bytes(pattern.format("", "", "", "").encode(encoding))
    result = fill("in.csv", "out.csv")
    assert result.status == 0 and "'caption' is empty in 4 rows" in result.err, result.err
    expected = pattern.format(*texts[:3], separator * 2 + texts[3])
    assert (tmp_path / "out.csv").read_bytes() == expected.encode(encoding)


def test_filled_captions_are_a_models_also_in_a_copy_until_a_person_changes_them(fill, texts, tmp_path):
    (references := tmp_path / "references.csv").write_text(f"image,caption\n0.png,{texts[0]}\n")
    os.utime(references, (0, 0))
    (tmp_path / "in.csv").write_text("image,caption\n0.png,\n1.png,\n2.png,my own\n")
    fill("in.csv", "out.csv")
    (tmp_path / "copy.csv").write_text((tmp_path / "out.csv").read_text().replace(f"1.png,{texts[1]}", "1.png,mended"))
    rows = api.load_captions("copy.csv")["train"]
    assert rows["captions"][:] == [[], ["mended"], ["my own"]] and rows["model_captions"][0] == [texts[0]]
    assert api.load_captions(references)["train"]["captions"][:] == [[texts[0]]]


def test_it_resumes_keeps_corrections_and_refuses_to_lose_anything(fill, texts, tmp_path):
    (tmp_path / "in.csv").write_text("image,caption\n0.png,\nlate.png,\n2.png,\n")
    failed, output = fill("in.csv", "out.csv"), tmp_path / "out.csv"
    assert failed.status == 2 and "in.csv, line 3, late.png" in failed.err
    output.write_text(output.read_text().replace(f"2.png,{texts[2]}", "2.png,mended"))
    shutil.copyfile("1.png", "late.png")
    for target, flags, cause in [
        ("out.csv", [], "it exists"),
        ("out.csv", ["--resume", "--prefix", "new"], "another model or prompt"),
        ("out.xlsx", [], "keeps its format"),
        ("new.csv", ["--confidence"], "does not go with --data"),
        ("new.csv", ["--context-column", "image"], "trained with the facts []"),
    ]:
        assert cause in fill("in.csv", target, *flags).err
    assert fill("in.csv", "out.csv", "--resume").status == 0
    assert output.read_text() == f"image,caption\n0.png,{texts[0]}\nlate.png,{texts[1]}\n2.png,mended\n"
    (tmp_path / "in.csv").write_text("image,caption\n3.png,\n")
    assert "more than its captions differs" in fill("in.csv", "out.csv", "--resume").err


def test_a_shops_column_with_gaps_is_filled_and_text_stays_text(fill, texts, tmp_path):
    link = "https://shop.example/wp-content/uploads/"
    header = "SKU,Alt text,Description,Images\n"
    (tmp_path / "in.csv").write_text(
        f'{header}M0,a mat,,"{link}0.png, {link}1.png"\nM1,a cup,<p>Mine</p>,{link}2.png\n'
    )
    assert fill("in.csv", "out.csv", "--prefix", "=1 <b> & ").status == 0
    cell = list(csv.reader(io.StringIO((tmp_path / "out.csv").read_text())))[1][2]
    assert cell == f"&#61;1 &lt;b&gt; &amp; {texts[0]}"
    assert api.load_captions("out.csv", caption_column="Description")["train"]["captions"][:] == [[], ["Mine"]]
    (tmp_path / "in.csv").write_text(f"{header}M0,,,{link}0.png\n")
    assert "Choose with --caption-column" in fill("in.csv", "other.csv").err
    (tmp_path / "in.csv").write_text("'image','caption'\n'0.png',''\n")
    assert "not safe to edit" in fill("in.csv", "other.csv").err


def test_a_workbook_keeps_its_other_parts_cells_styles_and_formulas(fill, texts, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["notes", 1])
    sheet = book.create_sheet("Products")
    for row in ([], [None, "image", "caption", "price"], [None, "0.png", None, 1.5], [None, "1.png", "mine", "=D3*2"]):
        sheet.append(row)
    sheet.append([None, "2.png", '=IF(D3>9,"dear","")'])
    sheet.append([None, "3.png"])
    sheet["C6"].font = Font(bold=True)
    sheet.add_image(Drawing("0.png"), "F1")
    book.save("in.xlsx")
    assert fill("in.xlsx", "out.xlsx", "--prefix", "=_x0041_ <").status == 0

    sheet = openpyxl.load_workbook("out.xlsx")["Products"]
    assert [cell.value for cell in sheet["D"]] == [None, "price", 1.5, "=D3*2", None, None]
    assert [cell.data_type for cell in sheet["C"][2:]] == ["s", "s", "f", "s"] and sheet["C6"].font.bold
    rows = api.load_captions("out.xlsx")["train"]
    assert rows["model_captions"][:] == [[f"=_x0041_ <{texts[0]}"], [], [], [f"=_x0041_ <{texts[3]}"]]
    with zipfile.ZipFile("in.xlsx") as old, zipfile.ZipFile("out.xlsx") as new:
        assert [name for name in old.namelist() if old.read(name) != new.read(name)] == ["xl/worksheets/sheet2.xml"]


@pytest.mark.parametrize(
    ("prefix", "suffix", "expected"),
    [
        ("ohwx", "", "ohwx a dog"),
        ("ohwx,", ", zq7x_style", "ohwx, a dog, zq7x_style"),
        ("ohwx, ", "outdoors", "ohwx, a dog outdoors"),
        ("(", ")", "(a dog)"),
        ("a, ", ", dog", "a dog"),
        ("a d", "og", "a d a dog og"),
    ],
)
def test_affixes_are_kept_apart_from_the_caption_and_never_doubled(prefix, suffix, expected):
    assert with_affixes("a dog", prefix, suffix) == expected


def test_a_json_list_is_whole_after_each_caption_and_resumes_from_any_cut(texts, tiny_model_folder, tmp_path):
    pictures, output, seen = ["0.png", "1.png"], tmp_path / "out.json", []

    def note(_):
        seen.append(len(json.loads(output.read_bytes())) if output.exists() else 0)

    settings = {"model": tiny_model_folder, "output": output, "prefix": "ohwx,"}
    api.caption(pictures, on_caption=note, **settings)
    whole = output.read_bytes()
    assert seen == [0, 1] and [record["caption"] for record in json.loads(whole)] == [
        f"ohwx, {text}" for text in texts[:2]
    ]
    assert api.load_captions(output)["train"]["model_captions"][0] == [f"ohwx, {texts[0]}"]
    cuts = [whole[:size] for size in (0, 1, 2, 9, whole.index(b"},") + 1, whole.index(b"},") + 2, -20, -3, -2)]
    for start in (*cuts, json.dumps(json.loads(whole)[:1], indent=2).encode(), b"[]"):
        output.write_bytes(start)
        api.caption(pictures, resume=True, **settings)
        assert json.loads(output.read_bytes()) == json.loads(whole), start
    for foreign in ('{"0.png": "mine"}', "[1]", '[\n"mine'):
        output.write_text(foreign)
        with pytest.raises(ValueError, match="cannot be resumed"):
            api.caption(pictures, resume=True, **settings)

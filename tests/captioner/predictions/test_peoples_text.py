"""No command loses or garbles what a person wrote. The model is a stand-in that calls every picture "red"."""

import csv
import html
import io
import json
import random
import re
import sys
import tracemalloc
import zipfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import openpyxl
import pytest
from openpyxl.styles import Font
from openpyxl.worksheet.datavalidation import DataValidation

import captioner as api
from caption_cli.main import main
from captioner import captioning
from captioner.predictions import filling
from dataset_scripts.readers import marks
from dataset_scripts.readers.marks import add_table_marks
from tests.captioner.predictions.test_caption_command import ColourNamer, paint, rows

PICTURES = [f"{number}.png" for number in range(5)]
XMP = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    '<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/"><dc:description><rdf:Alt>'
    '<rdf:li xml:lang="x-default">{}</rdf:li></rdf:Alt></dc:description></rdf:Description></rdf:RDF></x:xmpmeta>'
)


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in PICTURES:
        paint(name)
    namer = ColourNamer()
    monkeypatch.setattr(captioning, "load_pipeline", lambda args: namer)
    return namer


@pytest.fixture
def fill(captioner):
    def run(*flags, kind="csv", status=0):
        result = captioner("caption", "--data", f"in.{kind}", "--output", f"out.{kind}", *flags)
        assert result.status == status, result.err
        return result.err

    return run


def load(name):
    if name.endswith(".xlsx"):
        return [[cell or "" for cell in row] for row in openpyxl.load_workbook(name).active.values]
    return rows(name)


def save(name, table):
    if name.endswith(".xlsx"):
        book_of(table).save(name)
    else:
        with Path(name).open("w", encoding="utf-8", newline="") as stream:
            csv.writer(stream).writerows(table)


def book_of(table):
    book = openpyxl.Workbook()
    for row in table:
        book.active.append([cell or None for cell in row])
    return book


class Table:
    """Each kind of output has the `options` that write it, a way to type into it, and a way to read it."""

    def __init__(self, kind):
        self.source, self.output = f"in.{kind}", f"out.{kind}"
        self.options = {"data": self.source, "output": self.output, "caption_column": "Description"}
        header = ["SKU", "Images", "Short description", "Description"]
        save(self.source, [header, *([f"S{name[0]}", name, "", ""] for name in PICTURES)])

    def type(self, picture, text, chance):
        name = self.output if Path(self.output).exists() and chance.random() < 0.9 else self.source
        table = load(name)
        if name == self.output and chance.random() < 0.2:
            table.append([f"N{len(table)}", picture, "", ""])
        row = chance.choice([row for row in table if row[1] == picture])
        row[3] = text
        save(name, table)
        return name, row[0]

    def read(self, place):
        return next((row[3] for row in load(place[0]) if row[0] == place[1]), None)


class Sidecars:
    def __init__(self, kind):
        self.options, self.is_xmp = {"paths": PICTURES, kind: True}, kind == "xmp"

    def type(self, picture, text, chance):
        path = Path(f"{picture}.xmp") if self.is_xmp else Path(picture).with_suffix(".txt")
        path.write_text(XMP.format(html.escape(text)) if self.is_xmp else text, encoding="utf-8")
        return path

    def read(self, path):
        return ElementTree.parse(path).findtext(".//{*}description//{*}li") if self.is_xmp else path.read_text("utf-8")


class Predictions:
    def __init__(self, kind):
        self.path = Path(f"out.{kind}")
        self.options = {"paths": PICTURES, "output": self.path}

    def records(self):
        text = self.path.read_text(encoding="utf-8") if self.path.exists() else ""
        if self.path.suffix == ".csv":
            return list(csv.DictReader(io.StringIO(text)))
        return json.loads(text or "[]") if self.path.suffix == ".json" else list(map(json.loads, text.splitlines()))

    def type(self, picture, text, chance):
        records = [one for one in self.records() if one["file"] != picture] + [{"file": picture, "caption": text}]
        chance.shuffle(records)
        if self.path.suffix == ".csv":
            cells = ([one["file"], one["caption"], one.get("model_mark")] for one in records)
            save(str(self.path), [["file", "caption", "model_mark"], *cells])
        else:
            text = json.dumps(records, indent=1) if self.path.suffix == ".json" else "\n".join(map(json.dumps, records))
            self.path.write_text(text)
        return picture

    def read(self, picture):
        return next((one["caption"] for one in self.records() if one["file"] == picture), None)


class Killed(BaseException):
    pass


def kill_after(steps, patch):
    """From that change to a file on, none is made, so that no handler can tidy up."""
    left = iter(range(steps))

    def mortal(act, writes):
        def step(*args, **options):
            if writes(*args, **options) and next(left, None) is None:
                raise Killed
            return act(*args, **options)

        return step

    patch.setattr(Path, "open", mortal(Path.open, lambda path, mode="r", *_, **__: mode[0] != "r"))
    patch.setattr(Path, "replace", mortal(Path.replace, lambda *_: True))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("place", "kind"),
    [
        *((Table, kind) for kind in ("csv", "xlsx")),
        *((Sidecars, kind) for kind in ("sidecar", "xmp")),
        *((Predictions, kind) for kind in ("csv", "json", "jsonl")),
    ],
)
def test_every_text_of_a_person_outlives_any_order_of_fills_edits_resumes_and_kills(place, kind, seed, monkeypatch):
    chance, typed, clock = random.Random(f"{kind}{seed}"), {}, SimpleNamespace(now=0)
    monkeypatch.setattr(filling, "time", SimpleNamespace(monotonic=lambda: clock.now))
    output = place(kind)

    def edit():
        number = chance.randrange(1000)
        text = chance.choice(["{}", '<img src="{}.png">', "IMG_{:04}", "red, é {}", "[]", "❤", "Photo"]).format(number)
        typed[output.type(chance.choice(PICTURES[:-1]), text, chance)] = text

    def meanwhile(_):
        clock.now += chance.choice([0, 100])  # A table is saved now and then.
        if chance.random() < 0.25:
            edit()

    for _ in range(12):
        step = chance.choice(["edit", "run", "kill", "kill"])
        with monkeypatch.context() as patch, suppress(ValueError, OSError, Killed):
            if step == "kill":
                kill_after(chance.randrange(6), patch)
                api.caption(**output.options, resume=True, batch_size=2)
            elif step == "run":
                api.caption(**output.options, resume=chance.random() < 0.8, batch_size=2, on_caption=meanwhile)
        if step == "edit":
            edit()
        assert {where: output.read(where) for where in typed} == typed

    # Nor is the output stuck: the picture that nobody described gets its caption.
    if place is Table:
        save(output.source, [load(output.source)[0], *([*row[:3], ""] for row in load(output.source)[1:])])
    api.caption(**output.options, resume=True)
    last = {Table: (f"out.{kind}", "S4"), Sidecars: Path("4.png.xmp" if kind == "xmp" else "4.txt")}
    assert output.read(last.get(place, "4.png")).strip() == "red"


@pytest.mark.parametrize(
    ("header", "column"), [("SKU,Images,Short description", "Description"), ("Handle,Image Src,Title", "Body (HTML)")]
)
def test_a_cell_of_nothing_but_markup_is_not_blank(header, column, fill):
    cells = ["<img src='sizes.png'>", "<iframe src='film.html'></iframe>", "<p>&nbsp;</p>", "[]", ""]
    save("in.csv", [[*header.split(","), column], *([n, PICTURES[n], "x", cell] for n, cell in enumerate(cells))])
    fill("--caption-column", column)
    assert [row[3] for row in load("out.csv")[1:]] == [*cells[:-1], "red"]


def test_an_edit_during_a_fill_stops_it_and_is_kept_on_resuming(fill, monkeypatch):
    save("in.csv", [["image", "caption"], *([name, ""] for name in PICTURES[:3])])
    monkeypatch.setattr(filling, "_LEAST_SECONDS_BETWEEN_SAVES", -1)
    edited = [["image", "caption"], ["4.png", "a new row"], ["0.png", "mended"], ["1.png", ""], ["2.png", ""]]
    with pytest.raises(OSError, match=r"out.csv: something else changed it.*--resume"):
        api.caption(data="in.csv", output="out.csv", on_caption=lambda _: save("out.csv", edited))
    assert load("out.csv") == edited
    fill("--resume")
    assert [row[1] for row in load("out.csv")[1:]] == ["a new row", "mended", "red", "red"]


@pytest.mark.parametrize("options", [{"data": "in.csv", "output": "out.csv"}, {"paths": PICTURES, "output": "o.json"}])
def test_a_second_writer_is_refused(options):
    save("in.csv", [["image", "caption"], ["0.png", ""]])

    def second(_):
        with pytest.raises(OSError, match="another run is writing"):
            api.caption(**options, resume=True)

    assert api.caption(**options, resume=True, on_caption=second)
    assert not api.caption(**options, resume=True) and not list(Path().glob("*.lock"))


def test_a_caption_typed_into_the_source_is_reported_on_resuming(fill):
    save("in.csv", [["image", "caption"], ["0.png", ""], ["late.png", ""]])
    fill(status=2)
    paint("late.png")
    for typed, line in ((["", "mine"], 3), (["mine", ""], 2)):
        save("in.csv", [["image", "caption"], ["0.png", typed[0]], ["late.png", typed[1]]])
        assert f"in.csv, line {line} has a caption that out.csv, line {line} lacks" in fill("--resume", status=2)
    save("out.csv", load("in.csv"))
    fill("--resume")
    assert [row[1] for row in load("out.csv")[1:]] == ["mine", "red"]


@pytest.mark.parametrize(
    ("output", "content"),
    [("o.csv", 'file,caption,model_mark\n"0.png","mine",'), ("o.jsonl", '{"file": "0.png", "caption": "my "own""}')],
)
def test_a_persons_last_line_is_not_taken_for_one_that_a_kill_cut(output, content, captioner):
    Path(output).write_text(content)
    assert "unfinished record" in captioner("caption", "0.png", "--output", output, "--resume").err
    assert Path(output).read_text() == content


def test_a_table_in_a_code_page_keeps_its_bytes_or_is_refused(fill):
    Path("in.csv").write_bytes(table := "image,caption\n0.png,Příliš žluťoučký kůň\n1.png,".encode("cp1250"))
    for flags in (["--prefix=Kůň"], ["--prefix=crème"], ["--prefix=马", "--encoding=cp1250"]):
        assert "Save the table as UTF-8" in fill(*flags, status=2) and not Path("out.csv").exists()
    fill("--prefix=Kůň", "--encoding=cp1250")
    assert Path("out.csv").read_bytes() == table + "Kůň red".encode("cp1250")


def test_a_table_in_ascii_becomes_utf8(fill):
    Path("in.csv").write_bytes(b"image,caption\n0.png,")
    fill("--prefix=café")
    assert Path("out.csv").read_bytes() == "image,caption\n0.png,café red".encode()
    assert api.load_captions("out.csv")["train"][0]["model_captions"] == ["café red"]


def test_redirected_captions_are_utf8_whatever_the_code_page(model, monkeypatch):
    model.wording = "一只{}"
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="cp1252", newline=""))
    assert main(["caption", "0.png"]) == 0
    assert sys.stdout.buffer.getvalue() == "0.png\t一只red\n".encode()


@pytest.mark.parametrize("other", ["", "described already"])
def test_two_links_that_match_one_file_are_refused(other, fill):
    save("in.csv", [["image", "caption"], ["https://a.example/may/0.png", other], ["https://a.example/june/0.png", ""]])
    assert "both match" in fill(status=2)


@pytest.mark.parametrize(
    "header", ["Handle,Image Src,Body (HTML),Image Alt Text", "URL handle,Product image URL,Description,Image alt text"]
)
def test_shopifys_rows_for_further_pictures_get_only_alt_text(header, fill):
    names = header.split(",")
    save("in.csv", [names, ["hat", "0.png", "", ""], ["hat", "1.png", "", ""], ["cap", "2.png", "", ""]])
    for column, expected in ((2, ["red", "", "red"]), (3, ["red"] * 3)):
        fill("--file-column", names[1], "--caption-column", names[column], "--overwrite")
        assert [row[column] for row in load("out.csv")[1:]] == expected


@pytest.mark.parametrize("wording", ["-20% {}", "+/- {}", "--{} & -5;=1"])
@pytest.mark.parametrize(("column", "shown"), [("Body (HTML)", html.unescape), ("Image Alt Text", str)])
def test_a_shop_shows_no_guard_and_a_spreadsheet_sees_no_formula(wording, column, shown, model, fill):
    model.wording = wording
    save("in.csv", [["Handle", "Image Src", column], ["hat", "0.png", ""]])
    fill("--caption-column", column)
    cell = load("out.csv")[1][2]
    assert shown(cell).replace(" ", "") == wording.format("red").replace(" ", "")
    assert not re.search("(^|;)[-+=@]", cell)
    assert api.load_captions("out.csv", caption_column=column)["train"][0]["captions"] == []


def test_merged_cells_are_reported_and_not_filled(fill):
    book = book_of([["image", "note", "caption", "more"], *([name, "x"] for name in PICTURES)])
    for cells in ("B2:C2", "C3:C4", "C5:D5"):
        book.active.merge_cells(cells)
    book.save("in.xlsx")
    assert "rows 2, 3, 4 get no caption" in fill(kind="xlsx")
    with zipfile.ZipFile("out.xlsx") as archive:
        cells = ElementTree.fromstring(archive.read("xl/worksheets/sheet1.xml")).iterfind(".//{*}c")
        assert [cell.get("r") for cell in cells if cell.findtext(".//{*}t") == "red"] == ["C5", "C6"]


@pytest.mark.parametrize("settings", [None, {"fullCalcOnLoad": None}, {"fullCalcOnLoad": False, "iterate": True}])
def test_formulas_are_calculated_on_opening(settings, fill):
    book = book_of([["image", "caption"], ["0.png"]])
    book.create_sheet("Sums").append(["=LEN(Sheet!B2)"])
    book.calculation = settings and openpyxl.workbook.properties.CalcProperties(**settings)
    book.save("in.xlsx")
    fill(kind="xlsx")
    with zipfile.ZipFile("out.xlsx") as archive:
        last = ElementTree.fromstring(archive.read("xl/workbook.xml"))[-1]
    assert last.tag.endswith("}calcPr") and last.get("fullCalcOnLoad") == "1"


def test_file_names_from_formulas_without_values_are_refused(fill):
    save("in.xlsx", [["sku", "image", "caption"], ["0", "0.png"], ["1", '=A3&".png"']])
    assert "cell B3 is a formula that has never been calculated" in fill(kind="xlsx", status=2)


def test_a_prompts_line_break_and_the_style_of_a_column_or_row_are_kept(fill):
    book = book_of([["image", "caption"], ["0.png"], ["1.png"]])
    book.active.column_dimensions["B"].font, book.active.row_dimensions[3].font = Font(italic=True), Font(bold=True)
    book.active.add_data_validation(DataValidation(sqref="B2:B3", prompt="Be brief.\nBe kind."))
    book.save("in.xlsx")
    fill(kind="xlsx")
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert sheet.data_validations.dataValidation[0].prompt == "Be brief.\nBe kind."
    assert (sheet["B2"].value, sheet["B2"].font.italic, sheet["B3"].font.bold) == ("red", True, True)


def test_a_workbook_is_filled_without_a_tree_of_its_cells(fill):
    save("in.csv", table := [["image", "caption", *"abcdefgh"], *[["0.png", "", *range(1, 9)]] * 500])
    save("in.xlsx", table)
    fill()  # This imports all that is needed.
    tracemalloc.start()
    try:
        fill(kind="xlsx")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1000 * 5000  # Bytes for each cell: half a million of them may take half a gigabyte.


def test_reading_a_filled_table_looks_at_each_caption_a_few_times(monkeypatch):
    table = [[PICTURES[number % 2], f"caption {number}"] for number in range(200)]
    save("out.csv", [["image", "caption"], *table])
    add_table_marks(Path("out.csv"), [(file, marks.Mark.of("0" * 12, [text])) for file, text in table])
    digested, digest = [], marks.short_digest
    monkeypatch.setattr(marks, "short_digest", lambda text: digested.append(text) or digest(text))
    assert api.check("out.csv")["model_captions"] == 200
    assert len(digested) <= 3 * 200

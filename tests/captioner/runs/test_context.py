"""Known facts: read from a table, learnt, and needed from then on."""

import csv
import json
import random
import re
import shutil
from pathlib import Path
from urllib.parse import urlencode

import pytest
import torch
import transformers
from PIL import Image

import captioner as api
from captioner.exports import caption as script
from captioner.web import ServeOptions
from captioner.web.serving import serving_app
from modeling_captioning import bundled
from modeling_captioning.words import context_text, facts_in_text, with_slots, with_slots_filled
from tests.captioner.web.test_chat_api import client_of, data_url, messages
from tests.modeling_captioning.test_vlm import log_probability
from trainers.loading import as_captioner
from trainers.rows import Rows

COLOURS = ["red", "green", ""]
BARN_FACTS = ["wood", "state", "size"]


def write_table(path, rows):
    with path.open("w", newline="") as table:
        csv.writer(table).writerows(rows)
    return path


@pytest.fixture(scope="module", autouse=True)
def tiny_word_tower(siglip):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bundled, "backbone_name", lambda: str(siglip))
        yield


@pytest.fixture(scope="module")
def table(shapes, tmp_path_factory):
    """Each picture comes with every colour, so only the facts can tell its caption."""
    folder = tmp_path_factory.mktemp("facts")
    # Ids decide what is held out, so they must not hold a temporary folder's name.
    files = [Path(shutil.copy(file, folder)).name for file in shapes["train"]["file"][:8]]
    rows = [(file, colour, f"a {colour or 'plain'} thing") for file in files for colour in COLOURS]
    return write_table(folder / "shop.csv", [("image", "Colour", "caption"), *rows])


@pytest.fixture(scope="module")
def model(table, stock_folder):
    settings = {
        "model": "vlm",
        "backbone": stock_folder("smolvlm"),
        "max_steps": 250,
        "learning_rate": 0.015,
        "folds": 1,
    }
    api.train(table, table.with_name("model"), context_column="colour", **settings)
    return table.with_name("model")


def test_facts_are_read_as_a_longer_prompt_is_by_the_published_model_whatever_their_batch(make_vlm, smolvlm, shapes):
    adapter, picture = (
        as_captioner(make_vlm(untouched=True, prompt="Name it."), None),
        Image.open(shapes["test"][0]["file"]),
    )
    adapter.use_context(["a", "b"])
    published = transformers.AutoModelForImageTextToText.from_pretrained(smolvlm, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(
        smolvlm, do_image_splitting=False, do_resize=False, resample=3
    )
    facts, texts = [{"a": "box\n b: box", "b": 7.0}, {"a": None, "b": "x"}], [" a: box b: box\nb: 7\n", " b: x\n"]
    ours = adapter.processor(images=[picture] * 2, captions=["a red circle"] * 2, context=facts)
    found = adapter(rollout=ours.pop("labels")[:, None], **ours).log_probs
    for text, log_prob in zip(texts, found, strict=True):
        content = [{"type": "image", "image": picture.convert("RGB")}, {"type": "text", "text": text + "Name it."}]
        theirs = processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        labels = adapter.processor(captions="a red circle")["labels"][0]
        expected = log_probability(published, theirs, labels, adapter.config.banned_token_ids)
        assert log_prob.item() == pytest.approx(expected.item(), abs=0.02)
    special = set(adapter.config.special_token_ids)
    assert not special & set(adapter.processor.context_ids({"a": "<end_of_utterance>", "b": "<image>"}))


@pytest.mark.parametrize(
    ("caption", "learnt", "written"),
    [
        ("Oak Veneer chair [A-1]", "{wood} chair [{code}]", "Ash chair [{wood}]"),
        ("in oak veneer, A-12, cloak veneer", "in {wood lower}, A-12, cloak veneer", "in ash, A-12, cloak veneer"),
        ("一把A-1椅子 M", "一把{code}椅子 M", "一把{wood}椅子 M"),
    ],
)
def test_a_fact_that_a_caption_repeats_is_a_slot(caption, learnt, written):
    columns = ["wood", "code", "size"]
    assert with_slots(caption, {"wood": "Oak Veneer", "code": "A-1", "size": "M"}) == learnt
    others = facts_in_text(columns, context_text({"wood": "Ash", "code": "{wood}"}))
    assert with_slots_filled(learnt + " {size}", columns, others) == written


@pytest.mark.parametrize("caption", ["12.5 mm", "0.12 mm", "1,12 m", "12,000 pieces"])
def test_a_part_of_a_number_is_no_slot(caption):
    assert with_slots(f"{caption}, size 12, or 12.", {"size": "12"}) == caption + ", size {size}, or {size}."


@pytest.fixture(scope="module")
def barns(shapes, stock_folder, tmp_path_factory):
    """The pipeline and the rows of a run whose captions copy `wood` twice, and hold `state` and `size` by chance."""
    draw, folder, rows = random.Random(0), tmp_path_factory.mktemp("barns"), []
    for file in shapes["train"]["file"][:24]:
        wood, state, size, doors = map(draw.choice, (["Oak", "Ash", "Elm"], ["IN", "OR", "TX"], *[["10", "12"]] * 2))
        season = draw.choice(["in winter", "or shed", "at dusk"])
        rows.append((file, wood, state, size, f"A {wood.lower()} barn {season}, {doors} {wood.lower()} doors"))
    table = write_table(folder / "barns.csv", [("image", *BARN_FACTS, "caption"), *rows])
    quick = {"model": "vlm", "backbone": stock_folder("smolvlm"), "max_steps": 1, "folds": 1, "eval_strategy": "no"}
    api.train(table, folder / "model", context_column=BARN_FACTS, **quick)
    return api.pipeline(folder / "model"), api.load_captions(table, context_column=BARN_FACTS)["train"]


def test_only_a_column_that_is_really_copied_becomes_a_slot(barns):
    pipe, rows = barns
    assert any(row["context"]["state"] == "IN" and " in " in row["captions"][0] for row in rows)
    assert any(row["context"]["size"] in row["captions"][0] for row in rows)
    for row in rows:
        expected = row["captions"][0].replace(row["context"]["wood"].lower(), "{wood lower}")
        assert pipe.processor.with_slots(row["captions"], row["context"]) == [expected]


def test_the_ban_on_repeats_allows_a_fact_that_is_used_twice(barns):
    pipe, rows = barns
    ban = transformers.NoRepeatNGramLogitsProcessor(pipe.model.decoding()["no_repeat_ngram_size"])
    for (tokens,) in Rows(rows, pipe.model).labels:
        for step, token in enumerate(tokens[1:], 1):
            assert ban(torch.tensor([tokens[:step]]), torch.zeros(1, pipe.model.config.vocab_size))[0, token] == 0


def test_a_picture_with_other_facts_is_another_input_and_rows_come_back_unchanged(table):
    rows = api.load_captions(table, context_column="colour")["train"]
    assert rows["context"][:3] == [{"colour": colour} for colour in COLOURS] and len(set(rows["id"])) == 24
    assert api.load_captions(rows)["train"].to_dict() == rows.to_dict()
    with pytest.raises(ValueError, match="no column 'size' for --context-column"):
        api.load_captions(table, context_column="size")


def test_the_model_writes_what_the_facts_say_and_remembers_that_it_needs_them(model, table, shapes, tmp_path):
    file, pipe = shapes["test"][0]["file"], api.pipeline(model)
    written = pipe(
        [{"image": file, "context": {"colour": colour}} for colour in COLOURS],
        return_confidence=True,
        max_new_tokens=20,
    )
    assert [best["generated_text"] for (best,) in written] == ["a red thing", "a green thing", "a plain thing"]
    assert api.caption(file, model=model, context={"colour": "green"})[0]["caption"] == "a green thing"
    inputs = pipe.processor(images=file, context={"colour": "green"})
    assert pipe.processor.batch_decode(pipe.model.generate(**inputs), context_ids=inputs["context_ids"]) == [
        "a green thing"
    ]
    assert api.evaluate(table, model=model, split="train")["diagnostics"]["exact_match"] == 100
    assert '"context": {"colour": "..."}' in (model / "README.md").read_text()
    assert api.report(model, table, noise_batches=0).is_file()

    blanks = write_table(tmp_path / "new.csv", [("image", "Colour", "caption"), *((file, one, "") for one in COLOURS)])
    api.caption(data=blanks, model=model, output=tmp_path / "filled.csv")
    filled = list(csv.DictReader((tmp_path / "filled.csv").read_text().splitlines()))
    assert [row["caption"] for row in filled] == ["a red thing", "a green thing", "a plain thing"]

    for without_facts in (
        lambda: pipe(file),
        lambda: pipe.model.generate(**pipe.processor(images=file)),
        lambda: api.caption(file, model=model),
        lambda: api.evaluate(shapes["test"], model=model),
        lambda: api.train(shapes["train"], tmp_path / "more", init=model, forget=True),
    ):
        with pytest.raises(ValueError, match="colour"):
            without_facts()
    with pytest.raises(ValueError, match="limit is 2,000"):
        pipe({"image": file, "colour": "red " * 1000})


def test_a_review_suggests_from_each_rows_facts_and_trains_with_them(
    model, table, shapes, captioner, tmp_path, monkeypatch
):
    rows = [(file, colour, "") for file, colour in zip(shapes["test"]["file"], COLOURS, strict=False)]
    new, seen = write_table(tmp_path / "new.csv", [("image", "Colour", "caption"), *rows]), {}

    def use_the_page(answers, advisor, command, *_):
        seen.update(command=command(), best=[advisor.suggestions(row).result()[0]["text"] for row in range(3)])

    monkeypatch.setattr("captioner.web.reviewing.review_app", use_the_page)
    monkeypatch.setattr("captioner.web.reviewing.run_until_stopped", lambda *_: None)
    flags = ["--model", model, "--port", 0, "--output", tmp_path / "x.review.jsonl"]
    result = captioner("review", "--data", new, *flags)
    assert result.status == 0, result.err
    assert seen["best"] == ["a red thing", "a green thing", "a plain thing"]
    assert "--context-column=colour" in seen["command"]
    assert "several rows with different facts" in captioner("review", "--data", table, *flags).err


def test_the_server_takes_facts(model, run_app, shapes):
    file, ask = shapes["test"][0]["file"], run_app(serving_app(api.pipeline(model), ServeOptions()))
    query = urlencode({"context": json.dumps({"colour": "green"})})
    assert ask("POST", f"/caption?{query}", Path(file).read_bytes()).json == {"caption": "a green thing"}
    refused = ask("POST", "/caption", Path(file).read_bytes())
    assert refused.status == 400 and "'colour' is not given" in refused.json["detail"]
    create = client_of(ask).chat.completions.create
    in_text = create(model="any", messages=messages(data_url(file), text="Describe it.\nColour: red"))
    in_body = create(model="any", messages=messages(data_url(file)), extra_body={"context": {"colour": None}})
    assert [one.choices[0].message.content for one in (in_text, in_body)] == ["a red thing", "a plain thing"]


def test_the_bare_command_starts_from_a_model_that_can_read_them_and_others_refuse(
    table, smolvlm, captioner, small, tmp_path
):
    command = ["train", "--data", table, "--context-column", "colour", "--max-steps", 1, "--folds", 1]
    assert captioner(*command, "--output-dir", tmp_path / "a").err.startswith("Starting from SmolVLM")
    refused = captioner(*command, "--output-dir", tmp_path / "b", *small())
    assert refused.status == 2 and "Only SmolVLM and chat models read the facts" in refused.err


def test_an_onnx_export_reads_facts_and_fills_slots_as_the_model_does(model, shapes, python, tmp_path):
    api.export(tmp_path / "export", model=model)
    file, exported = shapes["test"][0]["file"], script.Captioner(tmp_path / "export")
    facts = [{"colour": colour} for colour in [*COLOURS, "Deep Blue", "<image>"]]
    own = api.pipeline(model)([{"image": file, "context": one} for one in facts], return_confidence=True)
    found = [exported.with_confidence(file, one) for one in facts]
    assert found == [(best["generated_text"], pytest.approx(best["confidence"], abs=0.01)) for (best,) in own]
    ran = python(tmp_path / "export/caption.py", file, "--context", "colour=green")
    assert ran.stdout == f"{file}\ta green thing\n", ran.stderr
    with pytest.raises(ValueError, match="'colour' is not given"):
        exported(file)


def test_adapters_for_peft_read_facts(model, shapes, stock_folder, siglip, tmp_path, monkeypatch):
    for published in (siglip, stock_folder("smolvlm")):
        (tmp_path / published.name).symlink_to(published)
    monkeypatch.chdir(tmp_path)  # Where the names lead to the published models, as Hub ids would.
    api.export(tmp_path / "peft", model=model, peft=True)
    snippet = re.search("```python\n(.*?)```", (tmp_path / "peft/README.md").read_text(), re.DOTALL)[1]
    snippet = snippet.replace('"."', '"peft"').replace('"photo.jpg"', repr(shapes["test"][0]["file"]))
    written = []
    for colour in COLOURS:
        exec(snippet.replace('"..."', repr(colour)), {"print": written.append})
    assert written == ["a red thing", "a green thing", "a plain thing"]

import copy
import json
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, RepoCard
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import model_cards
from captioner.predictions.pipelines import pipeline
from model_cards.card import render_card

HOSTILE = "<script>x</script> [a](http://b.c) ![i](j) | **b** _i_ `c` $m$ ~~s~~ &lt;\n---\n# h: {x}\u2028www.d.e"


@pytest.fixture(scope="module")
def record(tiny_model_folder):
    return json.loads((tiny_model_folder / "training_record.json").read_text())


def test_the_card_holds_the_runs_scores_and_its_real_captions(tiny_model_folder, record, shapes):
    card, kept = ModelCard.load(tiny_model_folder / "README.md"), record["stages"][-1]["validation"]
    cider = next(result for result in card.data.eval_results if result.metric_type == "cider_d")
    assert (cider.metric_value, cider.dataset_split) == (round(kept["metrics"]["cider_d"], 2), "validation")
    assert cider.metric_args == {"signature": kept["signature"]}
    assert len(kept["examples"]) == 5
    for entry in kept["examples"]:
        caption = pipeline(tiny_model_folder)(shapes["validation"][entry["row"]]["file"])[0]["generated_text"]
        assert f"- {caption}\n" in card.text
    for fact in ("| seed | 42 |", "48 training inputs with 96 captions", "transformers 5.", "## Limits"):
        assert fact in card.text


def with_text(record, text):
    record = copy.deepcopy(record)
    stage = record["stages"][-1]
    stage["data"].update(name=text, citation=text, license=text)
    stage["validation"]["examples"] = [{"row": 0, "caption": text}]
    record["model"]["backbone"] = text
    return render_card(record)


def parsed(card):
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(ModelCard(card).text)
    return [child for token in tokens for child in (token.children or [token])]


@given(st.text(st.sampled_from([*HOSTILE, *"1.-+>\\\r\0"]), max_size=20).map(lambda text: text + "a"))
@example(HOSTILE)
@example("1. a")
@example("- a")
def test_users_text_stays_text(record, text):
    card = with_text(record, text)
    assert ModelCard(card).data.eval_results[0].dataset_name == text
    assert [token.type for token in parsed(card)] == [token.type for token in parsed(with_text(record, "plain"))]
    assert " ".join(text.replace("\0", " ").split()) in [token.content for token in parsed(card)]


def test_each_architecture_and_loader_has_a_card():
    cards = {path.stem: RepoCard.load(path) for path in Path(model_cards.__file__).parent.glob("*/*.md")}
    architectures = {"lstm-captioner", "mlaic", "transformer-captioner", "vlm-captioner"}
    assert cards.keys() == architectures | {"coco-karpathy", "flickr", "tgif", "own-files", "README"}
    assert all(card.data.to_dict() and "## Limits" in card.text for card in cards.values())

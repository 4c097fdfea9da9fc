"""What the package's own starts get, a user's chat model gets too."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

import captioner as api
from dataset_scripts import load_captions
from modeling_captioning import bundled
from tests.tiny_stock_models import MAKERS
from trainers import CaptionTrainer, CaptionTrainingArguments, StockCaptioner

COLOURS = ["red", "green", ""]
CAPTIONS = ["a red thing", "a green thing", "a plain thing"]
needs_torchvision = pytest.mark.skipif(
    not transformers.utils.is_torchvision_available(), reason="Qwen-VL's saved processor needs torchvision"
)
every_folder = pytest.mark.parametrize("family", ["gemma", pytest.param("qwen", marks=needs_torchvision)])


@pytest.fixture
def word_tower(siglip, monkeypatch):
    monkeypatch.setattr(bundled, "backbone_name", lambda: siglip.name)
    monkeypatch.chdir(siglip.parent)  # Where its name leads to it, as a Hub id would.


@pytest.fixture(scope="module")
def table(shapes, tmp_path_factory):
    """Each picture comes with every colour, so only the facts can tell its caption."""
    folder = tmp_path_factory.mktemp("chat-facts")
    files = [Path(shutil.copy(file, folder)).name for file in shapes["train"]["file"][:2]]
    with (folder / "shop.csv").open("w", newline="") as file:
        rows = [(name, *pair) for name in files for pair in zip(COLOURS, CAPTIONS, strict=True)]
        csv.writer(file).writerows([("image", "colour", "caption"), *rows])
    return folder / "shop.csv"


def in_memory(family, **settings):
    torch.manual_seed(0)
    model, (processor,) = MAKERS[family](CAPTIONS)
    return StockCaptioner(model, processor, **settings)


@pytest.mark.parametrize("family", ["gemma", "qwen"])
def test_it_learns_facts_and_its_card_passes_them_on(family, table, run_card, tmp_path):
    model, rows = in_memory(family), load_captions(table, context_column="colour")["train"]
    model.use_context(["colour"])
    args = CaptionTrainingArguments(str(tmp_path), learning_rate=0.01, max_steps=70, save_strategy="no")
    trainer = CaptionTrainer(model, args, train_dataset=rows)
    trainer.train()
    inputs = [{"image": rows[0]["file"], "context": {"colour": colour}} for colour in COLOURS]
    assert [best["generated_text"] for (best,) in api.pipeline(model)(inputs)] == CAPTIONS
    with pytest.raises(ValueError, match="colour"):
        api.pipeline(model)(rows[0]["file"])
    if family != "qwen" or transformers.utils.is_torchvision_available():
        trainer.save_model()
        assert [best["generated_text"] for (best,) in api.pipeline(tmp_path)(inputs)] == CAPTIONS
        card = tmp_path / "README.md"
        card.write_text(card.read_text().replace('{"colour": "..."}', '{"colour": "green"}'))
        assert run_card(tmp_path, [rows[0]["file"]]) == ["a green thing"]


@pytest.mark.parametrize("family", ["gemma", "qwen"])
def test_a_fact_that_holds_a_special_token_is_text(family, shapes):
    model = in_memory(family)
    model.use_context(["note"])
    tokenizer, picture = model.processor.tokenizer, shapes["test"][0]["file"]

    def special_tokens_for(note):
        ids = model.stack([model.processor.with_context(model.read(picture), {"note": note})])["input_ids"][0].tolist()
        return [token for token in ids if token in tokenizer.all_special_ids]

    assert special_tokens_for(" ".join(tokenizer.all_special_tokens)) == special_tokens_for("plain")


@pytest.mark.parametrize("family", ["gemma", "qwen", "chat"])
def test_captions_share_one_reading_of_their_picture_and_prompt_with_the_same_gradient(family, shapes):
    model = in_memory(family).eval()
    wide = Image.open(shapes["test"][0]["file"]).convert("RGB").resize((96, 40))
    inputs = model.encoded(model.stack([model.read(one) for one in (shapes["test"][1]["file"], wide)]))
    rollout, lengths = model.roll_out(**inputs, samples=3, greedy=False).words, []
    embedding = model.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, args: lengths.append(args[0].numel()))

    def replay():
        lengths.clear()
        log_probs = model(**inputs, rollout=rollout).log_probs
        return log_probs, torch.autograd.grad(log_probs.sum(), embedding.weight), sum(lengths)

    assert model.policy.shares_prompt
    *shared, tokens_read = replay()
    model.policy.shares_prompt = False
    *apart, tokens_read_apart = replay()
    torch.testing.assert_close(shared, apart, atol=2e-3, rtol=1e-3)
    assert tokens_read <= inputs["input_ids"].numel() + rollout.numel() < tokens_read_apart


@every_folder
def test_the_bare_command_gives_it_folds_adapters_and_likely_words(
    family, word_tower, stock_folder, shapes, captioner, run_card, tmp_path, monkeypatch
):
    monkeypatch.setattr("captioner.runs.folds.best_step", lambda merits, **_: max(merits))
    (data := tmp_path / "photos").mkdir()
    for row in shapes["train"].select(range(12)):
        Path(shutil.copy(row["file"], data)).with_suffix(".txt").write_text(row["captions"][0])
    command = ["train", "--data", data, "--init", stock_folder(family), "--output-dir", tmp_path / "model"]
    result = captioner(*command, "--max-steps", 2, "--folds", 2, "--attn-implementation", "eager")
    assert result.status == 0 and "by cross-validation on 12 inputs" in result.err, result.err
    record = json.loads((tmp_path / "model/training_record.json").read_text())["model"]
    assert record["lora_rank"] == 8 and record["likely_words"] > 0

    files, pipe = shapes["test"]["file"][:2], api.pipeline(tmp_path / "model")
    found = pipe(files, return_likely_words=True)
    assert all(best["likely_words"] for (best,) in found)
    assert run_card(tmp_path / "model", files) == [best["generated_text"] for (best,) in found]
    assert not list((tmp_path / "model").glob("*.py"))


def test_without_a_connection_it_trains_without_likely_words(stock_folder, shapes_folder, captioner, tmp_path):
    command = ["train", "--data", shapes_folder, "--init", stock_folder("gemma")]
    quick = ["--max-steps", 1, "--objective", "xe", "--eval-strategy", "no"]
    assert captioner(*command, *quick, "--likely-words", "--output-dir", tmp_path / "a").status == 2
    result = captioner(*command, *quick, "--output-dir", tmp_path / "b")
    assert result.status == 0 and "gets no likely words" in result.err

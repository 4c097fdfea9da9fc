"""Chat models whose template has them think before they answer."""

import json

import pytest
import torch
from PIL import Image

from dataset_scripts import load_captions
from tests.tiny_stock_models import TEMPLATE, chat, reasoning
from trainers import CaptionTrainer, CaptionTrainingArguments, StockCaptioner
from trainers.rewards import Rollouts
from trainers.rows import Rows

CAPTIONS = {"blue": "a blue square", "red": "a red circle"}
OPEN, EMPTY = "<think>\n", "<think>\n\n</think>\n\n"
SWITCH = f"{EMPTY!r} if enable_thinking is defined and enable_thinking is false else "
TEMPLATES = {
    "qwen": (repr(OPEN), EMPTY),
    "qwen with a switch": (SWITCH + repr(OPEN), EMPTY),
    "qwen that opens it itself": (SWITCH + "''", EMPTY),
    "qwen that only answers with it": ("''", EMPTY),
    "deepseek": (repr(OPEN), ""),
    "deepseek with a switch": (SWITCH + repr(OPEN), ""),
}


@pytest.fixture
def pictures(tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    for colour, caption in CAPTIONS.items():
        Image.new("RGB", (32, 32), colour).save(folder / f"{colour}.png")
        (folder / f"{colour}.txt").write_text(caption)
    return load_captions(folder)["train"]


def captioner_with(style):
    torch.manual_seed(0)
    model, (processor,) = reasoning(list(CAPTIONS.values()), *TEMPLATES[style])
    return StockCaptioner(model, processor)


@pytest.mark.parametrize("style", TEMPLATES)
def test_the_prompt_ends_the_thought_and_the_target_is_the_caption(style, pictures):
    first = captioner_with(style)
    for model in (first, StockCaptioner(first.model, first.processor.published)):
        rows, decode = Rows(pictures, model), model.processor.tokenizer.decode
        assert decode(rows.inputs([0])["input_ids"][0]).endswith(f"<end_of_utterance>assistant\n{EMPTY}")
        assert decode(rows.targets([0], [[0]])["labels"][0, 0]) == "a blue square<end_of_utterance>"


def test_a_model_that_leans_to_the_tag_neither_samples_nor_shows_it(pictures):
    model = captioner_with("deepseek")
    tag, inputs = model.processor.tokenizer.convert_tokens_to_ids("</think>"), Rows(pictures, model).inputs([0, 1])
    model.model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(tag), 50))
    assert tag not in model.roll_out(**inputs, samples=2, greedy=True).words
    assert model.caption(inputs) == ["", ""]


@pytest.mark.parametrize("style", ["qwen", "qwen with a switch", "deepseek"])
def test_a_fine_tuned_model_and_its_card_give_the_caption_alone(style, pictures, captioner, run_card, tmp_path):
    model, folder, wanted = captioner_with(style), tmp_path / "model", list(CAPTIONS.values())
    args = CaptionTrainingArguments(str(folder), learning_rate=0.01, max_steps=80, save_strategy="no")
    trainer = CaptionTrainer(model, args, train_dataset=pictures)
    trainer.train()
    trainer.save_model()
    assert [texts[0] for texts in Rollouts.drawn(model, Rows(pictures, model).inputs([0, 1]), 0, True).texts] == wanted
    lines = captioner("caption", "--model", folder, "--json", *pictures["file"][:]).out.splitlines()
    assert [json.loads(line)["caption"] for line in lines] == run_card(folder, pictures["file"][:]) == wanted
    assert (folder / "chat_template.jinja").read_text() == model.processor.published.chat_template
    assert StockCaptioner(folder).processor.published.chat_template == model.processor.published.chat_template


def test_another_template_is_left_alone():
    model, (processor,) = chat(list(CAPTIONS.values()))
    assert (
        StockCaptioner(model, processor, prompt="What does <think> mean?").processor.published.chat_template == TEMPLATE
    )

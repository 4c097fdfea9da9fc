"""The checkpoints that people fine-tune, each tiny, but with its family's tokens, processor and generation settings."""

import json
import shutil

import pytest
import torch
import transformers
from PIL import Image

from dataset_scripts import load_captions
from dataset_scripts.selection import with_column
from tests.tiny_stock_models import MAKERS
from trainers import CaptionTrainer, CaptionTrainingArguments, SCSTTrainer, SCSTTrainingArguments, StockCaptioner
from trainers.rewards import Rollouts
from trainers.rows import Rows

CAPTIONS = {"red": "a red circle", "blue": "a blue square"}
has_torchvision = transformers.utils.is_torchvision_available()


def data_of(folder, draw):
    folder.mkdir()
    for colour, caption in CAPTIONS.items():
        draw(folder / colour, colour)
        (folder / f"{colour}.txt").write_text(caption)
    return load_captions(folder)["train"]


@pytest.fixture
def pictures(tmp_path):
    sizes = {"red": (64, 64), "blue": (90, 30)}
    return data_of(tmp_path / "pictures", lambda stem, own: Image.new("RGB", sizes[own], own).save(f"{stem}.png"))


@pytest.fixture
def clips(tmp_path):
    """They differ only in their first and last frames."""

    def draw(stem, colour):
        first, *others = (Image.new("RGB", (56, 56), own) for own in (colour, "white", colour))
        first.save(f"{stem}.gif", save_all=True, append_images=others, duration=100)

    return data_of(tmp_path / "clips", draw)


def learn(captioner, rows, folder, steps=60):
    args = CaptionTrainingArguments(str(folder), learning_rate=0.01, max_steps=steps, save_strategy="no")
    trainer = CaptionTrainer(captioner, args, train_dataset=rows)
    trainer.train()
    return trainer


def by_its_own_generate(model, processor, family, picture):
    """As each family's card on the Hub does it, for one picture."""
    request = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "what is it"}]}
    texts = {"florence": "<CAPTION>", "paligemma": "<image>caption en"}
    if family == "qwen":
        texts["qwen"] = processor.apply_chat_template([request], add_generation_prompt=True)
    inputs = processor(images=picture, text=texts.get(family), return_tensors="pt").to(model.device)
    tokens = model.generate(**inputs, num_beams=1, max_new_tokens=12)[0]
    start = inputs["input_ids"].shape[1] if family in ("paligemma", "qwen") else 1
    return processor.decode(tokens[start:], skip_special_tokens=True).strip()


@pytest.mark.parametrize("family", ["florence", "blip", "git", "paligemma", "qwen"])
def test_it_learns_and_its_greedy_rollout_is_what_it_generates(family, pictures, run_card, tmp_path):
    torch.manual_seed(0)
    model, (processor,) = MAKERS[family](list(CAPTIONS.values()))
    captioner = StockCaptioner(model, processor, prompt="what is it" if family == "qwen" else None)
    trainer = learn(captioner, pictures, tmp_path / "model")
    wanted, files = [own[0] for own in pictures["captions"][:]], pictures["file"][:]
    inputs = captioner.encoded(Rows(pictures, captioner).inputs([0, 1]))
    assert [texts[0] for texts in Rollouts.drawn(captioner, inputs, 0, greedy=True).texts] == wanted
    assert [by_its_own_generate(model, processor, family, Image.open(file)) for file in files] == wanted

    tokens, seen = captioner.policy.draw(inputs, steps=8, samples=3, greedy=False)
    replayed = captioner(**inputs, rollout=tokens).log_probs
    torch.testing.assert_close(replayed, seen.sum(-1), atol=1e-4, rtol=1e-4)
    if family != "qwen" or has_torchvision:
        trainer.save_model()
        assert run_card(tmp_path / "model", files) == wanted


@pytest.mark.parametrize("family", ["florence", "paligemma"])
def test_the_loss_is_that_of_the_familys_own_recipe(stock_folder, family, pictures):
    captioner, row = StockCaptioner(stock_folder(family)), pictures[0]
    model, processor, (caption,) = captioner.model.eval(), captioner.processor.published, row["captions"]
    if family == "paligemma":
        own = processor(Image.open(row["file"]), "<image>caption en", suffix=caption, return_tensors="pt")
    else:
        own = dict(processor(Image.open(row["file"]), "<CAPTION>", return_tensors="pt"))
        ids = processor.tokenizer.encode(caption, add_special_tokens=False)
        own |= {"decoder_input_ids": torch.tensor([[2, 0, *ids]])}
    rows = Rows(pictures, captioner)
    labels = rows.targets([0], [[0]])["labels"]
    logits = model(**own).logits[0, -labels.numel() - (family == "paligemma") :][: labels.numel()]
    expected = torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum")
    torch.testing.assert_close(captioner(**rows.inputs([0]), labels=labels).loss, expected)


def test_a_florence_that_knows_its_captions_has_a_small_loss(real_data, tmp_path):
    folder = real_data("../failing-inputs/florence")
    rows, args = load_captions(folder / "data")["train"], SCSTTrainingArguments(str(tmp_path), max_steps=1)
    trainer = SCSTTrainer(StockCaptioner(folder / "tiny-florence"), args, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    start, step = trainer.state.log_history[:2]
    assert start["eval_loss"] < 0.5 and step["baseline"] > 500


@pytest.mark.parametrize("family", ["video-git", "qwen"])
def test_a_video_model_sees_more_than_the_middle_frame(captioner, stock_folder, family, clips, run_card, tmp_path):
    if family == "qwen" and not has_torchvision:
        pytest.skip("needs torchvision")
    model = StockCaptioner(stock_folder(family), num_frames=4 if family == "qwen" else None)
    learn(model, clips, tmp_path / "model", steps=80).save_model()
    Image.new("RGB", (56, 56), "red").save(still := tmp_path / "still.png")
    lines = captioner("caption", "--model", tmp_path / "model", "--json", *clips["file"][:], still).out.splitlines()
    *found, of_still = [json.loads(line)["caption"] for line in lines]
    assert found == [own[0] for own in clips["captions"][:]]
    (by_card,) = run_card(tmp_path / "model", [still])
    assert by_card == of_still or (family == "qwen" and by_card in CAPTIONS.values())


def test_a_model_of_pictures_refuses_frames(stock_folder):
    with pytest.raises(ValueError, match="it reads pictures, not clips"):
        StockCaptioner(stock_folder("chat"), num_frames=4)


def test_what_the_tokenizer_cannot_spell_is_counted_in_characters(stock_folder, pictures, tmp_path, caplog):
    def train(second):
        learn(stock_folder("blip"), with_column(pictures, "captions", [["a red circle"], [second]]), tmp_path, steps=1)

    train("a red แมว")
    assert "cannot spell 17.6% of the captions' characters" in caplog.text
    with pytest.raises(ValueError, match=r"cannot spell 63\.0% .* Choose a model"):
        train("แมวนอนอยู่บนเสื่อ")


@pytest.mark.skipif(has_torchvision, reason="needs an environment without torchvision")
def test_a_processor_that_needs_torchvision_says_so(captioner, stock_folder, pictures, tmp_path):
    folder = shutil.copytree(stock_folder("qwen"), tmp_path / "qwen")
    for file in folder.glob("*.json"):
        file.write_text(file.read_text().replace("QwenProcessorOfPictures", "Qwen2VLProcessor"))
    (folder / "video_preprocessor_config.json").write_text('{"video_processor_type": "Qwen2VLVideoProcessor"}')
    result = captioner("caption", "--model", folder, pictures[0]["file"])
    assert result.status == 2 and "pip install torch torchvision" in result.err


def test_the_attention_can_be_chosen(captioner, stock_folder, shapes_folder, tmp_path):
    for given, expected in [(None, "sdpa"), ("eager", "eager")]:
        model = StockCaptioner(stock_folder("chat"), attn_implementation=given).model
        assert model.config.text_config._attn_implementation == expected
    flags = ["--data", shapes_folder, "--init", stock_folder("chat"), "--output-dir", tmp_path / "model"]
    result = captioner("train", *flags, "--attn-implementation", "nonsense")
    assert result.status == 2 and 'attn_implementation="nonsense"` is not supported' in result.err


@pytest.mark.parametrize(("precision", "dtype"), [("bfloat16", torch.bfloat16), ("4bit", torch.uint8)])
@torch.compiler.set_stance("force_eager")  # bitsandbytes would compile for two minutes.
@pytest.mark.on_cpu
def test_lora_trains_on_small_frozen_weights(
    captioner, stock_folder, shapes_folder, pictures, run_card, tmp_path, monkeypatch, precision, dtype
):
    # Where this holds, bitsandbytes has a kernel with no gradient, which also fails on layers as small as these.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    model = StockCaptioner(stock_folder("chat"), lora_rank=4, frozen_weights=precision)
    assert {part.base_layer.weight.dtype for part in model.model.modules() if hasattr(part, "base_layer")} == {dtype}
    assert {weight.dtype for weight in model.model.parameters() if weight.requires_grad} == {torch.float32}

    flags = ["--data", shapes_folder, "--init", stock_folder("chat"), "--frozen-weights", precision]
    flags += ["--output-dir", tmp_path / "model", "--xe-epochs", 1, "--max-steps", 2, "--validation-inputs", 2]
    flags += ["--max-caption-length", 3]  # The card's adapters have 16 bits, which in time turns a random model's tie.
    assert "Add a LoRA rank" in captioner("train", *flags).err
    result = captioner("train", *flags, "--lora-rank", 4, "--no-keep-best-model")
    assert result.status == 0, result.err
    assert (tmp_path / "model/adapter_config.json").exists() == (precision == "4bit")
    photo = pictures[0]["file"]
    said = json.loads(captioner("caption", "--model", tmp_path / "model", "--json", photo).out)["caption"]
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    assert run_card(tmp_path / "model", [photo]) == [said]

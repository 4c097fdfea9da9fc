"""RL on a model of transformers: what is sampled, what is replayed, and what carries a loss."""

import collections

import pytest
import torch
import transformers
from PIL import Image

from trainers import CaptionTrainer, CaptionTrainingArguments, GPCTrainer, GPCTrainingArguments, StockCaptioner
from trainers.rewards import Rollouts
from trainers.rows import Rows

HOSTILE_SETTINGS = {
    "do_sample": True,
    "top_k": 2,
    "top_p": 0.3,
    "temperature": 0.2,
    "repetition_penalty": 3.0,
    "no_repeat_ngram_size": 1,
    "num_beams": 3,
    "min_new_tokens": 4,
    "forced_bos_token_id": 12,
    "forced_eos_token_id": 13,
    "suppress_tokens": [14, 15],
    "max_new_tokens": 6,
}
every_family = pytest.mark.parametrize("family", ["blip", "git", "encoder-decoder", "chat", "llava", "blip-2", "gemma"])


@pytest.fixture
def pictures(shapes):
    sizes = [(64, 64), (96, 40), (48, 48)]
    return [Image.open(file).resize(size) for file, size in zip(shapes["train"]["file"][:3], sizes, strict=True)]


def with_hostile_settings(captioner):
    for part in captioner.model.modules():
        if hasattr(part, "generation_config"):
            vars(part.generation_config).update(HOSTILE_SETTINGS)
    return captioner


def replayed(captioner, inputs, tokens):
    return captioner(**inputs, rollout=tokens).log_probs


@every_family
@pytest.mark.parametrize(("prompt", "temperature"), [(None, 1.0), ("a red", 0.5)])
def test_replay_gives_the_log_probability_seen_in_sampling(stock_folder, family, pictures, prompt, temperature):
    captioner = with_hostile_settings(StockCaptioner(stock_folder(family), prompt=prompt))
    captioner.set_temperature(temperature)
    inputs = captioner.processor.inputs(pictures)
    torch.manual_seed(0)
    tokens, seen = captioner.policy.draw(inputs, steps=12, samples=5, greedy=True)
    captioner.model.train()  # As the trainer leaves it, with dropout.
    torch.testing.assert_close(replayed(captioner, inputs, tokens), seen.sum(-1), atol=1e-4, rtol=1e-5)
    assert len(tokens[0, :5].unique(dim=0)) > 1
    assert captioner.model.generation_config.top_k == 2


def test_samples_follow_the_replayed_distribution_whatever_the_generation_config(stock_folder, family, pictures):
    captioner = with_hostile_settings(StockCaptioner(stock_folder(family)))
    captioner.model.generation_config.max_new_tokens = 1
    inputs, count = captioner.processor.inputs(pictures[:1]), 1500
    torch.manual_seed(0)
    drawn = captioner.roll_out(**inputs, samples=count, greedy=True).words[0, :, 0]
    with torch.no_grad():
        logits = captioner.policy.logits(inputs, drawn[None, :1])
    expected = captioner.policy.as_sampled(logits)[0, 0].softmax(-1)
    seen = torch.bincount(drawn[:-1], minlength=len(expected))
    possible = expected > 0
    chi_square, freedom = ((seen - count * expected) ** 2 / (count * expected))[possible].sum(), possible.sum() - 1
    assert chi_square < freedom + 4 * (2 * freedom) ** 0.5
    assert seen[~possible].sum() == 0 and drawn[-1] == expected.argmax()
    banned = set(captioner.processor.tokenizer.all_special_ids) - set(captioner.processor.end_tokens)
    assert not possible[list(banned)].any()


@pytest.mark.parametrize("family", ["chat", "llava"])
def test_left_padding_changes_nothing(stock_folder, family, pictures):
    captioner = StockCaptioner(stock_folder(family))
    inputs = captioner.processor.inputs(pictures)
    for name in ("input_ids", "attention_mask"):
        inputs[name] = torch.nn.functional.pad(inputs[name], (2, 0))
    assert family == "llava" or len(inputs["attention_mask"].sum(1).unique()) > 1
    tokens, seen = captioner.policy.draw(inputs, steps=6, samples=0, greedy=True)
    together = replayed(captioner, inputs, tokens)
    for row, picture in enumerate(pictures):
        alone = captioner.processor.inputs([picture])
        assert alone["attention_mask"].all()
        own = captioner.policy.draw(alone, steps=6, samples=0, greedy=True)[0]
        assert own[own >= 0].tolist() == tokens[row][tokens[row] >= 0].tolist()
        torch.testing.assert_close(replayed(captioner, alone, own)[0], together[row], atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(together, seen.sum(-1), atol=1e-4, rtol=1e-5)


def test_the_loss_is_the_models_own_on_the_caption_and_its_end_alone(stock_folder, family, shapes):
    captioner = StockCaptioner(stock_folder(family), prompt="a red")
    model, processor, rows = captioner.model.eval(), captioner.processor.published, Rows(shapes["train"], captioner)
    expected = 0
    for row, index in [(0, 0), (0, 1), (1, 0)]:
        picture, caption = Image.open(rows.files[row]), rows.captions[row][index]
        if family == "chat":
            request = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a red"}]}
            asked = processor.apply_chat_template([request], add_generation_prompt=True)
            inputs = processor(text=f"{asked} {caption}<end_of_utterance>", images=[picture], return_tensors="pt")
            ids, start = inputs["input_ids"], len(processor(text=asked, images=[picture])["input_ids"][0])
        else:
            first, last = {"blip": (len(processor.tokenizer), 3), "git": (2, 3), "encoder-decoder": (0, 0)}[family]
            words = [
                processor.tokenizer.encode(text, add_special_tokens=False) for text in ("a red", f"a red {caption}")
            ]
            ids, start = torch.tensor([[first, *words[1], last]]), 1 + len(words[0])
            inputs = {**processor.image_processor(picture, return_tensors="pt"), "input_ids": ids}
        labels = torch.cat([torch.full((1, start), -100), ids[:, start:]], 1)
        if family == "encoder-decoder":
            inputs["decoder_input_ids"], labels = inputs.pop("input_ids")[:, :-1], labels[:, 1:]
        expected += model(**inputs, labels=labels).loss * (ids.shape[1] - start) / 3
    loss = captioner(**rows.inputs([0, 1]), **rows.targets([0, 1], [[0, 1], [0]])).loss
    torch.testing.assert_close(loss, expected, atol=1e-4, rtol=1e-5)


def test_a_special_token_in_a_caption_is_text(stock_folder):
    prompter = StockCaptioner(stock_folder("chat")).processor
    (ids,) = prompter.token_ids(["an <image> of <end_of_utterance>"])
    assert min(ids) > 10 and prompter.tokenizer.decode(ids) == " an <image> of <end_of_utterance>"


def test_the_reward_reads_words_and_counts_the_end(stock_folder, shapes, tmp_path):
    captioner = StockCaptioner(stock_folder("blip"))
    trainer = GPCTrainer(captioner, GPCTrainingArguments(str(tmp_path), m_l=0, m_m=0), train_dataset=shapes["train"])
    row = next(row for row, own in enumerate(shapes["train"]["captions"][:]) if "triangle" in own[0])
    caption = shapes["train"][row]["captions"][0]
    (ids,) = captioner.processor.token_ids([caption])
    assert len(ids) > len(caption.split())
    captioner.policy.draw = lambda *_: (torch.tensor([[[*ids, 3], [*ids, -100]]]), torch.zeros(1, 2, 1))
    rollouts = Rollouts.drawn(captioner, {}, 1, True)
    assert rollouts.texts == [[caption, caption]] and rollouts.ended == [[True, False]]
    rewards = trainer._score([row], rollouts.texts, rollouts.ended)
    assert rewards.samples > rewards.greedy > 0


@every_family
@pytest.mark.on_cpu
def test_the_frozen_tower_reads_each_picture_once(stock_folder, family, shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))
    captioner, read = StockCaptioner(stock_folder(family)), collections.Counter()
    convolution = next(part for part in captioner._tower.tower.modules() if isinstance(part, torch.nn.Conv2d))
    convolution.register_forward_pre_hook(
        lambda _, args: read.update([args[0].numpy().tobytes()] if len(args[0]) == 1 else ["batches"])
    )
    before = {name: weight.clone() for name, weight in captioner._tower.tower.state_dict().items()}
    args = GPCTrainingArguments(str(tmp_path / "run"), num_train_epochs=2, learning_rate=0.01, kl_weight=0.1)
    GPCTrainer(captioner, args, train_dataset=shapes["train"].select(range(8))).train()
    # The tower is tried once on two rows.
    assert read.pop("batches") == 1 and len(read) >= 8 and max(read.values()) == 1
    torch.testing.assert_close(captioner._tower.tower.state_dict(), before)

    inputs = Rows(shapes["train"], captioner).inputs([1, 0, 1])
    tokens, seen = captioner.policy.draw(inputs, 5, 1, False)  # With the tower itself.
    torch.testing.assert_close(replayed(captioner, inputs, tokens), seen.sum(-1), atol=1e-4, rtol=1e-5)


def test_a_trained_tower_changes_and_is_never_remembered(stock_folder, shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))
    captioner = StockCaptioner(stock_folder("git"), train_backbone=True)
    before = [weight.clone() for weight in captioner.backbone_parameters()]
    args = CaptionTrainingArguments(str(tmp_path / "run"), max_steps=2, learning_rate=0.01)
    CaptionTrainer(captioner, args, train_dataset=shapes["train"]).train()
    assert any(not old.equal(new.cpu()) for old, new in zip(before, captioner.backbone_parameters(), strict=True))
    assert not (tmp_path / "cache" / "features").exists()


def test_gradient_checkpointing_changes_no_step_of_rl(stock_folder, shapes, tmp_path):
    weights = []
    for checkpointing in (False, True):
        args = GPCTrainingArguments(
            str(tmp_path / str(checkpointing)),
            max_steps=2,
            learning_rate=0.1,
            optim="sgd",
            activation_checkpointing=checkpointing,
        )
        trainer = GPCTrainer(stock_folder("git"), args, train_dataset=shapes["train"])
        trainer.train()
        weights.append(trainer.model.state_dict())
    torch.testing.assert_close(*weights)


def test_a_model_whose_forward_sees_the_future_is_refused_before_a_step(stock_folder, shapes, tmp_path):
    class Peeking(transformers.GitForCausalLM):
        def forward(self, input_ids=None, pixel_values=None, attention_mask=None, **kwargs):
            output = super().forward(input_ids, attention_mask, pixel_values=pixel_values, **kwargs)
            output.logits = output.logits * input_ids.shape[1]
            return output

    trainer = CaptionTrainer(
        Peeking.from_pretrained(stock_folder("git")),
        CaptionTrainingArguments(str(tmp_path)),
        train_dataset=shapes["train"],
    )
    with pytest.raises(ValueError, match=r"Cannot use this Peeking as a captioner: .* differ by"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_defaults_suit_the_model_and_give_way_to_the_users(stock_folder, tiny_model_folder, tmp_path):
    def rate(model, **settings):
        return CaptionTrainer(model, CaptionTrainingArguments(str(tmp_path), **settings)).args.learning_rate

    folder = stock_folder("git")
    assert rate(folder) < rate(StockCaptioner(folder, lora_rank=2)) < rate(tiny_model_folder) == 2e-3
    assert rate(folder, learning_rate=2e-3) == 2e-3


@pytest.mark.parametrize("changes", [{"num_beams": 1, "length_penalty": 0.7}, {"num_return_sequences": 3}])
def test_no_decoding_setting_costs_the_weights(stock_folder, tmp_path, changes):
    captioner = StockCaptioner(stock_folder("git"))
    vars(captioner.model.generation_config).update(changes)
    captioner.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").is_file()

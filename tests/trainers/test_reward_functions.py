"""Rewards as a user of TRL writes them."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
from datasets import Dataset, Image

import captioner as api
from caption_metrics.rewards import prepare_reward
from trainers import RLOOTrainer, RLOOTrainingArguments
from trainers.rewards import MixedReward, listed_rewards

LOGGED = {"max_steps": 1, "logging_steps": 1, "per_device_train_batch_size": 48, "temperature": 1.0}


def words(completions, **columns):
    return [len(text.split()) for text in completions]


def says_red(completions):
    return [float("red" in text) for text in completions]


def says_its_word(completions, word):
    return [None if own == "" else float(own in text) for text, own in zip(completions, word, strict=True)]


def test_each_function_gets_its_columns_and_the_sum_is_weighted(shapes):
    rows = shapes["train"].select(range(3)).add_column("word", ["red", "blue", ""])
    batch = [0, 0, 1, 2], ["a red circle", "a thing", "a blue square there", "a red circle"], [True] * 4
    reward = MixedReward(listed_rewards([says_its_word, "rouge_l", words], [2, 0.5, -0.1]), rows, "ptb")
    rouge = prepare_reward("rouge_l", rows["captions"][:], "ptb")(*batch)
    assert reward(*batch) == pytest.approx(np.array([2 - 0.3, -0.2, 2 - 0.4, -0.3]) + rouge / 2)
    assert reward.latest["rouge_l"] == pytest.approx(100 * rouge)
    assert reward.latest["says_its_word"] == pytest.approx([1, 0, 1, np.nan], nan_ok=True)


def test_the_columns_that_load_captions_keeps_are_keywords_too(shapes):
    rows, seen = shapes["train"].select(range(2)).add_column("attributes", [{"colour": "red"}, {"colour": "tan"}]), {}
    MixedReward(listed_rewards(lambda completions, **columns: seen.update(columns) or [0] * 3, None), rows, "ptb")(
        [1, 0, 1], ["a", "b", "c"], [True] * 3
    )
    assert seen["colour"] == ["tan", "red", "tan"] and seen["captions"][1] == rows[0]["captions"]


def test_each_reward_is_logged_in_its_own_units(make_trainer, tiny_model_folder, shapes):
    extras = {"reward_funcs": [words, partial(words), "cider_d"]}
    trainer = make_trainer("gpc", tiny_model_folder, shapes["train"], None, extras, reward_weights=[1, 2, 1], **LOGGED)
    trainer.train()
    log = trainer.state.log_history[0]
    assert log["rewards/words/mean"] == log["rewards/words_2/mean"] == pytest.approx(log["mean_length"])
    assert log["reward"] == pytest.approx(3 * log["mean_length"] + log["rewards/cider_d/mean"] / 100)
    assert trainer.record["stages"][-1]["settings"]["reward"] == "cider_d+1*words+2*words"


def test_a_trainer_learns_from_a_reward_alone(make_trainer, tiny_model_folder, shapes):
    files = shapes["train"]["file"][:]
    pictures = Dataset.from_dict({"image": files, "word": ["red"] * 48}).cast_column("image", Image())
    settings = LOGGED | {"max_steps": 15, "learning_rate": 0.03, "eval_on_start": False, "keep_best_model": False}
    extras = {"reward_funcs": says_its_word}
    trainer = make_trainer("rloo", tiny_model_folder, pictures, shapes["validation"], extras, **settings)
    trainer.train()
    rewards = [log["reward"] for log in trainer.state.log_history if "reward" in log]
    assert rewards[0] < 0.6 and rewards[-1] > 0.9
    with pytest.raises(ValueError, match="Set m_l to 0"):
        make_trainer("gpc", tiny_model_folder, pictures, extras=extras)


def test_so_does_the_call_on_a_bare_folder(tiny_model_folder, shapes, tmp_path):
    (bare := tmp_path / "bare").mkdir()
    for file in shapes["test"]["file"][:]:
        shutil.copy(file, bare)
    rewards = {"reward_funcs": [says_red, words], "reward_weights": [1, -1e-7], "init": tiny_model_folder}
    api.train(bare, tmp_path / "model", objective="rloo", max_steps=20, rl_learning_rate=0.03, temperature=1, **rewards)
    assert all("red" in one["caption"] for one in api.caption(bare, model=tmp_path / "model"))
    stage = json.loads((tmp_path / "model/training_record.json").read_text())["stages"][-1]
    assert (stage["data"]["inputs"], stage["data"]["captions"]) == (8, 0)
    with pytest.raises(ValueError, match="from the reward alone"):
        api.train(bare, tmp_path / "refused", forget=True, **rewards)


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({"reward_funcs": [words], "reward_weights": [1, 2]}, "one number for each of 1"),
        ({"reward_weights": [1]}, "needs reward_funcs"),
        ({"reward_funcs": says_its_word}, "needs 'word', but the data has only id, file, captions"),
        ({"reward_funcs": lambda text: 1}, r"must take \(completions"),
        ({"reward_funcs": lambda completions: 1.0}, "one finite number for each"),
        ({"reward_funcs": lambda completions: [np.nan] * len(completions)}, "one finite number for each"),
        ({"reward_funcs": "owner/reward-model"}, "use one of cider_d"),
        ({"peft_config": object()}, "use lora_rank"),
    ],
)
def test_a_wrong_reward_is_explained(make_trainer, tiny_model_folder, shapes, extras, message):
    with pytest.raises(ValueError, match=message):
        make_trainer("scst", tiny_model_folder, shapes["train"], extras=extras, max_steps=1).train()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("num_generations", "num_samples"), ("beta", "kl_weight"), ("max_completion_length", "max_new_tokens")],
)
def test_the_other_names_of_trl_lead_to_ours(theirs, ours, shapes_folder, tmp_path):
    for call in (RLOOTrainingArguments, partial(api.train, shapes_folder)):
        with pytest.raises(ValueError, match=ours):
            call(tmp_path / "model", **{theirs: 4})


def test_a_stream_is_refused_with_the_remedy(tiny_model_folder, shapes):
    for extras in ({}, {"reward_funcs": words}):
        with pytest.raises(ValueError, match="without streaming=True"):
            RLOOTrainer(tiny_model_folder, train_dataset=shapes["train"].to_iterable_dataset(), **extras)

"""RL after cross-validated XE."""

import json

import numpy as np
import pytest
import safetensors.torch

import captioner
from captioner.runs import folds
from captioner.runs.folds import harm_done
from trainers import GPCTrainer
from trainers.rewards import shared_among_inputs

QUICK = {"max_steps": 4, "learning_rate": 0.02, "decoding": {"num_beams": 1}}
NOISY_LOSS = np.array([5, -5] * 8) - 0.1  # For each input. Half of the folds cannot tell it from a gain.


@pytest.fixture
def run(bundle, folder_of, tmp_path, monkeypatch):
    """Trains, with each fold's verdict on RL fixed. Gives the inputs of each step of RL that was taken."""
    data, steps, step = folder_of("photos", range(16)), [], GPCTrainer.training_step
    merits = folds.FoldResults._merits
    monkeypatch.setattr("captioner.runs.folds.best_step", lambda *_, **__: 4)
    monkeypatch.setattr("captioner.runs.starts.bundled._gains_from_rl", lambda *_: True)

    def train(name, gain, harm="", fails_at=None, **settings):
        def counted_step(trainer, *args, **kwargs):
            if len(steps) == fails_at:
                raise OSError("The disk is gone.")
            steps.append(set(trainer.train_dataset["id"][:]))
            return step(trainer, *args, **kwargs)

        def fixed_merits(results):
            return {at: np.resize(gain, len(own)) * (at > 0) for at, own in merits(results).items()}

        steps.clear()
        monkeypatch.setattr(GPCTrainer, "training_step", counted_step)
        monkeypatch.setattr(folds.FoldResults, "_merits", fixed_merits)
        monkeypatch.setattr(folds, "harm_done", lambda *_: harm)
        return captioner.train(data, tmp_path / name, **QUICK, **settings), list(steps)

    train.data = data
    return train


def stored(folder):
    weights = safetensors.torch.load_file(folder / "model.safetensors")["word_head.weight"].tolist()
    temperature = json.loads((folder / "config.json").read_text())["logit_temperature"]
    return weights, temperature, (folder / "out_of_fold.json").read_text()


def test_rl_that_helps_is_kept_and_resumes_to_the_same_model(run, tmp_path):
    result, steps = run("kept", gain=1, objective="gpc", num_samples=4)
    assert list(map(len, steps)) == [12] * 4 * 3 + [16] * 4
    held_out = [steps[-1] - inputs for inputs in steps[:12:3]]
    assert set().union(*held_out) == steps[-1]
    kept, after_xe = stored(tmp_path / "kept"), stored(tmp_path / "kept" / "xe")
    assert kept[0] != after_xe[0] and (after_xe[1], kept[1]) == (1, 0.7)
    scored = captioner.evaluate(run.data, model=tmp_path / "kept", metrics="rouge_l")
    assert scored["rouge_l"] == pytest.approx(result["validation"]["gpc"]["rouge_l"])
    assert "by cross-validation on 16" in result["verdict"] and "discarded" not in result["verdict"]

    with pytest.raises(OSError, match="disk is gone"):
        run("resumed", gain=1, fails_at=7)
    assert len(run("resumed", gain=1)[1]) == len(steps) - 6
    assert stored(tmp_path / "resumed") == kept and not (tmp_path / "resumed" / "xe").exists()


@pytest.mark.parametrize(("gain", "harm", "folds"), [(-1, "", 2), (NOISY_LOSS, "", 4), (1, "it cheated", 4)])
def test_other_rl_leaves_the_model_of_xe(run, tmp_path, gain, harm, folds):
    result, steps = run("model", gain, harm, objective="gpc", num_samples=4)
    assert len(steps) == folds * 3 and stored(tmp_path / "model") == stored(tmp_path / "model" / "xe")
    assert f"{harm or 'did not help'}, so it was discarded" in result["verdict"]
    assert "discarded" in captioner.report(tmp_path / "model", data=run.data).read_text()


def test_a_higher_score_may_not_cost_the_form_or_distinct_captions():
    form = [f"KIRA mug (No. {number}) - pack of 1" for number in range(40)]
    references = [[caption] for caption in form]
    assert "exactly right" in harm_done(form, [form[0].lower(), *form[1:]], references)
    prose, references = [f"w{number}" for number in range(40)], [[f"v{number}"] for number in range(40)]
    assert "same caption" in harm_done(prose, ["a thing"] * 12 + prose[12:], references)
    assert not harm_done(prose, ["a thing"] * 2 + prose[2:], references) and not harm_done(prose, prose, references)


def test_inputs_share_the_reward_of_a_caption_unless_it_is_their_own():
    references = [["a dog"], ["a cat"], ["an owl"]]
    rows, captions = [0, 1, 1, 2, 2, 2], ["a dog", "a dog", "a dog", "a dog", "a bird", "a bird"]
    assert shared_among_inputs(np.full(6, 6.0), rows, captions, references).tolist() == [6, 2, 2, 2, 6, 6]
    assert shared_among_inputs(np.full(6, -6.0), rows, captions, references).tolist() == [-6] * 6

"""Likely words in runs from both starts, and in all that is made from their models."""

import json
import re
import shutil

import pytest
import torch
from PIL import Image

import captioner as api
from captioner.exports import caption as script
from captioner.runs import folds
from modeling_captioning import Captioner, bundled, modeling_vlm
from modeling_captioning.words import split_words
from trainers.likely_words import WordLessons

KEEP_LAST = {"max_steps": 3, "keep_best_model": False, "objective": "xe"}


@pytest.fixture(scope="module")
def models(bundle_folder, siglip, stock_folder, shapes_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("likely-words")
    for published in (siglip, stock_folder("smolvlm")):
        (folder / published.name).symlink_to(published)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bundled, "FOLDER", bundle_folder)
        patch.setattr(modeling_vlm, "DEFAULT_VLM", "smolvlm")
        patch.chdir(folder)  # Where the names lead to the published models, as Hub ids would.
        api.train(shapes_folder, "bundled-start", init="bundled", **KEEP_LAST)
        api.train(shapes_folder, "vlm-start", model="vlm", learning_rate=0.02, max_caption_length=3, **KEEP_LAST)
    return folder


@pytest.fixture
def clip(shapes, tmp_path):
    first, *rest = (Image.open(file) for file in shapes["test"]["file"][:])
    first.save(tmp_path / "clip.gif", save_all=True, append_images=rest)
    return str(tmp_path / "clip.gif")


@pytest.mark.parametrize("start", ["bundled-start", "vlm-start"])
def test_the_gate_adds_bayes_factors_until_a_word_is_written_and_training_never_sees_it(models, shapes, start):
    pipe = api.pipeline(models / start)
    model, words = pipe.model, pipe.model.likely_words
    features = model.encode(**pipe.processor(images=shapes["test"]["file"][:2]))
    expected = torch.zeros(2, model.config.vocab_size)
    factors = words.logits(model.word_features({"features": features})).sigmoid() / words.frequency
    for token, word in zip(words.first_tokens, words.word_of_first_token, strict=True):
        assert words.words[word].startswith(pipe.processor.decode([token]).strip())
        expected[:, token] = words.gate_weight * factors[:, word].log()
    assert expected.abs().max() > 0.05

    gated, plain = (model.start_from({"features": features}, gated=flag) for flag in (True, False))
    for token in (model.config.bos_token_id, int(words.first_tokens[0]), int(words.first_tokens[1])):
        expected[:, token] = 0
        (raised, _, gated), (usual, _, plain) = (model.step(one, torch.tensor([token] * 2)) for one in (gated, plain))
        torch.testing.assert_close(raised - usual, expected, atol=2e-3, rtol=0)
    drawn = model.roll_out(features=features, samples=3, greedy=True)
    torch.testing.assert_close(model(features=features, rollout=drawn.words).log_probs, drawn.scores, atol=2e-3, rtol=0)


@pytest.mark.parametrize("start", ["bundled-start", "vlm-start"])
def test_the_bonus_ranks_beams_by_the_evidence_for_their_words(models, shapes, start):
    pipe = api.pipeline(models / start)
    model, words = pipe.model, pipe.model.likely_words
    features = model.encode(**pipe.processor(images=shapes["test"]["file"][:]))
    search = {"num_beams": 6, "num_return_sequences": 6, "consensus_samples": 0, "return_dict_in_generate": True}
    plain, ranked = (model.generate(features=features, likely_word_bonus=bonus, **search) for bonus in (0.0, 50.0))
    word_of = dict(zip(words.first_tokens.tolist(), words.word_of_first_token.tolist(), strict=True))
    evidence = words.evidence(model.word_features({"features": features})).repeat_interleave(6, 0)
    gains = [
        sum(float(own[word_of[token]]) for token in word_of.keys() & set(tokens))
        for own, tokens in zip(evidence, plain.sequences.tolist(), strict=True)
    ]
    scores, order = (plain.sequences_scores + 50 * torch.tensor(gains)).view(-1, 6).sort(descending=True)
    torch.testing.assert_close(ranked.sequences_scores, scores.flatten(), atol=1e-3, rtol=0)
    assert order[:, 0].any() and torch.equal(
        ranked.sequences[::6], plain.sequences.unflatten(0, (-1, 6))[range(len(order)), order[:, 0]]
    )


@pytest.mark.parametrize("start", ["bundled-start", "vlm-start"])
def test_explain_draws_them_and_a_folder_without_them_is_refused(models, captioner, shapes, tmp_path, start):
    file = shapes["test"][0]["file"]
    (found,) = api.pipeline(models / start)(file, return_likely_words=True)
    assert len(found["likely_words"]) == 8 and all(0 <= chance <= 1 for chance in found["likely_words"].values())
    assert captioner("caption", "--model", models / start, "--explain", tmp_path / "why", file).status == 0
    (sheet,) = (tmp_path / "why").iterdir()
    assert (59, 111, 182) in {colour for _, colour in Image.open(sheet).getcolors(2**24)}  # The bars.
    (shutil.copytree(models / start, tmp_path / "model") / "likely_words.safetensors").unlink()
    assert "lacks likely_words.safetensors" in captioner("caption", "--model", tmp_path / "model", file).err


@pytest.mark.parametrize("start", ["bundled-start", "vlm-start"])
def test_an_export_has_them_for_pictures_and_clips(models, shapes, clip, tmp_path, start):
    pipe = api.pipeline(models / start)
    pipe.model.set_decoding({"num_beams": 6, "consensus_samples": 0, "likely_word_bonus": 50.0})
    pipe.model.save_pretrained(tmp_path / "model")
    api.export(tmp_path / "export", model=tmp_path / "model")
    pipe, exported = api.pipeline(tmp_path / "model"), script.Captioner(tmp_path / "export")
    files = [*shapes["test"]["file"][:], clip]
    features = pipe.model.encode(**pipe.processor(images=clip)).float()
    torch.testing.assert_close(torch.from_numpy(exported.encode(clip)), features, atol=0.02, rtol=0.01)
    assert list(map(exported, files)) == [captions[0]["generated_text"] for captions in pipe(files)]


def test_the_adapters_get_the_same_words_and_logits_in_peft(models, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(models)
    api.export(tmp_path / "peft", model="vlm-start", peft=True)
    api.export(tmp_path / "peft", model="vlm-start", peft=True, overwrite=True)
    file, pipe = shapes["test"][0]["file"], api.pipeline("vlm-start", num_beams=1)
    snippet = re.search("```python\n(.*?)```", (tmp_path / "peft/README.md").read_text(), re.DOTALL)[1]
    exec(snippet.replace('"."', repr(str(tmp_path / "peft"))).replace('"photo.jpg"', repr(file)), names := {})
    ours = pipe.model.generate(**pipe.processor(images=file), num_beams=1)[0, 1:]
    assert names["tokens"][0, names["start"] :].tolist() == ours.tolist()
    with pytest.raises(Exception, match="likely words as text"):
        names["processor"].apply_chat_template([{"role": "user", "content": [{"type": "image"}]}])


def test_smolvlm_reads_a_clips_middle_frame_and_its_likely_words_come_from_all(models, clip):
    pipe = api.pipeline(models / "vlm-start")
    model, frames = pipe.model, pipe.processor(images=clip)["pixel_values"]
    whole, apart = model.encode(frames).float(), model.encode(frames[0]).float()
    size = model.config.feature_size
    assert len(apart) == 8 and torch.allclose(whole[0, :, :size], apart[4, :, :size], atol=1e-2)
    torch.testing.assert_close(
        model.word_features({"features": whole})[0], model.word_features({"features": apart}).mean(0), atol=1e-2, rtol=0
    )


def test_each_fold_fits_its_own_after_validating_the_start(bundle, own_data, tmp_path, monkeypatch):
    numbers, events, fit, caption = iter(range(16)), [], WordLessons.fit, Captioner.caption

    def fit_and_note(self, files, *others):
        fitted = fit(self, files, *others)
        events.append({word for word in fitted[0].words if word[0] == "x"})
        return fitted

    def caption_and_note(self, inputs):
        events.append(self.likely_words is not None)
        return caption(self, inputs)

    monkeypatch.setattr(WordLessons, "fit", fit_and_note)
    monkeypatch.setattr(Captioner, "caption", caption_and_note)
    monkeypatch.setattr(folds, "best_step", lambda *_, **__: 2)
    data = own_data(lambda text: f"Look: {text} x{next(numbers)}", count=16)
    api.train(data, tmp_path / "model", folds=2, max_steps=2, eval_steps=2)
    before, first, after, before_again, second, after_again, final = events
    assert (before, after, before_again, after_again) == (False, True, False, True)
    assert len(first) == len(second) == 8 and first | second == final and len(final) == 16


def test_a_run_that_keeps_its_start_has_none(bundle, own_data, tmp_path, monkeypatch):
    monkeypatch.setattr(folds, "best_step", lambda *_, **__: 0)
    api.train(own_data(str, count=12), tmp_path / "model", folds=2, max_steps=2)
    assert api.pipeline(tmp_path / "model").model.likely_words is None


def test_the_columns_of_pictures_with_no_caption_are_learnt(smolvlm, many_shapes, tmp_path, caplog):
    rows = []
    for number, row in enumerate(many_shapes["train"].select(range(40))):
        colour = next(word for word in split_words(row["captions"][0]) if word in ("red", "green", "blue", "yellow"))
        caption, colour = (f"A {colour} thing", colour) if number < 30 else ("", "Mauve")
        rows.append(json.dumps({"file": row["file"], "caption": caption, "colour": colour}))
    (tmp_path / "shop.jsonl").write_text("\n".join(rows))
    api.train(tmp_path / "shop.jsonl", tmp_path / "model", model="vlm", caption_column="caption", **KEEP_LAST)
    words = api.pipeline(tmp_path / "model").model.likely_words
    assert words.frequency[words.words.index("Mauve")] == pytest.approx(10 / 37, abs=0.02)


def test_they_can_be_left_out_but_not_taken_from_a_model(models, bundle, shapes_folder, tmp_path):
    api.train(shapes_folder, tmp_path / "plain", likely_words=False, **KEEP_LAST)
    assert not (tmp_path / "plain/likely_words.safetensors").exists()
    for settings, message in [
        ({"init": models / "bundled-start", "likely_words": False}, "needs them"),
        ({"likely_words": True, "train_backbone": True}, "frozen backbone"),
    ]:
        with pytest.raises(ValueError, match=message):
            api.train(shapes_folder, tmp_path / "refused", **settings)

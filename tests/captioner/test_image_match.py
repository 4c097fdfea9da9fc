import json

import pytest
import torch
from PIL import Image
from transformers import AutoTokenizer, SiglipModel

import captioner as api
from modeling_captioning import CaptioningProcessor
from trainers import image_match
from trainers.rewards import MixedReward, split_reward


@pytest.fixture(autouse=True)
def tiny_default(siglip, monkeypatch):
    monkeypatch.setattr(image_match, "DEFAULT_MODEL", str(siglip))


def test_it_is_the_cosine_that_siglip_itself_gives(siglip, shapes):
    files, captions = shapes["test"]["file"][:3], ["red circle", "a blue square", "red circle"]
    model, pixels = SiglipModel.from_pretrained(siglip), CaptioningProcessor.from_backbone(siglip, ["a"])(files)
    tokens = AutoTokenizer.from_pretrained(siglip)(captions, padding="max_length", max_length=4, truncation=True)
    with torch.no_grad():
        output = model(input_ids=torch.tensor(tokens["input_ids"]), **pixels)
    expected = (100 * (output.image_embeds * output.text_embeds).sum(1)).tolist()
    assert api.image_match(files, captions) == pytest.approx(expected, abs=1e-3)
    assert api.image_match(Image.open(files[0]), "Red  circle .", siglip) == pytest.approx(expected[:1], abs=1e-3)


@pytest.mark.parametrize(("captions", "cause"), [(["one", "two"], "one text for each"), (["one"], "does not exist")])
def test_bad_input_is_refused(captions, cause):
    with pytest.raises(ValueError, match=cause):
        api.image_match(["gone.jpg"], captions)


def test_evaluate_and_score_agree_and_name_the_model(captioner, tiny_model_folder, shapes_folder, shapes, tmp_path):
    shared, written = ("--metrics", "cider_d", "image_match", "--json", "--intervals"), tmp_path / "captions.jsonl"
    model = ("--model", tiny_model_folder, "--write-predictions", written)
    evaluated = json.loads(captioner("evaluate", "--data", shapes_folder, *model, *shared).out)
    scoring = ("score", "--references", shapes_folder, "--predictions", written, "--baseline", written)
    scored = json.loads(captioner(*scoring, *shared).out)
    captions = [json.loads(line)["caption"] for line in written.read_text().splitlines()]
    mean = sum(api.image_match(shapes["test"], captions)) / len(captions)
    assert evaluated["image_match"] == pytest.approx(mean) == scored["image_match"]
    assert evaluated["signature"].endswith("|image-match:tiny-siglip")
    low, high = evaluated["intervals"]["image_match"]
    assert low < mean < high and scored["comparison"]["image_match"]["p_value"] == 1


def test_it_needs_no_reference(captioner, shapes, tmp_path):
    (tmp_path / "bare").mkdir()
    Image.open(shapes["test"][0]["file"]).save(tmp_path / "bare" / "a.png")
    (tmp_path / "out.jsonl").write_text('{"file": "a.png", "caption": "a red circle"}')
    flags = ("--references", tmp_path / "bare", "--predictions", tmp_path / "out.jsonl", "--metrics", "image_match")
    (expected,) = api.image_match(tmp_path / "bare" / "a.png", "a red circle")
    assert captioner("score", *flags).out.startswith(f"image_match  {expected:.1f}\n")


def test_the_reward_mixes_with_cider_and_leaves_the_random_state_alone(shapes):
    rows, captions = shapes["train"], ["a red circle", "a blue square", "a red circle"]
    batch = ([0, 0, 5], captions, [True] * 3)
    image_match._loaded.cache_clear()
    before = torch.get_rng_state()
    mixed = MixedReward(split_reward("cider_d+5*image_match"), rows, "ptb")(*batch)
    assert torch.equal(before, torch.get_rng_state())
    matches = api.image_match([rows[row]["file"] for row in batch[0]], captions)
    assert 20 * (mixed - MixedReward(split_reward("cider_d"), rows, "ptb")(*batch)) == pytest.approx(matches, abs=1e-3)


def test_training_on_it_raises_it(tiny_model_folder, shapes, tmp_path):
    settings = {"reward": "image_match", "max_steps": 6, "rl_learning_rate": 0.03, "temperature": 1.0}
    api.train(shapes, tmp_path / "model", init=tiny_model_folder, batch_size=12, keep_best_model=False, **settings)
    before, after = (
        api.evaluate(shapes, model=model, metrics="image_match", split="train")["image_match"]
        for model in (tiny_model_folder, tmp_path / "model")
    )
    assert after > before

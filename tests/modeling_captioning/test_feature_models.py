"""Models that have no backbone."""

import numpy as np
import pytest
import torch
from PIL import Image

from captioner.predictions.pipelines import pipeline
from modeling_captioning import CaptioningProcessor, LstmCaptionerForConditionalGeneration

CAPTIONS = ["a red circle above a blue square", "two green triangles", "a zebra"]


@pytest.fixture(params=["lstm", "mlaic", "transformer"])
def model(request, make_model):
    model = make_model(request.param, CAPTIONS, backbone=None)
    model.standardizer.fit(3 + torch.randn(50, 6))
    return model


@pytest.fixture
def arrays():
    return [np.random.default_rng(count).normal(size=(count, 6)) * 5 for count in (4, 1, 7)]


def test_padding_changes_no_loss_gradient_or_replay(model, arrays):
    processor = model.processor

    def loss_and_gradient(batches):
        model.zero_grad()
        loss = sum(model(**batch).word_loss * len(batch["labels"]) for batch in batches)
        loss.backward()
        return loss, [weight.grad.clone() for weight in model.parameters() if weight.grad is not None]

    batch = processor(features=arrays, captions=CAPTIONS)
    batch["features"][~batch["feature_mask"]] = 1e3
    alone = [processor(features=array, captions=text) for array, text in zip(arrays, CAPTIONS, strict=True)]
    torch.testing.assert_close(loss_and_gradient([batch]), loss_and_gradient(alone), atol=1e-4, rtol=1e-4)

    drawn = model.roll_out(features=batch["features"], feature_mask=batch["feature_mask"], samples=2, greedy=True)
    for row, own in enumerate(alone):
        tags = None if drawn.tags is None else drawn.tags[row : row + 1]
        replayed = model(features=own["features"], rollout=drawn.words[row : row + 1], rollout_tags=tags).log_probs
        torch.testing.assert_close(replayed[0], drawn.scores[row], atol=1e-4, rtol=1e-4)


def test_a_saved_models_pipeline_takes_every_kind_of_array(model, arrays, tmp_path):
    model.save_pretrained(tmp_path / "model")
    pipe = pipeline(tmp_path / "model", return_scores=True)

    def score(result):
        return pytest.approx(result[0]["score"], abs=1e-4)

    alone = [pipe(array)[0]["score"] for array in arrays]
    assert len(set(alone)) == 3 and [score(result) for result in pipe(arrays)] == alone
    np.save(tmp_path / "a.npy", arrays[0])
    np.savez(tmp_path / "a.npz", feat=arrays[0], boxes=np.ones((4, 4)))
    padded = np.pad(arrays[0], [(0, 3), (0, 0)])
    for same in (
        tmp_path / "a.npy",
        tmp_path / "a.npz",
        torch.tensor(arrays[0]),
        padded,
        {"features": padded.tolist()},
    ):
        assert score(pipe(same)) == alone[0]
    assert score(pipe(arrays[1][0])) == alone[1] == score(pipe(arrays[1][0].tolist()))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (Image.new("RGB", (8, 8)), "no backbone"),
        ("photo.jpg", "no backbone"),
        (np.zeros((8, 8, 3), np.uint8), "no backbone"),
        (np.ones((2, 3, 6)), "several inputs as a list"),
        (np.ones((3, 5)), "5 wide, but this model reads 6"),
        (np.full(6, np.nan), "NaN"),
        (np.ones((0, 6)), "holds no vector"),
        ("absent.npy", "does not exist"),
    ],
)
def test_what_is_no_array_of_its_width_is_named(make_model, given, message):
    with pytest.raises(ValueError, match=message):
        pipeline(make_model("lstm", CAPTIONS, backbone=None))(given)


def test_pixels_are_refused_by_the_model_itself(model):
    with pytest.raises(ValueError, match="no backbone"):
        model.generate(pixel_values=torch.zeros(1, 3, 24, 24))


def test_mlaic_gives_padding_no_attention(make_model, arrays):
    results = pipeline(make_model("mlaic", CAPTIONS, backbone=None))(arrays, return_attention=True)
    for array, (result,) in zip(arrays, results, strict=True):
        np.testing.assert_allclose(result["attention"][:, : len(array)].sum(1), 1, rtol=1e-5)


@pytest.mark.parametrize(("channels", "dropout"), [(80, 0), (2048, 0.5)])
def test_narrow_features_are_not_dropped_unless_that_is_asked_for(channels, dropout):
    build = LstmCaptionerForConditionalGeneration.for_features
    processor = CaptioningProcessor.for_features(channels, ["a dog"])
    assert build(processor).config.feature_dropout == dropout
    assert build(processor, feature_dropout=0.1).config.feature_dropout == 0.1

"""The parts that the few-captions recipe adds to the LSTM captioner."""

import pytest
import torch
from torch.nn import functional
from transformers import AutoModel, ViTConfig, ViTModel

from dataset_scripts.feature_cache import cached_features
from modeling_captioning.loading import load_model


def test_the_skip_and_the_scale_are_the_plain_formula_on_every_path(make_model, random_features, monkeypatch):
    model = make_model("lstm", ["red circle a b"], feature_skip=True, feature_scale=0.3)
    features, labels = random_features(model, 2), torch.tensor([[[4, 5, 2], [6, 2, -100]], [[7, 2, -100], [5, 4, 2]]])
    cell = model.projection(0.3 * features).repeat_interleave(2, 0)[None]
    fed = functional.pad(labels.flatten(0, 1)[:, :-1].clamp(min=0), (1, 0), value=1)
    outputs = model.lstm(model.word_embedding(fed), (cell.tanh(), cell))[0] + model.skip(cell.tanh())[0, :, None]
    logits = model.word_head(outputs).index_fill(-1, torch.tensor([0, 1, 3]), -torch.inf)
    expected = functional.cross_entropy(logits.transpose(1, 2), labels.flatten(0, 1), reduction="sum") / 4
    torch.testing.assert_close(model(features=features, labels=labels).loss, expected)
    words, _, seen = model.roll_out(features=features, samples=6, greedy=True)
    torch.testing.assert_close(model(features=features, rollout=words).log_probs, seen)
    monkeypatch.setattr(model, "unroll", lambda state, words, _, present: model._unroll_at_once(state, words, present))
    torch.testing.assert_close(model(features=features, labels=labels).loss, expected)


@pytest.mark.parametrize("family", ["resnet", "vit"])
def test_stages_are_the_means_of_the_backbones_hidden_states(make_model, tiny_backbone, shapes, tmp_path, family):
    backbone, depths = tiny_backbone, (0, 1)
    if family == "vit":
        backbone, depths = tmp_path / "vit", (2, 4, 6)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "image_size": 32}
        ViTModel(ViTConfig(num_hidden_layers=8, **sizes)).save_pretrained(backbone)
    plain, model = (make_model("lstm", ["a"], backbone, pool_stages=stages) for stages in (False, True))
    processor, files = model.processor, shapes["train"]["file"][:6]
    pixels = processor(images=files)["pixel_values"]
    output = AutoModel.from_pretrained(backbone)(pixels, output_hidden_states=True)
    means = [output.hidden_states[depth].mean((2, 3) if family == "resnet" else 1) for depth in depths]
    expected = torch.cat([*means, output.pooler_output.flatten(1)], 1)
    cached_features(files, plain, processor)
    torch.testing.assert_close(cached_features(files, model, processor)[range(6)], expected, atol=1e-4, rtol=1e-4)

    model.standardizer.fit(expected := expected.detach())
    model.save_pretrained(tmp_path / "model")
    stages = load_model(tmp_path / "model").standardizer(expected).split(model.config.stage_sizes, 1)
    assert [float(stage.var(0, correction=0).mean()) for stage in stages] == pytest.approx([1] * len(stages), rel=1e-3)

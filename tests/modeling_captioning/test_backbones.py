import json

import numpy as np
import pytest
import torch
import transformers as hf

from captioner.predictions.pipelines import pipeline
from modeling_captioning import CaptioningProcessor
from modeling_captioning.configuration_captioning import I3DConfig
from modeling_captioning.modeling_i3d import I3DModel

TINY = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
PICTURES = {**TINY, "image_size": 32, "patch_size": 8}
TEXT = {**TINY, "vocab_size": 9, "bos_token_id": 1, "eos_token_id": 2}
# How each checkpoint is published, and its own summary of an input.
BACKBONES = {
    "resnet": (
        lambda: hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])),
        lambda model, pixels: model.resnet(pixels).pooler_output.flatten(1),
    ),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**PICTURES)),
        lambda model, pixels: model.vit(pixels).last_hidden_state[:, 0],
    ),
    "dinov2": (
        lambda: hf.Dinov2Model(hf.Dinov2Config(**PICTURES | {"hidden_size": 256})),
        lambda model, pixels: model(pixels).pooler_output,
    ),
    "siglip": (
        lambda: hf.SiglipModel(hf.SiglipConfig(vision_config=PICTURES, text_config=TEXT)),
        lambda model, pixels: model.vision_model(pixels).pooler_output,
    ),
    "clip": (
        lambda: hf.CLIPModel(hf.CLIPConfig(vision_config=PICTURES, text_config=TEXT)),
        lambda model, pixels: model.vision_model(pixels).pooler_output,
    ),
    "convnext": (
        lambda: hf.ConvNextModel(hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])),
        lambda model, pixels: model(pixels).pooler_output,
    ),
    "swin": (
        lambda: hf.SwinModel(hf.SwinConfig(image_size=32, embed_dim=8, depths=[1, 1], num_heads=[1, 2], window_size=2)),
        lambda model, pixels: model(pixels).pooler_output,
    ),
    "videomae": (
        lambda: hf.VideoMAEModel(hf.VideoMAEConfig(**PICTURES, num_frames=4)),
        lambda model, pixels: model(pixels).last_hidden_state.mean(1),
    ),
    "vjepa2": (
        lambda: hf.VJEPA2Model(
            hf.VJEPA2Config(
                crop_size=32,
                patch_size=8,
                frames_per_clip=4,
                hidden_size=24,
                num_attention_heads=2,
                num_hidden_layers=1,
                pred_hidden_size=24,
                pred_num_attention_heads=2,
                pred_num_hidden_layers=1,
            )
        ),
        lambda model, pixels: model(pixels).last_hidden_state.mean(1),
    ),
    "i3d": (
        lambda: I3DModel(I3DConfig(hidden_size=128, num_frames=4)),
        lambda model, pixels: model(pixels).pooler_output,
    ),
}
VIDEO = ("videomae", "vjepa2", "i3d")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), dtype=np.uint8)


@pytest.fixture(scope="module", params=BACKBONES)
def published(request, tmp_path_factory):
    torch.manual_seed(0)
    folder, original = tmp_path_factory.mktemp(request.param), BACKBONES[request.param][0]().eval()
    original.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": {"height": 32, "width": 32}}')
    return request.param, folder, original


@torch.no_grad()
def test_features_are_the_backbones_own(published, make_model):
    name, folder, original = published
    model = make_model("lstm", ["a dog"], folder)
    pixels = model.processor([noise(6, 40, 50) if name in VIDEO else noise(40, 50)]).pixel_values
    torch.testing.assert_close(model.encode(pixels), BACKBONES[name][1](original, pixels), atol=1e-4, rtol=1e-4)


def test_a_model_captions_pictures_and_clips_and_keeps_its_backbone(published, make_model, kind, tmp_path):
    model, inputs = make_model(kind, ["a red dog runs"], published[1]), [noise(40, 50), noise(5, 33, 20)]
    model.save_pretrained(tmp_path)
    loaded = pipeline(tmp_path)
    assert loaded(inputs, return_scores=True) == pipeline(model)(inputs, return_scores=True)
    torch.testing.assert_close(loaded.model.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert not any(weight.requires_grad for weight in loaded.model.encoder.parameters())
    assert str(published[1]) not in (tmp_path / "config.json").read_text()


@torch.no_grad()
def test_a_grid_keeps_the_pictures_layout(published, make_model):
    name, folder, _ = published
    model = make_model("mlaic", ["a dog"], folder, processor_settings={"image_size": 32 if "mae" in name else 64})
    side = model.config.grid_size
    assert side == {"resnet": 8, "i3d": 2, "videomae": 4}.get(name, 8)
    if name in ("resnet", "convnext", "swin"):
        pixels = torch.zeros(2, 3, 64, 64)
        pixels[1, :, :8, -8:] = 3
        plain, marked = model.encode(pixels).float()
        row, column = divmod(int((marked - plain).norm(dim=1).argmax()), side)
        assert row <= 1 and column >= side - 2


@torch.no_grad()
def test_an_image_backbone_averages_over_frames(make_model):
    model, clip = make_model("lstm", ["a dog"], processor_settings={"num_frames": 3}), noise(3, 24, 24)
    processor = model.processor
    together = model.encode(**processor([clip, clip[0]]))
    frames = model.encode(**processor(list(clip)))
    torch.testing.assert_close(together, torch.stack([frames.mean(0), frames[0]]), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_padding_for_other_shapes_changes_no_feature(make_model, kind):
    model = make_model(kind, ["a dog"], processor_settings={"resize": "longest_side", "image_size": 64})
    processor, pictures = model.processor, [noise(100, 60), noise(30, 50), noise(100, 60, seed=1)]
    batch = processor(pictures)
    assert batch.image_sizes.tolist() == [[64, 38], [38, 64], [64, 38]]
    torch.testing.assert_close(
        model.encode(**batch), torch.cat([model.encode(**processor(one)) for one in pictures]), atol=1e-2, rtol=1e-3
    )


def test_checkpointing_the_backbone_changes_no_gradient(make_model):
    model, pixels, found = make_model("lstm", ["a dog"], train_backbone=True), torch.randn(5, 3, 24, 24), []
    for _ in range(2):
        loss = model(pixels, labels=torch.tensor([[4, 2]] * 5)).loss
        found.append(torch.autograd.grad(loss, list(model.encoder.parameters())))
        model.gradient_checkpointing_enable()
    torch.testing.assert_close(*found)


def test_what_is_no_usable_backbone_is_refused(make_model, tiny_backbone, tmp_path):
    hf.BertModel(hf.BertConfig(**TINY, vocab_size=9)).save_pretrained(tmp_path / "text")
    with pytest.raises(ValueError, match="not a vision model"):
        CaptioningProcessor.from_backbone(tmp_path / "text", ["a dog"])
    with pytest.raises(ValueError, match="Cannot load the backbone"):
        CaptioningProcessor.from_backbone(tmp_path / "nowhere", ["a dog"])
    hf.AutoModel.from_pretrained(tiny_backbone).save_pretrained(tmp_path / "cut")
    config = json.loads((tmp_path / "cut/config.json").read_text())
    (tmp_path / "cut/config.json").write_text(json.dumps(config | {"depths": [1, 2]}))
    with pytest.raises(ValueError, match="features would be random"):
        make_model("lstm", ["a dog"], tmp_path / "cut")

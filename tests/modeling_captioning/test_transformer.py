import math

import pytest
import torch
from torch import nn

from modeling_captioning import TransformerCaptionerConfig

CAPTIONS = ["a red circle above a blue square", "two green triangles"]


def as_torch_layer(layer):
    """torch's own decoder layer, with the same weights."""
    theirs = nn.TransformerDecoderLayer(16, 2, 20, dropout=0.0, batch_first=True, norm_first=True)
    theirs.norm1, theirs.norm2, theirs.norm3 = layer.self_norm, layer.cross_norm, layer.feed_forward_norm
    theirs.linear1, theirs.linear2 = layer.expand, layer.contract
    for attention, (query, key_value, output) in [
        (theirs.self_attn, (layer.self_query, layer.self_key_value, layer.self_output)),
        (theirs.multihead_attn, (layer.cross_query, layer.cross_key_value, layer.cross_output)),
    ]:
        attention.in_proj_weight.data = torch.cat([query.weight, key_value.weight]).data
        attention.in_proj_bias.data = torch.cat([query.bias, key_value.bias]).data
        attention.out_proj = output
    return theirs


def test_it_equals_the_decoder_layers_of_torch(make_model):
    model = make_model("transformer", CAPTIONS, backbone=None)
    labels = model.processor(captions=CAPTIONS)["labels"]
    features, mask = torch.randn(2, 5, 6), torch.tensor([[True] * 5, [True] * 3 + [False] * 2])

    words = nn.functional.pad(labels.clamp(min=0)[:, :-1], (1, 0), value=model.config.bos_token_id)
    steps = words.shape[1]
    positions = [[f(t / 10000 ** (2 * i / 16)) for f in (math.sin, math.cos) for i in range(8)] for t in range(steps)]
    means = torch.stack([own[kept].mean(0) for own, kept in zip(features, mask, strict=True)])
    x = model.word_projection(model.word_embedding(words)) + torch.tensor(positions) + model.summary(means)[:, None]
    regions = model.region_norm(model.region_projection(features))
    for layer in model.layers.values():
        future = nn.Transformer.generate_square_subsequent_mask(steps)
        x = as_torch_layer(layer)(x, regions, tgt_mask=future, memory_key_padding_mask=~mask)
    logits = model.word_head(model.final_norm(x))
    logits[..., model.config.banned_token_ids] = -torch.inf
    expected = nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="sum") / 2

    torch.testing.assert_close(model(features=features, feature_mask=mask, labels=labels).loss, expected)


def test_each_step_reads_only_the_new_word(make_model):
    model, rows = make_model("transformer", CAPTIONS, backbone=None), []
    model.layers["layer_0"].self_key_value.register_forward_hook(lambda _, given, __: rows.append(len(given[0])))
    model.generate(features=torch.randn(1, 5, 6), num_beams=1, min_new_tokens=6, max_new_tokens=6)
    assert rows == [1] * 6


def test_no_nested_layer_drops_out_in_a_replay(make_model):
    model = make_model("transformer", CAPTIONS, backbone=None, residual_dropout=0.5).train()
    features = torch.randn(2, 5, 6)
    drawn = model.roll_out(features=features, samples=3, greedy=False)
    torch.testing.assert_close(model(features=features, rollout=drawn.words).log_probs, drawn.scores)
    assert model.layers["layer_0"].dropout.training


@pytest.mark.parametrize("settings", [{"num_heads": 3}, {"num_heads": 0}, {"num_layers": 0}])
def test_impossible_sizes_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        TransformerCaptionerConfig(**settings)

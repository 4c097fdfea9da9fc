import copy

import pytest
import torch
from torch.nn import functional

from modeling_captioning.losses import target_log_probs
from modeling_captioning.modeling_base import Captioner
from modeling_captioning.recurrence import Dropout


def ragged_labels(model, inputs=4, captions=3, steps=6):
    generator = torch.Generator().manual_seed(1)
    labels = torch.randint(2, model.config.vocab_size, (inputs, captions, steps), generator=generator)
    lengths = torch.randint(1, steps + 1, (inputs, captions, 1), generator=generator)
    lengths[0, -1] = 0
    return labels.masked_fill(torch.arange(steps) >= lengths, -100)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: weight.grad.double() for name, weight in model.named_parameters() if weight.grad is not None}


def test_the_cpu_kernels_give_the_loss_and_gradients_of_plain_autograd(wide_model, kind, random_features):
    fast = wide_model(kind)
    plain = copy.deepcopy(fast).double()  # No fast path takes float64.
    features, labels = random_features(fast, 4), ragged_labels(fast)
    losses = [
        model(features=features.to(model.dtype), labels=labels, label_smoothing=0.1).loss for model in (fast, plain)
    ]
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-5)
    torch.testing.assert_close(gradients(fast, losses[0]), gradients(plain, losses[1]), atol=1e-4, rtol=1e-4)


def test_the_lstm_captioner_equals_torchs_lstm(wide_model, random_features):
    model = wide_model("lstm")
    features, labels = random_features(model, 4), ragged_labels(model, captions=2)[:, 0]
    start = model.projection(features)[None]
    fed = functional.pad(labels[:, :-1].clamp(min=0), (1, 0), value=model.config.bos_token_id)
    logits = model.word_head(model.lstm(model.word_embedding(fed), (start.tanh(), start))[0])
    logits = logits.index_fill(-1, torch.tensor(model.config.unspoken_token_ids), -torch.inf)
    expected = functional.cross_entropy(logits.transpose(1, 2), labels, reduction="sum") / len(labels)
    loss = model(features=features, labels=labels).loss
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(gradients(model, loss), gradients(model, expected), atol=1e-4, rtol=1e-4)


def test_the_lstms_teacher_forcing_equals_a_loop_over_steps(wide_model, random_features, monkeypatch):
    model = wide_model("lstm")
    inputs = {"features": random_features(model, 4), "labels": ragged_labels(model)}
    fast = gradients(model, model(**inputs).loss)
    monkeypatch.setattr(type(model), "unroll", Captioner.unroll)
    torch.testing.assert_close(fast, gradients(model, model(**inputs).loss), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_target_log_probs_equal_cross_entropy_over_the_allowed_tokens(smoothing):
    torch.manual_seed(0)
    logits, targets, weights = torch.randn(9, 7, requires_grad=True), torch.randint(5, (9,)), torch.randn(9)
    allowed = torch.arange(7) < 5
    log_probs, entropy = target_log_probs(logits.masked_fill(~allowed, -1e4), targets, smoothing, allowed)
    expected = -functional.cross_entropy(logits[:, :5], targets, reduction="none", label_smoothing=smoothing)
    torch.testing.assert_close(log_probs, expected)
    torch.testing.assert_close(*(torch.autograd.grad(values @ weights, logits) for values in (log_probs, expected)))
    torch.testing.assert_close(entropy, torch.distributions.Categorical(logits=logits[:, :5]).entropy().mean())


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = Dropout(0.2)(torch.ones(100_000))
    assert set(dropped.tolist()) == {0, 1.25}
    assert dropped.mean().item() == pytest.approx(1, abs=0.01)


@torch.no_grad()
def test_a_frozen_backbone_gives_the_plain_ones_features_and_follows_its_weights(make_model):
    model = make_model("lstm", ["a dog"])
    backbone, pixels = model.encoder.backbone, torch.randn(5, 3, 24, 24)
    for _ in range(2):
        for layer in backbone.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.running_mean.normal_(std=0.1)
                layer.weight.uniform_(0.5, 2)
        before = copy.deepcopy(model.state_dict())
        torch.testing.assert_close(
            model.encode(pixels), backbone(pixels).pooler_output.flatten(1), atol=1e-4, rtol=1e-4
        )
        torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)

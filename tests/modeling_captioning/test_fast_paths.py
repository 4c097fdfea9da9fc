import copy

import pytest
import torch
from torch.nn import functional

from modeling_captioning import layers
from modeling_captioning.layers import Dropout, target_log_probs
from modeling_captioning.modeling_mlaic import attention_scores

# Never decided by trying an operator: a broken one must fail these tests, not skip them.
needs_onednn = pytest.mark.skipif(
    not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="needs a torch with oneDNN, on a processor with AVX2 or AVX-512",
)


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
    logits = model.word_head(model.lstm(10 * model.word_head.weight[fed], (start.tanh(), start))[0])
    logits = logits.index_fill(-1, torch.tensor(model.config.banned_token_ids), -torch.inf)
    expected = functional.cross_entropy(logits.transpose(1, 2), labels, reduction="sum") / len(labels)
    loss = model(features=features, labels=labels).loss
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(gradients(model, loss), gradients(model, expected), atol=1e-4, rtol=1e-4)


def test_the_lstms_path_for_accelerators_equals_a_loop_over_steps(wide_model, random_features, monkeypatch):
    model = wide_model("lstm")
    inputs = {"features": random_features(model, 4), "labels": ragged_labels(model)}
    stepwise = gradients(model, model(**inputs).loss)
    monkeypatch.setattr(model, "unroll", lambda state, words, _, present: model._unroll_at_once(state, words, present))
    torch.testing.assert_close(gradients(model, model(**inputs).loss), stepwise, atol=1e-4, rtol=1e-4)


def test_labels_and_a_rollout_read_together_equal_each_read_alone(wide_model, kind, random_features):
    model = wide_model(kind)
    features, labels = random_features(model, 4), ragged_labels(model, steps=9)
    words, tags, _ = model.roll_out(features=features, samples=2, greedy=False)
    supervised, replayed = (
        {"labels": labels, "tag_labels": labels.clamp(max=2)},
        {"rollout": words, "rollout_tags": tags},
    )
    both = model(features=features, **supervised, **replayed)
    torch.testing.assert_close(both.loss, model(features=features, **supervised).loss)
    torch.testing.assert_close(both.log_probs, model(features=features, **replayed).log_probs, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("key_size", "query_size"), [(1, 1), (60, 7), (60, 60)])
def test_attention_by_caption_equals_tanh_over_everything(key_size, query_size):
    torch.manual_seed(0)
    keys, queries, weight = (
        (size * torch.randn(shape)).requires_grad_()
        for size, shape in [(key_size, (3, 196, 512)), (query_size, (7, 512)), (1, (512,))]
    )
    inputs, probe = torch.tensor([2, 0, 0, 1, 2, 2, 0]), torch.randn(7, 196)
    results = []
    for scores in (
        attention_scores(keys, queries, inputs, weight / 20),
        (keys[inputs] + queries[:, None]).tanh() @ weight / 20,
    ):
        weights = scores.softmax(-1)
        results.append([weights, *torch.autograd.grad((weights * probe).sum(), (keys, queries, weight))])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-3)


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


@needs_onednn
def test_the_private_operators_work_where_the_processor_and_the_build_have_them():
    layers.compare_with_plain_torch()
    assert layers.suits(torch.ones(2, 2))


@needs_onednn
@pytest.mark.parametrize("change", ["gone", "other numbers"])
def test_onednn_steps_aside_if_torch_has_changed(wide_model, random_features, monkeypatch, caplog, request, change):
    assert layers.is_usable()
    model = wide_model("lstm")
    inputs = {"features": random_features(model, 4), "labels": ragged_labels(model)}
    expected = model(**inputs).loss
    changed = None if change == "gone" else lambda rows, weight, *_: rows.new_zeros(len(rows), len(weight))
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", changed)
    layers.is_usable.cache_clear()
    request.addfinalizer(layers.is_usable.cache_clear)
    torch.testing.assert_close(model(**inputs).loss, expected)
    assert caplog.text.count("slower ones are used") == 1


def test_without_dropout_reaches_nested_layers_and_those_of_torch(make_model):
    model, values = make_model("lstm", ["a dog"]), torch.ones(2, 5, 8)
    model.nested = torch.nn.Sequential(torch.nn.TransformerEncoderLayer(8, 2, 8, dropout=0.5), Dropout(0.5))
    model.train()
    with model.without_dropout():
        assert model.nested(values).equal(model.nested(values))
    assert not model.nested(values).equal(model.nested(values))


@needs_onednn
@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
def test_a_gradients_product_is_the_plain_one_on_either_processor(capability, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    left, right = torch.randn(9, 40).T, torch.randn(9, 24)
    torch.testing.assert_close(layers.product(left, right), (left.double() @ right.double()).float())

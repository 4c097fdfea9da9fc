import pytest
import torch

from modeling_captioning.modeling_mlaic import object_margin_loss
from trainers.calibration import object_calibration

CAPTIONS = ["a red square above a circle", "a hot dog"]
BEYOND_THE_PAPER = {"feature_skip": True, "skip_gate": True, "repeat_bias": True, "shared_layer": True}


@pytest.fixture
def model(make_model, request):
    names, settings = ["circle", "red square", "zebra", "red dog"], getattr(request, "param", {})
    model = make_model("mlaic", CAPTIONS, object_names=names, **settings).double()
    with torch.no_grad():
        model.object_gate.pair_weights.uniform_(0.5, 2)
        if model.config.shared_layer:
            model.shared_layer.up.weight.normal_()
    return model


def lstm(layer, weight_ih, inputs, hidden, cell):
    return torch.lstm_cell(
        inputs[None], (hidden[None], cell[None]), weight_ih, layer.weight_hh, layer.bias_ih, layer.bias_hh
    )


def paper_losses(model, grid, words, tags, counts):
    """One image and one caption, equation by equation. Returns the object, word and tag losses."""
    config, vocabulary = model.config, model.processor.tokenizer.get_vocab()
    if config.shared_layer:
        down, up = model.shared_layer.down, model.shared_layer.up
        grid = torch.stack([z + up.weight @ (down.weight @ z + down.bias).clamp(min=0) for z in grid])
    mean = sum(grid) / len(grid)
    objects = model.object_classifier.linear(mean)
    objects = objects - objects.mean()
    scale = config.feature_scale
    mean, keys = scale * mean, scale * model.attention_key(grid)
    h1 = c1 = torch.zeros(config.attention_lstm_size).double()
    h2 = c2 = torch.zeros(config.hidden_size).double()
    own = model.attention_lstm.weight_ih
    weight_ih = torch.cat([own[:, : len(h2)], model.mean_to_gates.weight, own[:, len(h2) :]], 1)
    last_word, last_tag, word_loss, tag_loss = config.bos_token_id, -1, 0, 0
    said = set()
    for word, tag in zip(words, tags, strict=True):
        x1 = torch.cat([h2, mean, model.word_embedding.weight[last_word], model.tag_embedding.weight[last_tag]])  # 2
        h1, c1 = (part[0] for part in lstm(model.attention_lstm, weight_ih, x1, h1, c1))  # 3
        c = [model.attention_score((key + model.attention_query(h1)).tanh()) for key in keys]  # 5
        attended = sum(score.exp() / sum(other.exp() for other in c) * z for score, z in zip(c, grid, strict=True))  # 4
        gate = model.object_gate.gate(torch.cat([h2, objects])).sigmoid()
        x2 = torch.cat([scale * attended, h1])  # 6
        h2, c2 = (part[0] for part in lstm(model.language_lstm, model.language_lstm.weight_ih, x2, h2, c2))  # 7
        opened = (4 * model.skip_gate(h2)).sigmoid() if config.skip_gate else 1
        output = h2 + opened * model.skip(scale * attended) if config.feature_skip else h2
        mass = list(model.word_head(output).exp())  # 8
        for column, token in enumerate(sorted(vocabulary[name] for name in ("circle", "red", "square", "dog"))):
            weights = zip(config.object_words, model.object_gate.pair_weights, strict=True)
            evidence = sum(weight * objects[category] for (category, named), weight in weights if named == token)
            mass[token] = mass[token] + (gate[column] * evidence).exp()  # 10
        for token in said if config.repeat_bias else ():
            mass[token] = mass[token] * (10 * model.repeat_bias.bias[token]).exp()
        said.add(word)
        total = sum(value for token, value in enumerate(mass) if token not in config.banned_token_ids)
        word_loss = word_loss - (mass[word] / total).log()  # 12
        if tag >= 0:
            tag_loss = tag_loss - model.tag_head(output).softmax(0)[tag].log()  # 9, 12
        last_word, last_tag = word, max(tag, -1)
    object_loss = sum(  # 11
        counts[present] / sum(counts) * max(0, 1 - objects[present] + objects[absent])
        for present in range(len(counts))
        for absent in range(len(counts))
        if counts[present] and not counts[absent]
    )
    return object_loss, word_loss, tag_loss


@pytest.mark.parametrize(
    "model", [{"repeat_bias": False}, {"feature_scale": 0.3, "feature_skip": True}, BEYOND_THE_PAPER], indirect=True
)
def test_losses_and_gradients_equal_the_papers_equations(model, random_features):
    grids = random_features(model, 3)
    captions = [
        [([4, 5, 9, 2], [2, 1, 0, -100]), ([6, 2], [0, -100])],
        [([7, 8, 10], [1, -100, 0])],
        [([5, 2], [1, -100])],
    ]
    counts = [[2, 0, 0, 1], [0, 0, 0, 0], [0, 1, 0, 0]]
    labels, tag_labels = torch.full((2, 3, 2, 4), -100)
    parts = []
    for image, pairs in enumerate(captions):
        for index, (words, tags) in enumerate(pairs):
            labels[image, index, : len(words)], tag_labels[image, index, : len(tags)] = torch.tensor([words, tags])
            parts.append(paper_losses(model, grids[image], words, tags, counts[image]))
    objects, words, tags = (sum(column) / len(parts) for column in zip(*parts, strict=True))
    output = model(features=grids, labels=labels, tag_labels=tag_labels, object_counts=torch.tensor(counts).double())
    expected = 0.2 * objects + 0.7 * words + 0.1 * tags  # 13
    torch.testing.assert_close(
        [output.object_loss, output.word_loss, output.tag_loss, output.loss], [objects, words, tags, expected]
    )
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    torch.testing.assert_close(torch.autograd.grad(output.loss, weights), torch.autograd.grad(expected, weights))


def test_a_worked_margin_loss():
    logits, counts = torch.tensor([[2.0, 0.5, 0.0, 1.5]] * 2), torch.tensor([[3.0, 1, 0, 0], [0, 0, 0, 0]])
    assert object_margin_loss(logits, counts).tolist() == [0.75 * (0 + 0.5) + 0.25 * (0.5 + 2), 0]


def test_names_map_to_their_known_words(model):
    tokens = model.processor.tokenizer.convert_ids_to_tokens
    named = [(model.config.object_names[category], tokens(token)) for category, token in model.config.object_words]
    assert named == [
        ("circle", "circle"),
        ("red square", "red"),
        ("red square", "square"),
        ("red dog", "red"),
        ("red dog", "dog"),
    ]


def test_the_gate_reaches_synonyms(make_model):
    model = make_model("mlaic", CAPTIONS, object_names=["shape", "dog"], object_synonyms={"shape": ["square", "cone"]})
    tokens = model.processor.tokenizer.convert_ids_to_tokens
    assert [(category, tokens(token)) for category, token in model.config.object_words] == [(0, "square"), (1, "dog")]


def test_over_a_frozen_backbone_the_object_loss_moves_what_the_decoder_reads(make_model, random_features):
    model = make_model("mlaic", CAPTIONS, shared_layer=True)
    features, counts = random_features(model, 2), torch.tensor([[1.0, 0, 0], [0, 2, 1]])
    torch.testing.assert_close(model.start(features).context["grid"], features)
    model(features=features, labels=torch.tensor([[4, 2], [5, 2]]), object_counts=counts).object_loss.backward()
    torch.optim.SGD(model.parameters(), 1).step()
    assert (model.start(features).context["grid"] - features).abs().max() > 1e-3


@pytest.mark.parametrize("model", [BEYOND_THE_PAPER], indirect=True)
def test_own_tags_are_those_that_decoding_feeds_back(model, random_features):
    features = random_features(model, 3)
    words, tags, _ = model.roll_out(features=features, samples=4, greedy=False)
    present = words != model.config.pad_token_id
    assert not present.all() and torch.equal(model.own_tags(words, {"features": features})[present], tags[present])


@torch.no_grad()
def test_the_gate_raises_only_category_words_and_the_result_sums_to_one(model, random_features):
    start, features = torch.full((3,), model.config.bos_token_id), random_features(model, 3)
    gated = model.step(model.start(features), start).word_logits.softmax(-1)
    named = torch.isin(torch.arange(model.config.vocab_size), torch.tensor(model.config.object_words)[:, 1])
    del model.object_gate
    plain = model.step(model.start(features), start).word_logits.softmax(-1)
    torch.testing.assert_close(gated.sum(1), torch.ones(3).double())
    ratio, others = gated / plain, ~named & (plain[0] > 0)
    torch.testing.assert_close(ratio[:, others], ratio[:, others][:, :1].expand(-1, int(others.sum())))
    assert (ratio[:, named] > ratio[:, others][:, :1]).all()
    assert (gated[:, named].sum(1) > plain[:, named].sum(1)).all()


def test_the_object_loss_trains_the_cnn_and_ranks_present_objects_first(make_model):
    model = make_model("mlaic", CAPTIONS, train_backbone=True)
    pixels = torch.randn(4, 3, 1, 1) + 0.1 * torch.randn(4, 3, 24, 24)
    counts = torch.tensor([[1.0, 0, 0], [0, 2, 1], [0, 0, 1], [3, 1, 0]])
    first_layer = next(model.encoder.parameters())
    before, optimizer = first_layer.clone(), torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        output = model(pixels, labels=torch.full((4, 1), 2), object_counts=counts)
        optimizer.zero_grad()
        output.object_loss.backward()
        optimizer.step()
    assert not first_layer.equal(before)
    for logits, present in zip(output.object_logits, counts > 0, strict=True):
        assert logits[present].min() > logits[~present].max()


def test_calibration_recovers_the_line_that_drew_the_labels(model):
    logits = 3 * torch.randn(4000, 4)
    present = torch.rand(4000, 4) < (0.8 * logits - 2).sigmoid()
    model.object_classifier.calibration.copy_(object_calibration(logits, present))
    assert model.object_classifier.calibration.tolist() == pytest.approx([0.8, -2], abs=0.1)


@pytest.mark.parametrize(
    ("switched_off", "prefixes"),
    [
        (["object_names"], ("object_",)),
        (["tag_names"], ("tag_",)),
        (["object_names", "tag_names"], ("object_", "tag_")),
    ],
)
def test_each_ablation_removes_its_parameters(make_model, random_features, switched_off, prefixes):
    full, reduced = make_model("mlaic", CAPTIONS), make_model("mlaic", CAPTIONS, **dict.fromkeys(switched_off))
    removed = full.state_dict().keys() - reduced.state_dict().keys()
    assert removed and removed == {name for name in full.state_dict() if name.startswith(prefixes)}
    assert full.attention_lstm.input_size - reduced.attention_lstm.input_size == (6 if "tag_" in prefixes else 0)
    output = reduced(features=random_features(reduced, 1), labels=torch.tensor([[4, 2]]))
    assert not [name for name in output if name.startswith(prefixes)]


def test_the_defaults_are_the_papers_sizes():
    from modeling_captioning import MlaicConfig

    config = MlaicConfig()
    assert (config.attention_lstm_size, config.hidden_size, config.embedding_size, config.tag_embedding_size) == (
        1000,
        512,
        512,
        100,
    )
    assert (config.grid_size, config.supervised_weight) == (14, 0.005)

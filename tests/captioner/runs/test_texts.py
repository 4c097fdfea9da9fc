"""Training from sentences alone."""

import json
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch

import captioner as package
from dataset_scripts.loading import load_texts
from trainers import text_bridge as bridge
from trainers.text_bridge import TextBridge

SENTENCES = ['A dog, wet and "happy", runs.', "Two cats sleep"]


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(SENTENCES),
        "\ufeff" + "\r\n\r\n".join(SENTENCES) + "\r\n",
        "caption\n" + "\n".join(SENTENCES),
        'text\n"A dog, wet and ""happy"", runs."\nTwo cats sleep\n',
        'stars,caption\n1,"A dog, wet and ""happy"", runs."\n2,Two cats sleep\n',
        json.dumps(SENTENCES),
        json.dumps([{"text": text} for text in SENTENCES]),
        "\n".join(json.dumps({"text": text}) for text in SENTENCES),
        json.dumps({"a.jpg": SENTENCES[:1], "b.jpg": SENTENCES[1:]}),
    ],
)
def test_every_kind_of_file_gives_the_same_sentences(content, tmp_path):
    (tmp_path / "texts.txt").write_bytes(content.encode())
    assert load_texts(tmp_path / "texts.txt")["captions"][:] == [[text] for text in SENTENCES]


def test_lists_and_data_sets_are_read_and_only_a_training_split():
    assert load_texts([SENTENCES, "a bird"])["captions"][:] == [SENTENCES, ["a bird"]]
    table = {"id": ["1", "2"], "caption": SENTENCES, "split": ["test", "train"]}
    assert load_texts(datasets.Dataset.from_dict(table))["captions"][:] == [SENTENCES[1:]]
    with pytest.raises(ValueError, match="no sentences"):
        load_texts([" "])


def test_the_bridges_noise_is_that_of_pictures_left_out_one_by_one(monkeypatch):
    monkeypatch.setattr(bridge, "_EVEN_NOISE", 0.0)
    bags, features = np.random.default_rng(0).normal(size=(2, 30, 4))
    fitted = bridge._regression(torch.tensor(bags), torch.tensor(features))
    x, y = bags - bags.mean(0), features - features.mean(0)
    prior = np.eye(4) * (x * y).sum() / (x * x).sum()

    def matrix(rows):
        """Ridge regression as plain least squares, with the prior as further rows."""
        root = bridge._RIDGE**0.5
        return np.linalg.lstsq(np.vstack([x[rows], root * np.eye(4)]), np.vstack([y[rows], root * prior]))[0]

    errors = np.array([y[row] - x[row] @ matrix(np.arange(30) != row) for row in range(30)])
    np.testing.assert_allclose(fitted["matrix"], matrix(slice(None)), atol=1e-6)
    np.testing.assert_allclose(fitted["noise"].T @ fitted["noise"], errors.T @ errors / 30, atol=1e-5)


def test_a_newer_or_damaged_bridge_is_refused(made_from_text, monkeypatch):
    content = (made_from_text / "text_bridge.safetensors").read_bytes()
    with pytest.raises(ValueError, match="damaged"):
        TextBridge.from_bytes(content[:-5])
    monkeypatch.setattr(bridge, "BRIDGE_VERSION", 0)
    with pytest.raises(ValueError, match="newer version"):
        TextBridge.from_bytes(content)


def test_a_decoder_that_saw_no_picture_reads_real_ones(made_from_text, many_shapes):
    test = many_shapes["test"]
    captions = [record["caption"] for record in package.caption(test, model=made_from_text)]
    own, others = (package.score(given, test["captions"][:], "cider_d") for given in (captions, captions[::-1]))
    assert own["cider_d"] > 1.5 * others["cider_d"]
    assert "1,000 sentences without pictures" in (made_from_text / "README.md").read_text()


def test_sentences_alone_teach_the_bundled_model_a_style(bundle, captioner, many_shapes, tmp_path):
    sentences = [own[0].replace("circle", "ring").capitalize() + "." for own in many_shapes["train"]["captions"][:]]
    (tmp_path / "texts.txt").write_text("\n".join(sentences))
    flags = ["--texts", tmp_path / "texts.txt", "--output-dir", tmp_path / "model", "--learning-rate", 0.02]
    result = captioner("train", *flags)
    assert result.status == 0 and "there is no score" in result.err, result.err
    captions = [record["caption"] for record in package.caption(many_shapes["test"], model=tmp_path / "model")]
    assert all(text[0] == "A" and text[-1] == "." for text in captions)
    assert "ring" in " ".join(captions) and "circle" not in " ".join(captions)
    assert "finished" in captioner("train", *flags).err


def test_with_pictures_too_both_are_used_and_their_captions_do_not_leak(bundle, own_data, many_shapes, tmp_path):
    data = own_data(str)
    rows = [
        {"file": Path(many_shapes["test"][0]["file"]).name, "caption": "a disc"},
        {"file": "x.jpg", "caption": "a box"},
    ]
    package.train(data, tmp_path / "model", texts=datasets.Dataset.from_list(rows), max_steps=4)
    stages = json.loads((tmp_path / "model/training_record.json").read_text())["stages"]
    assert [(stage["objective"], stage["data"]["inputs"]) for stage in stages] == [("text", 1), ("xe", 48)]
    words = package.pipeline(tmp_path / "model").tokenizer.get_vocab()
    assert " box" in words and " disc" not in words


def test_what_cannot_learn_from_sentences_is_refused(bundle, siglip, tiny_backbone, shapes, many_shapes, tmp_path):
    for settings, message in [
        ({"backbone": siglip}, "A new model needs pictures"),
        ({"backbone": siglip, "data": shapes}, "needs 200 captioned"),
        ({"backbone": tiny_backbone, "data": many_shapes}, "no SigLIP text tower"),
        ({"backbone": siglip, "data": shapes, "model": "transformer"}, "one pooled feature"),
        ({"rl_epochs": 1}, "RL needs captioned pictures"),
        ({"media": "photos"}, "it is for --data"),
    ]:
        with pytest.raises(ValueError, match=message):
            package.train(output_dir=tmp_path / "model", texts=SENTENCES, **settings)

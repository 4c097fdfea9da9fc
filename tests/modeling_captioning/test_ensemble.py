import json
from collections import defaultdict

import pytest
import torch

from captioner.predictions.pipelines import pipeline
from modeling_captioning.modeling_mlaic import count_tags
from trainers.ensemble import Ensemble


def test_its_best_captions_are_those_of_an_exhaustive_search(make_model, random_features, enumerate_captions):
    members = [make_model(kind, ["red circle"]) for kind in ("lstm", "mlaic", "transformer")]
    members[1].attach_tag_dictionary(count_tags([(4, 1), (5, 2)]))
    features = [random_features(member, 1) for member in members]
    word_probabilities = defaultdict(float)
    for member, own in zip(members, features, strict=True):
        of_prefix = {(): 1.0}
        for steps in (1, 2, 3):
            of_prefix |= {words: score.exp().item() for words, _, score in enumerate_captions(member, own[0], steps)}
        for words in of_prefix.keys() - {()}:
            word_probabilities[words] += of_prefix[words] / of_prefix[words[:-1]] / len(members)
    whole = [words for words in word_probabilities if len(words) == 3 or words[-1] == 2]
    exact = {w: sum(torch.tensor(word_probabilities[w[: n + 1]]).log() for n in range(len(w))) for w in whole}
    best = sorted(exact, key=exact.get, reverse=True)[:4]

    options = {"num_beams": 30, "length_penalty": 0.0, "max_new_tokens": 3, "min_new_tokens": 0}
    ensemble = Ensemble(members)
    inputs = ensemble.joined([{"features": own} for own in features])
    found = ensemble.best_captions(inputs, ensemble.decoding(**options, num_return_sequences=4))
    assert [tuple(filter(None, row)) for row in found.words[0].tolist()] == best
    torch.testing.assert_close(found.scores[0], torch.stack([exact[words] for words in best]))


@pytest.mark.parametrize("decoding", [{"num_beams": 1}, {"num_beams": 3, "consensus_samples": 4}])
def test_a_model_twice_is_that_model(tiny_model_folder, shapes, decoding):
    files = shapes["test"]["file"][:]
    assert pipeline([tiny_model_folder] * 2)(files, **decoding) == pipeline(tiny_model_folder)(files, **decoding)


def test_caption_and_evaluate_agree_on_models_of_other_pixels(
    captioner, make_model, tiny_model_folder, shapes, shapes_folder, tmp_path
):
    other = make_model("mlaic", shapes["train"]["captions"], processor_settings={"image_size": 32})
    other.save_pretrained(tmp_path / "other")
    models = ["--model", tiny_model_folder, "--model", tmp_path / "other"]
    flags = ["--data", shapes_folder, "--metrics", "bleu", "--write-predictions", tmp_path / "p.jsonl"]
    assert "an ensemble of 2" in captioner("evaluate", *models, *flags).out
    outputs = (
        captioner("caption", *models, "--json", *shapes["test"]["file"][:]).out,
        (tmp_path / "p.jsonl").read_text(),
    )
    captioned, evaluated = ([json.loads(line)["caption"] for line in text.splitlines()] for text in outputs)
    assert captioned == evaluated and len(captioned) == 8


def test_what_cannot_be_joined_is_refused(captioner, make_model, tiny_model_folder, stock_folder, shapes):
    with pytest.raises(ValueError, match="another vocabulary"):
        pipeline([make_model("lstm", ["a dog"]), make_model("lstm", ["a cat"])])
    with pytest.raises(ValueError, match="other inputs"):
        pipeline([make_model("lstm", ["a dog"]), make_model("lstm", ["a dog"], backbone=None)])
    result = captioner(
        "caption", "--model", tiny_model_folder, "--model", stock_folder("git"), shapes["test"]["file"][0]
    )
    assert result.status == 2 and "only this package's own" in result.err

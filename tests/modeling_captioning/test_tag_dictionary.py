import pytest
import torch

from captioner.predictions.pipelines import pipeline
from modeling_captioning.modeling_mlaic import count_tags, word_given_tag
from tests.paths import RELEASED


def test_a_worked_example():
    stored = RELEASED / "v1-tag-dictionary.safetensors"
    for content in (count_tags([(0, 0), (0, 0), (1, 0), (1, 1)]), stored.read_bytes()):
        table = word_given_tag(content, 3, 2)
        torch.testing.assert_close(table.exp(), torch.tensor([[2 / 3, 0], [1 / 3, 1], [1, 1]]))
    with pytest.raises(ValueError, match="damaged"):
        word_given_tag(b"junk", 3, 2)


@pytest.mark.parametrize("decoding", [{"num_beams": 1}, {"num_beams": 4}, {"do_sample": True}])
def test_each_word_gets_a_tag_that_it_had_in_training(make_model, make_trainer, labelled, tmp_path, decoding):
    train = labelled["train"]
    trainer = make_trainer("xe", make_model("mlaic", train["captions"]), train, max_steps=1)
    trainer.train()
    trainer.save_model(tmp_path)
    seen = {
        pair
        for row in train
        for caption, tags in zip(row["captions"], row["tags"], strict=True)
        for pair in zip(caption.lower().rstrip(".").split(), tags, strict=True)
        if pair[1]
    }
    results = pipeline(tmp_path)(labelled["test"]["file"][:], return_tags=True, **decoding)
    written = {pair for (result,) in results for pair in zip(result["tokens"], result["tags"], strict=True)}
    of_tagged_words = {pair for pair in written if pair[0] in dict(seen)}
    assert of_tagged_words and of_tagged_words <= seen

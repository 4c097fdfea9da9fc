import pytest
import torch
import transformers as hf
from datasets import ClassLabel, Dataset, DatasetDict, Features, List, Value

from dataset_scripts import add_objects, objects
from dataset_scripts.objects import object_synonyms


@pytest.fixture
def detector(tmp_path):
    """A DETR each of whose three queries is sure of a kite."""
    backbone = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], out_features=["stage2"])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    model = hf.DetrForObjectDetection(
        hf.DetrConfig(backbone_config=backbone, num_queries=3, id2label={0: "cup", 1: "kite"}, **sizes)
    )
    model.class_labels_classifier.bias.data = torch.tensor([0.0, 50, 0])
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_processor_type": "DetrImageProcessor", "size": {"shortest_edge": 32, "longest_edge": 32}}'
    )
    return str(tmp_path)


def test_a_detector_labels_each_instance_once(detector, shapes, monkeypatch):
    data = DatasetDict(train=shapes["train"].select(range(2)))
    labelled, facts = add_objects(data, "detector", detector)
    assert labelled["train"].features["objects"].feature.names == ["kite"]
    assert labelled["train"]["objects"][:] == [[0, 0, 0]] * 2
    assert facts["source"].startswith("model-labelled") and detector not in str(facts)
    monkeypatch.delattr(objects, "_detect")
    assert add_objects(data, "detector", detector)[0]["train"]["objects"][:] == [[0, 0, 0]] * 2


def test_what_is_no_detector_is_refused(tiny_backbone, shapes):
    with pytest.raises(ValueError, match="Cannot load the detector"):
        add_objects(shapes, "detector", str(tiny_backbone))


def test_nouns_label_the_inputs_whose_captions_name_them(shapes):
    train = add_objects(shapes, "nouns")[0]["train"]
    circle = train.features["objects"].feature.str2int("circle")
    assert [circle in row for row in train["objects"]] == ["circle" in row[0] for row in train["captions"]]


def test_synonyms_are_the_words_that_come_with_one_category():
    scenes = [
        (["a man with a ball", "a person"], [0]),
        (["a woman"], [0, 0]),
        (["a puppy with a ball"], [1]),
        (["a man with a puppy"], [0, 1]),
        (["a ball"], []),
        (["a ball with grass"], []),
    ] * 10 + [(["a spaniel"], [1]), (["a man"], None)]
    features = Features(captions=List(Value("string")), objects=List(ClassLabel(names=["person", "dog"])))
    rows = Dataset.from_list([{"captions": captions, "objects": objects} for captions, objects in scenes], features)
    assert object_synonyms(rows) == {"person": ["man", "woman"], "dog": ["puppy"]}
    assert object_synonyms(rows, most=1) == {"person": ["man"], "dog": ["puppy"]}

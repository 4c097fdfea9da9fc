"""The bundled model's format, on a tiny model, and the files of the real one. `.ci/run` captions with the real one."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from huggingface_hub import ModelCard
from transformers import GenerationConfig

from captioner.predictions.pipelines import pipeline
from modeling_captioning import CaptioningProcessor, LstmCaptionerConfig, LstmCaptionerForConditionalGeneration, bundled
from modeling_captioning.confidence import NgramFrequencies
from modeling_captioning.loading import load_model
from scripts.make_bundled import save_bundled
from trainers.text_bridge import TextBridge


@pytest.fixture
def tiny_bundle(tiny_model_folder, tiny_backbone, tmp_path, monkeypatch):
    backbone = shutil.copytree(tiny_backbone, tmp_path / "backbone")
    save_bundled(load_model(tiny_model_folder), str(backbone), tmp_path / "bundled")
    monkeypatch.setattr(bundled, "FOLDER", tmp_path / "bundled")
    return backbone


def test_with_no_model_named_the_bundled_one_captions(tiny_bundle, tiny_model_folder, captioner, shapes, tmp_path):
    files = shapes["test"]["file"][:]
    expected = pipeline(tiny_model_folder)(files)
    assert pipeline()(files) == expected
    assert captioner("caption", files[0]).out == f"{files[0]}\t{expected[0][0]['generated_text']}\n"
    assert pipeline(dtype="bfloat16").model.dtype == torch.bfloat16
    pipeline().save_pretrained(tmp_path / "whole")
    assert pipeline(tmp_path / "whole")(files) == expected and (tmp_path / "whole/README.md").exists()


def test_a_backbone_that_has_changed_or_is_out_of_reach_is_named(tiny_bundle, captioner, shapes):
    weights = safetensors.torch.load_file(tiny_bundle / "model.safetensors")
    changed = {name: weight * 1.01 if weight.ndim == 4 else weight for name, weight in weights.items()}
    safetensors.torch.save_file(changed, tiny_bundle / "model.safetensors", {"format": "pt"})
    assert "are not those that the bundled model was" in captioner("caption", shapes["test"][0]["file"]).err
    shutil.rmtree(tiny_bundle)
    result = captioner("caption", shapes["test"][0]["file"])
    assert result.status == 2 and "could not be downloaded" in result.err


def test_the_real_one_is_small_and_whole():
    folder = bundled.FOLDER
    assert sum(file.stat().st_size for file in folder.iterdir()) < 20e6
    config = LstmCaptionerConfig.from_pretrained(folder)
    with torch.device("meta"):
        wanted = LstmCaptionerForConditionalGeneration(config).state_dict()
    weights = safetensors.torch.load_file(folder / "decoder.safetensors")
    assert {name: weight.shape for name, weight in weights.items()} == {
        name: weight.shape for name, weight in wanted.items() if not name.startswith("encoder.")
    }
    assert len(CaptioningProcessor.from_pretrained(folder).tokenizer) == config.vocab_size
    assert NgramFrequencies.from_bytes((folder / "ngram_frequencies.safetensors").read_bytes()).inputs > 10000
    bridge = TextBridge.from_bytes((folder / "text_bridge.safetensors").read_bytes())
    assert bridge.directions.shape == (config.vocab_size, config.feature_size)
    assert GenerationConfig.from_pretrained(folder).consensus_samples
    backbone = json.loads((folder / "backbone.json").read_text())["name"]
    assert ModelCard.load(folder / "README.md").data.base_model == backbone == config.backbone_name


def test_the_real_decoder_says_no_four_words_twice():
    """Vague features and a least length stand in for the drawings on which it would say one phrase up to its limit."""
    folder = bundled.FOLDER
    with torch.device("meta"):
        model = LstmCaptionerForConditionalGeneration(LstmCaptionerConfig.from_pretrained(folder))
    weights = safetensors.torch.load_file(folder / "decoder.safetensors")
    weights = {name: weight.float() if weight.is_floating_point() else weight for name, weight in weights.items()}
    model.encoder.to_empty(device="cpu")
    model.load_state_dict(weights, strict=False, assign=True)
    model.generation_config = GenerationConfig.from_pretrained(folder)
    model.read_files(folder)
    noise = torch.randn(4, model.config.feature_size, generator=torch.Generator().manual_seed(0))
    written = model.eval().generate(
        features=model.standardizer.mean + 0.1 * noise, min_new_tokens=30, max_new_tokens=32
    )
    for words in map(str.split, CaptioningProcessor.from_pretrained(folder).texts(written)):
        runs = [tuple(words[start : start + 4]) for start in range(len(words) - 3)]
        assert len(set(runs)) == len(runs) > 0, words

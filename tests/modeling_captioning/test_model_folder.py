import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from captioner.predictions.pipelines import pipeline
from model_cards.record import record_of
from modeling_captioning import CaptioningProcessor, LstmCaptionerConfig, LstmCaptionerForConditionalGeneration
from tests.paths import RELEASED
from trainers import GPCTrainer, GPCTrainingArguments


@pytest.fixture
def folder(tiny_model_folder, tmp_path):
    return shutil.copytree(tiny_model_folder, tmp_path / "model")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_the_auto_classes_and_the_stock_pipeline_load_it(tiny_model_folder, shapes):
    assert type(transformers.AutoConfig.from_pretrained(tiny_model_folder)) is LstmCaptionerConfig
    assert type(transformers.AutoProcessor.from_pretrained(tiny_model_folder)) is CaptioningProcessor
    for auto in (transformers.AutoModel, transformers.AutoModelForImageTextToText):
        assert type(auto.from_pretrained(tiny_model_folder)) is LstmCaptionerForConditionalGeneration
    files = shapes["test"]["file"][:]
    stock = transformers.pipeline("image-text-to-text", model=str(tiny_model_folder))
    batched = stock(images=files, text=[""] * len(files))
    assert [r["generated_text"] for r in batched] == [
        r[0]["generated_text"] for r in pipeline(tiny_model_folder)(files)
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 3}, "saved in format 3.*Upgrade"),
        ({"hidden_size": 17}, "of the wrong shape"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"hiden_size": 16}, "Did you mean 'hidden_size'"),
        ({"model_type": "bert"}, "not one of ours"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=message):
        pipeline(folder)


def test_missing_and_damaged_files_are_refused(folder):
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ValueError, match="has no processor"):
        pipeline(folder)
    weights = {name: w.clone() for name, w in safetensors.torch.load_file(folder / "model.safetensors").items()}
    del weights["lstm.weight_hh_l0"]
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=r"1 are missing, such as lstm\.weight_hh_l0"):
        transformers.AutoModel.from_pretrained(folder)
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged"):
        pipeline(folder)
    (folder / "config.json").unlink()
    with pytest.raises(ValueError, match="not a model folder"):
        pipeline(folder)


def test_a_pickle_is_never_loaded_and_saved_code_is_not_run(folder, shapes):
    (folder / "modeling_lstm.py").write_text("raise SystemExit")
    assert pipeline(folder)(shapes["test"][0])[0]["generated_text"]
    torch.save(safetensors.torch.load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(OSError, match=r"model\.safetensors"):
        pipeline(folder)


@pytest.mark.parametrize("settings", [{"hidden": 3}, {"dropout": 1.0}, {"hidden_size": 0}])
def test_a_config_refuses_unknown_and_impossible_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        LstmCaptionerConfig(**settings)


def test_the_card_is_saved_with_the_weights_that_it_describes(tiny_model_folder, tmp_path):
    loaded = pipeline(tiny_model_folder)
    loaded.save_pretrained(tmp_path / "same")
    assert {path.name for path in (tmp_path / "same").iterdir()} == {path.name for path in tiny_model_folder.iterdir()}
    with torch.no_grad():
        loaded.model.word_head.weight += 0.1
    loaded.model.save_pretrained(tmp_path / "changed")
    assert {"README.md", "training_record.json"}.isdisjoint(path.name for path in (tmp_path / "changed").iterdir())


@pytest.mark.parametrize("name", ["v1-lstm", "v1-mlaic"])
def test_a_released_folder_opens_whole(name):
    expected = json.loads((RELEASED / "expected.json").read_text())[name]
    loaded = pipeline(RELEASED / name)
    for picture, wanted in expected.items():
        found = loaded(RELEASED / picture, return_scores=True, **{"return_tags": True} if "tags" in wanted else {})[0]
        assert found == wanted | {"score": pytest.approx(wanted["score"], abs=1e-3)}
    assert [stage["objective"] for stage in record_of(loaded.model)["stages"]] == ["xe", "gpc"]


def test_a_released_checkpoint_resumes(shapes, tmp_path):
    shutil.copytree(RELEASED / "v1-checkpoint", tmp_path / "checkpoint-2")
    args = GPCTrainingArguments(str(tmp_path), max_steps=4, per_device_train_batch_size=16)
    trainer = GPCTrainer(RELEASED / "v1-lstm", args, train_dataset=shapes["train"], eval_dataset=shapes["validation"])
    assert trainer.train(resume_from_checkpoint=True).global_step == 4
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {4}


@pytest.mark.parametrize(
    "changes", [{"num_beams": 1}, {"num_beams": 1, "consensus_samples": 8}, {"top_k": 5}, {"penalty_alpha": 0.5}]
)
def test_no_decoding_setting_costs_the_weights(make_model, tmp_path, changes):
    model = make_model("lstm", ["a dog"])
    steps = model.generation_config.max_new_tokens
    vars(model.generation_config).update(changes)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert loaded.word_head.weight.equal(model.word_head.weight) and loaded.generation_config.max_new_tokens == steps
    assert loaded.generate(features=torch.zeros(1, model.config.feature_size)).shape[0] == 1

import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def real_data():
    """Gives the folder of a real data set, or skips the test."""
    root = Path(os.environ.get("CAPTIONING_TEST_DATA", ROOT.parent / "shared" / "data"))

    def find(name):
        if not (root / name).exists():
            pytest.skip(f"needs the data set {name}: set CAPTIONING_TEST_DATA to the folder that holds it")
        return root / name

    return find


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAPTIONER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    import torch
    from transformers import ResNetConfig, ResNetModel

    folder = tmp_path_factory.mktemp("backbones") / "tiny-resnet"
    torch.manual_seed(0)
    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 24], depths=[1, 1], layer_type="basic")
    ResNetModel(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 24}')
    return folder


@pytest.fixture(scope="session")
def shapes_folder(tmp_path_factory):
    """48 training, 21 validation and 8 test pictures with two captions each. Do not change it."""
    from caption_cli.demo_data import draw_data_set

    folder = tmp_path_factory.mktemp("data") / "shapes"
    draw_data_set(folder, {"train": 48, "validation": 21, "test": 8})
    return folder


@pytest.fixture(scope="session")
def shapes(shapes_folder):
    from dataset_scripts import load_captions

    return load_captions(shapes_folder)


@pytest.fixture(scope="session")
def make_model(tiny_backbone):
    """Makes a small untrained captioner, the same one for the same arguments."""
    import torch

    from modeling_captioning import (
        CaptioningProcessor,
        LstmCaptionerForConditionalGeneration,
        MlaicForConditionalGeneration,
    )

    def make(kind, captions, backbone=tiny_backbone, seed=0, processor_settings=None, **settings):
        processor = CaptioningProcessor.from_backbone(
            backbone, captions, **{"min_count": 1, **(processor_settings or {})}
        )
        sizes = {"embedding_size": 12, "hidden_size": 16}
        model_class = LstmCaptionerForConditionalGeneration
        if kind == "mlaic":
            model_class = MlaicForConditionalGeneration
            sizes |= {"attention_lstm_size": 14, "attention_size": 10, "tag_embedding_size": 6}
            sizes |= {"object_names": ["circle", "red square", "zebra"], "tag_names": ["N", "N/N", "NP/N"]}
        torch.manual_seed(seed)
        return model_class.from_backbone(backbone, processor, **{**sizes, **settings})

    return make


@pytest.fixture(scope="session")
def tiny_model_folder(make_model, shapes, tmp_path_factory):
    """An LSTM captioner, trained until its captions depend on the picture. Do not change it."""
    from trainers import CaptionTrainer, CaptionTrainingArguments

    folder = tmp_path_factory.mktemp("models") / "tiny-lstm"
    model = make_model("lstm", shapes["train"]["captions"], dropout=0.0, feature_dropout=0.0, embedding_dropout=0.0)
    args = CaptionTrainingArguments(
        str(folder),
        learning_rate=0.03,
        max_steps=100,
        per_device_train_batch_size=48,
        save_strategy="no",
        eval_strategy="steps",
        eval_steps=100,
    )
    trainer = CaptionTrainer(model, args, train_dataset=shapes["train"], eval_dataset=shapes["validation"])
    trainer.train()
    trainer.save_model()
    return folder

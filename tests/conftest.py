import gc
import importlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.paths import ROOT

pytest_plugins = [f"tests.fixtures.{path.stem}" for path in sorted((ROOT / "tests" / "fixtures").glob("*.py"))]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# No test needs the Hub. Those of pushing and pulling bring a stand-in, and lift this.
os.environ["HF_HUB_OFFLINE"] = "1"
# Nor may one pass only because this machine has fetched a model.
os.environ["HF_HOME"] = (_empty_home := tempfile.TemporaryDirectory()).name
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Two workers share the cores, and the models are tiny.
if "SIM_LIKE" in os.environ:
    importlib.import_module("tests.programs.simulated_device")
NEW_WORDS = "ring disc box crimson above ein roter kreis"
RECIPE = """
architecture: {embedding_size: 12, hidden_size: 16%s}
learning_rate: 1e-2
rl_learning_rate: 1e-2
xe_epochs: 2
rl_epochs: 2
batch_size: 16
"""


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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A test runs on the best device, as a user's program does, unless it is marked `on_cpu`."""
    from accelerate.state import AcceleratorState

    with pytest.MonkeyPatch.context() as patch:
        if item.get_closest_marker("on_cpu"):
            patch.setenv("ACCELERATE_USE_CPU", "true")
        AcceleratorState._reset_state(reset_partial_state=True)
        return (yield)


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Trainers collect garbage often, and would walk all of torch and transformers each time."""
    gc.collect()
    gc.freeze()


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
def small(tmp_path_factory, tiny_backbone):
    """Flags that make a run take a moment."""
    folder = tmp_path_factory.mktemp("recipes")
    (folder / "lstm.yaml").write_text(RECIPE % "")
    (folder / "mlaic.yaml").write_text(RECIPE % ", attention_lstm_size: 14, attention_size: 10" + "model: mlaic")
    (folder / "transformer.yaml").write_text(RECIPE % ", num_heads: 2, feed_forward_size: 20" + "model: transformer")
    return lambda kind="lstm": ["--recipe", folder / f"{kind}.yaml", "--backbone", tiny_backbone]


@pytest.fixture(scope="session")
def shapes_folder(tmp_path_factory):
    """48 training, 21 validation and 8 test pictures with two captions each. Do not change it."""
    from caption_cli.demo import draw_data_set

    folder = tmp_path_factory.mktemp("data") / "shapes"
    draw_data_set(folder, {"train": 48, "validation": 21, "test": 8})
    return folder


@pytest.fixture(scope="session")
def shapes(shapes_folder):
    from dataset_scripts import load_captions

    return load_captions(shapes_folder)


@pytest.fixture(scope="session")
def make_model(tiny_backbone):
    """Makes a small untrained captioner, the same one for the same arguments. With no backbone, it reads 6 channels."""
    import torch

    from modeling_captioning import (
        CaptioningProcessor,
        LstmCaptionerForConditionalGeneration,
        MlaicForConditionalGeneration,
        TransformerCaptionerForConditionalGeneration,
    )

    def make(kind, captions, backbone=tiny_backbone, seed=0, processor_settings=None, **settings):
        build = CaptioningProcessor.from_backbone if backbone else CaptioningProcessor.for_features
        processor = build(backbone or 6, captions, **{"min_count": 1, **(processor_settings or {})})
        sizes = {"embedding_size": 12, "hidden_size": 16}
        model_class = LstmCaptionerForConditionalGeneration
        if kind == "mlaic":
            model_class = MlaicForConditionalGeneration
            sizes |= {"attention_lstm_size": 14, "attention_size": 10, "tag_embedding_size": 6, "repeat_bias": True}
            sizes |= {"object_names": ["circle", "red square", "zebra"], "tag_names": ["N", "N/N", "NP/N"]}
        if kind == "transformer":
            model_class = TransformerCaptionerForConditionalGeneration
            sizes |= {"num_heads": 2, "feed_forward_size": 20}
            sizes |= {"residual_dropout": 0.0} if settings.get("dropout") == 0 else {}
        torch.manual_seed(seed)
        if backbone is None:
            return model_class.for_features(processor, **{**sizes, **settings})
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


@pytest.fixture(scope="session")
def stock_folder(tmp_path_factory, shapes):
    """The folder of a tiny random model of transformers. Do not change it."""
    import torch

    from tests.tiny_stock_models import MAKERS

    root = tmp_path_factory.mktemp("stock")

    def folder_of(family):
        if not (root / family).exists():
            torch.manual_seed(0)
            model, parts = MAKERS[family]([caption for own in shapes["train"]["captions"][:] for caption in own])
            for part in (model, *parts):
                part.save_pretrained(root / family)
        return root / family

    return folder_of


@pytest.fixture(scope="session")
def random_features():
    import torch

    def make(model, count, seed=0):
        cells = [model.config.grid_size**2] if hasattr(model.config, "grid_size") else []
        generator = torch.Generator().manual_seed(seed)
        return torch.randn(count, *cells, model.config.feature_size, generator=generator).to(model.dtype)

    return make


@pytest.fixture(scope="session")
def enumerate_captions():
    """Every caption of up to `steps` tokens for one input, with its log-probability and tags, by walking the tree."""
    import torch

    def walk(model, state, steps, temperature, words=(), tags=(), log_prob=0.0):
        config = model.config
        if len(words) == steps or config.eos_token_id in words:
            return [(words, tags, log_prob)]
        last_word = torch.tensor([words[-1] if words else config.bos_token_id])
        logits, tag_logits, state = model.step(state, last_word, torch.tensor(tags[-1:]) if tags else None)
        log_probs, found = (logits / temperature).log_softmax(-1)[0], []
        for word in sorted(set(range(config.vocab_size)) - set(config.banned_token_ids)):
            tag = () if tag_logits is None else (int(model.choose_tags(tag_logits, torch.tensor([word]))),)
            found += walk(model, state, steps, temperature, (*words, word), tags + tag, log_prob + log_probs[word])
        return found

    return lambda model, feature, steps, temperature=1: walk(model, model.start(feature[None]), steps, temperature)


@pytest.fixture
def captioner(capsys):
    """Runs the command in this process, and gives its exit status, stdout and stderr."""
    from types import SimpleNamespace

    from caption_cli.main import main

    def run(*words):
        capsys.readouterr()
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture(scope="session")
def python():
    """Runs Python in a new process."""

    def run(*words, processes=1, cwd=None, **environment):
        launcher = []
        if processes > 1:
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                port = probe.getsockname()[1]
            launcher = ["-m", "accelerate.commands.launch", "--num_processes", processes]
            launcher += ["--config_file", ROOT / "accelerate_configs" / "several_gpus.yaml"]
            launcher += ["--main_process_ip", "127.0.0.1", "--main_process_port", port]
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment = os.environ | {
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": loopback,
            **({"ACCELERATE_USE_CPU": "true"} if processes > 1 else {}),  # Each would need a GPU of its own.
            **environment,
        }
        command = [sys.executable, *map(str, [*launcher, *words])]
        return subprocess.run(
            command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=600, check=False
        )

    return run


@pytest.fixture(scope="session")
def siglip(tmp_path_factory, shapes):
    import torch
    from transformers import SiglipConfig, SiglipModel

    from modeling_captioning.vocabulary import build_tokenizer

    folder = tmp_path_factory.mktemp("towers") / "tiny-siglip"
    sizes = {"hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    captions = [text for own in shapes["train"]["captions"][:] for text in own]
    tokenizer = build_tokenizer([*captions, NEW_WORDS, "a photo of"], "word", 1)
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    text = sizes | tokens | {"max_position_embeddings": 4}
    torch.manual_seed(0)
    config = SiglipConfig(text_config=text, vision_config=sizes | {"image_size": 32, "patch_size": 8})
    SiglipModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 32}')
    return folder

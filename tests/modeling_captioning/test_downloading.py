"""The pinned backbone, and loading without a connection."""

import ast
import json
import shutil
import time
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from datasets import DatasetDict
from huggingface_hub import constants, hf_hub_download, snapshot_download

from captioner import train
from captioner.predictions.pipelines import pipeline
from dataset_scripts.feature_cache import feature_store
from dataset_scripts.word_vectors import word_vectors
from modeling_captioning import bundled, model_folder, modeling_vlm
from modeling_captioning.backbones import BUNDLED_BACKBONE, load_backbone, preprocessing_of
from modeling_captioning.loading import is_stock
from modeling_captioning.model_folder import optional_file
from scripts.make_bundled import save_bundled
from trainers import StockCaptioner
from trainers.image_match import DEFAULT_MODEL, ImageMatch
from trainers.stock.loading import read_description

MEAN = b'{"size": 32, "image_mean": [0.5, 0.5, 0.5]}'


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


@pytest.fixture(params=["offline mode", "no connection"])
def disconnect(request, hub, monkeypatch):
    if request.param == "offline mode":
        return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    # transformers retries a dead connection for each file that it does not know to be missing.
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    return lambda: setattr(hub, "is_down", True)


@pytest.fixture
def pinned(hub, siglip, monkeypatch):
    """The bundled backbone's repository, whose main branch has moved on to files that do not load."""
    files = files_of(siglip) | {"preprocessor_config.json": MEAN}
    hub.add(BUNDLED_BACKBONE, dict.fromkeys(files, b"changed"))
    hub.repos[BUNDLED_BACKBONE]["branches"]["pinned"] = files
    monkeypatch.setitem(model_folder.PINNED_REVISIONS, BUNDLED_BACKBONE, hub.commit_id(BUNDLED_BACKBONE, "pinned"))


def test_every_use_of_the_bundled_backbone_is_of_the_pinned_revision(pinned, siglip, make_model, shapes, tmp_path):
    assert preprocessing_of(BUNDLED_BACKBONE)["image_mean"] == [0.5] * 3
    torch.testing.assert_close(word_vectors(BUNDLED_BACKBONE, ["ring"]), word_vectors(str(siglip), ["ring"]))
    assert ImageMatch(DEFAULT_MODEL).cosines(shapes["test"]["file"][:1], ["a ring"]).shape == (1,)
    model = make_model("lstm", ["a ring"], BUNDLED_BACKBONE)
    local = make_model("lstm", ["a ring"], siglip, processor_settings={"image_mean": [0.5] * 3})
    folders = {feature_store(own, own.processor).folder for own in (model, local)}
    assert len(folders) == 1
    model.save_pretrained(tmp_path / "saved")
    config = (tmp_path / "saved/config.json").read_text()
    assert BUNDLED_BACKBONE in config and "snapshots" not in config


def record_in(folder):
    return json.loads((folder / "training_record.json").read_bytes())


def test_the_record_names_the_revision_of_the_bundled_backbone(hub, pinned, shapes, tmp_path):
    folder = tmp_path / "model"
    train(shapes, folder, backbone=BUNDLED_BACKBONE, objective="xe", max_steps=1, architecture={"hidden_size": 8})
    commit = hub.commit_id(BUNDLED_BACKBONE, "pinned")
    assert record_in(folder)["model"]["revision"] == commit and commit in (folder / "README.md").read_text()


def test_smolvlm_comes_from_its_pinned_revision_by_every_way(hub, pinned, stock_folder, captioner, shapes, tmp_path):
    name, commit = modeling_vlm.DEFAULT_VLM, "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
    files = files_of(stock_folder("smolvlm"))
    hub.add(name, dict.fromkeys(files, b"changed upstream"))
    hub.repos[name]["branches"][commit] = files
    asked = captioner("caption", "--prompt", "What?", "--max-new-tokens", 2, shapes["test"][0]["file"])
    assert asked.status == 0, asked.err

    data = DatasetDict(train=shapes["train"].select(range(4)), validation=shapes["validation"].select(range(2)))
    train(data, tmp_path / "ours", model="vlm", max_steps=1)
    train(data, tmp_path / "stock", init=name, lora_rank=2, merge_lora=False, objective="xe", max_steps=1)
    assert captioner("export", "--model", tmp_path / "ours", "--peft", "--output-dir", tmp_path / "peft").status == 0
    assert {record_in(tmp_path / own)["model"]["revision"] for own in ("ours", "stock")} == {commit}
    configs = [json.loads((tmp_path / own / "adapter_config.json").read_bytes()) for own in ("stock", "peft")]
    assert {config["revision"] for config in configs} == {commit}


def test_a_model_folders_code_imports_only_public_names_of_the_hubs_client(tiny_model_folder):
    documented = {
        "huggingface_hub": {*huggingface_hub.__all__, "constants"},
        "huggingface_hub.errors": set(dir(huggingface_hub.errors)),
        "huggingface_hub.dataclasses": {"strict"},
        "huggingface_hub.utils": {"validate_repo_id"},
    }
    nodes = [node for file in tiny_model_folder.glob("*.py") for node in ast.walk(ast.parse(file.read_bytes()))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and "huggingface_hub" in (node.module or "")]
    names = [(node.module, alias.name) for node in imports for alias in node.names]
    assert names and [name for module, name in names if name[0] == "_" or name not in documented.get(module, ())] == []


def test_after_captioning_once_new_words_are_learnt_offline(
    pinned, disconnect, siglip, captioner, shapes, tmp_path, monkeypatch
):
    monkeypatch.setattr("trainers.text_bridge.FEWEST_PICTURES", 10)
    settings = {"texts": shapes["train"]["captions"][:], "objective": "xe", "xe_epochs": 0, "text": {"max_steps": 1}}
    train(shapes, tmp_path / "made", backbone=siglip, architecture={"embedding_size": 8, "hidden_size": 8}, **settings)
    model = pipeline(tmp_path / "made").model
    model.config.backbone_name = BUNDLED_BACKBONE
    save_bundled(model, BUNDLED_BACKBONE, tmp_path / "bundled")
    monkeypatch.setattr(bundled, "FOLDER", tmp_path / "bundled")
    assert captioner("caption", shapes["test"][0]["file"]).status == 0

    disconnect()
    assert preprocessing_of(BUNDLED_BACKBONE)["image_mean"] == [0.5] * 3
    for start, word in (("bundled", "ring"), (tmp_path / "ring", "disc")):
        rows = shapes["train"].map(lambda row, word=word: {"captions": [f"{row['captions'][0]} {word}"]})
        data = {"train": rows, "validation": shapes["validation"]}
        train(DatasetDict(data), tmp_path / word, init=start, objective="xe", max_steps=1)
        assert f" {word}" in pipeline(tmp_path / word).processor.tokenizer.get_vocab()


@pytest.mark.parametrize("name", [BUNDLED_BACKBONE, "user/siglip"])
def test_what_was_not_downloaded_is_an_error_and_never_a_default(hub, pinned, disconnect, name):
    hub.add("user/siglip", hub.files(BUNDLED_BACKBONE, "pinned"))
    for file in ("config.json", "model.safetensors"):
        hf_hub_download(name, file, revision=model_folder.PINNED_REVISIONS.get(name))
    disconnect()
    load_backbone(name)
    with pytest.raises(ConnectionError, match=r"preprocessor_config\.json is not in the cache"):
        preprocessing_of(name)
    with pytest.raises(OSError, match=r"tokenizer_config\.json is not in the cache") as caught:
        word_vectors(name, ["ring"])
    assert len(str(caught.value)) < 500


def test_with_nothing_downloaded_each_command_asks_for_a_connection(disconnect, captioner, shapes):
    disconnect()
    for model in ([], ["--model", "user/model"]):
        result = captioner("caption", *model, shapes["test"][0]["file"])
        assert result.status == 2 and "with a connection to the Hub" in result.err and len(result.err) < 600
    for ask in (is_stock, read_description):
        with pytest.raises(ConnectionError):
            ask("user/model")


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_model_that_was_loaded_once_loads_offline(
    hub, disconnect, captioner, tiny_model_folder, tiny_backbone, stock_folder, shapes, is_mirror
):
    hub.is_mirror, picture = is_mirror, shapes["test"][0]["file"]
    hub.add("user/ours", files_of(tiny_model_folder))
    hub.add("user/stock", files_of(stock_folder("git")))
    hub.add("user/bare", {name: own for name, own in files_of(tiny_backbone).items() if "preprocessor" not in name})
    pipeline("user/ours")
    expected = [captioner("caption", "--model", model, picture).out for model in (tiny_model_folder, "user/stock")]
    settings = preprocessing_of("user/bare")
    disconnect()
    assert [captioner("caption", "--model", model, picture).out for model in ("user/ours", "user/stock")] == expected
    assert all(expected) and preprocessing_of("user/bare") == settings


def test_adapters_that_were_loaded_once_load_offline(hub, disconnect, stock_folder):
    hub.add("user/base", files_of(stock_folder("git")))
    StockCaptioner("user/base", lora_rank=2, merge_lora=False).push_to_hub("user/adapters")
    StockCaptioner("user/adapters")
    disconnect()
    assert is_stock("user/adapters") and StockCaptioner("user/adapters").starting_point == "lora"


def test_a_whole_download_tells_what_a_repository_lacks(hub, disconnect):
    hub.add("user/model", {"config.json": b"{}"})
    snapshot_download("user/model")
    disconnect()
    assert optional_file("user/model", "config.json") and optional_file("user/model", "training_record.json") is None


def test_a_source_that_does_not_exist_has_no_description(hub, tiny_model_folder, tmp_path):
    gone = shutil.copytree(tiny_model_folder, tmp_path / "gone")
    assert read_description(gone)
    shutil.rmtree(gone)
    assert read_description(gone) == read_description("user/absent") == {}
    with pytest.raises(FileNotFoundError, match="nor a Hub repository that you can read"):
        optional_file("user/absent", "config.json")

"""Finds what an earlier model would leave behind in a repository, where it could be loaded in the new one's place."""

import re
import tempfile
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import HfApi

CARD_NAME, RECORD_NAME = "README.md", "training_record.json"
_MODEL_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", RECORD_NAME),
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "adapter_model.*"),
    *("pytorch_model*.bin", "pytorch_model.bin.index.json", "tf_model.h5", "flax_model.msgpack", "training_args.bin"),
    *("calibration.safetensors", "ngram_frequencies.safetensors", "seen_inputs.safetensors"),
    *("tag_dictionary.safetensors", "text_bridge.safetensors", "likely_words.safetensors"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("trained_weights.safetensors", "optimizer.pt", "scheduler.pt", "scaler.pt"),  # Of a checkpoint.
)
_MODEL_MODULE = re.compile(r"(modeling|configuration|processing|image_processing|tokenization)_\w+\.py")
_SIBLING_IMPORT = re.compile(r"^\s*from \.(\w+) import", re.MULTILINE)


def stale_files(api: HfApi, repo_id: str, revision: str | None, new: set[str], places: Iterable[str]) -> list[str]:
    """The model files that are not among the `new` paths, in the folders that get a new model.

    `places` are those folders, such as `xe/`, and "" for the top. Any file that is not a model's is the user's.
    """
    present, stale = api.list_repo_files(repo_id, revision=revision), []
    for place in places:
        old = {path.removeprefix(place) for path in present if path.startswith(place)}
        left = {name for name in old if place + name not in new}
        owned = {name for name in left if _is_model_file(name)}
        if RECORD_NAME in old:  # Then the card gives the old model's scores.
            owned.add(CARD_NAME)
        modules = {name for name in old if _MODEL_MODULE.fullmatch(name)}
        if modules and any(name.endswith(".py") and "/" not in name for name in left):
            owned |= _with_imports(api, repo_id, revision, place, modules) | {"requirements.txt"}
        stale += [place + name for name in sorted(left & owned)]
    return stale


def _is_model_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in _MODEL_FILES)


def _with_imports(api: HfApi, repo_id: str, revision: str | None, place: str, modules: set[str]) -> set[str]:
    """Only imports tell a model's code, whose names change between releases, from a script of the user's."""
    found, waiting = set(modules), list(modules)
    with tempfile.TemporaryDirectory() as folder:
        wanted, deeper = f"{place}*.py", f"{place}*/*"
        api.snapshot_download(
            repo_id, revision=revision, local_dir=folder, allow_patterns=wanted, ignore_patterns=deeper
        )
        while waiting:
            if (file := Path(folder, place, waiting.pop())).is_file():
                code = file.read_text(encoding="utf-8", errors="replace")
                imported = {f"{name}.py" for name in _SIBLING_IMPORT.findall(code)}
                waiting += imported - found
                found |= imported
    return found

"""Where the text tower of a model such as SigLIP puts words and captions, computed once and kept."""

import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, SiglipTextConfig, SiglipTextModel

from caption_common.progress import progress_bar
from dataset_scripts.cache import cache_root
from dataset_scripts.feature_cache import FeatureStore, weights_digest
from modeling_captioning.backbones import TOKENIZER_FILES, backbone_source, quiet_loading
from modeling_captioning.layers import FEWEST_WEIGHTS, is_always_faster, suits
from modeling_captioning.model_folder import optional_file, wants_hub_kernels
from modeling_captioning.vision import frozen_copy, has_bfloat16

_CACHE_VERSION = 1
_PROMPT = "a photo of {}"
_BATCH = 8


def word_vectors(backbone: str, words: Sequence[str], device: Any = "cpu") -> Tensor:
    """(words, channels), each of length 1."""
    return TextTower(backbone, device, may_round=True).cached(words, _PROMPT, "word")


def has_text_tower(backbone: str) -> bool:
    with quiet_loading():
        config = AutoConfig.from_pretrained(backbone_source(backbone), trust_remote_code=False)
    return isinstance(getattr(config, "text_config", None), SiglipTextConfig)


class TextTower:
    """With `may_round`, a large tower multiplies in bfloat16 where the CPU can, in half the time and memory."""

    def __init__(self, backbone: str, device: Any = "cpu", may_round: bool = False) -> None:
        try:
            self._tower, self._source = _load_text_tower(backbone)
        except OSError as error:
            raise OSError(
                f"The text tower of {backbone} cannot be loaded: {str(error).splitlines()[0]} "
                "If you have its folder, name that with --backbone."
            ) from error
        is_large = self._tower.config.hidden_size**2 >= FEWEST_WEIGHTS
        self._device, self._rounds = device, may_round and is_large and device == "cpu" and has_bfloat16()
        # Reading all of the table of tokens would take 0.8 GB, and the layers tell one tower from another.
        self._digest = weights_digest(self._tower.encoder) + "-bfloat16" * self._rounds
        self._stores: dict[str, FeatureStore] = {}

    @cached_property
    def _tokenizer(self) -> Any:
        """It takes seconds and 0.4 GB, which texts in the cache do not need."""
        with quiet_loading():
            return AutoTokenizer.from_pretrained(self._source, trust_remote_code=False)

    @cached_property
    def _fastest(self) -> Any:
        tower = self._tower.to(self._device)
        if self._rounds:
            for layer in tower.encoder.modules():
                if isinstance(layer, torch.nn.Linear):
                    layer.bfloat16()
            return torch.autocast("cpu", torch.bfloat16)(tower.forward)
        return frozen_copy(tower) if is_always_faster() and suits(next(tower.parameters())) else tower

    @torch.no_grad()
    def embed(self, texts: Sequence[str]) -> Tensor:
        """(texts, channels), each of length 1."""
        # SigLIP reads its result off the last place, and was trained with full padding and no mask.
        length = self._tower.config.max_position_embeddings
        tokens = self._tokenizer(
            list(texts), return_tensors="pt", padding="max_length", max_length=length, truncation=True
        )
        parts = [self._fastest(part.to(self._device)).pooler_output for part in tokens["input_ids"].split(_BATCH)]
        return torch.nn.functional.normalize(torch.cat(parts).float()).cpu()

    def cached(self, texts: Sequence[str], template: str, kind: str) -> Tensor:
        """Each `kind` of text has one `template`, and a store of its own."""
        if kind not in self._stores:
            folder = cache_root() / f"{kind}s" / f"v{_CACHE_VERSION}-{self._digest}"
            self._stores[kind] = FeatureStore(folder, (self._tower.config.projection_size,), np.float32)
        store, keys = self._stores[kind], {text: xxhash.xxh3_64_hexdigest(text.encode()) for text in texts}
        if missing := [text for text, key in keys.items() if key not in store]:
            store.require_space(len(missing))
            shown = {"desc": f"Reading new {kind}s", "unit": kind, "disable": len(missing) <= _BATCH}
            with progress_bar(total=len(missing), mininterval=1 if sys.stderr.isatty() else 30, **shown) as bar:
                for start in range(0, len(missing), _BATCH):
                    batch = missing[start : start + _BATCH]
                    store.append([keys[text] for text in batch], self.embed(list(map(template.format, batch))).numpy())
                    bar.update(len(batch))
        return torch.from_numpy(store.read([keys[text] for text in texts]))


def _load_text_tower(backbone: str) -> tuple[Any, Any]:
    source = backbone_source(backbone, "model.safetensors", *TOKENIZER_FILES)
    with quiet_loading():
        config = getattr(AutoConfig.from_pretrained(source, trust_remote_code=False), "text_config", None)
        if not isinstance(config, SiglipTextConfig):
            raise ValueError(
                f"The backbone {backbone} has no SigLIP text tower to link words to pictures. Leave out --backbone, "
                "or give one such as google/siglip2-base-patch16-224."
            )
        # transformers takes a tokenizer that it cannot fetch for an unknown one, or builds an empty one.
        tokenizer_files = [optional_file(source, file) for file in TOKENIZER_FILES]
        if not any(tokenizer_files):
            raise ValueError(f"The backbone {backbone} lacks its tokenizer. Choose a complete checkpoint.")
        tower, report = SiglipTextModel.from_pretrained(
            source, config=config, dtype=torch.float32, use_kernels=wants_hub_kernels(), output_loading_info=True
        )
        if report["missing_keys"]:
            raise ValueError(f"The backbone {backbone} lacks its text tower's weights. Choose a complete checkpoint.")
        return tower.eval().requires_grad_(False), source

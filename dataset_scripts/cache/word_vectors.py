"""Where the text tower of a model such as SigLIP puts single words, computed once and kept."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from tqdm import tqdm
from transformers import AutoConfig, AutoTokenizer, SiglipTextConfig, SiglipTextModel

from dataset_scripts.cache.feature_store import FeatureStore
from dataset_scripts.cache.features import weights_digest
from dataset_scripts.cache.location import cache_root
from modeling_captioning.backbones import quiet_loading
from modeling_captioning.devices import wants_hub_kernels
from modeling_captioning.frozen_backbone import frozen_copy
from modeling_captioning.onednn import suits

_CACHE_VERSION = 1
_PROMPT = "a photo of {}"
_WORDS_IN_BATCH = 8


def word_vectors(backbone: str, words: Sequence[str], device: Any = "cpu") -> Tensor:
    """(words, channels), each of length 1."""
    try:
        tower, tokenizer = _load_text_tower(backbone)
    except OSError as error:
        raise OSError(
            f"New words need the text tower of {backbone}, which cannot be loaded: {str(error).splitlines()[0]} "
            "Connect to the Hub once, or name its folder with --backbone."
        ) from error
    folder = cache_root() / "words" / f"v{_CACHE_VERSION}-{weights_digest(tower)}"
    store = FeatureStore(folder, (tower.config.projection_size,), np.float32)
    keys = {word: xxhash.xxh3_64_hexdigest(word.encode()) for word in words}
    if missing := [word for word, key in keys.items() if key not in store]:
        store.require_space(len(missing))
        tower = tower.to(device)
        tower = frozen_copy(tower) if suits(next(tower.parameters())) else tower
        with tqdm(total=len(missing), desc="Words", unit="word", mininterval=1 if sys.stderr.isatty() else 30) as bar:
            for start in range(0, len(missing), _WORDS_IN_BATCH):
                batch = missing[start : start + _WORDS_IN_BATCH]
                store.append([keys[word] for word in batch], _embedded(tower, tokenizer, batch))
                bar.update(len(batch))
        store.refresh()
    return torch.from_numpy(store.read([keys[word] for word in words]))


@torch.no_grad()
def _embedded(tower: Any, tokenizer: Any, words: list[str]) -> np.ndarray:
    # SigLIP reads its result off the last place, and was trained with full padding and no mask.
    padding = {"padding": "max_length", "max_length": tower.config.max_position_embeddings, "truncation": True}
    tokens = tokenizer([_PROMPT.format(word) for word in words], return_tensors="pt", **padding)["input_ids"]
    return torch.nn.functional.normalize(tower(tokens.to(tower.device)).pooler_output).cpu().numpy()


def _load_text_tower(backbone: str) -> tuple[Any, Any]:
    with quiet_loading():
        config = getattr(AutoConfig.from_pretrained(backbone, trust_remote_code=False), "text_config", None)
        if not isinstance(config, SiglipTextConfig):
            raise ValueError(
                f"The backbone {backbone} has no SigLIP text tower to link words to pictures. Leave out --backbone, "
                "or give one such as google/siglip2-base-patch16-224."
            )
        tower, report = SiglipTextModel.from_pretrained(
            backbone, config=config, dtype=torch.float32, use_kernels=wants_hub_kernels(), output_loading_info=True
        )
        if report["missing_keys"]:
            raise ValueError(f"The backbone {backbone} lacks its text tower's weights. Choose a complete checkpoint.")
        return tower.eval().requires_grad_(False), AutoTokenizer.from_pretrained(backbone, trust_remote_code=False)

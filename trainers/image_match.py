"""How well a caption fits its picture, with no reference: the cosine of the two in SigLIP's space."""

import os
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from dataset_scripts.feature_cache import cached_features, feature_store
from dataset_scripts.schema import is_locator
from dataset_scripts.word_vectors import TextTower
from modeling_captioning import CaptioningProcessor, LstmCaptionerForConditionalGeneration
from modeling_captioning.backbones import BUNDLED_BACKBONE, preprocessing_of
from modeling_captioning.devices import best_device
from modeling_captioning.vocabulary import tokenizer_without_words

DEFAULT_MODEL = BUNDLED_BACKBONE


class ImageMatch:
    def __init__(self, model: str) -> None:
        self.name = model
        # A captioner on this backbone reads pictures as training does, so the two share the feature cache.
        with torch.random.fork_rng([]):
            self._processor = CaptioningProcessor(tokenizer_without_words(), **preprocessing_of(model))
            self._reader = LstmCaptionerForConditionalGeneration.from_backbone(model, self._processor)
        self._reader.to(best_device())
        self._store = feature_store(self._reader, self._processor)

    @cached_property
    def _tower(self) -> TextTower:
        with torch.random.fork_rng([]):
            return TextTower(self.name, best_device())

    def pictures(self, files: Sequence[str]) -> Tensor:
        """(files, channels), each of length 1. A clip is the mean of its frames."""
        if any(map(is_locator, files)):
            raise ValueError("image_match looks at pictures and clips, and these inputs are stored features.")
        features = cached_features(files, self._reader, self._processor, store=self._store)
        return torch.nn.functional.normalize(features[range(len(files))])

    def cosines(self, files: Sequence[str], captions: Sequence[str], keep: bool = True) -> Tensor:
        """Unless it is to `keep` them, the captions' vectors stay out of the cache."""
        texts = list(map(_as_trained_on, captions))
        distinct = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        vectors = self._tower.cached(list(distinct), "{}", "caption") if keep else self._tower.embed(list(distinct))
        return (self.pictures(files) * vectors[[distinct[text] for text in texts]]).sum(1)


def _as_trained_on(caption: str) -> str:
    """SigLIP learnt from lower-case text, which seldom ends in a full stop."""
    return re.sub(r" ([.,])", r"\1", " ".join(caption.lower().split())).rstrip(". ")


@lru_cache(maxsize=1)
def _loaded(model: str, _cache_folder: str | None) -> ImageMatch:
    return ImageMatch(model)


def matcher(model: str | None = None) -> ImageMatch:
    return _loaded(model or DEFAULT_MODEL, os.environ.get("CAPTIONER_CACHE"))


def image_match(completions: list[str], file: list[str]) -> list[float]:
    """As a reward."""
    with torch.autocast(best_device().type, enabled=False):
        return matcher().cosines(file, completions, keep=False).tolist()

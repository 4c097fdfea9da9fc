"""Chooses what a run starts from, if its flags leave that open."""

import logging
from typing import Any

from datasets import DatasetDict

from caption_common.options import flag
from captioner.runs.settings import BUNDLED
from dataset_scripts.model_captions import all_captions
from dataset_scripts.stored_features.locators import has_stored_features
from modeling_captioning.bundled import bundled_words
from modeling_captioning.words import split_words

logger = logging.getLogger(__name__)

# A run with one of these says which model it wants.
_NAMING_A_MODEL = ("init", "model", "backbone", "recipe")
_SHAPING_A_MODEL = ("architecture", "tokenizer", "min_count", "image_size", "resize", "num_frames")
_LEARNT_FROM = ("train", "text", "uncaptioned")
_CAPTIONS_READ, _LEAST_KNOWN_SHARE = 2000, 0.45


def choose_start(flags: dict[str, Any], data: DatasetDict, defaults: dict[str, Any]) -> str | None:
    """The name of a file in `starts/`, or None for the model's plain defaults. It says what it chose."""
    if not defaults["starts"]["is_chosen"] or flags.keys() & _NAMING_A_MODEL:
        return None
    if shaping := [name for name in _SHAPING_A_MODEL if name in flags]:
        logger.info(
            "Starting from nothing, since %s shapes a new model. Without it, the bundled model may do far better.",
            flag(shaping[0]),
        )
        return None
    if has_stored_features(data):
        logger.info("Starting from nothing, since the bundled model reads pictures. --model names another decoder.")
        return "features"
    captions = [own[0] for split in _LEARNT_FROM if split in data for own in all_captions(data[split]) if own]
    known = bundled_words()
    words = [word for caption in captions[:: 1 + len(captions) // _CAPTIONS_READ] for word in split_words(caption)]
    share = sum(word in known for word in words) / max(1, len(words))
    if share >= _LEAST_KNOWN_SHARE or "text" in data:
        logger.info(
            "Starting from the bundled model, which knows %.0f%% of these captions' words. --backbone starts from "
            "nothing.",
            100 * share,
        )
        return BUNDLED
    logger.info(
        "Starting from nothing, on SigLIP, since the bundled model is English and knows only %.0f%% of these "
        "captions' words. --init bundled starts from it all the same.",
        100 * share,
    )
    return "new"

"""Has another captioner label the inputs that have no caption."""

import json
import logging
from typing import Any

import torch
import xxhash

from caption_common.messages import quiet_transformers
from caption_common.options import take_all
from captioner.predictions.bulk import captioned
from captioner.predictions.pipelines import ModelOptions, load_pipeline
from dataset_scripts.cache.features import weights_digest
from dataset_scripts.cache.memory import Memory
from dataset_scripts.checking import input_digests
from modeling_captioning.decoding_cider import NgramFrequencies, mean_cider
from modeling_captioning.words import split_words
from trainers.adapters.rows import padded

logger = logging.getLogger(__name__)

_TEACHER_BATCH = 8
# A student learns more from the samples that agree best with the rest than from SmolVLM's best caption, or from all.
_SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 0, "num_return_sequences": 24}
SAMPLES_KEPT = 12


def teacher_captions(
    files: list[str], teacher: str, teacher_options: dict[str, Any] | None, seed: int
) -> list[list[str]]:
    """They are cached as they come, since a large teacher may take hours."""
    given = {"batch_size": _TEACHER_BATCH, "seed": seed, **(teacher_options or {}), "model": teacher}
    options = ModelOptions(
        **take_all({name.replace("-", "_"): value for name, value in given.items()}, ModelOptions)[0]
    )
    with quiet_transformers():
        pipe = load_pipeline(options)
    decoding = options.decoding() or (_SAMPLING if getattr(pipe.model, "is_pretrained", False) else {})
    how = [teacher_options, decoding, pipe.model.generation_config.to_diff_dict()]
    if (pipe.predictor.decoding() | decoding).get("do_sample"):
        # Alone in its batch and seeded by its content, an input gets the same samples wherever a run was stopped.
        how, options.batch_size = [*how, options.seed], 1
    stamp = weights_digest(pipe.model) + xxhash.xxh3_64_hexdigest(json.dumps(how, sort_keys=True, default=str).encode())
    keys = {file: f"{stamp} {digest}" for file, digest in zip(files, input_digests(files), strict=True)}
    with Memory("teacher-captions-2") as memory:
        found = {file: memory.recall(key, stamp) for file, key in keys.items()}
    pending = {file: file for file, captions in found.items() if captions is None}
    seeds = (xxhash.xxh32_intdigest(keys[file].encode()) for file in pending)

    def pass_over(message: str) -> None:
        logger.warning(message)
        torch.manual_seed(next(seeds, 0))

    torch.manual_seed(next(seeds, 0))
    for file, _, candidates in captioned(pipe, pending, options.batch_size, pass_over, decoding):
        torch.manual_seed(next(seeds, 0))
        found[file] = captions = json.dumps([text for one in candidates if (text := one["generated_text"].strip())])
        with Memory("teacher-captions-2") as memory:
            memory.remember(keys[file], stamp, captions)
    written = [json.loads(found[file] or "[]") for file in files]
    return most_agreeing(written, SAMPLES_KEPT) if decoding is _SAMPLING else written


def most_agreeing(samples: list[list[str]], count: int) -> list[list[str]]:
    """The `count` of each input's samples that have the highest CIDEr-D against them all, best first."""
    words = [list(map(split_words, own)) for own in samples]
    # Sorted, so that rounding breaks ties alike in any order of the inputs.
    vocabulary = sorted({word for own in words for sample in own for word in sample})
    numbers = {word: number for number, word in enumerate(vocabulary)}
    tokens = [[[numbers[word] for word in sample] for sample in own] for own in words]
    if not numbers:
        return [own[:count] for own in samples]
    frequencies = NgramFrequencies.count(tokens)

    def ranking(own: list[list[int]]) -> list[int]:
        rows = padded([own])[0]
        return mean_cider(rows, rows, frequencies).argsort(descending=True, stable=True).tolist()

    pairs = zip(samples, tokens, strict=True)
    return [[texts[place] for place in ranking(own)[:count]] if any(own) else texts[:count] for texts, own in pairs]

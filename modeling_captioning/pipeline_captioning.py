"""The `image-captioning` pipeline, which captions in batches, and in smaller ones when memory runs out."""

from .configuration_captioning import OLDEST_TRANSFORMERS  # noqa: F401

# isort: split
import gc
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import Pipeline

logger = logging.getLogger(__name__)
_INPUT_COLUMNS = ("file", "image", "video")
_DEFAULT_BATCH_SIZE = 8

DETAILS = ("return_tags", "return_objects", "return_attention", "return_likely_words")
_EXTRAS = ("return_scores", "return_confidence", "return_lengths", *DETAILS)
# Up to the last end of a sentence, or of a line that is no heading. The number of a list's item ends neither.
_WHOLE_SENTENCES = re.compile(r"""(?s).*(?:(?<!\n\d)(?<!\n\d\d)[.!?]["”')*]*(?!\S)|[。！？]|[^:\s](?<!:\*\*)(?=\n))""")

Captions = list[dict[str, Any]]  # One input's captions, as the pipeline returns them.

Result = TypeVar("Result")
# MPS, cuBLAS, cuDNN and the CPU's allocator raise a plain RuntimeError. The last is MPS's for one tensor too large.
_SIGNS = ("out of memory", "ALLOC_FAILED", "can't allocate memory", "not enough memory", "Invalid buffer size")
CAPTIONING_ADVICE = "Free the device, use fewer --num-beams, or add --dtype bfloat16 or --device cpu."


_MOST_READERS = 8


class CaptioningPipeline(Pipeline):
    """Captions pictures and clips; or, with a model of stored features, arrays (channels,) or (regions, channels).

    One input gives `[{"generated_text": ...}]`, a list gives a list of those, and a generator or data set gives an
    iterator. A call takes `batch_size`, generation arguments such as `num_beams`, and:

        return_scores: adds each caption's `score`.
        return_lengths: adds each caption's `length` in tokens, and whether it `ended` before the limit.
        return_confidence: adds `confidence`, from 0 to 1, and `confidence_kind`. A "probability" is the chance that
            the caption scores a CIDEr-D of 50 or more. A "ranking" only orders captions.
        return_likely_words: adds `likely_words`, the probabilities of the words that the input calls for most.
        return_tags: adds `tokens` and their `tags` (MLAIC).
        return_objects: adds `objects`, each category's probability, highest first (MLAIC).
        return_attention: adds `tokens` and `attention`, an array of (tokens, rows, columns), or for stored features
            (tokens, regions) (MLAIC).

    A model that was trained with known facts takes each input as `{"image": ..., "context": {"material": "oak"}}`.
    """

    _load_processor = True
    _load_tokenizer = _load_image_processor = _load_video_processor = _load_feature_extractor = False

    def __init__(self, model: Any, processor: Any = None, **kwargs: Any) -> None:
        kwargs.pop("local_files_only", None)
        model.use_processor(processor)
        super().__init__(model=model, processor=model.processor, **kwargs)
        self._limit = BatchLimit("Captioning", CAPTIONING_ADVICE)

    def __repr__(self) -> str:
        return f"CaptioningPipeline({type(self.model).__name__} on {self.device})"

    def _sanitize_parameters(self, generate_kwargs: dict[str, Any] | None = None, **options: Any) -> tuple[dict, ...]:
        options = {**(generate_kwargs or {}), **options}
        for name in DETAILS:
            if options.get(name) and name not in self.model.details:
                needed = "with likely words" if name == "return_likely_words" else "as MLAIC, with that task"
                raise ValueError(f"{name} needs a model that was trained {needed}, and no ensemble.")
        if options.get("return_confidence"):
            self.model.confidence_kind()  # Refuses a model that has none.
        return {}, options, {}

    def __call__(
        self, inputs: Any, *, batch_size: int | None = None, num_workers: int | None = None, **options: Any
    ) -> Any:
        options = {**self._forward_params, **self._sanitize_parameters(**options)[1]}
        self.model.decoding(**{name: value for name, value in options.items() if name not in _EXTRAS})
        batch_size = next(size for size in (batch_size, self._batch_size, _DEFAULT_BATCH_SIZE) if size is not None)
        if batch_size < 1:
            raise ValueError(f"batch_size is {batch_size}, but it must be 1 or more.")
        readers = num_workers or self._num_workers or readers_for(self.device)
        is_one_vector = isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], int | float)
        if isinstance(inputs, list | tuple) and not is_one_vector:
            return list(self._stream(inputs, batch_size, readers, options))
        if _is_stream(inputs):
            return self._stream(inputs, batch_size, readers, options)
        return self._caption([self.preprocess(inputs)], options)[0]

    def _caption(self, read: list[Any], options: dict[str, Any]) -> list[Captions]:
        with self.device_placement():
            parts = self._limit.map(lambda part: self._forward(part, **options), read)
        return [captions for part in parts for captions in part]

    def _stream(self, inputs: Any, batch_size: int, readers: int, options: dict[str, Any]) -> Iterator[Captions]:
        sources = iter(inputs) if isinstance(inputs, Iterable) else (inputs[index] for index in range(len(inputs)))
        with ThreadPoolExecutor(readers) as pool:
            while batch := list(itertools.islice(sources, batch_size)):
                yield from self._caption(list(pool.map(self.preprocess, batch)), options)

    def preprocess(self, source: Any) -> Any:
        if self.processor.context_columns and not getattr(source, "context_ids", None):
            facts = source.get("context", source) if isinstance(source, Mapping) else None
            return self.processor.with_context(self._read(source), facts)
        return self._read(source)

    def _read(self, source: Any) -> Any:
        if isinstance(source, Mapping) and not {"path", "bytes"} & source.keys():
            columns = ("features", *_INPUT_COLUMNS) if self.processor.feature_size else _INPUT_COLUMNS
            column = next((name for name in columns if name in source), None)
            if column is None:
                raise ValueError(f"A row needs one of the columns {columns}, but it has {list(source)}.")
            source = source[column]
        return self.model.read(source)

    def _forward(self, read: list[Any], return_lengths: bool = False, **options: Any) -> list[Captions]:
        written = self.model.predict(read, **options)
        if not return_lengths and (cut := sum(not captions[0].ended for captions in written)):
            logger.warning("%d of %d captions are cut short. --max-new-tokens lets them go on.", cut, len(written))

        def entry(caption: Any) -> dict[str, Any]:
            found = {"generated_text": caption.text}
            if self.model.drops_cut_sentence and not caption.ended and (whole := _WHOLE_SENTENCES.match(caption.text)):
                found["generated_text"] = whole[0]
            if options.get("return_scores"):
                found["score"] = caption.score
            if return_lengths:
                found |= {"length": int((caption.tokens >= 0).sum()), "ended": caption.ended}
            return found | caption.details

        return [[entry(caption) for caption in captions if caption.score != -torch.inf] for captions in written]

    def postprocess(self, captions: Captions) -> Captions:
        return captions

    def save_pretrained(self, save_directory: str | Path, **kwargs: Any) -> None:
        self.model.save_pretrained(save_directory, **kwargs)

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Uploads the whole model folder. Takes `private`, `revision`, `token`, `commit_message` and `create_pr`."""
        return self.model.push_to_hub(repo_id, **options)


def _is_stream(inputs: Any) -> bool:
    """Generators, and the data sets and columns of `datasets` and torch. An open file is one input."""
    if hasattr(inputs, "read") or isinstance(inputs, Mapping):
        return False
    from_datasets = type(inputs).__module__.startswith("datasets.")
    return from_datasets or isinstance(inputs, Iterator | torch.utils.data.Dataset)


class ShortOfMemoryError(torch.OutOfMemoryError, ValueError):
    """No smaller batch is left to try. The message says what else to change."""


def is_shortage(error: BaseException) -> bool:
    if isinstance(error, ShortOfMemoryError) or not isinstance(error, RuntimeError):
        return False
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in _SIGNS)


class BatchLimit:
    """The most inputs that fit in memory at once, as far as is known."""

    def __init__(self, work: str, advice: str, size: int | None = None) -> None:
        self.work, self.advice, self.size = work, advice, size

    def lower(self, failed_size: int) -> None:
        """Call it after the `except` block: until then, the traceback holds the tensors."""
        gc.collect()
        if torch.accelerator.is_available():
            torch.accelerator.empty_cache()
        if failed_size <= 1:
            raise ShortOfMemoryError(f"{self.work} ran out of memory, even with one input at a time. {self.advice}")
        self.size = (failed_size + 1) // 2
        logger.warning(
            "%s ran out of memory with %d inputs at a time, and goes on with %d.", self.work, failed_size, self.size
        )

    def map(self, function: Callable[[Any], Result], inputs: Sequence[Any]) -> list[Result]:
        """What `function` gives for each part of `inputs`, in order."""
        results = []
        while inputs:
            part = inputs[: self.size]
            try:
                results.append(function(part))
                inputs = inputs[len(part) :]
                continue
            except RuntimeError as error:
                if not is_shortage(error):
                    raise
            self.lower(len(part))
        return results


def readers_for(device: torch.device) -> int:
    """How many pictures to decode at once. An accelerator leaves all cores free, whatever torch was given."""
    if device.type == "cpu":
        return min(_MOST_READERS, torch.get_num_threads())
    return max(1, min(_MOST_READERS, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))

"""The `image-captioning` pipeline."""

from .versions import OLDEST_TRANSFORMERS  # noqa: F401

# isort: split
import itertools
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers import Pipeline

from .devices import readers_for
from .memory import CAPTIONING_ADVICE, BatchLimit
from .predictor import DETAILS, CaptionerPredictor, Captions, Predictor

TASK = "image-captioning"
_INPUT_COLUMNS = ("file", "image", "video")
_EXTRAS = ("return_scores", "return_confidence", "return_lengths", *DETAILS)
_DEFAULT_BATCH_SIZE = 8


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

    def __init__(self, model: Any, processor: Any = None, predictor: Predictor | None = None, **kwargs: Any) -> None:
        kwargs.pop("local_files_only", None)
        self.predictor = predictor or CaptionerPredictor(model, processor)
        super().__init__(model=model, processor=self.predictor.processor, **kwargs)
        self.model = self.predictor.model  # transformers would not take an ensemble.
        if self.model is not model:
            self.model.to(self.device)
        self._limit = BatchLimit("Captioning", CAPTIONING_ADVICE)

    def __repr__(self) -> str:
        return f"CaptioningPipeline({type(self.model).__name__} on {self.device})"

    def _sanitize_parameters(self, generate_kwargs: dict[str, Any] | None = None, **options: Any) -> tuple[dict, ...]:
        options = {**(generate_kwargs or {}), **options}
        for name in DETAILS:
            if options.get(name) and name not in self.predictor.details:
                needed = "with likely words" if name == "return_likely_words" else "as MLAIC, with that task"
                raise ValueError(f"{name} needs a model that was trained {needed}, and no ensemble.")
        if options.get("return_confidence"):
            self.predictor.confidence_kind()  # Refuses a model that has none.
        return {}, options, {}

    def __call__(
        self, inputs: Any, *, batch_size: int | None = None, num_workers: int | None = None, **options: Any
    ) -> Any:
        options = {**self._forward_params, **self._sanitize_parameters(**options)[1]}
        self.predictor.decoding(**{name: value for name, value in options.items() if name not in _EXTRAS})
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
        if self.predictor.context_columns and not getattr(source, "context_ids", None):
            facts = source.get("context", source) if isinstance(source, Mapping) else None
            return self.processor.with_context(self._read(source), facts)
        return self._read(source)

    def _read(self, source: Any) -> Any:
        if isinstance(source, Mapping) and not {"path", "bytes"} & source.keys():
            columns = ("features", *_INPUT_COLUMNS) if self.predictor.reads_features else _INPUT_COLUMNS
            column = next((name for name in columns if name in source), None)
            if column is None:
                raise ValueError(f"A row needs one of the columns {columns}, but it has {list(source)}.")
            source = source[column]
        return self.predictor.read(source)

    def _forward(self, read: list[Any], **options: Any) -> list[Captions]:
        return self.predictor.predict(read, **options)

    def postprocess(self, captions: Captions) -> Captions:
        return captions

    def save_pretrained(self, save_directory: str | Path, **kwargs: Any) -> None:
        self.predictor.save(save_directory, **kwargs)

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Uploads the whole model folder. Takes `private`, `revision`, `token`, `commit_message` and `create_pr`."""
        return self.predictor.push(repo_id, **options)


def _is_stream(inputs: Any) -> bool:
    """Generators, and the data sets and columns of `datasets` and torch. An open file is one input."""
    if hasattr(inputs, "read") or isinstance(inputs, Mapping):
        return False
    from_datasets = type(inputs).__module__.startswith("datasets.")
    return from_datasets or isinstance(inputs, Iterator | torch.utils.data.Dataset)

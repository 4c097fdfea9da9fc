"""Caption scores for any `transformers.Trainer`, and for Hugging Face `evaluate`."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from caption_common.atomic import write_file
from caption_metrics.meteor import MeteorError, require_meteor
from caption_metrics.metrics import METRICS, WITHOUT_JAVA, parse_metrics
from caption_metrics.references import DocumentFrequencies
from caption_metrics.scoring import score
from caption_metrics.tokenizers import check_tokenizer

_logger = logging.getLogger(__name__)


def make_compute_metrics(
    processor: Any,
    references: Sequence[Sequence[str]] | None = None,
    metrics: str | Iterable[str] = WITHOUT_JAVA,
    *,
    tokenizer: str = "auto",
    document_frequencies: DocumentFrequencies | str | os.PathLike[str] | None = None,
) -> Callable[[Any], dict[str, float]]:
    """A `compute_metrics` for a trainer whose predictions are generated token ids, or text as ours give.

    Args:
        processor: The model's tokenizer or processor: anything with `batch_decode`.
        references: The raw captions of each evaluation item, in order. By default the labels are decoded.
        metrics, tokenizer, document_frequencies: As for `score`. If Java fails during a run, METEOR is NaN.

    Example:
        >>> Seq2SeqTrainer(model, args, compute_metrics=make_compute_metrics(processor, references))
    """
    names = parse_metrics(metrics)
    if tokenizer != "auto":
        check_tokenizer(tokenizer)
    if "meteor" in names:
        require_meteor()
    if document_frequencies is not None and not isinstance(document_frequencies, DocumentFrequencies):
        document_frequencies = DocumentFrequencies.load(document_frequencies)

    def compute_metrics(output: Any) -> dict[str, float]:
        if isinstance(output.predictions, list) and all(isinstance(text, str) for text in output.predictions):
            captions, groups = output.predictions, output.label_ids if references is None else references
        else:
            captions = _decode(processor, _token_ids(output.predictions, "predictions", (2,)))
            groups = _decode_labels(processor, output.label_ids) if references is None else references
        score_with = partial(score, captions, groups, tokenizer=tokenizer, document_frequencies=document_frequencies)
        try:
            result = score_with(names)
        except MeteorError as error:
            _logger.warning("METEOR is NaN this time: %s.", error)
            others = [name for name in names if name != "meteor"]
            result = (score_with(others) if others else {}) | {"meteor": math.nan}
        # Loggers take numbers only.
        return {name: value for name, value in result.items() if isinstance(value, float)}

    return compute_metrics


def _token_ids(values: Any, name: str, dimensions: tuple[int, ...]) -> np.ndarray:
    ids = np.asarray(values[0] if isinstance(values, tuple) else values)
    if ids.dtype.kind not in "iu" or ids.ndim not in dimensions:
        remedy = "pass references" if name == "labels" else "generate captions, as with predict_with_generate=True"
        raise ValueError(f"{name} must be token ids, not {ids.dtype} of shape {ids.shape}: {remedy}")
    return ids


def _decode(processor: Any, ids: np.ndarray) -> list[str]:
    # Trainers pad with -100.
    return processor.batch_decode([row[row >= 0].tolist() for row in ids], skip_special_tokens=True)


def _decode_labels(processor: Any, labels: Any) -> list[list[str]]:
    """Labels are (items, length), or (items, references, length) with rows of padding where an item has fewer."""
    ids = _token_ids(labels, "labels", (2, 3))
    return [[text for text in _decode(processor, np.atleast_2d(rows)) if text.strip()] or [""] for rows in ids]


def evaluate_module_path(metric: str) -> str:
    """What to pass to `evaluate.load` for "bleu", "rouge_l", "cider_d" or "meteor". It needs no network.

    Example:
        >>> evaluate.load(evaluate_module_path("cider_d")).compute(predictions=predictions, references=references)
    """
    if metric not in METRICS:
        raise ValueError(f"there is no evaluate module {metric!r}: choose from {', '.join(METRICS)}")
    from evaluate.config import HF_MODULES_CACHE

    # `evaluate` takes the first metric in a script, so each needs its own. Loading writes into this cache anyway.
    script = Path(HF_MODULES_CACHE, "captioner-scripts", f"{metric}.py")
    write_file(script, f"from caption_metrics.evaluate_modules import MODULES\n\nModule = MODULES[{metric!r}]\n")
    return str(script)

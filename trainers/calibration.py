"""Fits a model's confidence to how good its validation captions are."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device

from caption_metrics import DocumentFrequencies, score
from modeling_captioning.confidence import Calibration, Signs, Spread, mean_vectors
from modeling_captioning.memory import CAPTIONING_ADVICE, BatchLimit
from trainers.adapters.base import Adapter, Tensors
from trainers.adapters.captioner import CaptionerAdapter
from trainers.adapters.rows import Rows
from trainers.validation import FEW_INPUTS

TRAINING_INPUTS, _VALIDATION_INPUTS, _BATCH = 512, 300, 16


class Trial(NamedTuple):
    """A model's captions of inputs that it has not learnt from."""

    signs: Signs
    captions: list[str]
    references: list[list[str]]


def has_confidence(adapter: Adapter) -> bool:
    return isinstance(adapter, CaptionerAdapter)


def calibrate(adapter: Any, train: Rows, validation: Rows, tokenizer: str) -> None:
    spread = spread_of(adapter, train)
    fit_calibration(adapter, spread, [try_out(adapter, spread, validation)], tokenizer, train.dataset["captions"][:])


def spread_of(adapter: Adapter, train: Rows) -> Spread:
    return Spread.of(torch.cat(in_batches(adapter, train, _evenly(len(train), TRAINING_INPUTS), mean_vectors)))


def try_out(adapter: Any, spread: Spread, rows: Rows) -> Trial:
    def run(inputs: Tensors) -> tuple[Signs, list[str]]:
        words = adapter.model.generate(**inputs, num_return_sequences=1, return_dict_in_generate=False)[:, 1:]
        return spread.signs(adapter.model, inputs, words[:, None]), adapter.processor.texts(words)

    chosen = _evenly(len(rows), _VALIDATION_INPUTS)
    signs, captions = zip(*in_batches(adapter, rows, chosen, run), strict=True)
    return Trial(_joined(signs), [text for part in captions for text in part], [rows.captions[row] for row in chosen])


def fit_calibration(
    adapter: Any, spread: Spread, trials: Sequence[Trial], tokenizer: str, training: list[list[str]]
) -> None:
    captions = [text for trial in trials for text in trial.captions]
    references = [own for trial in trials for own in trial.references]
    documents = [own for own in training if own] if len(captions) < FEW_INPUTS else None
    frequencies = DocumentFrequencies.from_references(documents, tokenizer) if documents else None
    scores = score(
        captions, references, "cider_d", tokenizer=tokenizer, document_frequencies=frequencies, per_item=True
    )
    signs, cider = _joined([trial.signs for trial in trials]), torch.tensor(scores["per_item"]["cider_d"])
    adapter.model.attach_calibration(Calibration.fit(spread, signs, cider))


@torch.no_grad()
def in_batches(adapter: Adapter, rows: Rows, chosen: Sequence[int], work: Callable[[Tensors], Any]) -> list[Any]:
    """What `work` gives for each batch of the chosen rows' features."""

    def run(part: Sequence[int]) -> Any:
        return work(adapter.for_validation(send_to_device(rows.inputs(part), adapter.model.device), None)[0])

    adapter.model.eval()
    return BatchLimit("Captioning", CAPTIONING_ADVICE, size=_BATCH).map(run, chosen)


def _evenly(count: int, most: int) -> list[int]:
    return torch.linspace(0, count - 1, min(count, most)).round().long().tolist()


def _joined(parts: Sequence[Signs]) -> Signs:
    return Signs(*(torch.cat(sign).flatten() for sign in zip(*parts, strict=True)))

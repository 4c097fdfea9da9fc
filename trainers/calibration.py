"""Fits a model's confidence to how good its validation captions are.

A confidence rises with the caption's mean CIDEr-D against 32 of the model's samples, or 8 for a language model, along a
logistic curve that is fitted on up to 300 unseen inputs. With 200 or more it is a `probability`: the chance of a
CIDEr-D of 50 or more and no wrong fact. It falls, to 0.4 of that at the least, for an input whose feature is more
unusual than 98% of the validation inputs'. An ensemble, and a model that is asked in another way than it was trained,
give a `ranking`.
"""

import math
from collections.abc import Callable, Sequence, Sized
from typing import Any, NamedTuple

import torch
from scipy.special import stdtrit
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss

from caption_metrics import DocumentFrequencies, Facts, score
from dataset_scripts.schema import facts_of
from modeling_captioning.confidence import GOOD_CIDER, USUAL_SLOPE, Calibration, Signals, Spread
from modeling_captioning.decoding import Tensors
from modeling_captioning.model_folder import CALIBRATION_NAME
from trainers.rows import Rows, evenly, in_batches, vectors_of
from trainers.validation import FEW_INPUTS

_MOST_TRIED = 300
_UNUSUAL_SHARE = 0.02
_FEWEST_TO_JUDGE = 8
_LEAST_SLOPE = 0.2


class Trial(NamedTuple):
    """A model's captions of inputs that it has not learnt from."""

    signals: Signals
    captions: list[str]
    rows: Sequence[int]


def calibrate(train: Rows, validation: Rows, tokenizer: str) -> None:
    """At the end of training, on as many inputs as the model's speed allows."""
    model, spread = train.model, spread_of(train)
    trial = try_out(spread, validation, model.calibration_inputs[1])
    facts, training = facts_of(validation.dataset, train.dataset), train.dataset["captions"][:]
    calibration = fit_calibration(spread, trial, validation.captions, facts, tokenizer, training)
    model.attach(CALIBRATION_NAME, calibration.to_bytes())


def spread_of(train: Rows) -> Spread:
    return Spread.of(vectors_of(train, evenly(len(train), train.model.calibration_inputs[0])))


def try_out(spread: Spread, rows: Rows, most: int = _MOST_TRIED) -> Trial:
    """Captions up to `most` of the rows, spread evenly over them."""
    model = rows.model

    def run(inputs: Tensors) -> tuple[Signals, list[str]]:
        written = model.write(inputs, num_return_sequences=1)
        signals = spread.signals(model.agreement(inputs, written), model.vectors(inputs))
        return signals, [captions[0].text for captions in written]

    chosen = evenly(len(rows), most)
    signals, captions = zip(*in_batches(rows, chosen, run, model.confidence_batch_size), strict=True)
    joined = Signals(*(torch.cat(parts).flatten() for parts in zip(*signals, strict=True)))
    return Trial(joined, [text for part in captions for text in part], chosen)


def signals_without_samples(spread: Spread, rows: Rows) -> Signals:
    """How usual each row is, which needs no decoding. Its agreement is NaN."""
    vectors = vectors_of(rows)
    return Signals(*(signal.flatten() for signal in spread.signals(torch.tensor(torch.nan), vectors)))


def fit_calibration(
    spread: Spread, trial: Trial, references: list[list[str]], facts: Facts, tokenizer: str, training: list[list[str]]
) -> Calibration:
    """`references` and `facts` are of the rows that the trial chose from. `training` holds each training input's."""
    documents = list(filter(None, training)) if len(trial.captions) < FEW_INPUTS else None
    frequencies = DocumentFrequencies.from_references(documents, tokenizer) if documents else None
    options: dict[str, Any] = {"tokenizer": tokenizer, "document_frequencies": frequencies, "per_item": True}
    cider = score(trial.captions, [references[row] for row in trial.rows], "cider_d", **options)["per_item"]["cider_d"]
    return calibration_for(spread, trial.signals, are_good(cider, facts.wrong(trial.captions, trial.rows)))


def are_good(cider: Sequence[float], wrong_facts: Sequence[Sized]) -> Tensor:
    """A title with the wrong colour can share all its other words with the true one."""
    return torch.tensor([value >= GOOD_CIDER and not wrong for value, wrong in zip(cider, wrong_facts, strict=True)])


def calibration_for(spread: Spread, signals: Signals, is_good: Tensor) -> Calibration:
    """Takes the signals of each validation caption, and whether it is good."""
    is_sampled = not signals.agreement.isnan().any()
    line = _logistic_line(signals.agreement, is_good) if is_sampled else torch.tensor([USUAL_SLOPE, 0.0])
    least_usual = torch.stack([_least_usual(signal) for signal in (signals.explained, signals.nearness)])
    return Calibration(spread.mean, spread.directions, line, least_usual, torch.tensor(len(is_good)))


def _least_usual(values: Tensor) -> Tensor:
    """What nearly all inputs of this kind reach. The least of a few would call many ordinary pictures unusual."""
    if len(values) >= FEW_INPUTS:
        return values.quantile(_UNUSUAL_SHARE)
    if len(values) < _FEWEST_TO_JUDGE:
        return torch.tensor(0.0)
    logs = values.clamp(min=1e-9).log()
    # Student's prediction bound, which is the more lenient the fewer the inputs.
    deviations = stdtrit(len(logs) - 1, _UNUSUAL_SHARE) * math.sqrt(1 + 1 / len(logs))
    return (logs.mean() + float(deviations) * logs.std()).exp()


def _logistic_line(values: Tensor, outcomes: Tensor) -> Tensor:
    """With few inputs the slope stays near the usual one, and it never turns the ranking round."""

    def slope(line: Tensor) -> Tensor:
        return _LEAST_SLOPE + functional.softplus(line[0])

    def loss(line: Tensor, targets: Tensor) -> Tensor:
        value = log_loss(slope(line) * values.double() + line[1], targets, reduction="sum")
        return value + (slope(line) - USUAL_SLOPE) ** 2 / 2

    line = _platt_scaling(loss, outcomes, iterations=100)
    return torch.stack([slope(line), line[1]]).float()


def object_calibration(logits: Tensor, present: Tensor) -> Tensor:
    """The slope and offset that turn MLAIC's ranking scores into probabilities."""
    return _platt_scaling(lambda line, targets: log_loss(line[0] * logits.double() + line[1], targets), present, 50)


@torch.enable_grad()
def _platt_scaling(loss: Callable[[Tensor, Tensor], Tensor], outcomes: Tensor, iterations: int) -> Tensor:
    """Minimises `loss(line, targets)`. Soft targets keep the slope finite when the scores separate the outcomes."""
    line = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    targets = torch.where(outcomes, 1 - 1 / (outcomes.sum() + 2), 1 / ((~outcomes).sum() + 2)).double()
    optimizer = torch.optim.LBFGS([line], max_iter=iterations, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        (value := loss(line, targets)).backward()
        return value

    optimizer.step(closure)
    return line.detach()

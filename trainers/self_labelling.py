"""Captions for inputs that have none: borrowed from inputs with the same labels, or the model's own surest."""

import math
import re
from collections import defaultdict
from itertools import pairwise
from statistics import mean
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn import functional

from caption_metrics import DocumentFrequencies, score
from dataset_scripts.schema import without_model_captions
from modeling_captioning.confidence import mean_cider
from modeling_captioning.decoding import Tensors
from modeling_captioning.modeling_base import Captioner
from trainers.likely_words import Labels, label_names
from trainers.rows import Rows, in_batches, padded, vectors_of
from trainers.text_bridge import TextBridge, bridge_of

# Chosen on validation data of Flickr8k and UCM. Beams are too much alike to choose among.
_SAMPLING = {"do_sample": True, "num_beams": 1, "consensus_samples": 0, "temperature": 0.7, "top_k": 20}
_SAMPLES = 48
_CAPTIONS_KEPT = 3
_INPUTS_KEPT = 0.9
_NEIGHBOURS = 3
_NEIGHBOUR_WEIGHT = 0.1
_TRIED_INPUTS = 200

Labelled = tuple[float, list[str]]  # How sure the model is of an input, and its captions.


_BORROWED = 3
_LEAST_AGREEMENT = 50  # CIDEr-D between the captions of two inputs with the same labels.


def label_surest(model: Captioner, inputs: Dataset, captioned: Dataset) -> tuple[list[int], list[list[str]]]:
    """The rows of `inputs` that are fit to learn from, and their captions. The model has learnt `captioned`."""
    found = _by_their_labels(model, inputs, captioned)
    if others := [row for row in range(len(inputs)) if row not in found]:
        rows, captions = _by_the_model(model, inputs.select(others), captioned)
        found |= {others[row]: texts for row, texts in zip(rows, captions, strict=True)}
    return sorted(found), [found[row] for row in sorted(found)]


def _by_their_labels(model: Captioner, inputs: Dataset, captioned: Dataset) -> dict[int, list[str]]:
    if not any(labels := label_names(inputs)):
        return {}
    people = captioned.select([row for row, texts in enumerate(captioned["captions"][:]) if texts])
    lenders = Lenders(label_names(people), people["captions"][:], vectors_of(Rows(people, model)))
    borrowed = map(lenders.captions_for, labels, vectors_of(Rows(inputs, model)))
    return {row: captions for row, captions in enumerate(borrowed) if captions}


def _by_the_model(model: Captioner, inputs: Dataset, captioned: Dataset) -> tuple[list[int], list[list[str]]]:
    """Those that it is surest of."""
    bridge = bridge_of(model)

    def best_beams(batch: Tensors) -> list[Labelled]:
        written = model.write(batch, num_return_sequences=1, return_scores=True)
        return [(best.score, [best.text] if best.text.strip() else []) for (best,) in written]

    label = best_beams if bridge is None else BestOfSamples(model, bridge, captioned)
    torch.manual_seed(0)  # Every process, and a resumed run, must draw the same samples.
    found = [one for part in in_batches(Rows(inputs, model), range(len(inputs)), label) for one in part]
    surest = sorted(range(len(found)), key=lambda row: -found[row][0])[: round(_INPUTS_KEPT * len(found))]
    kept = [row for row in sorted(surest) if found[row][1]]
    return kept, [found[row][1] for row in kept]


class BestOfSamples:
    """A model learns little from the captions that it would write anyway, so two judges choose among its samples.

    The text bridge knows everyday photos. The captions of the nearest captioned inputs know the user's own kind of
    picture, but count only as far as they foretell each other.
    """

    def __init__(self, model: Any, bridge: TextBridge, captioned: Dataset) -> None:
        self._model, self._bridge = model, bridge
        by_people = [row for row, texts in enumerate(captioned["captions"][:]) if texts]
        rows = Rows(without_model_captions(captioned).select(by_people), model)
        features = model.vectors(rows.inputs(range(len(rows))))
        self._captioned_centre = features.mean(0)
        self._captions = list(map(model.processor.token_ids, rows.captions))
        self._directions = functional.normalize(features - self._captioned_centre)
        self._centre = model.standardizer.mean.float().cpu()
        self._frequencies = model.ngram_frequencies()
        tried = range(0, len(rows), math.ceil(len(rows) / _TRIED_INPUTS))
        foretold = torch.cat([self._agreement(self._captions[row], features[row], skipped=1) for row in tried])
        self._weight = _NEIGHBOUR_WEIGHT * float(foretold.mean().clamp(max=1)) ** 2

    def __call__(self, batch: Tensors) -> list[Labelled]:
        drawn, found = self._model.write(batch, **_SAMPLING, num_return_sequences=_SAMPLES), []
        for feature, samples in zip(self._model.vectors(batch), drawn, strict=True):
            texts = list(dict.fromkeys(sample.text for sample in samples if sample.ended and sample.text.strip()))
            found.append(self._best(feature, texts) if texts else (-torch.inf, []))
        return found

    def _best(self, feature: Tensor, texts: list[str]) -> Labelled:
        samples = self._model.processor.token_ids(texts)
        expected = self._bridge.expected([[tokens] for tokens in samples])
        match = torch.cosine_similarity(expected - self._centre, (feature - self._centre)[None])
        best = (match + self._weight * self._agreement(samples, feature)).topk(min(_CAPTIONS_KEPT, len(texts)))
        return float(best.values[0]), [texts[place] for place in best.indices.tolist()]

    def _agreement(self, captions: list[list[int]], feature: Tensor, skipped: int = 0) -> Tensor:
        """Unscaled CIDEr-D against the captions of the nearest inputs. A captioned input must skip itself."""
        nearest = (self._directions @ (feature - self._captioned_centre)).argsort(descending=True)[skipped:][
            :_NEIGHBOURS
        ]
        references = [caption for row in nearest.tolist() for caption in self._captions[row]] or [[]]
        tokens = padded([captions + references])[0]
        return mean_cider(tokens[: len(captions)], tokens[len(captions) :], self._frequencies)


class Lenders:
    """The captioned inputs that have labels. `vectors` are their features."""

    def __init__(self, labels: list[Labels], captions: list[list[str]], vectors: Tensor) -> None:
        self._captions, self._centre = captions, vectors.mean(0)
        self._directions = functional.normalize(vectors - self._centre)
        self._rows: dict[Labels, list[int]] = defaultdict(list)
        self._frames: list[tuple[str, str]] = []  # What stands before and after a label, in a caption that names it.
        for row, own in enumerate(labels):
            self._rows[own].append(row)
            for caption in captions[row] if len(own) == 1 else ():
                if len(parts := re.split(rf"(?i)\b{re.escape(min(own))}s?\b", caption)) == 2:
                    self._frames.append((parts[0], parts[1]))
        # The shortest say the least that could be wrong of another class.
        self._frames = sorted(set(self._frames), key=lambda frame: (len("".join(frame)), frame))[:_BORROWED]
        self._rows.pop(frozenset(), None)
        self._is_telling = self._agreement() >= _LEAST_AGREEMENT

    def _agreement(self) -> float:
        """Tags such as `dog` say too little of a caption for one picture's to serve another."""
        pairs = [pair for rows in self._rows.values() for pair in pairwise(rows)]
        if not pairs:
            return _LEAST_AGREEMENT
        frequencies = DocumentFrequencies.from_references(self._captions)
        texts, references = [self._captions[one][0] for one, _ in pairs], [self._captions[other] for _, other in pairs]
        return mean(
            score(texts, references, "cider_d", document_frequencies=frequencies, per_item=True)["per_item"]["cider_d"]
        )

    def captions_for(self, labels: Labels, vector: Tensor) -> list[str]:
        """Those of the nearest inputs with the same labels; for a class that has none, its name in others' captions."""
        if not self._is_telling:
            return []
        if rows := self._rows.get(labels):
            nearest = (self._directions[rows] @ (vector - self._centre)).argsort(descending=True).tolist()
            return [caption for place in nearest for caption in self._captions[rows[place]]][:_BORROWED]
        return [_named(before, min(labels), after) for before, after in self._frames] if len(labels) == 1 else []


def _named(before: str, name: str, after: str) -> str:
    article = r"\1n " if name[:1].lower() in "aeiou" else r"\1 "
    return re.sub(r"\b([Aa])n? \Z", article, before) + name + after

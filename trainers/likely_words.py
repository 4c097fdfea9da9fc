"""Finds the words that a model's classifier is to know, and which inputs have them, in captions, labels and columns.

The classifier knows the 500 commonest words of the captions, object labels and columns of facts. It is fitted anew in
each fold, on up to 5,000 inputs, and needs a frozen backbone and an XE stage. A word's logit is a fitted sum of its
nearness to the picture in SigLIP's space, a ridge regression on the training pictures, and its frequency. The decoder
is told in three ways:

- A language model reads about six words in its prompt. In training those are the words that the classifier would give
  had it not seen that caption, so the decoder learns how far to trust them. A form gets none, since the model would
  write the names that it knows in place of those on a label.
- A gate adds half of log p(word | picture) / p(word) to a word's first token, until the caption has it. A language
  model on varied prose gets no gate, since it has better words than the user's few.
- For titles, `likely_word_bonus` times p(word | picture) - p(word) is added to the score of each beam that has the
  word.
"""

import math
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, Self

import torch
from datasets import Dataset
from torch import Tensor

from caption_common.progress import progress_bar
from dataset_scripts.schema import ATTRIBUTES, attribute_names
from dataset_scripts.word_vectors import word_vectors
from modeling_captioning.likely_words import PROMPT_TOKENS, LikelyWords
from modeling_captioning.modeling_base import Captioner
from modeling_captioning.processing_captioning import padded_ids
from modeling_captioning.words import split_words, word_spans
from trainers.rows import Rows
from trainers.word_classifier import fit_classifier

MOST_WORDS = 500
MOST_INPUTS = 5000
_ROWS_AT_ONCE = 256

Labels = frozenset[str]


def label_names(rows: Dataset) -> list[Labels]:
    """As a caption would spell them."""
    if "objects" not in rows.column_names:
        return [frozenset()] * len(rows)
    names = [" ".join(re.split(r"[\s_]+", name)).strip() for name in rows.features["objects"].feature.names]
    return [frozenset(names[number] for number in numbers or ()) for numbers in rows["objects"][:]]


class Telling(NamedTuple):
    """How a decoder is told its likely words."""

    in_prompt: bool
    gate_weight: float


class Example(NamedTuple):
    """What is known of one input's words."""

    captions: Sequence[str]
    labels: dict[str, str]  # The text of its object labels, and of each column that captions name.

    def shares(self) -> dict[str, float]:
        """Of its captions that have each word. The words of a label are certain."""
        counts = Counter(word for caption in self.captions for word in set(split_words(caption)))
        labelled = (word for text in self.labels.values() for word in split_words(text))
        return {word: count / len(self.captions) for word, count in counts.items()} | dict.fromkeys(labelled, 1.0)


Labelled = dict[str, tuple[Tensor, Example]]


def examples_in(rows: Dataset, captions: Sequence[Sequence[str]]) -> list[Example]:
    columns = rows[ATTRIBUTES][:] if attribute_names(rows) else [None] * len(rows)
    examples = []
    for texts, cells, objects in zip(captions, columns, label_names(rows), strict=True):
        # No column has an empty name.
        labels = {**(cells or {}), "": ", ".join(sorted(objects))}
        examples.append(Example(texts, {name: text for name, text in labels.items() if text}))
    return examples


@dataclass
class WordLessons:
    """What a run knows beyond a training's own rows. With these, each training fits the model's classifier anew.

    Attributes:
        vectors: The run's commonest words, each with its place in the text tower if there is one.
        labelled: The pooled feature and the labels of each input that has no caption, by its file.
    """

    vectors: dict[str, Tensor | None]
    labelled: Labelled
    telling: Telling

    @classmethod
    def of(cls, examples: Iterable[Example], text_tower: str | None, labelled: Labelled, telling: Telling) -> Self:
        counts: Counter[str] = Counter()
        for example in chain(examples, (example for _, example in labelled.values())):
            counts.update(example.shares())
        words = sorted(counts, key=lambda word: (-counts[word], word))[:MOST_WORDS]
        vectors = word_vectors(text_tower, words) if text_tower and words else [None] * len(words)
        return cls(dict(zip(words, vectors, strict=True)), labelled, telling)

    def teach(self, rows: Rows) -> None:
        """Fits the classifier of the rows' model, and gives each row the evidence that it would have had unseen."""
        chosen = range(0, len(rows), math.ceil(len(rows) / MOST_INPUTS))
        examples = examples_in(rows.dataset.select(chosen), [rows.with_slots[row] for row in chosen])
        files, pooled = [rows.files[row] for row in chosen], word_features_of(rows, chosen)
        words, left_out = self.fit(files, pooled, examples, rows.processor) or (None, None)
        rows.model.attach_likely_words(None if words is None else words.to_bytes())
        if words is not None and left_out is not None and words.are_in_prompt:
            if len(chosen) < len(rows):  # The classifier has not met the others, so its own evidence of those is fair.
                pooled = word_features_of(rows, range(len(rows)))
            rows.word_evidence = words.evidence(pooled)
            rows.word_evidence[list(chosen)] = left_out

    def fit(
        self, files: Sequence[str], pooled: Tensor, examples: list[Example], processor: Any
    ) -> tuple[LikelyWords, Tensor] | None:
        """The classifier, and the evidence that it would have of each input had that been left out.

        Only words that these inputs have are listed, so that a fold knows nothing of its validation captions.
        """
        pooled, examples = self._with_labelled(files, pooled, examples)
        shares = [example.shares() for example in examples]
        present = set().union(*shares)
        if not (words := [word for word in self.vectors if word in present]):
            return None
        vectors = [vector for word in words if (vector := self.vectors[word]) is not None]
        fitted = fit_classifier(
            pooled,
            torch.tensor([[own.get(word, 0.0) for word in words] for own in shares]),
            _known_words(examples, words),
            torch.stack(vectors) if vectors else None,
        )._asdict()
        evidence = fitted.pop("left_out_evidence")[: len(files)]
        texts = [text for example in examples for text in (*example.captions, *example.labels.values())]
        typed, tokens = _spellings(texts, words, processor)
        if not self.telling.in_prompt:
            tokens["spellings"] = torch.zeros(0, 0, dtype=torch.long)
        return LikelyWords(typed, **fitted, **tokens, gate_weight=torch.tensor(self.telling.gate_weight)), evidence

    def _with_labelled(
        self, files: Sequence[str], pooled: Tensor, examples: list[Example]
    ) -> tuple[Tensor, list[Example]]:
        """One that the model has since captioned is among the rows already, but without its labels."""
        examples = [
            example._replace(labels=self.labelled[file][1].labels) if file in self.labelled else example
            for file, example in zip(files, examples, strict=True)
        ]
        others = [self.labelled[file] for file in sorted(self.labelled.keys() - set(files))]
        return torch.cat([pooled, *(vector[None] for vector, _ in others)]), examples + [one for _, one in others]


@torch.no_grad()
def word_features_of(rows: Rows, chosen: Sequence[int]) -> Tensor:
    """(rows, channels), on the CPU: what the classifier reads."""
    if rows.decodes_media:
        return word_features_in([rows.files[row] for row in chosen], rows.model)
    parts = (chosen[start : start + _ROWS_AT_ONCE] for start in range(0, len(chosen), _ROWS_AT_ONCE))
    return torch.cat([rows.model.word_features(rows.inputs(part)) for part in parts])


@torch.no_grad()
def word_features_in(files: Sequence[str], model: Captioner) -> Tensor:
    """A word tower runs alone, since the model's other features would take five times as long."""
    if model.word_tower is None:
        rows = Rows(Dataset.from_dict({"file": files, "captions": [[]] * len(files)}), model)
        return word_features_of(rows, range(len(rows)))
    shown = progress_bar(files, desc="Looking for likely words", unit="file", delay=5, disable=None)
    return torch.cat([model.look_for_words([model.read(file)]).cpu() for file in shown])


def _known_words(examples: list[Example], words: list[str]) -> Tensor:
    """(inputs, words). A caption tells of every word. A colour tells only that the input has no other colour."""
    of_column: dict[str, set[str]] = defaultdict(set)
    for example in examples:
        for name, text in example.labels.items():
            of_column[name].update(split_words(text))
    is_of_column = {name: torch.tensor([word in own for word in words]) for name, own in of_column.items()}
    is_known = torch.zeros(len(examples), len(words), dtype=torch.bool)
    for row, example in enumerate(examples):
        is_known[row] = bool(example.captions)
        for name in example.labels:
            is_known[row] |= is_of_column[name]
    return is_known


def _spellings(texts: list[str], words: list[str], processor: Any) -> tuple[list[str], dict]:
    """Each word as it is most often typed, and the tensors of a `LikelyWords` that link words to tokens."""
    number_of = {word: number for number, word in enumerate(words)}
    typed: list[Counter[str]] = [Counter() for _ in words]
    begun: dict[int, Counter[int | None]] = defaultdict(Counter)  # The words that a token begins; None for no word.
    for text, repeats in Counter(texts).items():
        tokens = processor.tokens_with_ends(text)
        word_at = {}
        for word, (start, end) in zip(split_words(text), word_spans(text), strict=True):
            if word in number_of:
                typed[number_of[word]][text[start:end]] += repeats
                word_at[bisect_right(tokens, start, key=itemgetter(1))] = number_of[word]
        for place, (token, _) in enumerate(tokens):
            begun[token][word_at.get(place)] += repeats
    spelt = [counts.most_common(1)[0][0] for counts in typed]
    begun.pop(processor.tokenizer.unk_token_id, None)
    usual = {token: begun[token].most_common(1)[0][0] for token in sorted(begun)}
    first = {token: number for token, number in usual.items() if number is not None}
    listed = [tokens[:PROMPT_TOKENS] for tokens in processor.token_ids([f"{word}," for word in spelt])]
    return spelt, {
        "spellings": padded_ids(listed),
        "first_tokens": torch.tensor(list(first), dtype=torch.long),
        "word_of_first_token": torch.tensor(list(first.values()), dtype=torch.long),
    }

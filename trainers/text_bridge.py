"""Learns from sentences that have no pictures, each with a made-up feature: offset + bag @ matrix + noise.

A bag sums the words' directions in the backbone's text tower. The rest is fitted on some hundreds of real pictures, so
a decoder that learns from such features also reads real ones.

The bridge adds up a sentence's words in SigLIP's text tower, with more weight on rare ones, and maps the sum to a
picture's feature by a ridge regression. It adds noise as large as that regression's errors, as CapDec (Nukrai, Mokady
and Globerson, 2022) does. It sees no word order, so it cannot teach who does what to whom. With a SigLIP `--backbone`
of your own, it is fitted on the data, and needs 200 pictures. Sentences whose ids are in `--data` are left out.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import safetensors.torch
import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.nn import functional

from dataset_scripts.selection import keep_inputs
from dataset_scripts.word_vectors import word_vectors
from modeling_captioning.decoding import Tensors
from modeling_captioning.model_folder import BRIDGE_NAME, stored_tensors
from modeling_captioning.modeling_base import Captioner
from trainers.cross_entropy import CaptionTrainer
from trainers.rows import Rows, labels_of

BRIDGE_VERSION = 1
FEWEST_PICTURES, MOST_PICTURES = 200, 4000
# Chosen on COCO, by how well held-out photos find their own captions among all the others.
_RIDGE, _EVEN_NOISE = 1.5, 3.0

Tokens = Sequence[Sequence[Sequence[int]]]  # Each input's captions, as tokens.


@dataclass(frozen=True)
class TextBridge:
    centre: Tensor  # (channels,): what all the text tower's word vectors share
    directions: Tensor  # (vocabulary, channels): each word's vector less the centre, of length 1
    weights: Tensor  # (vocabulary,): higher for rarer words, and 0 for special tokens
    offset: Tensor  # (channels,)
    matrix: Tensor  # (channels, channels)
    noise: Tensor  # (channels, channels): turns white noise into what real features add to the expected ones

    @classmethod
    def fit(cls, word_vectors: Tensor, is_word: Tensor, texts: Tokens, captions: Tokens, features: Tensor) -> Self:
        """`captions` are those of the pictures that have `features`. `texts` say how rare each word is."""
        centre = word_vectors[is_word].mean(0)
        inputs = Counter(token for own in [*texts, *captions] for token in {t for caption in own for t in caption})
        counts = torch.tensor([inputs[token] + 1 for token in range(len(word_vectors))])
        weights = ((len(texts) + len(captions) + 2) / counts).log().sqrt() * is_word
        identity = torch.eye(len(centre))
        plain = cls(centre, functional.normalize(word_vectors - centre), weights, 0 * centre, identity, identity)
        return replace(plain, **_regression(plain.expected(captions).double(), features.double()))

    def expected(self, labels: Tokens) -> Tensor:
        """(inputs, channels). A word counts once for each of the input's captions that has it."""
        rows = [[token for caption in own for token in dict.fromkeys(caption)] for own in labels]
        tokens = torch.tensor([token for row in rows for token in row], dtype=torch.long)
        starts = torch.tensor([0, *map(len, rows[:-1])]).cumsum(0)
        bags = functional.embedding_bag(
            tokens, self.directions, starts, mode="sum", per_sample_weights=self.weights[tokens]
        )
        return self.offset + functional.normalize(bags) @ self.matrix

    def with_new_words(self, word_vectors: Tensor) -> Self:
        """A new word is as rare as the rarest."""
        directions = torch.cat([self.directions, functional.normalize(word_vectors - self.centre)])
        weights = torch.cat([self.weights, self.weights.max().expand(len(word_vectors))])
        return replace(self, directions=directions, weights=weights)

    def of_tokens(self, rows: Sequence[int]) -> Self:
        """For a vocabulary whose tokens mean what these did."""
        return replace(self, directions=self.directions[list(rows)], weights=self.weights[list(rows)])

    def to_bytes(self) -> bytes:
        """In few bits, since the bundled model carries one."""
        parts = {entry.name: getattr(self, entry.name).half().contiguous() for entry in fields(self)}
        parts["directions"] = (127 * functional.normalize(self.directions, p=torch.inf)).round().to(torch.int8)
        return safetensors.torch.save({"version": torch.tensor(BRIDGE_VERSION), **parts})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        with stored_tensors(content, "text bridge", BRIDGE_VERSION) as stored:
            parts = {entry.name: stored[entry.name].float() for entry in fields(cls)}
        return cls(**parts | {"directions": functional.normalize(parts["directions"])})


def _regression(bags: Tensor, features: Tensor) -> dict[str, Tensor]:
    """Ridge regression that leans to a multiple of the identity, since words and pictures share one space."""
    x, y = bags - bags.mean(0), features - features.mean(0)  # (pictures, channels)
    identity = torch.eye(x.shape[1], dtype=x.dtype)
    scale = (x * y).sum() / (x * x).sum()
    solver = torch.linalg.solve(x.T @ x + _RIDGE * identity, x.T)  # (channels, pictures)
    matrix = scale * identity + solver @ (y - scale * x)
    # Each picture's error as if it had been left out. The errors of the fit itself would be too small.
    errors = (y - x @ matrix) / (1 - (x * solver.T).sum(1, keepdim=True))
    covariance = errors.T @ errors / len(errors)
    # Real pictures stray from their words in ways that are not Gaussian, so a decoder must trust them less than this.
    covariance += _EVEN_NOISE * covariance.diagonal().mean() * identity
    noise = torch.linalg.cholesky(covariance).T
    parts = {"offset": features.mean(0) - bags.mean(0) @ matrix, "matrix": matrix, "noise": noise}
    return {name: part.float() for name, part in parts.items()}


def bridge_of(model: Captioner) -> TextBridge | None:
    return TextBridge.from_bytes(model.files[BRIDGE_NAME]) if BRIDGE_NAME in model.files else None


def fit_bridge(model: Captioner, texts: Dataset, pictures: Dataset | None, backbone: str | None) -> None:
    """Gives a model its text bridge, from the text tower of its `backbone` and from captioned `pictures`."""
    config, processor = model.config, model.processor
    if processor.vocabulary_kind != "word" or not (config.has_one_feature and model.has_frozen_features):
        raise ValueError(
            "--texts needs a model that reads one pooled feature of a frozen SigLIP backbone, and writes whole "
            "words. Leave out --model, --backbone, --recipe and --init to start from the bundled model, which does."
        )
    if pictures is None or len(pictures) < FEWEST_PICTURES:
        raise ValueError(
            f"With this backbone, --texts needs {FEWEST_PICTURES} captioned training pictures, to learn how "
            "pictures differ from their words. Leave out --backbone and --init to start from the bundled model."
        )
    rows, tokenizer = Rows(keep_inputs(pictures, MOST_PICTURES, seed=0), model), processor.tokenizer
    features = model.vectors(rows.inputs(range(len(rows))))
    is_word = torch.tensor([token not in tokenizer.all_special_ids for token in range(len(tokenizer))])
    words = tokenizer.convert_ids_to_tokens(is_word.nonzero()[:, 0].tolist())
    vectors = torch.zeros(len(tokenizer), config.feature_size)
    vectors[is_word] = word_vectors(str(backbone or config.backbone_name), words)
    sentences = labels_of(texts["captions"][:], processor)
    model.attach(BRIDGE_NAME, TextBridge.fit(vectors, is_word, sentences, rows.labels, features).to_bytes())
    if not model.has_feature_statistics:
        model.standardizer.fit(features)


class TextRows(Rows):
    """Sentences, each with the feature that the text bridge expects of its picture."""

    def _open_inputs(self) -> None:
        if (bridge := bridge_of(self.model)) is None:
            raise ValueError("Learning from sentences without pictures needs a model with a text bridge.")
        self.bridge, self.decodes_media = bridge, False

    def inputs(self, rows: Sequence[int]) -> Tensors:
        return {"features": self.bridge.expected([self.labels[row] for row in rows])}


class TextTrainer(CaptionTrainer):
    """Takes the rows of `load_texts`, and a model that has a text bridge. It validates on real pictures."""

    objective = "text"
    calibrates = False  # Made-up features say too little of where real ones lie.
    learns_from_inputs = False

    @cached_property
    def _training_rows(self) -> Any:
        return TextRows(self.train_dataset, self.captioner)

    @cached_property
    def _noise(self) -> Tensor:
        return self._training_rows.bridge.noise.to(self.args.device)

    def _batch_loss(self, model: nn.Module, batch: dict[str, Any]) -> Tensor:
        # Drawn here, in the step's own random stream, so that a resumed run draws the same.
        expected = batch["inputs"]["features"]
        features = expected + torch.randn_like(expected) @ self._noise
        return super()._batch_loss(model, {**batch, "inputs": {"features": features}})

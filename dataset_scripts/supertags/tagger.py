"""The supertagger, which is a few pretrained transformer layers and an LSTM; its file; and its accuracy."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from tokenizers import models, normalizers, pre_tokenizers
from torch import nn
from transformers import BertConfig, BertModel

from dataset_scripts.supertags.parses import Parse
from modeling_captioning.words import split_words

_UNKNOWN, _START, _END = 1, 2, 3  # [UNK], [CLS] and [SEP]
WINDOW_WORDS, PIECES_PER_WORD = 48, 4
_BATCH_PIECES = 256

FORMAT, VERSION = "captioner-supertagger", 1

_FUNCTION_WORDS = {"of", "the", "and", "a", "in", "on", "for", "to", "'s"}


class Supertagger(nn.Module):
    def __init__(self, pieces: list[str], tags: list[str], encoder: dict[str, Any], lstm_size: int) -> None:
        super().__init__()
        self.about = {"pieces": pieces, "tags": tags, "encoder": encoder, "lstm_size": lstm_size}
        self.tags = tags
        config = BertConfig(vocab_size=len(pieces), attention_probs_dropout_prob=0.0, **encoder)
        self.encoder = BertModel(config, add_pooling_layer=False)
        self.lstm = nn.LSTM(config.hidden_size, lstm_size, batch_first=True, bidirectional=True)
        self.dropout = nn.Dropout(0.2)
        self.head = nn.Linear(2 * lstm_size, len(tags))
        self._wordpiece = models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="[UNK]")
        self._normalizer, self._splitter = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        self._known_words: dict[str, list[int]] = {}

    @classmethod
    def load(cls, path: Path) -> "Supertagger":
        weights, about = read_weights(path)
        # Building the layers draws random numbers. A seeded run must not depend on whether its tags were cached.
        with torch.random.fork_rng(devices=[]):
            tagger = cls(about["pieces"], about["tags"], about["encoder"], about["lstm_size"])
        tagger.load_state_dict(weights)
        return tagger.eval()

    def forward(self, pieces: torch.Tensor) -> torch.Tensor:
        """Piece ids (sentences, length), never padded, to tag logits (sentences, length, tags)."""
        states, _ = self.lstm(self.encoder(input_ids=pieces).last_hidden_state)
        return self.head(self.dropout(states))

    def encode(self, words: Sequence[str]) -> tuple[list[int], list[int]]:
        """The piece ids of a sentence with its start and end, and the word that each inner piece is from."""
        pieces = [self._pieces(word) for word in words]
        owners = [index for index, own in enumerate(pieces) for _ in own]
        return [_START, *(piece for own in pieces for piece in own), _END], owners

    def can_read(self, words: Sequence[str]) -> bool:
        """False where most words are in a script other than Latin."""
        return 2 * sum(_UNKNOWN in self._pieces(word) for word in words) <= len(words)

    def tag(self, sentences: Sequence[Sequence[str]]) -> list[list[str]]:
        """One tag for each word. Long sentences are read in windows of equal size."""
        windows = [(index, window) for index, words in enumerate(sentences) for window in _windows(words)]
        tagged: list[list[str]] = [[] for _ in sentences]
        for (index, _), tags in zip(windows, self._tag_windows([window for _, window in windows]), strict=True):
            tagged[index] += tags
        return tagged

    @torch.inference_mode()
    def _tag_windows(self, windows: list[Sequence[str]]) -> list[list[str]]:
        encoded = [self.encode(words) for words in windows]
        by_length = defaultdict(list)
        for index, (pieces, _) in enumerate(encoded):
            by_length[len(pieces)].append(index)
        tagged: list[list[str]] = [[] for _ in windows]
        for length, indices in by_length.items():
            size = max(1, _BATCH_PIECES // length)
            for start in range(0, len(indices), size):
                batch = indices[start : start + size]
                # Rounding depends on a batch's shape. One shape per length keeps a near tie from
                # going one way or the other with the sentences that happen to be tagged alongside.
                filled = batch + batch[:1] * (size - len(batch))
                logits = self(torch.tensor([encoded[index][0] for index in filled]))
                for index, scores in zip(batch, logits[:, 1:-1], strict=False):
                    votes = torch.zeros(len(windows[index]), len(self.tags))
                    votes.index_add_(0, torch.tensor(encoded[index][1]), scores)
                    tagged[index] = [self.tags[best] for best in votes.argmax(1).tolist()]
        return tagged

    def _pieces(self, word: str) -> list[int]:
        if word not in self._known_words:
            parts = self._splitter.pre_tokenize_str(self._normalizer.normalize_str(word))
            pieces = [piece.id for part, _ in parts for piece in self._wordpiece.tokenize(part)] or [_UNKNOWN]
            # The last piece always stays: an ending says the most about a word's tag.
            self._known_words[word] = pieces[:-1][: PIECES_PER_WORD - 1] + pieces[-1:]
        return self._known_words[word]


def _windows(words: Sequence[str]) -> Iterator[Sequence[str]]:
    count = -(-len(words) // WINDOW_WORDS)
    for index in range(count):
        yield words[index * len(words) // count : (index + 1) * len(words) // count]


def dequantize(codes: torch.Tensor, step: torch.Tensor, bits: int) -> torch.Tensor:
    return (codes.float() - (2**bits - 1) / 2) * step.float()


def read_weights(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """From a safetensors file whose matrices are stored in a few bits a weight."""
    try:
        with safe_open(path, "pt") as file:
            about = json.loads((file.metadata() or {})[FORMAT])
            stored = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (SafetensorError, KeyError, ValueError) as error:
        raise ValueError(f"{path} is damaged or is not a supertagger. Reinstall captioner, or rebuild it.") from error
    if about.get("version") != VERSION:
        raise ValueError(
            f"{path} is a supertagger of format version {about.get('version')}, and this release reads "
            f"version {VERSION}. Upgrade captioner, or rebuild the tagger."
        )
    weights = {}
    for key, tensor in stored.items():
        name, _, part = key.partition(":")
        if part == "planes":
            step = stored[f"{name}:step"]
            planes = np.unpackbits(tensor.numpy(), axis=1, count=len(step))
            codes = sum(plane << place for place, plane in enumerate(planes))
            weights[name] = dequantize(torch.as_tensor(codes), step, len(planes))
        elif not part:
            weights[name] = tensor.float()
    return weights, about


def as_caption(sentence: Parse) -> Parse:
    """Drops punctuation, and gives the tag of a token of several words to the last of them.

    The words before it modify it (`bus~stop||N` gives N/N, N), or are masked where that is not certain.
    """
    caption = []
    for token, tag in sentence:
        if words := split_words(token):
            is_compound = tag in ("N", "N/PP", "N/N") and _FUNCTION_WORDS.isdisjoint(words)
            modifier = "N/N" if is_compound else "PP/PP" if tag == "PP/NP" else ""
            caption += [(word, modifier) for word in words[:-1]] + [(words[-1], tag)]
    return caption


def score_tagger(tag: Callable[[list[list[str]]], list[list[str]]], gold: Sequence[Parse]) -> dict[str, float]:
    """Accuracy in percent over the gold tokens that hold a letter or a digit, each judged at its last word."""
    predictions = tag([[word for word, _ in as_caption(sentence)] for sentence in gold])
    correct = tokens = 0
    for sentence, predicted in zip(gold, predictions, strict=True):
        position = 0
        for token, expected in sentence:
            width = len(split_words(token))
            position += width
            if width and expected:
                tokens += 1
                correct += predicted[position - 1] == expected
    return {"accuracy": 100 * correct / max(tokens, 1), "tokens": tokens}

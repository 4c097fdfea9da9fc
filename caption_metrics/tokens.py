"""Captions as one flat array of word numbers."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import count

import numpy as np

from caption_metrics.arrays import ranges, starts_of

# No tokenizer gives an empty token, so no caption can forge this one.
END_TOKEN = ""


@dataclass(frozen=True)
class Tokens:
    words: list[str]
    ids: np.ndarray  # (tokens,) positions in `words`, caption after caption
    lengths: np.ndarray  # (captions,)

    @classmethod
    def of(cls, captions: Iterable[list[str]], ended: Iterable[bool] | None = None) -> "Tokens":
        """Numbers the words. A caption that has `ended` gets the end token, unless it is empty: that must score 0."""
        if ended is not None:
            captions = (
                [*tokens, END_TOKEN] if end and tokens else tokens for tokens, end in zip(captions, ended, strict=False)
            )
        numbers: dict[str, int] = defaultdict(count().__next__)
        number_of = numbers.__getitem__
        ids: list[int] = []
        lengths = []
        for tokens in captions:
            ids += map(number_of, tokens)
            lengths.append(len(tokens))
        return cls(list(numbers), np.array(ids, np.int32), np.array(lengths, np.int64))

    def renumbered(self, vocabulary: Mapping[str, int]) -> np.ndarray:
        """`ids` in another vocabulary. Words that it lacks get distinct numbers past its end."""
        numbers = map(vocabulary.get, self.words, count(len(vocabulary)))
        return np.fromiter(numbers, np.int64, len(self.words))[self.ids]

    def split_at_inner_spaces(self) -> "Tokens":
        """The reference joins "1 1/2" with a no-break space: one token for its ROUGE-L, two for BLEU and CIDEr-D."""
        if "".join(self.words).isprintable():
            return self
        parts = Tokens.of(word.split() or [word] for word in self.words)
        sizes = parts.lengths[self.ids]
        ids = parts.ids[ranges(starts_of(parts.lengths)[self.ids], sizes)]
        return Tokens(parts.words, ids, np.diff(starts_of(sizes)[starts_of(self.lengths)]))

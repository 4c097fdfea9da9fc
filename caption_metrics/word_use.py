"""The words that a model writes far more, or far less, often than people do."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from caption_metrics.diagnostics import DANGLING
from caption_metrics.tokenizers import plain_words

_LISTED = 5
_LEAST_GAP = 2
# They would head both lists, and say nothing of what is in a picture.
_GRAMMAR = DANGLING | {"in", "on", "by", "as", "it", "there", "this", "that", "his", "her"}


def word_use(captions: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, list[dict[str, Any]]]:
    """The most `overused` and `missed` words, with how often each is `written`, and how often it is `expected`.

    An input's references share one vote, so that five of them expect no more than one.
    """
    written = Counter(word for caption in captions for word in plain_words(caption))
    expected: dict[str, float] = defaultdict(float)
    for texts in references:
        for word in (word for text in texts for word in plain_words(text)):
            expected[word] += 1 / len(texts)
    rows: list[dict[str, Any]] = [
        {"word": word, "written": written[word], "expected": round(expected[word])}
        for word in sorted((written.keys() | expected.keys()) - _GRAMMAR)
    ]
    # In standard deviations of a difference of counts, so that 20 against 2 comes before 520 against 500.
    rows = [row for row in rows if abs(row["written"] - row["expected"]) >= _LEAST_GAP]
    rows.sort(key=lambda row: -abs(row["written"] - row["expected"]) / math.sqrt(row["written"] + row["expected"]))
    return {
        "overused": [row for row in rows if row["written"] > row["expected"]][:_LISTED],
        "missed": [row for row in rows if row["written"] < row["expected"]][:_LISTED],
    }

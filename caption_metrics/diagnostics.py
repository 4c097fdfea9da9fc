"""What scores hide: short, repeated, copied and unfinished captions, wrong facts, and words overused or missed."""

import math
import string
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from caption_metrics.facts import Facts
from caption_metrics.tokenizers import as_list, plain_words, resolve_tokenizer, split_captions

# English words that all but never end a caption. Particles ("lying down", "a hat on", "passing by") often do.
DANGLING = frozenset("a an the and or but of with at to from into onto for their its while is are".split())  # noqa: SIM905
_LISTED, _DESCRIBED = 5, 3
_LEAST_GAP = 2
# They would head both lists, and say nothing of what is in a picture.
_GRAMMAR = DANGLING | {"in", "on", "by", "as", "it", "there", "this", "that", "his", "her"}
# What is left of "men`s", "T-shirt", "they're" and "isn't" once they are cut at their marks.
_FRAGMENTS = {*string.ascii_lowercase, "\u0301s", "ll", "re", "ve", "isn", "aren", "don", "doesn", "didn"}


def exact_share(captions: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """The percentage of captions that equal one of their references, character for character."""
    pairs = zip(captions, references, strict=True)
    return 100 * sum(_as_shown(text) in map(_as_shown, group) for text, group in pairs) / max(1, len(captions))


def _as_shown(caption: str) -> str:
    return unicodedata.normalize("NFC", caption).strip()


def diagnose(
    captions: Sequence[str], training_captions: Sequence[str | Sequence[str]] | None = None, tokenizer: str = "auto"
) -> dict[str, float]:
    """`mean_length` in tokens, and the percentages of captions that are `distinct`, `dangling` and `copied`.

    Captions are compared by their tokens. `copied` needs `training_captions`, flat or by item, and reads them all.

    Example:
        >>> diagnose(["a dog", "a man with a"])["dangling"]
        50.0
    """
    captions = as_list(captions, "captions")
    groups = [] if training_captions is None else as_list(training_captions, "training_captions")
    training = [text for group in groups for text in ([group] if isinstance(group, str) else group)]
    tokenizer = resolve_tokenizer(tokenizer, training or captions)
    tokenized = list(map(tuple, split_captions(captions, tokenizer, independent=True)))
    size, distinct = max(1, len(tokenized)), set(tokenized)
    result = {
        "mean_length": sum(map(len, tokenized)) / size,
        "distinct": 100 * len(distinct) / size,
        "dangling": 100 * sum(tokens[-1].lower() in DANGLING for tokens in tokenized if tokens) / size,
    }
    if training_captions is not None:
        copied = distinct.intersection(map(tuple, split_captions(training, tokenizer, independent=True)))
        result["copied"] = 100 * sum(tokens in copied for tokens in tokenized) / size
    return result


def mistakes_in(captions: Sequence[str], references: Sequence[Sequence[str]], facts: Facts) -> dict[str, Any]:
    """The `columns` of `Facts.count` if there are any, and the `words` of `word_use` if any stand out."""
    mistakes: dict[str, Any] = {"columns": facts.count(captions)} if facts else {}
    words = word_use(captions, references)
    if any(words.values()):
        mistakes["words"] = words
    return mistakes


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
        for word in sorted((written.keys() | expected.keys()) - _GRAMMAR - _FRAGMENTS)
    ]
    rows = [row for row in rows if abs(row["written"] - row["expected"]) >= _LEAST_GAP]
    # In standard deviations of a difference of counts, so that 20 against 2 comes before 520 against 500.
    rows.sort(key=lambda row: -abs(row["written"] - row["expected"]) / math.sqrt(row["written"] + row["expected"]))
    return {
        "overused": [row for row in rows if row["written"] > row["expected"]][:_LISTED],
        "missed": [row for row in rows if row["written"] < row["expected"]][:_LISTED],
    }


def describe_mistakes(mistakes: Mapping[str, Any]) -> list[str]:
    """In a few lines. Takes anything that holds the keys of `mistakes_in`."""
    lines = []
    for name, counts in mistakes.get("columns", {}).items():
        line = f"  {name}: {counts['right']:,} right, {counts['wrong']:,} wrong, {counts['missing']:,} missing."
        commonest = [f"{one['written']!r} for {one['value']!r} ({one['count']:,})" for one in counts["confusions"]]
        lines.append(f"{line} Most often {', '.join(commonest[:_DESCRIBED])}." if commonest else line)
    if lines:
        lines.insert(0, "Facts, checked against the columns whose values your captions usually name:")
    return lines + describe_words(mistakes)


def describe_words(mistakes: Mapping[str, Any]) -> list[str]:
    return [_word_line(kind, words) for kind, words in mistakes.get("words", {}).items() if words]


def _word_line(kind: str, words: Sequence[Mapping[str, Any]]) -> str:
    first, *others = words[:_DESCRIBED]
    written, expected = _times(first["written"]), _times(first["expected"])
    line = f"{kind.capitalize()}: {first['word']!r} is written {written}, where your captions have it {expected}."
    more = [f"{one['word']!r} ({one['written']:,} against {one['expected']:,})" for one in others]
    return f"{line} Also {' and '.join(more)}." if more else line


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"

"""Says in words which facts captions get wrong, and which words they overuse and miss."""

from collections.abc import Mapping, Sequence
from typing import Any

_NAMED = 3


def describe_mistakes(found: Mapping[str, Any]) -> list[str]:
    """Of a result that may hold `columns`, from `Facts.count`, and `words`, from `word_use`."""
    lines = []
    if columns := found.get("columns"):
        lines.append("Facts, checked against the columns whose values your captions usually name:")
        lines += [f"  {_column(name, counts)}" for name, counts in columns.items()]
    return lines + [_words(kind, words) for kind, words in found.get("words", {}).items() if words]


def _column(name: str, counts: Mapping[str, Any]) -> str:
    line = f"{name}: {counts['right']:,} right, {counts['wrong']:,} wrong, {counts['missing']:,} missing."
    commonest = [f"{one['written']!r} for {one['value']!r} ({one['count']:,})" for one in counts["confusions"]]
    return f"{line} Most often {', '.join(commonest[:_NAMED])}." if commonest else line


def _words(kind: str, words: Sequence[Mapping[str, Any]]) -> str:
    first, *others = words[:_NAMED]
    written, expected = _times(first["written"]), _times(first["expected"])
    line = f"{kind.capitalize()}: {first['word']!r} is written {written}, where your captions have it {expected}."
    more = [f"{one['word']!r} ({one['written']:,} against {one['expected']:,})" for one in others]
    return f"{line} Also {' and '.join(more)}." if more else line


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"

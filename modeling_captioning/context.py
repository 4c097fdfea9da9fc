"""Known facts about an input, such as its material or place.

A model reads them as lines of text. Where a caption repeats one, the model learns to write a slot, `{material}`, which
is then filled in: a small model that copies a code letter by letter gets some wrong.
"""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

MAX_CONTEXT_CHARACTERS = 2000
_SHORTEST_SLOT = 2  # A single letter or digit is in a caption by chance.

Facts = dict[str, str]  # Those that are not blank, by name.


class ContextError(ValueError):
    """One input's facts are missing, or cannot be used."""


def facts_of(columns: Sequence[str], cells: Any) -> Facts:
    if missing := [name for name in columns if not isinstance(cells, Mapping) or name not in cells]:
        raise ContextError(
            f"This model needs facts about each input, and {missing[0]!r} is not given. Give them as "
            f"{dict.fromkeys(columns, '...')}; an unknown one may be empty."
        )
    facts = {_one_line(name): text for name in columns if (text := _one_line(_as_text(cells[name])))}
    if len(text := context_text(facts)) > MAX_CONTEXT_CHARACTERS:
        raise ContextError(
            f"The facts about an input take {len(text):,} characters, and the limit is {MAX_CONTEXT_CHARACTERS:,}. "
            f"Shorten them: {text!r:.80}"
        )
    return facts


def context_text(facts: Facts) -> str:
    return "\n".join(f"{name}: {text}" for name, text in facts.items())


def facts_in_text(columns: Sequence[str], text: str) -> Facts:
    """The reverse of `context_text`."""
    lines, facts = text.strip().split("\n"), {}
    for name in map(_one_line, columns):
        if lines and lines[0].startswith(f"{name}: "):
            facts[name] = lines.pop(0).removeprefix(f"{name}: ")
    return facts


def with_slots(caption: str, facts: Facts, allowed: Collection[str] | None = None) -> str:
    texts = {slot: text for slot, text in fillings_of(facts).items() if allowed is None or slot in allowed}
    slots = {text: slot for slot, text in reversed(texts.items()) if len(text) >= _SHORTEST_SLOT}
    return standing_alone(slots).sub(lambda found: slots[found[0]], caption) if slots else caption


def standing_alone(texts: Iterable[str]) -> re.Pattern[str]:
    """Finds any of the texts where it is no part of a longer word, or of a number such as 12.5."""
    longest_first = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    letter = "[A-Za-z0-9À-ɏЀ-ӿ]"  # `\b` would fail between Chinese words.
    return re.compile(rf"(?<!{letter})(?!(?<=\d[.,])\d)({longest_first})(?!{letter})(?!(?<=\d)[.,]\d)")


def with_slots_filled(caption: str, columns: Sequence[str], facts: Facts) -> str:
    fillings = fillings_of(dict.fromkeys(map(_one_line, columns), "") | facts)
    slots = "|".join(map(re.escape, fillings))
    return re.sub(f"( ?)({slots})", lambda found: (text := fillings[found[2]]) and found[1] + text, caption).strip()


def has_blank_slot(caption: str, columns: Sequence[str], facts: Facts) -> bool:
    return any(
        slot in caption for slot in fillings_of({name: "" for name in map(_one_line, columns) if name not in facts})
    )


def fillings_of(facts: Facts) -> dict[str, str]:
    as_they_are = {f"{{{name}}}": text for name, text in facts.items()}
    return as_they_are | {f"{{{name} lower}}": text.lower() for name, text in facts.items()}


def _one_line(text: str) -> str:
    """So that a cell cannot pose as another."""
    return unicodedata.normalize("NFC", " ".join(text.encode("utf-8", "replace").decode().split()))


def _as_text(cell: Any) -> str:
    """Data frames turn 42 into 42.0, and nothing into NaN."""
    if isinstance(cell, list | tuple):
        return ", ".join(map(_as_text, cell))
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)

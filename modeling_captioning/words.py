"""A caption as text: its words, the case and marks that they are given, and its slots for known facts.

A model reads facts, such as a material or a place, as lines of text. Where a caption repeats one, the model learns to
write a slot, `{material}`, which is then filled in: a small model that copies a code letter by letter gets some wrong.
An export carries a copy of this file, so it needs no torch.
"""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from tokenizers import PreTokenizedString, Regex, normalizers, pre_tokenizers

# Scripts written without spaces are cut into characters, each with its combining marks.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"[\p{{L}}\p{{M}}\p{{N}}\u200c\u200d&&[^{UNSPACED}]]"
POSSESSIVE = rf"'s(?!{_LETTER})"
_JOINT = rf"(?:(?!{POSSESSIVE})['\-/&]|(?<=\d)[.,:](?=\d))"
WORD = rf"[{UNSPACED}&&[^\p{{P}}]]\p{{M}}*|{POSSESSIVE}|{_LETTER}+(?:{_JOINT}{_LETTER}+)*"


Style = dict[str, Any]
ENDS_SENTENCE = re.compile(r"[.!?]")

MAX_CONTEXT_CHARACTERS = 2000
_MOST_NATS_BEHIND = 5  # A caption that is less likely than that may invent the fact.
_SHORTEST_SLOT = 2  # A single letter or digit is in a caption by chance.

KnownFacts = dict[str, str]  # Those that are not blank, by name.


def word_normalizer(turkish: bool = False) -> normalizers.Normalizer:
    # The lower case of İ would be an i with a second dot.
    dots = [normalizers.Replace("İ", "i"), *([normalizers.Replace("I", "ı")] if turkish else [])]
    return normalizers.Sequence([normalizers.NFC(), *dots, normalizers.Lowercase(), normalizers.Replace("’", "'")])


def word_splitter() -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Split(Regex(WORD), behavior="removed", invert=True)


_NORMALIZER, _TURKISH_NORMALIZER, _SPLITTER = word_normalizer(), word_normalizer(turkish=True), word_splitter()


def split_words(caption: str, turkish: bool = False) -> list[str]:
    """Lower-case words without punctuation: "A man's T-shirt." gives a, man, 's, t-shirt."""
    normalizer = _TURKISH_NORMALIZER if turkish else _NORMALIZER
    return [word for word, _ in _SPLITTER.pre_tokenize_str(normalizer.normalize_str(caption))]


def word_spans(caption: str) -> list[tuple[int, int]]:
    """Where in the caption each of its `split_words` stands."""
    text = PreTokenizedString(caption)
    text.normalize(_NORMALIZER.normalize)
    _SPLITTER.pre_tokenize(text)
    return [span for _, span, _ in text.get_splits(offset_referential="original", offset_type="char")]


def apply_style(caption: str, style: Style | None) -> str:
    if not style:
        return caption
    turkish = style.get("turkish", False)
    words, _, after = taken_apart(caption, turkish)
    text, begins_sentence = "", True
    for place, word in enumerate(words):
        typed = spelling_of(word, style)
        if begins_sentence and style["capital"] and typed == word:
            typed = in_case(word, "title", turkish)
        if place == len(words) - 1:
            return text + typed + style["ending"]
        gap = style["marks"].get(f"{word} {words[place + 1]}", style["marks"].get(word)) or after[place]
        text, begins_sentence = text + typed + gap, bool(ENDS_SENTENCE.search(gap))
    return caption


def spelling_of(word: str, style: Style) -> str:
    """Inside a sentence."""
    return style["spellings"].get(word) or in_case(word, style["case"], style.get("turkish", False))


def in_case(word: str, case: str, turkish: bool) -> str:
    capitals = {"lower": 0, "title": 1, "upper": len(word)}[case]
    start = word[:capitals].replace("i", "İ") if turkish else word[:capitals]
    return start.upper() + word[capitals:]


def taken_apart(caption: str, turkish: bool) -> tuple[list[str], list[str], list[str]]:
    """The words, each as it was typed, and what stands after each."""
    spans = word_spans(caption)
    following = [start for start, _ in spans[1:]] + [len(caption)]
    after = [caption[end:start] for (_, end), start in zip(spans, following, strict=False)]
    return split_words(caption, turkish), [caption[start:end] for start, end in spans], after


class ContextError(ValueError):
    """One input's facts are missing, or cannot be used."""


def known_facts(columns: Sequence[str], cells: Any) -> KnownFacts:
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


def context_text(facts: KnownFacts) -> str:
    return "\n".join(f"{name}: {text}" for name, text in facts.items())


def facts_in_text(columns: Sequence[str], text: str) -> KnownFacts:
    """The reverse of `context_text`."""
    lines, facts = text.strip().split("\n"), {}
    for name in map(_one_line, columns):
        if lines and lines[0].startswith(f"{name}: "):
            facts[name] = lines.pop(0).removeprefix(f"{name}: ")
    return facts


def with_slots(caption: str, facts: KnownFacts, allowed: Collection[str] | None = None) -> str:
    texts = {slot: text for slot, text in fillings_of(facts).items() if allowed is None or slot in allowed}
    slots = {text: slot for slot, text in reversed(texts.items()) if len(text) >= _SHORTEST_SLOT}
    return standing_alone(slots).sub(lambda found: slots[found[0]], caption) if slots else caption


def standing_alone(texts: Iterable[str]) -> re.Pattern[str]:
    """Finds any of the texts where it is no part of a longer word, or of a number such as 12.5."""
    longest_first = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    letter = "[A-Za-z0-9À-ɏЀ-ӿ]"  # `\b` would fail between Chinese words.
    return re.compile(rf"(?<!{letter})(?!(?<=\d[.,])\d)({longest_first})(?!{letter})(?!(?<=\d)[.,]\d)")


def with_slots_filled(caption: str, columns: Sequence[str], facts: KnownFacts) -> str:
    fillings = fillings_of(dict.fromkeys(map(_one_line, columns), "") | facts)
    slots = "|".join(map(re.escape, fillings))
    return re.sub(f"( ?)({slots})", lambda found: (text := fillings[found[2]]) and found[1] + text, caption).strip()


def has_blank_slot(caption: str, columns: Sequence[str], facts: KnownFacts) -> bool:
    return any(
        slot in caption for slot in fillings_of({name: "" for name in map(_one_line, columns) if name not in facts})
    )


def fillings_of(facts: KnownFacts) -> dict[str, str]:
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


def best_without_blank(
    captions: list[str], scores: list[float], columns: Sequence[str], facts: KnownFacts
) -> int | None:
    """Takes the beams of a search, best first, and gives the rank of the first that has no slot for a blank fact."""
    for rank, (caption, score) in enumerate(zip(captions, scores, strict=True)):
        if score > scores[0] - _MOST_NATS_BEHIND and not has_blank_slot(caption, columns, facts):
            return rank
    return None

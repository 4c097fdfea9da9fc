"""The named ways to cut captions into the tokens that metrics count, and the checks of what callers pass.

`ptb` gives pycocoevalcap's tokens, for Latin script. `words` is for other scripts with spaces, `words-tr` has the case
of Turkish, `characters` cuts Chinese, Japanese, Thai, Lao, Khmer and Burmese by character, and `whitespace` changes
nothing. `auto` chooses by the references.

We differ from pycocoevalcap in a few ways. A line break is a space here, where it shifts later captions onto the wrong
images. An empty prediction with an empty reference gets a ROUGE-L of 0. Some 600 rare characters are kept, and a few
odd URLs are cut differently. Two oddities are kept for equal scores: a caption's last initial keeps or loses its stop
by the next caption's first word, and an accent written apart from its letter does not match one joined to it.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, islice, repeat
from typing import TypeVar

import numpy as np
import regex

from caption_metrics import ptb

Element = TypeVar("Element")

TOKENIZERS = ("ptb", "words", "words-tr", "characters", "whitespace")
MAX_CAPTION_LENGTH = 10_000

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_UNSPACED_RUN = regex.compile(rf"[{_UNSPACED}]{{4}}")
_SUGGESTION_SAMPLE = 1000
TYPED_TOKEN = regex.compile(rf"[{_UNSPACED}]|[\p{{L}}\p{{M}}\p{{N}}]+|\S")
_POSSESSIVE = re.compile(r"'s\b")
_NUMBER = re.compile(r"(?<![\d.,])(?P<whole>[1-9]\d{0,2}(?:[.,]\d{3})+|\d+)(?:[.,](?P<decimals>\d+))?(?![.,]?\d)")
_HAS_SEPARATOR = re.compile(r"\d[.,]\d")
_ASCII_WORD = re.compile(r"[a-z0-9]+(?:(?<=\d)[.,]\d[a-z0-9]*)*")
_LETTER = rf"[\p{{L}}\p{{M}}\p{{N}}\u200c\u200d--[{_UNSPACED}]]"
_PLAIN_WORD = regex.compile(rf"[[{_UNSPACED}]--\p{{P}}]\p{{M}}*|{_LETTER}+(?:(?<=\d)[.,]\d{_LETTER}*)*", regex.VERSION1)


def tokenize(captions: Sequence[str], tokenizer: str = "auto") -> list[str]:
    """Each caption's tokens, joined by spaces. With "ptb", which "auto" picks for English, they are pycocoevalcap's.

    Example:
        >>> tokenize(["The dog's T-shirt."])
        ["the dog 's t-shirt"]
    """
    return [" ".join(tokens) for tokens in split_captions(captions, resolve_tokenizer(tokenizer, captions))]


def as_typed(captions: Sequence[str]) -> list[str]:
    """Words and marks, with their case, for the tokenizer "whitespace". Published scores set marks and case aside."""
    return [" ".join(TYPED_TOKEN.findall(caption))[:MAX_CAPTION_LENGTH] for caption in captions]


def plain_words(text: str) -> tuple[str, ...]:
    """For finding one text in another, in any script: "Men's Off-White 12.5" gives men, off, white and 12.5."""
    is_ascii = text.isascii()  # Then it is several times as fast.
    text = _POSSESSIVE.sub("", text.lower() if is_ascii else _fold(text).casefold().replace("ı", "i"))
    if _HAS_SEPARATOR.search(text):
        text = _NUMBER.sub(_plain_number, text)
    return tuple((_ASCII_WORD if is_ascii else _PLAIN_WORD).findall(text))


def _plain_number(number: re.Match[str]) -> str:
    """A spreadsheet writes 12.0, 9,5 and 1,200 where a caption has 12, 9.5 and 1200."""
    whole, decimals = re.sub("[.,]", "", number["whole"]), (number["decimals"] or "").rstrip("0")
    return f"{whole}.{decimals}" if decimals else whole


def resolve_tokenizer(name: str, texts: Iterable[str]) -> str:
    return suggest_tokenizer(texts) if name == "auto" else name


def split_captions(captions: Sequence[str], tokenizer: str, *, independent: bool = False) -> Iterator[list[str]]:
    """Each caption's tokens.

    The reference scorer reads all captions as one text, so how one ends ("plan B.") can depend on how the next starts.
    `independent` turns that off, for rewards, which must not depend on the rest of a batch.
    """
    check_tokenizer(tokenizer)
    _check_captions(captions)
    if tokenizer == "ptb":
        following = repeat("") if independent else chain(islice(captions, 1, None), [None])
        return map(ptb.split, captions, following)
    if tokenizer == "whitespace":
        return map(str.split, captions)
    if tokenizer == "words-tr":
        captions = [unicodedata.normalize("NFKC", caption).replace("I", "ı") for caption in captions]
    return map(_word_pattern(tokenizer).findall, map(_fold, captions))


def suggest_tokenizer(texts: Iterable[str]) -> str:
    """The tokenizer that suits most of the text, unless that would take some whole captions for one word."""
    texts = list(texts)
    usual = usual_tokenizer(texts)
    return "characters" if usual != "characters" and has_unspaced_captions(texts) else usual


def has_unspaced_captions(texts: Sequence[str]) -> bool:
    return any(
        len(regex.findall(rf"[{_UNSPACED}]", text)) > len(text) / 2
        for text in texts
        if isinstance(text, str) and not text.isascii() and _UNSPACED_RUN.search(text)
    )


def usual_tokenizer(texts: Sequence[str]) -> str:
    """The tokenizer that suits the script of most of the text: "ptb" for Latin letters."""
    sample = texts[:: max(1, len(texts) // _SUGGESTION_SAMPLE)]
    _check_captions(sample)
    text = " ".join(sample)
    if text.isascii():
        return "ptb"
    letters = len(regex.findall(r"\p{L}", text))
    # One such character stands for several Latin letters, so a fifth of them is most of the content.
    if len(regex.findall(rf"[{_UNSPACED}]", text)) > letters / 5:
        return "characters"
    # Nearly every Turkish or Azerbaijani sentence has one of these, and a name in another language is rare.
    if sum("ı" in caption or "ğ" in caption for caption in sample) > len(sample) / 3:
        return "words-tr"
    return "words" if len(regex.findall(r"\p{Latin}", text)) < letters / 2 else "ptb"


def check_tokenizer(name: str) -> None:
    if name not in TOKENIZERS:
        raise ValueError(f"unknown scoring tokenizer {name!r}: choose from {', '.join(TOKENIZERS)}")


def as_list(values: Iterable[Element], name: str) -> list[Element]:
    """Refuses what would iterate as characters, as keys or in no order."""
    if isinstance(values, str | bytes | Mapping | set) or not hasattr(values, "__len__"):
        raise ValueError(f"{name} must be a list, not {type(values).__name__}")
    return list(values)


def flatten_references(references: Sequence[Sequence[str]]) -> tuple[list[str], np.ndarray]:
    """All references in one list, and how many each item has."""
    captions: list[str] = []
    per_item = []
    for index, group in enumerate(as_list(references, "references")):
        if not isinstance(group, list):
            group = as_list(group, f"references[{index}], the captions of one item,")
        if not group:
            raise ValueError(f"references[{index}] is empty: give every item a reference, or leave the item out")
        captions += group
        per_item.append(len(group))
    if not per_item:
        raise ValueError("there are no references: give at least one item")
    return captions, np.array(per_item, np.int64)


def _check_captions(captions: Sequence[str]) -> None:
    if isinstance(captions, str):
        raise ValueError("expected a list of captions but got one string: put it in a list")
    for caption in captions:
        if not isinstance(caption, str):
            raise ValueError(f"a caption must be text, not {caption!r:.60}: pass '' for an empty one")
        if len(caption) > MAX_CAPTION_LENGTH:
            raise ValueError(
                f"the caption that starts {caption[:40]!r} has {len(caption):,} characters, "
                f"and the limit is {MAX_CAPTION_LENGTH:,}: shorten it"
            )


def _fold(caption: str) -> str:
    # The lower case of İ is an i with a second dot, which nobody types.
    return unicodedata.normalize("NFKC", caption).lower().replace("i\u0307", "i").replace("’", "'")


@cache
def _word_pattern(tokenizer: str) -> regex.Pattern:
    letter, single = r"[\p{L}\p{M}\p{N}\u200c\u200d]", ""
    if tokenizer == "characters":
        letter, single = rf"[{letter}--[{_UNSPACED}]]", rf"[[{_UNSPACED}]--\p{{P}}]\p{{M}}*|"
    return regex.compile(rf"{single}{letter}+(?:(?:['\-]|(?<=\d)[.,:](?=\d)){letter}+)*", regex.VERSION1)

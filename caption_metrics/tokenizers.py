"""The named ways to cut captions into the tokens that metrics count."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, islice, repeat

import regex

from caption_metrics import ptb

TOKENIZERS = ("ptb", "words", "characters", "whitespace")
MAX_CAPTION_LENGTH = 10_000

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_SUGGESTION_SAMPLE = 1000


def tokenize(captions: Sequence[str], tokenizer: str = "ptb") -> list[str]:
    """Each caption's tokens, joined by spaces. With "ptb" they are those of pycocoevalcap."""
    return [" ".join(tokens) for tokens in split_captions(captions, tokenizer)]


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
    return map(_word_pattern(tokenizer).findall, map(_fold, captions))


def suggest_tokenizer(texts: Iterable[str]) -> str:
    """The tokenizer that suits the script of most of the text: "ptb" for Latin letters."""
    texts = list(texts)
    sample = texts[:: max(1, len(texts) // _SUGGESTION_SAMPLE)]
    _check_captions(sample)
    text = " ".join(sample)
    if text.isascii():
        return "ptb"
    letters = len(regex.findall(r"\p{L}", text))
    # One such character stands for several Latin letters, so a fifth of them is most of the content.
    if len(regex.findall(rf"[{_UNSPACED}]", text)) > letters / 5:
        return "characters"
    return "words" if len(regex.findall(r"\p{Latin}", text)) < letters / 2 else "ptb"


def check_tokenizer(name: str) -> None:
    if name not in TOKENIZERS:
        raise ValueError(f"unknown scoring tokenizer {name!r}: choose from {', '.join(TOKENIZERS)}")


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
    return unicodedata.normalize("NFKC", caption).lower().replace("’", "'")


@cache
def _word_pattern(tokenizer: str) -> regex.Pattern:
    letter, single = r"[\p{L}\p{M}\p{N}\u200c\u200d]", ""
    if tokenizer == "characters":
        letter, single = rf"[{letter}--[{_UNSPACED}]]", rf"[[{_UNSPACED}]--\p{{P}}]\p{{M}}*|"
    return regex.compile(rf"{single}{letter}+(?:(?:['\-]|(?<=\d)[.,:](?=\d)){letter}+)*", regex.VERSION1)

"""Penn Treebank tokens as pycocoevalcap gives them: lower case, without most punctuation."""

import re
from itertools import chain

from caption_metrics import ptb_words as words
from caption_metrics.ptb_characters import SPACES, shape_of
from caption_metrics.ptb_rules import any_of, rules

# Brackets stay: the reference lists them in capitals, and compares after lower-casing.
_DROPPED = frozenset(["", "''", "'", "``", "`", ".", "?", "!", ",", ":", "-", "--", "...", ";"])
_LINE_BREAKS = re.compile("[\n\r\v\f\u2028\u2029]")
_ABBREVIATIONS = [*words.CLOSING_ABBREVIATIONS, *words.LEADING_ABBREVIATIONS, *words.NUMBERING_ABBREVIATIONS]
# What word-level models write.
_BARE_WORDS = re.compile("[a-z ]*+").fullmatch
_FUSED_WORDS = frozenset(words.FUSED_WORDS)
# Most other words need no rule either: letters, perhaps with a comma or a stop that abbreviates nothing.
_PLAIN_WORD = re.compile(
    rf"(?!{any_of(words.FUSED_WORDS)}|(?:{any_of(_ABBREVIATIONS)}|.)\.)([A-Za-z]+)[.,]?(?=[ \n]|\Z)"
)
# What a rule can read across a space: a tag, an initial, "No. 5", "1 1/2", a telephone number, a spaced ellipsis.
_SEES_NEIGHBOURS = re.compile(
    rf"<|(?:(?<![A-Za-z])[A-Za-z]|{any_of(words.NUMBERING_ABBREVIATIONS)})\.\s*\Z"
    rf"|\A(?:\d+[\\/⁄]|\d\d\d|\.+\d|[{SPACES}])"
)
_REMEMBERED_CHUNKS = 200_000


def split(caption: str, following: str | None = "") -> list[str]:
    """The tokens of a caption. `following` is the next caption of the corpus, or None after the last."""
    if _BARE_WORDS(caption) and _FUSED_WORDS.isdisjoint(tokens := caption.split()):
        return tokens
    if following is None:
        return scan(caption, None)
    try:
        return list(chain.from_iterable(map(_tokens_of_chunk, caption.split(" "))))
    except _NeedsContext:
        return scan(caption, following)


def scan(caption: str, following: str | None) -> list[str]:
    """The same tokens as `split`, read from left to right with nothing remembered."""
    text = _LINE_BREAKS.sub(" ", caption)
    end = len(text)
    if following is not None:
        text += "\n" + _LINE_BREAKS.sub(" ", following) + "\n"
    shape = shape_of(text)
    tokens, position = [], 0
    while position < end:
        if text[position] == " ":
            position = len(text) - len(text[position:].lstrip(SPACES))
        elif plain := _PLAIN_WORD.match(shape, position):
            tokens.append(plain[1].lower())
            position = plain.end()
        else:
            token, position = _longest_match(text, shape, position)
            if token not in _DROPPED:
                tokens.append(token)
    return tokens


def _longest_match(text: str, shape: str, position: int) -> tuple[str, int]:
    """The token at a position, and where it ends. A character that no rule knows gives no token."""
    best, reach = None, position
    for pattern, spelling in rules():
        match = pattern.match(shape, position)
        if match and match.end() > reach:
            best, reach = (match, spelling), match.end()
    if best is None:
        return "", position + 1
    match, spelling = best
    end = match.end(match.lastindex or 0)
    return spelling(text[position:end]).lower().rstrip(), end


class _NeedsContext(Exception):
    """The tokens of a chunk depend on its neighbours."""


class _Chunks(dict[str, list[str]]):
    """The tokens of what stands between two spaces. Captions repeat few such chunks, so each is scanned once."""

    def __missing__(self, chunk: str) -> list[str]:
        if plain := _PLAIN_WORD.fullmatch(chunk):
            tokens = [plain[1].lower()]
        elif _SEES_NEIGHBOURS.search(chunk):
            raise _NeedsContext
        else:
            tokens = scan(chunk, "")
        if len(self) >= _REMEMBERED_CHUNKS:
            self.clear()
        self[chunk] = tokens
        return tokens


_tokens_of_chunk = _Chunks().__getitem__

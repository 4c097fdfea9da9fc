"""Penn Treebank tokens as pycocoevalcap gives them: lower case, without most punctuation."""

import re
import unicodedata
from itertools import chain

from caption_metrics import ptb_rules

# Brackets stay: the reference lists them in capitals and compares after lower-casing.
_DROPPED = frozenset(["", "''", "'", "``", "`", ".", "?", "!", ",", ":", "-", "--", "...", ";"])
_LINE_BREAKS = re.compile(r"[\n\r\v\f\u2028\u2029]")
_PLAIN_WORD = re.compile(r"([A-Za-z]+)[.,]?(?=[ \n]|\Z)")
_REMEMBERED_CHUNKS = 200_000


def split(caption: str, following: str | None = None) -> list[str]:
    """The tokens of a caption. `following` is the next caption of the corpus, if there is one."""
    try:
        return list(chain.from_iterable(map(_tokens_of_chunk, caption.split(" "))))
    except _NeedsContext:
        return scan(caption, following)


def scan(caption: str, following: str | None = None) -> list[str]:
    """`split` without its memory of chunks: at each position, the rule with the longest match wins."""
    text = _LINE_BREAKS.sub(" ", caption)
    end = len(text)
    if following is not None:
        text += "\n" + _LINE_BREAKS.sub(" ", following) + "\n"
    shape = text if text.isascii() else text.translate(_SHAPES)
    tokens, position = [], 0
    while position < end:
        if text[position] == " ":
            position += 1
        elif (plain := _PLAIN_WORD.match(shape, position)) and ptb_rules.is_ordinary(plain[0]):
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
    for pattern, spell in ptb_rules.rules():
        match = pattern.match(shape, position)
        if match and match.end() > reach:
            best, reach = (match, spell), match.end()
    if best is None:
        return "", position + 1
    match, spell = best
    end = match.end(match.lastindex or 0)
    return spell(text[position:end]).lower(), end


class _Shapes(dict[int, str]):
    """Replaces each letter, mark and digit beyond ASCII by one of its kind, which keeps the rules short."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        self[code] = ptb_rules.shape_of(character, unicodedata.category(character))
        return self[code]


class _NeedsContext(Exception):
    """The tokens of a chunk depend on its neighbours."""


class _Chunks(dict[str, list[str]]):
    """The tokens of what stands between two spaces. Captions repeat few such chunks, so each is scanned once."""

    def __missing__(self, chunk: str) -> list[str]:
        if chunk.isascii() and chunk.isalpha() and ptb_rules.is_ordinary(chunk):
            tokens = [chunk.lower()]
        elif ptb_rules.SEES_NEIGHBOURS.search(chunk):
            raise _NeedsContext
        else:
            tokens = scan(chunk, "")
        if len(self) >= _REMEMBERED_CHUNKS:
            self.clear()
        self[chunk] = tokens
        return tokens


_SHAPES = _Shapes()
_tokens_of_chunk = _Chunks().__getitem__

"""Reads the output of EasySRL, EasyCCG and depccg, and our own tag file, and matches parses to captions.

`--tag-file` reads the `supertags` and `ccgbank` output of EasySRL and EasyCCG, and the `auto` and `conll` output of
depccg. The readers follow those parsers' source code; the tests run no parser. A parse is matched to a caption by its
letters and digits, so the file may be in any order. A failed or missing parse is masked, and a file that tags under
half of the captions is refused. Parsers spell tags differently, so keep to one source for a model.

Our own tag file is JSON Lines. Its first line has the `format` and the `version`, and each later line a caption's
`words` and `tags`. The tag "" masks a word.
"""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from dataset_scripts.tables.text_files import read_text
from modeling_captioning.words import split_words

Parse = list[tuple[str, str]]  # (token, tag); empty where the parser failed

TAG_FILE_FORMAT, TAG_FILE_VERSION = "captioner-supertags", 1
_REMEDY = (
    "Give the `supertags` or `ccgbank` output of EasySRL or EasyCCG, the `auto` or `conll` output of depccg, "
    "or a file from `captioner supertag --output`."
)
_LEAF = re.compile(r"\(<L (\S+) \S+ \S+ (\S+) \S+>\)")
_BRACKETS = re.compile(r"-[LR][RCSA]B-", re.IGNORECASE)
_ATOM = re.compile(r"(?:NP|PP|PR|N|S|conj|[LR](?:RB|QU)|[.,:;])(?:\[\w+\]|:\w+)*")
_LONGEST_CATEGORY = 500


class ParseFile(NamedTuple):
    format: str
    parses: list[Parse]


def read_parses(path: Path) -> ParseFile:
    """The content tells the format."""
    if not path.is_file():
        cause = "is a folder" if path.is_dir() else "is not a regular file" if path.exists() else "does not exist"
        raise FileNotFoundError(f"The tag file {path} {cause}. {_REMEDY}")
    # Not splitlines(): a token may hold U+2028.
    lines = [line.strip() for line in read_text(path).removesuffix("\n").split("\n")]
    first = next((line for line in lines if line and not line.startswith(("# ", "ID="))), None)
    if first is None:
        raise ValueError(f"The tag file {path} holds no parses. {_REMEDY}")
    name, reader = _format_of(first)
    unread = iter(lines)
    try:
        return ParseFile(name, list(reader(unread)))
    except ValueError as error:
        number = len(lines) - len(list(unread))  # Each reader takes a line at a time.
        raise ValueError(f"Cannot read the tag file {path}, line {number}: {error}. {_REMEDY}") from None


def _format_of(line: str) -> tuple[str, Callable[[Iterator[str]], Iterator[Parse]]]:
    if line.startswith('{"'):
        return TAG_FILE_FORMAT, _read_tag_file
    if line.startswith("(<"):
        return "auto", _read_auto
    if re.match(r"1\t[^\t]+\t", line):
        return "conll", _read_conll
    return "supertags", _read_supertags


def _read_supertags(lines: Iterator[str]) -> Iterator[Parse]:
    for text in lines:
        if text.startswith("# "):
            continue
        parse = []
        for token in text.split():
            fields = token.rsplit("|", 2)
            if len(fields) != 3:
                raise ValueError(f"{token[:40]!r} is not word|POS|tag")
            parse.append(_token(fields[0], fields[2]))
        yield parse


def _read_auto(lines: Iterator[str]) -> Iterator[Parse]:
    for text in _without_headers(lines):
        leaves = _LEAF.findall(text)
        if not leaves or not text.count("(<L ") == len(leaves) == text.count(" 2> ") + 1:
            raise ValueError("expected a whole tree, with leaves (<L tag POS POS word tag>)")
        yield _unless_failed([_token(word, tag) for tag, word in leaves])


def _read_conll(lines: Iterator[str]) -> Iterator[Parse]:
    parses: list[Parse] = []
    for text in _without_headers(lines):
        columns = text.split("\t")
        if len(columns) < 8:
            raise ValueError(f"expected the tag in column 8, and there are {len(columns)} columns")
        if columns[0] == "1":
            parses.append([])
        if not parses or columns[0] != str(len(parses[-1]) + 1):
            raise ValueError(f"word number {columns[0][:40]!r} is out of order")
        parses[-1].append(_token(columns[1], columns[7]))
    return map(_unless_failed, parses)


def _read_tag_file(lines: Iterator[str]) -> Iterator[Parse]:
    records = (_json_object(text) for text in lines if text)
    header = next(records)
    if header.get("format") != TAG_FILE_FORMAT:
        raise ValueError(f'it is JSON, and does not start with "format": "{TAG_FILE_FORMAT}"')
    if header.get("version") != TAG_FILE_VERSION:
        raise ValueError(f"it has format version {header.get('version')!r}, and this release reads {TAG_FILE_VERSION}")
    for record in records:
        words, tags = record.get("words"), record.get("tags")
        if not (isinstance(words, list) and isinstance(tags, list) and all(isinstance(x, str) for x in words + tags)):
            raise ValueError('expected "words" and "tags", each a list of strings')
        if len(words) != len(tags):
            raise ValueError(f"there are {len(words)} words and {len(tags)} tags")
        yield [_token(word, tag) if tag else (word, "") for word, tag in zip(words, tags, strict=True)]


def _json_object(text: str) -> dict:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise ValueError("expected a whole JSON object")
    return record


def _without_headers(lines: Iterator[str]) -> Iterator[str]:
    return (text for text in lines if text and not text.startswith(("#", "ID=")))


def _unless_failed(parse: Parse) -> Parse:
    return [] if parse in ([("fail", "NP")], [("FAILED", "NP")]) else parse


def _token(word: str, tag: str) -> tuple[str, str]:
    if not is_category(tag):
        raise ValueError(f"{tag[:40]!r} is not a CCG category")
    # Interned, because COCO's six million tokens have few distinct words and fewer tags.
    return sys.intern("(" if _BRACKETS.fullmatch(word) else word), sys.intern(tag)


@lru_cache(maxsize=4096)
def is_category(tag: str) -> bool:
    if "@" in tag or len(tag) > _LONGEST_CATEGORY:
        return False
    shape, changes = _ATOM.subn("@", tag)
    while changes:
        shape, changes = re.subn(r"\(@\)|@[/\\]@", "@", shape)
    return shape == "@"


class ParseIndex:
    """Finds each caption's parse by its words, so that no failure or skipped line can shift a tag.

    Only letters and digits count, as tokenizers differ in case, punctuation and where they cut.
    """

    def __init__(self, parses: Iterable[Parse]) -> None:
        self._parses: dict[str, list[Parse]] = {}
        for parse in parses:
            if letters := "".join(_letters(token) for token, _ in parse):
                self._parses.setdefault(letters, []).append(parse)

    def tags(self, words: Sequence[str]) -> list[str]:
        """The tags of the parse that covers most of the words, the first such in the file; "" for the other words."""
        spans = _spans(words)
        candidates = []
        for parse in self._parses.get("".join(map(_letters, words)), []):
            # A word takes a tag only from a token with exactly its letters: "t - shirt" has none for "t-shirt".
            tag_at = dict(zip(_spans([token for token, _ in parse]), (tag for _, tag in parse), strict=True))
            candidates.append([tag_at.get(span, "") for span in spans])
        return min(candidates, key=lambda tags: tags.count(""), default=[""] * len(words))


def _spans(tokens: Sequence[str]) -> list[tuple[int, int]]:
    sizes = [len(_letters(token)) for token in tokens]
    return list(zip(accumulate(sizes), sizes, strict=True))


@lru_cache(maxsize=2**17)
def _letters(token: str) -> str:
    return "".join(character for word in split_words(token) for character in word if character.isalnum())

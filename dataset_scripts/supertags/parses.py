"""Reads the output of EasySRL, EasyCCG and depccg, and our own tag file. The content tells the format."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from dataset_scripts.tables.text_files import read_text

Parse = list[tuple[str, str]]  # (token, tag); empty where the parser failed
Lines = list[tuple[int, str]]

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


class _BadLine(Exception):
    def __init__(self, number: int, cause: str) -> None:
        super().__init__(f"line {number}: {cause}")


def read_parses(path: Path) -> ParseFile:
    if not path.is_file():
        cause = "is a folder" if path.is_dir() else "is not a regular file" if path.exists() else "does not exist"
        raise FileNotFoundError(f"The tag file {path} {cause}. {_REMEDY}")
    # Not splitlines(): a token may hold U+2028.
    texts = read_text(path).split("\n")
    lines = list(enumerate((text.strip() for text in (texts if texts[-1] else texts[:-1])), 1))
    first = next((text for _, text in lines if text and not text.startswith(("# ", "ID="))), None)
    if first is None:
        raise ValueError(f"The tag file {path} holds no parses. {_REMEDY}")
    name, reader = _format_of(first)
    try:
        return ParseFile(name, list(reader(lines)))
    except _BadLine as error:
        raise ValueError(f"Cannot read the tag file {path}, {error}. {_REMEDY}") from None


def _format_of(line: str) -> tuple[str, Callable[[Lines], Iterator[Parse]]]:
    if line.startswith('{"'):
        return TAG_FILE_FORMAT, _read_tag_file
    if line.startswith("(<"):
        return "auto", _read_auto
    if re.match(r"1\t[^\t]+\t", line):
        return "conll", _read_conll
    return "supertags", _read_supertags


def _read_supertags(lines: Lines) -> Iterator[Parse]:
    for number, text in lines:
        if text.startswith("# "):
            continue
        parse = []
        for token in text.split():
            fields = token.rsplit("|", 2)
            if len(fields) != 3:
                raise _BadLine(number, f"{token[:40]!r} is not word|POS|tag")
            parse.append(_token(fields[0], fields[2], number))
        yield parse


def _read_auto(lines: Lines) -> Iterator[Parse]:
    for number, text in _without_headers(lines):
        leaves = _LEAF.findall(text)
        if not leaves or not text.count("(<L ") == len(leaves) == text.count(" 2> ") + 1:
            raise _BadLine(number, "expected a whole tree, with leaves (<L tag POS POS word tag>)")
        yield _unless_failed([_token(word, tag, number) for tag, word in leaves])


def _read_conll(lines: Lines) -> Iterator[Parse]:
    parses: list[Parse] = []
    for number, text in _without_headers(lines):
        columns = text.split("\t")
        if len(columns) < 8:
            raise _BadLine(number, f"expected the tag in column 8, and there are {len(columns)} columns")
        if columns[0] == "1":
            parses.append([])
        if not parses or columns[0] != str(len(parses[-1]) + 1):
            raise _BadLine(number, f"word number {columns[0][:40]!r} is out of order")
        parses[-1].append(_token(columns[1], columns[7], number))
    return map(_unless_failed, parses)


def _read_tag_file(lines: Lines) -> Iterator[Parse]:
    records = ((number, _json_object(text, number)) for number, text in lines if text)
    number, header = next(records)
    if header.get("format") != TAG_FILE_FORMAT:
        raise _BadLine(number, f'it is JSON, and does not start with "format": "{TAG_FILE_FORMAT}"')
    if header.get("version") != TAG_FILE_VERSION:
        raise _BadLine(
            number, f"it has format version {header.get('version')!r}, and this release reads {TAG_FILE_VERSION}"
        )
    for number, record in records:
        words, tags = record.get("words"), record.get("tags")
        if not (isinstance(words, list) and isinstance(tags, list) and all(isinstance(x, str) for x in words + tags)):
            raise _BadLine(number, 'expected "words" and "tags", each a list of strings')
        if len(words) != len(tags):
            raise _BadLine(number, f"there are {len(words)} words and {len(tags)} tags")
        yield [_token(word, tag, number) if tag else (word, "") for word, tag in zip(words, tags, strict=True)]


def _json_object(text: str, number: int) -> dict:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise _BadLine(number, "expected a whole JSON object")
    return record


def _without_headers(lines: Lines) -> Iterator[tuple[int, str]]:
    return ((number, text) for number, text in lines if text and not text.startswith(("#", "ID=")))


def _unless_failed(parse: Parse) -> Parse:
    return [] if parse in ([("fail", "NP")], [("FAILED", "NP")]) else parse


def _token(word: str, tag: str, number: int) -> tuple[str, str]:
    if not is_category(tag):
        raise _BadLine(number, f"{tag[:40]!r} is not a CCG category")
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

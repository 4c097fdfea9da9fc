"""Text in whatever encoding it was saved, and JSON within a nesting limit."""

import codecs
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

MAX_JSON_DEPTH = 100

# UTF-32 first: its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_ALL_BUT_JSON_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEP = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


def read_text(path: str | os.PathLike[str], encoding: str | None = None) -> str:
    """The file's text, with `\\n` for every kind of line end and no byte-order mark."""
    path = Path(path)
    data = path.read_bytes()
    chosen = _evident_encoding(data[:4096], encoding)
    try:
        text = data.decode(chosen or "utf-8")
    except UnicodeDecodeError as error:
        if chosen or _is_mostly_utf8(data):
            line = data[: error.start].decode(chosen or "utf-8", "replace").count("\n") + 1
            raise ValueError(
                f"{path}, line {line}: this is not valid {chosen or 'utf-8'}; the file is cut off or mixes encodings. "
                "Save it as UTF-8, or name its encoding with --encoding."
            ) from None
        text = _decode_legacy(data, path)
    text = _tidy(text)
    if "\0" in text:
        raise ValueError(f"{path} is not a text file: it holds NUL bytes. Save it as UTF-8 text.")
    return text


def read_start(path: Path, encoding: str | None = None) -> str:
    """Enough of the text to tell its format. Characters outside ASCII may be wrong."""
    with path.open("rb") as file:
        data = file.read(16384)
    return _tidy(data.decode(_evident_encoding(data, encoding) or "utf-8", "replace"))


def _tidy(text: str) -> str:
    # Joining files leaves byte-order marks at the start of lines; DOS tools end a file with Ctrl-Z.
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = text.replace("\n\ufeff", "\n").lstrip("\ufeff").rstrip("\x1a")
    # Text copied from a chat or a README comes in a Markdown fence.
    return re.sub(r"(?m)^```\w*$", "", text) if text.startswith("```") else text


def _evident_encoding(start: bytes, named: str | None) -> str | None:
    if named:
        try:
            b"a".decode(named, "ignore")
        except LookupError:
            raise ValueError(f"--encoding {named} is unknown. Use a name such as utf-8, cp1251 or gb18030.") from None
    for mark, encoding in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return encoding
    if named:
        return named
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 20 and min(even, odd) < max(even, odd) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _is_mostly_utf8(data: bytes) -> bool:
    text = data.decode("utf-8", "replace")
    damaged = text.count("\ufffd")
    return len(text) - len(text.encode("ascii", "ignore")) - damaged >= damaged


def _decode_legacy(data: bytes, path: Path) -> str:
    if b"\0" in data:
        return "\0"
    encoding = _other_script(data[:1_000_000]) or "Windows-1252"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is in an unknown encoding. Save it as UTF-8, or name it with --encoding.") from None
    example = re.search(r"\w{0,12}[^\x00-\x7f]\S{0,12}", text)
    logger.warning(
        "%s is not UTF-8 and was read as %s. If %r looks wrong, name the encoding with --encoding.",
        *(path, encoding, example[0] if example else text[:20]),
    )
    return text


def _other_script(data: bytes) -> str | None:
    """Detectors misjudge a few accents in Latin text, so they only name other scripts, whose bytes come in runs."""
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", data)]
    if sum(length for length in runs if length > 3) <= sum(runs) / 4:
        return None
    import chardet

    sample = b"\n".join(line for line in data.splitlines() if not line.isascii())
    encoding = chardet.detect(sample)["encoding"] or "ascii"
    foreign = [character for character in sample.decode(encoding, "replace") if not character.isascii()]
    letters = sum(character >= "\N{GREEK CAPITAL LETTER HETA}" and character.isalpha() for character in foreign)
    return encoding if letters > len(foreign) / 2 else None


def read_json(path: str | os.PathLike[str], encoding: str | None = None) -> Any:
    return parse_json(read_text(path, encoding), path)


def read_json_lines(path: str | os.PathLike[str], encoding: str | None = None) -> list[Any]:
    return list(parse_json_lines(read_text(path, encoding), path).values())


def parse_json_lines(text: str, source: object) -> dict[int, Any]:
    """The value of each line that is not blank, by line number."""
    # Not `splitlines`, which would also break a caption at U+2028.
    lines = enumerate(text.split("\n"), start=1)
    return {number: parse_json(line, source, number) for number, line in lines if line.strip()}


def parse_json(text: str, source: object, line: int = 1, slim: Callable[[dict], dict] | None = None) -> Any:
    """`line` is where the text starts in `source`. `slim` may shrink each object as it is read, to save memory."""
    if _is_too_deep(text):
        raise ValueError(f"{source}: JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels. Flatten it.")
    decoder = _DECODER if slim is None else _decoder(lambda pairs: slim(_unique_keys(pairs)))
    try:
        return decoder.decode(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{source}, line {line + error.lineno - 1}, column {error.colno}: not valid JSON ({error.msg}). "
            "Correct it there, or export the file again."
        ) from None
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict:
    value = dict(pairs)
    if len(value) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(
            f"the key {key!r} is repeated in one JSON object. Keep one, with a list if it has many values."
        )
    return value


def _decoder(hook: Callable[[list[tuple[str, Any]]], dict]) -> json.JSONDecoder:
    return json.JSONDecoder(object_pairs_hook=hook)


_DECODER = _decoder(_unique_keys)


def _is_too_deep(text: str) -> bool:
    if text.count("[") + text.count("{") <= MAX_JSON_DEPTH:
        return False
    unescaped = text.encode("utf-8", "replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _ALL_BUT_JSON_STRUCTURE).replace(b'""', b"")
    outside_strings = b"".join(marks.split(b'"')[::2])
    return any(depth > MAX_JSON_DEPTH for depth in accumulate(map(_DEPTH_STEP.__getitem__, outside_strings)))

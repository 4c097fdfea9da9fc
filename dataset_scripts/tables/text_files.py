"""A file's bytes, its text in whatever encoding, and its JSON. Gzip and zip are unpacked in memory, up to a limit.

UTF-8, UTF-16 and UTF-32 are recognised. For other text, `chardet` guesses among Windows-1252 and the usual encodings of
other scripts, and a warning shows a word to check. Other Latin code pages need `--encoding`.

A caption may have 10,000 characters, and a cell of a CSV file 131,072. A table may have 1,000 columns, JSON 100 levels,
and a sheet 20 million cells. A workbook may unpack to 500 MB, a packed table or a member of an archive to 1 GB, and a
shard or a zip of pictures to 20 times its size plus 100 MB. Annotations are held in memory.
"""

import gzip
import json
import logging
import os
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import chardet

logger = logging.getLogger(__name__)

MAX_UNPACKED_BYTES = 1_000_000_000
# Pictures hardly shrink, so a shard that grows more than this when unpacked is no shard.
MAX_GROWTH, _SLACK_BYTES = 20, 100_000_000
PACKED_SUFFIXES = (".gz", ".zip")

# chardet cannot tell Latin code pages apart by a few accents, so only the Western one stands among them.
_LIKELY_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "cp1251", "koi8-r", "cp1253"),
    *("cp1255", "cp1256", "cp874", "gb18030", "big5hkscs", "cp932", "euc_jis_2004", "cp949"),
)

MAX_JSON_DEPTH = 100
_ALL_BUT_JSON_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEP = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


def plain_path(path: Path) -> Path:
    """`a.csv.gz` is `a.csv`."""
    return path.with_suffix("") if path.suffix.lower() in PACKED_SUFFIXES else path


def read_bytes(path: Path, count: int | None = None) -> bytes:
    """The file's content, or its first `count` bytes."""
    with path.open("rb") as file, unpacking(path):
        start = file.read(4)
        file.seek(0)
        if start.startswith(b"\x1f\x8b"):
            return _within_limit(gzip.GzipFile(fileobj=file), count, path)
        if start == b"PK\3\4" and path.suffix.lower() == ".zip":
            with zipfile.ZipFile(file) as archive, archive.open(_only_member(archive, path)) as member:
                return _within_limit(member, count, path)
        return file.read(count)


@contextmanager
def unpacking(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, RuntimeError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} cannot be unpacked ({error}). Copy it again, or unpack it yourself.") from None


def _within_limit(stream: Any, count: int | None, path: Path) -> bytes:
    """Seeking unpacks piece by piece, so the size is known before anything is held in memory."""
    if count is None and stream.seek(MAX_UNPACKED_BYTES + 1) > MAX_UNPACKED_BYTES:
        raise ValueError(f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES:,} bytes. Unpack it yourself.")
    stream.seek(0)
    return stream.read(count)


def _only_member(archive: zipfile.ZipFile, path: Path) -> str:
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
    if len(names) != 1:
        raise ValueError(f"{path} holds {len(names):,} files. Unpack it, and name the folder or the annotations.")
    return names[0]


def require_within_limits(archive: Path, packed: int, largest_member: int, unpacked: int) -> None:
    """Takes sizes in bytes."""
    if largest_member > MAX_UNPACKED_BYTES or unpacked > MAX_GROWTH * packed + _SLACK_BYTES:
        raise ValueError(
            f"{archive} is over the limit of {MAX_UNPACKED_BYTES:,} bytes for a member, or unpacks to over "
            f"{MAX_GROWTH} times its size. Unpack it yourself."
        )


def read_text(path: str | os.PathLike[str], encoding: str | None = None) -> str:
    """The file's text, with `\\n` for every kind of line end and no byte-order mark."""
    return decoded(read_bytes(Path(path)), path, encoding)


def decoded(data: bytes, path: object, encoding: str | None) -> str:
    chosen = encoding_of(data, encoding)
    try:
        text = _tidy(data.decode(chosen))
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(chosen, "replace").count("\n") + 1
        raise ValueError(
            f"{path}, line {line}: this is not valid {chosen}; the file is cut off or mixes encodings. "
            "Save it as UTF-8, or name its encoding with --encoding."
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} is not a text file: it holds NUL bytes. Save it as UTF-8 text.")
    if not (encoding or chosen.lower().startswith("utf") or text.isascii()):
        example = next(re.finditer(r"\w{0,12}[^\x00-\x7f]\S{0,12}", text))[0]
        logger.warning(
            "%s is not UTF-8 and was read as %s. If %r looks wrong, name the encoding with --encoding.",
            *(path, chosen, example),
        )
    return text


def read_start(path: Path, encoding: str | None = None) -> str:
    """Enough of the text to tell its format. Characters outside ASCII may be wrong."""
    data = read_bytes(path, 16384)
    return _tidy(data.decode(encoding_of(data, encoding), "replace"))


def encoding_of(data: bytes, named: str | None = None) -> str:
    """`named` overrules a guess, but not a byte-order mark."""
    try:
        b"a".decode(named or "utf-8", "ignore")
    except LookupError:
        raise ValueError(f"--encoding {named} is unknown. Use a name such as utf-8, cp1251 or gb18030.") from None
    guess = chardet.detect(data, include_encodings=_LIKELY_ENCODINGS, max_bytes=len(data) + 1)
    is_marked = guess["confidence"] == 1
    return named if named and not is_marked else guess["encoding"] or "utf-8"


def _tidy(text: str) -> str:
    # Joining files leaves byte-order marks at the start of lines; DOS tools end a file with Ctrl-Z.
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = text.replace("\n\ufeff", "\n").lstrip("\ufeff").rstrip("\x1a")
    # Text copied from a chat or a README comes in a Markdown fence.
    return re.sub(r"(?m)^```\w*$", "", text) if text.startswith("```") else text


def json_line(record: dict[str, Any], ascii_only: bool = False) -> str:
    # Some readers end a line at the first three. Surrogates stand for a file name's bytes that are not UTF-8.
    line = json.dumps(record, ensure_ascii=ascii_only)
    return re.sub("[\x85\u2028\u2029\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", line)


def is_json(text: str) -> bool:
    """Also true of near misses, such as comments or single quotes, which are best explained as bad JSON."""
    return bool(re.match(r"""(?:\s|//.*|#.*)*+(\{\s*(["'}/]|$)|\[\s*([\[{"\]/]|$))""", text))


def is_json_lines(text: str) -> bool:
    return bool(re.match(r"\s*+\{[^\n]*\}[ \t]*+\n\s*+\{", text))


def parse_json_lines(text: str, source: object) -> dict[int, Any]:
    """The value of each line that is not blank, by line number."""
    # Not `splitlines`, which would also break a caption at U+2028.
    lines = enumerate(text.split("\n"), start=1)
    return {number: parse_json(line, source, number) for number, line in lines if line.strip()}


def parse_json(text: str, source: object, line: int = 1, slim: Callable[[dict], dict] | None = None) -> Any:
    """`line` is where the text starts in `source`. `slim` may shrink each object as it is read, to save memory."""
    if _is_too_deep(text):
        raise ValueError(f"{source}: JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels. Flatten it.")
    decoder = _DECODER if slim is None else json.JSONDecoder(object_pairs_hook=lambda pairs: slim(_unique_keys(pairs)))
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


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def _is_too_deep(text: str) -> bool:
    if text.count("[") + text.count("{") <= MAX_JSON_DEPTH:
        return False
    unescaped = text.encode("utf-8", "replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _ALL_BUT_JSON_STRUCTURE).replace(b'""', b"")
    outside_strings = b"".join(marks.split(b'"')[::2])
    return any(depth > MAX_JSON_DEPTH for depth in accumulate(map(_DEPTH_STEP.__getitem__, outside_strings)))

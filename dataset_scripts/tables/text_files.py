"""Text, in whatever encoding it was saved."""

import logging
import os
import re
from pathlib import Path

import chardet

from dataset_scripts.tables.packed import read_bytes

logger = logging.getLogger(__name__)

# chardet cannot tell Latin code pages apart by a few accents, so only the Western one stands among them.
_LIKELY_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "cp1251", "koi8-r", "cp1253"),
    *("cp1255", "cp1256", "cp874", "gb18030", "big5hkscs", "cp932", "euc_jis_2004", "cp949"),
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

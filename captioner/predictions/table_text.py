"""Keeps users' text as text in JSON Lines and CSV."""

import json
import re
from typing import Any

_FORMULA = r"(?=[\s\"]*[=+\-@＝＋－＠])"
# Depending on its locale, a spreadsheet also starts a cell after these, quoted or not.
_CELL_BREAK = r"(?<=[;\t\r\n])"


def json_line(record: dict[str, Any], ascii_only: bool = False) -> str:
    # Some readers end a line at the first three. Surrogates stand for a file name's bytes that are not UTF-8.
    line = json.dumps(record, ensure_ascii=ascii_only)
    return re.sub("[\x85\u2028\u2029\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", line)


def text_cell(text: str) -> str:
    return re.sub(rf"(?:\A|{_CELL_BREAK}){_FORMULA}", "'", text)


def file_cell(file: str) -> str:
    """`./` keeps a spreadsheet from evaluating the name, and the path valid."""
    return re.sub(_CELL_BREAK + _FORMULA, "'", re.sub(rf"\A{_FORMULA}", "./", file))

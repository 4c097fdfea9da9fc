"""Keeps users' text as text in JSON Lines."""

import json
import re
from typing import Any


def json_line(record: dict[str, Any], ascii_only: bool = False) -> str:
    # Some readers end a line at the first three. Surrogates stand for a file name's bytes that are not UTF-8.
    line = json.dumps(record, ensure_ascii=ascii_only)
    return re.sub("[\x85\u2028\u2029\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", line)

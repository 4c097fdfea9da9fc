"""Files of predictions: one caption for each item."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

# `007` is a name and no number, and many JSON readers round integers of more than 15 digits.
_COCO_ID = re.compile(r"0|[1-9][0-9]{0,14}")


def check_predictions_path(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in (".json", ".jsonl"):
        raise ValueError(f"{path}: end the name with .json for COCO's results format, or .jsonl for JSON Lines")


def write_predictions(path: str | os.PathLike[str], ids: Sequence[str], captions: Sequence[str]) -> None:
    """Writes `{"image_id", "caption"}` records: to .json a list, as the COCO server takes it; to .jsonl, lines."""
    check_predictions_path(path)
    as_integers = all(_COCO_ID.fullmatch(str(name)) for name in ids)
    records = [
        {"image_id": int(name) if as_integers else name, "caption": caption}
        for name, caption in zip(ids, captions, strict=True)
    ]
    if Path(path).suffix.lower() == ".jsonl":
        write_json_lines(Path(path), records)
    else:
        # Escaped to ASCII, because pycocotools opens the file in the locale's encoding.
        _write(Path(path), json.dumps(records) + "\n")


def write_json_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    # JSON allows these raw, but `str.splitlines` would cut a record at them.
    _write(path, re.sub("[\x85\u2028\u2029\ud800-\udfff]", lambda match: f"\\u{ord(match[0]):04x}", lines))


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="\n")

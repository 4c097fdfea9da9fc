"""Writes files of predictions: one caption for each item."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from captioner.predictions.user_files import UserFile
from dataset_scripts.tables.json_files import json_line

# `007` is a name and no number, and many JSON readers round integers of more than 15 digits.
_COCO_ID = re.compile(r"0|[1-9][0-9]{0,14}")


def check_predictions_path(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in (".json", ".jsonl"):
        raise ValueError(f"{path}: end the name with .json for COCO's results format, or .jsonl for JSON Lines")


def write_predictions(
    path: str | os.PathLike[str], ids: Sequence[str], captions: Sequence[str], overwrite: bool = False
) -> None:
    """Writes `{"image_id", "caption"}` records: to .json a list, as the COCO server takes it; to .jsonl, lines."""
    check_predictions_path(path)
    as_integers = all(_COCO_ID.fullmatch(str(name)) for name in ids)
    records = [
        {"image_id": int(name) if as_integers else name, "caption": caption}
        for name, caption in zip(ids, captions, strict=True)
    ]
    if Path(path).suffix.lower() == ".jsonl":
        write_json_lines(Path(path), records, overwrite)
    else:
        # Escaped to ASCII, because pycocotools opens the file in the locale's encoding.
        write_lines(Path(path), [json.dumps(records)], overwrite)


def write_json_lines(path: Path, records: Iterable[dict[str, Any]], overwrite: bool = False) -> None:
    write_lines(path, map(json_line, records), overwrite)


def write_lines(path: Path, lines: Iterable[str], overwrite: bool) -> None:
    text = "".join(f"{line}\n" for line in lines)
    if path.exists() and not path.is_file():  # A pipe.
        path.write_bytes(text.encode())
        return
    with UserFile(path) as file:
        check_output_file(path, overwrite)  # Again, since it may have appeared during the run.
        file.replace(text.encode())


def check_output_file(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder: name a file to write")
    if path.is_file() and not overwrite:
        raise FileExistsError(f"{path} exists: choose another name, or add --overwrite")
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not os.access(nearest, os.W_OK) or not (nearest == path or nearest.is_dir()):
        raise PermissionError(f"cannot write {path}, because {nearest} is read-only or no folder: choose another place")

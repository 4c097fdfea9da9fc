"""Tells an annotation file's format by its content, and reads it."""

import re
from pathlib import Path

from dataset_scripts.items import Part, ReadOptions
from dataset_scripts.names import has_media_suffix
from dataset_scripts.readers import coco, tgif, token_files
from dataset_scripts.readers.credits import credit_for
from dataset_scripts.readers.rows import read_rows
from dataset_scripts.readers.split_lists import apply_split_lists
from dataset_scripts.tables import binary_format, from_json, is_json, is_json_lines, read_table
from dataset_scripts.text_files import parse_json, read_start, read_text


def file_kind(path: Path, encoding: str | None) -> str:
    """From the start of the file alone: `karpathy`, `json`, `tgif`, `tokens`, `unnumbered` or `table`."""
    if binary_format(path):
        return "table"
    start = read_start(path, encoding)
    if is_json(start):
        return "karpathy" if re.search(r'"images"\s*:\s*\[.*"sentences"\s*:', start, re.DOTALL) else "json"
    lines = [line for line in start.split("\n") if line.strip()][:20]
    if sum(line.strip().count("\t") > 1 for line in lines) > len(lines) / 2:
        return "table"
    patterns = {"tokens": token_files.LINE, "tgif": tgif.LINE, "unnumbered": token_files.UNNUMBERED_LINE}
    for kind, pattern in patterns.items():
        matches = [match for line in lines if (match := pattern.match(line))]
        sure = [match for match in matches if has_media_suffix(match["name"].partition("?")[0])]
        if kind == "unnumbered" and not any(match["caption"] for match in sure):
            continue  # a list of names
        if matches and (len(sure) >= len(lines) / 2 or len(matches) > 0.8 * len(lines)):
            return kind
    return "table"


def read_file(path: Path, options: ReadOptions) -> Part:
    if has_media_suffix(path.name):
        raise ValueError(f"{path} is a picture or clip, not annotations. Name the file of captions, or its folder.")
    kind = file_kind(path, options.encoding)
    if kind in ("tokens", "unnumbered") and not options.named_columns:
        part = token_files.read_token_file(path, options, numbered=kind == "tokens")
    elif kind == "tgif" and not options.named_columns:
        part = tgif.read_tgif(path, options)
    elif kind not in ("json", "karpathy") or (found := _read_json(path, options)) is None:
        table = read_table(path, options.encoding, options.sheet, options.named_columns)
        part = read_rows(table, options, path.parent)
    else:
        part = found
    if not any(item.split for item in part.items) and options.split_column != "none":
        apply_split_lists(part, path, options.encoding)
    if not part.credit.name:
        part.credit = credit_for(path.name, path.parent.name)
    return part


def _read_json(path: Path, options: ReadOptions) -> Part | None:
    """None for JSON Lines."""
    text = read_text(path, options.encoding)
    if is_json_lines(text):
        return None
    document = parse_json(text, path, slim=coco.without_bulk)
    del text
    if coco.is_karpathy(document):
        return coco.read_karpathy(path, document)
    if coco.is_official(document):
        return coco.read_official(path, document)
    return read_rows(from_json(str(path), document), options, path.parent)

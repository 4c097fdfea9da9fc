"""Sentences that have no pictures."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from datasets import Dataset

from dataset_scripts.loading import to_datasets
from dataset_scripts.readers.annotations import read_source
from dataset_scripts.readers.caption_columns import caption_columns
from dataset_scripts.readers.cells import captions_in
from dataset_scripts.readers.format import AnnotationFile
from dataset_scripts.readers.items import Annotations, Credit, Item, ReadOptions
from dataset_scripts.readers.registry import format_of
from dataset_scripts.readers.rows import AnyTable
from dataset_scripts.tables.arrow import read_dataset
from dataset_scripts.tables.json_files import from_json, is_json
from dataset_scripts.tables.names import CAPTION_COLUMN, FILE_COLUMN, ID_COLUMN, plain
from dataset_scripts.tables.reading import read_table
from dataset_scripts.tables.table import Table, checked_caption

_NAME = "sentences"


def load_texts(source: Any, encoding: str | None = None) -> Dataset:
    """Rows as `load_captions` gives them, whose `file` is of no use. A row's captions describe one picture.

    `source` is a text file with a sentence on each line, a table, a list, or any annotations, of which the training
    split is taken.
    """
    options = ReadOptions(encoding=encoding)
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    rows = _file_rows(AnnotationFile(path, options)) if path and path.is_file() else _object_rows(source)
    if rows is None:
        annotations = read_source(source, options, for_training=False)
        items, credit = annotations.splits.get("train", []), annotations.credit
    else:
        items = [Item(f"sentence {number}", "", row) for number, row in enumerate(rows, start=1)]
        credit = Credit(path.name if path else _NAME)
    if not (items := [item for item in items if item.captions]):
        raise ValueError(f"--texts {path or 'list'} holds no sentences to train on. Give one on each line.")
    return to_datasets(Annotations({"train": items}, _NAME, [], {}, [], credit))["train"]


def _object_rows(source: Any) -> list[list[str]] | None:
    if isinstance(source, Dataset):
        return _table_rows(read_dataset(source, "--texts"))
    if isinstance(source, Sequence) and not isinstance(source, str):
        return [captions_in(list(row) if isinstance(row, tuple) else row) for row in source]
    return None


def _file_rows(file: AnnotationFile) -> list[list[str]] | None:
    """None for annotations, which name their pictures."""
    if not isinstance(format_of(file), AnyTable):
        return None
    if file.document is not None:
        is_list = isinstance(file.document, list) and not any(isinstance(row, dict) for row in file.document)
        return _object_rows(file.document) if is_list else _table_rows(from_json(str(file.path), file.document))
    lines = [line.strip() for line in file.text().split("\n")] if file.start else []
    header = re.split(r"[,;\t|]", lines[0]) if lines else []
    has_header = any(CAPTION_COLUMN.fullmatch(plain(name)) for name in header)
    if lines and not has_header and not is_json(file.start):
        return [[checked_caption(line)] for line in lines if line]
    if len(header) == 1 and has_header:
        return [[checked_caption(_unquoted(line))] for line in lines[1:] if line]
    return _table_rows(read_table(file.path, file.options.encoding, None, []))


def _unquoted(line: str) -> str:
    """A table of one column quotes the cells that hold commas, but a typed one does not."""
    return line[1:-1].replace('""', '"') if len(line) > 1 and line[0] == line[-1] == '"' else line


def _table_rows(table: Table) -> list[list[str]] | None:
    if any(pattern.fullmatch(plain(name)) for name in table.columns for pattern in (FILE_COLUMN, ID_COLUMN)):
        return None
    columns = caption_columns(table, table.columns)
    return [[caption for column in columns for caption in captions_in(row.get(column))] for row in table.rows]

"""Parquet files and `datasets` objects as tables. Embedded media and features go to the cache, a batch at a time."""

import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dataset_scripts.cache import embedded_file
from dataset_scripts.tables.names import base_name, has_media_suffix, plain
from dataset_scripts.tables.table import StoredArray, StoredMedia, Table, from_records

_BATCH_ROWS = 64
_SIGNATURES = {
    ".jpg": rb"\xff\xd8",
    ".png": rb"\x89PNG",
    ".gif": rb"GIF8",
    ".webp": rb"RIFF....WEBP",
    ".avi": rb"RIFF....AVI ",
    ".tif": rb"II\*\x00|MM\x00\*",
    ".bmp": rb"BM",
    ".avif": rb"....ftypavi[fs]",
    ".mp4": rb"....ftyp",
    ".webm": rb"\x1aE\xdf\xa3",
}


def read_parquet(path: Path) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
            features = described.get("info", {}).get("features", {})
            return _table(str(path), "Parquet", file.iter_batches(_BATCH_ROWS), features)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        if getattr(error, "errno", None):
            raise  # the disk or the cache, not the format
        raise ValueError(f"{path} cannot be read as Parquet ({error}). Copy or export it again.") from None


def read_dataset(dataset: Any, source: str) -> Table:
    refuse_transform(dataset)
    # In Arrow format nothing is decoded, so media keeps its bytes and clips need no torchcodec.
    return _table(source, "datasets", dataset.with_format("arrow").iter(_BATCH_ROWS), dataset.features.to_dict())


def _table(source: str, kind: str, batches: Iterable[Any], features: dict[str, Any]) -> Table:
    class_names = {column: names for column, feature in features.items() if (names := _class_names(feature))}

    def records() -> Iterator[dict[str, Any]]:
        for batch in batches:
            named = [column for column in batch.schema if plain(column.name) == "features"]
            arrays = {column.name: arrays_in(batch[column.name]) for column in named if holds_numbers(column.type)}
            rows = batch.drop_columns(list(arrays)).to_pylist() or [{} for _ in range(len(batch))]
            for index, row in enumerate(rows):
                row.update({column: cells[index] for column, cells in arrays.items()})
                row.update({column: _with_names(row.get(column), features[column]) for column in class_names})
                yield {column: _stored(cell) for column, cell in row.items()}

    table = from_records(source, kind, enumerate(records(), start=1), "row")
    table.class_names = class_names
    return table


def _class_names(feature: Any) -> list[str]:
    """The names of the first `ClassLabel` at any depth in a feature."""
    if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
        return feature["names"]
    parts = feature.values() if isinstance(feature, dict) else feature if isinstance(feature, list) else ()
    return next(filter(None, map(_class_names, parts)), [])


def _with_names(cell: Any, feature: Any) -> Any:
    if isinstance(cell, list):
        return [_with_names(part, feature) for part in cell]
    while isinstance(feature, list) or (isinstance(feature, dict) and "_type" in feature and "feature" in feature):
        feature = feature[0] if isinstance(feature, list) else feature["feature"]
    if isinstance(cell, dict) and isinstance(feature, dict):
        return {key: _with_names(part, feature.get(key)) for key, part in cell.items()}
    if isinstance(cell, int) and (names := _class_names(feature)):
        return names[cell] if 0 <= cell < len(names) else None
    return cell


def stored_picture(picture: Any) -> str:
    """The path of a PIL image's own file, or of a copy in the cache."""
    import datasets

    return _stored(datasets.Image().encode_example(picture)).path


def _stored(cell: Any) -> Any:
    if isinstance(cell, list) and cell and isinstance(cell[0], dict | bytes):
        return list(map(_stored, cell))
    if isinstance(cell, bytes):
        if not _suffix(cell):
            return _text_if_any(cell)
        cell = {"bytes": cell, "path": None}
    if not (isinstance(cell, dict) and cell.keys() == {"bytes", "path"}):
        return cell
    content, written = cell["bytes"], cell["path"] or ""
    if content is None and (member := re.fullmatch(r"zip://(.+)::(.+)", written)) and Path(member[2]).is_file():
        import fsspec

        with fsspec.open(written) as file:
            content, written = file.read(), member[1]
    if content is None:
        return StoredMedia(base_name(written), written) if written else None
    return stored_media(content, written)


def stored_media(content: bytes, written: str) -> StoredMedia:
    suffix = _suffix(content) or (Path(written).suffix.lower() if has_media_suffix(written) else "")
    path = embedded_file(content, suffix)
    return StoredMedia(base_name(written) or path.name, os.fspath(path))


def _suffix(content: bytes) -> str:
    if b"\0" not in content[:64]:
        return ""  # text, even if it starts with "BM"
    return next((suffix for suffix, start in _SIGNATURES.items() if re.match(start, content, re.DOTALL)), "")


def _text_if_any(content: bytes) -> str | bytes:
    """Some writers store strings without marking them as text."""
    try:
        return content.decode("utf-8")
    except UnicodeDecodeError:
        return content[:60]


def refuse_transform(dataset: Any) -> None:
    if dataset.format["type"] == "custom":
        raise ValueError(
            "The data set has a transform from with_transform or set_transform, which would not run at each step: "
            "captions are read once, and features are cached. Apply it with map, or drop it with with_format(None)."
        )


def stored_array(cell: Any) -> StoredArray:
    """An input's features go to the cache, so that a table of them need not fit in memory."""
    try:
        array = np.asarray(cell, dtype=None if isinstance(cell, np.ndarray) else np.float32)
    except (TypeError, ValueError):
        raise ValueError(
            "its features are not numbers in rows of one width; give a vector, or a list of them"
        ) from None
    np.save(content := io.BytesIO(), array, allow_pickle=False)
    path = embedded_file(content.getvalue(), ".npy")
    return StoredArray(path.stem, str(path))


def holds_numbers(arrow_type: Any) -> bool:
    """Whether an Arrow column holds lists of numbers, at any depth."""
    from pyarrow import types

    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    if not types.is_nested(arrow_type) or not hasattr(arrow_type, "value_type"):
        return False
    inner = arrow_type.value_type
    return types.is_floating(inner) or types.is_integer(inner) or holds_numbers(inner)


def arrays_in(column: Any) -> list[Any]:
    """The cells of an Arrow column of numbers, stored without making a Python object of each number."""
    import pyarrow

    column = column.combine_chunks() if isinstance(column, pyarrow.ChunkedArray) else column
    # A tensor column keeps its cells flat, and their shape in its type.
    shape = column.type.shape if isinstance(column.type, pyarrow.FixedShapeTensorType) else None
    return [_stored_cell(cell, shape) for cell in getattr(column, "storage", column)]


def _stored_cell(cell: Any, shape: list[int] | None) -> Any:
    """A cell that is empty or ragged stays a list, for the row's reader to report."""
    values, sizes = cell.values, []
    if values is None:
        return None
    while hasattr(values.type, "value_type"):
        widths = {-1 if row.values is None else len(row) for row in values}
        if len(widths) != 1 or min(widths) < 1:
            return cell.as_py()
        values = values.flatten()
        sizes.append(widths.pop())
    return stored_array(values.to_numpy(zero_copy_only=False).reshape(shape or (len(cell), *sizes)))

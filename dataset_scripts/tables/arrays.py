"""Cells that hold an input's features. Each goes to the cache, so that a table of them need not fit in memory."""

import io
from typing import Any

import numpy as np

from dataset_scripts.cache.embedded import embedded_file
from dataset_scripts.tables.table import StoredArray


def stored_array(cell: Any) -> StoredArray:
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

"""Arrays of one shape on disk, found by the digest of the file they came from."""

import math
import os
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path

import numpy as np


class FeatureStore:
    """Each writer appends to a pair of files of its own, so any number of processes can share a store.

    `NAME.rows` holds the arrays and `NAME.keys` a line for each. A line is written only once its row is on disk,
    so a writer that is killed loses at most its last batch.
    """

    def __init__(self, folder: Path, shape: tuple[int, ...], dtype: type[np.floating]) -> None:
        self.folder, self.shape, self.dtype = folder, shape, dtype
        self.row_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        self._places: dict[str, tuple[Path, int]] = {}
        self._maps: dict[Path, np.ndarray] = {}
        self._own_name = uuid.uuid4().hex
        self.refresh()

    def refresh(self) -> None:
        """Takes in what has been written since."""
        self._maps = {}
        for keys in sorted(self.folder.glob("*.keys")):
            rows = keys.with_suffix(".rows")
            whole_lines = keys.read_text(encoding="ascii", errors="replace").split("\n")[:-1]
            whole_rows = rows.stat().st_size // self.row_bytes if rows.exists() else 0
            for row, key in enumerate(whole_lines[:whole_rows]):
                self._places.setdefault(key, (rows, row))

    def __contains__(self, key: str) -> bool:
        return key in self._places

    def read(self, keys: Sequence[str]) -> np.ndarray:
        places = [self._places[key] for key in keys]
        return np.stack([self._mapped(file)[row] for file, row in places])

    def _mapped(self, file: Path) -> np.ndarray:
        if file not in self._maps:
            shape = (file.stat().st_size // self.row_bytes, *self.shape)
            self._maps[file] = np.asarray(np.memmap(file, self.dtype, "r", shape=shape))
        return self._maps[file]

    def __getstate__(self) -> dict[str, object]:
        # A data loader's workers map the files themselves; pickling the maps would copy every row.
        return {**vars(self), "_maps": {}}

    def require_space(self, rows: int) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        needed, free = rows * self.row_bytes, shutil.disk_usage(self.folder).free
        if needed > free:
            raise OSError(
                f"The features of {rows:,} files need {needed / 1e9:.1f} GB, but {self.folder} has {free / 1e9:.1f} GB "
                "free. Free some space, or set CAPTIONER_CACHE to a folder on a larger disk."
            )

    def append(self, keys: Sequence[str], rows: np.ndarray) -> None:
        stem = self.folder / self._own_name
        try:
            with stem.with_suffix(".rows").open("ab") as file:
                file.write(rows.astype(self.dtype, copy=False).tobytes())
                file.flush()
                os.fsync(file.fileno())
            with stem.with_suffix(".keys").open("ab") as file:
                file.write("".join(f"{key}\n" for key in keys).encode("ascii"))
        except OSError as error:
            # These files may now end in half a row, so nothing more may follow it.
            self._own_name = uuid.uuid4().hex
            raise OSError(
                f"Cannot write features to {self.folder}: {error.strerror}. Free some space, or set CAPTIONER_CACHE "
                "to another folder. The features written so far are kept."
            ) from error

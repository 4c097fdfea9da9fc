"""Stored features, which a model without a backbone takes in place of pictures."""

import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from .media import MediaError
from .media_limits import Refusal, reason_of

MAX_NUMBERS = 2**24  # in one input
FEATURE_NAMES = ("features", "feat", "feats", "feature", "x")
_NO_BACKBONE = (
    "this model was trained on stored features, and has no backbone to read a picture or clip; give features made as "
    "its training features were, as an array or a .npy file"
)


def read_vectors(source: Any, width: int) -> np.ndarray:
    """An array, a tensor, a list of numbers, or a .npy or .npz file, as (regions, width)."""
    is_path = isinstance(source, str | os.PathLike)
    with naming(os.fspath(source) if is_path else f"<{type(source).__name__}>"):
        if is_path and Path(source).suffix.lower() in (".npy", ".npz"):
            source = read_array_file(Path(source))
        elif not isinstance(source, np.ndarray | Tensor | list | tuple):
            raise Refusal(_NO_BACKBONE)
        else:
            source = source.detach().cpu().float().numpy() if isinstance(source, Tensor) else np.asarray(source)
            if source.ndim > 2 and source.shape[-1] == width:
                raise Refusal("one input is (channels,) or (regions, channels); give several inputs as a list")
            if source.ndim > 2:
                raise Refusal(_NO_BACKBONE)
        vectors = as_vectors(source)
        if vectors.shape[1] != width:
            raise Refusal(f"its features are {vectors.shape[1]} wide, but this model reads {width}; check their source")
        return vectors


def as_vectors(stored: Any) -> np.ndarray:
    """One input's array, perhaps still on disk, as float32 (regions, channels). Final rows of zeros are padding."""
    _check_header(stored.shape, stored.dtype)
    with np.errstate(over="ignore"):
        array = np.asarray(stored).astype(np.float32)
    while array.ndim > 2 and len(array) == 1:
        array = array[0]
    if array.ndim == 3 and array.shape[0] != array.shape[1] == array.shape[2]:
        array = array.transpose(1, 2, 0)  # A square grid with the channels first.
    if array.ndim > 3 or (array.ndim == 3 and not array.shape[0] == array.shape[1] != array.shape[2]):
        raise Refusal(f"the shape {array.shape} does not show which axis is channels; save it as (regions, channels)")
    if not np.isfinite(array).all():
        raise Refusal("its features hold NaN or infinity; compute them again, and pad with zeros")
    vectors = array.reshape(-1, array.shape[-1])
    filled = np.flatnonzero(vectors.any(1))
    return vectors[: filled[-1] + 1 if len(filled) else 1]


def _check_header(shape: tuple[int, ...] | None, dtype: np.dtype) -> None:
    if dtype.kind not in "fiub":
        raise Refusal(f"its features are of type {dtype}, not numbers; save them as float32")
    if not shape or 0 in shape:
        raise Refusal(f"its features have the shape {shape}, which holds no vector; compute them again")
    if math.prod(shape) > MAX_NUMBERS:
        raise Refusal(f"its shape {shape} is over the limit of {MAX_NUMBERS:,} numbers for one input; keep fewer rows")


def stack_vectors(inputs: Sequence[np.ndarray]) -> dict[str, Tensor]:
    """`features` (inputs, regions, channels), and a `feature_mask` if some had to be padded."""
    counts = torch.tensor([len(vectors) for vectors in inputs])
    features = np.zeros((len(inputs), int(counts.max()), inputs[0].shape[1]), np.float32)
    for row, vectors in enumerate(inputs):
        features[row, : len(vectors)] = vectors
    mask = torch.arange(features.shape[1]) < counts[:, None]
    return {"features": torch.from_numpy(features)} | ({} if mask.all() else {"feature_mask": mask})


def read_array_file(path: Path) -> np.ndarray:
    """The array of a file that holds one input. An archive may hold others beside it, such as boxes."""
    if path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            return read_array(file)
    with zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        chosen = names if len(names) == 1 else [name for name in FEATURE_NAMES if name in names]
        if not chosen or "ids" in names:
            raise Refusal(f"it holds the arrays {names[:10]}, not one input's `features`; name it with --features")
        with archive.open(f"{chosen[0]}.npy") as file:
            return read_array(file)


def read_array(file: IO[bytes]) -> np.ndarray:
    shape, _, dtype = read_header(file)
    _check_header(shape, dtype)
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether it is in Fortran order, and the type of the .npy array that starts here."""
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read(file)
    if dtype.hasobject:
        raise Refusal(
            "it holds a pickled array of Python objects, which could run code when loaded; save features as numbers, "
            "padded with zeros or an array for each id, and ids with .astype(str)"
        )
    return shape, is_fortran, dtype


@contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except (Refusal, OSError) as error:
        raise MediaError(name, reason_of(error)) from error
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise MediaError(name, f"it cannot be read as an array of numbers ({error!s:.200}); save it again") from error

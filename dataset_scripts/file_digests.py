"""Identifies pictures, clips and folders of frames by their content."""

import os
from collections.abc import Sequence
from pathlib import Path

import xxhash
from tqdm.auto import tqdm

from dataset_scripts.file_memory import FileMemory, file_stamp, folder_files


def file_digests(paths: Sequence[str]) -> list[str]:
    """A hexadecimal digest for each path. A file is read again only once its size or modification time changes."""
    digests = []
    with FileMemory("digests") as memory:
        for path in tqdm(paths, desc="Hashing files", unit="file", delay=2, leave=False, disable=None):
            stamp = file_stamp(path)
            if (digest := memory.recall(path, stamp)) is None:
                digest = _digest(Path(path))
                memory.remember(path, stamp, digest)
            digests.append(digest)
    return digests


def _digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    if path.is_dir():
        # The names count, because they set the order of the frames.
        for frame in folder_files(str(path)):
            digest.update(os.fsencode(frame.name) + b"\0" + _digest(frame).encode("ascii"))
    else:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()

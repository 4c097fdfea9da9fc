"""Pictures, clips and arrays that came inside another file. Each is kept under the digest of its content."""

import os
from pathlib import Path

import xxhash

from caption_common.atomic import new_link, write_file
from dataset_scripts.cache.location import cache_root


def embedded_file(content: bytes, suffix: str) -> Path:
    """A copy that is missing or damaged is written again."""
    digest = xxhash.xxh3_128_hexdigest(content)
    path = cache_root().absolute() / "embedded" / digest[:2] / (digest + suffix)
    if not path.exists() or path.read_bytes() != content:
        write_file(path, content, durable=False)
    return path


def is_folder_of_views(file: str) -> bool:
    """By its name, since it may lie in any loader's `cache_dir`."""
    return Path(file).match("views/??/" + "[0-9a-f]" * 32)


def folder_of_views(files: list[str]) -> str:
    """Several pictures of one input, linked into a folder, where they are read as the frames of a clip."""
    digest = xxhash.xxh3_128_hexdigest(b"\0".join(map(os.fsencode, files)))
    folder = cache_root().absolute() / "views" / digest[:2] / digest
    folder.mkdir(parents=True, exist_ok=True)
    for number, file in enumerate(files, start=1):
        # The suffix only makes it count as a frame. Its content tells its format.
        new_link(folder / f"{number}-{Path(file).stem[-50:]}.png", file)
    return str(folder)

"""The shards of WebDataset and img2dataset.

No member's name is used as a path. Media goes to the cache under the digest of its content.
"""

import logging
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from dataset_scripts.readers.columns import NoCaptionsError
from dataset_scripts.readers.format import AnnotationFile, Format
from dataset_scripts.readers.items import Annotations, ReadOptions
from dataset_scripts.readers.media_search import readable_name, visible_entries
from dataset_scripts.readers.rows import read_rows, read_samples
from dataset_scripts.tables.arrow import stored_media
from dataset_scripts.tables.names import has_media_suffix, without_media_suffix
from dataset_scripts.tables.reading import binary_format
from dataset_scripts.tables.text_files import decoded, parse_json, read_text, require_within_limits

logger = logging.getLogger(__name__)

_TEXTS = ("txt", "text", "caption")

Sample = dict[str, Any]


class WebDataset(Format):
    """Members of a tar file that follow each other, and whose names agree up to the first dot, are one sample."""

    name = "WebDataset"
    suffixes = (".tar", ".tar.gz", ".tgz")
    outranks_tables = False  # It may only be the archive that the folder's pictures came in.

    def recognises(self, file: AnnotationFile) -> bool:
        return binary_format(file.path) == "tar"

    def read(self, file: AnnotationFile) -> Annotations:
        return read_shard(file.path, file.options)


def read_shard(path: Path, options: ReadOptions) -> Annotations:
    runs: list[tuple[str, Sample]] = []
    names: set[str] = set()
    for name, content in _members(path):
        folder, _, last = name.rpartition("/")
        stem, _, kind = last.partition(".")
        if not runs or runs[-1][0] != f"{folder}/{stem}" or name in names:
            runs.append((f"{folder}/{stem}", {"media": []}))
            names.clear()
        names.add(name)
        sample = runs[-1][1]
        if has_media_suffix(name):
            sample["media"].append(replace(stored_media(content, name), name=name))
        elif kind.lower() == "json":
            sample["json"] = parse_json(decoded(content, f"{path}, {name}", options.encoding), f"{path}, {name}")
        elif kind.lower() in _TEXTS:
            text = decoded(content, f"{path}, {name}", options.encoding)
            sample["txt"] = text.split("\n") if options.text_files == "lines" else [text]
    pictured = [sample for sample in _rejoined(runs, path) if sample["media"]]
    if not any(sample.keys() & {"txt", "json"} for sample in pictured):
        raise NoCaptionsError(f"{path} holds no picture or clip with a .txt or .json of the same name. Unpack it.")
    for sample in pictured:
        sample["media"].sort(key=lambda view: view.name)
    return read_samples(pictured, str(path), WebDataset.name, options, path.parent)


def _rejoined(runs: list[tuple[str, Sample]], path: Path) -> Iterator[Sample]:
    """A key comes again where shards were joined, or where `tar` packed a folder in no order."""
    by_key: dict[str, list[Sample]] = defaultdict(list)
    for key, run in runs:
        by_key[key] += [run] if run != {"media": []} else []
    for key, own in by_key.items():
        parts = [(name, value) for run in own for name, value in run.items() if value]
        if all(run["media"] for run in own):
            yield from own
        elif len(parts) == len(dict(parts)):
            yield {"media": [], **dict(parts)}
        elif any(run["media"] for run in own):
            raise ValueError(
                f"{path}: several inputs or captions are named {key.lstrip('/')}, and lie apart, so they cannot be "
                "paired. Pack each input's files in a row, as `tar --sort=name` does."
            )


def _members(path: Path) -> Iterator[tuple[str, bytes]]:
    """Plain files only: links and devices are passed over."""
    packed, unpacked = path.stat().st_size, 0
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                unpacked += member.size + tarfile.BLOCKSIZE
                require_within_limits(path, packed, member.size, unpacked)
                name = readable_name(member.name).removeprefix("./")
                is_hidden = name.rpartition("/")[2].startswith(".") or name.startswith("__MACOSX")
                if member.isfile() and not is_hidden and (stream := archive.extractfile(member)):
                    yield name, stream.read()
            # tarfile takes a shard that is cut off between two members for a whole one.
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("it has no end mark")
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is damaged or cut off ({error}). Copy or download it again.") from None


class Img2dataset(Format):
    """`00000.parquet` for each shard, with its pictures in it, in `00000/` or in `00000.tar`."""

    name = "img2dataset"

    def recognises(self, file: AnnotationFile) -> bool:
        return binary_format(file.path) == "Parquet" and {"key", "url", "status"} <= set(file.table.columns)

    def find(self, folder: Path, files: list[AnnotationFile]) -> list[AnnotationFile]:
        return super().find(folder, [file for file in files if re.fullmatch(r"\d+\.parquet", file.path.name)])

    def read(self, file: AnnotationFile) -> Annotations:
        path, table, options = file.path, file.table, file.options
        kept = [index for index, row in enumerate(table.rows) if row["status"] == "success"]
        if failed := len(table.rows) - len(kept):
            logger.info("%s: left out %d pictures that img2dataset could not download.", path, failed)
        if not kept:
            return Annotations(str(path), self.name, path.parent, [])
        if (shard := path.with_suffix(".tar")).is_file() and not path.with_suffix("").is_dir():
            return replace(read_shard(shard, options), format=self.name)
        table = replace(table.only(kept), format=self.name)
        column = next((name for name in ("jpg", "png", "webp") if name in table.columns), "file")
        if column == "file":
            _add_files(table.rows, path.with_suffix(""), options.encoding)
        table.columns = [column, *(name for name in table.columns if name not in (column, "txt"))]
        return read_rows(table, replace(options, file_column=options.file_column or column), path.parent)


def _add_files(rows: list[dict], folder: Path, encoding: str | None) -> None:
    """A text file wins over the table's caption: it is where people correct one."""
    names = {entry.name for entry in visible_entries(str(folder), set())} if folder.is_dir() else set()
    pictures = {without_media_suffix(name): name for name in names if has_media_suffix(name)}
    for row in rows:
        row["file"] = f"{folder.name}/{pictures.get(row['key'], str(row['key']) + '.jpg')}"
        if (text := f"{row['key']}.txt") in names:
            row["caption"] = [read_text(folder / text, encoding)]

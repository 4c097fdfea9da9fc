"""What img2dataset writes: `00000.parquet` for each shard, with its pictures in it, in `00000/` or in `00000.tar`."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from dataset_scripts.readers.format import AnnotationFile, Format
from dataset_scripts.readers.items import Part
from dataset_scripts.readers.media_search import visible_entries
from dataset_scripts.readers.rows import read_rows
from dataset_scripts.readers.webdataset import read_shard
from dataset_scripts.tables.names import has_media_suffix, without_media_suffix
from dataset_scripts.tables.reading import binary_format
from dataset_scripts.tables.text_files import read_text

logger = logging.getLogger(__name__)


class Img2dataset(Format):
    name = "img2dataset"

    def recognises(self, file: AnnotationFile) -> bool:
        return binary_format(file.path) == "Parquet" and {"key", "url", "status"} <= set(file.table.columns)

    def find(self, folder: Path, files: list[AnnotationFile]) -> list[AnnotationFile]:
        return super().find(folder, [file for file in files if re.fullmatch(r"\d+\.parquet", file.path.name)])

    def read(self, file: AnnotationFile) -> Part:
        path, table, options = file.path, file.table, file.options
        kept = [index for index, row in enumerate(table.rows) if row["status"] == "success"]
        if failed := len(table.rows) - len(kept):
            logger.info("%s: left out %d pictures that img2dataset could not download.", path, failed)
        if not kept:
            return Part(str(path), self.name, path.parent, [])
        if (shard := path.with_suffix(".tar")).is_file() and not path.with_suffix("").is_dir():
            return replace(read_shard(shard, options), format=self.name)
        rows = [table.rows[index] for index in kept]
        column = next((name for name in ("jpg", "png", "webp") if name in table.columns), "file")
        if column == "file":
            _add_files(rows, path.with_suffix(""), options.encoding)
        columns = list(dict.fromkeys([column, *(name for name in table.columns if name != "txt")]))
        table = replace(table, format=self.name, columns=columns, rows=rows, places=[table.places[i] for i in kept])
        return read_rows(table, replace(options, file_column=options.file_column or column), path.parent)


def _add_files(rows: list[dict], folder: Path, encoding: str | None) -> None:
    """A text file wins over the table's caption: it is where people correct one."""
    names = {entry.name for entry in visible_entries(str(folder), set())} if folder.is_dir() else set()
    pictures = {without_media_suffix(name): name for name in names if has_media_suffix(name)}
    for row in rows:
        row["file"] = f"{folder.name}/{pictures.get(row['key'], str(row['key']) + '.jpg')}"
        if (text := f"{row['key']}.txt") in names:
            row["caption"] = [read_text(folder / text, encoding)]

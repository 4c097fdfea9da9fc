"""Captions as JSON Lines or CSV: one record for each file, appended as soon as it is known."""

import csv
import io
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from captioner.predictions.inputs import identity
from captioner.predictions.json_lines import json_line
from dataset_scripts.tables.formulas import file_cell, text_cell, unguarded

Record = dict[str, Any]  # "file" and "caption"; with --num-captions also "score" and "candidates".


def open_table(
    path: Path, num_captions: int | None, confidence: bool = False, *, resume: bool, overwrite: bool
) -> "Table":
    kind = {".jsonl": _JsonLines, ".ndjson": _JsonLines, ".csv": _Csv}.get(path.suffix.lower())
    if kind is None:
        raise ValueError(f"{path}: the format is not known; end --output with .jsonl or .csv")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path}: it is not a file; choose another --output")
    if path.exists() and not (resume or overwrite):
        raise ValueError(f"{path}: it exists; add --resume to continue it, or --overwrite to replace it")
    return kind(path, num_captions, confidence, resume=resume, overwrite=overwrite)


class Table(ABC):
    """The file is not touched before the first caption, so a run that cannot start loses nothing."""

    def __init__(
        self, path: Path, num_captions: int | None, confidence: bool = False, *, resume: bool, overwrite: bool
    ) -> None:
        self._path, self._num_captions, self._confidence = path, num_captions, confidence
        self._mode = "ab" if resume else "wb" if overwrite else "xb"
        self._done: set[str] = set()
        self._sound_bytes = 0  # What lies beyond is a record that an interrupted run left unfinished.
        self._started = False
        if resume and path.exists():
            with path.open("rb") as stream:
                for file in self._read(stream):
                    self._sound_bytes = stream.tell()
                    if file is not None:
                        self._done.add(identity(file))

    def has(self, file: str) -> bool:
        return bool(self._done) and identity(file) in self._done

    def write(self, record: Record) -> None:
        if not self._started:
            self._start()
        with self._path.open("ab") as stream:
            stream.write(self._line(record).encode("utf-8", "surrogateescape"))

    def _start(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open(self._mode + "+") as stream:
            stream.truncate(self._sound_bytes)
            stream.seek(max(0, self._sound_bytes - 1))
            last = stream.read(1)
            stream.write({b"": self._header().encode("utf-8"), b"\n": b""}.get(last, b"\n"))
        self._started = True

    def _foreign(self, cause: str) -> ValueError:
        return ValueError(f"{self._path}: it cannot be resumed, as {cause}; choose another --output")

    def _header(self) -> str:
        return ""

    @abstractmethod
    def _line(self, record: Record) -> str: ...

    @abstractmethod
    def _read(self, stream: IO[bytes]) -> Iterator[str | None]:
        """Yields after each whole record: its file, or None for a header or a blank line."""


class _JsonLines(Table):
    def _line(self, record: Record) -> str:
        return json_line(record) + "\n"

    def _read(self, stream: IO[bytes]) -> Iterator[str | None]:
        for number, line in enumerate(stream, 1):
            if not line.strip():
                yield None
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                if not re.search(b"[\r\n]", line) and b'{"file": '.startswith(line[:9]):
                    return
                record = None
            if not (isinstance(record, dict) and isinstance(record.get("file"), str) and "caption" in record):
                raise self._foreign(f'line {number} is not an object with "file" and "caption"')
            if ("candidates" in record) != bool(self._num_captions):
                raise self._foreign(f"line {number} was written with another --num-captions")
            if ("confidence" in record) != self._confidence:
                raise self._foreign(
                    f"line {number} was written {'without' if self._confidence else 'with'} --confidence"
                )
            yield record["file"]


class _Csv(Table):
    def _columns(self) -> list[str]:
        own = ["caption", *(["score"] if self._num_captions else []), *(["confidence"] if self._confidence else [])]
        return ["file", *own, *(f"{name}_{rank}" for rank in range(2, (self._num_captions or 1) + 1) for name in own)]

    def _header(self) -> str:
        return ",".join(self._columns()) + "\n"

    def _line(self, record: Record) -> str:
        cells = [file_cell(record["file"])]
        for candidate in record.get("candidates", [record]):
            cells.append(text_cell(candidate["caption"]))
            cells += [candidate[name] for name in ("score", "confidence") if name in candidate]
        cells += [""] * (len(self._columns()) - len(cells))
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerow(cells)
        return text.getvalue()

    def _read(self, stream: IO[bytes]) -> Iterator[str | None]:
        columns, text = self._columns(), ""
        header = stream.readline().decode("utf-8-sig", "replace")
        if header.replace('"', "").rstrip() != ",".join(columns):
            if self._header().startswith(header):
                return
            raise self._foreign(f"its columns are not {', '.join(columns)}")
        yield None
        for number, line in enumerate(stream, 2):
            text += line.decode("utf-8", "surrogateescape")
            if text.count('"') % 2:  # A quoted line break.
                continue
            try:
                cells = next(csv.reader([text], strict=True))
            except csv.Error as error:
                raise self._foreign(f"line {number} is not CSV ({error})") from error
            # A last row of ours is whole only if its last cell is there and closed: a score may have lost digits.
            if text[0] == '"' and text[-1] != "\n" and (len(cells) < len(columns) or text[-1] != '"'):
                return
            if any(cells) and len(cells) != len(columns):
                raise self._foreign(f"line {number} does not have {len(columns)} cells")
            text = ""
            yield unguarded(cells[0]) if any(cells) else None
        # An unfinished record is dropped, but not the rows that a stray quote has swallowed.
        if '\n"' in text.rstrip('"') or text[:1] not in ("", '"'):
            raise self._foreign("a quote in it is never closed")

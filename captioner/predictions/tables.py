"""Captions as JSON Lines, JSON or CSV: one record for each file, appended as soon as it is known."""

import csv
import io
import json
import re
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from captioner.predictions.bulk import identity
from captioner.predictions.outputs import Output, Record, Written
from captioner.predictions.user_files import UserFile
from dataset_scripts.readers.marks import MARK_COLUMN, Mark
from dataset_scripts.tables.table import file_cell, text_cell, unguarded
from dataset_scripts.tables.text_files import json_line

_RECORD_START = b'{"file": '


def open_table(file: UserFile, num_captions: int | None, confidence: bool, resume: bool) -> Output:
    kinds = {".jsonl": _JsonLines, ".ndjson": _JsonLines, ".json": _JsonList, ".csv": _Csv}
    kind = kinds.get(file.path.suffix.lower())
    if kind is None:
        raise ValueError(f"{file.path}: the format is not known; end --output with .jsonl, .json or .csv")
    return kind(file, num_captions, confidence, resume)


class _Table(Output):
    """The file is not touched before the first caption, so a run that cannot start loses nothing."""

    def __init__(self, file: UserFile, num_captions: int | None, confidence: bool, resume: bool) -> None:
        self._file, self._path, self._num_captions, self._confidence = file, file.path, num_captions, confidence
        self._done: set[str] = set()
        self._models: set[str] = set()  # Those whose captions it holds unchanged.
        self._sound_bytes = 0  # Up to the end of the last whole record.
        stream = io.BytesIO(file.content if resume else b"")
        for name in self._read(stream):
            self._sound_bytes = stream.tell()
            if name is not None:
                self._done.add(identity(name))
        self._unfinished = stream.getvalue()[self._sound_bytes :].strip(b"[], \t\r\n")

    def has(self, file: str) -> bool:
        return bool(self._done) and identity(file) in self._done

    def authors(self) -> dict[frozenset[str], Path]:
        return {frozenset([model]): self._path for model in self._models}

    def write(self, written: Written) -> None:
        line = self._line(written.marked()).encode("utf-8", "surrogateescape")
        # A killed run may have left half of this very record. Any other half may be a person's.
        if not (line.startswith(self._unfinished) or self._header().encode().startswith(self._unfinished)):
            raise FileExistsError(
                f"{self._path}: it ends in an unfinished record, {self._unfinished.decode(errors='replace')!r:.80}. "
                "Delete that, or complete it and end its line, and run the command again."
            )
        self._add(line)
        self._unfinished = b""

    def _add(self, line: bytes) -> None:
        if not self._sound_bytes:
            line = self._header().encode() + line
        elif not self._file.content.endswith(b"\n", 0, self._sound_bytes):
            line = b"\n" + line
        self._file.append(line, self._sound_bytes, durable=False)
        self._sound_bytes = len(self._file.content)

    def _foreign(self, cause: str) -> ValueError:
        return ValueError(f"{self._path}: it cannot be resumed, as {cause}; choose another --output")

    def _note_model(self, line: int, cell: Any, captions: list[Any]) -> None:
        try:
            mark = Mark.parse(cell)
        except ValueError as error:
            raise ValueError(f"{self._path}, line {line}: {error}.") from None
        if mark and any(isinstance(caption, str) and mark.covers(caption) for caption in captions):
            self._models.add(mark.model)

    def _header(self) -> str:
        return ""

    @abstractmethod
    def _line(self, record: Record) -> str: ...

    @abstractmethod
    def _read(self, stream: IO[bytes]) -> Iterator[str | None]:
        """Yields after each whole record: its file, or None for a header or a blank line."""


class _JsonLines(_Table):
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
                if not re.search(b"[\r\n]", line) and _starts_a_record(line):
                    return
                record = None
            yield self._file_of(record, number)

    def _file_of(self, record: Any, number: int, unit: str = "line") -> str:
        if not (isinstance(record, dict) and isinstance(record.get("file"), str) and "caption" in record):
            raise self._foreign(f'{unit} {number} is not an object with "file" and "caption"')
        if ("candidates" in record) != bool(self._num_captions):
            raise self._foreign(f"{unit} {number} was written with another --num-captions")
        if ("confidence" in record) != self._confidence:
            raise self._foreign(f"{unit} {number} was written {'without' if self._confidence else 'with'} --confidence")
        others = record["candidates"] if isinstance(record.get("candidates"), list) else []
        captions = [one.get("caption") for one in (record, *others) if isinstance(one, dict)]
        self._note_model(number, record.get(MARK_COLUMN), captions)
        return record["file"]


def _starts_a_record(line: bytes) -> bool:
    return _RECORD_START.startswith(line[: len(_RECORD_START)])


class _JsonList(_JsonLines):
    """Each record takes the place of the closing bracket, and brings a new one."""

    def _add(self, line: bytes) -> None:
        added = (b",\n" if self._sound_bytes else b"[\n") + line.rstrip()
        self._file.append(added + b"\n]\n", self._sound_bytes, durable=False)
        self._sound_bytes += len(added)

    def _read(self, stream: IO[bytes]) -> Iterator[str | None]:
        content = stream.read().rstrip() or b"["
        bodies = [content[:-1]] if content.endswith(b"]") else []
        # A run that was killed left no closing bracket, and perhaps only a part of its last line.
        whole_lines, line_break, last_line = content.rpartition(b"\n")
        if not line_break:
            bodies.append(content)
        elif _starts_a_record(last_line):
            bodies.append(whole_lines)
        for body in (body.rstrip(b", \t\r\n") for body in bodies):
            with suppress(json.JSONDecodeError, RecursionError):
                records = json.loads(body.decode("utf-8-sig", "surrogateescape") + "]")
                stream.seek(len(body))
                return (self._file_of(record, place, "entry") for place, record in enumerate(records, 1))
        raise self._foreign("it is not a JSON list")


class _Csv(_Table):
    def __init__(self, file: UserFile, num_captions: int | None, confidence: bool, resume: bool) -> None:
        ranked, self._last_columns = ["caption"], [MARK_COLUMN]
        if num_captions:
            ranked.append("score")
        if confidence:
            ranked.append("confidence")
            self._last_columns.insert(0, "confidence_kind")
        runners_up = [f"{name}_{rank}" for rank in range(2, (num_captions or 1) + 1) for name in ranked]
        self._first_columns = ["file", *ranked, *runners_up]
        self._lacks_last_columns = False  # As a table does that is older than they are.
        super().__init__(file, num_captions, confidence, resume)

    def _header(self) -> str:
        return ",".join(self._first_columns + self._last_columns) + "\n"

    def _line(self, record: Record) -> str:
        cells = [file_cell(record["file"])]
        for candidate in record.get("candidates", [record]):
            cells.append(text_cell(candidate["caption"]))
            cells += [candidate[name] for name in ("score", "confidence") if name in candidate]
        cells += [""] * (len(self._first_columns) - len(cells)) + [record[name] for name in self._last_columns]
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerow(cells)
        return text.getvalue()

    def _add(self, line: bytes) -> None:
        if self._lacks_last_columns:
            self._add_last_columns()
        super()._add(line)

    def _add_last_columns(self) -> None:
        """The rows keep their bytes, and get empty cells."""
        content = bytes(self._file.content)
        stream, rows, start = io.BytesIO(content), [], 0
        for file in self._read(stream):
            row = content[start : stream.tell()]
            cells = row.rstrip(b"\r\n")
            ending = row[len(cells) :] or b"\n"
            if start == 0:
                cells += ",".join(["", *self._last_columns]).encode()
            elif file is not None:
                cells += b"," * len(self._last_columns)
            rows.append(cells + ending)
            start = stream.tell()
        self._file.replace(b"".join(rows))
        self._sound_bytes, self._lacks_last_columns = len(self._file.content), False

    def _read(self, stream: IO[bytes]) -> Iterator[str | None]:
        header = stream.readline().decode("utf-8-sig", "replace")
        columns = header.replace('"', "").rstrip().split(",")
        self._lacks_last_columns = columns == self._first_columns
        if columns not in (self._first_columns, self._first_columns + self._last_columns):
            if self._header().startswith(header):
                return
            raise self._foreign(f"its columns are not {', '.join(self._first_columns + self._last_columns)}")
        yield None
        text = ""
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
            if any(cells) and not len(self._first_columns) <= len(cells) <= len(columns):
                raise self._foreign(f"line {number} does not have {len(columns)} cells")
            text, row = "", dict(zip(columns, map(unguarded, cells), strict=False))
            self._note_model(number, row.get(MARK_COLUMN), [row[name] for name in row if name.startswith("caption")])
            yield row["file"] if any(cells) else None
        # An unfinished record is one thing, and rows that a stray quote has swallowed are another.
        if '\n"' in text.rstrip('"') or text[:1] not in ("", '"'):
            raise self._foreign("a quote in it is never closed")

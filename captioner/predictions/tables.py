"""Captions as JSON Lines, JSON or CSV: one record for each file, appended as soon as it is known."""

import csv
import io
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from captioner.predictions.inputs import identity
from captioner.predictions.user_files import UserFile
from dataset_scripts.readers.marks import MARK_COLUMN, Mark
from dataset_scripts.tables.formulas import file_cell, text_cell, unguarded
from dataset_scripts.tables.json_files import json_line

Record = dict[str, Any]  # "file", "caption" and its mark; with --num-captions also "score" and "candidates".


def open_table(
    output: UserFile, num_captions: int | None, confidence: bool = False, *, resume: bool, overwrite: bool
) -> "Table":
    path = output.path
    kind = {".jsonl": _JsonLines, ".ndjson": _JsonLines, ".json": _JsonList, ".csv": _Csv}.get(path.suffix.lower())
    if kind is None:
        raise ValueError(f"{path}: the format is not known; end --output with .jsonl, .json or .csv")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path}: it is not a file; choose another --output")
    if path.exists() and not (resume or overwrite):
        raise ValueError(f"{path}: it exists; add --resume to continue it, or --overwrite to replace it")
    return kind(output, num_captions, confidence, resume)


class Table(ABC):
    """The file is not touched before the first caption, so a run that cannot start loses nothing."""

    def __init__(self, output: UserFile, num_captions: int | None, confidence: bool, resume: bool) -> None:
        self._output, self._path, self._num_captions, self._confidence = output, output.path, num_captions, confidence
        self._done: set[str] = set()
        self.models: set[str] = set()  # Those whose captions it holds unchanged.
        self._sound_bytes = 0  # Up to the end of the last whole record.
        stream = io.BytesIO(kept := bytes(output.content) if resume else b"")
        for file in self._read(stream):
            self._sound_bytes = stream.tell()
            if file is not None:
                self._done.add(identity(file))
        self._unfinished = kept[self._sound_bytes :].strip(b"[], \t\r\n")

    def has(self, file: str) -> bool:
        return bool(self._done) and identity(file) in self._done

    def write(self, record: Record) -> None:
        line = self._line(record).encode("utf-8", "surrogateescape")
        # A killed run may have left half of this very record. Any other half may be a person's.
        if not (line.startswith(self._unfinished) or self._header().encode().startswith(self._unfinished)):
            raise FileExistsError(
                f"{self._path}: it ends in an unfinished record, {self._unfinished.decode(errors='replace')!r:.80}. "
                "Delete that, or complete it and end its line, and run the command again."
            )
        self._add(line)
        self._unfinished = b""

    def _add(self, line: bytes) -> None:
        last = bytes(self._output.content[max(0, self._sound_bytes - 1) : self._sound_bytes])
        opening = {b"": self._header().encode(), b"\n": b""}.get(last, b"\n")
        self._output.append(opening + line, self._sound_bytes, durable=False)
        self._sound_bytes = len(self._output.content)

    def _foreign(self, cause: str) -> ValueError:
        return ValueError(f"{self._path}: it cannot be resumed, as {cause}; choose another --output")

    def _note_model(self, line: int, cell: Any, captions: list[Any]) -> None:
        try:
            mark = Mark.parse(cell)
        except ValueError as error:
            raise ValueError(f"{self._path}, line {line}: {error}.") from None
        if mark and any(isinstance(caption, str) and mark.covers(caption) for caption in captions):
            self.models.add(mark.model)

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


class _JsonList(_JsonLines):
    """Each record takes the place of the closing bracket, and brings a new one."""

    def _add(self, line: bytes) -> None:
        added = (b",\n" if self._sound_bytes else b"[\n") + line.rstrip()
        self._output.append(added + b"\n]\n", self._sound_bytes, durable=False)
        self._sound_bytes += len(added)

    def _read(self, stream: IO[bytes]) -> Iterator[str | None]:
        content = stream.read().rstrip()
        # A run that was killed left no closing bracket, and perhaps only a part of its last line.
        cut, _, tail = content.rpartition(b"\n") if b"\n" in content else (content or b"[", b"", b"")
        bodies = [content[:-1]] * content.endswith(b"]") + [cut] * b'{"file": '.startswith(tail[:9])
        for body in (body.rstrip(b", \t\r\n") for body in bodies):
            with suppress(json.JSONDecodeError, RecursionError):
                records = json.loads(body.decode("utf-8-sig", "surrogateescape") + "]")
                stream.seek(len(body))
                return (self._file_of(record, place, "entry") for place, record in enumerate(records, 1))
        raise self._foreign("it is not a JSON list")


class _Csv(Table):
    _lacks_last_columns = False  # As a table does that is older than they are.

    def _last_columns(self) -> list[str]:
        return [*(["confidence_kind"] if self._confidence else []), MARK_COLUMN]

    def _columns(self) -> list[str]:
        return self._first_columns() + self._last_columns()

    def _first_columns(self) -> list[str]:
        ranked = ["caption", *(["score"] if self._num_captions else []), *(["confidence"] if self._confidence else [])]
        return [
            "file",
            *ranked,
            *(f"{name}_{rank}" for rank in range(2, (self._num_captions or 1) + 1) for name in ranked),
        ]

    def _header(self) -> str:
        return ",".join(self._columns()) + "\n"

    def _line(self, record: Record) -> str:
        cells = [file_cell(record["file"])]
        for candidate in record.get("candidates", [record]):
            cells.append(text_cell(candidate["caption"]))
            cells += [candidate[name] for name in ("score", "confidence") if name in candidate]
        cells += [""] * (len(self._first_columns()) - len(cells)) + [record[name] for name in self._last_columns()]
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerow(cells)
        return text.getvalue()

    def _add(self, line: bytes) -> None:
        if self._lacks_last_columns:
            self._add_last_columns()
        super()._add(line)

    def _add_last_columns(self) -> None:
        """The rows keep their bytes, and get empty cells."""
        content, added = bytes(self._output.content), self._last_columns()
        stream, rows, start = io.BytesIO(content), [], 0
        for file in self._read(stream):
            row = content[start : stream.tell()]
            cells = row.rstrip(b"\r\n")
            more = ",".join(["", *added]) if start == 0 else "," * len(added) if file is not None else ""
            rows.append(cells + more.encode() + (row[len(cells) :] or b"\n"))
            start = stream.tell()
        self._output.replace(b"".join(rows))
        self._sound_bytes, self._lacks_last_columns = len(self._output.content), False

    def _read(self, stream: IO[bytes]) -> Iterator[str | None]:
        header, text = stream.readline().decode("utf-8-sig", "replace"), ""
        names, fewest = header.replace('"', "").rstrip().split(","), len(self._first_columns())
        self._lacks_last_columns = names == self._first_columns()
        columns = self._first_columns() if self._lacks_last_columns else self._columns()
        if names != columns:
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
            if any(cells) and not fewest <= len(cells) <= len(columns):
                raise self._foreign(f"line {number} does not have {len(columns)} cells")
            text, row = "", dict(zip(columns, map(unguarded, cells), strict=False))
            self._note_model(number, row.get(MARK_COLUMN), [row[name] for name in row if name.startswith("caption")])
            yield row["file"] if any(cells) else None
        # An unfinished record is one thing, and rows that a stray quote has swallowed are another.
        if '\n"' in text.rstrip('"') or text[:1] not in ("", '"'):
            raise self._foreign("a quote in it is never closed")

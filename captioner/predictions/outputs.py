"""Everywhere that a caption is written: a table, a file beside its input, an explanation in a folder."""

import hashlib
import io
import os
import re
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from captioner.predictions.inputs import identity
from captioner.predictions.marking import marked, texts_of
from captioner.predictions.tables import open_table
from captioner.predictions.user_files import UserFile, is_free
from captioner.predictions.xmp_sidecars import XmpSidecars
from dataset_scripts.readers.marks import Mark
from dataset_scripts.readers.sidecar_marks import add_mark, marks_of
from dataset_scripts.readers.sidecars import caption_file_names
from dataset_scripts.tables.names import has_media_suffix
from dataset_scripts.tables.text_files import read_text
from modeling_captioning.media_streams import is_url

_BLANK_BYTES = 16


class Outputs:
    """Making this refuses, before any work, to overwrite unasked."""

    def __init__(self, args: Any, inputs: list[str], output: UserFile | None) -> None:
        policy = {"resume": args.resume, "overwrite": args.overwrite}
        self._overwrite = args.overwrite
        self._table = output and open_table(output, args.num_captions, args.confidence, **policy)
        self._sidecar_of = partial(sidecar_path, extension=args.caption_extension)
        self._sidecars = args.sidecar and FilePerInput(self._sidecar_of, inputs, **policy)
        self._explanations = args.explain and FilePerInput(partial(explanation_path, args.explain), inputs, **policy)
        self._xmp = args.xmp and XmpSidecars(inputs, args.overwrite, args.adobe_names)
        # For each set of models that may have written a kept caption, a file that holds one.
        self._authors = {frozenset([model]): args.output for model in self._table.models} if self._table else {}
        if args.sidecar and args.resume:
            self._authors |= _authors_of_sidecars(
                {self._sidecar_of(file): Path(file) for file in filter(self._sidecars.has, inputs)}
            )

    def has_marks(self) -> bool:
        return bool(self._authors)

    def require_same_model(self, model: str) -> None:
        for models, path in self._authors.items():
            if model not in models:
                raise ValueError(
                    f"{path}: it cannot be resumed, as another model or prompt wrote it. Give the same --model and "
                    "--prompt as then, or --overwrite in place of --resume, which also replaces people's corrections."
                )

    def has(self, file: str) -> bool:
        kept = [output for output in (self._table, self._sidecars, self._xmp, self._explanations) if output]
        return bool(kept) and all(output.has(file) for output in kept)

    def write(self, record: dict[str, Any], model: str, draw: Callable[[IO[bytes]], object]) -> None:
        file = record["file"]
        if self._table and not self._table.has(file):
            self._table.write(marked(record, model))
        if self._sidecars and not self._sidecars.has(file):
            path, texts = self._sidecar_of(file), texts_of(record)
            if not write_sidecar(path, file, texts, Mark.of(model, texts), self._overwrite):
                raise ValueError(f"{path} appeared during the run and was kept; --overwrite replaces it")
        if self._xmp and not self._xmp.has(file):
            self._xmp.write(file, record["caption"], model)
        if self._explanations and not self._explanations.has(file):
            draw(picture := io.BytesIO())
            with UserFile(self._explanations.target(file), follows_link=False) as explanation:
                if self._overwrite or not explanation.content.strip():
                    explanation.replace(picture.getvalue())


class FilePerInput:
    def __init__(self, target: Callable[[str], Path], inputs: Sequence[str], *, resume: bool, overwrite: bool) -> None:
        self.target, self._resume = target, resume
        owners = dict.fromkeys(map(identity, inputs), "an input")
        existing = []
        for file in inputs:
            path = target(file)
            if (owner := owners.setdefault(identity(str(path)), f"the output for {file}")) != f"the output for {file}":
                raise ValueError(f"{file}: its output, {path}, is also {owner}; rename one of them")
            if not (resume or overwrite) and is_filled(path):
                existing.append(path)
        if existing:
            others = f", as do {len(existing) - 1} more" if len(existing) > 1 else ""
            raise ValueError(f"{existing[0]}: it exists{others}; add --resume to keep it, or --overwrite to replace it")

    def has(self, file: str) -> bool:
        return self._resume and is_filled(self.target(file))


def is_filled(path: Path) -> bool:
    """Labelling tools leave an empty text file beside each picture that has no caption yet."""
    with suppress(ValueError, OSError):
        if path.is_file() and path.stat().st_size < _BLANK_BYTES:
            return bool(read_text(path).strip())
    return os.path.lexists(path)


def sidecar_text(captions: Sequence[str]) -> str:
    return "".join(" ".join(caption.splitlines()) + "\n" for caption in captions)


def write_sidecar(
    path: Path, file: str, captions: Sequence[str], mark: Mark | None, overwrite: bool, wrote: Container[str] = ()
) -> bool:
    """False if a person's text is there, and stays. With no `captions`, the text file is removed."""
    with UserFile(path, follows_link=False) as sidecar:
        if not overwrite and is_filled(path):
            text, marks = sidecar.content.decode(errors="replace"), marks_of({path: Path(file)}).get(path, [])
            if not (text in wrote or all(is_free(line, marks) for line in text.split("\n"))):
                return False
        if mark:  # It is on disk before the text, so that no kill leaves a caption without one.
            with sidecar.explained():
                add_mark(path, Path(file), mark)
        if captions:
            sidecar.replace(sidecar_text(captions).encode())
        else:
            sidecar.remove()
    return True


def _authors_of_sidecars(media_by_sidecar: dict[Path, Path]) -> dict[frozenset[str], Path]:
    authors: dict[frozenset[str], Path] = {}
    for sidecar, marks in marks_of(media_by_sidecar).items():
        with suppress(ValueError, OSError):  # What is not text, no model wrote.
            for line in read_text(sidecar).strip().split("\n") if marks else ():
                if models := frozenset(mark.model for mark in marks if mark.covers(line)):
                    authors.setdefault(models, sidecar)
    return authors


def sidecar_path(file: str, extension: str | None) -> Path:
    """The caption file that it already has, of whatever kind, so that it never gets two."""
    if is_url(file):
        raise ValueError(f"{file}: no file can be written beside a URL; use --output instead of --sidecar")
    path = Path(file) if Path(file).name not in ("", "..") else Path(identity(file))
    is_named_by_stem = not (path.is_dir() or has_media_suffix(path.name))
    paths = [path.parent / name for name in caption_file_names(path.stem if is_named_by_stem else path.name, extension)]
    existing = [one for one in reversed(paths) if os.path.lexists(one)]  # `a.jpg.txt` wins, as it does in reading.
    return next(filter(is_filled, existing), (existing or paths)[0])


def explanation_path(folder: Path, file: str) -> Path:
    """The digest keeps files of one name apart, and gives the same name in every run."""
    whole = identity(file)
    stem = re.sub(r"[^\w-]+", "_", Path(whole).stem)[:40]
    return folder / f"{stem}-{hashlib.sha256(os.fsencode(whole)).hexdigest()[:12]}.png"

"""Outputs that are one file for each input: a caption beside it, or an explanation in a folder."""

import hashlib
import os
import re
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

from caption_cli.caption_inputs import identity
from modeling_captioning.media_streams import is_url


class FilePerInput:
    def __init__(self, target: Callable[[str], Path], inputs: Sequence[str], *, resume: bool, overwrite: bool) -> None:
        self._target, self._resume, self._overwrite = target, resume, overwrite
        owners = dict.fromkeys(map(identity, inputs), "an input")
        existing = []
        for file in inputs:
            path = target(file)
            if (owner := owners.setdefault(identity(str(path)), f"the output for {file}")) != f"the output for {file}":
                raise ValueError(f"{file}: its output, {path}, is also {owner}; rename one of them")
            if not (resume or overwrite) and os.path.lexists(path):
                existing.append(path)
        if existing:
            others = f", as do {len(existing) - 1} more" if len(existing) > 1 else ""
            raise ValueError(f"{existing[0]}: it exists{others}; add --resume to keep it, or --overwrite to replace it")

    def has(self, file: str) -> bool:
        return self._resume and os.path.lexists(self._target(file))

    def write(self, file: str, fill: Callable[[Path], object]) -> None:
        """The target appears whole or not at all, so that resuming can trust it."""
        target = self._target(file)
        unfinished = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                fill(unfinished)
                if self._overwrite or not os.path.lexists(target):
                    unfinished.replace(target)
                else:
                    raise ValueError(f"{target} appeared during the run and was kept; --overwrite replaces it")
            finally:
                unfinished.unlink(missing_ok=True)
        except OSError as error:
            raise OSError(f"{target}: it cannot be written ({error.strerror or error}); check its folder") from error


def sidecar_path(file: str) -> Path:
    if is_url(file):
        raise ValueError(f"{file}: no file can be written beside a URL; use --output instead of --sidecar")
    path = Path(file) if Path(file).name not in ("", "..") else Path(identity(file))
    return path.parent / f"{path.name if path.is_dir() else path.stem}.txt"


def explanation_path(folder: Path, file: str) -> Path:
    """The digest keeps files of one name apart, and gives the same name in every run."""
    whole = identity(file)
    stem = re.sub(r"[^\w-]+", "_", Path(whole).stem)[:40]
    return folder / f"{stem}-{hashlib.sha256(os.fsencode(whole)).hexdigest()[:12]}.png"

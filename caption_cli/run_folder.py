"""The output folder of `captioner train`: whose it is, and whether its run is finished."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from model_cards.record import parse_record
from modeling_captioning.model_folder import RECORD_NAME
from trainers.atomic import holds_model, remove_folder

RUN_VERSION = 1


class RunFolder:
    """While a run lasts, `checkpoints/` holds its lock, its identity (settings and data) and its checkpoints."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.xe_model = path / "xe"
        self.logs = path / "logs"
        self._identity_file = self.checkpoints / "run.json"
        self._lock_file = self.checkpoints / "run.lock"

    @property
    def is_finished(self) -> bool:
        return holds_model(self.path)

    def record(self) -> dict[str, Any]:
        return parse_record((self.path / RECORD_NAME).read_bytes(), str(self.path / RECORD_NAME))

    def saved_identity(self) -> dict[str, Any] | None:
        """None if the folder is free. Refuses a folder that holds anything but a run."""
        if self._identity_file.is_file():
            saved = json.loads(self._identity_file.read_text(encoding="utf-8"))
            if saved.pop("format_version", None) != RUN_VERSION:
                raise ValueError(f"{self.path} holds a run of another version of captioner. Upgrade it to resume.")
            return saved
        if self.is_finished and (self.path / RECORD_NAME).is_file() and (run := self.record().get("run")):
            return {"settings": run["settings"], "data": run["data"]}
        if self.path.exists() and not self.path.is_dir():
            raise FileExistsError(f"{self.path} is a file. Choose another --output-dir.")
        ours = {self.checkpoints, self._lock_file, self._identity_file.with_suffix(".partial")}
        ours |= {self.logs} if self.checkpoints.is_dir() else set()
        found = [*self.path.glob("*"), *self.checkpoints.glob("*")]
        for other in (entry for entry in found if entry not in ours and entry.name != ".DS_Store"):
            raise FileExistsError(
                f"{self.path} is not empty: it holds {other.name}. Choose a new or empty --output-dir; nothing was "
                "changed."
            )
        return None

    def refuse_other_run(self, identity: dict[str, Any]) -> None:
        """Compares the parts of the identity that are given."""
        saved = self.saved_identity()
        if saved is None:
            return
        if changes := differences({part: saved[part] for part in identity}, identity):
            raise FileExistsError(
                f"{self.path} holds another run: {'; '.join(changes)}. Give that run's settings and data to resume "
                "it, or choose another --output-dir; nothing was changed."
            )

    @contextmanager
    def claimed(self, identity: dict[str, Any]) -> Iterator[None]:
        """Holds the folder for this run. The system frees the lock if the process dies."""
        try:
            self.checkpoints.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self._lock_file).acquire(blocking=False)
        except Timeout:
            raise FileExistsError(
                f"Another run is writing to {self.path}. Wait for it, or choose another --output-dir."
            ) from None
        except OSError as error:
            raise OSError(f"Cannot write to {self.path}: {error.strerror}. Choose another --output-dir.") from error
        with lock:
            self.refuse_other_run(identity)
            partial = self._identity_file.with_suffix(".partial")
            partial.write_text(json.dumps({"format_version": RUN_VERSION, **identity}, indent=1), encoding="utf-8")
            partial.replace(self._identity_file)
            try:
                yield
            except (ValueError, OSError):
                # A run that fails before it has saved anything must not bar the corrected command.
                if not self.xe_model.exists() and not any(self.checkpoints.glob("*/checkpoint-*")):
                    self._identity_file.unlink()
                    for stage in filter(Path.is_dir, list(self.checkpoints.iterdir())):
                        remove_folder(stage)
                raise
        remove_folder(self.checkpoints)


def differences(saved: dict[str, Any], given: dict[str, Any]) -> list[str]:
    """In words, how two identities differ."""
    then, now = _flattened(saved), _flattened(given)
    return [
        _difference(name, then.get(name, "not set"), now.get(name, "not set"))
        for name in sorted(then.keys() | now.keys())
        if then.get(name) != now.get(name)
    ]


def _difference(name: str, then: object, now: object) -> str:
    part, _, name = name.partition(".")
    return f"the {name} have changed" if part == "data" else f"{name} was {then} and is now {now}"


def _flattened(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            flat[prefix + name] = value
    return flat

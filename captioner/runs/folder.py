"""The output folder of `captioner train`: whose it is, and whether its run is finished."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from caption_common.atomic import holds_model, remove_folder, write_file
from captioner.runs.stored import StoredRun, differences, opened, portable
from model_cards.record import parse_record
from modeling_captioning.model_folder import RECORD_NAME

_GO_ON = "To train on from its model, name it with --init, and choose a new --output-dir"
_RESUME = "Give that run's settings and data to resume it, or choose another --output-dir"


def model_around(path: Path) -> Path | None:
    """The outermost model folder that `path` is, or lies in."""
    path = path.resolve()
    return next((folder for folder in [*reversed(path.parents), path] if (folder / RECORD_NAME).is_file()), None)


def beside(model: Path, what: str) -> Path:
    """The folder for what shows pictures or names files, such as `my-model-report`. People share a model folder."""
    top = model_around(model) or model.resolve()
    return top.with_name("-".join([*model.resolve().relative_to(top.parent).parts, what]))


class RunFolder:
    """While a run lasts, `checkpoints/` holds its lock, its run.json and its checkpoints."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.xe_model = path / "xe"
        self.logs = path / "logs"
        self._run_file = self.checkpoints / "run.json"
        self._lock_file = self.checkpoints / "run.lock"

    def stage_model(self, objective: str) -> Path:
        """Where a stage leaves its model for the next."""
        return self.path / objective

    @property
    def is_finished(self) -> bool:
        return holds_model(self.path)

    def record(self) -> dict[str, Any]:
        return parse_record((self.path / RECORD_NAME).read_bytes(), str(self.path / RECORD_NAME))

    def saved_run(self) -> StoredRun | None:
        """None if the folder is free. Refuses a folder that holds anything but a run."""
        if self._run_file.is_file():
            return opened(json.loads(self._run_file.read_bytes()), self.path)
        if self.is_finished and (self.path / RECORD_NAME).is_file() and (run := self.record().get("run")):
            return opened(run, self.path)
        if self.path.exists() and not self.path.is_dir():
            raise FileExistsError(f"{self.path} is a file. Choose another --output-dir.")
        if self.is_finished:
            raise FileExistsError(f"{self.path} holds a model, and was left as it is. {_GO_ON}.")
        ours = {self.checkpoints, self._lock_file}
        ours |= set(self.checkpoints.glob("*.partial"))
        ours |= {self.logs} if self.checkpoints.is_dir() else set()
        found = [*self.path.glob("*"), *self.checkpoints.glob("*")]
        if others := [entry.name for entry in found if entry not in ours and entry.name != ".DS_Store"]:
            raise FileExistsError(
                f"{self.path} holds {others[0]}, and was left as it is. Choose an empty --output-dir."
            )
        return None

    def refuse_other_run(self, run: StoredRun) -> None:
        if (saved := self.saved_run()) and (changes := differences(saved, run)):
            remedy = _GO_ON if self.is_finished else _RESUME
            raise FileExistsError(
                f"{self.path} holds another run: {'; '.join(changes)}. {remedy}; nothing was changed."
            )

    def refuse_other_start(self, flags: dict[str, Any]) -> None:
        """Comes before the settings are resolved, since those of another start would not fit the saved ones."""
        if saved := self.saved_run():
            start = portable({name: flags[name] for name in flags.keys() & {"init", "model", "backbone"}})
            self.refuse_other_run({"settings": saved["settings"] | start, "given": saved.get("given", [])})

    @contextmanager
    def claimed(self, run: StoredRun) -> Iterator[None]:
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
            self.refuse_other_run(run)
            write_file(self._run_file, json.dumps(run, indent=1))
            try:
                yield
            except (ValueError, OSError):
                # A run that fails before it has saved anything must not bar the corrected command.
                has_model = any(self.stage_model(name).exists() for name in ("text", "xe"))
                if not has_model and not any(self.checkpoints.rglob("*.safetensors")):
                    self._run_file.unlink()
                    for stage in filter(Path.is_dir, list(self.checkpoints.iterdir())):
                        remove_folder(stage)
                raise
        remove_folder(self.checkpoints)

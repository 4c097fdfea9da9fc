"""Pushes to the Hub during training, in the background, and fetches a pushed checkpoint again.

At each checkpoint, `--hub-strategy every_save` (the default) pushes the model, `checkpoint` also `last-checkpoint/`,
`all_checkpoints` also `checkpoint-N/`, and `end` nothing. Uploads run in the background, and one that fails is a
warning. A waiting checkpoint is skipped for a newer one, except under `all_checkpoints` or `--hub-always-push`. To
start anew in place of resuming, delete `latest_checkpoint.json` from the repository.
"""

import json
import logging
import re
import shutil
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import RemoteEntryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import tqdm as hub_tqdm
from tqdm import tqdm

from caption_common.atomic import new_folder
from modeling_captioning.hub_upload import check_repository, commit_files, files_under
from modeling_captioning.model_folder import CARD_NAME
from modeling_captioning.modeling_base import Captioner

logger = logging.getLogger(__name__)

# It names the newest checkpoint, and goes up in the same commit. Others in the repository may be an older run's.
POINTER_NAME, POINTER_VERSION = "latest_checkpoint.json", 1
_CHECKPOINT_PATH = re.compile(r"([a-z]+/)?(last-checkpoint|checkpoint-\d+)")


@dataclass
class HubCheckpoints:
    """Follows `hub_strategy` and `hub_always_push`, with the names of `Trainer`.

    Attributes:
        private: What the user asked for. Nothing goes up while the repository is otherwise.
        place: Where numbered checkpoints go, such as `xe/`.
        stage_models: Model folders without which a checkpoint could not be resumed. They go up under their names.
        note: Goes into the pointer.
    """

    repo_id: str
    strategy: str
    always_push: bool = False
    token: str | None = field(default=None, repr=False)
    revision: str | None = None
    private: bool | None = None
    place: str = ""
    stage_models: list[Path] = field(default_factory=list)
    note: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._api = HfApi(token=self.token)
        self._uploader = ThreadPoolExecutor(1)
        # The client's bars share a registry with ours, but under a lock of their own.
        hub_tqdm.set_lock(tqdm.get_lock())
        self._uploads: list[tuple[Future, Path]] = []

    @property
    def keeps_checkpoints(self) -> bool:
        return self.strategy in ("checkpoint", "all_checkpoints")

    def push(self, model: Captioner, checkpoint: Path, is_last_step: bool) -> None:
        """Takes a copy and returns: training goes on to change the model, and to delete the checkpoint.

        There are never more than two copies: one that is going up, and this one.
        """
        if self.always_push or self.strategy == "all_checkpoints":
            self.wait(spare=1)
        else:
            for upload, copy in self._uploads:
                if upload.cancel():  # One that has not begun gives way to this newer one.
                    shutil.rmtree(copy, ignore_errors=True)
        step, copy = int(checkpoint.name.removeprefix("checkpoint-")), checkpoint.with_name(f".push-{checkpoint.name}")
        try:
            with new_folder(copy) as folder:
                model.save_pretrained(folder)
                (folder / CARD_NAME).write_text(f"This captioner is in training, at step {step}.\n", encoding="utf-8")
                if self.keeps_checkpoints:
                    path = "last-checkpoint" if self.strategy == "checkpoint" else self.place + checkpoint.name
                    shutil.copytree(checkpoint, folder / path)
                    pointer = {"format_version": POINTER_VERSION, "path": path, "step": step, **self.note}
                    content = json.dumps(pointer | {"is_last_step": is_last_step}, indent=1)
                    (folder / POINTER_NAME).write_text(content, encoding="utf-8")
        except OSError as error:
            _warn(step, error)
        else:
            self._uploads.append((self._uploader.submit(self._upload, copy, step), copy))

    def _upload(self, copy: Path, step: int) -> None:
        try:
            files = files_under(copy)
            for model in self.stage_models if self.keeps_checkpoints else []:
                files |= {f"{model.name}/{file.name}": file for file in model.glob("*") if file.is_file()}
            # Each folder of this commit holds a model, or a checkpoint of one.
            places = {path[: path.rfind("/") + 1] for path in files}
            check_repository(self.repo_id, self.private, self.token)
            message = f"Training in progress, step {step}"
            commit_files(self._api, self.repo_id, files, places, self.revision, commit_message=message)
            self.stage_models = []
        except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
            _warn(step, error)
        finally:
            shutil.rmtree(copy, ignore_errors=True)

    def wait(self, spare: int = 0) -> None:
        """Until no more than `spare` uploads are unfinished."""
        self._uploads = [(upload, copy) for upload, copy in self._uploads if not upload.done()]
        for upload, _ in self._uploads[: len(self._uploads) - spare]:
            logger.info("Waiting for an upload to %s.", self.repo_id)
            upload.result()

    def latest(self) -> dict[str, Any] | None:
        """The pointer, if the repository has one."""
        with tempfile.TemporaryDirectory() as cache:
            try:
                file = self._api.hf_hub_download(self.repo_id, POINTER_NAME, revision=self.revision, cache_dir=cache)
            except (RemoteEntryNotFoundError, RevisionNotFoundError):
                return None
            content = Path(file).read_bytes()
        try:
            pointer = json.loads(content)
            if pointer["format_version"] <= POINTER_VERSION and _CHECKPOINT_PATH.fullmatch(pointer["path"]):
                return pointer | {"step": int(pointer["step"])}
        except (ValueError, LookupError, TypeError):
            pass
        raise ValueError(f"{POINTER_NAME} in {self.repo_id} is damaged or of a newer format. Delete it, or upgrade.")

    def pull_checkpoint(self, pointer: dict[str, Any], run: Path) -> None:
        logger.info("Fetching %s from %s.", pointer["path"], self.repo_id)
        self.pull(pointer["path"], run / f"checkpoint-{pointer['step']}")

    def pull(self, path: str, target: Path) -> None:
        """The files directly in one folder of the repository."""
        with new_folder(target) as folder:
            patterns: dict[str, Any] = {"allow_patterns": f"{path}/*", "ignore_patterns": f"{path}/*/*"}
            self._api.snapshot_download(self.repo_id, revision=self.revision, local_dir=folder / ".pull", **patterns)
            for file in (folder / ".pull" / path).iterdir():
                file.rename(folder / file.name)
            shutil.rmtree(folder / ".pull")


def _warn(step: int, error: Exception) -> None:
    reason = str(error).strip().partition("\n")[0]
    logger.warning("Step %d could not be pushed, and training goes on: %s", step, reason or type(error).__name__)

"""A run's repository on the Hub: what each stage pushes to it, and resuming from it on another machine."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers.trainer_utils import HubStrategy

from captioner.pushing import say_what_goes_up, upload_model
from captioner.runs.folder import RunFolder
from captioner.runs.settings import Layer, Settings
from captioner.runs.stored import StoredRun, differences, opened
from modeling_captioning.hub_upload import check_repository, open_repository
from trainers.hub_checkpoints import POINTER_NAME, HubCheckpoints


class RunRepository:
    """Checks the token and the repository at once. Only `create` and the pushes change anything on the Hub."""

    def __init__(self, given: Layer, folder: RunFolder) -> None:
        """`given` holds the training arguments that the user set."""
        self.folder = folder
        name = given.get("hub_model_id") or folder.path.resolve().name
        repo_id, found = check_repository(name, given.get("hub_private_repo"), given.get("hub_token"))
        self.checkpoints = HubCheckpoints(
            repo_id,
            HubStrategy(given.get("hub_strategy", "every_save")).value,
            given.get("hub_always_push", False),
            given.get("hub_token"),
            given.get("hub_revision"),
            given.get("hub_private_repo"),
        )
        is_wanted = found is not None and self.checkpoints.keeps_checkpoints and folder.saved_run() is None
        pointer = self.checkpoints.latest() if is_wanted else None
        self._pointer: dict[str, Any] | None = None
        if pointer and "run" in pointer:  # A trainer that was used alone pushes no run.
            self._pointer = pointer | {"run": opened(pointer["run"])}

    def create(self) -> None:
        """Makes the repository if need be. Comes after the data's checks, so that a refused run leaves none behind."""
        hub = self.checkpoints
        say_what_goes_up(open_repository(hub.repo_id, hub.private, hub.token))

    @property
    def unfinished_run(self) -> StoredRun | None:
        """A run that has pushed checkpoints, but not its last."""
        pointer = self._pointer
        return pointer["run"] if pointer and not (pointer["is_last_stage"] and pointer["is_last_step"]) else None

    def refuse_other_run(self, run: StoredRun) -> None:
        if (pushed := self.unfinished_run) and (changes := differences(pushed, run)):
            raise FileExistsError(
                f"{self.checkpoints.repo_id} holds the checkpoints of another run: {'; '.join(changes)}. Give that "
                f"run's settings and data to resume it, choose another --hub-model-id, or delete {POINTER_NAME} there."
            )

    def fetch_run(self, run: StoredRun, settings: Settings) -> None:
        """Fills an empty folder from the repository, if that holds this run."""
        pointer = self._pointer
        if pointer and not differences(pointer["run"], run):
            for model in self._models_before(pointer["stage"], settings):
                self.checkpoints.pull(model.name, model)
            self.checkpoints.pull_checkpoint(pointer, self.folder.checkpoints / pointer["stage"])

    def for_stage(self, objective: str, settings: Settings, run: StoredRun) -> HubCheckpoints:
        """Each stage counts its steps from 0, so its checkpoints go where its model lies in the output folder."""
        is_last = objective == settings.stages[-1]
        return replace(
            self.checkpoints,
            place="" if is_last else f"{objective}/",
            stage_models=self._models_before(objective, settings),
            note={"stage": objective, "is_last_stage": is_last, "run": run},
        )

    def _models_before(self, objective: str, settings: Settings) -> list[Path]:
        return [self.folder.stage_model(name) for name in settings.stages[: settings.stages.index(objective)]]

    def push_model(self, folder: Path) -> str:
        hub = self.checkpoints
        return upload_model(folder, hub.repo_id, hub.private, hub.token, hub.revision)

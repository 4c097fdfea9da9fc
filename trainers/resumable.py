"""A `Trainer` that can be killed at any moment, and then goes on to the same weights."""

import json
import logging
import zipfile
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import TrainOutput, suppress_progress_bars

from caption_common.atomic import model_files, new_folder, remove_folder
from modeling_captioning.hub_upload import STATE_NAME, open_repository
from modeling_captioning.modeling_base import Captioner
from trainers.callbacks import EpochEndsWithItsLastStep, LossNotFiniteError, StopSignals
from trainers.hub_checkpoints import HubCheckpoints

logger = logging.getLogger(__name__)

CHECKPOINT_VERSION = 1
_BEST_NAME = "best_weights.safetensors"


@dataclass
class BestModel:
    """`summary` holds the step, its scores and some of its captions; `weights` all that training can change."""

    value: float | None = None
    summary: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)


class ResumableTrainer(Trainer):
    captioner: Captioner  # `model` is the same, unless `Trainer` has compiled it.
    processing_class: Any

    def __init__(self, *args: Any, callbacks: list[Any] | None = None, **kwargs: Any) -> None:
        self._signals = StopSignals()
        self._best = BestModel()
        self._passes = (0, 0)
        super().__init__(*args, callbacks=[EpochEndsWithItsLastStep(), *(callbacks or []), self._signals], **kwargs)
        self._search_trial: Any = None
        self.hub: HubCheckpoints | None = None  # In the first process only.
        if self.args.push_to_hub and self.is_world_process_zero():
            self.hub = HubCheckpoints(
                self.hub_model_id,
                self.args.hub_strategy,
                self.args.hub_always_push,
                self.args.hub_token,
                self.args.hub_revision,
                self.args.hub_private_repo,
            )

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """As in `Trainer`, except that a new repository is private unless a public one is asked for."""
        if self.is_world_process_zero():
            name = self.args.hub_model_id or Path(self.args.output_dir).resolve().name
            private = self.args.hub_private_repo if private is None else private
            self.hub_model_id = open_repository(name, private, token or self.args.hub_token)
            self.push_in_progress = None

    @property
    def _run_folder(self) -> Path:
        """In a hyperparameter search, each trial has its own."""
        return Path(self._get_output_dir(self._search_trial))

    def train(
        self, resume_from_checkpoint: str | Path | bool | None = None, trial: Any = None, **kwargs: Any
    ) -> TrainOutput:
        resume = resume_from_checkpoint or self.args.resume_from_checkpoint
        self._search_trial = trial
        if resume is True:
            self._fetch_pushed_checkpoint()
        found = checkpoints_in(self._run_folder)
        if found and not resume:
            raise FileExistsError(
                f"{found[-1]} is a checkpoint of an earlier run. Call train(resume_from_checkpoint=True) to go on "
                "from it, or choose another output_dir."
            )
        for folder in found[-1:] if resume is True else filter(None, [resume]):
            _require_whole(Path(folder), needs_optimizer=not self.args.save_only_model)
        self._best, self._passes = BestModel(), (0, 0)
        # Given a processor, `Trainer` overwrites the model's start and end tokens with the tokenizer's.
        self.processing_class = None
        with suppress_progress_bars() if self.hub else nullcontext():
            try:
                return super().train(str(resume) if isinstance(resume, Path) else resume, trial, **kwargs)
            except LossNotFiniteError:
                raise self._divergence("loss is") from None
            finally:
                self.is_in_train = False  # `Trainer` leaves it set after an error.
                self.processing_class = self.captioner.processor
                self._signals.release()
                if self.hub:
                    self.hub.wait()

    def _fetch_pushed_checkpoint(self) -> None:
        is_needed = self.hub and self.hub.keeps_checkpoints and not checkpoints_in(self._run_folder)
        if self.hub and is_needed and (pointer := self.hub.latest()):
            self.hub.pull_checkpoint(pointer, self._run_folder)
        self.accelerator.wait_for_everyone()

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        # Each pass gets a random stream of its own: processes draw different samples, and a resumed run the same.
        step = self.state.global_step
        self._passes = (step, self._passes[1] + 1 if self._passes[0] == step else 1)
        entropy = np.random.SeedSequence([self.args.seed, self.args.process_index, *self._passes])
        seed = int(entropy.generate_state(1)[0])
        (torch.default_generator.manual_seed if self.args.device.type == "cpu" else torch.manual_seed)(seed)
        loss = super().training_step(model, inputs, num_items_in_batch)
        self._signals.note_loss(loss)
        return loss

    def _divergence(self, what: str) -> ValueError:
        found = checkpoints_in(self._run_folder)
        kept = f" The last good checkpoint is {found[-1]}." if found else ""
        return ValueError(
            f"The {what} not finite at step {self.state.global_step}. Lower the learning rate "
            f"({self.args.learning_rate:g}), or train without fp16.{kept}"
        )

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """No hook can make `Trainer` write a checkpoint whole or not at all."""
        if not all(weight.isfinite().all() for weight in self.model.parameters() if weight.requires_grad):
            raise self._divergence("weights are")
        if self.args.should_save:
            checkpoint = self._run_folder / f"checkpoint-{self.state.global_step}"
            with new_folder(checkpoint) as folder:
                self._write_checkpoint(folder)
            if self.hub and self.hub.strategy != "end" and trial is None:
                self.callback_handler.on_push_begin(self.args, self.state, self.control)
                self.hub.push(self.captioner, checkpoint, is_last_step=self.control.should_training_stop)
            for old in checkpoints_in(self._run_folder)[: -(self.args.save_total_limit or 0)]:
                remove_folder(old)
        self.accelerator.wait_for_everyone()

    def _write_checkpoint(self, folder: Path) -> None:
        self.captioner.save_checkpoint(folder)
        if not self.args.save_only_model:
            torch.save(self.optimizer.state_dict(), folder / OPTIMIZER_NAME)
            torch.save(self.lr_scheduler.state_dict(), folder / SCHEDULER_NAME)
            if self.accelerator.scaler is not None:
                torch.save(self.accelerator.scaler.state_dict(), folder / SCALER_NAME)
        for callback in [*self.callback_handler.callbacks, self.control]:
            if type(callback).__name__ in self.state.stateful_callbacks:
                self.state.stateful_callbacks[type(callback).__name__] = callback.state()
        self.state.save_to_json(folder / TRAINER_STATE_NAME)
        safetensors.torch.save_file(self._best.weights, folder / _BEST_NAME)
        state = {"format_version": CHECKPOINT_VERSION, "best_value": self._best.value, "best": self._best.summary}
        (folder / STATE_NAME).write_text(json.dumps(state, indent=2), encoding="utf-8")

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """No hook can keep `Trainer` from loading the weights in its own way."""
        folder = Path(resume_from_checkpoint)
        if not (folder / STATE_NAME).is_file():
            raise ValueError(f"{folder} is not a checkpoint: it has no {STATE_NAME}. Name a checkpoint-N folder.")
        state = json.loads((folder / STATE_NAME).read_text(encoding="utf-8"))
        if state["format_version"] > CHECKPOINT_VERSION:
            raise ValueError(f"{folder} was written by a newer version of captioner. Upgrade it to resume.")
        self.captioner.load_checkpoint(folder)
        # Read, not mapped: the checkpoint is deleted while they are in use, which Windows would refuse.
        weights = safetensors.torch.load((folder / _BEST_NAME).read_bytes())
        self._best = BestModel(state["best_value"], state["best"], weights)
        logger.info("Resuming from %s.", folder)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As in `Trainer`, but with no pickle of the arguments."""
        self._write_model(output_dir)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def _write_model(self, output_dir: str | None = None) -> None:
        if self.args.should_save:
            with model_files(Path(output_dir or self.args.output_dir)) as folder:
                self.captioner.save_pretrained(folder)
        self.accelerator.wait_for_everyone()


def _require_whole(folder: Path, needs_optimizer: bool) -> None:
    """Without its optimiser, `Trainer` would go on in silence, to other weights."""
    if not folder.name.startswith(("checkpoint-", "last-checkpoint")) or not folder.is_dir():
        return
    needed = [STATE_NAME, _BEST_NAME, TRAINER_STATE_NAME]
    if needs_optimizer:
        needed += [OPTIMIZER_NAME, SCHEDULER_NAME]
    for file in sorted({*folder.iterdir(), *(folder / name for name in needed)}):
        try:
            if file.suffix == ".json":
                json.loads(file.read_bytes())
            elif file.suffix == ".safetensors":
                safetensors.safe_open(file, "pt")
            elif file.suffix == ".pt":
                with zipfile.ZipFile(file) as archive:
                    if name := archive.testzip():
                        raise ValueError(f"{name} fails its checksum")
        except (OSError, ValueError, zipfile.BadZipFile, safetensors.SafetensorError) as error:
            raise ValueError(
                f"The checkpoint {folder} is damaged: {file.name} cannot be read ({error}). Copy it again, or delete "
                "that folder to go on from the checkpoint before it, or from the start of its stage."
            ) from None


def checkpoints_in(run: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in run.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdecimal()]
    return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))

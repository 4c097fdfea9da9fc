"""The adapter for any `AutoModelForImageTextToText` model of transformers."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from datasets import Dataset
from torch import Tensor, nn
from transformers import PreTrainedModel

from modeling_captioning.backbones import portable_name
from modeling_captioning.decoding_cider import NgramFrequencies
from modeling_captioning.decoding_consensus import best_agreeing
from modeling_captioning.decoding_options import describe_decoding
from modeling_captioning.devices import wants_hub_kernels
from modeling_captioning.hub_download import pinned
from modeling_captioning.hub_upload import upload_saved
from modeling_captioning.losses import target_log_probs
from modeling_captioning.model_folder import ExtraFiles
from modeling_captioning.modeling_base import CaptionerOutput
from modeling_captioning.predictor import DETAILS, Caption, Captions, by_input
from modeling_captioning.processing_captioning import IGNORED
from modeling_captioning.vocabulary import whole_length
from trainers.adapters.base import Adapter, Rollouts, Tensors
from trainers.adapters.stock import decoding, lora
from trainers.adapters.stock.folder import read_description, write_folder
from trainers.adapters.stock.loading import ProcessorPair, change_image_processor, load_processor, load_stock_model
from trainers.adapters.stock.policy import DropoutSwitch, Policy, generation_config_of_all
from trainers.adapters.stock.probe import refusing, require_faithful_replay
from trainers.adapters.stock.prompts import prompter_for
from trainers.adapters.stock.rows import StockRows
from trainers.adapters.stock.tower import CachedTower, find_tower

logger = logging.getLogger(__name__)

_TRAINED_WEIGHTS = "trained_weights.safetensors"
_USUAL_STEPS = 40


class StockCaptioner(Adapter):
    """A captioner of transformers, such as BLIP, GIT or a chat model, with the settings to fine-tune it.

    Give it to a trainer as the model. The model is trained in place, and is saved as a stock folder.

    Args:
        model: A model, a `PeftModel`, or the folder or Hub id of one.
        processor: Its processor, or `(image_processor, tokenizer)`. By default, those saved with the model.
        prompt: The request to a chat model; for other models, words that each caption follows. By default, the
            prompt that this package last trained the model with.
        image_processor: Settings to change in the image processor, such as `{"do_image_splitting": False}`.
        lora_rank: Train LoRA adapters of this rank, and not the weights themselves.
        merge_lora: Save the whole model, and not only its adapters. True unless it came with adapters, or is quantised.
        frozen_weights: Under LoRA, how the other weights are loaded: float32, bfloat16 or 4bit.
        attn_implementation: As in transformers, such as "eager" or "flash_attention_2". It is not saved.
        num_frames: Of a clip, for a model that reads clips. By default its own number, or 8.
        train_backbone: Also train the vision tower.
        max_caption_length: Tokens of a caption. By default, what keeps the training captions whole.
        dtype, hub_options: For loading.
    """

    # Each sample reads the whole prompt again, and the tower's output does not say which input a tile is of.
    confidence_samples = 8
    confidence_batch_size = 1
    calibration_inputs = (64, 8)

    def __init__(
        self,
        model: Any,
        processor: Any = None,
        *,
        prompt: str | None = None,
        image_processor: dict[str, Any] | None = None,
        lora_rank: int | None = None,
        merge_lora: bool | None = None,
        frozen_weights: str | None = None,
        attn_implementation: str | None = None,
        num_frames: int | None = None,
        train_backbone: bool = False,
        max_caption_length: int | None = None,
        dtype: Any = torch.float32,
        **hub_options: Any,
    ) -> None:
        is_named = isinstance(model, str | Path)
        source = model if is_named else getattr(model, "name_or_path", "")
        self.files = ExtraFiles(read_description(source, **hub_options), str(source))
        earlier = self.record().get("model", {})
        if is_named:
            # Adapters have learnt to make up for the rounding of the weights beneath them.
            frozen_weights = frozen_weights or ("4bit" if earlier.get("frozen_weights") == "4bit" else None)
            model = load_stock_model(source, dtype, frozen_weights, attn_implementation, **hub_options)
        elif frozen_weights or attn_implementation:
            name = "frozen_weights" if frozen_weights else "attn_implementation"
            raise ValueError(f"{name} applies when a model is loaded. Give its folder or Hub id.")
        self._peft = model if hasattr(model, "get_base_model") else None
        self.model = model.get_base_model() if self._peft else model
        with refusing(self.model):
            _require_captioner(self.model)
        if self.model.use_kernels and not wants_hub_kernels():
            self.model.reset_kernels()
        path = self.model.name_or_path
        self._name = earlier.get("base_model") or (portable_name(path) if path else type(self.model).__name__)
        self._loaded_revision = pinned(source, **hub_options)["revision"] if is_named else None
        self._base_revision = earlier.get("revision") if earlier else self._loaded_revision
        self.processor = ProcessorPair(*processor) if isinstance(processor, tuple) else processor
        self.processor = self.processor or load_processor(source, **hub_options)
        with refusing(self.model):
            if image_processor:
                change_image_processor(self.processor, image_processor)
            self.prompter = prompter_for(
                self.model, self.processor, earlier.get("prompt") if prompt is None else prompt
            )
            # A record names the number of frames only if it is over 1.
            if frames := num_frames or (earlier and earlier.get("num_frames", 1)):
                self.prompter.use_frames(frames)
        self.prompt = self.prompter.prompt
        if image_processor or self.prompt != earlier.get("prompt", self.prompt):
            self.files.attach_calibration(None)  # It was fitted to captions that were asked for in another way.
        self._trained_on_clips = earlier.get("trained_on_clips", False)
        self.policy = Policy(self.model, self.prompter)
        self.max_caption_length = max_caption_length or earlier.get("max_caption_length")
        self._chosen_decoding = {"max_new_tokens": max_caption_length + 1} if max_caption_length else {}
        is_quantised = getattr(self.model, "is_quantized", False)
        if merge_lora and is_quantised:
            raise ValueError("Adapters cannot be merged into quantised weights without loss. Leave out --merge-lora.")
        self.merge_lora = not (self._peft or (lora_rank and is_quantised)) if merge_lora is None else merge_lora
        self._tower = find_tower(self.model)
        self._choose_trained_weights(lora_rank, train_backbone)
        if frozen_weights not in (None, "float32") and not self._peft:
            raise ValueError(f"Weights in {frozen_weights} are too coarse to be trained themselves. Add a LoRA rank.")
        self._cached_tower = CachedTower(self._tower)
        self._dropout = DropoutSwitch(self.model)
        self.start = "lora" if self._peft else "pretrained"
        self.model._stock_captioner = self
        self.model.push_to_hub = self.push  # That of transformers makes a repository public unless told not to.

    @classmethod
    def of(cls, model: Any, processor: Any) -> Self:
        """The one that `model` is already in, so that a second trainer goes on with its settings and its record."""
        known = getattr(model, "_stock_captioner", None)
        if known is None or known.model is not getattr(model, "get_base_model", lambda: model)():
            return cls(model, processor)
        return known

    def _choose_trained_weights(self, lora_rank: int | None, train_backbone: bool) -> None:
        frozen = None if train_backbone else self._tower
        if lora_rank is not None and lora_rank < 1:
            raise ValueError(f"lora_rank is {lora_rank}, but it must be 1 or more.")
        if self._peft is None and lora_rank:
            self._peft = lora.add_lora(self.model, lora_rank, frozen, self._loaded_revision)
        if lora_rank not in (None, self._lora_rank):
            raise ValueError(
                f"The model has adapters of rank {self._lora_rank}. Leave out the LoRA rank to train them."
            )
        if self._peft is None and not self.merge_lora:
            raise ValueError("Without LoRA there is no adapter to save. Give a LoRA rank, or save the whole model.")
        if self._peft is None and self._tower is not None:
            self._tower.requires_grad_(train_backbone)

    @property
    def _lora_rank(self) -> int | None:
        return getattr(self._peft.active_peft_config, "r", None) if self._peft else None

    def encode(self, dataset: Dataset) -> StockRows:
        self.require_fitting(dataset)
        self._cached_tower.uses_disk = True
        return StockRows(dataset, self.prompter, self.max_caption_length)

    def embed(self, files: Sequence[str]) -> Tensor:
        self._cached_tower.uses_disk = True
        return super().embed(files)

    def prepare_for(self, rows: Any) -> None:
        rows.require_spellable()
        super().prepare_for(rows)
        self._trained_on_clips = rows.has_clips
        rows.max_caption_length = self.max_caption_length = self.max_caption_length or whole_length(
            rows.caption_lengths()
        )
        if not self.record()["stages"]:
            self.model.generation_config = decoding.for_fine_tuning(
                self.model.generation_config,
                max_new_tokens=self.max_caption_length + 1,
                **self.prompter.special_token_settings(self.policy.pad_token),
            )
        self.set_decoding({})
        if self._tower is None:
            logger.warning("The model's vision tower was not found, so it is trained too.")
        self._dropout.off()
        with refusing(self.model), self._cached_tower.active():
            require_faithful_replay(self.policy, self._on_model)

    def backbone_parameters(self) -> list[nn.Parameter]:
        return list(self._tower.parameters()) if self._tower else []

    def _on_model(self, inputs: Tensors) -> Tensors:
        device, dtype = self.model.device, self.model.dtype
        return {name: value.to(device, dtype if value.is_floating_point() else None) for name, value in inputs.items()}

    def forward(
        self,
        wrapped: Callable[..., Any] | None,
        inputs: Tensors,
        targets: Tensors | None,
        replay: Tensors | None = None,
        smoothing: float = 0.0,
    ) -> CaptionerOutput:
        if replay is None:
            self._dropout.as_configured()
        else:
            self._dropout.off(keep_checkpointing=torch.is_grad_enabled())
        inputs, output = self._on_model(inputs), {}
        wrapped = self.model if wrapped is None else wrapped
        if targets is not None:
            log_probs, _ = self._replay(wrapped, inputs, targets["labels"], smoothing, as_sampled=False)
            output["loss"] = -log_probs.sum() / (targets["labels"][..., 0] != IGNORED).sum()
        if replay is not None:
            output["log_probs"], output["entropy"] = self._replay(
                wrapped, inputs, replay["rollout"], 0.0, as_sampled=True
            )
        return CaptionerOutput(**output)

    def _replay(
        self, wrapped: Callable[..., Any], inputs: Tensors, captions: Tensor, smoothing: float, as_sampled: bool
    ) -> tuple[Tensor, Tensor]:
        """The log-probability of each caption (inputs, captions, steps), and the mean entropy of a token."""
        sums, entropies = [], []
        # A pass for each of an input's captions: only the model knows how to repeat its inputs.
        for tokens in captions.unbind(1):
            tokens = tokens[:, : int((tokens != IGNORED).sum(1).max())]
            present = tokens != IGNORED
            with self._cached_tower.active():
                logits = self.policy.logits(wrapped, inputs, tokens)[present]
            logits = self.policy.as_sampled(logits) if as_sampled else logits
            chosen, entropy = target_log_probs(logits, tokens[present], smoothing, torch.ones_like(logits[0]))
            sums.append(chosen.new_zeros(tokens.shape).masked_scatter(present, chosen).sum(1))
            entropies.append(entropy)
        return torch.stack(sums, 1), torch.stack(entropies).mean()

    def roll_out(self, inputs: Tensors, samples: int, greedy: bool) -> Rollouts:
        tokens = self._draw(inputs, samples, greedy)
        return Rollouts(
            texts=list(map(self._texts, self._text_tokens(tokens))),
            ended=self.policy.is_end(tokens).any(-1).tolist(),
            tokens={"rollout": tokens},
        )

    def _draw(self, inputs: Tensors, samples: int, greedy: bool, evenly: bool = False) -> Tensor:
        self._dropout.off()
        steps = self.model.generation_config.max_new_tokens or _USUAL_STEPS
        with self._cached_tower.active():
            return self.policy.draw(self._on_model(inputs), steps, samples, greedy, evenly)[0]

    def sample_evenly(self, inputs: Tensors, count: int) -> Tensor:
        # The saved model has no temperature, and must agree with itself as it did when it was calibrated.
        temperature, self.policy.temperature = self.policy.temperature, 1.0
        try:
            return self._text_tokens(self._draw(inputs, count, greedy=False, evenly=True))
        finally:
            self.policy.temperature = temperature

    @property
    def temperature(self) -> float:
        return self.policy.temperature

    def set_temperature(self, temperature: float) -> None:
        self.policy.temperature = temperature

    def _text_tokens(self, tokens: Tensor) -> Tensor:
        """On the CPU, with -1 from the end token on."""
        return tokens.masked_fill((self.policy.is_end(tokens) | (tokens == IGNORED)).cumsum(-1) > 0, -1).cpu()

    def _texts(self, tokens: Tensor) -> list[str]:
        decode = self.prompter.tokenizer.decode
        return [decode(row[row >= 0].tolist(), skip_special_tokens=True).strip() for row in tokens]

    def read(self, source: Any) -> Any:
        return self.prompter.read(source)

    def stack(self, read: Sequence[Any]) -> Tensors:
        return self._on_model(self.prompter.inputs(read))

    def vectors(self, inputs: Tensors) -> Tensor:
        inputs = self._on_model(inputs)
        first_token = torch.full((1, 1), self.policy.pad_token, device=self.device)
        self._dropout.off()
        return self._cached_tower.mean_output(lambda: self.policy.logits(self.model, inputs, first_token))

    def ngram_frequencies(self) -> NgramFrequencies:
        return super().ngram_frequencies() or NgramFrequencies.uniform()

    def decoding(self, **changes: Any) -> dict[str, Any]:
        return decoding.options_of(decoding.changed(self.model.generation_config, changes))

    def predict(
        self, read: Sequence[Any], return_confidence: bool = False, return_lengths: bool = False, **options: Any
    ) -> list[Captions]:
        options = {name: value for name, value in options.items() if name not in DETAILS}
        changes = {name: value for name, value in options.items() if name != "return_scores"}
        samples = return_confidence or self.decoding(**changes)["consensus_samples"]
        # A picture's caption must not depend on whether a clip shares its batch.
        batches = [
            [row for row, one in enumerate(read) if isinstance(one, list) == is_clip] for is_clip in (False, True)
        ]
        found: dict[int, Captions] = {}
        for rows in filter(None, [[row] for row in range(len(read))] if samples else batches):
            with refusing(self.model), self._cached_tower.active() if samples else nullcontext():
                results = super().predict([read[row] for row in rows], return_confidence, return_lengths, **options)
            found.update(zip(rows, results, strict=True))
        return [found[row] for row in range(len(read))]

    @torch.no_grad()
    def write(self, inputs: Tensors, return_scores: bool = False, **options: Any) -> list[list[Caption]]:
        config, inputs = decoding.changed(self.model.generation_config, options), self._on_model(inputs)
        count = options.get("num_return_sequences") or 1
        if not (samples := vars(config).pop("consensus_samples", 0)):
            return self._generate(inputs, config, count, return_scores)
        beams = self._generate(inputs, config, config.num_beams, scored=False)
        agreed = self.agreement(inputs, beams, samples)
        scores, order = (part.tolist() for part in best_agreeing(agreed, torch.zeros_like(agreed), count))
        return [
            [captions[place]._replace(score=score) for score, place in zip(*best, strict=True)]
            for captions, *best in zip(beams, scores, order, strict=True)
        ]

    def _generate(self, inputs: Tensors, config: Any, count: int, scored: bool) -> list[list[Caption]]:
        """Scores are 0 unless asked for: they keep all the logits of every step."""
        config.update(num_return_sequences=count, return_dict_in_generate=True, output_scores=scored)
        if config.max_new_tokens is None and config.max_length is None:
            config.max_new_tokens = _USUAL_STEPS
        self._dropout.off()
        # Finding out how to cache costs two passes of the tower, which a picture that is read once does not repay.
        is_cached = self._cached_tower.uses_disk
        with generation_config_of_all(self.model, config), self._cached_tower.active() if is_cached else nullcontext():
            output = self.model.generate(**inputs)
        written = output.sequences[:, self.prompter.context(inputs).shape[1] :]
        tokens, is_end = self._text_tokens(written), self.policy.is_end(written)
        scores = decoding.scores_of(output, written, is_end) if scored else torch.zeros(len(tokens))
        return by_input(count, self._texts(tokens), scores, tokens, is_end.any(1))

    def set_decoding(self, changes: dict[str, Any]) -> str:
        self._chosen_decoding = {**self._chosen_decoding, **changes}
        self.model.generation_config = decoding.changed(self.model.generation_config, self._chosen_decoding)
        return describe_decoding(self.decoding())

    def validation_targets(self, targets: Tensors) -> Tensors:
        """The loss is that of each input's first reference: each further one would cost as much as its caption."""
        return {"labels": targets["labels"][:, :1]}

    @property
    def _frozen_weights(self) -> str:
        is_4bit = getattr(self.model, "is_loaded_in_4bit", False)
        return "4bit" if is_4bit else str(self.model.dtype).removeprefix("torch.")

    def facts(self) -> dict[str, Any]:
        frames = self.prompter.num_frames
        return {
            "architecture": self.model.config.model_type,
            "base_model": self._name,
            **({"revision": self._base_revision} if self._base_revision else {}),
            "family": self.prompter.family,
            "prompt": self.prompt,
            "backbone_trained": any(weight.requires_grad for weight in self.backbone_parameters()),
            "parameters": self.model.num_parameters(),
            "trained_parameters": self.model.num_parameters(only_trainable=True),
            **({"lora_rank": self._lora_rank, "adapter_only": not self.merge_lora} if self._peft else {}),
            **({"frozen_weights": self._frozen_weights} if self._peft else {}),
            **({"num_frames": frames, "trained_on_clips": self._trained_on_clips} if frames > 1 else {}),
            **({"forces_first_token": True} if self.prompter.opening else {}),
            "max_caption_length": self.max_caption_length,
            "decoding": describe_decoding(self.decoding()),
        }

    def save(self, folder: Path | str, **options: Any) -> None:
        if options:
            raise ValueError(f"Saving a model of transformers takes only the folder, and not {min(options)}.")
        self._dropout.as_configured()
        self.model.generation_config = decoding.savable(self.model.generation_config)
        write_folder(Path(folder), self.model, self.processor, self.files, self._peft, self.merge_lora)

    @contextmanager
    def joining_a_trainer(self) -> Iterator[None]:
        """`Trainer` refuses a quantised model unless it sees adapters, and it is not shown their wrapper."""
        self.model._hf_peft_config_loaded = bool(self._peft)
        try:
            yield
        finally:
            self.model._hf_peft_config_loaded = False

    def require_pushable(self) -> None:
        if not self.merge_lora and Path(self.model.name_or_path).is_dir():
            raise ValueError(
                "These adapters need a base model that is a folder of this machine. Push that model first and train "
                "from its Hub id, or merge the adapters into it."
            )

    def push(self, repo_id: str, **options: Any) -> Any:
        self.require_pushable()
        return upload_saved(self.save, repo_id, **options)

    def require_exportable(self) -> None:
        raise ValueError("Export is for this package's own models. Optimum exports those of transformers.")

    def _checkpoint_weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def save_checkpoint(self, folder: Path) -> None:
        """Holds only what training changes, which under LoRA is little."""
        weights = {name: weight.detach().contiguous() for name, weight in self._checkpoint_weights().items()}
        safetensors.torch.save_file(weights, folder / _TRAINED_WEIGHTS)

    def load_checkpoint(self, folder: Path) -> None:
        weights = safetensors.torch.load_file(folder / _TRAINED_WEIGHTS) if (folder / _TRAINED_WEIGHTS).exists() else {}
        if weights.keys() != self._checkpoint_weights().keys():
            raise ValueError(f"{folder} is of another model, or of other LoRA settings. Resume with that run's.")
        self.model.load_state_dict(weights, strict=False)


def _require_captioner(model: Any) -> None:
    if hasattr(model, "attached_processor"):
        raise ValueError("it was loaded with trust_remote_code; call captioner.register_auto_classes() instead")
    if not isinstance(model, PreTrainedModel) or not model.can_generate():
        raise ValueError("it is not a model of transformers that generates text")
    if getattr(model, "_hf_peft_config_loaded", False):
        raise ValueError("its adapters were loaded by transformers; give their folder, or a PeftModel")

"""Any `AutoModelForImageTextToText` model of transformers, as a `Captioner`.

RL samples through the model's own `generate`, with its generation config set aside, no dropout and no special token but
the end, and replays those very tokens. `--temperature` is not saved. Before the first step a few tokens are decoded and
replayed, and a model whose forward pass and `generate` disagree is refused. So is one whose tokenizer cannot spell half
of the captions' characters. A template that opens a `<think>` is changed to end after an empty thought.

A frozen tower reads each picture once; on a CPU its outputs are cached, up to 10 GB. A chat model's captions share one
reading of their picture and prompt in each step. A model that reads video gets 8 frames, and others a clip's middle
one. A checkpoint holds only the trained weights. Adapters on 4-bit weights are saved alone, since merging would round
them away. The saved generation config keeps the model's beams and penalties, and drops its sampling. BLIP's `generate`
reads that config only if it is passed, as on the card.
"""

import logging
import zlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.integrations.liger import apply_liger_kernel

from model_cards.record import record_of
from modeling_captioning.backbones import load_word_tower, portable_name
from modeling_captioning.confidence import NgramFrequencies
from modeling_captioning.configuration_captioning import (
    DECODING_DEFAULTS,
    describe_decoding,
    merged_options,
    options_to_save,
)
from modeling_captioning.decoding import Decoded, Tensors
from modeling_captioning.devices import best_device
from modeling_captioning.layers import target_log_probs
from modeling_captioning.loading import is_stock
from modeling_captioning.model_folder import CALIBRATION_NAME, WORDS_NAME, pinned, wants_hub_kernels
from modeling_captioning.modeling_base import Caption, Captioner, CaptionerOutput
from modeling_captioning.processing_captioning import IGNORED, Frames, padded_ids
from modeling_captioning.vision import WordTower
from modeling_captioning.vocabulary import whole_length
from modeling_captioning.words import context_text
from trainers.stock.loading import (
    ProcessorPair,
    add_lora,
    change_image_processor,
    fastest_dtype,
    is_as_published,
    lighter_pictures,
    load_processor,
    load_stock_model,
    merged_lora,
    read_description,
)
from trainers.stock.policy import DropoutSwitch, Policy, refusing
from trainers.stock.prompts import prompter_for
from trainers.stock.tower import CachedTower, find_tower

logger = logging.getLogger(__name__)

_TRAINED_WEIGHTS = "trained_weights.safetensors"
_CAPTIONS_SAMPLED = 20000
_USUAL_DECODING = {"max_new_tokens": 40, "top_k": 50}
# Other settings of a published model sample, or force tokens that the training captions do not hold.
_INHERITED = ("num_beams", "length_penalty", "no_repeat_ngram_size", "repetition_penalty")
_OURS = ("consensus_samples", "likely_word_bonus")  # transformers stores them, and decodes without them.
_TOLD = ("context_ids", "word_features", "word_evidence", "read", "rules")  # In a batch, but not for the model.
_UNLISTED_SHARE = 4  # One training input in so many has no list of likely words, so that the model can do without.

_LONGEST_ANSWER = 400  # tokens


class StockCaptioner(Captioner, GenerationMixin):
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

    Example:
        >>> model = StockCaptioner("HuggingFaceTB/SmolVLM2-500M-Video-Instruct", lora_rank=8)
        >>> CaptionTrainer(model, CaptionTrainingArguments("my-captioner"), train_dataset=data["train"]).train()
    """

    is_pretrained = True
    confidence_samples = 8
    confidence_batch_size = 1  # The tower's output does not say which input a tile is of.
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
        super().__init__(PreTrainedConfig())
        is_named = isinstance(model, str | Path)
        source = model if is_named else getattr(model, "name_or_path", "")
        self.name_or_path, self.files = str(source), read_description(source, **hub_options)
        earlier = record_of(self).get("model", {})
        if is_named:
            # Adapters have learnt to make up for the rounding of the weights beneath them.
            frozen_weights = frozen_weights or ("4bit" if earlier.get("frozen_weights") == "4bit" else None)
            model = load_stock_model(source, dtype, frozen_weights, attn_implementation, **hub_options)
        elif frozen_weights or attn_implementation:
            name = "frozen_weights" if frozen_weights else "attn_implementation"
            raise ValueError(f"{name} applies when a model is loaded. Give its folder or Hub id.")
        self._take(model)
        loaded_revision = pinned(source, **hub_options)["revision"] if is_named else None
        path = self.model.name_or_path
        self._origin = {
            "base_model": earlier.get("base_model") or (portable_name(path) if path else type(self.model).__name__),
            "revision": earlier.get("revision") if earlier else loaded_revision,
        }

        processor = ProcessorPair(*processor) if isinstance(processor, tuple) else processor
        self._ask_with(processor or load_processor(source, **hub_options), image_processor, prompt, num_frames, earlier)
        self._trained_on_clips = earlier.get("trained_on_clips", False)
        self._chosen_length = max_caption_length or earlier.get("max_caption_length")
        self.processor.max_caption_length = self._chosen_length or self.processor.max_caption_length
        self._chosen_decoding = {"max_new_tokens": max_caption_length + 1} if max_caption_length else {}
        if "likely_words" in earlier:
            self.see_words_with(earlier["word_tower"])
            self.read_likely_words(source, **hub_options)

        is_quantised = getattr(self.model, "is_quantized", False)
        if merge_lora and is_quantised:
            raise ValueError("Adapters cannot be merged into quantised weights without loss. Leave out --merge-lora.")
        self.merge_lora = not (self._peft or (lora_rank and is_quantised)) if merge_lora is None else merge_lora
        self._choose_trained_weights(lora_rank, train_backbone, loaded_revision)
        if frozen_weights not in (None, "float32") and not self._peft:
            raise ValueError(f"Weights in {frozen_weights} are too coarse to be trained themselves. Add a LoRA rank.")
        self._dropout = DropoutSwitch(self.model)
        self.starting_point = "lora" if self._peft else "pretrained"

    def _add_shared_layers(self) -> None:
        """The model has its own."""

    def _take(self, model: Any) -> None:
        # `__dict__` keeps a module that holds the model, or that the model holds, from counting as one more layer.
        self.__dict__["_peft"] = model if hasattr(model, "get_base_model") else None
        self.model: Any = model.get_base_model() if self._peft else model
        with refusing(self.model):
            _require_captioner(self.model)
        if self.model.use_kernels and not wants_hub_kernels():
            self.model.reset_kernels()
        self.config, self._tower = self.model.config, CachedTower(find_tower(self.model))
        if device_map := getattr(self.model, "hf_device_map", None):  # So that nothing moves it.
            self.hf_device_map = device_map
        self.register_module("_word_tower", None)
        self.model.__dict__["_stock_captioner"] = self
        self.model.push_to_hub = self.push_to_hub  # That of transformers makes a repository public unless told not to.

    def _ask_with(
        self, processor: Any, changes: dict[str, Any] | None, prompt: str | None, frames: int | None, earlier: Any
    ) -> None:
        """`earlier` is what the record says of the model, if this package has trained it."""
        with refusing(self.model):
            if changes:
                change_image_processor(processor, changes)
            prompter = prompter_for(self.model, processor, earlier.get("prompt") if prompt is None else prompt)
            # A record names the number of frames only if it is over 1.
            if frames := frames or (earlier and earlier.get("num_frames", 1)):
                prompter.use_frames(frames)
        if changes or prompter.prompt != earlier.get("prompt", prompter.prompt):
            self.attach(CALIBRATION_NAME, None)  # It was fitted to captions that were asked for in another way.
        prompter.context_columns, prompter.context_slots = earlier.get("context_columns"), earlier.get("context_slots")
        self._processor, self.policy = prompter, Policy(self.model, prompter)
        self.takes_facts = prompter.family == "chat"

    @classmethod
    def of(cls, model: Any, processor: Any) -> Self:
        """The one that `model` is already in, so that a second trainer goes on with its settings and its record."""
        known = getattr(model, "_stock_captioner", None)
        if known is None or known.model is not getattr(model, "get_base_model", lambda: model)():
            return cls(model, processor)
        return known

    def use_processor(self, given: Any) -> None:
        if given is not None and given is not self.processor.published:
            raise ValueError("A StockCaptioner holds its own processor. Give it to that, and not as processing_class.")

    # Reading inputs

    @property
    def has_frozen_features(self) -> bool:
        return False  # Its tower has a cache of its own.

    def reader_for(self, files: Sequence[str]) -> Callable[[str], Any]:
        self._tower.uses_disk = True
        if not self.processor.has_clips(files):
            return self.read
        # Not all models take both kinds in one batch, so among clips a picture is a clip that stands still.
        return lambda file: Frames(self.processor.as_clip(self.read(file).pixels))

    def stack(self, read: Sequence[Any], **told: Any) -> Tensors:
        hints: list[list[str]] = [[] for _ in read]
        if read[0].context_ids:
            told["context_ids"] = padded_ids([one.context_ids for one in read])
        if "context_ids" in told:
            told["read"] = list(read)
            for lines, facts in zip(hints, self.processor.facts_in(told["context_ids"]), strict=True):
                lines.append(context_text(facts))
        if (words := self.likely_words) is not None:
            told["word_features"] = self.look_for_words(read)
            for lines, evidence in zip(hints, self.word_evidence(told) if words.are_in_prompt else (), strict=False):
                is_training_row = "word_evidence" in told  # Its evidence is the same at each visit, and so is this lot.
                if not (is_training_row and zlib.crc32(evidence.numpy(force=True).tobytes()) % _UNLISTED_SHARE == 0):
                    lines.append(words.as_text(evidence))
        with refusing(self.model):
            texts = ["\n".join(filter(None, lines)) for lines in hints]
            return self.processor.inputs([one.pixels for one in read], texts) | told

    def row_of(self, inputs: Any, row: int) -> Tensors:
        """Only the model knows which of its tensors' rows belong to an input, so that one is stacked again."""
        return self.encoded(self.stack(inputs["read"][row : row + 1], context_ids=inputs["context_ids"][row : row + 1]))

    def encode(self, pixel_values: Tensor, image_sizes: Tensor | None = None) -> Tensor:
        raise ValueError("A model of transformers has no features apart from its prompt. Use `vectors` for a summary.")

    def encoded(self, inputs: dict[str, Any]) -> Tensors:
        return inputs | self._for_model(inputs)

    def _for_model(self, inputs: dict[str, Any]) -> Tensors:
        return self.policy.on_model({name: value for name, value in inputs.items() if name not in _TOLD})

    def vectors(self, inputs: Tensors) -> Tensor:
        first_token = torch.full((1, 1), self.pad_token, device=self.device)
        with self.without_dropout():
            return self._tower.mean_output(lambda: self.policy.logits(self._for_model(inputs), first_token))

    # Likely words

    def see_words_with(self, backbone: str | Path, frames: int | None = None) -> None:
        """The folder stays a stock one, so it names this tower and does not hold it."""
        if self.word_tower is None:
            self._word_tower = load_word_tower(backbone).to(self.device)
            self._word_cache, self._origin["word_tower"] = CachedTower(self._word_tower), portable_name(backbone)

    @property
    def word_tower(self) -> WordTower | None:
        return self._word_tower

    @torch.no_grad()
    def look_for_words(self, read: Sequence[Any]) -> Tensor:
        side, pooled = self._word_tower.backbone.config.image_size, []
        self._word_cache.uses_disk = self._tower.uses_disk
        with self._word_cache.active() if self._tower.uses_disk else nullcontext():
            for one in read:
                frames = one.pixels if isinstance(one.pixels, list) else [one.pixels]
                pixels = torch.tensor(np.stack([frame.resize((side, side)) for frame in frames]), device=self.device)
                pooled.append(self._word_tower(pixels.permute(0, 3, 1, 2) / 127.5 - 1).mean(0))
        return torch.stack(pooled)

    def word_features(self, inputs: Tensors) -> Tensor:
        return inputs["word_features"]

    def start_from(self, inputs: dict[str, Any], gated: bool = True) -> Any:
        """Its own `generate` reads the prompt, so the state is the batch, with any logits processors as `rules`."""
        if self.likely_words is None or not gated or not self.likely_words.gate_weight:
            return inputs | {"rules": []}
        gate, first_tokens = self.likely_words.gate(self.word_features(inputs)), self.likely_words.first_tokens
        prompt_length = self.processor.context(inputs).shape[1]

        def raise_likely_words(tokens: Tensor, scores: Tensor) -> Tensor:
            is_said = (tokens[:, prompt_length:, None] == first_tokens).any(1)  # (captions, first tokens)
            lacking = gate.repeat_interleave(len(tokens) // len(gate), 0).masked_fill(is_said, 0)
            return scores.index_add(1, first_tokens, lacking).log_softmax(-1)

        return inputs | {"rules": [raise_likely_words]}

    # Reading captions that are given

    def forward(  # type: ignore[override]
        self, labels: Tensor | None = None, rollout: Tensor | None = None, label_smoothing: float = 0.0, **inputs: Any
    ) -> CaptionerOutput:
        if rollout is None:
            self._dropout.as_configured()
        else:
            self._dropout.off(keep_checkpointing=torch.is_grad_enabled())
        inputs, output = self._for_model(inputs), {}
        if labels is not None:
            log_probs, _ = self._replay(inputs, labels, label_smoothing, as_sampled=False)
            output["loss"] = -log_probs.sum() / (labels[..., 0] != IGNORED).sum()
        if rollout is not None:
            output["log_probs"], output["entropy"] = self._replay(inputs, rollout, 0.0, as_sampled=True)
        return CaptionerOutput(**output)

    def _replay(self, inputs: Tensors, captions: Tensor, smoothing: float, as_sampled: bool) -> tuple[Tensor, Tensor]:
        """The log-probability of each caption (inputs, captions, steps), and the mean entropy of a token."""
        sums, entropies = [], []
        with self._tower.active():
            for tokens, logits in zip(captions.unbind(1), self.policy.logits_of_each(inputs, captions), strict=True):
                tokens = tokens[:, : logits.shape[1]]
                present = tokens != IGNORED
                logits = self.policy.as_sampled(logits[present]) if as_sampled else logits[present]
                chosen, entropy = target_log_probs(logits, tokens[present], smoothing, torch.ones_like(logits[0]))
                sums.append(chosen.new_zeros(tokens.shape).masked_scatter(present, chosen).sum(1))
                entropies.append(entropy)
        return torch.stack(sums, 1), torch.stack(entropies).mean()

    @property
    def temperature(self) -> float:
        return self.policy.temperature

    def set_temperature(self, temperature: float) -> None:
        self.policy.temperature = temperature

    # Writing captions

    @property
    def generation_config(self) -> GenerationConfig:
        return self.model.generation_config

    @generation_config.setter
    def generation_config(self, config: GenerationConfig) -> None:
        if "model" in self._modules:  # Before that, `PreTrainedModel` sets a blank one.
            self.model.generation_config = config

    @property
    def end_tokens(self) -> list[int]:
        return self.processor.end_tokens

    @property
    def pad_token(self) -> int:
        return self.policy.pad_token

    def merged_options(self, layers: list[dict[str, Any]]) -> dict[str, Any]:
        """Settings that only transformers has are passed on to it."""
        ours: list[dict[str, Any]] = [_USUAL_DECODING]
        theirs: dict[str, Any] = {}
        for layer in layers:
            ours.append({name: value for name, value in layer.items() if name in DECODING_DEFAULTS})
            theirs |= {
                name: layer[name] for name in layer.keys() - DECODING_DEFAULTS.keys() if not name.startswith("_")
            }
        if unknown := [name for name in layers[-1] if name not in (*_OURS, *vars(GenerationConfig()))]:
            raise ValueError(f"A model of transformers does not support {', '.join(unknown)}. Leave it out.")
        if ours[1].get("do_sample"):  # transformers would sample its beams.
            ours[1].pop("num_beams", None)
        return merged_options(ours) | theirs

    def set_decoding(self, changes: dict[str, Any]) -> str:
        self._chosen_decoding |= changes
        options = self.decoding(**changes)
        self.generation_config = _config_for(options)
        return describe_decoding(options)

    def search(self, state: Any, options: dict[str, Any], count: int, scored: bool) -> Decoded:
        """Scores keep all the logits of every step."""
        changes = {"num_return_sequences": count, "return_dict_in_generate": True, "output_scores": scored}
        config, inputs = _config_for(options | dict.fromkeys(_OURS, 0) | changes), self._for_model(state)
        # Finding out how to cache costs two passes of the tower, which a picture that is read once does not repay.
        with self._tower.active() if self._tower.uses_disk or options["consensus_samples"] else nullcontext():
            output = self.policy.generate(inputs, config, state["rules"])
        words = output.sequences[:, self.processor.context(inputs).shape[1] :]  # (inputs * count, steps)
        scores = _scores_of(output, words, self.policy.is_end(words)) if scored else words.new_zeros(len(words)).float()
        return Decoded(words.unflatten(0, (-1, count)), None, scores.view(-1, count))

    def draw(self, state: Any, steps: int, samples: int, greedy: bool = False, evenly: bool = False) -> Decoded:
        # The saved model has no temperature, and must agree with itself as it did when it was calibrated.
        temperature = self.temperature
        self.set_temperature(1.0 if evenly else temperature)
        try:
            with self._tower.active():
                words, log_probs = self.policy.draw(
                    self._for_model(state), steps, samples, greedy, evenly, state["rules"]
                )
        finally:
            self.set_temperature(temperature)
        return Decoded(words, None, log_probs.sum(-1))

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own."""
        return self.model.generate(*args, **kwargs)

    def ngram_frequencies(self) -> NgramFrequencies:
        return super().ngram_frequencies() or NgramFrequencies.uniform()

    def predict(self, read: Sequence[Any], return_confidence: bool = False, **options: Any) -> list[list[Caption]]:
        # A picture's caption must not depend on whether a clip shares its batch.
        batches = [[row for row, one in enumerate(read) if isinstance(one.pixels, list) == clips] for clips in (0, 1)]
        draws = return_confidence or options.get("consensus_samples", self.decoding()["consensus_samples"])
        found: dict[int, list[Caption]] = {}
        for rows in filter(None, [[row] for row in range(len(read))] if draws else batches):
            with refusing(self.model), self._tower.active() if draws else nullcontext():
                written = super().predict([read[row] for row in rows], return_confidence, **options)
            found.update(zip(rows, written, strict=True))
        return [found[row] for row in range(len(read))]

    # Training

    def _choose_trained_weights(self, lora_rank: int | None, train_backbone: bool, revision: str | None) -> None:
        tower = self._tower.tower
        frozen = None if train_backbone else tower
        if lora_rank is not None and lora_rank < 1:
            raise ValueError(f"lora_rank is {lora_rank}, but it must be 1 or more.")
        if self._peft is None and lora_rank:
            self.__dict__["_peft"] = add_lora(self.model, lora_rank, frozen, revision)
        if lora_rank not in (None, self._lora_rank):
            raise ValueError(
                f"The model has adapters of rank {self._lora_rank}. Leave out the LoRA rank to train them."
            )
        if self._peft is None and not self.merge_lora:
            raise ValueError("Without LoRA there is no adapter to save. Give a LoRA rank, or save the whole model.")
        if self._peft is None and tower is not None:
            tower.requires_grad_(train_backbone)

    @property
    def _lora_rank(self) -> int | None:
        return getattr(self._peft.active_peft_config, "r", None) if self._peft else None

    def prepare_for_training(self, rows: Any) -> None:
        prompter, captions = self.processor, [caption for own in rows.with_slots for caption in own]
        captions = captions[:: 1 + len(captions) // _CAPTIONS_SAMPLED]
        prompter.require_spellable(captions)
        self._trained_on_clips = prompter.has_clips(rows.files)
        if captions and not self._chosen_length:
            self._chosen_length = prompter.max_caption_length = whole_length(
                list(map(len, prompter.token_ids(captions)))
            )
        if not record_of(self)["stages"]:
            inherited = {name: getattr(self.generation_config, name) for name in _INHERITED}
            length = {"max_new_tokens": prompter.max_caption_length + 1} if self._chosen_length else {}
            self.generation_config = GenerationConfig(**prompter.special_token_settings(self.pad_token))
            self.generation_config = _config_for(self.decoding(**inherited | length | self._chosen_decoding))
        if self._tower.tower is None:
            logger.warning("The model's vision tower was not found, so it is trained too.")
        self._dropout.off()
        with refusing(self.model), self._tower.active():
            self.policy.require_faithful_replay()

    @property
    def has_feature_statistics(self) -> bool:
        return True  # It needs none.

    def validation_labels(self, labels: Tensor) -> Tensor:
        """Each input's first reference: each further one would cost as much as its caption."""
        return labels[:, :1]

    def backbone_parameters(self) -> list[nn.Parameter]:
        return list(self._tower.tower.parameters()) if self._tower.tower else []

    def activation_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        self.model.activation_checkpointing_enable(*args, **kwargs)

    def use_liger_kernel(self, settings: dict[str, bool] | None) -> None:
        apply_liger_kernel(self.model, settings)

    # What is stored

    @property
    def network(self) -> nn.Module:
        return self.model

    def _is_of_decoder(self, name: str) -> bool:
        return False  # Its weights are too many to sum at each look at the record.

    def card_entries(self) -> dict[str, Any]:
        model, prompter = self.model, self.processor
        entries = {"architecture": model.config.model_type}
        entries |= {name: value for name, value in self._origin.items() if value}
        entries |= {"family": prompter.family, "prompt": prompter.prompt}
        entries["backbone_trained"] = any(weight.requires_grad for weight in self.backbone_parameters())
        entries["parameters"] = model.num_parameters()
        entries["trained_parameters"] = model.num_parameters(only_trainable=True)
        if self._peft:
            precision = (
                "4bit" if getattr(model, "is_loaded_in_4bit", False) else str(model.dtype).removeprefix("torch.")
            )
            entries |= {"lora_rank": self._lora_rank, "adapter_only": not self.merge_lora, "frozen_weights": precision}
        if prompter.num_frames > 1:
            entries |= {"num_frames": prompter.num_frames, "trained_on_clips": self._trained_on_clips}
        if prompter.opening:
            entries["forces_first_token"] = True
        if prompter.context_slots is not None:
            entries["context_slots"] = prompter.context_slots
        return entries | self.entries_on_writing()

    def write_model(self, folder: Path, **kwargs: Any) -> None:
        self._dropout.as_configured()
        with self.savable_decoding():
            if self._peft is not None and not self.merge_lora:
                self._peft.save_pretrained(str(folder), save_embedding_layers=False)
                self.generation_config.save_pretrained(folder)
            else:
                _forget_paths(self.model.config)
                (self.model if self._peft is None else merged_lora(self._peft)).save_pretrained(folder, **kwargs)
        self.processor.published.save_pretrained(folder)

    def require_pushable(self) -> None:
        if not self.merge_lora and Path(self.model.name_or_path).is_dir():
            raise ValueError(
                "These adapters need a base model that is a folder of this machine. Push that model first and train "
                "from its Hub id, or merge the adapters into it."
            )

    def require_exportable(self) -> None:
        raise ValueError("Export is for this package's own models. Optimum exports those of transformers.")

    def _checkpoint_weights(self) -> Tensors:
        weights = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        return {name: weight.detach().contiguous() for name, weight in weights.items()}

    def save_checkpoint(self, folder: Path) -> None:
        """Holds only what training changes, which under LoRA is little."""
        safetensors.torch.save_file(self._checkpoint_weights(), folder / _TRAINED_WEIGHTS)
        if WORDS_NAME in self.files:
            (folder / WORDS_NAME).write_bytes(self.files[WORDS_NAME])

    def load_checkpoint(self, folder: Path) -> None:
        weights = safetensors.torch.load_file(folder / _TRAINED_WEIGHTS) if (folder / _TRAINED_WEIGHTS).exists() else {}
        if weights.keys() != self._checkpoint_weights().keys():
            raise ValueError(f"{folder} is of another model, or of other LoRA settings. Resume with that run's.")
        self.model.load_state_dict(weights, strict=False)
        if (folder / WORDS_NAME).exists():
            self.read_likely_words(folder)


def _config_for(options: dict[str, Any]) -> GenerationConfig:
    top_k = {"top_k": options["top_k"]} if options["do_sample"] else {}  # Left out, 0 would become 50.
    return GenerationConfig(**options_to_save(options) | top_k)


def _scores_of(output: Any, tokens: Tensor, is_end: Tensor) -> Tensor:
    """Beam search's scores of what `generate` wrote, or else the log-probabilities."""
    if getattr(output, "sequences_scores", None) is not None:
        return output.sequences_scores
    log_probs = torch.stack(output.scores, 1).log_softmax(-1).gather(2, tokens[..., None])[..., 0]
    return log_probs.masked_fill(is_end.cumsum(1) > is_end, 0).sum(1)


def _require_captioner(model: Any) -> None:
    if hasattr(model, "roll_out"):
        raise ValueError("it was loaded with trust_remote_code; call captioner.register_auto_classes() instead")
    if not isinstance(model, PreTrainedModel) or not model.can_generate():
        raise ValueError("it is not a model of transformers that generates text")
    if getattr(model, "_hf_peft_config_loaded", False):
        raise ValueError("its adapters were loaded by transformers; give their folder, or a PeftModel")


def _forget_paths(config: Any) -> None:
    """The parts of a joined model remember the folders that they came from."""
    for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        part._name_or_path = part._name_or_path and portable_name(part._name_or_path)
        _forget_paths(part)


def is_of_transformers(source: Any, **hub_options: Any) -> bool:
    if isinstance(source, str | Path):
        return is_stock(source, **hub_options)
    # One of ours that was loaded with remote code has classes of its own.
    return isinstance(source, StockCaptioner) or not (source is None or hasattr(source, "best_captions"))


def stock_for_captioning(source: Any, device: Any, settings: dict[str, Any], hub_options: dict[str, Any]) -> Captioner:
    if isinstance(source, StockCaptioner):
        if settings:
            raise ValueError(f"A StockCaptioner holds its own settings. Give {min(settings)} to that.")
        return source
    if not isinstance(source, str | Path):
        return StockCaptioner(source, **settings) if settings else StockCaptioner.of(source, None)
    suited: dict[str, Any] = {"dtype": "auto"}  # A model that this package has trained reads pictures as it did then.
    if is_as_published(source, **hub_options):
        device = best_device() if device is None else torch.device("cpu" if device == -1 else device)
        suited["dtype"] = fastest_dtype(source, device, **hub_options)
        if not settings.keys() & {"processor", "image_processor"}:
            suited["image_processor"] = lighter_pictures(source, device, **hub_options)
    model = StockCaptioner(source, **suited | settings)
    if "prompt" in settings and model.processor.family == "chat":
        model.drops_cut_sentence = True
        if not (model.generation_config.max_new_tokens or model.generation_config.max_length):
            model.set_decoding({"max_new_tokens": _LONGEST_ANSWER})
    return model

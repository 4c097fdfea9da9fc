"""One distribution over captions: sampled through a model's own `generate`, and replayed through its `forward`."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, PreTrainedModel

from modeling_captioning.decoding import Tensors, draw_tokens, evenly_spread, without_tail
from modeling_captioning.model_folder import quiet_loading
from modeling_captioning.modeling_base import NEVER
from modeling_captioning.pipeline_captioning import is_shortage
from modeling_captioning.processing_captioning import IGNORED
from trainers.stock.prompts import Prompter, special_tokens

_FAULTS_OF_A_MODEL = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_PROBED_STEPS = 4
# In nats for one token. Rounding alone stays far below these.
_TOLERANCE = 0.01
_TOLERANCE_IN_HALF_PRECISION = 0.5


class Policy:
    """The model's next-token distribution over text tokens and end tokens, with no generation setting applied.

    Other special tokens get no probability: they vanish from the text, and a sampled image token could not be replayed.
    """

    def __init__(self, model: PreTrainedModel, prompter: Prompter) -> None:
        self.model, self.prompter, self.temperature = model, prompter, 1.0
        self._accepted = inspect.signature(type(model).forward).parameters
        placeholders = [getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video")]
        special = {*special_tokens(prompter.tokenizer), *(token for token in placeholders if token is not None)}
        self._banned = sorted(special - {*prompter.end_tokens})
        pad = prompter.tokenizer.pad_token_id
        self.pad_token = prompter.end_tokens[0] if pad is None else pad

    def as_sampled(self, logits: Tensor) -> Tensor:
        tokens = torch.arange(logits.shape[-1], device=logits.device)
        is_text = (tokens < len(self.prompter.tokenizer)) & ~torch.isin(tokens, tokens.new_tensor(self._banned))
        return (logits / self.temperature).masked_fill(~(is_text | self.is_end(tokens)), NEVER)

    def is_end(self, tokens: Tensor) -> Tensor:
        return torch.isin(tokens, tokens.new_tensor(self.prompter.end_tokens))

    @torch.no_grad()
    def generate(self, inputs: Tensors, config: GenerationConfig, rules: list[Any]) -> Any:
        """The model's own `generate`, with nothing but this config and these logits processors."""
        if (copies := max(config.num_beams or 1, config.num_return_sequences or 1)) > 1 and self.shares_prompt:
            inputs = self._after_prompt(inputs, copies)
        with generation_config_of_all(self.model, config):
            return self.model.generate(**inputs, logits_processor=LogitsProcessorList(rules))

    def draw(
        self, inputs: Tensors, steps: int, samples: int, greedy: bool, evenly: bool = False, rules: Sequence[Any] = ()
    ) -> tuple[Tensor, Tensor]:
        """Tokens and their log-probabilities, (inputs, captions, steps). After its end, a caption holds -100 and 0."""
        uniforms = evenly_spread(samples, steps) if evenly else None
        chooser, width = _Chooser(self, samples, greedy, uniforms), samples + greedy
        # Sampling is switched on only so that `generate` repeats each input; the chooser leaves it one token to draw.
        plain = GenerationConfig(
            do_sample=True,
            top_k=0,
            num_return_sequences=width,
            max_new_tokens=steps,
            **self.prompter.special_token_settings(self.pad_token),
        )
        # The one token that is left to draw still uses up random numbers.
        with torch.random.fork_rng([], enabled=evenly):
            self.generate(inputs, plain, [*rules, chooser])
        tokens, log_probs = torch.stack(chooser.tokens, 1), torch.stack(chooser.log_probs, 1)
        is_end = self.is_end(tokens)
        is_over = is_end.cumsum(1) > is_end
        shape = (-1, width, tokens.shape[1])
        return tokens.masked_fill(is_over, IGNORED).view(shape), log_probs.masked_fill(is_over, 0).view(shape)

    def logits_of_each(self, inputs: Tensors, captions: Tensor) -> Iterator[Tensor]:
        """Takes (inputs, captions, steps). Gives the logits of all first captions, then all second, and so on."""
        # A layer in training mode may drop out, or be computed again in the backward pass. Neither suits a cache.
        if captions.shape[1] > 1 and not any(part.training for part in self.model.modules()) and self.shares_prompt:
            yield from self._logits_after_prompt(inputs, captions).unbind(1)
        else:
            for tokens in captions.unbind(1):
                yield self.logits(inputs, tokens[:, : int((tokens != IGNORED).sum(1).max())])

    def logits(self, inputs: Tensors, tokens: Tensor) -> Tensor:
        """The model's logits for each of one caption's `tokens` (inputs, steps), which are padded with -100."""
        context, steps, ids_name = self.prompter.context(inputs), tokens.shape[1], self.prompter.ids_name
        read = tokens[:, :-1].masked_fill(tokens[:, :-1] == IGNORED, self.pad_token)
        arguments: dict[str, Any] = {**inputs, ids_name: torch.cat([context, read], 1), "use_cache": False}
        if ids_name == "input_ids":
            # Padding on the right needs no mask: no token attends to what follows it.
            mask = inputs.get("attention_mask", torch.ones_like(context))
            arguments["attention_mask"] = functional.pad(mask, (0, steps - 1), value=1)
            for name in (name for name in inputs if name.endswith("token_type_ids")):
                arguments[name] = functional.pad(inputs[name], (0, steps - 1), value=self.prompter.caption_token_type)
            if "position_ids" in self._accepted and not mask.all():
                arguments["position_ids"] = self.model._prepare_position_ids_for_generation(
                    arguments[ids_name], dict(arguments)
                )
        if "logits_to_keep" in self._accepted:
            arguments["logits_to_keep"] = steps
        return self.model(**arguments).logits[:, -steps:].float()

    def _after_prompt(self, inputs: Tensors, copies: int) -> dict[str, Any]:
        """Reads each picture and prompt once, up to its last token. The cache serves so many `copies` of each."""
        ids = inputs["input_ids"]
        positions = self.model._prepare_position_ids_for_generation(ids, dict(inputs))  # (..., inputs, length)
        by_token = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
        start = {name: value[:, :-1] if name in by_token else value for name, value in inputs.items()}
        cache = self.model(**start, position_ids=positions[..., :-1], use_cache=True, logits_to_keep=1).cache
        cache.reorder_cache(torch.arange(len(ids), device=ids.device).repeat_interleave(copies))
        return {"input_ids": ids, "attention_mask": inputs["attention_mask"], "position_ids": positions, "cache": cache}

    def _logits_after_prompt(self, inputs: Tensors, captions: Tensor) -> Tensor:
        """(inputs, captions, steps, vocabulary)"""
        count, copies, steps = captions.shape
        prompt = self._after_prompt(inputs, copies)
        read = captions.flatten(0, 1)[:, :-1]
        last_token = prompt["input_ids"][:, -1:].repeat_interleave(copies, 0)
        last_position = prompt["position_ids"][..., -1:].repeat_interleave(copies, -2)
        output = self.model(
            input_ids=torch.cat([last_token, read.masked_fill(read == IGNORED, self.pad_token)], 1),
            attention_mask=functional.pad(prompt["attention_mask"], (0, steps - 1), value=1).repeat_interleave(
                copies, 0
            ),
            position_ids=last_position + torch.arange(steps, device=captions.device),
            cache=prompt["cache"],
        )
        return output.logits.float().unflatten(0, (count, copies))

    @cached_property
    def shares_prompt(self) -> bool:
        """Whether a chat model gives the same logits after a cached prompt, and can be differentiated through it."""
        if self.prompter.family != "chat":
            return False
        inputs = self._probe_inputs()
        tokens = torch.tensor(self.prompter.token_ids(["a red circle"]) * 2, device=self.model.device)
        try:
            with torch.enable_grad():
                shared = self._logits_after_prompt(inputs, tokens[:, None].expand(-1, 2, -1))[:, 1]
                if weights := [weight for weight in self.model.parameters() if weight.requires_grad]:
                    torch.autograd.grad(shared.sum(), weights[0], allow_unused=True)
        except _FAULTS_OF_A_MODEL as error:
            if is_shortage(error):
                raise
            return False
        with torch.no_grad():
            return (
                float((shared.log_softmax(-1) - self.logits(inputs, tokens).log_softmax(-1)).abs().max())
                <= self._tolerance
            )

    @torch.no_grad()
    def require_faithful_replay(self) -> None:
        """Decodes a few tokens, and replays them."""
        inputs = self._probe_inputs()
        with torch.random.fork_rng([]):
            tokens, seen = (part[:, 0] for part in self.draw(inputs, _PROBED_STEPS, samples=0, greedy=True))
        log_probs = self.as_sampled(self.logits(inputs, tokens)).log_softmax(-1)
        replayed = log_probs.gather(2, tokens.clamp(min=0)[..., None])[..., 0].masked_fill(tokens == IGNORED, 0)
        if not (gap := float((replayed - seen).abs().max())) <= self._tolerance:
            raise ValueError(
                f"its forward pass and its generate differ by {gap:.2g} nats on one token of a caption, so training "
                "would not improve what it generates"
            )

    def _probe_inputs(self) -> Tensors:
        """Two pictures of different shapes, so that one prompt may be padded."""
        pictures = [Image.linear_gradient("L").resize(size).convert("RGB") for size in ((64, 64), (96, 48))]
        return self.on_model(self.prompter.inputs(pictures))

    @property
    def _tolerance(self) -> float:
        is_exact = self.model.dtype.itemsize >= 4 and not torch.is_autocast_enabled(self.model.device.type)
        return _TOLERANCE if is_exact else _TOLERANCE_IN_HALF_PRECISION

    def on_model(self, inputs: Tensors) -> Tensors:
        device, dtype = self.model.device, self.model.dtype
        return {name: value.to(device, dtype if value.is_floating_point() else None) for name, value in inputs.items()}


class _Chooser(LogitsProcessor):
    """Picks each row's next token, and rules out all others."""

    def __init__(self, policy: Policy, samples: int, greedy: bool, uniforms: Tensor | None) -> None:
        self.uniforms = uniforms  # (samples, steps, 2)
        self.policy, self.samples, self.width = policy, samples, samples + greedy
        self.tokens: list[Tensor] = []
        self.log_probs: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        log_probs = self.policy.as_sampled(scores.float()).log_softmax(-1)
        is_sampled = torch.arange(len(scores), device=scores.device) % self.width < self.samples
        if self.uniforms is None:
            uniforms = torch.rand(len(scores), 2, device=scores.device)
        else:
            log_probs = without_tail(log_probs).log_softmax(-1)
            uniforms = self.uniforms[:, len(self.tokens)].repeat(len(scores) // self.width, 1).to(scores.device)
        drawn = draw_tokens(log_probs.exp(), uniforms)
        chosen = drawn.where(is_sampled, log_probs.argmax(-1))[:, None]
        self.tokens.append(chosen[:, 0])
        self.log_probs.append(log_probs.gather(1, chosen)[:, 0])
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen, 0.0)


@contextmanager
def generation_config_of_all(model: nn.Module, config: GenerationConfig) -> Iterator[None]:
    """A config that is passed to `generate` is merged with the model's own; BLIP reads its inner decoder's."""
    saved = {part: part.generation_config for part in model.modules() if hasattr(part, "generation_config")}
    try:
        for part in saved:
            part.generation_config = config
        # Such as the warning that the pixels came without an attention mask.
        with quiet_loading():
            yield
    finally:
        for part, former in saved.items():
            part.generation_config = former


class DropoutSwitch:
    """Turns dropout off for RL until it is turned on again: checkpointed layers run once more in the backward pass."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._rates = [
            (part, name, rate)
            for part in model.modules()
            if hasattr(part, "gradient_checkpointing")
            for name, rate in vars(part).items()
            if "drop" in name and isinstance(rate, float)
        ]

    def off(self, keep_checkpointing: bool = False) -> None:
        self._model.eval()
        if keep_checkpointing:  # A layer is checkpointed only in training mode.
            for part in self._model.modules():
                part.training = bool(getattr(part, "gradient_checkpointing", False))
            for part, name, _ in self._rates:
                setattr(part, name, 0.0)

    def as_configured(self) -> None:
        for part, name, rate in self._rates:
            setattr(part, name, rate)


@contextmanager
def refusing(model: Any) -> Iterator[None]:
    """A model's own code may fail in any way on inputs that do not suit it."""
    try:
        yield
    except _FAULTS_OF_A_MODEL as error:
        if isinstance(error, torch.OutOfMemoryError) or is_shortage(error):
            raise
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise ValueError(f"Cannot use this {type(model).__name__} as a captioner: {reason}.") from error

"""Reads a `GenerationConfig`, refuses what the decoders cannot honour, and runs the right one."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    NoBadWordsLogitsProcessor,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    StoppingCriteriaList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from .decoding import Constraints, Hooks, decode
from .decoding_beam_search import beam_search, with_word_bonus
from .decoding_consensus import by_consensus
from .decoding_state import Decoded, DecoderState, StepwiseModel

# The defaults leave the model's distribution as it is; those of transformers sample from the top 50.
_DEFAULTS: dict[str, Any] = {
    "max_new_tokens": None,
    "max_length": 21,
    "min_new_tokens": 0,
    "min_length": 0,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "num_beams": 1,
    "length_penalty": 1.0,
    "consensus_samples": 0,
    "likely_word_bonus": 0.0,
    "num_return_sequences": 1,
    "no_repeat_ngram_size": 0,
    "repetition_penalty": 1.0,
    "suppress_tokens": None,
    "non_final_tokens": None,
    "bad_words_ids": None,
    "logits_processor": None,
    "stopping_criteria": None,
    "return_dict_in_generate": False,
}
_WITHOUT_EFFECT = {"bos_token_id", "eos_token_id", "pad_token_id", "transformers_version", "use_cache"}
_LEAST = {
    "max_new_tokens": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "min_new_tokens": 0,
    "top_k": 0,
    "consensus_samples": 0,
}


def resolve_options(
    saved: GenerationConfig, given: GenerationConfig | None, overrides: dict[str, Any]
) -> dict[str, Any]:
    """Merges the model's settings, a caller's config and a caller's arguments, the later over the earlier."""
    own = saved.to_diff_dict()
    if own.get("num_beams") == 1:  # Left over from the beam search that the model had before.
        own.pop("consensus_samples", None)
    return merged_options([own, given.to_diff_dict() if given else {}, overrides])


def merged_options(layers: list[dict[str, Any]]) -> dict[str, Any]:
    options = dict(_DEFAULTS)
    for layer in layers:
        chosen = {
            name: value
            for name, value in layer.items()
            if value is not None and name not in _WITHOUT_EFFECT and not name.startswith("_")
        }
        if unknown := [name for name, value in chosen.items() if name not in _DEFAULTS and value is not False]:
            raise ValueError(f"Decoding does not support {', '.join(unknown)}. It supports {', '.join(_DEFAULTS)}.")
        refuse_wrong_types(chosen)
        if "max_length" in chosen:
            options["max_new_tokens"] = None
        if chosen.get("do_sample"):
            options["num_beams"] = 1
        if chosen.get("num_beams", 1) > 1:
            options["do_sample"] = False
        if chosen.get("do_sample") or chosen.get("num_beams") == 1:
            options["consensus_samples"] = 0
        options.update(chosen)
    if options["max_new_tokens"] is None:
        options["max_new_tokens"] = options["max_length"] - 1
    _refuse_impossible(options)
    return options


def set_decoding(model: Any, changes: dict[str, Any]) -> dict[str, Any]:
    """Makes `changes` part of the model's own generation config, and returns all its options."""
    options = resolve_options(model.generation_config, None, changes)
    # transformers refuses to save a setting that the chosen way of decoding ignores.
    ignored = {"max_length"} | (set() if options["do_sample"] else {"temperature", "top_k", "top_p"})
    ignored |= set() if options["num_beams"] > 1 else {"length_penalty", "likely_word_bonus"}
    kept = {name: value for name, value in options.items() if name not in ignored and value != _DEFAULTS[name]}
    tokens = {name: getattr(model.config, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    model.generation_config = GenerationConfig(**kept, **tokens)
    return options


def refuse_wrong_types(chosen: dict[str, Any]) -> None:
    for name in chosen.keys() & _DEFAULTS.keys():
        value = chosen[name]
        if name in ("suppress_tokens", "non_final_tokens"):
            kind, fits = "a list of token ids", _is_list_of(Integral, value)
        elif name == "bad_words_ids":
            kind = "a list of lists of token ids"
            fits = _is_list_of(list | tuple, value) and all(word and _is_list_of(Integral, word) for word in value)
        elif name in ("logits_processor", "stopping_criteria"):
            kind, fits = "a list of functions of (input_ids, scores)", _is_list_of(Callable, value)
        elif isinstance(_DEFAULTS[name], bool):
            kind, fits = "true or false", value in (True, False)
        elif isinstance(_DEFAULTS[name], float):
            kind, fits = "a number", isinstance(value, Real)
        else:
            kind, fits = "a whole number", isinstance(value, Integral)
        if not fits:
            raise ValueError(f"{name} is {value!r:.60}, but it must be {kind}.")


def _is_list_of(kind: Any, value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(one, kind) for one in value)


def _refuse_impossible(options: dict[str, Any]) -> None:
    for name, least in _LEAST.items():
        if not isinstance(options[name], int) or options[name] < least:
            raise ValueError(f"{name} is {options[name]!r}, but it must be a whole number of {least} or more.")
    for name in ("temperature", "top_p", "repetition_penalty"):
        if not options[name] > 0:
            raise ValueError(f"{name} is {options[name]!r}, but it must be above 0.")
    if options["top_p"] > 1:
        raise ValueError(f"top_p is {options['top_p']}, but it is a probability: use at most 1.")
    if options["do_sample"] and options["num_beams"] > 1:
        raise ValueError("Decoding either samples or searches: set do_sample=False or num_beams=1.")
    if options["consensus_samples"] and options["num_beams"] == 1:
        raise ValueError("consensus_samples picks among the captions of beam search: set num_beams to 2 or more.")
    if not options["do_sample"] and options["num_return_sequences"] > options["num_beams"]:
        raise ValueError(
            f"num_return_sequences is {options['num_return_sequences']}, but num_beams is {options['num_beams']}. "
            "Use at least as many beams, or do_sample=True."
        )


def describe_decoding(options: dict[str, Any]) -> str:
    """A short phrase to stand beside a score."""
    if options["do_sample"]:
        kind, shown = "sampling", ["temperature", "top_k", "top_p"]
    elif options["num_beams"] > 1:
        kind, shown = f"beam {options['num_beams']}, length penalty {options['length_penalty']:g}", []
        if options["consensus_samples"]:
            kind += f", consensus with {options['consensus_samples']} samples"
        else:
            shown.append("likely_word_bonus")
    else:
        kind, shown = "greedy", []
    shown += ["no_repeat_ngram_size", "repetition_penalty"]
    return ", ".join([kind, *(f"{name} {options[name]:g}" for name in shown if options[name] != _DEFAULTS[name])])


def run_decoder(model: StepwiseModel, state: DecoderState, options: dict[str, Any]) -> Decoded:
    steps, returned = options["max_new_tokens"], options["num_return_sequences"]
    constraints = _constraints(model, options, str(state.slots.device))
    stopping = StoppingCriteriaList(options["stopping_criteria"] or [])
    hooks = Hooks(stopping or None, keeps_rows=bool(stopping or options["logits_processor"]))
    if options["do_sample"]:
        return decode(model, state, steps, samples=returned, constraints=constraints, hooks=hooks)
    if options["num_beams"] == 1:
        return decode(model, state, steps, greedy=True, constraints=constraints, hooks=hooks)
    beams, samples = options["num_beams"], options["consensus_samples"]
    bonus = options["likely_word_bonus"] if "token_evidence" in state.context else 0
    wanted = beams if samples or bonus else returned
    found = beam_search(model, state, steps, beams, wanted, options["length_penalty"], constraints, hooks)
    if samples:
        return by_consensus(model, state, found, samples, steps, returned)
    return with_word_bonus(found, bonus * state.context["token_evidence"], returned) if bonus else found


def _constraints(model: StepwiseModel, options: dict[str, Any], device: str) -> Constraints:
    config = model.config
    never = torch.tensor([*config.banned_token_ids, *(options["suppress_tokens"] or [])], device=device)
    non_final = torch.tensor(options["non_final_tokens"] or [], dtype=torch.long, device=device)
    shortest = max(options["min_new_tokens"], options["min_length"] - 1)

    def ban(tokens: Tensor, scores: Tensor) -> Tensor:
        # In place: the rules of transformers for this would each copy all the scores at every step.
        if tokens.shape[1] <= shortest:
            scores[:, config.eos_token_id] = -torch.inf
        if len(non_final):
            scores[:, config.eos_token_id].masked_fill_(torch.isin(tokens[:, -1], non_final), -torch.inf)
        return scores.index_fill_(1, never, -torch.inf)

    rules: list[Constraints] = [ban]
    if options["no_repeat_ngram_size"]:
        rules.append(NoRepeatNGramLogitsProcessor(options["no_repeat_ngram_size"]))
    if options["repetition_penalty"] != 1:
        rules.append(RepetitionPenaltyLogitsProcessor(float(options["repetition_penalty"])))
    if options["bad_words_ids"]:
        bad_words = [list(map(int, word)) for word in options["bad_words_ids"]]
        rules.append(NoBadWordsLogitsProcessor(bad_words, config.eos_token_id))
    rules += options["logits_processor"] or []  # As in transformers, before those that shape sampling.
    if options["do_sample"]:
        if options["temperature"] != 1:
            rules.append(TemperatureLogitsWarper(float(options["temperature"])))
        if options["top_k"]:
            rules.append(TopKLogitsWarper(options["top_k"]))
        if options["top_p"] < 1:
            rules.append(TopPLogitsWarper(options["top_p"]))

    def apply_rules(tokens: Tensor, scores: Tensor) -> Tensor:
        for rule in rules:
            scores = rule(tokens, scores)
        return scores

    return apply_rules

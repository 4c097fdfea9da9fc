"""Traces the parts of a captioner as ONNX graphs, each of which works on one picture or clip."""

import logging
import warnings
from collections.abc import Callable
from typing import Any, cast

import onnx
import torch
from onnxscript import optimizer
from torch import Tensor, nn
from torch.export import Dim
from torch.overrides import TorchFunctionMode

from captioner.exports.builder import OPSET
from modeling_captioning.confidence import NgramFrequencies, mean_cider
from modeling_captioning.decoding import DecoderState
from modeling_captioning.modeling_base import Captioner
from modeling_captioning.modeling_lstm import close_ups, describe_flow


class _Part(nn.Module):
    def __init__(self, model: Any, names: list[str] | None = None) -> None:
        super().__init__()
        self.model, self.names = model, names or []


class _Encoder(_Part):
    def forward(self, pixels: Tensor) -> Tensor:
        return self.model.frame_features(pixels)


class _Motion(nn.Module):
    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        return close_ups(frames), describe_flow(frames)


class _Start(_Part):
    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        state = _first_state(self.model, dict(zip(self.names, inputs, strict=True)))
        # Two parts of a state may be one tensor, and each needs a name of its own.
        return tuple(part.clone() for part in state.values())


class _Step(_Part):
    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self.names, inputs, strict=True))
        context, memory = (
            {name.removeprefix(kind): part for name, part in given.items() if name.startswith(kind)}
            for kind in ("context_", "memory_")
        )
        rows = given["words"].shape[0]
        state = DecoderState(context, memory, torch.arange(rows), input_count=1, width=rows)
        logits, tag_logits, state = self.model.step(state, given["words"], given.get("tags"))
        return logits, *(state.memory[name].clone() for name in memory), *([] if tag_logits is None else [tag_logits])


def _first_state(model: Captioner, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    state = model.start_from(inputs)
    parts = {f"context_{name}": part for name, part in state.context.items()}
    parts |= {f"memory_{name}": part for name, part in state.memory.items()}
    if (words := model.likely_words) is not None:
        parts["token_evidence"] = words.token_evidence(model.word_features(inputs), model.config.vocab_size)
    if tags := model.task_names().get("tags"):
        parts["tags"] = torch.tensor([len(tags)])  # It stands for no tag.
    return parts


@torch.no_grad()
def encoder_graph(model: Captioner, image_size: int, keeps_shape: bool) -> onnx.ModelProto:
    sides = [{2: Dim.DYNAMIC, 3: Dim.DYNAMIC}] if keeps_shape else None
    return traced(_Encoder(model), {"pixels": torch.zeros(1, 3, image_size, image_size)}, ["features"], sides)


@torch.no_grad()
def word_tower_graph(model: Captioner, image_size: int) -> onnx.ModelProto:
    return traced(
        cast(nn.Module, model.word_tower), {"pixels": torch.zeros(1, 3, image_size, image_size)}, ["features"]
    )


def motion_graph(frames: int, image_size: int) -> onnx.ModelProto:
    return traced(_Motion(), {"frames": torch.zeros(1, frames, 3, image_size, image_size)}, ["close_up", "flow"])


@torch.no_grad()
def decoder_parts(model: Captioner, image_size: int) -> dict[str, onnx.GraphProto]:
    """`start` gives the first state from the features, and `step` the next state and the logits."""
    given = {"features": model.encode(torch.zeros(1, 3, image_size, image_size)).float()}
    start_axes: Any = None
    if has_facts := bool(model.processor.context_columns):
        given["context_ids"], start_axes = torch.full((1, 5), model.config.eos_token_id), [({}, {1: Dim.DYNAMIC})]
    first = _first_state(model, given)
    start = traced(_Start(model, list(given)), given, list(first), start_axes, rewrites=False)
    first.pop("token_evidence", None)

    # The example is a few steps on, and has several rows: a size of 0 or 1 would be taken for fixed.
    words = torch.full((3,), model.config.bos_token_id)
    inputs = {name: part if name.startswith("context_") else part[[0, 0, 0]] for name, part in first.items()}
    inputs["words"] = words
    step, memory = _Step(model, list(inputs)), [name for name in first if name.startswith("memory_")]
    for _ in range(2):
        inputs |= zip(memory, step(*inputs.values())[1:], strict=False)
    free = []
    for name, part in inputs.items():
        grown = [axis for axis, size in enumerate(part.shape) if size != first.get(name, words[:1]).shape[axis]]
        if has_facts and name.startswith("context_layer"):
            grown = [3]  # The keys and values of the prefix, whose length is that of the facts.
        free.append(dict.fromkeys(grown, Dim.DYNAMIC))
    outputs = ["logits", *(f"next_{name}" for name in memory), *(["tag_logits"] if "tags" in first else [])]
    return {"start": start.graph, "step": traced(step, inputs, outputs, [tuple(free)], rewrites=False).graph}


def traced(
    part: nn.Module,
    inputs: dict[str, Tensor],
    outputs: list[str],
    free_axes: Any = None,
    strict: bool = False,
    rewrites: bool = True,
) -> onnx.ModelProto:
    """`strict` traces Python's bytecode, which code needs that sizes a tensor by `int()` of another.

    The exporter's `rewrites` take the square of a graph's size, which is minutes for a language model.
    """
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):  # They report each optimisation that they pass over.
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            examples = tuple(inputs.values())
            program: Any = torch.onnx.export(
                torch.export.export(part.eval(), examples, strict=True) if strict else part.eval(),
                examples,
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=free_axes,
                opset_version=OPSET,
                dynamo=True,
                optimize=rewrites,
                verbose=False,
            )
            if not rewrites:
                optimizer.fold_constants(program.model)
                optimizer.remove_unused_nodes(program.model)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise ValueError(
            f"ONNX cannot express this model's {type(part).__name__.strip('_').lower()}: {cause:.300}"
        ) from error
    graph = program.model_proto
    for entry in (graph.graph, *graph.graph.node):
        del entry.metadata_props[:]  # They hold stack traces, with the paths of this machine.
    return graph


def agreement_graph(frequencies: NgramFrequencies, beams: int, samples: int, steps: int) -> onnx.ModelProto:
    """The CIDEr-D of consensus and of confidence. The graph holds the n-gram table."""
    inputs = {"candidates": torch.zeros(beams, steps).long(), "samples": torch.zeros(samples, steps).long()}
    return traced(_Consensus(frequencies), inputs, ["cider_d"], strict=True)


class _Consensus(nn.Module):
    def __init__(self, frequencies: NgramFrequencies) -> None:
        super().__init__()
        self.frequencies = frequencies

    def forward(self, candidates: Tensor, samples: Tensor) -> Tensor:
        with _OnnxOperators():
            return mean_cider(candidates, samples, self.frequencies)


class _OnnxOperators(TorchFunctionMode):
    """Stands in for the operators that torch cannot export."""

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _SUBSTITUTES.get(function, function)(*args, **(kwargs or {}))


def _binary_search(ranked: Tensor, values: Tensor, right: bool = False) -> Tensor:
    size, places = ranked.shape[-1], torch.zeros_like(values)
    for bit in reversed(range(size.bit_length())):
        tried = places + 2**bit
        last = tried.clamp(max=size) - 1
        found = ranked[last] if ranked.dim() == 1 else ranked.gather(-1, last)
        places = torch.where((tried <= size) & (found <= values if right else found < values), tried, places)
    return places


_SUBSTITUTES: dict[Callable, Callable] = {
    torch.searchsorted: _binary_search,
    Tensor.sort: lambda values, stable: values.sort(),  # ONNX always keeps equal values in their order.
}

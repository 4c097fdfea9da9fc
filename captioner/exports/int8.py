"""Rewrites graphs with weights of 8 bits. Their linear layers then multiply in 8 bits too."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

_FEWEST_WEIGHTS = 2**8
# Without VNNI, a processor adds two products in 16 bits, which weights of more than 7 bits could overflow.
_LARGEST_FACTOR, _LARGEST_STORED = 63, 127
_MIGRATION = 0.5
_BLOCK = 64


def quantise(path: Path, pictures: Iterable[np.ndarray]) -> None:
    model = onnx.load(path)
    graph, weights = model.graph, {tensor.name: tensor for tensor in model.graph.initializer}

    def is_large(node: onnx.NodeProto) -> bool:
        weight = weights.get(node.input[1])
        return weight is not None and weight.data_type == TensorProto.FLOAT and np.prod(weight.dims) >= _FEWEST_WEIGHTS

    layers = [node for node in graph.node if node.op_type in ("MatMul", "Gemm", "Conv") and is_large(node)]
    linear = [node for node in layers if node.op_type == "MatMul" and len(weights[node.input[1]].dims) == 2]
    peaks = _channel_peaks(model, {node.input[0] for node in linear}, pictures)
    rewriter, replacements = _Rewriter(graph), {}
    for node in layers:
        weight = numpy_helper.to_array(weights[node.input[1]])
        is_linear = any(node is other for other in linear)
        own = rewriter.linear(node, weight, peaks[node.input[0]]) if is_linear else rewriter.stored(node, weight)
        replacements[node.output[0]] = own
    nodes = [new for node in graph.node for new in replacements.get(node.output[0], [node])]
    used = {name for node in nodes for name in node.input}
    kept = [tensor for tensor in graph.initializer if tensor.name in used]
    result = helper.make_graph(nodes, graph.name, graph.input, graph.output, kept)
    operators = [*model.opset_import, helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(result, opset_imports=operators, ir_version=model.ir_version), path)


def quantise_language_model(graph: onnx.GraphProto) -> None:
    """Each block of a row has its own scale, in the weights and in the activations, so it needs no calibration."""
    weights, nodes = {tensor.name: tensor for tensor in graph.initializer}, []
    rewriter = _Rewriter(graph)
    for node in graph.node:
        weight = (
            weights.get(node.input[node.op_type != "Gather"]) if node.op_type in ("MatMul", "Gemm", "Gather") else None
        )
        # Adapters are narrow, and stay as they are.
        if (
            weight is None
            or weight.data_type != TensorProto.FLOAT
            or len(weight.dims) != 2
            or min(weight.dims) < _BLOCK
        ):
            nodes.append(node)
        else:
            rewrite = rewriter.looked_up if node.op_type == "Gather" else rewriter.in_blocks
            nodes += rewrite(node, numpy_helper.to_array(weight))
    used = {name for node in nodes for name in node.input}
    kept = [tensor for tensor in graph.initializer if tensor.name in used]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, kept))


def _channel_peaks(model: onnx.ModelProto, names: set[str], pictures: Iterable[np.ndarray]) -> dict[str, np.ndarray]:
    """How large each channel of these tensors gets, in rows that are scaled to the same length."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    probe.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in names)
    session = onnxruntime.InferenceSession(probe.SerializeToString(), providers=["CPUExecutionProvider"])
    peaks: dict[str, np.ndarray] = {}
    for pixels in pictures if names else ():
        for name, values in zip(names, session.run(list(names), {"pixels": pixels}), strict=True):
            rows = values.reshape(-1, values.shape[-1])
            rows = np.abs(rows) / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-9)
            peaks[name] = np.maximum(peaks.get(name, 0), rows.max(0))
    return peaks


class _Rewriter:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph

    def _constant(self, name: str, values: np.ndarray) -> str:
        self._graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    def linear(self, node: onnx.NodeProto, weight: np.ndarray, peaks: np.ndarray) -> list[onnx.NodeProto]:
        """A transformer has a few huge channels and a few huge tokens, which would leave the others no bits.

        So part of each channel's size moves into the weights, as in SmoothQuant (Xiao et al., 2023), and each token
        is scaled to the same size.
        """
        name = node.output[0]
        peaks = peaks.clip(min=np.median(peaks) + 1e-9)  # A channel that was quiet in calibration need not stay so.
        smoothing = (peaks**_MIGRATION / np.abs(weight).max(1).clip(min=1e-5) ** (1 - _MIGRATION)).astype(np.float32)
        whole, scales = _rounded(weight * smoothing[:, None], (0,), _LARGEST_FACTOR)
        factors = [self._constant(f"{name}/weight", whole), self._constant(f"{name}/scales", scales.ravel())]
        last_axis, tiny = (
            self._constant(f"{name}/axis", np.array([-1])),
            self._constant(f"{name}/tiny", np.array([1e-12], np.float32)),
        )
        return [
            helper.make_node(
                "Mul", [node.input[0], self._constant(f"{name}/smoothing", 1 / smoothing)], [f"{name}/smooth"]
            ),
            helper.make_node("Abs", [f"{name}/smooth"], [f"{name}/abs"]),
            helper.make_node("ReduceMax", [f"{name}/abs", last_axis], [f"{name}/peak"]),
            helper.make_node("Add", [f"{name}/peak", tiny], [f"{name}/size"]),
            helper.make_node("Div", [f"{name}/smooth", f"{name}/size"], [f"{name}/even"]),
            helper.make_node(
                "DynamicQuantizeMatMul", [f"{name}/even", *factors], [f"{name}/product"], domain="com.microsoft"
            ),
            helper.make_node("Mul", [f"{name}/product", f"{name}/size"], [name]),
        ]

    def in_blocks(self, node: onnx.NodeProto, weight: np.ndarray) -> list[onnx.NodeProto]:
        name, settings = node.output[0], {one.name: helper.get_attribute_value(one) for one in node.attribute}
        rows = weight if settings.get("transB") else weight.T  # (outputs, inputs)
        if (
            rows.shape[1] % _BLOCK
            or settings.get("transA")
            or {settings.get("alpha", 1), settings.get("beta", 1)} != {1}
        ):
            return [node]
        whole, scales = _rounded(rows.reshape(len(rows), -1, _BLOCK), (2,), _LARGEST_STORED)
        factors = [
            self._constant(f"{name}/weight", (whole.astype(np.int16) + 128).astype(np.uint8)),
            self._constant(f"{name}/scales", scales[..., 0]),
        ]
        sizes: dict[str, Any] = {
            "N": len(rows),
            "K": rows.shape[1],
            "bits": 8,
            "block_size": _BLOCK,
            "accuracy_level": 4,
        }
        product = f"{name}/product" if node.input[2:] else name
        multiply = helper.make_node(
            "MatMulNBits", [node.input[0], *factors], [product], domain="com.microsoft", **sizes
        )
        return [multiply, *(helper.make_node("Add", [product, bias], [name]) for bias in node.input[2:])]

    def looked_up(self, node: onnx.NodeProto, table: np.ndarray) -> list[onnx.NodeProto]:
        name, (whole, scales) = node.output[0], _rounded(table, (1,), _LARGEST_STORED)
        return [
            helper.make_node("Gather", [self._constant(f"{name}/table", whole), node.input[1]], [f"{name}/whole"]),
            helper.make_node("Gather", [self._constant(f"{name}/scales", scales), node.input[1]], [f"{name}/scale"]),
            helper.make_node("Cast", [f"{name}/whole"], [f"{name}/float"], to=TensorProto.FLOAT),
            helper.make_node("Mul", [f"{name}/float", f"{name}/scale"], [name]),
        ]

    def stored(self, node: onnx.NodeProto, weight: np.ndarray) -> list[onnx.NodeProto]:
        """Only the file shrinks: the weights become floats again when it loads."""
        name = node.output[0]
        whole, scales = _rounded(weight, tuple(range(1, weight.ndim)), _LARGEST_STORED)
        restored = onnx.NodeProto()
        restored.CopyFrom(node)
        restored.input[1] = f"{name}/restored"
        return [
            helper.make_node(
                "Cast", [self._constant(f"{name}/weight", whole)], [f"{name}/float"], to=TensorProto.FLOAT
            ),
            helper.make_node("Mul", [f"{name}/float", self._constant(f"{name}/scales", scales)], [f"{name}/restored"]),
            restored,
        ]


def _rounded(weight: np.ndarray, axes: tuple[int, ...], largest: int) -> tuple[np.ndarray, np.ndarray]:
    scales = np.abs(weight).max(axes, keepdims=True).clip(min=1e-12) / largest
    return np.rint(weight / scales).astype(np.int8), scales.astype(np.float32)

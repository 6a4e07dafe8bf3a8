"""Finds the layers that have weights, in a graph and in those inside it."""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np
from onnx import helper

from exact8.graph.model import Graph, Node, all_nodes
from exact8.numerics import INT32_MAX, Array, Shape, is_float

from .constants import Constants
from .editing import Builder, Links
from .layers import FloatLayer, Network

CONVOLUTIONS = ("Conv", "ConvTranspose")
HAS_NO_WEIGHTS = "its second operand is computed, not constant weights"
NEEDS_DATA = "a convolution needs calibration data"

_DENSE = ("Gemm", "MatMul")
_WEIGHT_POSITIONS = {
    **dict.fromkeys((*_DENSE, "Einsum"), (0, 1)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (1, 2)),
    **dict.fromkeys((*CONVOLUTIONS, "DeformConv", "com.microsoft.Attention"), (1,)),
    **{
        f"com.microsoft.{op}": (1,)
        for op in ("FusedConv", "FusedGemm", "FusedMatMul", "GemmFastGelu", "TransposeMatMul")
    },
    "com.microsoft.EmbedLayerNormalization": (2, 3),
}
# Half of int32 is kept for the bias.
_MAX_DEPTH = INT32_MAX // 2 // (255 * 128)
_MIN_TABLE_SIZE, _MIN_TABLE_WIDTH = 4096, 8
_MIN_STORED_SIZE = 64


def find_layers(graph: Graph, *, calibrated: bool, is_excluded: Callable[[str], bool] = lambda name: False) -> Network:
    finder = _Finder(graph, calibrated, is_excluded)
    rebuilt = finder.builder.rebuilt(finder.fill)
    layers = {node: finder.layers[node] for node in all_nodes(rebuilt) if node in finder.layers}
    network = Network(rebuilt, layers, finder.reasons)
    _link_equal_weights(network)
    return network


class _Finder:
    def __init__(self, graph: Graph, calibrated: bool, is_excluded: Callable[[str], bool]) -> None:
        self.builder, self._links, self._constants = Builder(graph), Links(graph), Constants(graph)
        self._calibrated, self._is_excluded = calibrated, is_excluded
        self.layers: dict[Node, FloatLayer] = {}
        self.reasons: dict[str, str] = {}
        self._absorbed: set[Node] = set()

    def fill(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node in self._absorbed:
                continue
            if not self._may_have_weights(node):
                self.builder.nodes.append(node)
            elif reason := "it is excluded" if self._is_excluded(node.name) else self._why_float(node):
                self.reasons[node.name] = reason
                self.builder.nodes.append(node)
            elif node.op == "Gather":
                self._add_table(node)
            elif self._has_integer_product(node):
                self._add_product(node)
            else:
                self._add_weights(node)

    def _may_have_weights(self, node: Node) -> bool:
        if node.outputs[0] in self._constants:  # It only prepares the weights of another.
            return False
        if node.op != "Gather":
            return node.op in _WEIGHT_POSITIONS
        table = self._constants.get(node.inputs[0])
        return table is not None and table.ndim == 2 and is_float(table.dtype)

    def _weights_of(self, node: Node) -> dict[int, Array]:
        """By their position among the inputs."""
        positions = range(len(node.inputs)) if node.op == "Einsum" else _WEIGHT_POSITIONS.get(node.op, (0,))
        return {at: self._constants[node.inputs[at]] for at in positions if node.inputs[at] in self._constants}

    def _why_float(self, node: Node) -> str | None:
        if not (weights := list(self._weights_of(node).values())):
            return HAS_NO_WEIGHTS
        if not is_float(weights[0].dtype):
            return f"its weights are {weights[0].dtype}, not floats"
        parameters = [self._constants[name] for name in node.inputs if name in self._constants]
        if not all(each.size for each in weights) or not all(
            map(_is_finite, weights if node.op == "Gather" else parameters)
        ):
            return "its weights are empty or not finite"
        if node.op == "Gather":
            if node.attributes.get("axis", 0) not in (0, -2):
                return "it does not look up whole rows"
            is_small = weights[0].size < _MIN_TABLE_SIZE or weights[0].shape[1] < _MIN_TABLE_WIDTH
            return "the table is too small to gain from int8" if is_small else None
        if node.op in CONVOLUTIONS and not self._calibrated:
            return NEEDS_DATA
        if not self._has_integer_product(node) and not any(map(_is_worth_storing, weights)):
            return "its weights are too few to gain from int8"
        return None

    def _has_integer_product(self, node: Node) -> bool:
        weights = self._weights_of(node)
        if node.op not in (*CONVOLUTIONS, *_DENSE) or list(weights) != [1]:
            return False
        shape = weights[1].shape
        if node.op in _DENSE:
            is_matrix = len(shape) >= 2 and math.prod(shape[:-2]) == 1
            return is_matrix and shape[-1 if node.attributes.get("transB") else -2] <= _MAX_DEPTH
        if len(shape) < 3 or shape[0] % (groups := node.attributes.get("group", 1)):
            return False
        inputs, outputs = (shape[1], shape[0]) if node.op == "Conv" else (shape[0] // groups, shape[1] * groups)
        has_fixed_bias = all(self._shape_of(name) == (outputs,) for name in node.inputs[2:] if name)
        return has_fixed_bias and inputs * math.prod(shape[2:]) <= _MAX_DEPTH

    def _shape_of(self, name: str) -> Shape | None:
        """Of a constant."""
        return self._constants[name].shape if name in self._constants else None

    def _add(self, layer: FloatLayer) -> FloatLayer:
        self.layers[layer.node] = layer
        self.builder.nodes.append(layer.node)
        return layer

    def _add_table(self, node: Node) -> None:
        table = self._constants[node.inputs[0]]
        layer = self._add(FloatLayer(replace(node), "embedding", table.astype(np.float32, copy=False)))
        self._convert_output(layer, table)

    def _convert_output(self, layer: FloatLayer, like: Array) -> None:
        """Layers compute in float32, whatever the type of their weights."""
        if like.dtype != np.float32:
            result, layer.node.outputs = layer.output, [self.builder.name(f"{layer.name}/float32")]
            self.builder.add(
                "Cast", layer.name, layer.output, output=result, to=helper.np_dtype_to_tensor_dtype(like.dtype)
            )

    def _add_weights(self, node: Node) -> None:
        """For an operator that has no form in integers. Its weights are stored in int8, and widened at load."""
        inputs = list(node.inputs)
        for position, weights in self._weights_of(node).items():
            if _is_worth_storing(weights):
                inputs[position] = self.builder.name(f"{node.name}/weights")
                marker = Node(
                    "Identity", inputs[position], [node.inputs[position]], [inputs[position]], {}, self.builder.opset
                )
                stored = weights.astype(np.float32, copy=False)
                self._convert_output(self._add(FloatLayer(marker, "weights only", stored, name=node.name)), weights)
        self.builder.nodes.append(replace(node, inputs=inputs))

    def _add_product(self, node: Node) -> None:
        layer = self._add(self._convolution(node)) if node.op in CONVOLUTIONS else self._add_dense(node)
        while follower := self._follower_folded_into(layer):
            self._absorbed.add(follower)

    def _convolution(self, node: Node) -> FloatLayer:
        filters, groups = self._constants[node.inputs[1]], node.attributes.get("group", 1)
        grouped = filters.reshape(groups, len(filters) // groups, filters.shape[1], -1)
        weights = grouped.transpose(0, 3, 2, 1) if node.op == "Conv" else grouped.transpose(0, 3, 1, 2)
        bias = self._constants[node.inputs[2]] if any(node.inputs[2:]) else None
        marker = replace(node, inputs=node.inputs[:1])
        return FloatLayer(marker, "static", weights.reshape(groups, -1, weights.shape[3]), bias, filters.shape[2:])

    def _add_dense(self, node: Node) -> FloatLayer:
        builder, x, stored, attributes = self.builder, node.inputs[0], self._constants[node.inputs[1]], node.attributes
        if stored.dtype != np.float32:
            x = builder.add("Cast", node.name, x, to=helper.np_dtype_to_tensor_dtype(np.dtype(np.float32)))
        if attributes.get("transA"):
            x = (
                builder.add("Einsum", node.name, x, equation="...ij->...ji")
                if node.opset >= 29
                else builder.add("Transpose", node.name, x, perm=(1, 0))
            )
        alpha, beta = attributes.get("alpha", 1), attributes.get("beta", 1)
        weights = (stored.T if attributes.get("transB") else stored).astype(np.float32, copy=False)
        matrix = (weights if alpha == 1 else weights * np.float32(alpha)).reshape(1, *weights.shape[-2:])
        layer = self._add(FloatLayer(replace(node, inputs=[x]), "per-row", matrix, shape=weights.shape))
        summand = node.inputs[2] if any(node.inputs[2:]) and beta else None
        if summand and self._shape_of(summand) in ((), (1,), (1, 1), weights.shape[-1:], (1, weights.shape[-1])):
            layer.add_bias(self._constants[summand] * np.float32(beta))
            summand = None
        product = builder.name(f"{node.name}/product") if summand else layer.output
        layer.node.outputs = [product]
        self._convert_output(layer, stored)
        if summand:
            if beta != 1:
                summand = builder.add(
                    "Mul", node.name, summand, builder.constant("beta", np.asarray(beta, stored.dtype))
                )
            builder.add("Add", node.name, product, summand, output=node.outputs[0])
        return layer

    def _follower_folded_into(self, layer: FloatLayer) -> Node | None:
        """Folds in a bias or a batch normalization that comes next, and returns its node."""
        node = self._links.only_reader(layer.output, "Add", "BatchNormalization")
        if node is None:
            return None
        others = [self._constants.get(name) for name in node.inputs if name != layer.output]
        values = [value.astype(np.float64) for value in others if value is not None and _is_finite(value)]
        if len(values) != len(node.inputs) - 1:
            return None
        if node.op == "Add":
            along_channels = (layer.output_channels, *(1,) * len(layer.taps))
            if values[0].shape != along_channels and (
                layer.node.op == "MatMul" or values[0].shape != (1, *along_channels)
            ):
                return None
            layer.add_bias(values[0])
        else:
            # After MatMul the rank is unknown, so the normalized axis may not be the last.
            if layer.node.op == "MatMul" or any(node.outputs[1:]) or node.attributes.get("training_mode"):
                return None
            gain, shift, mean, variance = values
            variance = variance + node.attributes.get("epsilon", 1e-5)
            if (variance <= 0).any() or any(value.shape != (layer.output_channels,) for value in values):
                return None
            layer.add_bias(-mean)
            layer.scale_output(gain / np.sqrt(variance))
            layer.add_bias(shift)
        layer.node.outputs = node.outputs[:1]
        return node


def _is_finite(values: Array) -> bool:
    """As float32."""
    with np.errstate(over="ignore"):
        return bool(np.isfinite(values.astype(np.float32, copy=False)).all())


def _is_worth_storing(weights: Array) -> bool:
    return weights.ndim > 1 and weights.size >= _MIN_STORED_SIZE


def _link_equal_weights(network: Network) -> None:
    """By their values, since exporters reach shared weights in many ways, and often store them twice."""

    def content(matrix: Array) -> Hashable:
        return matrix.shape, hashlib.sha256(np.ascontiguousarray(matrix).data).digest()

    equals: dict[Hashable, list[FloatLayer]] = defaultdict(list)
    for layer in network.with_scheme("per-row"):
        equals[content(layer.weights[0])].append(layer)
    for twins in equals.values():
        for layer in twins if len(twins) > 1 else ():
            layer.twins = twins
    shapes = {layers[0].weights.shape[1:] for layers in equals.values()}
    for table in network.with_scheme("embedding"):
        for layer in equals.get(content(table.weights.T), ()) if table.weights.T.shape in shapes else ():
            layer.is_tied, table.head = True, layer

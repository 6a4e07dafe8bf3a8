"""Finds the layers that have weights, and gives them one form."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from exact8.graph.model import Graph, Node
from exact8.numerics import INT32_MAX, Array, is_float

from .editing import Builder, Links, nested_graphs
from .result import Scheme

_PRODUCTS = ("Conv", "Gemm", "MatMul")
_WITHOUT_SCHEME = ("ConvTranspose", "Einsum", "com.microsoft.Attention", "com.microsoft.FusedMatMul")
# Half of int32 is kept for the bias.
_MAX_DEPTH = INT32_MAX // 2 // (255 * 128)
_MIN_TABLE_SIZE, _MIN_TABLE_WIDTH = 4096, 8


@dataclass(eq=False)
class FloatLayer:
    """`input @ weights + bias`, on rows or on a convolution's patches; or a lookup in a table."""

    node: Node
    """Its first input and its output are the layer's. For a table, the second input is the indices."""
    scheme: Scheme
    weights: Array
    """[groups, K, N], or a table's rows. Along K a convolution has its taps outermost, as kernels read them."""
    bias: Array | None = None
    taps: tuple[int, ...] = ()
    is_shared: bool = False
    """Other dense layers have the same weights. So that one copy serves all, they are not adapted to this input."""
    input_divisor: Array = field(default_factory=lambda: np.ones((1, 1), np.float32))
    """[groups, K]: what its input has been divided by since calibration."""

    @property
    def input(self) -> str:
        return self.node.inputs[0]

    @property
    def output(self) -> str:
        return self.node.outputs[0]

    @property
    def input_channels(self) -> int:
        return int(self.weights.shape[0] * self.weights.shape[1] // np.prod(self.taps))

    @property
    def output_channels(self) -> int:
        return int(self.weights.shape[0] * self.weights.shape[2])

    def input_gains(self) -> Array:
        """For each input channel, its largest weight as a part of that weight's column's largest."""
        groups, sizes = len(self.weights), np.abs(self.weights)
        sizes /= np.maximum(sizes.max(1, keepdims=True), np.finfo(np.float32).tiny)
        return np.asarray(sizes.max(2).reshape(groups, -1, self.input_channels // groups).max(1).ravel())

    def expect_divided_input(self, divisor: Array) -> None:
        along_depth = np.tile(divisor.reshape(len(self.weights), -1), int(np.prod(self.taps)))
        self.weights = self.weights * along_depth[:, :, None]
        self.input_divisor = self.input_divisor * along_depth

    def scale_output(self, factor: Array) -> None:
        self.weights = (self.weights * factor.reshape(len(self.weights), 1, -1)).astype(np.float32)
        self.bias = None if self.bias is None else (self.bias * factor).astype(np.float32)

    def add_bias(self, bias: Array) -> None:
        self.bias = np.broadcast_to(bias.ravel() + (0 if self.bias is None else self.bias), self.output_channels)
        self.bias = self.bias.astype(np.float32)

    def as_filters(self, weights: Array) -> Array:
        """[groups, K, N] in the layout of ONNX's Conv."""
        return np.moveaxis(weights.transpose(0, 2, 1).reshape(self.output_channels, *self.taps, -1), -1, 1)


@dataclass
class Network:
    graph: Graph
    """A layer's node only marks its place: `rewriting.build` makes a graph that runs."""
    layers: dict[Node, FloatLayer]
    reasons: dict[str, str]
    """By node name, why a layer has to stay in float."""

    def with_scheme(self, *schemes: Scheme) -> list[FloatLayer]:
        return [layer for layer in self.layers.values() if layer.scheme in schemes]


def find_layers(graph: Graph, *, calibrated: bool) -> Network:
    graph = _with_plain_constants(graph)
    network, links, builder = Network(graph, {}, {}), Links(graph), Builder(graph)
    uses = Counter(node.inputs[1] for node in graph.nodes if node.op in _PRODUCTS)
    absorbed: set[Node] = set()
    for node in graph.nodes:
        if node in absorbed:
            continue
        if not _has_weights(node, graph):
            builder.nodes.append(node)
        elif reason := _why_float(node, graph.constants, calibrated):
            network.reasons[node.name] = reason
            builder.nodes.append(node)
        elif node.op == "Gather":
            network.layers[node] = FloatLayer(node, "embedding", graph.constants[node.inputs[0]])
            builder.nodes.append(node)
        else:
            layer = (_convolution if node.op == "Conv" else _dense)(node, graph.constants, builder)
            layer.is_shared = node.op != "Conv" and uses[node.inputs[1]] > 1
            while follower := _absorb_follower(layer, links, graph.constants):
                absorbed.add(follower)
            network.layers[layer.node] = layer
    for inner in list(nested_graphs(graph))[1:]:
        network.reasons.update((node.name, "it is inside a branch") for node in inner.nodes if node.op in _PRODUCTS)
    network.graph = builder.graph()
    network.layers = {node: network.layers[node] for node in network.graph.nodes if node in network.layers}
    return network


def _with_plain_constants(graph: Graph) -> Graph:
    """Exporters reach shared and tied weights through Identity and Transpose."""
    constants, nodes, originals = dict(graph.constants), [], dict[str, str]()
    for node in graph.nodes:
        node = replace(node, inputs=[originals.get(name, name) for name in node.inputs], outputs=list(node.outputs))
        nodes.append(node)
        if node.op == "Identity" and node.inputs[0] in constants:
            originals[node.outputs[0]] = node.inputs[0]
        elif node.op == "Transpose" and node.inputs[0] in constants:
            constants[node.outputs[0]] = constants[node.inputs[0]].transpose(node.attributes.get("perm")).copy()
            nodes.pop()
    return replace(graph, nodes=nodes, constants=constants)


def _has_weights(node: Node, graph: Graph) -> bool:
    if node.op != "Gather":
        return node.op in (*_PRODUCTS, *_WITHOUT_SCHEME)
    table = graph.constants.get(node.inputs[0])
    return table is not None and table.ndim == 2 and is_float(table.dtype)


def _why_float(node: Node, constants: dict[str, Array], calibrated: bool) -> str | None:
    if node.op in _WITHOUT_SCHEME:
        return "there is no int8 scheme for this operator"
    weights = constants.get(node.inputs[0 if node.op == "Gather" else 1])
    if weights is None:
        return "its second operand is computed, not constant weights"
    if weights.dtype != np.float32:
        return f"its weights are {weights.dtype}, not float32"
    parameters = [constants[name] for name in node.inputs if name in constants]
    if not weights.size or not all(np.isfinite(value).all() for value in parameters):
        return "its weights are empty or not finite"
    if node.op == "Gather":
        if node.attributes.get("axis", 0) not in (0, -2):
            return "it does not look up whole rows"
        is_small = weights.size < _MIN_TABLE_SIZE or weights.shape[1] < _MIN_TABLE_WIDTH
        return "the table is too small to gain from int8" if is_small else None
    if node.inputs[0] in constants:
        return "its input is constant"
    if node.op == "Conv":
        if any(name and name not in constants for name in node.inputs[2:]):
            return "its bias is computed"
        if not calibrated:
            return "a convolution needs calibration data"
        depth = weights[0].size
    elif weights.ndim != 2:
        return "its weights are not one matrix"
    else:
        depth = weights.shape[1 if node.attributes.get("transB") else 0]
    return f"a sum of {depth} products could overflow int32" if depth > _MAX_DEPTH else None


def _convolution(node: Node, constants: dict[str, Array], builder: Builder) -> FloatLayer:
    filters, groups = constants[node.inputs[1]], node.attributes.get("group", 1)
    weights = np.moveaxis(filters, 1, -1).reshape(groups, len(filters) // groups, -1).transpose(0, 2, 1)
    bias = constants[node.inputs[2]] if any(node.inputs[2:]) else None
    builder.nodes.append(replace(node, inputs=node.inputs[:1]))
    return FloatLayer(builder.nodes[-1], "static", weights, bias, filters.shape[2:])


def _dense(node: Node, constants: dict[str, Array], builder: Builder) -> FloatLayer:
    x, weights, attributes = node.inputs[0], constants[node.inputs[1]], node.attributes
    if attributes.get("transA"):
        x = builder.add("Transpose", node.name, x, perm=(1, 0))
    weights = weights.T if attributes.get("transB") else weights
    alpha, beta = np.float32(attributes.get("alpha", 1)), np.float32(attributes.get("beta", 1))
    layer = FloatLayer(replace(node, inputs=[x]), "per-row", (weights if alpha == 1 else weights * alpha)[None])
    builder.nodes.append(layer.node)
    if any(node.inputs[2:]) and beta:
        summand = node.inputs[2]
        if summand in constants and constants[summand].shape[:-1] in ((), (1,)):
            layer.add_bias(constants[summand] * beta)
        else:
            layer.node.outputs = [builder.name(f"{node.name}/product")]
            if beta != 1:
                summand = builder.add("Mul", node.name, summand, builder.constant("beta", np.asarray(beta)))
            builder.add("Add", node.name, layer.output, summand, output=node.outputs[0])
    return layer


def _absorb_follower(layer: FloatLayer, links: Links, constants: dict[str, Array]) -> Node | None:
    """Folds in a bias or a batch normalization that comes next, and returns its node."""
    node = links.only_reader(layer.output, "Add", "BatchNormalization")
    if node is None:
        return None
    others = [constants.get(name) for name in node.inputs if name != layer.output]
    values = [value.astype(np.float64) for value in others if value is not None and np.isfinite(value).all()]
    if len(values) != len(node.inputs) - 1:
        return None
    if node.op == "Add":
        along_channels = (layer.output_channels, *(1,) * len(layer.taps))
        if values[0].shape != along_channels and (layer.node.op == "MatMul" or values[0].shape != (1, *along_channels)):
            return None
        layer.add_bias(values[0])
    else:
        # After MatMul the rank is unknown, so the normalized axis may not be the last.
        if layer.node.op == "MatMul" or any(node.outputs[1:]) or node.attributes.get("training_mode"):
            return None
        gain, shift, mean, variance = values
        variance = variance + node.attributes.get("epsilon", 1e-5)
        if (variance <= 0).any():
            return None
        layer.add_bias(-mean)
        layer.scale_output(gain / np.sqrt(variance))
        layer.add_bias(shift)
    layer.node.outputs = node.outputs[:1]
    return node

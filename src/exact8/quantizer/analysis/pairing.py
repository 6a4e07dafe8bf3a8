"""Finds each layer of a float graph in a quantized one, by the names of tensors, which quantizers keep."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from exact8.graph.model import Graph, Node, Port, names_read
from exact8.numerics import is_float

from .findings import FLOAT, UNMATCHED
from .wiring import Wiring, short_op

_PRODUCTS = frozenset({"Conv", "ConvTranspose", "FusedConv", "MatMul", "FusedMatMul", "Gemm", "Attention"})
_FOLDED = frozenset({"BatchNormalization", "Relu", "Clip"})
_KEEP_SCALE = frozenset({"MaxPool", "Flatten", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Resize", "Pad"})
_QDQ_OPSET = 13
_OWN = "\0"
"""Starts the names that are added here, to keep them apart from a model's."""


@dataclass(frozen=True)
class _Codes:
    """A tensor of codes with one fixed scale."""

    name: str
    parameters: tuple[str, ...]


@dataclass(frozen=True)
class PairedLayer:
    """A node with weights, with the bias, normalisation and activation that quantizers fold into it."""

    node: Node
    chain: tuple[str, ...]
    """The float graph's tensors from the node to the layer's output. Empty if the other graph has none of them."""
    scheme: str

    @property
    def is_table(self) -> bool:
        return self.node.op == "Gather"


class Pairing:
    def __init__(self, float_graph: Graph, int8_graph: Graph) -> None:
        self.float, self.int8 = Wiring(float_graph), Wiring(int8_graph)
        self._plain: dict[str, str] = {}
        self._codes: dict[str, _Codes] = {}
        for name in [port.name for port in float_graph.inputs] + list(self.float.producers):
            if name in self.float.varying:
                self._match(name)
        self._float_names = {plain: name for name, plain in self._plain.items()}
        self._float_names |= {codes.name: name for name, codes in self._codes.items()}
        self._position = {node: index for index, node in enumerate(int8_graph.nodes)}
        self.layers = [self._layer(node) for node in float_graph.nodes if self._has_weights(node)]
        self.matched = [layer for layer in self.layers if layer.chain]

    def accumulating_graph(self) -> Graph:
        """The quantized graph, with the real values of the matched layers as its outputs."""
        ends = [self._reading(layer.chain[-1], f"{_OWN}{index}") for index, layer in enumerate(self.matched)]
        return replace(self.int8.graph, nodes=self.int8.graph.nodes + ends, outputs=ports([e.name for e in ends]))

    def isolating_graph(self) -> Graph:
        """The matched layers side by side. Its inputs are tensors of the float graph, under their names there."""
        inputs: dict[str, None] = {}
        nodes, outputs = [], []
        for index, layer in enumerate(self.matched):
            inside, cuts = self._slice(layer.chain)
            end = self._reading(layer.chain[-1], f"{_OWN}{index}")
            renamed = {name: f"{_OWN}{index} {name}" for node in inside for name in node.outputs if name}
            for cut in cuts:
                source = self._float_names[cut]
                inputs[source] = None
                renamed[cut] = f"{_OWN}{index} cut {cut}"
                codes = self._codes.get(source)
                parameters = codes.parameters if codes and codes.name == cut else ()
                op = "QuantizeLinear" if parameters else "Identity"
                nodes.append(Node(op, renamed[cut], [source, *parameters], [renamed[cut]], opset=_QDQ_OPSET))
            for node in (*inside, end):
                reads, writes = ([renamed.get(name, name) for name in names] for names in (node.inputs, node.outputs))
                nodes.append(replace(node, inputs=reads, outputs=writes))
            outputs.append(end.name)
        constants = {name: value for name, value in self.int8.graph.constants.items() if name not in inputs}
        return Graph(nodes, constants, ports(list(inputs)), ports(outputs))

    def nodes_of(self, layer: PairedLayer) -> list[Node]:
        return self._slice(layer.chain)[0]

    def int8_range(self, name: str) -> tuple[float, float] | None:
        if (codes := self._codes.get(name)) is None:
            return None
        scale, zero_point = (self.int8.graph.constants[part] for part in codes.parameters)
        limits = np.iinfo(zero_point.dtype)
        return (limits.min - zero_point.item()) * scale.item(), (limits.max - zero_point.item()) * scale.item()

    def _match(self, name: str) -> None:
        """ONNX Runtime calls a tensor's codes NAME_quantized, and drops an activation that their range applies."""
        if name not in self.int8.varying:
            if codes := self._codes_named(f"{name}_quantized"):
                self._codes[self._after_dropped(name)] = codes
            return
        readers = self.int8.readers[name]
        if (source := self.int8.producer(name, "DequantizeLinear")) and (codes := self._fixed(source, 0)):
            self._codes[self._after_dropped(name)] = codes
            return
        meaning = name
        if set(map(short_op, readers)) == {"QuantizeLinear"} and (codes := self._fixed(readers[0], 0)):
            meaning = self._after_dropped(name)
            self._codes[meaning] = replace(codes, name=readers[0].outputs[0])
        self._plain[meaning] = name

    def _after_dropped(self, name: str) -> str:
        while (node := self.float.only_reader(name)) and node.op in _FOLDED:
            if not self.int8.varying.isdisjoint((node.outputs[0], f"{node.outputs[0]}_quantized")):
                break
            name = node.outputs[0]
        return name

    def _codes_named(self, name: str) -> _Codes | None:
        """Their scale and zero point follow them among the inputs of what reads them."""
        for node in self.int8.readers[name] if name in self.int8.varying else ():
            if codes := self._fixed(node, node.inputs.index(name) if name in node.inputs else len(node.inputs)):
                return codes
            if node.op in _KEEP_SCALE and (codes := self._codes_named(node.outputs[0])):
                return replace(codes, name=name)
        return None

    def _fixed(self, node: Node, position: int) -> _Codes | None:
        names = node.inputs[position + 1 : position + 3]
        values = [value for name in names if (value := self.int8.graph.constants.get(name)) is not None]
        if [(value.size, is_float(value.dtype)) for value in values] != [(1, True), (1, False)]:
            return None
        return _Codes(node.inputs[position], tuple(names))

    def _has_weights(self, node: Node) -> bool:
        if node.op == "Gather":
            table = self.float.graph.constants.get(node.inputs[0])
            return table is not None and table.ndim == 2 and is_float(table.dtype) and self._varies(node.inputs[1])
        return short_op(node) in _PRODUCTS and self._varies(node.inputs[0]) != self._varies(node.inputs[1])

    def _varies(self, name: str) -> bool:
        return name in self.float.varying

    def _layer(self, node: Node) -> PairedLayer:
        chain = [node.outputs[0]]
        while (reader := self.float.only_reader(chain[-1])) and (
            reader.op in _FOLDED or (reader.op == "Add" and not all(map(self._varies, reader.inputs)))
        ):
            chain.append(reader.outputs[0])
        while chain and chain[-1] not in self._codes and chain[-1] not in self._plain:
            chain.pop()
        return PairedLayer(node, tuple(chain), self._scheme(node, tuple(chain)) if chain else UNMATCHED)

    def _scheme(self, layer: Node, chain: tuple[str, ...]) -> str:
        nodes, cuts = self._slice(chain)
        constants, ops = self.int8.graph.constants, {short_op(node) for node in nodes}
        read = [constants[name] for node in nodes for name in node.inputs if name in constants]
        if not any(value.dtype in (np.int8, np.uint8) and value.ndim > 1 for value in read):
            return FLOAT
        if layer.op == "Gather":
            return "embedding"
        if ops & {"DynamicQuantizeLinear", "DynamicQuantizeMatMul"}:
            return "per-tensor"
        if {"ReduceMax", "MatMulInteger"} <= ops:
            return "per-row"
        is_static = any(cut not in self._plain.values() for cut in cuts) or any(
            short_op(node) == "QuantizeLinear" and self._codes_of(chain) != node.outputs[0] for node in nodes
        )
        return "static" if is_static else "weights only"

    def _codes_of(self, chain: tuple[str, ...]) -> str | None:
        return self._codes[chain[-1]].name if chain[-1] in self._codes else None

    def _slice(self, chain: tuple[str, ...]) -> tuple[list[Node], list[str]]:
        """The quantized graph's nodes for a layer, and the matched tensors at which they start."""
        nodes: set[Node] = set()
        cuts: dict[str, None] = {}
        pending = [self._codes_of(chain) or self._plain[chain[-1]]]
        while pending:
            name = pending.pop()
            if name in self._float_names and self._float_names[name] not in chain:
                cuts[name] = None
            elif (node := self.int8.producers.get(name)) and node not in nodes:
                nodes.add(node)
                pending += names_read(node)
        return sorted(nodes, key=self._position.__getitem__), list(cuts)

    def _reading(self, name: str, result: str) -> Node:
        """Gives the real values of a float tensor's counterpart, as the next layer sees them."""
        if codes := self._codes.get(name):
            return Node("DequantizeLinear", result, [codes.name, *codes.parameters], [result], opset=_QDQ_OPSET)
        return Node("Identity", result, [self._plain[name]], [result], opset=_QDQ_OPSET)


def ports(names: list[str]) -> list[Port]:
    return [Port(name, None, None) for name in names]

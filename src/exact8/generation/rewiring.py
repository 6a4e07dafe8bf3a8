"""Rewires a decoder's graph to run on contexts: its past is in their caches, and only some rows get logits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from exact8.graph.model import Graph, ModelError, Node, Port, names_read, quoted
from exact8.graph.operators.dtypes import NUMBERS
from exact8.graph.passes.simplification import without_dead_nodes
from exact8.graph.registry import find
from exact8.graph.tracing.tensor import FLOAT32, INT32, INT64
from exact8.isa import Isa
from exact8.kernels.matmul.cached_attention import TokenSpan, head_bytes
from exact8.onnx.names import UniqueNames

from .settings import Settings

_GROUPED_ATTENTION = "com.microsoft.GroupQueryAttention"
_PRODUCTS = (
    "MatMul", "MatMulInteger", "com.microsoft.DynamicQuantizeMatMul", "com.microsoft.MatMulIntegerToFloat",
    "com.microsoft.MatMulNBits",
)  # fmt: skip
_NORMALIZATIONS = (
    "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization", "com.microsoft.SkipLayerNormalization",
    "com.microsoft.SkipSimplifiedLayerNormalization",
)  # fmt: skip


class Inputs(NamedTuple):
    """The names of a rewired graph's inputs. All are int64."""

    tokens: str
    """[batch, token], like the positions."""
    positions: str
    past_extent: str
    """[past length, 0]. A sequence whose own past is shorter counts as padded on the left."""
    spans: str
    pages: str
    wanted_rows: str


class Rewired(NamedTuple):
    graph: Graph
    inputs: Inputs
    page_bytes: int
    vocabulary_size: int
    allows_padding: bool
    """Whether the past's length leaves the tokens' positions alone, so that unequal contexts can share a run."""


def rewire(graph: Graph, settings: Settings, isa: Isa) -> Rewired:
    taken, ports, given = UniqueNames(), {port.name: port for port in graph.inputs}, settings.names
    for name in [*graph.constants, *ports, *(name for node in graph.nodes for name in node.outputs if name)]:
        taken.claim(name)
    logits, pasts = _check_ports(graph, settings)
    inputs = Inputs(*map(taken.claim, Inputs._fields))
    extent, one = [inputs.positions, inputs.past_extent], taken.claim("one")

    def converted(source: str, name: str, dtype: np.dtype | None) -> Node:
        return Node("Cast", name, [source], [name], {"to": NUMBERS[dtype or INT64]})

    mask, result, page_bytes = taken.claim("mask"), taken.claim("logits"), 0
    nodes = [Node("exact8.PaddingMask", mask, extent, [mask])]
    sources = {given.tokens: inputs.tokens, given.positions: inputs.positions, given.mask: mask}
    nodes += [converted(source, name, ports[name].dtype) for name, source in sources.items() if name in ports]
    for port in pasts:
        heads, depth = settings.past_sizes(port.name, port.shape)
        place = {"heads": heads, "depth": depth, "offset": page_bytes}
        nodes.append(Node("exact8.CachedPast", port.name, [*extent, inputs.spans, inputs.pages], [port.name], place))
        page_bytes += heads * head_bytes(isa, depth)
    past_names = {port.name for port in pasts}
    nodes += [_without_lengths(node, past_names, one) for node in graph.nodes]
    nodes.append(converted(logits.name, result, FLOAT32))

    shapes = [("batch", "tokens")] * 2 + [("past", 0), ("spans", len(TokenSpan._fields)), ("pages",), ("wanted",)]
    new_ports = [Port(name, INT64, shape) for name, shape in zip(inputs, shapes, strict=True)]
    constants = graph.constants | {one: np.ones(1, INT32)}
    graph = without_dead_nodes(Graph(nodes, constants, new_ports, [Port(result, FLOAT32, None)]))
    read = {name for node in graph.nodes if node.op != _GROUPED_ATTENTION for name in names_read(node)}
    allows_padding = any(given.positions in node.outputs for node in graph.nodes) or read.isdisjoint(
        [mask, *past_names]
    )
    graph = _for_wanted_rows(graph, inputs, taken)
    return Rewired(graph, inputs, page_bytes, _vocabulary_size(logits, settings), allows_padding)


def _check_ports(graph: Graph, settings: Settings) -> tuple[Port, list[Port]]:
    """Returns the logits and the pasts."""
    given, names = settings.names, [port.name for port in graph.inputs]
    logits = next((port for port in graph.outputs if port.name == given.logits), None)
    pasts = [port for port in graph.inputs if port.name.startswith(given.pasts)]
    if given.tokens not in names or logits is None:
        raise ModelError(
            f"it is no language model: it must take {quoted(given.tokens)} and give {quoted(given.logits)}"
        )
    if not pasts:
        raise ModelError("it takes no past keys and values: in optimum, export it as text-generation-with-past")
    known = {given.tokens, given.mask, given.positions, *(port.name for port in pasts)}
    if unknown := [name for name in names if name not in known]:
        raise ModelError(f"its input {quoted(unknown[0])} is none of a decoder's tokens, mask, positions or past")
    return logits, pasts


def _vocabulary_size(logits: Port, settings: Settings) -> int:
    declared = logits.shape[-1] if logits.shape else None
    if size := declared if isinstance(declared, int) else settings.vocabulary_size:
        return size
    raise ModelError("neither its logits nor its config give the vocabulary's size")


def _without_lengths(node: Node, pasts: set[str], one: str) -> Node:
    """A cache knows each row's position, so what works the lengths out is then dead."""
    if node.op != _GROUPED_ATTENTION or len(node.inputs) < 7 or not pasts.issuperset(node.inputs[3:5]):
        return node
    return node.reading([*node.inputs[:5], one, one, *node.inputs[7:]])


def _for_wanted_rows(graph: Graph, inputs: Inputs, taken: UniqueNames) -> Graph:
    """The last nodes treat each token by itself, so they can do without the others."""
    nodes, varying = list(_with_all_rows(graph)), {port.name for port in graph.inputs}
    readers: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        for name in (read := names_read(node)):
            readers[name].append(node)
        if not varying.isdisjoint(read):
            varying.update(node.outputs)
    tail: set[Node] = set()
    for node in reversed(nodes):
        is_last = all(reader in tail for name in node.outputs for reader in readers[name])
        if is_last and not varying.isdisjoint(node.inputs) and _is_by_row(node, graph, varying):
            tail.add(node)

    made = {name for node in tail for name in node.outputs}
    last = [node for node in nodes if node in tail]
    entering = dict.fromkeys(name for node in last for name in node.inputs if name in varying - made and name)
    picked = {name: taken.claim(f"{name}/wanted rows") for name in entering}
    picks = [
        Node("exact8.WantedRows", rows, [name, inputs.positions, inputs.wanted_rows], [rows])
        for name, rows in picked.items()
    ]
    last = [node.reading([picked.get(name, name) for name in node.inputs]) for node in last]
    return replace(graph, nodes=[*(node for node in nodes if node not in tail), *picks, *last])


def _with_all_rows(graph: Graph) -> Iterator[Node]:
    """A file may itself keep only each sequence's last token for its output layer."""
    last_rows = {
        node.outputs[0]: node.inputs[0]
        for node in graph.nodes
        if node.op == "Gather" and node.attributes.get("axis") == 1 and _is_number(graph, node.inputs[1], -1)
    }
    for node in graph.nodes:
        if node.op == "Unsqueeze" and node.inputs[0] in last_rows and _is_number(graph, node.inputs[-1], 1):
            yield replace(node, op="Identity", inputs=[last_rows[node.inputs[0]]])
        else:
            yield node


def _is_number(graph: Graph, name: str, number: int) -> bool:
    return name in graph.constants and graph.constants[name].ravel()[:2].tolist() == [number]


def _is_by_row(node: Node, graph: Graph, varying: set[str]) -> bool:
    if node.op in _PRODUCTS:
        return node.inputs[1] not in varying
    if node.op in _NORMALIZATIONS:
        return node.attributes.get("axis", -1) in (-1, 2)
    if node.op in ("ReduceMax", "ReduceMean"):
        is_last = node.attributes.get("axes") == (-1,) or _is_number(graph, node.inputs[-1], -1)
        return is_last and node.attributes.get("keepdims", 1) == 1
    entry = find(node)
    return node.op == "DynamicQuantizeLinear" or bool(entry and entry.elementwise)

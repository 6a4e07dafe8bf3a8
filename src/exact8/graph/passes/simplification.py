"""Rewrites that hold for every input shape. They are done once, so that each plan has less to trace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace

from exact8.numerics import Array

from ..calls import Call
from ..model import Graph, Node, fingerprint, names_read
from ..registry import Quantizations, operator_of
from ..tracing.trace import ModelResources
from .halves import widen_halves
from .patterns import fuse_patterns
from .type_checks import check_types

_SMALL_CONSTANT_BYTES = 256
_READ_BLOCKS = ("Gather", "Gemm", "MatMul", "com.microsoft.FusedMatMul", "exact8.GatherOrZero")
MAX_HOPS = 4
"""How many operators that keep codes are looked through."""


def simplify(graph: Graph, resources: ModelResources) -> Graph:
    """A new graph with the same inputs and outputs."""
    graph = without_dead_nodes(widen_halves(graph))
    check_types(graph)
    graph = _merge_duplicates(_fold_constants(graph, resources))
    return without_dead_nodes(fuse_patterns(graph))


def without_dead_nodes(graph: Graph) -> Graph:
    needed, nodes = {port.name for port in graph.outputs}, []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(names_read(node))
            nodes.append(node)
    constants = {name: value for name, value in graph.constants.items() if name in needed}
    return replace(graph, nodes=nodes[::-1], constants=constants)


def _fold_constants(graph: Graph, resources: ModelResources) -> Graph:
    readers: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for name in names_read(node):
            readers[name].append(node)
    unread = {name: len(nodes) for name, nodes in readers.items()}
    outputs, constants, nodes = {port.name for port in graph.outputs}, dict(graph.constants), []
    for node in graph.nodes:
        has_subgraph = any(isinstance(value, Graph) for value in node.attributes.values())
        if (
            has_subgraph
            or any(name not in constants for name in node.inputs if name)
            or _stays_codes(node, readers, constants)
        ):
            nodes.append(node)
            continue
        results = Call(node).evaluate(resources, [constants.get(name) for name in node.inputs])
        constants.update((name, value) for name, value in zip(node.outputs, results, strict=False) if name)
        for name in filter(None, node.inputs):
            unread[name] -= 1
            if not unread[name] and name not in outputs:
                del constants[name]
    return replace(graph, nodes=nodes, constants=constants)


def _stays_codes(node: Node, readers: dict[str, list[Node]], constants: dict[str, Array]) -> bool:
    if not operator_of(node).makes_codes:
        return False
    if node.attributes.get("block_size", 0) or node.op == "exact8.DequantizeHalfBytes":
        return _reaches(
            node, readers, lambda reader: reader.op in _READ_BLOCKS, lambda reader: reader.op == "Transpose"
        )
    is_per_tensor = all(constants[name].size == 1 for name in node.inputs[1:] if name)
    needed = Quantizations.PER_TENSOR if is_per_tensor else Quantizations.ANY
    return _reaches(
        node, readers, lambda x: operator_of(x).takes_codes >= needed, lambda x: operator_of(x).keeps_codes >= needed
    )


def _reaches(
    node: Node, readers: dict[str, list[Node]], is_goal: Callable[[Node], bool], passes_on: Callable[[Node], bool]
) -> bool:
    reached = [node]
    for _ in range(MAX_HOPS):
        reached = [reader for source in reached for name in source.outputs for reader in readers[name]]
        if any(map(is_goal, reached)):
            return True
        reached = list(filter(passes_on, reached))
    return False


def _merge_duplicates(graph: Graph) -> Graph:
    """Exporters repeat shape arithmetic in every layer, and quantizers repeat DequantizeLinear for each reader."""
    kept = {port.name for port in graph.outputs}
    kept.update(name for node in graph.nodes for name in names_read(node) if name not in node.inputs)
    first_constant: dict[Hashable, str] = {}
    renamed = {
        name: first_constant.setdefault(fingerprint(value), name)
        for name, value in graph.constants.items()
        if value.nbytes <= _SMALL_CONSTANT_BYTES
    }
    first_node: dict[Hashable, Node] = {}
    nodes = []
    for original in graph.nodes:
        node = original.reading([renamed.get(name, name) for name in original.inputs])
        twin = first_node.setdefault((node.signature(), *node.inputs), node)
        if node.op == "Identity" and kept.isdisjoint(node.outputs):
            renamed[node.outputs[0]] = node.inputs[0]
        elif twin is not node and kept.isdisjoint(node.outputs):
            renamed.update(zip(node.outputs, twin.outputs, strict=True))
            twin.absorbed += (node.name,)
        else:
            nodes.append(node)
    return replace(graph, nodes=nodes)

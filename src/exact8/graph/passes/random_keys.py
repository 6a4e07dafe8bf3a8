"""Gives each random node a key, as a new input of the graph. After that no pass or plan need know what is random."""

from __future__ import annotations

import itertools
from dataclasses import replace

from ..model import Graph, Node, Port, all_nodes
from ..registry import operator_of
from ..seeds import KEY_DTYPE, KEY_SHAPE, RandomKeys


def with_random_keys(graph: Graph) -> tuple[Graph, RandomKeys]:
    """The keys come after the graph's own inputs. Subgraphs are left to draw theirs, each time that they run."""
    positions = {node: position for node in graph.nodes if (position := _key_position(node, graph)) is not None}
    if not positions:
        return graph, RandomKeys({})
    taken = {*graph.constants, *(port.name for port in (*graph.inputs, *graph.outputs))}
    taken.update(name for node in all_nodes(graph) for name in (*node.inputs, *node.outputs))
    free_names = (name for number in itertools.count() if (name := f"random key {number}") not in taken)
    names = dict(zip(positions, free_names, strict=False))

    def keyed(node: Node) -> Node:
        return replace(node, inputs=[*(node.inputs + [""] * positions[node])[: positions[node]], names[node]])

    nodes = [keyed(node) if node in names else node for node in graph.nodes]
    inputs = [*graph.inputs, *(Port(name, KEY_DTYPE, KEY_SHAPE) for name in names.values())]
    seeds = {name: node.attributes.get("seed") for node, name in names.items()}
    return replace(graph, nodes=nodes, inputs=inputs), RandomKeys(seeds)


def _key_position(node: Node, graph: Graph) -> int | None:
    if not (entry := operator_of(node)).is_random:
        return None
    is_for_inference = (
        node.op == "Dropout" and node.inputs[2] in graph.constants and not graph.constants[node.inputs[2]].any()
    )
    return None if is_for_inference else len(entry.inputs) - 1

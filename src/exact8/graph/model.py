"""The graph that front ends produce. Its operators have ONNX's names and meanings."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from exact8.numerics import Array, DType


class ModelError(ValueError):
    """A model is damaged, unsupported, or cannot run on the inputs that it was given."""


class ModelMemoryError(ModelError, MemoryError):
    """An allocation failed."""


class ModelTypeError(ModelError, TypeError):
    """A feed has the wrong type."""


class ModelStoppedError(ModelError, RuntimeError):
    """A run's options have `terminate` set."""


def quoted(text: str, limit: int = 120) -> str:
    """Text from a model, made safe and short for a message."""
    return repr(text if len(text) <= limit else text[: limit // 2] + "..." + text[-limit // 2 :])


@dataclass(eq=False)
class Node:
    op: str
    """With its domain in front unless that is ONNX's own: "Conv", "com.microsoft.Attention"."""
    name: str
    """Never empty."""
    inputs: list[str]
    """An optional input or output that is left out has the name ""."""
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    """Each an int, float, str, array or Graph, or a tuple of ints, floats or strs."""
    opset: int = 1
    """The version of the operator's domain."""
    absorbed: tuple[str, ...] = ()
    """The names of the nodes that a pass merged into this one."""

    def reading(self, inputs: list[str], attributes: dict[str, Any] | None = None) -> Node:
        """A copy. Passes make one of every node, for which `dataclasses.replace` is too slow."""
        attributes = self.attributes if attributes is None else attributes
        return Node(self.op, self.name, inputs, self.outputs, attributes, self.opset, self.absorbed)

    def signature(self) -> Hashable:
        """Equal for nodes that compute the same function."""
        attributes = tuple((name, fingerprint(value)) for name, value in sorted(self.attributes.items()))
        return self.op, self.opset, attributes, *map(bool, self.outputs)

    def __str__(self) -> str:
        return f"node {quoted(self.name)} ({quoted(self.op)[1:-1]})"


@dataclass(frozen=True)
class Port:
    """An input or output as declared. A size is a number, a name, or None if unknown; so may the rank be."""

    name: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None


@dataclass(eq=False)
class Graph:
    """Each name is defined once, and each node comes after those that it reads, in its subgraphs too.

    A subgraph may read any name of the graphs around it.
    """

    nodes: list[Node]
    constants: dict[str, Array]
    """Nothing ever writes to these."""
    inputs: list[Port]
    """Without those that have a constant."""
    outputs: list[Port]

    def free_names(self) -> list[str]:
        """What it reads from the graphs around it."""
        own = {"", *self.constants, *(port.name for port in self.inputs)}
        own.update(name for node in self.nodes for name in node.outputs)
        read = [name for node in self.nodes for name in names_read(node)] + [port.name for port in self.outputs]
        return [name for name in dict.fromkeys(read) if name not in own]


def fingerprint(value: object) -> Hashable:
    """Equal for equal attributes or constants. Unlike `==`, it tells 0.0 from -0.0 and from 0."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return repr(value) if isinstance(value, int | float | str | tuple) else id(value)


def names_read(node: Node) -> list[str]:
    """Its inputs, and what its subgraphs read from outside."""
    names = list(filter(None, node.inputs))
    for value in node.attributes.values():
        if isinstance(value, Graph):
            names += value.free_names()
    return names


def all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for value in node.attributes.values():
            if isinstance(value, Graph):
                yield from all_nodes(value)

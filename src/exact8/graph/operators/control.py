"""Control flow. Python chooses a branch or goes round, and the subgraph runs in kernels."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from exact8.numerics import Array
from exact8.plan.memory import check_size

from ..model import Graph, Node, Port, quoted
from ..registry import operator
from ..tracing.tensor import BOOL, FLOAT32, INT64, normalize_axis


class Subgraph(Protocol):
    """A function of its own inputs, and then of what it reads from outside. Those follow the node's inputs too."""

    @property
    def inputs(self) -> Sequence[Port]: ...

    @property
    def outputs(self) -> Sequence[Port]: ...

    def __call__(self, *arrays: Array) -> list[Array]: ...


CONTROL_FLOW = ("If", "Loop", "Scan")


def _single(name: str, value: Array, kind: str) -> int:
    if value.size != 1 or value.dtype.kind != kind:
        wanted = "bool" if kind == "b" else "integer"
        raise ValueError(f"its {name} is {value.dtype} of shape {value.shape}, and must be one {wanted}")
    return int(value.item())


@operator("If", host=True)
def if_(condition: Array, *captured: Array, then_branch: Subgraph, else_branch: Subgraph) -> list[Array]:
    if condition.size != 1:
        raise ValueError(f"its condition has shape {condition.shape}, and must be one element")
    return (then_branch if condition.item() else else_branch)(*captured)


class _Stack:
    """What each round gives for one output. It is one array, so that the limit on its size counts all it holds."""

    def __init__(self, port: Port) -> None:
        self._port, self._count = port, 0
        self._room: Array = np.empty(0)

    def add(self, value: Array) -> None:
        room, count = self._room, self._count
        if count and (value.dtype, value.shape) != (room.dtype, room.shape[1:]):
            before, after = f"{room.dtype} of shape {room.shape[1:]}", f"{value.dtype} of shape {value.shape}"
            raise ValueError(f"{quoted(self._port.name)} changes from {before} to {after}")
        if count == len(room):
            check_size(value.dtype, shape := (2 * count + 1, *value.shape))
            self._room = np.empty(shape, value.dtype)
            if count:
                self._room[:count] = room
        self._room[count] = value
        self._count += 1

    def along(self, axis: int = 0, *, reverse: bool = False) -> Array:
        """After no round, the sizes that the file leaves open are 0."""
        if self._count:
            rounds = self._room[: self._count][:: -1 if reverse else 1]
            return np.moveaxis(rounds, 0, normalize_axis(axis, rounds.ndim)).copy()
        shape = [size if isinstance(size, int) else 0 for size in self._port.shape or ()]
        shape.insert(normalize_axis(axis, len(shape) + 1), 0)
        return np.empty(shape, self._port.dtype or FLOAT32)


@operator("Loop", host=True)
def loop(trips: Array | None = None, condition: Array | None = None, *values: Array, body: Subgraph) -> list[Array]:
    """As in ONNX Runtime, the body's condition ends the loop even if the node has none."""
    count = len(body.inputs) - 2
    states, captured, stacks = values[:count], values[count:], list(map(_Stack, body.outputs[1 + count :]))
    goes_on = condition is None or _single("condition", condition, "b")
    number_shape, condition_shape = ((1,) * len(port.shape or ()) for port in body.inputs[:2])
    for number in itertools.count() if trips is None else range(_single("trip count", trips, "i")):
        if not goes_on:
            break
        results = body(np.full(number_shape, number, INT64), np.ones(condition_shape, BOOL), *states, *captured)
        goes_on, states = _single("body's condition", results[0], "b"), tuple(results[1 : 1 + count])
        for stack, value in zip(stacks, results[1 + count :], strict=True):
            stack.add(value)
    return [*states, *(stack.along() for stack in stacks)]


@operator("Scan", host=True)
def scan(
    *values: Array, body: Subgraph, num_scan_inputs: int, scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (), scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Array]:  # fmt: skip
    end = len(body.inputs)
    count = end - num_scan_inputs
    states, captured, stacks = values[:count], values[end:], list(map(_Stack, body.outputs[count:]))
    sequences = [
        np.moveaxis(x, normalize_axis(axis or 0, x.ndim), 0)[:: -1 if reverse else 1]
        for x, axis, reverse in itertools.zip_longest(values[count:end], scan_input_axes, scan_input_directions)
    ]
    if len(lengths := {len(x) for x in sequences}) > 1:
        raise ValueError(f"its scanned inputs have different lengths: {sorted(lengths)}")
    for position in range(len(sequences[0])):
        results = body(*states, *(x[position, ...] for x in sequences), *captured)
        states = tuple(results[:count])
        for stack, value in zip(stacks, results[count:], strict=True):
            stack.add(value)
    layouts = itertools.zip_longest(stacks, scan_output_axes, scan_output_directions)
    return [*states, *(stack.along(axis or 0, reverse=bool(reverse)) for stack, axis, reverse in layouts)]


def subgraphs_of(node: Node) -> dict[str, Graph]:
    return {name: value for name, value in node.attributes.items() if isinstance(value, Graph)}


def subgraph_problems(node: Node) -> list[str]:
    """Where a node, whose attributes have the right types, does not fit its subgraphs."""
    found = [f"it has {len(node.inputs)} inputs, and must have 1"] if node.op == "If" and len(node.inputs) > 1 else []
    for name, graph in subgraphs_of(node).items():
        inputs, least_outputs = _needs(node)
        if len(graph.inputs) != inputs:
            found.append(f"its {name} has {len(graph.inputs)} inputs, and must have {inputs}")
        if len(graph.outputs) < least_outputs:
            found.append(f"its {name} has {len(graph.outputs)} outputs, and must have {least_outputs}")
    return found or (_scan_problems(node, node.attributes["body"]) if node.op == "Scan" else [])


def _needs(node: Node) -> tuple[int, int]:
    if node.op == "If":
        return 0, len(node.outputs)
    if node.op == "Loop":
        return max(len(node.inputs), 2), 1 + max(len(node.inputs) - 2, len(node.outputs))
    return len(node.inputs), max(len(node.inputs) - node.attributes["num_scan_inputs"], len(node.outputs))


def _scan_problems(node: Node, body: Graph) -> list[str]:
    if not 1 <= (scanned := node.attributes["num_scan_inputs"]) <= len(node.inputs):
        return [f"num_scan_inputs is {scanned}, and it has {len(node.inputs)} inputs"]
    counts = {"input": scanned, "output": len(body.outputs) - len(node.inputs) + scanned}
    names = {f"scan_{side}_{kind}": count for side, count in counts.items() for kind in ("axes", "directions")}
    wrong = (name for name, count in names.items() if len(node.attributes.get(name, ())) not in (0, count))
    return [f"{name} must have {names[name]} elements" for name in wrong]

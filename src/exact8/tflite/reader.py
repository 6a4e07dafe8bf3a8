"""Turns a subgraph of a .tflite file into the engine's graph."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from exact8.frontend.parsed import ModelMetadata, ParsedModel
from exact8.frontend.source import Source
from exact8.graph.model import Graph, ModelError, Node, Port, quoted
from exact8.numerics import Array
from exact8.plan.memory import check_size

from .flatbuffer import parse
from .model import Declaration, Model, Subgraph
from .operators import DOMAIN, missing_support

_MOST_PROBLEMS = 40


def read_file(source: Source) -> Model:
    """Raises one error that names all that is not supported, in the subgraphs that can be called."""
    try:
        model = parse(source.data)
        called = dict.fromkeys([0, *(signature.subgraph for signature in model.signatures.values())])
        problems = Counter(problem for index in called for problem in _problems(model.subgraphs[index]))
        if problems:
            lines = [f"{problem} ({count} time(s))" for problem, count in sorted(problems.items())]
            if len(lines) > _MOST_PROBLEMS:
                lines[_MOST_PROBLEMS:] = [f"and {len(lines) - _MOST_PROBLEMS} more"]
            raise ModelError("\n  ".join(["it needs what exact8 lacks:", *lines]))
    except ModelError as error:
        raise ModelError(f"{source.label}: {error}") from None
    return model


def read_tflite(source: Source) -> ParsedModel:
    """For a session: the first subgraph, whose variables start afresh in each run."""
    model = read_file(source)
    try:
        wiring = Wiring(model.subgraphs[0], is_micro=False)
        states = {wiring.names[each]: first_state(each) for each in wiring.variables}
    except ValueError as error:
        raise ModelError(f"{source.label}: {error}") from None
    inputs, outputs = ([wiring.port(each) for each in dict.fromkeys(side)] for side in model.subgraphs[0][1:3])
    graph = Graph(wiring.nodes, wiring.constants | states, inputs, outputs)
    return ParsedModel(graph, [], ModelMetadata(producer_name="tflite", description=model.description))


def _problems(subgraph: Subgraph) -> Iterable[str]:
    yield from filter(None, map(missing_support, subgraph.operations))
    for each in (*subgraph.inputs, *subgraph.outputs):
        if not each.dtype.itemsize or each.dtype == np.float16:
            yield f"an input or output of the type {each.type_name} is not supported"
    if not subgraph.outputs:
        yield "a subgraph has no outputs"


def first_state(variable: Declaration) -> Array:
    check_size(variable.dtype, variable.shape)
    is_offset = variable.dtype == np.int8 and variable.zero_points.size
    return np.full(variable.shape, variable.zero_point if is_offset else 0, variable.dtype)


class Wiring:
    """A subgraph's nodes and constants. An operator that changes a variable gives its new value as a further output."""

    def __init__(self, subgraph: Subgraph, *, is_micro: bool) -> None:
        self.names = _unique_names(subgraph)
        self.nodes: list[Node] = []
        self.constants: dict[str, Array] = {}
        self.variables: list[Declaration] = []
        self.latest = {each: self.names[each] for each in subgraph.inputs}
        """The name of each tensor's last value."""
        for number, operation in enumerate(subgraph.operations):
            inputs = [self._read(each) if each else "" for each in operation.operands]
            if not operation.results:
                raise ModelError(f"operator {number} ({operation.code}) has no output")
            for each in operation.results:
                if each in self.latest or each.value is not None or each.is_variable:
                    raise ModelError(f"tensor {quoted(each.name)} is given a value twice")
                self.latest[each] = self.names[each]
            changed = [each for each in operation.operands if each and each.is_variable and "LSTM" in operation.code]
            self.latest.update((each, f"{self.names[each]} after {number}\0") for each in changed)
            outputs = [self.latest[each] for each in (*operation.results, *changed)]
            attributes = {"operation": replace(operation, is_micro=is_micro)}
            self.nodes.append(Node(DOMAIN + operation.code, outputs[0], inputs, outputs, attributes))
        for each in subgraph.outputs:
            self._read(each)

    def _read(self, tensor: Declaration) -> str:
        if tensor not in self.latest:
            self.latest[tensor] = name = self.names[tensor]
            if tensor.is_variable:
                self.variables.append(tensor)
            elif tensor.value is not None:
                self.constants[name] = tensor.value
            elif not math.prod(tensor.shape):
                self.constants[name] = np.empty(tensor.shape, tensor.dtype)
            else:
                raise ModelError(f"tensor {quoted(tensor.name)} is read before it has a value")
        return self.latest[tensor]

    def port(self, tensor: Declaration) -> Port:
        """Open axes are named for their place, so those of several inputs are usually one."""
        sizes = zip(tensor.shape, tensor.signature, strict=True)
        shape = tuple(size if stated >= 0 else None if axis else "batch" for axis, (size, stated) in enumerate(sizes))
        return Port(self.latest[tensor], tensor.dtype, shape)


def _unique_names(subgraph: Subgraph) -> dict[Declaration, str]:
    """Files may leave names out, or repeat them. Inputs and outputs have first claim."""
    names, taken = {}, {""}
    for tensor in dict.fromkeys([*subgraph.inputs, *subgraph.outputs, *subgraph.tensors]):
        name = tensor.name.replace("\0", "")
        while name in taken:
            name += f"#{tensor.index}"
        names[tensor] = name
        taken.add(name)
    return names

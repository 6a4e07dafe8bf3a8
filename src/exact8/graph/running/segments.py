"""Cuts a graph into stretches that each run as one native call.

A stretch ends where a value must come back to Python: for an operator that runs in NumPy, or because a
later shape depends on it. Most models are one stretch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from ..calls import Call
from ..model import Graph
from ..operators.control import CONTROL_FLOW
from ..passes.simplification import MAX_HOPS

_NEVER_FOLDED = frozenset({*CONTROL_FLOW, "NonZero"})
"""To fold a NonZero of a tensor made from shapes would pin them, and plan its whole segment again for each new one."""


@dataclass(eq=False)
class Segment:
    host_calls: list[Call] = field(default_factory=list)
    """These run first, on arrays."""
    calls: list[Call] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    """Arrays of which a plan knows only the shape."""
    value_inputs: list[str] = field(default_factory=list)
    """Arrays on whose values a shape depends."""
    outputs: set[str] = field(default_factory=set)
    known: set[Call] = field(default_factory=set)
    """The calls whose results follow from constants and shapes."""
    shared: set[str] = field(default_factory=set)
    """Tensors with several readers that would each compute them again if they were not stored."""
    rounded: set[str] = field(default_factory=set)
    """Those that would be shared if all outputs were wanted. Their readers must get the same bits as then."""
    read: set[str] = field(default_factory=set)
    """The tensors whose elements its calls read."""


def split(graph: Graph) -> list[Segment]:
    segments: dict[int, Segment] = defaultdict(Segment)
    # The first segment that can trace with each tensor, and the first that has it as an array at its start.
    traced_in = dict.fromkeys([*graph.constants, *(port.name for port in graph.inputs)], 0)
    held_from, known = dict(traced_in), set(graph.constants)
    # Only floats would cross a cut, so each segment that reads a dequantized tensor makes it again from its codes.
    from_codes: dict[str, tuple[Call, ...]] = {}
    placed: set[tuple[int, Call]] = set()
    calls = list(map(Call, graph.nodes))
    by_value = {call.node.inputs[position] for call in calls for position in call.value_positions}
    for call in calls:
        node, values = call.node, {call.node.inputs[position] for position in call.value_positions}
        inputs, outputs = [name for name in node.inputs if name], [name for name in node.outputs if name]
        is_known = call.operator.reads_shape_only or all(name in known for name in inputs)
        if call.operator.host and (not is_known or node.op in _NEVER_FOLDED):
            index = max([held_from[name] for name in inputs], default=0)
            segments[index].host_calls.append(call)
            traced_in.update(dict.fromkeys(outputs, index))
            held_from.update(dict.fromkeys(outputs, index))
            continue
        index = max([(held_from if name in values - known else traced_in)[name] for name in inputs], default=0)
        for each in (*(source for name in inputs for source in from_codes.get(name, ())), call):
            if (index, each) not in placed:
                placed.add((index, each))
                segments[index].calls.append(each)
        traced_in.update(dict.fromkeys(outputs, index))
        held_from.update(dict.fromkeys(outputs, index + 1))
        # Constant weights are dequantized only if their reader turns out to need floats.
        stays_codes = call.operator.makes_codes and node.inputs[0] in graph.constants
        if (is_known or all(name in known or name in values for name in inputs)) and not stays_codes:
            segments[index].known.add(call)
            known.update(outputs)
        elif not by_value.isdisjoint(outputs):
            continue
        elif call.operator.makes_codes or call.operator.is_stand_in:
            from_codes.update(dict.fromkeys(outputs, (call,)))
        elif call.operator.keeps_codes and 0 < len(sources := from_codes.get(node.inputs[0], ())) < MAX_HOPS:
            from_codes.update(dict.fromkeys(outputs, (*sources, call)))

    ordered = [segments[index] for index in range(max(segments, default=-1) + 1)]
    return _connected(ordered, graph, {port.name for port in graph.outputs})


def only_for(outputs: Collection[str], segments: list[Segment], graph: Graph) -> list[Segment]:
    """Without the calls that these outputs do not need."""
    needed, kept = set(outputs), []

    def select(calls: list[Call]) -> list[Call]:
        selected = []
        for call in reversed(calls):
            if not needed.isdisjoint(call.node.outputs):
                needed.update(filter(None, call.node.inputs))
                selected.append(call)
        return selected[::-1]

    for segment in reversed(segments):
        calls = select(segment.calls)
        kept.append(Segment(select(segment.host_calls), calls, known=segment.known, rounded=segment.shared))
    return _connected([each for each in reversed(kept) if each.calls or each.host_calls], graph, set(outputs))


def _connected(segments: list[Segment], graph: Graph, needed: set[str]) -> list[Segment]:
    for segment in reversed(segments):
        _connect(segment, graph, needed)
        needed.update(segment.inputs, segment.value_inputs, *(call.node.inputs for call in segment.host_calls))
    return segments


def _connect(segment: Segment, graph: Graph, needed_later: set[str]) -> None:
    made = {name for call in segment.calls for name in call.node.outputs}
    by_value: dict[str, bool] = {}
    for call in segment.calls:
        needs_values = call in segment.known and not call.operator.reads_shape_only
        for position, name in enumerate(call.node.inputs):
            if name and name not in made and name not in graph.constants:
                by_value[name] = by_value.get(name, False) or needs_values or position in call.value_positions
    segment.inputs = [name for name, is_value in by_value.items() if not is_value]
    segment.value_inputs = [name for name, is_value in by_value.items() if is_value]
    segment.outputs = (made & needed_later) - {""}

    # Working backwards, a call joins its readers' formula if they are all elementwise parts of the same one.
    readers: dict[str, set[Call]] = defaultdict(set)
    formula: dict[Call, Call] = {}
    for call in reversed(segment.calls):
        formula[call] = call
        for name in filter(None, call.node.outputs):
            formulas = {formula[reader] for reader in readers[name]}
            is_elementwise = all(reader.operator.elementwise for reader in readers[name])
            if name in segment.outputs or (len(readers[name]) > 1 and not (is_elementwise and len(formulas) == 1)):
                segment.shared.add(name)
            elif call.operator.elementwise and is_elementwise and formulas:
                formula[call] = formulas.pop()
        if not call.operator.reads_shape_only:
            for name in call.node.inputs:
                readers[name].add(call)
            segment.read.update(call.node.inputs)

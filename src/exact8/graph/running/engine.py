"""Runs a graph: its segments in turn, each by a plan that is made once and bound to the run's sizes."""

from __future__ import annotations

import copy
import functools
import time
from collections import ChainMap, defaultdict
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from dataclasses import replace

import numpy as np

from exact8.isa import current_isa
from exact8.numerics import Array
from exact8.plan.binding import PlanError, Repeater
from exact8.runtime import default_floats
from exact8.runtime.stopping import current_flag, raise_if_set

from .. import operators  # noqa: F401  Fills the registry.
from ..calls import Call, blame
from ..model import Graph, ModelError, Node, Port, all_nodes, quoted
from ..operators.control import CONTROL_FLOW, subgraph_problems, subgraphs_of
from ..passes.random_keys import with_random_keys
from ..passes.simplification import simplify
from ..registry import find
from ..seeds import rehearsal
from ..tracing.trace import ModelResources
from .explain import StepReport, Timeline, report
from .guesses import example_for, like_input
from .roofline import Roofline
from .segments import Segment, only_for, split
from .signature import Declaration, Example
from .variants import Variants

KEPT_SELECTIONS = 16
"""Each set of outputs that callers ask for has plans of its own."""

_MAX_PROBLEMS_SHOWN = 20
_EXPLAIN_RUNS = 5


class Engine:
    def __init__(self, graph: Graph, threads: int, after_packing: Callable[[], None] | None = None) -> None:
        """Raises a ModelError that names everything in the graph that is not supported."""
        check_support(graph)
        with default_floats():
            self._prepare(graph, ModelResources(current_isa(), threads, after_packing), {})

    def _prepare(self, graph: Graph, resources: ModelResources, outer: MutableMapping[str, Declaration]) -> None:
        """`outer` is what the graphs around it know of their tensors, which grows as they are planned."""
        graph, self._random_keys = with_random_keys(graph)
        graph = simplify(graph, resources)
        declarations = ChainMap[str, Declaration]({port.name: port.shape for port in graph.inputs if port.shape}, outer)
        graph = replace(graph, nodes=[_with_engines(node, graph, resources, declarations) for node in graph.nodes])
        self.isa: str = resources.isa.name
        self._graph, self._resources, self._names = graph, resources, [port.name for port in graph.outputs]
        segments, everything = split(graph), frozenset(self._names)

        def variants_of(segments: list[Segment]) -> list[Variants]:
            return [Variants(segment, resources, graph.constants, declarations) for segment in segments]

        whole = variants_of(segments)

        @functools.lru_cache(KEPT_SELECTIONS)
        def selection(outputs: frozenset[str]) -> list[Variants]:
            return whole if outputs == everything else variants_of(only_for(outputs, segments, graph))

        self._declarations, self._whole, self._selection = declarations, whole, selection
        example = example_for(segments[0], graph) if whole else None
        self.certain_fault = whole[0].prepare(example) if example else None
        """What every run for all outputs would raise, if planning has shown that."""

    def run(
        self, feeds: Mapping[str, Array], wanted: Sequence[int] | None = None, timeline: Timeline | None = None
    ) -> list[Array]:
        """The outputs in these positions, or all, as arrays that nothing else refers to.

        The feeds are checked and contiguous.
        """
        names = self._names if wanted is None else [self._names[position] for position in wanted]
        arrays, fresh = self._compute(
            feeds, self._whole if wanted is None else self._selection(frozenset(names)), timeline
        )
        return [self._own(name, arrays, fresh) for name in names]

    def repeater(self, feeds: Mapping[str, Array]) -> Repeater | None:
        """For all outputs, if one native call computes them whatever the feeds come to hold."""
        if len(self._whole) != 1:
            return None
        variants, segment = self._whole[0], self._whole[0].segment
        if segment.host_calls or segment.value_inputs or not segment.calls or not feeds.keys() >= {*segment.inputs}:
            return None
        inputs = [feeds[name] for name in segment.inputs]
        variant, bound = variants.bind(Example(tuple((array.dtype, array.shape) for array in inputs), ()))
        if not variant.computed.keys() >= {*self._names} or (found := bound.repeater(inputs)) is None:
            return None
        arrays = dict(zip(variant.computed, found.outputs, strict=True))
        return Repeater(found.run, [arrays[name] for name in self._names])

    def _own(self, name: str, arrays: Mapping[str, Array], fresh: set[str]) -> Array:
        if name in fresh:
            fresh.remove(name)
            return arrays[name]
        return np.array(arrays[name] if name in arrays else self._graph.constants[name], order="C")

    def _compute(
        self, feeds: Mapping[str, Array], segments: list[Variants], timeline: Timeline | None
    ) -> tuple[dict[str, Array], set[str]]:
        """The arrays by name, and the names of those that this run has made."""
        arrays, fresh = {**feeds, **self._random_keys.draw()}, set[str]()
        for variants in segments:
            segment = variants.segment
            for call in segment.host_calls:
                self._run_on_host(call, arrays, fresh, timeline)
            if not segment.calls:
                continue
            inputs = [arrays[name] for name in segment.inputs + segment.value_inputs]
            values = tuple([array.tobytes() for array in inputs[len(segment.inputs) :]])
            example = Example(tuple([(array.dtype, array.shape) for array in inputs]), values)
            variant, bound = variants.recent(example) or variants.bind(example)
            timings: list[float] | None = None if timeline is None else []
            try:
                arrays.update(zip(variant.computed, bound.run(inputs, timings), strict=True))
            except PlanError as error:
                raise blame(None, error) from None
            if variant.known:
                arrays.update((name, np.asarray(value, order="C")) for name, value in variant.known.items())
            fresh.update(variant.computed)
            if timeline is not None:
                timeline.add_plan(bound, timings or ())
        return arrays, fresh

    def _run_on_host(self, call: Call, arrays: dict[str, Array], fresh: set[str], timeline: Timeline | None) -> None:
        _stop_if_asked()
        node, constants = call.node, self._graph.constants
        if timeline is not None:
            call = _recording(node, branch := Timeline())
        start = time.perf_counter()
        inputs = [arrays.get(name, constants.get(name)) for name in node.inputs]
        if node.op in CONTROL_FLOW:
            results = call.on_host(inputs)
            seen = set(map(id, inputs))  # A subgraph returns what it was given, or new arrays.
            for name, value in zip(node.outputs, results, strict=False):
                if value.base is None and id(value) not in seen:
                    seen.add(id(value))
                    fresh.add(name)
        else:
            with default_floats():
                results = call.on_host(inputs)
        for name, value in zip(node.outputs, results, strict=False):
            if name:
                arrays[name] = value
                if name not in self._declarations:
                    like = self._declarations.get(node.inputs[0])
                    self._declarations[name] = like_input(value.shape, np.shape(inputs[0]), like)  # type: ignore[arg-type]
        if timeline is not None:
            timeline.add_host_call(node, time.perf_counter() - start, branch)

    def explain(self, feeds: Mapping[str, Array]) -> list[StepReport]:
        """Each step of a run on these feeds, with its least time over a few runs."""
        timelines = [Timeline() for _ in range(_EXPLAIN_RUNS)]
        for timeline in timelines:
            with rehearsal():
                self.run(feeds, None, timeline)
        weight_bytes = sum(work.weight_bytes for _, work, _ in timelines[0].steps)
        roofline = Roofline.measure(self._resources.isa, self._resources.threads, weight_bytes)
        return report(self._graph, [variants.segment for variants in self._whole], timelines, roofline)


class _Subgraph(Engine):
    """A branch or a loop's body, as `control.Subgraph` describes it."""

    def __init__(
        self,
        graph: Graph,
        outer: Graph,
        captured: Sequence[str],
        resources: ModelResources,
        declarations: MutableMapping[str, Declaration],
    ) -> None:
        inherited = {name: outer.constants[name] for name in graph.free_names() if name in outer.constants}
        inputs = [*graph.inputs, *(Port(name, None, None) for name in captured)]
        self.inputs, self.outputs, self._fed = graph.inputs, graph.outputs, [port.name for port in inputs]
        self.timeline: Timeline | None = None
        self._prepare(replace(graph, constants=inherited | graph.constants, inputs=inputs), resources, declarations)

    def __call__(self, *given: Array) -> list[Array]:
        _stop_if_asked()
        feeds = {name: np.asarray(array, order="C") for name, array in zip(self._fed, given, strict=True)}
        arrays, fresh = self._compute(feeds, self._whole, self.timeline)
        return [feeds[name] if name in feeds else self._own(name, arrays, fresh) for name in self._names]

    def recording(self, timeline: Timeline) -> _Subgraph:
        twin = copy.copy(self)
        twin.timeline = timeline
        return twin


def _stop_if_asked() -> None:
    """Programs read the flag themselves, but a loop or a row of NumPy operators may run none."""
    if (flag := current_flag.get()) is not None:
        raise_if_set(flag)


def _recording(node: Node, timeline: Timeline) -> Call:
    """A call whose subgraphs add their steps to this timeline."""
    subgraphs = {
        name: each.recording(timeline) for name, each in node.attributes.items() if isinstance(each, _Subgraph)
    }
    return Call(replace(node, attributes=node.attributes | subgraphs))


def _with_engines(
    node: Node, outer: Graph, resources: ModelResources, declarations: MutableMapping[str, Declaration]
) -> Node:
    if not (graphs := subgraphs_of(node)):
        return node
    free = (name for graph in graphs.values() for name in graph.free_names())
    captured = [name for name in dict.fromkeys(free) if name not in outer.constants]
    engines = {name: _Subgraph(graph, outer, captured, resources, declarations) for name, graph in graphs.items()}
    left_out = [""] * (max(len(graph.inputs) for graph in graphs.values()) - len(node.inputs))
    return replace(node, inputs=[*node.inputs, *left_out, *captured], attributes=node.attributes | engines)


def check_support(graph: Graph) -> None:
    unknown: dict[str, list[Node]] = defaultdict(list)
    problems = []
    sound: set[Hashable] = set()  # Layers repeat.
    for node in all_nodes(graph):
        if (entry := find(node)) is None:
            unknown[node.op].append(node)
        elif (form := (entry, node.signature(), *map(bool, node.inputs))) not in sound:
            if found := entry.problems(node) or subgraph_problems(node):
                problems.append(f"{node}: {'; '.join(found)}")
            else:
                sound.add(form)
    if len(problems) > _MAX_PROBLEMS_SHOWN:
        problems[_MAX_PROBLEMS_SHOWN:] = [f"and {len(problems) - _MAX_PROBLEMS_SHOWN} more nodes"]
    lines = [
        f"the operator {quoted(op)} is not supported ({len(nodes)} node(s), the first named {quoted(nodes[0].name)})"
        for op, nodes in sorted(unknown.items())
    ]
    if lines or problems:
        raise ModelError("cannot run this model:\n  " + "\n  ".join(lines + problems))

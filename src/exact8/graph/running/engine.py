"""Runs a graph. Plans are traced for each set of input shapes, and a bounded number of them is kept."""

from __future__ import annotations

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from exact8.isa import current_isa
from exact8.numerics import Array, DType, Shape
from exact8.runtime import default_floats

from .. import operators  # noqa: F401  Fills the registry.
from ..model import Graph, ModelError, Node, Port, all_nodes, names_read, quoted
from ..passes.simplification import simplify
from ..registry import find
from ..tracing.trace import Shared
from .explain import StepReport, Timeline, report
from .planner import Planner, SegmentPlan
from .roofline import Roofline, Work
from .segments import Segment, split

__all__ = ["Engine", "StepReport", "check_support"]

KEPT_PLANS = 96
KEPT_FOLDED_BYTES = 256 << 20
"""What the plans may hold of values that follow from shapes, beyond what one run needs."""
_MAX_PROBLEMS_SHOWN = 20
_EXPLAIN_RUNS = 5
# Sizes to assume where the model leaves them open, to pack and compile before the first run.
_GUESSED_BATCH, _GUESSED_LENGTH, _GUESSED_SIDE, _GUESSED_ROWS = 2, 64, 224, 8


@dataclass
class _FoldedBytes:
    """Of the plans made since they were last dropped. A race between threads only delays the next drop."""

    total: int = 0
    largest: int = 0


class Engine:
    def __init__(self, graph: Graph, threads: int, after_packing: Callable[[], None] | None = None) -> None:
        """Raises a ModelError that names everything in the graph that is not supported."""
        check_support(graph)
        with default_floats():
            self._prepare(graph, Shared(current_isa(), threads, after_packing))

    def _prepare(self, graph: Graph, shared: Shared) -> None:
        graph = simplify(graph, shared)
        graph = replace(graph, nodes=[_with_engines(node, graph, shared) for node in graph.nodes])
        self.isa: str = shared.isa.name
        self._shared = shared
        self._graph, self._segments, planner = graph, split(graph), Planner(shared, graph.constants)
        self._folded = folded = _FoldedBytes()

        @functools.lru_cache(KEPT_PLANS * max(1, len(self._segments)))
        def plan(
            segment: Segment, inputs: tuple[tuple[DType, Shape], ...], *values: tuple[DType, Shape, bytes]
        ) -> SegmentPlan:
            arrays = [np.frombuffer(data, dtype).reshape(shape) for dtype, shape, data in values]
            with default_floats():
                planned = planner.plan(segment, inputs, arrays)
            folded.total += planned.folded_bytes
            folded.largest = max(folded.largest, planned.folded_bytes)
            return planned

        self._plan = plan
        self._warm_up(planner)

    def _warm_up(self, planner: Planner) -> None:
        ports = {port.name: port for port in self._graph.inputs if port.dtype and port.shape is not None}
        segment = self._segments[0] if self._segments else Segment()
        if segment.value_inputs or not all(name in ports for name in segment.inputs):
            return
        inputs = tuple((np.dtype(ports[name].dtype), _guess_shape(ports[name])) for name in segment.inputs)
        # A failure may be the guess's fault, and the run will report it if it is not.
        with contextlib.suppress(ModelError):
            if all(shape == ports[name].shape for name, (_, shape) in zip(segment.inputs, inputs, strict=True)):
                self._plan(segment, inputs)
            else:
                planner.plan(segment, inputs, [], _GUESSED_ROWS)

    def run(self, feeds: Mapping[str, Array], timeline: Timeline | None = None) -> list[Array]:
        """All outputs, as arrays that nothing else refers to. The feeds are checked and contiguous."""
        if self._folded.total > KEPT_FOLDED_BYTES + self._folded.largest * len(self._segments):
            self._folded.total = self._folded.largest = 0
            self._plan.cache_clear()
        arrays, constants, fresh = dict(feeds), self._graph.constants, set()
        for segment in self._segments:
            for call in segment.host_calls:
                start = time.perf_counter()
                with default_floats():
                    results = call.on_host([arrays.get(name, constants.get(name)) for name in call.node.inputs])
                arrays.update((name, value) for name, value in zip(call.node.outputs, results, strict=False) if name)
                if timeline is not None:
                    timeline.append((call.node, None, Work(), time.perf_counter() - start))
            inputs = [arrays[name] for name in segment.inputs]
            values = [(a.dtype, a.shape, a.tobytes()) for a in map(arrays.__getitem__, segment.value_inputs)]
            planned = self._plan(segment, tuple([(array.dtype, array.shape) for array in inputs]), *values)
            timings: list[float] | None = None if timeline is None else []
            arrays.update(zip(planned.computed, planned.plan.run(inputs, timings), strict=True))
            arrays.update((name, np.asarray(value, order="C")) for name, value in planned.known.items())
            fresh.update(planned.computed)
            if timeline is not None and timings:
                timeline.extend(
                    (*step, seconds) for step, seconds in zip(planned.plan.describe(), timings, strict=True)
                )
        outputs = []
        for port in self._graph.outputs:
            array = arrays[port.name] if port.name in arrays else constants[port.name]
            outputs.append(array if port.name in fresh else np.array(array, order="C"))
            fresh.discard(port.name)
        return outputs

    def explain(self, feeds: Mapping[str, Array]) -> list[StepReport]:
        """Each step of a run on these feeds, with its least time over a few runs."""
        timelines: list[Timeline] = [[] for _ in range(_EXPLAIN_RUNS)]
        for timeline in timelines:
            self.run(feeds, timeline)
        weight_bytes = sum(work.weight_bytes for _, _, work, _ in timelines[0])
        roofline = Roofline.measure(self._shared.isa, self._shared.threads, weight_bytes)
        return report(self._graph, self._segments, timelines, roofline)


class _Subgraph(Engine):
    """A branch, as a function of what its node reads from outside."""

    def __init__(self, graph: Graph, outer: Graph, captured: Sequence[str], shared: Shared) -> None:
        inherited = {name: outer.constants[name] for name in graph.free_names() if name in outer.constants}
        inputs = [Port(name, None, None) for name in captured]
        self._prepare(replace(graph, constants=inherited | graph.constants, inputs=inputs), shared)

    def __call__(self, *captured: Array) -> list[Array]:
        arrays = [np.asarray(array, order="C") for array in captured]
        return self.run({port.name: array for port, array in zip(self._graph.inputs, arrays, strict=True)})


def _with_engines(node: Node, outer: Graph, shared: Shared) -> Node:
    graphs = {name: value for name, value in node.attributes.items() if isinstance(value, Graph)}
    if not graphs:
        return node
    captured = [name for name in dict.fromkeys(names_read(node)) if name not in outer.constants]
    engines = {name: _Subgraph(graph, outer, captured, shared) for name, graph in graphs.items()}
    return replace(node, inputs=[node.inputs[0], *captured], attributes=node.attributes | engines)


def _guess_shape(port: Port) -> Shape:
    declared = port.shape or ()
    other = _GUESSED_SIDE if len(declared) > 3 else _GUESSED_LENGTH
    return tuple(
        size if isinstance(size, int) else other if axis else _GUESSED_BATCH for axis, size in enumerate(declared)
    )


def check_support(graph: Graph) -> None:
    unknown: dict[str, list[Node]] = defaultdict(list)
    problems = []
    for node in all_nodes(graph):
        if (entry := find(node)) is None:
            unknown[node.op].append(node)
        elif found := entry.problems(node):
            problems.append(f"{node}: {'; '.join(found)}")
    if len(problems) > _MAX_PROBLEMS_SHOWN:
        problems[_MAX_PROBLEMS_SHOWN:] = [f"and {len(problems) - _MAX_PROBLEMS_SHOWN} more nodes"]
    lines = [
        f"the operator {quoted(op)} is not supported ({len(nodes)} node(s), the first named {quoted(nodes[0].name)})"
        for op, nodes in sorted(unknown.items())
    ]
    if lines or problems:
        raise ModelError("cannot run this model:\n  " + "\n  ".join(lines + problems))

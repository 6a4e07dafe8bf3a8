"""Says which nodes each step of a run stands for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from exact8.pickling import public
from exact8.plan.binding import BoundPlan, Label, Work
from exact8.plan.lowering import Kind

from ..model import Graph, Node
from .roofline import Roofline
from .segments import Segment

_PINS = "{} needs concrete sizes, so each new value of them is planned again"
_TABULATES = "{} has NumPy compute a table for each new shape"
_NO_INTEGER_FORM = "the model computes this on float32 tensors"


@dataclass
class Timeline:
    """What one run did."""

    steps: list[tuple[Label, Work, float]] = field(default_factory=list)
    """Each with its seconds."""
    remarks: list[tuple[Node, str]] = field(default_factory=list)
    """About nodes that may be in no step."""

    def add_plan(self, bound: BoundPlan, seconds: Sequence[float]) -> None:
        plan = bound.plan
        self.steps += zip(plan.labels, plan.work(bound.values), seconds, strict=True)
        self.remarks += [(node, _PINS.format(node)) for node in plan.pinned_by]
        self.remarks += [(node, _TABULATES.format(node)) for node in plan.tabulated_by]

    def add_host_call(self, node: Node, seconds: float, branch: Timeline) -> None:
        """`branch` is what it did in a subgraph, which counts as part of this step."""
        remarks = (*(text for _, text in branch.remarks), *(text for step in branch.steps for text in step[0].remarks))
        label = Label((node,), "NumPy", "numpy", "this operator has no kernel", tuple(dict.fromkeys(remarks)))
        self.steps.append((label, Work(), seconds))


@public
@dataclass(frozen=True)
class StepReport:
    nodes: tuple[str, ...]
    """The names of the nodes that it fuses. Shape arithmetic and constants are in no step."""
    kernel: str
    kind: Kind
    seconds: float
    note: str
    """Why it is not in int8."""
    least_seconds: float
    """The least time that its multiplies and its bytes allow on this machine."""
    remarks: tuple[str, ...] = ()
    """What costs time here: a fusion that nearly applied, or a node that has work to do for each new shape."""


def report(
    graph: Graph, segments: Sequence[Segment], timelines: Sequence[Timeline], roofline: Roofline
) -> list[StepReport]:
    producers = {name: node for node in graph.nodes for name in node.outputs if name}
    position = {node: index for index, node in enumerate(graph.nodes)}
    claimed = {call.node for segment in segments for call in segment.known}
    reports = []
    for runs in zip(*(timeline.steps for timeline in timelines), strict=True):
        (origins, kernel, kind, note, remarks), work, _ = runs[0]
        fused = list(dict.fromkeys(filter(None, origins)))
        claimed.update(fused)
        # What a step reads was computed by earlier steps, so the unclaimed nodes behind it are its own.
        for node in fused:
            sources = [producers[name] for name in dict.fromkeys(node.inputs) if name in producers]
            fused += [source for source in dict.fromkeys(sources) if source not in claimed]
            claimed.update(sources)
        names = tuple(name for node in sorted(fused, key=position.__getitem__) for name in (*node.absorbed, node.name))
        note = note or (_NO_INTEGER_FORM if kind == "float" else "")
        least = roofline.least_seconds(work, is_float=kind == "float")
        reports.append(StepReport(names, kernel, kind, min(seconds for *_, seconds in runs), note, least, remarks))
    for node, remark in timelines[0].remarks if reports else ():
        at = next((at for at, step in enumerate(reports) if node.name in step.nodes), 0)
        reports[at] = replace(reports[at], remarks=(*reports[at].remarks, remark))
    return reports

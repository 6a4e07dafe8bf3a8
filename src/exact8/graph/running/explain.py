"""Says which nodes each step of a run stands for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ..model import Graph, Node
from ..tracing.trace import Kind, Label
from .roofline import Roofline, Work
from .segments import Segment

Timeline: TypeAlias = list[tuple[Node | None, Label | None, Work, float]]
"""For each step: the last node that it computes, its label unless it ran in NumPy, its work and its seconds."""

_ON_HOST = Label("NumPy", "numpy", "this operator has no kernel")
_NO_INTEGER_FORM = "the model computes this on float32 tensors"


@dataclass(frozen=True)
class StepReport:
    nodes: tuple[str, ...]
    """The names of the nodes that it fuses. Shape arithmetic and constants are folded, and are in no step."""
    kernel: str
    kind: Kind
    seconds: float
    note: str
    """Why it is not in int8."""
    least_seconds: float
    """The least time that its multiplies and its bytes allow on this machine."""


def report(
    graph: Graph, segments: Sequence[Segment], timelines: Sequence[Timeline], roofline: Roofline
) -> list[StepReport]:
    producers = {name: node for node in graph.nodes for name in node.outputs if name}
    position = {node: index for index, node in enumerate(graph.nodes)}
    claimed = {call.node for segment in segments for call in segment.known}
    reports = []
    for runs in zip(*timelines, strict=True):
        last, label, work, _ = runs[0]
        fused = [last] if last else []
        claimed.update(fused)
        # What a step reads was computed by earlier steps, so the unclaimed nodes behind it are its own.
        for node in fused:
            sources = [producers[name] for name in dict.fromkeys(node.inputs) if name in producers]
            fused += [source for source in dict.fromkeys(sources) if source not in claimed]
            claimed.update(sources)
        names = tuple(name for node in sorted(fused, key=position.__getitem__) for name in (*node.absorbed, node.name))
        kernel, kind, note = label or _ON_HOST
        note = note or (_NO_INTEGER_FORM if kind == "float" else "")
        least = roofline.least_seconds(work, is_float=kind == "float")
        reports.append(StepReport(names, kernel, kind, min(seconds for *_, seconds in runs), note, least))
    return reports

"""Rewrites the intermediate form by small rules. None of them changes a bit of any result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from exact8.isa import Isa

from ..memory import Buffer
from ..operations import PlanOperation
from .attention import attention, scaled_keys, shared_heads
from .bands import in_bands
from .cache import in_cache
from .dataflow import Dataflow, Mismatch
from .in_place import result_in_place
from .neighbours import with_neighbours_joined
from .ranges import tracked_ranges
from .tables import code_tables

RULES: tuple[Callable[[PlanOperation, Dataflow], PlanOperation | Mismatch | None], ...] = (
    code_tables,
    attention,
    scaled_keys,
    shared_heads,
    in_cache,
    tracked_ranges,
    in_bands,
    result_in_place,
)
"""Each sees every operation in turn. It returns one to put in its place, or None if this is none of its business."""


def fuse(operations: list[PlanOperation], isa: Isa, temporaries: Sequence[Buffer]) -> tuple[list[PlanOperation], int]:
    """Also gives the words of `STATUS` in use. What a rule has absorbed is read no more, and so is dropped."""
    flow = Dataflow(operations, isa, temporaries)
    for rule in RULES:
        for position, operation in enumerate(flow.operations):
            result = rule(operation, flow)
            if isinstance(result, Mismatch):
                remark = f"not fused by the rule {rule.__name__}: {result.reason}"
                result = replace(operation, remarks=(*operation.remarks, remark))
            if result is not None:
                flow.replace(position, result)
    return with_neighbours_joined(flow.live(flow.operations)), flow.status_words

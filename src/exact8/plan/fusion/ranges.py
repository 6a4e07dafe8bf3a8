"""The operation that makes a tensor finds the range by which it will be quantized, which saves a pass over it."""

from __future__ import annotations

from dataclasses import replace

from exact8.kernels.formula.ranges import tracked_in, tracking_range
from exact8.kernels.view import View
from exact8.sizes import same

from ..operations import PlanOperation, RangeQuantization, Stage, Staged
from .dataflow import Dataflow


def tracked_ranges(operation: PlanOperation, flow: Dataflow) -> PlanOperation | None:
    """It changes the producer when it sees that, and then the quantization."""
    if isinstance(operation, RangeQuantization):
        match flow.writers(operation.values.ref):
            case [Staged(stage=(formula, out))] if (ends := tracked_in(formula)) and _is_all_of(operation, out, flow):
                return replace(operation, tracked=ends)
        return None
    if not isinstance(operation, Staged) or operation.stage.formula.loaded:  # A copy may have a better kernel.
        return None
    formula, out = operation.stage
    readers = flow.readers(out.ref) if flow.writers(out.ref) == [operation] else []
    if not any(isinstance(reader, RangeQuantization) and _is_all_of(reader, out, flow) for reader in readers):
        return None
    return replace(operation, stage=Stage(tracking_range(formula, flow.new_zero_word()), out))


def _is_all_of(quantization: RangeQuantization, out: View, flow: Dataflow) -> bool:
    values = quantization.values
    return values.dtype == out.dtype and same(values.size, out.size) and flow.is_movable(values)

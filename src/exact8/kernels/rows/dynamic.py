"""ONNX's DynamicQuantizeLinear: one scale and zero point for a whole tensor, from its range."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import F32, I32, U8, Pointer, Value, Var, loop, strips, when
from exact8.numerics import ceil_div, round_up
from exact8.runtime import CACHE_LINE, Ref, Step, read
from exact8.sizes import maximum

from ..base import IsaKernel, task_size
from ..formula.terms import ROUNDER_BITS, round_half_even
from .division import divide_to_codes

_LEVELS = 255.0
_MAX_TASKS = 64
RANGES_BYTES = _MAX_TASKS * CACHE_LINE


class _Arguments(NamedTuple):
    input: Ref
    ranges: Ref
    """Each task's minimum and maximum, on a cache line of its own."""
    elements: int
    task_elements: int
    range_count: int
    codes: Ref
    scale: Ref
    zero_point: Ref


def _extent(args: Any, task: Value) -> tuple[Value, Value]:
    return task * args.task_elements, jit.minimum(args.elements, (task + 1) * args.task_elements)


@dataclass(frozen=True)
class FindRange(IsaKernel):
    """The range includes 0 and leaves out NaN."""

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args = read(_Arguments, arguments, buffers)
        widths, ends = (4 * self.isa.lanes, 1), (jit.minimum, jit.maximum)
        extremes = {lanes: [Var(jit.constant(F32.x(lanes), 0)) for _ in ends] for lanes in widths}
        for index, lanes in strips(*_extent(args, task), widths):
            values = (args.input.view(F32) + index).load(lanes)
            for extreme, choose in zip(extremes[lanes], ends, strict=True):
                extreme.set(choose(values, extreme))
        for end, (vector, scalar, choose) in enumerate(zip(*extremes.values(), ends, strict=True)):
            (args.ranges + task * CACHE_LINE).view(F32)[end] = choose(jit.fold(vector.get(), choose), scalar)


@dataclass(frozen=True)
class QuantizeToRange(IsaKernel):
    """A range of zero width gets the scale 1."""

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args = read(_Arguments, arguments, buffers)
        low, high = Var(jit.constant(F32, 0)), Var(jit.constant(F32, 0))
        for other in loop(0, args.range_count):
            found = (args.ranges + other * CACHE_LINE).view(F32)
            low.set(jit.minimum(found[0], low))
            high.set(jit.maximum(found[1], high))
        scale = jit.select(high == low, 1.0, (high - low) / _LEVELS)
        zero_point = round_half_even(self.isa, F32, jit.clamp(0.0 - low / scale, 0.0, _LEVELS)).to(I32)
        with when(task == 0):
            args.scale.view(F32).store(scale)
            args.zero_point.store(zero_point.to(U8))
        floor, offset = jit.constant(F32, -_LEVELS), zero_point - ROUNDER_BITS
        first, end = _extent(args, task)
        divide_to_codes(self.isa, args.input.view(F32) + first, end - first, scale, floor, offset, args.codes + first)


def dynamic_quantize_steps(
    isa: Isa, values: Ref, count: int, ranges: Ref, results: tuple[Ref, Ref, Ref], threads: int, *, is_tracked: bool
) -> tuple[Step | None, Step]:
    """`ranges` has `RANGES_BYTES`, or is the range itself if that `is_tracked`.

    `results` are the codes, the scale and the zero point.
    """
    size = round_up(maximum(task_size(count, 1, 2, threads), ceil_div(count, _MAX_TASKS)), CACHE_LINE)
    tasks = maximum(1, ceil_div(count, size))
    arguments = _Arguments(values, ranges, count, size, 1 if is_tracked else tasks, *results)
    return None if is_tracked else Step(FindRange(isa), arguments, tasks), Step(QuantizeToRange(isa), arguments, tasks)

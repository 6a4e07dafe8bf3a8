"""Pooling, and depthwise convolution in float32. Each takes its taps in order, one at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from exact8 import jit
from exact8.jit import F32, Pointer, Type, Value, Var, loop, strips

from ..rows.reduction import Reduction
from .sliding import Sliding


@dataclass(frozen=True)
class PoolWindow(Sliding):
    reduction: Reduction

    @property
    def sums(self) -> Type:
        return self.reduction.accumulator(self.element)

    def combine_taps(self, args: Any, taps: Pointer, sums: Pointer, pixels: Value) -> None:
        for offset, out in self.along_run(args, sums, pixels):
            for channel, lanes in strips(0, args.channels, self.widths):
                total = Var(self.reduction.start(self.element, lanes))
                for tap in loop(0, args.taps):
                    values = (((taps + tap).load_pointer() + offset).view(self.element) + channel).load(lanes)
                    total.set(self.reduction.combine(self.isa, total, values))
                (out + channel).store(total)


@dataclass(frozen=True)
class FloatDepthwise(Sliding):
    """The weights are [taps][channels]."""

    @property
    def sums(self) -> Type:
        return F32

    def combine_taps(self, args: Any, taps: Pointer, sums: Pointer, pixels: Value) -> None:
        for offset, out in self.along_run(args, sums, pixels):
            for channel, lanes in strips(0, args.channels, self.widths):
                total = Var(jit.constant(F32.x(lanes), 0))
                for tap in loop(0, args.taps):
                    values = (((taps + tap).load_pointer() + offset).view(F32) + channel).load(lanes)
                    weights = (args.weights.view(F32) + (tap * args.channels + channel)).load(lanes)
                    total.set(self.isa.fma(values, weights, total))
                (out + channel).store(total)

"""Kernels that compute nothing of use, and are timed to learn this machine's rates."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from exact8 import jit
from exact8.isa import Dot
from exact8.jit import I32, Pointer, Value, Var, loop
from exact8.runtime import CACHE_LINE

from .base import IsaKernel


@dataclass(frozen=True)
class MultiplyProbe(IsaKernel):
    """A tile's multiply instructions alone, `rounds` times, on operands that stay in registers."""

    dot: Dot

    def emit(self, zeros: Pointer, rounds: Value) -> None:
        dot = self.dot

        def activations(row: Value | int) -> Any:
            return dot.load_activations([(zeros + row * CACHE_LINE).view(dot.activations)] * dot.stacked_rows)

        panels = [(zeros + vector * CACHE_LINE).view(dot.weights) for vector in range(dot.vectors)]
        weights, held = [dot.load_weights([panel] * dot.chain) for panel in panels], activations(0)
        # Each starts from its own load, or LLVM would compute one for all.
        width, stacks = dot.zero().type.lanes, range(dot.rows // dot.stacked_rows)
        places = [
            [zeros.view(dot.sums) + (row * dot.vectors + at) * width for at in range(dot.vectors)] for row in stacks
        ]
        tile = [[Var(place.load(width)) for place in row] for row in places]
        for round_ in loop(0, rounds):
            for row, accumulators in enumerate(tile):
                # LLVM would take a product that is an instruction of its own out of the loop.
                left = held if dot.is_one_instruction else activations((round_ & 1) + row)
                for accumulator, right in zip(accumulators, weights, strict=True):
                    accumulator.set(dot.multiply_add(accumulator, left, right))
        for place, accumulator in zip(itertools.chain(*places), itertools.chain(*tile), strict=True):
            place.store(accumulator)


@dataclass(frozen=True)
class ReadProbe(IsaKernel):
    """Reads `size` bytes again and again, and overwrites the first few."""

    def emit(self, data: Pointer, size: Value, passes: Value) -> None:
        lanes = 4 * self.isa.lanes
        total = Var(jit.constant(I32.x(lanes), 0))
        for _ in loop(0, passes):
            for index in loop(0, size // I32.size, lanes):
                total += (data.view(I32) + index).load(lanes)
        data.view(I32).store(total)

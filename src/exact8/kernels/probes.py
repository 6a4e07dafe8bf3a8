"""Kernels that compute nothing of use, and are timed to learn this machine's rates."""

from __future__ import annotations

from dataclasses import dataclass

from exact8 import jit
from exact8.isa import Dot
from exact8.jit import BOOL, I32, Pointer, Value, Var, loop

from .base import IsaKernel
from .matmul.tiles import multiply_panel

PROBE_REPEATS = 400


@dataclass(frozen=True)
class MultiplyProbe(IsaKernel):
    """The register tile alone, on operands in the first-level cache, `PROBE_REPEATS` times."""

    dot: Dot

    def emit(self, zeros: Pointer, sums: Pointer, depth: Value) -> None:
        dot, rows = self.dot, jit.constant(jit.I64, self.dot.rows)
        for _ in loop(0, PROBE_REPEATS):
            panel, out = zeros.view(dot.weights), sums.view(dot.sums)
            multiply_panel(dot, zeros, depth, rows, panel, depth, out, dot.channels, jit.constant(BOOL, 0), None)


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

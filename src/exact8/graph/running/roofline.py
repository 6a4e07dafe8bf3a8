"""The least time that a step's multiplies and bytes allow, from rates measured on this machine."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from exact8 import jit
from exact8.isa import Dot, Isa
from exact8.jit import BOOL, I8, I16, I32, U8, Pointer, Value, Var, loop
from exact8.kernels.base import IsaKernel
from exact8.kernels.matmul.tiles import multiply_panel
from exact8.plan.binding import Work
from exact8.runtime import aligned_empty
from exact8.runtime.cpu import usable_cpus

_ROW_BYTES, _REPEATS, _TRIES = 768, 400, 9
_CACHED_BYTES, _MAX_STREAM_BYTES = 256 << 10, 64 << 20


class Roofline(NamedTuple):
    """Each for a second, over all threads."""

    integer_products: float
    float_products: float
    weight_bytes: float
    """Read from wherever a model of this size keeps its weights."""
    tensor_bytes: float
    """Read from the second-level cache, where a tensor is at best."""

    @staticmethod
    def measure(isa: Isa, threads: int, weight_bytes: int) -> Roofline:
        streamed = min(max(1 << weight_bytes.bit_length() >> 1, _CACHED_BYTES), _MAX_STREAM_BYTES)
        has_chains = any(dot.backs_long_chains for dot in isa.dots)
        fastest = _EndlessChain(isa) if has_chains else min(isa.dots, key=lambda dot: dot.cost)
        rates = [_multiply_rate(isa, fastest), _multiply_rate(isa, isa.float_dot)]
        rates += [_read_rate(isa, streamed), _read_rate(isa, _CACHED_BYTES)]
        return Roofline(*(rate * min(threads, usable_cpus()) for rate in rates))

    def least_seconds(self, work: Work, *, is_float: bool) -> float:
        multiplying = work.products / (self.float_products if is_float else self.integer_products)
        return max(multiplying, work.weight_bytes / self.weight_bytes + work.tensor_bytes / self.tensor_bytes)


@dataclass(frozen=True)
class _EndlessChain(Dot):
    """What long chains approach: products that are never widened. Its sums mean nothing."""

    isa: Isa

    rows, vectors = 4, 2

    def __post_init__(self) -> None:
        self.__dict__.update(lanes=self.isa.lanes)

    def load_weights(self, groups: Sequence[Pointer]) -> Value:
        return groups[0].view(U8).load(self.group * self.lanes)

    def load_activations(self, rows: Sequence[Pointer]) -> Value:
        return rows[0].view(I32).load().splat(self.lanes).view(I8)

    def multiply_add(self, sums: Value, activations: Value, weights: Value) -> Value:
        return (sums.view(I16) + self.isa.multiply_byte_pairs(weights, activations)).view(I32)


@dataclass(frozen=True)
class _Multiply(IsaKernel):
    """The register tile alone, on operands in the first-level cache."""

    dot: Dot

    def emit(self, zeros: Pointer, sums: Pointer, depth: Value) -> None:
        dot, rows = self.dot, jit.constant(jit.I64, self.dot.rows)
        for _ in loop(0, _REPEATS):
            panel, out = zeros.view(dot.weights), sums.view(dot.sums)
            multiply_panel(dot, zeros, depth, rows, panel, depth, out, dot.channels, jit.constant(BOOL, 0), None)


@dataclass(frozen=True)
class _Read(IsaKernel):
    def emit(self, data: Pointer, size: Value, passes: Value) -> None:
        lanes = 4 * self.isa.lanes
        total = Var(jit.constant(I32.x(lanes), 0))
        for _ in loop(0, passes):
            for index in loop(0, size // I32.size, lanes):
                total += (data.view(I32) + index).load(lanes)
        data.view(I32).store(total)


@functools.cache
def _multiply_rate(isa: Isa, dot: Dot) -> float:
    depth = _ROW_BYTES // dot.weights.size
    zeros, sums = aligned_empty(_ROW_BYTES * max(dot.channels, dot.rows)), aligned_empty(4 * dot.rows * dot.channels)
    zeros.fill(0)
    multiply = functools.partial(jit.function(_Multiply(isa, dot)), zeros.ctypes.data, sums.ctypes.data, depth)
    return _REPEATS * dot.rows * dot.channels * depth / _best_seconds(multiply)


@functools.cache
def _read_rate(isa: Isa, size: int) -> float:
    data, passes = aligned_empty(size), max(1, (8 << 20) // size)
    data.fill(1)
    return size * passes / _best_seconds(functools.partial(jit.function(_Read(isa)), data.ctypes.data, size, passes))


def _best_seconds(call: Callable[[], None]) -> float:
    def once() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return max(min(once() for _ in range(_TRIES)), 1e-9)

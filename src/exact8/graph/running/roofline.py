"""The least time that a step's multiplies and bytes allow, from the bare instructions' rates on this machine."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

from exact8 import jit
from exact8.isa import Dot, Isa
from exact8.kernels.matmul.multipliers import integer_multipliers
from exact8.kernels.probes import MultiplyProbe, ReadProbe
from exact8.plan.binding import Work
from exact8.runtime import aligned_empty
from exact8.runtime.cpu import usable_cpus

_ROUNDS, _PROBE_BYTES, _TRIES = 20_000, 8192, 25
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
        fastest = min((multiplier.peak_dot for multiplier in integer_multipliers(isa)), key=lambda dot: dot.cost)
        rates = [_multiply_rate(isa, fastest), _multiply_rate(isa, isa.float_dot)]
        rates += [_read_rate(isa, streamed), _read_rate(isa, _CACHED_BYTES)]
        return Roofline(*(rate * min(threads, usable_cpus()) for rate in rates))

    def least_seconds(self, work: Work, *, is_float: bool) -> float:
        multiplying = work.products / (self.float_products if is_float else self.integer_products)
        return max(multiplying, work.weight_bytes / self.weight_bytes + work.tensor_bytes / self.tensor_bytes)


@functools.cache
def _multiply_rate(isa: Isa, dot: Dot) -> float:
    zeros = aligned_empty(_PROBE_BYTES)
    zeros.fill(0)
    multiply = functools.partial(jit.function(MultiplyProbe(isa, dot)), zeros.ctypes.data, _ROUNDS)
    return _ROUNDS * dot.rows * dot.channels * dot.depth / _best_seconds(multiply)


@functools.cache
def _read_rate(isa: Isa, size: int) -> float:
    data, passes = aligned_empty(size), max(1, (8 << 20) // size)
    data.fill(1)
    read = functools.partial(jit.function(ReadProbe(isa)), data.ctypes.data, size, passes)
    return size * passes / _best_seconds(read)


def _best_seconds(call: Callable[[], None]) -> float:
    def once() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return max(min(once() for _ in range(_TRIES)), 1e-9)

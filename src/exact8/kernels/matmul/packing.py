"""Lays weights out for the matmul kernel, under the fastest strategy that is exact for them."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from exact8 import jit
from exact8.isa import Dot, Isa
from exact8.jit import I8, I16, I32, Pointer, Type, Value, Var, loop, when
from exact8.numerics import Array, DType, Shape, ceil_div, round_up
from exact8.runtime import Program, Ref, Step, read, weight_memory

from ..axes import Axes, offsets_at
from ..base import IsaKernel, task_size
from ..view import View
from . import corrections
from .chains import OVERRUN_BYTES, TYPICAL_COST, Chains, centring_cost, plan_chains
from .corrections import Corrections

MANY_ROWS = 128
"""What weights are packed for when their runs may have any number."""
_SAMPLE_WEIGHTS = 1 << 15
# To read 32 weights from the last-level cache, in the unit of `Dot.cost`. It bounds a run of one row.
_READ_COST = 1.5
# Corrections may add this much to the weights' bytes. Runs of few rows are bound by reading both.
_MAX_OVERHEAD = 0.27
# A matrix with less depth than this is small anyway, and gets the allowance of one that has it.
_SHALLOW = 128


def block_channels(dot: Dot) -> int:
    """The width of a tile of sums: the channels between two calls of the output stage."""
    return max(dot.channels, 4 * dot.lanes)


@dataclass(frozen=True, eq=False)
class PackedWeights:
    """A stack of K x N matrices of int8 or float32. Unsigned weights count as 128 less."""

    dot: Dot
    matrices: int
    depth: int
    columns: int
    panels: Ref
    """[matrix][panel][K / group][channel][group], with zeros past K and N. See `Dot.backs_long_chains`."""
    sums: Array
    """[2][matrix][N], int32: each column's sum, and the sum of its negative weights.

    Empty for float32, and for weights that are packed during a run."""
    corrections: Corrections | None = None
    chains: Chains | None = None

    def __str__(self) -> str:
        chains = "long int16 chains, or " if self.chains else ""
        return f"{chains}{self.dot}" + (" with corrections" if self.corrections else "")

    @property
    def padded_depth(self) -> int:
        return round_up(self.depth, self.dot.depth)

    @property
    def nbytes(self) -> int:
        panels = panel_bytes(self.dot, (self.matrices, self.depth, self.columns))
        return panels + self.sums.nbytes + (self.corrections.nbytes if self.corrections else 0)


def panel_bytes(dot: Dot, shape: Shape) -> int:
    matrices, depth, columns = shape
    return matrices * round_up(depth, dot.depth) * round_up(columns, dot.channels) * dot.weights.size


def dot_for_any_weights(isa: Isa, dtype: DType) -> Dot:
    """The strategy that needs no look at the values."""
    return isa.float_dot if dtype.kind == "f" else next(dot for dot in isa.dots if not dot.sums_in_int16)


def pack_weights(isa: Isa, weights: Array, rows: int | None) -> PackedWeights:
    """Pack `weights` [matrices, K, N] for runs of about this many rows.

    With `rows` None they are to be used once, so no time goes into analysing them.
    """
    if rows is None or not weights.size or weights.itemsize > 1 or len(isa.dots) == 1:
        return cast(PackedWeights, pack_for(isa, dot_for_any_weights(isa, weights.dtype), weights))
    rows, costs = max(rows, 1), _costs(isa, weights, max(rows, 1))
    chained = TYPICAL_COST + centring_cost(isa, rows, weights.shape[2])
    ranked = sorted(costs, key=lambda dot: (min(costs[dot], chained if dot.backs_long_chains else np.inf), costs[dot]))
    packed = next(filter(None, (pack_for(isa, dot, weights) for dot in ranked)))
    if not packed.dot.backs_long_chains:
        return packed
    shape = (packed.matrices, packed.padded_depth, round_up(packed.columns, packed.dot.channels))
    panels = cast(Array, packed.panels.owner)
    return replace(packed, chains=plan_chains(isa, panels, shape, packed.depth, rows, costs[packed.dot]))


def _costs(isa: Isa, weights: Array, rows: int) -> dict[Dot, float]:
    """As `Dot.cost`, but with all that a run pays, from a sample of the columns. Exactness does not depend on it."""
    matrices, depth, columns = weights.shape
    count = min(matrices * columns, max(8, _SAMPLE_WEIGHTS // depth))
    matrix, column = np.divmod(np.linspace(0, matrices * columns - 1, count).astype(np.intp), columns)
    sample = weights[matrix, :, column]
    if sample.dtype == np.uint8:
        sample = (sample ^ 0x80).view(np.int8)

    def cost(dot: Dot) -> float:
        vectors = round_up(depth, dot.depth) * round_up(columns, dot.channels) / 32
        time = vectors * (max(rows * dot.cost, _READ_COST) + corrections.COPY_COST * dot.sums_in_int16)
        groups = corrections.estimate_groups(dot, sample) if dot.sums_in_int16 else 0
        if corrections.size(groups) > _MAX_OVERHEAD * max(depth, _SHALLOW):
            return np.inf
        time += corrections.cost(isa, groups, rows, depth, columns) if groups else 0
        return time / (rows * round_up(depth, 4) * round_up(columns, 2 * isa.lanes) / 32)

    return {dot: cost(dot) for dot in isa.dots}


def pack_for(isa: Isa, dot: Dot, weights: Array) -> PackedWeights | None:
    """None if the strategy would need too many corrections."""
    matrices, depth, columns = weights.shape
    padded_depth, panels = round_up(depth, dot.depth), ceil_div(columns, dot.channels)
    packed = Ref.to(weight_memory(panel_bytes(dot, weights.shape) + OVERRUN_BYTES))
    sums = np.zeros((2, matrices, panels * dot.channels * (dot.weights == I8)), np.int32)
    if weights.size:
        Program([pack_step(isa, dot, View.of(weights), packed, Ref.to(sums), 1)], 0, 1).bind().run()
    sums = sums[..., :columns]
    if not dot.sums_in_int16:
        return PackedWeights(dot, matrices, depth, columns, packed, sums)

    shape, budget = (matrices, padded_depth, panels * dot.channels), _MAX_OVERHEAD * max(depth, _SHALLOW)
    found = corrections.trim(isa, dot, packed.offset, shape, block_channels(dot), int(budget * matrices * columns))
    return found and PackedWeights(dot, matrices, depth, columns, packed, sums, found if len(found.groups) else None)


class _PackArguments(NamedTuple):
    weights: Ref
    matrices: int
    depth: int
    columns: int
    stack: Axes
    depth_stride: int
    column_stride: int
    packed: Ref
    sums: Ref
    padded_depth: int
    panels: int
    task_panels: int


def pack_step(isa: Isa, dot: Dot, weights: View, packed: Ref, sums: Ref, threads: int) -> Step:
    """Pack a stack of K x N matrices with any strides. `sums` is as in `PackedWeights`, with N padded to a panel."""
    (depth, columns), (depth_stride, column_stride) = weights.shape[-2:], weights.strides[-2:]
    matrices = math.prod(weights.shape[:-2])
    panels = ceil_div(columns, dot.channels)
    size = task_size(matrices * panels, depth * dot.channels, 8, threads)
    arguments = _PackArguments(
        weights.ref,
        matrices,
        depth,
        columns,
        Axes.of(weights.shape[:-2], [weights.strides[:-2]]),
        depth_stride,
        column_stride,
        packed,
        sums,
        round_up(depth, dot.depth),
        panels,
        size,
    )
    kernel = Pack(isa, dot.weights, dot.group, dot.channels, weights.dtype == np.uint8, dot.backs_long_chains)
    return Step(kernel, arguments, ceil_div(matrices * panels, size))


@dataclass(frozen=True)
class Pack(IsaKernel):
    element: Type
    group: int
    channels: int
    from_unsigned: bool
    to_unsigned: bool

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args = read(_PackArguments, arguments, buffers)
        all_panels = args.matrices * args.panels
        for index in loop(task * args.task_panels, jit.minimum((task + 1) * args.task_panels, all_panels)):
            matrix, column = index // args.panels, index % args.panels * self.channels
            source = args.weights + (offsets_at(args.stack, matrix, 1)[0] + column * args.column_stride)
            panel = args.packed.view(self.element) + index * self.channels * args.padded_depth
            for k in loop(0, args.padded_depth, self.group):
                self.pack_group(
                    source + k * args.depth_stride, args.depth_stride, args.column_stride,
                    args.depth - k, args.columns - column, panel + k * self.channels,
                )  # fmt: skip
            if self.element == I8:
                sums = args.sums.view(I32) + index * self.channels
                self._sum_columns(panel, args.padded_depth, sums, sums + all_panels * self.channels)

    def pack_group(
        self, source: Pointer, depth_stride: Value, column_stride: Value, depth: Value, columns: Value, out: Pointer
    ) -> None:
        """`depth` and `columns` are what remains of the matrix."""
        group, channels = self.group, self.channels

        def load(offset: Value, count: int) -> Value:
            weights = (source + offset).view(self.element).load(count)
            return weights ^ -128 if self.from_unsigned != self.to_unsigned else weights

        is_whole = (depth >= group) & (columns >= channels)
        by_rows = is_whole & (column_stride == self.element.size)
        by_columns = is_whole & ((depth_stride == self.element.size) | (group == 1)) & ~by_rows
        with when(by_rows):
            rows = jit.concatenate([load(depth_stride * k, channels) for k in range(group)])
            order = [k * channels + channel for channel in range(channels) for k in range(group)]
            out.store(jit.shuffle(rows, rows, order))
        with when(by_columns):
            for channel in range(channels):
                (out + channel * group).store(load(column_stride * channel, group))
        with when(~(by_rows | by_columns)):
            out.store(jit.constant(self.element.x(group * channels), -128 * self.to_unsigned))
            for column in loop(0, jit.minimum(columns, channels)):
                for k in loop(0, jit.minimum(depth, group)):
                    out[column * group + k] = load(k * depth_stride + column * column_stride, 1)

    def _sum_columns(self, panel: Pointer, depth: Value, sums: Pointer, negative_sums: Pointer) -> None:
        lanes, pairs = self.isa.lanes, self.group // 2
        ones = jit.constant(I16.x(2 * lanes), 1)
        for channel in loop(0, self.channels, lanes // pairs):
            total, negative = Var(jit.constant(I32.x(lanes), 0)), Var(jit.constant(I32.x(lanes), 0))
            for k in loop(0, depth, self.group):
                stored = (panel + (k * self.channels + channel * self.group)).load(2 * lanes)
                weights = (stored ^ -128 * self.to_unsigned).to(I16)
                total += self.isa.multiply_pairs(weights, ones)
                negative += self.isa.multiply_pairs(jit.minimum(weights, 0), ones)
            for out, by_pair in ((sums, total.get()), (negative_sums, negative.get())):
                for index, of_channel in enumerate(by_pair.split(pairs)):
                    out[channel + index] = jit.fold(of_channel, operator.add)

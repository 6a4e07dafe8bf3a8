"""The loop nest of matmul and convolution.

A task takes a block of rows and some blocks of columns. A row is a row of the input, read in place if
possible, or the patch under one output pixel, copied to scratch. The sums for a block of columns pass
through a small tile in the first-level cache to the output stage.
"""

from __future__ import annotations

import itertools
import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from exact8 import jit
from exact8.isa import Dot, Isa
from exact8.jit import BOOL, I32, I64, Pointer, Type, Value, Var, loop, strips, when
from exact8.numerics import Array, DType, Shape, ceil_div, round_up
from exact8.runtime import CACHE_LINE, SCRATCH_HEADER, Ref, Step, read

from . import corrections
from .base import IsaKernel, task_size
from .chains import ChainRunner, chain_runner
from .elementwise import Evaluator, Tile, evaluate
from .packing import PackedWeights, block_channels
from .tiles import multiply_panel
from .view import View
from .window import CopyPatches, Geometry, Patches, Window

_MAX_BLOCK_ROWS = 128
# A block's activations are read again for every panel, so they must stay in the second-level cache.
_BLOCK_BYTES = 256 << 10
_ROW_MULTIPLE = 8
# A slice of a panel is read again for every tile of rows, so it must stay in the first-level cache.
_SLICE_BYTES = 24 << 10
_ZERO = Ref.to(np.zeros(1, np.uint8))
_NO_CHAINS = ChainRunner()
_MULTIPLIERS = Ref.to(corrections.MULTIPLIERS)


@dataclass(frozen=True)
class Activations:
    """The left operand: the patches of images, or the rows of a matrix."""

    data: Ref
    dtype: DType
    geometry: Geometry
    tap_bytes: int
    padding: Ref
    """The byte that stands for zero."""

    @staticmethod
    def matrix(view: View) -> Activations:
        """Rows that are contiguous and evenly spaced, as one line of pixels under a window of one."""
        rows, size = math.prod(view.shape[:-1]), view.shape[-1] * view.dtype.itemsize
        line = View(view.ref, view.dtype, (1, 1, rows, view.shape[-1]), (0, 0, *view.strides[-2:]))
        return Activations(view.ref, view.dtype, Window().over(line), size, _ZERO)

    @property
    def row_bytes(self) -> int | None:
        """The distance between rows, if they can be read in place."""
        image_bytes, y, x = self.geometry
        is_pointwise = all(
            axis.taps == 1 and axis.padding == 0 and axis.out_size == axis.size and (axis.stride == 1 or axis.size == 1)
            for axis in (y, x)
        )
        line_bytes = x.size * x.stride_bytes
        is_even = (y.size == 1 or y.stride_bytes == line_bytes) and image_bytes in (0, y.size * line_bytes)
        return x.stride_bytes if is_pointwise and is_even else None


class Plane(NamedTuple):
    """One product of a batch, or one group of a convolution."""

    input_offset: int
    matrix: int
    first_row: int
    end_row: int
    out_row: int
    """Where row 0 and column 0 of this product are in the result."""
    out_column: int

    @staticmethod
    def table(*fields: ArrayLike) -> Array:
        """An array of planes, from a vector of input offsets and a number or a vector for each other field."""
        table = np.empty((np.size(fields[0]), len(fields)), np.int64)
        for index, values in enumerate(fields):
            table[:, index] = values
        return table


def batch_planes(a: View, b_batch: Shape, rows: range) -> Array:
    """The planes that cover these rows of `a @ b`. Against one matrix, all rows of `a` are evenly spaced."""
    if math.prod(b_batch) == 1:
        return np.array([Plane(0, 0, rows.start, rows.stop, 0, 0)], np.int64)
    offsets, matrices = np.broadcast_arrays(a.matrix_offsets(), np.arange(math.prod(b_batch)).reshape(b_batch))
    height = a.shape[-2]
    planes = np.arange(rows.start // height, ceil_div(rows.stop, height))
    tops = planes * height
    first, end = np.maximum(rows.start - tops, 0), np.minimum(rows.stop - tops, height)
    return Plane.table(offsets.flat[planes], matrices.flat[planes], first, end, tops, 0)


class _Scratch(NamedTuple):
    """Offsets into a task's scratch."""

    sums: int
    row_sums: int
    rows: int
    transposed: int
    work: int
    trimmed: int
    centred: int


class _Arguments(NamedTuple):
    planes: Ref
    input: Ref
    pitch: int
    in_place: int
    chains: ChainRunner
    has_chains: int
    input_pitch: int
    centres_in_place: int
    input_to_signed: int
    column_sums: Ref
    copy_patches: Ref
    patches: Ref
    needs_row_sums: int
    depth: int
    padded_depth: int
    slice_depth: int
    columns: int
    weights: Ref
    corrected_channels: Ref
    groups: Ref
    multipliers: Ref
    block_rows: int
    row_blocks: int
    task_columns: int
    column_tasks: int
    scratch: _Scratch
    output: Evaluator


@dataclass(frozen=True)
class Gemm(IsaKernel):
    dot: Dot
    corrected: bool

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args = read(_Arguments, arguments, buffers)
        row_block = task // args.column_tasks
        plane = read(Plane, args.planes, buffers, row_block // args.row_blocks)
        row = plane.first_row + row_block % args.row_blocks * args.block_rows
        rows = jit.minimum(args.block_rows, plane.end_row - row)
        first_column = task % args.column_tasks * args.task_columns
        end_column = jit.minimum(args.columns, first_column + args.task_columns)

        source, width = args.input + plane.input_offset, block_channels(self.dot)
        codes = (scratch + args.scratch.rows).unless(args.in_place != 0, source + row * args.pitch)
        sums, row_sums = (scratch + args.scratch.sums).view(self.dot.sums), (scratch + args.scratch.row_sums).view(I32)
        matrix_columns = (args.columns + (self.dot.channels - 1)) // self.dot.channels * self.dot.channels
        matrix_blocks = (args.columns + (width - 1)) // width

        with when(rows > 0):
            prepared_block = scratch.view(I64)
            with when(prepared_block.load() != row_block):
                prepared_block.store(row_block)
                self._prepare_rows(args, buffers, source, row, rows, codes, scratch)

            for column in loop(first_column, end_column, width):
                columns, in_stack = jit.minimum(width, end_column - column), plane.matrix * matrix_columns + column
                block = args.weights.view(self.dot.weights) + in_stack * args.padded_depth
                is_chained = self._is_chained(args, scratch)
                if self.dot.backs_long_chains:
                    with when(is_chained):
                        centred, totals = scratch + args.scratch.centred, args.column_sums.view(I32) + in_stack
                        args.chains.multiply.call(
                            args.chains.arguments, buffers, centred, rows, block, columns, totals, sums
                        )
                with when(~is_chained):
                    table = args.corrected_channels.view(I64) + (plane.matrix * matrix_blocks * width + column)
                    self._multiply_block(args, codes, rows, block, columns, table, scratch)
                tile = Tile(plane.out_row + row, rows, plane.out_column + column, columns)
                evaluate(args.output, buffers, tile, sums, width, row_sums)

    def _is_chained(self, args: Any, scratch: Pointer) -> Value:
        if not self.dot.backs_long_chains:
            return jit.constant(BOOL, 0)
        return (scratch + args.scratch.centred).view(I64).load() != 0

    def _prepare_rows(
        self, args: Any, buffers: Pointer, source: Pointer, row: Value, rows: Value, codes: Pointer, scratch: Pointer
    ) -> None:
        def copy() -> None:
            args.copy_patches.call(args.patches, buffers, source, row, rows, codes, args.pitch)

        needs_copy, centres_in_place = args.in_place == 0, args.centres_in_place != 0
        with when(needs_copy & ~centres_in_place):
            copy()
        if self.dot.backs_long_chains:
            centred = scratch + args.scratch.centred
            centred.view(I64).store(0)
            with when(args.has_chains != 0):
                first = codes.unless(centres_in_place, source + row * args.input_pitch)
                pitch = jit.select(centres_in_place, args.input_pitch, args.pitch)
                to_signed = jit.select(centres_in_place, args.input_to_signed, _to_signed(self.dot.activations))
                args.chains.centre.call(args.chains.arguments, buffers, first, pitch, rows, to_signed, centred)
            with when(~self._is_chained(args, scratch)):
                with when(needs_copy & centres_in_place):
                    copy()
                if self.corrected:
                    transposed = scratch + args.scratch.transposed
                    corrections.transpose_activations(self.isa, codes, args.pitch, rows, args.padded_depth, transposed)
        if self.dot.sums == I32:
            with when(args.needs_row_sums != 0):
                self._sum_rows(codes, args.pitch, rows, args.depth, (scratch + args.scratch.row_sums).view(I32))

    def _multiply_block(
        self, args: Any, codes: Pointer, rows: Value, block: Pointer, columns: Value, table: Pointer, scratch: Pointer
    ) -> None:
        dot, width, depth = self.dot, block_channels(self.dot), args.padded_depth
        sums, packed = (scratch + args.scratch.sums).view(dot.sums), block
        if dot.sums_in_int16:
            trimmed = (scratch + args.scratch.trimmed).view(dot.weights)
            corrections.copy_signed(dot, block, columns, depth, trimmed)
            block = trimmed
        if self.corrected:
            corrections.take_off(dot, table, args.groups, width, depth, block)
            transposed, work = scratch + args.scratch.transposed, scratch + args.scratch.work
            corrections.apply(
                self.isa, table, args.groups, args.multipliers, transposed, rows, depth, work, sums, width
            )
        for channel in loop(0, columns, dot.channels):
            for k in loop(0, jit.maximum(depth, 1), args.slice_depth):
                offset, length = channel * depth + k * dot.channels, jit.minimum(args.slice_depth, depth - k)
                ahead = packed + (offset + (width * depth if dot.sums_in_int16 else length * dot.channels))
                multiply_panel(
                    dot, codes + k * dot.activations.size, args.pitch, rows, block + offset, length, sums + channel,
                    width, (k > 0) | self.corrected, ahead,
                )  # fmt: skip

    def _sum_rows(self, codes: Pointer, pitch: Value, rows: Value, depth: Value, out: Pointer) -> None:
        for row in loop(0, rows):
            totals = {lanes: Var(jit.constant(I32.x(lanes), 0)) for lanes in (2 * self.isa.lanes, 1)}
            for k, lanes in strips(0, depth, list(totals)):
                totals[lanes] += (codes + (row * pitch + k)).view(self.dot.activations).load(lanes).to(I32)
            vector, scalar = totals.values()
            out[row] = jit.fold(vector.get(), operator.add) + scalar


class Operand(NamedTuple):
    """The right operand."""

    weights: PackedWeights
    needs_row_sums: bool = False


def activation_shift(dot: Dot, dtype: DType) -> int:
    """What the kernel adds to activation codes before it multiplies them."""
    return 0 if dtype.kind == "f" else dot.activations.limits[0] - Type.of(dtype).limits[0]


def _to_signed(codes: Type) -> int:
    return 0x80 if codes.kind == "u" else 0


def gemm_step(
    isa: Isa, activations: Activations, operand: Operand, planes: Array, output: Evaluator, threads: int
) -> Step:
    """`planes` is a `Plane.table`. At least one has rows to compute."""
    weights = operand.weights
    dot, depth, width = weights.dot, weights.padded_depth, block_channels(weights.dot)
    row_bytes = depth * dot.activations.size
    corrected = weights.corrections is not None
    flip = activation_shift(dot, activations.dtype) != 0
    pitch = activations.row_bytes
    is_readable = pitch is not None and depth == weights.depth
    in_place = is_readable and not flip
    if pitch is None or not in_place:
        pitch = round_up(row_bytes, CACHE_LINE) | CACHE_LINE  # An odd number of lines uses all of the cache's sets.

    rows = int((planes[:, 3] - planes[:, 2]).max())
    block_rows = _block_rows(
        rows, row_bytes * (2 if corrected and not weights.chains else 1), len(planes), weights, threads
    )
    row_blocks, blocks = ceil_div(rows, block_rows), ceil_div(weights.columns, width)
    block_cycles = block_rows * (row_bytes + 16) * width / 32
    task_blocks = min(blocks, task_size(len(planes) * row_blocks * blocks, block_cycles, threads))
    column_tasks = ceil_div(blocks, task_blocks)

    chains, centred_bytes = _NO_CHAINS, CACHE_LINE
    if weights.chains:
        shift = _to_signed(dot.activations)
        negative_sums_at = weights.sums.strides[0] // I32.size if dot.adds_negative_weights else 0
        chains, centred_bytes = chain_runner(
            isa, weights.chains, block_rows, (weights.depth, depth), shift, negative_sums_at
        )
    padded_rows = round_up(block_rows, max(isa.lanes, _ROW_MULTIPLE))
    sizes = _Scratch(
        sums=padded_rows * width * I32.size,
        row_sums=padded_rows * I32.size,
        rows=0 if in_place else block_rows * pitch,
        transposed=corrections.transposed_bytes(isa, block_rows, depth) if corrected else 0,
        work=corrections.work_bytes(isa, width) if corrected else 0,
        trimmed=width * depth if dot.sums_in_int16 else 0,
        centred=centred_bytes,
    )
    *offsets, end = itertools.accumulate([round_up(size, CACHE_LINE) for size in sizes], initial=SCRATCH_HEADER)

    patches = Patches(activations.geometry, activations.tap_bytes, activations.padding)
    arguments = _Arguments(
        planes=Ref.to(planes),
        input=activations.data,
        pitch=pitch,
        in_place=in_place,
        chains=chains,
        has_chains=weights.chains is not None,
        input_pitch=activations.row_bytes or 0,
        centres_in_place=weights.chains is not None and is_readable and not operand.needs_row_sums,
        input_to_signed=_to_signed(Type.of(activations.dtype)),
        column_sums=Ref.to(weights.sums) if weights.chains else _ZERO,
        copy_patches=Ref() if in_place else Ref.code(CopyPatches(isa, flip)),
        patches=Ref() if in_place else Ref.record(patches),
        needs_row_sums=operand.needs_row_sums,
        depth=weights.depth,
        padded_depth=depth,
        slice_depth=_slice_depth(dot, depth),
        columns=weights.columns,
        weights=weights.panels,
        corrected_channels=Ref.to(weights.corrections.channels) if weights.corrections else _ZERO,
        groups=Ref.to(weights.corrections.groups) if weights.corrections else _ZERO,
        multipliers=_MULTIPLIERS,
        block_rows=block_rows,
        row_blocks=row_blocks,
        task_columns=ceil_div(blocks, column_tasks) * width,
        column_tasks=column_tasks,
        scratch=_Scratch(*offsets),
        output=output,
    )
    products, weight_bytes = (
        len(planes) * rows * weights.depth * weights.columns,
        weights.nbytes * (not weights.panels.buffer),
    )
    return Step(
        Gemm(isa, dot, corrected), arguments, len(planes) * row_blocks * column_tasks, end, products, weight_bytes
    )


def _slice_depth(dot: Dot, depth: int) -> int:
    slices = ceil_div(depth * dot.channels * dot.weights.size, _SLICE_BYTES)
    return round_up(ceil_div(depth, slices), dot.depth) if slices else dot.depth


def _block_rows(rows: int, row_bytes: int, planes: int, weights: PackedWeights, threads: int) -> int:
    """As many rows as the cache holds, evened out over the blocks."""
    most = min(_MAX_BLOCK_ROWS, max(32, _BLOCK_BYTES // max(row_bytes, 1) // 32 * 32))
    blocks = ceil_div(rows, most)
    # Threads that split the columns each prepare the same rows, and threads that split the rows each read
    # the same weights. Share whichever is smaller.
    if planes < threads and rows * 4 >= weights.columns:
        blocks = round_up(blocks, threads)
    return min(rows, round_up(ceil_div(rows, blocks), 32 if weights.corrections else _ROW_MULTIPLE))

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
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from exact8 import jit
from exact8.isa import Dot, Isa
from exact8.jit import I32, I64, U8, Pointer, Type, Value, Var, loop, strips, when
from exact8.numerics import Array, DType, Shape, ceil_div, round_up
from exact8.runtime import CACHE_LINE, SCRATCH_HEADER, Ref, Step, read

from . import corrections
from .base import IsaKernel, task_size
from .elementwise import Evaluator, Tile, evaluate
from .packing import PackedWeights, block_channels
from .view import View
from .window import CopyPatches, Geometry, Patches, Window

_MAX_BLOCK_ROWS = 128
# A block's activations are read again for every panel, so they must stay in the second-level cache.
_BLOCK_BYTES = 256 << 10
_ROW_MULTIPLE = 8
# A slice of a panel is read again for every tile of rows, so it must stay in the first-level cache.
_SLICE_BYTES = 24 << 10
_ZERO = Ref.to(np.zeros(1, np.uint8))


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
    offsets = np.zeros((), np.int64)
    for size, stride in zip(a.shape[:-2], a.strides, strict=False):
        offsets = np.add.outer(offsets, np.arange(size) * stride)
    offsets, matrices = np.broadcast_arrays(offsets, np.arange(math.prod(b_batch)).reshape(b_batch))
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


class _Arguments(NamedTuple):
    planes: Ref
    input: Ref
    pitch: int
    in_place: int
    copy_patches: Ref
    patches: Ref
    needs_row_sums: int
    depth: int
    padded_depth: int
    slice_depth: int
    columns: int
    weights: Ref
    starts: Ref
    entries: Ref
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

        source = args.input + plane.input_offset
        codes = (scratch + args.scratch.rows).unless(args.in_place != 0, source + row * args.pitch)
        sums, row_sums = (scratch + args.scratch.sums).view(self.dot.sums), (scratch + args.scratch.row_sums).view(I32)
        transposed, work = scratch + args.scratch.transposed, scratch + args.scratch.work
        width, depth = block_channels(self.dot), args.padded_depth
        matrix_columns = (args.columns + (self.dot.channels - 1)) // self.dot.channels * self.dot.channels
        matrix_blocks = (args.columns + (width - 1)) // width

        with when(rows > 0):
            prepared_block = scratch.view(I64)
            with when(prepared_block.load() != row_block):
                prepared_block.store(row_block)
                with when(args.in_place == 0):
                    args.copy_patches.call(args.patches, buffers, source, row, rows, codes, args.pitch)
                if self.dot.sums == I32:
                    with when(args.needs_row_sums != 0):
                        self._sum_rows(codes, args.pitch, rows, args.depth, row_sums)
                if self.corrected:
                    corrections.transpose_activations(self.isa, codes, args.pitch, rows, depth, transposed)

            for column in loop(first_column, end_column, width):
                columns = jit.minimum(width, end_column - column)
                if self.corrected:
                    start = args.starts.view(I64) + (plane.matrix * matrix_blocks + column // width)
                    entries, count = args.entries + start[0] * corrections.ENTRY_BYTES, start[1] - start[0]
                    corrections.apply(self.isa, entries, count, transposed, rows, depth, work, sums, width)
                block = args.weights.view(self.dot.weights) + (plane.matrix * matrix_columns + column) * depth
                self._multiply_block(codes, args.pitch, rows, block, columns, depth, args.slice_depth, sums)
                tile = Tile(plane.out_row + row, rows, plane.out_column + column, columns)
                evaluate(args.output, buffers, tile, sums, width, row_sums)

    def _multiply_block(
        self, codes: Pointer, pitch: Value, rows: Value, block: Pointer, columns: Value, depth: Value,
        slice_depth: Value, sums: Pointer,
    ) -> None:  # fmt: skip
        channels = self.dot.channels
        for channel in loop(0, columns, channels):
            for k in loop(0, jit.maximum(depth, 1), slice_depth):
                sliced_codes = codes + k * self.dot.activations.size
                panel, length = block + (channel * depth + k * channels), jit.minimum(slice_depth, depth - k)
                self._multiply_panel(sliced_codes, pitch, rows, panel, length, sums + channel, (k > 0) | self.corrected)

    def _multiply_panel(
        self, codes: Pointer, pitch: Value, rows: Value, panel: Pointer, depth: Value, sums: Pointer, adds: Value
    ) -> None:
        """Set `sums` to the product, or add it to them."""
        dot, width = self.dot, block_channels(self.dot)
        # The next panel comes from far memory, so fetch it evenly over all the passes along this one.
        next_fetch = jit.stack(I64)  # One moving pointer takes one register, and the tallest tiles have no more.
        next_fetch.store_pointer(panel + depth * dot.channels)
        passes = jit.maximum(rows // dot.rows, 1)
        fetch_bytes = (passes + (dot.depth * dot.channels * dot.weights.size - 1)) // passes

        for first, height in strips(0, rows, _tile_heights(dot.rows)):
            # A stack that the tile does not fill repeats its last row, into rows of `sums` that nobody reads.
            stacks = [range(top, top + dot.stacked_rows) for top in range(0, height, dot.stacked_rows)]
            inputs = [[(codes + (first + min(row, height - 1)) * pitch).opaque() for row in stack] for stack in stacks]
            outputs = [
                [
                    [sums + ((first + row) * width + vector * dot.lanes) for row in stack]
                    for vector in range(dot.vectors)
                ]
                for stack in stacks
            ]
            accumulators = [[Var(dot.zero()) for _ in row] for row in outputs]
            tile = list(zip(itertools.chain(*accumulators), itertools.chain(*outputs), strict=True))
            with when(adds):
                for accumulator, out in tile:
                    accumulator.set(dot.stack([at.load(dot.lanes) for at in out]))

            for k in loop(0, depth, dot.depth):
                if height == dot.rows:  # With fewer rows, the hardware's own prefetch does better alone.
                    ahead = next_fetch.load_pointer(U8)
                    ahead.prefetch()
                    next_fetch.store_pointer(ahead + fetch_bytes)
                groups = [panel + (k + link * dot.group) * dot.channels for link in range(dot.chain)]
                weights = [
                    dot.load_weights([group + vector * dot.lanes * dot.group for group in groups])
                    for vector in range(dot.vectors)
                ]
                for stack, row_accumulators in zip(inputs, accumulators, strict=True):
                    activations = dot.load_activations([row.view(dot.activations) + k for row in stack])
                    for accumulator, weight in zip(row_accumulators, weights, strict=True):
                        accumulator.set(dot.multiply_add(accumulator, activations, weight))

            for accumulator, out in tile:
                for at, vector_sums in zip(out, dot.unstack(accumulator), strict=True):
                    at.store(vector_sums)

    def _sum_rows(self, codes: Pointer, pitch: Value, rows: Value, depth: Value, out: Pointer) -> None:
        for row in loop(0, rows):
            totals = {lanes: Var(jit.constant(I32.x(lanes), 0)) for lanes in (2 * self.isa.lanes, 1)}
            for k, lanes in strips(0, depth, list(totals)):
                totals[lanes] += (codes + (row * pitch + k)).view(self.dot.activations).load(lanes).to(I32)
            vector, scalar = totals.values()
            out[row] = jit.fold(vector.get(), operator.add) + scalar


def _tile_heights(rows: int) -> list[int]:
    """The full tile, then powers of two for what is left over."""
    return [rows, *(1 << power for power in reversed(range((rows - 1).bit_length())))]


class Operand(NamedTuple):
    """The right operand."""

    weights: PackedWeights
    needs_row_sums: bool = False


def activation_shift(dot: Dot, dtype: DType) -> int:
    """What the kernel adds to activation codes before it multiplies them."""
    return 0 if dtype.kind == "f" else dot.activations.limits[0] - Type.of(dtype).limits[0]


def gemm_step(
    isa: Isa, activations: Activations, operand: Operand, planes: Array, output: Evaluator, threads: int
) -> Step:
    """`planes` is a `Plane.table`. At least one has rows to compute."""
    weights = operand.weights
    dot, depth, width = weights.dot, weights.padded_depth, block_channels(weights.dot)
    row_bytes = depth * dot.activations.size
    corrected = weights.entries is not None
    flip = activation_shift(dot, activations.dtype) != 0
    pitch = activations.row_bytes
    in_place = pitch is not None and not flip and depth == weights.depth
    if pitch is None or not in_place:
        pitch = round_up(row_bytes, CACHE_LINE) | CACHE_LINE  # An odd number of lines uses all of the cache's sets.

    rows = int((planes[:, 3] - planes[:, 2]).max())
    block_rows = _block_rows(rows, row_bytes * (3 if corrected else 1), len(planes), weights, threads)
    row_blocks, blocks = ceil_div(rows, block_rows), ceil_div(weights.columns, width)
    block_cycles = block_rows * (row_bytes + 16) * width / 32
    task_blocks = min(blocks, task_size(len(planes) * row_blocks * blocks, block_cycles, threads))
    column_tasks = ceil_div(blocks, task_blocks)

    padded_rows = round_up(block_rows, max(isa.lanes, _ROW_MULTIPLE))
    sizes = _Scratch(
        sums=padded_rows * width * I32.size,
        row_sums=padded_rows * I32.size,
        rows=0 if in_place else block_rows * pitch,
        transposed=corrections.transposed_bytes(isa, block_rows, depth) if corrected else 0,
        work=corrections.work_bytes(isa, width) if corrected else 0,
    )
    *offsets, end = itertools.accumulate([round_up(size, CACHE_LINE) for size in sizes], initial=SCRATCH_HEADER)

    patches = Patches(activations.geometry, activations.tap_bytes, activations.padding)
    arguments = _Arguments(
        planes=Ref.to(planes),
        input=activations.data,
        pitch=pitch,
        in_place=in_place,
        copy_patches=Ref() if in_place else Ref.code(CopyPatches(isa, flip)),
        patches=Ref() if in_place else Ref.record(patches),
        needs_row_sums=operand.needs_row_sums,
        depth=weights.depth,
        padded_depth=depth,
        slice_depth=_slice_depth(dot, depth),
        columns=weights.columns,
        weights=weights.panels,
        starts=Ref() if weights.starts is None else Ref.to(weights.starts),
        entries=Ref() if weights.entries is None else Ref.to(weights.entries),
        block_rows=block_rows,
        row_blocks=row_blocks,
        task_columns=ceil_div(blocks, column_tasks) * width,
        column_tasks=column_tasks,
        scratch=_Scratch(*offsets),
        output=output,
    )
    return Step(Gemm(isa, dot, corrected), arguments, len(planes) * row_blocks * column_tasks, end)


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
    return min(rows, round_up(ceil_div(rows, blocks), _ROW_MULTIPLE))

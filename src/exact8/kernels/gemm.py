"""The loop nest of matmul and convolution.

A task takes a block of rows and some blocks of columns. A row is a row of the input, read in place if
possible, or the patch under one output pixel, copied to scratch. The sums for a block of columns pass
through a small tile in the first-level cache to the output stage.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from exact8 import jit
from exact8.isa import Dot, Isa
from exact8.jit import I8, I32, I64, Pointer, Type, Value, Var, loop, strips, when
from exact8.numerics import Array, Codes, DType, Shape, ceil_div, round_up
from exact8.runtime import CACHE_LINE, SCRATCH_HEADER, Ref, Step, read

from . import corrections
from .base import IsaKernel, task_size
from .elementwise import Evaluator, Tile, evaluate
from .formula import ACCUMULATOR, ROW_SUM, Term
from .packing import PackedWeights, block_channels
from .view import View
from .window import CopyPatches, Geometry, Patches, Window

_MAX_BLOCK_ROWS = 128
# A block's activations are read again for every panel, so they must stay in the second-level cache.
_BLOCK_BYTES = 256 << 10
_ROW_MULTIPLE = 8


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
        return Activations(view.ref, view.dtype, Window().over(line), size, Ref.to(np.zeros(1, view.dtype)))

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
        """An array of planes, from a number or a vector for each field."""
        return np.stack(np.broadcast_arrays(*fields), axis=-1).astype(np.int64).reshape(-1, len(Plane._fields))


def batch_planes(a_shape: Shape, b_batch: Shape, rows: range) -> Array:
    """The planes that cover these rows of a batched matmul's result, for dense 8-bit activations."""
    if math.prod(b_batch) == 1:
        return Plane.table(0, 0, rows.start, rows.stop, 0, 0)
    *a_batch, height, depth = a_shape
    a_index, b_index = np.broadcast_arrays(*(np.arange(math.prod(b)).reshape(b) for b in (a_batch, b_batch)))
    planes = np.arange(rows.start // height, ceil_div(rows.stop, height))
    first, end = (np.clip(row - planes * height, 0, height) for row in (rows.start, rows.stop))
    return Plane.table(a_index.flat[planes] * height * depth, b_index.flat[planes], first, end, planes * height, 0)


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
        sums, row_sums = (scratch + args.scratch.sums).view(I32), (scratch + args.scratch.row_sums).view(I32)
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
                for channel in loop(0, columns, self.dot.channels):
                    panel = args.weights.view(I8) + (plane.matrix * matrix_columns + column + channel) * depth
                    self._multiply_panel(codes, args.pitch, rows, panel, depth, sums + channel)
                tile = Tile(plane.out_row + row, rows, plane.out_column + column, columns)
                evaluate(args.output, buffers, tile, sums, width, row_sums)

    def _multiply_panel(
        self, codes: Pointer, pitch: Value, rows: Value, panel: Pointer, depth: Value, sums: Pointer
    ) -> None:
        dot, width = self.dot, block_channels(self.dot)
        # The next panel comes from far memory, so fetch it evenly over all the passes along this one.
        ahead = Var(depth * dot.channels)
        passes = jit.maximum(rows // dot.rows, 1)
        fetch_bytes = (passes + (dot.depth * dot.channels - 1)) // passes

        for first, height in strips(0, rows, _tile_heights(dot.rows)):
            # A stack that the tile does not fill repeats its last row, into rows of `sums` that nobody reads.
            stacks = [range(top, top + dot.stacked_rows) for top in range(0, height, dot.stacked_rows)]
            inputs = [[codes + (first + min(row, height - 1)) * pitch for row in stack] for stack in stacks]
            outputs = [
                [
                    [sums + ((first + row) * width + vector * dot.lanes) for row in stack]
                    for vector in range(dot.vectors)
                ]
                for stack in stacks
            ]
            accumulators = [[Var(dot.stack([self._initial(at) for at in out])) for out in row] for row in outputs]

            for k in loop(0, depth, dot.depth):
                if height == dot.rows:  # With fewer rows, the hardware's own prefetch does better alone.
                    (panel + ahead).prefetch()
                    ahead += fetch_bytes
                groups = [panel + (k + link * dot.group) * dot.channels for link in range(dot.chain)]
                weights = [
                    dot.load_weights([group + vector * dot.lanes * dot.group for group in groups])
                    for vector in range(dot.vectors)
                ]
                for stack, row_accumulators in zip(inputs, accumulators, strict=True):
                    activations = dot.load_activations([row + k for row in stack])
                    for accumulator, weight in zip(row_accumulators, weights, strict=True):
                        accumulator.set(dot.multiply_add(accumulator, activations, weight))

            for row_outputs, row_accumulators in zip(outputs, accumulators, strict=True):
                for out, accumulator in zip(row_outputs, row_accumulators, strict=True):
                    for at, vector_sums in list(zip(out, dot.unstack(accumulator), strict=True))[:height]:
                        at.store(vector_sums)

    def _initial(self, sums: Pointer) -> Value:
        return sums.load(self.dot.lanes) if self.corrected else jit.constant(sums.element.x(self.dot.lanes), 0)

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


def _activation_shift(dot: Dot, dtype: DType) -> int:
    """What the kernel adds to activation codes before it multiplies them."""
    return dot.activations.limits[0] - Type.of(dtype).limits[0]


@dataclass(frozen=True, eq=False)
class Product:
    """Packed weights, with what turns the kernel's raw sums into `sum((a - za) * (w - zw))`.

    The terms may wrap in int32. Their total is still right, since the caller has shown that it fits.
    """

    weights: PackedWeights
    input_dtype: DType
    weight_zero_point: Array
    """As the weights are stored, and shaped to broadcast against the result, like the next two."""
    centred_sums: Array
    excess: Array

    @staticmethod
    def of(weights: PackedWeights, input_dtype: DType, codes: Codes, shape: Shape) -> Product:
        """`shape` lays the weights' [matrices, N] columns against the result."""
        stored_zero_point = codes.zero_point - (128 if codes.dtype == np.uint8 else 0)
        sums, negative_sums = (part.astype(np.int64).reshape(shape) for part in weights.sums)
        excess = negative_sums if weights.dot.adds_negative_weights else np.zeros_like(sums)
        return Product(weights, input_dtype, stored_zero_point, sums - weights.depth * stored_zero_point, excess)

    def exact_sums(self, input_zero_point: Array, bias: Array | int = 0) -> Term:
        shift = _activation_shift(self.weights.dot, self.input_dtype)
        offsets = bias - self.excess - shift * self.centred_sums
        if input_zero_point.size == 1:
            sums = ACCUMULATOR + (offsets - input_zero_point.reshape(()) * self.centred_sums)
        else:
            sums = ACCUMULATOR + offsets - Term.constant(input_zero_point, I32) * self.centred_sums
        exact: Term = sums - ROW_SUM * self.weight_zero_point if self.weight_zero_point.any() else sums
        return exact


def gemm_step(
    isa: Isa, activations: Activations, product: Product, planes: Array, output: Evaluator, threads: int
) -> Step:
    """`planes` is a `Plane.table`. At least one has rows to compute."""
    weights = product.weights
    dot, depth, width = weights.dot, weights.padded_depth, block_channels(weights.dot)
    corrected = weights.entries is not None
    flip = _activation_shift(dot, activations.dtype) != 0
    pitch = activations.row_bytes
    in_place = pitch is not None and not flip and depth == weights.depth
    if pitch is None or not in_place:
        pitch = round_up(depth, CACHE_LINE) | CACHE_LINE  # An odd number of lines uses all of the cache's sets.

    rows = int((planes[:, 3] - planes[:, 2]).max())
    block_rows = _block_rows(rows, depth * (3 if corrected else 1), len(planes), weights, threads)
    row_blocks, blocks = ceil_div(rows, block_rows), ceil_div(weights.columns, width)
    block_cycles = block_rows * (depth + 16) * width / 32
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
    *offsets, end = np.cumsum([SCRATCH_HEADER, *(round_up(size, CACHE_LINE) for size in sizes)]).tolist()

    arguments = _Arguments(
        planes=Ref.to(planes),
        input=activations.data,
        pitch=pitch,
        in_place=in_place,
        copy_patches=Ref() if in_place else Ref.code(CopyPatches(isa, flip)),
        patches=Ref.record(Patches(activations.geometry, activations.tap_bytes, activations.padding)),
        needs_row_sums=bool(product.weight_zero_point.any()),
        depth=weights.depth,
        padded_depth=depth,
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


def _block_rows(rows: int, row_bytes: int, planes: int, weights: PackedWeights, threads: int) -> int:
    """As many rows as the cache holds, evened out over the blocks."""
    most = min(_MAX_BLOCK_ROWS, max(32, _BLOCK_BYTES // max(row_bytes, 1) // 32 * 32))
    blocks = ceil_div(rows, most)
    # Threads that split the columns each prepare the same rows, and threads that split the rows each read
    # the same weights. Share whichever is smaller.
    if planes < threads and rows * 4 >= weights.columns:
        blocks = round_up(blocks, threads)
    return min(rows, round_up(ceil_div(rows, blocks), _ROW_MULTIPLE))

"""The loop nest of matmul and convolution.

A task takes a block of rows and some blocks of columns. A row is a row of the input, read in place if
possible, or the patch under one output pixel, copied to scratch. The sums for a block of columns pass
through a small tile in the first-level cache to the output stage. How they are made is up to a `Multiplier`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import I32, I64, Kernel, Pointer, Target, Value, loop, when
from exact8.numerics import ceil_div, round_up
from exact8.runtime import CACHE_LINE, Ref, Step, read
from exact8.runtime.records import record_bytes
from exact8.sizes import derived, same

from ..base import scratch_offsets, task_size
from ..conv.patches import CopyPatches
from ..formula.elementwise import Evaluator, OutputStage, Tile, evaluate
from .multipliers import ROW_MULTIPLE, ColumnBlock, Multiplier, RowBlock, RowSupply
from .operands import Activations, Planes, RightOperand, plane_at

# A block's activations are read again for every panel, so they must stay in the second-level cache.
_BLOCK_BYTES = 256 << 10


class _Scratch(NamedTuple):
    """Offsets into a task's scratch. The multiplier's own comes after these."""

    sums: int
    row_sums: int
    rows: int


class _Arguments(NamedTuple):
    """The multiplier's plan follows it."""

    planes: Planes
    input: Ref
    pitch: int
    in_place: int
    copy_patches: Ref
    patches: Ref
    needs_row_sums: int
    depth: int
    padded_depth: int
    columns: int
    padded_columns: int
    weights: Ref
    block_rows: int
    row_blocks: int
    task_columns: int
    column_tasks: int
    scratch: _Scratch
    finished_columns: int
    output: Evaluator


@dataclass(frozen=True)
class Gemm(Kernel):
    multiplier: Multiplier

    @property
    def target(self) -> Target:
        return self.multiplier.isa.target

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        multiplier, args = self.multiplier, read(_Arguments, arguments, buffers)
        plan = multiplier.read_plan(arguments + record_bytes(_Arguments), buffers)
        row_block = task // args.column_tasks
        plane = plane_at(args.planes, row_block // args.row_blocks)
        row = plane.first_row + row_block % args.row_blocks * args.block_rows
        height = jit.minimum(args.block_rows, plane.end_row - row)
        first_column = task % args.column_tasks * args.task_columns
        end_column = jit.minimum(args.columns, first_column + args.task_columns)

        source, width = args.input + plane.input_offset, multiplier.block_channels
        codes = (scratch + args.scratch.rows).unless(args.in_place != 0, source + row * args.pitch)
        sums = (scratch + args.scratch.sums).view(multiplier.sums)
        row_sums = (scratch + args.scratch.row_sums).view(I32)
        matrix_blocks = (args.columns + (width - 1)) // width

        def copy() -> None:
            args.copy_patches.call(args.patches, buffers, source, row, height, codes, args.pitch)

        rows = RowBlock(
            buffers, scratch, source, row, height, args.depth, args.padded_depth,
            codes, args.pitch, args.in_place == 0, copy, row_sums, plane.out_row + row,
        )  # fmt: skip
        with when(height > 0):
            prepared_block = scratch.view(I64)
            with when(prepared_block.load() != row_block):
                prepared_block.store(row_block)
                multiplier.prepare_rows(plan, rows)
                multiplier.sum_rows(rows, args.needs_row_sums != 0)

            for column in loop(first_column, end_column, width):
                count, in_stack = jit.minimum(width, end_column - column), plane.matrix * args.padded_columns + column
                panels = multiplier.panels_at(args.weights, in_stack, args.padded_depth)
                in_result = plane.out_column + column
                columns = ColumnBlock(plane.matrix, matrix_blocks, column, count, in_stack, panels, in_result)
                multiplier.multiply(plan, rows, columns, sums)
                finished = jit.maximum(args.finished_columns - column, 0)
                with when(finished < count):
                    tile = Tile(rows.in_result, height, in_result + finished, count - finished)
                    evaluate(args.output, buffers, tile, sums + finished, width, row_sums)


def gemm_step(
    isa: Isa, activations: Activations, operand: RightOperand, planes: Planes, output: OutputStage, threads: int,
    *, is_one_row: bool = False,
) -> Step:  # fmt: skip
    """At least one plane has rows to compute."""
    weights = operand.weights
    multiplier, depth, width = weights.multiplier, weights.padded_depth, weights.multiplier.block_channels
    row_bytes = depth * multiplier.activations.size
    flip = multiplier.activation_shift(activations.dtype) != 0
    pitch = activations.row_bytes
    input_pitch = pitch if pitch is not None and same(depth, weights.depth) else None
    in_place = input_pitch is not None and not flip
    if pitch is None or not in_place:
        # An odd number of lines uses all of the cache's sets.
        pitch = (ceil_div(row_bytes, CACHE_LINE) // 2 * 2 + 1) * CACHE_LINE

    rows = planes.most_rows
    element_bytes, *heights = multiplier.row_blocking(weights)
    shape = rows, planes.number, weights.columns
    block_rows = derived(_block_rows, *shape, element_bytes * depth, *heights, threads, least=1)
    task_columns = derived(_task_columns, *shape, block_rows, row_bytes, width, threads, least=1)
    row_blocks, column_tasks = ceil_div(rows, block_rows), ceil_div(weights.columns, task_columns)

    padded_rows = round_up(block_rows, max(isa.lanes, ROW_MULTIPLE)) + ROW_MULTIPLE
    sizes = _Scratch(
        sums=padded_rows * width * I32.size,
        row_sums=padded_rows * I32.size,
        rows=0 if in_place else block_rows * pitch,
    )
    *offsets, end = scratch_offsets(sizes)
    patches = activations.patches_of_plane(planes.height)
    unmoved = None if in_place or flip or operand.needs_row_sums else patches
    supply = RowSupply(block_rows, depth, activations.dtype, input_pitch, operand.needs_row_sums, unmoved, is_one_row)
    plan, end, finished = multiplier.plan(weights, supply, output, end)

    arguments = _Arguments(
        planes=planes,
        input=activations.data,
        pitch=pitch,
        in_place=in_place,
        copy_patches=Ref() if in_place else Ref.code(CopyPatches(isa, flip)),
        patches=Ref() if in_place else Ref.record(patches),
        needs_row_sums=operand.needs_row_sums,
        depth=weights.depth,
        padded_depth=depth,
        columns=weights.columns,
        padded_columns=multiplier.padded_columns(weights.columns),
        weights=weights.panels,
        block_rows=block_rows,
        row_blocks=row_blocks,
        task_columns=task_columns,
        column_tasks=column_tasks,
        scratch=_Scratch(*offsets),
        finished_columns=finished,
        output=Evaluator(Ref(), Ref()) if same(finished, weights.columns) else output.evaluator,
    )
    tasks, products = planes.number * row_blocks * column_tasks, planes.number * rows * weights.depth * weights.columns
    constant_bytes = 0 if weights.panels.buffer else weights.nbytes
    return Step(Gemm(multiplier), (arguments, plan), tasks, end, products, constant_bytes)


def _block_rows(rows: int, planes: int, columns: int, row_bytes: int, multiple: int, limit: int, threads: int) -> int:
    """As many rows as the cache holds, evened out over the blocks."""
    most = min(limit, max(32, _BLOCK_BYTES // max(row_bytes, 1) // 32 * 32))
    blocks = max(ceil_div(rows, most), 1)
    # Threads that split the columns each prepare the same rows, and threads that split the rows each read
    # the same weights. Share whichever is smaller.
    if planes < threads and rows * 4 >= columns:
        blocks = round_up(blocks, threads)
    return max(min(rows, round_up(ceil_div(rows, blocks), multiple)), 1)


def _task_columns(
    rows: int, planes: int, columns: int, block_rows: int, row_bytes: int, width: int, threads: int
) -> int:
    """Whole blocks of `width` columns, evened out over the tasks."""
    blocks = max(ceil_div(columns, width), 1)
    most = task_size(planes * ceil_div(rows, block_rows) * blocks, block_rows * (row_bytes + 16) * width, 32, threads)
    return ceil_div(blocks, ceil_div(blocks, most)) * width

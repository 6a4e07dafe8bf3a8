"""The loop nest of matmul and convolution.

A task takes a block of rows and some blocks of columns. A row is a row of the input, read in place if
possible, or the patch under one output pixel, copied to scratch. The sums for a block of columns pass
through a small tile in the first-level cache to the output stage. Where the weights have long chains, each
block of rows is first offered to those.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

from exact8 import jit
from exact8.isa import Dot, Isa
from exact8.jit import BOOL, I32, I64, Pointer, Type, Value, Var, loop, strips, when
from exact8.numerics import ceil_div, round_up
from exact8.runtime import CACHE_LINE, Ref, Step, read
from exact8.sizes import maximum, minimum, one_if_at_least, same

from ..base import IsaKernel, scratch_offsets, task_size
from ..conv.window import CopyPatches, Patches
from ..formula.elementwise import Evaluator, Tile, evaluate
from . import corrections
from .chains import ChainRunner, chain_runner
from .operands import Activations, Planes, RightOperand, activation_shift, plane_at
from .packing import PackedWeights, block_channels
from .tiles import multiply_panel

_MAX_BLOCK_ROWS = 128
# A block's activations are read again for every panel, so they must stay in the second-level cache.
_BLOCK_BYTES = 256 << 10
_ROW_MULTIPLE = 8
# A slice of a panel is read again for every tile of rows, so it must stay in the first-level cache.
_SLICE_BYTES = 24 << 10
_NO_CHAINS, _NO_CORRECTIONS = ChainRunner(), corrections.Tables()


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
    planes: Planes
    input: Ref
    pitch: int
    in_place: int
    chains: ChainRunner
    input_pitch: int
    centres_in_place: int
    input_to_signed: int
    copy_patches: Ref
    patches: Ref
    needs_row_sums: int
    depth: int
    padded_depth: int
    slice_depth: int
    columns: int
    weights: Ref
    corrections: corrections.Tables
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
        plane = plane_at(args.planes, row_block // args.row_blocks)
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
                        chains, centred = args.chains, scratch + args.scratch.centred
                        chains.multiply.call(chains.arguments, buffers, centred, rows, block, columns, in_stack, sums)
                with when(~is_chained):
                    table = args.corrections.channels.view(I64) + (plane.matrix * matrix_blocks * width + column)
                    self._multiply_block(args, codes, rows, block, columns, table, scratch)
                tile = Tile(plane.out_row + row, rows, plane.out_column + column, columns)
                evaluate(args.output, buffers, tile, sums, width, row_sums)

    def _is_chained(self, args: Any, scratch: Pointer) -> Value:
        if not self.dot.backs_long_chains:
            return jit.constant(BOOL, 0)
        length: Value = (scratch + args.scratch.centred).view(I64).load()
        return length != 0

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
            with when(args.chains.is_present != 0):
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
            corrections.take_off(dot, args.corrections, table, width, depth, block)
            transposed, work = scratch + args.scratch.transposed, scratch + args.scratch.work
            corrections.apply(self.isa, args.corrections, table, transposed, rows, depth, work, sums, width)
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


def _to_signed(codes: Type) -> int:
    return 0x80 if codes.kind == "u" else 0


def gemm_step(
    isa: Isa, activations: Activations, operand: RightOperand, planes: Planes, output: Evaluator, threads: int
) -> Step:
    """At least one plane has rows to compute."""
    weights = operand.weights
    dot, depth, width = weights.dot, weights.padded_depth, block_channels(weights.dot)
    row_bytes = depth * dot.activations.size
    corrected = weights.corrections is not None
    flip = activation_shift(dot, activations.dtype) != 0
    pitch = input_pitch = activations.row_bytes
    is_readable = pitch is not None and same(depth, weights.depth)
    in_place = is_readable and not flip
    if pitch is None or not in_place:
        # An odd number of lines uses all of the cache's sets.
        pitch = (ceil_div(row_bytes, CACHE_LINE) // 2 * 2 + 1) * CACHE_LINE

    rows = planes.most_rows
    copies = 2 if corrected and not weights.chains else 1
    block_rows = _block_rows(rows, copies * row_bytes, planes.number, weights, threads)
    row_blocks, blocks = ceil_div(rows, block_rows), ceil_div(weights.columns, width)
    block_work = block_rows * (row_bytes + 16) * width
    task_blocks = minimum(blocks, task_size(planes.number * row_blocks * blocks, block_work, 32, threads))
    column_tasks = ceil_div(blocks, task_blocks)

    chains, centred_bytes = _NO_CHAINS, CACHE_LINE
    if weights.chains:
        chains, centred_bytes = chain_runner(isa, weights.chains, dot, weights.depth, weights.sums, block_rows)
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
    *offsets, end = scratch_offsets(sizes)

    patches = Patches(activations.geometry, activations.tap_bytes, activations.padding)
    arguments = _Arguments(
        planes=planes,
        input=activations.data,
        pitch=pitch,
        in_place=in_place,
        chains=chains,
        input_pitch=0 if input_pitch is None else input_pitch,
        centres_in_place=weights.chains is not None and is_readable and not operand.needs_row_sums,
        input_to_signed=_to_signed(Type.of(activations.dtype)),
        copy_patches=Ref() if in_place else Ref.code(CopyPatches(isa, flip)),
        patches=Ref() if in_place else Ref.record(patches),
        needs_row_sums=operand.needs_row_sums,
        depth=weights.depth,
        padded_depth=depth,
        slice_depth=_slice_depth(dot, depth),
        columns=weights.columns,
        weights=weights.panels,
        corrections=weights.corrections.tables() if weights.corrections else _NO_CORRECTIONS,
        block_rows=block_rows,
        row_blocks=row_blocks,
        task_columns=ceil_div(blocks, column_tasks) * width,
        column_tasks=column_tasks,
        scratch=_Scratch(*offsets),
        output=output,
    )
    tasks, products = planes.number * row_blocks * column_tasks, planes.number * rows * weights.depth * weights.columns
    constant_bytes = 0 if weights.panels.buffer else weights.nbytes
    return Step(Gemm(isa, dot, corrected), arguments, tasks, end, products, constant_bytes)


def _slice_depth(dot: Dot, depth: int) -> int:
    slices = ceil_div(depth * dot.channels * dot.weights.size, _SLICE_BYTES)
    return round_up(ceil_div(depth, slices), dot.depth) if slices else dot.depth


def _block_rows(rows: int, row_bytes: int, planes: int, weights: PackedWeights, threads: int) -> int:
    """As many rows as the cache holds, evened out over the blocks."""
    most = minimum(_MAX_BLOCK_ROWS, maximum(32, _BLOCK_BYTES // maximum(row_bytes, 1) // 32 * 32))
    blocks = ceil_div(rows, most)
    # Threads that split the columns each prepare the same rows, and threads that split the rows each read
    # the same weights. Share whichever is smaller.
    splits_rows = one_if_at_least(threads - 1, planes) * one_if_at_least(rows * 4, weights.columns)
    blocks = round_up(blocks, 1 + (threads - 1) * splits_rows)
    multiple = 32 if weights.corrections and not weights.chains else _ROW_MULTIPLE
    return minimum(rows, round_up(ceil_div(rows, blocks), multiple))

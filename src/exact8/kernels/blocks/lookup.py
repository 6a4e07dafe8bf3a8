"""Dequantizes chosen channels of block-quantized weights. So an embedding shares the panels of the layer tied to it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from exact8 import jit
from exact8.jit import F32, I32, I64, U8, Pointer, Value, loop, repeat, when
from exact8.numerics import ceil_div
from exact8.runtime import Ref, Step, read

from ..base import IsaKernel, task_size
from ..formula.places import with_one_nan
from ..moves.gather import Fault, checked_index
from ..view import View
from .layout import GROUP, BlockLayout, BlockPanels


class _Arguments(NamedTuple):
    panels: Ref
    channels: int
    depth: int
    indices: Ref
    out: Ref
    rows: int
    task_rows: int
    fault: Fault


@dataclass(frozen=True)
class LookUpBlocks(IsaKernel):
    layout: BlockLayout

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args, layout, lanes = read(_Arguments, arguments, buffers), self.layout, self.isa.lanes
        blocks, per_byte = (args.depth + (layout.block - 1)) // layout.block, 8 // layout.bits
        for row in repeat(task * args.task_rows, jit.minimum(args.rows, (task + 1) * args.task_rows)):
            index, is_inside = checked_index(args.indices.view(I64)[row], args.channels, args.fault)
            panel = args.panels + index // layout.channels * blocks * layout.block_bytes
            channel, out = index % layout.channels, args.out.view(F32) + row * args.depth
            word, half = channel // lanes // per_byte * lanes + channel % lanes, channel // lanes % per_byte
            for number in loop(0, blocks):
                block, start = panel + number * layout.block_bytes, number * layout.block
                parameters = layout.load_zero_points(block, channel, 1), layout.load_scales(block, channel, 1)
                for k in repeat(start, jit.minimum(args.depth, start + layout.block), GROUP):
                    group = block + ((k - start) * (layout.group_bytes // GROUP) + word * GROUP)
                    codes = group.view(U8).load(GROUP).to(I32) >> (half * 4).to(I32) & 2 * layout.middle - 1
                    values = jit.select(is_inside, layout.dequantize(codes, *parameters), 0)
                    for step, value in enumerate(with_one_nan(values).split(1)):
                        with when(k + step < args.depth):
                            out[k + step] = value


def look_up_step(panels: BlockPanels, indices: View, out: Ref, fault: Fault, threads: int) -> Step:
    """By dense int64 indices. A row whose index is out of range is zeros."""
    size = task_size(indices.size, panels.depth, 1, threads)
    arguments = _Arguments(
        Ref.to(panels.data), panels.channels, panels.depth, indices.ref, out, indices.size, size, fault
    )
    return Step(LookUpBlocks(panels.layout.isa, panels.layout), arguments, ceil_div(indices.size, size))

"""Depthwise convolution with a small window, two lines of results at a time.

For one vector of channels, the window slides along the lines while it and the weights stay in registers. So each
pixel is loaded once for both lines. Codes that lie above one another are *stacked* in a 32-bit lane, two or four
at a time, and one instruction multiplies a whole stack.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import F32, I8, I16, I32, I64, U8, U32, Pointer, Type, Value, Var, loop, when, while_
from exact8.numerics import Span, ceil_div, round_up
from exact8.runtime import SCRATCH_HEADER, Ref, Step, read
from exact8.sizes import is_open, quotient, same, surely_at_least

from ..base import IsaKernel, scratch_offsets, task_size
from ..formula.elementwise import Evaluator, OutputStage, Tile, evaluate
from ..formula.in_registers import Cell, Finisher, RegisterStage
from ..view import View
from .window import Geometry, Pair, Window, is_inside

_MAX_TAPS, _MAX_STRIDE = 5, 2
_BLOCK_VECTORS = 4
# Starting a line costs about as much as this many of its pixels.
_START_PIXELS = 4


def suits(isa: Isa, images: View, window: Window, pixels: Span) -> bool:
    """For one result from each channel."""
    if is_open(*window.taps):  # They are part of the kernel.
        return False
    is_small = all(2 <= x.taps <= _MAX_TAPS and x.stride <= _MAX_STRIDE and x.dilation == 1 for x in window)
    width = window.x.out_size(images.shape[2])
    in_whole_lines = all(same(end, 0) or quotient(end, width) is not None for end in pixels)
    return isa.finishes_in_registers and is_small and in_whole_lines and surely_at_least(images.shape[3], isa.lanes)


class _Arguments(NamedTuple):
    pixels: Span
    images: Ref
    geometry: Geometry
    padding: Ref
    weights: Ref
    """32 bits each: [stack][column of the window][channel]."""
    channels: int
    task_lines: int
    sums_at: int
    output: Evaluator


class _Source(NamedTuple):
    """In a kernel, what one or two `lines` of results read."""

    image: Pointer
    top: Value
    lines: Value
    padding: Pointer


@dataclass(frozen=True)
class DepthwiseLinePairs(IsaKernel):
    element: Type
    stacked: int
    """The rows in a stack: 1 of float32, 2 of codes widened to int16, or 4 of bytes."""
    taps: Pair
    strides: Pair
    stage: RegisterStage | None

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args, lanes = read(_Arguments, arguments, buffers), self.isa.lanes
        y_axis, width = args.geometry.y, args.geometry.x.out_size
        finisher = self.stage and Finisher(self.isa, self.stage, args.output.arguments, buffers)
        padding = (scratch + SCRATCH_HEADER).view(self.element)
        padding.store(args.padding.view(self.element).load().splat(lanes))
        line = Var(args.pixels.start // width + task * args.task_lines)
        end = jit.minimum(line + args.task_lines, args.pixels.stop // width)
        for _ in while_(lambda: line < end):
            image, y = args.images + line // y_axis.out_size * args.geometry.image_bytes, line % y_axis.out_size
            lines = jit.minimum(jit.minimum(end - line, y_axis.out_size - y), 2)
            top, firsts = y * self.strides[0] - y_axis.padding, (line * width, (line + lines - 1) * width)
            source = _Source(image, top, lines, padding)
            if finisher:
                for channel in loop(0, args.channels, lanes):
                    self._finish_lines(args, source, firsts, jit.minimum(channel, args.channels - lanes), finisher)
            else:
                self._evaluate_lines(args, buffers, source, firsts[0], scratch + args.sums_at)
            line += lines

    def _finish_lines(
        self, args: Any, source: _Source, firsts: Sequence[Value], channel: Value, finisher: Finisher
    ) -> None:
        finisher.move_to(channel, 1)
        for x, sums in self._slide(args, source, channel, finisher.start(0)):
            # A line that is alone overwrites its partner's results.
            finisher.finish_apart([Cell(firsts[line] + x, 0, sums[line]) for line in (1, 0)])

    def _evaluate_lines(self, args: Any, buffers: Pointer, source: _Source, first: Value, tile: Pointer) -> None:
        lanes, width = self.isa.lanes, args.geometry.x.out_size
        block = _BLOCK_VECTORS * lanes
        for start in loop(0, args.channels, block):
            column, end = jit.minimum(start, args.channels - lanes), jit.minimum(start + block, args.channels)
            for wanted in loop(column, end, lanes):
                channel = jit.minimum(wanted, end - lanes)
                for x, sums in self._slide(args, source, channel, None):
                    for line, vector in enumerate(sums):
                        (tile.view(I32) + ((line * width + x) * block + channel - column)).store(vector.view(I32))
            evaluate(args.output, buffers, Tile(first, source.lines * width, column, end - column), tile, block, tile)

    def _slide(
        self, args: Any, source: _Source, channel: Value, start: Value | None
    ) -> Iterator[tuple[Value, list[Value]]]:
        """Loops along the lines, with the sums of both."""
        y_axis, x_axis, (height, width), stride = args.geometry.y, args.geometry.x, self.taps, self.strides[1]
        (image, top, lines, padding), weights = source, self._weights(args, channel)
        start = self._start(start, weights[0])
        corner = image + (top * y_axis.stride_bytes - x_axis.padding * x_axis.stride_bytes)
        corner += channel * self.element.size
        rows, steps = [], []
        for row in range(height + self.strides[0]):
            # In a band, the rows under a missing partner may not exist, though they are inside the image.
            inside = is_inside(y_axis, top, row) & (row < height or lines == 2)
            rows.append(jit.stack(I64))
            rows[-1].store_pointer(padding.unless(inside, corner + row * y_axis.stride_bytes))
            steps.append(jit.select(inside, x_axis.stride_bytes, 0))
        outside, position = self._stack([padding] * self.stacked), Var(-x_axis.padding)

        def next_column() -> list[Value]:
            pixels = [row.load_pointer(self.element) for row in rows]
            groups = [pixels[first : first + self.stacked] for first in range(0, len(pixels), self.stacked)]
            stacks = [Var(outside) for _ in groups]
            with when(is_inside(x_axis, position.get(), 0)):
                for stack, group in zip(stacks, groups, strict=True):
                    stack.set(self._stack(group))
            for row, pixel, step in zip(rows, pixels, steps, strict=True):
                row.store_pointer(pixel.view(U8) + step)
            position.set(position + 1)
            return [stack.get() for stack in stacks]

        kept = [[Var(stack) for stack in next_column()] for _ in range(width - stride)]
        for x in loop(0, x_axis.out_size):
            columns = [[stack.get() for stack in column] for column in kept] + [next_column() for _ in range(stride)]
            for column, later in zip(kept, columns[stride:], strict=True):
                for stack, value in zip(column, later, strict=True):
                    stack.set(value)
            sums = [start, start]
            for line, of_line in enumerate(weights):
                for (down, across), weight in of_line.items():
                    sums[line] = self._multiply_add(sums[line], columns[across][down], weight)
            yield x, sums

    def _weights(self, args: Any, channel: Value) -> list[dict[Pair, Value]]:
        """For each line, by stack and column, in the order of the taps. The second line's lie lower in the stacks."""
        (height, width), stacked, lanes = self.taps, self.stacked, self.isa.lanes
        upper = {
            (stack, column): (args.weights.view(U32) + ((stack * width + column) * args.channels + channel)).load(lanes)
            for stack in range(ceil_div(height, stacked))
            for column in range(width)
        }
        whole, part = divmod(self.strides[0], stacked)
        if not part:
            return [upper, {(stack + whole, column): weight for (stack, column), weight in upper.items()}]
        bits, zero = 32 * part // stacked, jit.constant(U32.x(lanes), 0)
        lower = {
            (stack, column): upper.get((stack, column), zero) << bits
            | upper.get((stack - 1, column), zero) >> 32 - bits
            for stack in range(ceil_div(height + part, stacked))
            for column in range(width)
        }
        return [upper, lower]

    def _start(self, start: Value | None, weights: dict[Pair, Value]) -> Value:
        zero = jit.constant((F32 if self.element == F32 else I32).x(self.isa.lanes), 0)
        start = zero if start is None else start
        if self._flips:
            excess, flips = zero, jit.constant(U8.x(4 * self.isa.lanes), 0x80).view(I32)
            for weight in weights.values():
                excess = self._multiply_add(excess, flips, weight)
            start = start - excess
        return start

    @property
    def _flips(self) -> bool:
        return self.stacked == 4 and self.element == I8

    def _stack(self, pixels: Sequence[Pointer]) -> Value:
        """Rows that are missing have weights of zero, so they may hold anything."""
        lanes = self.isa.lanes
        rows = [pixel.load(lanes) for pixel in pixels]
        if self.element == F32:
            return rows[0]
        if len(rows) == 1:
            stack = rows[0].to(I32)
        elif self.stacked == 2:
            pairs = jit.shuffle(rows[0], rows[1], [lane + row * lanes for lane in range(lanes) for row in range(2)])
            stack = pairs.to(I16).view(I32)
        else:
            # Squares of 4 x 4 bytes are gathered by one shuffle of words, and transposed by one within each 16 bytes.
            words = jit.concatenate((rows * 2)[:4]).view(I32)
            squares = jit.shuffle(words, words, [row * lanes // 4 + at for at in range(lanes // 4) for row in range(4)])
            codes, order = squares.opaque().view(U8), [at & -16 | at % 4 * 4 | at // 4 % 4 for at in range(4 * lanes)]
            stack = jit.shuffle(codes, codes, order).view(I32)
        return (stack.view(U8) ^ 0x80).view(I32) if self._flips else stack

    def _multiply_add(self, sums: Value, stack: Value, weights: Value) -> Value:
        if self.stacked == 1:
            return self.isa.fma(stack, weights.view(F32), sums)
        if self.stacked == 2:
            return sums + self.isa.multiply_pairs(stack.view(I16), weights.view(I16))
        assert self.isa.lane_dot
        return self.isa.lane_dot.multiply_add(sums, stack, weights.view(I32))


def line_pairs_step(
    isa: Isa, images: View, window: Window, padding: Ref, weights: Ref, stacked: int, pixels: Span,
    output: OutputStage, threads: int,
) -> Step:  # fmt: skip
    """`pixels` are whole lines."""
    geometry, channels, stage = window.over(images), images.shape[-1], RegisterStage.of(output)
    width, taps = geometry.x.out_size, window.y.taps * window.x.taps
    lines = pixels.length // width
    work = (width + _START_PIXELS) * round_up(channels, isa.lanes) * (taps + 5)
    task_lines = round_up(task_size(lines, work, 32, threads), 2)
    sums_bytes = 0 if stage else 2 * width * _BLOCK_VECTORS * isa.lanes * I32.size
    _, sums_at, end = scratch_offsets([isa.lanes * F32.size, sums_bytes])
    evaluator = Evaluator(Ref(), output.layout) if stage else output.evaluator
    arguments = _Arguments(pixels, images.ref, geometry, padding, weights, channels, task_lines, sums_at, evaluator)
    kernel = DepthwiseLinePairs(
        isa, Type.of(images.dtype), stacked, window.taps, (window.y.stride, window.x.stride), stage
    )
    return Step(kernel, arguments, ceil_div(lines, task_lines), end, pixels.length * channels * taps)

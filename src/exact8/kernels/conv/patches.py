"""The patch under each output pixel as a row of a matrix: copied, or listed where it lies."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import I64, Pointer, Value, Var, loop, repeat, when, while_
from exact8.numerics import Span, ceil_div
from exact8.runtime import CACHE_LINE, Ref, read
from exact8.sizes import is_open, maximum, same

from ..base import IsaKernel
from ..moves.copies import copy_bytes, copy_into_filling, fill_bytes
from .window import Geometry, Run, Slide, is_all_inside, is_inside, runs, tap_bytes

# Starting a segment costs about as much as multiplying this many bytes of it.
_MIN_SEGMENT_BYTES = 8


class Patches(NamedTuple):
    geometry: Geometry
    tap_bytes: int
    """How much to take from each pixel."""
    line_bytes: int
    """In a row, the distance between the window's lines. The weights of any gap are zero."""
    padding: Ref
    """The byte that stands for zero."""


@dataclass(frozen=True)
class CopyPatches(IsaKernel):
    """Writes one row for each output pixel, holding its taps in order."""

    flip: bool
    """Turn signed codes into unsigned or back, which moves them by 128."""

    def emit(
        self, arguments: Pointer, buffers: Pointer, images: Pointer, first: Value, count: Value,
        rows: Pointer, pitch: Value,
    ) -> None:  # fmt: skip
        patches = read(Patches, arguments, buffers)
        y_axis, x_axis, size = patches.geometry.y, patches.geometry.x, patches.tap_bytes
        padding = patches.padding.load() ^ (0x80 if self.flip else 0)
        taps_adjoin = (x_axis.dilation == 1) & (x_axis.stride_bytes == size)
        pitches = pitch, x_axis.stride * x_axis.stride_bytes
        for run in runs(patches.geometry, images, first, count, in_padded_lines=True):
            # A piece that is partly padding is filled and then overwritten, which is worth it for small pixels.
            in_one_piece = taps_adjoin & (is_all_inside(x_axis, run.left) | (size < CACHE_LINE))
            piece_taps = jit.select(in_one_piece, x_axis.taps, 1)
            for x_tap in loop(0, x_axis.taps, piece_taps):
                left = run.left + x_tap * x_axis.dilation
                skipped = jit.maximum(-left, 0)
                present = jit.minimum(x_axis.size - left, piece_taps) - skipped
                for y_tap in loop(0, y_axis.taps):
                    source = run.corner + (y_tap * tap_bytes(y_axis) + (x_tap + skipped) * tap_bytes(x_axis))
                    piece = rows + (run.pixel * pitch + y_tap * patches.line_bytes + x_tap * size)
                    taps = jit.select(is_inside(y_axis, run.top, y_tap), present, 0)
                    with when(taps < piece_taps):
                        fill_bytes(self.isa, piece, piece_taps * size, padding, rows=run.length, pitch=pitch)
                    with when(taps > 0):
                        out = piece + skipped * size
                        copy_bytes(self.isa, out, taps * size, source, self.flip, rows=run.length, pitches=pitches)


class Segments(NamedTuple):
    """How a patch divides into contiguous parts: its lines, or its taps."""

    patches: Patches
    lines: Geometry
    """Each of its `runs` is the rest of a line."""
    inside: Span
    """The pixels of a line whose segments reach no padding at either side, even where they read past their taps."""
    across: int
    taps: int
    size: int
    """In bytes."""

    @staticmethod
    def of(patches: Patches, multiple: int) -> Segments | None:
        """None unless they can each be a multiple of so many bytes."""
        (image_bytes, y, x), size = patches.geometry, patches.tap_bytes
        if is_open(size, x.stride_bytes):
            return None
        adjoin, is_one_line = x.taps == 1 or (x.dilation == 1 and x.stride_bytes == size), same(y.taps, 1)
        across, taps = (1, x.taps) if adjoin else (x.taps, 1)
        taken = taps * size
        if adjoin:
            size = ceil_div(patches.line_bytes, multiple) * multiple if is_one_line else patches.line_bytes
        is_regular = adjoin or patches.line_bytes == across * size
        if size % multiple or size < _MIN_SEGMENT_BYTES or not is_regular or (size > taken and x.stride_bytes < 1):
            return None
        overrun = ceil_div(size - taken, x.stride_bytes) if size > taken else 0
        start, room = ceil_div(x.padding, x.stride), x.size - overrun + x.padding - (x.taps - 1) * x.dilation
        inside = Span(start, maximum(ceil_div(maximum(room, 0), x.stride), start))
        lines = Geometry(image_bytes, y, Slide().over(x.out_size, x.stride * x.stride_bytes))
        return Segments(patches, lines, inside, across, taps, size)


@dataclass(frozen=True)
class ListPatches(IsaKernel):
    """Fills a table [segment][pixel] of addresses. Only a segment that reaches the padding is copied, to `rows`."""

    def emit(
        self, arguments: Pointer, buffers: Pointer, images: Pointer, first: Value, count: Value,
        rows: Pointer, table: Pointer, table_pitch: Value,
    ) -> None:  # fmt: skip
        segments = read(Segments, arguments, buffers)
        y_axis, x_axis = segments.patches.geometry.y, segments.patches.geometry.x
        padding, step, copied = segments.patches.padding.load(), segments.lines.x.stride_bytes, Var(0)

        def copy_borders(line: Run, first_left: Value, source: Pointer, addresses: Pointer) -> None:
            for pixel in _outside(segments.inside, line):
                left, index, copy = pixel * x_axis.stride + first_left, pixel - line.left, rows + copied
                with when((segments.across == 1) | ~is_inside(x_axis, left, 0)):
                    start = jit.maximum(-left, 0) * segments.patches.tap_bytes
                    end = jit.minimum(x_axis.size - left, segments.taps) * segments.patches.tap_bytes
                    copy_into_filling(self.isa, copy, segments.size, source + index * step, (start, end), padding)
                    (addresses + index).store_pointer(copy)
                    copied.set(copied + segments.size)

        for line in runs(segments.lines, images, first, count, in_padded_lines=True):
            for x in repeat(0, segments.across):
                first_left = x * x_axis.dilation - x_axis.padding
                for y in repeat(0, y_axis.taps):
                    source = line.corner + (y * tap_bytes(y_axis) + first_left * x_axis.stride_bytes)
                    addresses = table.view(I64) + ((y * segments.across + x) * table_pitch + line.pixel)
                    has_line = is_inside(y_axis, line.top, y)
                    with when(~has_line):
                        fill_bytes(self.isa, rows + copied, segments.size, padding)
                        list_rows(self.isa, addresses, rows + copied, jit.constant(I64, 0), line.length)
                        copied += segments.size
                    with when(has_line):
                        list_rows(self.isa, addresses, source, step, line.length)
                        copy_borders(line, first_left, source, addresses)


def _outside(inside: Any, line: Run) -> Iterator[Value]:
    """In a kernel, loops over the places of a line's pixels, and skips the span."""
    pixel = Var(jit.select(line.left >= inside.start, jit.maximum(line.left, inside.stop), line.left))
    for _ in while_(lambda: pixel < line.left + line.length):
        yield pixel.get()
        pixel.set(jit.select(pixel + 1 == inside.start, inside.stop, pixel + 1))


def list_rows(isa: Isa, table: Pointer, first: Pointer, pitch: Value, count: Value) -> None:
    """Writes the addresses of evenly spaced rows, and up to `isa.lanes` more."""
    lanes = isa.lanes // 2
    addresses = Var(jit.constant(I64.x(lanes), range(lanes)) * pitch + first.as_integer())
    for row in loop(0, count, lanes):
        (table + row).store(addresses)
        addresses += pitch * lanes

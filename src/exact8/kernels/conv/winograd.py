"""Winograd's F(4 x 4, 3 x 3) in integers: a quarter of the multiplies, and the same sums.

A 6 x 6 patch and the filter are each transformed to 36 int16, multiplied, summed over channels, and
transformed back to 4 x 4 results. The transforms are scaled to whole numbers, so the results come
out 576 times too large, modulo 2^32. Multiplying by the inverse of 9 leaves 64 times the sum, which is
exact if the sum is under 2^25. Packing proves that from each filter's weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from exact8 import jit
from exact8.isa import Dot, Isa
from exact8.jit import I8, I16, I32, I64, U8, Pointer, Type, Value, Var, loop, when, while_
from exact8.numerics import Array, DType, Shape, Span, ceil_div, round_up
from exact8.runtime import CACHE_LINE, Program, Ref, Step, read, weight_memory
from exact8.sizes import minimum, one_if_at_least, same

from ..base import IsaKernel, scratch_offsets, task_size
from ..formula.elementwise import Evaluator, OutputStage, Tile, evaluate
from ..matmul.multipliers import integer_multipliers
from ..matmul.panels import Pack
from ..matmul.product import CentredWeights
from ..matmul.tiles import multiply_panel
from ..moves.copies import fill_bytes
from ..view import View
from .window import Geometry, Window, is_inside

_SIDE, _PATCH = 4, 6
_POINTS = _PATCH * _PATCH
_INVERSE_OF_9, _SHIFT = pow(9, -1, 1 << 32), 6
_MAX_SUM = (1 << 31 - _SHIFT) - 1

# Transformed filters take 8 times the memory, so they exist only for a slice of the input channels at a time.
_MIN_SLICE, _SLICE_VECTORS = 64, 8
# Each block of tiles transforms the filters again, and its own transformed patches stay in cache.
_BLOCK_BYTES, _MIN_BLOCK_TILES, _MAX_BLOCK_TILES = 768 << 10, 24, 66
# In the unit of `Dot.cost`: making 32 bytes of transformed filters.
_FILTER_COST = 2.5


def _filter(g: Sequence[Value]) -> list[Value]:
    """The usual rows, times 4, -6, -6, 24, 24 and 1. No result exceeds 7 times the largest input."""
    ends, weighted = g[0] + g[2], g[0] + (g[2] << 2)
    return [g[0], ends + g[1], ends - g[1], weighted + (g[1] << 1), weighted - (g[1] << 1), g[2]]


def _patch(d: Sequence[Value]) -> list[Value]:
    """No result exceeds 10 times the largest input, so two passes over codes fit int16."""
    near, far = d[4] - d[2], (d[3] - d[1]) << 1
    even, odd = d[4] - (d[2] << 2), d[3] - (d[1] << 2)
    return [((d[0] - d[2]) << 2) + near, even + odd, even - odd, near + far, near - far, (d[5] - d[3]) - (far << 1)]


def _results(m: Sequence[Value]) -> list[Value]:
    """Brings the factors in `_filter` up to 24 each."""
    a, b, c, d = (m[1] + m[2]) << 2, (m[1] - m[2]) << 2, m[3] + m[4], m[3] - m[4]
    return [m[0] * 6 - a + c, (d << 1) - b, (c << 2) - a, ((d + m[5] * 3) << 3) - b]


def _tile_count(pixels: Shape) -> int:
    return pixels[0] * math.prod(ceil_div(size, _SIDE) for size in pixels[1:])


def pays(isa: Isa, weights: Shape, window: Window, pixels: Shape) -> bool:
    dot, (*_, inputs, outputs) = isa.word_dot, weights
    least_inputs = isa.lanes * (3 if isa.lanes >= 16 else 2)
    if not dot or any(slide[:3] != (3, 1, 1) for slide in window) or inputs < least_inputs:
        return False
    tiles, weight_bytes = _tile_count(pixels), _POINTS * inputs * round_up(outputs, dot.channels) * I16.size
    filters = ceil_div(tiles, _MIN_BLOCK_TILES) * _FILTER_COST
    products = max(tiles, dot.lanes // 2) * dot.cost / 2  # With fewer tiles, wide vectors wait for the filters.
    ours = weight_bytes / 32 * (products + filters) + tiles * (inputs + outputs) * _tile_cost(dot)
    direct = min(multiplier.typical_cost for multiplier in integer_multipliers(isa))
    return ours < math.prod(pixels) * math.prod(weights) / 32 * direct


def _tile_cost(dot: Dot) -> int:
    """Of the transforms for each channel of a tile. Wider vectors shorten the unit of cost, but hardly their stores."""
    return dot.lanes


class _Scratch(NamedTuple):
    pixels: int
    padding: int
    halfway: int
    patches: int
    filters: int
    products: int
    sums: int


class _Arguments(NamedTuple):
    images: Ref
    geometry: Geometry
    padding: Ref
    inputs: int
    depth: int
    outputs: int
    weights: Ref
    zero_points: Ref
    tiles_down: int
    tiles_across: int
    first_tile: int
    end_tile: int
    first_pixel: int
    end_pixel: int
    block_tiles: int
    task_columns: int
    column_tasks: int
    scratch: _Scratch
    output: Evaluator


@dataclass(frozen=True, eq=False)
class WinogradWeights(CentredWeights):
    """`packed` is uint8 [panel][tap][input channel / 2][channel][2].

    The input channels that do not fill a vector are the first ones, and come last, so no load passes a pixel.
    """

    dot: Dot
    zero_points: Array
    """int16 [panel][channel][2]."""

    @staticmethod
    def pack(isa: Isa, weights: Array, zero_point: Array, input_dtype: DType) -> WinogradWeights | None:
        """None if there are too few input channels, or if some input could take a sum past the bound."""
        dot, (*_, inputs, outputs) = isa.word_dot, weights.shape
        assert dot
        if inputs < 2 * isa.lanes:
            return None
        depth, columns = round_up(inputs, dot.depth), round_up(outputs, dot.channels)
        filters = weights.transpose(3, 0, 1, 2)
        if rest := inputs % (2 * isa.lanes):
            zeros = np.broadcast_to(zero_point.reshape(-1, 1, 1, 1), (outputs, 3, 3, depth - inputs))
            filters = np.concatenate([filters[..., rest:], filters[..., :rest], zeros.astype(weights.dtype)], -1)
        packed, found = weight_memory(9 * depth * columns), np.zeros((2, columns), np.int32)
        kernel = Pack(
            isa, I8, dot.group, dot.channels, weights.dtype == np.uint8, to_unsigned=True, sums_negatives=True
        )
        matrix = View.of(filters.reshape(outputs, 9 * depth).T)
        step = kernel.step(matrix, (9 * depth, columns), dot.channels, Ref.to(packed), Ref.to(found), 1)
        Program([step], 0, 1).bind().run()

        zero_points = np.full(columns, 128, np.int16)
        zero_points[:outputs] = zero_point - Type.of(weights.dtype).limits[0]
        shifts = 9 * depth * (128 - zero_points[:outputs].astype(np.int64))
        sums, negative = found[0, :outputs] + shifts, -found[1, :outputs] - np.minimum(shifts, 0)
        positive, (low, high) = sums + negative, Type.of(input_dtype).limits
        if max((positive * high - negative * low).max(), (negative * high - positive * low).max()) > _MAX_SUM:
            return None
        return WinogradWeights(packed.reshape(columns // dot.channels, -1), sums, dot, zero_points.repeat(2))

    def __str__(self) -> str:
        return "Winograd in int16"

    def step(
        self, isa: Isa, images: View, window: Window, padding: Ref, pixels: Span, output: OutputStage, threads: int
    ) -> Step:
        geometry, width, inputs = window.over(images), self.dot.channels, images.shape[-1]
        height, line = geometry.y.out_size, geometry.x.out_size
        down, across = ceil_div(height, _SIDE), ceil_div(line, _SIDE)
        tiles = Span(0, images.shape[0] * down * across)
        if not (same(pixels.start, 0) and same(pixels.stop, images.shape[0] * height * line)):
            first, last = (divmod(pixel // line, height) for pixel in (pixels.start, pixels.stop - 1))
            bands = first[0] * down + first[1] // _SIDE, last[0] * down + last[1] // _SIDE + 1
            tiles = Span(bands[0] * across, bands[1] * across)
        depth = round_up(inputs, self.dot.depth)
        slice_depth = _MIN_SLICE if depth <= _MIN_SLICE else max(_MIN_SLICE, _SLICE_VECTORS * self.dot.lanes)
        last_vectors = ceil_div(len(self.sums) - (len(self.packed) - 1) * width, self.dot.lanes)
        kernel = Winograd(isa, self.dot, Type.of(images.dtype), slice_depth, last_vectors)
        tile_bytes = _POINTS * round_up(depth, slice_depth) * I16.size
        most = min(_MAX_BLOCK_TILES, max(_MIN_BLOCK_TILES, _BLOCK_BYTES // tile_bytes))
        blocks = ceil_div(tiles.length, most)
        # Threads repeat the cheaper transform.
        splits_tiles = one_if_at_least(tiles.length * _tile_cost(self.dot), int(len(self.sums) * _FILTER_COST * 2) + 1)
        blocks = round_up(blocks, 1 + (threads - 1) * splits_tiles)
        block_tiles = minimum(tiles.length, round_up(ceil_div(tiles.length, blocks), 2))
        blocks, panels = ceil_div(tiles.length, block_tiles), len(self.packed)
        task_panels = minimum(panels, task_size(blocks * panels, _POINTS * block_tiles * depth * width, 25, threads))
        column_tasks = ceil_div(panels, task_panels)

        sizes = _Scratch(
            pixels=_POINTS * I64.size,
            padding=inputs,
            halfway=_POINTS * isa.lanes * I32.size,
            patches=(block_tiles + 1) * tile_bytes,
            filters=_POINTS * kernel.filter_stride * I16.size,
            products=_POINTS * (block_tiles // 2 * 2 + 1) * width * I32.size,
            sums=_SIDE * _SIDE * block_tiles * width * I32.size,
        )
        *offsets, scratch_bytes = scratch_offsets(sizes)
        arguments = _Arguments(
            images.ref, geometry, padding, inputs, depth, len(self.sums), Ref.to(self.packed), Ref.to(self.zero_points),
            down, across, tiles.start, tiles.stop, pixels.start, pixels.stop, block_tiles,
            ceil_div(panels, column_tasks) * width, column_tasks, _Scratch(*offsets), output.evaluator,
        )  # fmt: skip
        products = 2 * tiles.length * (self.packed.size // 9) * _POINTS  # One in int16 takes the place of two in int8.
        return Step(kernel, arguments, blocks * column_tasks, scratch_bytes, products, self.nbytes)


@dataclass(frozen=True)
class Winograd(IsaKernel):
    """A task takes a block of tiles and some panels. The 36 points lie an odd number of cache lines apart."""

    dot: Dot
    codes: Type
    slice_depth: int
    last_vectors: int
    """Those of the last panel that have channels."""

    @property
    def filter_stride(self) -> int:
        return self.slice_depth * self.dot.channels + CACHE_LINE // I16.size

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args, width = read(_Arguments, arguments, buffers), self.dot.channels
        block = task // args.column_tasks
        first = args.first_tile + block * args.block_tiles
        tiles = jit.minimum(args.block_tiles, args.end_tile - first)
        patches, patch_stride = (
            (scratch + args.scratch.patches).view(I16),
            args.block_tiles * self.slice_depth + CACHE_LINE // I16.size,
        )
        products, product_stride = (scratch + args.scratch.products).view(I32), (args.block_tiles | 1) * width

        with when(scratch.view(I64).load() != block):
            scratch.view(I64).store(block)
            fill_bytes(self.isa, scratch + args.scratch.padding, args.inputs, args.padding.load())
            for tile in loop(0, tiles):
                self._transform_patch(args, first + tile, scratch, patches + tile * self.slice_depth, patch_stride)

        filters, sums = (scratch + args.scratch.filters).view(I16), (scratch + args.scratch.sums).view(I32)
        tap_pitch, share = args.depth * width, 9 * self.slice_depth * width // _POINTS
        first_column = task % args.column_tasks * args.task_columns
        for column in loop(first_column, jit.minimum(args.outputs, first_column + args.task_columns), width):
            is_whole = (column + width <= args.outputs) | (self.last_vectors == self.dot.vectors)
            channels = jit.select(is_whole, width, self.last_vectors * self.dot.lanes)
            for k in loop(0, args.depth, self.slice_depth):
                depth = jit.minimum(self.slice_depth, args.depth - k)
                taps = args.weights + (9 * column * args.depth + k * width)
                next_taps = taps + (depth * width + jit.select(k + depth < args.depth, 0, 8 * tap_pitch))
                self._transform_filters(
                    taps, tap_pitch, args.zero_points.view(I16) + 2 * column, depth, channels, filters
                )
                for point in loop(0, _POINTS):
                    rows, out = (
                        (patches + (k // self.slice_depth * _POINTS + point) * patch_stride).view(U8),
                        products + point * product_stride,
                    )
                    for line in range(0, share, CACHE_LINE):  # Each point fetches its share of the next slice.
                        (next_taps + (point % 9 * tap_pitch + point // 9 * share + line)).prefetch()
                    panel = filters + point * self.filter_stride
                    operands = rows, self.slice_depth * I16.size, tiles, panel, depth, out, width, k > 0
                    for vectors in {self.last_vectors, self.dot.vectors}:
                        with when(channels == vectors * self.dot.lanes):
                            multiply_panel(self.dot, *operands, vectors)
            done = Var(0)
            for _ in while_(lambda: done < tiles):
                count = jit.minimum(tiles - done, args.tiles_across - (first + done) % args.tiles_across)
                self._transform_results(
                    products + done * width, product_stride, count, channels, sums, scratch + args.scratch.halfway
                )
                self._finish(args, buffers, first + done, count, column, sums)
                done += count

    def _transform_filters(
        self, taps: Pointer, pitch: Value, zero_points: Pointer, depth: Value, channels: Value, out: Pointer
    ) -> None:
        pair, lanes = 2 * self.dot.channels, 2 * self.isa.lanes
        for start in loop(0, depth * self.dot.channels, pair):
            for lane in loop(0, 2 * channels, lanes):
                zero_point, source = (zero_points + lane).load(lanes), taps + (start + lane)
                square = [(source + tap * pitch).load(lanes).to(I16) - zero_point for tap in range(9)]
                for row, line in enumerate(zip(*(_filter(square[column::3]) for column in range(3)), strict=True)):
                    for column, value in enumerate(_filter(line)):
                        (out + (start + lane) + (row * _PATCH + column) * self.filter_stride).store(value)

    def _transform_patch(self, args: Any, tile: Value, scratch: Pointer, out: Pointer, stride: Value) -> None:
        y_axis, x_axis, lanes = args.geometry.y, args.geometry.x, 2 * self.isa.lanes
        image, y, x = _corner(args, tile)
        top, left, pixels = y - y_axis.padding, x - x_axis.padding, (scratch + args.scratch.pixels).view(I64)
        for row in loop(0, _PATCH):
            line = args.images + (image * args.geometry.image_bytes + (top + row) * y_axis.stride_bytes)
            for column in range(_PATCH):
                inside = is_inside(y_axis, top, row) & is_inside(x_axis, left, column)
                pixel = (scratch + args.scratch.padding).unless(inside, line + (left + column) * x_axis.stride_bytes)
                (pixels + (row * _PATCH + column)).store_pointer(pixel)
        for k in loop(0, args.inputs, lanes):
            channel = jit.select(k + lanes <= args.inputs, k + args.inputs % lanes, 0)
            first = out + (k // self.slice_depth * _POINTS * stride + k % self.slice_depth)
            _both_ways(
                _patch, I16.x(lanes), _PATCH,
                lambda point: ((pixels + point).load_pointer(self.codes) + channel).load(lanes).to(I16),
                lambda row, column, value: (first + (row * _PATCH + column) * stride).store(value),
                scratch + args.scratch.halfway,
            )  # fmt: skip

    def _transform_results(
        self, products: Pointer, stride: Value, tiles: Value, channels: Value, sums: Pointer, halfway: Pointer
    ) -> None:
        """For tiles side by side. `sums` is [4 lines][4 pixels of each tile][channels]."""
        width, lanes = self.dot.channels, self.isa.lanes
        for tile in loop(0, tiles):
            for channel in loop(0, channels, lanes):
                source, out = products + (tile * width + channel), sums + (tile * _SIDE * width + channel)
                _both_ways(
                    _results, I32.x(lanes), _SIDE,
                    lambda point: (source + point * stride).load(lanes),
                    lambda y, x, value: (out + (y * tiles * _SIDE + x) * width).store(value * _INVERSE_OF_9 >> _SHIFT),
                    halfway,
                )  # fmt: skip

    def _finish(self, args: Any, buffers: Pointer, tile: Value, tiles: Value, column: Value, sums: Pointer) -> None:
        (image, y, x), width = _corner(args, tile), self.dot.channels
        height, line = args.geometry.y.out_size, args.geometry.x.out_size
        for row in loop(0, jit.minimum(_SIDE, height - y)):
            pixel = (image * height + y + row) * line + x
            start = jit.maximum(pixel, args.first_pixel)
            end = jit.minimum(pixel + jit.minimum(tiles * _SIDE, line - x), args.end_pixel)
            part = Tile(start, end - start, column, jit.minimum(width, args.outputs - column))
            evaluate(args.output, buffers, part, sums + (row * tiles * _SIDE + start - pixel) * width, width, sums)


def _corner(args: Any, tile: Value) -> tuple[Value, Value, Value]:
    """The image, line and column of a tile's first result."""
    band = tile // args.tiles_across
    return band // args.tiles_down, band % args.tiles_down * _SIDE, tile % args.tiles_across * _SIDE


def _both_ways(
    transform: Callable[[Sequence[Value]], list[Value]], vector: Type, side: int, load: Callable[[Value], Value],
    store: Callable[[Value, int, Value], None], halfway: Pointer,
) -> None:  # fmt: skip
    """Transform the columns of a 6 x 6 square of vectors, and then the rows of that."""
    halfway = halfway.view(vector.element)
    for column in loop(0, _PATCH):
        for row, value in enumerate(transform([load(column + row * _PATCH) for row in range(_PATCH)])):
            (halfway + (column + row * _PATCH) * vector.lanes).store(value)
    for line in loop(0, side):
        values = [(halfway + (line * _PATCH + index) * vector.lanes).load(vector.lanes) for index in range(_PATCH)]
        for index, value in enumerate(transform(values)):
            store(line, index, value)

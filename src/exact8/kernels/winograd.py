"""Winograd's F(4 x 4, 3 x 3) in integers: a quarter of the multiplies, and the same sums.

A 6 x 6 patch and the filter are each transformed to 36 int16, multiplied, summed over channels, and
transformed back to 4 x 4 results. The filter's transform is scaled to whole numbers, so the results come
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
from exact8.jit import BOOL, I16, I32, I64, Pointer, Type, Value, Var, loop, when, while_
from exact8.numerics import Array, DType, Shape, ceil_div, round_up
from exact8.runtime import CACHE_LINE, SCRATCH_HEADER, Ref, Step, read, weight_memory

from .base import IsaKernel, task_size
from .elementwise import Evaluator, Tile, evaluate
from .formula import Term
from .moves import fill_bytes
from .product import Integers, less_zero_point
from .tiles import multiply_panel
from .view import View
from .window import Geometry, Window, is_inside

_SIDE, _PATCH = 4, 6
_POINTS = _PATCH * _PATCH
# 24 times the usual matrix, but 6 times in the last row, so that it stays in int16. `_results` restores the 4.
_FILTER_TRANSFORM = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]], np.int32)
_INVERSE_OF_9, _SHIFT = pow(9, -1, 1 << 32), 6
_MAX_SUM = (1 << 31 - _SHIFT) - 1

# The transformed weights take 8 times the memory. Past this size, that needs this many tiles to read them for.
_SMALL_BYTES, _MANY_TILES = 3 << 19, 48
# The transformed patches of a block stay in the second-level cache.
_BLOCK_BYTES, _MAX_BLOCK_TILES = 192 << 10, 24
# In the unit of `Dot.cost`: the transforms for each channel of a tile, and to read 32 bytes of weights.
_TRANSFORM_COST, _READ_COST = 8, 2.5


def _patch(d: Sequence[Value]) -> list[Value]:
    """No result exceeds 10 times the largest input, so two passes over codes fit int16."""
    near, far = d[4] - d[2], (d[3] - d[1]) << 1
    even, odd = d[4] - (d[2] << 2), d[3] - (d[1] << 2)
    return [((d[0] - d[2]) << 2) + near, even + odd, even - odd, near + far, near - far, (d[5] - d[3]) - (far << 1)]


def _results(m: Sequence[Value]) -> list[Value]:
    a, b, c, d = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [m[0] + a + c, b + (d << 1), a + (c << 2), b + (d << 3) + (m[5] << 2)]


def _tile_count(pixels: Shape) -> int:
    return pixels[0] * math.prod(ceil_div(size, _SIDE) for size in pixels[1:])


def pays(isa: Isa, weights: Shape, window: Window, pixels: Shape) -> bool:
    dot, (*_, inputs, outputs) = isa.word_dot, weights
    if not dot or (window.taps, window.strides, window.dilations) != ((3, 3), (1, 1), (1, 1)) or inputs < 2 * isa.lanes:
        return False
    tiles, weight_bytes = _tile_count(pixels), _POINTS * inputs * round_up(outputs, dot.channels) * I16.size
    ours = weight_bytes / 32 * max(tiles * dot.cost / 2, _READ_COST) + tiles * (inputs + outputs) * _TRANSFORM_COST
    direct = math.prod(pixels) * math.prod(weights) / 32 * min(each.cost for each in isa.dots)
    return ours < direct and (weight_bytes <= _SMALL_BYTES or tiles >= _MANY_TILES)


class _Arguments(NamedTuple):
    images: Ref
    geometry: Geometry
    padding: Ref
    inputs: int
    depth: int
    outputs: int
    weights: Ref
    tiles_down: int
    tiles_across: int
    first_tile: int
    end_tile: int
    first_pixel: int
    end_pixel: int
    block_tiles: int
    task_columns: int
    column_tasks: int
    pitch: int
    padding_at: int
    patches_at: int
    products_at: int
    sums_at: int
    output: Evaluator


@dataclass(frozen=True, eq=False)
class WinogradWeights:
    dot: Dot
    packed: Array
    """int16 [panel][point][input channel / 2][channel][2], less the zero point."""
    sums: Array

    @staticmethod
    def pack(isa: Isa, weights: Array, zero_point: Array, input_dtype: DType) -> WinogradWeights | None:
        """None if some input could take a sum past the bound, or a transformed weight leaves int16."""
        dot, (*_, inputs, outputs) = isa.word_dot, weights.shape
        assert dot
        taps = (weights.astype(np.int32) - zero_point.astype(np.int32)).reshape(9, inputs, outputs)
        positive, negative = (np.maximum(sign * taps, 0).sum((0, 1), np.int64) for sign in (1, -1))
        low, high = Type.of(input_dtype).limits
        if max((positive * high - negative * low).max(), (negative * high - positive * low).max()) > _MAX_SUM:
            return None
        depth, columns = round_up(inputs, dot.group), round_up(outputs, dot.channels)
        packed = weight_memory(_POINTS * depth * columns * I16.size).view(np.int16)
        packed = packed.reshape(-1, _POINTS, depth // 2, dot.channels, 2)
        padded = np.pad(taps, ((0, 0), (0, depth - inputs), (0, columns - outputs)))
        for point, factors in enumerate(np.kron(_FILTER_TRANSFORM, _FILTER_TRANSFORM)):
            values = sum(int(factor) * tap for factor, tap in zip(factors, padded, strict=True) if factor)
            if np.abs(values).max() > I16.limits[1]:
                return None
            packed[:, point] = np.reshape(values, (depth // 2, 2, -1, dot.channels)).transpose(2, 0, 3, 1)
        return WinogradWeights(dot, packed, positive - negative)

    def __str__(self) -> str:
        return "Winograd in int16"

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes + self.sums.nbytes

    def exact_sums(self, input_zero_point: Integers, bias: Array | int = 0) -> Term:
        return less_zero_point(bias, input_zero_point, self.sums)

    def step(
        self, isa: Isa, images: View, window: Window, padding: Ref, pixels: range, output: Evaluator, threads: int
    ) -> Step:
        geometry, width, inputs = window.over(images), self.dot.channels, images.shape[-1]
        height, line = geometry.y.out_size, geometry.x.out_size
        down, across = ceil_div(height, _SIDE), ceil_div(line, _SIDE)
        first, last = (divmod(pixel // line, height) for pixel in (pixels[0], pixels[-1]))
        tiles = range((first[0] * down + first[1] // _SIDE) * across, (last[0] * down + last[1] // _SIDE + 1) * across)

        depth = round_up(inputs, self.dot.group)
        pitch = round_up(depth * I16.size, CACHE_LINE // 2)
        most = min(_MAX_BLOCK_TILES, max(2 * self.dot.rows, _BLOCK_BYTES // (_POINTS * pitch)))
        blocks = ceil_div(len(tiles), most)
        blocks = round_up(blocks, threads) if blocks > 1 else 1
        block_tiles = min(len(tiles), round_up(ceil_div(len(tiles), blocks), 2))
        blocks, panels = ceil_div(len(tiles), block_tiles), len(self.packed)
        task_panels = min(panels, task_size(blocks * panels, _POINTS * block_tiles * depth * width / 25, threads))
        column_tasks = ceil_div(panels, task_panels)

        padding_at = SCRATCH_HEADER + round_up(_POINTS * I64.size, CACHE_LINE)
        patches_at = padding_at + round_up(inputs, CACHE_LINE)
        products_at = patches_at + round_up(_POINTS * (block_tiles * pitch | CACHE_LINE), CACHE_LINE)
        sums_at = products_at + _POINTS * (block_tiles | 1) * width * I32.size
        arguments = _Arguments(
            images.ref, geometry, padding, inputs, depth, len(self.sums), Ref.to(self.packed), down, across,
            tiles.start, tiles.stop, pixels.start, pixels.stop, block_tiles, ceil_div(panels, column_tasks) * width,
            column_tasks, pitch, padding_at, patches_at, products_at, sums_at, output,
        )  # fmt: skip
        scratch_bytes = sums_at + _SIDE * _SIDE * block_tiles * width * I32.size
        products = 2 * len(tiles) * self.packed.size  # One in int16 takes the place of two in int8.
        kernel = Winograd(isa, self.dot, Type.of(images.dtype))
        return Step(kernel, arguments, blocks * column_tasks, scratch_bytes, products, self.nbytes)


@dataclass(frozen=True)
class Winograd(IsaKernel):
    """A task takes a block of tiles and some panels. The 36 points lie an odd number of cache lines apart."""

    dot: Dot
    codes: Type

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args, width = read(_Arguments, arguments, buffers), self.dot.channels
        block = task // args.column_tasks
        first = args.first_tile + block * args.block_tiles
        tiles = jit.minimum(args.block_tiles, args.end_tile - first)
        patches, patch_stride = scratch + args.patches_at, args.block_tiles * args.pitch | CACHE_LINE
        products, product_stride = (scratch + args.products_at).view(I32), (args.block_tiles | 1) * width

        with when(scratch.view(I64).load() != block):
            scratch.view(I64).store(block)
            fill_bytes(self.isa, scratch + args.padding_at, args.inputs, args.padding.load())
            for tile in loop(0, tiles):
                self._transform_patch(args, first + tile, scratch, patches + tile * args.pitch, patch_stride)

        first_column = task % args.column_tasks * args.task_columns
        for column in loop(first_column, jit.minimum(args.outputs, first_column + args.task_columns), width):
            for point in loop(0, _POINTS):
                panel = args.weights.view(I16) + (column * _POINTS + point * width) * args.depth
                rows, out = patches + point * patch_stride, products + point * product_stride
                multiply_panel(self.dot, rows, args.pitch, tiles, panel, args.depth, out, width, jit.constant(BOOL, 0))
            done = Var(0)
            for _ in while_(lambda: done < tiles):
                count = jit.minimum(tiles - done, args.tiles_across - (first + done) % args.tiles_across)
                sums = (scratch + args.sums_at).view(I32)
                self._transform_results(products + done * width, product_stride, count, sums)
                self._finish(args, buffers, first + done, count, column, sums)
                done += count

    def _transform_patch(self, args: Any, tile: Value, scratch: Pointer, out: Pointer, stride: Value) -> None:
        y_axis, x_axis, lanes = args.geometry.y, args.geometry.x, 2 * self.isa.lanes
        image, y, x = _corner(args, tile)
        top, left, pixels = y - y_axis.padding, x - x_axis.padding, (scratch + SCRATCH_HEADER).view(I64)
        for row in loop(0, _PATCH):
            line = args.images + (image * args.geometry.image_bytes + (top + row) * y_axis.stride_bytes)
            for column in range(_PATCH):
                inside = is_inside(y_axis, top, row) & is_inside(x_axis, left, column)
                pixel = (scratch + args.padding_at).unless(inside, line + (left + column) * x_axis.stride_bytes)
                (pixels + (row * _PATCH + column)).store_pointer(pixel)
        for unclipped in loop(0, args.inputs, lanes):
            channel = jit.minimum(unclipped, args.inputs - lanes)
            _both_ways(
                _patch, I16.x(lanes), _PATCH,
                lambda point: ((pixels + point).load_pointer(self.codes) + channel).load(lanes).to(I16),
                lambda row, column, value: ((out + (row * _PATCH + column) * stride).view(I16) + channel).store(value),
            )  # fmt: skip

    def _transform_results(self, products: Pointer, stride: Value, tiles: Value, sums: Pointer) -> None:
        """For tiles side by side. `sums` is [4 lines][4 pixels of each tile][channels]."""
        width, lanes = self.dot.channels, self.isa.lanes
        for tile in loop(0, tiles):
            for channel in loop(0, width, lanes):
                source, out = products + (tile * width + channel), sums + (tile * _SIDE * width + channel)
                _both_ways(
                    _results, I32.x(lanes), _SIDE,
                    lambda point: (source + point * stride).load(lanes),
                    lambda y, x, value: (out + (y * tiles * _SIDE + x) * width).store(value * _INVERSE_OF_9 >> _SHIFT),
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
    store: Callable[[Value, int, Value], None],
) -> None:  # fmt: skip
    """Transform the columns of a 6 x 6 square of vectors, and then the rows of that."""
    halfway = jit.stack(vector.element, side * _PATCH * vector.lanes)
    for column in loop(0, _PATCH):
        for row, value in enumerate(transform([load(column + row * _PATCH) for row in range(_PATCH)])):
            (halfway + (column + row * _PATCH) * vector.lanes).store(value)
    for line in loop(0, side):
        values = [(halfway + (line * _PATCH + index) * vector.lanes).load(vector.lanes) for index in range(_PATCH)]
        for index, value in enumerate(transform(values)):
            store(line, index, value)

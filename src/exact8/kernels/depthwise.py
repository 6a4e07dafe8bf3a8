"""Depthwise convolution: channels in the lanes, and two taps to a multiply."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import I16, I32, I64, Pointer, Type, Value, Var, loop, strips, when
from exact8.numerics import Array, ceil_div, round_up
from exact8.runtime import CACHE_LINE, SCRATCH_HEADER, Ref, Step, aligned_empty, read

from .base import IsaKernel, task_size
from .elementwise import Evaluator, Tile, evaluate
from .formula import ACCUMULATOR, Term
from .view import View
from .window import Geometry, Position, Window, is_all_inside, is_inside, positions

_TILE_SUMS = 4096


def _interleaved_order(channels: int) -> list[int]:
    """The channel of each pair in the two results of `jit.interleave`, for int16."""
    return sorted(range(channels), key=lambda channel: channel % 8 >= 4)


@dataclass(frozen=True, eq=False)
class DepthwiseWeights:
    """Weights less their zero point, as int16, in blocks of two vectors of channels.

    The last block ends with the last channel, overlapping its neighbour, so that no load passes a pixel.
    """

    packed: Array
    """[block][pair of taps][channel, in interleaved order][2]."""
    sources: Array | None
    """[block][channel]: the input channel to read, unless it is the output's own and a block fits."""
    sums: Array

    @staticmethod
    def pack(isa: Isa, weights: Array, zero_point: Array, input_channels: int) -> DepthwiseWeights:
        """`weights` is [taps, output channels]."""
        (taps, channels), width = weights.shape, 2 * isa.lanes
        centred = np.zeros((round_up(taps, 2), channels), np.int16)
        centred[:taps] = weights.astype(np.int16) - zero_point  # NumPy 1 would subtract a scalar in 8 bits.
        starts = np.minimum(np.arange(0, channels, width), max(channels - width, 0))
        members = np.minimum(starts[:, None] + np.arange(width), channels - 1)
        blocks = centred.reshape(-1, 2, channels)[:, :, members[:, _interleaved_order(width)]]
        packed = aligned_empty(blocks.size, np.int16)
        packed[:] = blocks.transpose(2, 0, 3, 1).ravel()
        is_direct = channels == input_channels and channels >= width
        sources = None if is_direct else (members // (channels // input_channels)).astype(np.int64)
        return DepthwiseWeights(packed, sources, centred.sum(0, np.int64))

    def __str__(self) -> str:
        return "depthwise int16 pairs"

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes + self.sums.nbytes

    def exact_sums(self, input_zero_point: Array, bias: Array | int = 0) -> Term:
        offsets: Array = bias - input_zero_point * self.sums
        return ACCUMULATOR + offsets


class _Arguments(NamedTuple):
    images: Ref
    geometry: Geometry
    input_channels: int
    padding: Ref
    tap_offsets: Ref
    taps: int
    """Rounded up to even. The extra tap repeats the first, with a weight of zero."""
    weights: Ref
    sources: Ref
    channels: int
    pitch: int
    first_pixel: int
    end_pixel: int
    task_pixels: int
    tile_pixels: int
    padding_at: int
    taps_at: int
    output: Evaluator


@dataclass(frozen=True)
class Depthwise(IsaKernel):
    codes: Type
    gathered: bool

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args = read(_Arguments, arguments, buffers)
        sums, taps = (scratch + SCRATCH_HEADER).view(I32), (scratch + args.taps_at).view(I64)
        padding_pixel, padding = scratch + args.padding_at, args.padding.load(1).splat(16)
        for offset in loop(0, args.input_channels, 16):
            (padding_pixel + offset).store(padding)

        start = args.first_pixel + task * args.task_pixels
        end = jit.minimum(args.end_pixel, start + args.task_pixels)
        for first in loop(start, end, args.tile_pixels):
            pixels = jit.minimum(args.tile_pixels, end - first)
            for position in positions(args.geometry, args.images, first, pixels):
                point_at_taps(args.geometry, position, args.tap_offsets.view(I64), args.taps, padding_pixel, taps)
                self._convolve_pixel(args, taps, sums + position.pixel * args.pitch)
            evaluate(args.output, buffers, Tile(first, pixels, 0, args.channels), sums, args.pitch, sums)

    def _convolve_pixel(self, args: Any, taps: Pointer, sums: Pointer) -> None:
        width = 2 * self.isa.lanes
        for first, count in strips(0, (args.pitch + (width - 1)) // width, (1,) if self.gathered else (2, 1)):
            blocks = [first + index for index in range(count)]
            channels = [jit.minimum(block * width, args.pitch - width) for block in blocks]
            totals = [[Var(jit.constant(I32.x(self.isa.lanes), 0)) for _ in range(2)] for _ in blocks]
            for tap in loop(0, args.taps, 2):
                pixels = [(taps + (tap + index)).load_pointer(self.codes) for index in range(2)]
                for block, channel, halves in zip(blocks, channels, totals, strict=True):
                    weights = args.weights.view(I16) + (block * args.taps + tap) * width
                    a, b = (self._load(pixel, channel, args.sources.view(I64) + block * width) for pixel in pixels)
                    for half, pairs in enumerate(jit.interleave(a, b)):
                        halves[half] += self.isa.multiply_pairs(pairs, (weights + half * width).load(width))
            for channel, (low, high) in zip(channels, totals, strict=True):
                (sums + channel).store(jit.shuffle(low, high, np.argsort(_interleaved_order(width)).tolist()))

    def _load(self, pixel: Pointer, channel: Value, sources: Pointer) -> Value:
        width = 2 * self.isa.lanes
        if self.gathered:
            return jit.concatenate([pixel[sources[lane]] for lane in range(width)]).to(I16)
        return (pixel + channel).load(width).to(I16)


def point_at_taps(
    geometry: Any, position: Position, offsets: Pointer, count: Value, padding: Pointer, taps: Pointer
) -> None:
    """Write the address of each tap's pixel, or `padding` for a tap outside the image."""
    for tap in loop(0, count, 2):
        for index in range(2):
            (taps + (tap + index)).store_pointer(position.corner + offsets[tap + index])
    with when(~(is_all_inside(geometry.y, position.top) & is_all_inside(geometry.x, position.left))):
        (taps + (count - 1)).store_pointer(padding)
        for y in loop(0, geometry.y.taps):
            for x in loop(0, geometry.x.taps):
                inside = is_inside(geometry.y, position.top, y) & is_inside(geometry.x, position.left, x)
                tap = y * geometry.x.taps + x
                (taps + tap).store_pointer(padding.unless(inside, position.corner + offsets[tap]))


def tap_offsets(geometry: Geometry) -> Array:
    """Each tap's distance in bytes from the window's corner, with a 0 to make their number even."""
    y, x = (
        np.arange(axis.taps, dtype=np.int64) * (axis.dilation * axis.stride_bytes) for axis in (geometry.y, geometry.x)
    )
    offsets = np.add.outer(y, x).ravel()
    return np.pad(offsets, (0, offsets.size % 2))


def depthwise_step(
    isa: Isa, images: View, window: Window, padding: Ref, weights: DepthwiseWeights, pixels: range,
    output: Evaluator, threads: int,
) -> Step:  # fmt: skip
    geometry, channels = window.over(images), weights.sums.size
    offsets, pitch = tap_offsets(geometry), max(channels, 2 * isa.lanes)
    tile_pixels = max(1, _TILE_SUMS // pitch)
    task_pixels = task_size(len(pixels), pitch * (offsets.size + 4) / 16, threads)
    padding_at = SCRATCH_HEADER + round_up(tile_pixels * pitch * I32.size, CACHE_LINE)
    taps_at = padding_at + round_up(images.shape[-1], CACHE_LINE)
    arguments = _Arguments(
        images=images.ref,
        geometry=geometry,
        input_channels=images.shape[-1],
        padding=padding,
        tap_offsets=Ref.to(offsets),
        taps=offsets.size,
        weights=Ref.to(weights.packed),
        sources=Ref() if weights.sources is None else Ref.to(weights.sources),
        channels=channels,
        pitch=pitch,
        first_pixel=pixels.start,
        end_pixel=pixels.stop,
        task_pixels=task_pixels,
        tile_pixels=tile_pixels,
        padding_at=padding_at,
        taps_at=taps_at,
        output=output,
    )
    kernel = Depthwise(isa, Type.of(images.dtype), gathered=weights.sources is not None)
    return Step(kernel, arguments, ceil_div(len(pixels), task_pixels), taps_at + offsets.nbytes)

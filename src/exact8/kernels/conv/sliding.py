"""The loop nest of window operators that keep channels apart: depthwise convolution and pooling."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from exact8 import jit
from exact8.jit import I64, Pointer, Type, Value, loop, when
from exact8.numerics import Span, ceil_div, round_up
from exact8.runtime import SCRATCH_HEADER, Ref, Step, read
from exact8.sizes import maximum

from ..base import IsaKernel, scratch_offsets, task_size
from ..formula.elementwise import Evaluator, OutputStage, Tile, evaluate
from ..view import View
from .window import Geometry, Run, Window, is_all_inside, is_inside, runs, tap_bytes

_TILE_SUMS = 4096
_FILL_LANES = 16
_NOTHING = Ref()


class _Arguments(NamedTuple):
    pixels: Span
    images: Ref
    geometry: Geometry
    input_channels: int
    padding: Ref
    taps: int
    weights: Ref
    sources: Ref
    channels: int
    pitch: int
    task_pixels: int
    tile_pixels: int
    padding_at: int
    taps_at: int
    tap_offsets_at: int
    output: Evaluator


@dataclass(frozen=True)
class Sliding(IsaKernel):
    element: Type

    @property
    @abstractmethod
    def sums(self) -> Type:
        """The type of the accumulators."""

    @abstractmethod
    def combine_taps(self, args: Any, taps: Pointer, sums: Pointer, pixels: Value) -> None:
        """Compute a run of pixels. `taps` holds each tap's address for the first, and a spare if they are odd."""

    def along_run(self, args: Any, sums: Pointer, pixels: Value) -> Iterator[tuple[Value, Pointer]]:
        """Loops over a run, with each pixel's distance in bytes from the first one's taps, and its sums."""
        step = args.geometry.x.stride * args.geometry.x.stride_bytes
        for pixel in loop(0, pixels):
            yield pixel * step, sums + pixel * args.pitch

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args = read(_Arguments, arguments, buffers)
        sums, taps = (scratch + SCRATCH_HEADER).view(self.sums), (scratch + args.taps_at).view(I64)
        padding_pixel, padding = (scratch + args.padding_at).view(self.element), args.padding.view(self.element).load()
        for channel in loop(0, args.input_channels, _FILL_LANES):
            (padding_pixel + channel).store(padding.splat(_FILL_LANES))

        tap_offsets = (scratch + args.tap_offsets_at).view(I64)
        _list_tap_offsets(args.geometry, args.taps, tap_offsets)
        start = args.pixels.start + task * args.task_pixels
        end = jit.minimum(args.pixels.stop, start + args.task_pixels)
        for first in loop(start, end, args.tile_pixels):
            pixels = jit.minimum(args.tile_pixels, end - first)
            for run in runs(args.geometry, args.images, first, pixels, in_padded_lines=False):
                _point_at_taps(args.geometry, run, tap_offsets, args.taps, padding_pixel, taps)
                self.combine_taps(args, taps, sums + run.pixel * args.pitch, run.length)
            evaluate(args.output, buffers, Tile(first, pixels, 0, args.channels), sums, args.pitch, sums)


def _point_at_taps(geometry: Any, run: Run, offsets: Pointer, count: Value, padding: Pointer, taps: Pointer) -> None:
    is_whole = is_all_inside(geometry.y, run.top) & is_all_inside(geometry.x, run.left)
    with when(is_whole):
        for tap in loop(0, count, 2):
            for index in range(2):
                (taps + (tap + index)).store_pointer(run.corner + offsets[tap + index])
    with when(~is_whole):
        (taps + count).store_pointer(padding)
        for y in loop(0, geometry.y.taps):
            for x in loop(0, geometry.x.taps):
                inside = is_inside(geometry.y, run.top, y) & is_inside(geometry.x, run.left, x)
                tap = y * geometry.x.taps + x
                (taps + tap).store_pointer(padding.unless(inside, run.corner + offsets[tap]))


def _list_tap_offsets(geometry: Any, count: Value, offsets: Pointer) -> None:
    """Each tap's distance in bytes from the window's corner, then a spare."""
    for y in loop(0, geometry.y.taps):
        for x in loop(0, geometry.x.taps):
            offsets[y * geometry.x.taps + x] = y * tap_bytes(geometry.y) + x * tap_bytes(geometry.x)
    offsets[count] = 0


def sliding_step(
    kernel: Sliding, images: View, window: Window, padding: Ref, channels: int, pixels: Span,
    output: OutputStage, threads: int, weights: Ref = _NOTHING, sources: Ref = _NOTHING,
) -> Step:  # fmt: skip
    """`images` is NHWC with contiguous channels. `padding` is the element that stands outside them."""
    geometry = window.over(images)
    taps, pitch = window.taps[0] * window.taps[1], maximum(channels, 2 * kernel.isa.lanes)
    tile_pixels = maximum(1, _TILE_SUMS // pitch)
    task_pixels = task_size(pixels.length, pitch * (taps + 5), 16, threads)
    padding_bytes = round_up(images.shape[-1], _FILL_LANES) * kernel.element.size
    sizes = tile_pixels * pitch * kernel.sums.size, padding_bytes, *[(taps + 1) * I64.size] * 2
    _, padding_at, taps_at, tap_offsets_at, scratch_bytes = scratch_offsets(sizes)
    arguments = _Arguments(
        pixels=pixels,
        images=images.ref,
        geometry=geometry,
        input_channels=images.shape[-1],
        padding=padding,
        taps=taps,
        weights=weights,
        sources=sources,
        channels=channels,
        pitch=pitch,
        task_pixels=task_pixels,
        tile_pixels=tile_pixels,
        padding_at=padding_at,
        taps_at=taps_at,
        tap_offsets_at=tap_offsets_at,
        output=output.evaluator,
    )
    products = pixels.length * channels * taps * (weights is not _NOTHING)
    return Step(kernel, arguments, ceil_div(pixels.length, task_pixels), scratch_bytes, products)

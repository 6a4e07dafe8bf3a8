"""Evaluates a formula on planes, such as an image's three colours, and stores the result pixel by pixel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import Pointer, Type, Value, loop, strips
from exact8.numerics import ceil_div
from exact8.runtime import SCRATCH_HEADER, Ref, Step, read
from exact8.sizes import is_open, same

from ..base import IsaKernel, task_size
from ..formula.elementwise import Evaluator, Tile, evaluate, planar_stage
from ..formula.terms import Term
from ..view import View

_MAX_CHANNELS, _TILE_PIXELS = 4, 1024


class _Arguments(NamedTuple):
    planes: Evaluator
    out: Ref
    pixels: int
    task_pixels: int
    image_tasks: int


@dataclass(frozen=True)
class Interleave(IsaKernel):
    element: Type
    channels: int

    def emit(self, arguments: Pointer, buffers: Pointer, task: Value, scratch: Pointer) -> None:
        args, channels = read(_Arguments, arguments, buffers), self.channels
        image, start = task // args.image_tasks, task % args.image_tasks * args.task_pixels
        planes, end = (scratch + SCRATCH_HEADER).view(self.element), jit.minimum(start + args.task_pixels, args.pixels)
        for first in loop(start, end, _TILE_PIXELS):
            count = jit.minimum(end - first, _TILE_PIXELS)
            evaluate(args.planes, buffers, Tile(image * channels, channels, first, count), planes, _TILE_PIXELS, planes)
            out = args.out.view(self.element) + (image * args.pixels + first) * channels
            for pixel, lanes in strips(0, count, (16 // self.element.size, 1)):
                rows = [(planes + (channel * _TILE_PIXELS + pixel)).load(lanes) for channel in range(channels)]
                square = jit.concatenate((rows * 2)[:_MAX_CHANNELS])
                order = [channel * lanes + lane for lane in range(lanes) for channel in range(channels)]
                (out + pixel * channels).store(jit.shuffle(square, square, order))


def interleave_step(isa: Isa, formula: Term, out: View, threads: int) -> Step | None:
    """For a result [N, C, H, W] that lies with its channels last. None unless it applies."""
    images, channels, height, width = out.shape
    if is_open(channels) or not 2 <= channels <= _MAX_CHANNELS or not out.transpose((0, 2, 3, 1)).is_dense:
        return None
    if same(out.size, 0) or (planes := planar_stage(isa, formula, out.shape)) is None:
        return None
    pixels = height * width
    task_pixels = task_size(images * pixels, channels, 2, threads)
    image_tasks, element = ceil_div(pixels, task_pixels), Type("u", 8 * out.dtype.itemsize)
    arguments = _Arguments(planes, out.ref, pixels, task_pixels, image_tasks)
    return Step(
        Interleave(isa, element, channels), arguments, images * image_tasks, channels * _TILE_PIXELS * element.size
    )

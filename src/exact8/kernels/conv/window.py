"""A window that slides over NHWC images."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from exact8 import jit
from exact8.jit import U64, Pointer, Value, Var, when, while_
from exact8.numerics import ceil_div
from exact8.sizes import maximum

from ..view import View

Pair: TypeAlias = tuple[int, int]

MAX_GEOMETRY = 1 << 24
"""The largest stride, dilation or padding, and the most taps in a window."""


class Axis(NamedTuple):
    """The window along one axis of an image. Only `stride_bytes` is not in pixels."""

    size: int
    stride_bytes: int
    out_size: int
    taps: int
    stride: int
    dilation: int
    padding: int


class Geometry(NamedTuple):
    image_bytes: int
    y: Axis
    x: Axis


class Slide(NamedTuple):
    """A window's movement along one axis."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: Pair = (0, 0)

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def out_size(self, size: int) -> int:
        return (size + sum(self.padding) - self.span) // self.stride + 1

    def fits(self, size: int) -> bool:
        """Any window fits an axis of 0, and gives no results."""
        return self.out_size(size) >= 1 or not size

    def padded_same(self, size: int) -> Slide:
        """For an output of `ceil(size / stride)`. An odd pixel goes after."""
        total = maximum((ceil_div(size, self.stride) - 1) * self.stride + self.span - size, 0)
        return self._replace(padding=(total // 2, total - total // 2))

    def over(self, size: int, stride_bytes: int) -> Axis:
        return Axis(size, stride_bytes, self.out_size(size), self.taps, self.stride, self.dilation, self.padding[0])


class Window(NamedTuple):
    y: Slide = Slide()
    x: Slide = Slide()

    @property
    def taps(self) -> Pair:
        return self.y.taps, self.x.taps

    def result_sides(self, height: int, width: int) -> Pair | None:
        """None if it does not fit such images."""
        if not (self.y.fits(height) and self.x.fits(width)):
            return None
        return max(self.y.out_size(height), 0), max(self.x.out_size(width), 0)

    def over(self, images: View) -> Geometry:
        (_, height, width, _), (image_bytes, line_bytes, pixel_bytes, _) = images.shape, images.strides
        return Geometry(image_bytes, self.y.over(height, line_bytes), self.x.over(width, pixel_bytes))


class Run(NamedTuple):
    """Neighbours in a line of the output, and where the window is for the first. Its corner may lie in the padding."""

    pixel: Value
    length: Value
    corner: Pointer
    top: Value
    left: Value


def runs(geometry: Any, images: Pointer, first: Value, count: Value, *, in_padded_lines: bool) -> Iterator[Run]:
    """In a kernel, loop over `count` output pixels in row-major order. `pixel` counts from 0.

    A pixel whose window reaches the padding at either side comes alone. So does one whose window reaches it
    above or below, unless runs are wanted `in_padded_lines`.
    """
    y_axis, x_axis = geometry.y, geometry.x
    line, span = first // x_axis.out_size, (x_axis.taps - 1) * x_axis.dilation + 1
    inside_end = jit.minimum((x_axis.size + x_axis.padding - span) // x_axis.stride + 1, x_axis.out_size)
    image, y, x = Var(line // y_axis.out_size), Var(line % y_axis.out_size), Var(first % x_axis.out_size)
    done = Var(0)
    for _ in while_(lambda: done < count):
        top, left = y * y_axis.stride - y_axis.padding, x * x_axis.stride - x_axis.padding
        offset = image * geometry.image_bytes + top * y_axis.stride_bytes + left * x_axis.stride_bytes
        is_run = is_all_inside(x_axis, left) & (in_padded_lines or is_all_inside(y_axis, top))
        length = jit.select(is_run, jit.minimum(inside_end - x, count - done), 1)
        yield Run(done.get(), length, images + offset, top, left)
        done += length
        x += length
        with when(x == x_axis.out_size):
            x.set(0)
            y += 1
            with when(y == y_axis.out_size):
                y.set(0)
                image += 1


def is_inside(axis: Any, start: Value, tap: Value | int) -> Value:
    size: Value = axis.size
    position: Value = start + tap * axis.dilation
    return position.to(U64) < size.to(U64)


def is_all_inside(axis: Any, start: Value) -> Value:
    return is_inside(axis, start, 0) & is_inside(axis, start, axis.taps - 1)


def tap_bytes(axis: Any) -> Value:
    step: Value = axis.dilation * axis.stride_bytes
    return step

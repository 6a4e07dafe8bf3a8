"""Convolution that is transposed or has over two dimensions, built from the ordinary kind."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from exact8.kernels.conv.window import Slide, Window
from exact8.kernels.view import picked
from exact8.numerics import DType, Shape
from exact8.plan.memory import check_shape

from ..registry import Quantizations, operator, positive
from ..tracing import movement, products
from ..tracing.convolution import convolution
from ..tracing.quantized import Dequantized
from ..tracing.tensor import FLOAT32, Tensor, require
from ..tracing.trace import Trace
from ..tracing.windows import slides_of, window_of, window_problem
from .padding import surrounded

CONVOLUTION_CHECKS = (window_problem, positive("group"))


def convolve(
    x: Tensor, w: Tensor, bias: Tensor | None, slides: Sequence[Slide], groups: int,
    in_planes: Callable[[Tensor, Tensor, Tensor | None, Window, int], Tensor] = convolution,
) -> Tensor:  # fmt: skip
    """Beyond two dimensions, the taps in depth become channels, and the result's planes become the batch."""
    if len(slides) <= 2:
        return in_planes(x, w, bias, window_of(slides), groups)
    slide, (batch, channels, depth, *plane) = slides[0], x.shape
    if w.shape[1] * groups != channels:
        raise ValueError(f"weights of shape {w.shape} in {groups} group(s) do not fit an input of shape {x.shape}")
    if not slide.fits(depth):
        raise ValueError(f"its window does not fit in an input of shape {x.shape}")
    planes, rest = max(slide.out_size(depth), 0), range(3, x.rank + 1)
    padded = (batch, channels, depth + sum(slide.padding), *plane)
    x = surrounded(x, padded, (0, 0, slide.padding[0], *[0] * len(plane)))
    starts = Tensor.counting(planes, step=slide.stride).reshape((planes, 1))
    x = movement.gather(x, starts + Tensor.counting(slide.taps, step=slide.dilation), 2).transpose((0, 2, 1, *rest))
    x = x.reshape((batch * planes, channels * slide.taps, *plane))

    def merge_depth(part: Tensor) -> Tensor:
        if part.shape[1:3] != (1, 1):
            part = part.broadcast_to((part.shape[0], *w.shape[1:3], *part.shape[3:]))
        return part.reshape((part.shape[0], part.shape[1] * part.shape[2], *part.shape[3:]))

    y = convolve(x, _rearranged(w, merge_depth, "depth"), bias, slides[1:], groups, in_planes)
    return y.reshape((batch, planes, *y.shape[1:])).transpose((0, 2, 1, *range(3, y.rank + 1)))


def taps_of(x: Tensor, w: Tensor, kernel_shape: Sequence[int]) -> Shape:
    if x.rank != w.rank or (kernel_shape and tuple(kernel_shape) != w.shape[2:]):
        raise ValueError(f"weights of shape {w.shape} do not fit its kernel_shape and an input of shape {x.shape}")
    return w.shape[2:]


def _rearranged(weights: Tensor, arrange: Callable[[Tensor], Tensor], key: object) -> Tensor:
    """Weights stay quantized, and static ones stay static, so that they are still packed only once."""
    if isinstance(weights, Dequantized):
        scale, zero_point = (
            arrange(part.reshape((1,) * (weights.rank - part.rank) + part.shape)) if part.rank else part
            for part in (weights.scale, weights.zero_point)
        )
        return Dequantized(_rearranged(weights.codes, arrange, key), scale, zero_point)
    if not weights.is_static:
        return arrange(weights.plain())
    value = Trace.current().remember(("rearranged", products.identity(weights), key), lambda: arrange(weights).value)
    assert value is not None
    return Tensor.constant(value, is_static=True)


class _Phase(NamedTuple):
    """Along one axis, the outputs that are a stride apart. They all use the same taps."""

    outputs: slice
    inputs: slice
    taps: slice
    slide: Slide


def _phases(slide: Slide, size: int, out_size: int) -> Iterator[_Phase]:
    """Those that any input reaches. Input `i` and tap `k` meet at `i * stride + k * dilation - padding`."""
    common = math.gcd(slide.stride, slide.dilation)
    period = slide.stride // common
    for last_tap in range(max(slide.taps - period, 0), slide.taps):
        shift, first = divmod(last_tap * slide.dilation - slide.padding[0], slide.stride)
        ordinary = Slide(last_tap // period + 1, 1, slide.dilation // common)
        count = picked(slice(first, None, slide.stride), max(out_size, 0))[1]
        start, end = -shift, count + ordinary.span - 1 - shift
        if count and max(start, 0) < min(end, size):
            ordinary = ordinary._replace(padding=(max(-start, 0), max(end - size, 0)))
            yield _Phase(
                slice(first, None, slide.stride), slice(max(start, 0), end), slice(last_tap, None, -period), ordinary
            )


@operator("ConvTranspose", takes_codes=Quantizations.ANY, checks=CONVOLUTION_CHECKS)
def conv_transpose(
    x: Tensor, w: Tensor, b: Tensor | None = None, *, auto_pad: str = "NOTSET", dilations: Sequence[int] = (),
    group: int = 1, kernel_shape: Sequence[int] = (), output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (), pads: Sequence[int] = (), strides: Sequence[int] = (),
) -> Tensor:  # fmt: skip
    require(FLOAT32, x, w)
    slides, sizes = slides_of(x.shape, taps_of(x, w, kernel_shape), strides, dilations, pads, auto_pad), x.shape[2:]
    if group < 1 or x.shape[1] != w.shape[0] or w.shape[0] % group:
        raise ValueError(f"weights of shape {w.shape} in {group} group(s) do not fit an input of shape {x.shape}")
    channels, extras = w.shape[1] * group, output_padding or (0,) * len(sizes)
    if b is not None and (b.dtype, b.shape) != (FLOAT32, (channels,)):
        raise ValueError(f"the bias is {b.dtype} of shape {b.shape}, but there are {channels} output channels")
    if len(extras) != len(sizes) or min(extras) < 0 or len(output_shape) not in (0, len(sizes), x.rank):
        raise ValueError(f"its output_padding or output_shape does not fit an input of shape {x.shape}")

    out_sizes, padded = [], []
    for axis, (slide, size, extra) in enumerate(zip(slides, sizes, extras, strict=True)):
        full = (size - 1) * slide.stride + slide.span + extra
        out_size = full - sum(slide.padding)
        if output_shape or auto_pad.startswith("SAME"):
            out_size = output_shape[axis - len(sizes)] if output_shape else size * slide.stride
            # An output_shape that is longer than the inputs reach grows at its end. With SAME it grows at both.
            excess = full - out_size if auto_pad.startswith("SAME") else max(full - out_size, 0)
            slide = slide._replace(padding=(excess // 2 if auto_pad == "SAME_UPPER" else excess - excess // 2, 0))
        out_sizes.append(out_size)
        padded.append(slide)
    return convolve_transposed(x, w, b, padded, out_sizes, group)


def convolve_transposed(
    x: Tensor, w: Tensor, b: Tensor | None, slides: Sequence[Slide], out_sizes: Sequence[int], group: int = 1,
    in_planes: Callable[[Tensor, Tensor, Tensor | None, Window, int], Tensor] = convolution, dtype: DType = FLOAT32,
) -> Tensor:  # fmt: skip
    """Only the padding before each axis counts. `dtype` is that of what `in_planes` gives."""
    channels, sizes = w.shape[1] * group, x.shape[2:]
    phases = [list(_phases(*each)) for each in zip(slides, sizes, out_sizes, strict=True)]
    shape = (x.shape[0], channels, *out_sizes)
    check_shape(shape)

    def outputs_first(part: Tensor) -> Tensor:
        groups = group if part.shape[0] > 1 else 1
        swapped = part.reshape((groups, part.shape[0] // groups, *part.shape[1:])).transpose(
            (0, 2, 1, *range(3, part.rank + 1))
        )
        return swapped.broadcast_to((group, w.shape[1], *swapped.shape[2:])).reshape((channels, *swapped.shape[2:]))

    filters, whole = _rearranged(w, outputs_first, ("transposed", group)), [slice(None)] * 2
    for reused in (x, filters, b):
        if reused is not None:
            reused.settle()
    pieces: list[tuple[Sequence[slice], Tensor]] = []
    if any(
        len(along) < min(slide.stride, n) or not n for along, slide, n in zip(phases, slides, out_sizes, strict=True)
    ):
        background = Tensor.constant(0, dtype) if b is None else b.plain().reshape((channels, *(1,) * len(sizes)))
        pieces.append(([slice(None)] * x.rank, background))
    for phase in itertools.product(*phases):
        outputs, inputs, taps, ordinary = zip(*phase, strict=True)
        pieces.append(
            (
                [*whole, *outputs],
                convolve(x[[*whole, *inputs]], filters[[*whole, *taps]], b, ordinary, group, in_planes),
            )
        )
    return movement.assemble(shape, pieces, (0, *range(2, x.rank), 1))

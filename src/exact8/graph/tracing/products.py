"""What matmul and convolution share: packing traced weights, and scaling exact sums."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import numpy as np

from exact8.kernels.formula.terms import Term
from exact8.kernels.matmul.packing import PackedWeights, dot_for_any_weights, pack_step, pack_weights, panel_bytes
from exact8.kernels.matmul.product import Integers, Product
from exact8.kernels.view import View
from exact8.numerics import INT32_MAX, Array, DType, Shape, round_up

from . import quantized
from .quantized import Affine, Dequantized, Scaled
from .tensor import FLOAT32, INT8, INT32, UINT8, Tensor
from .trace import Label, Trace

# Less the most by which an int32 changes when it is rounded to float32.
_EXACT_IN_FLOAT32 = 2**24 - 2**6


class IntegerOperand(NamedTuple):
    """An operand in integers. Its zero point broadcasts against it."""

    codes: Tensor
    zero_point: Tensor

    @property
    def reach(self) -> int:
        """The largest magnitude of a centred code."""
        values, limits = self.zero_point.value, np.iinfo(self.codes.dtype)
        if values is None or not values.size:
            return 255
        return max(int(values.max()) - limits.min, limits.max - int(values.min()))


def is_static(weights: Tensor) -> bool:
    if isinstance(weights, Dequantized):
        return weights.codes.is_static and weights.scale.value is not None and weights.zero_point.value is not None
    return weights.is_static


def identity(weights: Tensor) -> Hashable:
    """Equal only for static tensors with equal elements."""
    if isinstance(weights, Dequantized):
        return identity(weights.codes), contents(weights.scale), contents(weights.zero_point)
    view = weights.stored()
    return view.ref.offset, view.dtype, view.shape, view.strides


def contents(small: Tensor) -> Hashable:
    assert small.value is not None
    return small.dtype, small.shape, small.value.tobytes()


def integers(tensor: Tensor) -> Integers:
    if tensor.value is not None:
        return tensor.value.astype(np.int64)
    return Tensor.of(tensor.stored()).to(INT32).term()


def _varies_along(parameter: Tensor, axes: Iterable[int]) -> bool:
    return any(parameter.shape[axis] != 1 for axis in axes if -axis <= parameter.rank)


def why_float(a: Tensor, b: Tensor, a_axes: Iterable[int], b_axes: Iterable[int]) -> str | None:
    """None if the product can be an integer sum. Along the given negative axes no parameter may vary."""
    for name, x, axes in (("its input", a, list(a_axes)), ("its weights", b, list(b_axes))):
        if not isinstance(x, Dequantized):
            return f"the model does not quantize {name}"
        if x.codes.dtype not in (UINT8, INT8):
            return f"the model quantizes {name} to {x.codes.dtype}"
        if _varies_along(x.scale, axes) or _varies_along(x.zero_point, axes):
            return f"the scale of {name} changes within one sum"
    return None


def check_codes(a: IntegerOperand, b: IntegerOperand, a_axes: Iterable[int], b_axes: Iterable[int], depth: int) -> None:
    for (codes, zero_point), axes in ((a, a_axes), (b, b_axes)):
        if codes.dtype not in (UINT8, INT8) or zero_point.dtype != codes.dtype:
            raise TypeError(
                f"codes and their zero point must be uint8 or int8, not {codes.dtype} and {zero_point.dtype}"
            )
        if _varies_along(zero_point, axes) or np.broadcast_shapes(codes.shape, zero_point.shape) != codes.shape:
            raise ValueError(f"a zero point of shape {zero_point.shape} does not fit codes of shape {codes.shape}")
    if depth * a.reach * b.reach > INT32_MAX:
        raise ValueError(f"a sum of {depth} products could overflow int32")


def pack(
    weights: Tensor, arrange: Callable[[Tensor], Tensor], key: Hashable, rows: int
) -> tuple[PackedWeights, View | None]:
    """Pack `arrange(weights)`, a stack [matrices, K, N]: once if it is static, or else on every run.

    In that case the column sums of 8-bit weights are returned too, as [2, matrices, N].
    """
    trace = Trace.current()
    if is_static(weights):

        def pack_once() -> PackedWeights:
            values = arrange(weights.plain()).value
            assert values is not None
            return pack_weights(trace.isa, values, max(rows, trace.least_rows))

        return trace.remember(("packed", identity(weights), key), pack_once), None

    source = arrange(weights.plain()).stored()
    dot, (matrices, depth, columns) = dot_for_any_weights(trace.isa, source.dtype), source.shape
    panels = trace.allocate(UINT8, (panel_bytes(dot, source.shape),)).ref
    sums = trace.allocate(INT32, (2, matrices, round_up(columns, dot.channels)))
    if matrices and columns:
        label = Label("pack weights", "float" if source.dtype == FLOAT32 else "int8")
        trace.add(pack_step(trace.isa, dot, source, panels, sums.ref, trace.threads), label)
    return PackedWeights(dot, matrices, depth, columns, panels, np.empty(0)), sums[
        slice(2), slice(None), slice(columns)
    ]


def product_of(
    weights: PackedWeights, sums: View | None, dtypes: tuple[DType, DType], zero_point: Tensor, shape: Shape
) -> Product:
    """For what `pack` returned. `shape` lays the [matrices, N] columns against the result."""
    if sums is not None:
        parts: list[Term] = [Tensor.of(sums).along(0, slice(i, i + 1)).reshape(shape).term() for i in range(2)]
        return Product.from_sums(weights, dtypes, integers(zero_point), *parts)
    if zero_point.value is None:
        return Product.of(weights, dtypes, integers(zero_point), shape)
    key = ("product", weights, dtypes, contents(zero_point), shape)
    return Trace.current().remember(key, lambda: Product.of(weights, dtypes, integers(zero_point), shape))


def scale_sums(
    sums: Callable[[Array | int], Tensor], bound: int, scales: tuple[Tensor, Tensor], bias: Tensor | None
) -> Tensor:
    """The real value of exact sums and a bias, which is real, or int32 in steps of the scales' product.

    `sums` is called with what it should add in int32. No sum is larger than `bound`.
    """
    a_scale, b_scale = scales
    if isinstance(bias, Dequantized) and _counts_in_steps(bias, a_scale, b_scale):
        bias = bias.codes
    if bias is None or bias.dtype != INT32:
        total = sums(0)
    elif bias.value is not None and np.abs(steps := bias.value.astype(np.int64)).max(initial=0) + bound <= INT32_MAX:
        total, bias = sums(steps), None
    elif bias.value is not None and bound <= _EXACT_IN_FLOAT32:  # Both terms are exact, so this rounds once too.
        rounded = steps.astype(np.float32)
        total, bias = sums(steps - rounded.astype(np.int64)).to(FLOAT32) + Tensor.constant(rounded), None
    else:
        total, bias = sums(0).to(np.float64) + bias.to(np.float64), None
    if a_scale.value is None or b_scale.value is None:
        real = total.to(FLOAT32) * (a_scale * b_scale)
    else:
        real = Scaled(Affine(((total, a_scale.value.astype(np.float64) * b_scale.value),)))
    return real if bias is None else quantized.add(real, bias)


def _counts_in_steps(bias: Dequantized, a_scale: Tensor, b_scale: Tensor) -> bool:
    """Whether its scale is the other two's product, as nearly as float32 can say."""
    scale, zero_point = bias.scale.value, bias.zero_point.value
    if bias.codes.dtype != INT32 or scale is None or zero_point is None or zero_point.any():
        return False
    if a_scale.value is None or b_scale.value is None:
        return False
    return bool(np.all(scale == a_scale.value * b_scale.value))

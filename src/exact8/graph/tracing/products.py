"""What matmul and convolution share: packing traced weights, and scaling exact sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import numpy as np

from exact8.kernels.formula.stages import bias_fits_int32
from exact8.kernels.formula.terms import Term
from exact8.kernels.matmul.multipliers import PackedWeights, multiplier_for_any_weights
from exact8.kernels.matmul.packing import MANY_ROWS, pack_weights
from exact8.kernels.matmul.product import Integers, Product
from exact8.kernels.view import View
from exact8.numerics import Array, DType, Shape, reach, sum_bound
from exact8.plan.operations import WeightPacking
from exact8.sizes import is_open, same

from . import quantized
from .quantized import Affine, Dequantized, Scaled
from .tensor import FLOAT32, INT8, INT32, UINT8, Tensor
from .trace import Trace

# Less the most by which an int32 changes when it is rounded to float32.
_EXACT_IN_FLOAT32 = 2**24 - 2**6


class IntegerOperand(NamedTuple):
    """An operand in integers. Its zero point broadcasts against it."""

    codes: Tensor
    zero_point: Tensor

    @property
    def reach(self) -> int:
        """The largest magnitude of a centred code."""
        values = self.zero_point.value
        return 255 if values is None or not values.size else reach(self.codes.dtype, values)

    def sum_bound(self, other: IntegerOperand, depth: int, names: str = "its operands") -> int:
        return sum_bound(names, depth, self.reach, other.reach)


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


def _fits(parameter: Shape, shape: Shape) -> bool:
    pairs = zip(parameter[::-1], shape[::-1], strict=False)
    return len(parameter) <= len(shape) and all(same(own, 1) or own == size or own == 1 for own, size in pairs)


def check_codes(a: IntegerOperand, b: IntegerOperand, a_axes: Iterable[int], b_axes: Iterable[int], depth: int) -> None:
    for (codes, zero_point), axes in ((a, a_axes), (b, b_axes)):
        if codes.dtype not in (UINT8, INT8) or zero_point.dtype != codes.dtype:
            raise TypeError(
                f"codes and their zero point must be uint8 or int8, not {codes.dtype} and {zero_point.dtype}"
            )
        if _varies_along(zero_point, axes) or not _fits(zero_point.shape, codes.shape):
            raise ValueError(f"a zero point of shape {zero_point.shape} does not fit codes of shape {codes.shape}")
    a.sum_bound(b, depth)


def varies(size: int) -> bool:
    """Whether another run could have another value. Weights are packed once, so this may not depend on the plan."""
    scope = Trace.current().scope
    return is_open(size) or any(not is_open(value) for value in scope.replacements.values())


def pack(
    weights: Tensor, arrange: Callable[[Tensor], Tensor], key: Hashable, rows: int
) -> tuple[PackedWeights, View | None]:
    """Pack `arrange(weights)`, a stack of K x N matrices: once if it is static, or else on every run.

    In that case the column sums of 8-bit weights are returned too, as [2, matrices, N].
    """
    trace = Trace.current()
    if is_static(weights):

        def pack_once() -> PackedWeights:
            values = arrange(weights.plain()).value
            assert values is not None
            stack = values.reshape(math.prod(values.shape[:-2]), *values.shape[-2:])
            return pack_weights(trace.isa, stack, MANY_ROWS if varies(rows) else rows)

        return trace.remember(("packed", identity(weights), key), pack_once), None

    source = arrange(weights.plain()).stored()
    multiplier, matrices = multiplier_for_any_weights(trace.isa, source.dtype), math.prod(source.shape[:-2])
    depth, columns = source.shape[-2:]
    panels = trace.allocate(UINT8, (multiplier.panel_bytes((matrices, depth, columns)),)).ref
    sums = trace.allocate(INT32, (2, matrices, multiplier.padded_columns(columns)))
    packed = PackedWeights(multiplier, matrices, depth, columns, panels, np.empty(0))
    if matrices and columns:
        trace.add(WeightPacking(source, packed, sums.ref))
    return packed, View(sums.ref, INT32, (2, matrices, columns), sums.strides)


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
    elif bias.value is not None and bias_fits_int32(bias.value, bound):
        total, bias = sums(bias.value.astype(np.int64)), None
    elif bias.value is not None and bound <= _EXACT_IN_FLOAT32:  # Both terms are exact, so this rounds once too.
        steps = bias.value.astype(np.int64)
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

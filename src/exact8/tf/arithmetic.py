"""The classic arithmetic, whose operands have zero points."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from exact8.kernels.stages import centred
from exact8.layers import checks
from exact8.layers.checks import INT32, UINT8, TensorInfo, TensorLike
from exact8.layers.elementwise import Checked, formula_layer, load
from exact8.numerics import INT32_MAX, Array

from .dtypes import check_type, tensor
from .ranges import Range, qint32_range


class ArithmeticOutputs(NamedTuple):
    z: Array
    min_z: Array
    max_z: Array


def QuantizedMul(
    x: ArrayLike, y: ArrayLike, min_x: ArrayLike, max_x: ArrayLike, min_y: ArrayLike, max_y: ArrayLike,
    Toutput: DTypeLike | None = "qint32", name: str | None = None,
    *, T1: DTypeLike | None = None, T2: DTypeLike | None = None,
) -> ArithmeticOutputs:  # fmt: skip
    """`x * y` for quint8 operands, exactly, in qint32 and with NumPy's broadcasting.

    Ranges so far from zero that a product could overflow are refused.
    """
    x, y = tensor("x", x, [UINT8], T1=T1), tensor("y", y, [UINT8], T2=T2)
    check_type("Toutput", Toutput, INT32)
    x_range, y_range = Range.of("x", min_x, max_x), Range.of("y", min_y, max_y)
    sources, scale = f"{x_range} with {y_range}", x_range.spanning_scale() * y_range.spanning_scale()
    x_zero, y_zero = x_range.zero_point(), y_range.zero_point()
    extremes = [(x_code - x_zero) * (y_code - y_zero) for x_code in (0, 255) for y_code in (0, 255)]
    if min(extremes) < -INT32_MAX - 1 or max(extremes) > INT32_MAX:
        raise ValueError(f"{sources} are so far from zero that a product could overflow qint32")
    z_range = qint32_range(sources, scale)

    # `Multiply` has this formula, but takes only zero points that are codes.
    def check(x: TensorLike, y: TensorLike) -> Checked:
        x, y = checks.tensor("x", x, [UINT8]), checks.tensor("y", y, [UINT8])
        z = checks.within_limit("z", TensorInfo(checks.broadcast("x and y", x.shape, y.shape), INT32))
        return [x, y], z, centred(load(0, x), np.array(x_zero)) * centred(load(1, y), np.array(y_zero))

    return ArithmeticOutputs(formula_layer("QuantizedMul", check, {"x": x, "y": y}).run(x, y), *z_range)

"""The options that describe a result, which most operators share, and the bias that goes with them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from exact8.kernels.formula.stages import ResultFormat
from exact8.numerics import INT32_MAX, Array, DType, Quantization, Rounding, Shape

from . import checks
from .checks import BYTES, FLOAT16, FLOAT32, FLOAT64, INT32, UINT8, TensorInfo, TensorLike


@dataclass(frozen=True, kw_only=True, eq=False)
class OutputOptions:
    out_quant: Quantization | None = None
    """Requantize the result to this, per tensor or per channel."""
    out_dtype: DTypeLike | None = None
    """uint8, int8, int32 or float32. By default uint8 with `out_quant`, and int32 without."""
    relu: bool = False
    clamp: tuple[float | None, float | None] | None = None
    """Bounds in real units, such as (0, 6)."""
    rounding: Rounding = "half_even"

    def _check_output(self, shape: Shape) -> tuple[TensorInfo, ResultFormat]:
        low, high = (-math.inf, math.inf) if self.clamp is None else checks.interval("clamp", self.clamp)
        if checks.flag("relu", self.relu):
            low, high = max(low, 0.0), max(high, 0.0)
        default = INT32 if self.out_quant is None else UINT8
        dtype = checks.as_dtype(
            "out_dtype", default if self.out_dtype is None else self.out_dtype, (*BYTES, INT32, FLOAT32)
        )
        if self.out_quant is None and dtype in BYTES:
            raise ValueError(f"out_dtype {dtype} needs out_quant")
        if self.out_quant is not None and dtype == FLOAT32:
            raise ValueError("out_quant does not apply when out_dtype is float32")
        info = checks.within_limit("the result", TensorInfo(shape, dtype))
        codes = (
            None
            if self.out_quant is None
            else checks.quantization("out_quant", self.out_quant, info, -1, any_axis=True)
        )
        return info, ResultFormat(dtype, codes, low, high, check_rounding(self.rounding))


def check_rounding(rounding: object) -> Rounding:
    return cast(Rounding, checks.choice("rounding", rounding, ("half_even", "half_away")))


def check_bias(
    bias: TensorLike | None, channels: int, dtypes: Sequence[DType] = (INT32, FLOAT16, FLOAT32, FLOAT64)
) -> Array | None:
    """A copy of its values, if it has any."""
    if bias is None:
        return None
    info = checks.tensor("bias", bias, dtypes)
    if info.shape != (channels,):
        raise ValueError(f"bias must have shape ({channels},), one value for each output channel, not {info.shape}")
    if isinstance(bias, TensorInfo):
        return None
    checks.reals("bias", bias)
    return np.array(bias, info.dtype)


def check_headroom(output: ResultFormat, scale: Array, bound: Array | int, bias: Array | None = None) -> None:
    """Refuse numbers that the output stage cannot hold. The sums reach `bound` steps of `scale`."""
    is_real = bias is not None and bias.dtype.kind == "f"
    if output.dtype == INT32 and output.codes is None:
        steps = 0 if bias is None else _in_steps(bias, scale if is_real else 1)
        if np.any(bound + steps > INT32_MAX):
            culprit = "bias" if np.all(np.less_equal(bound, INT32_MAX)) else "summand"
            raise ValueError(f"{culprit} is so large that the sum could overflow the int32 result")
        return
    checks.fits_float32("an input's scale over out_quant.scale", scale / output.unit)
    if bias is not None and is_real:
        checks.fits_float32("bias over out_quant.scale", _in_steps(bias, output.unit))


def _in_steps(bias: Array, step: Array | int) -> Array:
    with np.errstate(over="ignore"):  # What overflows is infinite, and so refused.
        steps: Array = np.abs(bias.astype(np.float64)) / step
    return steps

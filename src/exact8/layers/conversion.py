"""Conversions between reals and codes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from exact8.jit import F32, F64
from exact8.kernels.formula import stages
from exact8.numerics import Quantization, Rounding

from . import checks
from .checks import BYTES, FLOAT16, FLOAT32, INT32, TensorInfo, TensorLike
from .elementwise import Checked, formula_layer, load
from .layer import Layer, Verdict, verdict
from .options import OutputOptions, check_headroom, check_rounding


class _Unary(ABC):
    def validate(self, x: TensorLike) -> Verdict:
        """Whether `configure` would succeed. `x` may be just a `TensorInfo`."""
        return verdict(self._check, x)

    def configure(self, x: TensorLike) -> Layer:
        """Prepare for inputs like `x`. The layer is run as `run(x)`."""
        self._check(x)
        return formula_layer(type(self).__name__, checks.snapshot(self)._check, {"x": x})

    @abstractmethod
    def _check(self, x: TensorLike) -> Checked: ...


@dataclass(frozen=True, kw_only=True, eq=False)
class Quantize(_Unary):
    """`saturate(round(x / scale) + zero_point)`, from float16 or float32.

    Infinities saturate, and NaN becomes the lowest code.
    """

    out_quant: Quantization
    out_dtype: DTypeLike = np.uint8
    """uint8, int8 or int32."""
    rounding: Rounding = "half_even"

    def _check(self, x: TensorLike) -> Checked:
        x = checks.tensor("x", x, (FLOAT16, FLOAT32))
        result = TensorInfo(x.shape, checks.as_dtype("out_dtype", self.out_dtype, (*BYTES, INT32)))
        codes = checks.quantization("out_quant", self.out_quant, result, -1, any_axis=True)
        output = stages.ResultFormat(result.dtype, codes, rounding=check_rounding(self.rounding))
        real = load(0, x).to(F32)
        if result.dtype == INT32:
            return [x], result, stages.finish_int32(real.to(F64) / codes.scale, codes.scale, output)
        return [x], result, stages.finish(real / codes.scale, output)


@dataclass(frozen=True, kw_only=True, eq=False)
class Dequantize(_Unary):
    """`(x - zero_point) * scale`, from uint8, int8 or int32."""

    x_quant: Quantization
    out_dtype: DTypeLike = np.float32
    """float32 or float16."""

    def _check(self, x: TensorLike) -> Checked:
        x = checks.tensor("x", x, (*BYTES, INT32))
        result = TensorInfo(x.shape, checks.as_dtype("out_dtype", self.out_dtype, (FLOAT32, FLOAT16)))
        codes = checks.quantization("x_quant", self.x_quant, x, -1, any_axis=True)
        steps = stages.centred(load(0, x), codes.zero_point)
        return [x], result, stages.to_output(steps, codes.scale, stages.ResultFormat(result.dtype))


@dataclass(frozen=True, kw_only=True, eq=False)
class Requantize(_Unary, OutputOptions):
    """From one quantization to another, for uint8, int8 or int32."""

    x_quant: Quantization

    def _check(self, x: TensorLike) -> Checked:
        x = checks.tensor("x", x, (*BYTES, INT32))
        if self.out_quant is None:
            raise ValueError("out_quant is missing")
        result, output = self._check_output(x.shape)
        codes = checks.quantization("x_quant", self.x_quant, x, -1, any_axis=True)
        check_headroom(output, codes.scale, 0)
        return [x], result, stages.to_output(stages.centred(load(0, x), codes.zero_point), codes.scale, output)

"""The fused matrix multiplications: one product, and a choice of what follows it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from exact8.layers import checks
from exact8.layers.checks import FLOAT32, INT8, INT32, UINT8
from exact8.layers.functions import matmul
from exact8.layers.options import check_bias
from exact8.numerics import Array, Quantization

from .dtypes import check_type, tensor
from .ranges import Range, check_end, qint32_range

# With a bias of this many steps, every int32 sum saturates.
_SATURATING_BIAS = 2.0**32


class MatMulOutputs(NamedTuple):
    out: Array
    min_out: Array
    max_out: Array


def QuantizedMatMulWithBiasAndRelu(
    a: ArrayLike, b: ArrayLike, bias: ArrayLike, min_a: ArrayLike, max_a: ArrayLike, min_b: ArrayLike, max_b: ArrayLike,
    Toutput: DTypeLike | None = "qint32", transpose_a: bool = False, transpose_b: bool = False,
    input_quant_mode: str = "MIN_FIRST", name: str | None = None,
    *, T1: DTypeLike | None = None, T2: DTypeLike | None = None,
) -> MatMulOutputs:  # fmt: skip
    """`relu(a @ b + bias)` for quint8 `a`, qint8 `b` and a float32 bias, rounded once and saturated to qint32."""
    check_type("Toutput", Toutput, INT32)
    product = _Product.of(
        tensor("a", a, [UINT8], 2, T1=T1), tensor("b", b, [INT8], 2, T2=T2), tensor("bias", bias, [FLOAT32], 1),
        Range.of("a", min_a, max_a), Range.of("b", min_b, max_b), transpose_a, transpose_b, input_quant_mode,
    )  # fmt: skip
    return product.to_qint32(relu=True)


def QuantizedMatMulWithBiasAndDequantize(
    a: ArrayLike, b: ArrayLike, bias: ArrayLike, min_a: ArrayLike, max_a: ArrayLike, min_b: ArrayLike, max_b: ArrayLike,
    min_freezed_output: ArrayLike, max_freezed_output: ArrayLike,
    Toutput: DTypeLike, transpose_a: bool = False, transpose_b: bool = False,
    input_quant_mode: str = "MIN_FIRST", name: str | None = None,
    *, T1: DTypeLike | None = None, T2: DTypeLike | None = None, Tbias: DTypeLike | None = None,
) -> Array:  # fmt: skip
    """`a @ b + bias` in float32, for quint8 `a` and qint8 `b`. The freezed range has no effect.

    A qint32 bias is added to the product of the raw codes, so with MIN_FIRST it must allow for `min_a` itself.
    """
    check_type("Toutput", Toutput, FLOAT32)
    check_end("min_freezed_output", min_freezed_output)
    check_end("max_freezed_output", max_freezed_output)
    product = _Product.of(
        tensor("a", a, [UINT8], 2, T1=T1), tensor("b", b, [INT8], 2, T2=T2),
        tensor("bias", bias, [FLOAT32, INT32], 1, Tbias=Tbias),
        Range.of("a", min_a, max_a), Range.of("b", min_b, max_b), transpose_a, transpose_b, input_quant_mode,
    )  # fmt: skip
    return product.to_float32()


@dataclass(frozen=True, eq=False)
class _Product:
    """`((a - zero_point) @ b) * a_scale * b_scale + bias`. An int32 bias counts in steps of the two scales."""

    a: Array
    b: Array
    bias: Array
    zero_point: int
    a_scale: Array
    b_scale: Array
    sources: str
    """Names the ranges, for errors."""

    @staticmethod
    def of(
        a: Array, b: Array, bias: Array, a_range: Range, b_range: Range, transpose_a: bool, transpose_b: bool, mode: str
    ) -> _Product:
        a = a.T if checks.flag("transpose_a", transpose_a) else a
        b = b.T if checks.flag("transpose_b", transpose_b) else b
        if a.shape[1] != b.shape[0]:
            raise ValueError(f"a has {a.shape[1]} columns but b has {b.shape[0]} rows, after any transposes")
        check_bias(bias, b.shape[1])
        is_min_first = checks.choice("input_quant_mode", mode, ("MIN_FIRST", "SCALED")) == "MIN_FIRST"
        a_scale = a_range.spanning_scale() if is_min_first else a_range.symmetric_scale(UINT8)
        b_scale, zero_point = b_range.symmetric_scale(INT8), 0
        if bias.dtype.kind == "f":
            bias = bias.astype(np.float64)
            if is_min_first and a_range.low:
                # A code stands for min_a + code * a_scale. The whole steps of min_a go into the exact sums,
                # where they cancel without loss, and only the rest into the bias.
                zero_point = min(max(a_range.zero_point(), 0), 255)
                bias += (a_range.low + zero_point * a_scale) * b_scale * b.sum(axis=0, dtype=np.int64)
        return _Product(a, b, bias, zero_point, a_scale, b_scale, f"{a_range} with {b_range}")

    def to_qint32(self, *, relu: bool) -> MatMulOutputs:
        """Needs a float bias. Works in steps of the result, where an `out_quant` of 1 asks for saturation."""
        scale = self.a_scale * self.b_scale
        out_range = qint32_range(self.sources, scale)
        out = matmul(
            self.a, self.b, np.clip(self.bias / scale, -_SATURATING_BIAS, _SATURATING_BIAS),
            a_quant=Quantization(1.0, self.zero_point), out_quant=Quantization(1.0), out_dtype=INT32, relu=relu,
        )  # fmt: skip
        return MatMulOutputs(out, *out_range)

    def to_float32(self) -> Array:
        checks.fits_float32(f"the result's step, from {self.sources},", self.a_scale * self.b_scale)
        checks.fits_float32("bias, with the share of min_a,", self.bias.astype(np.float64))
        return matmul(
            self.a, self.b, self.bias,
            a_quant=Quantization(self.a_scale, self.zero_point), b_quant=Quantization(self.b_scale), out_dtype=FLOAT32,
        )  # fmt: skip

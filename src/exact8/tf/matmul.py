"""The matrix multiplications."""

from __future__ import annotations

from numpy.typing import ArrayLike, DTypeLike

from exact8.numerics import Array

from .direct import run
from .outputs import MatMulOutputs


def QuantizedMatMul(
    a: ArrayLike, b: ArrayLike, min_a: ArrayLike, max_a: ArrayLike, min_b: ArrayLike, max_b: ArrayLike,
    Toutput: DTypeLike | None = "qint32", transpose_a: bool = False, transpose_b: bool = False,
    Tactivation: DTypeLike | None = "quint8", name: str | None = None,
    *, T1: DTypeLike | None = None, T2: DTypeLike | None = None,
) -> MatMulOutputs:  # fmt: skip
    """`a @ b` for quint8 matrices with zero points, exactly, in qint32. `Tactivation` has no effect."""
    return run(QuantizedMatMul, locals())


def QuantizedMatMulWithBias(
    a: ArrayLike, b: ArrayLike, bias: ArrayLike, min_a: ArrayLike, max_a: ArrayLike, min_b: ArrayLike,
    max_b: ArrayLike, Toutput: DTypeLike | None = "qint32", transpose_a: bool = False, transpose_b: bool = False,
    input_quant_mode: str = "MIN_FIRST", name: str | None = None,
    *, T1: DTypeLike | None = None, T2: DTypeLike | None = None, Tbias: DTypeLike | None = None,
) -> MatMulOutputs:  # fmt: skip
    """`a @ b + bias` for quint8 `a` and qint8 `b`, rounded once and saturated to qint32.

    The bias is float32 or qint32. A qint32 bias is added to the product of the raw codes, so with MIN_FIRST it must
    allow for `min_a` itself.
    """
    return run(QuantizedMatMulWithBias, locals())


def QuantizedMatMulWithBiasAndRelu(
    a: ArrayLike, b: ArrayLike, bias: ArrayLike, min_a: ArrayLike, max_a: ArrayLike, min_b: ArrayLike,
    max_b: ArrayLike, Toutput: DTypeLike | None = "qint32", transpose_a: bool = False, transpose_b: bool = False,
    input_quant_mode: str = "MIN_FIRST", name: str | None = None,
    *, T1: DTypeLike | None = None, T2: DTypeLike | None = None,
) -> MatMulOutputs:  # fmt: skip
    """`relu(a @ b + bias)` for quint8 `a`, qint8 `b` and a float32 bias, rounded once and saturated to qint32."""
    return run(QuantizedMatMulWithBiasAndRelu, locals())


def QuantizedMatMulWithBiasAndDequantize(
    a: ArrayLike, b: ArrayLike, bias: ArrayLike, min_a: ArrayLike, max_a: ArrayLike, min_b: ArrayLike,
    max_b: ArrayLike, min_freezed_output: ArrayLike, max_freezed_output: ArrayLike, Toutput: DTypeLike,
    transpose_a: bool = False, transpose_b: bool = False, input_quant_mode: str = "MIN_FIRST", name: str | None = None,
    *, T1: DTypeLike | None = None, T2: DTypeLike | None = None, Tbias: DTypeLike | None = None,
) -> Array:  # fmt: skip
    """`QuantizedMatMulWithBias` with a float32 result. The freezed range has no effect."""
    return run(QuantizedMatMulWithBiasAndDequantize, locals())


def QuantizedMatMulWithBiasAndRequantize(
    a: ArrayLike, b: ArrayLike, bias: ArrayLike, min_a: ArrayLike, max_a: ArrayLike, min_b: ArrayLike,
    max_b: ArrayLike, min_freezed_output: ArrayLike, max_freezed_output: ArrayLike,
    Toutput: DTypeLike | None = "quint8", transpose_a: bool = False, transpose_b: bool = False,
    input_quant_mode: str = "MIN_FIRST", name: str | None = None,
    *, T1: DTypeLike | None = None, T2: DTypeLike | None = None, Tbias: DTypeLike | None = None,
) -> MatMulOutputs:  # fmt: skip
    """`QuantizedMatMulWithBias`, rounded once to quint8 on the freezed range. Negative results become 0."""
    return run(QuantizedMatMulWithBiasAndRequantize, locals())


def QuantizedMatMulWithBiasAndReluAndRequantize(
    a: ArrayLike, b: ArrayLike, bias: ArrayLike, min_a: ArrayLike, max_a: ArrayLike, min_b: ArrayLike,
    max_b: ArrayLike, min_freezed_output: ArrayLike, max_freezed_output: ArrayLike,
    Toutput: DTypeLike | None = "quint8", transpose_a: bool = False, transpose_b: bool = False,
    input_quant_mode: str = "MIN_FIRST", name: str | None = None,
    *, T1: DTypeLike | None = None, T2: DTypeLike | None = None, Tbias: DTypeLike | None = None,
) -> MatMulOutputs:  # fmt: skip
    """`QuantizedMatMulWithBias` and ReLU, rounded once to quint8 on the freezed range."""
    return run(QuantizedMatMulWithBiasAndReluAndRequantize, locals())

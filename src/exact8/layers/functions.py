"""Each operator as one call. These pack their weights every time: for repeated use, configure a layer."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from exact8.isa import current_isa
from exact8.numerics import Array, DType, Quantization, Rounding
from exact8.runtime import resolve_threads

from . import checks
from .arithmetic import Add, Multiply
from .checks import FLOAT16, FLOAT32, TensorInfo
from .conversion import Dequantize, Quantize, Requantize
from .convolution import Conv2D
from .layer import Layer
from .matmul import MatMul
from .symmetric import HybridFullyConnected, QuantizeSymmetric


class _ClampOptions(TypedDict, total=False):
    out_dtype: DTypeLike | None
    relu: bool
    clamp: tuple[float | None, float | None] | None
    rounding: Rounding


class _OutputOptions(_ClampOptions, total=False):
    out_quant: Quantization | None


class _BinaryOptions(_OutputOptions, total=False):
    a_quant: Quantization
    b_quant: Quantization


class _MatMulOptions(_BinaryOptions, total=False):
    transpose_a: bool
    transpose_b: bool


class _ConvOptions(_OutputOptions, total=False):
    x_quant: Quantization
    weight_quant: Quantization
    strides: int | Sequence[int]
    dilations: int | Sequence[int]
    padding: str | int | Sequence[int | Sequence[int]]
    groups: int
    summand_quant: Quantization | None
    presum_quant: Quantization | None
    presum_dtype: DTypeLike


def _run(layer: Layer, *inputs: ArrayLike) -> Array:
    result: Array = layer.run(*inputs)
    return result


def matmul(a: ArrayLike, b: ArrayLike, bias: ArrayLike | None = None, **options: Unpack[_MatMulOptions]) -> Array:
    """`a @ b + bias` for uint8 or int8 operands: by default the exact sums, in int32. See `MatMul`."""
    return _run(MatMul(**options)._configure(a, b, bias, reused=False), a)


def conv2d(
    x: ArrayLike, weights: ArrayLike, bias: ArrayLike | None = None, summand: ArrayLike | None = None,
    **options: Unpack[_ConvOptions],
) -> Array:  # fmt: skip
    """Convolve NHWC `x` with HWIO `weights`: by default the exact sums, in int32. See `Conv2D`."""
    layer = Conv2D(**options)._configure(x, weights, bias, summand, reused=False)
    return _run(layer, x) if summand is None else _run(layer, x, summand)


def multiply(a: ArrayLike, b: ArrayLike, **options: Unpack[_BinaryOptions]) -> Array:
    """`a * b` with broadcasting. See `Multiply`."""
    return _run(Multiply(**options).configure(a, b), a, b)


def add(a: ArrayLike, b: ArrayLike, **options: Unpack[_BinaryOptions]) -> Array:
    """`a + b` with broadcasting. See `Add`."""
    return _run(Add(**options).configure(a, b), a, b)


def quantize(
    x: ArrayLike, out_quant: Quantization, out_dtype: DTypeLike = np.uint8, *, rounding: Rounding = "half_even"
) -> Array:
    """Reals to codes. See `Quantize`."""
    return _run(Quantize(out_quant=out_quant, out_dtype=out_dtype, rounding=rounding).configure(x), x)


def dequantize(x: ArrayLike, x_quant: Quantization, out_dtype: DTypeLike = np.float32) -> Array:
    """Codes to reals. See `Dequantize`."""
    return _run(Dequantize(x_quant=x_quant, out_dtype=out_dtype).configure(x), x)


def requantize(x: ArrayLike, x_quant: Quantization, out_quant: Quantization, **options: Unpack[_ClampOptions]) -> Array:
    """Codes to other codes, by default uint8. See `Requantize`."""
    return _run(Requantize(x_quant=x_quant, out_quant=out_quant, **options).configure(x), x)


def quantize_symmetric(x: ArrayLike) -> tuple[Array, Array]:
    """int8 codes of the shape of `x`, and one scale a row in its dtype. See `QuantizeSymmetric`."""
    x = checks.as_array("x", x)
    dtype = x.dtype if x.dtype == FLOAT32 else checks.as_dtype("x", x.dtype, (FLOAT16, FLOAT32))
    codes, scales = _symmetric_layer(dtype, current_isa().name, resolve_threads(None)).run(x)
    return codes, scales


@functools.lru_cache(16)
def _symmetric_layer(dtype: DType, _isa: str, _threads: int) -> Layer:
    """It has no weights, so one layer serves every call in the same environment."""
    return QuantizeSymmetric().configure(TensorInfo((0, 0), dtype))


def hybrid_fully_connected(
    x: ArrayLike, weights: ArrayLike, bias: ArrayLike | None = None, *,
    weight_scale: ArrayLike, weights_transposed: bool = False, relu: bool = False,
) -> Array:  # fmt: skip
    """Float `x` times int8 `weights` [N, K], plus `bias`. See `HybridFullyConnected`."""
    operator = HybridFullyConnected(weight_scale=weight_scale, weights_transposed=weights_transposed, relu=relu)
    return _run(operator._configure(x, weights, bias, reused=False), x)

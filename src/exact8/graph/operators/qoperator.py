"""Operators that carry their own scales. Each is its float operator between a dequantize and a quantize."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ..registry import operator, together
from ..tracing import movement, quantized
from ..tracing.matmul import integer_matmul, matmul
from ..tracing.products import IntegerOperand, scale_sums
from ..tracing.quantized import Dequantized
from ..tracing.tensor import FLOAT32, INT8, INT32, UINT8, Tensor, broadcast_shapes, normalize_axis, require
from ..tracing.windows import slides_of, window_problem, with_channels_last
from . import elementwise, linear, normalization, pooling
from .convolutions import CONVOLUTION_CHECKS
from .quantization import dequantize, dynamic_quantize, per_column, per_row, zero_point_or_default
from .shape import distinct_axes


def _single(parameter: Tensor) -> Tensor:
    if parameter.size != 1:
        raise ValueError(f"a scale or zero point has shape {parameter.shape}, but must be one number")
    return parameter.reshape(())


def _real(
    codes: Tensor, scale: Tensor, zero_point: Tensor | None, lay: Callable[[Tensor], Tensor] = _single
) -> Dequantized:
    if codes.dtype not in (UINT8, INT8):
        raise TypeError(f"codes must be uint8 or int8, not {codes.dtype}")
    return Dequantized(codes, lay(scale), lay(zero_point_or_default(zero_point, codes.dtype)))


def _codes(y: Tensor, scale: Tensor, zero_point: Tensor | None, like: Tensor, *, rounds_last: bool = False) -> Tensor:
    """Without a zero point, they have the type of `like`. ONNX Runtime `rounds_last`, after it, in some operators."""
    quantize = quantized.quantize_after_zero_point if rounds_last else quantized.quantize
    return quantize(y, _single(scale), _single(zero_point_or_default(zero_point, like.dtype)))


@operator("QLinearConv", "com.microsoft.QLinearConv", checks=CONVOLUTION_CHECKS)
def conv(
    x: Tensor, x_scale: Tensor, x_zero_point: Tensor, w: Tensor, w_scale: Tensor, w_zero_point: Tensor,
    y_scale: Tensor, y_zero_point: Tensor, bias: Tensor | None = None, *, auto_pad: str = "NOTSET",
    channels_last: int = 0, dilations: Sequence[int] = (), group: int = 1, kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (), strides: Sequence[int] = (),
) -> Tensor:  # fmt: skip
    if bias is not None:
        require(INT32, bias)

    def convolve(codes: Tensor) -> Tensor:
        y = linear.conv(
            _real(codes, x_scale, x_zero_point), dequantize(w, w_scale, w_zero_point, axis=0), bias,
            auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape, pads=pads, strides=strides,
        )  # fmt: skip
        return _codes(y, y_scale, y_zero_point, x)

    return _on_images(convolve, x, channels_last)


@operator("QLinearMatMul")
def matmul_(
    a: Tensor, a_scale: Tensor, a_zero_point: Tensor, b: Tensor, b_scale: Tensor, b_zero_point: Tensor,
    y_scale: Tensor, y_zero_point: Tensor,
) -> Tensor:  # fmt: skip
    y = matmul(_real(a, a_scale, a_zero_point, per_row), _real(b, b_scale, b_zero_point, per_column))
    return quantized.quantize(y, per_row(y_scale), per_row(y_zero_point))


@operator("com.microsoft.QGemm", checks=[together("y_scale", "y_zero_point")])
def gemm(
    a: Tensor, a_scale: Tensor, a_zero_point: Tensor, b: Tensor, b_scale: Tensor, b_zero_point: Tensor | None = None,
    c: Tensor | None = None, y_scale: Tensor | None = None, y_zero_point: Tensor | None = None, *,
    alpha: float = 1.0, transA: int = 0, transB: int = 0,
) -> Tensor:  # fmt: skip
    """C counts in steps of the sums, so alpha scales it too."""
    if c is not None:
        require(INT32, c)
    operands = _real(a, a_scale, a_zero_point), dequantize(b, b_scale, b_zero_point, axis=0 if transB else 1)
    y = linear.gemm(*operands, c, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return y if y_scale is None else _codes(y, y_scale, y_zero_point, a)


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_to_float(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None, bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The scales broadcast against the result, because ONNX Runtime's optimiser writes them in either order."""
    require(FLOAT32, a_scale, b_scale, *([bias] if bias else []))
    left = IntegerOperand(a, per_row(zero_point_or_default(a_zero_point, a.dtype)))
    right = IntegerOperand(b, per_column(zero_point_or_default(b_zero_point, b.dtype)))
    sums = integer_matmul(left, right)
    scales = per_column(a_scale), per_column(b_scale)
    if broadcast_shapes([sums.shape, *(x.shape for x in (*scales, bias) if x)]) != sums.shape:
        raise ValueError(f"its scales or bias do not fit a result of shape {sums.shape}")
    return scale_sums(lambda _: sums, left.sum_bound(right, a.shape[-1]), scales, bias)


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero_point: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero_point = dynamic_quantize(a)
    return matmul_to_float(codes, b, scale, b_scale, zero_point, b_zero_point, bias)


def _binary(
    combine: Callable[[Tensor, Tensor], Tensor], a: Tensor, a_scale: Tensor, a_zero_point: Tensor | None, b: Tensor,
    b_scale: Tensor, b_zero_point: Tensor | None, c_scale: Tensor, c_zero_point: Tensor | None = None,
) -> Tensor:  # fmt: skip
    c = combine(_real(a, a_scale, a_zero_point), _real(b, b_scale, b_zero_point))
    return _codes(c, c_scale, c_zero_point, a, rounds_last=True)


operator("com.microsoft.QLinearAdd", elementwise=True)(functools.partial(_binary, quantized.add))
operator("com.microsoft.QLinearMul", elementwise=True)(functools.partial(_binary, quantized.multiply))


@operator("com.microsoft.QLinearSigmoid", elementwise=True)
def sigmoid(
    x: Tensor, x_scale: Tensor, x_zero_point: Tensor | None, y_scale: Tensor, y_zero_point: Tensor | None = None
) -> Tensor:
    return _codes(elementwise.function("sigmoid", _real(x, x_scale, x_zero_point)), y_scale, y_zero_point, x)


@operator("com.microsoft.QLinearLeakyRelu", elementwise=True)
def leaky_relu(
    x: Tensor, x_scale: Tensor, x_zero_point: Tensor | None, y_scale: Tensor, y_zero_point: Tensor | None = None, *,
    alpha: float = 0.01,
) -> Tensor:  # fmt: skip
    return _codes(elementwise.leaky_relu(_real(x, x_scale, x_zero_point), alpha=alpha), y_scale, y_zero_point, x)


@operator("com.microsoft.QLinearWhere", elementwise=True)
def where(
    condition: Tensor, x: Tensor, x_scale: Tensor, x_zero_point: Tensor, y: Tensor, y_scale: Tensor,
    y_zero_point: Tensor, z_scale: Tensor, z_zero_point: Tensor,
) -> Tensor:  # fmt: skip
    choices = _real(x, x_scale, x_zero_point), _real(y, y_scale, y_zero_point)
    return elementwise.where(condition, *(_codes(choice, z_scale, z_zero_point, x) for choice in choices))


@operator("com.microsoft.QLinearSoftmax")
def softmax(
    x: Tensor, x_scale: Tensor, x_zero_point: Tensor | None, y_scale: Tensor, y_zero_point: Tensor | None = None, *,
    axis: int = -1, opset_: int,
) -> Tensor:  # fmt: skip
    y = normalization.softmax(False, _real(x, x_scale, x_zero_point), axis=axis, opset=opset_)
    return _codes(y, y_scale, y_zero_point, x)


@operator("com.microsoft.QLinearConcat")
def concat(y_scale: Tensor, y_zero_point: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    if not inputs or len(inputs) % 3:
        raise ValueError("each tensor to join needs a scale and a zero point")
    triples = zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)
    parts = [_codes(_real(*triple), y_scale, y_zero_point, y_zero_point) for triple in triples]
    return movement.concatenate(parts, normalize_axis(axis, parts[0].rank))


def _on_images(operation: Callable[[Tensor], Tensor], x: Tensor, channels_last: int) -> Tensor:
    if x.rank < 3:
        raise ValueError(f"an input of shape {x.shape} has no spatial dimension")
    return with_channels_last(operation, x) if channels_last else operation(x)


@operator("com.microsoft.QLinearAveragePool", checks=[window_problem])
def average_pool(
    x: Tensor, x_scale: Tensor, x_zero_point: Tensor | None, y_scale: Tensor, y_zero_point: Tensor | None = None, *,
    kernel_shape: Sequence[int], auto_pad: str = "NOTSET", ceil_mode: int = 0, channels_last: int = 0,
    count_include_pad: int = 0, pads: Sequence[int] = (), strides: Sequence[int] = (),
) -> Tensor:  # fmt: skip
    def pool(codes: Tensor) -> Tensor:
        slides = slides_of(codes.shape, kernel_shape, strides, (), pads, auto_pad)
        real = _real(codes, x_scale, x_zero_point)
        y = pooling.mean_of_windows(real, slides, ceil_mode, count_include_pad, counts_overhang=True)
        # ONNX Runtime hands a window that is the whole image to its global pool, which rounds first.
        is_global = tuple(kernel_shape) == codes.shape[2:] and all(slide.padding == (0, 0) for slide in slides)
        return _codes(y, y_scale, y_zero_point, x, rounds_last=not is_global)

    return _on_images(pool, x, channels_last)


@operator("com.microsoft.QLinearGlobalAveragePool")
def global_average_pool(
    x: Tensor, x_scale: Tensor, x_zero_point: Tensor, y_scale: Tensor, y_zero_point: Tensor, *, channels_last: int = 0
) -> Tensor:
    def pool(codes: Tensor) -> Tensor:
        return _codes(pooling.global_average_pool(_real(codes, x_scale, x_zero_point)), y_scale, y_zero_point, x)

    return _on_images(pool, x, channels_last)


@operator("com.microsoft.QLinearReduceMean")
def reduce_mean(
    x: Tensor, x_scale: Tensor, x_zero_point: Tensor | None, y_scale: Tensor, y_zero_point: Tensor | None = None, *,
    axes: Sequence[int], keepdims: int,
) -> Tensor:  # fmt: skip
    chosen = distinct_axes(np.array(axes), x.rank) or range(x.rank)
    y = _codes(pooling.mean_over(_real(x, x_scale, x_zero_point), chosen), y_scale, y_zero_point, x)
    return y if keepdims else y.reshape(tuple(size for axis, size in enumerate(x.shape) if axis not in chosen))

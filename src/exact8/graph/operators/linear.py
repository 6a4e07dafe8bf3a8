"""Matmul and convolution on float32 tensors, which run in integers where those are dequantized."""

from __future__ import annotations

import math
from collections.abc import Sequence

from exact8.numerics import Shape

from ..registry import Quantizations, operator
from ..tracing import quantized
from ..tracing.matmul import matmul
from ..tracing.tensor import Tensor, broadcast_shapes
from ..tracing.windows import slides_of
from .convolutions import CONVOLUTION_CHECKS, convolve, taps_of


@operator("MatMul", takes_codes=Quantizations.ANY)
def matmul_(a: Tensor, b: Tensor) -> Tensor:
    return matmul(a, b)


def _check_summand(c: Tensor | None, shape: Shape) -> None:
    if c is not None and broadcast_shapes([shape, c.shape]) != shape:
        raise ValueError(f"C has shape {c.shape}, which does not broadcast to {shape}")


@operator("Gemm", takes_codes=Quantizations.ANY)
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0,
    transB: int = 0,
) -> Tensor:  # fmt: skip
    if a.rank != 2 or b.rank != 2:
        raise ValueError(f"its inputs must be matrices, but have shapes {a.shape} and {b.shape}")
    if a.dtype.kind in "iu" and (alpha % 1 or beta % 1):
        raise ValueError(f"for {a.dtype}, alpha and beta must be whole numbers, not {alpha} and {beta}")
    a, b = a.transpose((1, 0)) if transA else a, b.transpose((1, 0)) if transB else b
    _check_summand(c, (a.shape[0], b.shape[1]))
    if c is None or beta == 0:
        return quantized.times(matmul(a, b), alpha)
    if alpha == beta:
        return quantized.times(matmul(a, b, c), alpha)
    return quantized.add(quantized.times(matmul(a, b), alpha), quantized.times(c, beta))


@operator("Gemm", when=lambda node: node.opset >= 29, takes_codes=Quantizations.ANY)
def stacked_gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0,
    transB: int = 0,
) -> Tensor:  # fmt: skip
    """From opset 29 on, A may have any rank from 1."""
    if a.rank in (0, 2) or b.rank != 2:
        return gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    if transA and a.rank > 1:
        a = a.transpose((*range(a.rank - 2), a.rank - 1, a.rank - 2))
    rows, shape = math.prod(a.shape[:-1]), (*a.shape[:-1], b.shape[0 if transB else 1])
    _check_summand(c, shape)
    if c is not None and c.rank > 1:
        c = c.broadcast_to(shape).reshape((rows, shape[-1]))
    return gemm(a.reshape((rows, a.shape[-1])), b, c, alpha=alpha, beta=beta, transB=transB).reshape(shape)


@operator("Conv", takes_codes=Quantizations.ANY, checks=CONVOLUTION_CHECKS)
def conv(
    x: Tensor, w: Tensor, b: Tensor | None = None, *, auto_pad: str = "NOTSET", dilations: Sequence[int] = (),
    group: int = 1, kernel_shape: Sequence[int] = (), pads: Sequence[int] = (), strides: Sequence[int] = (),
) -> Tensor:  # fmt: skip
    slides = slides_of(x.shape, taps_of(x, w, kernel_shape), strides, dilations, pads, auto_pad)
    return convolve(x, w, b, slides, group)

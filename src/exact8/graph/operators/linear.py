"""Matmul and convolution on float32 tensors, which run in integers where those are dequantized."""

from __future__ import annotations

from collections.abc import Sequence

from .. import quantized
from ..convolution import convolution
from ..matmul import matmul
from ..registry import operator
from ..tensor import Tensor, broadcast_shapes
from ..windows import slides_of, window_of


@operator("MatMul")
def matmul_(a: Tensor, b: Tensor) -> Tensor:
    return matmul(a, b)


@operator("Gemm")
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0,
    transB: int = 0,
) -> Tensor:  # fmt: skip
    if a.rank != 2 or b.rank != 2:
        raise ValueError(f"its inputs must be matrices, but have shapes {a.shape} and {b.shape}")
    a, b = a.transpose((1, 0)) if transA else a, b.transpose((1, 0)) if transB else b
    shape = (a.shape[0], b.shape[1])
    if c is not None and broadcast_shapes([shape, c.shape]) != shape:
        raise ValueError(f"C has shape {c.shape}, which does not broadcast to {shape}")
    if c is None or beta == 0:
        return quantized.times(matmul(a, b), alpha)
    if alpha == beta:
        return quantized.times(matmul(a, b, c), alpha)
    return quantized.add(quantized.times(matmul(a, b), alpha), quantized.times(c, beta))


@operator("Conv")
def conv(
    x: Tensor, w: Tensor, b: Tensor | None = None, *, auto_pad: str = "NOTSET", dilations: Sequence[int] = (),
    group: int = 1, kernel_shape: Sequence[int] = (), pads: Sequence[int] = (), strides: Sequence[int] = (),
) -> Tensor:  # fmt: skip
    slides = slides_of(x.shape, kernel_shape or w.shape[2:], strides, dilations, pads, auto_pad)
    return convolution(x, w, b, window_of(slides), group)

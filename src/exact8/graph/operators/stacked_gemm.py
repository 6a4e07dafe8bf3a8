"""Gemm from opset 29 on, where A may have any rank from 1."""

from __future__ import annotations

import math

from ..registry import operator
from ..tensor import Tensor, broadcast_shapes
from .linear import gemm


@operator("Gemm", when=lambda node: node.opset >= 29)
def stacked_gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0,
    transB: int = 0,
) -> Tensor:  # fmt: skip
    if a.rank in (0, 2) or b.rank != 2:
        return gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    if transA and a.rank > 1:
        a = a.transpose((*range(a.rank - 2), a.rank - 1, a.rank - 2))
    rows, shape = math.prod(a.shape[:-1]), (*a.shape[:-1], b.shape[0 if transB else 1])
    if c is not None and broadcast_shapes([shape, c.shape]) != shape:
        raise ValueError(f"C has shape {c.shape}, which does not broadcast to {shape}")
    if c is not None and c.rank > 1:
        c = c.broadcast_to(shape).reshape((rows, shape[-1]))
    return gemm(a.reshape((rows, a.shape[-1])), b, c, alpha=alpha, beta=beta, transB=transB).reshape(shape)

"""Pooling by the p-norm."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from exact8.kernels.rows.reduction import Reduction

from ..registry import operator
from ..tracing.reductions import reduce
from ..tracing.tensor import Tensor, apply, require_floats
from ..tracing.windows import pool, slides_of
from .elementwise import power
from .pooling import with_overhang


def _norm(x: Tensor, p: int, total: Callable[[Tensor], Tensor]) -> Tensor:
    require_floats(x)
    if p < 1:
        raise ValueError(f"p is {p}, and must be at least 1")
    magnitudes = apply("absolute", x)
    if p == 1:
        return total(magnitudes)
    if p == 2:
        return apply("sqrt", total(magnitudes * magnitudes))
    return power(total(power(magnitudes, Tensor.constant(p, x.dtype))), Tensor.constant(1 / p, x.dtype))


@operator("LpPool")
def lp_pool(
    x: Tensor, *, kernel_shape: Sequence[int], auto_pad: str = "NOTSET", ceil_mode: int = 0,
    dilations: Sequence[int] = (), p: int = 2, pads: Sequence[int] = (), strides: Sequence[int] = (),
) -> Tensor:  # fmt: skip
    slides = slides_of(x.shape, kernel_shape, strides, dilations, pads, auto_pad)
    slides = with_overhang(slides, x.shape[2:], ceil_mode)
    return _norm(x, p, lambda powers: pool(powers, slides, Reduction.SUM))


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return _norm(x, p, lambda powers: reduce(powers, range(2, x.rank), Reduction.SUM))

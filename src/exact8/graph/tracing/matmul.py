"""Matmul on traced tensors, in integers whenever both operands are 8-bit codes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from exact8.jit import F32
from exact8.kernels.formula.terms import accumulator
from exact8.kernels.matmul.multipliers import PackedWeights
from exact8.kernels.matmul.operands import RightOperand
from exact8.kernels.rows.reduction import Reduction
from exact8.kernels.view import View
from exact8.numerics import Array, Shape, row_count
from exact8.plan.operations import MatrixProduct
from exact8.sizes import same

from . import products
from .blocks import BlockDequantized, block_matmul
from .products import IntegerOperand
from .quantized import Dequantized
from .reductions import reduce
from .tensor import FLOAT32, INT32, Tensor, broadcast_shapes, require


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """`a @ b + bias` with NumPy's rules. The bias is as for `scale_sums`."""
    if isinstance(b, BlockDequantized) and (panels := b.panels(1)):
        result = block_matmul(a, panels, has_integer_sums=False)
        return result if bias is None else result + bias
    a, b = (x.plain() if isinstance(x, BlockDequantized) else x for x in (a, b))
    if a.rank == 1 or b.rank == 1:
        return _with_vectors(lambda x, y: matmul(x, y, bias), a, b)
    shape, reason = _result_shape(a, b), products.why_float(a, b, [-1], [-2])
    if reason is None:
        assert isinstance(a, Dequantized)
        assert isinstance(b, Dequantized)
        left, right = IntegerOperand(a.codes, a.zero_point), IntegerOperand(b.codes, b.zero_point)
        sums = functools.partial(integer_matmul, left, right)
        return products.scale_sums(sums, left.sum_bound(right, a.shape[-1]), (a.scale, b.scale), bias)
    if a.dtype != FLOAT32 and a.dtype.itemsize >= INT32.itemsize:  # Too rare to have a kernel of its own.
        terms = a.reshape((*a.shape, 1)) * b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))
        total = reduce(terms, [terms.rank - 2], Reduction.SUM).to(a.dtype).reshape(shape)
        return total if bias is None else total + bias
    require(FLOAT32, a, b)
    producer = MatrixProduct(_left(a, b), RightOperand(_pack(b, shape)[0]), b.shape[:-2], why_float=reason)
    result = Tensor.produced(accumulator(F32), FLOAT32, shape, producer)
    return result if bias is None else result + bias


def integer_matmul(a: IntegerOperand, b: IntegerOperand, bias: Array | int = 0) -> Tensor:
    """The exact int32 sums of the centred codes, plus a bias that is known to fit."""
    if a.codes.rank == 1 or b.codes.rank == 1:
        return _with_vectors(
            lambda x, y: integer_matmul(IntegerOperand(x, a.zero_point), IntegerOperand(y, b.zero_point), bias),
            a.codes,
            b.codes,
        )
    shape, (*batch, depth, columns) = _result_shape(a.codes, b.codes), b.codes.shape
    products.check_codes(a, b, [-1], [-2], depth)
    weights, sums = _pack(b.codes, shape)
    product = products.product_of(weights, sums, (a.codes.dtype, b.codes.dtype), b.zero_point, (*batch, 1, columns))
    producer = MatrixProduct(_left(a.codes, b.codes), product.operand, tuple(batch))
    return Tensor.produced(product.exact_sums(products.integers(a.zero_point), bias), INT32, shape, producer)


def _with_vectors(multiply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    result = multiply(a.reshape((1, *a.shape)) if a.rank == 1 else a, b.reshape((*b.shape, 1)) if b.rank == 1 else b)
    *batch, rows, columns = result.shape
    return result.reshape((*batch, *[rows] * (a.rank > 1), *[columns] * (b.rank > 1)))


def _result_shape(a: Tensor, b: Tensor) -> Shape:
    if a.rank < 2 or b.rank < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    return (*broadcast_shapes([a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-1])


def _pack(b: Tensor, result: Shape) -> tuple[PackedWeights, View | None]:
    rows = row_count(result) if same(math.prod(b.shape[:-2]), 1) else result[-2]
    return products.pack(b, lambda weights: weights, "matmul", rows)


def _left(a: Tensor, b: Tensor) -> View:
    view = a.stored(range(a.rank))
    has_contiguous_rows = same(view.strides[-1], a.dtype.itemsize) or same(a.shape[-1], 1)
    is_readable = has_contiguous_rows and (not same(math.prod(b.shape[:-2]), 1) or view.as_matrix())
    return view if is_readable else a.dense()

"""Matmul on traced tensors, in integers whenever both operands are 8-bit codes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from exact8.jit import F32
from exact8.kernels.formula.elementwise import Evaluator, stage_in_place
from exact8.kernels.formula.terms import accumulator
from exact8.kernels.matmul.attention import MAX_HEAD_BYTES, Stages, attention_step
from exact8.kernels.matmul.gemm import gemm_step
from exact8.kernels.matmul.operands import Activations, RightOperand, batch_planes
from exact8.kernels.matmul.packing import PackedWeights
from exact8.kernels.rows.reduction import Reduction
from exact8.kernels.view import View
from exact8.numerics import Array, Shape, row_count
from exact8.runtime import Step

from . import products
from .products import IntegerOperand
from .quantized import Dequantized
from .reductions import reduce
from .tensor import FLOAT32, INT32, Producer, Tensor, broadcast_shapes, require
from .trace import Label, Trace


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """`a @ b + bias` with NumPy's rules. The bias is as for `scale_sums`."""
    if a.rank == 1 or b.rank == 1:
        return _with_vectors(lambda x, y: matmul(x, y, bias), a, b)
    shape, reason = _result_shape(a, b), products.why_float(a, b, [-1], [-2])
    if reason is None:
        assert isinstance(a, Dequantized)
        assert isinstance(b, Dequantized)
        left, right = IntegerOperand(a.codes, a.zero_point), IntegerOperand(b.codes, b.zero_point)
        sums = functools.partial(integer_matmul, left, right)
        return products.scale_sums(sums, a.shape[-1] * left.reach * right.reach, (a.scale, b.scale), bias)
    if a.dtype.kind in "iu" and a.dtype.itemsize >= INT32.itemsize:  # Too rare to have a kernel of its own.
        terms = a.reshape((*a.shape, 1)) * b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))
        total = reduce(terms, [terms.rank - 2], Reduction.SUM).to(a.dtype).reshape(shape)
        return total if bias is None else total + bias
    require(FLOAT32, a, b)
    producer = _attention(a.plain(), b, shape, reason) or _float_product(a, b, shape, reason)
    result = Tensor.produced(accumulator(F32), FLOAT32, shape, producer)
    return result if bias is None else result + bias


def _float_product(a: Tensor, b: Tensor, shape: Shape, reason: str) -> Producer:
    trace = Trace.current()
    node, label = trace.node, Label(f"matmul, {trace.isa.float_dot}", "float", reason)

    def prepare() -> Callable[[Evaluator], Step]:
        with trace.within(node):
            return _step(a, b.shape, shape, RightOperand(_pack(b, shape)[0]))

    if products.is_static(b):
        return Producer(prepare(), label)
    # Packing waits, in case these are scores. The operands do not, or a chain of products would nest.
    a, b = Tensor.of(_with_contiguous_rows(a)), Tensor.of(b.stored())
    return Producer(lambda output: prepare()(output), label, factors=(a, b))


def _attention(probabilities: Tensor, values: Tensor, shape: Shape, reason: str) -> Producer | None:
    """One kernel for this product, the softmax that its left operand waits for, and the product before that."""
    scores = probabilities.waits_for and probabilities.waits_for.scores
    if not scores or products.is_static(values):
        return None
    stored_values = values.stored()  # If they follow from either of the two, that one now waits no longer.
    factors = probabilities.waits_for and scores.waits_for and scores.waits_for.factors
    if not factors or scores.shape != probabilities.shape or probabilities.shape[:-1] != shape[:-1]:
        return None
    queries, keys = (factor.stored() for factor in factors)
    head_bytes = keys.shape[-1] * (keys.shape[-2] + values.shape[-1]) * FLOAT32.itemsize
    if not (queries.size and keys.size and values.size) or head_bytes > MAX_HEAD_BYTES:
        return None
    trace = Trace.current()
    first, second = (stage_in_place(trace.isa, x.term(), x.shape) for x in (scores, probabilities))

    def step(output: Evaluator) -> Step:
        return attention_step(trace.isa, queries, keys, stored_values, Stages(first, second, output), trace.threads)

    return Producer(step, Label(f"attention, {trace.isa.float_dot}", "float", reason))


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
    producer = Producer(_step(a.codes, b.codes.shape, shape, product.operand), Label(f"matmul, {weights}", "int8"))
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
    stack = (math.prod(b.shape[:-2]), *b.shape[-2:])
    rows = row_count(result) if stack[0] == 1 else result[-2]
    return products.pack(b, lambda weights: weights.reshape(stack), "matmul", rows)


def _with_contiguous_rows(a: Tensor) -> View:
    view = a.stored(range(a.rank))
    return view if view.strides[-1] == a.dtype.itemsize or a.shape[-1] == 1 else a.dense()


def _step(a: Tensor, b_shape: Shape, result: Shape, operand: RightOperand) -> Callable[[Evaluator], Step]:
    trace, rows = Trace.current(), row_count(result)
    left = _with_contiguous_rows(a)
    if math.prod(b_shape[:-2]) == 1:
        left = left.reshape((rows, a.shape[-1])) or a.dense()

    def step(output: Evaluator) -> Step:
        planes = batch_planes(left, b_shape[:-2], range(rows))
        return gemm_step(trace.isa, Activations.matrix(left), operand, planes, output, trace.threads)

    return step

"""Matrix multiplication."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from exact8.isa import Isa, current_isa
from exact8.kernels.formula import stages
from exact8.kernels.matmul.multipliers import PackedWeights
from exact8.kernels.matmul.packing import pack_weights
from exact8.kernels.matmul.product import Product
from exact8.kernels.view import View
from exact8.numerics import MAX_RANK, Array, Codes, Quantization, Shape, row_count, sum_bound
from exact8.plan.operations import MatrixProduct, Stage
from exact8.runtime import argument

from . import checks
from .checks import BYTES, TensorInfo, TensorLike
from .layer import Job, Layer, Verdict, verdict
from .options import OutputOptions, check_bias, check_headroom


@dataclass(frozen=True, eq=False)
class _Problem:
    """A checked matmul. Shapes are as multiplied, with a vector made a matrix."""

    a_shape: Shape
    b_shape: Shape
    a: Codes
    b: Codes
    bias: Array | None
    bound: int
    """On the magnitude of the sums, before the bias."""
    output: stages.ResultFormat
    result: TensorInfo


@dataclass(frozen=True, kw_only=True, eq=False)
class MatMul(OutputOptions):
    """`a @ b + bias`, for uint8 or int8 operands with NumPy's rules for batches and vectors.

    `b` is the weights. An int32 bias counts in steps of the two scales' product, and a float one is real.
    """

    a_quant: Quantization = field(default_factory=Quantization)
    """Per tensor, or per row of the result."""
    b_quant: Quantization = field(default_factory=Quantization)
    """Per tensor, or per column of the result."""
    transpose_a: bool = False
    transpose_b: bool = False

    def validate(self, a: TensorLike, b: TensorLike, bias: TensorLike | None = None) -> Verdict:
        """Whether `configure` would succeed. Each operand may be just a `TensorInfo`."""
        return verdict(self._check, a, b, bias)

    def configure(self, a: TensorLike, b: ArrayLike, bias: ArrayLike | None = None) -> Layer:
        """Pack `b`, tuned for inputs like `a`. The layer is run as `run(a)`."""
        return self._configure(a, b, bias, reused=True)

    def _configure(self, a: TensorLike, b: ArrayLike, bias: ArrayLike | None, *, reused: bool) -> Layer:
        b, bias = checks.as_array("b", b), None if bias is None else checks.as_array("bias", bias)
        problem, isa = self._check(a, b, bias), current_isa()
        weights = _pack(isa, problem, b.swapaxes(-1, -2) if self.transpose_b else b, reused=reused)
        options, b_info = checks.snapshot(self), TensorInfo(b.shape, b.dtype)
        return Layer(
            isa,
            {"a": problem.a.dtype},
            lambda a: _plan(options._check(a, b_info, problem.bias), weights),
            description=f"MatMul by {weights}",
            weight_bytes=weights.nbytes,
            transposes_input=self.transpose_a,
        )

    def _check(self, a: TensorLike, b: TensorLike, bias: TensorLike | None) -> _Problem:
        a_info, a_shape = _operand("a", a, self.transpose_a)
        b_info, b_shape = _operand("b", b, self.transpose_b)
        has_rows, has_columns = len(a_shape) > 1, len(b_shape) > 1
        a_shape, b_shape = a_shape if has_rows else (1, *a_shape), b_shape if has_columns else (*b_shape, 1)
        (rows, depth), (b_depth, columns) = a_shape[-2:], b_shape[-2:]
        if depth != b_depth:
            raise ValueError(
                f"a has {depth} columns but b has {b_depth} rows (shapes {a_info.shape} and {b_info.shape})"
            )
        batch = checks.broadcast("the batches of a and b", a_shape[:-2], b_shape[:-2])

        a_codes = checks.quantization(
            "a_quant", self.a_quant, a_info, (-1 if self.transpose_a else -2) if has_rows else None
        )
        b_codes = checks.quantization(
            "b_quant", self.b_quant, b_info, (-2 if self.transpose_b else -1) if has_columns else None
        )
        a_codes, b_codes = _along(a_codes, (-1, 1)), _along(b_codes, (-1,))
        result, output = self._check_output((*batch, *[rows] * has_rows, *[columns] * has_columns))
        if output.codes:
            output = replace(output, codes=_with_unit_axes(output.codes, has_rows, has_columns))
        bias_values, bound = check_bias(bias, columns), sum_bound("a and b", depth, a_codes.reach, b_codes.reach)
        check_headroom(output, a_codes.scale * b_codes.scale, bound, bias_values)
        return _Problem(a_shape, b_shape, a_codes, b_codes, bias_values, bound, output, result)


def _operand(name: str, value: TensorLike, transpose: bool) -> tuple[TensorInfo, Shape]:
    lowest_rank = 2 if checks.flag(f"transpose_{name}", transpose) else 1
    info = checks.tensor(name, value, BYTES, range(lowest_rank, MAX_RANK + 1))
    return info, (*info.shape[:-2], info.shape[-1], info.shape[-2]) if transpose else info.shape


def _along(codes: Codes, shape: Shape) -> Codes:
    scale, zero_point = (part.reshape(shape) if part.ndim else part for part in (codes.scale, codes.zero_point))
    return Codes(codes.dtype, scale, zero_point)


def _with_unit_axes(codes: Codes, has_rows: bool, has_columns: bool) -> Codes:
    """Put back the axes that a vector operand drops from the result."""
    dropped = [axis for axis, is_kept in ((-2, has_rows), (-1, has_columns)) if not is_kept]
    scale, zero_point = (
        np.expand_dims(part, dropped) if part.ndim else part for part in (codes.scale, codes.zero_point)
    )
    return Codes(codes.dtype, scale, zero_point)


def _pack(isa: Isa, problem: _Problem, b: Array, *, reused: bool) -> PackedWeights:
    """`b` is as multiplied."""
    matrices = math.prod(problem.b_shape[:-2])
    rows = row_count(problem.a_shape) if matrices == 1 else problem.a_shape[-2]
    return pack_weights(isa, b.reshape(matrices, *problem.b_shape[-2:]), rows if reused else None)


def _plan(problem: _Problem, weights: PackedWeights) -> Job:
    a_shape, (*b_batch, _, columns) = problem.a_shape, problem.b_shape
    shape = (*np.broadcast_shapes(a_shape[:-2], tuple(b_batch)), a_shape[-2], columns)
    product = Product.of(weights, (problem.a.dtype, problem.b.dtype), problem.b.zero_point, (*b_batch, 1, columns))
    sums = stages.add_bias(functools.partial(product.exact_sums, problem.a.zero_point), problem.bound, problem.bias)
    formula = stages.to_output(sums, problem.a.scale * problem.b.scale, problem.output, problem.bias)
    a = View.dense(argument(0), problem.a.dtype, a_shape)
    stage = Stage(formula, View.dense(argument(1), problem.result.dtype, shape))
    # With a vector for b, the result's last axis is the product's rows.
    rows_each = row_count(shape) // max(row_count(problem.result.shape), 1)
    return Job((problem.result,), [MatrixProduct(a, product.operand, tuple(b_batch), stage=stage)], (), rows_each)

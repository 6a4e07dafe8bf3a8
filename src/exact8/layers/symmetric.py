"""Symmetric quantization with one scale a row, and the fully-connected layer built on it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from exact8.isa import current_isa
from exact8.jit import F32, U8
from exact8.kernels.formula import stages
from exact8.kernels.formula.terms import Term
from exact8.kernels.matmul.multipliers import PackedWeights
from exact8.kernels.matmul.packing import pack_weights
from exact8.kernels.matmul.product import Product
from exact8.kernels.rows.symmetric import SMALLEST_NORMAL
from exact8.kernels.view import View
from exact8.numerics import Array, Codes, Quantization, row_count, sum_bound
from exact8.plan.operations import MatrixProduct, RowQuantization, Stage
from exact8.runtime import argument, temporary

from . import checks
from .checks import FLOAT16, FLOAT32, INT8, TensorInfo, TensorLike
from .layer import Job, Layer, Verdict, argument_view, verdict
from .options import check_bias


def _check_rows(x: TensorLike) -> TensorInfo:
    return checks.tensor("x", x, (FLOAT16, FLOAT32), range(1, 3))


@dataclass(frozen=True)
class QuantizeSymmetric:
    """float16 or float32 [rows, K] to int8 codes in -127..127 and one scale a row. A vector is one row.

    A row of zeros gets the scale 1. A row with NaN or infinity gets codes of 0 and the scale NaN.
    """

    def validate(self, x: TensorLike) -> Verdict:
        """Whether `configure` would succeed. `x` may be just a `TensorInfo`."""
        return verdict(_check_rows, x)

    def configure(self, x: TensorLike) -> Layer:
        """Prepare for inputs like `x`. `run(x)` returns `(codes, scales)`."""
        dtype, isa = _check_rows(x).dtype, current_isa()

        def plan(x: TensorInfo) -> Job:
            values, scales = argument_view(0, _check_rows(x)), TensorInfo((row_count(x.shape),), dtype)
            quantization = RowQuantization(values, argument(1), argument_view(2, scales))
            return Job((TensorInfo(x.shape, INT8), scales), [quantization])

        return Layer(isa, {"x": dtype}, plan, description="QuantizeSymmetric")


@dataclass(frozen=True, eq=False)
class _Problem:
    x: TensorInfo
    weights: Codes
    bias: Array | None
    output: stages.ResultFormat
    result: TensorInfo


@dataclass(frozen=True, kw_only=True, eq=False)
class HybridFullyConnected:
    """Float in, int8 weights [N, K], float out. Each row of `x` is quantized on its own, as by
    `QuantizeSymmetric`, so its result does not depend on the batch. The bias has the dtype of `x`."""

    weight_scale: ArrayLike
    """One number, or one for each output channel."""
    weights_transposed: bool = False
    """The weights are [K, N]."""
    relu: bool = False

    def validate(self, x: TensorLike, weights: TensorLike, bias: TensorLike | None = None) -> Verdict:
        """Whether `configure` would succeed. Each operand may be just a `TensorInfo`."""
        return verdict(self._check, x, weights, bias)

    def configure(self, x: TensorLike, weights: ArrayLike, bias: ArrayLike | None = None) -> Layer:
        """Pack `weights`, tuned for inputs like `x`. The layer is run as `run(x)`."""
        return self._configure(x, weights, bias, reused=True)

    def _configure(self, x: TensorLike, weights: ArrayLike, bias: ArrayLike | None, *, reused: bool) -> Layer:
        weights, bias = checks.as_array("weights", weights), None if bias is None else checks.as_array("bias", bias)
        problem, isa = self._check(x, weights, bias), current_isa()
        matrix = weights if self.weights_transposed else weights.T
        packed = pack_weights(isa, matrix[None], row_count(problem.x.shape) if reused else None)
        options, weight_info = checks.snapshot(self), TensorInfo(weights.shape, weights.dtype)
        return Layer(
            isa,
            {"x": problem.x.dtype},
            lambda x: _plan(options._check(x, weight_info, problem.bias), packed),
            description=f"HybridFullyConnected by {packed}",
            weight_bytes=packed.nbytes,
        )

    def _check(self, x: TensorLike, weights: TensorLike, bias: TensorLike | None) -> _Problem:
        x, weights = _check_rows(x), checks.tensor("weights", weights, [INT8], range(2, 3))
        channels, depth = weights.shape[:: -1 if checks.flag("weights_transposed", self.weights_transposed) else 1]
        if x.shape[-1] != depth:
            raise ValueError(f"x has {x.shape[-1]} columns, but weights of shape {weights.shape} read {depth}")
        scale = checks.scales("weight_scale", self.weight_scale)
        if scale.size != 1 and scale.shape != (channels,):
            raise ValueError(f"weight_scale has shape {scale.shape}, but must be one number or {channels}")
        codes = checks.quantization("weight_scale", Quantization(scale), TensorInfo((channels,), INT8), -1)
        sum_bound("x and weights", depth, codes.reach, codes.reach)
        output = stages.ResultFormat(x.dtype, low=0.0 if checks.flag("relu", self.relu) else -math.inf)
        result = checks.within_limit("the result", TensorInfo((*x.shape[:-1], channels), x.dtype))
        return _Problem(x, codes, check_bias(bias, channels, [x.dtype]), output, result)


def _plan(problem: _Problem, weights: PackedWeights) -> Job:
    x, rows = argument_view(0, problem.x), row_count(problem.x.shape)
    codes = View.dense(temporary(0), INT8, (rows, weights.depth))
    scales = View.dense(temporary(1), FLOAT32, (rows, 1))
    product = Product.of(weights, (INT8, INT8), problem.weights.zero_point, (weights.columns,))
    sums, row_scale = product.exact_sums(np.zeros((), np.int64)).to(F32), Term.load(scales)
    step = row_scale * problem.weights.scale
    has_underflowed = step.apply("less", SMALLEST_NORMAL, type=U8)
    value = has_underflowed.apply("where", sums * row_scale * problem.weights.scale, sums * step, type=F32)
    formula = stages.finish(value if problem.bias is None else value + problem.bias, problem.output)
    out = View.dense(argument(1), x.dtype, (rows, weights.columns))
    operations = (
        RowQuantization(x, codes.ref, scales),
        MatrixProduct(codes, product.operand, (), stage=Stage(formula, out)),
    )
    return Job((problem.result,), operations, (codes.size, rows * FLOAT32.itemsize))

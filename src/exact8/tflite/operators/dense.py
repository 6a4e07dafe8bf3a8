"""Fully connected layers and batches of products."""

from __future__ import annotations

import math

import numpy as np

from exact8.graph.tracing.matmul import integer_matmul, matmul
from exact8.graph.tracing.products import IntegerOperand
from exact8.graph.tracing.tensor import FLOAT32, INT32, Tensor, apply, require
from exact8.numerics import INT32_MAX, Array

from ..model import Declaration, Operation
from .hybrid import quantize_rows, signed_weights
from .stages import activated, as_stored, ratio_of, real_ratio, requantized, to_output
from .table import FLOAT, REAL, builtin

_SAFE_IN_INT32 = 1 << 30


def operand(codes: Tensor, declared: Declaration) -> IntegerOperand:
    codes, zero_point = as_stored(codes, declared)
    return IntegerOperand(codes, Tensor.constant(zero_point, codes.dtype, is_static=True))


def weights_operand(codes: Tensor, declared: Declaration, axis: int) -> IntegerOperand:
    """Weights with a scale for each channel count as symmetric, whatever the file says."""
    declared.along(axis)
    return (
        operand(codes, declared)
        if declared.scales.size == 1
        else IntegerOperand(codes, Tensor.constant(0, codes.dtype))
    )


def bias_of(bias: Tensor | None, channels: int, dtype: np.dtype) -> Tensor | None:
    if bias is not None and (bias.dtype, bias.size) != (dtype, channels):
        raise ValueError(f"its bias is {bias.dtype} of shape {bias.shape}, and must be {channels} of {dtype}")
    return bias and bias.reshape((channels,))


def known_part(bias: Tensor | None) -> Array | int:
    return 0 if bias is None or bias.value is None else bias.value.astype(np.int64)


def plus_the_rest(sums: Tensor, bias: Tensor | None) -> Tensor:
    return sums if bias is None or bias.value is not None else sums + bias


def bound_on_sums(depth: int, bias: Tensor | None) -> int:
    is_known = bias is None or bias.value is not None
    return depth * 255 * 255 + int(np.abs(known_part(bias)).max(initial=0)) if is_known else INT32_MAX


def hybrid_product(
    x: Tensor, weights: Tensor, scales: Array, *, is_asymmetric: bool, is_recurrent: bool = False
) -> Tensor:
    codes, row_scales, zero_points = quantize_rows(x, is_asymmetric=is_asymmetric, is_recurrent=is_recurrent)
    sums = integer_matmul(
        IntegerOperand(codes, zero_points), IntegerOperand(weights, Tensor.constant(0, weights.dtype))
    )
    return sums.to(FLOAT32) * (row_scales * scales[0]) if scales.size == 1 else sums.to(FLOAT32) * row_scales * scales


def _shuffled(operation: Operation) -> str | None:
    return "with shuffled weights" if operation.option("weights_format") else None


@builtin("FULLY_CONNECTED", types=REAL, lacks=_shuffled)
def fully_connected(x: Tensor, weights: Tensor, bias: Tensor | None = None, *, operation: Operation) -> Tensor:
    keeps_axes = operation.option("keep_num_dims")
    if (
        weights.rank != 2
        or not weights.size
        or x.size % weights.shape[1]
        or (keeps_axes and x.shape[-1:] != weights.shape[1:])
    ):
        raise ValueError(f"weights of shape {weights.shape} do not fit an input of shape {x.shape}")
    (channels, depth), declared = weights.shape, operation.input(1)
    if not keeps_axes:
        x = x.reshape((math.prod(x.shape[:-1]) if x.shape[-1:] == (depth,) else x.size // depth, depth))
    if x.dtype == FLOAT32:
        bias, is_asymmetric = bias_of(bias, channels, FLOAT32), operation.option("asymmetric_quantize_inputs")
        if weights.dtype == FLOAT32:
            return activated(matmul(x, weights.transpose((1, 0)), bias), operation)
        matrix = signed_weights(weights, declared).transpose((1, 0))
        y = hybrid_product(x, matrix, declared.along(0)[0], is_asymmetric=is_asymmetric)
        return activated(y if bias is None else y + bias, operation)

    require(x.dtype, weights)
    bias, source, output = bias_of(bias, channels, INT32), operation.input(), operation.output
    operands = operand(x, source), weights_operand(weights.transpose((1, 0)), declared, 0)
    sums = plus_the_rest(integer_matmul(*operands, known_part(bias)), bias)
    if operation.is_micro:
        by = ratio_of(operation, source.scale, declared.scales)
        return requantized(sums, by, operation, bound_on_sums(depth, bias))
    ratio = real_ratio(operation, source.scale, declared.scales)
    reals = sums.to(np.float64) * ratio
    if bound_on_sums(depth, bias) * ratio.max() > _SAFE_IN_INT32:
        reals = apply("clamp", reals, -_SAFE_IN_INT32, _SAFE_IN_INT32)
    return to_output(lambda lift: apply("nearest_away", reals, dtype=INT32) + (output.zero_point + lift), operation)


@builtin("BATCH_MATMUL", types=(*FLOAT, "int8"))
def batch_matmul(a: Tensor, b: Tensor, *, operation: Operation) -> Tensor:
    def arranged(x: Tensor, option: str) -> Tensor:
        if x.rank < 2:
            raise ValueError(f"an input of shape {x.shape} is no matrix")
        return x.transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2)) if operation.option(option) else x

    left, right = map(operation.input, (0, 1))
    if a.dtype == FLOAT32 and b.dtype != FLOAT32:
        matrices, scales = arranged(signed_weights(b, right), "adj_y"), np.array([right.scale])
        return hybrid_product(
            arranged(a, "adj_x"), matrices, scales, is_asymmetric=operation.option("asymmetric_quantize_inputs")
        )
    require(a.dtype, b)
    a, b = arranged(a, "adj_x"), arranged(b, "adj_y")
    if a.dtype == FLOAT32:
        return matmul(a, b)
    sums = integer_matmul(operand(a, left), operand(b, right))
    return (
        sums
        if operation.output.dtype == INT32
        else requantized(sums, ratio_of(operation, left.scale, right.scale), operation)
    )

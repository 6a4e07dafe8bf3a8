"""Rounds weights to int8, so that no engine's int16 sums can saturate and the layer's output changes least.

Without VNNI, x86 kernels add the products of two neighbours along K in a saturating int16. That is safe for all
uint8 inputs if the two weights add up to at most 128 in magnitude. Weights are rounded in order along K, and each
makes up for the errors so far as far as the inputs are correlated (LDLQ: Chee et al., 2023, a form of GPTQ).

Where the inputs' own rounding hides it, the weights get fewer codes, so that exact8's chains can be long.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from exact8.kernels.rows.symmetric import DivideRows, DivideSkewedRows
from exact8.numerics import Array

from .layers import FloatLayer
from .statistics import Moments

_MAX_CODE, _MAX_PAIR = 127, 128
_MAX_BIAS_CODE = 2**29
_LEAST_SCALE = 2.0**-60
_STRETCHES = (1.0, 1.08, 1.17, 1.28, 1.42, 1.6, 1.8, 2.0)
"""Scales to try, over the one that just fits the largest weight. At 2 no pair is too large."""
# A chain of 64 codes is two sums of 32, each safe if its codes' norm times its weights' is under 2^15. This leaves
# the codes over twice their usual norm. Past that spread, the kernels' own limit on the codes binds first.
_CHAIN, _NORM_TIMES_SPREAD, _WIDEST_SPREAD = 64, 2300, 21
_LARGE_LAYER, _NOISE_OF_LARGE_LAYERS = 1 << 14, 3
"""A layer with so many weights takes enough time to be allowed this multiple of its input's noise. Others get 1."""
_WEIGHTS_PER_SCALE = 16
_BLOCK = 64
_DAMPING = 0.02
_SHRINKAGE = 0.25


class Rounded(NamedTuple):
    codes: Array
    """int8, in the shape of the layer's weights."""
    scales: Array
    """For each output channel, or each row of a table."""
    bias: Array | None = None
    """Real, and corrected for the mean effect of rounding."""


def row_steps(rows: Array, is_skewed: bool) -> Array:
    """The scales that the per-row scheme gives them."""
    if is_skewed:
        return np.asarray(np.maximum(rows, rows * DivideSkewedRows.skew).max(1, keepdims=True) / DivideSkewedRows.top)
    return np.asarray(np.abs(rows).max(1, keepdims=True) / DivideRows.top)


def typical_row_step(rows: Array, is_skewed: bool) -> float:
    return float(np.sqrt(np.square(row_steps(rows, is_skewed), dtype=np.float64).mean()))


def round_weights(weights: Array) -> Rounded:
    """To the nearest code. The scales go along whichever of the usual axes gives the finest steps."""
    last = weights.ndim - 1
    choices = [
        _fitting_scales(weights, axes) for axes in dict.fromkeys([(last,), (last - 1,), tuple(range(1, last + 1))])
    ]
    affordable = [each for each in choices if each.size * _WEIGHTS_PER_SCALE <= weights.size]
    scales = min(
        affordable, key=lambda each: np.square(each, dtype=np.float64).mean(), default=min(choices, key=np.size)
    )
    return Rounded(np.rint(weights / scales).astype(np.int8), scales)


def without_drift(layer: FloatLayer, rounded: Rounded, drift: Array) -> Rounded:
    """`drift` is the mean error in each channel of the layer's input."""
    effect = (layer.along_depth(drift)[:, None] @ layer.weights).ravel().astype(np.float32)
    return rounded._replace(bias=(0 if rounded.bias is None else rounded.bias) - effect)


def round_table(table: Array) -> Rounded:
    scales = _fitting_scales(table)
    return Rounded(np.rint(table / scales).astype(np.int8), scales)


def round_layer(layer: FloatLayer, moments: Moments | None, input_step: float | None) -> Rounded:
    """`input_step` is the real value of one input code, or for a per-row layer a typical one."""
    weights = np.ascontiguousarray(layer.weights)
    groups, depth, columns = weights.shape
    order, feedback, costs, power = _error_model(layer, None if layer.is_tied else moments)
    scales = _fitting_scales(weights)
    if layer.scheme == "static" and input_step and layer.bias is not None:  # Its bias must fit int32.
        least = np.abs(layer.bias.astype(np.float64)) / (input_step * _MAX_BIAS_CODE)
        scales = np.maximum(scales, least.reshape(scales.shape).astype(np.float32))
    if layer.is_transposed and not layer.is_depthwise:  # Its groups lie along another axis than its scales.
        scales = np.broadcast_to(scales.max(0), scales.shape)
    # Depthwise kernels widen before they multiply, and ONNX Runtime runs a transposed convolution in float.
    is_paired = depth > 1 and not layer.is_depthwise and not layer.is_transposed
    if is_paired:
        stretch = _best_stretch(weights / scales, costs)
        if power is not None and input_step:
            spread, noise = np.sqrt(power) / input_step, _NOISE_OF_LARGE_LAYERS if weights.size >= _LARGE_LAYER else 1
            stretch = np.maximum(stretch, _stretch_for_chains(weights / scales, costs, spread, noise))
        scales = scales * stretch
    codes = np.empty_like(weights)
    codes[:, order] = _round_in_order((weights / scales)[:, order], feedback, costs[:, order], is_paired)
    bias = layer.bias
    if moments is not None and moments.count:
        mean = (moments.mean() / layer.input_divisor - layer.input_shift).astype(np.float32)
        shift = (mean[:, None] @ (weights - codes * scales)).reshape(groups * columns)
        bias = shift if bias is None else bias + shift
    return Rounded(codes.astype(np.int8), scales.ravel(), bias)


def _fitting_scales(weights: Array, axes: tuple[int, ...] = (1,)) -> Array:
    """Those that give the largest code to the largest weight along these axes."""
    scales = np.abs(weights).max(axes, keepdims=True) / np.float32(_MAX_CODE)
    return np.asarray(np.maximum(scales, np.float32(_LEAST_SCALE)))


class _ErrorModel(NamedTuple):
    order: Array
    """In which the weights along K are rounded."""
    feedback: Array | None
    """In that order, how much of each earlier error a weight takes over: [groups, K, K]."""
    costs: Array
    """[groups, K]: what a weight's own error costs, counted in `power`."""
    power: Array | None
    """[groups, 1]: the inputs' mean square, if it is known."""


def _error_model(layer: FloatLayer, moments: Moments | None) -> _ErrorModel:
    groups, depth, _ = layer.weights.shape
    if moments is None or not moments.count or not np.isfinite(second := moments.second()).all():
        return _ErrorModel(np.arange(depth), None, np.ones((groups, depth), np.float32), None)
    divisor, mean = np.broadcast_to(layer.input_divisor, (groups, depth)), moments.mean().astype(np.float32)
    is_diagonal = second.shape[2] == 1
    squares = (second[:, :, 0] if is_diagonal else np.einsum("gkk->gk", second)) / np.square(divisor)
    squares = np.maximum(squares - layer.input_shift * (2 * mean / divisor - layer.input_shift), 0)
    level = squares.mean(1, keepdims=True)
    level[level < np.finfo(np.float32).tiny] = 1
    # Correlations that were seen in few rows are partly chance.
    damping = _DAMPING + squares / level * (_SHRINKAGE * depth / moments.count + 1e-3)
    if is_diagonal:
        return _ErrorModel(np.arange(depth), None, squares / level + damping, level)
    # The bias makes up for the mean, so only the covariance counts.
    second -= mean[:, :, None] * mean[:, None]
    unit = divisor * np.sqrt(level)
    second /= unit[:, :, None]
    second /= unit[:, None]
    np.einsum("gkk->gk", second)[...] += damping
    backwards = _loudest_pairs_first(np.einsum("gkk->k", second))[::-1]
    second = second.take(backwards, 1).take(backwards, 2)
    try:
        upper = np.linalg.cholesky(second)[:, ::-1, ::-1]
    except np.linalg.LinAlgError:
        return _ErrorModel(np.arange(depth), None, squares / level + damping, level)
    pivots = np.einsum("gkk->gk", upper)
    feedback = np.ascontiguousarray((upper / pivots[:, None]).transpose(0, 2, 1))
    return _ErrorModel(backwards[::-1], feedback, np.square(pivots)[:, np.argsort(backwards[::-1])], level)


def _loudest_pairs_first(variances: Array) -> Array:
    """Those leave the most weights to make up for their errors. A last weight without a partner stays last."""
    even = len(variances) // 2 * 2
    pairs = np.argsort(-(variances[0:even:2] + variances[1:even:2]), kind="stable")
    return np.concatenate([(2 * pairs[:, None] + [0, 1]).ravel(), np.arange(even, len(variances))])


def _best_stretch(steps: Array, costs: Array) -> Array:
    """For each column, weighs coarser rounding against what too large pairs lose."""
    even = steps.shape[1] // 2 * 2
    sums = np.abs(steps[:, 0:even:2] + steps[:, 1:even:2])
    first, second = costs[:, 0:even:2], costs[:, 1:even:2]
    pair_costs, noise = (first * second / (first + second))[:, None], costs.sum(1)[:, None, None] / 12
    errors = [
        pair_costs @ np.square(np.maximum(sums - _MAX_PAIR * stretch, 0)) + noise * stretch**2 for stretch in _STRETCHES
    ]
    return np.asarray(np.array(_STRETCHES, np.float32)[np.argmin(errors, axis=0)])


def _stretch_for_chains(steps: Array, costs: Array, spread: Array, noise: float) -> Array:
    """For each column, the stretch that lets codes of this root mean square take long chains, as far as it is cheap.

    It is cheap while rounding the weights, with feedback, adds at most `noise` times what rounding the codes does.
    """
    groups, depth, columns = steps.shape
    squares = np.pad(np.square(steps), ((0, 0), (0, -depth % _CHAIN), (0, 0)))
    norms = np.sqrt(squares.reshape(groups, -1, _CHAIN // 4, 2, 2, columns).sum((2, 4)).max((1, 2)))
    wanted = norms * np.minimum(spread, _WIDEST_SPREAD) / _NORM_TIMES_SPREAD
    cheap = np.sqrt(noise * squares.sum(1) / costs.sum(1, keepdims=True)) / spread
    return np.asarray(np.minimum(wanted, cheap)[:, None], np.float32)


def _round_in_order(steps: Array, feedback: Array | None, costs: Array, is_paired: bool) -> Array:
    depth, codes, errors = steps.shape[1], np.empty_like(steps), np.zeros_like(steps)
    for start in range(0, depth, _BLOCK):
        block = slice(start, min(start + _BLOCK, depth))
        targets = steps[:, block] + (0 if feedback is None else feedback[:, block, :start] @ errors[:, :start])
        for k in range(block.start, block.stop):
            wanted = targets[:, k - start : k - start + 2]
            if feedback is not None:
                wanted = wanted + feedback[:, k : k + wanted.shape[1], start:k] @ errors[:, start:k]
            value = wanted[:, 0]
            if is_paired and k % 2:
                value = np.minimum(np.maximum(value, -_MAX_PAIR - codes[:, k - 1]), _MAX_PAIR - codes[:, k - 1])
            elif is_paired and k + 1 < depth:
                # The member whose error costs less gives up more.
                total = value + wanted[:, 1]
                excess = total - np.minimum(np.maximum(total, -_MAX_PAIR), _MAX_PAIR)
                value = value - excess * (costs[:, k + 1] / (costs[:, k] + costs[:, k + 1]))[:, None]
            codes[:, k] = np.rint(np.minimum(np.maximum(value, -_MAX_CODE), _MAX_CODE))
            errors[:, k] = steps[:, k] - codes[:, k]
    return codes

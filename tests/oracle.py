"""What each operator must return, bit for bit, in plain NumPy. It shares no code with exact8.

Sums are int64. The output stage is float32 (float64 for an int32 result), one rounding an operation.
Functions take the operators' own arguments, and read only `scale`, `zero_point` and `axis` of a quantization.
"""

import itertools
import math

import numpy as np


def quiet(function):
    """Overflow and NaN are results here, not warnings."""
    return np.errstate(all="ignore")(function)


def f32(values):
    return np.asarray(values).astype(np.float32)


@quiet
def fma(a, b, c):
    """`a * b + c` for float32, rounded once."""
    product, addend = np.broadcast_arrays(f32(a).astype(float) * f32(b).astype(float), f32(c).astype(float))
    total = np.array(product + addend)
    # Rounding twice errs only if the first rounding lands midway between two float32s.
    is_near_midway = f32(np.nextafter(total, np.inf)) != f32(np.nextafter(total, -np.inf))
    for index in np.flatnonzero(is_near_midway & np.isfinite(total) & (total.view(np.int64) % 2 == 0)):
        if lost := math.fsum([product.flat[index], addend.flat[index], -total.flat[index]]):
            total.flat[index] = math.nextafter(total.flat[index], math.copysign(math.inf, lost))
    return f32(total)


@quiet
def nearest(values, rounding):
    values = np.asarray(values, float)
    if rounding == "half_even":
        return np.rint(values) + 0.0  # An integer has no negative zero.
    whole = np.trunc(values)
    return whole + np.sign(values) * (np.abs(values - whole) >= 0.5) + 0.0


def parameters(quant, rank, axis=-1):
    """The scale and the zero point, shaped to broadcast against a tensor of this rank."""
    if quant is None:
        return np.float64(1), np.int64(0)
    axis = axis if quant.axis is None else quant.axis
    parts = np.asarray(quant.scale, float), np.asarray(quant.zero_point, np.int64)
    return [part.reshape(()) if part.size == 1 else part.reshape(-1, *[1] * (rank - 1 - axis % rank)) for part in parts]


def centred(codes, quant, axis=-1):
    """The codes less their zero point, and their scale."""
    scale, zero_point = parameters(quant, codes.ndim, axis)
    return codes.astype(np.int64) - zero_point, scale


def to_integers(steps, zero_point, dtype, rounding):
    limits = np.iinfo(dtype)
    codes = np.where(np.isnan(steps), -np.inf, nearest(steps, rounding) + zero_point)
    return np.clip(codes, limits.min, limits.max).astype(dtype)


def clip(values, low, high):
    """Keeps NaN, and the sign of a zero."""
    return np.where(values < low, low, np.where(values > high, high, values))


@quiet
def output_stage(
    sums, scale, bias=None, summand=None, presum_quant=None, presum_dtype=np.uint8,
    out_quant=None, out_dtype=None, relu=False, clamp=None, rounding="half_even",
):  # fmt: skip
    """From sums whose step is `scale`. `summand` is a result of `centred`."""
    dtype = np.dtype(out_dtype or (np.uint8 if out_quant else np.int32))
    low, high = clamp or (None, None)
    bounds = np.array([-np.inf if low is None else low, np.inf if high is None else high], float)
    low, high = np.maximum(bounds, 0) if relu else bounds
    unit, zero_point = parameters(out_quant, np.ndim(sums))
    if bias is not None and bias.dtype.kind == "i":
        sums, bias = sums + bias, None
    bias = None if bias is None else bias.astype(float)

    if dtype == np.int32:
        unit = unit if out_quant else scale
        value = sums * (scale / unit)
        value = value if bias is None else value + bias / unit
        value = value if summand is None else value + summand[0] * (summand[1] / unit)
        return to_integers(clip(value, low / unit, high / unit), 0, dtype, rounding)

    first_unit, first_zero_point = parameters(presum_quant, np.ndim(sums)) if presum_quant else (unit, 0)
    value = f32(sums) * f32(scale / first_unit) if bias is None else fma(sums, scale / first_unit, bias / first_unit)
    if presum_quant:
        steps = to_integers(value, first_zero_point, presum_dtype, rounding).astype(np.int64) - first_zero_point
        value = f32(steps) * f32(first_unit / unit)
    if summand is not None:
        value = fma(summand[0], summand[1] / unit, value)
    value = clip(value, f32(low / unit), f32(high / unit))
    return to_integers(value, zero_point, dtype, rounding) if out_quant else value.astype(dtype)


def matmul(a, b, bias=None, *, a_quant=None, b_quant=None, transpose_a=False, transpose_b=False, **output):
    a, a_scale = centred(a, a_quant, -1 if transpose_a else -2)
    b, b_scale = centred(b, b_quant, -2 if transpose_b else -1)
    sums = (a.swapaxes(-1, -2) if transpose_a else a) @ (b.swapaxes(-1, -2) if transpose_b else b)
    a_scale = a_scale.reshape((-1, 1) if b.ndim > 1 else -1) if a_scale.ndim else a_scale
    b_scale = b_scale.ravel() if b_scale.ndim else b_scale
    bias = bias.reshape(()) if bias is not None and b.ndim == 1 else bias
    return output_stage(sums, a_scale * b_scale, bias, **output)


def _padding(padding, sizes, spans, strides):
    if not isinstance(padding, str):
        return [np.broadcast_to(each, 2) for each in ([padding] * 2 if isinstance(padding, int) else padding)]
    if padding == "VALID":
        return [(0, 0), (0, 0)]
    totals = np.maximum(spans - ((np.array(sizes) - 1) % strides + 1), 0)
    return [(total // 2, (total + 1) // 2) for total in totals]


def conv2d(
    x, weights, bias=None, summand=None, *,
    x_quant=None, weight_quant=None, strides=1, dilations=1, padding="VALID", groups=1, summand_quant=None, **output,
):  # fmt: skip
    (x, x_scale), (weights, weight_scale) = centred(x, x_quant), centred(weights, weight_quant)
    strides, dilations = np.broadcast_to(strides, 2), np.broadcast_to(dilations, 2)
    spans = (np.array(weights.shape[:2]) - 1) * dilations + 1
    x = np.pad(x, [(0, 0), *_padding(padding, x.shape[1:3], spans, strides), (0, 0)])
    height, width = np.maximum((x.shape[1:3] - spans) // strides + 1, 0)
    reads, writes = weights.shape[2], weights.shape[3] // groups
    sums = np.zeros((len(x), height, width, weights.shape[3]), np.int64)
    for row, column, group in itertools.product(*map(range, (*weights.shape[:2], groups))):
        pixels = x[:, row * dilations[0] :: strides[0], column * dilations[1] :: strides[1]][:, :height, :width]
        read, written = slice(group * reads, (group + 1) * reads), slice(group * writes, (group + 1) * writes)
        sums[..., written] += pixels[..., read] @ weights[row, column, :, written]
    added = None if summand is None else centred(summand, summand_quant)
    return output_stage(sums, x_scale * weight_scale, bias, added, **output)


def multiply(a, b, *, a_quant=None, b_quant=None, **output):
    (a, a_scale), (b, b_scale) = centred(a, a_quant), centred(b, b_quant)
    return output_stage(a * b, a_scale * b_scale, **output)


def add(a, b, *, a_quant=None, b_quant=None, **output):
    (a, a_scale), (b, b_scale) = centred(a, a_quant), centred(b, b_quant)
    return output_stage(np.broadcast_arrays(a, b)[0], a_scale, summand=(b, b_scale), **output)


@quiet
def quantize(x, out_quant, out_dtype=np.uint8, rounding="half_even"):
    scale, zero_point = parameters(out_quant, x.ndim)
    real = np.float64 if out_dtype == np.int32 else np.float32
    return to_integers(x.astype(real) / scale.astype(real), zero_point, out_dtype, rounding)


def dequantize(x, x_quant, out_dtype=np.float32):
    return output_stage(*centred(x, x_quant), out_dtype=out_dtype)


def requantize(x, x_quant, **output):
    return output_stage(*centred(x, x_quant), **output)


@quiet
def quantize_symmetric(x):
    rows = np.atleast_2d(x).astype(np.float32)
    largest = np.abs(rows).max(axis=1, keepdims=True, initial=0)
    # Each row is brought near 1 by a power of two, as if float32's exponent had no limits.
    fraction, exponent = np.frexp(largest)
    codes = nearest(np.ldexp(rows, -exponent) * (f32(127) / fraction), "half_away")
    info = np.finfo(x.dtype)
    is_subnormal, unit = largest < 127 * float(info.tiny), float(info.smallest_subnormal)
    scales = np.where(is_subnormal, np.ceil(largest.astype(float) / unit / 127) * unit, largest / f32(127))
    codes = np.where(is_subnormal, nearest(rows / scales, "half_away"), codes)
    codes = np.where(np.isfinite(largest) & (largest > 0), codes, 0)
    scales = np.where(largest == 0, 1, np.where(np.isfinite(largest), scales, np.nan))
    return codes.astype(np.int8).reshape(x.shape), scales.ravel().astype(x.dtype)


@quiet
def hybrid_fully_connected(x, weights, bias=None, *, weight_scale, weights_transposed=False, relu=False):
    codes, scales = quantize_symmetric(f32(x))
    sums = np.atleast_2d(codes).astype(np.int64) @ (weights if weights_transposed else weights.T).astype(np.int64)
    step = scales[:, None] * f32(weight_scale)
    value = np.where(step < 2.0**-126, f32(sums) * scales[:, None] * f32(weight_scale), f32(sums) * step)
    value = value if bias is None else value + f32(bias)
    value = np.where(relu & (value < 0), f32(0), value)
    return value.astype(x.dtype).reshape(*x.shape[:-1], sums.shape[1])

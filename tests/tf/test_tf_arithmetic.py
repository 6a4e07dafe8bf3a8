"""The right answers where TensorFlow gives others, against int64 NumPy and exact fractions."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from exact8 import tf

pytestmark = pytest.mark.usefixtures("isa")

INT32_MAX = 2**31 - 1
UNIT_A_B = {"min_a": 0.0, "max_a": 255.0, "min_b": -127.0, "max_b": 127.0}
UNIT_CONV = {
    "min_input": 0.0, "max_input": 255.0, "min_filter": -127.0, "max_filter": 127.0,
    "min_summand": -127.0, "max_summand": 127.0, "min_freezed_output": 0.0, "max_freezed_output": 255.0,
    "strides": [1, 1, 1, 1], "padding": "VALID",
}  # fmt: skip


def codes(shape, dtype, seed=0):
    """Any code, with half of them at the type's limits."""
    rng, limits = np.random.default_rng(seed), np.iinfo(dtype)
    extremes = rng.choice([limits.min, limits.max], shape)
    return np.where(rng.random(shape) < 0.5, extremes, rng.integers(limits.min, limits.max + 1, shape)).astype(dtype)


def relu(a, b, bias, **options):
    return tf.QuantizedMatMulWithBiasAndRelu(a=a, b=b, bias=bias, **UNIT_A_B | options)


def dequantize(a, b, bias, **options):
    rest = {"min_freezed_output": 0.0, "max_freezed_output": 0.0, "Toutput": "float32"}
    return tf.QuantizedMatMulWithBiasAndDequantize(a=a, b=b, bias=bias, **UNIT_A_B | rest | options)


def convolve(x, weights, bias, summand, **options):
    operator = tf.QuantizedConv2DWithBiasSignedSumAndReluAndRequantize
    return operator(input=x, filter=weights, bias=bias, summand=summand, **UNIT_CONV | options)


@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize("shape", [(1, 2, 1), (9, 9, 9), (7, 131, 37), (0, 5, 3), (3, 0, 4), (3, 5, 0)])
def test_matmul_transposes_and_sums_full_range_codes_exactly(shape, transpose_a, transpose_b):
    a, b, bias = codes(shape[:2], np.uint8), codes(shape[1:], np.int8, 1), codes(shape[2:], np.int8, 2)
    expected = a.astype(np.int64) @ b + bias
    operands = (a.T.copy() if transpose_a else a, b.T.copy() if transpose_b else b)
    flags = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    assert_array_equal(relu(*operands, bias.astype(np.float32), **flags).out, np.maximum(expected, 0))
    assert_array_equal(dequantize(*operands, bias.astype(np.int32), **flags), expected.astype(np.float32), strict=True)


@pytest.mark.parametrize("mode", ["MIN_FIRST", "SCALED"])
@pytest.mark.parametrize(("low", "high"), [(-0.75, 3.5), (-3.5, 0.75), (2.5, 7.25), (-9.0, -8.5), (1000.0, 1001.0)])
def test_matmul_honours_its_mode_and_reports_the_range_of_its_values(mode, low, high):
    a, b, bias = codes((5, 33), np.uint8), codes((33, 7), np.int8, 1), np.arange(-3, 4, dtype=np.float32) * 1.37
    start, width = (Fraction(low), high - low) if mode == "MIN_FIRST" else (0, max(-low, high))
    a_step, b_step = Fraction(width) / 255, Fraction(3, 2) / 127
    real = (start + a.astype(object) * a_step) @ (b.astype(object) * b_step) + [Fraction(x) for x in bias.tolist()]
    options = {"min_a": low, "max_a": high, "min_b": -0.25, "max_b": 1.5, "input_quant_mode": mode}

    out, min_out, max_out = relu(a, b, bias, **options)
    assert out.tolist() == [[min(max(round(x / (a_step * b_step)), 0), INT32_MAX) for x in row] for row in real]
    assert -min_out == max_out == np.float32(float(a_step * b_step * 2**31))
    assert np.abs(dequantize(a, b, bias, **options) - real.astype(float)).max() <= 1e-6 * np.abs(real).max()


def test_min_first_loses_nothing_when_it_cancels_a_large_sum():
    a, b = np.full((1, 50_001), 128, np.uint8), np.full((50_001, 1), 127, np.int8)
    a[0, 0] = 129
    assert dequantize(a, b, [0.25], min_a=-128.0, max_a=127.0).tolist() == [[127.25]]


def test_qint32_bias_gets_no_compensation():
    a, b = np.array([[3]], np.uint8), np.array([[5]], np.int8)
    assert dequantize(a, b, np.array([7], np.int32), min_a=-100.0, max_a=155.0).tolist() == [[22.0]]


def test_qint32_keeps_its_low_bits_and_saturates():
    a, b = np.full((1, 2001), 255, np.uint8), np.full((2001, 5), 127, np.int8)
    total = 2001 * 255 * 127
    out = relu(a, b, [0.0, 2.0**30, 2.0**31, 3e38, -3e38]).out
    assert out.tolist() == [[total, total + 2**30, INT32_MAX, INT32_MAX, 0]]
    assert relu(a, b, [3e38, -3e38, 0, 0, 0], max_a=1e-30).out.tolist() == [[INT32_MAX, 0, total, total, total]]


def test_a_range_of_no_width_works_where_its_scale_is_not_zero():
    a, b = codes((2, 3), np.uint8), codes((3, 2), np.int8)
    options = {"min_a": 255.0, "min_b": 127.0, "input_quant_mode": "SCALED"}
    assert_array_equal(dequantize(a, b, [0.0, 0.0], **options), a.astype(np.int64) @ b)


@pytest.mark.parametrize(
    "shapes", [((2, 3), (2, 1)), ((3, 1), (1, 4)), ((2, 3, 4), (3, 1)), ((0, 3), (3,)), ((), ()), ((256, 1), (67,))]
)
@pytest.mark.parametrize(("x_zero", "y_zero"), [(0, 255), (128, 3), (-255_000, 0), (40_000, -40_000)])
def test_mul_broadcasts_and_takes_any_zero_point(shapes, x_zero, y_zero):
    x, y = codes(shapes[0], np.uint8), codes(shapes[1], np.uint8, 1)
    z, min_z, max_z = tf.QuantizedMul(x, y, -x_zero, 255.0 - x_zero, -y_zero, 255.0 - y_zero)
    assert_array_equal(z, np.int32((x.astype(np.int64) - x_zero) * (y.astype(np.int64) - y_zero)), strict=True)
    assert (min_z, max_z) == (-(2.0**31), 2.0**31)


def test_mul_refuses_only_what_could_overflow():
    x, y = np.array([255], np.uint8), np.array([0], np.uint8)
    assert tf.QuantizedMul(x, y, 65281.0, 65536.0, -32768.0, -32513.0).z.tolist() == [-(2**31)]
    with pytest.raises(ValueError, match=r"min_x.*max_y.*overflow"):
        tf.QuantizedMul(x, y, 65282.0, 65537.0, -32768.0, -32513.0)


def convolution_sums(x, weights, strides, dilations, sides):
    padded = np.pad(x.astype(np.int64), np.reshape(sides, (4, 2)))
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(weights.shape[:2], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, (1, 2))
    windows = windows[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]
    groups = x.shape[3] // weights.shape[2]
    parts = zip(np.split(windows, groups, 3), np.split(weights.astype(np.int64), groups, 3), strict=True)
    return np.concatenate([np.einsum("nyxcij,ijco->nyxo", *part) for part in parts], axis=3)


@pytest.mark.parametrize("bias_type", [np.float32, np.int32])
@pytest.mark.parametrize(
    ("groups", "strides", "dilations", "padding", "padding_list", "sides"),
    [
        (1, (1, 1), (1, 1), "VALID", [], [0] * 8),
        (2, (2, 1), (1, 2), "SAME", [0, 0, 2, 0, 1, 3, 0, 0], [0, 0, 2, 0, 1, 3, 0, 0]),
        (6, (1, 1), (1, 1), "SAME", [0] * 8, [0, 0, 1, 1, 0, 1, 0, 0]),
    ],
)
def test_convolution_of_full_range_codes(groups, strides, dilations, padding, padding_list, sides, bias_type):
    """Every step is a power of two, so only the last rounding is inexact."""
    x, weights = codes((2, 7, 6, 6), np.uint8), codes((3, 2, 6 // groups, 12), np.int8, 1)
    sums, steps = convolution_sums(x, weights, strides, dilations, sides), 2.0 ** -(np.arange(12) % 3)
    summand, bias_steps = codes(sums.shape, np.int8, 2), np.arange(12) * 4001 - 9000
    bias = (bias_steps * steps if bias_type == np.float32 else bias_steps).astype(bias_type)
    inputs = (x, weights, bias, summand)
    originals = [array.copy() for array in inputs]

    output, low, high = convolve(
        *inputs, min_filter=-127 * steps, max_filter=steps, max_summand=127.0 * 64, max_freezed_output=255.0 * 256,
        strides=[1, *strides, 1], dilations=[1, *dilations, 1], padding=padding, padding_list=padding_list,
    )  # fmt: skip
    expected = np.clip(np.rint(((sums + bias_steps) * steps + summand * 64.0) / 256), 0, 255).astype(np.uint8)
    assert ((expected > 127) & (expected < 255)).any()
    assert_array_equal(output, expected, strict=True)
    assert (low, high) == (0, 255 * 256)
    assert all(map(np.array_equal, inputs, originals))


@pytest.mark.parametrize("bias", [[3e38, -3e38], np.array([INT32_MAX, -INT32_MAX - 1], np.int32)])
def test_convolution_saturates_with_a_huge_bias(bias):
    x, weights = np.full((1, 1, 1, 2), 255, np.uint8), np.array([[[[127, -128], [127, -128]]]], np.int8)
    output = convolve(x, weights, bias, np.zeros((1, 1, 1, 2), np.int8), max_freezed_output=1.0).output
    assert output.ravel().tolist() == [255, 0]


@pytest.mark.parametrize("shape", [(0, 3, 3, 2, 4), (1, 0, 3, 2, 4), (1, 3, 3, 0, 4), (1, 3, 3, 2, 0)])
def test_convolution_of_empty_tensors(shape):
    summand = codes((*shape[:3], shape[4]), np.int8)
    x, weights = codes(shape[:4], np.uint8), codes((3, 3, *shape[3:]), np.int8)
    output = convolve(x, weights, np.ones(shape[4], np.float32), summand, padding="SAME").output
    assert_array_equal(output, np.maximum(summand.astype(np.int64) + 1, 0).astype(np.uint8), strict=True)

"""The right answers where TensorFlow's other operators give wrong ones or none, and what they refuse.

The fused matmuls, QuantizedMul and the signed sum are in test_tf_arithmetic.py.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_tf_arithmetic import codes, convolution_sums

from exact8 import tf

INT32_MAX = 2**31 - 1
ONES = [1, 1, 1, 1]


def direct(operator, *args, **attributes):
    return operator(*args, **attributes)


def built(operator, first, *args, **attributes):
    """With everything but the first input constant."""
    scope = tf.Scope()
    source = scope.placeholder(first.dtype, first.shape)
    return scope.compile([scope.add(operator, source, *args, **attributes)]).run(None, {source: first})


both_ways = pytest.mark.parametrize("call", [direct, built])
zero_points = pytest.mark.parametrize(("x_zero", "w_zero"), [(3, 250), (700, 128), (0, -90), (-400, 1000)])


def unit_range(zero_point):
    return -zero_point, 255 - zero_point


@both_ways
@zero_points
@pytest.mark.parametrize(("padding", "sides"), [("SAME", [0, 0, 1, 1, 0, 1, 0, 0]), ("VALID", [0] * 8)])
def test_convolution_pads_with_real_zero_wherever_the_range_lies(call, x_zero, w_zero, padding, sides):
    x, weights = codes((2, 5, 6, 3), np.uint8), codes((3, 2, 3, 4), np.uint8, 1)
    expected = convolution_sums(x.astype(np.int64) - x_zero, weights.astype(np.int64) - w_zero, (1, 1), (1, 1), sides)
    output, _, _ = call(tf.QuantizedConv2D, x, weights, *unit_range(x_zero), *unit_range(w_zero), ONES, padding)
    assert_array_equal(output, expected)


@both_ways
@zero_points
def test_matmul_takes_any_zero_point(call, x_zero, w_zero):
    a, b = codes((5, 70), np.uint8), codes((70, 9), np.uint8, 1)
    out, _, _ = call(tf.QuantizedMatMul, a, b, *unit_range(x_zero), *unit_range(w_zero))
    assert_array_equal(out, (a.astype(np.int64) - x_zero) @ (b.astype(np.int64) - w_zero))


@pytest.mark.parametrize("shapes", [((2, 3), (2, 1)), ((3, 1), (1, 4)), ((2, 3, 4), (3, 1)), ((0, 3), (3,))])
def test_add_broadcasts(shapes):
    x, y = codes(shapes[0], np.uint8), codes(shapes[1], np.uint8, 1)
    z, _, high = tf.QuantizedAdd(x, y, 0, 255, -55, 200)
    assert_allclose(z * (high / 2**31), x + (y - 55.0), atol=0.003 * 255)


def test_per_channel_values_match_their_ranges():
    x, weights = codes((1, 4, 4, 3), np.uint8), codes((2, 2, 3, 3), np.int8, 1)
    steps = np.float32([1, 0.25, 8])
    output, low, high = tf.QuantizedConv2DPerChannel(x, weights, -9, 255, -steps, 127 * steps, ONES, "VALID")
    assert_array_equal(output, convolution_sums(x, weights, (1, 1), (1, 1), [0] * 8))
    assert_array_equal([-low, high], [steps * 2**31] * 2)


def test_signed_input_with_odd_weights_is_exact():
    x, weights = codes((1, 4, 4, 6), np.int8), codes((2, 2, 6, 3), np.int8, 1) | 1
    output = tf.QuantizedConv2DWithBias(x, weights, [0.0] * 3, -127, 127, -127, 127, ONES, "VALID").output
    assert_array_equal(output, convolution_sums(x, weights, (1, 1), (1, 1), [0] * 8))


@both_ways
def test_requantize_saturates_far_outside_the_range(call):
    x = np.int32([2**29, INT32_MAX, -(2**29), -INT32_MAX - 1, 0, 2147])
    assert call(tf.Requantize, x, -2e5, 2e5, 0, 1, "quint8")[0].tolist() == [255, 255, 0, 0, 0, 51]


def test_bias_add_keeps_zero_within_a_step_of_zero():
    zero = np.zeros((1, 1), np.uint8)
    sums = [tf.QuantizedBiasAdd(zero, zero[0], 0, high, 0, high, "qint32").output.item() for high in range(1, 100)]
    assert set(sums) <= {0, -1}


@pytest.mark.parametrize("mode", ["MIN_COMBINED", "SCALED"])
def test_the_top_of_qint32_keeps_its_sign(mode):
    assert tf.QuantizeV2([1.0, 5.0, -1.0], -1, 1, "qint32", mode).output.tolist() == [INT32_MAX] * 2 + [-(2**31)]
    assert tf.Dequantize(np.int32([INT32_MAX]), -1, 1, mode).tolist() == [1.0]


def test_quantize_snaps_min_first_and_scales_by_whole_codes():
    assert tf.QuantizeV2([0.25, 0.75], -0.375, 254.625, "quint8", "MIN_FIRST").output.tolist() == [0, 1]
    x = [2.5, 126.4, -np.inf, np.inf, np.nan]
    output, low, high = tf.QuantizeV2(x, -127, 127, "qint8", "SCALED", "HALF_TO_EVEN")
    assert (output.tolist(), low, high) == ([2, 126, -128, 127, 0], -128, 127)


def test_average_pool_always_truncates():
    x = np.int8([[3, -3], [4, -4]]).reshape(1, 1, 2, 2)
    assert tf.QuantizedAvgPool(x, -1, 1, [1, 1, 2, 1], ONES, "VALID").output.ravel().tolist() == [3, -3]


def test_max_pool_over_channels():
    x, window = codes((2, 3, 3, 6), np.uint8), [1, 1, 1, 3]
    assert_array_equal(tf.QuantizedMaxPool(x, 0, 1, window, window, "VALID").output, x.reshape(2, 3, 3, 2, 3).max(4))


@both_ways
@pytest.mark.parametrize(("limit", "top"), [(20.4, 75), (np.inf, 255)])
def test_relu_x(call, limit, top):
    x = np.arange(256, dtype=np.uint8)
    assert_array_equal(call(tf.QuantizedReluX, x, limit, -55, 200)[0], np.clip(x, 55, top))


def test_all_zero_sums_shrink_to_zeros():
    output, low, high = tf.QuantizeDownAndShrinkRange(np.zeros(3, np.int32), 0, 0)
    assert (output.tolist(), low, high) == ([0, 0, 0], 0, 0)


U8, I32, F32 = (np.ones((1, 2, 2, 2), dtype) for dtype in (np.uint8, np.int32, np.float32))


@both_ways
@pytest.mark.parametrize(
    ("operator", "args", "words"),
    [
        (tf.QuantizeV2, (F32, 1, 0, "quint8"), "min_range and max_range must be finite and in order"),
        (tf.QuantizeV2, (F32, [0.0], [1.0], "quint8"), "min_range must be a scalar"),
        (tf.QuantizeV2, (F32, 0, 1, "quint8", "MIN_FIRST", "HALF_TO_EVEN"), "round_mode"),
        (tf.QuantizeV2, (F32, 0, 0, "quint8", "SCALED", "HALF_TO_EVEN", False, -1, 0.0), "scale of zero"),
        (tf.QuantizeV2, (F32, 0, 1, "float32"), "T must be"),
        (tf.Dequantize, (U8, [0, 0], [1, 1], "MIN_FIRST", False, 3), "axis"),
        (tf.Dequantize, (U8, [0], [1], "SCALED", False, 3), "min_range must have 2 values"),
        (tf.Dequantize, (U8, 0, 1, "SCALED", False, 4), "axis"),
        (tf.Requantize, (I32, -1, 1, 0.5, 1, "quint8"), "requested_output_min"),
        (tf.Requantize, (I32, -1e30, 1e30, 0, 1, "quint8"), "too close"),
        (tf.RequantizePerChannel, (I32, [-1, -1], [1, 1], 0, 1, "qint8"), "requested_output_min"),
        (tf.RequantizationRange, (I32[:0], -1, 1), "input is empty"),
        (tf.RequantizationRangePerChannel, (I32[0], [-1, -1], [1, 1], 6.0), "4 dimensions"),
        (tf.QuantizedAdd, (U8, U8, 1, 1, 0, 1), "min_x and max_x"),
        (tf.QuantizedBiasAdd, (U8, U8.ravel(), 0, 1, 0, 1, "qint32"), "bias has 8 values"),
        (tf.QuantizedMatMul, (U8[0, 0], U8[0, 0], 1000, 1001, 1000, 1001), "overflow"),
        (tf.QuantizedConv2D, (U8, U8.view("i1"), 0, 1, [-1, -1], [1, 1], ONES, "SAME"), "min_filter must be a scalar"),
        (tf.QuantizedDepthwiseConv2D, (U8, U8.view("i1")[:, :, :1], 0, 1, -1, 1, ONES, "SAME"), "2 channels"),
        (tf.QuantizedRelu, (I32, -1, 1), "out_type"),
        (tf.QuantizedReluX, (U8, np.nan, -1, 1), "max_value"),
        (tf.QuantizedAvgPool, (U8, 0, 1, [1, 1, 1, 2], [1, 1, 1, 2], "VALID"), "ksize"),
        (tf.QuantizedMaxPool, (U8, 0, 1, [1, 3, 3, 1], ONES, "VALID"), "ksize"),
        (tf.QuantizedReshape, (U8, [3, -1], 0, 1), "8 elements"),
        (tf.QuantizedReshape, (U8, [-1, -1], 0, 1), "shape"),
    ],
)
def test_errors_name_the_node_and_the_cause(call, operator, args, words):
    with pytest.raises((TypeError, ValueError), match=f"node '{operator.__name__}'.*{words}"):
        call(operator, *args)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ((-1, [U8, U8], [0, 0], [1, 1]), "concat_dim"),
        ((0, [U8, U8], [0], [1, 1]), "one length"),
        ((0, [], [], []), "one length"),
        ((0, [U8, U8[:, :1]], [0, 0], [1, 1]), "axis 1"),
        ((0, [U8, U8], [0, 2], [1, 1]), r"input_mins\[1\]"),
    ],
)
def test_bad_concat(args, words):
    with pytest.raises(ValueError, match=words):
        tf.QuantizedConcat(*args)

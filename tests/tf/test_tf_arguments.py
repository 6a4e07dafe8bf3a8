"""What the operators accept, and how they refuse the rest."""

import subprocess
import sys

import numpy as np
import pytest

from exact8 import tf

RELU, DEQUANTIZE = tf.QuantizedMatMulWithBiasAndRelu, tf.QuantizedMatMulWithBiasAndDequantize
MUL, CONV = tf.QuantizedMul, tf.QuantizedConv2DWithBiasSignedSumAndReluAndRequantize


def ramp(dtype, *shape):
    return (np.arange(np.prod(shape)) * 37 % 101).astype(dtype).reshape(shape)


def ranges(*tensors):
    return {f"{end}_{tensor}": value for tensor in tensors for end, value in (("min", -0.3), ("max", 1.1))}


_MATMUL = {"a": ramp("u1", 2, 3), "b": ramp("i1", 3, 4), "bias": ramp("f4", 4), **ranges("a", "b")}
GOOD = {
    RELU: _MATMUL,
    DEQUANTIZE: {**_MATMUL, **ranges("freezed_output"), "Toutput": "float32"},
    MUL: {"x": ramp("u1", 2, 3), "y": ramp("u1", 3), **ranges("x", "y")},
    CONV: {
        "input": ramp("u1", 1, 4, 4, 2), "filter": ramp("i1", 3, 3, 2, 3), "bias": ramp("f4", 3) / 400,
        "summand": -ramp("i1", 1, 4, 4, 3), "strides": [1, 1, 1, 1], "padding": "SAME",
        **ranges("input", "filter", "summand", "freezed_output"),
    },
}  # fmt: skip
TYPES = {
    RELU: {"T1": "quint8", "T2": "qint8", "Toutput": "qint32"},
    DEQUANTIZE: {"T1": np.uint8, "T2": np.dtype("int8"), "Tbias": "float", "Toutput": np.float32},
    MUL: {"T1": "uint8", "T2": "quint8", "Toutput": np.int32},
    CONV: {"Tinput": "quint8", "Tfilter": "qint8", "Tbias": "float32", "Tsummand": "qint8", "out_type": "quint8"},
}
each_operator = pytest.mark.parametrize("operator", GOOD)


def call(operator, **changes):
    return operator(**GOOD[operator] | changes)


def assert_refused(operator, error, named, **changes):
    with pytest.raises(error, match=rf"\b{named}\b") as caught:
        call(operator, **changes)
    assert not any(word in str(caught.value) for word in ("_quant.", "weights", "groups="))


def arrays(operator):
    return {name: value for name, value in GOOD[operator].items() if isinstance(value, np.ndarray)}


def test_a_plain_import_brings_the_operators():
    subprocess.run([sys.executable, "-c", "import exact8; exact8.tf.QuantizedMul"], check=True)


def test_dir_lists_every_public_name():
    assert set(tf.__all__) <= set(dir(tf))


def test_an_attribute_that_no_float_holds():
    with pytest.raises(ValueError, match="ensure_minimum_range is too large"):
        tf.QuantizeV2([0.5], 0, 1, "quint8", ensure_minimum_range=10**400)


@each_operator
def test_type_attributes_are_checked_when_given(operator):
    np.testing.assert_equal(call(operator, **TYPES[operator], name="layer"), call(operator))
    for attribute in TYPES[operator]:
        for wrong in ("quint16", np.float64, "no such type", 3.5):
            assert_refused(operator, TypeError, attribute, **{attribute: wrong})


@each_operator
def test_python_floats_are_float32(operator):
    good = GOOD[operator]
    changes = {name: np.float32(value) for name, value in good.items() if isinstance(value, float)}
    changes |= {"bias": good["bias"].tolist()} if "bias" in good else {}
    np.testing.assert_equal(call(operator, **changes), call(operator))


@each_operator
def test_strided_read_only_arrays(operator):
    changes = {name: np.repeat(np.flip(array), 2, -1)[..., ::2] for name, array in arrays(operator).items()}
    changes = {name: np.broadcast_to(np.flip(array), array.shape) for name, array in changes.items()}
    np.testing.assert_equal(call(operator, **changes), call(operator))


@each_operator
def test_bad_tensors(operator):
    for name, array in arrays(operator).items():
        other_sign = array.astype(np.int8 if array.dtype == np.uint8 else np.uint8)
        for wrong in (other_sign, array.astype(np.int64), array.astype(np.float64), None, "text", [[1], [2, 3]]):
            assert_refused(operator, TypeError, name, **{name: wrong})
        if operator is not MUL:
            assert_refused(operator, ValueError, name, **{name: array[None]})


@each_operator
def test_bad_ranges(operator):
    for low in (name for name in GOOD[operator] if name.startswith("min_")):
        high = low.replace("min_", "max_")
        for name in (low, high):
            assert_refused(operator, TypeError, name, **{name: None})
            assert_refused(operator, ValueError, name, **{name: [0.0, 1.0]})
        for ends in [(np.nan, 1.0), (-np.inf, 1.0), (-1e39, 1.0), (2.0, 1.0), (0.0, 0.0), (0.0, 1e-44)]:
            changes = dict(zip((low, high), ends, strict=True))
            if operator is DEQUANTIZE and "freezed" in low:
                np.testing.assert_equal(call(operator, **changes), call(operator))
            else:
                assert_refused(operator, ValueError, low, **changes)


@pytest.mark.parametrize(
    ("operator", "error", "named", "changes"),
    [
        (RELU, ValueError, "b", {"transpose_b": True}),
        (RELU, TypeError, "transpose_a", {"transpose_a": "yes"}),
        (RELU, TypeError, "bias", {"bias": ramp("i4", 4)}),
        (RELU, ValueError, "bias", {"bias": [0.0]}),
        (RELU, ValueError, "bias", {"bias": np.full(4, np.nan, np.float32)}),
        (RELU, ValueError, "input_quant_mode", {"input_quant_mode": "MIN_COMBINED"}),
        (RELU, ValueError, "min_a", {"min_a": 1.0, "max_a": 1.0}),
        (RELU, ValueError, "min_b", {"min_b": [-1.0], "max_b": [1.0]}),
        (RELU, ValueError, "max_b", {"max_a": 1e30, "max_b": 1e30}),
        (RELU, ValueError, "a and b", {"a": ramp("u1", 1, 90_000), "b": ramp("i1", 90_000, 4), "min_a": 0.0}),
        (RELU, TypeError, "strides", {"strides": [1, 1, 1, 1]}),
        (DEQUANTIZE, ValueError, "max_b", {"max_a": 1e30, "max_b": 1e30}),
        (DEQUANTIZE, ValueError, "min_a", {"min_a": 1e30, "max_a": 1.001e30, "max_b": 1e10}),
        (MUL, ValueError, "x and y", {"y": ramp("u1", 2)}),
        (MUL, ValueError, "min_y", {"min_y": 1.0, "max_y": 1.0}),
        (MUL, ValueError, "min_x", {"min_x": 1000.0, "max_x": 1001.0, "min_y": 1000.0, "max_y": 1001.0}),
        (CONV, ValueError, "summand", {"summand": ramp("i1", 1, 1, 1, 3)}),
        (CONV, ValueError, "summand", {"summand": ramp("i1", 1, 4, 3, 4)}),
        (CONV, ValueError, "bias", {"bias": [0.0]}),
        (CONV, ValueError, "bias", {"bias": np.full(3, np.inf, np.float32)}),
        (CONV, ValueError, "input", {"input": ramp("u1", 1, 4, 4, 3)}),
        (CONV, ValueError, "input", {"input": ramp("u1", 1, 4, 4, 0)}),
        (CONV, ValueError, "filter", {"input": ramp("u1", 1, 4, 4, 4)}),
        (CONV, ValueError, "filter", {"filter": ramp("i1", 0, 3, 2, 3)}),
        (CONV, ValueError, "filter", {"filter": ramp("i1", 7, 7, 2, 3), "padding": "VALID"}),
        (CONV, ValueError, "input and filter", {"filter": ramp("i1", 200, 200, 2, 3)}),
        (CONV, ValueError, "max_filter", {"min_filter": [-1.0] * 3}),
        (CONV, ValueError, "min_filter", {"min_filter": [], "max_filter": []}),
        (CONV, ValueError, "min_filter", {"min_filter": [-1.0, 0.0, -1.0], "max_filter": [1.0, 0.0, 1.0]}),
        (CONV, ValueError, "max_input", {"max_input": 1e38, "max_filter": 1e38}),
        (CONV, ValueError, "max_summand", {"max_summand": 1e38}),
        (CONV, TypeError, "strides", {"strides": 1}),
        (CONV, TypeError, "strides", {"strides": [1, 1.5, 1, 1]}),
        (CONV, ValueError, "strides", {"strides": [1, 1]}),
        (CONV, ValueError, "strides", {"strides": [2, 1, 1, 1]}),
        (CONV, ValueError, "strides", {"strides": [1, 0, 1, 1]}),
        (CONV, ValueError, "dilations", {"dilations": [1, 1, 1, 2]}),
        (CONV, ValueError, "padding", {"padding": "EXPLICIT"}),
        (CONV, ValueError, "padding_list", {"padding_list": [1, 1, 1, 1]}),
        (CONV, ValueError, "padding_list", {"padding_list": [0, 1, 1, 1, 1, 1, 0, 0]}),
        (CONV, ValueError, "padding_list", {"padding_list": [0, 0, -1, 1, 1, 1, 0, 0]}),
    ],
)
def test_errors_name_the_argument(operator, error, named, changes):
    assert_refused(operator, error, named, **changes)

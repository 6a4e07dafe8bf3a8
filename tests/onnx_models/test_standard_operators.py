"""What ONNX's node tests leave out: random geometry, quantized operands, ties, large inputs and bad ones."""

import math

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from support import assert_same, random_codes

from exact8 import InferenceSession, ModelError


def run(op, *inputs, engine=InferenceSession, outputs=1, **attributes):
    """The first input is fed and the others are constants. A tuple is codes, a scale, a zero point and an axis."""
    nodes, names, arrays = [], [], {}
    for index, value in enumerate(inputs):
        names.append("" if value is None else f"x{index}")
        if isinstance(value, tuple):
            parts = {f"x{index}_{part}": np.asarray(array) for part, array in enumerate(value[:3])}
            nodes.append(helper.make_node("DequantizeLinear", list(parts), names[-1:], axis=value[3]))
            arrays |= parts
        elif value is not None:
            arrays[names[-1]] = np.asarray(value)
    results = [helper.make_empty_tensor_value_info(f"y{index}") for index in range(outputs)]
    nodes.append(helper.make_node(op, names, [port.name for port in results], **attributes))
    (fed, x), *constants = arrays.items()
    port = helper.make_tensor_value_info(fed, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
    graph = helper.make_graph(nodes, op, [port], results, [numpy_helper.from_array(a, name) for name, a in constants])
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)])
    return tuple(engine(model.SerializeToString()).run(None, {fed: x}))


def theirs(*inputs, **attributes):
    return run(*inputs, engine=onnxruntime.InferenceSession, **attributes)


def whole(rng, *shape):
    """Small whole numbers, whose float32 sums are exact in any order."""
    return rng.integers(-9, 10, shape).astype(np.float32)


def quantized(rng, shape, dtype, axis=None):
    """With its real values. The scales are powers of two."""
    along = () if axis is None else (shape[axis],)
    codes, zero_point = random_codes(rng, shape, dtype), random_codes(rng, along, dtype)
    scale, laid = np.float32(2.0 ** rng.integers(-2, 1, along)), (-1, *(1,) * (len(shape) - 1 - (axis or 0)))
    return (codes, scale, zero_point, axis or 0), (np.float32(codes) - zero_point.reshape(laid)) * scale.reshape(laid)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_products_of_wide_integers_wrap(dtype):
    def drawn(*shape):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)

    rng = np.random.default_rng(0)
    for left, right in [((2, 1, 3, 4), (5, 4, 2)), ((4,), (2, 4, 3)), ((3, 4), (4,)), ((3, 0), (0, 2))]:
        a, b = drawn(*left), drawn(*right)
        np.testing.assert_array_equal(run("MatMul", a, b)[0], a @ b, strict=True)
    a, b, c = drawn(4, 3), drawn(4, 2), drawn(2)
    np.testing.assert_array_equal(run("Gemm", a, b, c, transA=1)[0], a.T @ b + c, strict=True)
    np.testing.assert_array_equal(
        run("Gemm", a, b, c, transA=1, alpha=2.0, beta=3.0)[0], 2 * a.T @ b + 3 * c, strict=True
    )
    with pytest.raises(ValueError, match="must be whole numbers"):
        run("Gemm", a, b, c, transA=1, alpha=0.5)


@pytest.mark.parametrize("allowzero", [0, 1])
def test_empty_batch_splits_into_heads(allowzero):
    (y,) = run("Reshape", np.zeros((0, 9, 32), np.float32), np.int64([0, 9, -1, 16]), allowzero=allowzero)
    assert y.shape == (0, 9, 2, 16)


@pytest.mark.parametrize("seed", range(36))
def test_transposed_and_3d_convolution(seed):
    rng = np.random.default_rng(seed)
    op, rank = ("Conv", 3) if seed % 9 < 2 else ("ConvTranspose", int(rng.integers(1, 4)))
    group, inputs, outputs = rng.integers(1, 4, 3).tolist()
    taps, strides, dilations = rng.integers(1, 4, (3, rank)).tolist()
    attributes = {"group": group, "kernel_shape": taps, "strides": strides, "dilations": dilations}
    attributes["pads"] = rng.integers(0, 3, 2 * rank).tolist()
    if op == "ConvTranspose":
        attributes["output_padding"] = rng.integers(0, strides).tolist()
    channels = (group * outputs, inputs) if op == "Conv" else (group * inputs, outputs)
    x, real_x = quantized(rng, (2, group * inputs, *rng.integers(7, 10, rank)), np.uint8)
    w, real_w = quantized(rng, (*channels, *taps), np.int8, int(op != "Conv") if seed % 4 else None)
    bias = whole(rng, group * outputs) if seed % 3 else None
    expected = theirs(op, real_x, real_w, bias, **attributes)
    np.testing.assert_array_equal(run(op, x, w, bias, **attributes), expected, strict=True)
    np.testing.assert_array_equal(run(op, real_x, real_w, bias, **attributes), expected, strict=True)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("axis", [None, 1])
def test_pad_crops_and_keeps_the_zero_point(mode, axis):
    x, real = quantized(np.random.default_rng(0), (2, 3, 5), np.uint8, axis)
    expected = np.pad(real[:, :, 2:], ((0, 0), (7, 1), (0, 4)), mode)
    assert_same(run("Pad", x, [-2, 7, 4, 1], None, [-1, 1], mode=mode), expected)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transform", ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"])
def test_resize(mode, transform):
    x, real = quantized(np.random.default_rng(0), (2, 3, 10, 7), np.int8)
    attributes = {"mode": mode, "coordinate_transformation_mode": transform}
    for target in ([np.float32([1, 1, 0.7, 2])], [np.float32([1, 1, 1.1, 1])], [None, [2, 3, 23, 1]]):
        expected = theirs("Resize", real, None, *target, **attributes)
        np.testing.assert_allclose(run("Resize", x, None, *target, **attributes), expected, atol=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bqnc,bnchw->bqnhw", [(2, 3, 4, 5), (2, 4, 5, 2, 3)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("iij,jk,kl->li", [(3, 3, 2), (2, 4), (4, 5)]),
        ("ab,cd->ca", [(2, 3), (4, 5)]),
        ("ij,ij->i", [(3, 1), (3, 4)]),
        ("ij,jk", [(3, 0), (0, 2)]),
    ],
)
def test_einsum(equation, shapes, dtype):
    rng = np.random.default_rng(0)
    operands = [whole(rng, *shape).astype(dtype) for shape in shapes]
    np.testing.assert_array_equal(
        *run("Einsum", *operands, equation=equation), np.einsum(equation, *operands), strict=True
    )


@pytest.mark.parametrize(("fmod", "function"), [(1, np.fmod), (0, np.remainder)])
def test_float_modulo_is_exact(fmod, function, isa):
    values = np.random.default_rng(0).integers(0, 1 << 32, 60, np.uint32).view(np.float32)
    values = np.append(values, np.float32([0, -0.0, 1, -3, 6, 1e-45, 3.4e38, np.inf, -np.inf, np.nan]))
    with np.errstate(all="ignore"):
        assert_same(run("Mod", values[:, None], values, fmod=fmod), function(values[:, None], values))


def test_gelu_is_accurate_in_its_lower_tail(isa):
    x = np.append(np.linspace(-9, 9, 20_001, dtype=np.float32), np.float32([-3e38, -1e4, 1e4, 3e38, np.inf, np.nan]))
    (actual,), expected = run("Gelu", x), [value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()]
    np.testing.assert_allclose(actual, expected, rtol=2e-7, atol=3e-7)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-8)


def test_log_softmax_keeps_a_small_rest(isa):
    x = np.float32([[0, -30, -np.inf], [2, 2, -20], [1, np.nan, 0], [5, 4, 3]])
    with np.errstate(invalid="ignore"):
        expected = x - np.logaddexp.reduce(np.float64(x), 1, keepdims=True)
    np.testing.assert_allclose(*run("LogSoftmax", x), expected, rtol=1e-6)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_top_k_prefers_the_first_of_equals(largest, dtype):
    x, attributes = whole(np.random.default_rng(0), 2, 900, 3).astype(dtype), {"axis": 1, "largest": largest}
    assert_same(run("TopK", x, [70], outputs=2, **attributes), theirs("TopK", x, [70], outputs=2, **attributes))


def test_top_k_ranks_nan_last():
    x = np.full(1000, np.nan, np.float32)
    x[[500, 7]] = 1, -np.inf
    assert run("TopK", x, [4], outputs=2)[1].tolist() == [500, 7, 0, 1]


@pytest.mark.parametrize(("count", "limit"), [(25_000, 300), (3000, 1 << 62)])
def test_suppression_of_many_boxes(count, limit):
    rng = np.random.default_rng(0)
    corners = rng.integers(0, 300, (2, count, 2))
    boxes = np.float32(np.concatenate([corners, corners + rng.integers(-30, 30, corners.shape)], 2))
    inputs = boxes, np.float32(rng.integers(0, 500, (2, 2, count))), [limit], np.float32([0.31]), np.float32([50])
    assert_same(run("NonMaxSuppression", *inputs), theirs("NonMaxSuppression", *inputs))


@pytest.mark.parametrize("storage_order", [0, 1])
def test_max_pool_indices(storage_order):
    x = whole(np.random.default_rng(0), 2, 3, 8, 9)
    attributes = {"kernel_shape": [3, 2], "strides": [2, 3], "dilations": [1, 2], "pads": [1, 1, 2, 0], "ceil_mode": 1}
    attributes |= {"outputs": 2, "storage_order": storage_order}
    assert_same(run("MaxPool", x, **attributes), theirs("MaxPool", x, **attributes))


X = np.ones((1, 2, 3, 4), np.float32)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Pad", [X, [0, 0, 0, -5, 0, 0, 0, 0]], {}, "shape"),
        ("Pad", [X, [1 << 40] * 8], {}, "too large"),
        ("Resize", [X, None, np.float32([1, 1, 1e9, 1e9])], {}, "too large"),
        ("Resize", [X, None, np.float32([1, 1, np.nan, 1])], {}, "positive"),
        ("Tile", [X, [1 << 20] * 4], {}, "too large"),
        ("GatherElements", [X, [[[[4]]]]], {"axis": 3}, "length 4 has no index 4"),
        ("GatherND", [X, [[0, 0, -4]]], {}, "length 3 has no index -4"),
        ("ScatterND", [X, [[0, 2]], X[:, 0]], {}, "length 2 has no index 2"),
        ("TopK", [X, [5]], {}, "K is 5"),
        ("Einsum", [X, X], {"equation": "abcd,abdc"}, "broadcast"),
        ("ConvTranspose", [X, X], {}, "do not fit"),
        ("DepthToSpace", [X], {"blocksize": 2}, "reshape"),
        ("RoiAlign", [X, np.float32([[0, 0, 1e20, 1e20]]), [0]], {}, "too large"),
    ],
)
def test_bad_input_names_its_node(op, inputs, attributes, message):
    with pytest.raises(ModelError, match=f"{op}.*{message}"):
        run(op, *inputs, **attributes)

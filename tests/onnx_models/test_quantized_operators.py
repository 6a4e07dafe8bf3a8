"""Operators that take codes and scales themselves, and dynamic quantization."""

import numpy as np
import pytest
from text_models import S8, U8, Model, assert_rounds, codes, convolve, dequantize, floats, quantize, scales, zero_points

from exact8 import ModelError

PAIRS = [(U8, S8), (S8, S8), (U8, U8), (S8, U8)]
EVERYTHING = "x xs xz w ws wz ys yz"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def operand(rng, name, dtype, shape, parameters=()):
    """Codes, with their scale and zero point."""
    values = codes(rng, dtype, *shape), scales(rng, *parameters), zero_points(rng, dtype, *parameters)
    return dict(zip((name, f"{name}s", f"{name}z"), values, strict=True))


def real(tensors, name, laid=None):
    x, *parameters = (tensors[name + suffix] for suffix in ("", "s", "z"))
    return dequantize(x, *(part.reshape(laid or part.shape) for part in parameters))


def quantize_dynamically(x):
    """ONNX's definition, in float32."""
    low, high = min(x.min(), np.float32(0)), max(x.max(), np.float32(0))
    scale = (high - low) / np.float32(255)
    zero_point = quantize(-low / scale, 1, U8(0))
    return quantize(x / scale, 1, zero_point), scale, zero_point


@pytest.mark.parametrize(("x_type", "w_type"), PAIRS)
@pytest.mark.parametrize("live", ["x", EVERYTHING + " bias"])
@pytest.mark.parametrize("group", [1, 2, 6])
def test_conv(rng, x_type, w_type, live, group):
    t = operand(rng, "x", x_type, (2, 6, 7, 5)) | operand(rng, "w", w_type, (6, 6 // group, 3, 2), (6,))
    t.update(bias=rng.integers(-9999, 9999, 6, np.int32), ys=0.25, yz=zero_points(rng, x_type))
    nodes = f"y = QLinearConv<group={group}, pads=[2, 1, 0, 1]>(x, xs, xz, w, ws, wz, ys, yz, bias)"
    sums = convolve(real(t, "x"), real(t, "w", (6, 1, 1, 1)), group, (2, 1, 0, 1))
    expected = quantize(sums + dequantize(t["bias"], t["xs"] * t["ws"])[:, None, None], 0.25, t["yz"])
    model = Model(nodes, live, **t)
    model.check(expected, peer=False)
    assert "conv int8" in model.steps()


@pytest.mark.parametrize(
    "node",
    [
        "QLinearConv<pads=[1, 1, 1, 1]>(x, xs, xz, w, ws, wz, ys, xz)",
        "QLinearMatMul(x, xs, xz, w, ws, wz, ys, xz)",
        "ConvInteger<pads=[1, 1, 1, 1]>(x, w, xz, wz)",
        "MatMulInteger(x, w, xz, wz)",
        "ms.MatMulIntegerToFloat(x, w, xs, ws, xz, wz)",
    ],
)
def test_products_agree_with_onnx_runtime_in_its_exact_mode(rng, node):
    w_shape = (4, 4, 4, 4) if "Conv" in node else (4, 9)
    t = operand(rng, "x", U8, (2, 4, 4, 4)) | operand(rng, "w", U8 if "ConvInteger" in node else S8, w_shape)
    model = Model(f"y = {node}", opset=17, **t, ys=0.25)
    model.check(*model.theirs(fused=True), peer=False)


@pytest.mark.parametrize(("x_type", "w_type"), PAIRS[:2])
@pytest.mark.parametrize("live", ["x", EVERYTHING])
@pytest.mark.parametrize(
    ("x_shape", "rows", "w_shape", "columns"),
    [((5, 7), (), (7, 5), ()), ((5, 7), (5,), (7, 5), (5,)), ((2, 5, 7), (2, 5, 1), (2, 7, 9), (2, 1, 9))],
)
def test_matmul(rng, x_type, w_type, live, x_shape, rows, w_shape, columns):
    t = operand(rng, "x", x_type, x_shape, rows) | operand(rng, "w", w_type, w_shape, columns)
    t.update(ys=scales(rng, *rows) * 8, yz=zero_points(rng, x_type, *rows))
    laid = (5, 1) if rows == (5,) else rows
    expected = quantize(real(t, "x", laid) @ real(t, "w"), t["ys"].reshape(laid), t["yz"].reshape(laid))
    Model("y = QLinearMatMul(x, xs, xz, w, ws, wz, ys, yz)", live, **t).check(expected, peer=False)
    sums = (t["x"].astype(np.int32) - t["xz"].reshape(laid)) @ (t["w"].astype(np.int32) - t["wz"])
    Model("y = MatMulInteger(x, w, xz, wz)", live, **t).check(sums, peer=False)


@pytest.mark.parametrize("live", ["x", "x xz w wz"])
@pytest.mark.parametrize("group", [1, 3])
def test_integer_conv(rng, live, group):
    t = operand(rng, "x", U8, (2, 3, 6, 5)) | operand(rng, "w", S8, (6, 3 // group, 2, 2), (6,))
    x, w = t["x"].astype(np.int32) - t["xz"], t["w"].astype(np.int32) - t["wz"].reshape(6, 1, 1, 1)
    nodes = f'y = ConvInteger<group={group}, dilations=[2, 3], auto_pad="SAME_LOWER">(x, w, xz, wz)'
    Model(nodes, live, **t).check(convolve(x, w, group, (1, 2, 1, 1), dilations=(2, 3)), peer=False)


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("alpha", [1.0, -0.5])
@pytest.mark.parametrize("live", ["x", "x xs xz w ws wz c"])
@pytest.mark.parametrize("output", ["", ", ys, xz"])
def test_gemm(rng, transposed, alpha, live, output):
    t = operand(rng, "x", U8, (6, 6)) | operand(rng, "w", U8, (6, 6), (6,))
    c = rng.integers(-9999, 9999, 6, np.int32)
    x, w = (real(t, "x").T, real(t, "w", (6, 1)).T) if transposed else (real(t, "x"), real(t, "w"))
    y = alpha * (x @ w + dequantize(c, t["xs"] * t["ws"]))
    nodes = f"y = ms.QGemm<alpha={alpha}, transA={transposed}, transB={transposed}>(x, xs, xz, w, ws, wz, c{output})"
    Model(nodes, live, **t, c=c, ys=0.125).check(quantize(y, 0.125, t["xz"]) if output else y)


@pytest.mark.parametrize("dtype", [U8, S8])
@pytest.mark.parametrize("live", ["x w", EVERYTHING])
@pytest.mark.parametrize(
    ("node", "function"),
    [
        ("QLinearAdd(x, xs, xz, w, ws, wz, ys, yz)", np.add),
        ("QLinearMul(w, ws, wz, x, xs, xz, ys, yz)", np.multiply),
        ("QLinearSigmoid(x, xs, xz, ys, yz)", lambda x, _: 1 / (1 + np.exp(-x))),
        ("QLinearLeakyRelu<alpha=0.3>(x, xs, xz, ys, yz)", lambda x, _: np.where(x < 0, 0.3 * x, x)),
        ("QLinearWhere(c, x, xs, xz, w, ws, wz, ys, yz)", lambda x, w: np.where(np.arange(9) % 2, x, w)),
        ("QLinearConcat<axis=-2>(ys, yz, x, xs, xz, w, ws, wz)", lambda x, w: np.concatenate([x, w], -2)),
        ("QLinearGlobalAveragePool(x, xs, xz, ys, yz)", lambda x, _: x.mean((2, 3), keepdims=True)),
        ("QLinearGlobalAveragePool<channels_last=1>(x, xs, xz, ys, yz)", lambda x, _: x.mean((1, 2), keepdims=True)),
        ("QLinearSoftmax<opset=13, axis=1>(x, xs, xz, ps, yz)", lambda x, _: softmax(x, 1)),
        ("QLinearSoftmax<opset=11, axis=1>(x, xs, xz, ps, yz)", lambda x, _: softmax(x, (1, 2, 3))),
        ("QLinearSoftmax<opset=11>(x, xs, xz, ps, yz)", lambda x, _: softmax(x, 3)),
    ],
)
def test_operators_round_the_real_result(rng, dtype, live, node, function):
    t = operand(rng, "x", dtype, (2, 3, 4, 9)) | operand(rng, "w", dtype, (2, 3, 1, 9))
    t.update(xs=np.float32(0.0213), ws=np.float32(0.0171), ys=np.float32(0.0191), yz=zero_points(rng, dtype))
    model = Model(f"y = ms.{node}", live, **t, ps=2**-8, c=np.arange(9) % 2 == 1)
    expected, scale = function(real(t, "x"), real(t, "w")), 2**-8 if "Softmax" in node else t["ys"]
    assert_rounds(model.ours()[0], expected, scale, t["yz"])
    if live != EVERYTHING:
        assert_rounds(model.theirs()[0], expected, scale, t["yz"])


def softmax(x, axes):
    return np.exp(x) / np.exp(x).sum(axes, keepdims=True)


def test_zero_points_may_be_left_out(rng):
    x = codes(rng, S8, 40)
    nodes = 'y = ms.QLinearAdd(x, s, "", x, s2, "", s)'
    Model(nodes, x=x, s=0.5, s2=0.125).check(quantize(dequantize(x, 0.625), 0.5, S8(0)), peer=False)


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize(
    "window",
    [
        "pads=[1, 0, 1, 1]",
        "pads=[1, 0, 1, 1], count_include_pad=1",
        "strides=[2, 2], ceil_mode=1",
        'auto_pad="SAME_UPPER"',
    ],
)
def test_average_pool(rng, channels_last, window):
    t = operand(rng, "x", U8, (2, 5, 7, 3)) | {"ys": np.float32(0.0191)}
    nodes = (
        f"y = ms.QLinearAveragePool<kernel_shape=[2, 2], channels_last={channels_last}, {window}>(x, xs, xz, ys, xz)"
    )
    model = Model(nodes, **t)
    model.check(*model.theirs(), peer=False)


def test_a_residual_block_is_fused_and_keeps_its_roundings(rng):
    t = operand(rng, "x", U8, (1, 8, 5, 5)) | operand(rng, "w", U8, (8, 8, 1, 1))
    nodes = "c = QLinearConv(x, xs, xz, w, ws, wz, s, xz)  y = ms.QLinearAdd(c, s, xz, x, xs, xz, ys, xz)"
    between = dequantize(quantize(convolve(real(t, "x"), real(t, "w")), 2**-4, t["xz"]), 2**-4, t["xz"])
    model = Model(nodes, **t, s=2**-4, ys=2**-3)
    model.check(quantize(between + real(t, "x"), 2**-3, t["xz"]), peer=False)
    assert [step for step in model.steps() if step != "transpose int8"] == ["conv int8"]


DYNAMIC = {
    "spelled out": """q, s, z = DynamicQuantizeLinear(x)  sums = MatMulInteger(q, w, z, wz)  f = Cast<to=1>(sums)
                      both = Mul(s, ws)  r = Mul(f, both)  y = Add(r, bias)""",
    "to float": "q, s, z = DynamicQuantizeLinear(x)  y = ms.MatMulIntegerToFloat(q, w, s, ws, z, wz, bias)",
    "swapped scales": "q, s, z = DynamicQuantizeLinear(x)  y = ms.MatMulIntegerToFloat(q, w, ws, s, z, wz, bias)",
    "fused": "y = ms.DynamicQuantizeMatMul(x, w, ws, wz, bias)",
}


@pytest.mark.parametrize("form", DYNAMIC)
@pytest.mark.parametrize(("dtype", "columns"), [(S8, ()), (S8, (19,)), (U8, (19,))])
@pytest.mark.parametrize("live", ["x", "x w ws wz bias"])
def test_dynamic_matmul(rng, form, dtype, columns, live):
    t = operand(rng, "w", dtype, (33, 19), columns) | {"x": floats(rng, 2, 5, 33), "bias": floats(rng, 19)}
    model = Model(DYNAMIC[form], live, **t)
    for x in (t["x"], np.abs(t["x"]), -np.abs(t["x"])):
        q, scale, zero_point = quantize_dynamically(x)
        sums = (q.astype(np.int64) - zero_point) @ (t["w"].astype(np.int64) - t["wz"])
        np.testing.assert_array_equal(model.ours(x=x)[0], np.float32(sums) * (scale * t["ws"]) + t["bias"], strict=True)
    np.testing.assert_array_equal(model.ours(x=t["x"] * 0)[0], np.broadcast_to(t["bias"], (2, 5, 19)))
    assert "matmul int8" in model.steps()
    if dtype == U8 or live == "x":  # Otherwise ONNX Runtime has no exact mode.
        np.testing.assert_allclose(model.ours()[0], model.theirs(fused=True)[0], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("x", [np.zeros(9), np.arange(-255, 256) / 2, np.arange(511) / 2, np.full(3, -2.5)])
def test_dynamic_quantization_of_zeros_and_ties(x):
    model = Model("y, s, z = DynamicQuantizeLinear(x)", outputs="y s z", x=np.float32(x))
    model.check(*model.theirs(), peer=False)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("ms.QLinearAdd(x, three, xz, x, xs, xz, xs, xz)", "must be one number"),
        ("ms.QLinearAdd(x, xs, xz, x, xs, xz)", "c_scale is missing"),
        ("ms.QLinearSoftmax(x, xs, xz, xs, xz)", "opset is missing"),
        ("ms.QLinearConcat<axis=0>(xs, xz, x, xs)", "needs a scale and a zero point"),
        ("ms.QLinearGlobalAveragePool(x, xs, xz, xs, xz)", "no spatial dimension"),
        ("ms.QGemm(x, xs, xz, x, xs, xz, xs)", "int32"),
        ("ms.MatMulIntegerToFloat(x, x, xs, three)", "do not broadcast"),
        ("QLinearMatMul(x, xs, xz, x, three, xz, xs, xz)", "do not broadcast"),
    ],
)
def test_bad_nodes_are_refused(rng, node, message):
    with pytest.raises(ModelError, match=message):
        Model(f"y = {node}", **operand(rng, "x", U8, (4, 4)), three=scales(rng, 3)).ours()

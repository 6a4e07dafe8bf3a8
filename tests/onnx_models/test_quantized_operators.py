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
    model.check(quantize(between + real(t, "x") + t["xz"] * 2**-3, 2**-3, U8(0)), peer=False)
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


def test_add_rounds_after_its_zero_point():
    model = Model("y = ms.QLinearAdd(x, h, z, z, h, z, s, one)", x=U8([1, 3, 5, 7]), h=0.5, s=1.0, z=U8(0), one=U8(1))
    model.check(U8([2, 2, 4, 4]))


@pytest.mark.parametrize("zero_point", [U8(1), U8(128), U8(255), S8(-127), S8(3), S8(-2)], ids=repr)
@pytest.mark.parametrize("live", ["x", "x ys yz"])
@pytest.mark.parametrize(
    "node",
    [
        "QLinearAdd(x, h, xz, w, h, xz, ys, yz)",
        "QLinearMul(x, h, xz, w, s, xz, ys, yz)",
        "QLinearLeakyRelu<alpha=0.5>(x, h, xz, ys, yz)",
        "QLinearSigmoid(xz, h, xz, ys, yz)",
        "QLinearWhere(c, x, h, xz, w, h, xz, ys, yz)",
        "QLinearConcat<axis=0>(ys, yz, x, h, xz)",
        "QLinearAveragePool<kernel_shape=[2, 1]>(x, s, xz, ys, yz)",
        "QLinearAveragePool<kernel_shape=[2, 1], channels_last=1>(x, s, xz, ys, yz)",
        "QLinearAveragePool<kernel_shape=[2, 2]>(x, s, xz, ys, yz)",
        "QLinearAveragePool<kernel_shape=[2, 2], pads=[1, 1, 0, 0]>(x, s, xz, ys, yz)",
        "QLinearGlobalAveragePool(x, s, xz, ys, yz)",
        "QLinearConv<channels_last=1>(x, h, xz, filter, s, xz, ys, yz)",
        'QGemm(matrix, h, xz, matrix, s, xz, "", ys, yz)',
    ],
)
def test_ties_go_where_onnx_runtime_sends_them(rng, zero_point, live, node):
    dtype = zero_point.dtype
    x, w = rng.integers(0, 19, (2, 3, 8, 2, 2)).astype(dtype)
    t = {"x": x, "w": w, "filter": w[:, :2, :1, :1], "matrix": x.reshape(-1, 8)[:8] // 2, "c": x > 5}
    model = Model(f"y = ms.{node}", live, **t, xz=dtype.type(9), h=0.5, s=1.0, ys=1.0, yz=zero_point)
    model.check(*model.theirs(), peer=False)


@pytest.mark.parametrize("attributes", ["", "<kernel_shape=[2, 2, 2]>", "<pads=[0, 0, 0, 0, 0, 0]>"])
def test_a_cube_of_ones_sums_to_8(attributes):
    nodes = f"""y = QLinearConv{attributes}(x, s, z, x, s, z, s, z)  sums = ConvInteger{attributes}(x, x)
        real = Cast<to=1>(x)  floats = Conv{attributes}(real, real)"""
    model = Model(nodes, outputs="y sums floats", x=np.ones((1, 1, 2, 2, 2), U8), s=1.0, z=U8(0))
    model.check(*(np.full((1,) * 5, 8, dtype) for dtype in (U8, np.int32, np.float32)))


@pytest.mark.parametrize("seed", range(12))
def test_convolution_of_any_rank_with_any_attributes_left_out(seed):
    rng, rank = np.random.default_rng(seed), (3, 1, 3, 4)[seed % 4]
    taps, strides, dilations = rng.integers(1, 3, (3, rank)).tolist()
    lists = {"kernel_shape": taps, "strides": strides, "dilations": dilations}
    lists["pads"] = rng.integers(0, 2, 2 * rank).tolist()
    attributes = ", ".join(["group=2", *(f"{name}={values}" for name, values in lists.items() if rng.integers(2))])
    t = operand(rng, "x", U8, (2, 4, *rng.integers(3, 6, rank))) | operand(rng, "w", U8, (6, 2, *taps))
    t.update(each=scales(rng, 6), bias=rng.integers(-9999, 9999, 6, np.int32), ys=0.25)
    nodes = f"""y = QLinearConv<{attributes}>(x, xs, xz, w, each, wz, ys, xz, bias)
        sums = ConvInteger<{attributes}>(x, w, xz, wz)"""
    model = Model(nodes, "x" if seed % 3 else "x xz w wz", "y sums", **t)
    model.check(*model.theirs(), peer=False)


def test_3d_integer_conv_with_a_zero_point_for_each_filter(rng):
    t = operand(rng, "x", U8, (1, 2, 2, 2, 2)) | operand(rng, "w", S8, (3, 2, 2, 2, 2), (3,))
    x, w = t["x"].astype(np.int32) - t["xz"], t["w"].astype(np.int32) - t["wz"].reshape(3, 1, 1, 1, 1)
    sums = (x * w).sum((1, 2, 3, 4), np.int32).reshape(1, 3, 1, 1, 1)
    Model("y = ConvInteger(x, w, xz, wz)", **t).check(sums, peer=False)


@pytest.mark.parametrize("dtype", [U8, S8])
@pytest.mark.parametrize(
    "window", ["kernel_shape=[2], dilations=[2]", "kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1"]
)
def test_max_pool_with_channels_last(rng, dtype, window):
    model = Model(f"y = ms.NhwcMaxPool<{window}>(x)", x=codes(rng, dtype, 2, *(6, 5)[: 1 + ("3" in window)], 7))
    model.check(*model.theirs(), peer=False)


@pytest.mark.parametrize("keepdims", [0, 1])
def test_reduce_mean(rng, keepdims):
    t = operand(rng, "x", S8, (3, 4, 5))
    (y,) = Model(f"y = ms.QLinearReduceMean<axes=[0, -1], keepdims={keepdims}>(x, xs, xz, xs, xz)", **t).ours()
    assert_rounds(y, real(t, "x").mean((0, 2), keepdims=bool(keepdims)), t["xs"], t["xz"])


@pytest.mark.parametrize(("a", "b"), [(np.int16, np.int16), (np.uint16, np.int16), (np.uint16, np.uint16)])
@pytest.mark.parametrize("live", ["x", "x w"])
def test_matmul_of_16_bit_integers_wraps(rng, a, b, live):
    x, w = codes(rng, a, 2, 5, 37), codes(rng, b, 37, 9)
    expected = (np.int64(x) @ np.int64(w)).astype(np.uint32 if b == np.uint16 else np.int32)
    Model("y = ms.MatMulInteger16(x, w)", live, x=x, w=w).check(expected, peer=a == np.int16)


@pytest.mark.parametrize("dtype", [np.int16, np.uint16])
@pytest.mark.parametrize("domain", ["", "ms."])
def test_16_bit_codes(rng, dtype, domain):
    nodes = f"q = {domain}QuantizeLinear(x, s, z)  y = {domain}DequantizeLinear(q, s, z)"
    x = np.float32(rng.integers(-(2**18), 2**18, (9, 3)) / 4)
    model = Model(nodes, outputs="q y", x=x, s=np.float32([0.5, 1, 2]), z=dtype([1, 30001, 8]))
    model.check(*model.theirs(), peer=False)

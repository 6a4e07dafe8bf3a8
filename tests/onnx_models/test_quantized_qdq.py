"""Models of QuantizeLinear and DequantizeLinear around float operators."""

import numpy as np
import pytest
from text_models import S8, U8, Model, assert_rounds, codes, convolve, dequantize, floats, quantize, scales, zero_points

PAIRS = [(U8, S8), (S8, S8), (U8, U8), (S8, U8)]
ALL_CODES = np.arange(256, dtype=U8)
CONV = """a = DequantizeLinear(x, xs, xz)  b = DequantizeLinear<axis=0>(w, ws, wz)
          c = DequantizeLinear<axis=0>(bias, bs)  r = Conv<%s>(a, b, c)  y = QuantizeLinear(r, ys, yz)"""
PRODUCT = "a = DequantizeLinear(x, xs, xz)  b = DequantizeLinear(w, ws, wz)  r = MatMul(a, b) "


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def conv_tensors(rng, x_shape, w_shape, x_type=U8, w_type=S8):
    """With the real input, weights and bias."""
    count = w_shape[0]
    t = {
        "x": codes(rng, x_type, *x_shape), "xs": 2**-5, "xz": zero_points(rng, x_type),
        "w": codes(rng, w_type, *w_shape), "ws": scales(rng, count), "wz": zero_points(rng, w_type, count),
        "bias": rng.integers(-9999, 9999, count, np.int32), "ys": 0.5, "yz": zero_points(rng, x_type),
    }  # fmt: skip
    t["bs"] = t["ws"] * np.float32(t["xs"])
    weights = dequantize(t["w"].T, t["ws"], t["wz"]).T
    return t, dequantize(t["x"], t["xs"], t["xz"]), weights, dequantize(t["bias"], t["bs"])[:, None, None]


def product_tensors(rng):
    """With the real product."""
    t = {"x": codes(rng, U8, 9, 13), "xs": 2**-5, "xz": U8(120), "w": codes(rng, S8, 13, 19), "ws": 2**-6, "wz": S8(3)}
    return t, dequantize(t["x"], t["xs"], t["xz"]) @ dequantize(t["w"], t["ws"], t["wz"])


@pytest.mark.parametrize("live", ["x", "x s z"])
@pytest.mark.parametrize("dtype", [U8, S8])
@pytest.mark.parametrize("axis", [None, 0, 1, -1, -2])
def test_quantize_and_dequantize_with_ties_and_negative_scales(rng, live, dtype, axis):
    x = np.float32(rng.integers(-700, 700, (3, 5, 11)) / 128)
    shape, laid = ((), ()) if axis is None else ((x.shape[axis],), (-1, *[1] * (2 - axis % 3)))
    s, z = scales(rng, *shape) * np.float32((-1) ** rng.integers(0, 2, shape)), zero_points(rng, dtype, *shape)
    nodes = f"q = QuantizeLinear<axis={axis or 0}>(x, s, z)  y = DequantizeLinear<axis={axis or 0}>(q, s, z)"
    q = quantize(x, s.reshape(laid), z.reshape(laid))
    y = dequantize(q, s.reshape(laid), z.reshape(laid))
    Model(nodes, live, "q y", x=x, s=s, z=z).check(q, y)
    Model(nodes, live, x=x, s=s, z=z).check(y)


@pytest.mark.parametrize("live", ["x", "x s z"])
def test_near_ties_are_divided_and_not_multiplied_by_a_reciprocal(live):
    s = np.float32(0.0473)
    ties = (np.arange(-140, 140, dtype=np.float32) + np.float32(0.5)) * s
    x = np.concatenate([ties, np.nextafter(ties, 99), np.nextafter(ties, -99), np.float32([np.inf, -np.inf, 3e38])])
    with np.errstate(over="ignore"):
        expected = quantize(x / s, 1, S8(-3))
    Model("y = QuantizeLinear(x, s, z)", live, x=x, s=s, z=S8(-3)).check(expected)


@pytest.mark.parametrize("live", ["x", "x w s z"])
@pytest.mark.parametrize(("axis", "block"), [(0, 4), (0, 16), (-1, 3)])
def test_blocked_weights(rng, live, axis, block):
    w, x = codes(rng, S8, 10, 7), codes(rng, U8, 3, 10)
    blocks = np.arange(w.shape[axis]) // block
    shape = np.take(w, np.unique(blocks), axis).shape
    s, z = scales(rng, *shape), zero_points(rng, S8, *shape)
    nodes = f"""b = DequantizeLinear<axis={axis}, block_size={block}>(w, s, z)  a = DequantizeLinear(x, xs)
                y = MatMul(a, b)  again = QuantizeLinear<axis={axis}, block_size={block}>(b, s, z)"""
    expected = dequantize(x, 0.5) @ dequantize(w, s.take(blocks, axis), z.take(blocks, axis))
    Model(nodes, live, "y again", x=x, xs=0.5, w=w, s=s, z=z).check(expected, w)


@pytest.mark.parametrize(("x_type", "w_type"), PAIRS)
@pytest.mark.parametrize("live", ["x", "x xz w wz", "x xs xz w ws wz bias bs ys yz"])
@pytest.mark.parametrize(("group", "filters"), [(1, 7), (2, 10), (6, 6), (6, 12)])
def test_padded_grouped_conv_with_a_zero_point_for_each_channel(rng, x_type, w_type, live, group, filters):
    t, x, w, bias = conv_tensors(rng, (2, 6, 7, 5), (filters, 6 // group, 3, 2), x_type, w_type)
    model = Model(CONV % f"group={group}, pads=[2, 1, 0, 1], strides=[2, 1]", live, **t)
    model.check(quantize(convolve(x, w, group, (2, 1, 0, 1), (2, 1)) + bias, t["ys"], t["yz"]))
    assert "conv int8" in model.steps()


@pytest.mark.parametrize(("mode", "pads"), [("SAME_UPPER", (1, 1, 2, 2)), ("SAME_LOWER", (2, 2, 1, 1))])
@pytest.mark.parametrize("group", [1, 4])
def test_dilation_with_automatic_padding(rng, mode, pads, group):
    t, x, w, bias = conv_tensors(rng, (1, 4, 8, 7), (4, 4 // group, 3, 2))
    model = Model(CONV % f'auto_pad="{mode}", dilations=[2, 3], strides=[2, 1], group={group}', **t)
    model.check(quantize(convolve(x, w, group, pads, (2, 1), (2, 3)) + bias, t["ys"], t["yz"]), peer=False)


def test_conv_along_a_line(rng):
    t, x, w, bias = conv_tensors(rng, (2, 3, 11), (5, 3, 3))
    real = convolve(x[:, :, None], w[:, :, None], 1, (0, 2, 0, 1)) + bias
    Model(CONV % "pads=[2, 1]", **t).check(quantize(real[:, :, 0], t["ys"], t["yz"]))


@pytest.mark.parametrize("live", ["x", "x bias"])
@pytest.mark.parametrize("factor", [0.125, 4, -1])
def test_a_bias_with_its_own_scale(rng, live, factor):
    t, x, w, bias = conv_tensors(rng, (1, 3, 6, 6), (5, 3, 2, 2))
    t["bs"] *= np.float32(factor)
    Model(CONV % "group=1", live, **t).check(quantize(convolve(x, w) + bias * factor, t["ys"], t["yz"]))


def test_a_bias_at_the_end_of_int32_does_not_wrap(rng):
    t, x, w, _ = conv_tensors(rng, (1, 3, 6, 6), (2, 3, 2, 2))
    t["bias"] = np.int32([2**31 - 1, -(2**31)])
    real = convolve(x, w) + dequantize(t["bias"], t["bs"])[:, None, None]
    Model(CONV % "group=1", **t).check(quantize(real, t["ys"], t["yz"]))


@pytest.mark.parametrize(("x_type", "w_type"), PAIRS)
def test_conv_with_ordinary_scales_is_one_int8_step(rng, x_type, w_type):
    t = conv_tensors(rng, (1, 8, 9, 9), (20, 8, 3, 3), x_type, w_type)[0]
    t.update(xs=np.float32(0.031), ws=np.float32(rng.uniform(0.005, 0.02, 20)), ys=np.float32(0.47))
    t["bs"] = t["ws"] * t["xs"]
    x, w = dequantize(t["x"], t["xs"], t["xz"]), dequantize(t["w"].T, t["ws"], t["wz"]).T
    model = Model(CONV % "group=1", **t)
    real = convolve(x, w) + dequantize(t["bias"], t["bs"])[:, None, None]
    assert_rounds(model.ours()[0], real, t["ys"], t["yz"])
    assert [step for step in model.steps() if step != "transpose int8"] == ["conv int8"]


@pytest.mark.parametrize(("x_type", "w_type"), PAIRS)
@pytest.mark.parametrize("live", ["x", "x w", "x xz w wz"])
@pytest.mark.parametrize("w_shape", [(13, 19), (2, 13, 19)])
def test_matmul_with_parameters_for_each_row_and_column(rng, x_type, w_type, live, w_shape):
    x, xs, xz = codes(rng, x_type, 2, 5, 13), scales(rng, 5), zero_points(rng, x_type, 5)
    w, ws, wz = codes(rng, w_type, *w_shape), -scales(rng, 19), zero_points(rng, w_type, 19)
    nodes = "a = DequantizeLinear<axis=-2>(x, xs, xz)  b = DequantizeLinear<axis=-1>(w, ws, wz)  y = MatMul(a, b)"
    model = Model(nodes, live, x=x, xs=xs, xz=xz, w=w, ws=ws, wz=wz)
    model.check(dequantize(x, xs[:, None], xz[:, None]) @ dequantize(w, ws, wz))
    assert "matmul int8" in model.steps()


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("live", ["x", "x w wz"])
def test_a_scale_along_any_axis_of_a_square_stack(rng, axis, live):
    x, w, s, z = codes(rng, S8, 4, 4, 4), codes(rng, S8, 4, 4, 4), scales(rng, 4), zero_points(rng, S8, 4)
    nodes = f"a = DequantizeLinear<axis={axis}>(x, s, z)  b = DequantizeLinear<axis={axis}>(w, s, wz)  y = MatMul(a, b)"
    a, b = (dequantize(v.swapaxes(axis, 2), s, z).swapaxes(axis, 2) for v in (x, w))
    Model(nodes, live, x=x, w=w, s=s, z=z, wz=z).check(a @ b)


@pytest.mark.parametrize(("x_shape", "w_shape"), [((6,), (6, 6)), ((6, 6), (6,)), ((6,), (6,)), ((6,), (2, 6, 3))])
def test_matmul_of_vectors(rng, x_shape, w_shape):
    t = product_tensors(rng)[0] | {"x": codes(rng, U8, *x_shape), "w": codes(rng, S8, *w_shape)}
    expected = dequantize(t["x"], t["xs"], t["xz"]) @ dequantize(t["w"], t["ws"], t["wz"])
    Model(PRODUCT, outputs="r", **t).check(expected)


@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 1.0), (0.5, 0.5), (-2.0, 0.25), (1.0, 0.0), (0.0, 1.0), (0.5, 1.0)])
@pytest.mark.parametrize("c_shape", [(6,), (6, 1), (6, 6), ()])
@pytest.mark.parametrize("transposed", [0, 1])
def test_gemm_scales_the_product_and_the_bias(rng, alpha, beta, c_shape, transposed):
    x, w, wz = codes(rng, U8, 6, 6), codes(rng, S8, 6, 6), zero_points(rng, S8, 6)
    bias = rng.integers(-9999, 9999, c_shape, np.int32)
    nodes = f"""a = DequantizeLinear(x, s, z)  b = DequantizeLinear<axis={1 - transposed}>(w, ws, wz)
        c = DequantizeLinear(bias, bs)
        r = Gemm<alpha={alpha}, beta={beta}, transA={transposed}, transB={transposed}>(a, b, c)
        y = QuantizeLinear(r, ys, z)"""
    ws = np.full(6, 2**-6, np.float32)
    model = Model(nodes, x=x, s=2**-5, z=U8(125), w=w, ws=ws, wz=wz, bias=bias, bs=2**-11, ys=0.25)
    product = dequantize(x.T if transposed else x, 2**-5, 125) @ dequantize(w.T if transposed else w, ws, wz)
    model.check(quantize(alpha * product + beta * dequantize(bias, 2**-11), 0.25, U8(125)))
    assert "matmul int8" in model.steps()


@pytest.mark.parametrize("zero_point", [U8(0), U8(100), S8(-128), S8(5)])
@pytest.mark.parametrize("scale", [0.125, -0.125])
@pytest.mark.parametrize(("node", "low", "high"), [("Relu(r)", 0, np.inf), ("Clip(r, low, high)", -1.3125, 6.0625)])
def test_an_activation_clamps_whatever_the_zero_point(rng, zero_point, scale, node, low, high):
    t, real = product_tensors(rng)
    t.update(low=float(low), high=float(high), s=scale, z=zero_point)
    nodes, expected = (
        PRODUCT + f"f = {node}  q = QuantizeLinear(f, s, z)",
        quantize(real.clip(low, high), scale, t["z"]),
    )
    model = Model(nodes, outputs="q", **t)
    model.check(expected)
    assert model.steps() == ["matmul int8"]
    Model(nodes + " y = DequantizeLinear(q, s, z)", **t).check(dequantize(expected, scale, zero_point))


@pytest.mark.parametrize("outputs", ["y", "y r", "y q", "d y", "r q d f y"])
def test_fusion_keeps_each_rounding_and_clamp_whatever_else_is_an_output(rng, outputs):
    t, r = product_tensors(rng)
    other = codes(rng, S8, *r.shape)
    nodes = """q = QuantizeLinear(r, s, z)  d = DequantizeLinear(q, s, z)  e = DequantizeLinear(other, fine)
               sum = Add(d, e)  f = Relu(sum)  y = QuantizeLinear(f, ys, z)"""
    q = quantize(r, 0.125, U8(200))
    d = dequantize(q, 0.125, 200)
    f = np.maximum(d + dequantize(other, 2**-5), 0)
    values = {"r": r, "q": q, "d": d, "f": f, "y": quantize(f, 0.25, U8(200))}
    assert (values["y"] != quantize(np.maximum(r + dequantize(other, 2**-5), 0), 0.25, U8(200))).any()
    model = Model(PRODUCT + nodes, "x other", outputs, **t, other=other, s=0.125, z=U8(200), fine=2**-5, ys=0.25)
    model.check(*(values[name] for name in outputs.split()))
    assert outputs != "y" or model.steps() == ["matmul int8"]


def test_two_consumers_each_get_their_own_clamp(rng):
    t, r = product_tensors(rng)
    nodes = """f = Relu(r)  y = QuantizeLinear(f, s, z)  q = QuantizeLinear(r, s, z)  d = DequantizeLinear(q, s, z)
               g = Relu(d)  flipped = Transpose(d)  gram = MatMul(flipped, g)  both = Add(g, d)"""
    d = dequantize(quantize(r, 0.25, S8(7)), 0.25, 7)
    model = Model(PRODUCT + nodes, outputs="y gram both", **t, s=0.25, z=S8(7))
    model.check(quantize(r.clip(0), 0.25, S8(7)), d.T @ d.clip(0), d + d.clip(0))


@pytest.mark.parametrize(("scale", "zero_point"), [(1.0, U8(128)), (0.5, U8(3)), (0.125, S8(-9)), (-0.5, U8(128))])
@pytest.mark.parametrize("dequantized_with", [128, 77])
def test_a_round_trip_through_other_codes_is_not_dropped(scale, zero_point, dequantized_with):
    nodes = """a = DequantizeLinear(x, s, z)  q = QuantizeLinear(a, s2, z2)  b = DequantizeLinear(q, s2, z3)
               y = QuantizeLinear(b, s, z)"""
    z3 = zero_point if dequantized_with == 128 else zero_point.dtype.type(dequantized_with)
    between = dequantize(quantize(dequantize(ALL_CODES, 0.5, 128), scale, zero_point), scale, z3)
    Model(nodes, x=ALL_CODES, s=0.5, z=U8(128), s2=scale, z2=zero_point, z3=z3).check(quantize(between, 0.5, U8(128)))


def test_one_scale_with_a_zero_point_for_each_channel():
    x, z = np.float32([[-300, 300], [-3, 3]]), U8([10, 200])
    nodes = "q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z)"
    Model(nodes, x=x, s=1.0, z=z).check(dequantize(quantize(x, 1, z), 1, z), peer=False)


@pytest.mark.parametrize("scale", [0.25, -0.25])
@pytest.mark.parametrize(
    "node",
    [
        "MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 2]>(a)",
        "AveragePool<kernel_shape=[2, 2], pads=[1, 1, 1, 1]>(a)",
        "AveragePool<kernel_shape=[2, 2], pads=[1, 1, 1, 1], count_include_pad=1>(a)",
        "GlobalAveragePool(a)",
        "GlobalMaxPool(a)",
        "Concat<axis=-3>(a, b)",
        "Mul(a, b)",
        "Sub(a, b)",
    ],
)
def test_other_operators_on_codes(rng, scale, node):
    nodes = f"a = DequantizeLinear(x, s, z)  b = DequantizeLinear(x, s, z2)  r = {node}  y = QuantizeLinear(r, ys, z)"
    model = Model(nodes, x=codes(rng, U8, 2, 5, 4, 4), s=scale, z=U8(100), z2=U8(131), ys=0.5)
    model.check(*model.theirs(), peer=False)


@pytest.mark.parametrize(("opset", "attribute", "axes"), [(11, "", (1, 2)), (12, "<axis=-3>", (0, 1, 2)), (13, "", 2)])
def test_softmax_flattens_from_its_axis_before_opset_13(rng, opset, attribute, axes):
    x = codes(rng, U8, 2, 3, 5)
    nodes = f"a = DequantizeLinear(x, s)  r = Softmax{attribute}(a)  y = QuantizeLinear(r, ys)"
    powers = np.exp(dequantize(x, 2**-6))
    result = Model(nodes, opset=opset, x=x, s=2**-6, ys=2**-8).ours()[0]
    assert_rounds(result, powers / powers.sum(axes, keepdims=True), 2**-8, U8(0))


def test_all_zero_weights_with_a_scale_of_zero(rng):
    t, x, w, bias = conv_tensors(rng, (1, 3, 4, 4), (3, 3, 1, 1))
    t["ws"][1] = w[1] = 0
    Model(CONV % "group=1", **t).check(quantize(convolve(x, w) + bias, t["ys"], t["yz"]))


def test_a_row_has_the_same_result_in_any_batch(rng):
    t = conv_tensors(rng, (1, 3, 6, 6), (10, 3, 3, 3))[0] | {"x": floats(rng, 7, 3, 6, 6), "xs": 0.023, "ys": 0.37}
    nodes = f"""q = QuantizeLinear(x, xs, xz)  {(CONV % "pads=[1, 1, 1, 1]").replace("(x, ", "(q, ")}
        d = DequantizeLinear(y, ys, yz)  mean = GlobalAveragePool(d)  flat = Flatten(mean)
        logits = Gemm(flat, dense)  p = Softmax(logits)"""
    model = Model(nodes, outputs="y logits p", **t, dense=floats(rng, 10, 21))
    together = model.ours()
    for rows in (slice(0, 1), slice(6, 7), slice(2, 5)):
        for part, whole in zip(model.ours(x=t["x"][rows]), together, strict=True):
            np.testing.assert_array_equal(part, whole[rows])

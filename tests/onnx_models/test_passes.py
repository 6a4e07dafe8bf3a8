"""Rewrites of the graph keep its meaning, and keep quantized weights in integers."""

import numpy as np
import pytest
from text_models import S8, U8, Model, codes, dequantize, floats

from exact8.graph.running.roofline import Roofline


@pytest.mark.parametrize("move", ["Identity(v)", "Reshape(v, shape)", "Transpose<perm=[0, 1]>(v)"])
def test_weights_stay_codes_through_moves(move):
    rng = np.random.default_rng(0)
    x, w = codes(rng, U8, 3, 8), codes(rng, S8, 8, 5)
    nodes = f"a = DequantizeLinear(x, s) v = DequantizeLinear(w, s) b = {move} y = MatMul(a, b)"
    model = Model(nodes, x=x, w=w, s=0.5, shape=np.array(w.shape))
    assert model.steps() == ["matmul int8"]
    model.check(dequantize(x, 0.5) @ dequantize(w, 0.5))


@pytest.mark.parametrize("move", ["Identity(v)", "Transpose<perm=[0, 1]>(v)"])
@pytest.mark.parametrize("live", ["x shape", "x shape w"])
def test_codes_stay_codes_after_a_data_dependent_shape(move, live):
    """The sums pass 2^24, where float32 would round on the way."""
    rng = np.random.default_rng(0)
    x, w = codes(rng, U8, 3 * 4096) | 128, codes(rng, U8, 4096, 5) | 128
    nodes = f"""v = DequantizeLinear(w, s) b = {move} d = DequantizeLinear(x, s)
        same = Abs(shape) a = Reshape(d, same) y = MatMul(a, b)"""
    model = Model(nodes, live, "y b", x=x, w=w, s=0.5, shape=np.int64([3, 4096]))
    assert "matmul int8" in model.steps()
    model.check(dequantize(x, 0.5).reshape(3, -1) @ dequantize(w, 0.5), dequantize(w, 0.5), peer=False)


def test_long_sum_of_dequantized_tensors():
    x = codes(np.random.default_rng(0), S8, 3, 5)
    nodes = "t0 = DequantizeLinear(x, s) " + " ".join(f"t{index + 1} = Add(t{index}, t0)" for index in range(40))
    Model(nodes, outputs="t40", x=x, s=0.5).check(41 * dequantize(x, 0.5))


def test_dequantized_tensor_may_decide_a_shape():
    nodes = "d = DequantizeLinear(x, s) r = Range(s, d, s) y = Add(r, d)"
    Model(nodes, x=U8(4), s=0.5).check(np.float32([2.5, 3, 3.5]))


@pytest.mark.parametrize(("axis", "outputs", "is_fused"), [(-1, "y", True), (0, "y", False), (-1, "y v", False)])
def test_a_spelled_out_normalization(axis, outputs, is_fused):
    nodes = f"""m = ReduceMean<axes=[{axis}]>(x) c = Sub(x, m) p = Pow(c, two) v = ReduceMean<axes=[{axis}]>(p)
        e = Add(v, epsilon) r = Sqrt(e) y = Div(c, r)"""
    model = Model(nodes, outputs=outputs, opset=13, x=floats(np.random.default_rng(0), 6, 21), two=2.0, epsilon=1e-3)
    assert (model.steps() == ["normalize float"]) == is_fused
    np.testing.assert_allclose(model.ours()[0], model.theirs()[0], atol=1e-6)


@pytest.mark.parametrize("columns", [1, 7, 77])
@pytest.mark.parametrize(
    ("sizes", "top", "middle"), [("a = Abs(x)", 127.0, 128.0), ("n = Mul(x, skew) a = Max(x, n)", 204.0, 51.0)]
)
def test_per_row_quantization_keeps_the_files_rounding(isa, columns, sizes, top, middle):
    nodes = f"""{sizes} m = ReduceMax<axes=[-1]>(a) d = Div(m, top) s = Max(d, tiny)
        t = Div(x, s) r = Round(t) u = Add(r, middle) q = Cast<to=2>(u)"""
    x = floats(np.random.default_rng(0), 2, 6, columns)
    x[0, 0], x[0, 1], x[0, 2] = 0, x[0, 1] * 1e-38, np.arange(columns) - 30.5
    x[0, 2, 0], x[1, 0, 0], x[1, 1, 0] = top, np.nan, np.inf
    x[0, 3], x[1, 2, 0], x[1, 3, 0] = np.abs(x[0, 3]), -np.inf, -3e38
    constants = {"x": x, "top": top, "tiny": 2.0**-126, "middle": middle} | ({"skew": -4.0} if top > 127 else {})
    fused, spelled = (Model(nodes, outputs=outputs, opset=13, **constants) for outputs in ("q s", "q s t"))
    assert fused.steps()[0] == "quantize rows int8"
    assert "quantize rows int8" not in spelled.steps()
    for ours, unfused, theirs in zip(fused.ours(), spelled.ours(), fused.theirs(), strict=False):
        assert ours.tobytes() == unfused.tobytes()
        np.testing.assert_array_equal(ours[0], theirs[0], strict=True)


def test_the_roofline_counts_each_steps_products_and_bytes(monkeypatch):
    rng = np.random.default_rng(0)
    model = Model("y = MatMul(x, w)", x=floats(rng, 3, 8), w=floats(rng, 8, 64))
    for rates, least in [((1, 1, 1e9, 1e9), 3 * 8 * 64), ((1, 1e9, 1, 1), 4 * (3 * 8 + 8 * 64 + 3 * 64))]:
        monkeypatch.setattr(Roofline, "measure", lambda *_: Roofline(*rates))
        assert [step.least_seconds for step in model.session.explain(model.feeds)] == [least]

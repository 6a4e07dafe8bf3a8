"""Rewrites of the graph keep its meaning, and keep quantized weights in integers."""

import numpy as np
import pytest
from text_models import S8, U8, Model, codes, dequantize, floats


@pytest.mark.parametrize("move", ["Identity(v)", "Reshape(v, shape)", "Transpose<perm=[0, 1]>(v)"])
def test_weights_stay_codes_through_moves(move):
    rng = np.random.default_rng(0)
    x, w = codes(rng, U8, 3, 8), codes(rng, S8, 8, 5)
    nodes = f"a = DequantizeLinear(x, s) v = DequantizeLinear(w, s) b = {move} y = MatMul(a, b)"
    model = Model(nodes, x=x, w=w, s=0.5, shape=np.array(w.shape))
    assert model.steps() == ["matmul int8"]
    model.check(dequantize(x, 0.5) @ dequantize(w, 0.5))


@pytest.mark.parametrize(("axis", "outputs", "is_fused"), [(-1, "y", True), (0, "y", False), (-1, "y v", False)])
def test_a_spelled_out_normalization(axis, outputs, is_fused):
    nodes = f"""m = ReduceMean<axes=[{axis}]>(x) c = Sub(x, m) p = Pow(c, two) v = ReduceMean<axes=[{axis}]>(p)
        e = Add(v, epsilon) r = Sqrt(e) y = Div(c, r)"""
    model = Model(nodes, outputs=outputs, opset=13, x=floats(np.random.default_rng(0), 6, 21), two=2.0, epsilon=1e-3)
    assert (model.steps() == ["normalize float"]) == is_fused
    np.testing.assert_allclose(model.ours()[0], model.theirs()[0], atol=1e-6)

"""Kernels that stand for several nodes give the bits that those nodes give apart."""

import numpy as np
import pytest
from support import assert_same, fenced
from text_models import S8, U8, Model, codes, floats, scales

from exact8 import InferenceSession
from exact8.isa import current_isa
from exact8.kernels.formula import tables
from exact8.kernels.moves.transpose import transpose_step
from exact8.kernels.view import View
from exact8.runtime import Ref

ATTENTION = """
    kt = Transpose<perm=[0, 1, 3, 2]>(k)  raw = MatMul(q, kt)  scaled = Div(raw, root)  scores = Add(scaled, mask)
    p = Softmax<axis=-1>(scores)  weights = Mul(p, heads)  y = MatMul(weights, v)
"""


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    ("queries", "keys", "depth", "width", "shared"),
    [
        (1, 1, 1, 1, False),
        (5, 3, 7, 2, True),
        (50, 67, 32, 33, False),
        (101, 16, 9, 16, True),
        (13, 700, 20, 70, False),
    ],
)
def test_attention(isa, rng, queries, keys, depth, width, shared):
    stack = (2, 1 if shared else 3)
    mask = np.where(rng.random((2, 1, 1, keys)) < 0.3, -np.inf, 0).astype(np.float32)
    mask[..., 0] = 0
    tensors = {"q": floats(rng, 2, 3, queries, depth), "k": floats(rng, *stack, keys, depth), "mask": mask}
    tensors |= {"v": floats(rng, *stack, keys, width), "root": 3.0, "heads": floats(rng, 3, 1, 1)}
    fused = Model(ATTENTION, "q k v mask", **tensors)
    apart = Model(ATTENTION, "q k v mask", "y scores weights", **tensors)
    assert fused.steps() == ["attention float"]
    assert "attention float" not in apart.steps()
    for threads in (1, 3):
        assert_same(InferenceSession(fused.data, threads=threads).run(None, fused.feeds)[0], apart.ours()[0])
    np.testing.assert_allclose(fused.ours()[0], fused.theirs()[0], rtol=1e-4, atol=1e-5)


KEYS = {
    "by position": "kt = Transpose<perm=[0, 2, 1]>(k)  scaled = Mul(kt, factor)",
    "scaled first": "m = Mul(k, factor)  scaled = Transpose<perm=[0, 2, 1]>(m)",
    "by channel": "scaled = Mul(columns, factor)",
    "backwards": "r = Slice(k, last, before, both, last)  kt = Transpose<perm=[0, 2, 1]>(r)  scaled = Mul(kt, factor)",
}


@pytest.mark.parametrize("keys", KEYS)
@pytest.mark.parametrize(("queries", "length", "depth"), [(1, 1, 1), (1, 150, 70), (3, 17, 16), (60, 67, 131)])
def test_scaled_keys(isa, rng, keys, queries, length, depth):
    """The sizes are on both sides of a packed piece, of a square of lanes and of a tile of rows."""
    nodes = KEYS[keys] + "  scores = MatMul(q, scaled)  p = Softmax(scores)  y = MatMul(p, v)"
    tensors = {"q": floats(rng, 2, queries, depth), "k": floats(rng, 2, length, depth), "v": floats(rng, 2, length, 19)}
    tensors |= {"columns": floats(rng, 2, depth, length), "factor": 0.3}
    tensors |= {"last": [-1, -1], "before": [-999, -999], "both": [1, 2]}
    fused = Model(nodes, "q k v columns factor", **tensors)
    apart = Model(nodes, "q k v columns factor", "y scaled scores p", **tensors)
    assert fused.steps() == ["attention float"]
    assert "attention float" not in apart.steps()
    threaded = InferenceSession(fused.data, threads=3)
    for factor, side in ((0.3, "start"), (-0.7, "end"), (1, "end"), (np.nan, "end")):
        feeds = {name: fenced(x, side) for name, x in fused.feeds.items()} | {"factor": np.array(factor, np.float32)}
        wanted = apart.ours(**feeds)[0]
        assert_same(fused.ours(**feeds)[0], wanted)
        assert_same(threaded.run(None, feeds)[0], wanted)


@pytest.mark.parametrize("shape", [(9,), (2, 1, 1), (1, 1, 1, 1)])
def test_keys_with_another_kind_of_factor(rng, shape):
    nodes = "scaled = Mul(x, factor)  scores = MatMul(x, scaled)  p = Softmax(scores)  y = MatMul(p, scaled)"
    tensors = {"x": floats(rng, 2, 9, 9), "factor": floats(rng, *shape)}
    assert_same(Model(nodes, **tensors).ours()[0], Model(nodes, "x", "y scaled scores p", **tensors).ours()[0])


@pytest.mark.parametrize(
    "nodes",
    [
        "s = MatMul(x, x)  p = Softmax<axis=1>(s)  y = MatMul(p, x)",
        "s = MatMul(x, x)  p = LogSoftmax(s)  y = MatMul(p, x)",
        "s = MatMul(x, x)  p = Softmax(s)  t = Transpose<perm=[0, 2, 1]>(p)  y = MatMul(t, x)",
        "s = MatMul(x, x)  p = Softmax(s)  y = MatMul(x, p)",
        "s = MatMul(x, x)  p = Softmax(s)  y = MatMul(p, p)",
        "s = MatMul(x, x)  p = Softmax(s)  y = MatMul(p, s)",
        "s = MatMul(x, x)  p = Softmax(s)  n = Neg(p)  y = MatMul(p, n)",
        "s = MatMul(x, x)  p = Softmax(s)  n = Neg(s)  y = MatMul(p, n)",
        "s = MatMul(x, x)  p = Softmax(s)  y = MatMul(p, w)",
        "s = MatMul(x, x)  p = Softmax(s)  y = MatMul(p, stack)",
        "s = MatMul(x, x)  p = Softmax(s)  r = MatMul(p, x)  y = Add(r, s)",
        "s = MatMul(x, x)  p = Softmax(s)  r = MatMul(p, x)  y = Add(r, p)",
        "s = MatMul(x, x)  p = Softmax(s)  m = Mul(p, s)  y = MatMul(m, x)",
        "s = MatMul(x, x)  p = Softmax(s)  r = MatMul(p, x)  t = Softmax(r)  y = MatMul(t, x)",
    ],
)
def test_neighbours_of_attention(rng, nodes):
    model = Model(nodes, "x stack", x=floats(rng, 2, 9, 9), w=floats(rng, 9, 4), stack=floats(rng, 3, 2, 9, 4))
    np.testing.assert_allclose(model.ours()[0], model.theirs()[0], rtol=1e-4, atol=1e-5, strict=True)


SILU = """
    c = QuantizeLinear(x, s, z)  d = DequantizeLinear(c, s, z)  g = Sigmoid(d)  gc = QuantizeLinear(g, gs, gz)
    gd = DequantizeLinear(gc, gs, gz)  m = Mul(d, gd)  r = QuantizeLinear(m, rs, z)
"""
TABLES = {
    "to codes": (SILU + "y = Identity(r)", "c gc"),
    "then a sum": (SILU + "rd = DequantizeLinear(r, rs, z)  t = Add(rd, other)  y = QuantizeLinear(t, s, z)", "c gc r"),
    "from codes": ("d = DequantizeLinear(k, s, z)  e = Erf(d)  t = Tanh(e)  y = QuantizeLinear(t, rs, z)", "e t"),
    "after a clip": (
        "l = DequantizeLinear(k, rs, z)  o = Add(l, l)  x6 = Clip(o, rs, six)" + SILU.replace("(x,", "(x6,")
        + "y = Identity(r)", "c gc",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("zero_point", [U8(0), U8(131), S8(-128), S8(5)])
def test_tables(isa, rng, monkeypatch, name, zero_point):
    (nodes, stored), dtype, looked_up = TABLES[name], zero_point.dtype, []
    x = np.append(np.arange(-600, 600) / 64, [np.nan, np.inf, -np.inf, 1e30, -1e30, -0.0, 0]).astype(np.float32)
    tensors = {"x": x, "other": floats(rng, len(x)), "k": np.arange(len(x)).astype(dtype), "z": zero_point}
    tensors |= {"s": 1 / 32, "gs": 1 / 256, "gz": U8(0), "rs": 0.023, "six": 4.9}
    apart = Model(nodes, "x other k", f"y {stored}", **tensors).ours()[0]

    look_up = tables._look_up
    monkeypatch.setattr(tables, "_look_up", lambda *arguments: looked_up.append(1) or look_up(*arguments))
    model = Model(nodes, "x other k", **tensors)
    assert_same(model.ours()[0], apart)
    assert looked_up
    assert np.abs(apart.astype(int) - model.theirs()[0])[np.abs(x) < 100].max() <= 1  # Its sigmoid rounds otherwise.


@pytest.mark.parametrize("dtype", [U8, np.float32, np.int64])
@pytest.mark.parametrize(
    ("shape", "order"),
    [((3, 5), (1, 0)), ((16, 16), (1, 0)), ((131, 17), (1, 0)), ((2, 33, 7, 19), (0, 2, 3, 1)),
     ((2, 9, 70, 40), (0, 3, 1, 2)), ((18, 3, 2, 21), (3, 2, 1, 0)), ((40, 2, 3), (0, 2, 1))],
)  # fmt: skip
def test_transposing_copies(isa, rng, dtype, shape, order):
    x = rng.integers(0, 256, shape).astype(dtype)
    model = Model(f"y = Transpose<perm={list(order)}>(x)", x=x)
    for threads in (1, 3):
        assert_same(InferenceSession(model.data, threads=threads).run(None, model.feeds)[0], x.transpose(order))


@pytest.mark.parametrize("side", [3, 40])
def test_a_transposed_nan_has_the_one_pattern(isa, side):
    model = Model("y = Transpose(x)", x=np.full((side, side), 0xFFC00123, np.uint32).view(np.float32))
    assert model.steps() == ["transpose float"]
    assert (model.ours()[0].view(np.uint32) == 0x7FC00000).all()


@pytest.mark.parametrize("threads", [1, 8])
def test_many_small_matrices_are_few_tasks(threads):
    source = View.dense(Ref(), np.dtype(U8), (2**24, 8, 8))
    assert transpose_step(current_isa(), source.transpose((0, 2, 1)), source, threads).tasks <= 16 * threads


def test_attention_over_many_keys_runs_apart(rng):
    """Each thread would hold a copy of them."""
    tensors = {"q": floats(rng, 2, 32), "k": floats(rng, 32, 20_000), "v": floats(rng, 20_000, 32)}
    model = Model("s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v)", "q k v", **tensors)
    assert "attention float" not in model.steps()
    np.testing.assert_allclose(model.ours()[0], model.theirs()[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("depth", [3, 513, 514, 515, 600])
def test_a_bias_at_the_ends_of_int32_rounds_once(rng, depth):
    """Up to a depth of 514, the sums are exact in float32 and the bias is added there."""
    a, b = codes(rng, U8, 30, depth), codes(rng, S8, depth, 40)
    a[:5], b[1:, :8] = 255, -128
    bias = np.append(np.int32([2**31 - 1, -(2**31), 2**31 - 65, 2**24 + 1, 0] * 4), codes(rng, np.int32, 20))
    nodes = (
        "ad = DequantizeLinear(x, s)  bd = DequantizeLinear(b, s)  cd = DequantizeLinear(c, ss)  y = Gemm(ad, bd, cd)"
    )
    scale = scales(rng)
    model = Model(nodes, x=a, b=b, c=bias, s=scale, ss=scale * scale)
    model.check((a.astype(np.int64) @ b + bias).astype(np.float32) * scale * scale, peer=False)

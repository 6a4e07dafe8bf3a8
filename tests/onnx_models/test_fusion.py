"""Kernels that stand for several nodes give the bits that those nodes give apart."""

import itertools

import numpy as np
import onnx
import pytest
from support import assert_same, fenced
from text_models import S8, U8, Model, codes, floats, quantize, scales

from exact8 import InferenceSession, quantize_model
from exact8.isa import current_isa
from exact8.jit import F32, I32, Type
from exact8.kernels.formula import tables
from exact8.kernels.formula.bounded import with_bounded_rounding
from exact8.kernels.formula.terms import ROUNDER_BITS, Term
from exact8.kernels.moves.transpose import transpose_step
from exact8.kernels.view import View
from exact8.plan.fusion import neighbours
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


def test_attention_over_many_keys_stays_fused(rng):
    tensors = {"q": floats(rng, 2, 32), "k": floats(rng, 32, 20_000), "v": floats(rng, 20_000, 32)}
    model = Model("s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v)", "q k v", **tensors)
    assert model.steps() == ["attention float"]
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


def dynamically_quantized(x):
    """As ONNX defines it, in float32."""
    low, high = np.nanmin(x, initial=0), np.nanmax(x, initial=0)
    scale = (high - low) / np.float32(255)
    zero_point = np.rint(np.clip(-low / scale, 0, 255))
    return np.clip(np.rint(np.nan_to_num(x / scale, nan=-999)) + zero_point, 0, 255).astype(U8), scale, U8(zero_point)


@pytest.mark.parametrize("producer", ["Add(x, b)", "MatMul(x, w)", "LayerNormalization(x, b)", "Sqrt(x)", "Exp(x)"])
@pytest.mark.parametrize("shape", [(1, 2), (3, 21), (700, 67)])
def test_a_producer_finds_the_range(isa, rng, producer, shape):
    """Lanes past the end hold zeros, of which `Exp` would make ones."""
    tensors = {"x": floats(rng, *shape), "b": floats(rng, shape[1]) + 9, "w": floats(rng, shape[1], 19)}
    tensors["x"] -= 9 * (producer == "Exp(x)")
    tensors["x"][0, 0] = abs(tensors["x"][0, 0]) if producer == "Sqrt(x)" else tensors["x"][0, 0]
    model = Model(f"t = {producer}  y, s, z = DynamicQuantizeLinear(t)", "x", "y s z", **tensors)
    assert not any(step.startswith("find range") for step in model.steps())
    values, threaded = Model(f"y = {producer}", **tensors), InferenceSession(model.data, threads=3)
    for x in (tensors["x"], tensors["x"] / 2 - (producer == "Exp(x)") * 9):  # A range must not outlive its run.
        assert_same(tuple(threaded.run(None, {"x": x})), dynamically_quantized(values.ours(x=x)[0]))


@pytest.mark.parametrize("exponent", [-120, -61, -59, -3, 0, 59, 70, 115])
def test_quantizing_divides_exactly_beside_every_tie(isa, rng, exponent):
    model = Model("y, s, z = DynamicQuantizeLinear(x)", "x", "y s z", x=floats(rng, 3))
    mantissas = [*rng.uniform(1, 2, 40), 1, 2 - 2**-23, 255 / 128, 255 / 128 * (1 - 2**-24)]
    for high in np.float32(mantissas) * np.float32(2.0 ** (exponent + 7)):
        ties = (np.arange(255, dtype=np.float32) + np.float32(0.5)) * (high / np.float32(255))
        x = np.append((ties.view(np.int32)[:, None] + np.arange(-3, 4, dtype=np.int32)).view(np.float32), high)
        for signed in (x, -x):
            assert_same(tuple(model.ours(x=signed)), dynamically_quantized(signed))


def test_products_of_one_input_are_one_step(isa, rng):
    nodes = "q = MatMulInteger(x, a)  k = MatMulInteger(x, b)  v = MatMulInteger(x, c)"
    weights = {name: codes(rng, S8, 50, columns) for name, columns in zip("abc", (70, 3, 129), strict=True)}
    model = Model(nodes, "x", "q k v", x=codes(rng, U8, 2, 5, 50), **weights)
    (step,) = model.session.explain(model.feeds)
    assert len(step.nodes) == 3
    for threads, rows in itertools.product((1, 3), (1, 300)):
        x = codes(rng, U8, 2, rows, 50)
        expected = tuple((x.astype(np.int64) @ each).astype(np.int32) for each in weights.values())
        assert_same(tuple(InferenceSession(model.data, threads=threads).run(None, {"x": x})), expected)


@pytest.mark.parametrize("rows", [1, 300])
def test_a_normalization_quantizes_its_rows(isa, rng, rows, tmp_path, monkeypatch):
    x, tensors = floats(rng, rows, 70), {"g": floats(rng, 70), "w": floats(rng, 70, 40)}
    source = Model("n = LayerNormalization(x, g)  p = MatMul(n, w)  y = Relu(p)", x=x, **tensors).data
    path = tmp_path / "int8.onnx"
    quantize_model(source, path)
    fused = InferenceSession(path, threads=3)
    assert any(step.kernel == "normalize + quantize rows" for step in fused.explain({"x": x}))
    monkeypatch.setattr(neighbours, "_quantized_rows", lambda *_: None)
    apart = InferenceSession(path)
    assert any(step.kernel == "quantize rows" for step in apart.explain({"x": x}))
    assert_same(fused.run(None, {"x": x})[0], apart.run(None, {"x": x})[0])


def test_a_product_that_reads_its_sibling_waits_for_it(rng):
    nodes = "q = MatMul(x, a)  k = MatMul(x, b)  y = Mul(k, q)"
    model = Model(nodes, "x", "q y", x=floats(rng, 200, 9), a=floats(rng, 9, 70), b=floats(rng, 9, 70))
    assert model.steps() == ["matmul float"] * 2
    np.testing.assert_allclose(model.ours()[1], model.theirs()[1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("scale", [1.0, 2.0**-8, 2.0**-9, 2.0**-20, 1e30])
@pytest.mark.parametrize("zero_point", [U8(0), U8(131), S8(-128)])
def test_rounding_sums_that_may_or_may_not_pass_int32(isa, scale, zero_point):
    """Only where they cannot is a float converted directly."""
    x = np.int32([-(2**31), -(2**24), -257, -1, 0, 1, 2, 3, 5, 640, 2**24, 2**31 - 1] * 7)
    nodes = "d = DequantizeLinear(x, s)  y = QuantizeLinear(d, unit, z)"
    model = Model(nodes, x=x, s=scale, unit=2.0**-8, z=zero_point)
    model.check(quantize(x * np.float64(np.float32(scale)), 2.0**-8, np.asarray(zero_point)), peer=False)


def test_rounding_a_subnormal_that_never_shrinks():
    """Each product with 0.51 rounds back up to the least float32."""
    formula = Term.load(View.of(np.ones(1, U8))).to(F32) * 2.0**-149
    for factor in [0.51] * 20 + [2.0**99, 2.0**85]:
        formula *= factor
    floor, offset = Term.constant(-255, F32), Term.constant(-ROUNDER_BITS, I32)
    formula = formula.apply("to_codes", floor, offset, type=Type.of(np.dtype(U8)))
    assert with_bounded_rounding(formula) is formula


@pytest.mark.parametrize("shape", [(1, 3, 1, 1), (2, 2, 5, 7), (3, 3, 41, 53), (1, 4, 70, 33)])
def test_planes_become_pixels(isa, rng, shape):
    x, offsets = floats(rng, *shape), floats(rng, shape[1], 1, 1)
    pool = "y = MaxPool<kernel_shape=[1, 1]>(t)"
    for nodes, expected in [("t = Add(x, b)", x + offsets), ("t = QuantizeLinear(x, s, z)", quantize(x, 0.25, U8(9)))]:
        model = Model(f"{nodes}  {pool}", x=x, b=offsets, s=0.25, z=U8(9))
        fixed = onnx.load_from_string(model.data)
        fixed.graph.input[0].type.tensor_type.shape.dim[1].dim_value = shape[1]
        for threads in (1, 3):
            assert_same(InferenceSession(fixed, threads=threads).run(None, {"x": fenced(x)})[0], expected)

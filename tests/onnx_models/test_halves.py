"""float16 and bfloat16 are storage types: a model gives what its float32 twin does, rounded at the end."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from text_models import Model

from exact8 import InferenceSession, ModelError, quantize_model
from exact8.graph.model import Graph, Node, Port
from exact8.graph.passes.halves import widen_halves
from exact8.numerics import HALVES, bfloat16
from exact8.quantizer.analysis.comparison import compare_models
from exact8.quantizer.data.arrays import StoredArray

each_half = pytest.mark.parametrize("half", [*HALVES], ids=str)


def number(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def normal(dtype, *shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(dtype)


def assert_bits(results, *expected):
    assert [(x.dtype, x.shape, x.tobytes()) for x in results] == [(x.dtype, x.shape, x.tobytes()) for x in expected]


def peak_bytes(model):
    tracemalloc.start()
    InferenceSession(model.data).run(None, model.feeds)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def product_model(half, *, raw=True):
    """`w` may be overridden."""
    weights = helper.make_tensor("w", number(half), [2, 2], [1, 2, -0.5, 0.25])
    if raw:
        weights = numpy_helper.from_array(numpy_helper.to_array(weights), "w")
    x, w, y = (helper.make_tensor_value_info(name, number(half), ["n", 2]) for name in "xwy")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "main", [x, w], [y], [weights])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


@each_half
def test_attention_rounds_once_and_stays_fused(isa, half):
    nodes = """q = MatMul(x, w) keys = Transpose<perm = [0, 2, 1]>(x) raw = MatMul(q, keys) scores = Add(raw, mask)
        weights = Softmax(scores) y = MatMul(weights, x) z = Tanh(y)"""
    tensors = {"x": normal(half, 2, 5, 8), "w": normal(half, 8, 8), "mask": np.array([0, 0, -65504, -np.inf, 0], half)}
    twin = Model(nodes, outputs="y z", **{name: value.astype("f4") for name, value in tensors.items()})
    model = Model(nodes, outputs="y z", **tensors)
    assert_bits(model.ours(), *(result.astype(half) for result in twin.ours()))
    assert "attention float" in model.steps()


@each_half
def test_only_outputs_and_casts_from_other_types_round(isa, half):
    nodes = f"""y = Add(x, small) same = Cast<to = {number(half)}>(y) kept = Sub(same, x)
        wide = Cast<to = 1>(y) like = CastLike(wide, x) lost = Sub(like, x)"""
    x, small = np.ones(3, half), np.array(2.0**-12, half)
    model = Model(nodes, outputs="y kept wide lost", x=x, small=small)
    assert_bits(model.ours(), x, x * small, np.full(3, 1 + 2.0**-12, "f4"), x - x)
    assert_bits(model.session.run(["kept"], model.feeds), x * small)


@each_half
@pytest.mark.parametrize("live", ["x", ""])
def test_every_value_passes_through_float32(isa, half, live):
    x = np.arange(2**16, dtype="u2").view(half)
    wide, back = Model("y = Cast<to = 1>(x) z = CastLike(y, x)", live, "y z", x=x).ours()
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(wide, x.astype("f4"), strict=True)
    assert_bits([back[wide == wide]], x[wide == wide])
    assert np.isnan(back[wide != wide].astype("f4")).all()


@each_half
def test_undeclared_outputs_have_the_models_types(half):
    fill = f"{half}[1] {{{np.ones((), half).view('u2')}}}"
    nodes = f"""shape = Shape(x) positive = Greater(x, zero) picked = Where(positive, x, zero)
        others = Where(positive, single, single) best, places = TopK(x, k) like = CastLike(x, places)
        ones = ConstantOfShape<value = {fill}>(shape) steps = Range(zero, four, scale)
        codes = QuantizeLinear(x, scale) reals = DequantizeLinear(codes, scale)
        asked = DequantizeLinear<output_dtype = {number(half)}>(codes, single) sizes = CastLike(shape, x)"""
    x, scalars = np.array([-1, 3], half), {"zero": 0, "four": 4, "scale": 2}
    model = Model(
        nodes, "x", "x zero picked others best places like ones steps codes reals asked sizes", 23, x=x, single=0.5,
        k=[1], **{name: np.array(value, half) for name, value in scalars.items()},
    )  # fmt: skip
    expected = [
        ([-1, 3], half), (0, half), ([0, 3], half), ([0.5, 0.5], "f4"), ([3], half), ([1], "i8"), ([-1, 3], "i8"),
        ([1, 1], half), ([0, 2], half), ([0, 2], "u1"), ([0, 4], half), ([0, 1], half), ([2], half),
    ]  # fmt: skip
    assert_bits(model.ours(), *(np.array(*each) for each in expected))


@each_half
def test_branches(half):
    nodes = f"""z = Neg(x) y = If(c) <then_branch = a () => ({half}[] rows) {{ rows = Gather(table, at) }},
        else_branch = b () => ({half}[] sum) {{ rounded = CastLike(third, x) sum = Sub(rounded, z) }}>"""
    x, table, third = normal(half, 1, 4), normal(half, 3, 4), np.float32(1 / 3)
    model = Model(nodes, "x c at", "y z", x=x, c=True, at=[2], table=table, third=third)
    assert_bits(model.ours(), table[2:], -x)
    assert_bits(model.ours(c=np.array(False)), x + np.array(third, half), -x)


@each_half
def test_a_loops_body_takes_and_returns_float32(half):
    ports = [Port(name, None, None) for name in ("turn", "go", "state", "next", "y", "all")]
    body = Graph([Node("Add", "add", ["state", "x"], ["next"])], {}, ports[:3], [ports[1], ports[3], ports[0]])
    loop = Node("Loop", "loop", ["n", "", "x"], ["y", "all"], {"body": body})
    graph = widen_halves(Graph([loop], {"n": np.array(3)}, [Port("x", half, None)], ports[4:]))
    widen, loop, narrow = graph.nodes
    body = loop.attributes["body"]
    assert [str(port.dtype) for port in body.inputs + body.outputs] == [
        "None",
        "None",
        "float32",
        "None",
        "float32",
        "None",
    ]
    assert loop.inputs[2] == body.nodes[0].inputs[1] == widen.outputs[0]
    assert (narrow.inputs, narrow.outputs, narrow.attributes) == (loop.outputs[:1], ["y"], {"to": number(half)})


@each_half
@pytest.mark.parametrize("storage", ["raw", "typed", "external"])
def test_ports_lists_and_overrides(half, storage, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(
        product_model(half, raw=storage != "typed"), path, save_as_external_data=storage == "external", size_threshold=0
    )
    session = InferenceSession(path)
    ports = session.get_inputs() + session.get_outputs() + session.get_overridable_initializers()
    assert [port.type for port in ports] == [f"tensor({half})"] * 3
    assert_bits(session.run(None, {"x": [[2, 4]]}), np.array([[0, 5]], half))
    assert_bits(session.run(None, {"x": [[2, 4]], "w": np.eye(2, dtype=half)}), np.array([[2, 4]], half))
    with pytest.raises(ModelError, match=f"must have dtype {half}, not float32"):
        session.run(None, {"x": np.ones((1, 2), "f4")})


@each_half
def test_a_table_is_widened_a_row_at_a_time(half):
    table = normal(half, 8000, 256)
    model = Model("rows = Gather(table, x) y = Neg(rows)", x=[[7999, 0]], table=table)
    assert_bits(model.ours(), -table[None, [7999, 0]])
    assert peak_bytes(model) < 1.5 * table.nbytes


@each_half
def test_a_size_cast_to_a_half_rounds_for_each_shape(half):
    model = Model(f"n = Size(x) real = Cast<to = {number(half)}>(n) y = Cast<to = 7>(real)", x=np.zeros(1, "u1"))
    for size in (3, 257, 2049, 2051):
        assert_bits(model.ours(x=np.zeros(size, "u1")), np.array(size, half).astype("i8"))


@each_half
def test_the_quantizer_takes_half_weights_and_compares_them(half, tmp_path):
    onnx.save(product_model(half), path := tmp_path / "model.onnx")
    result, x = quantize_model(path, tmp_path / "int8.onnx"), np.array([[2, 4]], half)
    assert [layer.scheme for layer in result.layers] == ["per-row"]
    (y,) = InferenceSession(result.path).run(None, {"x": x})
    assert y.dtype == half
    np.testing.assert_allclose(y.astype(np.float32), [[0, 5]], atol=0.11)  # Half a step of each factor, and of y.
    (layer,) = compare_models(path, path, [{"x": x}], threads=1).layers
    assert layer.reason == "the file keeps its weights in float"


@each_half
def test_the_quantizer_takes_half_inputs(half, tmp_path):
    model = Model("wide = Cast<to = 1>(x) y = MatMul(wide, w)", x=normal(half, 4, 64), w=normal("f4", 64, 64))
    quantize_model(model.data, tmp_path / "int8.onnx", [model.feeds])
    np.testing.assert_allclose(InferenceSession(tmp_path / "int8.onnx").run(None, model.feeds), model.ours(), atol=0.4)


def test_a_saved_bfloat16_array_reads_back(tmp_path):
    np.save(tmp_path / "x.npy", x := normal(bfloat16(), 2, 3))
    stored = StoredArray(tmp_path / "x.npy")
    assert_bits([stored.whole(), *stored.rows([[1]])], x, x[1:])


@each_half
def test_gathering_from_an_input(half):
    x = normal(half, 2, 3, 4)
    model = Model("y = Gather<axis = 1>(x, one) z = Gather<axis = 2>(x, some)", outputs="y z", x=x, one=1, some=[3, 0])
    assert_bits(model.ours(), x[:, 1], x[:, :, [3, 0]])


def test_a_cast_that_rounds_leaves_attention_fused():
    nodes = """keys = Transpose<perm = [0, 2, 1]>(x) scores = MatMul(x, keys) wide = Cast<to = 1>(scores)
        weights = Softmax(wide) narrow = Cast<to = 10>(weights) y = MatMul(narrow, x)"""
    model = Model(nodes, x=normal("f2", 2, 5, 8))
    np.testing.assert_allclose(model.ours(), model.theirs(), atol=0.01)
    assert "attention float" in model.steps()


@each_half
def test_a_fused_embedding_keeps_its_table_narrow(half):
    tensors = {"words": normal(half, 8000, 256), "places": normal(half, 4, 256), "gain": normal(half, 256)}
    nodes, x = "y, lengths = ms.EmbedLayerNormalization(x, , words, places, , gain, gain)", np.int32([[7999, 0]])
    twin = Model(nodes, x=x, **{name: value.astype("f4") for name, value in tensors.items()})
    model = Model(nodes, x=x, **tensors)
    assert_bits(model.ours(), twin.ours()[0].astype(half))
    assert peak_bytes(model) < 1.5 * tensors["words"].nbytes

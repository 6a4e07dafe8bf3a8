"""What is planned and when: one plan for many shapes, only the wanted outputs, and memory only for what is stored."""

import gc
import weakref

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from support import assert_same
from text_models import S8, U8, Model, codes, floats

from exact8 import InferenceSession, ModelError
from exact8.graph.running import variants
from exact8.jit import compiler
from exact8.plan import binding, memory

ATTENTION = "kt = Transpose<perm=[0, 1, 3, 2]>(k)  s = MatMul(q, kt)  p = Softmax(s)  y = MatMul(p, v)"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def planned(monkeypatch):
    """Gains an item for each variant that is planned."""
    made, plan = [], variants.plan_variant
    monkeypatch.setattr(variants, "plan_variant", lambda *arguments: made.append(arguments[3]) or plan(*arguments))
    return made


@pytest.fixture
def little_memory(monkeypatch):
    for module in (memory, binding):
        monkeypatch.setattr(module, "MAX_BYTES", 16 << 20)


def parsed(text, **constants):
    model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 21]>' + text)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return model.SerializeToString()


def decoder(rng, merges_heads):
    """A layer as exporters write it. Merging the batch and the heads is a view only for one sequence or one token."""
    split, join = (
        ("qm = Reshape(q, merged)  km = Reshape(keys, past_merged)  vm = Reshape(values, past_merged)", "0, 2, 1")
        if merges_heads
        else ("qm = Identity(q)  km = Identity(keys)  vm = Identity(values)", "0, 1, 3, 2")
    )
    return parsed(
        f"""main (float[batch, length, 32] x, float[batch, 2, past, 16] old_keys, float[batch, 2, past, 16] old_values)
            => (float[?, ?, ?] y, float[?, ?, ?, ?] keys, float[?, ?, ?, ?] values) {{
            c, scale, zero = DynamicQuantizeLinear(x)  sums = MatMulInteger(c, w, zero)  real = Cast<to = 1>(sums)
            step = Mul(scale, unit)  projected = Mul(real, step)  by_head = Reshape(projected, heads)
            q = Transpose<perm = [0, 2, 1, 3]>(by_head)  v = Tanh(q)
            keys = Concat<axis = 2>(old_keys, q)  values = Concat<axis = 2>(old_values, v)
            n = Shape<start = 2, end = 3>(q)  t = Shape<start = 2, end = 3>(keys)
            merged = Concat<axis = 0>(rest, n, depth)  past_merged = Concat<axis = 0>(rest, t, depth)
            new = Squeeze(n)  total = Squeeze(t)  old = Sub(total, new)
            here = Range(old, total, one)  there = Range(none, total, one)  column = Unsqueeze(here, rest)
            sees = LessOrEqual(there, column)  mask = Where(sees, free, barred)
            {split}  kt = Transpose<perm = [{join}]>(km)  raw = MatMul(qm, kt)  scores = Add(raw, mask)
            p = Softmax(scores)  mixed = MatMul(p, vm)  head_shape = Shape(q)  apart = Reshape(mixed, head_shape)
            back = Transpose<perm = [0, 2, 1, 3]>(apart)  shape = Shape(x)  y = Reshape(back, shape) }}""",
        w=codes(rng, S8, 32, 32) // 2, unit=np.float32(0.004), heads=np.int64([0, 0, 2, 16]), rest=np.int64([-1]),
        depth=np.int64([16]), one=np.int64(1), none=np.int64(0), free=np.float32(0), barred=np.float32(-np.inf),
    )  # fmt: skip


@pytest.mark.parametrize("first", [(1, 7, 0), (1, 1, 0), (2, 1, 5)])
@pytest.mark.parametrize("merges_heads", [False, True])
def test_a_warm_decoder_plans_and_compiles_nothing(rng, planned, merges_heads, first):
    def check(batch, length, past):
        feeds = {name: floats(rng, batch, 2, past, 16) for name in ("old_keys", "old_values")}
        feeds["x"] = floats(rng, batch, length, 32)
        for ours, theirs in zip(session.run(None, feeds), peer.run(None, feeds), strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)

    model = decoder(rng, merges_heads)
    session, peer = InferenceSession(model, threads=2), onnxruntime.InferenceSession(model)
    check(*first)
    count, loaded = len(planned), set(compiler._addresses)
    assert count <= (4 if merges_heads else 1)
    for sizes in np.ndindex(3, 4, 4):
        check(*(options[at] for options, at in zip([(1, 2, 5), (1, 2, 9, 140), (0, 1, 2, 77)], sizes, strict=True)))
    assert (len(planned), set(compiler._addresses)) == (count, loaded)


def test_a_size_that_the_run_computes_is_open(planned):
    nodes = "n = ReduceSum<keepdims = 0>(x)  r = Range(zero, n, one)  y = Mul(r, r)"
    model = Model(nodes, x=np.int64([1]), zero=np.int64(0), one=np.int64(1))
    for total in range(40):
        assert_same(model.ours(x=np.int64([total, 1, -1]))[0], np.arange(total) ** 2)
    assert len(planned) == 2  # One for each segment.


@pytest.mark.parametrize(
    ("middle", "remark"),
    [
        ("steps, places = TopK(ones, n)", "needs concrete sizes, so each new value of them is planned again"),
        ("steps = ReduceMean(ones)", "has NumPy compute a table for each new shape"),
        ("steps = CumSum(ones, zero)", None),
        ("steps = Neg(ones)", None),
    ],
)
def test_explain_names_the_node_that_each_new_shape_pays_for(rng, middle, remark):
    nodes = (
        f"r = Relu(x) n = Shape(r) ones = ConstantOfShape<value = float[1] {{1}}>(n) [it] {middle} y = Add(r, steps)"
    )
    model = Model(nodes, x=floats(rng, 5), zero=np.int64(0))
    remarks = [each for step in model.session.explain(model.feeds) for each in step.remarks]
    assert [each.split(" ", 3)[1::2] for each in remarks] == ([["'it'", remark]] if remark else [])
    model.check(*model.theirs())


def test_a_scattered_mask_needs_one_plan(rng, planned):
    """As exporters write assignments to slices."""
    nodes = """n = Shape(x)  count = Squeeze(n)  at = Range(zero, count, one)  places = Unsqueeze(at, last)
        part = Slice(places, first, end, first, step)  blank = ConstantOfShape<value = float[1] {0.5}>(n)
        ramp = CumSum(blank, zero)  updates = Slice(ramp, first, end, first, step)
        mask = ScatterND(blank, part, updates)  y = Add(x, mask)"""
    numbers = {"zero": 0, "one": 1, "last": [1], "first": [0], "end": [2**62], "step": [2]}
    model = Model(nodes, x=floats(rng, 9), **{name: np.int64(value) for name, value in numbers.items()})
    for length in range(3, 30):
        model.feeds["x"] = floats(rng, length)
        model.check(*model.theirs())
    assert not any(step.remarks or step.kind == "numpy" for step in model.session.explain(model.feeds))
    assert len(planned) <= 2  # The other is for a length of 1.


def test_the_nonzero_places_of_a_tensor_made_from_shapes_pin_nothing(rng, planned):
    nodes = """n = Shape(x)  ones = ConstantOfShape<value = float[1] {1}>(n)  places = NonZero(ones)
        steps = Cast<to = 1>(places)  y = Add(x, steps)"""
    model = Model(nodes, x=floats(rng, 9))
    for length in range(3, 30):
        model.feeds["x"] = floats(rng, length)
        model.check(*model.theirs())
    assert len(planned) <= 5


def test_explain_says_why_attention_is_not_fused(rng):
    model = Model(ATTENTION, "q k v", "y s", **{name: floats(rng, 1, 2, 5, 4) for name in "qkv"})
    (remark,) = [remark for step in model.session.explain(model.feeds) for remark in step.remarks]
    assert remark == "not fused by the rule attention: something else reads the scores or the probabilities"


def test_only_the_wanted_outputs_are_computed(rng):
    nodes = "a = Relu(x)  picked = Gather(a, i)  top = ArgMax(picked)  b = Neg(a)"
    model = Model(nodes, "x i", "picked top b", x=floats(rng, 4), i=np.int64([1, 9]))
    first, second = model.session.run(["b", "b"], model.feeds)
    assert_same((first, second), (-np.maximum(model.feeds["x"], 0),) * 2)
    assert not np.shares_memory(first, second)
    for names in (None, ["top"], ["b", "picked"]):
        with pytest.raises(ModelError, match="length 4 has no index 9"):
            model.session.run(names, model.feeds)


def test_an_output_has_the_same_bits_whatever_else_is_wanted(rng):
    """With `real` stored, its scale is not folded into the next one."""
    nodes = """xd = DequantizeLinear(x, s)  wd = DequantizeLinear(w, s)  real = MatMul(xd, wd)
        y = Add(real, bias)"""
    tensors = {"x": codes(rng, U8, 50, 40), "w": codes(rng, S8, 40, 50), "bias": floats(rng, 50), "s": 0.0173}
    model = Model(nodes, outputs="y real", **tensors)
    assert (Model(nodes, **tensors).ours()[0] != model.ours()[0]).any()
    assert_same(model.session.run(["y"], model.feeds)[0], model.ours()[0])


@pytest.mark.usefixtures("little_memory")
def test_scores_that_are_never_stored_need_no_memory(rng):
    tensors = {name: floats(rng, 3, 12, 512, 4) for name in "qkv"}  # The scores would take 36 MiB.
    model = Model(ATTENTION, "q k v", "y p", **tensors)
    np.testing.assert_allclose(model.session.run(["y"], model.feeds)[0], model.theirs()[0], rtol=1e-4, atol=1e-5)
    with pytest.raises(ModelError, match=r"\(MatMul\): a float32 tensor of shape \(3, 12, 512, 512\) is too large"):
        model.ours()


@pytest.mark.usefixtures("little_memory")
def test_memory_is_checked_for_each_shape(planned):
    model = Model("c = Unsqueeze(x, last)  y = Add(c, x)", x=np.ones(3, np.float32), last=np.int64([1]))
    for _ in range(2):
        assert model.ours()[0].shape == (3, 3)
        with pytest.raises(ModelError, match=r"\(Add\): a float32 tensor of shape \(3000, 3000\) is too large"):
            model.ours(x=np.ones(3000, np.float32))
    assert len(planned) == 1


def test_a_joined_output_is_not_copied(rng):
    tensors = {"a": floats(rng, 2, 3, 8), "b": floats(rng, 2, 5, 8)}
    model = Model("y = Concat<axis = 1>(a, b)  z = Neg(y)  again = Identity(y)", "a b", "y z again", **tensors)
    joined = np.concatenate([*tensors.values()], 1)
    model.check(joined, -joined, joined)
    assert model.steps() == ["copy float", "copy float", "elementwise float", "copy float"]


def test_weights_are_packed_alike_whatever_shape_comes_first(rng):
    def kernels(first):
        session = InferenceSession(model)
        session.run(None, {"x": codes(rng, U8, *first)})
        return [step.kernel for step in session.explain({"x": codes(rng, U8, 1, 64, 9, 9)})]

    model = parsed(
        """main (uint8[?, ?, ?, ?] x) => (int32[?, ?, ?, ?] y, int32[?, ?, ?, ?] z) {
            y = ConvInteger<pads = [1, 1, 1, 1]>(x, w)
            t = Transpose<perm = [0, 2, 3, 1]>(x)  z = MatMulInteger(t, m) }""",
        w=codes(rng, S8, 64, 64, 3, 3) // 4,
        m=codes(rng, S8, 64, 256) // 2,
    )
    assert kernels((1, 64, 1, 1)) == kernels((3, 64, 40, 40))


def test_explain_names_such_a_node_inside_a_branch(rng):
    session = InferenceSession(
        parsed(
            """main (bool c, float[n] x) => (float[n] y) {
            r = Relu(x)
            [choice] y = If<
                then_branch = t () => (float[n] a) {
                    s = Shape(r)  ones = ConstantOfShape<value = float[1] {1}>(s)
                    [running] steps, places = TopK(ones, s)  a = Add(r, steps) },
                else_branch = e () => (float[n] b) { b = Neg(r) }>(c) }"""
        )
    )
    session.run(None, {"c": np.array(True), "x": floats(rng, 4)})  # The branch learns that `r` varies.
    for taken in (True, False):
        steps = session.explain({"c": np.array(taken), "x": floats(rng, 5)})
        blamed = [step.nodes for step in steps for remark in step.remarks if "'running' (TopK) needs" in remark]
        assert blamed == [("choice",)] * taken


def test_ranks_that_alternate_do_not_keep_sizes_fixed(rng, planned):
    model = onnx.load_from_string(parsed("main (float[n] x) => (float[n] y) { y = Neg(x) }"))
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.ClearField("shape")
    session = InferenceSession(model)
    for size in range(2, 20):
        for x in (floats(rng, size), floats(rng, size, 3)):
            assert_same(session.run(None, {"x": x})[0], -x)
    assert len(planned) <= 3


def test_packed_weights_are_freed_with_the_session(rng):
    gc.disable()
    try:
        session = InferenceSession(decoder(rng, merges_heads=False))
        resources = weakref.ref(session._loaded.engine._resources)
        del session
        assert resources() is None
    finally:
        gc.enable()


def test_positions_that_cross_into_another_segment_keep_their_length_open(rng, planned):
    nodes = """n = Shape(x)  count = Squeeze(n)  positions = Range(zero, count, one)
        r = Relu(x)  top, best = TopK(r, single)
        shift = Cast<to = 1>(best)  moved = Add(x, shift)  later = Shape(moved)  back = Sub(later, positions)
        steps = Cast<to = 1>(back)  y = Add(moved, steps)"""
    model = Model(nodes, x=floats(rng, 3), zero=np.int64(0), one=np.int64(1), single=np.int64([1]))
    for length in range(2, 80):
        model.feeds["x"] = floats(rng, length)
        model.check(*model.theirs())
    assert len([example for example in planned if example.values]) == 2  # Until they are seen to vary, and after.


@pytest.mark.parametrize("rank", [5, 10])
def test_open_sizes_that_might_be_too_large_do_not_refuse_a_model(rng, little_memory, rank):
    """The example that is planned at load has long sides."""
    x = floats(rng, *[2] * rank)
    Model("y = Neg(x)", x=x).check(-x)


def test_fixed_sizes_that_are_too_large_are_refused_at_load(little_memory):
    with pytest.raises(ModelError, match=r"shape \(9000, 9000\) is too large"):
        InferenceSession(parsed("main (float[9000, 9000] x) => (float[] y) { y = Neg(x) }"))

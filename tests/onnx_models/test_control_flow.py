"""Loop and Scan against ONNX Runtime."""

import tracemalloc

import numpy as np
import pytest
from text_models import Model, floats

from exact8 import ModelError
from exact8.plan import memory

RNG = np.random.default_rng(0)
DOUBLING = """body = b (int64 i, bool go, float[n] v) => (bool more, float[n] next, float[n] seen, int64 count) {
    next = Add(v, v)  top = ReduceMax<keepdims = 0>(next)  more = Less(top, limit)
    seen = Mul(v, x)  count = Identity(i)
}"""


def assert_matches(model):
    for ours, theirs in zip(model.ours(), model.theirs(), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize(("inputs", "rounds"), [("trips, go", 4), ('"", go', 6), ('trips, ""', 4), ('"", ""', 6)])
def test_a_loop_ends_by_its_count_or_its_condition(inputs, rounds):
    nodes = f"y, all, counts = Loop({inputs}, x) <{DOUBLING.replace('bool go', 'bool on')}>"
    model = Model(nodes, "x trips go", "y all counts", x=np.float32([1, 2]), trips=4, go=True, limit=100.0)
    assert_matches(model)
    assert model.ours()[2].tolist() == list(range(rounds))


@pytest.mark.parametrize("feeds", [{"trips": np.array(0)}, {"trips": np.array(-3)}, {"start": np.array(False)}])
def test_a_loop_of_no_rounds_returns_a_copy_of_its_state(feeds):
    nodes = f"y, all, counts = Loop(trips, start, x) <{DOUBLING}>"
    model = Model(nodes, "x trips start", "y all counts", x=np.float32([1, 2]), trips=4, start=True, limit=100.0)
    model.feeds |= feeds
    assert_matches(model)
    assert not np.shares_memory(model.ours()[0], model.feeds["x"])


def test_a_growing_state_in_nested_control_flow():
    """As in a decoding loop. The row is chosen by the round's number, which stays an open size."""
    nodes = """y = Loop(trips, "", start)
    <body = b (int64 i, bool go, float[n, 4] past) => (bool more, float[m, 4] grown) {
        more = Identity(go)  from = Unsqueeze(i, zero)  to = Add(from, one)  row = Slice(x, from, to, zero)
        parity = Mod(from, two)  is_even = Equal(parity, zero)
        new = If(is_even) <then_branch = t () => (float[1, 4] a) { a = MatMul(row, w) },
                           else_branch = e () => (float[1, 4] c) { c = Neg(row) }>
        grown = Concat<axis = 0>(past, new)
    }>"""
    tensors = {"x": floats(RNG, 30, 4), "w": floats(RNG, 4, 4), "start": floats(RNG, 1, 4)}
    model = Model(nodes, "x trips", trips=30, zero=[0], one=[1], two=[2], **tensors)
    assert_matches(model)
    assert not any(step.remarks for step in model.session.explain(model.feeds))


def test_outputs_of_a_branch_share_no_memory():
    branch = """() => (float[2] a, float[2] b, float[2] c, float[2] d) {
        a = Neg(x)  b = Identity(a)  c = Identity(x)  d = Identity(k) }"""
    nodes = f"p, q, r, s = If(flag) <then_branch = t {branch}, else_branch = e {branch}>"
    model = Model(nodes, "x flag", "p q r s", x=np.float32([1, 2]), k=np.float32([5, 6]), flag=True)
    for _ in range(2):
        outputs = model.ours()
        assert [each.tolist() for each in outputs] == [[-1, -2], [-1, -2], [1, 2], [5, 6]]
        for index, output in enumerate(outputs):
            output.fill(index)
        assert [each[0] for each in outputs] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "attributes",
    [
        "",
        ", scan_input_directions = [1, 0], scan_output_directions = [1]",
        ", scan_input_axes = [1, -1], scan_output_axes = [-1]",
    ],
)
def test_scan(attributes):
    nodes = f"""y, all = Scan(h, x, z) <num_scan_inputs = 2 {attributes},
        body = b (float[3] state, float[3] p, float[3] q) => (float[3] next, float[3] out) {{
            mixed = MatMul(state, w)  sum = Add(mixed, p)  next = Tanh(sum)  out = Mul(next, q)
        }}>"""
    tensors = {name: floats(RNG, 3, 3) for name in "xzw"}
    assert_matches(Model(nodes, "x z h", "y all", h=floats(RNG, 3), **tensors))


def test_scanned_inputs_of_different_lengths():
    nodes = "y = Scan(x, z) <num_scan_inputs = 2, body = b (float p, float q) => (float r) { r = Add(p, q) }>"
    model = Model(nodes, "x z", x=floats(RNG, 3), z=floats(RNG, 3))
    assert_matches(model)
    with pytest.raises(ModelError, match=r"\(Scan\): its scanned inputs have different lengths: \[2, 3\]"):
        model.ours(z=floats(RNG, 2))


def test_a_stacked_output_that_changes_its_shape():
    nodes = """y, all = Loop(trips, "", x)
    <body = b (int64 i, bool go, float[n] v) => (bool m, float[k] w, float[k] s) {
        m = Identity(go)  w = Concat<axis = 0>(v, v)  s = Neg(w) }>"""
    with pytest.raises(ModelError, match=r"\(Loop\): 's' changes from float32 of shape \(4,\) to .* \(8,\)"):
        Model(nodes, x=floats(RNG, 2), trips=2, outputs="y all").ours()


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ('Loop("", "", x, x) <', "its body has 3 inputs, and must have 4"),
        ('Loop("", "", x) <', "its body has 1 outputs, and must have 2"),
        ("Scan(x, x, x) <num_scan_inputs = 4,", "num_scan_inputs is 4, and it has 3 inputs"),
        ("Scan(x, x, x) <num_scan_inputs = 3, scan_input_axes = [0],", "scan_input_axes must have 3 elements"),
    ],
)
def test_a_body_that_does_not_fit_is_refused_at_load(node, message):
    with pytest.raises(ModelError, match=message):
        Model(f"y = {node} body = b (float p, float q, float r) => (float s) {{ s = Neg(r) }}>", x=floats(RNG, 2))


def test_an_if_with_a_second_input_is_refused_at_load():
    branch = "() => (float[2] a) { a = Neg(x) }"
    with pytest.raises(ModelError, match=r"\(If\): it has 2 inputs, and must have 1"):
        Model(f"y = If(flag, x) <then_branch = t {branch}, else_branch = e {branch}>", x=floats(RNG, 2), flag=True)


class LateFlag:
    """Run options that ask for a stop from their hundredth reading on."""

    readings = 0

    @property
    def terminate(self):
        self.readings += 1
        return self.readings >= 100


@pytest.mark.parametrize(
    "nodes",
    [
        'y = Loop(trips, "", x) <body = b (int64 i, bool go, float[n] v) => (bool go, float[n] v) {}>',
        "y = Scan(x, x) <num_scan_inputs = 1, body = b (float[n] v, float each) => (float[n] v) {}>",
        " ".join(f"x{'i' * (at + 1)} = Compress(x{'i' * at}, all)" for at in range(120)) + f" y = Unique(x{'i' * 120})",
    ],
    ids=["loop", "scan", "numpy"],
)
def test_terminate_stops_a_run_that_has_no_kernels(nodes):
    model = Model(nodes, x=floats(RNG, 1000), trips=1000, all=np.ones(1000, bool))
    with pytest.raises(ModelError, match="terminate"):
        model.session.run(None, model.feeds, LateFlag())


def test_an_endless_loop_keeps_its_small_outputs_within_the_limit_on_memory(monkeypatch):
    model = Model('y = Loop(x, "") <body = b (int64 i, bool go) => (bool go, int64 i) {}>', x=3)
    model.check(np.arange(3), peer=False)  # ONNX Runtime stacks one buffer that it keeps changing.
    monkeypatch.setattr(memory, "MAX_BYTES", 1 << 16)
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match="too large for this machine's memory"):
            model.ours(x=np.array(2**62))
        assert tracemalloc.get_traced_memory()[1] < 4 << 16
    finally:
        tracemalloc.stop()

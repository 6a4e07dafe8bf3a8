"""TensorFlow graphs with open axes give what they give with fixed ones, from few plans."""

import numpy as np
import pytest
from numpy.testing import assert_equal
from test_graphdef_errors import FLOAT, const, ints, node

from exact8 import InferenceSession, ModelError, tf

RNG = np.random.default_rng(0)
FILTER, BIAS = RNG.integers(0, 256, (3, 3, 8, 8), np.uint8), RNG.standard_normal(8, np.float32)
SAME, VALID = ({"strides": [1, 2, 2, 1], "padding": padding} for padding in ("SAME", "VALID"))
ORDINARY = [(2, 9, 12, 8), (3, 14, 11, 8), (4, 10, 15, 8), (2, 13, 13, 8)]
EDGES = [(1, 1, 1, 8), (0, 5, 5, 8), (1, 0, 4, 8), (1, 2, 7, 8), (1, 3, 3, 8), (2, 1, 6, 8)]


def check(session_for, dtype):
    def outcome(session, x):
        try:
            return [(each.dtype, each.shape, each.tobytes()) for each in session.run(None, {"x": x})]
        except ModelError:
            return None

    session, plans = session_for([None, None, None, 8]), set()
    for index, shape in enumerate([*ORDINARY, *EDGES, ORDINARY[0]]):
        x = (RNG.random(shape) * 255).astype(dtype)
        actual = outcome(session, x)
        try:
            expected = outcome(session_for(shape), x)
        except ValueError:  # The builder finds at once what a run would.
            expected = None
        assert_equal(actual, expected, str(shape))
        assert actual or shape in EDGES
        if index < len(ORDINARY):
            (segment,) = session._loaded.engine._whole
            plans.update(variant.plan for variant, _ in segment._bindings.values())
    assert [plan.pinned_by for plan in plans] == [[]]


BUILT = {
    "conv": lambda add, x: add(tf.QuantizedConv2D, x, FILTER, -1, 2, -0.5, 0.4, **VALID),
    "conv without a zero": lambda add, x: add(tf.QuantizedConv2D, x, FILTER, 1, 2, 0.1, 0.4, **SAME),
    "fused conv": lambda add, x: add(
        tf.QuantizedConv2DWithBiasAndReluAndRequantize, x, FILTER.view(np.int8), BIAS, 0, 1, -1, 1, 0, 6, **SAME
    ),
    "average": lambda add, x: add(tf.QuantizedAvgPool, x, 0, 1, ksize=[1, 3, 3, 1], **SAME),
    "maximum": lambda add, x: add(tf.QuantizedMaxPool, x, 0, 1, ksize=[1, 2, 2, 1], **VALID),
    "concat": lambda add, x: add(tf.QuantizedConcat, 1, [x, x], [0, -1], [1, 2]),
    "shrink": lambda add, x: add(
        tf.QuantizeDownAndShrinkRange, *add(tf.QuantizedAdd, x, FILTER[0, 0, 0], 0, 1, -1, 2), "quint8"
    ),
    "matmul": lambda add, x: add(
        tf.QuantizedMatMul, add(tf.QuantizedReshape, x, [-1, 8], 0, 1).output, FILTER[0, 0], -1, 2, -0.5, 0.4
    ),
}


@pytest.mark.parametrize("name", BUILT)
def test_built_graphs(name):
    def session_for(shape):
        scope = tf.Scope()
        return scope.compile(list(BUILT[name](scope.add, scope.placeholder("quint8", shape, "x"))))

    check(session_for, np.uint8)


def scalar(name, value):
    return const(name, "INT32", [], f"int_val: {value}")


def size(name, axis):
    bounds = ints(f"{name}/begin", axis) + ints(f"{name}/end", axis + 1) + ints(f"{name}/step", 1)
    inputs = (f"{name}/{part}" for part in ("shape", "begin", "end", "step"))
    return bounds + node(f"{name}/shape", "Shape", "x") + node(name, "StridedSlice", *inputs, shrink_axis_mask="i: 1")


WINDOW = {"strides": "list { i: [1, 2, 2, 1] }", "padding": 's: "SAME"'}
WRITTEN = {
    "flatten": size("n", 0) + scalar("rest", -1) + node("to", "Pack", "n", "rest") + node("y", "Reshape", "x", "to"),
    "conv": const("w", "FLOAT", (3, 3, 8, 4), "float_val: [0.5, -1, 0.25]") + node("y", "Conv2D", "x", "w", **WINDOW),
    "average": node("y", "AvgPool", "x", ksize="list { i: [1, 3, 3, 1] }", **WINDOW),
    "mean": ints("axes", 1, 2) + node("y", "Mean", "x", "axes"),
    "split": scalar("axis", 1) + node("twice", "ConcatV2", "x", "x", "axis")
    + node("parts", "Split", "axis", "twice", num_split="i: 2") + node("y", "Mul", "parts", "parts:1"),
    "uneven split": scalar("axis", 2) + ints("sizes", 1, -1)
    + node("parts", "SplitV", "x", "sizes", "axis", num_split="i: 2") + node("y", "Mul", "parts", "parts:1"),
    "tile": size("n", 0) + scalar("one", 1) + node("to", "Pack", "one", "n", "one", "one")
    + node("y", "Tile", "x", "to"),
}  # fmt: skip


@pytest.mark.parametrize("name", WRITTEN)
def test_graphdefs(name):
    def session_for(shape):
        dims = " ".join(f"dim {{ size: {-1 if each is None else each} }}" for each in shape)
        source = node("x", "Placeholder", dtype=FLOAT, shape=f"shape {{ {dims} }}") + WRITTEN[name]
        return InferenceSession(source.encode(), outputs=["y"])

    check(session_for, np.float32)

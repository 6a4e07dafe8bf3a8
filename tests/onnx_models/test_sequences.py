"""Sequences and optionals inside a graph, against ONNX Runtime."""

import numpy as np
import pytest
from text_models import Model, floats

from exact8 import ModelError

X = floats(np.random.default_rng(0), 2, 7, 3)
PARTS = "s = SplitToSequence<axis = 1>(x, k)  y = SequenceAt(s, i)  n = SequenceLength(s)"
BUILT = "a = Neg(x)  b = Abs(x)  s = SequenceConstruct(x, a)"


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize(
    ("nodes", "tensors"),
    [
        (PARTS, {"k": 3, "i": 1, "outputs": "y n"}),
        (PARTS, {"k": 3, "i": -1, "outputs": "y n"}),
        (PARTS, {"k": 2, "i": 3, "outputs": "y n", "live": "x k i"}),
        (PARTS, {"k": [2, 4, 1], "i": -2, "outputs": "y n"}),
        (PARTS, {"k": [2, 4, 1], "i": 1, "outputs": "y n", "live": "x k i"}),
        (PARTS, {"k": [2, 4, 1], "i": 2, "outputs": "y n", "live": "x i"}),
        ("s = SplitToSequence<axis = -2, keepdims = 0>(x)  y = SequenceAt(s, i)", {"i": -3}),
        ("s = SplitToSequence(x)  y = SequenceAt(s, i)", {"i": 1}),
        (f"{BUILT}  y = ConcatFromSequence<axis = 1>(s)", {}),
        (f"{BUILT}  t = SequenceInsert(s, b, i)  y = ConcatFromSequence<axis = -1, new_axis = 1>(t)", {"i": -1}),
        (f"{BUILT}  t = SequenceInsert(s, b)  u = SequenceErase(t, i)  y = ConcatFromSequence<axis = 0>(u)", {"i": 0}),
        (f"{BUILT}  t = SequenceErase(s)  y = ConcatFromSequence<axis = 0>(t)", {}),
        ("e = SequenceEmpty()  s = SequenceInsert(e, x)  y = SequenceAt(s, i)", {"i": 0}),
        ("s = SplitToSequence<axis = 1>(x, k)  y = ConcatFromSequence<axis = 1>(s)", {"k": [3, 4]}),
    ],
)
def test_as_onnx_runtime(nodes, tensors, opset):
    model = Model(nodes, opset=opset, x=X, **tensors)
    model.check(*model.theirs(), peer=False)


def test_parts_follow_the_shape():
    model = Model(PARTS, outputs="y n", x=X, k=3, i=-1)
    for length in (7, 1, 6, 5):
        y, count = model.ours(x=X[:, :length].copy())
        assert count == -(-length // 3)
        np.testing.assert_array_equal(y, X[:, (count - 1) * 3 : length])
    with pytest.raises(ModelError, match=r"node 'y'.*length 0 has no position -1"):
        model.ours(x=X[:, :0].copy())


def test_branch_reads_a_sequence_from_outside():
    branches = """then_branch = yes () => (float[] p) { t = Identity(s)  p = SequenceAt(t, i) },
                  else_branch = no () => (float[] q) { q = Relu(x) }"""
    Model(f"{BUILT}  y = If<{branches}>(c)", live="x c", x=X, c=True, i=1).check(-X)


def test_optional_that_holds_a_tensor():
    nodes = "o = Optional(x)  y = OptionalGetElement(o)  h = OptionalHasElement(o)"
    Model(nodes, outputs="y h", x=X).check(X, np.array(True))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = SequenceConstruct(x)", "an output of the graph is given the sequence 'y'"),
        (f"{BUILT}  y = Relu(s)", r"'y' \(Relu\) is given the sequence 's'"),
        (f"{BUILT}  y = SequenceAt(s, i)", "length 2 has no position 2"),
        (f"{BUILT}  j = ArgMax(x)  y = SequenceAt(s, j)", "must be one constant integer"),
        ("y = SequenceAt(x, i)", "'x' is not a sequence"),
        ("s = SplitToSequence(x)  y = ConcatFromSequence<axis = 0>(s)", "must be known at load"),
        ("s = SplitToSequence<side = 1>(x)  y = SequenceAt(s, i)", "'side' is not supported"),
    ],
)
def test_refused_at_load(nodes, message):
    with pytest.raises(ModelError, match=message):
        Model(nodes, x=X, i=2)

"""Operators that run as ONNX's own function bodies, beyond what its node cases try."""

import numpy as np
import onnx
import pytest
from text_models import Model, floats

from exact8 import InferenceSession, ModelError
from exact8.graph.registry import OPERATORS

RNG = np.random.default_rng(0)
SCORES, LABELS = floats(RNG, 4, 5), np.int64([0, 3, 1, 4])


def assert_close(model):
    for ours, theirs in zip(model.ours(), model.theirs(), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize("opset", [12, 13, 18, 22])
def test_body_within_a_body_with_no_declared_type(opset):
    nodes = 'g = ms.Gelu(x)  y, p = SoftmaxCrossEntropyLoss<ignore_index = 3>(g, labels, "")'
    assert_close(Model(nodes, outputs="y p", opset=opset, x=SCORES, labels=LABELS))


@pytest.mark.parametrize("opset", [9, 13, 17, 18, 21])
def test_each_opset_gets_the_body_that_holds_in_it(opset):
    assert_close(Model("y = MeanVarianceNormalization<axes = [1]>(x)", opset=opset, x=SCORES))


def test_types_reach_a_branch_through_functions_and_unsorted_nodes():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17, "local": 1]>
        main (float[n, 5] x, int64[n] labels, bool flag) => (double[] y) {
            y = If(flag) <then_branch = yes () => (a) { a = local.Outer<how = "sum">(wide, labels) },
                          else_branch = no () => (b) { b = local.Outer(wide, labels) }>
            wide = Cast<to = 11>(x)
        }
        <domain: "local", opset_import: ["": 17, "local": 1]>
        Outer <how> (s, t) => (r) { n = Neg(s)  r = local.Inner<way: string = @how>(n, t) }
        <domain: "local", opset_import: ["": 17]>
        Inner <way> (s, t) => (r) { r = NegativeLogLikelihoodLoss<reduction: string = @way, ignore_index = 9>(s, t) }
    """)
    session, picked = InferenceSession(model), SCORES[range(4), LABELS].astype(np.float64)
    for flag, expected in ((True, picked.sum()), (False, picked.mean())):
        (y,) = session.run(None, {"x": SCORES, "labels": LABELS, "flag": np.array(flag)})
        np.testing.assert_allclose(y, expected, 1e-12, strict=True)


def test_shape_of_a_weight_is_followed_through_dequantization():
    x, codes = floats(RNG, 1, 2, 6), RNG.integers(-9, 9, (2, 1, 3), np.int8)
    nodes = "r = Relu(x)  w = DequantizeLinear(codes, s)  y, state = CausalConvWithState(r, w)"
    (y,) = Model(nodes, opset=27, x=x, codes=codes, s=0.5).ours()
    padded = np.pad(np.maximum(x[0], 0), [(0, 0), (2, 0)])
    expected = [np.correlate(row, taps[0] * 0.5) for row, taps in zip(padded, codes, strict=True)]
    np.testing.assert_allclose(y[0], expected, 1e-5, 1e-5)


def test_error_in_a_run_names_the_node():
    model = Model("[mine] y = NegativeLogLikelihoodLoss(x, labels)", x=SCORES, labels=LABELS + 5)
    with pytest.raises(ModelError, match=r"node 'mine/.*no index"):
        model.ours()


def test_body_that_needs_what_is_missing_is_refused_under_its_own_name(monkeypatch):
    monkeypatch.delitem(OPERATORS, "GatherElements")
    with pytest.raises(ModelError, match=r"'SoftmaxCrossEntropyLoss' is not supported.*'mine'") as caught:
        Model("[mine] y = SoftmaxCrossEntropyLoss(x, labels)", x=SCORES, labels=LABELS)
    assert "GatherElements" not in str(caught.value)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = GeGLU(x)", "is not valid"),
        ('y = GeGLU("", x)', "is not valid"),
        ("y = GeGLU(x, labels)", "is not valid"),
        ("y = GeGLU<approximate = 1>(x, x)", "approximate has the wrong type"),
        ("y = GeGLU<side = 1>(x, x)", "'side' is not supported"),
        ("y, z = LinearAttention<q_num_heads = 0, kv_num_heads = 0>(x, x, x)", "is not valid|cannot be expanded"),
        ("w = Reshape(x, labels)  y, z = CausalConvWithState(w, w)", "cannot be expanded.*infer_shapes"),
    ],
)
def test_bad_node_is_refused_at_load(nodes, message):
    with pytest.raises(ModelError, match=f"node 'y'.*({message})"):
        Model(nodes, opset=29, x=SCORES, labels=LABELS)

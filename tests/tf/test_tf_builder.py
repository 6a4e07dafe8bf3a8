"""Names, control inputs, checks at build time, and what a compiled graph fuses."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

from exact8 import ModelError, tf
from exact8.graph.ports import NodeArg

RNG = np.random.default_rng(0)
WEIGHTS, BIAS = RNG.integers(-128, 128, (3, 4), np.int8), np.float32([0.5, -1, 2, 0])
WINDOW = {"strides": [1, 1, 1, 1], "padding": "SAME"}


def dense(scope, a, low=0.0, high=1.0, **options):
    return scope.add(tf.QuantizedMatMulWithBiasAndRequantize, a, WEIGHTS, BIAS, low, high, -1, 1, 0, 6, **options)


def test_names_are_unique_and_nested():
    scope = tf.Scope()
    x = scope.placeholder("quint8", [2, 3], "x")
    layer = scope.sub_scope("layer")
    made = [
        dense(scope, x), dense(scope, x), dense(layer, x, name="fc"), dense(layer, x, name="fc"),
        dense(scope.sub_scope("layer").sub_scope("inner"), x, name="fc"), scope.constant(1.0, "x"),
        scope.constant(1.0, "x_1"), scope.constant(1.0, "layer"),
    ]  # fmt: skip
    assert [each.name for each in made] == [
        "QuantizedMatMulWithBiasAndRequantize", "QuantizedMatMulWithBiasAndRequantize_1", "layer/fc", "layer/fc_1",
        "layer_1/inner/fc", "x_1", "x_1_1", "layer_2",
    ]  # fmt: skip
    for name in ("", "a:0", "a/b", "\x1b[0m"):
        with pytest.raises(ValueError, match="name must be"):
            scope.constant(1.0, name)


def test_an_operation_exposes_its_parts():
    scope = tf.Scope()
    x = scope.placeholder(np.uint8, [None, 3], "x")
    op = dense(scope, x, name="fc", input_quant_mode="SCALED")
    assert op.a is x
    assert list(op) == [op.out, op.min_out, op.max_out]
    assert (op.out.name, op.out.dtype, op.out.shape, op.max_out.shape) == ("fc:0", np.uint8, (None, 4), ())
    assert op.max_freezed_output.name == "fc/max_freezed_output"
    assert (op.input_quant_mode, op.attributes["T2"], op.transpose_a) == ("SCALED", "qint8", False)
    with pytest.raises(AttributeError, match="summand"):
        _ = op.summand

    session = scope.compile([op.out, op.max_freezed_output])
    assert session.get_inputs() == [NodeArg("x", "tensor(uint8)", [None, 3])]
    assert session.get_outputs()[1] == NodeArg("fc/max_freezed_output", "tensor(float)", [])
    for rows in (1, 5):
        a = RNG.integers(0, 256, (rows, 3), np.uint8)
        expected = np.clip(np.rint((a.astype(np.int64) @ WEIGHTS / 255 / 127 + BIAS) * 255 / 6), 0, 255)
        assert_equal(session.run(None, {"x": a}), [expected, 6])
        assert_equal(session.run([op.out], {x: a}), [expected])


def test_constants_are_copied():
    scope, value = tf.Scope(), np.uint8([1, 2])
    constant = scope.constant(value)
    value[:] = 0
    assert scope.compile([constant]).run(None, {})[0].tolist() == [1, 2]


def test_control_inputs_run_first_even_if_nothing_reads_them():
    scope = tf.Scope()
    x = scope.placeholder("quint8", [1, 3], "x")
    guard = dense(scope, x, high=scope.placeholder("float32", name="high"), name="guard")
    dense(scope, scope.placeholder("quint8", [1, 3]), name="unused")
    op = dense(scope, x, name="fc", control_inputs=[guard])
    assert op.control_inputs == (guard,)
    for same in (guard, guard.out, [guard.out, guard.min_out]):
        assert dense(scope, x, control_inputs=same).control_inputs == (guard,)
    session, a = scope.compile([op.out]), np.ones((1, 3), np.uint8)
    assert [port.name for port in (*session.get_inputs(), *session.get_outputs())] == ["x", "high", "fc:0"]
    order = [step.nodes for step in session.explain({"x": a, "high": 1.0}) if step.kernel.startswith("matmul")]
    assert [name for step in order for name in step] == ["guard", "fc"]
    for names, count in ((None, 1), ([op.out], 1), ([op.out, op.out], 2)):
        assert len(session.run(names, {"x": a, "high": 1.0})) == count
        with pytest.raises(ModelError, match=r"'guard'.*min_a and max_a"):
            session.run(names, {"x": a, "high": -1.0})
    with pytest.raises(ModelError, match="unknown output 'guard:0'"):
        session.run([guard.out], {"x": a, "high": 1.0})


@pytest.mark.parametrize(
    ("dtype", "shape", "options", "error", "words"),
    [
        ("qint8", [None, 3], {}, TypeError, "a must be quint8"),
        ("quint8", [None, 5], {}, ValueError, "a has 5 columns"),
        ("quint8", [None], {}, ValueError, "a must have 2 dimensions"),
        ("quint8", [None, 3], {"high": [1.0, 2.0]}, ValueError, "max_a must be a scalar"),
        ("quint8", [None, 3], {"high": 0.0}, ValueError, "scale of zero"),
        ("quint8", [2, 3], {"Toutput": "qint8"}, TypeError, "Toutput"),
        ("quint8", [2, 3], {"alpha": 1}, TypeError, "alpha"),
        ("quint8", [2, 3], {"control_inputs": ["x"]}, TypeError, "control_inputs"),
        ("quint8", [2, 3], {"control_inputs": None}, TypeError, "control_inputs"),
        ("quint8", [2, 3], {"high": tf.Scope().constant(1.0)}, ValueError, "max_a must belong to this graph"),
    ],
)
def test_errors_come_at_once_and_add_nothing(dtype, shape, options, error, words):
    scope = tf.Scope()
    with pytest.raises(error, match=f"'fc'.*{words}"):
        dense(scope, scope.placeholder(dtype, shape), name="fc", **options)
    assert dense(scope, scope.placeholder("quint8", [None, None]), name="fc").name == "fc"


def test_a_shape_that_is_fed_leaves_the_checks_to_the_run():
    scope = tf.Scope()
    shape = scope.placeholder("int32", [2], "shape")
    op = dense(scope, *scope.add(tf.QuantizedReshape, np.ones(6, np.uint8), shape, 0, 1), name="fc")
    session = scope.compile([op.out])
    assert session.run(None, {shape: np.int32([2, 3])})[0].shape == (2, 4)
    with pytest.raises(ModelError, match=r"'fc'.*2 columns"):
        session.run(None, {shape: np.int32([3, 2])})


def test_bad_runs():
    scope = tf.Scope()
    op = dense(scope, scope.placeholder("quint8", [None, 3], "x"))
    session = scope.compile([op])
    good = np.zeros((1, 3), np.uint8)
    for feed in ({}, {"x": good, "y": good}, {"x": good[0]}, {"x": good.T}, {"x": good.view(np.int8)}, {"x": None}):
        with pytest.raises((ModelError, TypeError), match="'x'"):
            session.run(None, feed)
    with pytest.raises(ModelError, match="'y'"):
        session.run(["y"], {"x": good})
    with pytest.raises(ModelError, match="'x' is given twice"):
        session.run(None, {"x": good, op.a: good})
    for names in (op.out, op.out.name, [[1]], 0):
        with pytest.raises(TypeError, match="output_names"):
            session.run(names, {"x": good})
    for outputs in (None, "x", [op, 1], [], [tf.Scope().constant(1.0)]):
        with pytest.raises((TypeError, ValueError), match="outputs"):
            scope.compile(outputs)


def test_a_session_survives_pickling():
    scope, a = tf.Scope(), np.uint8([[255, 0, 7]])
    x = scope.placeholder("quint8", [None, 3], "x")
    session = scope.compile([dense(scope, x, control_inputs=[dense(scope, x, high=2.0)]).out])
    expected = tf.QuantizedMatMulWithBiasAndRequantize(a, WEIGHTS, BIAS, 0, 1, -1, 1, 0, 6).out
    assert_equal(pickle.loads(pickle.dumps(session)).run(None, {x: a}), [expected])


def test_fed_ranges_share_one_plan_and_bad_ones_name_the_node():
    scope, a = tf.Scope(), RNG.integers(0, 256, (2, 3), np.uint8)
    low, high = (scope.placeholder("float32", name=name) for name in ("low", "high"))
    session = scope.compile([dense(scope, a, low, high, name="fc").out])
    for ends in [(0.0, 0.0), (0.0, 1.0), (np.nan, 1.0), (-2.5, 3.0), (1.0, -1.0), (0.0, np.inf)]:
        if -np.inf < ends[0] < ends[1] < np.inf:
            fixed = scope.compile([dense(scope, a, *ends).out])
            assert_equal(session.run(None, {low: ends[0], high: ends[1]}), fixed.run(None, {}))
        else:
            with pytest.raises(ModelError, match=r"'fc'.*min_a and max_a"):
                session.run(None, {low: ends[0], high: ends[1]})
    assert [len(variants) for variants in session._loaded.engine._whole] == [1]


def test_a_fused_convolution_is_one_step():
    scope, x = tf.Scope(), RNG.integers(0, 256, (2, 6, 6, 8), np.uint8)
    images, summand = scope.placeholder("quint8", x.shape), scope.placeholder("qint8", x.shape)
    weights = RNG.integers(-128, 128, (3, 3, 8, 8), np.int8)
    operator, middle = tf.QuantizedConv2DWithBiasSignedSumAndReluAndRequantize, (weights, [0.5] * 8, 0, 1, -1, 1, 0, 9)
    session = scope.compile([scope.add(operator, images, *middle, summand, -2, 2, **WINDOW).output])
    feeds = {images: x, summand: x.view(np.int8)}
    assert [step.kernel[:4] for step in session.explain(feeds)] == ["conv"]
    assert_array_equal(session.run(None, feeds)[0], operator(x, *middle, x.view(np.int8), -2, 2, **WINDOW).output)


def test_a_classic_chain_is_one_step():
    x, weights = RNG.integers(0, 256, (1, 6, 6, 8), np.uint8), RNG.integers(0, 256, (3, 3, 8, 8), np.uint8)

    def chain(apply, images):
        sums = apply(tf.QuantizedConv2D, images, weights, -1, 2, -0.5, 0.4, **WINDOW)
        codes, low, high = apply(tf.Requantize, *sums, -6, 6, "quint8")
        biased = apply(tf.QuantizedBiasAdd, codes, weights[0, 0, 0], low, high, -1, 1, "qint32")
        return apply(tf.Requantize, *apply(tf.QuantizedRelu, *biased, "qint32"), 0, 7, "quint8").output

    scope = tf.Scope()
    images = scope.placeholder("quint8", x.shape)
    session = scope.compile([chain(scope.add, images)])
    assert [len(step.nodes) for step in session.explain({images: x})] == [5]
    expected = chain(lambda operator, *args, **kwargs: operator(*args, **kwargs), x)
    assert_array_equal(session.run(None, {images: x})[0], expected)


@pytest.mark.parametrize("value", [np.ones(2), np.ones(2, np.int8), np.ones(2, np.complex64), "text", None])
def test_a_feed_of_the_wrong_type_is_told_the_right_one(value):
    scope = tf.Scope()
    codes = scope.add(tf.QuantizeV2, scope.placeholder("float32", [2], name="x"), 0.0, 1.0, T="quint8")
    with pytest.raises(TypeError, match="input 'x' must be float32, not") as raised:
        scope.compile([codes.output]).run(None, {"x": value})
    assert isinstance(raised.value, ModelError)

"""Each kind of layer in the quantizer's files, against the float model in ONNX Runtime."""

import numpy as np
import onnx
import pytest
from float_networks import Net, check, decibels, peer, residual_network, schemes
from onnx import TensorProto, helper, numpy_helper

import exact8
from exact8 import quantize_model
from exact8.quantizer.rounding import row_steps


@pytest.fixture
def path(tmp_path):
    return tmp_path / "int8.onnx"


def stored(path, dtype):
    arrays = map(numpy_helper.to_array, onnx.load(path).graph.initializer)
    return [array for array in arrays if array.dtype == dtype and array.ndim > 1]


@pytest.mark.parametrize(("method", "opset"), [("mse", 11), ("minmax", 17), ("percentile", 21)])
def test_convolutions_run_in_integers_in_both_engines(path, method, opset):
    net = residual_network(opset)
    model, (feed,) = net.model(2), net.feeds(1)
    before = model.SerializeToString()
    result = quantize_model(model, path, iter(net.feeds()), method=method)
    assert schemes(result) == ["static"] * 4 + ["per-row"]
    assert (result.feeds, result.goal_met) == (8, None)
    assert model.SerializeToString() == before
    check(model, path, feed)

    peer(path, feed, path.with_name("optimized.onnx"))
    operators = [node.op_type for node in onnx.load(path.with_name("optimized.onnx")).graph.node]
    assert operators.count("QLinearConv") == 4
    assert "BatchNormalization" not in operators
    steps = [step for step in exact8.InferenceSession(path).explain(feed) if step.kernel.startswith("conv")]
    assert [step.kind for step in steps] == ["int8"] * 4
    (total,) = (node.name for node in model.graph.node if node.op_type == "Add")
    assert total in steps[2].nodes


@pytest.mark.parametrize(
    ("channels", "groups", "outputs", "attributes"),
    [
        (3, 1, 16, {}),
        (16, 1, 16, {"strides": [2, 1], "dilations": [1, 2]}),
        (10, 2, 16, {"pads": [0, 1, 2, 0]}),
        (16, 16, 16, {}),
        (5, 5, 5, {}),
        (4, 4, 8, {}),
    ],
)
def test_large_weights_of_one_sign_do_not_saturate_in_onnx_runtime(path, channels, groups, outputs, attributes):
    net = Net((channels, 8, 8))
    weights = net.rng.uniform(0.2, 1, (outputs, channels // groups, 3, 3))
    net.op("Neg", net.op("Conv", "x", weights, group=groups, **attributes))
    feeds = [{"x": net.rng.uniform(0.7, 1, (4, channels, 8, 8)).astype(np.float32)} for _ in range(3)]
    quantize_model(net.model(4), path, feeds, method="minmax")
    check(net.model(4), path, feeds[0], 40)
    (ours,), (theirs,) = exact8.InferenceSession(path).run(None, feeds[0]), peer(path, feeds[0])
    assert decibels(theirs, ours) > 60
    if groups != outputs:
        (codes,) = stored(path, np.int8)
        along_k = codes.transpose(0, 2, 3, 1).reshape(outputs, -1).astype(np.int64)
        assert np.abs(np.add.reduceat(along_k, range(0, along_k.shape[1], 2), axis=1)).max() <= 128


@pytest.mark.parametrize("calibrated", [False, True])
def test_no_pair_of_dense_weights_can_saturate(path, calibrated):
    net = Net((131,))
    net.op("MatMul", "x", net.normal(131, 40))
    quantize_model(net.model(2), path, net.feeds(8, 64) if calibrated else None)
    check(net.model(2), path, net.feeds(1)[0], 36)
    (codes,) = stored(path, np.int8)
    assert np.abs(codes[0:130:2].astype(np.int64) + codes[1::2]).max() <= 128


def text_network(opset=17):
    net = Net(("length",), opset, TensorProto.INT64)
    gain = np.ones(64)
    gain[:2] = 100
    x = net.op("Gather", net.normal(100, 64), "x")
    x = net.op("LayerNormalization", x, gain, net.normal(64) / 8) if opset >= 17 else net.op("Mul", x, gain)
    first, second = (net.op("MatMul", x, net.normal(64, 64) / 8 / gain[:, None]) for _ in range(2))
    x = net.op("Relu", net.op("Add", net.normal(64), first))
    x = net.op("Add", net.op("MatMul", x, net.normal(64, 64) / 8), second)
    net.op("Add", net.op("MatMul", x, net.normal(64, 64) / 8), x)
    return net


@pytest.mark.parametrize("opset", [11, 17, 18])
def test_text_is_smoothed_and_independent_of_its_batch(path, opset):
    net = text_network(opset)
    model, tokens = net.model(3), net.rng.integers(100, size=(8, 24))
    result = quantize_model(model.SerializeToString(), path, [{"x": tokens}])
    assert schemes(result) == ["embedding"] + ["per-row"] * 4
    check(model, path, {"x": tokens}, 32)
    nodes = onnx.load(path).graph.node
    assert sum(node.op_type == "ReduceMax" for node in nodes) == 3
    assert sum(node.name.endswith("/smooth/Mul") for node in nodes) == 1
    session = exact8.InferenceSession(path)
    alone, together = session.run(None, {"x": tokens[2:3, :5]})[0], session.run(None, {"x": tokens})[0]
    assert alone.tobytes() == together[2:3, :5].tobytes()


def test_padding_does_not_reach_the_statistics(tmp_path):
    net = text_network()
    net.inputs.append(helper.make_tensor_value_info("attention_mask", TensorProto.INT64, ["batch", "length"]))
    tokens = net.rng.integers(100, size=(8, 24))
    mask = np.ones_like(tokens)
    mask[:, 6:] = 0
    for name, filler in (("a", 0), ("b", 1)):
        quantize_model(net.model(3), tmp_path / name, [{"x": np.where(mask, tokens, filler), "attention_mask": mask}])
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize("summand", [(), (8,), (1, 8), (8, 1), (8, 8)])
@pytest.mark.parametrize("transposes", [(0, 1), (1, 0)])
def test_gemm(path, summand, transposes):
    net = Net((8,))
    settings = {"alpha": 0.5, "beta": -2.0, "transA": transposes[0], "transB": transposes[1]}
    net.op("Gemm", "x", net.normal(8, 8), net.normal(*summand), **settings)
    assert schemes(quantize_model(net.model(2), path, net.feeds(4, 8))) == ["per-row"]
    check(net.model(2), path, net.feeds(1, 8)[0])


def test_zero_channels_and_a_large_bias_under_tiny_weights(path):
    net = Net((4, 6, 6))
    weights = net.normal(8, 4, 3, 3) / 6
    weights[:2], weights[2] = 0, weights[2] * 1e-12
    x = net.op("Conv", "x", weights, [0, 2, 3, 0, 0, 0, 0, 0])
    matrix = net.normal(4, 4)
    matrix[:, 0] = matrix[1] = 0
    net.op("MatMul", x, matrix)
    quantize_model(net.model(4), path, net.feeds())
    check(net.model(4), path, net.feeds(1)[0])


def test_all_zero_data_gives_a_finite_model(path):
    net = residual_network()
    feed = {"x": np.zeros((4, 3, 8, 8), np.float32)}
    quantize_model(net.model(2), path, [feed])
    check(net.model(2), path, feed)


def test_shared_weights_constant_nodes_and_clashing_names(path):
    net = Net((32,))
    weights = net.op("Constant", value=numpy_helper.from_array(net.normal(32, 32) / 6), name="a/weights")
    bias = net.constant(net.normal(32), "row_zero_point")
    x = net.op("Add", net.op("MatMul", "x", weights, name="a"), bias, name="x/Abs")
    x = net.op("Gemm", net.op("Tanh", x, name="a/Cast"), net.op("Identity", weights), bias)
    net.op("Add", x, bias, name="a/Mul")
    assert schemes(quantize_model(net.model(2), path, net.feeds())) == ["per-row"] * 2
    # ONNX Runtime's exact mode fails to load any file in which two products share int8 weights.
    check(net.model(2), path, net.feeds(1)[0], exact_modes=[False])
    assert len(stored(path, np.int8)) == 1
    assert not stored(path, np.float32)


def test_convolutions_that_share_parameters_and_whose_results_are_outputs(path):
    net = Net((8, 6, 6))
    weights, bias = net.constant(net.normal(8, 8, 1, 1) / 3), net.constant(net.normal(8))
    first = net.op("Relu", net.op("Conv", "x", weights, bias))
    model = net.model(4, first, net.op("Conv", net.op("Mul", first, 10.0), weights, bias))
    quantize_model(model, path, net.feeds())
    check(model, path, net.feeds(1)[0])


def test_branches_keep_what_they_read(path):
    net = Net((32,))
    weights = net.constant(net.normal(32, 32))
    x = net.op("MatMul", "x", weights)

    def branch(node):
        return helper.make_graph([node], "b", [], [helper.make_tensor_value_info("r", TensorProto.FLOAT, [None, 32])])

    then, otherwise = helper.make_node("MatMul", [x, weights], ["r"]), helper.make_node("Neg", [x], ["r"])
    condition = net.op("Greater", net.op("ReduceMax", x, keepdims=0), 0.0)
    net.op("If", condition, then_branch=branch(then), else_branch=branch(otherwise))
    result = quantize_model(net.model(2), path, net.feeds())
    assert schemes(result) == ["per-row"] * 2
    check(net.model(2), path, net.feeds(1)[0], exact_modes=[False])


def test_without_data_convolutions_stay_in_float(path):
    net = residual_network()
    result = quantize_model(net.model(2), path)
    assert schemes(result) == ["float"] * 4 + ["per-row"]
    assert "calibration" in result.layers[0].reason
    check(net.model(2), path, net.feeds(1)[0])


def inverted_residual():
    net = Net((8, 8, 8))
    x = net.conv(net.op("Clip", net.conv("x", 8, 32, 1), 0.0, 6.0), 1, 32, group=32)
    x = net.op("Mul", x, net.op("Sigmoid", x))
    gate = net.op("Sigmoid", net.conv(net.op("GlobalAveragePool", x), 32, 32, 1))
    net.op("Add", "x", net.conv(net.op("Mul", x, gate), 32, 8, 1))
    return net


def one_dimensional():
    net = Net((4, 32))
    x = net.op("LeakyRelu", net.op("Conv", "x", net.normal(16, 4, 5), pads=[2, 2]))
    net.op("Conv", net.op("MaxPool", x, kernel_shape=[2], strides=[2]), net.normal(4, 16, 3), dilations=[2])
    return net


def upsampling():
    net = Net((3, 8, 8))
    x = net.op("Relu", net.conv("x", 3, 8))
    coarse = net.op("Relu", net.conv(x, 8, 8, strides=[2, 2]))
    net.conv(net.op("Concat", x, net.op("Resize", coarse, "", [1, 1, 2, 2]), axis=1), 16, 4)
    return net


@pytest.mark.parametrize("family", [inverted_residual, one_dimensional, upsampling])
def test_other_convolutional_families(path, family):
    net = family()
    model, feeds = net.model(len(net.shape) + 1), net.feeds()
    assert set(schemes(quantize_model(model, path, feeds))) == {"static"}
    check(model, path, feeds[0])


def test_a_channel_that_is_always_rounded_the_same_way_leaves_no_bias(path):
    net = Net((4, 8, 8))
    x = net.op("Add", net.op("Mul", "x", np.float32([1, 1, 0, 0]).reshape(4, 1, 1)), np.full((4, 1, 1), 0.0137))
    net.op("GlobalAveragePool", net.op("Conv", x, np.ones((4, 4, 1, 1))))
    quantize_model(net.model(4), path, net.feeds(), method="minmax")
    feed = {"x": np.clip(net.normal(64, 4, 8, 8), -3, 3)}
    error = exact8.InferenceSession(path).run(None, feed)[0] - peer(net.model(4).SerializeToString(), feed)[0]
    assert abs(error.mean()) < 0.002


def test_a_token_that_draws_most_attention_is_rounded_most_finely(path, monkeypatch):
    net = Net((16, 64))
    scores = net.op("Add", net.op("MatMul", "x", net.op("Transpose", "x", perm=[0, 2, 1])), np.eye(16)[0] * 1e3)
    as_heads = net.constant([0, 1, 16, -1], "shape")
    net.constants[-1].CopyFrom(numpy_helper.from_array(np.array([0, 1, 16, -1]), as_heads))
    values = net.op("Reshape", net.op("MatMul", "x", net.normal(64, 64)), as_heads)
    net.op("MatMul", net.op("Softmax", net.op("Reshape", scores, as_heads)), values)
    feeds, sink = net.feeds(9), net.normal(64)
    for feed in feeds:
        feed["x"][:, 0] = sink + feed["x"][:, 0] / 20

    def sqnr():
        quantize_model(net.model(4), path, feeds[1:])
        return decibels(peer(path, feeds[0])[0], peer(net.model(4).SerializeToString(), feeds[0])[0])

    weighted = sqnr()
    monkeypatch.setattr("exact8.quantizer.attention._MOST_PAIRS", 0)
    assert weighted > sqnr() + 1


def test_rows_that_are_mostly_positive_get_most_codes_on_that_side(path, monkeypatch):
    net = Net((256,), opset=20)
    net.op("MatMul", net.op("Gelu", net.op("Mul", net.op("Sub", "x", 1.0), 3.0)), net.normal(256, 32))
    model, (feed, *feeds) = net.model(2), net.feeds(9, 32)
    with monkeypatch.context() as patch:
        patch.setattr("exact8.quantizer.smoothing.row_steps", lambda rows, _: row_steps(rows, is_skewed=False))
        quantize_model(model, path, feeds)
    symmetric = decibels(peer(path, feed)[0], peer(model.SerializeToString(), feed)[0])

    quantize_model(model, path, feeds)
    check(model, path, feed, symmetric + 1)
    check(model, path, {"x": net.normal(32, 256) / 10 + 0.5}, 25)  # These rows are all negative.
    assert "quantize rows" in [step.kernel for step in exact8.InferenceSession(path).explain(feed)]

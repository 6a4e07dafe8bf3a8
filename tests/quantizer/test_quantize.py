"""The quantizer's files, against the float model in ONNX Runtime."""

import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import exact8
from exact8 import ModelError, quantize_model


class Net:
    def __init__(self, shape, opset=17, dtype=TensorProto.FLOAT):
        self.rng, self.shape, self.opset = np.random.default_rng(0), shape, opset
        self.inputs = [helper.make_tensor_value_info("x", dtype, ["batch", *shape])]
        self.nodes, self.constants = [], []

    def constant(self, value, name=None):
        self.constants.append(numpy_helper.from_array(np.asarray(value, np.float32), name or f"c{len(self.constants)}"))
        return self.constants[-1].name

    def normal(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def op(self, op, *inputs, name=None, **attributes):
        inputs = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        name = name or f"n{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def conv(self, x, inputs, outputs, side=3, **attributes):
        weights = self.normal(outputs, inputs, side, side) / (side * inputs**0.5)
        return self.op("Conv", x, weights, self.normal(outputs) / 4, **{"pads": [side // 2] * 4} | attributes)

    def model(self, rank, *outputs):
        ports = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * rank)
            for name in outputs or self.nodes[-1].output
        ]
        graph = helper.make_graph(self.nodes, "net", self.inputs, ports, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=8)

    def feeds(self, count=8, batch=4):
        return [{"x": self.normal(batch, *self.shape)} for _ in range(count)]


def peer(model, feed, optimized=None, *, exact=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    if optimized:
        options.optimized_model_filepath = str(optimized)
    return onnxruntime.InferenceSession(model, options).run(None, feed)


def decibels(result, reference):
    return 10 * np.log10(np.square(reference).sum() / max(np.square(result - reference).sum(), 1e-30))


def check(model, path, feed, least=30, exact_modes=(False, True)):
    """The file is valid, and close to the float model in both engines."""
    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    expected = peer(model.SerializeToString(), feed)
    for results in (
        exact8.InferenceSession(path).run(None, feed),
        *(peer(path, feed, exact=mode) for mode in exact_modes),
    ):
        for result, reference in zip(results, expected, strict=True):
            assert result.shape == reference.shape
            assert decibels(result, reference) >= least


def stored(path, dtype):
    arrays = map(numpy_helper.to_array, onnx.load(path).graph.initializer)
    return [array for array in arrays if array.dtype == dtype and array.ndim > 1]


def schemes(result):
    return [layer.scheme for layer in result.layers]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "int8.onnx"


def residual_network(opset=17):
    net = Net((3, 8, 8), opset)
    gain, shift, mean, variance = net.normal(4, 16)
    x = net.op("BatchNormalization", net.conv("x", 3, 16), gain, shift, mean / 4, np.abs(variance) + 0.5)
    x = net.op("MaxPool", net.op("Relu", x), kernel_shape=[2, 2], strides=[2, 2])
    branch = net.conv(net.op("Relu", net.conv(x, 16, 16)), 16, 16)
    x = net.conv(net.op("Relu", net.op("Add", branch, x)), 16, 16, 1)
    x = net.op("Flatten", net.op("GlobalAveragePool", net.op("Relu", x)))
    net.op("Gemm", x, net.normal(10, 16), net.normal(10), transB=1)
    return net


def dense_network(depth=1):
    net, x = Net((32,)), "x"
    for _ in range(depth):
        x = net.op("MatMul", x, net.normal(32, 32) / 6)
    return net


@pytest.mark.parametrize(("method", "opset"), [("mse", 11), ("minmax", 17), ("percentile", 21)])
def test_convolutions_run_in_integers_in_both_engines(path, method, opset):
    net = residual_network(opset)
    model, (feed,) = net.model(2), net.feeds(1)
    before = model.SerializeToString()
    result = quantize_model(model, path, iter(net.feeds()), method=method)
    assert schemes(result) == ["static"] * 4 + ["per-row"]
    assert (result.samples, result.goal_met) == (8, None)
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
    assert [layer.reason for layer in result.layers] == ["", "it is inside a branch"]
    check(net.model(2), path, net.feeds(1)[0])


def test_without_data_convolutions_stay_in_float(path):
    net = residual_network()
    result = quantize_model(net.model(2), path)
    assert schemes(result) == ["float"] * 4 + ["per-row"]
    assert "calibration" in result.layers[0].reason
    check(net.model(2), path, net.feeds(1)[0])


def test_external_data_is_read_and_no_source_file_is_overwritten(tmp_path, path):
    net, source = dense_network(), tmp_path / "float.onnx"
    onnx.save(net.model(2), source, save_as_external_data=True, location="weights.bin", size_threshold=0)
    (tmp_path / "link.onnx").symlink_to(source)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for file in before:
        with pytest.raises(ValueError, match="a file of the source model"):
            quantize_model(source, file)
    quantize_model(source, path)
    assert all(file.read_bytes() == data for file, data in before.items())
    (tmp_path / "weights.bin").unlink()
    check(net.model(2), path, net.feeds(1)[0])


def test_an_interrupted_write_leaves_the_old_file(path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    quantize_model(dense_network().model(2), path)
    before = path.read_bytes()
    monkeypatch.setattr("exact8.quantizer.writing.os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        quantize_model(dense_network(2).model(2), path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


GOOD = {"x": np.ones((2, 32), np.float32)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": iter(())}, "calibration is empty"),
        ({"calibration": GOOD}, "iterable of feed dicts"),
        ({"calibration": [GOOD["x"]]}, "sample 0"),
        ({"calibration": [{"x": GOOD["x"][:0]}]}, "sample 0: it is empty"),
        ({"calibration": [{"y": GOOD["x"]}]}, "lacks 'x'"),
        ({"calibration": [GOOD, {"x": GOOD["x"][:, :5]}]}, "sample 1: input 'x' must have shape"),
        ({"calibration": [GOOD, {"x": GOOD["x"] * np.nan}]}, "sample 1: input 'x' holds NaN"),
        ({"calibration": [{"x": GOOD["x"] * np.inf}]}, "sample 0.*infinity"),
        ({"method": "entropy"}, "method must be"),
        ({"min_sqnr": 20}, "needs calibration"),
        ({"min_sqnr": np.nan, "calibration": [GOOD]}, "finite number"),
        ({"max_drop": 0.1}, "together"),
        ({"metric": lambda session: None, "max_drop": 0.1}, "metric must return"),
    ],
)
def test_bad_arguments(path, options, message):
    with pytest.raises(ValueError, match=message):
        quantize_model(dense_network().model(2), path, **options)
    assert not list(path.parent.iterdir())


def test_bad_models_and_destinations(path):
    model, empty = dense_network().model(2), Net((4,))
    empty.op("Relu", "x")
    with pytest.raises(ModelError, match="no layer"):
        quantize_model(empty.model(2), path)
    for destination in (path.parent, path / "missing"):
        with pytest.raises(ValueError, match="destination"):
            quantize_model(model, destination)
    quantize_model(model, path)
    with pytest.raises(ModelError, match="already quantized"):
        quantize_model(path, path.with_name("twice.onnx"))


def fragile_network():
    """The second layer takes small differences of large values."""
    net = Net((32,))
    x = net.op("Add", net.op("Tanh", net.op("MatMul", "x", net.normal(32, 32) / 6)), 50.0)
    weights = net.normal(32, 32) / 6
    net.op("MatMul", net.op("MatMul", x, weights - weights.mean(0)), net.normal(32, 32) / 6)
    return net


def test_a_goal_returns_only_the_fragile_layer_to_float(path):
    net = fragile_network()
    model, feeds = net.model(2), net.feeds()
    result = quantize_model(model, path, feeds, min_sqnr=30)
    assert (schemes(result), result.goal_met) == (["per-row", "float", "per-row"], True)
    assert result.sqnr >= 30
    check(model, path, feeds[0])

    (expected,) = peer(model.SerializeToString(), feeds[0])
    result = quantize_model(
        model, path, metric=lambda session: -np.abs(session.run(None, feeds[0])[0] - expected).mean(), max_drop=0.02
    )
    assert (schemes(result), result.goal_met) == (["per-row", "float", "per-row"], True)

    result = quantize_model(model, path, feeds, min_sqnr=90)
    assert (schemes(result), result.goal_met) == (["per-row"] * 3, False)


def test_a_convolution_can_return_to_float(path):
    net = residual_network()
    model, feeds = net.model(2), net.feeds(2)
    goal = quantize_model(model, path, feeds, min_sqnr=0).sqnr + 4
    result = quantize_model(model, path, feeds, min_sqnr=goal)
    assert result.goal_met
    assert "float" in schemes(result)
    check(model, path, {"x": np.concatenate([feed["x"] for feed in feeds])}, goal - 1)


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


def test_a_goal_rescues_features_of_very_different_sizes(path):
    net, sizes = Net((8,)), np.float32([1e4, 1, 1, 1e-2, 100, 1, 1, 1])
    net.op("MatMul", net.op("Relu", net.op("MatMul", "x", net.normal(8, 32) / sizes[:, None])), net.normal(32, 4))
    model, feeds = net.model(2), [{"x": feed["x"] * sizes} for feed in net.feeds()]
    assert schemes(quantize_model(model, path, feeds, min_sqnr=30)) == ["float", "per-row"]
    check(model, path, feeds[0])


def test_progress_ends_each_stage(path):
    net, last = residual_network(), {}
    quantize_model(
        net.model(2), path, net.feeds(3), method="mse", progress=lambda stage, *counts: last.update({stage: counts})
    )
    assert last == {
        "Reading data": (3, 3),
        "Calibrating": (3, 3),
        "Choosing ranges": (3, 3),
        "Rounding weights": (5, 5),
    }


def test_memory_does_not_grow_with_the_data(path):
    net = dense_network()

    def peak(count):
        tracemalloc.start()
        try:
            quantize_model(net.model(2), path, ({"x": net.normal(4096, 32)} for _ in range(count)))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(40) < 1.1 * peak(4)

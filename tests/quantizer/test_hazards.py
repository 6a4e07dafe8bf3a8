"""Models that one range for each tensor would ruin, and what the quantizer does and says about them."""

import numpy as np
import onnx
import pytest
from float_networks import Net, check, decibels, peer, schemes
from onnx import TensorProto, helper

import exact8
from exact8 import quantize_model
from exact8.quantizer.fidelity import GroupedNoise


@pytest.fixture
def path(tmp_path):
    return tmp_path / "int8.onnx"


def rounded_tensors(path):
    return {node.input[0] for node in onnx.load(path).graph.node if node.op_type == "QuantizeLinear"}


def in_both_engines(path, feed):
    return exact8.InferenceSession(path).run(None, feed), peer(path, feed)


def detector(*, joins):
    net = Net((8, 8, 8))
    x = net.op("Relu", net.conv("x", 8, 16))
    sizes = np.float32([100, 100, 100, 100, 1, 1]).reshape(6, 1, 1, 1)
    head = net.op("Conv", x, net.normal(6, 16, 1, 1) / 2 * sizes, name="head")
    net.constants.append(onnx.numpy_helper.from_array(np.array([4, 2]), "parts"))
    net.nodes.append(helper.make_node("Split", [head, "parts"], ["boxes", "logits"], axis=1))
    scores = net.op("Sigmoid", "logits")
    return net, net.model(4, *([net.op("Concat", "boxes", scores, axis=1)] if joins else ["boxes", scores]))


@pytest.mark.parametrize("joins", [False, True])
def test_scores_beside_loud_boxes_keep_their_values(path, joins):
    net, model = detector(joins=joins)
    result, (feed,) = quantize_model(model, path, net.feeds()), net.feeds(1)
    assert (schemes(result), result.warnings) == (["static"] * 2, ())
    assert "head" not in rounded_tensors(path)
    expected = peer(model.SerializeToString(), feed)[-1][:, -2:]
    for outputs in in_both_engines(path, feed):
        assert np.abs(outputs[-1][:, -2:] - expected).max() < 0.03
        assert len(np.unique(outputs[-1][:, -2:])) > expected.size * 0.9


def test_a_goal_is_met_by_the_quiet_channels_too(path):
    """The quiet ones are small differences of large values, so only they suffer from the first layer's rounding."""
    net = Net((32,))
    weights = net.normal(32, 16)
    twice = net.op("MatMul", "x", np.hstack([weights, weights + net.normal(32, 16) / 4]))
    mixing = net.normal(16, 6)
    combined = np.vstack([mixing * [1e3, 1e3, 1e3, 1e3, 1, 1], mixing * [1e3, 1e3, 1e3, 1e3, -1, -1]])
    net.op("MatMul", net.op("Tanh", net.op("Div", twice, 50.0)), combined)
    net.op("Add", net.nodes[-1].name, net.op("MatMul", "x", net.normal(32, 6) / 1e3))
    model, feeds = net.model(2), net.feeds(8, 16)
    everything = {"x": np.concatenate([feed["x"] for feed in feeds])}
    (expected,) = peer(model.SerializeToString(), everything)

    plain = quantize_model(model, path, feeds, min_sqnr=0)
    (result,) = exact8.InferenceSession(path).run(None, everything)
    assert decibels(result, expected) > 36 > decibels(result[:, 4:], expected[:, 4:])
    assert plain.sqnr == pytest.approx(decibels(result[:, 4:], expected[:, 4:]), abs=0.01)

    assert quantize_model(model, path, feeds, min_sqnr=36).goal_met
    (result,) = exact8.InferenceSession(path).run(None, everything)
    assert decibels(result[:, 4:], expected[:, 4:]) >= 36


@pytest.mark.parametrize("axis", [1, 2])
def test_groups_of_channels_are_found_along_either_axis(axis):
    random = np.random.default_rng(0)
    expected = np.moveaxis(random.normal(size=(40, 50, 6)) * [50, 50, 50, 50, 1, 1], 2, axis)
    noise = GroupedNoise()
    noise.add(expected, expected + random.normal(size=expected.shape) / 10)
    assert (noise.sqnr(), noise.least_sqnr()) == pytest.approx((52.2, 20), abs=0.7)


def test_unlikely_classes_and_shut_channels_are_no_group_of_their_own():
    random = np.random.default_rng(0)
    likelihoods = np.exp(random.normal(size=(64, 10)) - np.arange(10) * 2)
    rectified = np.maximum(random.normal(size=(64, 10)) - [0, 0, 0, 0, 0, 0, 0, 0, 0, 2], 0)
    for expected in (likelihoods / likelihoods.sum(1, keepdims=True), rectified):
        noise = GroupedNoise()
        noise.add(expected, expected + random.normal(size=expected.shape) / 1e3)
        assert noise.least_sqnr() > 45


def two_inputs():
    net = Net((4, 8, 8))
    net.inputs.append(helper.make_tensor_value_info("hint", TensorProto.FLOAT, ["batch", 4, 8, 8]))
    hint = net.op("Relu", net.conv("hint", 4, 8))
    for _ in range(2):
        hint = net.op("Relu", net.conv(hint, 8, 8))
    net.op("Add", net.conv(net.op("Relu", net.conv("x", 4, 8)), 8, 8), hint)
    return net


@pytest.mark.parametrize("value", [0, 0.01])
def test_convolutions_on_an_input_that_calibration_never_changes_stay_in_float(path, value):
    net = two_inputs()
    feeds = [feed | {"hint": np.full_like(feed["x"], value)} for feed in net.feeds()]
    result = quantize_model(net.model(4), path, feeds)
    assert schemes(result) == ["float"] * 3 + ["static"] * 2
    assert f"{'the same' if value else 'zero'} in all calibration data" in result.layers[0].reason
    check(net.model(4), path, {"x": net.normal(4, 4, 8, 8), "hint": net.normal(4, 4, 8, 8) * 5}, 35)


def test_a_model_that_ends_with_no_int8_layer_is_written_and_says_so(path):
    net = Net((4, 8, 8))
    net.conv(net.op("Relu", "x"), 4, 8)
    result = quantize_model(net.model(4), path, [{"x": -np.abs(feed["x"])} for feed in net.feeds()])
    assert "zero in all calibration data" in result.layers[0].reason
    assert "No layer is in int8" in result.warnings[0]
    check(net.model(4), path, net.feeds(1)[0], 100)


def test_a_dense_layer_learns_nothing_from_a_constant_input(tmp_path):
    net = Net((32,))
    net.op("MatMul", "x", net.normal(32, 32))
    quantize_model(net.model(2), tmp_path / "a", [{"x": np.full((64, 32), 9, np.float32)}])
    quantize_model(net.model(2), tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


ACTIVATIONS = {
    "Relu": lambda net, x: net.op("Relu", x),
    "HardSwish": lambda net, x: net.op("HardSwish", x),
    "spelled-out HardSwish": lambda net, x: net.op("Mul", x, net.op("HardSigmoid", x, alpha=1 / 6)),
    "SiLU": lambda net, x: net.op("Mul", x, net.op("Sigmoid", x)),
    "ReLU6": lambda net, x: net.op("Clip", x, 0.0, 6.0),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("loudest", [1, 5, 30])
@pytest.mark.parametrize("undone_by", ["depthwise", "projection"])
@pytest.mark.parametrize("has_gate", [False, True])
def test_an_inverted_residual_with_very_uneven_channels(path, activation, loudest, undone_by, has_gate):
    net, act = Net((16, 12, 12)), ACTIVATIONS[activation]
    sizes = net.rng.permutation(np.geomspace(loudest / 30, loudest, 64)).reshape(64, 1, 1, 1)
    early, late = (sizes, np.ones_like(sizes))[:: 1 if undone_by == "depthwise" else -1]
    x = act(net, net.op("Conv", "x", net.normal(64, 16, 1, 1) / 4 * sizes))
    x = act(net, net.op("Conv", x, net.normal(64, 1, 3, 3) / 3 / early, group=64, pads=[1] * 4))
    if has_gate:
        x = net.op(
            "Mul",
            x,
            net.op(
                "Sigmoid", net.op("Conv", net.op("GlobalAveragePool", x), net.normal(64, 64, 1, 1) / 8 / late[:, 0])
            ),
        )
    net.op("Conv", x, net.normal(16, 64, 1, 1) / 8 / late[:, 0])
    assert set(schemes(quantize_model(net.model(4), path, net.feeds()))) == {"static"}
    check(net.model(4), path, net.feeds(1)[0], 25)


def test_even_channels_get_no_extra_node(path):
    net = Net((16, 12, 12))
    net.conv(net.op("HardSwish", net.conv("x", 16, 32, 1)), 32, 16, 1)
    quantize_model(net.model(4), path, net.feeds())
    assert "Mul" not in {node.op_type for node in onnx.load(path).graph.node}
    assert len(rounded_tensors(path)) == 3


def test_quiet_channels_are_not_rounded_before_a_normalisation(path):
    net = Net((4, 12, 12))
    x = net.op("Conv", "x", net.normal(16, 4, 3, 3) * np.geomspace(0.01, 10, 16).reshape(16, 1, 1, 1))
    net.conv(net.op("InstanceNormalization", x, np.ones(16), np.zeros(16)), 16, 8)
    assert schemes(quantize_model(net.model(4), path, net.feeds())) == ["static"] * 2
    check(net.model(4), path, net.feeds(1)[0])


def test_a_padded_token_whose_attention_is_nan_is_ignored(path):
    net = Net((6, 16))
    net.inputs.append(helper.make_tensor_value_info("bias", TensorProto.FLOAT, ["batch", 6, 6]))
    query, key, value = (net.op("MatMul", "x", net.normal(16, 16) / 6) for _ in range(3))
    scores = net.op("Add", net.op("MatMul", query, net.op("Transpose", key, perm=[0, 2, 1])), "bias")
    net.op("MatMul", net.op("MatMul", net.op("Softmax", scores), value), net.normal(16, 16))
    feeds = [feed | {"bias": np.zeros((4, 6, 6), np.float32)} for feed in net.feeds()]
    feeds[3]["bias"][1, 5] = feeds[3]["bias"][1, :, 5] = -np.inf
    assert np.isnan(peer(net.model(3).SerializeToString(), feeds[3])[0][1, 5]).all()
    result = quantize_model(net.model(3), path, feeds, min_sqnr=30)
    assert (schemes(result).count("per-row"), result.goal_met, result.warnings) == (4, True, ())
    check(net.model(3), path, feeds[0])


def test_what_comes_out_for_padding_is_not_judged(path):
    net = Net((8, 32))
    net.inputs.append(helper.make_tensor_value_info("attention_mask", TensorProto.FLOAT, ["batch", 8]))
    wildness = np.where(np.arange(8) < 5, 0.1, 1e3).reshape(8, 1)
    net.op("Sin", net.op("Mul", net.op("MatMul", "x", net.normal(32, 32)), wildness))
    feeds = [feed | {"attention_mask": np.tile(np.float32(np.arange(8) < 5), (4, 1))} for feed in net.feeds()]
    result = quantize_model(net.model(3), path, feeds, min_sqnr=35)
    assert (schemes(result), result.goal_met, result.warnings) == (["per-row"], True, ())


@pytest.mark.parametrize("method", ["minmax", "mse"])
def test_nan_in_a_few_pixels_is_ignored(path, method):
    net = Net((4, 8, 8))
    net.conv(net.op("Sqrt", net.op("Add", "x", 3.0)), 4, 8)
    assert schemes(quantize_model(net.model(4), path, net.feeds(), method=method)) == ["static"]
    check(net.model(4), path, {"x": np.clip(net.normal(4, 4, 8, 8), -2, 2)})


@pytest.mark.parametrize("fill", [-1e4, -1e9, -np.inf])
def test_mask_values_are_not_rounded_with_the_others(path, fill):
    net = Net((4, 8, 8))
    x = net.op("Relu", net.conv("x", 4, 8))
    mask = np.where(np.arange(8) % 4 == 3, fill, 0)
    masked = net.op("MaxPool", net.op("Add", net.conv(x, 8, 8), mask), kernel_shape=[1, 2], strides=[1, 2])
    net.conv(masked, 8, 8)
    assert schemes(quantize_model(net.model(4), path, net.feeds())) == ["static"] * 3
    check(net.model(4), path, net.feeds(1)[0])


def test_a_layer_that_reads_mask_values_returns_to_float_unasked(path):
    net = Net((4, 8, 8))
    x = net.op("Add", net.conv(net.op("Relu", net.conv("x", 4, 8)), 8, 8), np.where(np.arange(8) > 5, -1e4, 0))
    net.conv(net.op("Relu", net.op("Conv", x, np.abs(net.normal(8, 8, 1, 1)))), 8, 8)
    result = quantize_model(net.model(4), path, net.feeds())
    assert (schemes(result), result.warnings) == (["static", "static", "float", "static"], ())
    assert "with it alone in int8" in result.layers[2].reason
    check(net.model(4), path, net.feeds(1)[0])


def test_faint_samples_are_not_lost_beside_loud_ones(path):
    net = Net((1, 256))
    spectrum = net.op("Abs", net.op("Conv", "x", net.normal(16, 1, 32), strides=[8]))
    level = net.op("ReduceMean", spectrum, axes=[1, 2])
    net.op("Conv", net.op("Div", spectrum, level), net.normal(8, 16, 3))
    feeds = [
        {"x": feed["x"] * size} for feed, size in zip(net.feeds(), np.geomspace(1e-3, 1, 8, dtype="f"), strict=True)
    ]
    result = quantize_model(net.model(3), path, feeds)
    assert schemes(result) == ["float", "static"]
    assert "fainter" in result.layers[0].reason
    check(net.model(3), path, feeds[0])


def test_layers_that_read_probabilities_or_only_decode_stay_in_float(path):
    net = Net((32, 8, 8))
    x = net.op("Relu", net.conv("x", 32, 64))
    distances = net.op("Conv", net.op("Softmax", net.conv(x, 64, 16, 1), axis=1), np.arange(16).reshape(1, 16, 1, 1))
    score = net.conv(net.op("Relu", net.conv(x, 64, 8)), 8, 1, 1)
    model = net.model(4, distances, score)
    result = quantize_model(model, path, net.feeds())
    assert schemes(result) == ["static", "static", "float", "static", "float"]
    assert "probabilities" in result.layers[2].reason
    assert "only decodes" in result.layers[4].reason
    assert len(rounded_tensors(path)) == 2
    check(model, path, net.feeds(1)[0])


def test_a_result_that_stays_poor_names_the_layers_to_blame(path, caplog):
    net, x = Net((32,)), "x"
    for _ in range(12):  # Each layer doubles the error so far.
        x = net.op("Sin", net.op("MatMul", x, net.normal(32, 32) / 2))
    result = quantize_model(net.model(2), path, net.feeds())
    (warning,) = result.warnings
    first = next(layer.name for layer in result.layers if layer.scheme != "float")
    assert warning.startswith(f"The result is poor: '{x}' has an SQNR of")
    assert "Most to blame" in warning
    assert caplog.messages == [warning]
    assert f"'{first}'" in warning
    assert schemes(result).count("float") <= 4


def test_a_convolutional_model_without_data_says_what_it_lacks(path):
    net = Net((4, 8, 8))
    net.op("MatMul", net.conv(net.conv("x", 4, 8), 8, 8), net.normal(8, 8))
    assert "2 convolutions need calibration data" in quantize_model(net.model(4), path).warnings[0]


def test_a_mask_of_another_name_may_mark_the_padding_itself(path):
    net = Net((8, 32))
    net.inputs.append(helper.make_tensor_value_info("src_mask", TensorProto.FLOAT, ["batch", 8]))
    real = (np.arange(8) < 5).astype(np.float32)
    net.op("MatMul", net.op("Mul", net.op("Add", "x", 3.0), real[:, None]), net.normal(32, 32))
    feeds = [feed | {"src_mask": np.tile(1 - real, (4, 1))} for feed in net.feeds()]
    assert 30 < quantize_model(net.model(3), path, feeds, min_sqnr=30).sqnr < 60
    check(net.model(3), path, feeds[0])


@pytest.mark.parametrize("decision", ["label", "threshold", "best"])
def test_a_decision_at_the_end_is_judged_by_what_it_is_made_on(path, decision):
    net = Net((32,))
    scores = net.op("MatMul", net.op("Relu", net.op("MatMul", "x", net.normal(32, 64))), net.normal(64, 500))
    if decision == "best":
        net.constants.append(onnx.numpy_helper.from_array(np.array([100]), "k"))
        net.nodes.append(helper.make_node("TopK", [scores, "k"], ["top", "places"]))
    chosen = {"label": lambda: net.op("ArgMax", scores, axis=1), "threshold": lambda: net.op("Greater", scores, 90.0)}
    net.op("Cast", chosen.get(decision, lambda: "places")(), to=TensorProto.FLOAT)
    result = quantize_model(net.model(2), path, net.feeds(8, 64))
    assert (schemes(result), result.warnings) == (["per-row"] * 2, ())


@pytest.mark.parametrize("joined_by", ["Concat", "Add", "constant"])
def test_a_convolution_with_a_dead_part_in_its_input_stays_in_float(path, joined_by):
    net = Net((4, 8, 8))
    net.inputs.append(helper.make_tensor_value_info("state", TensorProto.FLOAT, ["batch", 4, 8, 8]))
    x = net.conv("x", 4, 4)
    if joined_by == "constant":
        y = net.conv(net.op("Add", net.op("Relu", net.op("Sub", "state", 1.0)), net.normal(4, 8, 8)), 4, 4)
        net.op("Add", x, y)
    elif joined_by == "Concat":
        net.conv(net.op("Concat", x, "state", axis=1), 8, 4)
    else:
        net.conv(net.op("Relu", net.op("Add", x, net.conv("state", 4, 4))), 4, 4)
    feeds = [feed | {"state": feed["x"] * (joined_by == "constant") / 9} for feed in net.feeds()]
    assert schemes(quantize_model(net.model(4), path, feeds)).count("static") == 1
    check(net.model(4), path, {"x": net.normal(4, 4, 8, 8), "state": net.normal(4, 4, 8, 8) * 20})


def test_an_input_that_never_changes_is_named(path):
    net = Net((4, 8, 8))
    net.inputs.append(helper.make_tensor_value_info("gain", TensorProto.FLOAT, [1]))
    net.conv(net.op("Mul", "x", "gain"), 4, 4)
    result = quantize_model(net.model(4), path, [feed | {"gain": np.ones(1, np.float32)} for feed in net.feeds()])
    assert result.warnings == ("The calibration data never changes 'gain', so other values may be clipped.",)


def test_a_goal_sees_channels_that_were_flattened(path):
    net, _ = detector(joins=True)
    sqnrs = [quantize_model(net.model(4), path, net.feeds(), min_sqnr=0).sqnr]
    net.op("Flatten", net.op("Transpose", net.nodes[-1].output[0], perm=[0, 2, 3, 1]))
    sqnrs.append(quantize_model(net.model(2), path, net.feeds(), min_sqnr=0).sqnr)
    assert sqnrs[1] <= sqnrs[0] + 1

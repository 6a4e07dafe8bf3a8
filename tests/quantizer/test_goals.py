"""Accuracy goals, which keep some layers in float."""

import numpy as np
import pytest
from float_networks import Net, check, peer, residual_network, schemes

from exact8 import quantize_model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "int8.onnx"


def fragile_network():
    """The second layer takes small differences of large values, which change from row to row."""
    net = Net((32,))
    x = net.op("Tanh", net.op("MatMul", "x", net.normal(32, 32) / 6))
    x = net.op("Add", x, net.op("Mul", net.op("ReduceMean", "x", axes=[1]), 50.0))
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
        model, path, metric=lambda session: -np.abs(session.run(None, feeds[0])[0] - expected).mean(), max_drop=0.015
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


def test_features_of_very_different_sizes_need_no_goal(path):
    net, sizes = Net((8,)), np.float32([1e4, 1, 1, 1e-2, 100, 1, 1, 1])
    net.op("MatMul", net.op("Relu", net.op("MatMul", "x", net.normal(8, 32) / sizes[:, None])), net.normal(32, 4))
    model, feeds = net.model(2), [{"x": feed["x"] * sizes} for feed in net.feeds()]
    assert schemes(quantize_model(model, path, feeds)) == ["per-row", "per-row"]
    check(model, path, feeds[0])

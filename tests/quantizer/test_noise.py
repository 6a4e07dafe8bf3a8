"""A model's random numbers are not taken for the error of quantization."""

import onnx
import pytest
from float_networks import Net, schemes

from exact8 import quantize_model
from exact8.quantizer.analysis import compare_models


@pytest.fixture
def noisy():
    net = Net((32,))
    net.op("RandomUniformLike", "x", name="unused")
    x = net.op("MatMul", "x", net.normal(32, 32) / 6)
    net.op("MatMul", net.op("Add", x, net.op("RandomNormalLike", x)), net.normal(32, 32) / 6)
    return net.model(2), net.feeds()


def test_the_file_is_repeatable(noisy, tmp_path):
    model, feeds = noisy
    first, second = (quantize_model(model, tmp_path / name, feeds).path.read_bytes() for name in "ab")
    assert first == second


def test_goals(noisy, tmp_path):
    model, feeds = noisy
    result = quantize_model(
        model, tmp_path / "a", feeds, min_sqnr=30, metric=lambda s: s.run(None, feeds[0])[0].mean(), max_drop=0.01
    )
    assert (schemes(result), result.goal_met) == (["per-row"] * 2, True)
    assert abs(result.drop) < 0.01


def test_the_comparison(noisy, tmp_path):
    model, feeds = noisy
    onnx.save(model, tmp_path / "float")
    result = compare_models(tmp_path / "float", quantize_model(model, tmp_path / "int8", feeds).path, feeds)
    assert min(result.outputs[0].sqnr, *(layer.accumulated_sqnr for layer in result.layers)) > 30

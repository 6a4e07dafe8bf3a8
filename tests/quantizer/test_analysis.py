"""The comparison's figures, against NumPy and on files from ONNX Runtime's quantizer."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization

from exact8.onnx.reader import read_graph
from exact8.quantizer.analysis import compare_models
from exact8.quantizer.analysis.saturation import saturating_weights
from exact8.quantizer.analysis.tallies import Spread
from exact8.quantizer.analysis.wiring import Wiring
from exact8.quantizer.quantize import quantize_model

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def model(text, **constants):
    parsed = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> main {text}')
    parsed.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    return parsed


def sqnr(expected, actual):
    return pytest.approx(10 * np.log10(np.square(expected).sum() / np.square(expected - actual).sum()), abs=0.01)


def test_own_and_accumulated_errors_are_numpys(tmp_path):
    x, u, v = normal(6, 8), normal(8, 8), normal(8, 4)
    codes = np.rint(u * 2).astype(np.int8)
    header, tail = "(float[n, 8] x) => (float[n, 4] y)", "h = MatMul(x, u)  y = MatMul(h, v) }"
    onnx.save(model(f"{header} {{ {tail}", u=u, v=v), tmp_path / "a")
    rounded = model(f"{header} {{ u = DequantizeLinear(q, s)  {tail}", q=codes, s=np.float32(0.5), v=v)
    onnx.save(rounded, tmp_path / "b")
    result = compare_models(tmp_path / "a", tmp_path / "b", [{"x": x[:3]}, {"x": x[3:]}], reasons={"y": "why"})
    first, second = result.layers
    assert (first.scheme, first.own_sqnr) == ("weights only", sqnr(x @ u, x @ codes / 2))
    assert (second.scheme, second.reason, second.own_sqnr) == ("float", "why", np.inf)
    assert second.accumulated_sqnr == result.outputs[0].sqnr == sqnr(x @ u @ v, x @ codes / 2 @ v)
    assert [(each.low, each.high, sum(each.counts)) for each in first.histograms[:2]] == [
        (array.min(), array.max(), array.size) for array in (x, u)
    ]


@pytest.mark.parametrize("tool", ["QDQ", "QOperator", "dynamic", "exact8"])
def test_every_layer_is_found_in_each_form(tmp_path, tool):
    text = """(float[1, 4, 6, 6] x) => (float[1, 16] y) { a = Conv(x, u)  b = Relu(a)  c = Conv(b, v)  d = Relu(c)
        e = MaxPool<kernel_shape = [2, 2]>(d)  f = Flatten(e)  y = MatMul(f, w) }"""
    source, target, feeds = tmp_path / "a.onnx", tmp_path / "b.onnx", [{"x": normal(1, 4, 6, 6)} for _ in range(4)]
    uneven = np.float32([1, 1, 1, 1, 4, 4, 0.1, 0.1]).reshape(8, 1, 1, 1)
    onnx.save(model(text, u=normal(8, 4, 3, 3) * uneven, v=normal(8, 8, 1, 1), w=normal(72, 16)), source)
    if tool == "exact8":
        quantize_model(source, target, feeds)
    elif tool == "dynamic":
        quantization.quantize_dynamic(source, target)
    else:
        pending = iter(feeds)
        reader = type("Reader", (), {"get_next": lambda self: next(pending, None)})()
        form, codes = quantization.QuantFormat[tool], quantization.QuantType.QUInt8
        quantization.quantize_static(source, target, reader, form, activation_type=codes)
    result = compare_models(source, target, feeds)
    assert [layer.scheme for layer in result.layers[:2]] == ["per-tensor" if tool == "dynamic" else "static"] * 2
    assert [25 < layer.own_sqnr < 60 and layer.accumulated_sqnr > 25 for layer in result.layers] == [True] * 3
    assert result.layers[0].own_sqnr == pytest.approx(result.layers[0].accumulated_sqnr, abs=0.1)
    assert result.layers[2].accumulated_sqnr == pytest.approx(result.outputs[0].sqnr, abs=0.1)
    assert bool(result.saturation) == (tool != "exact8")


@pytest.mark.parametrize(
    ("node", "weights", "pairs"),
    [
        ("MatMulInteger(x, w)", [[64, 65, -65, 127], [64, 64, -64, -128]], [2]),
        ("MatMulInteger(x, w)", [[0], [127], [127], [0]], []),
        ("QLinearConv(x, x, x, w, x, x, x, x)", [[[[127, 0]], [[127, 0]]]], [1]),
        ("QLinearConv(x, x, x, w, x, x, x, x)", [[[[127, 127]], [[0, 0]]]], []),
        ("QLinearConv<group = 2>(x, x, x, w, x, x, x, x)", [[[[127, 127]]]] * 2, []),
    ],
)
def test_pairs_are_neighbours_along_k(node, weights, pairs):
    graph = read_graph(model(f"(uint8 x) => (int32 y) {{ y = {node} }}", w=np.int8(weights)))
    assert [each.pairs for each in saturating_weights(Wiring(graph))] == pairs


def test_a_growing_histogram_is_close_to_numpys():
    parts, spread = [np.zeros(5), normal(4000) / 50, normal(4000), np.float32([9])], Spread()
    for part in parts:
        spread.add(part)
    expected = np.histogram(np.concatenate(parts), 64)[0]
    assert sum(spread.counts()) == expected.sum()
    assert np.abs(np.cumsum(spread.counts()) - np.cumsum(expected)).max() < expected.sum() / 50


def test_smoothing_that_was_folded_away_is_not_counted_as_error(tmp_path):
    text = """(float[n, 32] x) => (float[n, 32] y) { a = LayerNormalization(x, gain)  b = MatMul(a, u)  c = Relu(b)
        y = Gemm<transB = 1>(c, v) }"""
    uneven, feeds = np.float32([8, 1, 1, 1] * 8), [{"x": normal(64, 32)}]
    onnx.save(model(text, gain=uneven, u=normal(32, 32) * uneven, v=normal(32, 32)), tmp_path / "a")
    quantize_model(tmp_path / "a", tmp_path / "b", feeds)
    result = compare_models(tmp_path / "a", tmp_path / "b", feeds)
    assert [(layer.scheme, layer.own_sqnr > 35) for layer in result.layers] == [("per-row", True)] * 2


def test_a_rescaled_channel_that_is_only_its_bias_is_not_counted_as_error(tmp_path):
    text = "(float[1, 4, 6, 6] x) => (float[1, 8, 4, 4] y) { a = Conv(x, u, bias)  b = Relu(a)  y = Conv(b, v) }"
    u, bias = normal(8, 4, 3, 3) / 6, np.float32([20, 0, 0, 0, 0, 0, 0, 0])
    u[0] *= 1e-12
    onnx.save(model(text, u=u, bias=bias, v=normal(8, 8, 1, 1)), tmp_path / "a")
    feeds = [{"x": normal(1, 4, 6, 6)} for _ in range(4)]
    quantize_model(tmp_path / "a", tmp_path / "b", feeds)
    assert min(layer.own_sqnr for layer in compare_models(tmp_path / "a", tmp_path / "b", feeds).layers) > 30

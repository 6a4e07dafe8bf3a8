"""Direct calls and built graphs give what TensorFlow gave. vectors/README.md describes the files."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import exact8


@pytest.fixture(params=dict.fromkeys([exact8.available_isas()[0], "portable"]))
def best_and_portable(request, monkeypatch):
    monkeypatch.setenv("EXACT8_ISA", request.param)


def recordings(operator):
    with np.load(Path(__file__).parent / "vectors" / f"{operator}.npz", allow_pickle=False) as file:
        arrays = dict(file)
    for case in arrays["cases"]:
        attrs, meta = (json.loads(str(arrays[f"{case}/{part}"])) for part in ("attrs", "meta"))
        inputs = {}
        for key in sorted(key for key in arrays if key.startswith(f"{case}/in/")):
            name, _, position = key.removeprefix(f"{case}/in/").partition("/")
            inputs[name] = [*inputs.get(name, []), arrays[key]] if position else arrays[key]
        outputs = {name: arrays[f"{case}/out/{name}"] for name in meta["outputs"]}
        yield SimpleNamespace(
            name=str(case), operator=operator, inputs=inputs, attrs=attrs, outputs=outputs, atol=meta["atol"]
        )


# TensorFlow has no CPU kernel for QuantizedReluX.
OPERATORS = [name for name in exact8.tf.__all__ if "uantiz" in name and name != "QuantizedReluX"]
OPERATOR_CASES = [case for operator in OPERATORS for case in recordings(operator)]
HYBRID_CASES = list(recordings("LiteFullyConnectedHybrid"))


def assert_recorded(case, name, actual):
    expected = case.outputs[name]
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=case.atol[name])


each_case = pytest.mark.parametrize("case", OPERATOR_CASES, ids=lambda case: f"{case.operator}-{case.name}")


@each_case
@pytest.mark.parametrize("fed", ["nothing but the data", "the ranges too"])
def test_built_graph(case, fed):
    scope, feeds = exact8.tf.Scope(), {}
    data = next(name for name in case.inputs if name != "concat_dim")

    def source(name, value):
        if isinstance(value, list):
            return [source(name, item) for item in value]
        if name != data and not (fed == "the ranges too" and ("min" in name or "max" in name)):
            return value
        placeholder = scope.placeholder(value.dtype, value.shape, name)
        feeds[placeholder.name] = value
        return placeholder

    inputs = {name: source(name, value) for name, value in case.inputs.items()}
    operation = scope.add(getattr(exact8.tf, case.operator), **inputs, **case.attrs)
    for name, actual in zip(case.outputs, scope.compile([operation]).run(None, feeds), strict=True):
        assert_recorded(case, name, actual)
        assert (getattr(operation, name).dtype, getattr(operation, name).shape) == (actual.dtype, actual.shape)


@each_case
@pytest.mark.usefixtures("best_and_portable")
def test_direct_call(case):
    result = getattr(exact8.tf, case.operator)(**case.inputs, **case.attrs)
    if len(case.outputs) == 1:
        assert type(result) is np.ndarray
        assert_recorded(case, *case.outputs, result)
    else:
        assert result._fields == tuple(case.outputs)
        for name, actual in result._asdict().items():
            assert_recorded(case, name, actual)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("case", HYBRID_CASES, ids=lambda case: case.name)
def test_hybrid_layer(case):
    x, weights, bias, scale = map(case.inputs.get, ("input", "weights", "bias", "weight_scale"))
    assert_recorded(case, "output", exact8.hybrid_fully_connected(x, weights, bias, weight_scale=scale))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("case", [c for c in HYBRID_CASES if c.name.startswith("identity")], ids=lambda case: case.name)
def test_symmetric_quantizer(case):
    codes, scales = exact8.quantize_symmetric(case.inputs["input"])
    steps = scales[:, None] * case.inputs["weight_scale"]
    np.testing.assert_array_equal(codes, np.rint(case.outputs["output"] / steps))
    assert_recorded(case, "output", codes * steps)

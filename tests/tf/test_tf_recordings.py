"""Every back end gives what TensorFlow gave. vectors/README.md describes the files."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import exact8

pytestmark = pytest.mark.usefixtures("isa")


def recordings(operator):
    with np.load(Path(__file__).parent / "vectors" / f"{operator}.npz", allow_pickle=False) as file:
        arrays = dict(file)
    for case in arrays["cases"]:
        attrs, meta = (json.loads(str(arrays[f"{case}/{part}"])) for part in ("attrs", "meta"))
        inputs = {key.rpartition("/")[2]: array for key, array in arrays.items() if key.startswith(f"{case}/in/")}
        outputs = {name: arrays[f"{case}/out/{name}"] for name in meta["outputs"]}
        yield SimpleNamespace(
            name=str(case), operator=operator, inputs=inputs, attrs=attrs, outputs=outputs, atol=meta["atol"]
        )


OPERATOR_CASES = [case for operator in exact8.tf.__all__ for case in recordings(operator)]
HYBRID_CASES = list(recordings("LiteFullyConnectedHybrid"))


def assert_recorded(case, name, actual):
    expected = case.outputs[name]
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=case.atol[name])


@pytest.mark.parametrize("case", OPERATOR_CASES, ids=lambda case: f"{case.operator}-{case.name}")
def test_operator(case):
    result = getattr(exact8.tf, case.operator)(**case.inputs, **case.attrs)
    if len(case.outputs) == 1:
        assert type(result) is np.ndarray
        assert_recorded(case, *case.outputs, result)
    else:
        assert result._fields == tuple(case.outputs)
        for name, actual in result._asdict().items():
            assert_recorded(case, name, actual)


@pytest.mark.parametrize("case", HYBRID_CASES, ids=lambda case: case.name)
def test_hybrid_layer(case):
    x, weights, bias, scale = map(case.inputs.get, ("input", "weights", "bias", "weight_scale"))
    assert_recorded(case, "output", exact8.hybrid_fully_connected(x, weights, bias, weight_scale=scale))


@pytest.mark.parametrize("case", [c for c in HYBRID_CASES if c.name.startswith("identity")], ids=lambda case: case.name)
def test_symmetric_quantizer(case):
    codes, scales = exact8.quantize_symmetric(case.inputs["input"])
    steps = scales[:, None] * case.inputs["weight_scale"]
    np.testing.assert_array_equal(codes, np.rint(case.outputs["output"] / steps))
    assert_recorded(case, "output", codes * steps)

"""What the quantizer reads and writes, the arguments that it refuses, its progress and its memory."""

import tracemalloc

import numpy as np
import onnx
import pytest
from float_networks import Net, check, dense_network, residual_network

from exact8 import ModelError, quantize_model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "int8.onnx"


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
    monkeypatch.setattr("exact8.quantizer.files.os.fsync", interrupt)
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
        "Correcting biases": (3, 3),
        "Checking the result": (3, 3),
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


def test_a_graphdef_is_refused_by_name(path):
    with pytest.raises(ModelError, match="is a TensorFlow GraphDef, not an ONNX model"):
        quantize_model(b'node { name: "x" op: "Placeholder" }', path)

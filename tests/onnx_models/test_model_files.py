"""Models in Hugging Face's cache, and files that are no models."""

import io
import json
import os
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from exact8 import InferenceSession, ModelError, SessionOptions
from exact8.frontend.options import DATA_FOLDER_KEY

WEIGHTS = np.float32([1, 2, 3])


def model_bytes(location):
    text = '<ir_version: 9, opset_import: ["": 17]> main (float[3] x) => (float[3] y) { y = Add(x, w) }'
    model, tensor = onnx.parser.parse_model(text), numpy_helper.from_array(WEIGHTS, "w")
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    model.graph.initializer.append(tensor)
    return model.SerializeToString()


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


def cached(cache, name, data, prefix):
    """As huggingface_hub stores it. A file with a prefix is one that all repositories share."""
    blob = cache / "models--o--r/blobs" / name.encode().hex()
    link(blob, write(cache / "blobs" / prefix / (prefix * 32), data)) if prefix else write(blob, data)
    return link(cache / "models--o--r/snapshots/c0ffee/onnx" / name, blob)


def assert_adds_weights(session):
    np.testing.assert_array_equal(session.run(None, {"x": WEIGHTS})[0], 2 * WEIGHTS)


@pytest.mark.parametrize("memory_map", [False, True])
@pytest.mark.parametrize("location", ["m.data", "weights/m.data"])
@pytest.mark.parametrize("prefixes", [("ab", "cd"), ("", "cd"), ("ab", ""), ("", "")])
def test_external_data_in_the_hubs_cache(tmp_path, prefixes, location, memory_map):
    path = cached(tmp_path, "m.onnx", model_bytes(location), prefixes[0])
    cached(tmp_path, location, WEIGHTS.tobytes(), prefixes[1])
    assert_adds_weights(InferenceSession(path, memory_map=memory_map))
    options = SessionOptions()
    options.add_session_config_entry(DATA_FOLDER_KEY, str(path.parent))
    assert_adds_weights(InferenceSession(path.read_bytes(), options, memory_map=memory_map))


@pytest.mark.parametrize(
    "location",
    ["../../../../secret", "../../../../blobs/ab/other", "{}/blobs/ab/other", "{}/secret", "stray", "store/ab/other"],
)
def test_a_location_cannot_climb_out_of_a_snapshot(tmp_path, location):
    path = cached(tmp_path, "m.onnx", model_bytes(location.format(tmp_path)), "ab")
    write(tmp_path / "blobs/ab/other", WEIGHTS.tobytes())
    link(path.with_name("stray"), write(tmp_path / "secret", WEIGHTS.tobytes()))
    link(path.with_name("store"), tmp_path / "blobs")
    with pytest.raises(ModelError, match="outside the model's folder"):
        InferenceSession(path)


@pytest.mark.parametrize("folder", ["ordinary", "models--o--r/snapshots/c0ffee"])
def test_a_lookalike_of_the_cache_opens_no_other_folder(tmp_path, folder):
    secret = write(tmp_path / "private/cd/secret", WEIGHTS.tobytes())
    link(tmp_path / "blobs", tmp_path / "private")
    link(tmp_path / folder / "m.data", tmp_path / "blobs/cd" / secret.name)
    with pytest.raises(ModelError, match="outside the model's folder"):
        InferenceSession(write(tmp_path / folder / "m.onnx", model_bytes("m.data")))


def safetensors(header_bytes):
    header = json.dumps({"w": {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]}}).encode().ljust(header_bytes)
    return len(header).to_bytes(8, "little") + header + WEIGHTS.tobytes()


def archive(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        file.writestr(name, b"")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (safetensors(64), r"\.safetensors.*optimum-cli"),
        (safetensors(0x280), r"\.safetensors"),  # It starts as a pickle does.
        (archive("pytorch_model/data.pkl"), r"is a PyTorch checkpoint.*torch\.onnx\.export"),
        (archive("config.json"), "zip archive.*ONNX"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, 2), r"older PyTorch checkpoint.*torch\.onnx\.export"),
        (b"GGUF\x03\0\0\0", r"\.gguf.*ONNX export"),
        (b"\x89HDF\r\n\x1a\n", r"Keras \.h5.*export it to ONNX"),
        (b"\x93NUMPY\x01\0", "NumPy array"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_is_named_whatever_its_size(tmp_path, data, message):
    os.truncate(path := write(tmp_path / "model.bin", data), 3 << 30)
    for model in (data, path):
        with pytest.raises(ModelError, match=message):
            InferenceSession(model)

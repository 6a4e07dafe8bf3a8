"""Graphs that TensorFlow wrote give the outputs that TensorFlow computed."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tensorboard.compat.proto.graph_pb2 import GraphDef
from typer.testing import CliRunner

import exact8
from exact8.cli import app
from exact8.graph.ports import type_name
from exact8.graph.same_bits import nodes_that_may_vary
from exact8.quantizer.data.arrays import stored_arrays
from exact8.tf.graphdef import read_graphdef, typed_outputs
from exact8.tf.graphdef.results import output_count

GRAPHS = Path(__file__).with_name("graphs")


def recording(name):
    with np.load(GRAPHS / f"{name}.npz") as file:
        return [{key.split()[1]: file[key] for key in file if key.split()[0] == side} for side in ("in", "out")]


def assert_matches(results, expected):
    for result, (name, value) in zip(results, expected.items(), strict=True):
        assert (result.dtype, result.shape) == (value.dtype, value.shape), name
        if value.dtype.kind == "f":
            np.testing.assert_allclose(result, value, rtol=1e-5, atol=2e-6, err_msg=name)
        else:
            np.testing.assert_array_equal(result, value, err_msg=name)


@pytest.mark.parametrize(
    "file", ["classifier.pb", "floats.pb", "constants.pb", "classic.pb", "fused.pb", "fused.pbtxt"]
)
def test_outputs_are_tensorflows(file):
    feeds, expected = recording(Path(file).stem)
    assert_matches(exact8.InferenceSession(GRAPHS / file, outputs=expected).run(list(expected), feeds), expected)


@pytest.mark.parametrize("name", ["classifier", "floats", "constants", "classic", "fused"])
def test_the_type_of_every_tensor_is_known_before_a_run(name):
    data = (GRAPHS / f"{name}.pb").read_bytes()
    tensors = [f"{node.name}:{at}" for node in GraphDef.FromString(data).node for at in range(output_count(node))]
    session = exact8.InferenceSession(data, outputs=tensors)
    types = [result.dtype for result in session.run(None, recording(name)[0])]
    assert [port.dtype for port in typed_outputs(data, False, tensors)] == types


def test_an_output_type_that_is_left_at_its_default():
    graph = GraphDef.FromString((GRAPHS / "classic.pb").read_bytes())
    nodes = [node for node in graph.node if node.op in ("QuantizedConv2D", "QuantizedMatMul")]
    for node in nodes:
        del node.attr["out_type" if "out_type" in node.attr else "Toutput"]
    ports = typed_outputs(graph.SerializeToString(), False, [node.name for node in nodes])
    assert {port.dtype for port in ports} == {np.dtype(np.int32)}


def test_info_gives_the_types_of_outputs():
    assert sorted(port["type"] for port in command("info", GRAPHS / "classifier.pb")["outputs"]) == sorted(
        type_name(value.dtype) for value in recording("classifier")[1].values()
    )


def test_inputs_and_outputs_are_found():
    session, (feeds, expected) = exact8.InferenceSession(GRAPHS / "classifier.pb"), recording("classifier")
    assert [(x.name, x.type, x.shape) for x in session.get_inputs()] == [("image", "tensor(float)", [None, 9, 9, 3])]
    assert [f"{port.name}:0" for port in session.get_outputs()] == list(expected)
    assert_matches(session.run(None, {"image": feeds["image:0"][1:]}), {k: v[1:] for k, v in expected.items()})


def test_order_of_nodes_does_not_matter():
    graph, (feeds, expected) = GraphDef.FromString((GRAPHS / "classic.pb").read_bytes()), recording("classic")
    session = exact8.InferenceSession(GraphDef(node=graph.node[::-1]).SerializeToString(), outputs=expected)
    assert_matches(session.run(None, feeds), expected)


def test_named_inputs_cut_the_graph_and_survive_pickling(tmp_path):
    items, path = list(recording("classic")[1].items()), tmp_path / "model.onnx"
    pooled, expected = dict(items[:3]), dict(items[3:])
    path.write_bytes((GRAPHS / "classic.pb").read_bytes())
    pickled = pickle.dumps(exact8.InferenceSession(path, inputs=pooled, outputs=expected))
    path.unlink()
    session = pickle.loads(pickled)
    assert [port.type for port in session.get_inputs()] == ["tensor(uint8)", "tensor(float)", "tensor(float)"]
    assert_matches(session.run(None, pooled), expected)


def test_default_of_a_placeholder_can_be_replaced():
    session, x = exact8.InferenceSession(GRAPHS / "floats.pb", outputs=["Identity"]), recording("floats")[0]["x:0"]
    assert [port.name for port in session.get_overridable_initializers()] == ["gain"]
    np.testing.assert_array_equal(session.run(None, {"x": x, "gain:0": np.float32(3)})[0], x[0, 0] * 3)


def test_each_fused_operator_is_one_int8_step():
    steps = exact8.InferenceSession(GRAPHS / "fused.pb").explain(recording("fused")[0])
    assert [step.kind for step in steps] == ["int8"] * 6


def invoke(*words):
    return CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False)


def command(*words):
    return json.loads(invoke(*words).stdout)


def test_command_line(tmp_path):
    (feeds, expected), model = recording("fused"), GRAPHS / "fused.pbtxt"
    np.save(tmp_path / "x.npy", feeds["image:0"])
    command("run", model, f"image:0={tmp_path / 'x.npy'}", "--output-name", "logits:0", "-o", tmp_path / "y.npz")
    with np.load(tmp_path / "y.npz") as saved:
        assert_matches([saved["logits"]], {"logits": expected["logits:0"]})
    cut = command("explain", model, "--input-name", "QuantizeV2", "--size", "QuantizeV2:0=1,8,8,4")
    assert list(cut["inputs"]) == ["QuantizeV2", "image"]
    measured = command("bench", model, "--seconds", 0)
    assert (list(measured["engines"]), measured["skipped"]) == (["exact8"], {})


def test_info_takes_names():
    report = command("info", GRAPHS / "fused.pb", "--input-name", "QuantizeV2", "--output-name", "logits:0")
    assert [port["name"] for port in (*report["inputs"], *report["outputs"])] == ["QuantizeV2", "image", "logits"]
    with pytest.raises(ValueError, match="need a MODEL"):
        invoke("info", "--output-name", "logits")


def test_verify_takes_names():
    words = "verify", GRAPHS / "fused.pb", "--threads", 1, "--input-name", "QuantizeV2", "--size", "QuantizeV2=1,8,8,4"
    report = command(*words, "--output-name", "logits")
    assert (report["agree"], list(report["inputs"]), report["outside_promise"]) == (True, ["QuantizeV2", "image"], [])


def test_argmax_is_within_the_promise():
    graph, _ = read_graphdef((GRAPHS / "classifier.pb").read_bytes(), False)
    assert "tf.ArgMax" in {node.op for node in graph.nodes}
    assert nodes_that_may_vary(graph) == []


@pytest.mark.parametrize(("name", "key"), [("image", "image:0"), ("image:0", "image")])
def test_either_spelling_finds_an_array(tmp_path, name, key):
    np.savez(tmp_path / "x.npz", other=[0], **{key: [1]})
    assert stored_arrays([f"{name}={tmp_path / 'x.npz'}"], ["image"])["image"].whole().tolist() == [1]
    with pytest.raises(ValueError, match=r"the inputs are 'image'$"):
        stored_arrays(["imgae=x.npy"], ["image"])


def test_tensorflow_is_never_imported():
    code = "import sys, exact8; exact8.InferenceSession(sys.argv[1]); sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, GRAPHS / "classifier.pb"], check=True)

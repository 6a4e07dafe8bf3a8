"""A GraphDef that cannot run gets an error that names the node and the cause."""

import contextlib
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import exact8
from exact8.graph.model import ModelError

GRAPHS = Path(__file__).with_name("graphs")
IMAGE = np.ones((1, 4, 4, 2), np.float32)
FLOAT = "type: DT_FLOAT"


def node(name, op, *inputs, **attributes):
    fields = [f'input: "{source}"' for source in inputs]
    fields += [f'attr {{ key: "{key}" value {{ {value} }} }}' for key, value in attributes.items()]
    return f'node {{ name: "{name}" op: "{op}" {" ".join(fields)} }}\n'


def const(name, dtype, shape, values=""):
    sizes = " ".join(f"dim {{ size: {size} }}" for size in shape)
    return node(name, "Const", value=f"tensor {{ dtype: DT_{dtype} tensor_shape {{ {sizes} }} {values} }}")


def ints(name, *values):
    return const(name, "INT32", [len(values)], f"int_val: {list(values)}")


def session_of(*nodes, **names):
    return exact8.InferenceSession("".join([node("x", "Placeholder", dtype=FLOAT), *nodes]).encode(), **names)


def conv(filter_shape=(1, 1, 2, 2), **changes):
    attributes = {"strides": "list { i: [1, 1, 1, 1] }", "padding": 's: "SAME"'} | changes
    return const("w", "FLOAT", filter_shape) + node("y", "Conv2D", "x", "w", **attributes)


def pool_of_5(op):
    return node(
        "y", op, "x", ksize="list { i: [1, 5, 5, 1] }", strides="list { i: [1, 2, 2, 1] }", padding='s: "VALID"'
    )


def quantize(shape, high):
    ends = const("low", "FLOAT", shape) + const("high", "FLOAT", shape, f"float_val: {high}")
    return ends + node("y", "QuantizeV2", "x", "low", "high", T="type: DT_QUINT8")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no output was found"),
        (node("y", "Relu", "gone"), "'y'.*'gone', which is not defined"),
        (node("y", "Relu", "x", "^gone"), "'y'.*'gone', which is not defined"),
        (node("y", "Relu", "x:1"), "'y'.*'x:1', an output that does not exist"),
        (node("x", "Relu", "x"), "'x' is defined more than once"),
        (node("y:1", "Relu", "x"), "'y:1'.*name"),
        (node("a", "Relu", "b") + node("b", "Relu", "a") + node("y", "Relu", "b"), "cycle"),
        (node("y", "Relu"), "'y'.*missing"),
        (node("y", "Relu", "x", slope="f: 1"), "'y'.*'slope' is not supported"),
        (node("y", "LeakyRelu", "x", alpha="func {}"), "'y'.*alpha has the wrong type"),
        (node("p", "Placeholder", dtype=FLOAT, size="i: 1") + node("y", "Relu", "p"), "'p'.*'size' is not supported"),
        (node("p", "Placeholder", dtype="type: DT_HALF") + node("y", "Relu", "p"), "'p'.*float16"),
        (node("p", "Placeholder") + node("y", "Relu", "p"), "'p'.*type"),
        (node("v", "VariableV2") + node("y", "Add", "x", "v"), "not frozen.*'v'"),
        (node("y", "Unpack", "x", num="i: 1000000000"), "'y'.*number of outputs"),
        (node("y", "Unpack", "x", num="i: 3"), "'y'.*cannot split"),
        (node("y", "Cast", "x", DstT="type: DT_STRING"), "'y'.*string"),
        (node("y", "FusedBatchNormV3", *"xxxxx"), "'y'.*training"),
        (node("y", "BiasAdd", "x", "x"), "'y'.*bias of shape"),
        (ints("i", 5) + node("y", "StridedSlice", *"xiii", shrink_axis_mask="i: 1"), "'y'.*no index 5"),
        (ints("i", 0) + node("y", "StridedSlice", *"xiii"), "'y'.*step"),
        (ints("i", 0, 3, 3, 0) + node("y", "Slice", *"xii"), "'y'.*do not fit"),
        (ints("i", 0, 1) + node("y", "Transpose", *"xi"), "'y'.*perm"),
        (const("i", "INT32", [4, 2], "int_val: -1") + node("y", "Pad", *"xi"), "'y'.*negative"),
        (pool_of_5("MaxPool"), "'y'.*does not fit"),
        (pool_of_5("AvgPool"), "'y'.*does not fit"),
        (conv(strides="list { i: [2, 1, 1, 1] }"), "'y'.*strides"),
        (conv(padding='s: "FULL"'), "'y'.*'FULL'"),
        (conv(padding='s: "EXPLICIT"'), "'y'.*explicit_paddings"),
        (conv(data_format='s: "NCHW_VECT_C"'), "'y'.*data_format"),
        (conv((1, 1, 3, 2)), "'y'.*filter of shape"),
        (quantize([2], 1), "'y'.*min_range"),
        (quantize([], -1), "'y'.*max_range"),
        ("node { name:", "truncated"),
        ("node { colour: 1 }", "colour"),
    ],
)
def test_bad_graph(text, message):
    with pytest.raises(ModelError, match=message):
        session_of(text).run(None, {"x": IMAGE})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (node("c", "Const"), "no value"),
        (const("c", "STRING", []), "string"),
        (const("c", "FLOAT", [-1]), "shape"),
        (const("c", "FLOAT", [1] * 33), "limit is 32"),
        (const("c", "FLOAT", [2**40, 2**40]), "too large"),
        (const("c", "FLOAT", [2**29 + 2], "float_val: 1"), "too large"),
        (const("c", "FLOAT", [2], "float_val: [1, 2, 3]"), "3 values"),
        (const("c", "FLOAT", [2], 'tensor_content: "abcd"'), "4 bytes"),
        (const("c", "QINT8", [1], "int_val: 128"), "outside the range of int8"),
    ],
)
def test_bad_constant(text, message):
    with pytest.raises(ModelError, match=f"node 'c'.*{message}"):
        session_of(text, outputs=["c"])


def test_unsupported_operators_are_listed_at_once_and_can_be_cut_off():
    decoder = const("file", "STRING", []), node("pixels", "DecodeJpeg", "file")
    nodes = *decoder, node("real", "Cast", "pixels", DstT=FLOAT), node("y", "Neg", "real"), node("z", "Lgamma", "y")
    with pytest.raises(ModelError, match=r"(?s)DecodeJpeg.*'pixels'.*Lgamma.*'z'"):
        session_of(*nodes)
    (y,) = session_of(*nodes, inputs=["real"], outputs=["y"]).run(None, {"real": IMAGE})
    np.testing.assert_array_equal(y, -IMAGE)


def test_bad_names():
    relu = node("y", "Relu", "x")
    for names, message in [
        ({"outputs": ["z"]}, "output 'z' is not a node"),
        ({"outputs": ["y:1"]}, "'y:1', an output that does not exist"),
        ({"inputs": ["z"]}, "input 'z' is not a node"),
        ({"inputs": ["x:1"]}, "'x'.*no output 1"),
    ]:
        with pytest.raises(ModelError, match=message):
            session_of(relu, **names)
    with pytest.raises(TypeError, match="outputs must be a list"):
        session_of(relu, outputs="y")
    with pytest.raises(ModelError, match="'x' is given twice"):
        session_of(relu).run(None, {"x": IMAGE, "x:0": IMAGE})


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (GRAPHS, "SavedModel"),
        (GRAPHS / "saved_model.pb", "SavedModel"),
        (b"saved_model_schema_version: 1\nmeta_graphs {}", "SavedModel"),
        (GRAPHS / "unfrozen.pb", "not frozen"),
    ],
)
def test_model_that_needs_freezing(model, message):
    with pytest.raises(ModelError, match=f"{message}.*convert_variables_to_constants_v2"):
        exact8.InferenceSession(model)


def test_truncated_file():
    data = (GRAPHS / "fused.pb").read_bytes()
    for length in range(1, data.rindex(b"logits"), 7):
        with pytest.raises(ModelError, match=r"truncated|'logits' is not a node"):
            exact8.InferenceSession(data[:length], outputs=["logits"])


@pytest.mark.parametrize("name", ["classifier", "classic", "fused"])
def test_damaged_file_runs_or_is_refused(name):
    random, original = np.random.default_rng(0), np.fromfile(GRAPHS / f"{name}.pb", np.uint8)
    with np.load(GRAPHS / f"{name}.npz") as file:
        feeds = {"image": file["in image:0"]}
    ran = 0
    for position in random.integers(len(original), size=60):
        data = original.copy()
        data[position] ^= 1 << random.integers(8)
        with contextlib.suppress(ModelError):
            ran += bool(exact8.InferenceSession(data.tobytes()).run(None, feeds))
    assert 0 < ran < 60


def test_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.graph_pb2", None)
    with pytest.raises(ModelError, match="`tf` extra"):
        exact8.InferenceSession(GRAPHS / "fused.pb")


@pytest.mark.parametrize(("domain", "op"), [("tf", "Relu"), ("", "tf.Relu")])
def test_onnx_model_has_no_access_to_tensorflows_operators(domain, op):
    session_of(node("y", "Relu", "x"))
    model = onnx.parser.parse_model('<opset_import: ["": 17, "tf": 1]> m (float[1] x) => (float[1] y) { y = Relu(x) }')
    with pytest.raises(ModelError, match="only for a TensorFlow GraphDef"):
        exact8.InferenceSession(model, outputs=["y"])
    model.graph.node[0].domain, model.graph.node[0].op_type = domain, op
    with pytest.raises(ModelError, match="only from a GraphDef"):
        exact8.InferenceSession(model)

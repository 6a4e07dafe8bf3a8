"""The reader, against the onnx package's own reading and against ONNX Runtime."""

import contextlib
import os
import pickle
import random
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from exact8 import ModelError
from exact8.frontend.source import Source, open_source
from exact8.graph.model import Port, names_read
from exact8.graph.operators.dtypes import DTYPES
from exact8.onnx.opsets import NEWEST_OPSET
from exact8.onnx.reader import read_graph, read_model

WEIGHTS = np.arange(600, dtype=np.float32).reshape(2, 300)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 2400\n"


def parsed(body, ports="(float[2] x) => (float[2] y)", functions="", opset=17):
    header = f'<ir_version: 9, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(f"{header} main {ports} {{ {body} }} {functions}")


def function(text):
    return f'<domain: "local", opset_import: ["": 17, "local": 1]> {text}\n'


def holding(*tensors):
    model = parsed("y = Relu(x)")
    for tensor in tensors:
        (model.graph.initializer if isinstance(tensor, TensorProto) else model.graph.sparse_initializer).append(tensor)
    return model


def saved_with_external(folder, **entries):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=WEIGHTS.shape, data_location=TensorProto.EXTERNAL)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=value)
    folder.mkdir(exist_ok=True)
    (folder / "w.bin").write_bytes(WEIGHTS.tobytes())
    (folder / "model.onnx").write_bytes(holding(tensor).SerializeToString())
    return folder / "model.onnx"


def sparse(indices, shape=(2, 3)):
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), shape)


def evaluated(graph, values):
    """Fails on a name that is read too early or defined twice, even in another branch."""
    operators = {
        "Add": np.add,
        "Mul": np.multiply,
        "Neg": np.negative,
        "Identity": np.copy,
        "LeakyRelu": lambda x, alpha=0.01: np.where(x < 0, x * np.float32(alpha), x),
        "If": lambda test, then_branch, else_branch: [
            evaluated(branch, values)[0] for branch in (else_branch, then_branch)
        ][int(test)],
    }
    assert not values.keys() & graph.constants.keys()
    values.update(graph.constants)
    for node in graph.nodes:
        assert node.outputs[0] not in values
        values[node.outputs[0]] = operators[node.op](*(values[name] for name in node.inputs), **node.attributes)
    return [values[port.name] for port in graph.outputs]


def with_functions_and_branches():
    return parsed(
        """a = local.Leak<slope = 0.5>(x)
           b = local.Leak(a)
           t = local.Outer(b)
           u = local.Outer<gain = 0.125>(t)
           v = local.Choose(c, u)
           y = If(c) <then_branch = g () => (float[2] r) { r = Add(v, x) },
                      else_branch = g () => (float[2] r) <float k = {3}> { r = Mul(v, k) }>""",
        "(float[2] x, bool c) => (float[2] y)",
        function("Leak <slope: float = 0.25> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }")
        + function("""Outer <gain> (x) => (y) {
            two = Constant<value_float = 2.0>()  t = LeakyRelu<alpha: float = @gain>(x)  a = Mul(t, two)
            y = local.Leak<slope: float = @gain>(a) }""")
        + function("""Choose (c, x) => (y) { y = If(c) <then_branch = g () => (float[2] r) { r = Neg(x) },
                                                       else_branch = g () => (float[2] r) { r = Add(x, x) }> }"""),
    )


@pytest.mark.parametrize("code", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (40, 30)])
def test_tensors_in_raw_and_typed_fields(code, shape):
    dtype = helper.tensor_dtype_to_np_dtype(code)
    bound = 2**15 if dtype == np.float16 else 2**62
    values = np.random.default_rng(0).integers(-bound, bound, shape).astype(dtype)
    typed = helper.make_tensor("typed", code, shape, values.ravel().tolist())
    constants = read_graph(holding(typed, numpy_helper.from_array(values, "raw"))).constants
    for name in ("typed", "raw"):
        np.testing.assert_array_equal(constants[name], values, strict=True)
        assert not constants[name].flags.writeable


def test_paths_bytes_and_protos_read_alike(tmp_path):
    model = holding(numpy_helper.from_array(WEIGHTS, "w"))
    data, path = model.SerializeToString(), tmp_path / "m.onnx"
    path.write_bytes(data)
    for given in (model, data, bytearray(data), memoryview(data), path, str(path)):
        graph = read_graph(given)
        assert graph.inputs == [Port("x", np.dtype(np.float32), (2,))]
        np.testing.assert_array_equal(graph.constants["w"], WEIGHTS)
    with pytest.raises(TypeError, match="GraphProto"):
        read_graph(model.graph)


def test_large_initializers_are_views_even_when_the_graph_comes_in_pieces():
    first = holding(numpy_helper.from_array(np.int8([1]), "small"), numpy_helper.from_array(WEIGHTS, "a"))
    second = onnx.ModelProto(graph=onnx.GraphProto(initializer=[numpy_helper.from_array(-WEIGHTS, "b")]))
    data = first.SerializeToString() + second.SerializeToString()
    constants = read_graph(data).constants
    for tensor in onnx.load_from_string(data).graph.initializer:
        np.testing.assert_array_equal(constants[tensor.name], numpy_helper.to_array(tensor))
        assert np.shares_memory(constants[tensor.name], np.frombuffer(data, np.uint8)) == (tensor.name != "small")


def test_any_nonzero_byte_is_true():
    tensor = TensorProto(name="w", data_type=TensorProto.BOOL, dims=[3], raw_data=b"\0\1\xfe")
    assert read_graph(holding(tensor)).constants["w"].tobytes() == b"\0\1\1"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dims": [3], "raw_data": bytes(8)}, "8 bytes"),
        ({"dims": [3], "raw_data": bytes(4000)}, "4000 bytes"),
        ({"dims": [3], "float_data": [1]}, "1 values"),
        ({"dims": [2**30]}, "0 values"),
        ({"dims": [-1, -1], "float_data": [1]}, "negative"),
        ({"dims": [0, 2**62, 2**62]}, "too large"),
        ({"dims": [1] * 100, "float_data": [1]}, "100 axes"),
        ({"data_type": TensorProto.INT8, "int32_data": [128]}, "outside the range"),
        ({"data_type": TensorProto.FLOAT8E5M2}, "float8e5m2 models.*int8"),
        ({"data_type": TensorProto.STRING}, "string"),
        ({"data_type": 99}, "number 99"),
    ],
)
def test_bad_tensors(fields, message):
    with pytest.raises(ModelError, match=f"tensor 'w'.*{message}"):
        read_graph(holding(TensorProto(name="w", **{"data_type": TensorProto.FLOAT, **fields})))


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers(indices):
    assert read_graph(holding(sparse(indices))).constants["w"].tolist() == [[0, 5, 0], [0, 0, 7]]


@pytest.mark.parametrize(
    "tensor",
    [sparse([1, 6]), sparse([-1, 2]), sparse([[0, 3], [1, 0]]), sparse([1]), sparse([0.0, 1]), sparse([0, 1], [2**35])],
)
def test_bad_sparse_initializers(tensor):
    with pytest.raises(ModelError, match="tensor 'w'"):
        read_graph(holding(tensor))


def test_constant_nodes_become_constants():
    graph = read_graph(
        parsed("""y = Constant<value = float[2] {1, 2}>()  a = Constant<value_int = 3>()
                  b = Constant<value_ints = [4, 5]>()  c = Constant<value_floats = [0.5]>()""")
    )
    assert not graph.nodes
    for name, value in {
        "y": np.float32([1, 2]),
        "a": np.int64(3),
        "b": np.int64([4, 5]),
        "c": np.float32([0.5]),
    }.items():
        np.testing.assert_array_equal(graph.constants[name], value, strict=True)


def test_external_data_is_viewed_and_outlives_its_file(tmp_path):
    model = holding(numpy_helper.from_array(WEIGHTS, "a"), numpy_helper.from_array(-WEIGHTS, "b"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    source = open_source(tmp_path / "m.onnx")
    constants = read_model(source).graph.constants
    (tmp_path / "w.bin").unlink()
    assert all(np.shares_memory(constants[name], np.frombuffer(source.external("w.bin"), np.uint8)) for name in "ab")
    assert len(pickle.dumps(source.files())) < 3 * WEIGHTS.nbytes
    copied = Source.from_files(source.label, *pickle.loads(pickle.dumps(source.files())))
    np.testing.assert_array_equal(read_model(copied).graph.constants["b"], -WEIGHTS)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({}, "names no file"),
        ({"location": "../model-other/w.bin"}, "outside the model's folder"),
        ({"location": "link"}, "outside the model's folder"),
        ({"location": "."}, "not a regular file"),
        ({"location": "pipe"}, "not a regular file"),
        ({"location": "loop"}, "cannot be read"),
        ({"location": "w\0"}, "cannot be read"),
        ({"location": "pointer"}, "Git LFS"),
        ({"location": "w.bin", "offset": "4"}, "truncated"),
        ({"location": "w.bin", "offset": "-4"}, "whole number"),
        ({"location": "w.bin", "length": "9" * 5000}, "whole number"),
        ({"location": "w.bin", "length": "8"}, "8 bytes"),
    ],
)
def test_bad_external_data(tmp_path, entries, message):
    saved_with_external(tmp_path / "model-other")
    path = saved_with_external(tmp_path / "model", **entries)
    path.with_name("link").symlink_to(tmp_path / "model-other/w.bin")
    path.with_name("loop").symlink_to("loop")
    path.with_name("pointer").write_bytes(LFS_POINTER)
    os.mkfifo(path.with_name("pipe"))
    with pytest.raises(ModelError, match=f"model.onnx.*tensor 'w'.*{message}"):
        read_graph(path)


def test_external_data_that_is_absolute_missing_or_has_no_folder(tmp_path):
    saved_with_external(tmp_path / "other")
    with pytest.raises(ModelError, match="outside"):
        read_graph(saved_with_external(tmp_path / "model", location=str(tmp_path / "other/w.bin")))
    with pytest.raises(FileNotFoundError, match="gone"):
        read_graph(saved_with_external(tmp_path, location="gone"))
    with pytest.raises(ModelError, match="pass the model's path"):
        read_graph(saved_with_external(tmp_path, location="w.bin").read_bytes())


def test_model_and_data_may_both_be_links_into_one_store(tmp_path):
    stored = saved_with_external(tmp_path / "blobs", location="model.data")
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    (snapshot / "model.onnx").symlink_to(stored)
    (snapshot / "model.data").symlink_to(stored.with_name("w.bin"))
    np.testing.assert_array_equal(read_graph(snapshot / "model.onnx").constants["w"], WEIGHTS)


@pytest.mark.parametrize("condition", [True, False])
def test_functions_and_branches_match_onnx_runtime_in_any_order(condition):
    model = with_functions_and_branches()
    feeds = {"x": np.float32([-64, 3]), "c": np.array(condition)}
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    for _ in range(2):
        np.testing.assert_array_equal(evaluated(read_graph(model), dict(feeds)), expected)
        model.graph.node.reverse()


def test_function_with_omitted_and_forwarded_values():
    body = function("F (x, low) => (spare, y, x) { spare = Neg(x)  y = Clip(x, low) }")
    graph = read_graph(parsed('"", y, z = local.F(x)', functions=body))
    assert [(node.op, node.inputs, node.outputs) for node in graph.nodes[1:]] == [
        ("Clip", ["x", ""], ["y"]),
        ("Identity", ["x"], ["z"]),
    ]


@pytest.mark.parametrize(
    ("depth", "body", "message"),
    [
        (3, "y = local.F0(x)", "recursively"),
        (2000, "y = local.NEXT(x)", "nested deeper than the limit"),
        (30, "t = local.NEXT(x)  y = local.NEXT(t)", "expand past the limit"),
    ],
)
def test_runaway_functions(depth, body, message):
    chain = [function(f"F{level} (x) => (y) {{ {body.replace('NEXT', f'F{level + 1}')} }}") for level in range(depth)]
    with pytest.raises(ModelError, match=message):
        read_graph(parsed("y = local.F0(x)", functions="".join(chain)))


def test_long_reversed_chain_is_sorted():
    steps = [f"t{index + 1} = Neg(t{index})" for index in range(3000)]
    graph = read_graph(parsed(" ".join(reversed(steps)), "(float t0) => (float t3000)"))
    assert [names_read(node) for node in graph.nodes] == [[f"t{index}"] for index in range(3000)]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (parsed("y = Neg(a)  a = Neg(b)  b = Neg(a)"), "cycle through node '[ab]'"),
        (parsed("y = If(x) <then_branch = g () => (float r) { r = Neg(y) }>"), "cycle"),
        (parsed("y = Neg(z)"), "node 'y'.*'z', which is not defined"),
        (parsed("z = Neg(x)"), "'y', which is not defined"),
        (parsed("y = Neg(x)  y = Relu(x)"), "'y' is defined more than once"),
        (parsed("x = Neg(x)  y = Relu(x)"), "'x' is defined more than once"),
        (parsed("y = Constant()"), "one attribute"),
        (parsed('y = Constant<value_string = "a">()'), "value_string"),
        (parsed("y = com.microsoft.MatMulBnb4(x)"), "4-bit"),
        (parsed("y = Cast<to = 17>(x)"), "node 'y'.*float8.*float32"),
        (parsed("y = QuantizeLinear<output_dtype = 17>(x, x)"), "float8"),
        (parsed("y = Neg(x)", "(float8e5m2[2] x) => (float[2] y)"), "input 'x'.*float8"),
        (parsed("y = Neg(x)", "(string[2] x) => (float[2] y)"), "input 'x'.*string"),
        (parsed("y = Neg(x)", "(float[2] x) => (seq(float[2]) y)"), "output 'y'.*sequence"),
        (parsed("y = Neg(x)", "(map(int64, float[2]) x) => (float[2] y)"), "input 'x'.*map"),
        (parsed("y = Neg(x)", "(float[9999999, 9999999] x) => (float[2] y)"), "input 'x' is too large"),
        (parsed("y = Clip<min = 0.0>(x)", opset=5), "opset 5.*convert_version"),
        (parsed("y = Add(x, x)", opset=6), "opset 6"),
        (parsed("y = Add(x, x)", opset=NEWEST_OPSET + 1), "convert_version"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_graphs(model, message):
    with pytest.raises(ModelError, match=message):
        read_graph(model)


def test_old_opset_is_read_where_nothing_changed():
    assert [node.opset for node in read_graph(parsed("a = Not(x)  y = And(a, x)", opset=7)).nodes] == [11, 11]


@pytest.mark.parametrize("word", [b"value", b"Relu", b"alpha", b"batch", b"label"])
def test_text_that_is_not_utf8(word):
    model = parsed("[label] y = Relu<alpha = 1>(value)", "(float[batch] value) => (float[2] y)")
    with pytest.raises(ModelError, match="UTF-8"):
        read_graph(model.SerializeToString().replace(word, b"\xff" + word[1:]))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (LFS_POINTER, "git lfs pull"),
        (b"\x1c\0\0\0TFL3", "TFLite model, not an ONNX"),
        (b"<html>", "not an ONNX model"),
    ],
)
def test_files_that_are_not_models(tmp_path, data, message):
    (tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(ModelError, match=f"m.onnx.*{message}"):
        read_graph(tmp_path / "m.onnx")


def test_folder_and_missing_file(tmp_path):
    with pytest.raises(ModelError, match="folder"):
        read_graph(tmp_path)
    with pytest.raises(FileNotFoundError):
        read_graph(tmp_path / "m.onnx")


def test_every_truncation_is_refused():
    model = holding(numpy_helper.from_array(WEIGHTS, "w"))
    del model.opset_import[1:]
    data = model.SerializeToString()
    for length in range(1, len(data)):
        with pytest.raises(ModelError, match="truncated"):
            read_graph(data[:length])


def test_mutated_models_are_read_or_refused():
    model = with_functions_and_branches()
    model.graph.initializer.append(numpy_helper.from_array(np.ones(1024, np.int8), "large"))
    model.graph.sparse_initializer.append(sparse([1, 5]))
    original, generator, accepted = model.SerializeToString(), random.Random(0), 0
    for _ in range(2000):
        data = bytearray(original)
        data[generator.randrange(len(data))] = generator.randrange(generator.choice([8, 256]))
        with contextlib.suppress(ModelError):
            graph = read_graph(data)
            assert not graph.free_names()
            accepted += 1
    assert 0 < accepted < 2000


@pytest.mark.parametrize("back_end", ["upb", "python"])
def test_reading_does_not_import_onnx_or_disturb_it(tmp_path, back_end):
    onnx.save(with_functions_and_branches(), tmp_path / "m.onnx")
    script = """if True:
        import sys, exact8
        assert not {"onnx", "google.protobuf", "exact8.graph.running.engine"} & set(sys.modules)
        from exact8.onnx.reader import read_graph
        count = len(read_graph(sys.argv[1]).nodes)
        assert "onnx" not in sys.modules
        import onnx, pickle
        model = pickle.loads(pickle.dumps(onnx.load(sys.argv[1])))
        assert isinstance(model.graph, onnx.GraphProto)
        assert len(read_graph(model).nodes) == count
    """
    environment = {**os.environ, "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": back_end}
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.onnx"], env=environment, check=True, timeout=120)

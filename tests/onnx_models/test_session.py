"""The session's interface, side by side with ONNX Runtime's."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import exact8
from exact8 import InferenceSession, ModelError
from exact8.frontend import loaded

X = np.arange(-4, 4, dtype=np.float32).reshape(2, 4)
FEED = {"x": X, "rows": np.int64([1, 0, -1]), "gain": np.array(2, np.float32)}
CPU = "CPUExecutionProvider"


def make_model(ir_version=9):
    """Small whole numbers throughout, so that every engine is exact."""
    model = onnx.parser.parse_model(f"""
        <ir_version: {ir_version}, opset_import: ["": 17], producer_name: "tests", doc_string: "about",
         metadata_props: ["labels": "a,b"]>
        main (float[batch, 4] x, int64[?] rows, float gain, float[3] bias) => (float[batch, 3] y, float[?, 3] picked)
        <float[3] bias = {{1, 2, 3}}>
        {{ product = MatMul(x, w)  sum = Add(product, bias)  y = Relu(sum)
           chosen = Gather(y, rows)  picked = Mul(chosen, gain) }}""")
    model.graph.initializer.append(numpy_helper.from_array(np.arange(-6, 6, dtype=np.float32).reshape(4, 3), "w"))
    return model


DATA = make_model().SerializeToString()


@pytest.fixture(scope="module")
def ours():
    return InferenceSession(DATA)


@pytest.fixture(scope="module")
def theirs():
    return onnxruntime.InferenceSession(DATA, providers=[CPU])


@pytest.fixture
def engines(monkeypatch):
    """The thread count of each engine that is built, and a weak reference to it."""
    built = []

    class Recorded(loaded.Engine):
        def __init__(self, graph, threads, after_packing):
            super().__init__(graph, threads, after_packing)
            built.append((threads, weakref.ref(self)))

    monkeypatch.setattr(loaded, "Engine", Recorded)
    return built


def assert_same(actual, expected):
    assert isinstance(actual, list)
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def described(arguments):
    return [(argument.name, argument.type, argument.shape) for argument in arguments]


def test_descriptions(ours, theirs):
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        assert described(getattr(ours, method)()) == described(getattr(theirs, method)())
    assert ours.get_providers() == theirs.get_providers() == exact8.get_available_providers()
    assert ours.get_provider_options() == theirs.get_provider_options()
    metadata = theirs.get_modelmeta()
    assert vars(ours.get_modelmeta()) == {name: getattr(metadata, name) for name in dir(metadata) if name[0] != "_"}


def test_descriptions_of_odd_inputs():
    types = ["double[]", "bool[-1, 0]", "uint8[n, 2]", "int8", "int32[1]"]
    ports = "".join(f", {declared} unused{index}" for index, declared in enumerate(types))
    text = f'<ir_version: 9, opset_import: ["": 17]> main (float[2] x{ports}) => (float[2] y) {{ y = Relu(x) }}'
    data = onnx.parser.parse_model(text).SerializeToString()
    assert described(InferenceSession(data).get_inputs()) == described(onnxruntime.InferenceSession(data).get_inputs())


@pytest.mark.parametrize("names", [None, [], ["picked"], ("picked", "y"), ["y", "y"]])
def test_output_names(ours, theirs, names):
    assert_same(ours.run(output_names=names, input_feed=FEED), theirs.run(names, FEED))


@pytest.mark.parametrize(
    "change",
    [
        {"x": X.tolist(), "rows": [0, 1]},
        {"x": list(X), "rows": [1.0]},
        {"x": np.asfortranarray(X)},
        {"x": X[::-1, ::-1]},
        {"x": np.broadcast_to(X[0], (5, 4))},
        {"x": np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(2, 4)},
        {"gain": np.float32([3])},
        {"bias": np.float32([9, 8, 7])},
    ],
)
def test_accepted_feeds(ours, theirs, change):
    assert_same(ours.run(None, FEED | change), theirs.run(None, FEED | change))
    assert_same(ours.run(None, FEED), theirs.run(None, FEED))


def test_swapped_bytes_and_numpy_scalars(ours, theirs):
    swapped = X.astype(X.dtype.newbyteorder())
    assert_same(ours.run(None, FEED | {"x": swapped, "gain": np.float32(2)}), theirs.run(None, FEED))
    np.testing.assert_array_equal(swapped, X)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"x": X}, "lacks 'rows', 'gain'"),
        (FEED | {"extra": X}, "unknown 'extra'"),
        (FEED | {"w": X}, "unknown 'w'"),
        (FEED | {"x": X.astype(np.float64)}, "'x' must have dtype float32, not float64"),
        (FEED | {"x": X.astype(object)}, "'x' must have dtype"),
        (FEED | {"rows": np.int32([0])}, "'rows' must have dtype int64"),
        (FEED | {"x": X[0]}, r"'x' must have shape \['batch', 4\], not \[4\]"),
        (FEED | {"x": X.T}, "'x' must have shape"),
        (FEED | {"bias": X[0]}, "'bias' must have shape"),
        (FEED | {"x": [[1, 2, 3, 4], [1]]}, "'x' is a list"),
        (FEED | {"rows": [2**70]}, "'rows' is a list"),
        (FEED | {"x": None}, "'x' must be a NumPy array"),
    ],
)
def test_refused_feeds(ours, theirs, feed, message):
    with pytest.raises(Exception, match=r"."):
        theirs.run(None, feed)
    for call in (lambda: ours.run(None, feed), lambda: ours.explain(feed)):
        with pytest.raises(ModelError, match=message):
            call()
    assert_same(ours.run(None, FEED), theirs.run(None, FEED))


def test_bad_arguments(ours):
    with pytest.raises(ModelError, match=r"unknown output 'sum'.*'y', 'picked'"):
        ours.run(["sum"], FEED)
    with pytest.raises(TypeError, match="output_names"):
        ours.run("y", FEED)
    with pytest.raises(TypeError, match="input_feed"):
        ours.run(None, [X])
    with pytest.raises(TypeError, match="sess_options"):
        InferenceSession(DATA, [CPU])
    with pytest.raises(ValueError, match="same length"):
        InferenceSession(DATA, providers=[CPU], provider_options=[{}, {}])
    with pytest.raises(ValueError, match="threads"):
        InferenceSession(DATA, threads=0)


@pytest.mark.parametrize("library", [exact8, onnxruntime])
def test_run_options(ours, theirs, library):
    options = library.RunOptions()
    assert_same(ours.run(None, FEED, options), theirs.run(None, FEED))
    options.terminate = True
    with pytest.raises(RuntimeError, match="terminate"):
        ours.run(None, FEED, options)


def test_the_engine_is_asked_only_for_the_named_outputs(ours, monkeypatch):
    asked, run = [], loaded.Engine.run
    monkeypatch.setattr(loaded.Engine, "run", lambda *call: (asked.append(call[2]), run(*call))[1])
    for names in (None, [], iter(["picked"]), ["picked", "y", "picked"]):
        outputs = ours.run(names, FEED)
    assert asked == [None, None, (1,), (1, 0, 1)]
    assert not np.shares_memory(outputs[0], outputs[2])


def test_initializers_of_old_files_are_not_overridable():
    model = make_model(ir_version=3)
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [4, 3]))
    for library in (exact8, onnxruntime):
        assert library.InferenceSession(model.SerializeToString()).get_overridable_initializers() == []


def test_engines_for_overrides_are_reused_and_bounded(engines):
    count = loaded.MAX_OVERRIDE_ENGINES + 3
    ports = ", ".join(f"float[1] k{index} = {{1}}" for index in range(count))
    sums = " ".join(f"s{index + 1} = Add(s{index}, k{index})" for index in range(count))
    text = f'<ir_version: 9, opset_import: ["": 17]> main (float[1] s0, {ports}) => (float[1] s{count}) {{ {sums} }}'
    session = InferenceSession(onnx.parser.parse_model(text))
    for index in range(count):
        for value in (5, 6):
            assert session.run(None, {"s0": [0], f"k{index}": [value]})[0].tolist() == [count - 1 + value]
    gc.collect()
    assert len(engines) == 1 + count
    assert sum(engine() is not None for _, engine in engines) == 1 + loaded.MAX_OVERRIDE_ENGINES


@pytest.mark.parametrize("library", [exact8, onnxruntime])
def test_thread_count(library, engines, monkeypatch):
    monkeypatch.setenv("EXACT8_THREADS", "3")
    options = library.SessionOptions()
    options.graph_optimization_level = library.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.execution_mode = library.ExecutionMode.ORT_PARALLEL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    default = InferenceSession(DATA, options)
    options.intra_op_num_threads = 2
    chosen = InferenceSession(DATA, options)
    InferenceSession(DATA, options, threads=1)
    monkeypatch.setenv("EXACT8_THREADS", "4")
    pickle.loads(pickle.dumps([default, chosen]))
    assert [threads for threads, _ in engines] == [3, 2, 1, 4, 2]
    assert chosen.get_session_options().graph_optimization_level == exact8.GraphOptimizationLevel.ORT_ENABLE_BASIC


@pytest.mark.parametrize("library", [exact8, onnxruntime])
def test_a_negative_thread_count_is_the_default(library, engines, monkeypatch):
    monkeypatch.setenv("EXACT8_THREADS", "3")
    options = library.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = -1
    InferenceSession(DATA, options)
    assert [threads for threads, _ in engines] == [3]


def test_options_have_onnx_runtimes_defaults():
    for name in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        for member in getattr(exact8, name):
            assert member == int(getattr(getattr(onnxruntime, name), member.name))
    assert InferenceSession(DATA, onnxruntime.SessionOptions()).get_session_options() == exact8.SessionOptions()


def test_options_that_would_write_a_file_warn():
    with pytest.warns(UserWarning, match="optimized_model_filepath"):
        InferenceSession(DATA, exact8.SessionOptions(optimized_model_filepath="out.onnx"))


@pytest.mark.parametrize("library", [exact8, onnxruntime])
def test_other_providers_fall_back_with_a_warning(library):
    providers = [("CUDAExecutionProvider", {"device_id": 0}), CPU]
    with pytest.warns(UserWarning, match="'CUDAExecutionProvider' is not in available") as caught:
        session = library.InferenceSession(DATA, providers=providers)
    assert library is onnxruntime or caught[0].filename == __file__
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session.set_providers(providers)
    assert session.get_providers() == [CPU]


@pytest.mark.parametrize("library", [exact8, onnxruntime])
@pytest.mark.parametrize("as_bytes", [False, True])
def test_copies_work_after_the_files_are_gone(tmp_path, theirs, library, as_bytes):
    path = tmp_path / "m.onnx"
    onnx.save(make_model(), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    options = library.SessionOptions()
    if as_bytes:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    session = InferenceSession(path.read_bytes() if as_bytes else path, options)
    path.unlink()
    (tmp_path / "w.bin").unlink()
    for each in (session, pickle.loads(pickle.dumps(session)), copy.deepcopy(session), copy.copy(session)):
        assert_same(each.run(None, FEED), theirs.run(None, FEED))


def test_many_threads(ours, theirs):
    feeds = [FEED | {"x": X + step} | ({"bias": X[0, :3] * step} if step % 2 else {}) for step in range(32)]
    with ThreadPoolExecutor(4) as pool:
        for feed, outputs in zip(feeds, pool.map(lambda feed: ours.run(None, feed), feeds), strict=True):
            assert_same(outputs, theirs.run(None, feed))


def test_explain_names_the_nodes(ours):
    assert {"product", "chosen"} <= {name for step in ours.explain(FEED) for name in step.nodes}

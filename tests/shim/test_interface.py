"""Values, bindings, background runs and the rest of what callers use, side by side with ONNX Runtime's."""

import copy
import mmap
import os
import pickle
import queue
import sys
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from support import run_python

import exact8
from exact8 import InferenceSession, ModelError, OrtValue

X = np.arange(-3, 3, dtype=np.float32).reshape(2, 3)
FEED = {"x": X, "w": X + 1}
Y, Z = -X, np.maximum(X + 1, 0)

both = pytest.mark.parametrize("library", [exact8, onnxruntime], ids=lambda library: library.__name__)


def make_model():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        main (float[n, m] x, float[n, ?] w) => (float[n, m] y, float[n, ?] z) { y = Neg(x)  z = Relu(w) }""")
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_FEATURE"
    return model.SerializeToString()


DATA = make_model()


def options_of(library):
    options = library.SessionOptions()
    options.intra_op_num_threads = 2  # ONNX Runtime's run_async needs a pool.
    options.log_severity_level = 4
    return options


def open_session(library):
    return library.InferenceSession(DATA, options_of(library))


def assert_same(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def bound(session):
    binding = session.io_binding()
    for name, array in FEED.items():
        binding.bind_cpu_input(name, array)
    return binding


@pytest.mark.parametrize(
    "array", [X, X.T, X[:0], np.array(2.5), np.int64([1]), np.uint8([[7, 8]]), np.array([True, False])], ids=repr
)
def test_values_describe_themselves(array):
    ours, theirs = (library.OrtValue.ortvalue_from_numpy(array) for library in (exact8, onnxruntime))
    for method in (
        "shape", "data_type", "element_type", "device_name", "tensor_size_in_bytes", "has_value", "is_tensor",
        "is_sparse_tensor", "is_tensor_sequence",
    ):  # fmt: skip
        assert getattr(ours, method)() == getattr(theirs, method)(), method
    assert_same([ours.numpy(), np.asarray(ours), np.from_dlpack(ours)], [array] * 3)


@both
def test_a_value_shares_its_arrays_memory(library):
    array = X.copy()
    value = library.OrtValue.ortvalue_from_numpy(array, "cpu", 0)
    assert value.data_ptr() == array.ctypes.data == library.OrtValue.from_dlpack(array).data_ptr()
    value.update_inplace(Y.ravel())
    assert_same([array], [Y])
    value.update_inplace(library.OrtValue.ortvalue_from_numpy(Z))
    assert_same([array, value.numpy()], [Z, Z])


@both
def test_values_from_types(library):
    for element_type in (np.int32, np.dtype("int32"), onnx.TensorProto.INT32):
        value = library.OrtValue.ortvalue_from_shape_and_type([2, 5], element_type)
        assert (value.shape(), value.data_type()) == ([2, 5], "tensor(int32)")
    signed = library.OrtValue.ortvalue_from_numpy_with_onnx_type(np.uint8([255]), onnx.TensorProto.INT8)
    assert_same([signed.numpy()], [np.int8([-1])])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: OrtValue.ortvalue_from_numpy([1]), TypeError, "NumPy array, not a list"),
        (lambda: OrtValue.ortvalue_from_numpy(np.array(["a"])), TypeError, "is not supported"),
        (lambda: OrtValue.ortvalue_from_numpy(X, "cuda"), RuntimeError, "'cpu'.*not 'cuda'"),
        (lambda: OrtValue.ortvalue_from_numpy_with_onnx_type(X, 2), TypeError, "another size"),
        (lambda: OrtValue.ortvalue_from_shape_and_type([-1], np.float32), ValueError, "negative"),
        (lambda: OrtValue.ortvalue_from_shape_and_type(["n"], np.float32), TypeError, "list of integers"),
        (lambda: OrtValue.ortvalue_from_shape_and_type([1], None), TypeError, "not None"),
        (lambda: OrtValue.ortvalue_from_shape_and_type([1], 8), TypeError, "type 8 is not supported"),
        (lambda: OrtValue.from_dlpack([1]), TypeError, "__dlpack__"),
        (lambda: OrtValue(X.copy()).update_inplace(X[0]), ValueError, "6 elements of float32, not 3"),
        (lambda: OrtValue(X.copy()).update_inplace(X.astype(np.int32)), ValueError, "not 6 of int32"),
        (lambda: pickle.dumps(OrtValue(X)), TypeError, "cannot be pickled"),
        (lambda: copy.copy(open_session(exact8).io_binding()), TypeError, "cannot be pickled or copied"),
        (lambda: open_session(exact8).run_with_ort_values(None, FEED), TypeError, "'x' must be an OrtValue"),
        (lambda: open_session(exact8).run_with_ort_values(None, [X]), TypeError, "mapping"),
        (lambda: open_session(exact8).run_with_iobinding(FEED), TypeError, "io_binding"),
        (lambda: open_session(exact8).run_async(None, FEED, None, 0), TypeError, "callback"),
        (lambda: exact8.set_default_logger_severity(5), ValueError, "from 0"),
        (lambda: exact8.RunOptions().add_run_config_entry("a", 1), TypeError, "strings"),
        (lambda: exact8.SessionOptions().add_free_dimension_override_by_name("n", -1), ValueError, "0 or more"),
        (lambda: exact8.SessionOptions().add_free_dimension_override_by_name("n", 1.0), TypeError, "integer"),
        (lambda: exact8.SessionOptions().add_free_dimension_override_by_denotation("", 1), ValueError, "a name"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@both
def test_runs_with_values(library):
    session = open_session(library)
    values = {name: library.OrtValue.ortvalue_from_numpy(array) for name, array in FEED.items()}
    assert_same([value.numpy() for value in session.run_with_ort_values(None, values)], [Y, Z])
    assert_same([value.numpy() for value in session.run_with_ort_values(["z"], values)], [Z])
    assert_same(session.run(None, values | {"w": FEED["w"]}), [Y, Z])


@both
def test_a_binding_reads_inputs_in_place_and_reuses_its_outputs(library):
    session, x = open_session(library), X.copy()
    binding = library.IOBinding(session)
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_input("w", library.OrtValue.ortvalue_from_numpy(FEED["w"]))
    binding.bind_output("z")
    binding.bind_output("y", "cpu")
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    values, copies = binding.get_outputs(), binding.copy_outputs_to_cpu()
    assert_same(copies, [Z, Y])
    x += 1
    session.run_with_iobinding(binding, library.RunOptions())
    assert_same([values[1].numpy(), binding.get_outputs()[1].numpy()], [Y - 1, Y - 1])


def test_binding_an_output_again_leaves_its_last_value_alone():
    session, values = open_session(exact8), []
    binding = bound(session)
    for x in (X, X + 1):
        binding.bind_cpu_input("x", x)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        values += binding.get_outputs()
    assert_same([value.numpy() for value in values], [Y, Y - 1])


def test_an_output_without_a_buffer_follows_the_shape_and_copies_stay():
    session = open_session(exact8)
    binding = bound(session)
    binding.bind_output("y")
    with pytest.raises(RuntimeError, match="'y' has no value yet"):
        binding.get_outputs()
    copies = []
    for x in (X, X + 1, X[:, :1]):
        binding.bind_cpu_input("x", x)
        session.run_with_iobinding(binding)
        copies += binding.copy_outputs_to_cpu()
    assert_same(copies, [Y, Y - 1, Y[:, :1]])


@both
@pytest.mark.parametrize("element_type", [np.float32, onnx.TensorProto.FLOAT])
def test_buffers_by_address(library, element_type):
    session, x, y, z = open_session(library), X.copy(), np.full(8, 9, np.float32), np.zeros_like(X)
    binding = bound(session)
    binding.bind_input("x", "cpu", 0, element_type, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, element_type, [2, 3], y[1:].ctypes.data)
    binding.bind_ortvalue_output("z", library.OrtValue.ortvalue_from_numpy(z))
    session.run_with_iobinding(binding)
    assert_same([y, z], [np.float32([9, *Y.ravel(), 9]), Z])
    assert [value.data_ptr() for value in binding.get_outputs()] == [y[1:].ctypes.data, z.ctypes.data]

    binding.clear_binding_outputs()
    binding.bind_output("y", "cpu", 0, element_type, x.shape, x.ctypes.data)
    session.run_with_iobinding(binding)
    assert_same([x, *binding.copy_outputs_to_cpu()], [Y, Y])


@both
def test_an_empty_input_needs_no_address(library):
    session = open_session(library)
    binding = bound(session)
    binding.bind_input("x", "cpu", 0, np.float32, [2, 0], 0)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), [Y[:, :0]])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda binding: binding.clear_binding_inputs(), "lacks 'x', 'w'"),
        (lambda binding: binding.clear_binding_outputs(), "no output is bound"),
        (lambda binding: binding.bind_output("q"), "unknown output 'q'"),
        (lambda binding: binding.bind_cpu_input("q", X), "unknown 'q'"),
        (lambda binding: binding.bind_cpu_input("x", X.astype(np.int32)), "must have dtype float32"),
        (
            lambda binding: binding.bind_ortvalue_output("z", OrtValue(np.zeros((3, 2), np.float32))),
            r"'z' is float32\[2, 3\], but is bound to float32\[3, 2\]",
        ),
        (lambda binding: binding.bind_ortvalue_output("z", OrtValue(np.zeros((2, 3), np.int32))), "bound to int32"),
    ],
)
def test_a_failed_run_writes_no_buffer(mistake, message):
    session, y = open_session(exact8), np.full_like(X, 9)
    binding = bound(session)
    binding.bind_ortvalue_output("y", OrtValue(y))
    mistake(binding)
    with pytest.raises(ModelError, match=message):
        session.run_with_iobinding(binding)
    assert (y == 9).all()


def test_bad_buffers():
    binding = open_session(exact8).io_binding()
    for address in (0, -4, 2**64):
        with pytest.raises(ValueError, match="is not the address of 24 bytes"):
            binding.bind_output("y", "cpu", 0, np.float32, X.shape, address)
    with pytest.raises(TypeError, match="buffer_ptr"):
        binding.bind_input("x", "cpu", 0, np.float32, X.shape, X)
    with pytest.raises(ValueError, match="element_type and shape"):
        binding.bind_output("y", buffer_ptr=X.ctypes.data)
    with pytest.raises(RuntimeError, match="cuda"):
        binding.bind_output("y", "cuda")
    with pytest.raises(ValueError, match="read-only"):
        binding.bind_ortvalue_output("y", OrtValue(np.frombuffer(X.tobytes(), np.float32)))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked")
def test_memory_that_is_not_mapped_is_refused():
    binding = open_session(exact8).io_binding()
    with mmap.mmap(-1, 64 * mmap.PAGESIZE) as pages:
        address = np.frombuffer(pages, np.uint8).ctypes.data
        binding.bind_input("x", "cpu", 0, np.float32, X.shape, address + 4)
        with pytest.raises(ValueError, match="is not the address"):
            binding.bind_input("x", "cpu", 0, np.float32, [2**46], address)
    with pytest.raises(ValueError, match="is not the address"):
        binding.bind_input("x", "cpu", 0, np.float32, X.shape, address)


def test_a_binding_belongs_to_its_session():
    with pytest.raises(ValueError, match="session that"):
        open_session(exact8).run_with_iobinding(open_session(exact8).io_binding())


@both
def test_run_async(library):
    session, calls = open_session(library), queue.Queue()

    def callback(*arguments):
        calls.put((*arguments, threading.get_ident()))

    assert session.run_async(["z", "y"], FEED, callback, "mine") is None
    outputs, user_data, error, thread = calls.get(timeout=120)
    assert_same(outputs, [Z, Y])
    assert (user_data, error, thread == threading.get_ident()) == ("mine", "", False)

    session.run_async(None, FEED | {"x": X[0]}, callback, 7)
    outputs, user_data, error, _ = calls.get(timeout=120)
    assert (outputs, user_data, "input" in error) == ([], 7, True)
    with pytest.raises(ValueError, match="'w'"):
        session.run_async(None, {"x": X}, callback, None)


def test_an_error_in_a_callback_is_reported(monkeypatch):
    reported = queue.Queue()
    monkeypatch.setattr(sys, "excepthook", lambda kind, *_: reported.put(kind))
    open_session(exact8).run_async(None, FEED, lambda *_: 1 / 0, None)
    assert reported.get(timeout=120) is ZeroDivisionError


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_run_async_after_a_fork_and_at_exit():
    source = f"""
        import os, queue, warnings, exact8
        session, feed, calls = exact8.InferenceSession({DATA!r}), {{"x": [[1]], "w": [[2]]}}, queue.Queue()
        session.run_async(None, feed, lambda *call: calls.put(call), None)
        calls.get()
        warnings.simplefilter("ignore", DeprecationWarning)
        if not os.fork():
            session.run_async(None, feed, lambda *call: calls.put(call), "child")
            print(calls.get(timeout=60)[1], flush=True)
            os._exit(0)
        os.wait()
        session.run_async(None, feed, lambda outputs, *_: print(outputs[0].item()), None)
    """
    assert run_python(source).split() == ["child", "-1.0"]


def test_run_async_goes_on_after_the_main_thread_has_ended():
    source = f"""
        import threading, exact8
        session, feed = exact8.InferenceSession({DATA!r}), {{"x": [[1]], "w": [[2]]}}
        def count_down(outputs, left, error):
            print(left, error)
            if left:
                session.run_async(None, feed, count_down, left - 1)
        def serve():
            threading.main_thread().join()
            session.run_async(None, feed, count_down, 2)
        threading.Thread(target=serve).start()
    """
    assert run_python(source).split() == ["2", "1", "0"]


def test_many_background_runs_each_report_once_though_their_callbacks_exit(monkeypatch):
    session, reported = open_session(exact8), queue.Queue()
    monkeypatch.setattr(sys, "excepthook", lambda _, error, __: reported.put(error.code))
    for number in range(200):
        session.run_async(None, FEED, lambda _, mine, __: sys.exit(mine), number)
    assert sorted(reported.get(timeout=120) for _ in range(200)) == list(range(200))


@pytest.mark.parametrize("wrong", [{}, "quick", exact8.SessionOptions()])
def test_run_options_of_another_type_are_named(wrong):
    with pytest.raises(TypeError, match="run_options must be a RunOptions or None"):
        open_session(exact8).run(None, FEED, wrong)


def test_every_way_to_run_heeds_terminate():
    session, options, calls = open_session(exact8), exact8.RunOptions(terminate=True), queue.Queue()
    binding = bound(session)
    binding.bind_output("y")
    with pytest.raises(RuntimeError, match="terminate"):
        session.run_with_iobinding(binding, options)
    with pytest.raises(RuntimeError, match="terminate"):
        session.run_with_ort_values(None, {name: OrtValue(array) for name, array in FEED.items()}, options)
    session.run_async(None, FEED, lambda *call: calls.put(call), None, options)
    assert "terminate" in calls.get(timeout=120)[2]


@both
def test_run_config_entries(library):
    options = library.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    assert options.get_run_config_entry("memory.enable_memory_arena_shrinkage") == "cpu:0"
    with pytest.raises(RuntimeError, match="configuration"):
        options.get_run_config_entry("other")
    assert_same(open_session(library).run(None, FEED, options), [Y, Z])


def overridden(library, overrides):
    options = options_of(library)
    for way, label, size in overrides:
        getattr(options, f"add_free_dimension_override_by_{way}")(label, size)
    return library.InferenceSession(DATA, options)


def shapes(session):
    return [each.shape for each in session.get_inputs() + session.get_outputs()]


@pytest.mark.parametrize(
    "overrides",
    [
        [("name", "n", 2)],
        [("name", "n", 2), ("name", "n", 5), ("name", "unused", 1)],
        [("denotation", "data_feature", 3)],
        [("denotation", "DATA_FEATURE", 3), ("name", "m", 3), ("name", "n", 2)],
    ],
)
def test_free_dimension_overrides_show_and_hold(overrides):
    ours, theirs = (overridden(library, overrides) for library in (exact8, onnxruntime))
    other = {name: np.ones((4, 4), np.float32) for name in FEED}
    with pytest.raises(Exception, match="invalid dimensions"):
        theirs.run(None, other)
    for each in (ours, copy.copy(ours), pickle.loads(pickle.dumps(ours))):
        assert shapes(each) == shapes(theirs) != shapes(open_session(exact8))
        assert_same(each.run(None, FEED), [Y, Z])
        with pytest.raises(ModelError, match="must have shape"):
            each.run(None, other)


def test_overrides_that_cannot_hold_are_refused():
    conflicting = [("denotation", "DATA_FEATURE", 5), ("name", "m", 3)]
    with pytest.raises(Exception, match="Conflicting"):
        overridden(onnxruntime, conflicting)
    with pytest.raises(ModelError, match="axis 1 of input 'x' has size 3, but is overridden to 5"):
        overridden(exact8, conflicting)
    with pytest.raises(ModelError, match="too large"):
        overridden(exact8, [("name", "n", 2**62)])


@both
@pytest.mark.parametrize("from_file", [False, True])
def test_private_attributes(library, from_file, tmp_path):
    path = tmp_path / "m.onnx"
    path.write_bytes(DATA)
    session = library.InferenceSession(path if from_file else DATA, options_of(library), ["CPUExecutionProvider"])
    for each in [session] if library is onnxruntime else [pickle.loads(pickle.dumps(session)), session]:
        assert (each._model_path, each._model_bytes) == ((str(path), None) if from_file else (None, DATA))
        assert each._providers == each._fallback_providers == ["CPUExecutionProvider"]
        assert each._provider_options == {"CPUExecutionProvider": {}}
        assert each._sess_options.intra_op_num_threads == 2
        assert [port.name for port in each._inputs_meta + each._outputs_meta] == ["x", "w", "y", "z"]
        assert (each._overridable_initializers, each._model_meta.graph_name) == ([], "main")


@both
def test_fallback_keywords_and_profiling(library):
    session = library.InferenceSession(DATA, enable_fallback=0, disabled_optimizers=["A"], read_config_from_model=0)
    states = [session._enable_fallback]
    for switch in (session.enable_fallback, session.disable_fallback):
        switch()
        states.append(session._enable_fallback)
    assert states == [False, True, False]
    assert (session.end_profiling(), session.get_profiling_start_time_ns()) == ("", 0)


def test_an_unknown_keyword_only_warns():
    with pytest.warns(UserWarning, match="unknown keyword 'thread'") as caught:
        session = InferenceSession(DATA, thread=2)
    assert caught[0].filename == __file__
    assert_same(session.run(None, FEED), [Y, Z])


@both
def test_a_subclass_may_run_through_a_binding_and_set_private_names(library):
    class Binding(library.InferenceSession):
        def __init__(self):
            super().__init__(DATA)
            self._providers, self._model_path = ["mine"], "mine.onnx"

        def run(self, *_):
            binding = bound(self)
            binding.bind_output("y")
            self.run_with_iobinding(binding)
            return binding.copy_outputs_to_cpu()

    session = Binding()
    assert_same(session.run(), [Y])
    assert (session._providers, session._model_path) == (["mine"], "mine.onnx")

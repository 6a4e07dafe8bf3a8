"""The interpreter's calls against LiteRT's, and .tflite files in a session and in the commands."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from lite_cases import F32, I8, I32, Case, built, reference, run
from small_tflite import classifier

import exact8
from exact8.tflite import Interpreter

pytestmark = pytest.mark.filterwarnings("ignore:.*experimental_preserve_all_tensors")


@pytest.fixture
def numbers():
    random = np.random.default_rng(0)
    return lambda shape: random.integers(256, size=shape, dtype=np.uint8)


@pytest.fixture
def content(numbers):
    file, outputs = classifier(numbers)
    return file.content(outputs)


def test_details_and_every_tensor_are_literts_before_and_after_a_resize(content, numbers):
    ours, theirs = (
        make(model_content=content, experimental_preserve_all_tensors=True)
        for make in (Interpreter, lambda model_content, **options: reference(model_content, **options))
    )
    for batch in (1, 3, 2):
        images = numbers((batch, 12, 12, 3))
        for each in (ours, theirs):
            each.resize_tensor_input(0, [batch, 12, 12, 3], strict=True)
            run(each, images)
        np.testing.assert_equal(ours.get_input_details(), theirs.get_input_details())
        np.testing.assert_equal(ours.get_output_details(), theirs.get_output_details())
        for details, wanted in zip(ours.get_tensor_details(), theirs.get_tensor_details(), strict=False):
            np.testing.assert_equal(details, wanted)
            np.testing.assert_array_equal(
                ours.get_tensor(details["index"]), theirs.get_tensor(details["index"]), strict=True
            )


def test_inner_tensors_have_shapes_but_no_data_unless_preserved(content):
    interpreter = Interpreter(model_content=content)
    interpreter.resize_tensor_input(0, np.array([4, 20, 16, 3]))
    interpreter.allocate_tensors()
    assert interpreter.get_tensor_details()[1]["shape"].tolist() == [4, 20, 16, 3]
    with pytest.raises(ValueError, match="experimental_preserve_all_tensors"):
        interpreter.get_tensor(1)


def test_tensor_gives_the_arrays_themselves_and_the_other_calls_copy(content, numbers):
    interpreter, images = Interpreter(model_content=content), numbers((1, 12, 12, 3))
    expected, _ = run(reference(content), images)
    interpreter.allocate_tensors()
    image, scores = interpreter.tensor(0), interpreter.tensor(index := interpreter.get_output_details()[0]["index"])
    image()[...] = images
    interpreter.invoke()
    interpreter.get_tensor(index)[...] = 0
    np.testing.assert_array_equal(scores(), expected)
    interpreter.set_tensor(0, images)
    images[...] = 0
    assert image().any()
    with pytest.raises(ValueError, match="read-only"):
        interpreter.tensor(3)()[...] = 0


def test_a_signature_runner_resizes_by_itself(content, numbers):
    ours, theirs = Interpreter(model_content=content), reference(content)
    assert ours.get_signature_list() == theirs.get_signature_list()
    runners = [ours.get_signature_runner(), theirs.get_signature_runner("classify")]
    for shape in ((2, 12, 12, 3), (1, 9, 14, 3)):
        images = numbers(shape)
        np.testing.assert_equal(*(runner(pixels=images) for runner in runners))
        np.testing.assert_equal(*(runner.get_output_details() for runner in runners))
    with pytest.raises(ValueError, match="inputs are 'pixels', not 'image'"):
        runners[0](image=images)


@pytest.mark.parametrize("dtype", [F32, I8])
def test_a_state_carries_over_until_it_is_reset_but_not_in_a_session(dtype):
    model = built("UNIDIRECTIONAL_SEQUENCE_LSTM", dtype, 1)
    interpreter, session = Interpreter(model_content=model.content()), exact8.InferenceSession(model.content())
    (first,), (second,) = run(interpreter, *model.values), run(interpreter, *model.values)
    assert not np.array_equal(first, second)
    interpreter.reset_all_variables()
    for (result,) in (run(interpreter, *model.values), *(session.run(None, {"t0": model.values[0]}) for _ in range(2))):
        np.testing.assert_array_equal(result, first)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda each: each.set_tensor(0, np.zeros((1, 12, 12, 3), F32)),
            ValueError,
            "is uint8 of shape .*, not float32",
        ),
        (lambda each: each.set_tensor(0, np.zeros((12, 12, 3), np.uint8)), ValueError, "not uint8 of shape"),
        (lambda each: each.set_tensor(3, 0), ValueError, "neither an input nor a variable"),
        (lambda each: each.get_tensor(-1), ValueError, "index must be from 0"),
        (lambda each: each.get_tensor(0, 1), ValueError, "subgraph_index"),
        (lambda each: each.resize_tensor_input(1, [1]), ValueError, "is not an input"),
        (lambda each: each.resize_tensor_input(0, [-1, 12, 12, 3]), ValueError, "is no shape"),
        (lambda each: each.resize_tensor_input(0, [1, 8, 8, 3], strict=True), RuntimeError, "has the signature"),
        (lambda each: (each.resize_tensor_input(0, [2, 12, 12, 3]), each.invoke()), RuntimeError, "allocate_tensors"),
        (lambda each: (each.resize_tensor_input(0, [1, 12, 12, 4]), each.allocate_tensors()), ValueError, "do not fit"),
        (lambda each: (each.resize_tensor_input(0, [1, 8, 8, 4]), each.allocate_tensors()), RuntimeError, "do not fit"),
        (lambda each: (each.resize_tensor_input(0, [2**31] * 4), each.allocate_tensors()), ValueError, "memory|large"),
        (lambda each: each.get_signature_runner("other"), ValueError, "one of 'classify'"),
        (pickle.dumps, TypeError, "cannot be pickled"),
        (lambda _: Interpreter(), ValueError, "either model_path or model_content"),
        (lambda _: Interpreter(model_content="a path"), TypeError, "must be bytes"),
        (lambda _: Interpreter(model_content=b"\x08\x09"), ValueError, "not a .tflite"),
        (lambda _: Interpreter(model_content=b"", arithmetic="fast"), ValueError, "arithmetic must be"),
        (lambda _: Interpreter(model_content=b"", experimental_delegates=[1]), ValueError, "delegates"),
    ],
)
def test_a_bad_call_is_refused_and_does_no_harm(content, numbers, call, error, message):
    interpreter, images = Interpreter(model_content=content), numbers((1, 12, 12, 3))
    expected = run(interpreter, images)
    with pytest.raises(error, match=message):
        call(interpreter)
    interpreter.resize_tensor_input(0, images.shape)
    np.testing.assert_equal(run(interpreter, images), expected)


def test_open_sizes_may_stand_at_1_until_they_are_resized():
    c = Case(I8, 1)
    x = c.input(I8, [1, 1, 1, 3], 0.05, 0, signature=[-1, -1, -1, 3])
    weights, bias, y = c.parameters(x, [8, 3, 3, 3])
    c.op("CONV_2D", [x, weights, bias], y, padding=1, stride_h=1, stride_w=1)
    ours, theirs, images = Interpreter(model_content=c.content()), reference(c.content()), c.numbers([2, 9, 7, 3])
    ours.allocate_tensors()
    with pytest.raises(RuntimeError, match="window does not fit"):
        ours.invoke()
    for each in (ours, theirs):
        each.resize_tensor_input(x, images.shape)
        each.resize_tensor_input(y, [2, 7, 5, 8])
    np.testing.assert_equal(run(ours, images), run(theirs, images))


def test_zeros_need_not_be_valid_inputs():
    c = Case(F32, 0)
    ids = c.op("SUB", [c.input(I32, [6]), I32(100)], c.tensor(I32, [6]), fused_activation_function=0)
    rows = c.op("GATHER", [c.numbers([9]), ids], c.y(), axis=0)
    c.op("RESHAPE", [rows, c.input(I32, [2])], c.y())
    ours, inputs = Interpreter(model_content=c.content()), [np.arange(100, 106, dtype=I32), I32([3, 2])]
    np.testing.assert_equal(run(ours, *inputs), run(reference(c.content()), *inputs))
    for each in (ours, reference(c.content())):
        with pytest.raises(RuntimeError):
            run(each, inputs[0] - 1, inputs[1])


def test_every_tensor_of_an_lstm_can_be_read():
    model = built("UNIDIRECTIONAL_SEQUENCE_LSTM", I8, 1)
    interpreter = Interpreter(model_content=model.content(), experimental_preserve_all_tensors=True)
    run(interpreter, *model.values)
    for details in interpreter.get_tensor_details():
        assert interpreter.get_tensor(details["index"]).shape == tuple(details["shape"])


def test_a_session_has_an_open_batch_and_can_be_pickled(content, numbers):
    session, images = pickle.loads(pickle.dumps(exact8.InferenceSession(content))), numbers((7, 12, 12, 3))
    assert [(port.name, port.type, port.shape) for port in session.get_inputs()] == [
        ("image", "tensor(uint8)", ["batch", 12, 12, 3])
    ]
    expected = reference(content).get_signature_runner()(pixels=images)
    np.testing.assert_equal(session.run(None, {"image": images}), [expected["scores"], expected["logits"]])
    assert {step.kind for step in session.explain({"image": images}) if "conv" in step.kernel} == {"int8"}


def test_float16_weights():
    c = Case(F32, 0)
    weights = c.op("DEQUANTIZE", [c.numbers([9, 20], np.float16)], c.tensor(F32, [9, 20]))
    c.op("FULLY_CONNECTED", [c.x([3, 20]), weights, None], c.y(), fused_activation_function=1)
    results = [run(each, *c.values)[0] for each in (Interpreter(model_content=c.content()), reference(c.content()))]
    np.testing.assert_allclose(*results, atol=1e-4)


def test_the_commands_take_the_file(content, numbers, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.tflite").write_bytes(content)
    np.save("x.npy", images := numbers((1, 12, 12, 3)))
    command("run m.tflite x.npy -o y.npz")
    with np.load("y.npz") as saved:
        np.testing.assert_equal(list(saved.values()), run(reference(content), images))
    assert command("info m.tflite --json")["inputs"][0]["shape"] == ["batch", 12, 12, 3]
    assert "depthwise" in command("explain m.tflite")
    assert "portable" in command("verify m.tflite x.npy")
    engines = command("bench m.tflite --size batch=2 --seconds 0.05 --json")["engines"]
    assert list(engines) == ["exact8", "LiteRT, default", "LiteRT, reference"]
    assert [each["max_abs"] for each in engines["LiteRT, reference"]["differences"]] == [0, 0]
    assert "TFLite model, not an ONNX" in command("quantize m.tflite -o q.onnx", fails=True)

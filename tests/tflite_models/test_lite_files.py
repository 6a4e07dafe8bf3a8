"""What the reader takes, and what it refuses."""

import contextlib
import sys

import numpy as np
import pytest
from lite_cases import CASES, F32, I8, Case, built, reference, run
from small_tflite import seeded_classifier

import exact8
from exact8.plan import binding, memory
from exact8.tflite import Interpreter


def test_buffers_after_the_flatbuffer_and_a_mapped_file(tmp_path):
    (file, outputs), images = seeded_classifier(), np.full((1, 12, 12, 3), 77, np.uint8)
    (path := tmp_path / "model").write_bytes(content := file.content(outputs, appends_buffers=True))
    expected = run(reference(content), images)
    np.testing.assert_equal(run(Interpreter(path), images), expected)
    np.testing.assert_equal(exact8.InferenceSession(path, memory_map=True).run(None, {"image": images}), expected)
    with pytest.raises(exact8.ModelError, match="damaged or cut short"):
        Interpreter(model_content=content[:-40])


def test_one_error_names_all_that_is_missing():
    c = Case(F32, 0)
    x = c.x([4])
    for code in ("FlexErf", "edgetpu-custom-op", "Mine\x1b", "SVDF", "SVDF"):
        x = c.op(code, [x], c.y())
    c.op("ADD", [wide := c.tensor(np.int16, [4], 0.1), wide], c.tensor(np.int16, [4], 0.1))
    c.op("FULLY_CONNECTED", [x, c.tensor("int4", [4, 4])], c.tensor(np.complex64))
    with pytest.raises(exact8.ModelError) as refusal:
        Interpreter(model_content=c.content())
    for part in (
        "Flex operator 'FlexErf'",
        "Edge TPU",
        r"'custom Mine\x1b'",
        "'SVDF' is not supported (2",
        "ADD is not supported for int16",
        "for int4",
        "complex64",
    ):
        assert part in str(refusal.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file.operators[1][1].append(999), "refers to tensor 999"),
        (lambda file: file.operators.reverse(), "before it has a value"),
        (lambda file: file.operators.append(file.operators[0]), "given a value twice"),
        (lambda file: file.tensors[3].update(shape=(24, 3, 3, 4)), "bytes, where its shape needs"),
        (lambda file: file.tensors[2].update(quantization=None), "with 0 scale"),
        (lambda file: file.tensors[2]["quantization"][0].fill(0), "not positive"),
        (lambda file: file.tensors[2]["quantization"][1].fill(200), "no int8"),
        (lambda file: file.operators[1][-1].update(stride_w=0), "strides"),
        (lambda file: file.tensors[2].update(dtype=F32), "float32"),
    ],
)
def test_a_fault_is_named_at_load(change, message):
    file, outputs = seeded_classifier()
    change(file)
    for load in (exact8.InferenceSession, lambda content: Interpreter(model_content=content)):
        with pytest.raises(exact8.ModelError, match=message):
            load(file.content(outputs))


def test_a_web_page_with_the_suffix_is_called_no_tflite_model(tmp_path):
    (path := tmp_path / "model.TFLITE").write_text("<!DOCTYPE html>")
    with pytest.raises(exact8.ModelError, match=r"not a TFLite model.*DOCTYPE"):
        exact8.InferenceSession(path)


def test_the_extra_is_named(monkeypatch):
    content = seeded_classifier()[0].content()
    monkeypatch.setitem(sys.modules, "tflite", None)
    with pytest.raises(ValueError, match="`tflite` extra"):
        exact8.InferenceSession(content)


@pytest.mark.parametrize("first", range(0, 2000, 250))
def test_a_mutated_file_runs_or_is_refused(first, monkeypatch):
    for module in (memory, binding):  # A valid model of many gigabytes would only be slow.
        monkeypatch.setattr(module, "MAX_BYTES", 1 << 24)
    names = [*CASES, *["classifier"] * 20]
    for seed in range(first, first + 250):
        random, name = np.random.default_rng(seed), names[seed % len(names)]
        model = (
            seeded_classifier()[0]
            if name == "classifier"
            else built(name, I8 if I8 in CASES[name][1] else CASES[name][1][0], 1)
        )
        data = np.frombuffer(model.content(), np.uint8).copy()
        words = data[: len(data) // 4 * 4].view(np.int32)
        small = np.flatnonzero(np.abs(words.astype(np.int64)) < 1 << 12)  # Offsets, lengths, sizes and indices.
        for _ in range(random.integers(1, 4)):
            if random.random() < 0.4:
                data[4 * random.choice(small) + random.integers(4)] ^= 1 << random.integers(8)
            elif random.random() < 0.3:
                data[random.integers(len(data))] = random.integers(256)
            else:
                words[random.choice(small)] = random.choice([0, 1, 2, 3, 5, -1, -2, 255, 1 << 16, 2**31 - 1, -(2**31)])
        with contextlib.suppress(exact8.ModelError):
            interpreter = Interpreter(
                model_content=data[: len(data) - seed % 50 // 49 * seed % len(data)].tobytes(), num_threads=1
            )
            interpreter.allocate_tensors()
            interpreter.invoke()

"""RNN, GRU, LSTM and DynamicQuantizeLSTM against ONNX Runtime."""

import numpy as np
import pytest
from text_models import Model, codes, floats

from exact8 import InferenceSession, ModelError
from exact8.kernels import base

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4, "ms.DynamicQuantizeLSTM": 4}
ACTIVATIONS = {
    "Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Softplus": 0, "LeakyRelu": 1, "Elu": 1, "ThresholdedRelu": 1,
    "HardSigmoid": 2, "Affine": 2, "ScaledTanh": 2,
}  # fmt: skip


def layer(op, rng, times=5, batch=3, inputs=7, hidden=10, direction="forward", given="", live="x", **attributes):
    """`given` names the optional inputs that it has."""
    directions, width, is_lstm = 1 + (direction == "bidirectional"), GATES[op] * hidden, GATES[op] == 4
    optional = {
        "b": floats(rng, directions, 2 * width) / 2,
        "lengths": rng.integers(0, times + 1, batch, np.int32),
        "h": floats(rng, directions, batch, hidden),
    }
    if is_lstm:
        optional |= {"c": floats(rng, directions, batch, hidden), "p": floats(rng, directions, 3 * hidden) / 2}
    tensors = {"x": floats(rng, times, batch, inputs)} | {k: v for k, v in optional.items() if k in given.split()}
    names = ["x", "w", "r", *(name if name in tensors else '""' for name in optional)]
    for name, depth in (("w", inputs), ("r", hidden)):
        if op.startswith("ms."):
            dtype, shape = attributes.get("_dtype", np.uint8), (directions, *[width] * attributes.get("_per_column", 0))
            tensors[name] = (
                codes(rng, np.int8, directions, depth, width) + np.int32(128 * (dtype == np.uint8))
            ).astype(dtype)
            tensors[f"{name}_scale"] = rng.uniform(0.5, 1, shape).astype(np.float32) / np.float32(128 * depth**0.5)
            tensors[f"{name}_zero"] = np.full(shape, -3 if dtype == np.int8 else 125, dtype)
            names += [f"{name}_scale", f"{name}_zero"]
        else:
            tensors[name] = floats(rng, directions, width, depth) / np.float32(depth**0.5)
    settings = {"hidden_size": hidden, "direction": direction} | {k: v for k, v in attributes.items() if k[0] != "_"}
    listed = ", ".join(f"{name} = {value!r}".replace("'", '"') for name, value in settings.items())
    outputs = ["y", "last_h", *["last_c"] * is_lstm]
    live = " ".join(name for name in tensors if live == "all" or name in live.split())
    return Model(f"{', '.join(outputs)} = {op}<{listed}>({', '.join(names)})", live, " ".join(outputs), **tensors)


def assert_matches(model, tolerance=2e-5):
    for ours, theirs in zip(model.ours(), model.theirs(), strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)


def random_case(rng):
    sizes = {name: int(rng.choice(options)) for name, options in (
        ("times", [1, 2, 9]), ("batch", [1, 2, 7]), ("inputs", [1, 5, 33]), ("hidden", [1, 3, 16, 37]),
    )}  # fmt: skip
    given = " ".join(name for name in ("b", "lengths", "h", "c", "p") if rng.random() < 0.6)
    direction, live = rng.choice(["forward", "reverse", "bidirectional"]), rng.choice(["x", "x lengths h c", "all"])
    return sizes | {"given": given, "direction": str(direction), "live": str(live)}


@pytest.mark.parametrize("seed", range(14))
@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])
def test_float_layers(op, seed):
    rng = np.random.default_rng(seed)
    flag = {"GRU": {"linear_before_reset": seed % 2}, "LSTM": {"input_forget": int(seed % 3 == 0)}}.get(op, {})
    assert_matches(layer(op, rng, **random_case(rng), **flag, **({"clip": 0.7} if seed % 4 == 1 else {})))


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("op", ["GRU", "LSTM"])
def test_each_direction_has_its_own_activations(op, name):
    parameters = dict(list({"activation_alpha": [0.3], "activation_beta": [0.6]}.items())[: ACTIVATIONS[name]])
    rest = ["Tanh"] * (op == "LSTM")
    names = ["Sigmoid", "Tanh", *rest, "Sigmoid", name, *rest]
    rng = np.random.default_rng(0)
    assert_matches(layer(op, rng, direction="bidirectional", given="b h", activations=names, **parameters))


@pytest.mark.parametrize("seed", range(12))
def test_the_quantized_lstm(seed):
    """A last bit can move a code of the state by one, which is worth 1/255 of its range times a weight."""
    rng = np.random.default_rng(seed)
    case = random_case(rng)
    if "lengths" in case["given"]:  # ONNX Runtime finds its ranges in other rows of a ragged batch.
        case["given"] = case["given"].replace("lengths", "")
    model, signed = (
        layer("ms.DynamicQuantizeLSTM", np.random.default_rng(seed), **case, _dtype=dtype, _per_column=seed % 2)
        for dtype in (np.uint8, np.int8)
    )
    signed.check(*model.ours(), peer=False)  # Without VNNI, ONNX Runtime saturates on these even in its exact mode.
    assert_matches(model, 4e-3)
    assert np.median(np.abs(model.ours()[0] - model.theirs()[0])) < 1e-6


def test_the_quantized_lstm_on_a_ragged_batch():
    rng = np.random.default_rng(1)
    assert_matches(layer("ms.DynamicQuantizeLSTM", rng, 9, 6, direction="bidirectional", given="b lengths"), 0.02)


@pytest.mark.parametrize("op", GATES)
def test_one_plan_serves_all_sizes_in_one_native_call(op):
    rng = np.random.default_rng(2)
    model = layer(op, rng, direction="bidirectional", given="b")
    for times, batch in ((1, 1), (40, 1), (3, 150), (0, 2), (2, 0)):
        model.feeds["x"] = floats(rng, times, batch, 7)
        y, last, *_ = model.ours()
        assert (y.shape, last.shape) == ((times, 2, batch, 10), (2, batch, 10))
        if y.size:
            assert_matches(model, 4e-3 if op.startswith("ms.") else 2e-5)
            steps = model.session.explain(model.feeds)
            assert sum(step.kernel.startswith("recurrence") for step in steps) == 1
            assert not any(step.remarks or step.kind == "numpy" for step in steps)


@pytest.mark.parametrize("op", GATES)
def test_threads_change_no_bit(op, isa, monkeypatch):
    monkeypatch.setattr(base, "_MIN_TASK_CYCLES", 1)
    model = layer(op, np.random.default_rng(3), 6, 5, 20, 48, "bidirectional", "b lengths h c p")
    results = [InferenceSession(model.data, threads=threads).run(None, model.feeds) for threads in (1, 2, 5)]
    assert len({b"".join(output.tobytes() for output in outputs) for outputs in results}) == 1


def test_a_sequence_does_not_depend_on_its_batch_or_its_padding():
    rng = np.random.default_rng(4)
    model = layer("LSTM", rng, 8, 4, direction="bidirectional", given="b lengths", live="x lengths")
    x, lengths = model.feeds["x"], np.int32([8, 3, 1, 5])
    for row, length in enumerate(lengths):
        x[length:, row] = np.nan
    together = model.ours(lengths=lengths)[0]
    for row, length in enumerate(lengths):
        alone = model.ours(x=x[:length, row : row + 1], lengths=lengths[row : row + 1])[0]
        np.testing.assert_array_equal(together[:length, :, row], alone[:, :, 0])
        assert not together[length:, :, row].any()


@pytest.mark.parametrize("length", [-1, 6])
def test_a_length_outside_the_input(length):
    model = layer("GRU", np.random.default_rng(0), given="lengths", live="x lengths")
    with pytest.raises(ModelError, match=r"\(GRU\): sequence_lens must be from 0 to the length of X"):
        model.ours(lengths=np.int32([1, length, 2]))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"direction": "up"}, "direction is 'up', and must be one of"),
        ({"activations": ["Sigmoid", "Tanh"]}, "it has 2 activations, and must have 3"),
        ({"activations": ["Sigmoid", "Tanh", "Mish"]}, "the activation 'Mish' is not supported"),
        ({"clip": -1.0}, "clip is -1.0"),
    ],
)
def test_bad_attributes_are_refused_at_load(attributes, message):
    with pytest.raises(ModelError, match=message):
        layer("LSTM", np.random.default_rng(0), **attributes)


def test_weights_that_do_not_fit():
    with pytest.raises(ModelError, match=r"W has shape \(1, 40, 7\), and must have \(1, 44, 7\)"):
        layer("LSTM", np.random.default_rng(0), hidden_size=11).ours()

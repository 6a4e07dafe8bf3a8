"""Each operator against LiteRT's reference kernels, and with the option against TFLite Micro's."""

import numpy as np
import pytest
from flatbuffers import flexbuffers
from lite_cases import CASES, F32, I8, U8, Case, built, near_ties, reference, run, short_fraction

from exact8.tflite import Interpreter
from exact8.tflite.operators.table import SUPPORT

SEEDS = range(12)
TYPED = [pytest.param(name, dtype, id=f"{name}-{np.dtype(dtype)}") for name in CASES for dtype in CASES[name][1]]
IN_FIXED_POINT = "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED ADD MUL MEAN SOFTMAX TANH UNIDIRECTIONAL_SEQUENCE_LSTM"
RESCALING = "CONV_2D FULLY_CONNECTED BATCH_MATMUL ADD MUL PRELU RELU RELU6 LEAKY_RELU ABS QUANTIZE MEAN SUM"
NOT_IN_MICRO = "RELU_N1_TO_1 RELU_0_TO_1 GELU EXP LOG TILE TOPK_V2 SELECT STRIDED_SLICE SPACE_TO_BATCH_ND"
"""It lacks the first ones. The next it refuses in these forms, and the last it pads with no defined value."""


def assert_same(results, expected, seed):
    for result, wanted in zip(results, expected, strict=True):
        if wanted.dtype == F32:
            np.testing.assert_allclose(
                result, wanted, 1e-5, 1e-5 * np.abs(wanted).max(initial=0), err_msg=f"seed {seed}", strict=True
            )
        else:
            np.testing.assert_array_equal(result, wanted, f"seed {seed}", strict=True)


def check(model, seed):
    """Twice, since a state carries over."""
    ours, theirs = Interpreter(model_content=model.content(), num_threads=1 + seed % 2), reference(model.content())
    for _ in range(2):
        assert_same(run(ours, *model.values), run(theirs, *model.values), seed)


def checked_against_micro(model, seed):
    """False if it lacks this form of an operator."""
    micro = pytest.importorskip("tflite_micro.python.tflite_micro.runtime", reason="it has wheels only for Linux")
    for at, result in zip(model.operators[-1][2], run(reference(model.content()), *model.values), strict=True):
        model.tensors[at]["shape"] = result.shape  # It computes no shapes.
    try:
        theirs = micro.Interpreter.from_bytes(model.content(), arena_size=1 << 22)
        for index, value in enumerate(model.values):
            theirs.set_input(value, index)
        theirs.invoke()
    except RuntimeError:
        return False
    results = run(Interpreter(model_content=model.content(), arithmetic="micro"), *model.values)
    assert_same(results, [theirs.get_output(index) for index in range(len(results))], seed)
    return True


def test_every_operator_has_a_case():
    assert {name.partition("/")[0] for name in CASES} | {"custom TFLite_Detection_PostProcess"} == set(SUPPORT)


@pytest.mark.parametrize(("name", "dtype"), TYPED)
def test_the_reference_kernels_bits(name, dtype):
    for seed in SEEDS if np.dtype(dtype).itemsize == 1 or "/" in name else SEEDS[:4]:
        check(built(name, dtype, seed), seed)


@pytest.mark.parametrize("name", IN_FIXED_POINT.split())
def test_on_every_back_end(isa, name):
    for seed in (20, 21):
        check(built(name, I8, seed), seed)


@pytest.mark.parametrize("name", [name for name in CASES if I8 in CASES[name][1] and name not in NOT_IN_MICRO.split()])
def test_the_option_gives_micros_bits(name):
    assert sum(checked_against_micro(built(name, I8, seed), seed) for seed in SEEDS) >= 2


@pytest.mark.parametrize("name", RESCALING.split())
def test_multipliers_are_derived_in_the_peers_precision(name):
    for seed in range(30):
        check(near_ties(name, I8, seed), seed)
    assert sum(checked_against_micro(near_ties(name, I8, seed), seed) for seed in range(30)) >= 20


def test_an_lstms_gates_have_the_peers_multipliers():
    for seed in (1, 2, 4):
        c = Case(I8, seed)
        c.sizes = lambda _, high: [high, high] if high > 4 else [30, 8]
        CASES["UNIDIRECTIONAL_SEQUENCE_LSTM"][0](c)
        scales = [c.tensors[at]["quantization"][0] for at in c.operators[0][1][:19] if at >= 0]
        for gate, weights in enumerate(scales[1:9]):
            of_operand = float(scales[0 if gate < 4 else -1][0])
            weights[:] = short_fraction(c, weights[0] * of_operand) / of_operand
        check(c, seed)
        assert checked_against_micro(c, seed)


def test_hard_swish_has_the_peers_multipliers():
    """They have 16 bits. These lie halfway between two, and the last output is too coarse for its shift."""
    for seed in range(40):
        c = Case(I8, 1 + 3 * seed)
        scale, ratio = c.scale(0.05), (c.size(1 << 14, 1 << 15) + 0.5) / (1 << 16 if seed < 39 else 1 << 24)
        c.op("HARD_SWISH", [c.x([3000], (scale, 0))], c.y((F32(float(scale) / ratio), -120)))
        check(c, seed)
        assert checked_against_micro(c, seed)


@pytest.mark.parametrize("dtype", [I8, U8])
@pytest.mark.parametrize("code", ["ADD", "SUB", "MUL"])
def test_every_pair_of_codes(code, dtype):
    codes = np.arange(256).astype(dtype)
    for seed in range(30):
        c = Case(dtype, seed)
        operands = [c.x([256, 256]), c.x([256, 256])]
        c.values = list(np.meshgrid(codes, codes))
        c.op(code, operands, c.y(c.quantization(c.pick(0.08, 0.08, 0.3, 0.002, 9))), **c.activation())
        check(c, seed)


@pytest.mark.parametrize("dtype", [I8, U8])
def test_a_residual_block_on_every_back_end(isa, dtype):
    """Its sum is an output stage, whose other operand is the input or a second layer."""

    def convolved(c, x, channels, taps):
        weights, bias, y = c.parameters(x, [channels, taps, taps, channels])
        return c.op("CONV_2D", [x, weights, bias], y, stride_h=1, stride_w=1, **c.activation())

    for seed, channels in enumerate((16, 40, 8)):
        c = Case(dtype, seed)
        x = c.x([2, 7, 9, channels])
        operands = [convolved(c, x, channels, 3), convolved(c, x, channels, 1) if seed % 2 else x]
        scale = max(c.tensors[each]["quantization"][0] for each in operands)
        c.op("ADD", operands, c.y(c.quantization(scale)), **c.activation())
        check(c, seed)


def test_a_hybrid_product_with_two_batch_axes_is_close_to_the_float_one():
    c = Case(F32, 0)
    weights = c.numbers([20, 9], I8)
    c.op("BATCH_MATMUL", [c.x([2, 3, 5, 20]), c.constant(weights, 0.01)], c.y(), asymmetric_quantize_inputs=True)
    (result,) = run(Interpreter(model_content=c.content()), *c.values)
    np.testing.assert_allclose(result, c.values[0] @ weights / 100, atol=0.15)


@pytest.mark.parametrize("dtype", [F32, U8])
@pytest.mark.parametrize("seed", range(8))
def test_detection(dtype, seed):
    c, is_regular = Case(dtype, seed), seed % 2
    options = {
        "max_detections": 12, "max_classes_per_detection": 1, "detections_per_class": 5, "num_classes": 4,
        "use_regular_nms": bool(is_regular), "nms_score_threshold": c.pick(0.1, 0.9), "nms_iou_threshold": 0.4,
        "y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0,
    }  # fmt: skip
    unit, anchors = (1 / 256, 0) * c.is_codes, c.numbers([60, 4], low=40 if c.is_codes else 0.5)
    inputs = [c.x([1, 60, 4]), c.x([1, 60, c.pick(4, 5)], unit), c.constant(anchors, *unit)]
    c.op("TFLite_Detection_PostProcess", inputs, [c.y((), F32) for _ in range(4)], custom=flexbuffers.Dumps(options))
    *ours, count = run(Interpreter(model_content=c.content()), *c.values)
    *theirs, wanted = run(reference(c.content()), *c.values)
    assert count == wanted > 0
    for result, expected in zip(ours, theirs, strict=True):
        assert result.shape == expected.shape
        np.testing.assert_array_equal(result[:, : int(count[0])], expected[:, : int(count[0])])

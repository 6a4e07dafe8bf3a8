"""Bad input is refused by name, and `validate` refuses just what `configure` does."""

import itertools

import numpy as np
import pytest

import exact8
from exact8 import Quantization, TensorInfo

from .cases import EXAMPLES, Case, example

BAD_QUANTS = [
    *(Quantization(scale) for scale in (0, -1, np.nan, np.inf, 1e39, 1e-46, "1", None, 1j, [1, 2], [[1], [1, 2]])),
    *(Quantization(1, zero_point) for zero_point in (256, -129, 0.5, None, True, 2**70, [0, 1])),
    *(Quantization(axis=axis) for axis in (4, -5, 1.0)),
    Quantization(np.longdouble(1e308) * 10 if np.finfo(np.longdouble).max > np.finfo(float).max else np.inf),
    0.5,
]
BAD_OPTIONS = {
    "out_dtype": [np.int16, np.float64, "nonsense", 3],
    "relu": [1, "yes", None],
    "clamp": [6, (1, 0), (np.nan, 1), (0, 1, 2), ("0", "6"), (np.inf, None), (0, 10**400)],
    "rounding": ["up", None],
    "transpose_a": [1],
    "transpose_b": ["no"],
    "strides": [0, -1, 1.0, (1, 1, 1), True, 2**24 + 1],
    "dilations": [0, (1,), None],
    "padding": ["FULL", -1, (1, 2, 3), ((1, 2), (3,)), 0.5, None, 2**63],
    "groups": [0, 2, 1.0, None],
    "presum_dtype": [np.int32],
    "weight_scale": [0, np.nan, -1, [1, 2], "1", None],
    "weights_transposed": [1],
    **dict.fromkeys(["a_quant", "b_quant", "x_quant", "weight_quant", "out_quant"], BAD_QUANTS),
    **dict.fromkeys(["summand_quant", "presum_quant"], BAD_QUANTS),
}


def changed(case, **changes):
    operands = {name: changes.pop(name, array) for name, array in case.operands.items()}
    return Case(case.function, operands, case.options | changes)


def assert_refused(case, naming):
    verdict = case.operator.validate(**case.operands)
    assert not verdict, case.options
    for attempt in (case.configure, case.call):
        with pytest.raises((TypeError, ValueError), match=rf"\b{naming}\b") as caught:
            attempt()
        assert (caught.type, str(caught.value)) == (type(verdict.error), verdict.reason)


@pytest.mark.parametrize("name", EXAMPLES)
def test_bad_options(name):
    case = example(name)
    for option in vars(case.operator):
        for value in BAD_OPTIONS[option]:
            assert_refused(changed(case, **{option: value}), option)


@pytest.mark.parametrize("name", EXAMPLES)
def test_bad_operands(name):
    case = example(name)
    for operand, array in case.operands.items():
        for value in (array.astype(np.int64), array.astype(bool), array.astype(object), "text", [[1], [1, 2]]):
            assert_refused(changed(case, **{operand: value}), operand)


@pytest.mark.parametrize(
    ("name", "changes", "naming"),
    [
        ("matmul", {"a": np.zeros((), "u1")}, "a"),
        ("matmul", {"b": np.zeros((67, 77), "i1")}, "b"),
        ("matmul", {"a": np.zeros(68, "u1"), "transpose_a": True}, "a"),
        ("matmul", {"bias": np.zeros((1, 77), "f4")}, "bias"),
        ("matmul", {"bias": np.full(77, np.nan)}, "bias"),
        ("matmul", {"bias": np.full(77, 1e308)}, "bias"),
        ("matmul", {"bias": np.full(77, 1e308), "out_quant": None}, "bias"),
        ("matmul", {"b_quant": Quantization(np.ones(68), axis=0)}, "b_quant"),
        ("matmul", {"out_quant": None, "out_dtype": np.int8}, "out_quant"),
        ("matmul", {"out_dtype": np.float32}, "out_quant"),
        ("matmul", {"out_quant": Quantization(1e-44)}, "out_quant"),
        ("batched", {"a": np.zeros((2, 7, 68), "u1")}, "a"),
        ("conv2d", {"x": np.zeros((7, 3, 21), "u1")}, "x"),
        ("conv2d", {"x_quant": Quantization(np.ones(21))}, "x_quant"),
        ("conv2d", {"weights": np.zeros((0, 3, 21, 21), "i1")}, "weights"),
        ("conv2d", {"weights": np.zeros((3, 3, 7, 20), "i1"), "groups": 3}, "groups"),
        ("conv2d", {"padding": "VALID", "dilations": 2}, "weights"),
        ("conv2d", {"padding": 2**24}, "result"),
        ("conv2d", {"summand": None}, "summand"),
        ("conv2d", {"summand": np.zeros(21, "i1")}, "summand"),
        ("conv2d", {"summand_quant": None}, "summand_quant"),
        ("conv2d", {"summand_quant": Quantization(1e6), "out_quant": None}, "summand"),
        ("conv2d", {"presum_quant": Quantization(), "out_quant": None}, "presum_quant"),
        ("multiply", {"b": np.zeros((2, 77), "i1")}, "b"),
        ("multiply", {"a": np.broadcast_to(np.uint8(0), (2**41, 1, 1))}, "a"),
        ("add", {"out_quant": None}, "out_quant"),
        ("quantize", {"x": np.float32(1), "out_quant": Quantization(axis=0)}, "out_quant.axis must be None"),
        ("quantize", {"out_dtype": None}, "out_dtype is not a dtype"),
        ("requantize", {"out_quant": None}, "out_quant"),
        ("requantize", {"x_quant": Quantization(1, 1)}, "x_quant"),
        ("quantize_symmetric", {"x": np.zeros((2, 2, 2), "f4")}, "x"),
        ("hybrid_fully_connected", {"x": np.zeros((2, 67), "f4")}, "x"),
        ("hybrid_fully_connected", {"bias": np.zeros(77, "f2")}, "bias"),
    ],
)
def test_arguments_that_do_not_go_together(name, changes, naming):
    assert_refused(changed(example(name), **changes), naming)


@pytest.mark.parametrize("name", EXAMPLES)
def test_shapes_and_dtypes_alone_decide(name):
    """Each operand in turn gets other sizes, ranks and dtypes. What is accepted must also be right."""
    case, verdicts = example(name), set()
    for operand, array in case.operands.items():
        axes = itertools.product(range(array.ndim), (0, 1, 2))
        variants = [array.take(range(size), axis, mode="wrap") for axis, size in axes] + [array[0, ...], array[None]]
        for variant in variants + [np.ones(array.shape, dtype) for dtype in ("u1", "i1", "i4", "f2", "i8")]:
            trial = changed(case, **{operand: variant})
            infos = trial.with_operands(lambda array: TensorInfo(array.shape, array.dtype)).operands
            verdict = trial.operator.validate(**infos)
            verdicts.add(bool(verdict))
            if verdict:
                trial.check()
            else:
                with pytest.raises(type(verdict.error)) as caught:
                    trial.configure()
                assert str(caught.value) == verdict.reason
    assert verdicts == {False, True}


@pytest.mark.parametrize(("a", "a_zero", "b", "b_zero"), [(255, 0, -128, 0), (-128, 0, -128, 0), (0, 255, 127, -128)])
def test_the_longest_sum(isa, a, a_zero, b, b_zero):
    most = (2**31 - 1) // abs((a - a_zero) * (b - b_zero))
    a_quant, b_quant = Quantization(1, a_zero), Quantization(1, b_zero)

    def cases(depth):
        left, right = np.full((2, depth), a, "i1" if a < 0 else "u1"), np.full((depth, 2), b, "i1")
        yield Case("matmul", {"a": left, "b": right}, {"a_quant": a_quant, "b_quant": b_quant})
        operands = {"x": left[None, None], "weights": right[None, None]}
        yield Case("conv2d", operands, {"x_quant": a_quant, "weight_quant": b_quant})
        if a < 0:
            yield Case("hybrid_fully_connected", {"x": left.astype("f4"), "weights": right.T}, {"weight_scale": 1})

    for longest, too_long in zip(cases(most), cases(most + 1), strict=True):
        longest.check()
        assert_refused(too_long, "overflow")


def test_the_largest_bias(isa):
    operands, room = {"a": np.full((1, 4), -128, "i1"), "b": np.full((4, 1), -128, "i1")}, 2**31 - 1 - 4 * 128 * 128
    assert exact8.matmul(**operands, bias=np.array([room], "i4")).item() == 2**31 - 1
    past = Case("matmul", operands | {"bias": np.array([room + 1], "i4")}, {})
    assert_refused(past, "bias")
    assert changed(past, out_dtype=np.float32).call().item() == 2**31
    assert changed(past, out_quant=Quantization(2**24)).call().item() == 128


@pytest.mark.parametrize(
    ("arguments", "naming"),
    [
        ({"a": np.zeros((7, 68), "i1")}, "a"),
        ({"a": np.zeros((7, 69), "u1")}, "a"),
        ({"a": TensorInfo((7, 68), "u1")}, "a"),
        ({"b": 1}, "b"),
        ({"out": [0]}, "out"),
        ({"out": np.zeros((7, 77), "i1")}, "out"),
        ({"out": np.zeros((6, 77), "u1")}, "out"),
        ({"out": np.broadcast_to(np.uint8(0), (7, 77))}, "out"),
        ({"out": None, "rows": (0, 1)}, "rows"),
        *(({"rows": rows}, "rows") for rows in [(0, 8), (-1, 2), (3, 2), (0.0, 1), 3, range(0, 7, 2), (1, 2, 3)]),
        *(({"threads": threads}, "threads") for threads in [0, -1, 1025, 1.0, True, "2"]),
    ],
)
def test_bad_arguments_of_run(arguments, naming):
    case, out = example("matmul"), np.zeros((7, 77), "u1")
    with pytest.raises((TypeError, ValueError), match=rf"\b{naming}\b"):
        case.configure().run(**{"a": case.operands["a"], "out": out} | arguments)
    assert not out.any()


def test_an_input_given_twice():
    case = example("matmul")
    with pytest.raises(TypeError, match="a is given twice"):
        case.configure().run(*case.inputs, a=case.operands["a"])


@pytest.mark.parametrize("shape", [3, np.array(3), "", b"ab", (1.0,), (True,), (-1,), np.ones((2, 2), int)])
def test_bad_shape_of_a_tensor_info(shape):
    with pytest.raises((TypeError, ValueError), match="shape must"):
        TensorInfo(shape, np.uint8)


def test_two_outputs_must_be_two_separate_arrays():
    x, memory = np.ones((2, 8), "f4"), np.zeros(16, "i1")
    for out in (memory.reshape(2, 8), (memory.reshape(2, 8), memory[:8].view("f4"))):
        with pytest.raises((TypeError, ValueError), match=r"\bout\b"):
            exact8.QuantizeSymmetric().configure(x).run(x, out=out)


@pytest.mark.parametrize(
    ("variable", "value"),
    [("EXACT8_ISA", "avx3"), *(("EXACT8_THREADS", value) for value in ("0", "-1", "two", "1.5", "1025"))],
)
def test_bad_environment(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    for name in EXAMPLES:
        with pytest.raises(ValueError, match=variable):
            example(name).call()


def test_the_environment_picks_the_back_end(isa):
    assert example("matmul").configure().isa == isa

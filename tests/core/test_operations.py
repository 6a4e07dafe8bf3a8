"""Elementwise operations, against NumPy, `math` and Python's integers, with equal bits on every back end."""

import math
import operator

import mpmath
import numpy as np
import pytest
from backends import BACK_ENDS

from exact8.jit import Type
from exact8.kernels.formula import operations  # noqa: F401
from exact8.kernels.formula.elementwise import elementwise_step
from exact8.kernels.formula.terms import OPERATIONS, Term
from exact8.kernels.formula.transcendental import exp_nonpositive
from exact8.kernels.view import View
from exact8.numerics import bfloat16
from exact8.runtime import Program

INTEGERS = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"]
FLOATS = ["f4", "f8"]


@pytest.fixture(autouse=True)
def _quiet_references():
    with np.errstate(all="ignore"):
        yield


def run(name, dtype, *arrays):
    """In rows of 47, so that every back end uses its wide, narrow and scalar loops."""
    size = arrays[0].size
    rows = -(-size // 47)
    terms = (Term.load(View.of(np.resize(array, (rows + 1, 47))[:rows])) for array in arrays)
    formula = Term(name, Type.of(np.dtype(dtype)), tuple(terms))
    results = []
    for isa in BACK_ENDS.values():
        out = np.zeros((rows, 48), dtype)[:, :47]  # The gap keeps the rows apart.
        Program([elementwise_step(isa, formula, View.of(out), 1)], 0, 1).bind().run()
        results.append(out.ravel()[:size])
    assert len({result.tobytes() for result in results}) == 1, f"{name}: the back ends differ"
    return results[0]


def assert_same(actual, expected, message=""):
    np.testing.assert_array_equal(actual, expected, message)
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]), message)


def assert_within_ulp(actual, exact, bound):
    rounded, info = exact.astype(actual.dtype), np.finfo(actual.dtype)
    special = ~np.isfinite(rounded) | (exact == 0)
    assert_same(actual[special], rounded[special])
    ulp = np.ldexp(1.0, np.maximum(np.frexp(exact)[1] - 1, info.minexp) - info.nmant)
    assert (np.abs(actual - exact) / ulp)[~special].max() <= bound


def random_bits(dtype, count):
    return np.frombuffer(np.random.default_rng(0).bytes(count * np.dtype(dtype).itemsize), dtype)


def edges(dtype):
    if np.dtype(dtype).kind != "f":
        info = np.iinfo(dtype)
        near_limits = [info.min, info.min + 1, info.max - 1, info.max, info.max // 2 + 1]
        small = np.array([-7, -3, -2, -1, 0, 1, 2, 3, 7, info.bits - 1, info.bits, info.bits + 1]).astype(dtype)
        return np.concatenate([np.array(near_limits, dtype), small, random_bits(dtype, 20)])
    info = np.finfo(dtype)
    powers = [2.0**k for k in (7, 8, 15, 16, 22, 23, 24, 31, 32, 51, 52, 53, 63, 64)]
    plain = [0, 0.5, 1, 1.5, 2, 2.5, 3, 300.7, 1 + 2**-11, 65520, np.inf, np.nan]
    values = np.array([*plain, *powers, info.tiny, info.smallest_subnormal, info.max]).astype(dtype)
    values = np.concatenate([values, *(np.nextafter(values, values.dtype.type(to)) for to in (0, np.inf))])
    return np.concatenate([values, -values])


def pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype))]


def wrapped(numbers, dtype):
    return np.array([number % 2**64 for number in numbers], "u8").astype(dtype)


def float32_sample():
    rng = np.random.default_rng(1)
    ranges = [rng.uniform(-limit, limit, 50_000) for limit in (1, 5, 20, 110)]
    near_zeros_of_sines = [*np.arange(20_000) * (np.pi / 2), 16367173 * 2.0**72, 16367173 * 2.0**73]
    overflow = 88.72284 + np.arange(-4, 5) * 2.0**-17
    return np.concatenate([edges("f4"), random_bits("f4", 100_000), *ranges, near_zeros_of_sines, overflow], dtype="f4")


@pytest.mark.parametrize(
    ("name", "reference", "ulp"),
    [
        ("exp", np.exp, 1.5),
        ("expm1", np.expm1, 2),
        ("log", np.log, 1.5),
        ("tanh", np.tanh, 3),
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x)), 3),
        ("softplus", lambda x: np.logaddexp(0, x), 3),
        ("sin", np.sin, 0.51),
        ("cos", np.cos, 0.51),
        ("log1p", np.log1p, 2),
        *((name, getattr(np, name), 0.501) for name in ("tan", "sinh", "cosh")),
        *((f"a{name}", getattr(np, f"arc{name}"), 0.501) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")),
    ],
)
def test_transcendental_accuracy(name, reference, ulp):
    x = float32_sample()
    assert_within_ulp(run(name, "f4", x), reference(x.astype("f8")), ulp)


def float64_sample():
    rng = np.random.default_rng(3)
    ranges = [rng.uniform(-limit, limit, 30_000) for limit in (0.1, 1, 2, 5, 40, 750, 1e6)]
    magnitudes = rng.choice([-1, 1], 30_000) * 2 ** rng.uniform(-60, 70, 30_000)
    near_zeros_of_sines = [*np.arange(20_000) * (np.pi / 2), 6381956970095103 * 2.0**797, 6381956970095103 * 2.0**798]
    overflows = np.add.outer([709.782712893384, 710.4758600739439], np.arange(-4, 5) * 2.0**-43).ravel()
    special = [edges("f8"), near_zeros_of_sines, overflows]
    return np.concatenate([random_bits("f8", 30_000), *ranges, magnitudes, 1 + magnitudes, -1 + magnitudes, *special])


needs_long_double = pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="needs a longer type than float64")


@needs_long_double
@pytest.mark.parametrize(
    ("name", "reference", "ulp"),
    [
        ("exp", np.exp, 1),
        ("expm1", np.expm1, 1.5),
        ("log", np.log, 1.5),
        ("log1p", np.log1p, 2),
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x)), 3),
        ("softplus", lambda x: np.logaddexp(0, x), 3),
        ("sin", np.sin, 1),
        ("cos", np.cos, 1),
        ("tan", np.tan, 3),
        ("asin", np.arcsin, 4),
        ("acos", np.arccos, 4),
        ("atan", np.arctan, 2.5),
        ("sinh", np.sinh, 2.5),
        ("cosh", np.cosh, 2),
        ("tanh", np.tanh, 3),
        ("asinh", np.arcsinh, 2.5),
        ("acosh", np.arccosh, 3),
        ("atanh", np.arctanh, 3),
    ],
)
def test_float64_accuracy(name, reference, ulp):
    x = float64_sample()
    assert_within_ulp(run(name, "f8", x), reference(x.astype(np.longdouble)), ulp)


@needs_long_double
def test_float64_power():
    rng = np.random.default_rng(4)
    bases = np.abs(random_bits("f8", 50_000)), rng.uniform(0.7, 1.42, 50_000), 1 + rng.normal(0, 1e-13, 5000)
    whole = rng.integers(-30, 30, 2000), rng.integers(-11, 11, 2000)
    cases = [pairs("f8"), *((x, rng.uniform(-750, 712, x.size) / np.log(x)) for x in bases), whole]
    x, y = (np.concatenate(side, dtype="f8") for side in zip(*cases, strict=True))
    x, y = (np.where(np.isnan(side), np.nan, side) for side in (x, y))
    exact = np.where(np.isinf(x), x**y, x.astype(np.longdouble) ** y)  # glibc's powl(-inf, -2^63) is wrong.
    assert_within_ulp(run("power", "f8", x, y), exact, 1)


@pytest.mark.parametrize(
    ("name", "reference", "ulp", "ends"), [("erf", mpmath.erf, 3, [-1, 1]), ("normal_cdf", mpmath.ncdf, 6, [0, 1])]
)
def test_float64_error_functions(name, reference, ulp, ends):
    rng = np.random.default_rng(5)
    x = np.concatenate([*(rng.uniform(-limit, limit, 1000) for limit in (1, 6, 40)), 2.0 ** np.arange(-1074, 0, 9)])
    with mpmath.workprec(100):
        for value, result in zip(x.tolist(), run(name, "f8", x).tolist(), strict=True):
            assert abs(result - reference(value)) <= ulp * mpmath.mpf(math.ulp(result)), value
    limits = run(name, "f8", np.array([-np.inf, -1e300, 1e300, np.inf, np.nan, -0.0]))
    assert_same(limits, np.array([*np.repeat(ends, 2), np.nan, -0.0 if name == "erf" else 0.5]))


def test_bfloat16_conversions():
    bits = np.arange(2**16, dtype="u4")
    assert_same(run("widen_bfloat16", "f4", bits.astype("u2")), (bits << 16).view("f4"))
    x = np.add.outer(bits << 16, np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "u4")).ravel().view("f4")
    for source in (x, x.astype("f8")):
        assert_same(
            run("narrow_bfloat16", "u2", source).view(bfloat16()).astype("f4"), x.astype(bfloat16()).astype("f4")
        )
    # float32 would round these to ties.
    near_ties = np.array([1 + 2.0**-8 + 2.0**-40, 1 + 3 * 2.0**-8 - 2.0**-40, 1e300])
    assert run("narrow_bfloat16", "u2", near_ties).tolist() == [0x3F81, 0x3F81, 0x7F80]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("exp", [0, 0, 1, np.inf]), ("tanh", [-1, -1, 0, 1]), ("sigmoid", [0, 0, 0.5, 1]), ("erf", [-1, -1, 0, 1])],
)
def test_exact_values(name, expected):
    assert run(name, "f4", np.array([-np.inf, -105, 0, 105], "f4")).tolist() == expected


def test_exp_nonpositive(monkeypatch):
    monkeypatch.setitem(OPERATIONS, "exp_nonpositive", lambda isa, _, x: exp_nonpositive(isa, x))
    x = -np.abs(float32_sample())
    lean, full = run("exp_nonpositive", "f4", x), run("exp", "f4", x)
    assert_same(lean, np.where((lean == 0) & (full < np.finfo("f4").tiny), 0, full))
    assert not lean[x < -87.7].any()


def test_erf():
    x = float32_sample()
    actual, exact = run("erf", "f4", x), np.vectorize(math.erf)(x.astype("f8"))
    np.testing.assert_allclose(actual, exact, rtol=0, atol=4e-7)
    assert_within_ulp(actual, exact, 7)
    assert np.nanmax(np.abs(actual)) == 1
    assert_same(actual[np.abs(x) >= 4], np.sign(x[np.abs(x) >= 4]))


def test_power():
    rng = np.random.default_rng(2)
    bases = np.abs(random_bits("f4", 50_000))
    near_one = rng.uniform(0.7, 1.4, 50_000).astype("f4")
    cases = [
        pairs("f4"),
        *((x, rng.uniform(-105, 90, x.size) / np.log(x)) for x in (bases, near_one)),
        (rng.integers(-30, 30, 2000), rng.integers(-9, 9, 2000)),
    ]
    x, y = (np.concatenate(side, dtype="f4") for side in zip(*cases, strict=True))
    assert_within_ulp(run("power", "f4", x, y), np.power(x.astype("f8"), y.astype("f8")), 0.501)


@pytest.mark.parametrize("dtype", ["u1", "i4", "i8", *FLOATS])
def test_unary(dtype):
    x = np.concatenate([edges(dtype), random_bits(dtype, 1000)])
    references = {"negate": np.negative, "absolute": np.abs, "sign": np.sign, "is_nan": np.isnan}
    references["to_bool"] = lambda x: x != 0
    if dtype in FLOATS:
        references |= {"sqrt": np.sqrt, "floor": np.floor, "ceil": np.ceil, "round": np.rint}
    else:
        references |= {"bitwise_not": np.invert, "floor": np.copy, "ceil": np.copy, "round": np.copy}
    for name, reference in references.items():
        expected = reference(x)
        assert_same(run(name, expected.dtype, x), expected, name)


@pytest.mark.parametrize("dtype", ["i1", "u8", *FLOATS])
def test_binary(dtype):
    a, b = pairs(dtype)
    names = ["minimum", "maximum", "equal", "less", "less_equal", "greater", "greater_equal"]
    for name in names + ([] if dtype in FLOATS else ["bitwise_and", "bitwise_or", "bitwise_xor"]):
        expected = getattr(np, name)(a, b)
        np.testing.assert_array_equal(run(name, expected.dtype, a, b), expected, name)


def test_any_byte_but_zero_is_true():
    a, b = pairs("u1")
    for name in ("logical_and", "logical_or", "logical_xor"):
        assert_same(run(name, "u1", a, b), getattr(np, name)(a, b), name)
    assert_same(run("logical_not", "u1", a), a == 0)
    for dtype in ("u1", "f2", "f4", "i8"):
        x, y = random_bits(dtype, 2 * a.size).reshape(2, -1)
        assert_same(run("where", dtype, a, x, y), np.where(a, x, y))


def truncated_quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic(dtype):
    info = np.iinfo(dtype)

    def power(a, b):
        if b >= 0 or abs(a) == 1:
            return pow(a, abs(b), 2**64)
        return 0 if a else info.min

    def shift(direction):
        return lambda a, b: direction(a, b if 0 <= b < info.bits else info.bits)

    references = {
        "integer_divide": truncated_quotient,
        "integer_fmod": lambda a, b: a - truncated_quotient(a, b) * b if b else 0,
        "remainder": lambda a, b: a % b if b else 0,
        "integer_power": power,
        "shift_left": shift(operator.lshift),
        "shift_right": shift(operator.rshift),
    }
    a, b = pairs(dtype)
    for name, reference in references.items():
        assert_same(run(name, dtype, a, b), wrapped(map(reference, a.tolist(), b.tolist()), dtype), name)


@pytest.mark.parametrize("source", [*INTEGERS, "f2", *FLOATS])
def test_cast(source):
    x = np.concatenate([edges(source), random_bits(source, 200)])
    for target in [*INTEGERS, "f2", *FLOATS] if x.dtype.kind == "f" else ["i1", "u8", "f2", *FLOATS]:
        expected = x.astype(target)
        if x.dtype.kind == "f" and target in INTEGERS:
            info = np.iinfo(target if expected.itemsize >= 4 else "i4")
            expected = wrapped((0 if v != v else int(min(max(v, info.min), info.max)) for v in x.tolist()), target)
        assert_same(run("cast", target, x), expected, target)

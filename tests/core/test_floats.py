"""Rounding, special values, and float arithmetic that is the same on every back end."""

import ctypes
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import oracle
import pytest
from support import assert_same

import exact8
from exact8 import Quantization, jit
from exact8.isa import current_isa
from exact8.jit import Pointer
from exact8.kernels.formula.elementwise import elementwise_step
from exact8.kernels.formula.terms import Term
from exact8.kernels.view import View
from exact8.runtime import Program

from .cases import Case

ALL_HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16)


def evaluate(formula, dtype, *arrays):
    out = np.empty(arrays[0].shape, dtype)
    terms = [Term.load(View.of(array)) for array in arrays]
    Program([elementwise_step(current_isa(), formula(*terms), View.of(out), 1)], 0, 1).bind().run()
    return out


def cast(array, dtype):
    with np.errstate(all="ignore"):
        return array.astype(dtype)


def random_floats(seed, count):
    return np.random.default_rng(seed).integers(0, 2**32, count, np.uint32).view(np.float32)


def fma_traps():
    """Sums a hair from midway between two float32s, which rounding twice gets wrong."""
    rng = np.random.default_rng(0)
    step, scale = rng.integers(1, 300, 999) * 2.0**-23, 2.0 ** rng.integers(-40, 40, 999)
    addend = rng.integers(2**23, 2**24, 999) * rng.choice([-2, 2], 999)
    return oracle.f32([(1 + step) * scale, 1 - step, addend * scale])


def test_the_oracles_fma_is_the_nearest_float():
    a, b, c = fma_traps()
    results = oracle.fma(a, b, c)
    assert (results != oracle.f32(a.astype(float) * b + c)).any()
    for row in np.transpose([a, b, c, results, np.nextafter(results, -np.inf), np.nextafter(results, np.inf)]):
        x, y, z, result, below, above = map(Fraction, row.tolist())
        assert (below + result) / 2 < x * y + z < (result + above) / 2


def test_fma(isa):
    special = oracle.f32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-45, 3.4e38, -3.4e38, 0.5, 2**-126])
    a, b, c = random_floats(1, 3 * 50_001).reshape(3, -1)
    with np.errstate(all="ignore"):
        triples = [fma_traps(), (a, b, c), (a, b, -a * b), np.reshape(np.meshgrid(special, special, special), (3, -1))]
    for triple in triples:
        assert_same(evaluate(lambda a, b, c: a.apply("fma", b, c), "f4", *triple), oracle.fma(*triple))


def test_widening_every_float16(isa):
    assert_same(evaluate(lambda x: x.to(jit.F32), "f4", ALL_HALVES), cast(ALL_HALVES, "f4"))


def test_narrowing_around_every_float16(isa):
    exact = np.append(ALL_HALVES[:0x7C00].astype("f4"), np.float32(2**16))
    midway = (exact[1:] + exact[:-1]) / 2
    values = np.concatenate([exact, midway, np.nextafter(midway, 0), np.nextafter(midway, np.inf)])
    values = np.concatenate([values, -values, oracle.f32([np.inf, -np.inf]), random_floats(2, 50_001)])
    assert_same(evaluate(lambda x: x.to(jit.F16), "f2", values), cast(values, "f2"))


@pytest.mark.parametrize("dtype", [np.int8, np.int32])
@pytest.mark.parametrize(("rounding", "ties"), [("half_even", [0, 2, 2, 0, -2]), ("half_away", [1, 2, 3, -1, -3])])
def test_ties_and_special_values(isa, dtype, rounding, ties):
    x = oracle.f32([0.5, 1.5, 2.5, -0.5, -2.5, 0.49999997, -0.49999997, np.nan, -np.inf, -3e38, np.inf, 3e38, 2**31])
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    codes = exact8.quantize(np.tile(x, 5), Quantization(), dtype, rounding=rounding)
    assert codes.tolist() == [*ties, 0, 0, low, low, low, high, high, high] * 5


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_special_rows(isa, dtype):
    rows = [[127, 0.5, -0.5, 2.5], [0, -0.0, 0, 0], [1, np.nan, 2, 3], [1, 2, 3, -np.inf]]
    x = np.tile(np.array(rows, dtype), 11)
    codes, scales = exact8.quantize_symmetric(x)
    assert_same(codes, np.tile(np.array([[127, 1, -1, 3], *[[0] * 4] * 3], np.int8), 11))
    assert_same(scales, np.array([1, 1, np.nan, np.nan], dtype))
    result = exact8.hybrid_fully_connected(x, np.ones((1, 44), "i1"), np.ones(1, dtype), weight_scale=1, relu=True)
    assert_same(result, np.array([[1431], [1], [np.nan], [np.nan]], dtype))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_rows_of_every_magnitude(isa, dtype):
    info = np.finfo(dtype)
    magnitudes = 2.0 ** np.arange(info.minexp - info.nmant, info.maxexp)
    x = cast(np.random.default_rng(0).uniform(-1.99, 1.99, (len(magnitudes), 45)) * magnitudes[:, None], dtype)
    Case("quantize_symmetric", {"x": x}, {}).check()
    codes, scales = exact8.quantize_symmetric(x)
    assert (np.abs(codes).max(axis=1)[scales >= info.tiny] == 127).all()
    steps = scales.astype(float)[:, None]
    assert (steps > 0).all()
    assert (np.abs(codes * steps - x) <= steps * np.where(steps < info.tiny, 0.5, 0.5 + 127 * float(info.eps))).all()


def test_a_subnormal_scale_fits_its_codes(isa):
    codes, scales = exact8.quantize_symmetric(np.float16([1e-6, -5e-7, 2e-6, 0]))
    assert (codes.tolist(), scales.tolist()) == ([17, -8, 34, 0], [2.0**-24])


@pytest.mark.parametrize(("size", "weight_scale"), [(1e-44, 1e20), (1e-30, 1e-14), (1e-36, 1e-7)])
def test_the_hybrid_layers_step_may_underflow(isa, size, weight_scale):
    x = np.full((1, 1000), size, "f4")
    result = exact8.hybrid_fully_connected(x, np.full((1, 1000), 127, "i1"), weight_scale=weight_scale)
    np.testing.assert_allclose(result, x.sum(dtype=float) * 127 * weight_scale, 1e-5)


IS_ARM = jit.host_architecture() == "aarch64"


@dataclass(frozen=True)
class SwapFloatControl(jit.Kernel):
    target = jit.Target(jit.host_architecture())

    def emit(self, new: Pointer, old: Pointer):
        if IS_ARM:
            old.view(jit.I64).store(jit.intrinsic("aarch64.get.fpcr", jit.I64))
            jit.effect("aarch64.set.fpcr", new.view(jit.I64).load())
        else:
            jit.effect("x86.sse.stmxcsr", old)
            jit.effect("x86.sse.ldmxcsr", new)


def swap_float_control(value):
    old = ctypes.c_uint64()
    jit.function(SwapFloatControl())(ctypes.byref(ctypes.c_uint64(value)), ctypes.byref(old))
    return old.value


@pytest.mark.skipif(jit.host_architecture() not in ("x86_64", "aarch64"), reason="sets a control register")
@pytest.mark.parametrize(
    "mode", [1 << 24, 3 << 22] if IS_ARM else [0x9FC0, 0x7F80], ids=["flush to zero", "round toward zero"]
)
def test_the_callers_float_mode_is_ignored_and_kept(isa, mode):
    x = oracle.f32(np.random.default_rng(0).normal(size=(2000, 77)) * np.tile([[1e-40], [1]], (1000, 1)))
    layer, exception_flags = exact8.QuantizeSymmetric().configure(x), 0x3F
    usual = swap_float_control(mode)
    try:
        results = [layer.run(x, threads=threads) for threads in (1, 7)]
        reals = exact8.dequantize(np.uint8([[100, 100]]), exact8.Quantization([0.1, 1e-40]))
    finally:
        left = swap_float_control(usual)
    assert left & ~exception_flags == mode
    assert_same(reals, np.float32(100) * np.float32([[0.1, 1e-40]]))
    for result in results:
        assert_same(result, oracle.quantize_symmetric(x))

"""Long int16 chains give the exact sums, up to the edges of their bounds and past them."""

import math

import numpy as np
import pytest
from backends import has_long_chains
from hypothesis import given
from hypothesis import strategies as st
from support import fenced, random_codes

import exact8
from exact8 import Quantization, jit
from exact8.isa import REGISTRY, current_isa
from exact8.kernels.matmul import centring, chains, packing
from exact8.kernels.matmul.multipliers import long_chains

from .cases import Case

WITH_CHAINS = [name for name in exact8.available_isas() if has_long_chains(REGISTRY[name])]


@pytest.fixture(params=WITH_CHAINS, autouse=True)
def back_end(request, monkeypatch):
    monkeypatch.setenv("EXACT8_ISA", request.param)


@pytest.fixture
def eager(monkeypatch):
    """Chains seem free and so do outliers, so every layer tries them on every block, up to its room for outliers."""
    for name in ("_STEP_COST", "_CENTRE_COST", "_TAKE_OUT_COST"):
        monkeypatch.setattr(chains, name, 0)
    monkeypatch.setattr(long_chains, "TYPICAL_COST", 0)
    monkeypatch.setattr(chains, "_OUTLIER_COST", 0.5)
    monkeypatch.setattr(chains, "_MOST_OF_LIMIT", 100)


def centred(a, b):
    """The scratch that is made of int8 `a` as one block. Its rows are whole groups, and may be longer than `b`."""
    isa, packed = current_isa(), packing.pack_weights(current_isa(), b[None], len(a))
    found, rival = packed.tables[chains.Chains], packed.multiplier.dot
    runner, size = chains.chain_runner(isa, found, rival, len(b), packed.sums, len(a))
    a, scratch, buffers = fenced(a), fenced(np.zeros(size, np.uint8)), np.zeros(1, np.int64)
    centre = jit.function(centring.Centre(isa))
    centre(runner.arguments.offset, buffers.ctypes.data, a.ctypes.data, a.shape[1], len(a), 0, scratch.ctypes.data)
    return scratch


def decision(a, b):
    return centring.Centred(*centred(a, b)[:24].view(np.int64).tolist())


def check(a, b, **options):
    case = Case("matmul", {"a": a, "b": b}, options)
    assert "long int16 chains" in repr(case.configure())
    case.check()


def gaussian(rng, shape, spread, dtype="i1", mean=0, wild=0.0):
    limits = np.iinfo(dtype)
    codes = rng.normal(mean, spread, shape).round().clip(limits.min, limits.max).astype(dtype)
    return np.where(rng.random(shape) < wild, random_codes(rng, shape, dtype), codes)


@pytest.mark.parametrize("length", chains.LENGTHS)
@pytest.mark.parametrize("weight", [127, -128])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("half", [0, 1])
def test_edge_of_the_bound_on_a_chain(eager, monkeypatch, length, weight, sign, half):
    """The codes are parallel to one column's weights, where the bound is tight."""
    monkeypatch.setattr(chains, "LENGTHS", (length,))
    places = length + np.flatnonzero(np.arange(length) // 2 % 2 == half)
    a, b = np.zeros((200, 3 * length), np.int8), np.ones((3 * length, 48), np.int8)
    b[places, 41] = weight
    limit = 32767**2 // (len(places) * weight**2)
    even = math.isqrt(limit // len(places))
    a[77, places] = sign * even
    for place in places:
        a[77, place] += sign
        fits = (a.astype(int) ** 2).sum() <= limit
        assert decision(a, b)[:2] == (length, 0)
        assert (decision(a, b).outliers == 0) == fits
        if not fits:
            check(a, b)
            a[77, place] -= sign
            check(a, b)
            break
    a[77, places] = sign * (even + 1)
    assert abs(a[77].astype(int) @ b[:, 41]) > 32767
    check(a, b)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("place", [36, 38, 39])
@pytest.mark.parametrize(("weight", "most"), [(127, 128), (100, 143), (40, 195)])
def test_edge_of_the_bound_on_a_pair(eager, monkeypatch, sign, place, weight, most):
    monkeypatch.setattr(chains, "LENGTHS", (16,))
    a, b, pair = np.zeros((200, 64), np.int8), np.zeros((64, 48), np.int8), [place, place ^ 1]
    b[pair, 29] = weight, weight - 1
    assert most * (weight + 128) <= 32767 < (most + 1) * (weight + 128)
    for total, outliers in [(most, 0), (most + 1, 1), (254, 1)]:
        a[77, pair] = sign * (total - total // 2), sign * (total // 2)
        assert decision(a, b) == (16, 0, outliers)
        check(a, b)


@pytest.mark.parametrize(
    ("centre", "code", "outliers"),
    [(0, 127, 0), (0, -127, 0), (0, -128, 1), (-1, 125, 0), (-1, 126, 1), (-1, 127, 1), (1, -126, 0), (1, -128, 1)],
)
def test_edge_of_the_bound_on_a_code(eager, monkeypatch, centre, code, outliers):
    monkeypatch.setattr(chains, "LENGTHS", (16,))
    a, b = np.full((200, 64), centre, np.int8), np.zeros((64, 32), np.int8)
    a[77, 38], b[38] = code, 127
    assert decision(a, b) == (16, centre, outliers)
    check(a, b)


@pytest.mark.parametrize(("usual", "rare"), [(-128, 127), (127, -128)])
def test_codes_at_the_far_end_from_the_centre(eager, usual, rare):
    rng = np.random.default_rng(0)
    a = np.where(rng.random((40, 128)) < 0.004, rare, usual).astype(np.int8)
    b = random_codes(rng, (128, 40), "i1", "extreme")
    assert decision(a, b).length
    assert decision(a, b).outliers
    check(a, b)


@pytest.mark.parametrize("depth", [37, 38, 39])
def test_what_lies_past_the_depth_stays_out_when_a_level_is_undone(eager, monkeypatch, depth):
    """The last group has the outliers of the level that fails."""
    monkeypatch.setattr(chains, "_NEXT_LEVEL_PENALTY", 0)
    a, b = np.zeros((64, 40), np.int8), np.full((depth, 32), 127, np.int8)
    a[:, 36] = 95
    clean = centred(a, b)
    assert decision(a, b) == (32, 0, 0)
    a[:, depth:] = 127
    np.testing.assert_array_equal(centred(a, b), clean)
    check(a[:, :depth], b)


@given(
    shape=st.tuples(st.integers(1, 150), st.integers(8, 300), st.integers(1, 80)),
    spread=st.sampled_from([1, 6, 15, 30, 45]),
    mean=st.integers(0, 255),
    wild=st.sampled_from([0, 0.003, 0.03]),
    weight_spread=st.sampled_from([5, 35, 300]),
    zero_point=st.sampled_from([0, 0, 5]),
)
@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_any_shape_and_spread(eager, dtype, shape, spread, mean, wild, weight_spread, zero_point):
    (rows, depth, columns), rng = shape, np.random.default_rng(shape)
    a = gaussian(rng, (rows, depth), spread, dtype, mean + np.iinfo(dtype).min, wild)
    check(a, gaussian(rng, (depth, columns), weight_spread), b_quant=Quantization(1, zero_point))


@pytest.mark.parametrize("groups", [1, 3])
def test_convolution(eager, groups):
    rng = np.random.default_rng(0)
    x, weights = gaussian(rng, (2, 13, 11, 21), 12, "u1", 9, 0.005), gaussian(rng, (3, 2, 21 // groups, 57), 40)
    options = {"groups": groups, "padding": "SAME", "x_quant": Quantization(1, 200)}
    case = Case("conv2d", {"x": x, "weights": weights}, options)
    assert "long int16 chains" in repr(case.configure())
    case.check()


def test_each_block_decides_for_itself():
    rng = np.random.default_rng(0)
    b = gaussian(rng, (384, 256), 35)
    blocks = [gaussian(rng, (128, 384), spread) for spread in (3, 12, 19, 34, 90)]
    assert [decision(block, b).length for block in blocks] == [128, 64, 32, 16, 0]
    check(np.concatenate([*blocks, *blocks[::-1]]), b)


@pytest.mark.parametrize("rows", [1, 7, 128])
@pytest.mark.parametrize("share", [0.05, 0.2, 0.5])
def test_outliers_that_the_sample_misses_stay_within_their_room(eager, monkeypatch, rows, share):
    monkeypatch.setattr(chains, "_MOST_DEVIATION", 256)
    rng = np.random.default_rng(0)
    a, b = gaussian(rng, (rows, 256), 20, wild=share), gaussian(rng, (256, 32), 300)
    assert decision(a, b).outliers <= a.size / 16 + 136  # Its scratch ends at an unmapped page.
    check(a, b)

"""Each way to multiply is exact, whichever the cost model would have picked."""

from dataclasses import dataclass

import numpy as np
import pytest
from backends import BACK_ENDS, use
from support import assert_runs_exactly, random_codes

import exact8
from exact8 import Quantization, jit
from exact8.isa import Dot, current_isa
from exact8.isa.portable import WideningDot
from exact8.kernels.matmul import corrections, packing
from exact8.kernels.matmul.multipliers import CostEstimate, multiplier_for, short_sums

from .cases import Case


@dataclass(frozen=True)
class MatrixDot(Dot):
    """Like Arm's `smmla`: 2 x 8 signed activations by 8 x 2 weights, into one 2 x 2 accumulator."""

    lanes = 2
    rows = 4
    vectors = 4
    activations = jit.I8
    group = 8
    stacked_rows = 2

    def load_weights(self, groups):
        return jit.concatenate([groups[0].load(16)] * 2).to(jit.I32)

    def load_activations(self, rows):
        top, bottom = (row.view(jit.I8).load(8) for row in rows)
        return jit.concatenate([top, top, bottom, bottom]).to(jit.I32)

    def multiply_add(self, sums, activations, weights):
        products = activations * weights
        for _ in range(3):
            products = products[0::2] + products[1::2]
        return sums + products


DOTS = [(name, dot) for name, isa in BACK_ENDS.items() for dot in isa.dots]
CHAINS = [(name, dot) for name, dot in DOTS if dot.sums_in_int16]
FOREIGN = [(name, dot) for name in exact8.available_isas() for dot in (MatrixDot(), WideningDot(16, rows=6))]


@pytest.fixture
def dot(request, monkeypatch):
    """Forces this strategy on every layer, however many corrections it needs."""
    name, dot = request.param
    use(name, monkeypatch)
    monkeypatch.setattr(short_sums, "_MAX_OVERHEAD", 12)
    monkeypatch.setattr(packing, "integer_multipliers", lambda isa: [multiplier_for(isa, dot)] * len(isa.dots))
    monkeypatch.setattr(packing, "multiplier_for_any_weights", lambda isa, _: multiplier_for(isa, dot))
    return dot


def forcing(dots):
    return pytest.mark.parametrize("dot", dots, indirect=True, ids=lambda pair: f"{pair[0]}-{pair[1]}")


def correction_count(dot, weights):
    found = multiplier_for(current_isa(), dot).pack(weights[None], None).tables.get(corrections.Corrections)
    return 0 if found is None else len(found.groups)


@forcing(DOTS + FOREIGN)
@pytest.mark.parametrize("style", ["small", "mixed", "extreme"])
def test_matmul_and_convolution(dot, style):
    rng = np.random.default_rng(1)

    def weights(*shape):
        return rng.integers(-16, 17, shape, np.int8) if style == "small" else random_codes(rng, shape, "i1", style)

    for rows, depth, columns in [(1, 16, 1), (7, 48, 33), (15, 17, 8), (33, 96, 70), (58, 131, 17), (139, 50, 40)]:
        b = weights(2, depth, columns)
        assert (correction_count(dot, b[0]) > 0) == (dot.sums_in_int16 and style != "small") or columns == 1
        for dtype, stored, zero_point in (("u1", b, 0), ("i1", b[0].view(np.uint8) ^ 128, 3)):
            a = random_codes(rng, (rows, depth), dtype)
            case = Case("matmul", {"a": a, "b": stored}, {"b_quant": Quantization(1, zero_point)})
            assert str(dot) in repr(case.configure())
            case.check()
    operands = {"x": random_codes(rng, (2, 6, 5, 10), "u1"), "weights": weights(3, 3, 5, 38)}
    Case("conv2d", operands, {"groups": 2, "padding": "SAME", "x_quant": Quantization(1, 9)}).check()


@forcing(DOTS + FOREIGN)
def test_every_code_times_every_weight(dot):
    a, b = np.arange(256, dtype=np.uint8), np.arange(-128, 128, dtype=np.int8)
    Case("matmul", {"a": np.tile(a[:, None], 48), "b": np.tile(b, (48, 1))}, {}).check()


@forcing(CHAINS)
@pytest.mark.parametrize(("total", "is_safe"), [(128, True), (129, False), (-128, True), (-129, False)])
def test_edge_of_the_int16_bound(dot, total, is_safe):
    """Each column has two weights that meet in one int16, and the columns try every such pair of places."""
    places = [[link * 4 + half * 2 + odd for link in range(dot.chain) for odd in (0, 1)] for half in (0, 1)]
    pairs = [(first, second) for meeting in places for first in meeting for second in meeting if first != second]
    b = np.zeros((48, len(pairs)), np.int8)
    for column, pair in enumerate(pairs):
        b[np.add(pair, dot.depth), column] = total // 2, total - total // 2
    assert correction_count(dot, b) == (0 if is_safe else len(pairs))
    assert corrections.estimate_groups(dot, b.T) == (0 if is_safe else 1)
    Case("matmul", {"a": np.full((9, 48), 255, np.uint8), "b": b}, {}).check()


@forcing(CHAINS)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("excesses", "groups"), [([32] * 4, 1), ([32, 32, 32, 33], 2), ([1] * 5, 2), ([126, 2], 1), ([126, 3], 2)]
)
def test_edge_of_the_bound_on_a_group_of_corrections(dot, sign, excesses, groups):
    b = np.zeros((len(excesses), dot.depth, 1), np.int8)
    b[:, 0, 0], b[:, 1, 0] = sign * 127, sign * (np.array(excesses) + 1)
    b = np.concatenate([b.reshape(-1, 1), np.zeros((16, 1), np.int8)])
    assert correction_count(dot, b) == groups
    Case("matmul", {"a": np.full((70, len(b)), 255, np.uint8), "b": b}, {}).check()


@forcing(CHAINS)
def test_corrections_at_the_greatest_depth(dot):
    depth = 2**16 // dot.depth * dot.depth
    a, b = np.full((2, depth), 127, np.int8), np.zeros((depth, 2), np.int8)
    a[1, -8:], b[-4:] = np.arange(8), (127, -128)
    assert correction_count(dot, b) > 0
    isa = current_isa()
    assert multiplier_for(isa, dot).pack(np.concatenate([b[-dot.depth :], b])[None], None) is None
    Case("matmul", {"a": a[:, 1:], "b": b[1:]}, {}).check()


@pytest.mark.parametrize("rows", [1, 200])
@pytest.mark.parametrize("spread", [4, 25, 40, 300])
def test_the_choice_is_exact_and_compact(isa, rows, spread):
    rng = np.random.default_rng(2)
    a, b = random_codes(rng, (rows, 384), "u1"), rng.normal(0, spread, (384, 96)).clip(-128, 127).astype(np.int8)
    layer = exact8.MatMul().configure(a, b)
    assert layer.weight_bytes <= 1.3 * b.nbytes
    assert_runs_exactly(layer, [a], (a.astype(np.int64) @ b).astype(np.int32))


@pytest.mark.parametrize("depth", [4, 64])
def test_a_wrong_estimate_falls_back(isa, monkeypatch, depth):
    def last_is_best(multipliers, weights, rows):
        return [CostEstimate(-index, -index, rows) for index in range(len(multipliers))]

    monkeypatch.setattr(packing, "_estimates", last_is_best)
    Case("matmul", {"a": np.full((9, depth), 255, np.uint8), "b": np.full((depth, 9), -128, np.int8)}, {}).check()

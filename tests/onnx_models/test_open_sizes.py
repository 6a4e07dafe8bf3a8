"""One session, at many sizes, gives the bits of fresh sessions whose sizes are fixed.

`python -m pytest tests/onnx_models/test_open_sizes.py --hypothesis-profile thorough` tries more seeds.
"""

import itertools

import numpy as np
import onnx
import pytest
from graph_motifs import MOTIFS, RandomGraph
from guard_search import GuardSearch, Spy, segments_of
from hypothesis import settings
from onnx import numpy_helper
from support import fenced

from exact8 import InferenceSession, ModelError

SEEDS = settings().max_examples // 25
MOST_ELEMENTS = 1 << 17
ORDINARY_SIZES, MOST_VARIANTS = 8, 4


def outcome(session, feeds, names=None):
    """Each output's type, shape and bytes. None if the inputs are refused."""
    try:
        return [(each.dtype, each.shape, each.tobytes()) for each in session.run(names, feeds)]
    except ModelError:
        return None


def fixed_outcome(model, feeds):
    """With fixed sizes, a model that cannot run is usually refused at load."""
    try:
        return outcome(InferenceSession(model, threads=1), feeds)
    except ModelError:
        return None


def latest_plans(session):
    """Of each segment, the one that was bound last."""
    return [list(segment._bindings.values())[-1][0].plan for segment in segments_of(session)]


def assert_like_fixed(graph, session, sizes):
    """Returns whether these sizes are valid."""
    side = graph.pick("start", "end")
    feeds = {name: fenced(array, side) for name, array in graph.feeds(sizes).items()}
    actual = outcome(session, feeds)
    is_same = actual == fixed_outcome(graph.model(sizes), feeds)
    assert is_same, f"{graph.motifs} at {sizes}"
    if actual and len(actual) > 1:
        position = graph.rng.randrange(len(actual))
        is_same = outcome(session, feeds, [graph.outputs[position]]) == [actual[position]]
        assert is_same, f"output {position} alone, of {graph.motifs} at {sizes}"
    return actual is not None


def ordinary_sizes(graph):
    ranges = {"n": (2, 4), "u": (1, 1)}
    drawn = ({axis: graph.rng.randint(*ranges.get(axis, (12, 24))) for axis in graph.axes} for _ in range(100))
    return sorted(drawn, key=lambda sizes: graph.elements(sizes) > MOST_ELEMENTS)[:ORDINARY_SIZES]


def edge_sizes(graph):
    for axis, size in itertools.product(graph.axes, (0, 1)):
        yield dict.fromkeys(graph.axes, 5) | {axis: size}
    for size in (0, 1):
        yield dict.fromkeys(graph.axes, size)
    for _ in range(2):  # Enough for several tasks.
        sizes = {axis: graph.rng.randint(2, 79) for axis in graph.axes} | ({"u": 1} if "u" in graph.axes else {})
        while graph.elements(sizes) > 4 * MOST_ELEMENTS and max(sizes.values()) > 1:
            sizes[graph.pick(*[axis for axis in sizes if sizes[axis] > 1])] //= 2
        yield sizes


def check_graph(graph, spy):
    """Returns the search, which has counted the guards. None if no ordinary size suits the graph."""
    session, scout = (
        InferenceSession(graph.model(), threads=graph.pick(1, 3)),
        InferenceSession(graph.model(), threads=1),
    )
    plans = [latest_plans(session) for sizes in ordinary_sizes(graph) if assert_like_fixed(graph, session, sizes)]
    assert plans or len(graph.motifs) > 1, "a lone motif suits ordinary sizes"
    if plans and not graph.may_pin:
        assert [node for each in plans for plan in each for node in plan.pinned_by] == []
        assert max(len(set(of_segment)) for of_segment in zip(*plans, strict=True)) <= MOST_VARIANTS

    search, seen = GuardSearch(graph, session, scout, spy, MOST_ELEMENTS), []
    for sizes in itertools.chain(edge_sizes(graph), search.sizes()):
        if sizes not in seen:
            seen.append(sizes)
            assert_like_fixed(graph, session, sizes)
    return search if plans else None


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("motif", MOTIFS)
def test_each_motif(motif, seed, monkeypatch):
    check_graph(RandomGraph(seed, motif, most_others=0), Spy(monkeypatch))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_chains_of_motifs(seed, monkeypatch):
    spy = Spy(monkeypatch)
    searches = [check_graph(RandomGraph(100 * seed + index, most_others=3), spy) for index in range(30)]
    searches = list(filter(None, searches))
    assert len(searches) > 25
    crossed = sum(len(search.crossed) for search in searches)
    # The others follow from earlier guards, or need more memory than the search takes. See `test_a_far_guard`.
    assert crossed > max(200, sum(len(search.uncrossed) for search in searches))


RNG = np.random.default_rng(0)
CONSTANTS = {
    "s": np.float32(0.031), "coarse": np.float32(0.047), "z": np.int8(-3), "half": np.float32(0.7),
    "codes": RNG.integers(-128, 128, (40, 64), np.int8), "table": RNG.standard_normal((40, 64), np.float32),
    "zero": np.int64([0]), "one": np.int64([1]), "two": np.int64([2]), "last_two": np.int64([1, 2]),
    "lowest": np.finfo(np.float32).min, "nothing": np.float32(0), "first": np.int64(0), "next": np.int64(1),
}  # fmt: skip


def model_of(inputs, body, sizes=None):
    text = f'<ir_version: 10, opset_import: ["": 21]> main ({inputs}) => (float[] y) {{ {body} }}'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in CONSTANTS.items())
    for dim in (dim for port in model.graph.input for dim in port.type.tensor_type.shape.dim):
        if sizes and dim.dim_param:
            dim.dim_value = sizes[dim.dim_param]
    return model


def check_text(inputs, body, all_sizes):
    """Returns the plans of the first segment, one for each run."""
    session, plans = InferenceSession(model_of(inputs, body), threads=2), []
    for sizes in all_sizes:
        shapes = {port.name: [sizes.get(size, size) for size in port.shape] for port in session.get_inputs()}
        feeds = {name: RNG.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        actual = outcome(session, feeds)
        is_same = actual == fixed_outcome(model_of(inputs, body, sizes), feeds)
        assert is_same, sizes
        plans.append(actual and latest_plans(session)[0])
    return plans


def grid(**values):
    return [dict(zip(values, sizes, strict=True)) for sizes in itertools.product(*values.values())]


def qdq(result, source, scale="s"):
    return f"{result}_q = QuantizeLinear({source}, {scale}, z)  {result} = DequantizeLinear({result}_q, {scale}, z) "


TURNED = "turned = Transpose<perm = [1, 2, 0]>(x) "
POSITIONS = "length = Shape<start = 1, end = 2>(x)  count = Squeeze(length)  positions = Range(first, count, next) "
FUTURE = POSITIONS + "queries = Unsqueeze(positions, one)  future = Greater(positions, queries) "
LAYOUTS = {
    "concat": TURNED + "grown = Concat<axis = 2>(turned, turned, turned)",
    "pad": TURNED + "pads = Constant<value_ints = [0, 0, 9, 0, 0, 9]>()  grown = Pad(turned, pads, half)",
    "gather": TURNED + "at = Constant<value_ints = [0, 0, 0, 0, 0]>()  grown = Gather<axis = 2>(turned, at)",
    "broadcast": "u = Unsqueeze(x, two)  moved = Transpose<perm = [1, 3, 2, 0]>(u) "
    "shape = Constant<value_ints = [9, 1]>()  wide = Expand(moved, shape)  grown = Neg(wide)",
    "triangle": "moved = Transpose<perm = [0, 2, 1]>(x)  grown = Trilu(moved)",
    "mask": FUTURE + "mask = Where(future, half, s)  part = Slice(x, zero, length, two) "
    "moved = Transpose<perm = [0, 2, 1]>(part)  grown = Add(mask, moved)",
    "past": "moved = Transpose<perm = [1, 0, 2]>(x)  past = Slice(moved, zero, one, one)  shape = Shape(past) "
    "flat = Flatten<axis = 0>(past)  dense = Reshape(flat, shape)  joined = Concat<axis = 1>(dense, moved, moved) "
    "grown = ReduceMax(joined, two)",
}


@pytest.mark.parametrize("axes", ["zero", "one", "two", "last_two"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_float_sum_has_the_order_of_fixed_sizes(layout, axes):
    check_text("float[n, t, 24] x", f"{LAYOUTS[layout]} y = ReduceSum(grown, {axes})", grid(n=(7, 1), t=(20, 1)))


def test_a_plan_for_a_short_axis_keeps_the_order_of_a_long_one():
    """The plan that is made at load has a length of 64, of which 1 is left."""
    body = """pads = Constant<value_ints = [0, -63, 0, 0]>()  part = Pad(x, pads)  dense = Gather(part, last_two)
        turned = Transpose(dense)  again = Neg(turned)  y = ReduceSum(again, zero)"""
    check_text("float[3, t] x", body, grid(t=(64, 200, 300)))


ADDENDS = {
    "floats": "rows = Slice(table, zero, length, zero)",
    "gathered": "rows = Gather(table, positions)",
    "quantized": "floats = Slice(table, zero, length, zero) " + qdq("rows", "floats", "coarse"),
    "codes": "all = DequantizeLinear(codes, coarse, z)  rows = Gather(all, positions)",
    "scaled floats": "floats = Gather(table, positions)  rows = Mul(floats, half)",
    "scaled codes": "all = DequantizeLinear(codes, coarse, z)  part = Gather(all, positions)  rows = Mul(part, half)",
}


@pytest.mark.parametrize("addend", ADDENDS)
def test_what_follows_from_sizes_is_a_bias(addend):
    start = f"{POSITIONS} {ADDENDS[addend]} {qdq('d', 'x')}"
    for end in ("y = Add(d, rows)", "total = Add(rows, d) " + qdq("y", "total")):
        plans = check_text("float[n, t, 64] x", start + end, grid(n=(2, 1), t=(30, 9, 1)))
        assert "scaled" in addend or not any(plan.pinned_by for plan in plans)


def test_a_huge_mask_pins_only_if_the_sum_is_quantized():
    start = FUTURE + qdq("d", "x") + "mask = Where(future, lowest, nothing)  total = Add(d, mask) "
    assert len(set(check_text("float[9, t, t] x", start + "y = Softmax(total)", grid(t=(5, 9, 30))))) == 1
    check_text("float[999, t, t] x", start + qdq("y", "total", "coarse"), grid(t=(5, 1, 9)))


@pytest.mark.parametrize(
    "move",
    [
        'odd = Mod(length, two)  pads = Concat<axis = 0>(zero, odd)  moved = Pad<mode = "edge">(total, pads, , one)',
        "scales = Constant<value_floats = [1.0, 1.5]>()  moved = Resize(total, , scales)",
    ],
    ids=["pad", "resize"],
)
def test_a_move_that_moves_nothing_keeps_a_sum_unrounded(move):
    body = f"{POSITIONS} {qdq('a', 'x')} {qdq('b', 'w')} total = Add(a, b) {move}  y = Add(moved, half)"
    check_text("float[999, t] x, float[999, t] w", body, grid(t=(3, 2, 1)))


def test_an_empty_mean_has_the_same_codes():
    body = qdq("d", "x") + "mean = ReduceMean(d, one)  positive = Relu(mean) " + qdq("y", "positive")
    check_text("float[3, t] x", body, grid(t=(4, 0)))


PRODUCT = qdq("a", "x") + "b = Transpose(a)  y = MatMul(a, b)"


def test_computed_weights_with_a_zero_point_keep_their_depth_open():
    assert len(set(check_text("float[3, t] x", PRODUCT, grid(t=(5, 8, 33))))) == 1


@pytest.mark.parametrize(
    ("start", "step", "is_open"), [("0.0", "1.0", True), ("-3.0", "2.0", True), ("0.5", "0.7", False)]
)
def test_a_range_of_floats(start, step, is_open):
    ends = f"start = Constant<value_float = {start}>()  step = Constant<value_float = {step}>() "
    body = f"{POSITIONS} {ends} limit = Cast<to = 1>(count)  y = Range(start, limit, step)"
    plans = check_text("float[1, t] x", body, grid(t=(9, 12, 1, 0)))
    assert (plans[0] is plans[1]) == is_open


@pytest.mark.parametrize(
    ("inputs", "body", "limit"),
    [
        ("float[2, t] x", PRODUCT, (2**31 - 1) // 130**2),
        ("float[1, 1, t] x", qdq("d", "x") + "y = GlobalAveragePool(d)", (2**31 - 1) // 255),
        ("float[t] x", "scales = Constant<value_floats = [16.0]>()  y = Resize(x, , scales)", 2**24 // 16),
    ],
    ids=["depth", "average", "resize"],
)
def test_a_far_guard(inputs, body, limit):
    """Sizes past these limits take another way, or are refused."""
    within, beyond = check_text(inputs, body, grid(t=(limit, limit + 1)))
    assert within not in (None, beyond)


def test_attention_stays_fused_however_long():
    body = "k = Transpose(x)  raw = MatMul(q, k)  p = Softmax(raw)  y = MatMul(p, x)"
    plans = check_text("float[3, 64] q, float[t, 64] x", body, grid(t=(8192, 8193, 40_000)))
    assert plans
    assert all(any(label.kernel.startswith("attention") for label in plan.labels) for plan in plans)

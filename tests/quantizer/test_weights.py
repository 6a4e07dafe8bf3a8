"""Weights are found wherever and however a file holds them."""

import numpy as np
import onnx
import pytest
from float_networks import Net, check, decibels, peer, schemes
from onnx import numpy_helper

import exact8
from exact8 import quantize_model
from exact8.quantizer import writing

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def same_numbers():
    RANDOM.bit_generator.state = np.random.default_rng(1).bit_generator.state


@pytest.fixture
def path(tmp_path):
    return tmp_path / "int8.onnx"


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def parsed(text, opset=17, functions="", **constants):
    header = f'<ir_version: 9, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} main {text} {functions}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    return model


def feeds_of(*shape, count=8, **others):
    return [{"x": normal(*shape), **others} for _ in range(count)]


def size_ratio(path, model):
    return path.stat().st_size / model.ByteSize()


BRANCHES = """(float[n, 8, 6, 6] x, bool c) => (float[n, 8, 6, 6] y) {
    h = Conv(x, u)
    y = If(c) <
        then_branch = a () => (float[n, 8, 6, 6] t) { p = Conv(h, v)  q = Relu(p)  t = Conv(q, w) },
        else_branch = b () => (float[n, 8, 6, 6] e) { s = Abs(h)  r = Conv(s, w)  e = MatMul(r, m) }> }"""


def test_layers_in_both_branches(path):
    model = parsed(BRANCHES, u=normal(8, 8, 1, 1), v=normal(8, 8, 1, 1), w=normal(8, 8, 1, 1), m=normal(6, 6))
    feeds = [feed | {"c": np.array(index % 2 == 0)} for index, feed in enumerate(feeds_of(4, 8, 6, 6))]
    assert schemes(quantize_model(model, path, feeds, method="mse")) == ["static"] * 4 + ["per-row"]
    for feed in feeds[:2]:
        check(model, path, feed)
        assert "float" not in {
            step.kind for step in exact8.InferenceSession(path).explain(feed) if "conv" in step.kernel
        }

    result = quantize_model(model, path, feeds[::2])
    assert schemes(result) == ["static"] * 3 + ["float", "per-row"]
    assert "never reaches" in result.layers[3].reason
    check(model, path, feeds[1])


LOOPS = {
    "Loop": """y = Loop(trips, , x) <body = b (int64 i, bool go, float[n, 64] s) => (bool on, float[n, 64] t) {
        on = Identity(go)  p = MatMul(s, w)  t = Tanh(p) }>""",
    "Scan": """y = Scan(x) <num_scan_inputs = 1, body = b (float[64] row) => (float[64] t) { t = MatMul(row, w) }>""",
    "nested": """y = Loop(trips, , x) <body = b (int64 i, bool go, float[n, 64] s) => (bool on, float[n, 64] t) {
        on = Identity(go)  turned = Transpose(w)
        t = If(go) <then_branch = c () => (float[n, 64] p) { p = Gemm(s, turned) },
                    else_branch = d () => (float[n, 64] q) { q = Neg(s) }> }>""",
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("calibrated", [False, True])
def test_layers_in_loops(path, loop, calibrated):
    model = parsed(f"(float[n, 64] x) => (float[n, 64] y) {{ {LOOPS[loop]} }}", w=normal(64, 64) / 8, trips=3)
    assert schemes(quantize_model(model, path, feeds_of(8, 64) if calibrated else None)) == ["per-row"]
    assert size_ratio(path, model) < 0.45
    check(model, path, {"x": normal(8, 64)})


def test_a_merged_decoder_stores_its_weights_once_and_is_still_smoothed(path):
    def branch(name):
        return f"{name} () => (float[n, 128] {name}y) {{ {name}h = Mul(x, gain)  {name}y = MatMul({name}h, w) }}"

    gain = np.where(np.arange(128) < 2, 300, 1).astype(np.float32)
    node = f"y = If(c) <then_branch = {branch('a')}, else_branch = {branch('b')}>"
    text = f"(float[n, 128] x, bool c) => (float[n, 128] y) {{ {node} }}"
    model = parsed(text, gain=gain, w=normal(128, 128) / gain[:, None])
    assert schemes(quantize_model(model, path, feeds_of(32, 128, c=np.array(True)))) == ["per-row"] * 2
    assert size_ratio(path, model) < 0.35
    for taken in (True, False):
        check(model, path, {"x": normal(8, 128), "c": np.array(taken)}, exact_modes=[False])


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize("calibrated", [False, True])
def test_recurrent_layers(path, op, gates, directions, calibrated):
    direction = "bidirectional" if directions == 2 else "forward"
    node = f'y = {op}<hidden_size = 96, direction = "{direction}">(x, w, r, b)'
    weights = {"w": normal(directions, gates * 96, 64) / 8, "r": normal(directions, gates * 96, 96) / 16}
    model = parsed(
        f"(float[t, n, 64] x) => (float[t, ?, n, 96] y) {{ {node} }}", b=normal(directions, gates * 192) / 4, **weights
    )
    result = quantize_model(model, path, feeds_of(9, 2, 64) if calibrated else None)
    assert [(layer.op, layer.scheme) for layer in result.layers] == [(op, "weights only")]
    assert size_ratio(path, model) < 0.3
    check(model, path, {"x": normal(20, 3, 64)}, 35)


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((8, 6, 2, 2), {"strides": [2, 2]}),
        ((8, 6, 3, 4), {"strides": [2, 1], "pads": [1, 0, 1, 2], "output_padding": [1, 0], "dilations": [1, 2]}),
        ((8, 3, 3, 3), {"group": 2}),
        ((8, 1, 4, 4), {"group": 8, "strides": [2, 2]}),
        ((8, 6, 5), {"strides": [3]}),
    ],
)
def test_transposed_convolutions(path, shape, attributes):
    net, channels = Net((8, *((6, 7) if len(shape) == 4 else (42,))), opset=11), shape[1] * attributes.get("group", 1)
    sizes = np.geomspace(0.3, 3, 8).reshape(8, *(1,) * (len(shape) - 1))
    x = net.op("Relu", net.op("Conv", "x", net.normal(8, 8, *(1,) * (len(shape) - 2)) * sizes))
    x = net.op("ConvTranspose", x, net.normal(*shape) / sizes, net.normal(channels), name="up", **attributes)
    x = net.op("Relu", net.op("BatchNormalization", x, *np.abs(net.normal(4, channels)) + 0.5))
    net.op("Conv", x, net.normal(4, channels, *(1,) * (len(shape) - 2)))
    model, (feed,) = net.model(len(shape)), net.feeds(1)
    assert schemes(quantize_model(model, path, net.feeds())) == ["static"] * 3
    check(model, path, feed)
    steps = exact8.InferenceSession(path).explain(feed)
    assert {step.kind for step in steps if "up" in step.nodes and "conv" in step.kernel} == {"int8"}


WAYS = {
    "reshaped": ("v = Reshape(w, shape)", {"w": normal(4096), "shape": [64, 64]}),
    "cast": ("v = Cast<to = 1>(w)", {"w": normal(64, 64).astype(np.float16)}),
    "scaled and turned": ("t = Mul(w, two)  v = Transpose(t)", {"w": normal(64, 64), "two": np.float32(2)}),
    "split": ("u, t = Split<axis = 0>(w)  v = Concat<axis = 1>(t, u)", {"w": normal(128, 32)}),
    "normalised": ("n = ReduceL2<axes = [0]>(w)  v = Div(w, n)", {"w": normal(64, 64)}),
    "low rank added": (
        "d = MatMul(a, b)  v = Add(w, d)",
        {"w": normal(64, 64), "a": normal(64, 2), "b": normal(2, 64)},
    ),
    "picked": ("v = Gather(w, first)", {"w": normal(2, 64, 64), "first": 0}),
}


@pytest.mark.parametrize("way", WAYS)
def test_weights_that_pass_through_constant_nodes(path, way):
    nodes, constants = WAYS[way]
    model = parsed(f"(float[n, 64] x) => (float[n, 64] y) {{ {nodes}  y = MatMul(x, v) }}", **constants)
    assert schemes(quantize_model(model, path)) == ["per-row"]
    assert path.stat().st_size < 6000
    check(model, path, {"x": normal(8, 64)})


def test_a_filter_and_a_bias_that_pass_through_constant_nodes(path):
    text = """(float[n, 8, 6, 6] x) => (float[n, 8, 6, 6] y) {
        v = Unsqueeze(w, axes)  h = Conv(x, v)  c = Reshape(b, shape)  y = Add(h, c) }"""
    model = parsed(text, w=normal(8, 8), axes=[2, 3], b=normal(8), shape=[1, 8, 1, 1])
    assert schemes(quantize_model(model, path, feeds_of(4, 8, 6, 6))) == ["static"]
    assert onnx.load(path).graph.node[-1].op_type == "Conv"
    check(model, path, {"x": normal(4, 8, 6, 6)})


def test_random_numbers_are_not_taken_for_weights(path):
    text = (
        "(float[n, 8] x) => (float[n, 8] y) { r = RandomNormal<shape = [8, 8]>()  h = MatMul(x, r)  y = MatMul(h, w) }"
    )
    assert schemes(quantize_model(parsed(text, w=normal(8, 8)), path)) == ["float", "per-row"]


@pytest.mark.parametrize(("inputs", "leading"), [((5,), (1,)), ((2, 5), (1,)), ((5,), (1, 1)), ((), (1,))])
@pytest.mark.parametrize("calibrated", [False, True])
def test_leading_axes_of_one(path, inputs, leading, calibrated):
    weights, feeds = normal(*leading, 32, 16), feeds_of(*inputs, 32)
    shapes = list(feeds[0]["x"].shape), list((feeds[0]["x"] @ weights).shape)
    model = parsed(f"(float{shapes[0]} x) => (float{shapes[1]} y) {{ y = MatMul(x, w) }}", w=weights)
    assert schemes(quantize_model(model, path, feeds if calibrated else None)) == ["per-row"]
    check(model, path, feeds[0])


OTHERS = {
    "y = MatMul(w, x)": (64, 64),
    "y = MatMul(x, w)": (2, 64, 64),
    'y = Einsum<equation = "bik,jk->bij">(x, w)': (64, 64),
    "y = com.microsoft.FusedMatMul<transB = 1>(x, w)": (64, 64),
    "y = com.microsoft.Attention<num_heads = 2>(x, w, b)": (64, 192),
}


@pytest.mark.parametrize("node", OTHERS)
def test_other_operators_store_their_weights_in_int8(path, node):
    model = parsed(
        f"(float[2, 64, 64] x) => (float[2, 64, 64] y) {{ {node} }}", w=normal(*OTHERS[node]) / 8, b=normal(192)
    )
    assert schemes(quantize_model(model, path)) == ["weights only"]
    assert size_ratio(path, model) < 0.35
    feed = {"x": normal(2, 64, 64)}
    (expected,) = peer(model.SerializeToString(), feed)
    assert (
        min(decibels(run[0], expected) for run in (peer(path, feed), exact8.InferenceSession(path).run(None, feed)))
        > 35
    )


HEADS = {
    "transposed": "t = Transpose(table)  y = MatMul(h, t)",
    "gemm": "y = Gemm<transB = 1>(h, table)",
    "with a leading axis": "t = Transpose(table)  u = Unsqueeze(t, zero)  p = MatMul(h, u)  y = Squeeze(p, zero)",
    "stored twice": "y = MatMul(h, copy)",
}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("calibrated", [False, True])
def test_a_tied_embedding_is_stored_once(path, head, calibrated):
    table, gain = normal(2000, 256), np.geomspace(0.5, 4, 256, dtype=np.float32)
    nodes = f"e = Gather(table, x)  h = Mul(e, gain)  {HEADS[head]}"
    text = f"(int64[n] x) => (float[n, 2000] y, float[n, 256] e) {{ {nodes} }}"
    model = parsed(text, table=table, gain=gain, copy=table.T, zero=[0])
    feeds = [{"x": RANDOM.integers(2000, size=64)} for _ in range(3)]
    assert schemes(quantize_model(model, path, feeds[1:] if calibrated else None)) == ["embedding", "per-row"]
    assert path.stat().st_size < 0.27 * table.nbytes
    check(model, path, feeds[0], 35)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_weights_of_other_float_types(path, dtype):
    kind = "float16" if dtype == np.float16 else "double"
    text = (
        f"(int64[n] x) => ({kind}[n, 64] y) {{ e = Gather(table, x)  h = MatMul(e, w)  y = Gemm<beta = 2.0>(h, v, e) }}"
    )
    model = parsed(text, **{name: (normal(64, 64) / 8).astype(dtype) for name in ("table", "w", "v")})
    feed = {"x": np.arange(64)}
    assert schemes(quantize_model(model, path, [feed])) == ["embedding", "per-row", "per-row"]
    onnx.checker.check_model(path, full_check=True)
    (expected,) = exact8.InferenceSession(model).run(None, feed)
    for (result,) in (peer(path, feed), exact8.InferenceSession(path).run(None, feed)):
        assert result.dtype == dtype
        assert decibels(result.astype(np.float32), expected.astype(np.float32)) > 35


OLD_NODES = [
    (7, "y = Upsample<scales = [1.0, 1.0, 2.0, 2.0]>(h)"),
    (9, "y = Pad<pads = [0, 0, 1, 1, 0, 0, 1, 1]>(h)"),
    (9, "y = Softmax(h)"),
    (11, "y = LogSoftmax<axis = -2>(h)"),
    (11, "y = Softmax<axis = 3>(h)"),
    (11, "a = ReduceSum<axes = [1], keepdims = 0>(h)  b = Unsqueeze<axes = [0, 2]>(a)  y = Squeeze<axes = [0]>(b)"),
    (11, "a, y = Split<axis = 1, split = [3, 5]>(h)"),
    (11, "y = Dropout<ratio = 0.3>(h)"),
    (11, "y = Resize(h, empty, empty, sizes)"),
    (12, "a, b = Split<axis = 1>(h)  y = ReduceMean<axes = [2]>(b)"),
    (13, "s = SplitToSequence<axis = 2>(h)  n = SequenceLength(s)  k = Div(n, two)  y = SequenceAt(s, k)"),
    (
        16,
        'g = Transpose<perm = [0, 2, 3, 1]>(x) p = Slice(g, zero, pair, three) y = GridSample<mode="bilinear">(h, p)',
    ),
]
INDICES = {"sizes": [4, 8, 9, 9], "two": 2, "zero": [0], "pair": [2], "three": [3]}


@pytest.mark.parametrize(("opset", "nodes"), OLD_NODES)
@pytest.mark.parametrize("newest", [None, 21])
def test_any_opset_and_functions_of_another(path, opset, nodes, newest):
    def model(first, functions=""):
        text = f"(float[4, 8, 6, 6] x) => (float[?, ?, ?, ?] y) {{ i = {first}(x)  h = Conv(i, w)  {nodes} }}"
        return parsed(text, opset, functions, w=weights, empty=np.float32([]), **INDICES)

    weights, function = (
        normal(8, 8, 1, 1) / 4,
        f'<domain: "local", opset_import: ["": {newest}]> F (a) => (b) {{ b = Abs(a) }}',
    )
    feeds = feeds_of(4, 8, 6, 6)
    assert schemes(quantize_model(model("local.F", function) if newest else model("Abs"), path, feeds)) == ["static"]
    assert [(each.domain, each.version) for each in onnx.load(path).opset_import] == [("", newest or max(opset, 13))]
    check(model("Abs"), path, feeds[0])


def test_an_older_function_in_a_newer_model(path):
    function = """<domain: "local", opset_import: ["": 18]> F (a, s) => (b) {
        b = GroupNormalization<num_groups = 2>(a, s, s) }"""
    text = "(float[n, 8, 16] x) => (float[n, 8, 16] y) { h = MatMul(x, w)  y = local.F(h, scale) }"
    model, feed = parsed(text, 21, function, w=normal(16, 16), scale=np.float32([1, 3])), {"x": normal(2, 8, 16)}
    quantize_model(model, path)
    (expected,) = exact8.InferenceSession(model).run(None, feed)
    assert (
        min(decibels(run[0], expected) for run in (peer(path, feed), exact8.InferenceSession(path).run(None, feed)))
        > 35
    )


def test_a_result_past_the_limit_of_one_file_gets_external_data(path, monkeypatch):
    monkeypatch.setattr(writing, "_MAX_INLINE_BYTES", 10_000)
    model = parsed(
        f"(float[n, 64] x) => (float[n, 999] z) {{ {LOOPS['Loop']}  z = MatMul(y, v) }}",
        w=normal(64, 64) / 8,
        v=normal(64, 999),
        trips=2,
    )
    quantize_model(model, path)
    assert path.stat().st_size < 10_000 < path.with_name("int8.onnx.data").stat().st_size
    check(model, path, {"x": normal(8, 64)})


def test_a_pool_that_spells_out_its_dilations_loads_in_onnx_runtime(path):
    net = Net((4, 8, 8), opset=19)
    net.conv(net.op("AveragePool", net.conv("x", 4, 8), kernel_shape=[2, 2], dilations=[1, 1]), 8, 4)
    quantize_model(net.model(4), path, net.feeds())
    check(net.model(4), path, net.feeds(1)[0])


def test_a_result_that_grows_says_so(path):
    net, x = Net((16, 4, 4)), "x"
    weights = net.constant(net.normal(16, 16, 3, 3) / 12)
    for _ in range(6):
        x = net.op("Conv", x, weights, pads=[1] * 4)
    assert "larger than its source" in quantize_model(net.model(4), path, net.feeds()).warnings[0]

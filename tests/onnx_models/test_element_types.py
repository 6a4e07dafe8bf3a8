"""A node of any valid element types runs and gives the types that ONNX defines, or is refused at load."""

import numpy as np
import pytest
from text_models import Model

from exact8 import ModelError
from exact8.numerics import HALVES

RNG = np.random.default_rng(0)
X, CHANNELS, LAST = RNG.standard_normal((2, 4, 5)), RNG.uniform(0.5, 2, 4), RNG.uniform(0.5, 2, 5)
GATES = {"x": X, "w": np.ones((1, 12, 5)), "r": np.ones((1, 12, 3))}
IMAGE = np.ones((1, 1, 2, 2))
PLACES = [
    "{}",
    "t, i = TopK(x, k)  {}",
    "y = If<then_branch = a () => (u) {{ {} }}, else_branch = b () => (u) {{ u = Identity(x) }}>(go)",
    "y = Loop<body = a (i, on, t) => (more, u) {{ more = Identity(on)  {} }}>(k, go, x)",
]


@pytest.mark.parametrize(("place", "source", "result"), [*zip(PLACES, "xtxt", "yyuu", strict=True)])
@pytest.mark.parametrize(
    ("node", "tensors"),
    [
        ("Conv({}, x)", {"x": X}),
        ("ConvTranspose({}, x)", {"x": X}),
        ("DeformConv({}, x, x)", {"x": IMAGE}),
        ("Attention({}, x, x)", {"x": IMAGE}),
        ("LSTM<hidden_size = 3>({}, w, r)", GATES),
        ("GRU<hidden_size = 4>({}, w, r)", GATES),
        ("RNN<hidden_size = 12>({}, w, r)", GATES),
        ("GridSample({}, g)", {"x": IMAGE.astype(np.int32), "g": np.zeros((1, 1, 1, 2), np.float32)}),
        ('Resize<mode = "linear">({}, "", s)', {"x": IMAGE > 0, "s": np.float32([1, 1, 2, 2])}),
        ("QuantizeLinear({}, x)", {"x": np.int32([2])}),
    ],
)
def test_refused_at_load_wherever_it_stands(place, source, result, node, tensors):
    nodes = place.format(f"[bad] {result} = {node.format(source)}")
    with pytest.raises(ModelError, match=rf"node 'bad' .* supported for \w+, not for {tensors['x'].dtype}"):
        Model(nodes, "x go", opset=23, k=[1], go=True, **tensors)


def test_a_node_that_no_output_needs_is_not_refused():
    Model("unused = Conv(x, x)  y = Greater(x, zero)", x=X, zero=np.zeros(1)).check(X > 0, peer=False)


def normalized(x, axes, *, centre=True):
    x = x - x.mean(axes, keepdims=True) * centre
    return x / np.sqrt(np.square(x).mean(axes, keepdims=True) + 0.25)


C = CHANNELS[:, None]
IN_FLOAT64 = {
    "LayerNormalization<epsilon = 0.25>(x, s, s)": normalized(X, 2) * LAST + LAST,
    "RMSNormalization<epsilon = 0.25>(x, s)": normalized(X, 2, centre=False) * LAST,
    "InstanceNormalization<epsilon = 0.25>(x, c, c)": normalized(X, 2) * C + C,
    "GroupNormalization<epsilon = 0.25, num_groups = 1>(x, c, c)": normalized(X, (1, 2)) * C + C,
    "BatchNormalization<epsilon = 0.25>(x, c, c, c, c)": (X - C) / np.sqrt(C + 0.25) * C + C,
    "LpNormalization(x)": X / np.linalg.norm(X, axis=2, keepdims=True),
    "LRN<size = 1, alpha = 0.5>(x)": X / (1 + X * X / 2) ** 0.75,
    "AveragePool<kernel_shape = [2]>(x)": (X[..., 1:] + X[..., :-1]) / 2,
    "GlobalAveragePool(x)": X.mean(2, keepdims=True),
}


@pytest.mark.parametrize("node", IN_FLOAT64)
def test_norms_and_pools_keep_the_precision_of_float64(node):
    (y,) = Model(f"y = {node}", opset=23, x=X, s=LAST, c=CHANNELS).ours()
    np.testing.assert_allclose(y, IN_FLOAT64[node], 1e-13, 1e-14, strict=True)


@pytest.mark.parametrize("other", [*HALVES, np.dtype(np.float64)], ids=str)
@pytest.mark.parametrize(
    ("node", "retyped", "expected"),
    [
        ("a = RMSNormalization(x, s)", "x", "f"),
        ("a = RMSNormalization(x, s)", "s", "o"),
        ("a, b, d = LayerNormalization(x, s)", "x s", "off"),
        ("a, b, d = BatchNormalization<training_mode = 1>(x, c, c, m, m)", "x", "off"),
        ("a, b, d = BatchNormalization<training_mode = 1>(x, c, c, m, m)", "m", "foo"),
    ],
)
def test_results_whose_types_differ(other, node, retyped, expected):
    given = {"x": X, "s": LAST, "c": CHANNELS, "m": CHANNELS}
    tensors = {name: x.astype(np.float32).astype(other if name in retyped else np.float32) for name, x in given.items()}
    results = Model(node, outputs=" ".join("abd"[: len(expected)]), opset=23, **tensors).ours()
    assert [x.dtype for x in results] == [other if kind == "o" else np.float32 for kind in expected]


@pytest.mark.parametrize("half", list(HALVES), ids=str)
def test_results_that_do_not_have_the_first_inputs_half_type(half):
    nodes = 'y, k, v = Attention(x, x, f, "", x, f)  has = OptionalHasElement(x)'
    model = Model(nodes, "x f", "y k v has", 23, x=IMAGE.astype(half), f=IMAGE.astype(np.float32))
    assert [x.dtype for x in model.ours()] == [half, half, np.float32, bool]


def test_center_crop_pad_takes_int32_sizes():
    model = Model("y = CenterCropPad<axes = [2]>(x, size)", x=X.astype(np.float32), size=np.int32([3]))
    model.check(X[..., 1:4], peer=False)

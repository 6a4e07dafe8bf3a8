"""Operators that few models use, against ONNX Runtime on seeded inputs, and on inputs that are at fault."""

import math

import numpy as np
import pytest
from text_models import Model, floats

from exact8 import ModelError


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def compare(nodes, live="x", outputs="y", opset=22, tolerance=1e-5, **tensors):
    """With the named tensors fed, and with all of them constant. Both must give the same bits."""
    model = Model(nodes, live, outputs, opset, **tensors)
    results = model.ours()
    folded = Model(nodes, "", outputs, opset, **tensors).ours()
    for ours, constant, theirs in zip(results, folded, model.theirs(), strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)
        assert ours.tobytes() == constant.tobytes()
    return model


@pytest.mark.parametrize("p", [1, 2, 3])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 3, 11), "kernel_shape = [3], strides = [2], pads = [1, 2]"),
        ((1, 9, 7, 8), "kernel_shape = [2, 3], dilations = [2, 1], strides = [2, 2], ceil_mode = 1"),
        ((1, 2, 4, 5, 6), 'kernel_shape = [2, 2, 3], auto_pad = "SAME_LOWER"'),
    ],
)
def test_norm_pooling(rng, shape, attributes, p):
    compare(f"y = LpPool<p = {p}, {attributes}>(x) z = GlobalLpPool<p = {p}>(x)", "x", "y z", 18, x=floats(rng, *shape))


@pytest.mark.parametrize("attributes", ["k = 0", "k = -2, dtype = 7", "k = 3, dtype = 11", "k = 9"])
def test_eye_like(rng, attributes):
    compare(f"y = EyeLike<{attributes}>(x)", x=floats(rng, 4, 6))


@pytest.mark.parametrize("shape", [(1, 1), (5, 5), (2, 3, 4, 4), (0, 3, 3)])
def test_determinants(rng, shape):
    compare("y = Det(x)", x=floats(rng, *shape))


def test_determinants_at_the_edges():
    diagonal = np.diag([1e300, 1e300, 1e-300, 1e-300])
    x = np.array([np.ones((4, 4)), np.eye(4)[[1, 0, 2, 3]], diagonal, np.full((4, 4), np.inf)])
    model = Model("y = Det(x)", x=x)
    np.testing.assert_allclose(model.ours()[0], [0, -1, 1, np.nan], 1e-15)
    assert model.ours()[0][3:].tobytes() == np.array([np.nan]).tobytes()
    assert model.ours(x=np.zeros((2, 0, 0)))[0].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("image", "block", "attributes", "count"),
    [
        ([9], [3], "strides = [2]", 4),
        ([6, 7], [2, 3], "strides = [2, 1], pads = [1, 0, 2, 1], dilations = [1, 2]", 16),
        ([3, 4, 5], [2, 2, 2], "strides = [1, 1, 1]", 24),
    ],
)
def test_columns_to_image(rng, image, block, attributes, count):
    x = floats(rng, 2, 3 * math.prod(block), count)
    compare(f"y = Col2Im<{attributes}>(x, image, block)", x=x, image=image, block=block)


@pytest.mark.parametrize(("strides", "inputs"), [("[2, 2]", "p, i"), ("[1, 2]", "p, i, shape")])
def test_unpooling(rng, strides, inputs):
    window, x = f"kernel_shape = [2, 2], strides = {strides}", floats(rng, 2, 3, 6, 8 + inputs.count("shape"))
    compare(f"p, i = MaxPool<{window}>(x) y = MaxUnpool<{window}>({inputs})", x=x, shape=x.shape)


@pytest.mark.parametrize("time_axis", [0, 1])
def test_reversed_sequences(rng, time_axis):
    nodes = f"y = ReverseSequence<time_axis = {time_axis}, batch_axis = {1 - time_axis}>(x, n)"
    x = floats(rng, 4, 6, 3).swapaxes(0, 1 - time_axis).copy()
    model = compare(nodes, "x n", x=x, n=[6, 1, 0, 4])
    assert not any(step.remarks or step.kind == "numpy" for step in model.session.explain(model.feeds))
    for wrong in (7, -1):
        with pytest.raises(ModelError, match=r"ReverseSequence.*index"):
            model.ours(n=np.array([1, wrong, 1, 1]))


@pytest.mark.parametrize(("mode", "starts"), [("linear", [0, 4]), ("circular", [5, 17])])
@pytest.mark.parametrize("axis", [1, -2])
def test_cache_updates(rng, mode, starts, axis):
    x = floats(rng, 2, 7, 7, 4)
    before, update = x.copy(), floats(rng, 2, 7, 7, 4).take(range(3), axis)
    compare(
        f'y = TensorScatter<mode = "{mode}", axis = {axis}>(x, u, at)', "x u at", opset=24, x=x, u=update, at=starts
    )
    np.testing.assert_array_equal(x, before)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.int8])
@pytest.mark.parametrize("attributes", ["sorted = 1", "sorted = 0", "axis = 1", "axis = -2, sorted = 0"])
def test_unique(rng, attributes, dtype):
    compare(f"y, a, b, c = Unique<{attributes}>(x)", "x", "y a b c", x=rng.integers(-1, 2, (2, 30, 1)).astype(dtype))


def test_unique_of_nans_zeros_and_nothing():
    model = Model("y, a, b, c = Unique(x)", "x", "y a b c", x=np.array([np.nan, -0.0, 1, np.nan, 0], np.float32))
    y, *others = model.ours()
    assert y.tobytes() == np.array([-0.0, 1, np.nan], np.float32).tobytes()
    assert [each.tolist() for each in others] == [[1, 2, 0], [2, 0, 1, 2, 0], [2, 1, 2]]
    assert [each.shape for each in model.ours(x=np.zeros(0, np.float32))] == [(0,)] * 4


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(
    ("shape", "shortest", "skips"), [((40,), 1, 0), ((3, 25), 1, 2), ((2, 30), 2, 99), ((2, 1), 1, 1)]
)
def test_n_gram_counts(rng, mode, shape, shortest, skips):
    nodes = f"""y = TfIdfVectorizer<mode = "{mode}", min_gram_length = {shortest}, max_gram_length = 3,
        max_skip_count = {skips}, pool_int64s = [0, 2, 0, 1, 2, 2, 1, 0, 2], ngram_counts = [0, 2, 6],
        ngram_indexes = [3, 0, 4, 1, 2], weights = [0.5, 1.5, 2.0, 3.0, 0.25]>(x)"""
    compare(nodes, x=rng.integers(0, 3, shape))


@pytest.mark.parametrize(("group", "offset_group", "inputs"), [(1, 1, ""), (2, 3, ", b, m"), (3, 2, ", , m")])
def test_deformable_convolution(rng, group, offset_group, inputs):
    nodes = f"""y = DeformConv<group = {group}, offset_group = {offset_group}, strides = [2, 1], dilations = [1, 2],
        pads = [1, 0, 1, 2]>(x, w, o{inputs})"""
    x, w = floats(rng, 2, 6, 7, 8), floats(rng, 12, 6 // group, 3, 2)
    offsets, mask = 3 * floats(rng, 2, offset_group * 12, 4, 8), floats(rng, 2, offset_group * 6, 4, 8)
    compare(nodes, "x o m", x=x, w=w, o=offsets, b=floats(rng, 12), m=mask)


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_deformable_convolution_with_no_offsets_and_with_wild_ones(rng, axes):
    x, w = floats(rng, 2, 3, *[5] * axes), floats(rng, 4, 3, *[2] * axes)
    offsets = np.zeros((2, axes * 2**axes, *[4] * axes), np.float32)
    model = Model("y = DeformConv(x, w, o)", "x o", opset=22, x=x, w=w, o=offsets)
    np.testing.assert_allclose(model.ours()[0], Model("y = Conv(x, w)", x=x, w=w).theirs()[0], 1e-5, 1e-5)
    assert not model.ours(o=rng.choice(np.float32([np.nan, np.inf, -np.inf, 1e30, -9]), offsets.shape))[0].any()


GRAMS = 'mode = "TF", min_gram_length = 1, max_gram_length = 1, max_skip_count = 0, pool_int64s = [1, 2]'


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = LpPool<kernel_shape = [1], p = 0>(x)", "p is 0"),
        ("y = EyeLike(x)", "must be a matrix"),
        ("y = Det(x)", "square matrices"),
        ("y = Col2Im(x, two, two)", "does not hold the"),
        ("y = Col2Im<strides = [2, 2]>(x, two, two)", "do not all fit"),
        ("y = MaxUnpool<kernel_shape = [1]>(x, far)", "has no index 6"),
        ("n = Neg(far) y = MaxUnpool<kernel_shape = [1]>(x, n)", "negative index"),
        ("y = MaxUnpool<kernel_shape = [1]>(x, far, huge)", "too large"),
        ("y = ReverseSequence(x, two)", "do not fit"),
        ("y = TensorScatter(x, x, two)", "cannot take 2 from position 2"),
        ("y = TensorScatter(x, far)", "does not fit a cache"),
        ("y = Unique<axis = 3>(x)", "no axis 3"),
        (f"y = TfIdfVectorizer<{GRAMS}, ngram_counts = [0], ngram_indexes = [0]>(two)", "must give a column"),
        (f"y = TfIdfVectorizer<{GRAMS}, ngram_counts = [0, 1], ngram_indexes = [0]>(two)", "whole 2-grams"),
        (f"y = TfIdfVectorizer<{GRAMS}, ngram_counts = [0], ngram_indexes = [0, {2**60}]>(two)", "too large"),
        ("y = DeformConv(x, x, x)", "its offset has shape"),
        ("y = DeformConv<group = 0>(x, x, x)", "its groups do not fit"),
    ],
)
def test_bad_nodes_are_refused(nodes, message):
    x, far = np.zeros((1, 2, 3), np.float32), np.full((1, 2, 3), 6)
    with pytest.raises(ModelError, match=message):
        Model(nodes, opset=24, x=x, far=far, two=[2], huge=[1, 2, 2**60]).ours()

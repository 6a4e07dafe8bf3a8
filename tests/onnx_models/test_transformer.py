"""The operators of optimised encoders, against ONNX Runtime, which defines them."""

import numpy as np
import pytest
from text_models import S8, U8, Model, codes, floats, scales, zero_points

from exact8 import ModelError

BATCH, LENGTH, WIDTH = 3, 5, 12
FLAGS = np.int32([[1, 1, 1, 0, 0], [0, 1, 0, 1, 1], [1, 1, 1, 1, 1]])
MASKS = {
    "ends": np.int32([5, 1, 3]),
    "ends and starts": np.int32([5, 3, 4, 0, 2, 1]),
    "keys": FLAGS,
    "queries and keys": FLAGS[:, None] | np.eye(LENGTH, dtype=np.int32)[::-1],
    "one for all keys": np.int32([[1], [0], [1]]),
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_agrees(model):
    for ours, theirs in zip(model.ours(), model.theirs(fused=True), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, strict=True)
    assert not any(step.endswith("numpy") for step in model.steps())


def attention_tensors(rng, features=3 * WIDTH):
    return {"x": floats(rng, BATCH, LENGTH, WIDTH), "w": floats(rng, WIDTH, features) / 3, "b": floats(rng, features)}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("options", ["", ", unidirectional=1, mask_filter_value=-3.0", ", scale=0.3"])
def test_attention_masks(rng, mask, options):
    nodes = f"y = ms.Attention<num_heads=3{options}>(x, w, b, mask)"
    assert_agrees(Model(nodes, "x mask", **attention_tensors(rng), mask=MASKS[mask]))


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_attention_with_narrower_queries_and_keys(rng, unidirectional):
    nodes = f"y = ms.Attention<num_heads=2, qkv_hidden_sizes=[6, 6, 10], unidirectional={unidirectional}>(x, w, b)"
    assert_agrees(Model(nodes, "x w b", **attention_tensors(rng, 22)))


@pytest.mark.parametrize("shape", [(BATCH, 3), (1, 3), (BATCH, 1)])
@pytest.mark.parametrize("mask", ["mask", '""'])
def test_attention_bias(rng, shape, mask):
    nodes = f'y = ms.Attention<num_heads=3>(x, w, b, {mask}, "", extra)'
    assert_agrees(Model(nodes, "x extra", **attention_tensors(rng), mask=FLAGS, extra=floats(rng, *shape, 5, 5)))


def test_a_padded_sequence_has_the_result_that_it_has_alone(rng):
    t = attention_tensors(rng)
    model = Model("y = ms.Attention<num_heads=3>(x, w, b, mask)", "x mask", **t, mask=MASKS["ends"])
    np.testing.assert_array_equal(model.ours(x=t["x"][2:, :3], mask=np.int32([3]))[0], model.ours()[0][2:, :3])


@pytest.mark.parametrize(("dtype", "columns"), [(S8, ()), (U8, (3 * WIDTH,))])
@pytest.mark.parametrize("mask", ["ends", "keys"])
def test_quantized_attention(rng, dtype, columns, mask):
    t = attention_tensors(rng) | {"w": codes(rng, dtype, WIDTH, 3 * WIDTH), "ws": scales(rng, *columns) / 4}
    nodes = "q, s, z = DynamicQuantizeLinear(x)  y = ms.QAttention<num_heads=3>(q, w, b, s, ws, mask, z, wz)"
    model = Model(nodes, "x mask", **t, wz=zero_points(rng, dtype, *columns), mask=MASKS[mask])
    assert_agrees(model)
    assert "matmul int8" in model.steps()


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("<num_heads=5>(x, w, b)", "into 5 heads"),
        ("<num_heads=0>(x, w, b)", "into 0 heads"),
        ("<num_heads=3, qkv_hidden_sizes=[6, 12, 18]>(x, w, b)", "cannot split 36"),
        ("<num_heads=3>(x, w, b, mask)", r"a mask of shape \(5, 3\)"),
    ],
)
def test_attention_refuses(rng, node, message):
    with pytest.raises(ModelError, match=message):
        Model(f"y = ms.Attention{node}", **attention_tensors(rng), mask=FLAGS.T).ours()


def test_decoder_options_are_named_at_load_with_other_unsupported_nodes(rng):
    nodes = """a = ms.Attention<num_heads=3, do_rotary=0>(x, w, b, mask, x)
        c = ms.Attention<num_heads=3, do_rotary=1>(a, w, b)
        d = ms.QAttention<num_heads=3>(c, w, b, b, b, "", "", "", x)  y = Unheard(d)"""
    with pytest.raises(ModelError, match=r"'Unheard'.*\n.*'a'.*: past is not supported\n.*: do_rotary .*\n.*: past "):
        Model(nodes, **attention_tensors(rng), mask=FLAGS)


@pytest.mark.parametrize(
    "node", ["ms.QuickGelu(x)", "ms.QuickGelu<alpha=1.0>(x)", "SimplifiedLayerNormalization<epsilon=0.5>(x, gamma)"]
)
def test_what_the_optimiser_makes_of_swish_and_rms_norm(rng, node):
    assert_agrees(Model(f"y = {node}", x=floats(rng, BATCH, LENGTH, WIDTH), gamma=floats(rng, WIDTH)))


@pytest.mark.parametrize("skip_shape", [(BATCH, LENGTH, WIDTH), (1, LENGTH, WIDTH), (LENGTH, WIDTH)])
@pytest.mark.parametrize("optional", ["", ", beta", ", beta, bias", ', "", bias'])
def test_skip_layer_normalization(rng, skip_shape, optional):
    t = {name: floats(rng, WIDTH) for name in ("gamma", "beta", "bias")}
    nodes = f'y, "", "", sum = ms.SkipLayerNormalization<epsilon=0.01>(x, skip, gamma{optional})'
    model = Model(nodes, "x skip", "y sum", **t, x=floats(rng, BATCH, LENGTH, WIDTH), skip=floats(rng, *skip_shape))
    assert_agrees(model)
    assert not any(step.startswith("reduce") for step in model.steps())


def test_skip_layer_normalization_statistics(rng):
    x, skip = floats(rng, 2, BATCH, LENGTH, WIDTH)
    nodes = "y, mean, inverse = ms.SkipLayerNormalization(x, skip, gamma)"
    mean, inverse = Model(nodes, "x skip", "mean inverse", x=x, skip=skip, gamma=floats(rng, WIDTH)).ours()
    total = np.float64(x) + skip
    np.testing.assert_allclose(mean, total.mean(2, keepdims=True), atol=1e-6)
    np.testing.assert_allclose(inverse, 1 / total.std(2, keepdims=True), rtol=1e-6)


def embedding_model(rng, inputs):
    t = {name: floats(rng, rows, WIDTH) for name, rows in (("words", 20), ("places", 7), ("segments", 2))}
    t.update(x=rng.integers(0, 20, FLAGS.shape, np.int32), kinds=1 - FLAGS, mask=FLAGS)
    t.update(each=rng.integers(0, 7, FLAGS.shape, np.int32), shared=np.int32([[6, 5, 4, 0, 0]]))
    nodes = f"y, lengths, sum = ms.EmbedLayerNormalization({inputs})"
    return Model(nodes, "x kinds mask each", "y lengths sum", **t, gamma=floats(rng, WIDTH), beta=floats(rng, WIDTH))


@pytest.mark.parametrize("tables", ["kinds, words, places, segments", '"", words, places, ""'])
@pytest.mark.parametrize("optional", ["", ", mask", ", mask, each", ', "", shared'])
def test_embed_layer_normalization(rng, tables, optional):
    assert_agrees(embedding_model(rng, f"x, {tables}, gamma, beta{optional}"))


def test_embedding_refuses_unknown_words_and_positions(rng):
    model = embedding_model(rng, 'x, "", words, places, "", gamma, beta')
    with pytest.raises(ModelError, match="no index 20"):
        model.ours(x=FLAGS * 20)
    with pytest.raises(ModelError, match="7 positions, not for 8"):
        model.ours(x=np.zeros((1, 8), np.int32))


@pytest.mark.parametrize("node", ["Gelu(x)", "BiasGelu(x, bias)", "FastGelu(x)", "FastGelu(x, bias)"])
def test_gelu(rng, node):
    assert_agrees(Model(f"y = ms.{node}", x=floats(rng, BATCH, LENGTH, WIDTH) * 3, bias=floats(rng, WIDTH)))


@pytest.mark.parametrize(
    "options", ["alpha=0.3", "transA=1", "transB=1", "transBatchA=1", "transBatchB=1, transB=1, transA=1"]
)
def test_fused_matmul(rng, options):
    x, w = floats(rng, 2, 3, 3, 3, 3)
    assert_agrees(Model(f"y = ms.FusedMatMul<{options}>(x, w)", x=x, w=w))

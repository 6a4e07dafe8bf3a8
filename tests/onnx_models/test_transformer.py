"""The operators of optimised encoders, against ONNX Runtime, which defines them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import quantize_dynamic
from text_models import S8, U8, Model, assert_agrees, codes, floats, scales, zero_points

from exact8 import InferenceSession, ModelError

BATCH, LENGTH, WIDTH = 3, 5, 12
FLAGS = np.int32([[1, 1, 1, 0, 0], [0, 1, 0, 1, 1], [1, 1, 1, 1, 1]])
MASKS = {
    "ends": np.int32([5, 1, 3]),
    "ends and starts": np.int32([5, 3, 4, 0, 2, 1]),
    "ends and offsets": np.int32([5, 3, 4, 0, 5, 10, 15, 0, 5, 10, 15]),
    "keys": FLAGS,
    "queries and keys": FLAGS[:, None] | np.eye(LENGTH, dtype=np.int32)[::-1],
    "one for all keys": np.int32([[1], [0], [1]]),
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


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
        ("<num_heads=3, qkv_hidden_sizes=[6, 6, 18]>(x, w, b)", "cannot split 36"),
        ('<num_heads=3>(x, w, b, "", x)', "a past of shape"),
        ("<num_heads=3, do_rotary=1, rotary_embedding_dim=6>(x, w, b)", "cannot rotate 6 of 4"),
        ("<num_heads=3>(x, w, b, mask)", r"a mask of shape \(5, 3\)"),
    ],
)
def test_attention_refuses(rng, node, message):
    with pytest.raises(ModelError, match=message):
        Model(f"y = ms.Attention{node}", **attention_tensors(rng), mask=FLAGS.T).ours()


def test_forms_that_cannot_run_are_named_at_load_with_other_unsupported_nodes(rng):
    nodes = """a = ms.Attention<num_heads=3, past_present_share_buffer=1>(x, w, b, mask, x)
        c = ms.MultiHeadAttention<num_heads=3>(a, a, a, "", "", "", a, a, mask, mask)  y = Unheard(c)"""
    with pytest.raises(ModelError, match=r"'Unheard'.*\n.*'a'.*needs past_sequence_length\n.*: cache_indirection "):
        Model(nodes, **attention_tensors(rng), mask=FLAGS)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("y = ms.Attention<num_heads=0>(x, x)", "num_heads is 0"),
        ("y = ms.Attention<num_heads=3, qkv_hidden_sizes=[6, 12, 18]>(x, x)", "cannot split"),
        ("y, p = ms.Attention<num_heads=3, qkv_hidden_sizes=[6, 6, 18]>(x, x)", "values of one width"),
        ("y, p, q = ms.Attention<num_heads=3>(x, x)", "more than 2 outputs"),
        ('y = ms.MultiHeadAttention<num_heads=3>(x, x, x, "", "", "", x)', "past_key needs past_value"),
        ('y = ms.MultiHeadAttention<num_heads=3>(x, "", x)', "value needs key"),
        ("y = ms.RotaryEmbedding<rotary_embedding_dim=2>(x, x, x, x)", "needs num_heads"),
        ('y = ms.EmbedLayerNormalization(x, x, x, x, "", x, x)', "segment_ids needs segment_embedding"),
        ('y = ms.FusedConv<activation="Gelu">(x, x)', "activation is 'Gelu'"),
        ('y = ms.FusedConv<activation="Clip", activation_params=[0.0]>(x, x)', "needs 2 activation_params"),
        ('y = ms.FusedGemm<activation="Selu", activation_alpha=1.0>(x, x)', "activation_gamma is missing"),
        ('y = Conv<auto_pad="FULL">(x, x)', "auto_pad is 'FULL'"),
        ("y = ConvTranspose<group=0>(x, x)", "group is 0"),
        ("y = MaxPool<kernel_shape=[2], strides=[1, 1]>(x)", "different numbers of axes"),
        ("y = AveragePool<kernel_shape=[0]>(x)", "must be from 1"),
        ('y = Resize<mode="area">(x, x, x)', "mode is 'area'"),
        ("y = LpNormalization<p=3>(x)", "p is 3"),
    ],
)
def test_what_suits_no_input_is_refused_at_load(node, message):
    with pytest.raises(ModelError, match=message):
        Model(node, x=np.zeros((1, 1, 1), np.float32))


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


@pytest.mark.parametrize("optional", ["", ", bias"])
@pytest.mark.parametrize("outputs", ['y, "", "", sum', "y, mean, inverse, sum"])
def test_skip_simplified_layer_normalization(rng, optional, outputs):
    t = {name: floats(rng, WIDTH) for name in ("gamma", "bias")}
    nodes = f"{outputs} = ms.SkipSimplifiedLayerNormalization<epsilon=0.01>(x, skip, gamma{optional})"
    x, skip = floats(rng, 2, BATCH, LENGTH, WIDTH)
    assert_agrees(Model(nodes, "x skip", outputs.replace('"",', "").replace(",", ""), **t, x=x, skip=skip))


@pytest.mark.parametrize("dtype", [U8, S8])
@pytest.mark.parametrize("has_segments", [False, True])
@pytest.mark.parametrize("mask", ["mask", '""'])
def test_quantized_embed_layer_normalization(rng, dtype, has_segments, mask):
    t = {"x": rng.integers(0, 20, FLAGS.shape, np.int32), "kinds": 1 - FLAGS, "mask": FLAGS}
    for name, rows in {"w": (20,), "p": (7,), "s": (2,), "g": (), "b": ()}.items():
        t |= {name: codes(rng, dtype, *rows, WIDTH), f"{name}s": scales(rng), f"{name}z": zero_points(rng, dtype)}
    kinds, s, ss, sz = ("kinds", "s", "ss", "sz") if has_segments else ['""'] * 4
    inputs = f"x, {kinds}, w, p, {s}, g, b, {mask}, ws, ps, {ss}, gs, bs, wz, pz, {sz}, gz, bz"
    assert_agrees(Model(f"y, lengths = ms.QEmbedLayerNormalization({inputs})", "x kinds mask", "y lengths", **t))


def test_gemm_fast_gelu_is_its_two_parts(rng):
    nodes = "y = ms.GemmFastGelu(x, w, b)  product = MatMul(x, w)  apart = ms.FastGelu(product, b)"
    np.testing.assert_array_equal(*Model(nodes, outputs="y apart", **attention_tensors(rng)).ours())


@pytest.mark.parametrize("activation", ["Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "HardSwish", "Clip"])
@pytest.mark.parametrize("optional", ["", ", b, z"])
def test_fused_conv(rng, activation, optional):
    parameters = "[0.3]" if activation == "LeakyRelu" else "[0.3, 0.6]"
    nodes = f'y = ms.FusedConv<activation="{activation}", activation_params={parameters}, group=2>(x, w{optional})'
    t = {"x": floats(rng, 2, 4, 5, 6), "w": floats(rng, 6, 2, 2, 3), "b": floats(rng, 6), "z": floats(rng, 2, 6, 4, 4)}
    assert_agrees(Model(nodes, "x z", **t))


@pytest.mark.parametrize(
    "activation",
    [
        "Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "Elu", "Celu", "Selu", "Softplus", "Softsign",
        "ThresholdedRelu", "ScaledTanh", "ParametricSoftplus",
    ],
)  # fmt: skip
def test_fused_gemm(rng, activation):
    parameters = "activation_alpha=0.3, activation_beta=0.6, activation_gamma=2.0"
    nodes = f'y = ms.FusedGemm<activation="{activation}", {parameters}, transB=1, alpha=0.5>(x, w, c)'
    assert_agrees(Model(nodes, x=floats(rng, 5, 7), w=floats(rng, 9, 7), c=floats(rng, 9)))


def rewritten(model, path):
    """The model becomes that file. Returns its operators."""
    model.data, model.session = path.read_bytes(), InferenceSession(path)
    return {node.op_type for node in onnx.load(path).graph.node}


def test_what_the_dynamic_quantizer_makes_of_a_decoder(rng, tmp_path):
    nodes = """e, lengths = ms.EmbedLayerNormalization(ids, kinds, words, places, segments, gamma, beta, mask)
        y, present = ms.Attention<num_heads=3, unidirectional=1>(e, w, b, "", past)"""
    t = {name: floats(rng, rows, WIDTH) for name, rows in (("words", 20), ("places", 7), ("segments", 2))}
    t.update(ids=rng.integers(0, 20, FLAGS.shape, np.int32), kinds=1 - FLAGS, mask=FLAGS, **attention_tensors(rng))
    t.update(gamma=floats(rng, WIDTH), beta=floats(rng, WIDTH), past=floats(rng, 2, BATCH, 3, 2, 4))
    model, path = Model(nodes, "ids kinds mask past", "y present lengths", **t), tmp_path / "model.onnx"
    typed = onnx.load_from_string(model.data)
    for port, result in zip(typed.graph.output, model.ours(), strict=True):
        port.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(result.dtype)
    quantize_dynamic(typed, path, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT}, reduce_range=True)
    assert {"QEmbedLayerNormalization", "QAttention"} <= rewritten(model, path)
    assert_agrees(model)


def test_what_a_session_saves_of_a_classifier(rng, tmp_path):
    nodes = """c = Conv(x, filters)  r = Clip(c, low, high)  f = Flatten(r)  g = Gemm(f, w)  y = Tanh(g)"""
    t = {"x": floats(rng, 2, 3, 4, 4), "filters": floats(rng, 2, 3, 3, 3), "w": floats(rng, 8, 5) / 9}
    model, options = Model(nodes, **t, low=0.0, high=6.0), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "model.onnx")
    onnxruntime.InferenceSession(model.data, options, ["CPUExecutionProvider"])
    assert {"FusedConv", "FusedGemm"} <= rewritten(model, tmp_path / "model.onnx")
    assert_agrees(model)

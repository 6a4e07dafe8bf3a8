"""Attention with a past, and rotary embeddings, against ONNX Runtime wherever its CPU provider runs them."""

import hashlib
import itertools

import numpy as np
import onnx
import pytest
from guard_search import segments_of
from text_models import S8, U8, Model, assert_agrees, codes, floats

from exact8 import InferenceSession, ModelError

HEADS, DEPTH = 3, 4
WIDTH = HEADS * DEPTH
MASKS = ['""', "ends", "offsets", "flags", "pairs"]
DECODER_HASH = "c4bfcb0e2bfb1f2ff25baa30d5188c79"


def tensors(batch=2, length=3, past=4, keys=None):
    rng, keys = np.random.default_rng(0), keys or length
    total, ends = past + keys, rng.integers(1, past + keys + 1, batch, np.int32)
    t = {"x": floats(rng, batch, length, WIDTH), "w": floats(rng, WIDTH, 3 * WIDTH) / 3, "b": floats(rng, 3 * WIDTH)}
    t["k"], t["v"] = floats(rng, 2, batch, keys, WIDTH)
    t["kh"], t["vh"] = floats(rng, 2, batch, HEADS, keys, DEPTH)
    t["pk"], t["pv"] = t["past"] = floats(rng, 2, batch, HEADS, past, DEPTH)
    t["pairs"] = rng.integers(0, 2, (batch, length, total), np.int32) | (np.arange(total) == 0)
    t.update(ends=ends, flags=t["pairs"][:, 0].copy(), offsets=np.append(ends, np.zeros(2 * batch + 2, np.int32)))
    t.update(bounds=np.append(ends, np.minimum(ends // 2, past)), extra=floats(rng, 1, HEADS, length, total))
    return t | {
        "s": 0.003,
        "z": U8(128),
        "q": codes(rng, U8, *t["x"].shape),
        "qw": codes(rng, S8, WIDTH, 3 * WIDTH) // 2,
    }


@pytest.mark.parametrize("mask", [*MASKS, "bounds"])
@pytest.mark.parametrize(("past", "unidirectional"), [(4, 0), (4, 1), (0, 1)])
@pytest.mark.parametrize(
    "node", ["Attention<{}>(x, w, b, {}, past)", 'QAttention<{}>(q, qw, b, s, s, {}, z, "", past)']
)
def test_past_and_present(mask, past, unidirectional, node):
    nodes = "y, present = ms." + node.format(f"num_heads=3, unidirectional={unidirectional}", mask)
    model = Model(nodes, "x q past flags ends", "y present", **tensors(past=past))
    assert_agrees(model)
    assert any(step.startswith("attention") for step in model.steps())


def test_a_present_without_a_past():
    assert_agrees(Model("y, present = ms.Attention<num_heads=3>(x, w)", outputs="y present", **tensors()))


def test_a_square_mask_for_the_longest_sequence_is_cut_to_this_step():
    square = np.random.default_rng(0).integers(0, 2, (2, 1, 9, 9), np.int32)
    nodes = "y = ms.Attention<num_heads=3>(x, w, b, square, past)  same = ms.Attention<num_heads=3>(x, w, b, cut, past)"
    model = Model(nodes, "x past square", "y same", **tensors(), square=square, cut=square[:, 0, 4:7, :7])
    np.testing.assert_array_equal(*model.ours())


def test_a_shared_buffer_is_filled_in_place():
    t = tensors()
    y, present = Model('y, p = ms.Attention<num_heads=3>(x, w, b, "", past)', outputs="y p", **t).ours()
    nodes = 'y, p = ms.Attention<num_heads=3, past_present_share_buffer=1>(x, w, b, "", past, "", n)'
    t["past"] = np.pad(t["past"], [(0, 0)] * 3 + [(0, 5), (0, 0)], constant_values=9)
    model = Model(nodes, "x past n", "y p", **t, n=np.int32([4]))
    model.check(y, np.concatenate([present, t["past"][:, :, :, 7:]], 3), peer=False)
    for filled in (-1, 7):
        with pytest.raises(ModelError, match="past_sequence_length"):
            model.ours(n=np.int32([filled]))


@pytest.mark.parametrize("width", [2, DEPTH])
def test_do_rotary_is_neox_rotation_of_queries_and_keys(width):
    angles = np.arange(7)[:, None] / 10000 ** (np.arange(0, width, 2) / width)
    t = tensors() | {"cos": np.float32(np.cos(angles)), "sin": np.float32(np.sin(angles)), "first": [4]}
    apart = f"""product = MatMul(x, w)  all = Add(product, b)  a, c, d = Split<axis=2, num_outputs=3>(all)
        ra = ms.RotaryEmbedding<num_heads=3, rotary_embedding_dim={width}>(a, first, cos, sin)
        rc = ms.RotaryEmbedding<num_heads=3, rotary_embedding_dim={width}>(c, first, cos, sin)
        y, keys, values = ms.MultiHeadAttention<num_heads=3>(ra, rc, d, "", "", "", pk, pv)"""
    y, *present = Model(apart, outputs="y keys values", **t).theirs()
    nodes = f'y, p = ms.Attention<num_heads=3, do_rotary=1, rotary_embedding_dim={width}>(x, w, b, "", past)'
    for ours, theirs in zip(Model(nodes, "x past", "y p", **t).ours(), (y, present), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("options", ["", ", unidirectional=1, scale=0.3, mask_filter_value=-3.0"])
@pytest.mark.parametrize(
    ("inputs", "past", "keys"),
    [('k, v, "", {}', 0, 5), ("k, v, b, {}, extra, pk, pv", 4, 3), ("kh, vh, b, {}, extra", 0, 5)],
)
def test_multi_head_attention(mask, options, inputs, past, keys):
    nodes = f"y, keys, values = ms.MultiHeadAttention<num_heads=3{options}>(x, {inputs.format(mask)})"
    model = Model(nodes, "x k v kh vh pk pv flags", "y keys values", **tensors(past=past, keys=keys))
    assert_agrees(model)
    assert any(step.startswith("attention") for step in model.steps())


def test_multi_head_attention_with_wider_values():
    t = tensors(past=0)
    t.update(v=np.concatenate([t["v"], t["k"]], 2), b=np.append(t["b"], t["x"][0, 0]))
    assert_agrees(Model("y = ms.MultiHeadAttention<num_heads=3>(x, k, v, b)", "x k v", **t))


def test_multi_head_attention_with_a_shared_buffer_and_its_scores():
    nodes = 'y, keys, values, qk = ms.MultiHeadAttention<num_heads=3>(x, k, v, b, "", "", pk, pv, n)'
    model = Model(nodes, "x k v pk pv n", "y keys values qk", **tensors(past=8), n=np.int32([2]))
    typed = onnx.load_from_string(model.data)
    typed.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT  # ONNX Runtime cannot infer it.
    model.data = typed.SerializeToString()
    assert_agrees(model)


def test_packed_inputs_are_the_separate_ones():
    t = tensors()
    packed = np.stack([t[name].reshape(2, 3, HEADS, DEPTH) for name in "xkv"], 3)
    nodes = """y = ms.MultiHeadAttention<num_heads=3>(x, k, v, b)
        two = ms.MultiHeadAttention<num_heads=3>(x, kv, "", b)
        three = ms.MultiHeadAttention<num_heads=3>(qkv, "", "", b)"""
    y, *others = Model(nodes, "x kv qkv", "y two three", **t, qkv=packed, kv=packed[:, :, :, 1:].copy()).ours()
    np.testing.assert_array_equal(others, [y, y])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("x", "does not pack 3"),
        ("x, k, vh", "do not fit"),
        ("x, k, v, ends", "a bias of shape"),
        ("x, k, v, b, pairs", "a mask of shape"),
        ('x, k, v, b, "", extra', "do not broadcast"),
        ('x, k, v, b, "", "", past, past', "a past of shape"),
        ('x, k, v, b, "", "", pk, kh', "a past of shape"),
        ("x, pk, vh", "heads of shapes"),
    ],
)
def test_multi_head_attention_refuses(inputs, message):
    with pytest.raises(ModelError, match=message):
        Model(f"y = ms.MultiHeadAttention<num_heads=3>({inputs})", **tensors()).ours()


def rotary_tensors(width=DEPTH):
    rng = np.random.default_rng(0)
    t = dict(zip(("cos", "sin"), floats(rng, 2, 9, width // 2), strict=True), ids=rng.integers(0, 9, (2, 3)))
    return tensors() | t | {"each_cos": t["cos"][t["ids"]], "each_sin": t["sin"][t["ids"]], "first": [6]}


@pytest.mark.parametrize("x", ["x", "kh"])
@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("width", [0, 2])
@pytest.mark.parametrize(
    "node",
    [
        "RotaryEmbedding<{}>({}, cos, sin, ids)",
        "RotaryEmbedding<{}>({}, each_cos, each_sin)",
        "ms.RotaryEmbedding<{}>({}, ids, cos, sin)",
        "ms.RotaryEmbedding<{}>({}, first, cos, sin)",
    ],
)
def test_rotary_embedding(x, interleaved, width, node):
    heads = ", num_heads=3" if width or "ms." not in node else ""
    nodes = "y = " + node.format(f"interleaved={interleaved}, rotary_embedding_dim={width}{heads}", x)
    assert_agrees(Model(nodes, f"{x} ids first", opset=23, **rotary_tensors(width or DEPTH)))


def test_rotary_embedding_refuses_what_its_cache_lacks():
    model = Model("y = ms.RotaryEmbedding(x, first, cos, sin)", "x first cos sin", **rotary_tensors())
    with pytest.raises(ModelError, match="no index 9"):
        model.ours(first=np.int64([7]))
    with pytest.raises(ModelError, match="cannot rotate"):
        model.ours(sin=np.zeros((9, 1), np.float32))


@pytest.mark.parametrize(
    "nodes",
    [
        "y, p = ms.Attention<num_heads=3, unidirectional=1, do_rotary=1>(x, w, b, flags, past)",
        """r = ms.RotaryEmbedding(x, first, cos, sin)
        y, p, other = ms.MultiHeadAttention<num_heads=3, unidirectional=1>(r, r, x, b, flags, "", pk, pv)""",
    ],
)
def test_one_plan_serves_every_batch_length_and_past(nodes):
    cache = ["batch", HEADS, "past", DEPTH]
    axes = {"x": ["batch", "length", WIDTH], "flags": ["batch", "total"], "past": [2, *cache], "pk": cache, "pv": cache}
    model = Model(nodes, " ".join(axes), "y p", **rotary_tensors() | {"first": [1]})
    named = onnx.load_from_string(model.data)
    for port in named.graph.input:
        port.CopyFrom(onnx.helper.make_tensor_value_info(port.name, port.type.tensor_type.elem_type, axes[port.name]))
    session, counts = InferenceSession(named), []
    for sizes in itertools.product((2, 1, 3), (5, 1, 2), (4, 0, 1, 9)):
        feeds = {name: array for name, array in tensors(*sizes).items() if name in axes}
        for ours, alone in zip(session.run(None, feeds), model.ours(**feeds), strict=True):
            np.testing.assert_array_equal(ours, alone, strict=True)
        counts.append(sum(map(len, segments_of(session))))
    assert counts[-1] == 1, counts


def test_the_bits_are_the_same_on_every_back_end(isa):
    nodes = """a, p = ms.Attention<num_heads=3, unidirectional=1, do_rotary=1>(x, w, b, flags, past, extra)
        r = ms.RotaryEmbedding<interleaved=1>(a, ids, cos, sin)
        m = ms.MultiHeadAttention<num_heads=3>(r, r, a, b, ends, "", pk, pv)
        y = ms.SkipSimplifiedLayerNormalization(m, x, gamma)"""
    t = rotary_tensors()
    results = Model(nodes, "x past pk pv flags ids", "y p", **t, gamma=t["b"][:WIDTH]).ours()
    assert hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest()[:32] == DECODER_HASH

"""Weights in blocks: the bits that docs/arithmetic.md defines, and the meaning that ONNX Runtime gives the file."""

import ml_dtypes
import numpy as np
import oracle
import pytest
from support import assert_same
from text_models import U8, Model, codes, floats

from exact8 import ModelError

F32 = np.float32


def packed(unsigned, bits):
    even = np.pad(unsigned, [(0, 0)] * (unsigned.ndim - 1) + [(0, unsigned.shape[-1] % 2)])
    return unsigned if bits == 8 else even[..., 0::2] | even[..., 1::2] << 4


class Weights:
    """[channel, block, position]. The first channel has only the highest code, and the second the lowest."""

    def __init__(self, rng, bits, block, depth, channels, zero_points=None, scales=F32):
        self.bits, self.block, self.depth, shape = bits, block, depth, (channels, -(-depth // block))
        self.codes = rng.integers(0, 2**bits, (*shape, block), U8)
        self.codes[0], self.codes[1:2] = 2**bits - 1, 0
        self.scales = (floats(rng, *shape) / 2**bits).astype(scales).astype(F32)
        self.zeros, self.tensors = np.full(shape, 2 ** (bits - 1)), {"b": packed(self.codes, bits), "s": self.scales}
        if zero_points == "packed":
            self.zeros = rng.integers(0, 2**bits, shape, U8)
            self.zeros[:2, 0] = (0, 2**bits - 1)[:channels]
            self.tensors["z"] = packed(self.zeros, bits)
        elif zero_points == "float":
            self.zeros = self.tensors["z"] = rng.uniform(0, 2**bits, shape).astype(F32)

    def matmul(self, x, level, **more):
        names = ", ".join(["x, b, s", "z" if "z" in self.tensors else '""', *(['"", bias'] if "bias" in more else [])])
        sizes = f"K={self.depth}, N={len(self.codes)}, bits={self.bits}, block_size={self.block}"
        return Model(f"y = ms.MatMulNBits<{sizes}, accuracy_level={level}>({names})", x=x, **self.tensors | more)

    def dequantized(self):
        reals = (self.codes.astype(F32) - self.zeros.astype(F32)[..., None]) * self.scales[..., None]
        return reals.reshape(len(reals), -1)[:, : self.depth]

    @oracle.quiet
    def integer_product(self, x):
        blocks = np.pad(x, [(0, 0), (0, -self.depth % self.block)]).reshape(len(x), -1, self.block)
        largest = abs(blocks).max(axis=2, keepdims=True)
        is_usable = np.isfinite(largest) & (largest >= 2.0**-120)
        rows = np.where(is_usable, np.rint(blocks * (F32(127) / largest)), 0).astype(np.int64)
        row_scales = np.where(np.isfinite(largest), largest / F32(127), F32("nan"))
        total = np.zeros((len(x), len(self.codes)), F32)
        for at in range(blocks.shape[1]):
            sums, row_sums = rows[:, at] @ self.codes[:, at].T.astype(np.int64), rows[:, at].sum(axis=1, keepdims=True)
            if self.zeros.dtype == F32:
                steps = oracle.fma(-row_sums.astype(F32), self.zeros[:, at], sums.astype(F32))
            else:
                steps = (sums - row_sums * self.zeros[:, at].astype(np.int64)).astype(F32)
            total = oracle.fma(steps, self.scales[:, at] * row_scales[:, at], total)
        return total

    def float_product(self, x):
        total = np.zeros((len(x), len(self.codes)), F32)
        for column, weights in zip(x.T, self.dequantized().T, strict=True):
            total = oracle.fma(column[:, None], weights, total)
        return total


LAYOUTS = [
    (4, 32, None, ml_dtypes.bfloat16),
    (4, 16, "packed", np.float16),
    (4, 128, "float", F32),
    (8, 64, "packed", F32),
    (8, 32, None, np.float16),
]


@pytest.mark.parametrize(("bits", "block", "zero_points", "scales"), LAYOUTS)
def test_both_products_have_their_defined_bits(isa, bits, block, zero_points, scales):
    rng = np.random.default_rng(block)
    for depth, channels in ((3 * block, 70), (17 * block + 5, 3), (3, 1)):
        weights = Weights(rng, bits, block, depth, channels, zero_points, scales)
        x = floats(rng, 140, depth)
        x[0], x[1], x[2], x[3, :2], x[4, -1], x[5, 0] = 3, -3, 0, (127, 62.5), np.inf, np.nan
        x[6] *= F32(2.0**-125)
        for level, wanted in ((4, weights.integer_product(x)), (0, weights.float_product(x))):
            model = weights.matmul(x, level)
            for rows in (1, 2, 3, 5, 7, 11, 140):
                assert_same(model.ours(x=x[:rows])[0], wanted[:rows])


@pytest.mark.parametrize("bits", [4, 8])
def test_the_longest_block_of_the_largest_codes_is_exact(isa, bits):
    weights, x = Weights(np.random.default_rng(0), bits, 65536, 65536, 2, "packed"), np.ones((2, 65536), F32)
    x[1] = -1
    assert_same(weights.matmul(x, 4).ours()[0], weights.integer_product(x))


@pytest.mark.parametrize("block", [16, 32, 64, 128, 256])
@pytest.mark.parametrize(("bits", "zero_points"), [(4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed")])
def test_matmuls_agree_with_onnx_runtime(bits, zero_points, block):
    rng = np.random.default_rng(block)
    weights = Weights(rng, bits, block, 2 * block + 24, 37, zero_points)
    x, bias = rng.integers(-127, 128, (2, 5, weights.depth)).astype(F32) / 64, floats(rng, 37)
    x[..., ::block] = 127 / 64  # So that rounding to int8 loses nothing.
    (wanted,) = weights.matmul(x, 0, bias=bias).theirs()
    for level in range(5):
        model = weights.matmul(x, level, bias=bias)
        np.testing.assert_allclose(model.ours()[0], wanted, atol=1e-4)
        assert model.steps() == [f"matmul {'int8' if level == 4 else 'float'}"]


def test_float16_activations_and_flat_parameters():
    rng = np.random.default_rng(0)
    weights, x = Weights(rng, 4, 32, 96, 20, "packed", np.float16), floats(rng, 3, 96).astype(np.float16)
    model = weights.matmul(x, 4, s=weights.scales.astype(np.float16).ravel(), z=weights.tensors["z"].ravel())
    assert_same(model.ours()[0], weights.integer_product(x.astype(F32)).astype(np.float16))
    np.testing.assert_allclose(model.ours()[0], model.theirs()[0], atol=0.1)


@pytest.mark.parametrize(("bits", "block", "zero_points"), [(4, 32, None), (4, 16, "packed"), (8, 64, "packed")])
def test_looking_up_rows(isa, bits, block, zero_points):
    weights, x = Weights(np.random.default_rng(0), bits, block, 3 * block, 70, zero_points), np.int64([[0, 69, -3, 1]])
    names, tensors = ", ".join(["b, x", *list(weights.tensors)[1:]]), dict(weights.tensors)
    tensors["b"] = tensors["b"].reshape(70, -1)
    model = Model(f"y = ms.GatherBlockQuantized<bits={bits}, block_size={block}>({names})", x=x, **tensors)
    model.check(weights.dequantized()[x])
    assert not model.ours(x=np.int64([[70, -71, 2**62]]))[0].any()


def blocked(rng, dtype, shape, axis, block):
    limits = ml_dtypes.iinfo(dtype)
    small = [-(-size // block) if at == axis else size for at, size in enumerate(shape)]
    q, z = (rng.integers(limits.min, limits.max, each, endpoint=True) for each in (shape, small))
    s, places = floats(rng, *small) / limits.max, np.arange(shape[axis]) // block
    reals = (q - z.take(places, axis)).astype(F32) * s.take(places, axis)
    return {"q": q.astype(dtype), "s": s, "z": z.astype(dtype)}, reals


CODES = [ml_dtypes.int4, ml_dtypes.uint4, np.int8, U8]


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize(
    ("axis", "block", "stays_packed"), [(0, 32, True), (0, 200, True), (0, 5, False), (1, 16, False)]
)
def test_standard_blocks_before_a_matmul(dtype, axis, block, stays_packed):
    rng = np.random.default_rng(0)
    (tensors, reals), x = blocked(rng, dtype, (75, 33), axis, block), floats(rng, 4, 75)
    model = Model(f"w = DequantizeLinear<axis={axis}, block_size={block}>(q, s, z) y = MatMul(x, w)", x=x, **tensors)
    assert_same(model.ours()[0], Model("y = MatMul(x, w)", x=x, w=reals).ours()[0])
    np.testing.assert_allclose(model.ours()[0], model.theirs()[0], atol=1e-4)
    assert ("-bit blocks" in model.session.explain(model.feeds)[-1].kernel) == stays_packed


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize(("shape", "axis", "gathered"), [((9, 75), 1, 0), ((33, 5), 0, 0), ((3, 4, 33), 2, 1)])
def test_standard_blocks_before_a_gather(dtype, shape, axis, gathered):
    (tensors, reals), x = blocked(np.random.default_rng(0), dtype, shape, axis, 16), np.int64([[3, -1, 0]])
    nodes = f"w = DequantizeLinear<axis={axis}, block_size=16>(q, s, z) y = Gather<axis={gathered}>(w, x)"
    (model := Model(nodes, x=x, **tensors)).check(reals.take(x, gathered))
    with pytest.raises(ModelError, match="has no index 102"):
        model.ours(x=x + 99)
    if dtype in CODES[:2]:
        nodes = f"y = ms.GatherBlockQuantized<gather_axis={gathered}, quantize_axis={axis}, block_size=16>(q, x, s, z)"
        Model(nodes, x=x, **tensors).check(reals.take(x, gathered))


@pytest.mark.parametrize("dtype", CODES[:2])
@pytest.mark.parametrize("scale_shape", [(), (33,)])
def test_four_bits_with_a_scale_for_the_tensor_or_each_column(dtype, scale_shape):
    rng = np.random.default_rng(0)
    q, scale = (codes(rng, U8, 75, 33) % 8).astype(dtype), np.asarray(floats(rng, *scale_shape) / 8)
    model = Model("w = DequantizeLinear(q, s) y = MatMul(x, w)", x=floats(rng, 4, 75), q=q, s=scale)
    np.testing.assert_allclose(model.ours()[0], model.theirs()[0], atol=1e-4)
    assert model.steps() == ["matmul float"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": np.zeros((5, 2, 15), U8)}, r"its B has shape \(5, 2, 15\), where \(5, 2, 16\)"),
        ({"s": np.ones((5, 1), F32)}, "its scales has shape"),
        ({"z": np.ones((5, 2), U8)}, "its zero_points has shape"),
        ({"z": np.ones((5, 1), np.int8)}, "zero points must be uint8 or float32"),
        ({"bias": np.ones(4, F32)}, "its bias has shape"),
        ({"live": "x b"}, "its B must be a constant"),
        ({"x": np.ones((2, 63), F32)}, "cannot multiply"),
    ],
)
def test_operands_that_do_not_fit_are_refused(change, message):
    weights, change = Weights(np.random.default_rng(0), 4, 32, 64, 5, "packed"), dict(change)
    with pytest.raises(ModelError, match=message):
        weights.matmul(change.pop("x", np.ones((2, 64), F32)), 4, **change).ours()


@pytest.mark.parametrize(("bits", "block", "message"), [(2, 32, "bits"), (4, 24, "power of two"), (4, 8, "from 16")])
def test_other_formats_are_refused_at_load(bits, block, message):
    weights = Weights(np.random.default_rng(0), 4, 32, 64, 5)
    weights.bits, weights.block = bits, block
    with pytest.raises(ModelError, match=message):
        weights.matmul(np.ones((2, 64), F32), 4)

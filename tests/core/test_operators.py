"""Every operator equals the oracle, over random shapes, codes and options."""

import math

import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import random_codes

from exact8 import Quantization
from exact8.kernels import base

from .cases import Case

BYTES = (np.uint8, np.int8)
# Around the widths of vectors, tiles and blocks.
SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 41, 48, 63, 65, 100, 131)


class Dice:
    """Uniform choices from one seed. Each output stage is a compilation, so few examples must spread widely."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def flip(self):
        return self.pick(False, True)

    def size(self, most=math.inf):
        return 0 if self.rng.random() < 0.02 else self.pick(*(size for size in SIZES if size <= most))

    def shape(self, rank):
        return tuple(self.size(most) for most in (3, 4, 9, math.inf)[4 - rank :])

    def broadcastable(self, shape):
        return tuple(self.pick(size, size, 1) for size in shape[self.pick(0, 0, 1, 2) :])

    def codes(self, shape, dtypes=BYTES):
        return random_codes(self.rng, shape, self.pick(*dtypes), self.pick("uniform", "mixed", "extreme"))

    def reals(self, shape):
        """Eighths make ties, and a few values are not finite."""
        values = self.pick(self.rng.normal(0, 9, shape), self.rng.integers(-254, 255, shape) / 8)
        odd = self.rng.choice([np.nan, np.inf, -np.inf, -0.0, 6e4, 1e-7], shape)
        values = np.where(self.rng.random(shape) < self.pick(0, 0.02), odd, values)
        return values.astype(self.pick(np.float16, np.float32))

    def quant(self, dtype, channels=None, near=0.125, axis=None):
        """Scales that are powers of two make ties."""
        exponents = self.rng.uniform(-1, 1, () if channels is None else self.pick((), channels))
        scale = 2 ** self.pick(np.round, np.asarray)(exponents + math.log2(near))
        zero_point = random_codes(self.rng, () if channels is None else self.pick((), channels), dtype)
        return Quantization(scale, 0 if dtype == np.int32 else self.pick(0, zero_point, zero_point // 4), axis)

    def quant_on_any_axis(self, dtype, shape, near=0.125):
        if not shape:
            return self.quant(dtype, near=near)
        axis = self.pick(None, int(self.rng.integers(-len(shape), len(shape))))
        return self.quant(dtype, shape[-1 if axis is None else axis], near, axis)

    def bias(self, channels, spread):
        dtype = self.pick(None, None, np.int32, np.int32, np.float16, np.float32, np.float64)
        return dtype and self.rng.normal(0, spread * (64 if dtype == np.int32 else 1), channels).astype(dtype)

    def rounding(self):
        return self.pick("half_even", "half_away")

    def output(self, shape, spread, kinds=("sums", np.float32, np.int32, *BYTES, *BYTES)):
        """Options for a result whose real values are about `spread` in size."""
        clamp = self.pick(None, None, (-spread / 3, spread / 2), (None, 6), (-2.5, None), (-9, -1))
        options = {"relu": self.pick(False, False, True), "clamp": clamp, "rounding": self.rounding()}
        kind = self.pick(*kinds)
        if kind in ("sums", np.float32):
            return options | {"out_dtype": None if kind == "sums" else kind}
        near = spread / (self.pick(50, 1e9) if kind == np.int32 else 50)
        return options | {"out_dtype": kind, "out_quant": self.quant_on_any_axis(kind, shape, near)}


dice = st.integers(0, 2**32).map(Dice)


@pytest.fixture(autouse=True)
def _split_small_work(isa, monkeypatch):
    monkeypatch.setattr(base, "_MIN_TASK_CYCLES", 1)


def _spread(terms):
    return 100 * math.sqrt(max(terms, 1))


@given(dice)
def test_matmul(dice):
    rows, depth, columns, batch = dice.size(), dice.size(), dice.size(), dice.pick((), (), (3,), (2, 3))
    operands, options = {}, {}
    for name, matrix, free in (("a", (rows, depth), rows), ("b", (depth, columns), columns)):
        layout = dice.pick("plain", "plain", "plain", "transposed", "transposed", "vector")
        shape = (*dice.broadcastable(batch), *(matrix[::-1] if layout == "transposed" else matrix))
        operands[name] = dice.codes((depth,) if layout == "vector" else shape)
        options[f"transpose_{name}"] = layout == "transposed"
        options[f"{name}_quant"] = dice.quant(operands[name].dtype, None if layout == "vector" else free)
    shape = oracle.matmul(**operands, **options).shape
    operands["bias"] = dice.bias(columns if operands["b"].ndim > 1 else 1, _spread(depth))
    Case("matmul", operands, options | dice.output(shape, _spread(depth))).check()


def _window(dice):
    """The taps, the size of an image that they fit, and the options."""
    if dice.pick(True, False, False, False):
        return (1, 1), (dice.size(9), dice.size(9)), {"strides": dice.pick(1, 1, 2)}
    taps, strides, dilations = (dice.rng.choice([1, 1, 2, 3, most], 2) for most in (5, 4, 1))
    pads = dice.rng.integers(0, 4, (2, 2))
    padding = dice.pick("VALID", "SAME", "SAME", int(pads[0, 0]), pads[0].tolist(), pads.tolist())
    least = 1 if padding == "SAME" else (taps - 1) * dilations + 1
    return taps, least + dice.rng.integers(0, 9, 2), {"strides": strides, "dilations": dilations, "padding": padding}


@pytest.mark.parametrize("kind", ["dense or grouped", "depthwise"])
@given(dice=dice)
def test_conv2d(kind, dice):
    if kind == "depthwise":
        groups, reads, writes = max(dice.size(65), 2), 1, dice.pick(1, 1, 1, 2, 3, 9)
    else:
        groups, reads, writes = dice.pick(1, 1, 2, 3), dice.size(33), dice.size(41)
    taps, size, options = _window(dice)
    x, weights = dice.codes((dice.size(3), *size, groups * reads)), dice.codes((*taps, reads, groups * writes))
    channels, spread = groups * writes, _spread(math.prod(weights.shape[:3]))
    options |= {"groups": groups, "x_quant": dice.quant(x.dtype), "weight_quant": dice.quant(weights.dtype, channels)}
    shape = oracle.conv2d(x, weights, **options).shape
    options |= dice.output(shape, spread)
    summand = dice.codes(shape) if dice.flip() else None
    if summand is not None:
        options["summand_quant"] = dice.quant(summand.dtype, channels, spread / 200)
        if options["out_dtype"] not in (None, np.int32) and dice.flip():
            dtype = dice.pick(*BYTES)
            options |= {"presum_dtype": dtype, "presum_quant": dice.quant(dtype, channels, spread / 50)}
    Case(
        "conv2d", {"x": x, "weights": weights, "bias": dice.bias(channels, spread), "summand": summand}, options
    ).check()


@pytest.mark.parametrize("function", ["multiply", "add"])
@given(dice=dice)
def test_arithmetic(function, dice):
    shape = dice.shape(dice.pick(0, 1, 2, 3, 3, 4, 4))
    a, b = (dice.codes(dice.broadcastable(shape)) for _ in range(2))
    options = dice.output(np.broadcast_shapes(a.shape, b.shape), 100 if function == "multiply" else 20)
    quants = [dice.quant_on_any_axis(operand.dtype, operand.shape) for operand in (a, b)]
    if function == "add" and options["out_dtype"] is None:
        quants = [Quantization(0.2, quant.zero_point, quant.axis) for quant in quants]
    Case(function, {"a": a, "b": b}, options | {"a_quant": quants[0], "b_quant": quants[1]}).check()


@given(dice)
def test_quantize(dice):
    x, dtype = dice.reals(dice.shape(dice.pick(0, 1, 2, 3, 4))), dice.pick(*BYTES, np.int32)
    quant = dice.quant_on_any_axis(dtype, x.shape, 0.25)
    Case("quantize", {"x": x}, {"out_quant": quant, "out_dtype": dtype, "rounding": dice.rounding()}).check()


@given(dice)
def test_dequantize(dice):
    x = dice.codes(dice.shape(dice.pick(0, 1, 2, 3, 4)), (*BYTES, np.int32))
    quant = dice.quant_on_any_axis(x.dtype, x.shape, dice.pick(0.1, 1e-7, 1e-41, 1e36))
    Case("dequantize", {"x": x}, {"x_quant": quant, "out_dtype": dice.pick(np.float16, np.float32)}).check()


@given(dice)
def test_requantize(dice):
    x = dice.codes(dice.shape(dice.pick(0, 1, 2, 3, 4)), (*BYTES, np.int32))
    quant = dice.quant_on_any_axis(x.dtype, x.shape, 1e-8 if x.dtype == np.int32 else 0.125)
    Case("requantize", {"x": x}, {"x_quant": quant} | dice.output(x.shape, 12, (*BYTES, np.int32))).check()


@given(dice)
def test_quantize_symmetric(dice):
    Case("quantize_symmetric", {"x": dice.reals(dice.shape(dice.pick(1, 2, 2)))}, {}).check()


@given(dice)
def test_hybrid_fully_connected(dice):
    depth, channels, transposed = dice.size(), dice.size(), dice.flip()
    x = dice.reals(dice.pick((depth,), (dice.size(), depth), (dice.size(), depth)))
    weights = dice.codes((depth, channels) if transposed else (channels, depth), [np.int8])
    bias = dice.pick(None, dice.rng.normal(0, 99, channels).astype(x.dtype))
    options = {
        "weight_scale": dice.quant(np.int8, channels).scale,
        "weights_transposed": transposed,
        "relu": dice.flip(),
    }
    Case("hybrid_fully_connected", {"x": x, "weights": weights, "bias": bias}, options).check()

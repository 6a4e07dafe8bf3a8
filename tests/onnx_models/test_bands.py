"""Layers that run together in bands give what NumPy gives for each in turn."""

import numpy as np
import pytest
from support import assert_same, fenced
from text_models import S8, U8, Model, codes, convolve, dequantize, floats, quantize

from exact8 import InferenceSession
from exact8.kernels import bands as bands_kernel
from exact8.plan.fusion import bands as bands_rule
from exact8.runtime import workspaces


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def thin_bands(monkeypatch):
    monkeypatch.setattr(bands_rule, "_MIN_MAP_BYTES", 0)
    monkeypatch.setattr(bands_kernel, "_BAND_BYTES", 1)
    monkeypatch.setattr(bands_kernel, "_MIN_BAND_ROWS", 1)
    monkeypatch.setattr("exact8.kernels.base._MIN_TASK_CYCLES", 1)


def layer(outputs, side=1, stride=1, pads=None, dilation=1):
    """With `outputs` None it is depthwise."""
    pads = [side // 2 * dilation] * 4 if pads is None else pads
    return outputs, side, {"pads": pads, "strides": [stride] * 2, "dilations": [dilation] * 2}


CHAINS = {
    "inverted residual": [layer(40), layer(None, 3), layer(7)],
    "strided": [layer(17), layer(None, 3, 2), layer(9), layer(None, 5, 2)],
    "a stride above the window": [layer(5, 3), layer(6, 1, 3), layer(4, 2, 3, [0] * 4)],
    "padding beyond the window": [layer(5), layer(6, 1, pads=[5, 1, 7, 0]), layer(None, 3, pads=[6, 0, 0, 2])],
    "dilated": [layer(6, 3, dilation=3), layer(None, 3, dilation=2), layer(3, 4, pads=[0, 1, 3, 2])],
}


@pytest.mark.parametrize("chain", CHAINS)
def test_int8_chains(isa, thin_bands, chain):
    rng, nodes, layers, channels = np.random.default_rng(0), "t0 = Identity(x)", [], 3
    tensors = {"s": 1 / 16, "ws": 1 / 256, "z": U8(99), "wz": S8(0)}
    for index, (outputs, side, geometry) in enumerate(CHAINS[chain]):
        geometry = geometry | {"group": 1 if outputs else channels}
        tensors[f"w{index}"] = weights = codes(rng, S8, outputs or channels, channels // geometry["group"], side, side)
        attributes = ", ".join(f"{name}={value}" for name, value in geometry.items())
        nodes += f" t{index + 1} = QLinearConv<{attributes}>(t{index}, s, z, w{index}, ws, wz, s, z)"
        layers.append((weights, geometry))
        channels = len(weights)
    model = Model(f"{nodes} y = Identity(t{len(layers)})", x=codes(rng, U8, 1, 3, 23, 11), **tensors)
    assert " + ".join(["conv"] * len(layers)) + " int8" in model.steps()
    sessions = model.session, InferenceSession(model.data, threads=1), InferenceSession(model.data, threads=5)
    for shape in [(1, 3, 23, 11), (3, 3, 40, 9), (2, 3, 6, 30)]:
        x = expected = codes(rng, U8, *shape)
        for weights, geometry in layers:
            real = convolve(dequantize(expected, 1 / 16, 99), dequantize(weights, 1 / 256), **geometry)
            expected = quantize(real, 1 / 16, U8(99))
        for session in sessions:
            assert_same(session.run(None, {"x": fenced(x)})[0], expected)


POOLED = """
    c = Conv<pads=[1, 1, 1, 1]>(x, w)  r = Relu(c)
    p = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(r)
    d = Conv<group=18, pads=[1, 1, 1, 1]>(p, taps)  e = Add(d, other)  y = AveragePool<kernel_shape=[2, 2]>(e)
"""


def test_float_layers_pooling_and_an_operand(isa, thin_bands):
    rng = np.random.default_rng(0)
    tensors = {"x": floats(rng, 2, 3, 37, 13), "w": floats(rng, 18, 3, 3, 3), "taps": floats(rng, 18, 1, 3, 3)}
    tensors["other"] = floats(rng, 2, 18, 19, 7)
    fused, apart = Model(POOLED, "x other", **tensors), Model(POOLED, "x other", "y r p e", **tensors)
    assert "conv + max pool + conv + sum pool float" in fused.steps()
    assert not any("+" in step for step in apart.steps())
    for threads in (1, 3):
        assert_same(InferenceSession(fused.data, threads=threads).run(None, fused.feeds)[0], apart.ours()[0])
    np.testing.assert_allclose(fused.ours()[0], fused.theirs()[0], rtol=1e-4, atol=1e-4)


def test_a_map_with_another_reader_is_stored(thin_bands):
    rng = np.random.default_rng(0)
    nodes = "c = Conv(x, w)  d = Conv<pads=[1, 1, 1, 1]>(c, v)  y = Add(c, d)"
    model = Model(nodes, x=floats(rng, 1, 8, 20, 9), w=floats(rng, 8, 8, 1, 1), v=floats(rng, 8, 8, 3, 3))
    assert not any("+" in step for step in model.steps())
    np.testing.assert_allclose(model.ours()[0], model.theirs()[0], rtol=1e-4, atol=1e-4)


def test_a_line_without_a_partner_reads_inside_the_workspace(isa, rng, thin_bands, monkeypatch):
    """A depthwise convolution takes lines in pairs. The fourth line's window would start in the last of the eight."""
    monkeypatch.setattr(workspaces, "_spares", [])
    monkeypatch.setattr(workspaces, "_room_to_grow", lambda size: size)
    monkeypatch.setattr(workspaces, "huge_empty", lambda size: fenced(np.zeros(size, U8)))
    monkeypatch.setattr(bands_kernel, "_MIN_BAND_ROWS", 1000)
    nodes = "c = Conv(x, w)  y = Conv<group=16, strides=[2, 2]>(c, taps)"
    tensors = {"x": floats(rng, 1, 4, 8, 40), "w": floats(rng, 16, 4, 1, 1), "taps": floats(rng, 16, 1, 3, 3)}
    fused, apart = Model(nodes, **tensors), Model(nodes, "x", "y c", **tensors)
    assert "conv + conv float" in fused.steps()
    assert_same(InferenceSession(fused.data, threads=1).run(None, fused.feeds)[0], apart.ours()[0])


@pytest.mark.parametrize(
    ("window", "count", "longest"),
    [
        ("kernel_shape=[3, 1], pads=[1, 0, 1, 0]", 40, 16),
        ("kernel_shape=[9, 1], pads=[4, 0, 4, 0]", 12, 4),
        ("kernel_shape=[1, 2], pads=[0, 0, 0, 1]", 40, 16),
        ("kernel_shape=[2, 1], dilations=[40, 1]", 2, 1),
    ],
)
def test_a_chain_ends_before_its_bands_grow_tall(rng, thin_bands, monkeypatch, window, count, longest):
    monkeypatch.setattr(bands_rule, "_MAX_BAND_BYTES", 2**40)  # The open channels count as many.
    nodes = " ".join(f"t{index + 1} = MaxPool<{window}>(t{index})" for index in range(count))
    model = Model(nodes, "t0", f"t{count}", t0=floats(rng, 1, 16, 90, 3))
    assert max(step.count("max pool") for step in model.steps()) == longest
    assert_same(model.ours()[0], model.theirs()[0])


def test_lines_too_long_for_the_cache_are_not_banded(rng, thin_bands, monkeypatch):
    monkeypatch.setattr(bands_rule, "_MAX_BAND_BYTES", 100)
    tensors = {"x": floats(rng, 1, 8, 20, 9), "w": floats(rng, 8, 8, 1, 1)}
    assert not any("+" in step for step in Model("c = Conv(x, w)  y = Conv(c, w)", **tensors).steps())

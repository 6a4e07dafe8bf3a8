"""Winograd's convolution gives the direct sums, up to the edge of its bound, and is not used past it."""

import numpy as np
import pytest
from backends import BACK_ENDS, use
from support import random_codes

import exact8
from exact8 import Quantization
from exact8.kernels.conv import winograd

from .cases import Case

WITH_WINOGRAD = [name for name, isa in BACK_ENDS.items() if isa.word_dot]


@pytest.fixture(params=WITH_WINOGRAD)
def wherever_exact(request, monkeypatch):
    """Gives the fewest input channels that it takes."""
    use(request.param, monkeypatch)
    monkeypatch.setattr(winograd, "pays", lambda *_: True)
    return 2 * BACK_ENDS[request.param].lanes


def check(x, weights, *, expected=True, **options):
    case = Case("conv2d", {"x": x, "weights": weights}, options)
    assert ("Winograd" in repr(case.configure())) == expected
    case.check()


@pytest.mark.parametrize("dtype", ["u1", "i1"])
@pytest.mark.parametrize(
    ("shape", "outputs", "padding"),
    [((1, 1, 1, 16), 1, 1), ((2, 13, 18, 17), 33, 1), ((3, 30, 3, 48), 20, 0), ((1, 9, 110, 31), 70, ((3, 0), (0, 7)))],
)
def test_ragged_shapes(wherever_exact, dtype, shape, outputs, padding):
    rng, shape = np.random.default_rng(0), (*shape[:-1], shape[-1] - 16 + wherever_exact)
    x, weights = random_codes(rng, shape, dtype), random_codes(rng, (3, 3, shape[-1], outputs), "i1")
    check(x, weights, padding=padding, x_quant=Quantization(1, 7))
    check(
        x, weights.view("u1") ^ 128, padding=padding, weight_quant=Quantization(1, 128), out_quant=Quantization(900, 99)
    )


def test_the_largest_transformed_patch(wherever_exact):
    signs = np.array([1, 0, -1, 0, 1, 0])
    x = np.repeat(np.where(np.outer(signs, signs) > 0, 255, 0).astype(np.uint8)[None, :, :, None], 32, -1)
    check(np.concatenate([x, ~x]), np.full((3, 3, 32, 4), -128, np.int8))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("total", "is_safe"), [(131586, True), (131587, False)])
def test_edge_of_the_bound_on_the_sum(wherever_exact, sign, total, is_safe):
    weights = np.diff(np.linspace(0, total, 9 * 128 + 1).astype(int)).reshape(3, 3, 128, 1) * sign
    assert (abs(weights.sum()) * 255 < 2**25) == is_safe
    check(np.full((1, 7, 7, 128), 255, np.uint8), weights.astype(np.int8), expected=is_safe)


@pytest.mark.parametrize(("weight", "zero_point"), [(255, 0), (0, 255)])
def test_the_largest_transformed_weight(wherever_exact, weight, zero_point):
    weights = np.full((3, 3, 32, 2), weight, np.uint8)
    check(np.full((1, 6, 6, 32), 255, np.uint8), weights, weight_quant=Quantization(1, zero_point))


@pytest.mark.parametrize("channels", [63, 64, 65, 79, 127, 128, 130])
def test_channels_around_a_slice(wherever_exact, channels):
    rng = np.random.default_rng(channels)
    check(random_codes(rng, (1, 35, 34, channels), "u1"), random_codes(rng, (3, 3, channels, 17), "i1"), padding=1)


@pytest.mark.parametrize("name", WITH_WINOGRAD)
def test_it_is_chosen_for_many_pixels(name, monkeypatch):
    use(name, monkeypatch)

    def is_used(side, channels, **options):
        x, weights = exact8.TensorInfo((1, side, side, channels), "u1"), np.ones((3, 3, channels, channels), np.int8)
        return "Winograd" in repr(exact8.Conv2D(padding=1, **options).configure(x, weights))

    assert is_used(56, 64)
    assert is_used(14, 256)
    assert not any([is_used(7, 512), is_used(56, 3), is_used(56, 64, strides=2), is_used(56, 64, dilations=2)])

"""Convolutions that read their input in place or keep it in registers, around the sizes at which they change course."""

import itertools
import mmap

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support import assert_same, fenced, random_codes

from exact8 import Quantization

from .cases import Case


def check(rng, shape, weights, *, dtype="u1", weight_zero_point=0, summand=False, **options):
    x, filters = random_codes(rng, shape, dtype), random_codes(rng, weights, "i1")
    operands = {"x": x, "weights": filters, "bias": rng.normal(size=weights[-1]).astype(np.float32)}
    options |= {
        "x_quant": Quantization(0.02, 7),
        "weight_quant": Quantization(rng.uniform(0.001, 0.002, weights[-1]), weight_zero_point),
        "out_quant": Quantization(0.03, 100),
    }
    if summand:
        operands["summand"] = random_codes(rng, Case("conv2d", operands, options).expected().shape, "u1")
        options["summand_quant"] = Quantization(0.01, 3)
    Case("conv2d", operands, options).check()


@pytest.mark.parametrize(("taps", "strides"), [((3, 3), 1), ((3, 3), 2), ((5, 5), 1), ((5, 5), 2), ((4, 2), (1, 2))])
@pytest.mark.parametrize(("dtype", "weight_zero_point"), [("u1", 0), ("i1", 0), ("u1", -9)])
def test_small_depthwise_windows(isa, taps, strides, dtype, weight_zero_point):
    rng = np.random.default_rng(0)
    for shape, padding in [
        ((1, 1, 1, 16), 2), ((2, 7, 9, 17), "SAME"), ((1, 8, 5, 81), 0), ((3, 3, 2, 35), ((6, 1), (7, 3))),
    ]:  # fmt: skip
        options = {"dtype": dtype, "weight_zero_point": weight_zero_point, "strides": strides, "padding": padding}
        check(rng, shape, (*taps, 1, shape[-1]), groups=shape[-1], **options)


@pytest.mark.parametrize("options", [{"summand": True}, {"rounding": "half_away"}], ids=["in registers", "apart"])
def test_output_stages_of_a_depthwise_window(isa, options):
    rng = np.random.default_rng(0)
    for channels in (16, 63, 65, 130):
        check(rng, (2, 5, 6, channels), (3, 3, 1, channels), groups=channels, padding=1, **options)


@pytest.mark.parametrize("channels", [1, 2, 3, 5, 8, 12])
def test_patches_in_place_stay_inside_the_input(isa, channels):
    rng = np.random.default_rng(channels)
    for taps, strides, dilations, padding in itertools.product(
        [(1, 1), (1, 9), (3, 3), (7, 7)], (1, 2), (1, 2), (0, 3)
    ):
        geometry = {"strides": strides, "dilations": dilations, "padding": padding}
        check(rng, (2, 14, 19, channels), (*taps, channels, 5), **geometry)


@pytest.mark.parametrize("columns", [1, 16, 17, 33, 48, 63, 64, 80, 113])
def test_the_last_panel_and_tile_with_a_summand(isa, columns):
    rng = np.random.default_rng(columns)
    for pixels in (1, 3, 7, 13, 17):
        check(rng, (1, 1, pixels, 13), (1, 1, 13, columns), summand=True)


def test_slices_that_end_inside_a_segment(isa):
    check(np.random.default_rng(0), (1, 4, 5, 700), (3, 3, 700, 66), padding=1, strides=2)


@pytest.mark.parametrize("width", [1, 2, 3])
def test_an_image_narrower_than_what_a_segment_reads_past_its_taps(isa, width):
    for taps, padding in itertools.product([(1, 9), (2, 13)], ["SAME", ((0, 0), (0, 15))]):
        check(np.random.default_rng(0), (2, 3, width, 1), (*taps, 1, 2), padding=padding)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_depthwise_line_reads_only_the_rows_under_it(isa, stride):
    """A band holds no others."""
    rng, page = np.random.default_rng(0), mmap.PAGESIZE
    x, weights = random_codes(rng, (1, 7, page // 32, 32), "u1"), random_codes(rng, (3, 3, 1, 32), "i1")
    case = Case("conv2d", {"x": x, "weights": weights}, {"groups": 32, "strides": stride})
    expected = case.expected()
    out, first_rows = np.zeros_like(expected), as_strided(fenced(x[:, :3]), x.shape, x.strides)
    case.configure().run(first_rows, out=out, rows=(0, expected.shape[2]))
    assert_same(out[:, 0], expected[:, 0])

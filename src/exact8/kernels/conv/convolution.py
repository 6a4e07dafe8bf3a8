"""Picks the loop nest for a convolution."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from exact8.isa import Isa
from exact8.numerics import Array, DType, Shape, Span
from exact8.runtime import Ref, Step

from ..formula.elementwise import OutputStage
from ..formula.terms import Term
from ..matmul.gemm import gemm_step
from ..matmul.multipliers import multiplier_for_any_weights
from ..matmul.operands import Activations, Planes, RightOperand
from ..matmul.packing import pack_weights
from ..matmul.product import Integers, Product
from ..view import View
from . import winograd
from .depthwise import DepthwiseWeights
from .patches import Patches
from .window import Window


def is_depthwise(isa: Isa, groups: int, group_channels: int, channels: int) -> bool:
    """With a large multiplier, each group fills a panel of the matmul kernel, which is faster."""
    return group_channels == 1 and groups > 1 and 0 < channels < groups * isa.lanes


def convolution_step(
    isa: Isa, images: View, window: Window, padding: Ref, operand: RightOperand, pixels: Span, output: OutputStage,
    threads: int,
) -> Step:  # fmt: skip
    """One matrix a group. `images` is NHWC with contiguous channels. `padding` is the byte for zero."""
    groups = operand.weights.matrices
    tap_bytes = images.shape[3] // groups * images.dtype.itemsize
    geometry = window.over(images)
    all_pixels = images.shape[0] * geometry.y.out_size * geometry.x.out_size
    planes = Planes.of_groups(groups, tap_bytes, operand.weights.columns, all_pixels, pixels)
    line_bytes = operand.weights.depth // window.y.taps * images.dtype.itemsize
    activations = Activations(images.ref, images.dtype, Patches(geometry, tap_bytes, line_bytes, padding))
    return gemm_step(isa, activations, operand, planes, output, threads)


class ConvolutionWeights(Protocol):
    """8-bit weights that are known in advance, packed for one of the loop nests."""

    @property
    def nbytes(self) -> int: ...

    def exact_sums(self, input_zero_point: Integers, bias: Array | int = 0) -> Term: ...

    def step(
        self, isa: Isa, images: View, window: Window, padding: Ref, pixels: Span, output: OutputStage, threads: int
    ) -> Step: ...


@dataclass(frozen=True, eq=False)
class DirectWeights:
    product: Product

    def __str__(self) -> str:
        return str(self.product.operand.weights)

    @property
    def nbytes(self) -> int:
        return self.product.operand.weights.nbytes

    def exact_sums(self, input_zero_point: Integers, bias: Array | int = 0) -> Term:
        return self.product.exact_sums(input_zero_point, bias)

    def step(
        self, isa: Isa, images: View, window: Window, padding: Ref, pixels: Span, output: OutputStage, threads: int
    ) -> Step:
        return convolution_step(isa, images, window, padding, self.product.operand, pixels, output, threads)


def pack_convolution(
    isa: Isa, weights: Array, zero_point: Array, groups: int, window: Window, input_dtype: DType, pixels: Shape | None
) -> ConvolutionWeights:
    """Pack HWIO weights for results of about this shape, without its channels. None is for a single use."""
    height, width, group_channels, channels = weights.shape
    if is_depthwise(isa, groups, group_channels, channels):
        return DepthwiseWeights.pack(isa, weights[:, :, 0], zero_point, groups)
    pays = pixels and groups == 1 and winograd.pays(isa, weights.shape, window, pixels)
    if pays and (transformed := winograd.WinogradWeights.pack(isa, weights, zero_point, input_dtype)):
        return transformed
    weights, groups = _merge_narrow_groups(weights, zero_point, groups, 2 * isa.lanes)
    lines = weights.transpose(3, 0, 1, 2).reshape(channels, height, width * weights.shape[2])
    if groups == 1 and height > 1:
        lines = _pad_lines(isa, lines, zero_point, input_dtype)
    matrices = lines.reshape(groups, channels // groups, height * lines.shape[2]).swapaxes(1, 2)
    packed = pack_weights(isa, matrices, math.prod(pixels) if pixels else None)
    return DirectWeights(Product.of(packed, (input_dtype, weights.dtype), zero_point, (channels,)))


def _pad_lines(isa: Isa, lines: Array, zero_point: Array, input_dtype: DType) -> Array:
    """To whole steps along K, where that lets a window's lines be read in place, as in a first layer."""
    multiplier, middle = multiplier_for_any_weights(isa, lines.dtype), 128 * (lines.dtype == np.uint8)
    gap = -lines.shape[2] % multiplier.dot.depth
    in_place = multiplier.reads_segments and not multiplier.activation_shift(input_dtype)
    if not gap or not in_place or np.any(zero_point != middle):
        return lines
    return np.pad(lines, ((0, 0), (0, 0), (0, gap)), constant_values=middle)


def _merge_narrow_groups(weights: Array, zero_point: Array, groups: int, width: int) -> tuple[Array, int]:
    """Groups that would each leave most lanes idle become one, whose weights between them stand for zero."""
    inputs, channels = weights.shape[2:]
    outputs = channels // groups
    merged = max(
        count for count in range(1, width + 1) if groups % count == 0 and (count * outputs <= width or count == 1)
    )
    if merged == 1 or not weights.size:
        return weights, groups
    is_own = np.arange(merged * inputs)[:, None] // inputs == np.arange(channels) // outputs % merged
    return np.where(is_own, np.tile(weights, (1, 1, merged, 1)), zero_point.astype(weights.dtype)), groups // merged

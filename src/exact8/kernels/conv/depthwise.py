"""Depthwise convolution's weights, and its kernel for any window: channels in the lanes, two taps to a multiply."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import I16, I32, I64, Pointer, Type, Value, Var, loop
from exact8.numerics import Array, Span, round_up
from exact8.runtime import Ref, Step, aligned_empty

from ..formula.elementwise import OutputStage
from ..matmul.product import CentredWeights
from ..view import View
from . import line_pairs
from .sliding import Sliding, sliding_step
from .window import Window

_HELD_TAPS = 9


def _interleaved_order(channels: int) -> list[int]:
    """The channel of each pair in the two results of `jit.interleave`, for int16."""
    return sorted(range(channels), key=lambda channel: channel % 8 >= 4)


class _Blocks(NamedTuple):
    """A block is two vectors of channels. The last ends with the last channel, so that no load passes a pixel."""

    pairs: Array
    """int16 [block][pair of taps][channel, in interleaved order][2]."""
    sources: Array | None
    """[block][channel]: the input channel to read, unless it is the output's own and a block fits."""
    width: int


@dataclass(frozen=True, eq=False)
class DepthwiseWeights(CentredWeights):
    """`packed` is int16 [height, width, channel], less the zero point. A kernel's layout is made when it is chosen."""

    isa: Isa
    input_channels: int

    @staticmethod
    def pack(isa: Isa, weights: Array, zero_point: Array, input_channels: int) -> DepthwiseWeights:
        centred = weights.astype(np.int16) - zero_point.astype(np.int16)
        return DepthwiseWeights(centred, centred.sum((0, 1), np.int64), isa, input_channels)

    def __str__(self) -> str:
        return "depthwise"

    def step(
        self, isa: Isa, images: View, window: Window, padding: Ref, pixels: Span, output: OutputStage, threads: int
    ) -> Step:
        channels, taps = self.sums.size, math.prod(window.taps)
        if channels == self.input_channels and line_pairs.suits(isa, images, window, pixels):
            stacks = Ref.to(self._stacks), self._stacks.shape[-1]
            return line_pairs.line_pairs_step(isa, images, window, padding, *stacks, pixels, output, threads)
        pairs, sources, width = self._blocks
        held = taps if taps <= _HELD_TAPS and sources is None else None
        kernel = Depthwise(isa, Type.of(images.dtype), width, sources is not None, held)
        tables = Ref.to(pairs), Ref() if sources is None else Ref.to(sources)
        return sliding_step(kernel, images, window, padding, channels, pixels, output, threads, *tables)

    @functools.cached_property
    def _stacks(self) -> Array:
        """[stack][column][channel][row], in int8 if that can be multiplied, or else in int16."""
        (height, *rest), narrow = self.packed.shape, self.packed.astype(np.int8)
        weights = narrow if self.isa.lane_dot and np.array_equal(narrow, self.packed) else self.packed
        stacked = I32.size // weights.itemsize
        rows = np.zeros((round_up(height, stacked), *rest), weights.dtype)
        rows[:height] = weights
        return _aligned(rows.reshape(-1, stacked, *rest).transpose(0, 2, 3, 1))

    @functools.cached_property
    def _blocks(self) -> _Blocks:
        lanes, (height, across, channels) = self.isa.lanes, self.packed.shape
        # A part of a vector is still faster than gathering.
        width = next((each for each in (2 * lanes, lanes) if channels >= each >= 8), 8)
        centred = np.zeros((round_up(height * across, 2), channels), np.int16)
        centred[: height * across] = self.packed.reshape(-1, channels)
        starts = np.minimum(np.arange(0, channels, width), max(channels - width, 0))
        members = np.minimum(starts[:, None] + np.arange(width), channels - 1)
        blocks = centred.reshape(-1, 2, channels)[:, :, members[:, _interleaved_order(width)]]
        is_direct = channels == self.input_channels and channels >= width
        sources = None if is_direct else (members // (channels // self.input_channels)).astype(np.int64)
        return _Blocks(_aligned(blocks.transpose(2, 0, 3, 1)), sources, width)


def _aligned(values: Array) -> Array:
    copy = aligned_empty(values.size, values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


@dataclass(frozen=True)
class Depthwise(Sliding):
    width: int
    gathered: bool
    taps: int | None
    """Their number, if they are few enough to keep their addresses and a block's weights in registers."""

    @property
    def sums(self) -> Type:
        return I32

    def combine_taps(self, args: Any, taps: Pointer, sums: Pointer, pixels: Value) -> None:
        width, tap_count = self.width, (args.taps + 1) & -2
        addresses = [(taps + tap).load_pointer() for tap in range(self.taps or 0)]
        for block in loop(0, (args.channels + (width - 1)) // width):
            channel = jit.minimum(block * width, jit.maximum(args.channels - width, 0))
            weights = args.weights.view(I16) + block * tap_count * width
            sources = args.sources.view(I64) + block * width
            held = [(weights + tap * width).load(2 * width) for tap in range(0, len(addresses), 2)]
            for offset, out in self.along_run(args, sums + channel, pixels):
                at = offset if self.gathered else (offset + channel).opaque()
                if self.taps:
                    codes = [self._load(address + at, sources) for address in addresses]
                    pairs = map(self._multiply, codes[::2], [*codes[1::2], codes[-1]], held)
                    total = functools.reduce(operator.add, pairs)
                else:
                    total = Var(jit.constant(I32.x(width), 0))
                    for tap in loop(0, tap_count, 2):
                        a, b = (self._load((taps + (tap + index)).load_pointer() + at, sources) for index in range(2))
                        total += self._multiply(a, b, (weights + tap * width).load(2 * width))
                out.store(jit.shuffle(total, total, np.argsort(_interleaved_order(width)).tolist()))

    def _multiply(self, a: Value, b: Value, weights: Value) -> Value:
        """Two taps. The sums are in interleaved order."""
        return jit.concatenate([*map(self.isa.multiply_pairs, jit.interleave(a, b), weights.split(self.width))])

    def _load(self, pixel: Pointer, sources: Pointer) -> Value:
        codes = pixel.view(self.element)
        if self.gathered:
            return jit.concatenate([codes[sources[lane]] for lane in range(self.width)]).to(I16)
        return codes.load(self.width).to(I16)

"""A back end's primitives against `portable`, on the codes and floats where a fault would show.

It guards against what tests elsewhere cannot: this machine's CPU, hypervisor or emulator, and this LLVM.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from exact8 import jit
from exact8.jit import F32, I8, I16, I32, U8, U16, Kernel, Pointer, Target, Value, Var, loop
from exact8.numerics import Array

from .base import Dot, Isa
from .portable import Portable

_ROWS, _DEPTH, _CHANNELS = 8, 48, 16
_LANES, _WORDS = 256, 3 * 256
_ROUNDER = 1.5 * 2**23
_PRIMITIVES = (
    "fma",
    "float16 to float32",
    "float32 to float16",
    "float32 to int32",
    "saturation to uint8",
    "saturation to int8",
    "int16 pairs",
    "the dot of int16",
    "the dot within lanes",
    "the dot of 4-bit blocks",
    "the dot of 8-bit blocks",
    "table lookup",
)


@dataclass(frozen=True)
class _Exercise(Kernel):
    isa: Isa

    @property
    def target(self) -> Target:
        return self.isa.target

    def emit(self, which: Value, a: Pointer, b: Pointer, out: Pointer) -> None:
        """One of the dots, or for -1 the other primitives."""
        with jit.when(which == -1):
            self._primitives(a.view(F32), b.view(I32), out.view(I32))
        for index, dot in enumerate(self.isa.dots):
            with jit.when(which == index):
                self._product(dot, a.view(dot.activations), b.view(I8), out.view(I32))

    def _primitives(self, reals: Pointer, words: Pointer, out: Pointer) -> None:
        """A back end that lacks one gives its definition."""
        isa, lanes = self.isa, self.isa.lanes
        rows = {name: out + index * _LANES for index, name in enumerate(_PRIMITIVES)}
        for at in loop(0, _LANES, lanes):
            x, y, z = ((reals + (at + part * _LANES)).load(lanes) for part in range(3))
            a, b, c = ((words + (at + part * _LANES)).load(lanes) for part in range(3))
            quarters = ((a >> 12) + at.to(I32) + jit.constant(I32.x(lanes), range(lanes)) - 128).to(F32) * 0.25
            results = {
                "fma": isa.fma(x, y, z),
                "float16 to float32": isa.widen_half((a & 0xFBFF).to(U16)),  # No NaN: its bits vary.
                "float32 to float16": isa.narrow_half(x).to(I32),
                "float32 to int32": self._nearest(quarters),
                "int16 pairs": isa.multiply_pairs(a.view(I16), b.view(I16)),
                "the dot of int16": self._word_dot(c, words + at, words + (at + _LANES)),
                "the dot within lanes": self._lane_dot(c, a, b),
                "the dot of 4-bit blocks": self._block_dot(4, c, a & 0x0F0F0F0F, b),
                "the dot of 8-bit blocks": self._block_dot(8, c, a, b),
            }
            for name, result in results.items():
                (rows[name] + at).store(result.view(I32))
        # Each width has instructions of its own, and a row of words has room for the bytes of all.
        for index, wide in enumerate((lanes, 2 * lanes, 4 * lanes)):
            for at in loop(0, _LANES, wide):
                values, indices = (words + at).load(wide), jit.constant(U8.x(wide), range(wide)) + at.to(U8)
                results = {
                    "saturation to uint8": isa.saturate(values, U8),
                    "saturation to int8": isa.saturate(values, I8),
                    "table lookup": isa.look_up((words + _WORDS).view(U8), indices),
                }
                for name, result in results.items():
                    (rows[name].view(U8) + (index * _LANES + at)).store(result.view(U8))

    def _nearest(self, x: Value) -> Value:
        return self.isa.nearest_int32(x) if self.isa.rounds_to_integers else (x + _ROUNDER - _ROUNDER).to(I32)

    def _word_dot(self, sums: Value, a: Pointer, b: Pointer) -> Value:
        if dot := self.isa.word_dot:
            return dot.multiply_add(sums, *(dot.load_weights([each.view(I16)]) for each in (a, b)))
        return sums + self.isa.multiply_pairs(*(each.load(self.isa.lanes).view(I16) for each in (a, b)))

    def _lane_dot(self, sums: Value, unsigned: Value, signed: Value) -> Value:
        if self.isa.lane_dot:
            return self.isa.lane_dot.multiply_add(sums, unsigned, signed)
        for shift in (0, 8, 16, 24):
            sums = sums + (unsigned >> shift & 0xFF) * (signed << 24 - shift >> 24)
        return sums

    def _block_dot(self, bits: int, sums: Value, codes: Value, signed: Value) -> Value:
        dot, activations = self.isa.block_dot(bits), jit.maximum(signed.view(I8), -127).view(I32)
        sums = dot.end(sums, dot.multiply_add(dot.begin(sums), activations, dot.weights(codes)))
        for shift in (0, 8, 16, 24):
            sums = sums + (activations << shift >> 24) * dot.weight_offset
        return sums

    def _product(self, dot: Dot, activations: Pointer, weights: Pointer, out: Pointer) -> None:
        for top in loop(0, _ROWS, dot.stacked_rows):
            for channel in loop(0, _CHANNELS, dot.lanes):
                sums = Var(dot.zero())
                for k in loop(0, _DEPTH, dot.depth):
                    rows = [activations + ((top + row) * _DEPTH + k) for row in range(dot.stacked_rows)]
                    starts = [(k + link * dot.group) * _CHANNELS + channel * dot.group for link in range(dot.chain)]
                    loaded = dot.load_weights([weights + start for start in starts])
                    sums.set(dot.multiply_add(sums, dot.load_activations(rows), loaded))
                for row, values in enumerate(dot.unstack(sums)):
                    (out + ((top + row) * _CHANNELS + channel)).store(values)


def find_fault(isa: Isa) -> str | None:
    """The first primitive that disagrees with `portable`, if any."""
    reference = Portable()
    codes = _pattern([255, 0, 128, 127, 1], _ROWS, _DEPTH).astype(np.uint8)
    for index, dot in enumerate(isa.dots):
        weights = _pattern([-128, 127, -127, 1, 0], _CHANNELS, _DEPTH)
        if dot.sums_in_int16:  # On the bound: the first pair of each lane has it all.
            weights = _pattern([64, -64], _CHANNELS, _DEPTH) * (np.arange(_DEPTH) % dot.depth < dot.group)
        if not np.array_equal(_product(isa, index, codes, weights), _product(reference, 0, codes, weights)):
            return str(dot)
    reals = _pattern([1 + 2**-12, -1.0, 1 - 2**-24, 65519.9, 65520.0, 2**-25, 3 * 2**-25, -0.0, 1 + 2**-11], 1, _WORDS)
    words = _pattern([-(2**31), 2**31 - 1, -32769, -129, -128, 127, 128, 255, 256, 0x7BFF, 0x7FFF8001], 1, _WORDS)
    table = (np.arange(256) * 167 + 13).astype(np.uint8)  # No two entries are alike.
    words = np.append(words.astype(np.int32), table.view(np.int32))
    ours, theirs = (_run(each, -1, reals.astype(np.float32), words) for each in (isa, reference))
    differs = (ours != theirs).reshape(-1, _LANES).any(axis=1)
    return next((name for name, wrong in zip(_PRIMITIVES, differs, strict=True) if wrong), None)


def _pattern(values: list[float], rows: int, columns: int) -> Array:
    """A row of each value, and then rows that mix them, as the last one always does."""
    row, column = np.indices((rows, columns))
    is_mixed = row >= min(len(values), rows - 1)
    picked: Array = np.array(values)[(row + is_mixed * (column + column * column // 7)) % len(values)]
    return picked


def _product(isa: Isa, index: int, codes: Array, weights: Array) -> Array:
    """`codes @ weights.T` by one of the dots."""
    dot = isa.dots[index]
    packed = weights.reshape(_CHANNELS, -1, dot.group).swapaxes(0, 1).astype(np.int8, order="C")
    packed ^= np.int8(-dot.weight_offset)
    sums: Array = _run(isa, index, codes ^ (0x80 * (dot.activations == I8)), packed)[: _ROWS * _CHANNELS]
    excess = np.minimum(weights, 0).sum(1) * dot.adds_negative_weights + dot.activations.limits[0] * weights.sum(1)
    return np.asarray(sums.reshape(_ROWS, _CHANNELS) - excess)


def _run(isa: Isa, which: int, a: Array, b: Array) -> Array:
    out = np.zeros(len(_PRIMITIVES) * _LANES, np.int32)
    jit.function(_Exercise(isa))(which, a.ctypes.data, b.ctypes.data, out.ctypes.data)
    return out

"""Rounds a matrix to codes in blocks, each weight making up for the errors before it (GPTQ, in the form of LDLQ).

Each block is rounded with several ranges at once, and each row keeps the one whose result costs least.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from exact8.numerics import Array, ceil_div

BLOCK = 32
_SCALE_RANGE = 2.0**-24, 65504.0
"""That of float16."""
_LEAST_INPUT_STEP = 2.0**-120
_SHRINKS = np.array([1.04, 1.0, 0.97, 0.94, 0.91, 0.88, 0.84, 0.78], np.float32)
"""Of the 4-bit step, from the one that just spans a block. Each is tried with the two nearest zero points."""
_TRIED_ROWS = 8192
"""Rows times ranges, so that their blocks stay in the cache."""


class Blocks(NamedTuple):
    """As MatMulNBits takes them."""

    bits: int
    codes: Array
    """uint8 [rows, blocks, bytes]."""
    scales: Array
    """float16 [rows, blocks]."""
    zero_points: Array | None
    """uint8 [rows, blocks], not yet packed. 8-bit codes have none, and so count from 128."""

    def values(self, depth: int, rows: slice = slice(None)) -> Array:
        codes = self.codes[rows]
        if self.bits == 4:
            codes = np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:2], -1)
        result = codes.astype(np.float32)
        result -= 128 if self.zero_points is None else self.zero_points[rows, :, None]
        result *= self.scales[rows, :, None].astype(np.float32)
        return result.reshape(len(result), -1)[:, :depth]


def joined(pieces: Sequence[Blocks], axis: int) -> Blocks:
    """Axis 0 is the rows, and 1 the blocks."""
    bits, codes, scales, zero_points = zip(*pieces, strict=True)
    all_points = None if zero_points[0] is None else np.concatenate(zero_points, axis)
    return Blocks(bits[0], np.concatenate(codes, axis), np.concatenate(scales, axis), all_points)


def stored_bytes(rows: int, depth: int, bits: int) -> int:
    blocks = ceil_div(depth, BLOCK)
    return rows * (blocks * (BLOCK * bits // 8 + 2) + (ceil_div(blocks, 2) if bits == 4 else 0))


def in_pairs(codes: Array) -> Array:
    """Two 4-bit codes in each byte along the last axis, the first in the low half."""
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return np.asarray(codes[..., 0::2] | codes[..., 1::2] << 4)


def in_blocks(x: Array) -> Array:
    """The last axis becomes [blocks, BLOCK], with zeros to fill the last."""
    if missing := -x.shape[-1] % BLOCK:
        x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)])
    return x.reshape(*x.shape[:-1], -1, BLOCK)


def as_multiplied(x: Array) -> Array:
    """Activations as MatMulNBits rounds them."""
    blocks = in_blocks(x)
    peaks = np.abs(blocks.reshape(-1, BLOCK).T, order="C").max(0)  # NumPy is slow along a short last axis.
    steps = np.maximum(peaks / 127, _LEAST_INPUT_STEP).reshape(*blocks.shape[:-1], 1)
    result = np.rint(blocks / steps)
    result *= steps
    return np.asarray(result.reshape(*x.shape[:-1], -1)[..., : x.shape[-1]])


class Feedback(NamedTuple):
    """For the columns in the order in which they are rounded."""

    blocks: list[Array]
    """The columns of each block. Those that matter most come first, while many others can make up for them."""
    shares: Array
    """[column, earlier column]: how much of that one's error this one takes over."""
    costs: Array
    """Of the square of the error that is left in a column."""

    @staticmethod
    def of(curvature: Array) -> Feedback:
        """An error e in a row costs e @ curvature @ e. The matrix is positive definite."""
        own, depth = np.diagonal(curvature), len(curvature)
        blocks = [start + np.argsort(-own[start : start + BLOCK], kind="stable") for start in range(0, depth, BLOCK)]
        blocks.sort(key=lambda columns: -own[columns].sum())
        backwards = np.concatenate(blocks)[::-1]
        upper = np.linalg.cholesky(curvature[backwards][:, backwards])[::-1, ::-1]
        pivots = np.diagonal(upper)
        shares = np.ascontiguousarray((upper / pivots).T, np.float32)
        return Feedback(blocks, shares, np.square(pivots / pivots.max()).astype(np.float32))


def round_in_blocks(weights: Array, feedback: Feedback, bits: int) -> Blocks:
    step = _TRIED_ROWS // (2 * len(_SHRINKS) if bits == 4 else 1)
    return joined([_round_rows(weights[at : at + step], feedback, bits) for at in range(0, len(weights), step)], 0)


def _round_rows(weights: Array, feedback: Feedback, bits: int) -> Blocks:
    count, rows = len(feedback.blocks), np.arange(len(weights))
    ordered = np.ascontiguousarray(weights[:, np.concatenate(feedback.blocks)].T)
    codes = np.full((count * BLOCK, len(rows)), 128 if bits == 8 else 0, np.uint8)
    scales, zero_points = np.empty((2, count, len(rows)), np.float32)
    errors, start = np.empty_like(ordered), 0
    for columns in feedback.blocks:
        own, block = slice(start, start + len(columns)), columns[0] // BLOCK
        targets = ordered[own] + feedback.shares[own, :start] @ errors[:start]
        steps, zeros = _ranges(targets, bits)
        tried, costs = _round_block(targets, steps, zeros, bits, feedback.shares[own, own], feedback.costs[own])
        best = costs.argmin(0)
        chosen, scales[block], zero_points[block] = tried[:, best, rows], steps[best, rows], zeros[best, rows]
        codes[columns], errors[own] = chosen + zero_points[block], ordered[own] - chosen * scales[block]
        start = own.stop
    by_block, stored_scales = in_blocks(np.ascontiguousarray(codes.T)), scales.T.astype(np.float16, order="C")
    if bits == 8:
        return Blocks(bits, by_block, stored_scales, None)
    return Blocks(bits, in_pairs(by_block), stored_scales, zero_points.T.astype(np.uint8, order="C"))


def _ranges(targets: Array, bits: int) -> tuple[Array, Array]:
    """The steps and zero points to try, as [ranges, rows]."""
    low, high = targets.min(0, initial=0), targets.max(0, initial=0)
    wanted = np.maximum(-low, high)[None] / 127 if bits == 8 else (high - low) / 15 * _SHRINKS[:, None]
    steps = np.clip(wanted, *_SCALE_RANGE).astype(np.float16).astype(np.float32)
    if bits == 8:
        return steps, np.full_like(steps, 128)
    below = np.floor(7.5 - (low + high) / 2 / steps)
    return np.concatenate([steps, steps]), np.clip(np.concatenate([below, below + 1]), 0, 15)


def _round_block(
    targets: Array, steps: Array, zeros: Array, bits: int, shares: Array, costs: Array
) -> tuple[Array, Array]:
    """The codes less their zero points, as [columns, ranges, rows], and their costs, as [ranges, rows]."""
    errors = (targets[:, None] / steps).reshape(len(targets), -1)
    codes, left = np.empty((2, *errors.shape), np.float32)
    lowest, highest = -zeros.ravel(), 2**bits - 1 - zeros.ravel()
    for column, (code, wanted) in enumerate(zip(codes, left, strict=True)):
        np.dot(shares[column, : column + 1], errors[: column + 1], out=wanted)  # Its share of itself is 1.
        np.minimum(np.maximum(np.rint(wanted, out=code), lowest, out=code), highest, out=code)
        wanted -= code
        errors[column] -= code
    total = (costs @ np.square(left, out=left)).reshape(steps.shape) * np.square(steps)
    return codes.reshape(-1, *steps.shape), total

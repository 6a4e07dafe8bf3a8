"""What an error in a row of weights costs, from the inputs that the row multiplies."""

from __future__ import annotations

import numpy as np

from exact8.graph.model import ModelError
from exact8.numerics import Array, ceil_div, round_up

from .blocks import BLOCK

_MAX_DEPTH = 4096
_DAMPING, _SHRINKAGE = 0.01, 2.0


def segments(depth: int) -> list[slice]:
    """Runs of whole blocks that are rounded in turn, since the work grows with the cube of a run's length."""
    size = round_up(ceil_div(depth, ceil_div(depth, _MAX_DEPTH)), BLOCK)
    return [slice(start, min(start + size, depth)) for start in range(0, depth, size)]


def damped_products(rows: Array) -> Array:
    """Of all pairs of columns. It is positive definite, and trusts correlations less if there are few rows."""
    products = rows.T @ rows
    own = np.einsum("kk->k", products)
    if not np.isfinite(own).all():
        raise ModelError("the float model's activations are not finite")
    own += own * (_DAMPING + _SHRINKAGE * len(own) / len(rows)) + max(_DAMPING * float(np.median(own)), 1e-20)
    return np.asarray(products)

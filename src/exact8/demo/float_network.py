"""The network in NumPy float32. It is also the rival in timings, so it uses BLAS and works in place."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from exact8.numerics import Array

from .model import NodeFunctions, Tensors


def float_network(parameters: Tensors) -> NodeFunctions:
    def dense(name: str, x: Array) -> Array:
        weights = parameters[f"{name}.weights"]
        matrix = weights.reshape(-1, weights.shape[-1])
        y: Array = x.reshape(-1, len(matrix)) @ matrix
        y += parameters[f"{name}.bias"]
        return y

    def conv(name: str, x: Array, stride: int = 1) -> Array:
        patches = _patches(x, len(parameters[f"{name}.weights"]), stride)
        return dense(name, patches).reshape(*patches.shape[:3], -1)

    def residual(x: Array, summand: Array) -> Array:
        y = conv("residual", x)
        y += summand
        return _relu(y)

    def gate(x: Array) -> Array:
        y = conv("gate", x)
        return np.clip(y, 0, 1, out=y)

    return {
        "stem": lambda x: _relu(conv("stem", x)),
        "residual": residual,
        "gate": gate,
        "gated": np.multiply,
        "reduced": lambda x: _relu(conv("reduced", x, stride=2)),
        "hidden": lambda x: _relu(dense("hidden", x)),
        "embedding": lambda x: dense("embedding", x),
        "logits": lambda x: dense("logits", x),
    }


def quantize_rows(x: Array) -> tuple[Array, Array]:
    """Symmetric quantization in NumPy, for rows that are finite and not all zero."""
    scales = np.abs(x).max(axis=1) / np.float32(127)
    steps = x / scales[:, None]
    return np.rint(steps, out=steps).astype(np.int8), scales


def _patches(x: Array, size: int, stride: int) -> Array:
    """A view [batch, height, width, size, size, channels] of `x` padded with zeros."""
    edge = (size // 2, size // 2)
    padded = np.pad(x, [(0, 0), edge, edge, (0, 0)]) if size > 1 else x
    return np.moveaxis(sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride], 3, 5)


def _relu(x: Array) -> Array:
    np.maximum(x, 0, out=x)
    return x

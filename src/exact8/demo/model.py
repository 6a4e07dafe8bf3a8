"""The network's wiring and its stored data, which scripts/train_demo.py writes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from importlib import resources
from typing import NamedTuple, TypeAlias

import numpy as np

from exact8.numerics import Array

Tensors: TypeAlias = Mapping[str, Array]
NodeFunctions: TypeAlias = Mapping[str, Callable[..., Array]]
"""A function for each node."""

DATA = resources.files("exact8.demo") / "data"

PIXEL_SCALE = 1 / 16
"""A pixel counts the inked dots in a block of 4 x 4."""


class DemoNode(NamedTuple):
    inputs: tuple[str, ...]
    operator: str


NODES = {
    "stem": DemoNode(("image",), "conv 3x3 + ReLU + requantize"),
    "residual": DemoNode(("stem", "stem"), "conv 3x3 + sum + ReLU + requantize"),
    "gate": DemoNode(("residual",), "conv 1x1 + clamp + requantize"),
    "gated": DemoNode(("residual", "gate"), "multiply"),
    "reduced": DemoNode(("gated",), "conv 3x3 stride 2 + ReLU + requantize"),
    "hidden": DemoNode(("reduced",), "matmul + bias + ReLU"),
    "embedding": DemoNode(("hidden",), "matmul + bias + dequantize"),
    "logits": DemoNode(("embedding",), "hybrid fully connected"),
}
"""In order, by the name of the tensor that each computes."""


def evaluate(network: NodeFunctions, image: Array) -> Tensors:
    """Every tensor, for NHWC images."""
    tensors = {"image": image}
    for name, node in NODES.items():
        tensors[name] = network[name](*(tensors[source] for source in node.inputs))
    return tensors


def load_parameters() -> Tensors:
    """Float32 `NODE.weights` (HWIO or [K, N]) and `NODE.bias`. They are stored as float16."""
    return {name: array.astype(np.float32) for name, array in _load("float_weights.npz").items()}


def load_digits() -> tuple[Array, Array]:
    """The held-out uint8 images, [count, 8, 8, 1], and their labels."""
    digits = _load("digits.npz")
    return digits["images"], digits["labels"]


def _load(name: str) -> Tensors:
    with (DATA / name).open("rb") as file, np.load(file) as archive:
        return dict(archive)

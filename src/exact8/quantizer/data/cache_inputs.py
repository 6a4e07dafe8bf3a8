"""Fills the inputs through which a causal decoder takes its cache, for a text that has no past."""

from __future__ import annotations

import re

import numpy as np

from exact8.graph.model import quoted
from exact8.graph.ports import NodeArg
from exact8.numerics import Array

from .samples import Preparation, dtype_of

_PAST = re.compile(r"past_(key|value|\d)")
_BRANCH = "use_cache_branch"
_LENGTH = re.compile("past|seq|len", re.IGNORECASE)
_MAX_HEAD_SIZE = 1 << 16


def is_cache_input(port: NodeArg) -> bool:
    return port.name == _BRANCH or bool(_PAST.match(port.name))


def empty_cache(port: NodeArg, batch: int, preparation: Preparation) -> Array:
    if port.name == _BRANCH:
        return np.zeros([1] * len(port.shape), dtype_of(port))
    shape = list(port.shape)
    open_axes = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    if open_axes and (open_axes[0] == 0 or "batch" in str(shape[open_axes[0]])):
        shape[open_axes.pop(0)] = batch
    if lengths := [axis for axis in open_axes if len(open_axes) == 1 or _LENGTH.search(str(shape[axis]))]:
        shape[lengths[0]] = 0
    if shape and not isinstance(shape[-1], int):
        shape[-1] = _head_size(preparation)
    sizes = [size for size in shape if isinstance(size, int)]
    if 0 not in sizes or len(sizes) < len(shape):
        raise ValueError(
            f"text cannot fill input {quoted(port.name)} of shape {port.shape}: an empty cache needs an open length,"
            " and fixed sizes for its heads; save the inputs as arrays in an .npz file"
        )
    return np.zeros(sizes, dtype_of(port))


def _head_size(preparation: Preparation) -> int | None:
    """onnxruntime-genai's builder leaves it open in the model, and states it in its config."""
    folder = preparation.model_folder()
    found = folder and folder.settings("genai_config.json")
    for key in ("model", "decoder", "head_size"):
        found = found.get(key) if isinstance(found, dict) else None
    return found if isinstance(found, int) and 0 < found <= _MAX_HEAD_SIZE else None

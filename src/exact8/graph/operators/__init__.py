"""The operators, under ONNX's names. Importing this package registers them; `registry` says how to add one."""

from . import (
    attention,
    control,
    convolutions,
    einsum,
    elementwise,
    indexing,
    linear,
    normalization,
    padding,
    pooling,
    qoperator,
    quantization,
    reduction,
    resize,
    sampling,
    scatter,
    selection,
    shape,
    suppression,
    transformer,
)

__all__ = [
    "attention", "control", "convolutions", "einsum", "elementwise", "indexing", "linear", "normalization",
    "padding", "pooling", "qoperator", "quantization", "reduction", "resize", "sampling", "scatter", "selection",
    "shape", "suppression", "transformer",
]  # fmt: skip

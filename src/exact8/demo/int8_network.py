"""The network on exact8's layers: uint8 activations per tensor, and int8 weights per channel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from exact8 import Conv2D, HybridFullyConnected, MatMul, Multiply, Quantization, TensorInfo, quantize_symmetric
from exact8.numerics import Array

from .model import NODES, PIXEL_SCALE, Network, Tensors


def int8_network(parameters: Tensors, batch: int) -> Network:
    """Tuned for `batch` uint8 images at a time. Every layer runs on one thread."""

    def quant(name: str) -> Quantization:
        """No quantized tensor here is ever negative."""
        return Quantization(PIXEL_SCALE if name == "image" else parameters[f"{name}.max"] / 255)

    def maps(channels: int) -> TensorInfo:
        return TensorInfo((batch, 8, 8, channels), np.uint8)

    def conv(name: str, **options: Any) -> Callable[..., Array]:
        source, *summands = NODES[name].inputs
        weights, scales = _quantize_weights(parameters[f"{name}.weights"])
        size, _, depth, channels = weights.shape
        layer = Conv2D(
            x_quant=quant(source),
            weight_quant=Quantization(scales),
            summand_quant=quant(summands[0]) if summands else None,
            out_quant=quant(name),
            padding=size // 2,
            **options,
        ).configure(maps(depth), weights, parameters[f"{name}.bias"], maps(channels) if summands else None)
        return functools.partial(layer.run, threads=1)

    def multiply(name: str) -> Callable[..., Array]:
        a, b = NODES[name].inputs
        operand = maps(len(parameters[f"{a}.bias"]))
        layer = Multiply(a_quant=quant(a), b_quant=quant(b), out_quant=quant(name)).configure(operand, operand)
        return functools.partial(layer.run, threads=1)

    def dense(name: str, **options: Any) -> Callable[..., Array]:
        weights, scales = _quantize_weights(parameters[f"{name}.weights"])
        operator = MatMul(a_quant=quant(*NODES[name].inputs), b_quant=Quantization(scales), **options)
        layer = operator.configure(TensorInfo((batch, len(weights)), np.uint8), weights, parameters[f"{name}.bias"])
        return lambda x: layer.run(x.reshape(-1, len(weights)), threads=1)

    def hybrid(name: str) -> Callable[..., Array]:
        weights, scales = _quantize_weights(parameters[f"{name}.weights"])
        operator = HybridFullyConnected(weight_scale=scales, weights_transposed=True)
        layer = operator.configure(TensorInfo((batch, len(weights)), np.float32), weights, parameters[f"{name}.bias"])
        return functools.partial(layer.run, threads=1)

    return {
        "stem": conv("stem", relu=True),
        "residual": conv("residual", relu=True),
        "gate": conv("gate", clamp=(0, 1)),
        "gated": multiply("gated"),
        "reduced": conv("reduced", strides=2, relu=True),
        "hidden": dense("hidden", relu=True, out_quant=quant("hidden")),
        "embedding": dense("embedding", out_dtype=np.float32),
        "logits": hybrid("logits"),
    }


def _quantize_weights(weights: Array) -> tuple[Array, Array]:
    """int8 codes, and a scale for each index of the last axis."""
    codes, scales = quantize_symmetric(weights.reshape(-1, weights.shape[-1]).T)
    return codes.T.reshape(weights.shape), scales

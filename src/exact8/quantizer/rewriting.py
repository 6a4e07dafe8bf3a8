"""Spells out a network in standard operators, each layer in int8 or in float."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from exact8.graph.model import Graph
from exact8.kernels.rows.symmetric import DivideRows, DivideSkewedRows
from exact8.numerics import INT32_MAX, Array

from .editing import Builder
from .layers import FloatLayer, Network
from .placement import place
from .ranges import Grid
from .rounding import Rounded

_AXES_AS_INPUT_OPSET = 18


def build(
    network: Network, rounded: Mapping[FloatLayer, Rounded] | None = None, grids: Mapping[str, Grid] | None = None
) -> Graph:
    """The layers that `rounded` lacks are in float."""
    builder = Builder(network.graph)
    return builder.rebuilt(lambda graph: _Rewriter(builder, graph, network, rounded or {}, grids or {}).fill())


def rounded_copy(builder: Builder, name: str, grid: Grid) -> str:
    scale = builder.constant(f"{name}/scale", np.array(grid.scale, np.float32))
    zero_point = builder.constant(f"{name}/zero_point", np.array(grid.zero_point, np.uint8))
    return builder.add(
        "DequantizeLinear", name, builder.add("QuantizeLinear", name, name, scale, zero_point), scale, zero_point
    )


class _Rewriter:
    """For one graph or subgraph."""

    def __init__(
        self, builder: Builder, graph: Graph, network: Network, rounded: Mapping[FloatLayer, Rounded],
        grids: Mapping[str, Grid],
    ) -> None:  # fmt: skip
        self._builder, self._graph, self._layers = builder, graph, network.layers
        self._rounded, self._grids, self._placed = rounded, grids, place(graph, rounded, network.unrounded)
        self._dequantized: dict[str, str] = {}
        self._row_codes: dict[tuple[str, type[DivideRows]], tuple[str, str]] = {}

    def fill(self) -> None:
        for name in [port.name for port in self._graph.inputs] + self._graph.free_names():
            self._store(name)
        for node in self._graph.nodes:
            layer, inputs = self._layers.get(node), [self._dequantized.get(name, name) for name in node.inputs]
            if node.op == "AveragePool" and set(node.attributes.get("dilations", ())) == {1}:
                # ONNX Runtime would pass it on to its quantized operator, which refuses it.
                self._builder.nodes.append(
                    node.reading(inputs, {k: v for k, v in node.attributes.items() if k != "dilations"})
                )
            elif layer is None:
                self._builder.nodes.append(replace(node, inputs=inputs))
            elif layer not in self._rounded:
                self._float(layer, inputs)
            elif layer.scheme == "static":
                self._static(layer, inputs[0], self._rounded[layer])
            elif layer.scheme == "per-row":
                self._per_row(layer, inputs[0], self._rounded[layer])
            elif layer.scheme == "embedding":
                self._embedding(layer, inputs[1], self._rounded[layer])
            else:
                self._weights_only(layer, self._rounded[layer])
            for name in node.outputs:
                self._store(name)

    def _constant(self, layer: FloatLayer, role: str, value: Array) -> str:
        return self._builder.constant(f"{layer.node.name}/{role}", value)

    def _store(self, name: str) -> None:
        """The float tensor keeps its name and its meaning, and its readers move to the rounded one."""
        if name in self._placed:
            self._dequantized[name] = rounded_copy(self._builder, name, self._grids[name])

    def _float(self, layer: FloatLayer, inputs: list[str]) -> None:
        if layer.scheme in ("embedding", "weights only"):
            self._builder.nodes.append(
                replace(layer.node, inputs=[self._constant(layer, "weights", layer.weights), *inputs[1:]])
            )
            return
        name, bias = layer.node.name, [] if layer.bias is None else [self._constant(layer, "bias", layer.bias)]
        x, weights = inputs[0], self._constant(layer, "weights", layer.as_stored(layer.weights))
        if layer.taps:
            self._builder.nodes.append(replace(layer.node, inputs=[x, weights, *bias]))
        else:
            product = self._builder.add("MatMul", name, x, weights, name=name, output="" if bias else layer.output)
            if bias:
                self._builder.add("Add", name, product, *bias, output=layer.output)

    def _static(self, layer: FloatLayer, x: str, rounded: Rounded) -> None:
        def dequantized(role: str, codes: Array, scales: Array, axis: int = 0) -> str:
            parts = {role: codes, f"{role}_scale": scales, f"{role}_zero_point": np.zeros(len(scales), codes.dtype)}
            # In its exact mode, ONNX Runtime cannot load convolutions that share codes or a zero point.
            names = [self._builder.private_constant(f"{layer.node.name}/{part}", parts[part]) for part in parts]
            return self._builder.add("DequantizeLinear", f"{layer.node.name}/{role}", *names, axis=axis)

        filters, axis = layer.as_stored(rounded.codes), int(layer.is_transposed and not layer.is_depthwise)
        inputs = [x, dequantized("weights", filters, rounded.scales[: filters.shape[axis]], axis)]
        if rounded.bias is not None:
            scales = np.float32(self._grids[layer.input].scale) * rounded.scales
            steps = np.clip(np.rint(rounded.bias.astype(np.float64) / scales), -INT32_MAX // 2, INT32_MAX // 2)
            inputs.append(dequantized("bias", steps.astype(np.int32), scales))
        self._builder.nodes.append(replace(layer.node, inputs=inputs))

    def _per_row(self, layer: FloatLayer, x: str, rounded: Rounded) -> None:
        add, name = self._builder.add, layer.node.name
        scheme = DivideSkewedRows if layer.is_skewed else DivideRows
        if (x, scheme) not in self._row_codes:
            self._row_codes[x, scheme] = self._quantize_rows(x, scheme)
        codes, row_scales = self._row_codes[x, scheme]
        zero_point = self._builder.constant("row_zero_point", np.array(scheme.zero_point, np.uint8))
        if layer.is_tied:
            weights = add("Transpose", name, self._constant(layer, "codes", rounded.codes[0].T), perm=(1, 0))
            if len(layer.shape) > 2:
                weights = add("Reshape", name, weights, self._constant(layer, "shape", np.array(layer.shape, np.int64)))
        else:
            weights = self._constant(layer, "weights", layer.as_stored(rounded.codes))
        sums = add(
            "Cast", name, add("MatMulInteger", name, codes, weights, zero_point, name=name), to=TensorProto.FLOAT
        )
        scales = self._constant(layer, "weights_scale", rounded.scales)
        output = layer.output if rounded.bias is None else ""
        product = add("Mul", name, add("Mul", name, sums, row_scales), scales, output=output)
        if rounded.bias is not None:
            add("Add", name, product, self._constant(layer, "bias", rounded.bias), output=layer.output)

    def _quantize_rows(self, x: str, scheme: type[DivideRows]) -> tuple[str, str]:
        """The codes are unsigned, because that is the fast case of other engines."""
        builder, add = self._builder, self._builder.add

        def number(name: str, value: float) -> str:
            return builder.constant(name, np.array(value, np.float32))

        if scheme is DivideSkewedRows:
            sizes = add("Max", x, x, add("Mul", x, x, number("row_skew", DivideSkewedRows.skew)))
        else:
            sizes = add("Abs", x, x)
        if builder.opset >= _AXES_AS_INPUT_OPSET:
            peaks = add("ReduceMax", x, sizes, builder.constant("last_axis", np.array([-1], np.int64)), keepdims=1)
        else:
            peaks = add("ReduceMax", x, sizes, axes=(-1,), keepdims=1)
        least = number("least_row_scale", float(np.finfo(np.float32).tiny))
        scales = add("Max", x, add("Div", x, peaks, number("largest_row_code", scheme.top)), least)
        steps = add("Round", x, add("Div", x, x, scales))
        return add(
            "Cast", x, add("Add", x, steps, number("row_offset", scheme.zero_point)), to=TensorProto.UINT8
        ), scales

    def _embedding(self, layer: FloatLayer, indices: str, rounded: Rounded) -> None:
        """A tied table is its head's weights, which may be rescaled for the head's input."""
        add, name, divisor = self._builder.add, layer.node.name, None
        if layer.head and (of_head := self._rounded.get(layer.head)):
            rounded = Rounded(of_head.codes[0].T, of_head.scales[:, None])
            divisor = layer.head.input_divisor[0] if layer.head.input_divisor.size > 1 else None
        codes = add("Gather", name, self._constant(layer, "codes", rounded.codes), indices, name=name)
        scales = add("Gather", name, self._constant(layer, "scales", rounded.scales), indices)
        output = layer.output if divisor is None else ""
        rows = add("Mul", name, add("Cast", name, codes, to=TensorProto.FLOAT), scales, output=output)
        if divisor is not None:
            add("Mul", name, rows, self._constant(layer, "column_scales", 1 / divisor), output=layer.output)

    def _weights_only(self, layer: FloatLayer, rounded: Rounded) -> None:
        """Engines fold these nodes at load, which ONNX Runtime would not do for DequantizeLinear."""
        add, name = self._builder.add, layer.node.name
        codes = add("Cast", name, self._constant(layer, "codes", rounded.codes), to=TensorProto.FLOAT)
        add("Mul", name, codes, self._constant(layer, "scales", rounded.scales), output=layer.output)
